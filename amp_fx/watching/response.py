"""What is done about a step that is not finite: it is diagnosed, agreed on among ranks, mended and reported."""

from dataclasses import replace
from pathlib import Path

from amp_fx.module.session import Session
from amp_fx.policy import Rule
from amp_fx.policy.overrides import Override
from amp_fx.policy.policy import with_overrides
from amp_fx.watching import diagnosis, ranks
from amp_fx.watching.diagnosis import Diagnosis, Step
from amp_fx.watching.episodes import Episodes, Symptoms
from amp_fx.watching.incidents import Cause, Folder

_UNSKIPPED = "and no scaler skips the step"


class Response:
    """All the ranks of a step's `groups` must make the same calls of this."""

    def __init__(self, session: Session, repairs: bool, folder: Path | None) -> None:
        self._session, self._repairs, self._folder = session, repairs, folder and Folder(folder)
        self.episodes = Episodes()
        self._shared_policy = session.settings.rulebook.policy  # which all ranks are known to have
        self._left_to_scaler: tuple[Step, Diagnosis] | None = None

    def forget_step(self) -> None:
        """The last bad step can no longer reach an optimizer."""
        self._left_to_scaler = None

    def to_bad_step(self, step: Step, symptoms: Symptoms) -> None:
        """After its backward pass."""
        known = self.episodes.note_bad(step.number, symptoms)
        if ranks.on_any_rank(known is None, step.groups):  # one may have seen steps that the others have not
            known = None
            self.episodes.remember(own := self._diagnosed(step))
        else:
            own = known._replace(incident=replace(known.incident, step=step.number))  # type: ignore[union-attr]
        self._left_to_scaler = None
        if self._agreed(step, own).incident.cause is not Cause.LOSS_SCALE:
            self._conclude(step, own, is_fresh=known is None)
        elif step.scale is None:
            self._blame_precision(step, own, _UNSKIPPED, is_fresh=known is None)
        elif self.episodes.scale_keeps_falling(step.scale):
            self._blame_precision(step, own, "and holds the scale down", is_fresh=known is None)
        else:
            self._left_to_scaler = step, own
            self._conclude(step, own, is_fresh=False)

    def to_update(self) -> None:
        """An optimizer is about to use gradients that are not finite."""
        if (left := self._left_to_scaler) is not None:
            self._left_to_scaler = None
            self._blame_precision(*left, _UNSKIPPED, is_fresh=False)

    def share_overrides(self, step: Step, found: tuple[Override, ...] = ()) -> list[Override]:
        """Put in force what any rank has `found`, or has added by itself. Returns what is new here."""
        present = self._session.settings.rulebook.policy.overrides
        gathered = ranks.from_all(present[len(self._shared_policy.overrides) :] + found, step.groups)
        added = {replace(override, reason=""): override for some in gathered for override in some}
        policy = with_overrides(self._shared_policy, *added.values())
        self._shared_policy = policy if step.groups else self._shared_policy
        if policy.overrides != present:
            self._session.adopt(policy)
            self.episodes.note_repair()
        return [override for override in added.values() if override not in present]

    def _diagnosed(self, step: Step) -> Diagnosis:
        found = diagnosis.diagnose(self._session, step)
        return found._replace(incident=replace(found.incident, rank=ranks.own_rank()))

    def _agreed(self, step: Step, own: Diagnosis) -> Diagnosis:
        return min(ranks.from_all(own, step.groups), key=lambda found: list(Cause).index(found.incident.cause))

    def _blame_precision(self, step: Step, own: Diagnosis, why: str, *, is_fresh: bool) -> None:
        """No scaler gets over the overflow in backward. The first time, the step is replayed for its place."""
        if ranks.on_any_rank(self.episodes.is_first_to_last(), step.groups):
            own, is_fresh = own if is_fresh else self._diagnosed(step), True
        if own.incident.cause is Cause.LOSS_SCALE:
            own = own._replace(
                incident=replace(own.incident, cause=own.if_lasting, evidence=f"{own.incident.evidence}, {why}")
            )
        self._conclude(step, own, is_fresh=is_fresh)

    def _conclude(self, step: Step, own: Diagnosis, *, is_fresh: bool) -> None:
        incident = self._agreed(step, own).incident
        if self._repairs and incident.cause is not Cause.LOSS_SCALE:
            sentences = ["The step is skipped."] * any(call.cotangents for call in step.calls)
            if incident.cause is Cause.OVERFLOW:
                found = diagnosis.overrides_for(self._session, step, own) if is_fresh else ()
                sentences.append(_of_overrides(self.share_overrides(step, found)))
            incident = replace(incident, remedy=" ".join(sentences))
        if self.episodes.report(incident) and self._folder:
            call = step.calls[min(own.call, len(step.calls) - 1)] if step.calls else None
            self._folder.write(incident, call, self._session.settings.rulebook.policy)


def _of_overrides(added: list[Override]) -> str:
    if not (wide := [str(override) for override in added if override.rule is Rule.FP32]):
        return "No override was found that mends it."
    listed = "; ".join(wide[:3]) + f"; and {len(wide) - 3} more" * (len(wide) > 3)
    return f"From now on, float32 is used for {listed}. To start so next time, save watcher.policy."
