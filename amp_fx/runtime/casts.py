"""The casts for which a plain `Tensor.to` would not do: in graphs, at the edge of a region, and for export."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, state, tensors
from amp_fx.compat.dispatcher import Function
from amp_fx.compat.patching import patch
from amp_fx.policy.rules import is_eligible, widest
from amp_fx.runtime import context
from amp_fx.support import trees
from amp_fx.support.devices import LOW_DTYPES
from amp_fx.support.trees import Tree


def one_node(function: Function) -> Function:
    """When a graph is traced again, keep the call as it is."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        proxy = next((leaf for leaf in tensors.tree_leaves((args, kwargs)) if isinstance(leaf, fx.Proxy)), None)
        if proxy is None:
            return function(*args, **kwargs)
        return proxy.tracer.create_proxy("call_function", call, args, kwargs)

    return call  # type: ignore[return-value]


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a leaf once for the whole call, however many graphs use it, as autocast's cache does."""
    call = None if torch.compiler.is_dynamo_compiling() else context.active.value
    if call is None or not weight.requires_grad or torch.is_inference_mode_enabled():
        return weight.to(dtype)
    if (made := call.casts.made(weight, dtype)) is not None:  # as at every decoding step but the first
        return made
    return call.casts.cast(weight, dtype) if context.is_cached_by_autocast(weight) else weight.to(dtype)


def forget_weight_casts() -> None:
    """Stands for the author's `torch.clear_autocast_cache()`."""
    if not torch.compiler.is_dynamo_compiling():
        _clear_caches()


@dispatcher.untraced
def _clear_caches() -> None:
    state.clear_cache()
    if not torch.compiler.is_dynamo_compiling() and (call := context.active.value) is not None:
        call.casts.forget()


@patch("torch.optim:Optimizer._optimizer_step_code")
def cleared_by_optimizers(after_step: Callable[[object], None]) -> Callable[[object], None]:
    """A method that trains is one autocast block, in which the model would go on using its first weights."""

    def stepped(optimizer: object) -> None:
        after_step(optimizer)
        if context.active.value is not None:
            _clear_caches()

    return stepped


class _Recast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, source: Tensor, converted: Tensor) -> Tensor:
        return converted.detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # autograd widens it to the dtype of the source


def reuse_cast(source: Tensor, converted: Tensor) -> Tensor:
    """A second cast of `source` that shares memory with the first, but sends its gradient back alone."""
    return _Recast.apply(source, converted)


@one_node
def cast(value: object, dtype: torch.dtype, device: str) -> object:
    """Cast what is eligible in `value`, for graphs that were traced without knowing dtypes or devices."""
    if type(value) is list or type(value) is tuple:
        return type(value)(cast(item, dtype, device) for item in value)
    return cast_weight(value, dtype) if is_eligible(value, device) and value.dtype != dtype else value


@one_node
def promoted_dtype(values: list[object], low: torch.dtype, device: str) -> torch.dtype:
    """The dtype for an operator under the `promote` rule."""
    return widest(tensors.tree_leaves(values), device, low)


@one_node
def fp32_if_eligible(value: object, device: str) -> torch.dtype | None:
    """The dtype argument for an operator under the `fp32_set_opt_dtype` rule."""
    return torch.float32 if is_eligible(value, device) else None


HUGE = 1e37  # a number of this size stands for the largest that its dtype has


@one_node
def limit_for(number: float, like: Tensor) -> float:
    """A limit of float32, or a large part of one, as that of the dtype of `like`. A number that fits stays."""
    own, wide = torch.finfo(like.dtype), torch.finfo(torch.float32)
    if abs(number) > own.max:
        return number / wide.max * own.max
    return max(number, own.tiny) if number == wide.tiny else number


@one_node
def mask_for(mask: Tensor, like: Tensor) -> Tensor:
    """`mask`, whose limits of float32 are those of the dtype of `like`."""
    if like.dtype not in LOW_DTYPES or mask.dtype != torch.float32:
        return mask
    most = torch.finfo(like.dtype).max
    limited = torch.where(mask.isfinite() & (mask.abs() >= HUGE), mask.clamp(-most, most), mask)
    return limited.to(like.dtype) if mask.dim() == 0 else limited


def widened(inputs: Tree, device: str) -> Tree:
    """The inputs of a module that is overridden to fp32, with their floating tensors in float32."""

    def widen(leaf: object) -> object:
        if isinstance(leaf, fx.Proxy):
            return cast(leaf, torch.float32, device)
        return leaf.float() if is_eligible(leaf, device) and leaf.dtype != torch.float32 else None

    made = trees.changed(inputs, widen, opens_registered=False)
    return inputs if made is None else made


_WIDENED = ((torch.float32, torch.float16), (torch.float32, torch.bfloat16))


class WideningWrites(torch.overrides.TorchFunctionMode):
    """For export: converts what `index_copy_` writes into a static cache to that cache's dtype. Dynamo traces this.

    Eager autocast raises there, but fake tensors do not, so the exported program would be made, and could not run.
    """

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if function is Tensor.index_copy_ and len(args) == 4 and (args[0].dtype, args[3].dtype) in _WIDENED:
            # For `to`, a strict export would add a check of the dtype, and get it wrong.
            args = (*args[:3], torch.empty_like(args[3], dtype=args[0].dtype).copy_(args[3]))
        return function(*args, **kwargs or {})
