"""`explain`, and the `Report` that it returns."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from tabulate import tabulate
from torch import fx

from amp_fx.module import views
from amp_fx.module.mixed import MixedModule, session_of
from amp_fx.report import diagram, listing, page, steps, unseen_work
from amp_fx.report.steps import Row, Step, Totals
from amp_fx.support import atomic
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import ArgumentError, suggestion


class Report:
    """What runs in which precision, and why. Print it, show it in a notebook, or iterate over its rows.

    Example:
        >>> mixed = amp_fx.transform(torch.nn.Linear(4, 2), "cpu", example_inputs=torch.randn(3, 4))
        >>> report = amp_fx.explain(mixed)
        >>> report.casts, report.flop_shares
        (3, {'bfloat16': 1.0})
    """

    def __init__(self, title: str, found: list[Step], code: page.Code) -> None:
        self._title, self._steps, self._code = title, found, code
        self._totals = Totals.of(found)

    @property
    def rows(self) -> list[Row]:
        """One for each call that reaches a rule, is opaque or is recomputed, in the order in which they run."""
        return [step.row for step in self._steps if step.is_decision]

    @property
    def casts(self) -> int:
        """How many casts the graphs make."""
        return self._totals.casts

    @property
    def bytes_cast(self) -> int:
        """How many bytes those casts read, at the sizes that were captured."""
        return self._totals.bytes_cast

    @property
    def bytes_kept(self) -> int:
        """How many bytes the graphs keep for backward, at those sizes, beside the weights themselves."""
        return self._totals.bytes_kept

    @property
    def flop_shares(self) -> dict[str, float]:
        """The share of the matrix FLOPs that each dtype has."""
        return self._totals.flop_shares

    def records(self) -> list[dict[str, Any]]:
        """The rows as plain data, for `pandas.DataFrame` or `json.dumps`."""
        plain = map(dataclasses.asdict, self.rows)
        return [
            {key: list(value) if isinstance(value, tuple) else value for key, value in row.items()} for row in plain
        ]

    def filter(self, module: str) -> "Report":
        """The report for the modules that match a path or a pattern, with all that is inside them."""
        if not isinstance(module, str):
            raise ArgumentError(f"module must be a path or a pattern such as '*.wo'; got {module!r}.")
        paths = {step.row.module for step in self._steps}
        known = {".".join(path.split(".")[:depth]) for path in paths for depth in range(path.count(".") + 2)}
        matching = [path for path in known if path == module or fnmatchcase(path, module)]
        if not matching:
            raise ArgumentError(f"module={module!r} matches no module in the report.{suggestion(module, known)}")
        kept = {path for path in paths if any(steps.inside(path, outer) for outer in matching)}
        code = {name: [line for line in lines if line.module in kept] for name, lines in self._code.items()}
        return Report(f"{self._title}: {module}", [step for step in self._steps if step.row.module in kept], code)

    def to_dot(self) -> str:
        """The graph for Graphviz."""
        return diagram.dot(self._steps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page (`.html`), the diagram alone (`.svg`), or the graph for Graphviz (`.dot`)."""
        forms = {
            ".html": lambda: page.document(self._title, self._steps, self._code),
            ".svg": lambda: diagram.svg(self._steps, standalone=True),
            ".dot": self.to_dot,
        }
        suffix = atomic.as_path(path).suffix.lower()
        if suffix not in forms:
            raise ArgumentError(f"Unknown suffix {suffix!r} in {path}. A report is saved as {', '.join(forms)}.")
        atomic.write_text(path, forms[suffix]())

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        headers = ("module", "operator", "rule", "in", "out", "region", "reason", "source")
        sections = [self._title]
        by_graph = collections.defaultdict(list)
        for row in self.rows:
            dtypes = (" ".join(dict.fromkeys(listed)) for listed in (row.dtypes_in, row.dtypes_out))
            by_graph[row.graph].append(
                (row.module, row.operator, row.rule, *dtypes, row.region, row.remark, os.path.basename(row.source))
            )
        for name, lines in by_graph.items():
            sections.append(
                (f"{name}\n" if len(by_graph) > 1 else "") + tabulate(lines, headers, disable_numparse=True)
            )
        return "\n\n".join([*sections, str(self._totals)])

    def _repr_html_(self) -> str:
        return page.fragment(self._title, self._steps, self._code)


def explain(mixed: fx.GraphModule) -> Report:
    """Report every decision in the graphs of `mixed`. Calls that ran with no graph are captured now.

    Example:
        >>> mixed = amp_fx.transform(torch.nn.Linear(4, 2), "cpu", example_inputs=torch.randn(3, 4))
        >>> [(row.operator, row.rule, row.reason) for row in amp_fx.explain(mixed)]
        [('linear', 'lower', 'cpu table')]
    """
    session = session_of(mixed)
    settings, notes = session.settings, {"frozen": session.frozen, "before the graph was edited": session.edit}
    subject = f"{type(session.model).__name__} in {dtype_name(settings.dtype)} on {settings.device}"
    title = ", ".join([subject, *(note for note, holds in notes.items() if holds)])
    shown, breaks = views.everything(session)
    code = {f"graph {number}": listing.read(view) for number, (view, _) in enumerate(shown, 1)}
    found = steps.read([lowered for _, lowered in shown], breaks)
    return Report(title, found + unseen_work.steps(session, found), code)


MixedModule._page_of = lambda mixed: explain(mixed)._repr_html_()
