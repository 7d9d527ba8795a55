"""The sums that head a report."""

import collections
from dataclasses import dataclass

from amp_fx.report.steps import OPAQUE, Step
from amp_fx.support.devices import size_name


def percent(share: float) -> str:
    """A share as a percentage. One that is not all or nothing never reads as if it were."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


@dataclass(frozen=True)
class Totals:
    """Sums over some steps."""

    casts: int
    bytes_cast: int
    flops: dict[str, int]
    opaque: int
    bytes_kept: int

    @staticmethod
    def of(steps: list[Step]) -> "Totals":
        """The sums over `steps`."""
        flops: collections.Counter[str] = collections.Counter()
        for step in steps:
            flops.update(step.row.flops)
        return Totals(
            sum(len(step.row.casts) for step in steps),
            sum(step.row.bytes_cast for step in steps),
            {dtype: work for dtype, work in flops.most_common() if work},
            sum(step.precision == OPAQUE for step in steps),
            sum(step.bytes_kept for step in steps),
        )

    @property
    def flop_shares(self) -> dict[str, float]:
        """Each dtype's share of the matrix work, largest first."""
        return {dtype: work / sum(self.flops.values()) for dtype, work in self.flops.items()}

    def __str__(self) -> str:
        shares = ", ".join(f"{percent(share)} {dtype}" for dtype, share in self.flop_shares.items())
        counts = f"{self.casts} casts, {size_name(self.bytes_cast)} cast, {self.opaque} opaque."
        kept = f" {size_name(self.bytes_kept)} kept for backward." if self.bytes_kept else ""
        return f"{counts} Matrix FLOPs: {shares or 'none known'}.{kept}"
