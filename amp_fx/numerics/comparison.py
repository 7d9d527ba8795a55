"""What `compare` returns."""

import html
import math
from typing import Any

import torch
from tabulate import tabulate

from amp_fx.numerics import verdict
from amp_fx.numerics.findings import BUFFER, GRADIENT, INPUT, MODULE, MODULE_GRADIENT, OUTPUT, Findings
from amp_fx.support import plots
from amp_fx.support.devices import dtype_name

_SHORT_TABLE = 20  # rows, which are printed below the verdict
_HEADERS = ("", "kind", "dtype", "error", "fp32 peak", "of limit", "underflow", "inf or NaN")


class Comparison:
    """How far a transformed module is from eager autocast and from fp32.

    Attributes:
        bit_equal: whether all outputs, and any gradients, equal those of eager autocast.
        outputs, modules, buffers, gradients, module_gradients: a measure for each name, in the order of running.
            Each has `error`, `peak`, `smallest`, `underflow`, `non_finite` and `dtype`.
        error: the largest relative L2 distance of an output from fp32. It is infinite if the model raises.
        added_errors: the error that each module adds by its own operators, largest first. The model itself is `""`.
        loss_scale: the largest power of two that keeps every gradient within half of the limit. None without a loss.
        failure: the `batch`, `module`, `message` and `source` of an error that only low precision raises, or None.
        batch_errors: for each batch, the error of its worst output.
        converted_error: the largest such error that `model.to(dtype)` gives, or None if that does not run.
        first_non_finite: the path of the first module that gives inf or NaN where fp32 does not, or None.
        first_non_finite_gradient: the same for the backward pass.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> mixed = amp_fx.transform(model, "cpu", torch.float16)
        >>> amp_fx.compare(model, mixed, [torch.full((1, 4), 1e6)]).first_non_finite
        '0'
    """

    def __init__(self, found: Findings) -> None:
        self._found, self._dtype = found, found.dtype
        self._measures = [measure for measure in found.measures.values() if measure.kind != INPUT]
        self.bit_equal, self.failure, self.error, self.loss_scale = (
            found.bit_equal,
            found.failure,
            found.error,
            found.loss_scale,
        )
        self.batch_errors, self.converted_error, self.added_errors = (
            found.batch_errors,
            found.converted_error,
            found.added_errors,
        )
        self.first_non_finite = found.first_non_finite.get("forward")
        self.first_non_finite_gradient = found.first_non_finite.get("backward")
        self.outputs, self.modules, self.buffers, self.gradients, self.module_gradients = map(
            found.of_kind, (OUTPUT, MODULE, BUFFER, GRADIENT, MODULE_GRADIENT)
        )

    def table(self) -> str:
        """Every measure, as text."""
        return self._table("simple")

    def records(self) -> list[dict[str, Any]]:
        """Every measure as plain data, for `pandas.DataFrame` or `json.dumps`."""
        return [measure.record() for measure in self._measures]

    def plot(self) -> Any:
        """A matplotlib figure of error and range by depth."""
        figure, (errors, ranges) = plots.subplots(2)
        forward = self.modules or self.outputs
        depth = {name: place for place, name in enumerate(forward)}
        for label, colour, measures in (
            ("values", "#0072b2", forward),
            ("gradients", "#e69f00", self.module_gradients),
        ):
            shown = sorted((depth[name], measure) for name, measure in measures.items() if name in depth)
            if shown:
                places = [place for place, _ in shown]
                errors.plot(
                    places, [measure.error or math.nan for _, measure in shown], ".-", color=colour, label=label
                )
                ranges.plot(
                    places,
                    [measure.peak or math.nan for _, measure in shown],
                    ".-",
                    color=colour,
                    label=f"largest {label}",
                )
        limits = torch.finfo(self._dtype)
        ranges.axhline(limits.max, color="grey", linestyle="--", label=f"largest {dtype_name(self._dtype)}")
        ranges.axhline(limits.tiny, color="grey", linestyle=":", label=f"smallest normal {dtype_name(self._dtype)}")
        errors.set(yscale="log", ylabel="relative L2 error against fp32")
        ranges.set(yscale="log", ylabel="magnitude in fp32", xlabel="modules, in the order in which they finish")
        for axes in (errors, ranges):
            if self.first_non_finite in depth:
                axes.axvline(depth[self.first_non_finite], color="#cc79a7", label="first inf or NaN")
            axes.legend(fontsize="small")
        return figure

    def __repr__(self) -> str:
        is_short = len(self._measures) <= _SHORT_TABLE
        rest = f"\n{self.table()}" if is_short else f"All {len(self._measures)} measures: print(comparison.table())"
        return "\n".join([*self.verdict(), rest])

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(html.escape, self.verdict()))
        return f"<p>{summary}</p><details><summary>Module by module</summary>{self._table('html')}</details>"

    def verdict(self, mend: str | None = None) -> list[str]:
        """The lines that say how good the result is, and what to do. `mend` is how the reader would call `tune`."""
        return verdict.lines(self._found, mend)

    def _table(self, style: str) -> str:
        lines = [
            (
                m.name,
                m.kind,
                m.dtype,
                f"{m.error:.1e}",
                f"{m.peak:.3g}",
                f"{m.peak / torch.finfo(m.low).max:.1%}",
                f"{m.underflow:.1%}",
                str(m.non_finite or ""),
            )
            for group in (self.outputs, self.modules, self.buffers, self.module_gradients, self.gradients)
            for m in group.values()
        ]
        return str(tabulate(lines, _HEADERS, style, disable_numparse=True))
