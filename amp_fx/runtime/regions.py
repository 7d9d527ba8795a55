"""Running code in the region of a module override. Dynamo traces this, and finds an autocast block."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import fx

from amp_fx.compat import dispatcher, graphs, state, tracers
from amp_fx.policy.rulebook import Scope
from amp_fx.policy.selection import Region
from amp_fx.runtime import casts, context

_MARK = "amp_fx.override."  # annotates the nodes that are traced inside an override's modules


def annotations(scope: Scope) -> dict[str, bool]:
    """What a node that is traced in `scope` gets as its custom metadata."""
    return {f"{_MARK}{index}": True for index in scope}


def overrides_at(node: fx.Node | None = None) -> Scope:
    """The overrides whose modules were running when `node`, or the next node, was traced."""
    return tuple(int(key.removeprefix(_MARK)) for key in graphs.annotations(node) if key.startswith(_MARK))


@tracers.constant_when_traced
@dispatcher.untraced
def is_inside(override: int) -> bool:
    """Whether a module that this override selects is running, in the graph that is being traced or around it."""
    call = context.active.value
    return override in (*(call.scope if call else ()), *overrides_at())


@functools.partial(dispatcher.untraced, callees=False)
def enter(region: Region, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call a module's method from outside its region."""
    if region.widens_inputs:
        args, kwargs = casts.widened(args, region.device), kwargs and casts.widened(kwargs, region.device)
    return run_inside(region, method, *args, **kwargs)


@functools.partial(dispatcher.untraced, callees=False)
def run_inside(region: Region, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call `function` as the code of a module with this region would."""
    device, dtype, enabled = region.device, region.dtype, region.enabled
    if torch.compiler.is_dynamo_compiling():
        with contextlib.nullcontext() if enabled is None else torch.autocast(device, dtype, enabled):  # noqa: SIM117
            with fx.traceback.annotate(annotations(region.scope)):
                return function(*args, **kwargs)
    if enabled is not None and _is_recorded():  # a tracer sees autocast blocks, and no other change of the state
        with torch.autocast(device, dtype, enabled):
            return _in_scope(region, function, args, kwargs)
    return _in_scope(region, function, args, kwargs)


@dispatcher.untraced
def _is_recorded() -> bool:
    return context.current().handler is not None


@functools.partial(dispatcher.untraced, callees=False)
def _in_scope(
    region: Region, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    outer = _enter_scope(region)
    try:
        # Dynamo would reuse a graph that it has made of this code outside the scope of an override of operators.
        return _without_dynamo(function, args, kwargs) if region.has_own_rules else function(*args, **kwargs)
    finally:
        _leave_scope(region.device, *outer)


@dispatcher.untraced
def _enter_scope(region: Region) -> tuple[context.Call, Scope, bool, bool | None, torch.dtype | None]:
    """`torch.autocast` would take as long as a small layer does. Returns what `_leave_scope` needs."""
    call, was_enabled = context.current(), torch.is_autocast_enabled(region.device)
    scope, call.scope = call.scope, (*call.scope, *region.scope)
    if region.enabled is not None:
        state.set_enabled(region.device, region.enabled)
    intercepts = region.has_own_rules or region.dtype is not None  # autocast's cache does not tell dtypes apart
    intercepted = dispatcher.set_intercepting(dispatcher.OVERRIDES, True) if intercepts else None
    outer_dtype = region.dtype and torch.get_autocast_dtype(region.device)
    if region.dtype is not None:
        state.set_dtype(region.device, region.dtype)
    return call, scope, was_enabled, intercepted, outer_dtype


@dispatcher.untraced
def _leave_scope(
    device: str,
    call: context.Call,
    scope: Scope,
    was_enabled: bool,
    intercepted: bool | None,
    dtype: torch.dtype | None,
) -> None:
    call.scope = scope
    state.set_enabled(device, was_enabled)
    if dtype is not None:
        state.set_dtype(device, dtype)
    if intercepted is not None:
        dispatcher.set_intercepting(dispatcher.OVERRIDES, intercepted)


@dispatcher.untraced
def _without_dynamo(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return function(*args, **kwargs)
