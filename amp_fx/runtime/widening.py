"""Inside a module that is overridden to fp32, 16-bit weights are widened as they are read. Dynamo traces this.

So the module computes what `module.float()` would, and gradients reach the weights as they are. Buffers stay as they
are, since the model may write to them, except the statistics of a norm, which are written back.

What such a module returns may reach a 16-bit norm, whose kernel refuses float32. That norm is then widened too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from amp_fx.compat import dispatcher, modules, tracers
from amp_fx.compat.patching import Replaced
from amp_fx.policy.selection import Region
from amp_fx.runtime import casts, context, regions
from amp_fx.support.devices import LOW_DTYPES

Block = contextlib.AbstractContextManager[object]


_NORMS = (modules.NORM, nn.GroupNorm, nn.LayerNorm)


def members(model: nn.Module, overridden: list[nn.Module]) -> list[nn.Module]:
    """One for each class among the modules that may be widened: a narrow one, or else one that may be converted."""
    norms = (module for module in model.modules() if isinstance(module, _NORMS)) if overridden else ()
    found = (*(inner for module in overridden for inner in module.modules()), *norms)
    holding = (module for module in found if any(held is not None for held in modules.own_tensors(module)))
    return list({type(module): module for module in sorted(holding, key=_has_narrow)}.values())


def blocks_for(members: Iterable[nn.Module]) -> list[Block]:
    """What makes the classes of these modules widen, where they have 16-bit tensors. Other threads are not affected."""
    narrow = {type(module) for module in members if _has_narrow(module)}
    blocks: list[Block] = [Replaced(cls, "__getattr__", _reading) for cls in narrow]
    return blocks + [Replaced(cls, "forward", _normalising) for cls in narrow if issubclass(cls, _NORMS)]


def _as_read(module: nn.Module, value: object) -> object:
    """An attribute of `module`, as the running code is to see it."""
    is_weight = _is_narrow(value) and (isinstance(value, nn.Parameter) or isinstance(module, modules.NORM))
    device = _widened_device() if is_weight else None
    return value if device is None else casts.widened(value, device)


def _has_narrow(module: nn.Module) -> bool:
    return any(map(_is_narrow, modules.own_tensors(module)))


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in LOW_DTYPES


@tracers.constant_when_traced
@dispatcher.untraced
def _widened_device() -> str | None:
    """That of the running call, if its innermost override of a whole module is to fp32."""
    if (call := context.active.value) is None:
        return None
    return call.rulebook.device if call.rulebook.widens((*call.scope, *regions.overrides_at())) else None


@tracers.constant_when_traced
@dispatcher.untraced
def _any_widening_region() -> tuple[str, bool, bool, int] | None:
    """The fields of the region of an override to fp32, in the running call."""
    if (call := context.active.value) is None:
        return None
    places = (place for place in range(len(call.rulebook.policy.overrides)) if call.rulebook.widens((place,)))
    return next(((call.rulebook.device, False, True, place) for place in places), None)


@functools.cache  # so that guards find the same function at each call
def _reading(read: Callable[[nn.Module, str], object]) -> Callable[[nn.Module, str], object]:
    is_inherited = read is nn.Module.__getattr__  # which a symbolic tracer may yet replace

    def __getattr__(module: nn.Module, name: str) -> object:
        return _as_read(module, nn.Module.__getattr__(module, name) if is_inherited else read(module, name))

    return dispatcher.untraced(__getattr__, callees=False)


@functools.cache
def _normalising(forward: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(forward)
    def widening(norm: nn.Module, /, *args: object, **kwargs: object) -> object:
        if _widened_device() is not None:
            return with_wide_statistics(norm, *args, **kwargs)
        gets_wide = bool(args) and isinstance(args[0], Tensor) and args[0].dtype == torch.float32
        if gets_wide and _is_narrow(getattr(norm, "weight", None)) and (found := _any_widening_region()) is not None:
            return regions.run_inside(Region(*found), with_wide_statistics, norm, *args, **kwargs)
        return forward(norm, *args, **kwargs)

    @functools.partial(dispatcher.untraced, callees=False)
    def with_wide_statistics(norm: nn.Module, /, *args: object, **kwargs: object) -> object:
        if not norm.training:
            return forward(norm, *args, **kwargs)
        held = modules.buffers_of(norm)
        narrow = {name: buffer for name, buffer in held.items() if _is_narrow(buffer)}
        for name, buffer in narrow.items():
            held[name] = buffer.float()
        try:
            return forward(norm, *args, **kwargs)
        finally:
            for name, buffer in narrow.items():
                held[name] = buffer.copy_(held[name])

    return dispatcher.untraced(widening, callees=False)
