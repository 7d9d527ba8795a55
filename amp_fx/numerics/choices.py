"""From a precision for each site to a policy that is short enough to review."""

import itertools
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from amp_fx.numerics.ranges import ModuleOperator, Usage
from amp_fx.policy import Policy, Rule
from amp_fx.policy.overrides import literal_pattern
from amp_fx.policy.selection import Classes

_NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(?:e[-+]\d+)?")


class Choice(NamedTuple):
    """The override that a site is to have, and the evidence for it."""

    rule: Rule = Rule.FP32
    dtype: torch.dtype | None = None
    reason: str = ""


Choices = dict[ModuleOperator, Choice]


def policy_with(base: Policy, choices: Choices, sites: dict[ModuleOperator, Usage], classes: Classes) -> Policy:
    """`base` with these overrides. Those that differ only in their modules, and in their figures, become one."""
    choices = choices | {  # an override of operators also holds in submodules
        site: Choice(Rule.LOWER, None, "needs no override, unlike the module around it")
        for site, usage in sites.items()
        if site not in choices and usage.flops and any(outer in choices for outer in _around(site))
    }
    parents = {path.rpartition(".")[0] for path in classes}
    groups: dict[tuple[int, str | None, Rule, torch.dtype | None, str], list[ModuleOperator]] = {}
    for site, choice in choices.items():
        depth = sum(outer in choices for outer in _around(site))
        # `fc` reads better than `linear in fc`, and is the same for a layer that does nothing else.
        is_layer = site.module not in parents and (
            classes[site.module][0].startswith("torch.nn") or choice.dtype is not None
        )
        is_alone = all(other == site for other in sites if other.module == site.module)
        is_whole = is_layer and is_alone and ((choice.dtype is not None and not depth) or choice.rule is Rule.FP32)
        key = (depth, None if is_whole else site.operator, choice.rule, choice.dtype, _NUMBER.sub("", choice.reason))
        groups.setdefault(key, []).append(site)
    policy = base
    for (_, operator, *_), members in sorted(groups.items(), key=lambda group: group[0][0]):  # outermost first
        reasons = {choices[site].reason for site in members}
        worst = max(
            sorted(reasons), key=lambda reason: [float(number.rstrip(".")) for number in _NUMBER.findall(reason)]
        )
        rule, dtype, _ = choices[members[0]]
        modules, reason = (
            patterns_for([site.module for site in members], classes),
            "at worst, " * (len(reasons) > 1) + worst,
        )
        policy = policy.override(rule, modules=modules, ops=operator, reason=reason, dtype=dtype)
    return policy


def _around(site: ModuleOperator) -> list[ModuleOperator]:
    names = site.module.split(".") if site.module else []
    return [ModuleOperator(".".join(names[:depth]), site.operator) for depth in range(len(names))]


def patterns_for(wanted: list[str], paths: Collection[str]) -> list[str]:
    """A few patterns that select just the `wanted` among `paths`, with `*` or `[135]` for the numbers of layers."""
    chosen, left, allowed = [], dict.fromkeys(wanted), set(wanted)
    selected: dict[str, set[str]] = {}
    while left:
        path = next(iter(left))
        candidates = [literal_pattern(path), *_generalised(path, allowed)]
        for pattern in (pattern for pattern in candidates if pattern not in selected):
            selected[pattern] = {other for other in paths if fnmatchcase(other, pattern)}
        best = max(
            (pattern for pattern in candidates if selected[pattern] <= allowed),
            key=lambda pattern: len(selected[pattern] & left.keys()),
        )
        chosen.append(best)
        left = {other: None for other in left if other not in selected[best] and other != path}
    return chosen


def _generalised(path: str, wanted: set[str]) -> Iterator[str]:
    """Patterns for `path` and its siblings, the plainest first."""
    names = [literal_pattern(name) for name in path.split(".")]
    numbered = [place for place, name in enumerate(names) if name.isdecimal()][:4]
    for count in range(1, len(numbered) + 1):
        for places in itertools.combinations(numbered, count):
            yield ".".join("*" if place in places else name for place, name in enumerate(names))
    for start in range(len(names) - 1, 0, -1):
        yield ".".join(["*", *names[start:]])
    plain = path.split(".")
    for place in numbered:
        tens = names[place][:-1]
        digits = [
            digit for digit in "0123456789" if ".".join([*plain[:place], tens + digit, *plain[place + 1 :]]) in wanted
        ]
        yield ".".join([*names[:place], f"{tens}[{''.join(digits)}]", *names[place + 1 :]])
