"""Tells a new fault from a lasting one, so that neither the replays nor the log grow with the number of bad steps."""

import collections
import math
from typing import NamedTuple

from amp_fx.watching.diagnosis import Diagnosis
from amp_fx.watching.incidents import Cause, Incident, log

_ALWAYS_REPLAYED = 4  # episodes with the same symptoms. Later ones are at the 8th, the 16th, and so on
_CALM = 100  # healthy steps in a row, after which any fault counts as new
_STALE = 200  # steps after which any diagnosis is made again
_MOST_INCIDENTS = 1000
_MOST_SKIPS = 20  # that a scaler may take to find its scale
_MOST_RELAPSES = 6  # of a scale that had been found, with no rise between


class Symptoms(NamedTuple):
    """What is known of a bad step with no replay, on any rank."""

    in_gradients: bool = False
    in_loss: bool = False
    in_outputs: bool = False
    in_inputs: bool = False
    in_weights: bool = False
    is_carried_over: bool = False  # the gradients were bad before this step added to them


class Episodes:
    """An episode is a row of bad steps with the same symptoms. Each gives one incident, unless its cause changes."""

    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self.bad_steps = 0
        self._known: dict[Symptoms, Diagnosis] = {}
        self._episodes: collections.Counter[Symptoms] = collections.Counter()
        self._current: Symptoms | None = None
        self._length = self._healthy = self._lasting = 0
        self._steps_with: collections.Counter[object] = collections.Counter()  # by the kind of incident
        self._scale, self._skips, self._relapses, self._has_updated = math.inf, 0, 0, False

    def note_healthy(self) -> None:
        """A step has gone well."""
        self._current, self._healthy = None, self._healthy + 1
        if self._healthy == _CALM:
            self.forget_causes()
            self.note_update()

    def note_update(self) -> None:
        """An optimizer has really stepped."""
        self._has_updated = True

    def forget_causes(self) -> None:
        """Replay the next bad step, whatever its symptoms."""
        self._known.clear()
        self._episodes.clear()
        self._current, self._lasting = None, 0

    def note_bad(self, step: int, symptoms: Symptoms) -> Diagnosis | None:
        """Returns an earlier diagnosis, unless this step is to be replayed."""
        self._length = self._length + 1 if symptoms == self._current else 1
        self._episodes[symptoms] += self._length == 1
        self._current, self._healthy, self.bad_steps = symptoms, 0, self.bad_steps + 1
        count = self._episodes[symptoms] if self._length == 1 else self._length
        known = self._known.get(symptoms)
        is_due = (self._length == 1 and count <= _ALWAYS_REPLAYED) or (count >= 8 and count.bit_count() == 1)
        return None if is_due or known is None or step - known.incident.step >= _STALE else known

    def remember(self, found: Diagnosis) -> None:
        """The present symptoms have this cause."""
        if self._current is not None:
            self._known[self._current] = found

    def scale_keeps_falling(self, scale: float) -> bool:
        """Count one more step that a scaler has to skip. Returns whether they are too many."""
        if self._has_updated and scale >= self._scale:  # it has risen since, as it should
            self._skips = self._relapses = 0
        self._skips, self._relapses = self._skips + 1, self._relapses + (self._has_updated and self._skips > 0)
        self._scale, self._has_updated = scale, False
        return self._skips > _MOST_SKIPS or self._relapses >= (_MOST_RELAPSES if scale > 1 else 1)

    def is_first_to_last(self) -> bool:
        """Count one more overflow in backward that no scaler gets over. Returns whether to look into it afresh."""
        self._lasting += 1
        return self._lasting == 1

    def note_repair(self) -> None:
        """The policy has changed, so nothing that is known holds."""
        self.forget_causes()
        self._skips = self._relapses = 0

    def report(self, incident: Incident) -> bool:
        """Log the 1st, 10th, 100th step of each kind. Returns whether `incidents` has gained this one."""
        self._steps_with[kind := _kind(incident)] += 1
        if (count := self._steps_with[kind]) == 10 ** (len(str(count)) - 1):
            again = f" That has now happened in {count} steps." * (count > 1)
            (log.info if incident.cause is Cause.LOSS_SCALE else log.warning)("%s%s", incident, again)
        last = self.incidents[-1] if self.incidents else None
        if last is not None and self._length > 1 and _kind(last) == kind:
            return False
        if last is not None and last.step == incident.step:  # what seemed to be the loss scale was not
            self.incidents.pop()
        self.incidents.append(incident)
        if len(self.incidents) > _MOST_INCIDENTS:
            del self.incidents[_MOST_INCIDENTS // 2]
        return True


def _kind(incident: Incident) -> tuple[object, ...]:
    place = () if incident.cause is Cause.LOSS_SCALE else (incident.module, incident.operator)
    return incident.cause, *place, incident.remedy
