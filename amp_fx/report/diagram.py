"""The graph as a picture: one box a line, from top to bottom. Large graphs are folded by module."""

import collections
import functools
import html
import itertools
from dataclasses import dataclass
from importlib import resources

from amp_fx.report.steps import OPAQUE, Step, tone

MOST_BOXES = 40
STYLE = resources.files("amp_fx.report").joinpath("style.css").read_text(encoding="utf-8")

_LINE, _HEIGHT, _LEFT, _WIDTH, _TOTAL = 32, 22, 70, 330, 900
_DOT_COLOURS = {"low": "#cfe6f5", "full": "#fbe7bf", OPAQUE: "#f3d3e5"}


@dataclass(frozen=True)
class Box:
    """One step, or a run of them that is folded."""

    steps: list[Step]
    module: str

    @property
    def is_folded(self) -> bool:
        """Whether it stands for more than one step."""
        return len(self.steps) > 1


def precision_of(steps: list[Step]) -> str:
    """The one precision of the decisions among `steps`, or `mixed`. Other steps count if there are none."""
    found = {step.precision for step in steps if step.is_decision} or {step.precision for step in steps}
    return OPAQUE if OPAQUE in found else found.pop() if len(found) == 1 else "mixed"


def boxes(steps: list[Step]) -> list[Box]:
    """The steps, folded by module as little as keeps the picture to `MOST_BOXES`."""
    if len(steps) <= MOST_BOXES:
        return [Box([step], step.row.module) for step in steps]
    for depth in range(max(step.row.module.count(".") for step in steps) + 1, 0, -1):
        runs = itertools.groupby(steps, functools.partial(_place, depth))
        folded = [Box(list(run), ".".join(path)) for (_, path), run in runs]
        if 1 < len(folded) <= MOST_BOXES:
            return folded
    size = -(-len(steps) // MOST_BOXES)  # the model is too flat for that
    chunks = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [Box(run, " … ".join(dict.fromkeys([run[0].row.module, run[-1].row.module]))) for run in chunks]


def _place(depth: int, step: Step) -> tuple[str, list[str]]:
    return step.row.graph, step.row.module.split(".")[:depth]


def svg(steps: list[Step], *, standalone: bool = False) -> str:
    """An `<svg>` element. A standalone one carries the page's style."""
    shown = boxes(steps)
    places = {step.key: line for line, box in enumerate(shown) for step in box.steps}
    edges = {
        (places[key], line)
        for line, box in enumerate(shown)
        for step in box.steps
        for key in step.uses
        if key in places
    }
    parts = [f"<style>{STYLE}</style>"] if standalone else []
    parts += _regions(shown)
    parts += [_edge(start, end) for start, end in sorted(edges) if start < end]
    parts += [_box(box, line) for line, box in enumerate(shown)]
    height = _LINE * len(shown) + 8
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="amp-fx-diagram" role="img" aria-label="The graph" '
        f'viewBox="0 0 {_TOTAL} {height}" width="{_TOTAL}">{"".join(parts)}</svg>'
    )


def dot(steps: list[Step]) -> str:
    """Every step, with casts as nodes of their own, and a dashed outline where the region is not the main one."""
    names = {step.key: f"n{number}" for number, step in enumerate(steps)}
    usual, lines = _usual_region(steps), ['digraph amp_fx {\n  node [shape=box, fontname="sans-serif"];']
    for step in steps:
        row, name = step.row, names[step.key]
        region = f"region: {row.region}" if row.region not in (usual, "") else ""
        label = _quoted(row.module, f"{row.operator}: {step.precision}", region)
        colour = _DOT_COLOURS.get(tone(step.precision), "#eeeeee")
        lines.append(f'  {name} [label={label}, style="filled{",dashed" if region else ""}", fillcolor="{colour}"];')
        if row.casts:
            lines += [
                f"  {name}_cast [label={_quoted(_casts_label(row.casts))}, shape=ellipse];",
                f"  {name}_cast -> {name};",
            ]
        lines += [f"  {names[key]} -> {name}{'_cast' if row.casts else ''};" for key in step.uses if key in names]
    return "\n".join(lines) + "\n}\n"


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines if line)
    return '"' + "\\n".join(" ".join(line.splitlines()) for line in escaped) + '"'


