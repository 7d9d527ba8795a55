"""Tensors that are kept for backward. Autograd does not check what a hook holds for writes, so these do."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from amp_fx.compat import tensors
from amp_fx.support.errors import AmpFxError

_RUNS, _RUN = 4, 8  # in the sample of a weight. Each run is a wait for memory, however long it is.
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

    __slots__ = ("_sample",)

    def __init__(self, tensor: Tensor, hooks: tensors.SavedTensorHooks | None) -> None:
        is_copied = tensor.dim() <= 1 or tensor.numel() <= _WORTH_A_COPY
        super().__init__(tensor.detach().clone() if is_copied else tensor, hooks)
        self._sample = None if is_copied or hooks else _Sample([self._held])

    def get(self) -> Tensor:
        value = super().get()
        if self._sample is not None:
            self._sample.check(value)
        return value


class KeptWeight:
    """A weight, which is there anyway. It is held itself too, so that its id is not reused."""

    __slots__ = ("_own", "_sample", "_version", "_weight")

    def __init__(self, weight: Tensor, detached: Tensor, sample: "_Sample") -> None:
        self._own, self._weight, self._version, self._sample = weight, detached, tensors.version(weight), sample

    def get(self) -> Tensor:
        """The weight, provided that it is as it was."""
        if tensors.version(self._weight) != self._version:
            raise AmpFxError(_WRITTEN)
        self._sample.check(self._weight)
        return self._weight


class _Sample:
    """Some values of each weight, to notice writes by `.data` and fused optimizers."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        alike: dict[object, dict[int, Tensor]] = {}
        for weight in weights:
            if type(weight) is Tensor and (count := weight.numel()) and 0 not in weight.stride():
                run = min(count, _RUN)
                runs = weight.as_strided((_RUNS, run), ((count - run) // (_RUNS - 1), 1))
                alike.setdefault((weight.device, weight.dtype, run), {})[id(weight)] = runs
        self._groups = [(views, _bits(views.values())) for views in alike.values()]
        self._unchanged: dict[int, bool | Tensor] = {}
        self._compared_in: int | None = None

    def check(self, weight: Tensor) -> None:
        """Raise if `weight` has changed. All are compared at once, and once in each backward pass."""
        if (current := tensors.backward_pass()) is None or current != self._compared_in:
            if not all(view.untyped_storage().nbytes() for views, _ in self._groups for view in views.values()):
                return  # FSDP has yet to gather some of them again
            self._compare()
            self._compared_in = current
        if isinstance(unchanged := self._unchanged.get(id(weight), True), Tensor):
            tensors.assert_later(unchanged, _WRITTEN)  # without waiting for the device
        elif not unchanged:
            raise AmpFxError(_WRITTEN)

    def _compare(self) -> None:
        for views, before in self._groups:
            same = (_bits(views.values()) == before).view(len(views), -1).all(1)
            self._unchanged.update(zip(views, same.tolist() if same.is_cpu else same, strict=True))


def kept_weights(weights: Sequence[Tensor]) -> dict[int, KeptWeight]:
    """Each weight as it is kept, by id. One sample for all takes less time than one for each."""
    sample = _Sample(detached := [weight.detach() for weight in weights])
    return {id(weight): KeptWeight(weight, values, sample) for weight, values in zip(weights, detached, strict=True)}


def _bits(views: Iterable[Tensor]) -> Tensor:
    """The values of `views` as bytes, in which a NaN equals itself."""
    return torch.cat(list(views)).view(torch.uint8)
