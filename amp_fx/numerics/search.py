"""The search for the precision that each place needs.

1. Range: run, override the operator whose value does not fit, and run again, until none is left.
2. Accuracy: measure what groups of operators add to the error, and halve the groups that matter.
3. Prune: drop each override that was a guess and is not needed.
4. With further dtypes: put products in the other 16-bit dtype in place of fp32, and then others in float8.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

import torch

from amp_fx.numerics import choices
from amp_fx.numerics.budget import Budget, Sites
from amp_fx.numerics.choices import Choice, Choices
from amp_fx.numerics.ranges import Fault, ModuleOperator, Usage
from amp_fx.numerics.trials import Score, Trials
from amp_fx.policy import Policy, Rule, selection
from amp_fx.policy.files import Point, Tuned
from amp_fx.policy.policy import document_of, rows, with_record
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8, dtype_name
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
    """Adds overrides to `base`, in at most `budget` trials, and tells `progress` of each start and result."""

    def __init__(
        self,
        trials: Trials,
        base: Policy,
        rtol: float,
        headroom: float,
        budget: int,
        progress: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        self._trials, self._base, self._rtol, self._headroom = trials, base, rtol, headroom
        self._budget, self._left, self._progress = budget, budget, progress
        self._classes = selection.classes_in(trials.model)
        self._sites: dict[ModuleOperator, Usage] = {}
        self._chosen: Choices = {}
        self._guesses: list[ModuleOperator] = []
        self._scores: dict[object, Score] = {}
        self._is_lenient = False
        self._curve: tuple[Point, ...] = ()
        self._best: tuple[tuple[float, bool], Choices] | None = None

    def run(self, dtypes: Collection[torch.dtype] = ()) -> Policy:
        """The policy that passes its trials. Its overrides may use `dtypes` too."""
        try:
            self._fix_ranges()
            while not self._passes(self._chosen):
                self._fix_accuracy()
                self._fix_ranges()
        except _OutOfTrials:
            raise self._failure(f"max_trials={self._budget} is used up; raise it, or relax the target") from None
        self._cheapen(self._guesses, lambda choice: None)
        if any(override.dtype == FLOAT8 for override in self._base.overrides):  # then 16 bits may be enough
            self._cheapen(self._in_fp32(), lambda choice: Choice(Rule.LOWER, None, choice.reason))
        for other in {*dtypes} - {FLOAT8, self._trials.dtype}:
            self._try_other_dtype(other)
        if FLOAT8 in dtypes:
            with contextlib.suppress(_OutOfTrials):
                self._spend_on_float8()
        return self._policy(self._chosen)

    def verified(self, policy: Policy) -> Policy:
        """The result of `run`, once its worst batch has passed through `transform`."""
        if not self._sites:
            source.warn("Nothing ran in low precision, so there was nothing to tune. Is device= where the tensors are?")
        reached, worst = (score := self._score(self._chosen)).error, score.worst
        assert worst is not None
        if (error := self._trials.captured_error(policy, worst, is_lenient=self._is_lenient)) > self._rtol:
            raise TuneError(f"The policy passed its trials, but through transform its error is {error:.2e}.", policy)
        is_all_fp32 = self._chosen and not any(choice.dtype for choice in self._chosen.values())
        if is_all_fp32 and (advice := self._other_dtype(error)):
            count = f"{len(self._chosen)} override{'s' * (len(self._chosen) > 1)}"
            source.warn(f"tune needed {count} to reach an error of {error:.1e}.{advice}")
        return with_record(
            policy, Tuned(self._trials.dtype, self._rtol, float(f"{max(error, reached):.3g}"), self._curve)
        )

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
                    self._chosen[site] = Choice(reason=fault.evidence)
                    if not (fault.is_certain and site == fault.suspects[0]):
                        self._guesses.append(site)
            if len(self._chosen) == before:
                raise self._failure(f"no override helps where {faults[0].evidence}")

    def _watch(self, chosen: Choices) -> list[Fault]:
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
        everything = self._chosen | dict.fromkeys(candidates, Choice(reason="part of the whole model, in fp32"))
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
                self._chosen |= dict.fromkeys(group.sites, Choice(reason=f"in low precision, {alone} gives {size}"))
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
        others = dict.fromkeys([*self._chosen, *candidates], Choice())
        low = {site: Choice(Rule.LOWER if self._sites[site].is_lowered else Rule.KEEP) for site in sites}
        return _Group(sites, self._trials.score(self._policy(others | low), validate=False).error)

    # Making it cheaper

    def _cheapen(self, sites: Iterable[ModuleOperator], change: Callable[[Choice], Choice | None]) -> None:
        """Change or drop the choices for as many of `sites` as the trials allow: costly ones first, several at once."""
        pending = [sorted(dict.fromkeys(sites), key=lambda site: -self._cost([site]))]
        while pending and self._left >= 2:
            some = pending.pop(0)
            changed = ((site, change(choice) if site in some else choice) for site, choice in self._chosen.items())
            cheaper = {site: choice for site, choice in changed if choice is not None}
            if some and self._holds(cheaper):
                self._chosen = cheaper
            elif len(some) > 1:
                pending[:0] = [some[: len(some) // 2], some[len(some) // 2 :]]

    def _holds(self, chosen: Choices) -> bool:
        return self._passes(chosen) and not self._watch(chosen)

    def _in_fp32(self) -> list[ModuleOperator]:
        return [site for site, choice in self._chosen.items() if choice.rule is Rule.FP32 and self._is_product(site)]

    def _try_other_dtype(self, other: torch.dtype) -> None:
        """For the products that are in fp32."""

        def narrowed(choice: Choice) -> Choice:
            return Choice(Rule.LOWER, other, choice.reason)

        intermediates = self._trials.find_intermediates() if self._in_fp32() else []
        if intermediates and self._left:  # that it was scored without
            del self._scores[_key(self._chosen)]
            self._score(self._chosen)
        self._cheapen(self._in_fp32(), narrowed)
        if intermediates and self._in_fp32():  # what counts of such an output is mostly what it does to the first
            self._is_lenient = True
            self._cheapen(self._in_fp32(), narrowed)
            error = self._scores[_key(self._chosen)].error
            if is_needed := error > self._rtol:
                source.warn(
                    f"To keep products out of float32, tune lets {', '.join(intermediates[:3])} have an error of up to "
                    f"{error:.1e}. The first output, which is computed from that, is within rtol={self._rtol:g}."
                )
            self._is_lenient = is_needed
        # A finer dtype may make up for what it lacks by being in more places.
        if (
            (wide := self._in_fp32())
            and torch.finfo(other).eps < torch.finfo(self._trials.dtype).eps
            and self._left >= 2
        ):
            others = [site for site in self._sites if site not in self._chosen and self._is_product(site)]
            wider = self._chosen | {site: narrowed(self._chosen[site]) for site in wide}
            wider |= dict.fromkeys(others, Choice(Rule.LOWER, other, "spares other products fp32"))
            if self._holds(wider):
                self._chosen = wider

    def _pinned(self) -> list[str]:
        """The modules that the user has given a dtype to."""
        named = (override for override in self._base.overrides if override.dtype)
        return [
            path
            for override in named
            for path in (override.select(self._classes) if override.selects_modules else [""])
        ]

    def _spend_on_float8(self) -> None:
        self._spend()
        lowered = {site.module for site in self._sites if self._is_product(site)}
        lowered -= {site.module for site in self._chosen if self._is_product(site)}
        lowered -= {
            path for outer in self._pinned() for path in lowered if not outer or f"{path}.".startswith(f"{outer}.")
        }
        candidates = {site: found for site, found in self._trials.float8_candidates().items() if site.module in lowered}
        if not candidates:
            source.warn("tune found no further product for float8, which needs a weight whose sizes 16 divides.")
            return
        self._sites |= {site: Usage(found.flops) for site, found in candidates.items() if site not in self._sites}
        in_float8 = Choice(Rule.LOWER, FLOAT8, "adds little error for its work")

        def with_float8(sites: Sites) -> Choices:
            return self._chosen | {site: in_float8 for site in candidates if site in sites}

        def measure(sites: Sites) -> Score | None:
            with contextlib.suppress(_OutOfTrials):
                return self._score(with_float8(sites))
            return None

        budget = Budget(candidates, measure, self._rtol)
        sites = budget.spend(self._trials.samples, self._left)
        self._chosen, self._curve = with_float8(sites), budget.curve(self._trials.wide_model, sites)

    # Trials

    def _passes(self, chosen: Choices) -> bool:
        score = self._score(chosen)
        return score.error <= self._rtol and score.is_valid

    def _score(self, chosen: Choices) -> Score:
        key = _key(chosen)
        if key not in self._scores:
            self._spend()
            score = self._scores[key] = self._trials.score(self._policy(chosen))
            self._progress(f"{len(chosen)} places overridden: error {score.error:.2e}")
            if self._best is None or (score.error, not score.is_valid) < self._best[0]:
                self._best = ((score.error, not score.is_valid), dict(chosen))
        score = self._scores[key]
        return replace(score, error=score.lenient_error) if self._is_lenient else score

    def _spend(self) -> None:
        if not self._left:
            raise _OutOfTrials
        self._left -= 1
        self._progress(None)

    def _is_product(self, site: ModuleOperator) -> bool:
        """One whose operand overflows has never had its work counted."""
        row = rows(document_of(self._base)).get(site.operator)
        return bool(self._cost([site])) or (row is not None and row.rule is Rule.LOWER)

    def _cost(self, sites: Iterable[ModuleOperator]) -> int:
        return sum(self._sites[site].flops for site in sites if site in self._sites)

    def _failure(self, why: str) -> TuneError:
        reached = f" The best policy, in .best, has an error of {self._best[0][0]:.2e}." if self._best else ""
        reached += self._other_dtype(self._best[0][0] * 0.5 if self._best else 0)
        best = self._policy(self._best[1] if self._best else self._chosen)
        return TuneError(
            f"tune cannot meet its target (rtol={self._rtol:g}, headroom={self._headroom:g}): {why}.{reached}", best
        )

    def _policy(self, chosen: Choices) -> Policy:
        return choices.policy_with(self._base, chosen, self._sites, self._classes)


def _key(chosen: Choices) -> object:
    return frozenset((site, choice.rule, choice.dtype) for site, choice in chosen.items())
