"""Tells whether a tensor has been written to, in any way: a version counter misses `.data`, NumPy and fused kernels.

The memory is marked as copy-on-write, with no copy left to share it. Whoever then asks for a pointer to write through
removes the mark, which moves nothing and costs nothing.
"""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from amp_fx.compat import tensors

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
    return _marks[memory], tensor.storage_offset()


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


def _address(tensor: Tensor) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset()  # type: ignore[attr-defined]


# It changes when a plain tensor is given other memory, by `tensor.data = ...`. Unlike `data_ptr`, it leaves the mark.
address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address)
