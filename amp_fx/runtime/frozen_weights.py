"""The weights of a frozen module.

A weight that is only ever cast is stored in that dtype alone. Python in the model must still see the original
dtype (`x.to(self.weight.dtype)`), so during a call a `StandIn` takes its place.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from amp_fx.compat import dispatcher, modules, switches, tensors, writes
from amp_fx.compat.patching import Overlay
from amp_fx.runtime import float8, scaled_weights
from amp_fx.runtime.float8 import Quantised
from amp_fx.runtime.narrowing import fits, only_need, refuse_unfit, warn_of_unfit
from amp_fx.runtime.weights import TRACED_AS, Originals, Recipe, StandIn, Weight, WeightView
from amp_fx.support import copies, source, trees
from amp_fx.support.errors import AmpFxError
from amp_fx.support.threads import Turns

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class _Constants:
    inputs: list[object]  # held, so that their ids are not reused
    watched: list[Tensor]  # the weights after a write to which `values` are stale
    stamps: list[object]
    values: tuple[list[object], list[object]]  # outside inference mode, and in it, where no cast requires grad
    evaluate: Callable[[], list[object]]


class FrozenWeights:
    """Owns the tensors of `model`, and the casts and constants that are made from them."""

    def __init__(self, model: nn.Module, originals: Originals, is_narrowed: bool, rounded: Iterable[str] = ()) -> None:
        self.model, self._originals, self._rounded = model, originals, set(rounded)
        self.is_narrowing_pending = not is_narrowed  # until calls have shown which precisions can be dropped
        self._turns = Turns(self._overlay)
        self._blocks = {view: self._turns.take(view) for view in WeightView}
        self._lock = threading.RLock()
        self.by_name: dict[str, Weight] = {}
        self._refresh()

    @staticmethod
    def sharing(model: nn.Module) -> "FrozenWeights":
        """A store that shares memory with `model`, until `separate` is called."""
        copy = copies.copy_model(model, share_memory=True)
        slots = {name: holder[key] for name, holder, key in modules.tensor_slots(copy)}
        originals = {name: (tensor.dtype, tensor.requires_grad) for name, tensor in slots.items()}
        for tensor in slots.values():
            tensor.requires_grad_(False)
        return FrozenWeights(copy, originals, is_narrowed=False)

    def state(self) -> tuple[Originals, bool, set[str]]:
        """The arguments beside the model, for a copy or a pickle."""
        return self._originals, not self.is_narrowing_pending, self._rounded

    def _refresh(self) -> None:
        """Start again from the tensors that the model has now."""
        self._constants: dict[object, _Constants] = {}
        self._latest: dict[Recipe, _Constants] = {}
        self._slots = [slot for slot in modules.tensor_slots(self.model) if slot[0] in self._originals]
        needs = {name: weight.needs for name, weight in self.by_name.items()}
        self._weights: dict[int, Weight] = {}  # by the id of the stored tensor, or of a stand-in
        self.by_name = {
            name: self._weights.setdefault(
                id(holder[key]),
                Weight(
                    name,
                    holder[key],
                    *self._originals[name],
                    name in self._rounded,
                    needs.get(name, set()),
                    scaled_weights.find(self.model, name, holder[key], self._originals),
                ),
            )
            for name, holder, key in self._slots
        }
        self._overlays = {WeightView.STORED: Overlay(())}
        stored = [weight.stored for weight in self._weights.values()]
        self._layouts = writes.Layouts([*filter(tensors.has_plain_memory, stored)])

    # What the model's Python sees

    def swapped_in(self, view: WeightView) -> contextlib.AbstractContextManager[object]:
        """A block in which the model has its weights in this view."""
        if not self._layouts.are_unchanged():  # stand-ins and constants keep the old memory
            with self._turns.take(WeightView.STORED) as turn, self._lock:
                if turn is WeightView.STORED:
                    self._refresh()
        return self._blocks[view]

    def _overlay(self, view: WeightView) -> Overlay:
        if view in self._overlays:
            return self._overlays[view]
        # Norms and their like hold no matrix and are seldom cast, so they are spared the cost of a `StandIn`.
        with_matrix = {id(holder) for name, holder, _ in self._slots if self.by_name[name].stored.dim() > 1}
        # cuDNN moves the weights of a recurrent layer to memory of its own. A `StandIn` stays where it is.
        layers = (module for module in self.model.modules() if isinstance(module, nn.RNNBase))
        recurrent = {id(weight) for layer in layers for weight in layer.parameters()}
        shown: dict[Weight, Tensor] = {}
        entries = []
        for name, holder, key in self._slots:
            if (weight := self.by_name[name]) not in shown:
                with torch.inference_mode(False):
                    shown[weight] = self._shown(weight, view, id(holder) in with_matrix, id(weight.stored) in recurrent)
            entries += [(holder, key, weight.stored, shown[weight])] if shown[weight] is not weight.stored else []
        if view is WeightView.ORIGINAL:
            self._overlays[view] = Overlay(entries)
            self._weights |= {id(tensor): weight for weight, tensor in shown.items()}
        return Overlay(entries)

    def _shown(self, weight: Weight, view: WeightView, is_likely_cast: bool, is_pinned: bool) -> Tensor:
        stored, is_original = weight.stored, view is WeightView.ORIGINAL
        if weight.is_rounded and not is_original and weight.needs != {stored.dtype}:  # a tracer must see it widened
            return copies.stand_in(stored, stored.to(weight.dtype))
        requires_grad = weight.requires_grad and is_original
        is_likely_cast &= is_original and (weight.dtype == torch.float32 or is_pinned) and type(stored) is nn.Parameter
        if not (weight.is_narrowed or requires_grad or is_likely_cast):
            return stored
        with tensors.no_modes():
            data = tensors.unreadable_like(stored, weight.dtype) if weight.is_narrowed else stored.detach()
            shown = copies.like(stored, data, requires_grad)
            if (weight.is_narrowed or is_likely_cast) and type(data) is Tensor:
                # Autocast's casts of it are worth answering if they are kept, or tell what can be dropped.
                is_cast = weight.needs - {None} or (self.is_narrowing_pending and not weight.needs)
                plain = shown
                shown = (
                    StandIn.of(weight, plain, is_whole=True)
                    if weight.is_narrowed or is_cast or is_pinned
                    else copies.like(stored, data, requires_grad)
                )
                vars(shown)[TRACED_AS] = plain  # so that one graph holds before narrowing and after
        return copies.stand_in(stored, shown)

    def rounded(self, tensor: Tensor) -> Weight | None:
        """The weight that `tensor` stands in for, if it is stored compact."""
        weight = self._weights.get(id(tensor))
        return weight if weight and weight.is_rounded and weight.is_narrowed else None

    def readable(self, tensor: Tensor) -> Tensor:
        """The values behind a tensor that was taken from the model, perhaps while another thread was calling it."""
        original = copies.original(tensor)
        return original.stored() if isinstance(original, StandIn) else original

    def changed_by(self, change: Callable[[], Value], convert: Callable[[Tensor], Tensor] | None = None) -> Value:
        """Load the tensors by `change`, or let it `convert` each of them."""
        held = map(self.readable, (*self.model.parameters(), *self.model.buffers()))
        if convert is not None and all(convert(tensor) is tensor for tensor in held):
            return self.model  # type: ignore[return-value]
        scaled = (weight.stored for weight in self.by_name.values() if weight.scales is not None)
        if convert is not None and any(convert(stored[:0]).dtype != stored.dtype for stored in scaled):
            raise AmpFxError(scaled_weights.NO_CONVERSION)
        with self._turns.take(WeightView.STORED) as turn, self._lock:
            if turn is not WeightView.STORED:
                raise AmpFxError("A frozen module cannot be converted or loaded from inside one of its own calls.")
            try:
                return change()
            finally:
                is_in_place = all(holder.get(key) is self.by_name[name].stored for name, holder, key in self._slots)
                self._renew() if is_in_place and convert is None else self._refresh()

    def _renew(self) -> None:
        """Update the casts and constants where they are, since a CUDA graph holds their addresses."""
        with torch.inference_mode(False), torch.no_grad(), dispatcher.without_casting():
            for weight in set(self.by_name.values()):
                weight.casts = {
                    dtype: (writes.stamp(weight.stored), cast.copy_(weight.stored))
                    for dtype, (_, cast) in weight.casts.items()
                }
            for found in {*self._constants.values(), *self._latest.values()}:
                pairs = zip(*map(tensors.tensors_in, (found.values[1], found.evaluate())), strict=True)
                for old, new in pairs:
                    if not tensors.share_memory(new, old):
                        old.untyped_storage().copy_(new.untyped_storage())
                found.stamps[:] = map(self._stamp, found.watched)

    # Gradients

    def needs_grad(self, inputs: Iterable[object]) -> bool:
        """Whether autograd has anything to record, for a computation from `inputs` and these weights."""
        return any(isinstance(tensor, Tensor) and tensor.requires_grad and not self.holds(tensor) for tensor in inputs)

    def detached(self, result: Value) -> Value:
        """`result` without its history, if that leads only to stand-ins."""
        recorded = (
            [tensor for tensor in trees.named(result).values() if tensor.requires_grad]
            if torch.is_grad_enabled()
            else []
        )
        if not recorded or not all(map(copies.is_stand_in, tensors.leaves_behind(*recorded))):
            return result
        return trees.map_tensors(result, Tensor.detach)

    # Casts, for recipes

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of these weights."""
        return id(tensor) in self._weights

    def get(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """The one cast of a tensor that every graph uses."""
        weight = self._weights.get(id(stored))
        return stored.to(dtype) if weight is None else weight.cast(dtype)

    def quantised(self, stored: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The float8 values and the scales of a view of a tensor."""
        weight = self._weights.get(id(stored))
        return float8.quantise(matrix) if weight is None else weight.quantised(matrix)

    # Constants

    def constant_inputs(self, inputs: Mapping[int, Tensor], lasting: Iterable[int]) -> list[int]:
        """Which of a graph's `inputs` to fold. Those at `lasting` are the same in each call."""
        others = {place for place in lasting if place in inputs and not inputs[place].requires_grad}
        return [place for place, value in inputs.items() if self.holds(value) or place in others]

    def prepare(self, recipe: Recipe, inputs: Sequence[object]) -> None:
        """Get ready to run a folded graph on these inputs. Casting must be off."""
        if self.is_narrowing_pending:
            self._require(recipe, inputs)
        else:
            self.constants(recipe, inputs)

    def _require(self, recipe: Recipe, inputs: Sequence[object]) -> None:
        for place, need in zip(recipe.places, recipe.needs, strict=True):
            if (weight := self._weights.get(id(inputs[place]))) is not None:
                weight.require(need)

    def constants(self, recipe: Recipe, inputs: Sequence[object]) -> list[object]:
        """The constants of a folded graph, for these inputs."""
        given, found = [*map(inputs.__getitem__, recipe.places)], self._latest.get(recipe)
        if found is None or not all(map(operator.is_, given, found.inputs)):
            found = self._constants.get((recipe, *map(id, given)))  # one graph can serve several layers of one class
        if found is None or (found.watched and [*map(self._stamp, found.watched)] != found.stamps):
            found = self._made(recipe, inputs, given)
            if switches.is_recording():  # they have no values until a replay, which makes them again
                return found.values[torch.is_inference_mode_enabled()]
        self._latest[recipe] = found
        return found.values[torch.is_inference_mode_enabled()]

    def _stamp(self, tensor: Tensor) -> object:
        return writes.stamp(tensor) if id(tensor) in self._weights else writes.stamp_of_outsider(tensor)

    def forgive_reads(self, recipe: Recipe) -> None:
        """A compiler's kernels ask for the address of each input, as they would to write to it."""
        for tensor in self._latest[recipe].watched if recipe in self._latest else ():
            if tensors.has_plain_memory(tensor) and (self.holds(tensor) or not tensor.is_cpu):
                writes.forgive(tensor)

    def _made(self, recipe: Recipe, inputs: Sequence[object], given: list[object]) -> _Constants:
        self._require(recipe, inputs)
        stored = [self.readable(value) for value in given if isinstance(value, Tensor)]
        with torch.inference_mode(False), torch.no_grad():
            made = (evaluate := functools.partial(recipe.evaluate, None, self, *stored))()
            values = (list(map(_tracked, made, recipe.tracked)), made)
        copied = {
            place
            for value, places in zip(made, recipe.sources, strict=True)
            for place in places
            if not tensors.share_memory(value, stored[place])
        }
        watched = [stored[place] for place in copied]
        found = _Constants(given, watched, [*map(self._stamp, watched)], values, evaluate)
        if all(map(self.holds, stored)) and not switches.is_recording():  # forward may rebind others at every call
            self._constants[recipe, *map(id, given)] = found
        return found

    def warn_of_outsiders(self, read: Iterable[Tensor]) -> None:
        """A graph reads these tensors, which the model does not hold."""
        if any(isinstance(value, nn.Parameter) and not self.holds(value) for value in read):
            source.warn(
                "freeze could not copy parameters that the model reaches from outside, through a global or a closure. "
                "The frozen module follows their changes. Make them attributes of the model."
            )

    # Narrowing

    def narrow_if_idle(self) -> None:
        """Drop the precision that no call has needed, if one has read any weight and none is running."""
        if switches.is_recording():  # the CUDA graph keeps their addresses
            self.is_narrowing_pending = False
        if not any(weight.needs - {None} for weight in self.by_name.values()):
            return
        with self._turns.take(WeightView.STORED, wait=False) as turn, self._lock:
            if turn is WeightView.STORED and self.is_narrowing_pending:
                self._replace(self._narrowed())

    def narrow_as_read(self) -> bool:
        """Drop the precision that nothing has needed so far. Returns whether there was any."""
        values = self._narrowed()
        self._replace(values)
        return bool(values)

    def round(self, dtypes: Mapping[str, torch.dtype], whole: set[str]) -> dict[Weight, Tensor]:
        """The values for `separate`, of the weights that are stored compact. Those named in `whole` stay float32."""
        self._rounded |= {*dtypes}
        for path, module in self.model.named_modules():
            if keys := [key for key, _ in module.named_parameters(recurse=False) if f"{path}.{key}" in dtypes]:
                module.register_load_state_dict_pre_hook(functools.partial(refuse_unfit, keys))
        for name in whole:
            self.by_name[name].needs.add(None)
        with torch.inference_mode(False):
            return {
                weight: weight.stored.detach().to(dtypes[weight.name])
                for weight in set(self.by_name.values())
                if weight.name in dtypes
            }

    def own_memory(self) -> None:
        """After unpickling. Writes to a file's memory cannot be seen, so whatever has a cast moves out of it."""
        for weight in self.by_name.values():
            stored = weight.stored
            if not weight.is_narrowed and stored.dim() > 1 and writes.is_from_file(stored):
                stored.data = stored.detach().clone()

    def widen_unfit(self, state: Mapping[str, Tensor], prefix: str) -> bool:
        """Before `state` is loaded, store in float32 each compact weight that it would not fit. Returns if any."""
        slots = {name: holder[key] for name, holder, key in modules.tensor_slots(self.model, remove_duplicate=False)}
        given = {self.rounded(tensor): state[prefix + name] for name, tensor in slots.items() if prefix + name in state}
        unfit = [weight for weight, new in given.items() if weight and not fits(new, weight.stored.dtype)]
        if unfit:
            warn_of_unfit([weight.name for weight in unfit], unfit[0].stored.dtype)
            with self._turns.take(WeightView.STORED), self._lock, torch.inference_mode(False):
                self._rounded -= {name for name, tensor in slots.items() if self.rounded(tensor) in unfit}
                self._replace({weight: weight.stored.to(weight.dtype) for weight in unfit})
        return bool(unfit)

    def separate(self, values: dict[Weight, Tensor], *, narrow: bool) -> None:
        """Stop sharing memory with the original model. Weights that get new `values` need no other copy."""
        values = values | (self._narrowed(skipped=values) if narrow else {})
        kept = list(dict.fromkeys(weight for weight in self.by_name.values() if weight not in values))
        with torch.inference_mode(False):
            self._replace(values | dict(zip(kept, copies.cloned([weight.stored for weight in kept]), strict=True)))

    def _narrowed(self, skipped: Container[Weight] = ()) -> dict[Weight, Tensor]:
        """The new values of the weights that have only been read through one cast."""
        self.is_narrowing_pending = False
        for weight in self.by_name.values():
            weight.casts.clear()
        self._constants.clear()
        self._latest.clear()
        needs = {weight: only_need(weight) for weight in self.by_name.values() if weight not in skipped}
        with torch.inference_mode(False):
            values = {weight: weight.stored.to(need) for weight, need in needs.items() if isinstance(need, torch.dtype)}
            for weight, need in needs.items():
                if isinstance(need, Quantised):
                    names = [name for name, found in self.by_name.items() if found is weight]
                    if all(scaled_weights.has_room(self.model, name) for name in names):
                        values[weight], scales = need.of(weight.stored)
                        for name in names:
                            scaled_weights.attach(self.model, name, scales)
        return values

    def _replace(self, values: dict[Weight, Tensor]) -> None:
        new = {id(weight.stored): copies.like(weight.stored, value, False) for weight, value in values.items()}
        for _, holder, key in self._slots:
            holder[key] = new.get(id(holder[key]), holder[key])
        self._refresh()


def _tracked(value: Value, requires_grad: bool) -> Value:
    if requires_grad and isinstance(value, Tensor):
        return copies.stand_in(value, copies.like(value, value.detach(), True))  # type: ignore[return-value]
    return value
