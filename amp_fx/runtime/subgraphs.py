"""Checkpoints and autograd functions, whose code runs again in backward, after the call has ended.

Their subgraphs run as eager mode runs the originals. Dynamo's own nodes for these are meant for a compiler: the
first would redraw dropout, and the second would bypass saved-tensor hooks and lose second derivatives.

For one that no graph holds, PyTorch restores autocast. That is enough only for the device's own policy, and
only where the modules would not start calls of their own, as those of an applied model do.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from amp_fx.compat import dispatcher
from amp_fx.compat.patching import patch
from amp_fx.compat.state import State
from amp_fx.runtime import context

_RUNS_BACKWARD = ("apply", "apply_boxed")  # the methods of a node that autograd calls


def backward_under_policy() -> AbstractContextManager[object]:
    """A block in which checkpoints and autograd functions store their code together with the running call."""
    _watch_functions()
    return _plain.applied()


@patch("torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl|_checkpoint_without_reentrant_generator")
def _plain(start: Callable[..., object]) -> object:
    """A checkpoint must recompute under the policy of its first run."""
    return _starting(start)


@functools.cache
def _watch_functions() -> None:
    """A custom backward may turn autocast on again, as `custom_bwd` and a re-entrant checkpoint do.

    This lasts, since each change of the class visits the subclass of every autograd function.
    """

    @dispatcher.untraced
    def __init__(node: Any) -> None:
        call = context.active.value
        if call is not None and call.install is not None and not node._forward_cls.__module__.startswith("amp_fx."):
            for name in filter(functools.partial(hasattr, node), _RUNS_BACKWARD):
                vars(node)[name] = _resumable(_weakly(getattr(node, name)))

    torch.autograd.function.BackwardCFunction.__init__ = __init__  # type: ignore[method-assign, assignment]


def _weakly(method: Any) -> Callable[..., object]:
    """A node that held its own method would keep its saved tensors until the garbage is collected."""
    reference: Any = weakref.WeakMethod(method)
    return lambda *args: reference()(*args)


@functools.cache
def _starting(start: Callable[..., object]) -> Callable[..., object]:
    return dispatcher.untraced(lambda function, *args, **kwargs: start(_resumable(function), *args, **kwargs))


def _resumable(function: Callable[..., object]) -> Callable[..., object]:
    if (call := context.active.value) is None or (install := call.install) is None:
        return function
    # Until backward, this must hold none of the call's casts.
    like = replace(call, casts=context.WeightCasts(), handler=None, run_step=None)

    def again(*args: object, **kwargs: object) -> object:
        if context.active.value is not None:
            return function(*args, **kwargs)
        with (
            context.running(replace(like, casts=context.WeightCasts()), State.current()),
            install(),
            backward_under_policy(),
        ):
            return function(*args, **kwargs)

    return again


def checkpoint(body: Callable[..., object], *inputs: object, **options: Any) -> object:
    """Activation checkpointing of a subgraph, whose parameters Dynamo has turned into inputs."""
    call = context.active.value
    rulebook = None if call is None else call.rulebook
    # A re-entrant checkpoint treats its arguments and what it closes over differently.
    passed = [index for index, value in enumerate(inputs) if not isinstance(value, nn.Parameter)]
    closed_over = [None if index in passed else each for index, each in enumerate(inputs)]

    def run(*values: object) -> object:
        merged = closed_over.copy()
        for index, value in zip(passed, values, strict=True):
            merged[index] = value
        if rulebook is None or context.active.value is not None:
            return body(*merged)
        with context.running(context.Call(rulebook), State.current().off()):  # a recomputation
            return body(*merged)

    return torch.utils.checkpoint.checkpoint(run, *(inputs[index] for index in passed), **options)


def autograd_function(
    forward: Callable[..., object], backward: Callable[..., object], *inputs: object, **places: Sequence[int]
) -> object:
    """Apply the autograd function whose two halves are these subgraphs."""
    return _Traced.apply(forward, backward, places, *inputs)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, places: dict[str, Sequence[int]], *inputs: object) -> object:
        outputs, saved = forward(*inputs)
        listed = outputs if isinstance(outputs, tuple | list) else (outputs,)
        ctx.body = backward
        ctx.places = [place for place in places["saved_for_backward_idx"] if isinstance(saved[place], Tensor)]
        ctx.others = [None if place in ctx.places else each for place, each in enumerate(saved)]
        ctx.save_for_backward(*(saved[place] for place in ctx.places))
        ctx.mark_dirty(*(listed[place] for place in places.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(listed[place] for place in places["non_differentiable_idx"]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> object:
        saved = ctx.others.copy()
        for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
            saved[place] = tensor
        return None, None, None, *ctx.body(*gradients, *saved)
