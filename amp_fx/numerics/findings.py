"""All that `compare` has measured, as plain data."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from amp_fx.numerics.statistics import Measure

OUTPUT, MODULE, BUFFER, GRADIENT, MODULE_GRADIENT = "output", "module", "buffer", "gradient", "module gradient"
INPUT = "input"  # of a module, which tells what that module has added
LOSS = "the loss"  # as the module of a failure
_LARGEST_SCALE = 2.0**24


class Failure(NamedTuple):
    """An error that the model raises in low precision, and not in float32."""

    batch: str
    module: str
    message: str
    source: str


@dataclass
class Findings:
    """It is filled in batch by batch."""

    dtype: torch.dtype
    device: str
    has_policy: bool
    is_flat: bool
    other_dtypes: frozenset[torch.dtype] = frozenset()  # that the policy gives to some layers
    notice: str = ""
    measures: dict[tuple[str, str], Measure] = field(default_factory=dict)  # by kind and name
    first_non_finite: dict[str, str] = field(default_factory=dict)  # by direction
    bit_equal: bool = True
    batch_errors: list[float] = field(default_factory=list)
    converted_error: float | None = None
    integers: int = 0  # among the outputs
    changed_integers: int = 0
    failure: Failure | None = None
    own_faults: list[str] = field(default_factory=list)  # those that float32 has too
    loses_loss: bool = False  # the outputs are finite, and the loss is so only in float32
    gradient_peak: float = 0.0  # of all that pass between two operators in float16
    settled_scale: float | None = None  # where a scaler would bring the user's loss scale down to
    stuck_weights: dict[torch.dtype, float] = field(default_factory=dict)

    def of_kind(self, kind: str) -> dict[str, Measure]:
        """The measures of one kind, by name."""
        return {name: measure for (its_kind, name), measure in self.measures.items() if its_kind == kind}

    @property
    def coarsest(self) -> torch.dtype:
        """The dtype in use that has the fewest digits."""
        return max((self.dtype, *self.other_dtypes), key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def error(self) -> float:
        """That of the worst output, over all batches."""
        return math.inf if self.failure else max((found.error for found in self.of_kind(OUTPUT).values()), default=0.0)

    @property
    def loss_scale(self) -> float | None:
        """The largest power of two that keeps every gradient within half of the dtype's limit."""
        measures = (found for kind in (GRADIENT, MODULE_GRADIENT) for found in self.of_kind(kind).values())
        if not (peak := max(self.gradient_peak, *(found.peak for found in measures), 0)):
            return None
        if torch.float16 not in (self.dtype, *self.other_dtypes):  # bfloat16 has the range of float32
            return 1.0
        return min(2.0 ** math.floor(math.log2(torch.finfo(torch.float16).max / 2 / peak)), _LARGEST_SCALE)

    @property
    def added_errors(self) -> dict[str, float]:
        """What each module adds by its own operators. Independent errors add up in squares."""
        inputs = {name: found.error for name, found in self.of_kind(INPUT).items()}
        outputs = {name: found.error for name, found in self.of_kind(MODULE).items()} | {"": self.error}
        added = {
            name: max(error**2 - inputs.get(name, 0) ** 2, 0)
            for name, error in outputs.items()
            if math.isfinite(error + inputs.get(name, 0))
        }
        own = dict(added)
        for name, square in added.items():
            parents = (".".join(name.split(".")[:depth]) for depth in range(name.count("."), -1, -1))
            if name and (parent := next((parent for parent in parents if parent in own), None)) is not None:
                own[parent] -= square
        return {name: math.sqrt(own[name]) for name in sorted(own, key=lambda name: -own[name]) if own[name] > 0}
