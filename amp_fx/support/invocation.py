"""A call of an aten operator, as a value, and the matrix work that it does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import dispatcher
from amp_fx.compat.dispatcher import Op

_LISTS = (list, tuple)
_COUNTED_AS = "amp_fx_counted_as"


@dataclass(slots=True)
class Invocation:
    """One call of an operator, with its arguments as the dispatcher passes them."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def named(self) -> dict[str, Any]:
        """The arguments that were passed, by name."""
        return dict(zip(dispatcher.argument_names(self.op), self.args, strict=False)) | self.kwargs

    def tensors(self) -> list[Tensor]:
        """The tensor arguments, from left to right."""
        found = []
        for value in (*self.args, *self.kwargs.values()):
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, _LISTS):
                found += [item for item in value if isinstance(item, Tensor)]
        return found

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Invocation":
        """The same call on converted tensors. They are visited in the order in which autocast casts them."""

        def visit(value: Any) -> Any:
            if isinstance(value, _LISTS):
                return [visit(item) for item in value]
            return convert(value) if isinstance(value, Tensor) else value

        step = -1 if dispatcher.casts_right_to_left() else 1
        values = [*map(visit, (*self.args, *self.kwargs.values())[::step])][::step]
        count = len(self.args)
        return Invocation(self.op, tuple(values[:count]), dict(zip(self.kwargs, values[count:], strict=True)))

    def updated_statistics(self) -> list[Tensor]:
        """The running statistics that a normalisation writes to, which its schema does not admit."""
        named = self.named() if "running_mean" in dispatcher.argument_names(self.op) else {}
        if not (named.get("training") or named.get("use_input_stats")):
            return []
        return [named[name] for name in ("running_mean", "running_var") if named.get(name) is not None]


def counted_as(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Let a product whose first operand this is count as work in `dtype`, which it only emulates."""
    vars(operand)[_COUNTED_AS] = dtype
    return operand


def count_flops(totals: dict[torch.dtype, int], invocation: Invocation, result: object) -> None:
    """Add the work of one call that has reached its kernel to `totals`, under its dtype."""
    from torch.utils.flop_counter import flop_registry

    args, name = invocation.args, dispatcher.packet_name(invocation.op).removesuffix("_")  # in place or not
    if formula := flop_registry.get(dispatcher.find_op(name)):
        work = formula(*args, **invocation.kwargs, out_val=result)
    elif name.startswith("aten._scaled_dot_product") and "backward" not in name:
        query, key, value = args[:3]
        work = 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    elif name in ("aten._grouped_mm", "aten.grouped_mm"):  # each row, or each slice, meets one matrix of the group
        work = 2 * args[0].numel() * args[1].shape[-1]
    elif name in ("aten.mkldnn_rnn_layer", "aten._cudnn_rnn"):
        matrices = [weight for weight in (args[1:3] if "mkldnn" in name else args[1]) if weight.dim() == 2]
        work = 2 * args[0].shape[:-1].numel() * sum(weight.numel() for weight in matrices)
    elif name == "aten._trilinear" and isinstance(result, Tensor):  # of a bilinear layer
        work = 2 * result.shape[:-1].numel() * args[1].numel()
    elif name in ("aten._euclidean_dist", "aten._cdist_forward") and isinstance(result, Tensor):
        work = 2 * result.numel() * args[0].shape[-1]
    elif name in ("aten.dot", "aten.mv", "aten.addmv"):
        work = 2 * args[-2].numel()
    else:
        return
    dtype = getattr(first := invocation.tensors()[0], _COUNTED_AS, first.dtype)
    totals[dtype] = totals.get(dtype, 0) + int(work)
