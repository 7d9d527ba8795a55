"""Autograd's history and its saved-tensor hooks, where they have no public API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def leaves_behind(*outputs: Tensor) -> list[Tensor]:
    """The tensors whose `grad` a backward pass from `outputs` would add to."""
    seen: set[Any] = set()
    pending = [each.grad_fn for each in outputs]
    while pending:
        if (node := pending.pop()) not in seen and node is not None:
            seen.add(node)
            pending += [successor for successor, _ in node.next_functions]
    reached = [node.variable for node in seen if isinstance(node, _C._functions.AccumulateGrad)]
    return reached + [each for each in outputs if each.is_leaf]


@contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """Hide what happens inside from the caller's saved-tensor hooks."""
    stack = []
    while (hooks := saved_tensor_hooks()) is not None:
        stack.append(hooks)
        pop_saved_tensor_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            push_saved_tensor_hooks(*hooks)


def as_non_leaf(tensor: Tensor) -> Tensor:
    """Give a fresh tensor a history, in place, so that it requires grad and can still be written to."""
    with torch.enable_grad():
        return _Identity.apply(tensor, tensor.new_empty((), dtype=torch.float32).requires_grad_())


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is running, if any."""
    return None if (number := _C._current_graph_task_id()) < 0 else number


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The pair that is in force."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


allows_saved_tensor_hooks: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
