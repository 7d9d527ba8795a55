"""For code that names what a copy of its model no longer has: the original's tensors, or a 16-bit dtype."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import dispatcher, tensors
from amp_fx.support.devices import LOW_DTYPES


class OfCopy(torch.overrides.TorchFunctionMode):
    """A block in which each function gets the copy of a tensor, by the id of the original."""

    def __init__(self, copies: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        args, kwargs = tensors.tree_map_only(Tensor, lambda given: self._copies.get(id(given), given), (args, kwargs))
        return function(*args, **kwargs or {})


class AllInFloat32(tensors.TorchDispatchMode):
    """A block in which no operator reads or makes 16 bits, though the model or an exported graph may ask for them."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would give up on `torch.cond`, and in some versions for good."""
        return True

    def __torch_dispatch__(self, op: dispatcher.Op, types: object, args: Any = (), kwargs: Any = None) -> object:
        if isinstance(op, dispatcher.Op) and not (op.is_view or dispatcher.schema(op).is_mutable):
            args, kwargs = tensors.tree_map(_wide, (args, kwargs))
        return op(*args, **kwargs or {})


def _wide(value: object) -> object:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in LOW_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in LOW_DTYPES else value
