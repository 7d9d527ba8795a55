"""Tells each listener of the backward passes and the optimizer steps of this process, for as long as it lives."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from amp_fx.compat import dispatcher, tensors, training
from amp_fx.compat.training import Factors, Pass


class Ended(NamedTuple):
    """A backward pass that is a step of training."""

    losses: list[Tensor]
    factors: Factors
    returned: list[Tensor] | None  # the gradients, if they have not gone to `grad`


class Listener(Protocol):
    """What a watched run has to be told."""

    def after_backward(self, ended: Ended | None) -> None:
        """A pass has ended. None stands for one that gives no weight a gradient, or that has raised."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are ready, and the optimizer is about to use them."""


_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def listen(listener: Listener) -> Callable[[], object]:
    """Returns what ends it, which the death of `listener` does too."""
    hooks, reference = contextlib.ExitStack(), weakref.ref(listener)
    _listeners.add(listener)
    hooks.callback(lambda: _listeners.difference_update(filter(None, [reference()])))
    hooks.enter_context(training.each_backward.applied(_around_backward))
    hooks.enter_context(register_optimizer_step_pre_hook(lambda *step: _before_step(reference(), *step)))
    return weakref.finalize(listener, hooks.close)


@dispatcher.untraced
def _around_backward(backward: Pass) -> object:
    if tensors.backward_pass() is not None or tensors.is_faking():  # that of a checkpoint is part of the outer one
        return backward.run()
    losses, ended = [root for root in backward.roots if root.numel() == 1], None
    factors = Factors.of(losses[0]) if losses else Factors([])
    try:
        result = backward.run()
        if backward.accumulates or backward.gives_weights:
            ended = Ended(losses, factors, None if backward.accumulates else tensors.tensors_in(result))
        return result
    finally:
        for listener in list(_listeners):
            listener.after_backward(ended)


@dispatcher.untraced
def _before_step(
    listener: Listener | None, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if listener is None:
        return None
    if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
        listener.before_update(optimizer)
        return None

    def with_check() -> object:
        loss = closure()  # which makes the gradients
        listener.before_update(optimizer)
        return loss

    return ((args[0], with_check, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": with_check})
