"""The public `Policy` value."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from amp_fx.compat import dispatcher
from amp_fx.policy import files
from amp_fx.policy.files import Document, Tuned
from amp_fx.policy.overrides import Override
from amp_fx.policy.rules import Rule
from amp_fx.support import atomic, plots
from amp_fx.support.errors import AmpFxError, ArgumentError, suggestion

_built_in = functools.cache(files.read_built_in)


@dataclass(frozen=True)
class Row:
    """A table's rule for one operator."""

    rule: Rule
    table: str
    mirrors: str | None  # if set, the row holds only where this device has an autocast kernel


@dataclass(frozen=True, repr=False)
class Policy:
    """An immutable table of rules, with overrides on top. Start from `Policy.load`.

    Example:
        >>> policy = amp_fx.Policy.load("cuda").override("fp32", modules="*.wo", reason="overflows")
        >>> policy == amp_fx.Policy.load("cuda")
        False
    """

    _document: Document

    @staticmethod
    def load(source: "PolicySource") -> "Policy":
        """A built-in table by name, or a policy file by path. Nothing is imported or run."""
        if isinstance(source, Policy):
            return source
        if not isinstance(source, str | os.PathLike):
            raise ArgumentError(f"policy must be a Policy, a built-in name or a path; got {source!r}.")
        names, path = files.built_in_names(), Path(source).expanduser()
        if isinstance(source, str) and source.lower() in names:
            return Policy(Document(extends=source.lower()))
        if isinstance(source, str) and source == path.stem and not os.path.exists(path):
            raise ArgumentError(
                f"policy={source!r} is neither a file nor a built-in table.{suggestion(source, names)} "
                f"The tables are {', '.join(names)}."
            )
        return Policy(files.read(path))

    def override(
        self,
        rule: str,
        *,
        modules: object = None,
        ops: object = None,
        reason: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Policy":
        """A new policy that gives `rule` to the selected modules, operators, or operators in modules.

        Args:
            rule: a rule's name. A whole module can be `fp32`, `keep` or `lower`.
            modules: path patterns such as `"*.wo"`, and module classes.
            ops: names, aten overloads or packets, and torch functions.
            reason: kept in files, and shown in reports.
            dtype: for `lower`: the other 16-bit dtype, or `torch.float8_e4m3fn` for products with a weight.
        """
        return with_overrides(self, Override.of(rule, modules, ops, reason, dtype))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a TOML file that `Policy.load` reads back as an equal policy."""
        atomic.write_text(path, files.render(self._document))

    @property
    def overrides(self) -> tuple[Override, ...]:
        """The overrides, oldest first. Each has a `rule`, a `dtype`, `paths`, `classes`, `ops` and a `reason`."""
        return self._document.overrides

    def plot(self) -> Any:
        """A matplotlib figure of error against size, for a policy that `tune` has just searched float8 for."""
        if (tuned := self._document.tuned) is None or not tuned.curve:
            raise AmpFxError("Only the result of tune(..., dtypes=[torch.float8_e4m3fn]) has a curve to plot.")
        figure, axes = plots.subplots(1)
        for is_measured, style, label in ((False, "-", "estimated"), (True, "o", "measured")):
            points = [point for point in tuned.curve if point.is_measured == is_measured]
            axes.plot([point.size / 1e6 for point in points], [point.error for point in points], style, label=label)
        axes.axhline(tuned.rtol, color="grey", linestyle="--", label="rtol")
        axes.set(xlabel="compact weights, MB", ylabel="relative L2 error against fp32", ylim=(0, None))
        axes.legend()
        return figure

    def __repr__(self) -> str:
        return self._table("simple", maxcolwidths=[None, 76, 28])

    def _repr_html_(self) -> str:
        return self._table("html")

    def _table(self, style: str, **options: Any) -> str:
        groups: dict[tuple[Rule, str], list[str]] = {}
        for name, row in sorted(rows(self._document).items()):
            overloads = dispatcher.overloads(name)
            if row.mirrors is None or any(dispatcher.has_autocast_kernel(op, row.mirrors) for op in overloads):
                groups.setdefault((row.rule, row.table), []).append(name.removeprefix("aten."))
        lines = [
            (str(rule), " ".join(names), table)
            for (rule, table), names in sorted(groups.items(), key=lambda item: list(Rule).index(item[0][0]))
        ]
        lines += [
            (override.precision, str(override), f"override: {override.reason}".rstrip(": "))
            for override in self.overrides
        ]
        options = options if lines else {}
        return str(tabulate(lines, ("rule", "applies to", "from"), style, disable_numparse=True, **options))


PolicySource = str | os.PathLike[str] | Policy


def document_of(policy: Policy) -> Document:
    """The contents of `policy`, for the rest of amp_fx."""
    return policy._document


def with_overrides(policy: Policy, *added: Override) -> Policy:
    """`policy`, and then these."""
    tuned = (record := policy._document.tuned) and Tuned(record.dtype)  # the error that was measured no longer holds
    return Policy(replace(policy._document, overrides=(*policy.overrides, *added), tuned=tuned))


def with_record(policy: Policy, tuned: Tuned) -> Policy:
    """`policy`, which says what it was tuned for."""
    return Policy(replace(policy._document, tuned=tuned))


def without_overrides(policy: Policy) -> Policy:
    """The table alone."""
    return Policy(replace(policy._document, overrides=(), tuned=None))


@functools.lru_cache(maxsize=64)
def rows(document: Document, table: str = "policy file") -> dict[str, Row]:
    """The rule for each operator name: those of the extended table, then the document's own."""
    found = dict(rows(_built_in(document.extends), f"{document.extends} table")) if document.extends else {}
    if document.mirrors:
        found = {name: Row(row.rule, table, document.mirrors) for name, row in found.items()}
    return found | {name: Row(rule, table, document.mirrors) for name, rule in document.rows}


def mirrored_device(document: Document) -> str | None:
    """The device whose autocast kernels the table describes, if it describes any."""
    return document.mirrors or (mirrored_device(_built_in(document.extends)) if document.extends else None)
