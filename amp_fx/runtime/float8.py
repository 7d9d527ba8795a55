"""Products in float8, for inference. Each row of the activation, and each output of the weight, has its own scale.

A GPU that has float8 multiplies in it. Elsewhere the operands are rounded alike, and multiplied in float32.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from amp_fx.compat import tensors
from amp_fx.policy.products import Float8Product
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError
from amp_fx.support.invocation import counted_as

Value = TypeVar("Value")  # a tensor, or the node that stands for one

aten = torch.ops.aten
_LARGEST = torch.finfo(FLOAT8).max
_LEAST_PEAK = 1e-30  # so that a row of zeros has a scale


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The float8 values, and the scale of each row. A row with inf or NaN gives NaN, so that no overflow is hidden."""
    wide = rows.detach().float()
    scales = wide.abs().amax(-1, keepdim=True).clamp_min(_LEAST_PEAK) / _LARGEST
    return (wide / scales).to(FLOAT8).contiguous(), scales


def linear_by_scaled_mm(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The product on a GPU that has float8."""
    rows, scales = x.reshape(-1, x.shape[-1]), (x_scales.reshape(-1, 1), weight_scales.reshape(1, -1).contiguous())
    result = tensors.scaled_mm(
        rows, weight.contiguous().t(), *scales, None if bias is None else bias.detach(), None, dtype
    )
    return result.view(*x.shape[:-1], len(weight))


def linear_in_float32(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The same anywhere else."""
    rows = counted_as(x.float().reshape(-1, x.shape[-1]), FLOAT8)
    result = rows.mm(weight.float().contiguous().t()) * x_scales.reshape(-1, 1) * weight_scales.t()
    result = result if bias is None else result + bias.detach().float()
    return result.to(dtype).view(*x.shape[:-1], len(weight))


def linear_for(like: Tensor) -> Callable[..., Tensor]:
    """The product for the device of `like`. A GPU that is only faked is taken to be a recent one."""
    if not like.is_cuda or torch.version.hip:  # whose float8 is another format
        return linear_in_float32
    has_float8 = not torch.cuda.is_initialized() or torch.cuda.get_device_capability(like.device) >= (8, 9)
    return linear_by_scaled_mm if has_float8 else linear_in_float32


def without_backward(result: Tensor, *operands: Tensor | None) -> Tensor:
    """`result`, for which a backward pass is an error, and no silent zero."""
    is_recorded = torch.is_grad_enabled() and any(given is not None and given.requires_grad for given in operands)
    return _NoBackward.apply(result, *operands) if is_recorded else result


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, result: Tensor, *operands: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> NoReturn:
        raise AmpFxError(
            "A backward pass has reached a product in float8, which is for inference. "
            "Call the model under torch.no_grad(), or train it under a policy without float8."
        )


class Builder(Protocol[Value]):
    """Makes calls at once, or adds them to a graph."""

    def __call__(self, function: Callable[..., object], /, *args: Any) -> Value:
        """The result of one call."""

    def example(self, value: Value) -> Tensor:
        """A tensor with the rank and the device of `value`."""


def build(product: Float8Product, given: Sequence[Value], bias: Value | None, call: Builder[Value]) -> Value:
    """The calls that `product` stands for, from its operands and its 16-bit bias."""
    x, weight = given[product.activation], given[product.weight]
    is_transposed = product.is_reversed and call.example(x).dim() > 1
    x = call(aten.transpose.int, x, -2, -1) if is_transposed else x
    weight = call(aten.select.int, weight, 0, 0) if call.example(weight).dim() == 3 else weight
    weight = call(aten.t.default, weight) if product.transposes_weight else weight
    bias = call(aten.select.int, bias, 0, 0) if bias is not None and call.example(bias).dim() == 2 else bias
    pairs = [call(quantise, operand) for operand in (x, weight)]
    operands = [call(operator.getitem, pair, place) for pair in pairs for place in (0, 1)]
    result = call(linear_for(call.example(x)), *operands, bias, product.dtype)
    if is_transposed:
        result = call(aten.contiguous.default, call(aten.transpose.int, result, -2, -1))
    return call(without_backward, result, weight, x, bias)


@dataclass(frozen=True)
class Quantised:
    """Says of a weight that it is read, or stored, in float8 with a scale for each line along `axis`."""

    axis: int

    def of(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the scales, which have size 1 along the axis."""
        values, scales = quantise(weight.movedim(self.axis, -1))
        return values.movedim(-1, self.axis).contiguous(), scales.movedim(-1, self.axis).contiguous()


def rows_in(matrix: Tensor, weight: Tensor) -> tuple[Quantised, slice] | None:
    """How to quantise `weight` for its view `matrix`, and which of the scales those rows have. None if no way does."""
    (count, length), (step, stride) = matrix.shape, matrix.stride()
    start: Any = matrix.storage_offset() - weight.storage_offset()
    if not (weight.is_contiguous() and all(isinstance(number, int) for number in (count, length, step, stride, start))):
        return None
    axes = [axis for axis in range(weight.dim()) if (weight.shape[axis], weight.stride(axis)) == (length, stride)]
    block, first = divmod(start, length * stride) if axes else (0, 0)
    if stride == 1:  # each row is a block
        step, fits = step // length, first == 0 and step % length == 0
    else:  # all lie in one block
        fits = first + (count - 1) * step < stride
    first += block * stride
    return (Quantised(axes[0]), slice(first, first + (count - 1) * step + 1, step)) if axes and fits and step else None
