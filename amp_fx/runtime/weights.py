"""The weights of a frozen module.

A weight that graphs only ever cast is stored in that dtype alone. Python in the model must still see
the original dtype (`x.to(self.weight.dtype)`), so for the length of a call a stand-in takes its place:
a tensor with the old metadata and no memory.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx.compat import graphs, modules, tensors
from amp_fx.runtime.context import WeightCasts
from amp_fx.runtime.overlay import Overlay
from amp_fx.support import copies
from amp_fx.support.errors import AmpFxError


@dataclass(eq=False)
class Weight:
    """A parameter, buffer or tensor attribute, with what it was like in the model."""

    name: str
    stored: Tensor
    dtype: torch.dtype
    requires_grad: bool
    needs: set[torch.dtype | None] = field(default_factory=set)  # None stands for its own values

    @property
    def is_narrowed(self) -> bool:
        """Whether the original values are gone."""
        return self.stored.dtype != self.dtype

    @property
    def loss(self) -> str:
        """The error for a call that needs the original values."""
        return (
            f"This call needs the {self.dtype} values of {self.name!r}, but freeze dropped them and kept only "
            f"{self.stored.dtype}. Freeze a module whose example inputs take this path, or use the unfrozen one."
        )


class FrozenWeights(WeightCasts):
    """Owns the tensors of `model`, and the casts and constants that are made from them."""

    def __init__(self, model: nn.Module, originals: dict[str, tuple[torch.dtype, bool]], settled: bool) -> None:
        super().__init__()
        self.model, self.settled = model, settled
        self.originals = originals  # the dtype and requires_grad that each tensor had, by name
        self.refresh()

    @staticmethod
    def sharing(model: nn.Module) -> "FrozenWeights":
        """A snapshot that still shares memory with `model`, until it is `settle`d."""
        copy = copies.copy_model(model, share_memory=True)
        slots = {name: holder[key] for name, holder, key in modules.tensor_slots(copy)}
        originals = {name: (each.dtype, each.requires_grad) for name, each in slots.items()}
        for each in slots.values():
            each.requires_grad_(False)
        return FrozenWeights(copy, originals, settled=False)

    def for_copy(self, model: nn.Module) -> "FrozenWeights":
        """The snapshot of a copy of this one's model."""
        return FrozenWeights(model, self.originals, self.settled)

    def refresh(self) -> None:
        """Start again from the tensors that the model has now."""
        self._casts.clear()
        self.folds: dict[Any, Any] = {}
        self._slots = [slot for slot in modules.tensor_slots(self.model) if slot[0] in self.originals]
        self.weights: dict[int, Weight] = {}
        for name, holder, key in self._slots:
            self.weights.setdefault(id(holder[key]), Weight(name, holder[key], *self.originals[name]))
        self._seen_as: dict[int, tuple[Weight, Tensor]] = {
            key: (each, each.stored) for key, each in self.weights.items()
        }
        self._hollow: dict[int, Weight] = {}
        self._overlays: dict[bool, Overlay] = {}

    def overlay(self, requires_grad: bool) -> Overlay:
        """Show the model its weights as they were. Some kernels look at `requires_grad` even under no_grad."""
        if requires_grad not in self._overlays:
            with torch.inference_mode(False), tensors.no_modes():
                shown = {key: self._stand_in(each, requires_grad) for key, each in self.weights.items()}
            entries = [(holder, key, holder[key], shown.get(id(holder[key]))) for _, holder, key in self._slots]
            changed = [entry for entry in entries if entry[3] is not None and entry[3] is not entry[2]]
            self._overlays.setdefault(requires_grad, Overlay(changed))
        return self._overlays[requires_grad]

    def _stand_in(self, weight: Weight, requires_grad: bool) -> Tensor:
        flag, data = requires_grad and weight.requires_grad, weight.stored.detach()
        if weight.is_narrowed:
            data = tensors.unreadable_like(data, weight.dtype, weight.loss)
            self._hollow[tensors.storage_id(data)] = weight
        shown = copies.like(weight.stored, data, flag) if flag or weight.is_narrowed else weight.stored
        self._seen_as[id(shown)] = (weight, shown)
        return shown

    def weight(self, tensor: Tensor) -> Weight | None:
        """The weight that `tensor` is, or stands in for."""
        return self._seen_as.get(id(tensor), (None,))[0]

    def note(self, tensor: Tensor, needs: torch.dtype | None) -> None:
        """Record that a graph reads `tensor` only as `needs`, or else as it is."""
        if (weight := self.weight(tensor)) is not None:
            weight.needs.add(needs)
            if weight.is_narrowed and needs != weight.stored.dtype:
                raise AmpFxError(weight.loss)

    def readable(self, tensor: Tensor) -> Tensor:
        """The stored values behind `tensor`."""
        weight = self.weight(tensor)
        return weight.stored if weight is not None and weight.is_narrowed else tensor

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._seen_as or tensors.storage_id(tensor) in self._hollow

    def get(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        narrowed = self._hollow.get(tensors.storage_id(weight))
        if narrowed is None:
            is_kept = self.holds(weight) and not graphs.traced_below_autocast()  # a tracer must see the cast
            return super().get(weight, dtype) if is_kept else weight.to(dtype)
        if narrowed.stored.dtype != dtype:
            raise AmpFxError(narrowed.loss)
        if id(weight) not in self._seen_as:  # a view of a stand-in
            return laid_out_like_a_cast(
                narrowed.stored.as_strided(weight.shape, weight.stride(), weight.storage_offset())
            )
        tracked = weight.requires_grad and not torch.is_inference_mode_enabled()
        return narrowed.stored.detach().requires_grad_() if tracked else narrowed.stored

    def settle(self, *, narrow: bool, copy: bool) -> None:
        """Narrow the weights that have only been read through one cast, and `copy` the others."""
        dtypes = {key: _narrow_dtype(weight) if narrow else None for key, weight in self.weights.items()}
        kept = {key: self.weights[key].stored for key, dtype in dtypes.items() if copy and dtype is None}
        with torch.inference_mode(False), torch.no_grad():
            self._casts.clear()
            self.folds.clear()
            values = {key: self.weights[key].stored.to(dtype) for key, dtype in dtypes.items() if dtype is not None}
            values |= zip(kept, copies.cloned(list(kept.values())), strict=True)
            replacements = {key: copies.like(self.weights[key].stored, each, False) for key, each in values.items()}
        for _, holder, name in self._slots:
            holder[name] = replacements.get(id(holder[name]), holder[name])
        self.settled = narrow
        self.refresh()


def _narrow_dtype(weight: Weight) -> torch.dtype | None:
    if len(weight.needs) != 1 or (dtype := next(iter(weight.needs))) is None:
        return None
    if type(weight.stored.data) is not Tensor and not tensors.is_fake(weight.stored):  # such as a DTensor
        return None
    keeps_layout = torch.empty_like(weight.stored, device="meta").stride() == weight.stored.stride()
    return dtype if dtype.is_floating_point and dtype.itemsize < weight.dtype.itemsize and keeps_layout else None


def laid_out_like_a_cast(value: Tensor) -> Tensor:
    """A slice of a weight that is already narrow has gaps, which a real cast would have closed."""
    return value if torch.empty_like(value, device="meta").stride() == value.stride() else value.clone()
