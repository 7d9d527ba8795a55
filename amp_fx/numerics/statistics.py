"""Running sums over batches, which take the same memory however many there are."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from amp_fx.support import distances
from amp_fx.support.devices import dtype_name


@dataclass
class Measure:
    """One value across all batches: the output of the model or of a module, or a gradient.

    `peak`, `smallest` and `underflow` describe the fp32 values, against the low dtype's limits.
    """

    name: str
    kind: str
    low: torch.dtype
    dtype: str = ""
    peak: float = 0.0
    smallest: float = math.inf
    non_finite: int = 0  # values that are finite in fp32 only
    is_collapsed: bool = False  # in some batch, values that differed have become equal
    has_vanished: bool = False  # in some batch, most values have become zero
    _difference: float = 0.0
    _size: float = 0.0
    _nonzero: int = 0
    _flushed: int = 0

    @property
    def error(self) -> float:
        """The relative L2 distance from fp32."""
        return distances.ratio(self._difference, self._size)

    @property
    def underflow(self) -> float:
        """The share of the nonzero values that the low dtype would round to zero."""
        return self._flushed / max(self._nonzero, 1)

    @property
    def is_faint(self) -> bool:
        """Whether even the largest value is so small that most others must lose bits."""
        return 0 < self.peak < torch.finfo(self.low).tiny * 4

    def add(self, actual: Tensor, expected: Tensor) -> int:
        """Count in one more pair. Returns how many of its values are finite in fp32 only."""
        difference, size = distances.squares(actual, expected)
        self._difference, self._size = self._difference + difference, self._size + size
        self.dtype = dtype_name(actual.dtype)
        ordinary = distances.ordinary(expected)
        magnitudes = expected[ordinary & (expected != 0)].abs()
        if magnitudes.numel():
            self.peak = max(self.peak, magnitudes.max().item())
            self.smallest = min(self.smallest, magnitudes.min().item())
        self._nonzero += magnitudes.numel()
        self._flushed += int((magnitudes.to(self.low) == 0).sum())
        lost = int((ordinary & ~actual.isfinite()).sum()) if actual.shape == expected.shape else 0
        self.non_finite += lost
        return lost

    def record(self) -> dict[str, str | float]:
        """The measure as plain data."""
        fields = ("name", "kind", "dtype", "error", "peak", "smallest", "underflow", "non_finite")
        return {name: getattr(self, name) for name in fields} | {"limit": torch.finfo(self.low).max}


def overall_error(measures: Collection[Measure]) -> float:
    """The relative L2 distance of all these values, taken as one."""
    return distances.ratio(sum(measure._difference for measure in measures), sum(measure._size for measure in measures))
