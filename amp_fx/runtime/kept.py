"""Tensors that are kept for backward. Autograd does not check what a hook holds for writes, so these do."""

import torch
from torch import Tensor

from amp_fx.compat import switches, tensors, writes
from amp_fx.support.errors import AmpFxError

_WORTH_A_COPY = 4096  # elements
_WRITTEN = (
    "A weight or another tensor was written to between forward and backward, and recompute=True needs it as it was. "
    "Call backward before the optimizer's step or that write, or pass recompute=False."
)


class Kept:
    """A value that is kept as autograd would keep it: by the caller's saved-tensor hooks, if there are any."""

    __slots__ = ("_held", "_unpack", "_version")

    def __init__(self, tensor: Tensor, hooks: tensors.SavedTensorHooks | None) -> None:
        self._version, self._unpack = tensors.version(tensor), hooks and hooks[1]
        self._held = hooks[0](tensor.detach()) if hooks else tensor.detach()  # or a result would hold its own history

    def get(self) -> Tensor:
        """The value, as it was."""
        if self._unpack:
            return self._unpack(self._held).detach()
        if tensors.version(self._held) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of size {list(self._held.shape)} is at version {tensors.version(self._held)}; "
                f"expected version {self._version} instead."
            )
        return self._held


class KeptExposed(Kept):
    """A kept buffer, argument or result, which batch norm or `.data` can write to unseen."""

    __slots__ = ("_checksum",)

    def __init__(self, tensor: Tensor, hooks: tensors.SavedTensorHooks | None) -> None:
        is_copied = tensor.dim() <= 1 or tensor.numel() <= _WORTH_A_COPY
        super().__init__(tensor.detach().clone() if is_copied else tensor, hooks)
        self._checksum = None if is_copied else _Checksum(tensor.detach())

    def get(self) -> Tensor:
        value = super().get()
        if self._checksum is not None and (not self._unpack or self._checksum.is_of(value)):  # a hook may compress it
            self._checksum.check(value)
        return value


class KeptWeight:
    """A weight, which is there anyway. It is held itself too, so that its id is not reused."""

    __slots__ = ("_checksum", "_own", "_version", "_weight")

    def __init__(self, weight: Tensor) -> None:
        self._own, self._weight, self._version = weight, weight.detach(), tensors.version(weight)
        self._checksum = _Checksum(self._weight)

    def get(self) -> Tensor:
        """The weight, provided that it is as it was."""
        if tensors.version(self._weight) != self._version:
            raise AmpFxError(_WRITTEN)
        self._checksum.check(self._weight)
        return self._weight


class _Checksum:
    """Sums over all the bits of a tensor, to notice writes by `.data` and fused optimizers."""

    __slots__ = ("_checked_in", "_memory", "_sums")

    def __init__(self, tensor: Tensor) -> None:
        can_read = tensors.has_plain_memory(tensor) and not switches.is_recording()
        self._sums = writes.checksum(tensor) if can_read else None
        self._memory = tensors.storage_id(tensor)
        self._checked_in: int | None = None

    def is_of(self, tensor: Tensor) -> bool:
        """Whether `tensor` is in the memory that was summed."""
        return tensors.storage_id(tensor) == self._memory

    def check(self, tensor: Tensor) -> None:
        """Raise if `tensor` has changed: at once on the CPU, and else as the backward pass ends, with no wait now."""
        current = tensors.backward_pass()
        if self._sums is None or switches.is_recording() or (current is not None and current == self._checked_in):
            return
        self._checked_in, sums = current, writes.checksum(tensor)
        if sums.is_cpu or current is None:
            _require(torch.equal(sums, self._sums))
        else:
            same = (sums == self._sums).all()
            tensors.after_backward(lambda: _require(bool(same)))


def _require(is_unchanged: bool) -> None:
    if not is_unchanged:
        raise AmpFxError(_WRITTEN)
