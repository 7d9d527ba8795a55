"""Saved-tensor hooks that give autograd a recipe in place of a tensor, and follow it in backward.

The recipes are looked up by memory, since autograd often saves a view of what a call was given.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from amp_fx.compat import dispatcher, tensors
from amp_fx.runtime.kept import Kept, KeptExposed, KeptWeight

Function = Callable[..., object]


@dataclass(frozen=True)
class Remake:
    """How to make the result of a call again."""

    function: Callable[..., Tensor]
    left_out: tuple[int, ...] = ()  # the places of the arguments that are None the second time
    is_in_place: bool = False  # it writes to its first argument


class _Recipe:
    """Makes one piece of memory again. That is held from its first use in a backward pass until its last."""

    __slots__ = ("args", "kwargs", "layout", "made", "pending", "remake", "uses", "version")

    def __init__(self, remake: Remake, args: list[object], kwargs: dict[str, object], result: Tensor) -> None:
        self.remake, self.args, self.kwargs = remake, args, kwargs
        self.layout, self.version = _layout(result), tensors.version(result)
        self.made: Tensor | None = None
        self.uses = self.pending = 0

    def take(self) -> Tensor:
        if (made := self.made) is None:
            made, self.pending = self._make(), self.uses
        self.pending -= 1
        self.made = made if self.pending > 0 else None
        return made

    def _make(self) -> Tensor:
        args: list[Any] = list(map(_fetched, self.args))
        if self.remake.is_in_place and self.args[0].recipe.made is not None:  # type: ignore[attr-defined]
            args[0] = args[0].clone()
        made = self.remake.function(*args, **{name: _fetched(held) for name, held in self.kwargs.items()})
        if _layout(made) != self.layout:  # somebody's hook has laid a source out anew
            made = made.new_empty_strided(*self.layout[:2]).copy_(made)
        return made


class _View:
    """A tensor in the memory of a recipe."""

    __slots__ = ("layout", "recipe")

    def __init__(self, recipe: _Recipe, tensor: Tensor) -> None:
        self.recipe, self.layout = recipe, _layout(tensor)
        recipe.uses += 1

    def get(self) -> Tensor:
        made = self.recipe.take()
        return made if self.layout == self.recipe.layout else made.as_strided(*self.layout[:3])


class _WeightView:
    """A tensor in the cast of a weight that has one use. Most recipes would be for these, and they need none."""

    __slots__ = ("layout", "weight")

    def __init__(self, weight: KeptWeight, tensor: Tensor) -> None:
        self.weight, self.layout = weight, _layout(tensor)

    def get(self) -> Tensor:
        shape, strides, offset, dtype = self.layout
        return self.weight.get().to(dtype=dtype).as_strided(shape, strides, offset)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _fetched(held: object) -> object:
    if type(held) is list:
        return list(map(_fetched, held))
    return held.get() if isinstance(held, _View | Kept | KeptWeight) else held


def _saving(function: Function, args: Any, kwargs: dict[str, object]) -> tuple[object, list[list[Any]]]:
    """The result of a call, and a slot for each tensor that it has saved. The caller says how each is kept."""
    slots: list[list[Any]] = []
    # Autograd holds this hook for as long as any of those tensors, so it must not go on holding the others.
    tensors.push_saved_tensor_hooks(functools.partial(_pack, slots), _unpack)
    try:
        return function(*args, **kwargs), slots.copy()
    finally:
        tensors.pop_saved_tensor_hooks()
        slots.clear()


def _pack(slots: list[list[Any]], tensor: Tensor) -> list[Any]:
    slots.append(slot := [tensor])
    return slot


def _unpack(slot: list[Any]) -> Tensor:
    if type(slot[0]) is not _View:
        return slot[0].get()
    with dispatcher.without_casting():  # all that recipes hold is detached, so nothing is recorded
        return slot[0].get()


class Tape:
    """The recipes of one run of a graph."""

    def __init__(self, hooks: tensors.SavedTensorHooks | None) -> None:
        self._hooks = hooks  # the caller's, which get all that is really kept
        self._recipes: dict[int, tuple[_Recipe, Callable[[], object]]] = {}  # by memory, with a weak reference to it
        self._weights: dict[int, KeptWeight] = {}
        self._exposed: set[int] = set()

    @staticmethod
    def start() -> "Tape | None":
        """A new tape, or None in a checkpoint, which must see the same tensors on its rerun."""
        hooks = tensors.saved_tensor_hooks()
        is_checkpointed = hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
        return None if is_checkpointed or not tensors.allows_saved_tensor_hooks() else Tape(hooks)

    @staticmethod
    def protect(tape: "Tape | None", source: Tensor) -> None:
        """Say that the next recipe has a source which code outside the graph can write to."""
        if tape is not None:
            tape._exposed.add(id(source))

    @staticmethod
    def wrapping(function: Function, remake: Remake | None, saves: bool) -> Function:
        """`function`, with a tape as its first argument. `saves` says that it saves what has, or gets, a recipe."""

        def taped(tape: Tape | None, /, *args: object, **kwargs: object) -> object:
            if tape is None:
                return function(*args, **kwargs)
            target = tape._view(args[0]) if remake and remake.is_in_place else None  # before it is overwritten
            result, slots = _saving(function, args, kwargs) if saves else (function(*args, **kwargs), [])
            if remake is not None and type(result) is Tensor and not result.storage_offset():
                tape._record(remake, args, kwargs, result, target)
            for slot in slots:  # only now, since a call may save its own result
                slot[0] = tape._view(slot[0]) or Kept(slot[0], tape._hooks)
            return result

        return taped

    @staticmethod
    def sparing_cast(function: Function, place: int) -> Function:
        """`function`, with a tape and a weight as its first arguments. It alone uses that weight's cast, at `place`."""

        def taped(tape: Tape | None, weight: Tensor, /, *args: Any, **kwargs: object) -> object:
            if tape is None:
                return function(*args, **kwargs)
            result, slots = _saving(function, args, kwargs)
            for slot in slots:
                if tensors.is_in(saved := slot[0], args[place]):
                    slot[0] = _WeightView(tape._weight(weight), saved)
                else:
                    slot[0] = tape._view(saved) or Kept(saved, tape._hooks)
            return result

        return taped

    def _record(
        self, remake: Remake, args: Any, kwargs: dict[str, object], result: Tensor, target: _View | None
    ) -> None:
        memory = tensors.storage_id(result)
        if remake.is_in_place:
            is_whole = target is not None and target.layout == target.recipe.layout
            if not is_whole or any(tensors.share_memory(operand, result) for operand in (*args[1:], *kwargs.values())):
                return
        elif any(isinstance(argument, Tensor) and tensors.storage_id(argument) == memory for argument in args):
            return
        held: list[object] = [target] if remake.is_in_place else []
        for place in range(len(held), len(args)):
            held.append(None if place in remake.left_out else self._held(args[place]))
        recipe = _Recipe(remake, held, {name: self._held(argument) for name, argument in kwargs.items()}, result)
        self._recipes[memory] = recipe, tensors.weak_memory(result)

    def _view(self, tensor: Any) -> _View | None:
        found = self._recipes.get(tensors.storage_id(tensor)) if type(tensor) is Tensor else None
        if found is None or found[1]() is None:  # the id may be that of other memory by now
            return None
        if found[0].version != tensors.version(tensor) or found[0].layout[3] != tensor.dtype:
            return None
        return _View(found[0], tensor)

    def _weight(self, weight: Tensor) -> KeptWeight:
        if id(weight) not in self._weights:
            self._weights[id(weight)] = KeptWeight(weight)
        return self._weights[id(weight)]

    def _held(self, value: object) -> object:
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            return list(map(self._held, value))
        if not isinstance(value, Tensor):
            return value
        if (view := self._view(value)) is not None:
            return view
        if tensors.is_in_parameter(value):
            return self._weight(value)
        return (KeptExposed if id(value) in self._exposed else Kept)(value, self._hooks)
