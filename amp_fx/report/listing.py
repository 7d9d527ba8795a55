"""The rewritten code, as the page shows it: folded by module, with the casts marked."""

import html
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from amp_fx.passes import checks, marks
from amp_fx.passes.standalone import View
from amp_fx.report.steps import tone
from amp_fx.support.devices import dtype_name

_MOST_LINES = 3000
_OPEN_UP_TO = 30  # lines, beyond which only the path to the first cast is unfolded


class Line(NamedTuple):
    """One statement."""

    module: str
    text: str
    cast_to: str | None = None  # if it is a cast of ours; empty if the dtype is known only as it runs


def read(view: View) -> list[Line]:
    """The lines of one graph."""
    return [
        Line(_module(node), text.strip(), _cast_to(node)) if node else Line("", text.strip())
        for node, text in view.lines()
    ]


def _module(node: fx.Node) -> str:
    """A weight is shown with the call that it is read for."""
    while node.op == "get_attr" and node.users:
        node = min(node.users)
    return "" if checks.is_check(node) or node.op in ("placeholder", "output") else marks.module_of(node)


def _cast_to(node: fx.Node) -> str | None:
    conversion = marks.conversion_of(node)
    if conversion is None or not conversion.is_ours or conversion.is_reused:
        return None
    return dtype_name(conversion.dtype) if conversion.dtype else ""


def as_html(lines: list[Line]) -> str:
    """Nested blocks that open and close with no script."""
    shown = lines[:_MOST_LINES]
    first_cast = next((line for line in shown if line.cast_to is not None), None)
    more = '<p class="note">Further lines are left out. report.filter(path) shows them.</p>' * (shown != lines)
    return f'<div class="code">{"".join(_blocks(shown, 0, first_cast, len(lines) <= _OPEN_UP_TO))}</div>{more}'


def _blocks(lines: list[Line], depth: int, first_cast: Line | None, all_open: bool) -> Iterator[str]:
    """The lines of one call of a module that is `depth` names deep."""
    for child, run in itertools.groupby(lines, lambda line: _names(line)[depth : depth + 1]):
        inside = list(run)
        if not child:
            yield from map(_line, inside)
            continue
        shared = len(
            list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*map(_names, inside), strict=False)))
        )
        casts = sum(line.cast_to is not None for line in inside)
        is_open = " open" * (all_open or any(line is first_cast for line in inside))
        name, counts = (
            ".".join(_names(inside[0])[depth:shared]),
            _counted(len(inside), "line") + f", {_counted(casts, 'cast')}" * bool(casts),
        )
        yield f'<details{is_open}><summary><b>{html.escape(name)}</b> <span class="note">{counts}</span></summary>'
        yield from _blocks(inside, shared, first_cast, all_open)
        yield "</details>"


def _names(line: Line) -> list[str]:
    return line.module.split(".") if line.module else []


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _line(line: Line) -> str:
    text = html.escape(line.text)
    return (
        f"<div>{text}</div>" if line.cast_to is None else f'<div><mark class="{tone(line.cast_to)}">{text}</mark></div>'
    )
