"""The search for the few places that must stay in fp32.

1. Range: run, override the operator whose value does not fit, and run again, until none is left.
2. Accuracy: measure what groups of operators add to the error, and halve the groups that matter.
3. Prune: drop each override that was a guess and is not needed.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from amp_fx.numerics.ranges import Fault, ModuleOperator, Usage
from amp_fx.numerics.trials import Score, Trials
from amp_fx.policy import Policy, selection
from amp_fx.policy.overrides import literal_pattern
from amp_fx.support import source
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import AmpFxError


class TuneError(AmpFxError):
    """`tune` could not meet its target. `best` is the best policy that it reached.

    Example:
        >>> try:
        ...     amp_fx.tune(torch.nn.Linear(4, 2), [torch.randn(3, 4)], "cpu", validate_fn=lambda mixed: False)
        ... except amp_fx.TuneError as error:
        ...     isinstance(error.best, amp_fx.Policy)
        True
    """

    def __init__(self, message: str, best: Policy) -> None:
        super().__init__(message)
        self.best = best

    def __reduce__(self) -> tuple[object, ...]:
        return TuneError, (str(self), self.best)


class _OutOfTrials(Exception):
    pass


@dataclass(frozen=True)
class _Group:
    sites: tuple[ModuleOperator, ...]
    error: float  # when these alone are in low precision


class Search:
    """Adds overrides to `base`, in at most `budget` trials, and calls `progress` at each."""

    def __init__(
        self,
        trials: Trials,
        base: Policy,
        rtol: float,
        headroom: float,
        budget: int,
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._trials, self._base, self._rtol, self._headroom = trials, base, rtol, headroom
        self._budget, self._left, self._progress = budget, budget, progress
        self._classes = selection.classes_in(trials.model)
        self._sites: dict[ModuleOperator, Usage] = {}
        self._chosen: dict[ModuleOperator, str] = {}  # with the evidence
        self._guesses: list[ModuleOperator] = []
        self._scores: dict[frozenset[ModuleOperator], Score] = {}
        self._best: tuple[tuple[float, bool], dict[ModuleOperator, str]] | None = None

    def run(self) -> Policy:
        """The policy that passes its trials."""
        try:
            self._fix_ranges()
            while not self._passes(self._chosen):
                self._fix_accuracy()
                self._fix_ranges()
        except _OutOfTrials:
            raise self._failure(f"max_trials={self._budget} is used up; raise it, or relax the target") from None
        self._prune()
        return self._policy(self._chosen)

    def verified(self, policy: Policy) -> Policy:
        """The result of `run`, once its worst batch has passed through `transform`."""
        if not self._sites:
            source.warn("Nothing ran in low precision, so there was nothing to tune. Is device= where the tensors are?")
        worst = self._scores[frozenset(self._chosen)].worst
        assert worst is not None
        if (error := self._trials.captured_error(policy, worst)) > self._rtol:
            raise TuneError(f"The policy passed its trials, but through transform its error is {error:.2e}.", policy)
        if self._chosen and (advice := self._other_dtype(error)):
            count = f"{len(self._chosen)} override{'s' * (len(self._chosen) > 1)}"
            source.warn(f"tune needed {count} to reach an error of {error:.1e}.{advice}")
        return policy

    def _other_dtype(self, reached: float) -> str:
        """A sentence, if the other 16-bit dtype does better, or well enough, with no further override."""
        if (trials := self._trials.in_other_dtype()) is None:
            return ""
        error = trials.score(self._base, validate=False).error
        is_better = math.isfinite(error) and error <= max(reached, self._rtol)
        if not is_better or trials.watch(self._base, self._headroom).faults:
            return ""
        found = f"In {dtype_name(trials.dtype)}, the error is {error:.1e} with no such override"
        caveat = "" if error <= reached else f", which is larger, but within rtol={self._rtol:g}"
        return f" {found}{caveat}: consider that dtype."

    # Range

    def _fix_ranges(self) -> None:
        while faults := self._watch(self._chosen):
            before = len(self._chosen)
            # Values downstream of an uncertain fault may be its echo, so those wait for the next run.
            for fault in [found for found in faults if found.is_certain] or faults[:1]:
                suspects = fault.suspects if len(self._chosen) == before else fault.suspects[:1]
                site = next((suspect for suspect in suspects if suspect not in self._chosen), None)
                if site is not None:
                    self._chosen[site] = fault.evidence
                    if not (fault.is_certain and site == fault.suspects[0]):
                        self._guesses.append(site)
            if len(self._chosen) == before:
                raise self._failure(f"no override helps where {faults[0].evidence}")

    def _watch(self, chosen: dict[ModuleOperator, str]) -> list[Fault]:
        self._spend()
        findings = self._trials.watch(self._policy(chosen), self._headroom)
        if findings.faults:
            self._sites = findings.sites | self._sites
        else:  # only a run that reached the end has counted all the work
            self._sites |= findings.sites
        return findings.faults

    # Accuracy

    def _fix_accuracy(self) -> None:
        """Add to the chosen sites until the trial passes."""
        candidates = tuple(site for site in self._sites if site not in self._chosen)
        everything = self._chosen | dict.fromkeys(candidates, "part of the whole model, in fp32")
        if not self._passes(everything):
            culprit = "it is missed" if self._score(everything).error > self._rtol else "validate_fn fails"
            raise self._failure(f"{culprit} even with every operator in fp32")
        groups, allowed = [_Group(candidates, self._score(self._chosen).error)], self._rtol
        reserve = self._left // 3  # for pruning
        while not self._passes(self._chosen):
            needed = self._cheapest(groups, allowed)
            coarse = [group for group in needed if len(group.sites) > 1]
            if coarse and self._left > reserve + 2:
                group = max(coarse, key=lambda candidate: candidate.error)
                groups.remove(group)
                half = len(group.sites) // 2
                groups += [self._measure(part, candidates) for part in (group.sites[:half], group.sites[half:])]
                continue
            for group in needed:
                groups.remove(group)
                alone = "it alone" if len(group.sites) == 1 else f"a group of {len(group.sites)} operators with it"
                size = f"an error of {group.error:.2g}" if math.isfinite(group.error) else "inf or NaN"
                self._chosen |= dict.fromkeys(group.sites, f"in low precision, {alone} gives {size}")
                self._guesses += group.sites
            allowed = min(allowed, math.hypot(*(group.error for group in groups))) * 0.8  # if the estimate proves wrong

    def _cheapest(self, groups: list[_Group], allowed: float) -> list[_Group]:
        """The groups with the most error for their work, until the rest together have no more than `allowed`."""
        floor = 1 + sum(usage.flops for usage in self._sites.values()) // 1000  # no override is quite free
        ranked = sorted(groups, key=lambda group: -(group.error**2) / (floor + self._cost(group.sites)))
        needed = [group for group in ranked if group.error > allowed]  # whichever others are chosen
        rest = [group for group in ranked if group not in needed]
        while rest and (not needed or math.hypot(*(group.error for group in rest)) > allowed):
            needed.append(rest.pop(0))
        return needed

    def _measure(self, sites: tuple[ModuleOperator, ...], candidates: tuple[ModuleOperator, ...]) -> _Group:
        self._spend()
        others = dict.fromkeys([*self._chosen, *(site for site in candidates if site not in sites)], "")
        return _Group(sites, self._trials.score(self._policy(others, lowered=sites), validate=False).error)

    # Pruning

    def _prune(self) -> None:
        """Costly sites first. Several are dropped at once where that works."""
        pending = [sorted(dict.fromkeys(self._guesses), key=lambda site: -self._cost([site]))]
        while pending and self._left >= 2:
            sites = pending.pop(0)
            without = {site: why for site, why in self._chosen.items() if site not in sites}
            if sites and self._passes(without) and not self._watch(without):
                self._chosen = without
            elif len(sites) > 1:
                pending[:0] = [sites[: len(sites) // 2], sites[len(sites) // 2 :]]

    # Trials

    def _passes(self, chosen: dict[ModuleOperator, str]) -> bool:
        score = self._score(chosen)
        return score.error <= self._rtol and score.is_valid

    def _score(self, chosen: dict[ModuleOperator, str]) -> Score:
        key = frozenset(chosen)
        if key not in self._scores:
            self._spend()
            score = self._scores[key] = self._trials.score(self._policy(chosen))
            if self._best is None or (score.error, not score.is_valid) < self._best[0]:
                self._best = ((score.error, not score.is_valid), dict(chosen))
        return self._scores[key]

    def _spend(self) -> None:
        if not self._left:
            raise _OutOfTrials
        self._left -= 1
        self._progress()

    def _cost(self, sites: Iterable[ModuleOperator]) -> int:
        return sum(self._sites[site].flops for site in sites if site in self._sites)

    def _failure(self, why: str) -> TuneError:
        reached = f" The best policy, in .best, has an error of {self._best[0][0]:.2e}." if self._best else ""
        reached += self._other_dtype(self._best[0][0] * 0.5 if self._best else 0)
        best = self._policy(self._best[1] if self._best else self._chosen)
        return TuneError(
            f"tune cannot meet its target (rtol={self._rtol:g}, headroom={self._headroom:g}): {why}.{reached}", best
        )

    def _policy(self, chosen: dict[ModuleOperator, str], lowered: Iterable[ModuleOperator] = ()) -> Policy:
        """An operator override also holds in submodules, so those that were low are set back."""
        rules = {site: ("fp32", why) for site, why in chosen.items()} | {
            site: ("lower" if self._sites[site].is_lowered else "keep", "") for site in lowered
        }
        for site, usage in self._sites.items():
            names = site.module.split(".")
            above = (ModuleOperator(".".join(names[:depth]), site.operator) for depth in range(len(names)))
            if site not in rules and usage.flops and any(outer in chosen for outer in above):
                rules[site] = ("lower", "needs no fp32, unlike the module around it")
        policy = self._base
        for site in sorted(rules, key=lambda site: len(site.module) and site.module.count(".") + 1):  # outermost first
            rule, why = rules[site]
            whole = rule == "fp32" and self._is_whole_layer(site)
            policy = policy.override(
                rule, modules=literal_pattern(site.module), ops=None if whole else site.operator, reason=why
            )
        return policy

    def _is_whole_layer(self, site: ModuleOperator) -> bool:
        """`fc` reads better than `linear in fc`, and is the same for PyTorch's own layers."""
        classes = self._classes
        is_layer = classes[site.module][0].startswith("torch.nn") and not any(
            path.startswith(f"{site.module}.") for path in classes
        )
        return (
            bool(site.module) and is_layer and [other for other in self._sites if other.module == site.module] == [site]
        )
