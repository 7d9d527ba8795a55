"""Which calls float8 can make: products of an activation with a weight, whichever way they are spelt.

The demands are those of CUDA's kernel, on every device, so that a model gives the same wherever it runs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from amp_fx.compat import dispatcher, tensors
from amp_fx.support.invocation import Invocation

NAMES = ("aten.linear", "aten.addmm", "aten.mm", "aten.matmul", "aten.bmm")
COMPOSITES = {"aten.einsum": "aten.bmm", "aten.tensordot": "aten.mm"}  # which are opened up, and what they call
_MULTIPLE = 16


@dataclass(frozen=True)
class Float8Product:
    """Make the call as `linear(activation, weight, bias)` in float8. The places count the call's tensors."""

    dtype: torch.dtype  # of the result
    activation: int
    weight: int
    bias: int | None = None
    transposes_weight: bool = False  # it has a column for each output, and not a row
    is_reversed: bool = False  # the weight comes first, so the activation and the result are transposed


def in_float8(
    call: Invocation, device: str, dtype: torch.dtype, is_weight: Callable[[Tensor], bool]
) -> Float8Product | str:
    """How float8 makes `call`, or else why it cannot."""
    name, given = dispatcher.packet_name(call.op), call.tensors()
    if name not in NAMES:
        return "it is no product of two matrices"
    if not all(
        tensor.is_floating_point() and 2 <= tensor.itemsize <= 4 and tensor.device.type == device for tensor in given
    ):
        return "an operand cannot be cast"
    if name == "aten.linear":
        found = Float8Product(dtype, 0, 1, 2 if len(given) > 2 else None)
    else:
        left, right, bias = (1, 2, 0) if name == "aten.addmm" else (0, 1, None)
        if (is_reversed := is_weight(given[left])) == is_weight(given[right]):
            return "both operands are weights" if is_reversed else "neither operand is a weight"
        activation, weight = (right, left) if is_reversed else (left, right)
        found = Float8Product(dtype, activation, weight, bias, not is_reversed, is_reversed)
    return _obstacle(found, call) or found


def has_fit_sizes(rows: int, columns: int) -> bool:
    """Whether float8 takes a weight of these sizes."""
    return bool(rows and columns) and not (rows % _MULTIPLE or columns % _MULTIPLE)


def _obstacle(product: Float8Product, call: Invocation) -> str:
    given = call.tensors()
    activation, weight = given[product.activation], given[product.weight]
    if any(tensor.layout != torch.strided or tensor.is_nested or tensors.is_distributed(tensor) for tensor in given):
        return "an operand is sparse, nested or sharded"
    if not (weight.dim() == 2 or (weight.dim() == activation.dim() == 3 and weight.shape[0] == 1)):
        return "its weight is no single matrix"
    rows, columns = weight.shape[-2:]
    if not has_fit_sizes(rows, columns):
        return f"{_MULTIPLE} does not divide the sizes of its weight, {rows} x {columns}"
    if any(call.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta")):
        return "it has a factor"
    outputs = columns if product.transposes_weight else rows
    if product.bias is not None and (
        product.is_reversed or given[product.bias].shape not in ((outputs,), (1, outputs))
    ):
        return "what it adds is no bias"
    return ""
