"""One frozen weight: how it is stored, and how the model's Python sees it. `frozen_weights` has those of a model."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx.compat import dispatcher, graphs, switches, tensors, writes
from amp_fx.compat.dispatcher import Op
from amp_fx.runtime import float8, scaled_weights
from amp_fx.runtime.float8 import Quantised
from amp_fx.support import trees
from amp_fx.support.errors import AmpFxError

Originals = dict[str, tuple[torch.dtype, bool]]  # the dtype and requires_grad that each tensor had, by name

Need = torch.dtype | Quantised | None  # how a weight is read: through a cast, in float8, or as it is

TRACED_AS = "amp_fx_traced_as"  # on what is shown in place of a weight: the plain tensor that Dynamo is to see

aten = torch.ops.aten
_TO_DTYPE, _VIEW_AS_DTYPE = aten.to.dtype, aten.view.dtype
_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)
_is_composite = functools.cache(dispatcher.is_composite)


class WeightView(enum.IntEnum):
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
    needs: set[Need] = field(default_factory=set)
    scales: Tensor | None = None  # if it is stored in float8
    casts: dict[torch.dtype, tuple[object, Tensor]] = field(default_factory=dict)  # with the stamp of `stored`

    @property
    def is_narrowed(self) -> bool:
        """Whether the original values are gone."""
        return self.stored.dtype != self.dtype

    @property
    def stored_as(self) -> Need:
        """The one way in which it can be read, if it is narrowed."""
        return self.stored.dtype if self.scales is None else scaled_weights.axis_of(self.stored, self.scales)

    @property
    def loss(self) -> str:
        """The error for a call that needs the original values."""
        if self.is_rounded:
            return f"The model writes to {self.name!r}, which compact=True has rounded. Freeze with example inputs."
        return (
            f"This call needs the {self.dtype} values of {self.name!r}, but freeze dropped them and kept only "
            f"{self.stored.dtype}. Freeze a module whose example inputs take this path, or use the unfrozen one."
        )

    def require(self, need: Need) -> None:
        """Record that a call reads this weight so."""
        self.needs.add(need)
        if self.is_narrowed and need != self.stored_as and not self.is_rounded:
            raise AmpFxError(self.loss)

    def quantised(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The float8 values and the scales of a view of what is stored."""
        need, rows = float8.rows_in(matrix, self.stored) or (None, None)
        self.require(need)
        return float8.quantise(matrix) if self.scales is None else (matrix, self.scales.view(-1, 1)[rows])

    def cast(self, dtype: torch.dtype) -> Tensor:
        """The weight in `dtype`. The cast is kept, unless it takes more room than what is stored."""
        if dtype is self.stored.dtype:
            return self.stored
        if dtype.itemsize > self.stored.dtype.itemsize:
            return self.stored.to(dtype)
        stamp = writes.stamp(self.stored)
        if (kept := self.casts.get(dtype)) is None or kept[0] != stamp:
            if switches.is_recording():  # it has no values until a replay
                return self.stored.to(dtype)
            with torch.inference_mode(False):
                kept = self.casts[dtype] = stamp, self.stored.to(dtype)
        return kept[1]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How the constants of one graph are made from its weights."""

    places: tuple[int, ...]  # of the weights among the inputs
    needs: tuple[Need, ...]  # for each weight
    sources: tuple[tuple[int, ...], ...]  # for each constant, the weights that it comes from
    tracked: tuple[bool, ...]  # for each constant, whether it must require grad
    evaluate: Callable[..., list[object]]


class StandIn(Tensor):
    """A frozen weight, or a view of one, as the model's Python sees it: in the dtype that it had in the model.

    Autocast runs as it always does. When it casts this tensor, it gets what is stored, with no copy. Any other
    operator gets the original values if they are still there, and else an error that says what to do.
    """

    __torch_function__ = tensors.no_torch_function

    weight: Weight
    plain: Tensor  # the same as an ordinary tensor. If the weight is narrowed, it has no memory
    is_whole: bool

    @staticmethod
    def of(weight: Weight, plain: Tensor, *, is_whole: bool) -> "StandIn":
        """`plain` is all of `weight`, or a view."""
        with torch.inference_mode(plain.is_inference()):
            # A narrowed weight has no memory to share, and a profiler would read its address.
            make = tensors.as_empty_subclass if weight.is_narrowed else tensors.as_subclass
            made: Any = make(StandIn, plain, is_whole and plain.requires_grad)
        vars(made).update(vars(plain), weight=weight, plain=plain, is_whole=is_whole)
        if isinstance(plain, nn.Parameter):
            tensors.mark_as_parameter(made)
        if made.requires_grad:  # nobody trains it, and its gradient would take more room than it does
            made.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
        return made

    def values_in(self, dtype: torch.dtype) -> Tensor:
        """What a cast to `dtype` gives. Nobody may write to it, since it may be the stored tensor."""
        weight = self.weight
        weight.require(dtype)
        if self.is_whole:
            return weight.cast(dtype)
        return laid_out_like_a_cast(self.stored().to(dtype))

    def quantised(self) -> tuple[Tensor, Tensor]:
        """What `float8.quantise` gives."""
        return self.weight.quantised(self.stored())

    def stored(self) -> Tensor:
        """The same elements, as they are stored."""
        if not self.weight.is_narrowed:
            return self.plain.detach()
        stored = self.weight.stored.detach()
        return stored.as_strided(self.shape, self.stride(), stored.storage_offset() + self.storage_offset())

    def _values(self, *, are_written: bool = False) -> Tensor:
        self.weight.needs.add(None)
        return self.stored().to(self.dtype) if self.weight.is_rounded and not are_written else plain_of(self).detach()

    @classmethod
    @dispatcher.untraced
    def __torch_dispatch__(cls, op: Op, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if op is _TO_DTYPE and len(args) == 2 and args[1] != first.dtype:  # autocast's call, in inference mode
            return first.values_in(args[1]).detach()
        if op is graphs.TO_COPY and kwargs.keys() == {"dtype"} and kwargs["dtype"] != first.dtype:
            return first.values_in(kwargs["dtype"]).detach()
        if _is_composite(op):
            return dispatcher.call_composite(op, *args, **kwargs)
        if isinstance(first, StandIn):
            if op.is_view and op is not _VIEW_AS_DTYPE:
                views = op(first.plain.detach(), *args[1:], **kwargs)
                return trees.map_tensors(views, lambda view: StandIn.of(first.weight, view, is_whole=False))
            if op in _LOOKUPS and first.weight.is_rounded:  # only the rows that are looked up are widened
                return op(first.stored(), *args[1:], **kwargs).to(first.dtype)
        written = first if dispatcher.schema(op).is_mutable else None
        args, kwargs = trees.map_tensors(
            (args, kwargs),
            lambda given: given._values(are_written=given is written) if isinstance(given, StandIn) else given,
        )
        return op(*args, **kwargs)


def plain_of(shown: Tensor) -> Tensor:
    """The ordinary tensor behind what is shown in place of a weight, for a kernel to read or write."""
    if not isinstance(shown, StandIn):
        return getattr(shown, TRACED_AS)
    if shown.weight.is_narrowed:
        raise AmpFxError(shown.weight.loss)
    return shown.plain


def _converting(name: str) -> Callable[..., object]:
    """The model's own cast must be a copy, since the model may write to it."""

    def convert(stand_in: StandIn, *args: object, **kwargs: object) -> object:
        made = getattr(Tensor, name)(stand_in, *args, **kwargs)
        return made.clone() if isinstance(made, Tensor) and made.dtype != stand_in.dtype else made

    return dispatcher.untraced(convert)


def _reading(name: str) -> Callable[..., object]:
    """These methods read memory past the dispatcher."""
    return dispatcher.untraced(lambda stand_in, *args, **kwargs: getattr(stand_in._values(), name)(*args, **kwargs))


for _name in ("to", "type", "type_as", "half", "bfloat16"):
    setattr(StandIn, _name, _converting(_name))
for _name in ("data_ptr", "numpy", "tolist", "__deepcopy__", "__reduce_ex__"):
    setattr(StandIn, _name, _reading(_name))


def laid_out_like_a_cast(value: Tensor) -> Tensor:
    """A slice of a weight that is already narrow has gaps, which a real cast would have closed."""
    return value if torch.empty_like(value, device="meta").stride() == value.stride() else value.clone()
