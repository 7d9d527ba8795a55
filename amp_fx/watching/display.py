"""A watched run as a figure, and as a page for a notebook."""

import base64
import html
import io
import math
from typing import Any

from tabulate import tabulate

from amp_fx.support import plots
from amp_fx.support.devices import LOW_DTYPES
from amp_fx.support.errors import AmpFxError
from amp_fx.watching.history import NEAR, History
from amp_fx.watching.incidents import Cause, Incident

_SHOWN = 5  # modules
_LISTED = 10  # incidents


def worst_modules(history: History) -> dict[str, float]:
    """The least headroom that each has had in 16 bits. Those that have gone to float32 leave room for others."""
    least: dict[str, float] = {}
    for _, ranges in history.samples:
        for path, found in ranges.items():
            if found.dtype in LOW_DTYPES and found.peak:
                least[path] = min(found.headroom, least.get(path, math.inf))
    # A module that only hands on the result of one inside it says nothing new.
    echoes = {parent for path in least if path and least.get(parent := path.rpartition(".")[0]) == least[path]}
    ranked = sorted((path for path in least if path not in echoes), key=least.__getitem__)
    latest = history.samples[-1][1] if history.samples else {}
    mended = [path for path in ranked if path not in latest or latest[path].dtype not in LOW_DTYPES][_SHOWN // 2 :]
    return {path: least[path] for path in [path for path in ranked if path not in mended][:_SHOWN]}


def figure(history: History, incidents: list[Incident]) -> Any:
    """Headroom and underflow over the steps. A module's line ends where it goes to float32."""
    made, (headroom, underflow) = plots.subplots(2)
    steps, lines, labels = [step for step, _ in history.samples], [], []
    for path in worst_modules(history):
        found = [
            ranges[path] if path in ranges and ranges[path].dtype in LOW_DTYPES else None
            for _, ranges in history.samples
        ]
        lines += headroom.plot(
            steps, [sample.headroom if sample and sample.peak else math.nan for sample in found], ".-"
        )
        labels.append((path or "the model").replace("$", r"\$"))
        underflow.plot(
            steps,
            [math.nan if sample is None or sample.underflow is None else sample.underflow for sample in found],
            ".-",
        )
    lines += [headroom.axhline(1, color="grey", linestyle="--"), headroom.axhline(NEAR, color="grey", linestyle=":")]
    labels += ["overflow", "warning"]
    for cause in dict.fromkeys(incident.cause for incident in incidents):
        at = [incident.step for incident in incidents if incident.cause is cause]
        colour = "lightgrey" if cause is Cause.LOSS_SCALE else "#cc79a7"
        for axes in (headroom, underflow):
            marks = axes.vlines(at, 0, 1, colour, transform=axes.get_xaxis_transform())
        lines.append(marks)
        labels.append(f"incident: {cause}")
    headroom.set(yscale="log", ylabel="headroom: limit / peak")
    underflow.set(xlabel="step", ylabel="gradients that underflow", ylim=(-0.02, 1.02))
    made.legend(lines, labels, fontsize="small", loc="outside lower center", ncols=2)
    return made


def page(summary: str, history: History, incidents: list[Incident]) -> str:
    """The incidents, and the figure or, without matplotlib, a table."""
    listed = "".join(f"<li>{html.escape(str(incident))}</li>" for incident in incidents[-_LISTED:])
    try:
        figure(history, incidents).savefig(drawn := io.BytesIO(), format="png", dpi=80)
        shown = (
            f'<img alt="Headroom by step" src="data:image/png;base64,{base64.b64encode(drawn.getvalue()).decode()}">'
        )
    except AmpFxError:
        shown = tabulate(worst_modules(history).items(), ("module", "least headroom"), "html", floatfmt=".3g")
    return f"<p>{html.escape(summary)}</p><ul>{listed}</ul>{shown}"
