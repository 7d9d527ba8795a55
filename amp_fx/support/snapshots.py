"""What a run changes in the Python state that a model can reach, and how that is undone."""

import contextlib
import operator
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, fx, nn

from amp_fx.compat import tensors
from amp_fx.compat.patching import ABSENT
from amp_fx.support import randomness, trees
from amp_fx.support.reach import Contents, Place, Reach, entry_name

_OF_A_RUN = (Tensor, fx.Proxy, torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_KEPT = 1 << 22  # elements of a tensor. A larger one is data, and not state


class Change(NamedTuple):
    """One entry of a place, as it was and as it is. Either may be `ABSENT`."""

    place: Place
    key: object
    old: Any
    new: Any

    @property
    def name(self) -> str:
        """How the model's code might spell it."""
        has_entries = isinstance(self.place.holder, dict | type) or self.place.name.endswith(".")
        return entry_name(self.place.name, self.key) if has_entries else self.place.name


class Snapshot:
    """The contents of each place, now. As a block, it puts them back at its end."""

    def __init__(self, reach: Reach) -> None:
        self._tensors = reach.tensors
        with tensors.no_modes():
            self._contents = [(place, place.read()) for place in reach.places]

    def changes(self) -> list[Change]:
        """What is different by now. A library's registry may gain an entry, once, which does not count."""
        with tensors.no_modes():
            return [change for place, old in self._contents for change in _changes(place, old, place.read())]

    def written_tensors(self) -> list[tuple[Tensor, Tensor]]:
        """The tensors, other than parameters, that have changed since the block began, with their old values."""
        with tensors.no_modes():  # batch norm updates its statistics without a new version
            return [(tensor, old) for tensor, old in self._values if not trees.same_bits({"": tensor}, {"": old})]

    def __enter__(self) -> "Snapshot":
        with tensors.no_modes():
            self._values = [(tensor, tensor.detach().clone()) for tensor in filter(_is_state, self._tensors)]
        return self

    def __exit__(self, *exception: object) -> None:
        changed = {id(change.place) for change in self.changes()}
        with tensors.no_modes():
            for place, old in self._contents:
                if id(place) in changed:
                    place.write(old)
            for tensor, values in self.written_tensors():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(values)


@contextlib.contextmanager
def trial(reach: Reach, seed: int = 0) -> Iterator[None]:
    """A block for a real run that draws the same numbers each time, and leaves no trace in what the model shares."""
    with Snapshot(reach), randomness.private(seed), randomness.borrowed(seed):
        for place in reach.places:
            if place.is_shared and isinstance(place.holder, random.Random | numpy.random.RandomState):
                place.holder.seed(seed)
        yield


def _is_state(tensor: Tensor) -> bool:
    return tensors.has_plain_memory(tensor) and not isinstance(tensor, nn.Parameter) and tensor.numel() <= _MOST_KEPT


def _changes(place: Place, old: Contents, new: Contents) -> list[Change]:
    if len(old) == len(new) and all(map(operator.is_, (*old, *old.values()), (*new, *new.values()))):
        return []
    entries = (Change(place, key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new)
    found = [change for change in entries if not _is_same(change.old, change.new)]
    is_registry = place.is_shared and not place.is_cache and isinstance(place.holder, dict | set)
    if is_registry and all(map(_is_registration, found)):
        return []
    return found


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str, bytes) and old == new)


def _is_registration(change: Change) -> bool:
    """Whether an entry is new, and neither a count nor a value of the run."""
    is_of_a_run = any(issubclass(type(part), _OF_A_RUN) for part in parts_of((change.key, change.new)))
    return change.old is ABSENT and type(change.new) not in (int, float) and not is_of_a_run


def parts_of(value: object) -> list[object]:
    """All that `value` holds, in containers and in objects."""
    return Reach({"": value}, with_shared=False).found
