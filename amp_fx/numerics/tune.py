"""`tune`: the few places that must stay in fp32.

1. Range: run, override the operator whose value does not fit, and run again, until none is left.
2. Accuracy: measure what groups of operators add to the error, and halve the groups that matter.
3. Prune: drop each override that was a guess and is not needed.
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor
from tqdm import tqdm

from amp_fx.module import away
from amp_fx.module.mixed import MixedModule
from amp_fx.module.models import Model, as_module
from amp_fx.numerics import samples
from amp_fx.numerics.ranges import Fault, ModuleOperator, Usage
from amp_fx.numerics.sandbox import Sandbox
from amp_fx.numerics.trials import Score, Trials
from amp_fx.policy import Policy, selection
from amp_fx.policy.overrides import literal_pattern
from amp_fx.policy.policy import PolicySource
from amp_fx.policy.settings import settings_for, tensors_of
from amp_fx.support import devices, distances, randomness, source
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import AmpFxError, ArgumentError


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


def tune(
    model: Model,
    calibration_data: Iterable[object],
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    policy: PolicySource | None = None,
    rtol: float | None = None,
    headroom: float = 4.0,
    validate_fn: Callable[..., object] | None = None,
    loss_fn: Callable[..., Tensor] | None = None,
    max_trials: int = 200,
) -> Policy:
    """Return a policy under which `model` stays in range and close to fp32. Each override carries its evidence.

    Args:
        model: as for `transform`. It is not changed.
        calibration_data: batches, each a tensor, a tuple or a mapping, as for `compare`.
        device: as for `transform`.
        dtype: as for `transform`.
        policy: the policy to start from.
        rtol: the relative L2 error that any output may have: by default 5e-3 in float16, 4e-2 in bfloat16.
        headroom: how many times below the dtype's limit each value must stay.
        validate_fn: a further check, as `validate_fn(mixed)` or `validate_fn(fp32_result, mixed_result)`.
        loss_fn: as for `compare`. With it, gradients must pass too.
        max_trials: how often the data may be run.

    Raises:
        TuneError: if the target cannot be met.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> policy = amp_fx.tune(model, [torch.full((1, 4), 1e6)], "cpu", torch.float16)
        >>> [(str(override.rule), override.paths) for override in policy.overrides]
        [('fp32', ('0',))]
    """
    if isinstance(model, MixedModule):
        raise ArgumentError("model is already transformed. Pass the original model to tune.")
    _check_numbers(rtol, headroom, max_trials)
    if not (validate_fn is None or callable(validate_fn)):
        raise ArgumentError(f"validate_fn must be a function; got a {type(validate_fn).__name__}.")
    root, method = as_module(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in root.modules()):
        raise ArgumentError("model holds a ScriptModule, which no policy can reach. Pass the unscripted model.")
    with randomness.private():  # a DataLoader may shuffle
        given = list(samples.read(calibration_data, "calibration_data", getattr(root, method or "forward"), loss_fn))
    settings = settings_for(root, given[0].parts.arguments, device, dtype, policy)
    if devices.are_away(tensors_of(root, given[0].parts.arguments), settings.device):
        logging.getLogger("amp_fx").warning("tune: %s", away.notice(settings.device))
        settings = away.simulated(settings, root, given[0].parts.arguments, "tune")
    trials = Trials(Sandbox(root, method, loss_fn), given, settings, validate_fn)
    rtol = distances.default_rtol(settings.dtype) if rtol is None else rtol
    with tqdm(desc="tune", total=max_trials, unit="trial", leave=False, disable=None) as progress:
        return _Search(trials, settings.rulebook.policy, rtol, headroom, max_trials, progress).run()


def _check_numbers(rtol: object, headroom: object, max_trials: object) -> None:
    if not (rtol is None or (isinstance(rtol, int | float) and rtol >= 0)):
        raise ArgumentError(f"rtol must be a number that is not negative; got {rtol!r}.")
    if not (isinstance(headroom, int | float) and 1 <= headroom < math.inf):
        raise ArgumentError(f"headroom must be a number of at least 1; got {headroom!r}.")
    if not (isinstance(max_trials, int) and max_trials >= 1):
        raise ArgumentError(f"max_trials must be a positive integer; got {max_trials!r}.")


class _OutOfTrials(Exception):
    pass


@dataclass(frozen=True)
class _Group:
    sites: tuple[ModuleOperator, ...]
    error: float  # when these alone are in low precision


class _Search:
    def __init__(
        self, trials: Trials, base: Policy, rtol: float, headroom: float, budget: int, progress: "tqdm[NoReturn]"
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
        try:
            self._fix_ranges()
            while not self._passes(self._chosen):
                self._fix_accuracy()
                self._fix_ranges()
        except _OutOfTrials:
            raise self._failure(f"max_trials={self._budget} is used up; raise it, or relax the target") from None
        if not self._sites:
            source.warn("Nothing ran in low precision, so there was nothing to tune. Is device= where the tensors are?")
        self._prune()
        policy, worst = self._policy(self._chosen), self._scores[frozenset(self._chosen)].worst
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
        self._progress.update()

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
