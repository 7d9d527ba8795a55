"""The model's other methods, as a transformed module hands them out."""

import functools
import inspect
import types
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

from torch import nn

from amp_fx.support.batches import Batch

Run = Callable[[Callable[..., Any], Batch], Any]  # makes one call in mixed precision


def is_method(value: Any, model: nn.Module) -> bool:
    """Also true of static and class methods, and of functions that were put on the instance."""
    if inspect.ismethod(value):
        return value.__self__ is model or value.__self__ is type(model)
    return inspect.isfunction(value) or isinstance(value, functools.partial)


def resumed_by(run: Run, result: Any) -> Any:
    """The body of a generator or a coroutine runs only when it is resumed, so `run` must do that too."""
    if inspect.isgenerator(result):
        return _steps(run, result)
    if inspect.iscoroutine(result):
        return _awaited(run, result)
    return _streamed(run, result) if inspect.isasyncgen(result) else result


@types.coroutine
def _steps(run: Run, suspended: Any) -> Generator[Any, Any, Any]:
    resume, sent = suspended.send, None
    while True:
        try:
            item = run(resume, Batch((sent,)))
        except StopIteration as end:
            return end.value
        try:
            resume, sent = suspended.send, (yield item)
        except BaseException as error:
            resume, sent = suspended.throw, error


async def _awaited(run: Run, coroutine: Any) -> Any:
    return await _steps(run, coroutine)


async def _streamed(run: Run, stream: Any) -> AsyncIterator[Any]:
    done = object()
    try:
        while (item := await _steps(run, anext(stream, done))) is not done:
            yield item
    finally:
        await stream.aclose()