def _top(line: int) -> int:
    return 8 + line * _LINE


def _edge(start: int, end: int) -> str:
    if end == start + 1:
        x, y = _LEFT + 24, _top(end)
        return f'<path class="edge" d="M{x} {_top(start) + _HEIGHT}V{y}m-3 -4l3 4l3 -4"/>'
    reach = _LEFT - min(10 + 7 * (end - start), 80)
    first, last = (_top(line) + _HEIGHT // 2 for line in (start, end))
    return f'<path class="edge far" d="M{_LEFT} {first}C{reach} {first} {reach} {last} {_LEFT} {last}m-4 -3l4 3l-4 3"/>'


def _box(box: Box, line: int) -> str:
    y, precision, row = _top(line), precision_of(box.steps), box.steps[0].row
    label = (box.module or "the model") if box.is_folded else row.operator
    casts = [dtype for step in box.steps for dtype in step.row.casts]
    aside = f"{len(box.steps)} operators" if box.is_folded else row.module
    hint = box.module if box.is_folded else "\n".join(filter(None, [row.module, row.reason or "no rule", row.source]))
    follows = "" if any(step.is_decision for step in box.steps) else " follows"
    parts = [
        f"<title>{_xml(hint)}</title>",
        _rectangle(f"box {tone(precision)}{follows}", _LEFT, y, _WIDTH, _HEIGHT, 4),
        _text(_LEFT + 8, y, _shortened(label, 33), "name"),
        _text(_LEFT + _WIDTH - 8, y, precision, "end"),
        _text(_LEFT + _WIDTH + 176, y, _shortened(aside, 42), "faint"),
    ]
    if casts:
        parts.append(_rectangle("cast", _LEFT + _WIDTH + 8, y + 2, 158, _HEIGHT - 4, 9))
        parts.append(_text(_LEFT + _WIDTH + 87, y, _casts_label(casts), "middle"))
    return f"<g>{''.join(parts)}</g>"


def _regions(shown: list[Box]) -> list[str]:
    """A dashed frame around each run of boxes that is not in the graph's main region."""
    usual, frames, line = _usual_region([step for box in shown for step in box.steps]), [], 0

    def region(box: Box) -> str:
        found = {step.row.region for step in [step for step in box.steps if step.is_decision] or box.steps}
        others, partly = found - {usual, ""}, "partly " if usual in found else ""
        return f"{partly}{', '.join(sorted(others))}" if others else ""

    for name, run in itertools.groupby(shown, region):
        count = len(list(run))
        if name:
            y = _top(line)
            frames.append(_rectangle("region", _LEFT - 6, y - 4, _TOTAL - _LEFT, count * _LINE - 2, 6))
            frames.append(_text(_TOTAL - 14, y, f"autocast {name}", "end"))
        line += count
    return frames


def _usual_region(steps: list[Step]) -> str:
    regions = collections.Counter(step.row.region for step in steps if step.row.region not in ("off", ""))
    return regions.most_common(1)[0][0] if regions else "off"


def _casts_label(casts: list[str] | tuple[str, ...]) -> str:
    target = f" to {casts[0]}" if len(set(casts)) == 1 else ""
    return f"{len(casts)} cast{'s' if len(casts) > 1 else ''}{target}"


def _rectangle(style: str, x: int, y: int, width: int, height: int, radius: int) -> str:
    return f'<rect class="{style}" x="{x}" y="{y}" width="{width}" height="{height}" rx="{radius}"/>'


def _text(x: int, y: int, text: str, style: str) -> str:
    return f'<text class="{style}" x="{x}" y="{y + 15}">{_xml(text)}</text>'


def _xml(text: str) -> str:
    """`text`, escaped for XML. That has no way to write a control character, so it is spelt out."""
    return html.escape("".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text))


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else "…" + text[1 - length :]
