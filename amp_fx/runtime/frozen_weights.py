"""The weights of a frozen module.

A weight that graphs only ever cast is stored in that dtype alone. Python in the model must still see
the original dtype (`x.to(self.weight.dtype)`), so during a call a stand-in takes its place:
a tensor with the old metadata and no memory.
"""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from amp_fx.compat import autograd, dispatcher, modules, switches, tensors, tracers
from amp_fx.compat.patching import Overlay
from amp_fx.runtime.context import WeightCasts
from amp_fx.runtime.weights import Originals, Outcome, Recipe, Showing, Weight, Weights, laid_out_like_a_cast
from amp_fx.support import copies, source, trees
from amp_fx.support.errors import AmpFxError
from amp_fx.support.threads import Turns


@dataclass(frozen=True, eq=False)
class _Constants:
    inputs: list[object]  # held, so that their ids are not reused
    watched: list[Tensor]  # the weights after a write to which `values` are stale
    versions: list[int]
    values: tuple[list[object], list[object]]  # outside inference mode, and in it, where no cast requires grad
    evaluate: Callable[[], list[object]]


class FrozenWeights(Weights, WeightCasts):
    """Owns the tensors of `model`, and the casts and constants that are made from them."""

    label = "frozen"
    is_trainable = False

    def __init__(self, model: nn.Module, originals: Originals, is_narrowed: bool, rounded: Iterable[str] = ()) -> None:
        Weights.__init__(self, model)
        WeightCasts.__init__(self)
        self.is_learning, self._originals = not is_narrowed, originals
        self._rounded = set(rounded)
        self._turns, self._widening = Turns(self._overlay), Turns[None](lambda _: self._widened())
        self._shown = {each: self._turns.take(each) for each in Showing}
        self._lock = threading.RLock()
        self._refresh()

    @staticmethod
    def sharing(model: nn.Module) -> "FrozenWeights":
        """A store that shares memory with `model`, until `separate` is called."""
        copy = copies.copy_model(model, share_memory=True)
        slots = {name: holder[key] for name, holder, key in modules.tensor_slots(copy)}
        originals = {name: (each.dtype, each.requires_grad) for name, each in slots.items()}
        for each in slots.values():
            each.requires_grad_(False)
        return FrozenWeights(copy, originals, is_narrowed=False)

    def for_copy(self, model: nn.Module) -> "FrozenWeights":
        return FrozenWeights(model, *self.pickled())

    def pickled(self) -> tuple[Originals, bool, set[str]]:
        return self._originals, not self.is_learning, self._rounded

    def by_name(self) -> Mapping[str, Weight]:
        return self._named

    def _refresh(self) -> None:
        """Start again from the tensors that the model has now."""
        self._casts.clear()
        self._constants: dict[object, _Constants] = {}
        self._latest: dict[Recipe, _Constants] = {}
        self._slots = [slot for slot in modules.tensor_slots(self.model) if slot[0] in self._originals]
        self._weights: dict[int, Weight] = {}  # by the id of the stored tensor, or of a stand-in
        self._named = {
            name: self._weights.setdefault(
                id(holder[key]), Weight(name, holder[key], *self._originals[name], name in self._rounded)
            )
            for name, holder, key in self._slots
        }
        self._hollow: dict[int, Weight] = {}  # by the storage of a stand-in
        self._wide: weakref.WeakKeyDictionary[torch.UntypedStorage, Weight] = weakref.WeakKeyDictionary()
        self._overlays = {Showing.STORED: Overlay(())}

    # What the model's Python sees

    def showing(self, showing: Showing) -> contextlib.AbstractContextManager[object]:
        return self._shown[showing]

    def _overlay(self, showing: Showing) -> Overlay:
        if showing not in self._overlays:
            with torch.inference_mode(False), tensors.no_modes():
                shown = {weight: self._stand_in(weight, showing) for weight in set(self._named.values())}
            slots = [(holder, key, self._named[name]) for name, holder, key in self._slots]
            entries = [(holder, key, weight.stored, shown[weight]) for holder, key, weight in slots]
            self._overlays[showing] = Overlay(entry for entry in entries if entry[2] is not entry[3])
        return self._overlays[showing]

    def _stand_in(self, weight: Weight, showing: Showing) -> Tensor:
        requires_grad, data = weight.requires_grad and showing is Showing.ORIGINAL, weight.stored.detach()
        if weight.is_narrowed:
            data = tensors.unreadable_like(data, weight.dtype, weight.loss)
            self._hollow[tensors.storage_id(data)] = weight
        elif not requires_grad:
            return weight.stored
        stand_in = copies.stand_in(weight.stored, copies.like(weight.stored, data, requires_grad))
        self._weights[id(stand_in)] = weight
        return stand_in

    def rounded(self, tensor: Tensor) -> Weight | None:
        weight = self._weights.get(id(tensor))
        return weight if weight and weight.is_rounded and weight.is_narrowed else None

    def readable_by_python(self) -> contextlib.AbstractContextManager[object]:
        return self._widening.take(None) if self._rounded else contextlib.nullcontext()

    def _widened(self) -> Overlay:
        wide: dict[Weight, Tensor] = {}
        entries = []
        for _, holder, key in self._slots:
            shown = holder[key]
            if (weight := self.rounded(shown)) is not None and weight.needs != {weight.stored.dtype}:
                with torch.inference_mode(False):
                    values = wide[weight] if weight in wide else weight.stored.detach().to(weight.dtype)
                    wide[weight] = copies.stand_in(
                        weight.stored, copies.like(weight.stored, values, shown.requires_grad)
                    )
                    self._wide[wide[weight].untyped_storage()] = weight
                entries.append((holder, key, shown, wide[weight]))
        return Overlay(entries)

    def readable(self, tensor: Tensor) -> Tensor:
        if (weight := self._weights.get(id(tensor))) is not None:
            return weight.stored
        narrowed = self._hollow.get(memory := tensors.storage_id(tensor))
        if memory and self._wide and (rounded := self._wide.get(tensor.untyped_storage())) is not None:
            return rounded.stored if copies.is_stand_in(tensor) else rounded.stored.detach()
        return tensor if narrowed is None else narrowed.stored.detach()

    def changed_by(self, change: Callable[[], Outcome], convert: Callable[[Tensor], Tensor] | None = None) -> Outcome:
        held = map(self.readable, (*self.model.parameters(), *self.model.buffers()))
        if convert is not None and all(convert(each) is each for each in held):
            return self.model  # type: ignore[return-value]
        with self._turns.take(Showing.STORED) as turn, self._lock:
            if turn is not Showing.STORED:
                raise AmpFxError("A frozen module cannot be converted or loaded from inside one of its own calls.")
            try:
                return change()
            finally:
                is_in_place = all(holder.get(key) is self._named[name].stored for name, holder, key in self._slots)
                self.renew() if is_in_place and convert is None else self._refresh()

    def renew(self) -> None:
        """A CUDA graph holds the addresses of the casts and constants, and never asks for them again."""
        with torch.inference_mode(False), torch.no_grad(), dispatcher.without_casting():
            super().renew()
            for found in {*self._constants.values(), *self._latest.values()}:
                pairs = zip(*map(tensors.tensors_in, (found.values[1], found.evaluate())), strict=True)
                for old, new in pairs:
                    if not tensors.share_memory(new, old):
                        old.untyped_storage().copy_(new.untyped_storage())
                found.versions[:] = tensors.versions(found.watched)

    # Gradients

    def needs_grad(self, inputs: Iterable[object]) -> bool:
        return any(isinstance(each, Tensor) and each.requires_grad and not self.holds(each) for each in inputs)

    def finish(self, result: Outcome) -> Outcome:
        """Without the history that leads only to stand-ins."""
        recorded = (
            [each for each in trees.named(result).values() if each.requires_grad] if torch.is_grad_enabled() else []
        )
        if not recorded or not all(map(copies.is_stand_in, autograd.leaves_behind(*recorded))):
            return result
        return trees.map_tensors(result, Tensor.detach)

    # Casts, for Python outside graphs and for recipes

    def casts(self) -> WeightCasts:
        return self

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._weights or tensors.storage_id(tensor) in self._hollow

    def compact(self, tensor: Tensor) -> Tensor | None:
        weight = self.rounded(tensor)
        return weight.stored if weight else None

    def forget(self) -> None:
        """Frozen weights stay as they are, and so do their casts."""

    def get(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        own = self._weights.get(id(weight))
        if (narrowed := own if own and own.is_narrowed else self._hollow.get(tensors.storage_id(weight))) is not None:
            narrowed.require(dtype)
            if dtype != narrowed.stored.dtype:  # of a compact weight
                return narrowed.stored.as_strided(weight.shape, weight.stride(), weight.storage_offset()).to(dtype)
            if own is None:  # a view of a stand-in
                view = narrowed.stored.as_strided(weight.shape, weight.stride(), weight.storage_offset())
                return _tracked(laid_out_like_a_cast(view), weight.requires_grad and torch.is_grad_enabled())
        elif own is None or dtype.itemsize > own.dtype.itemsize or tracers.traced_below_autocast():
            return weight.to(dtype)  # a tracer must see the cast, and no weight is kept in more room
        cast = own.stored if own.is_narrowed else super().get(own.stored, dtype)
        return _tracked(cast, weight.requires_grad and not torch.is_inference_mode_enabled())

    # Constants

    def constant_inputs(self, inputs: Mapping[int, Tensor], lasting: Iterable[int]) -> list[int]:
        others = {place for place in lasting if place in inputs and not inputs[place].requires_grad}
        return [place for place, each in inputs.items() if self.holds(each) or place in others]

    def prepare(self, recipe: Recipe, inputs: Sequence[object]) -> None:
        if self.is_learning:
            self._require(recipe, inputs)
        else:
            self.constants(recipe, inputs)

    def _require(self, recipe: Recipe, inputs: Sequence[object]) -> None:
        for place, dtype in zip(recipe.places, recipe.needs, strict=True):
            if (weight := self._weights.get(id(inputs[place]))) is not None:
                weight.require(dtype)

    def constants(self, recipe: Recipe, inputs: Sequence[object]) -> list[object]:
        given, found = [*map(inputs.__getitem__, recipe.places)], self._latest.get(recipe)
        if found is None or not all(map(operator.is_, given, found.inputs)):
            found = self._constants.get((recipe, *map(id, given)))  # one graph can serve several layers of one class
        if found is None or (found.watched and tensors.versions(found.watched) != found.versions):
            found = self._made(recipe, inputs, given)
        self._latest[recipe] = found
        return found.values[torch.is_inference_mode_enabled()]

    def _made(self, recipe: Recipe, inputs: Sequence[object], given: list[object]) -> _Constants:
        if switches.is_recording():
            raise AmpFxError("This frozen module has constants to compute. Call it once before the CUDA graph records.")
        self._require(recipe, inputs)
        stored = [self.readable(each) for each in given if isinstance(each, Tensor)]
        with torch.inference_mode(False), torch.no_grad():
            made = (evaluate := functools.partial(recipe.evaluate, None, self, *stored))()
            values = (list(map(_tracked, made, recipe.tracked)), made)
        copied = {
            place
            for value, places in zip(made, recipe.sources, strict=True)
            for place in places
            if not tensors.share_memory(value, stored[place]) and not stored[place].is_inference()
        }
        watched = [stored[place] for place in copied]
        found = _Constants(given, watched, tensors.versions(watched), values, evaluate)
        if all(map(self.holds, stored)):  # forward may rebind others at every call
            self._constants[recipe, *map(id, given)] = found
        return found

    def warn_of_outsiders(self, read: Iterable[Tensor]) -> None:
        if any(isinstance(each, nn.Parameter) and not self.holds(each) for each in read):
            source.warn(
                "freeze could not copy parameters that the model reaches from outside, through a global or a closure. "
                "The frozen module follows their changes. Make them attributes of the model."
            )

    # Narrowing

    def narrow_if_idle(self) -> None:
        with self._turns.take(Showing.STORED, wait=False) as turn, self._lock:
            if turn is Showing.STORED and self.is_learning:
                self._replace(self._narrowed())

    def narrow_as_read(self) -> bool:
        values = self._narrowed()
        self._replace(values)
        return bool(values)

    def round(self, names: set[str], whole: set[str], dtype: torch.dtype) -> dict[Weight, Tensor]:
        """The values for `separate`, of the weights that are stored compact. Those named in `whole` stay float32."""
        self._rounded |= names
        for name in whole:
            self._named[name].needs.add(None)
        with torch.inference_mode(False):
            return {each: each.stored.detach().to(dtype) for each in set(self._named.values()) if each.name in names}

    def separate(self, values: dict[Weight, Tensor], *, narrow: bool) -> None:
        """Stop sharing memory with the original model. Weights that get new `values` need no other copy."""
        values = values | (self._narrowed(skipped=values) if narrow else {})
        kept = list(dict.fromkeys(each for each in self._named.values() if each not in values))
        with torch.inference_mode(False):
            self._replace(values | dict(zip(kept, copies.cloned([each.stored for each in kept]), strict=True)))

    def _narrowed(self, skipped: Container[Weight] = ()) -> dict[Weight, Tensor]:
        """The new values of the weights that have only been read through one cast."""
        self.is_learning = False
        self._casts.clear()
        self._constants.clear()
        self._latest.clear()
        dtypes = {weight: _narrow_dtype(weight) for weight in self._named.values() if weight not in skipped}
        with torch.inference_mode(False):
            return {weight: weight.stored.to(dtype) for weight, dtype in dtypes.items() if dtype is not None}

    def _replace(self, values: dict[Weight, Tensor]) -> None:
        new = {id(weight.stored): copies.like(weight.stored, value, False) for weight, value in values.items()}
        for _, holder, key in self._slots:
            holder[key] = new.get(id(holder[key]), holder[key])
        self._refresh()


def _tracked(value: Outcome, requires_grad: bool) -> Outcome:
    if requires_grad and isinstance(value, Tensor):
        return copies.stand_in(value, copies.like(value, value.detach(), True))  # type: ignore[return-value]
    return value


def _narrow_dtype(weight: Weight) -> torch.dtype | None:
    if weight.is_narrowed or len(weight.needs) != 1 or (dtype := next(iter(weight.needs))) is None:
        return None
    if type(weight.stored) not in (Tensor, nn.Parameter) and not tensors.is_fake(weight.stored):  # such as a DTensor
        return None
    keeps_layout = torch.empty_like(weight.stored, device="meta").stride() == weight.stored.stride()
    return dtype if dtype.is_floating_point and dtype.itemsize < weight.dtype.itemsize and keeps_layout else None
