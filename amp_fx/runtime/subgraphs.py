"""Run the subgraphs of checkpoints and autograd functions as eager mode runs the originals.

Dynamo's own nodes for these are meant for a compiler. Run as they are, the first would redraw dropout
when it recomputes, and the second would bypass saved-tensor hooks and lose second derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from amp_fx.compat.state import State
from amp_fx.runtime import context


def checkpoint(body: Callable[..., object], *inputs: object, **options: Any) -> object:
    """Activation checkpointing of a subgraph, whose parameters Dynamo has turned into inputs."""
    call = context.active.value
    rulebook = None if call is None else call.rulebook
    # A re-entrant checkpoint treats its arguments and what it closes over differently.
    passed = [index for index, each in enumerate(inputs) if not isinstance(each, nn.Parameter)]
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
