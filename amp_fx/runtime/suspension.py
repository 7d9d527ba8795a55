"""Generators and coroutines, whose bodies run only when they are resumed, after the call that made them has ended."""

import inspect
import types
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from typing import Any

from amp_fx.compat import dispatcher, state
from amp_fx.compat.state import State

Run = Callable[[Callable[[], Any]], Any]  # calls its argument in the right mode

SUSPENDED = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)  # results with code left to run


def resumed_by(run: Run, result: object) -> object:
    """`result`, with each of its steps made by `run`."""
    if inspect.isgenerator(result):
        return _steps(run, result, _OpenRegions())
    if inspect.iscoroutine(result):
        return _awaited(run, result)
    return _streamed(run, result) if inspect.isasyncgen(result) else result


class _OpenRegions:
    """The autocast blocks that a body is suspended in. They hold for its next step, and not for its caller."""

    def __init__(self) -> None:
        self._state: State | None = None
        self._depth = 0

    @dispatcher.untraced
    def step(self, resume: Callable[[object], object], sent: object) -> tuple[bool, object]:
        """Whether the body has ended, and what it has yielded or returned."""
        outer = state.nesting()
        if self._state is not None:
            self._state.install(over=State.current())
            state.set_nesting(outer + self._depth)
        try:
            return False, resume(sent)
        except StopIteration as end:
            return True, end.value
        finally:
            self._depth = state.nesting() - outer
            self._state = State.current() if self._depth > 0 else None
            state.set_nesting(outer)


@types.coroutine
def _steps(run: Run, suspended: Any, regions: _OpenRegions) -> Generator[object, object, object]:
    resume, sent = suspended.send, None
    while True:
        has_ended, item = run(lambda: regions.step(resume, sent))  # noqa: B023
        if has_ended:
            return item
        try:
            resume, sent = suspended.send, (yield item)
        except BaseException as error:
            resume, sent = suspended.throw, error


async def _awaited(run: Run, coroutine: object) -> object:
    return await _steps(run, coroutine, _OpenRegions())


async def _streamed(run: Run, stream: AsyncGenerator[object, Any]) -> AsyncIterator[object]:
    done, regions = object(), _OpenRegions()
    try:
        while (item := await _steps(run, anext(stream, done), regions)) is not done:
            yield item
    finally:
        await _steps(run, stream.aclose(), regions)
