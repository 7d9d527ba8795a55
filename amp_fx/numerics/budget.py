"""Spends an error budget on float8: as much of the matrix work as a real run allows.

Sites are ranked by their estimated error for their work. Trials then find how far down that list one can go, and
each corrects the estimate for the next.
"""

import collections
import itertools
import math
from collections.abc import Callable

from torch import nn

from amp_fx.compat import tensors
from amp_fx.numerics.ranges import ModuleOperator
from amp_fx.numerics.sensitivity import Candidate
from amp_fx.numerics.trials import Score
from amp_fx.policy.files import Point

Sites = frozenset[ModuleOperator]

_MOST_TRIALS = 10
_CLOSE = 0.005  # of the matrix work, between a choice that passes and one that does not


class Budget:
    """`measure` runs the data with some sites in float8, and gives None once no trial is left."""

    def __init__(
        self, candidates: dict[ModuleOperator, Candidate], measure: Callable[[Sites], Score | None], rtol: float
    ) -> None:
        self._candidates, self._measure, self._rtol = candidates, measure, rtol
        self._errors: dict[Sites, float] = {}
        self._scores: dict[ModuleOperator, float] = {}  # in ranked order
        self._floor = 0.0

    def spend(self, samples: int, spare_trials: int) -> Sites:
        """The sites for float8. Those that no gradient reaches are measured one by one, within `spare_trials`."""
        self._passes(frozenset())
        self._floor = self._errors.get(frozenset(), 0.0) ** 2
        self._rank(samples, spare_trials)
        best, low, high = frozenset[ModuleOperator](), 0.0, sum(self._scores.values())
        failed = frozenset(self._scores)
        if self._passes(failed):
            return failed
        work = self._work(failed)
        for _ in range(_MOST_TRIALS):
            guess = self._allowance(best, failed)
            margin = (high - low) / 20
            allowance = (
                guess if low + margin < guess < high - margin or (not best and 0 < guess < high) else (low + high) / 2
            )
            if self._passes(sites := self._within(allowance)):
                best, low = max(best, sites, key=self._work), allowance
            else:
                failed, high = sites, allowance
            if self._work(failed) - self._work(best) <= work * _CLOSE:
                break
        return best

    def _rank(self, samples: int, spare_trials: int) -> None:
        scores = {site: found.score / samples for site, found in self._candidates.items() if found.score is not None}
        unknown = sorted(self._candidates.keys() - scores.keys(), key=lambda site: (-self._work({site}), site))
        for site in unknown[: max(spare_trials - _MOST_TRIALS - 2, 0)]:
            self._passes(alone := frozenset({site}))
            scores[site] = max(min(self._errors.get(alone, 1.0), 1.0) ** 2 - self._floor, 0.0)
        scores |= dict.fromkeys((site for site in unknown if site not in scores), max(scores.values(), default=1.0))
        self._scores = dict(sorted(scores.items(), key=lambda item: item[1] / max(self._work({item[0]}), 1)))

    def _allowance(self, best: Sites, failed: Sites) -> float:
        """The sum of scores at which the error would be `rtol`, on the line through the two nearest trials."""
        (x0, y0), (x1, y1) = ((self._sum(sites), self._errors.get(sites, math.inf) ** 2) for sites in (best, failed))
        return x0 + (x1 - x0) * (self._rtol**2 - y0) / (y1 - y0) if y0 < y1 < math.inf else math.nan

    def _within(self, allowance: float) -> Sites:
        chosen = []
        for site, score in self._scores.items():
            if score <= allowance:
                chosen.append(site)
                allowance -= score
        return frozenset(chosen)

    def _passes(self, sites: Sites) -> bool:
        if (score := self._measure(sites)) is not None:
            self._errors[sites] = score.error
        return score is not None and score.error <= self._rtol and score.is_valid

    def _sum(self, sites: Sites) -> float:
        return sum(self._scores[site] for site in sites)

    def _work(self, sites: "Sites | set[ModuleOperator]") -> int:
        return sum(self._candidates[site].flops for site in sites)

    def curve(self, model: nn.Module, chosen: Sites) -> tuple[Point, ...]:
        """Error against size: as estimated down the ranking, in the scale that `chosen` has shown, and as measured."""
        whole = sum(weight.numel() * (2 if weight.dim() > 1 else weight.itemsize) for weight in model.parameters())
        holders = collections.Counter(
            tensors.storage_id(weight) for _, weight in model.named_parameters(remove_duplicate=False)
        )

        def size(sites: Sites) -> int:
            weights = {key: count for site in sites for key, count in self._candidates[site].weights.items()}
            return whole - sum(count for key, count in weights.items() if holders[key] == 1)  # a tied one stays

        known = chosen or frozenset(self._scores)
        factor = max(self._errors.get(known, 0.0) ** 2 - self._floor, 0.0) / (self._sum(known) or 1.0)
        prefixes = itertools.accumulate(
            ({site} for site in self._scores), frozenset.union, initial=frozenset[ModuleOperator]()
        )
        estimated = [
            Point(size(sites), math.sqrt(self._floor + factor * self._sum(sites)), False) for sites in prefixes
        ]
        return (*estimated, *(Point(size(sites), error, True) for sites, error in self._errors.items()))
