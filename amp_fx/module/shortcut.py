"""The way to the graph that served the last call, for a caller whose thread is in the same state as then.

Choosing a route, entering the policy and entering Dynamo take longer than a small model does. Here all that is one
comparison of dispatch keys, and every guard is still checked.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from amp_fx.compat import keys
from amp_fx.module.program import Program
from amp_fx.runtime import context
from amp_fx.runtime.context import Call
from amp_fx.support.errors import KERNEL_ERRORS

if TYPE_CHECKING:
    from amp_fx.capture.capturer import Served

MISS = object()


class Shortcut:
    """`caller` has the keys with which the call began, which tell of any tracer, transform or autocast around it."""

    def __init__(self, program: Program, served: "Served", caller: keys.Keys) -> None:
        self._program, self._caller, self._epoch = program, caller, program.epoch
        self._frame, self._guarded = served.frame, served.keys
        self._device, self._dtype = program.settings.device, program.settings.dtype
        # The casts of frozen weights outlast a call, and others must not.
        self._call = None if program.weights.is_trainable else Call(program.settings.rulebook, program.weights.casts())
        self._sets_dtype = program.settings.enabled is not None

    def call(self, target: Callable[..., object] | None, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """The result, or `MISS` if nothing has been done."""
        program, active = self._program, context.active
        if keys.current() != self._caller or active.value is not None or program.epoch != self._epoch:
            return MISS
        outer, blocks = torch.get_autocast_dtype(self._device), program.blocks()
        if blocks:
            context.enter(blocks)
        try:
            if self._sets_dtype and outer != self._dtype:
                torch.set_autocast_dtype(self._device, self._dtype)
            target = target or program.target
            with keys.forced(*self._guarded):
                holds = self._frame.holds({"target": target, "args": args, "kwargs": kwargs})
            if not holds:
                return MISS
            active.value = self._call or Call(program.settings.rulebook)
            return self._frame.function(target, args, kwargs)
        except KERNEL_ERRORS:  # the graph has changed nothing, and the long way gives the model's own error
            return MISS
        finally:
            active.value = None
            if outer != self._dtype:
                torch.set_autocast_dtype(self._device, outer)
            if blocks:
                context.leave(blocks)
