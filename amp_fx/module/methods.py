"""The model's other methods, as a transformed module hands them out."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from amp_fx.compat import dispatcher, modules, patching
from amp_fx.module.links import link_of
from amp_fx.runtime import context
from amp_fx.support.batches import Batch
from amp_fx.support.threads import PerThread

Target = Callable[..., object]
CallModule = Callable[[str, Target, Batch], object]  # runs the call of the module at this path


@dataclass(frozen=True)
class _Routing:
    casts: object  # tells this call from that of another transformed module inside it
    paths: dict[int, str]  # of the model's modules, by id
    call_module: CallModule


_routing: PerThread[_Routing] = PerThread()


@contextlib.contextmanager
def routing(model: nn.Module, call_module: CallModule) -> Iterator[None]:
    """Send this thread's outermost calls of the modules of `model` to `call_module`."""
    named = list(model.named_modules())
    found = _Routing(context.current().casts, {id(module): path for path, module in named}, call_module)
    unlinked = (module for _, module in named if link_of(module) is None)  # the others ask for their route
    calls = [(module, modules.CALL_OVERRIDE, functools.partial(_substitute_call, module)) for module in unlinked]
    with _routing.set(found), patching.all_replaced(calls):
        yield


def _substitute_call(module: nn.Module, _replaced: object) -> Target:
    return functools.partial(_routed, module)


def not_routing() -> contextlib.AbstractContextManager[None]:
    """For a call that takes a route of its own."""
    return _routing.set(None)


@functools.partial(dispatcher.untraced, callees=False)
def _routed(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Stands in for the call of each of the model's modules while one of its methods runs."""
    if not torch.compiler.is_dynamo_compiling() and (call := route_to(module)) is not None:
        # An overridden __call__ has already run, and would run twice.
        is_plain = type(module).__call__ is nn.Module.__call__
        return call(module if is_plain else modules.hooked_forward(module), Batch(args, kwargs))
    return modules.hooked_forward(module)(*args, **kwargs)


@dispatcher.untraced
def route_to(module: nn.Module) -> Callable[[Target, Batch], object] | None:
    """What runs a call of `module`, if a method is calling it."""
    found, call = _routing.value, context.active.value
    if found is None or call is None or call.casts is not found.casts or id(module) not in found.paths:
        return None

    @dispatcher.untraced
    def outermost(target: Target, batch: Batch) -> object:
        with not_routing():
            return found.call_module(found.paths[id(module)], target, batch)

    return outermost


def is_method(value: object, model: nn.Module) -> bool:
    """Also true of static and class methods, and of functions that were put on the instance."""
    if inspect.ismethod(value):
        return value.__self__ is model or value.__self__ is type(model)
    return inspect.isfunction(value) or isinstance(value, functools.partial)
