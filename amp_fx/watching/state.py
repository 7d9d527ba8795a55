"""The tensors that a call of the model may write to, or put others in the place of: its buffers and attributes."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from amp_fx.compat import modules, tensors
from amp_fx.support import trees

Place = tuple[dict[str, Any], str]  # a module's attributes or its buffers, and a name in there

_SMALL = 4096  # elements of a tensor that is kept without asking whether it is written


class State(NamedTuple):
    """What some places held before a call."""

    places: list[Place]
    held: list[object]
    copies: list[Tensor | None]  # of the tensors that the call may write to

    def values(self) -> dict[tuple[int, str], object]:
        """By the id of the dictionary, and the name."""
        return {
            (id(holder), name): old if copy is None else copy for (holder, name), old, copy in zip(*self, strict=True)
        }

    def restore(self, *, only_if_spoilt: bool = False) -> None:
        """Undo what has been done to them since, or else only what has made them inf or NaN."""
        for (holder, name), old, copy in zip(*self, strict=True):
            if not only_if_spoilt or not are_finite(tensors.tensors_in(holder.get(name))):
                holder[name] = old
                if isinstance(old, Tensor) and copy is not None and old.shape == copy.shape and _differ(old, copy):
                    old.data.copy_(copy)  # with no new version, since a pending backward pass may have saved it


class Places:
    """Knows where one module and its submodules keep state. It learns that anew in some calls."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._places: list[Place] = []
        self._is_copied: list[bool] = []
        self._written: set[tuple[int, str]] = set()

    def state(self) -> State:
        """As it is now, in the places that are known. Grad must be off."""
        held = [holder.get(name) for holder, name in self._places]
        copies = [
            old.clone() if is_copied and type(old) is Tensor else None
            for old, is_copied in zip(held, self._is_copied, strict=True)
        ]
        return State(self._places, held, copies)

    def whole_state(self) -> State:
        """In every place that could hold any, to `learn` from."""
        members = modules.members(self._module)
        places = [
            (holder, name)
            for module in members
            for holder in (modules.buffers_of(module), vars(module))
            for name, value in holder.items()
            if value is None or _is_state(value)
        ]
        held = [holder[name] for holder, name in places]
        return State(places, held, [old.clone() if _is_plain(old) else None for old in held])

    def learn(self, before: State) -> State:
        """Compare after a call, since a write may leave a version as it is. Returns what to keep of `before`."""
        kept = []
        for (holder, name), old, copy in zip(*before, strict=True):
            key, is_replaced = (id(holder), name), holder.get(name) is not old and _is_state(holder.get(name))
            is_large = copy is not None and copy.numel() > _SMALL
            if copy is not None and is_large and _differ(old, copy):  # type: ignore[arg-type]
                self._written.add(key)
            if is_replaced or old is not None:
                kept.append(((holder, name), old, copy if not is_large or key in self._written else None))
        self._places, self._is_copied = [place for place, _, _ in kept], [copy is not None for _, _, copy in kept]
        return State(self._places, [old for _, old, _ in kept], [copy for _, _, copy in kept])


def _is_state(value: object) -> bool:
    """A tensor, or a tuple of them, as a recurrent layer gives."""
    first = value[0] if type(value) is tuple and value else value
    return isinstance(first, Tensor) and not isinstance(first, nn.Parameter)


def _is_plain(value: object) -> bool:
    return type(value) is Tensor and tensors.has_plain_memory(value) and not value.requires_grad


def _differ(tensor: Tensor, copy: Tensor) -> bool:
    return not trees.same_bits({"": tensor}, {"": copy})


def are_finite(values: list[Tensor]) -> bool:
    """Whether no value is inf or NaN. This waits for the device."""
    return all(bool(tensor.isfinite().all()) for tensor in values if tensors.has_plain_memory(tensor))
