"""Tells whether a tensor has been written to, in any way: a version counter misses `.data`, NumPy and fused kernels.

The memory is marked as copy-on-write, with no copy left to share it. Whoever then asks for a pointer to write through
removes the mark, which moves nothing and costs nothing.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import tensors

_PLACES = 251  # a prime, so that the rows of a matrix start at different places
_Guards: Any = torch._C._dynamo.guards.TensorGuards
_numbers = itertools.count()
_marks: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()
_is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def stamp(tensor: Tensor) -> object:
    """A value that stays the same only while the values of `tensor` do."""
    if not tensors.has_plain_memory(tensor) or not tensor.numel():
        return tensors.version(tensor)
    memory = tensor.untyped_storage()
    if not _is_marked(tensor) or memory not in _marks:
        _marks[memory] = next(_numbers)
        # Memory that cannot grow is also NumPy's, another process's or a file's, which write without asking.
        if memory.resizable() and not (tensor.is_cpu and memory.is_shared()):
            with tensors.no_modes(), torch.no_grad():
                torch._lazy_clone(tensor)
    return _marks[memory]


def checksum(tensor: Tensor) -> Tensor:
    """Sums over all the bits of a plain tensor. Each word goes into the sum for its place, so a swap shows too."""
    raw = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    if (whole := len(raw) // (8 * _PLACES) * 8 * _PLACES) == 0:
        return raw.clone()
    return torch.cat([raw[:whole].view(torch.int64).view(-1, _PLACES).sum(0).view(torch.uint8), raw[whole:]])


def stamp_of_outsider(tensor: Tensor) -> object:
    """A `stamp` for a tensor of the user's, which must not get the mark: some versions then fail to resize it."""
    if not tensors.has_plain_memory(tensor) or not tensor.is_cpu:  # to read an accelerator's would stall it
        return tensor.shape, stamp(tensor)
    with tensors.no_modes():
        return tensor.shape, checksum(tensor).numpy().tobytes()


class Layouts:
    """Tells whether `tensor.data = ...` has given any of some plain tensors other memory, or another view of it."""

    def __init__(self, held: list[Tensor]) -> None:
        self._held, self._memory = held, [tensor.detach() for tensor in held]  # kept, so that no address is used again
        self._addresses, self._is_like = [*map(_address, held)], self._matcher()

    def _matcher(self) -> Callable[..., bool]:
        """Dynamo's guard of sizes and strides is the fastest way to ask. It also fails if the thread's mode changes."""
        return _Guards(*self._held, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def are_unchanged(self) -> bool:
        """Whether each is still where it was."""
        if not self._is_like(*self._held):
            with tensors.no_modes():  # a tracer would record the sizes
                now, before = ([(found.shape, found.stride()) for found in held] for held in (self._held, self._memory))
            if now != before:
                return False
            self._is_like = self._matcher()
        return [*map(_address, self._held)] == self._addresses


def forgive(tensor: Tensor) -> None:
    """Mark `tensor` again with the stamp that it had, after code that has taken its address only to read it."""
    if (number := _marks.get(memory := tensor.untyped_storage())) is not None:
        stamp(tensor)
        _marks[memory] = number


def is_from_file(tensor: Tensor) -> bool:
    """Whether `tensor` alone fills memory that `torch.load` has made, for which `stamp` changes each time."""
    if not (tensors.has_plain_memory(tensor) and tensor.is_cpu):
        return False
    memory = tensor.untyped_storage()
    return not memory.resizable() and not memory.is_shared() and memory.nbytes() == tensor.nbytes


def _address_in_older_torch(tensor: Tensor) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset()  # type: ignore[attr-defined]


_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_in_older_torch)  # `data_ptr` unmarks
