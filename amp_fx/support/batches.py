"""The arguments of one call: examples, and the batches of `compare` and `tune`."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from amp_fx.compat import modules, tensors
from amp_fx.support.errors import ArgumentError

Inputs = Tensor | tuple[object, ...] | list[object] | None
Keywords = Mapping[str, object] | None


@dataclass(frozen=True)
class Batch:
    """Positional and keyword arguments."""

    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)

    @staticmethod
    def of(batch: object, argument: str) -> "Batch":
        """From a tensor, a tuple of positional arguments, or a mapping of keyword arguments."""
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, Tensor):
            return Batch((batch,))
        if isinstance(batch, Mapping):
            return Batch((), dict(batch))
        if isinstance(batch, tuple | list):  # a DataLoader turns tuples into lists
            return Batch(tuple(batch))
        raise ArgumentError(
            f"{argument}: a batch is a tensor, a tuple of positional arguments or a mapping of keyword "
            f"arguments; got a {type(batch).__name__}."
        )

    @staticmethod
    def of_examples(inputs: Inputs, kwargs: Keywords) -> "Batch | None":
        """From the arguments `example_inputs` and `example_kwargs`."""
        if not isinstance(inputs, Tensor | tuple | list | None):
            fix = "Pass keyword arguments as example_kwargs." if isinstance(inputs, Mapping) else ""
            raise ArgumentError(f"example_inputs must be a tuple or one tensor; got a {type(inputs).__name__}. {fix}")
        if not isinstance(kwargs, Mapping | None):
            raise ArgumentError(f"example_kwargs must be a mapping; got a {type(kwargs).__name__}.")
        if inputs is None and kwargs is None:
            return None
        return Batch(Batch.of(() if inputs is None else inputs, "example_inputs").args, dict(kwargs or {}))

    def fits(self, function: Callable[..., object]) -> bool:
        """Whether `function` can be called with this batch."""
        with contextlib.suppress(ArgumentError):
            self.check_fits(function, "")
            return True
        return False

    def check_fits(self, function: Callable[..., object], argument: str) -> None:
        """Raise an error that names `argument`, unless `function` can be called with this batch."""
        if (signature := modules.signature_of(function)) is None:
            return
        try:
            signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise ArgumentError(f"{argument} do not fit the model's signature ({names}): {error}.") from None

    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments."""
        return tensors.tensors_in((self.args, self.kwargs))

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with each tensor converted. A tensor that is passed twice stays one tensor."""
        converted = {id(tensor): convert(tensor) for tensor in self.tensors()}
        return Batch(*tensors.tree_map_only(Tensor, lambda tensor: converted[id(tensor)], (self.args, self.kwargs)))

    def copy(self) -> "Batch":
        """A batch that a model can write to without harm to this one."""
        return self.map(clone)

    def deep_copy(self) -> "Batch":
        """A batch in which objects, such as caches, are copies too."""
        memo = {id(tensor): clone(tensor) for tensor in self.tensors()}
        return Batch(*copy.deepcopy((self.args, self.kwargs), memo))


@dataclass(frozen=True, kw_only=True)
class FileBatch(Batch):
    """A batch that was read from a file, which errors then name."""

    path: Path


@dataclass(frozen=True)
class HostBatch:
    """A batch that is kept for later, and so takes none of an accelerator's memory."""

    batch: Batch
    devices: dict[int, torch.device]  # of the tensors that came from elsewhere, by id
    follows_model: bool  # its tensors are for wherever the model goes

    @staticmethod
    def of(batch: Batch, *, follows_model: bool) -> "HostBatch":
        """Tensors that are in host memory already are not copied."""
        devices = {}

        def to_host(tensor: Tensor) -> Tensor:
            if tensor.is_cpu or not tensors.has_plain_memory(tensor):
                return tensor
            devices[id(moved := _moved(tensor, torch.device("cpu")))] = tensor.device
            return moved

        return HostBatch(batch.map(to_host), devices, follows_model)

    def placed(self, home: torch.device | None) -> Batch:
        """The batch as it was, for a model that is now on `home`."""
        default = home if self.follows_model else None
        if home is None and not self.devices:
            return self.batch
        return self.batch.map(lambda tensor: _moved(tensor, self.devices.get(id(tensor), default) or tensor.device))


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    if tensor.is_meta or (tensor.numel() > 1 and not any(tensor.stride())):  # an outline, which has one value at most
        value = 0 if tensor.is_meta else tensor[(0,) * tensor.dim()].item()
        filled = torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape)
        return filled.detach().requires_grad_(tensor.requires_grad)
    return clone(tensor, device)


def clone(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A copy that is a leaf, and requires grad, if `tensor` is and does."""
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        made = tensor.detach().clone() if device is None else tensor.detach().to(device)
        made.requires_grad_(tensor.requires_grad)
        made = made if tensor.is_leaf else made.clone()
    vars(made).update(vars(tensor))  # such as the marks that make a size dynamic
    return made
