"""What `compare` returns."""

import html
import math
from collections.abc import Sequence
from typing import Any

import torch
from tabulate import tabulate

from amp_fx.numerics.statistics import Measure, overall_error
from amp_fx.support.devices import dtype_name
from amp_fx.support.distances import default_rtol
from amp_fx.support.errors import AmpFxError

OUTPUT, MODULE, GRADIENT, MODULE_GRADIENT = "output", "module", "gradient", "module gradient"
INPUT = "input"  # of a module, which tells what that module has added

_SHORT_TABLE = 20  # rows, which are printed below the verdict
_LARGEST_SCALE = 2.0**24
_HEADERS = ("", "kind", "dtype", "error", "fp32 peak", "of limit", "underflow", "inf or NaN")


class Comparison:
    """How far a transformed module is from eager autocast and from fp32.

    Attributes:
        bit_equal: whether all outputs, and any gradients, equal those of eager autocast.
        outputs, modules, gradients, module_gradients: a measure for each name, in the order of running. Each has
            `error`, `peak`, `smallest`, `underflow`, `non_finite` and `dtype`.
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

    def __init__(
        self,
        dtype: torch.dtype,
        bit_equal: bool,
        measures: list[Measure],
        first_non_finite: dict[str, str],
        batch_errors: Sequence[float] = (),
        converted_error: float | None = None,
        device: str = "cpu",
        *,
        has_policy: bool = False,
        is_flat: bool = False,
        notice: str = "",
        changed_integers: tuple[int, int] = (0, 0),
    ) -> None:
        self._dtype, self._device, self._has_policy, self._is_flat = dtype, device, has_policy, is_flat
        self._notice = notice
        self._changed_integers = changed_integers  # among the outputs, and of how many
        self._measures = [measure for measure in measures if measure.kind != INPUT]
        self._input_errors = {measure.name: measure.error for measure in measures if measure.kind == INPUT}
        self.batch_errors, self.converted_error = list(batch_errors), converted_error
        self.bit_equal = bit_equal
        self.first_non_finite = first_non_finite.get("forward")
        self.first_non_finite_gradient = first_non_finite.get("backward")
        self.outputs, self.modules, self.gradients, self.module_gradients = (
            {measure.name: measure for measure in measures if measure.kind == kind}
            for kind in (OUTPUT, MODULE, GRADIENT, MODULE_GRADIENT)
        )

    @property
    def error(self) -> float:
        """The largest relative L2 distance of an output from fp32."""
        return max((measure.error for measure in self.outputs.values()), default=0.0)

    @property
    def loss_scale(self) -> float | None:
        """The largest power of two that keeps every gradient within half of the dtype's limit. None without a loss."""
        peaks = [measure.peak for measure in (*self.gradients.values(), *self.module_gradients.values())]
        if not any(peaks):
            return None
        if torch.finfo(self._dtype).tiny <= torch.finfo(torch.float32).tiny:  # it has the range of float32
            return 1.0
        return min(2.0 ** math.floor(math.log2(torch.finfo(self._dtype).max / 2 / max(peaks))), _LARGEST_SCALE)

    @property
    def added_errors(self) -> dict[str, float]:
        """The error that each module's output has beyond that of its inputs and submodules. Largest first."""
        added = {  # independent errors add up in squares
            name: max(measure.error**2 - self._input_errors.get(name, 0) ** 2, 0)
            for name, measure in self.modules.items()
            if math.isfinite(measure.error + self._input_errors.get(name, 0))
        }
        own = dict(added)
        for name, square in added.items():
            parents = (".".join(name.split(".")[:depth]) for depth in range(name.count("."), 0, -1))
            if (parent := next((parent for parent in parents if parent in own), None)) is not None:
                own[parent] -= square
        return {name: math.sqrt(own[name]) for name in sorted(own, key=lambda name: -own[name]) if own[name] > 0}

    def table(self) -> str:
        """Every measure, as text."""
        return self._table("simple")

    def records(self) -> list[dict[str, Any]]:
        """Every measure as plain data, for `pandas.DataFrame` or `json.dumps`."""
        return [measure.record() for measure in self._measures]

    def plot(self) -> Any:
        """A matplotlib figure of error and range by depth."""
        try:
            from matplotlib import pyplot
        except ImportError:
            raise AmpFxError(
                'plot needs matplotlib. Install the plot extra: pip install ".[plot]" in a clone.'
            ) from None
        figure, (errors, ranges) = pyplot.subplots(2, sharex=True, figsize=(9, 6), layout="constrained")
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
        pyplot.close(figure)  # or a notebook would show it twice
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
        lines = [*self._accuracy(), f"{'Bit-equal to' if self.bit_equal else 'Not bit-equal to'} eager autocast."]
        for what, name, measures in (
            ("inf or NaN", self.first_non_finite, self.outputs | self.modules),
            ("inf or NaN gradient", self.first_non_finite_gradient, self.gradients | self.module_gradients),
        ):
            if name is not None:
                size = f", which reaches {measures[name].peak:,.0f} in fp32" if name in measures else ""
                lines.append(f"First {what}: {name or 'the forward of the model itself'}{size}.")
        if self.loss_scale is not None:
            lines.append(f"A loss scale of {self.loss_scale:.10g} fits the gradients.")
        if most := list(self.added_errors.items())[:5]:
            lines.append("Most error is added by: " + ", ".join(f"{name} ({error:.1e})" for name, error in most) + ".")
        return [*lines, *filter(None, [self._notice]), *self._advice(mend)]

    def _accuracy(self) -> list[str]:
        worst, lines = max(self.batch_errors, default=self.error), []
        if self.outputs:
            is_one = len(self.batch_errors) <= 1
            batch = "" if is_one else f" in the worst batch (number {self.batch_errors.index(worst) + 1})"
            overall = f", {self.error:.2e} overall" if batch else ""
            where = " on this graph, whose dtypes are fixed" if self._is_flat else ""
            fails = f"does not run{where}"
            converted = fails if self.converted_error is None else f"gives {self.converted_error:.2e}"
            lines.append(
                f"Relative L2 error against fp32: {worst:.2e}{batch}{overall}. "
                f"model.to({dtype_name(self._dtype)}) {converted}."
            )
        changed, total = self._changed_integers
        if changed or not self.outputs:
            lines.append(f"{changed:,} of {total:,} integer and boolean output values differ from fp32.")
        if self.gradients:
            lines.append(f"The gradients, as a whole, have an error of {self._gradient_error():.2e}.")
        return lines

    def _gradient_error(self) -> float:
        return overall_error(self.gradients.values())

    def _advice(self, mend: str | None) -> list[str]:
        if not self.outputs:
            return ["To measure the error or to tune, let the model return its scores or logits."]
        worst = max(max(self.batch_errors, default=self.error), self._gradient_error())
        is_lost = self.first_non_finite is not None or self.first_non_finite_gradient is not None
        is_close = worst <= default_rtol(self._dtype) and not is_lost
        options = ", policy=policy" if self._has_policy else ""
        options += f", rtol={worst / 2:.0e}" if is_close else ""
        options += ", loss_fn=loss_fn" if self.gradients else ""
        call = mend or f'policy = amp_fx.tune(model, batches, "{self._device}", {self._dtype}{options})'
        if not is_close:
            return [f"To mend it: {call}"]
        return [f"That is usual for {dtype_name(self._dtype)}. For less: {call}"] if worst and not mend else []

    def _table(self, style: str) -> str:
        limit = torch.finfo(self._dtype).max
        lines = [
            (
                m.name,
                m.kind,
                m.dtype,
                f"{m.error:.1e}",
                f"{m.peak:.3g}",
                f"{m.peak / limit:.1%}",
                f"{m.underflow:.1%}",
                str(m.non_finite or ""),
            )
            for group in (self.outputs, self.modules, self.module_gradients, self.gradients)
            for m in group.values()
        ]
        return str(tabulate(lines, _HEADERS, style, disable_numparse=True))
