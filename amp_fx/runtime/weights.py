"""The store of a model's weights, as calls and graphs use it. `frozen_weights` has the other kind of store."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn

from amp_fx.runtime.context import WeightCasts
from amp_fx.support.errors import AmpFxError

Outcome = TypeVar("Outcome")
Originals = dict[str, tuple[torch.dtype, bool]]  # the dtype and requires_grad that each tensor had, by name

_NO_BLOCK = contextlib.nullcontext()


class Showing(enum.IntEnum):
    """What the model's Python finds in place of its frozen weights."""

    STORED = enum.auto()
    ORIGINAL = enum.auto()  # their dtypes and requires_grad as they were, since some kernels look at that flag too
    ORIGINAL_DTYPES = enum.auto()  # for tracers and transforms, which refuse a new tensor that requires grad


@dataclass(eq=False)
class Weight:
    """A frozen parameter, buffer or tensor attribute, with what it was like in the model."""

    name: str
    stored: Tensor
    dtype: torch.dtype
    requires_grad: bool
    is_rounded: bool = False  # by compact=True, so that its stored values are the model's own
    needs: set[torch.dtype | None] = field(default_factory=set)  # None stands for its own values

    @property
    def is_narrowed(self) -> bool:
        """Whether the original values are gone."""
        return self.stored.dtype != self.dtype

    @property
    def loss(self) -> str:
        """The error for a call that needs the original values."""
        if self.is_rounded:
            return f"Code that no graph holds reads {self.name!r}, which is stored compact. Freeze with compact=False."
        return (
            f"This call needs the {self.dtype} values of {self.name!r}, but freeze dropped them and kept only "
            f"{self.stored.dtype}. Freeze a module whose example inputs take this path, or use the unfrozen one."
        )

    def require(self, dtype: torch.dtype | None) -> None:
        """Record that a graph reads this weight only through casts to `dtype`, or else as it is."""
        self.needs.add(dtype)
        if self.is_narrowed and dtype != self.stored.dtype and not self.is_rounded:
            raise AmpFxError(self.loss)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How the constants of one graph are made from its weights."""

    places: tuple[int, ...]  # of the weights among the inputs
    needs: tuple[torch.dtype | None, ...]  # for each weight
    sources: tuple[tuple[int, ...], ...]  # for each constant, the weights that it comes from
    tracked: tuple[bool, ...]  # for each constant, whether it must require grad
    evaluate: Callable[..., list[object]]


class Weights:
    """The model's own weights, which may change at any time. So nothing that is made from them outlasts a call."""

    label = "mixed"
    is_trainable = True
    is_learning = False  # whether calls have yet to show which precisions can be dropped

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def for_copy(self, model: nn.Module) -> "Weights":
        """The store for a copy of this one's model."""
        return Weights(model)

    def pickled(self) -> tuple[Originals, bool, set[str]] | None:
        """What a pickle needs beside the model."""
        return None

    def by_name(self) -> Mapping[str, Weight]:
        """The frozen weights."""
        return {}

    def casts(self) -> WeightCasts:
        """The casts for one call."""
        return WeightCasts()

    def showing(self, showing: Showing) -> contextlib.AbstractContextManager[object]:
        """The block in which the model runs."""
        return _NO_BLOCK

    def readable(self, tensor: Tensor) -> Tensor:
        """The values behind a tensor that was taken from the model, perhaps while another thread was calling it."""
        return tensor

    def changed_by(self, change: Callable[[], Outcome], convert: Callable[[Tensor], Tensor] | None = None) -> Outcome:
        """Load the model's tensors, or `convert` each of them."""
        return change()

    def needs_grad(self, inputs: Iterable[object]) -> bool:
        """Whether autograd may have anything to record, for a computation from `inputs` and these weights."""
        return True

    def finish(self, result: Outcome) -> Outcome:
        """What the caller gets of the model's `result`."""
        return result

    def constant_inputs(self, inputs: Mapping[int, Tensor], lasting: Iterable[int]) -> list[int] | None:
        """Which of a graph's `inputs` to fold, if it is to be folded. Those at `lasting` are the same in each call."""
        return None

    def prepare(self, recipe: Recipe, inputs: Sequence[object]) -> None:
        """Get ready to run a folded graph on these inputs. Casting must be off."""

    def constants(self, recipe: Recipe, inputs: Sequence[object]) -> list[object]:
        """The constants of a folded graph, for these inputs."""
        raise NotImplementedError

    def warn_of_outsiders(self, read: Iterable[Tensor]) -> None:
        """A graph reads these tensors, which the model does not hold."""

    def rounded(self, tensor: Tensor) -> Weight | None:
        """The weight that `tensor` stands in for, if it is stored compact."""
        return None

    def readable_by_python(self) -> contextlib.AbstractContextManager[object]:
        """For a call with no graph, inside `showing`: widen the compact weights that float32 may read."""
        return _NO_BLOCK

    def narrow_as_read(self) -> bool:
        """Drop the precision that nothing has needed so far. Returns whether there was any."""
        return False

    def narrow_if_idle(self) -> None:
        """Drop the precision that no graph has needed."""


def laid_out_like_a_cast(value: Tensor) -> Tensor:
    """A slice of a weight that is already narrow has gaps, which a real cast would have closed."""
    return value if torch.empty_like(value, device="meta").stride() == value.stride() else value.clone()
