"""Tensors that are kept for backward. Autograd does not check what a hook holds for writes, so these do."""

import torch
from torch import Tensor

from amp_fx.compat import tensors
from amp_fx.support.errors import AmpFxError

_SAMPLES = 61
_WRITTEN_WEIGHT = (
    "A weight was written to between forward and backward, and recompute=True needs it as it was, to cast it again. "
    "Call backward before the optimizer's step, or pass recompute=False."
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


class KeptWeight:
    """A weight, with a sample of its values, since `.data` and fused optimizers write without a new version."""

    __slots__ = ("_own", "_sample", "_sampled", "_version", "_weight")

    def __init__(self, weight: Tensor) -> None:
        self._own, self._weight, self._version = weight, weight.detach(), tensors.version(weight)
        self._sample = None
        if type(self._weight) is Tensor and (count := weight.numel()) and 0 not in weight.stride():
            step = count // _SAMPLES | 1
            self._sampled = self._weight.as_strided((-(-count // step),), (step,))
            self._sample = self._sampled.clone()

    def get(self) -> Tensor:
        """The weight, provided that it is as it was."""
        if tensors.version(self._weight) != self._version:
            raise AmpFxError(_WRITTEN_WEIGHT)
        if self._sample is None:
            return self._weight
        now, before = self._sampled, self._sample
        if not now.is_cpu:  # without waiting for the device
            tensors.assert_later(torch.isclose(now, before, 0, 0, equal_nan=True).all(), _WRITTEN_WEIGHT)
        elif not torch.equal(now, before) and not torch.allclose(now, before, 0, 0, equal_nan=True):
            raise AmpFxError(_WRITTEN_WEIGHT)
        return self._weight
