"""The way that the last call took, for a caller whose thread is in the same state as then.

Choosing a route, entering the policy and entering Dynamo take longer than a small model does. Here all that is one
comparison of dispatch keys, which tell of any tracer, transform or autocast around the call. A call that is
inside another transformed module takes no `Shortcut`, so each thread can use the same blocks again and again.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch

from amp_fx.compat import dispatcher, keys, state
from amp_fx.module.program import Program
from amp_fx.runtime import context
from amp_fx.runtime.context import Call
from amp_fx.support.batches import Batch
from amp_fx.support.errors import KERNEL_ERRORS
from amp_fx.support.threads import OnePerThread

if TYPE_CHECKING:
    from amp_fx.capture.dynamo.capturer import Capturer, Served

Target = Callable[..., object]

MISS = object()


class Shortcut(Protocol):
    """Holds for as long as the program has forgotten nothing, and the caller has the same keys."""

    def call(self, target: Target | None, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """The result of `target`, or else of the program's own. `MISS` if nothing has been done."""


class _Graph:
    """A graph that has served a call, without Dynamo around it. Every guard is still checked."""

    def __init__(self, served: "Served") -> None:
        self._frame, self._guarded = served.frame, OnePerThread(functools.partial(keys.forced, *served.keys))

    def call(self, target: Target, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        try:
            with self._guarded.value:
                if not self._frame.holds({"target": target, "args": args, "kwargs": kwargs}):
                    return MISS
            return self._frame.function(target, args, kwargs)
        except KERNEL_ERRORS:  # the graph has written to nothing, and the long way gives the model's own error
            return MISS


class ToGraph:
    """Straight to the graph that served a call which began with the keys `caller`."""

    def __init__(self, program: Program, served: "Served", caller: keys.Keys) -> None:
        self._program, self._caller, self._epoch = program, caller, program.epoch
        self._graph, settings = _Graph(served), program.settings
        # The casts of frozen weights outlast a call, and others must not.
        self._call = None if program.weights.is_trainable else Call(settings.rulebook, program.weights.casts())
        self._device, self._dtype = settings.device, settings.dtype
        # If not, the guards will tell when the caller's dtype has changed.
        self._sets_dtype = settings.enabled is not None and torch.get_autocast_dtype(self._device) != self._dtype

    def call(self, target: Target | None, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        program, active = self._program, context.active
        if keys.current() != self._caller or active.value is not None or program.epoch != self._epoch:
            return MISS
        with program.in_place():
            outer = _set_dtype(self._device, self._dtype) if self._sets_dtype else None
            try:
                active.value = self._call or Call(program.settings.rulebook)
                return self._graph.call(target or program.target, args, kwargs)
            finally:
                active.value = None
                if outer is not None:
                    torch.set_autocast_dtype(self._device, outer)


class Steps:
    """Runs the modules that one call of a method calls. A decoding step goes straight to the graph of the last.

    It lasts for that call alone, so the program forgets nothing meanwhile, and the method's route does the finishing.
    """

    def __init__(self, program: Program, capturer: "Capturer") -> None:
        self._program, self._capturer = program, capturer
        self._last: dict[str, tuple[keys.Keys, _Graph]] = {}  # by path, with the keys that the step began with

    @dispatcher.untraced
    def __call__(self, path: str, target: Target, batch: Batch) -> object:
        if (call := context.current()).scope and call.rulebook.overrides_operators(call.scope):
            return target(*batch.args, **batch.kwargs)  # no guard tells such a call from one outside the scope
        if not self._program.intercepts_always:  # a method such as `generate` turns grad off only after it has begun
            dispatcher.set_intercepting(torch.is_grad_enabled())
            state.clear_cache()  # which, unlike our casts, would miss a write to a weight
        caller, last = keys.current(), self._last.get(path)
        if last and last[0] == caller and (result := last[1].call(target, batch.args, batch.kwargs)) is not MISS:
            return result
        self._capturer.served.value = None
        result = self._capturer.run(path, target, batch)
        if (served := self._capturer.served.value) is not None and served.path == path:
            self._last[path] = caller, _Graph(served)
        return result


class ToAutocast:
    """Straight into an autocast block, for a program that has no graph and needs nothing more. See `is_possible`."""

    def __init__(self, program: Program, finish: Callable[[object], object]) -> None:
        self._program, self._caller, self._epoch, self._finish = program, keys.current(), program.epoch, finish
        self._device, self._dtype = program.settings.device, program.settings.dtype
        with program.running(has_graphs=False):
            self._inside = OnePerThread(functools.partial(keys.forced, *keys.current()))

    @staticmethod
    def is_possible(program: Program) -> bool:
        """Whether autocast alone follows the policy, and a call has nothing to do before or after the model's."""
        settings = program.settings
        is_settled = program.example is not None and not settings.keep_io_types and not program.can_be_edited
        return is_settled and not program.intercepts_always and settings.enabled is not None and _is_outermost()

    def call(self, target: Target | None, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        program, active = self._program, context.active
        if keys.current() != self._caller or program.epoch != self._epoch or not _is_outermost():
            return MISS
        blocks = program.for_backward()
        block = context.Together([program.in_place(), *blocks]) if blocks else program.in_place()
        outer = _set_dtype(self._device, self._dtype)
        torch.autocast_increment_nesting()
        try:
            active.value = program.new_call()
            with block, self._inside.value:
                return self._finish((target or program.target)(*args, **kwargs))
        finally:
            active.value = None
            torch.set_autocast_dtype(self._device, outer)
            torch.set_autocast_cache_enabled(True)
            torch.autocast_decrement_nesting()
            state.clear_cache()


def _set_dtype(device: str, dtype: torch.dtype) -> torch.dtype:
    """Returns the one before."""
    if (before := torch.get_autocast_dtype(device)) != dtype:
        torch.set_autocast_dtype(device, dtype)
    return before


def _is_outermost() -> bool:
    """Whether no call or autocast block is open around this one."""
    return context.active.value is None and not state.nesting() and torch.is_autocast_cache_enabled()
