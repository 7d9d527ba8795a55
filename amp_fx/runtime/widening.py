"""Inside a module that is overridden to fp32, 16-bit weights are widened as they are read. Dynamo traces this.

So the module computes what `module.float()` would, and gradients reach the weights as they are. Buffers stay as they
are, since the model may write to them, except the statistics of a norm, which are written back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from amp_fx.compat import dispatcher, modules, tracers
from amp_fx.compat.patching import Replaced
from amp_fx.runtime import casts, context, regions
from amp_fx.support.devices import LOW_DTYPES

Block = contextlib.AbstractContextManager[object]


def blocks_for(members: Iterable[nn.Module]) -> list[Block]:
    """What makes the classes of these modules widen, where they have 16-bit tensors. Other threads are not affected."""
    narrow = {type(module) for module in members if any(map(_is_narrow, modules.own_tensors(module)))}
    blocks: list[Block] = [Replaced(cls, "__getattr__", _reading) for cls in narrow]
    return blocks + [Replaced(cls, "forward", _normalising) for cls in narrow if issubclass(cls, modules.NORM)]


def _as_read(module: nn.Module, value: object) -> object:
    """An attribute of `module`, as the running code is to see it."""
    is_weight = _is_narrow(value) and (isinstance(value, nn.Parameter) or isinstance(module, modules.NORM))
    device = _widened_device() if is_weight else None
    return value if device is None else casts.widened(value, device)


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in LOW_DTYPES


@tracers.constant_when_traced
@dispatcher.untraced
def _widened_device() -> str | None:
    """That of the running call, if its innermost override of a whole module is to fp32."""
    if (call := context.active.value) is None:
        return None
    return call.rulebook.device if call.rulebook.widens((*call.scope, *regions.overrides_at())) else None


@functools.cache  # so that guards find the same function at each call
def _reading(read: Callable[[nn.Module, str], object]) -> Callable[[nn.Module, str], object]:
    is_inherited = read is nn.Module.__getattr__  # which a symbolic tracer may yet replace

    def __getattr__(module: nn.Module, name: str) -> object:
        return _as_read(module, nn.Module.__getattr__(module, name) if is_inherited else read(module, name))

    return dispatcher.untraced(__getattr__, callees=False)


@functools.cache
def _normalising(forward: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(forward)
    def with_wide_statistics(norm: nn.Module, input: Tensor) -> object:
        if not norm.training or _widened_device() is None:
            return forward(norm, input)
        held = modules.buffers_of(norm)
        narrow = {name: buffer for name, buffer in held.items() if _is_narrow(buffer)}
        for name, buffer in narrow.items():
            held[name] = buffer.float()
        try:
            return forward(norm, input)
        finally:
            for name, buffer in narrow.items():
                held[name] = buffer.copy_(held[name])

    return dispatcher.untraced(with_wide_statistics, callees=False)
