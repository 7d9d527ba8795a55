"""An override: a rule for some modules, some operators, or those operators inside those modules."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from amp_fx.policy import operators
from amp_fx.policy.rules import Rule
from amp_fx.support.devices import dtype_name, parsed_dtype
from amp_fx.support.errors import ArgumentError, suggestion

MODULE_RULES = (Rule.FP32, Rule.KEEP, Rule.LOWER)
_CLASS_HINT = " To select by class, pass the class itself, or use the key 'classes' in a file."


@dataclass(frozen=True)
class Override:
    """A rule for some modules or operators, which takes precedence over the table's.

    Classes are held by name, so that a policy can be saved, and loaded without importing anything.
    """

    rule: Rule
    paths: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    reason: str = ""
    dtype: torch.dtype | None = None  # for the rule `lower`, in place of the region's own

    def __post_init__(self) -> None:
        if self.dtype is not None and self.rule is not Rule.LOWER:
            raise ArgumentError(f"A dtype goes with the rule 'lower', and not with '{self.rule}'.")
        if not (self.selects_modules or self.ops):
            raise ArgumentError("An override selects nothing. Give it modules, ops or both.")
        if not self.ops and self.rule not in MODULE_RULES:
            raise ArgumentError(
                f"The rule '{self.rule}' is for operators, so it needs ops. "
                f"A whole module can be {', '.join(MODULE_RULES)}."
            )

    @staticmethod
    def of(rule: Any, modules: Any, ops: Any, reason: Any, dtype: Any) -> "Override":
        """The override for the arguments of `Policy.override`."""
        selectors = _listed(modules)
        for name, given in (("modules", modules), ("ops", ops)):
            if given is not None and not _listed(given):
                raise ArgumentError(f"{name} is empty, so the override selects nothing. Fill it, or leave it out.")
        for selector in selectors:
            if not (isinstance(selector, str) or (isinstance(selector, type) and issubclass(selector, nn.Module))):
                wanted = "path patterns such as '*.wo', or module classes"
                raise ArgumentError(f"modules must hold {wanted}; got a {type(selector).__name__}.")
        if not isinstance(reason, str | None):
            raise ArgumentError(f"reason must be a string; got {reason!r}.")
        if dtype == torch.float32:
            raise ArgumentError("For float32, use the rule 'fp32' and no dtype.")
        return Override(
            Rule.parse(rule),
            tuple(selector for selector in selectors if isinstance(selector, str)),
            tuple(_class_name(selector) for selector in selectors if isinstance(selector, type)),
            tuple(name for op in _listed(ops) for name in operators.reached_by(op)),
            reason or "",
            None if dtype is None else parsed_dtype(dtype),
        )

    @property
    def selects_modules(self) -> bool:
        """Whether the override holds only in some modules, and not in the whole model."""
        return bool(self.paths or self.classes)

    @property
    def precision(self) -> str:
        """The dtype if there is one, and else the rule."""
        return str(self.rule) if self.dtype is None else dtype_name(self.dtype)

    def select(self, modules: dict[str, tuple[str, ...]]) -> list[str]:
        """The selected paths, given each module's `class_names`. Each pattern and class must match something."""
        selected = []
        short_names = {names[0].rpartition(".")[2] for names in modules.values()}
        for pattern in self.paths:
            found = [path for path in modules if path == pattern or fnmatchcase(path, pattern)]
            if not found:
                endings = {f"*.{path.rpartition('.')[2]}" for path in modules if "." in path}
                hint = _CLASS_HINT if pattern in short_names else suggestion(pattern, {*modules, *endings} - {""})
                raise ArgumentError(f"The pattern {pattern!r} matches no module.{hint}")
            selected += found
        for name in self.classes:
            found = [path for path, names in modules.items() if any(_names(name, full) for full in names)]
            if not found:
                hint = suggestion(name.rpartition(".")[2], short_names)
                raise ArgumentError(f"The class {name!r} matches no module.{hint}")
            selected += found
        return selected

    def __str__(self) -> str:
        modules = ", ".join(selector or "the model" for selector in self.paths + self.classes)
        return " in ".join(filter(None, [", ".join(op.removeprefix("aten.") for op in self.ops), modules]))


def class_names(cls: type | str) -> tuple[str, ...]:
    """The full names of a class and its bases. A saved graph keeps only the first."""
    return (cls,) if isinstance(cls, str) else tuple(f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)


def literal_pattern(path: str) -> str:
    """The pattern that matches only `path`."""
    return re.sub(r"([*?\[])", r"[\1]", path)


def _listed(selectors: Any) -> list[Any]:
    if isinstance(selectors, set | frozenset):
        return sorted(selectors, key=str)
    if isinstance(selectors, list | tuple):
        return list(selectors)
    return [] if selectors is None else [selectors]


def _class_name(cls: type) -> str:
    if getattr(nn, cls.__name__, None) is cls:
        return f"torch.nn.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def _names(name: str, full_name: str) -> bool:
    """Whether `name` stands for a class, perhaps in short: `transformers.T5Block`, `T5Block`."""
    package, _, short = name.rpartition(".")
    return full_name.rpartition(".")[2] == short and (not package or full_name.startswith(package + "."))
