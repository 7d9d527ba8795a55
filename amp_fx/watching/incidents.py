"""An incident: what went wrong in one step, in plain words, and what it leaves on disk."""

import enum
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from amp_fx.policy import Policy
from amp_fx.support import atomic
from amp_fx.support.errors import first_line, pass_on_interrupt
from amp_fx.watching import ranks
from amp_fx.watching.recorder import RecordedCall

log = logging.getLogger("amp_fx")


class Cause(enum.StrEnum):
    """Why the gradients of a step are not finite. Of those that several ranks find, the first counts."""

    DATA = "data"
    FP32 = "fp32"
    OVERFLOW = "overflow"
    LOSS = "loss"
    LOSS_SCALE = "loss scale"
    NOT_REPRODUCED = "not reproduced"

    def __repr__(self) -> str:
        return repr(self.value)


_ADVICE = {
    Cause.DATA: "Check how that batch was made, and reset any state that the loop carries from a bad step.",
    Cause.FP32: "No policy mends that: check the model, and the learning rate.",
    Cause.OVERFLOW: "To keep that place in float32, pass repair=True to watch, or run amp_fx.tune on this batch.",
    Cause.LOSS: "Check the labels, and compute the loss in float32.",
    Cause.LOSS_SCALE: "The scaler skips the step and lowers its scale, so there is nothing to do.",
    Cause.NOT_REPRODUCED: "Look at what a replay lacks: other ranks, gradient hooks, and terms that are not returned.",
}


@dataclass(frozen=True)
class Incident:
    """One step whose gradients were not finite. `module`, `operator` and `source` are None where there is none."""

    step: int
    cause: Cause
    evidence: str
    module: str | None = None
    operator: str | None = None
    source: str | None = None
    rank: int | None = None  # that found it
    remedy: str = ""  # what `repair=True` has done

    @property
    def place(self) -> str:
        """Where it arose, in words."""
        module = "" if self.module is None else self.module or "the forward of the model itself"
        return " in ".join(filter(None, [self.operator, module])) + (f" ({self.source})" if self.source else "")

    def __str__(self) -> str:
        rank, place = (
            "" if self.rank is None else f" on rank {self.rank}",
            self.place and f" The place is {self.place}.",
        )
        is_mended = self.remedy and self.cause is Cause.OVERFLOW
        sentences = [
            f"Step {self.step}{rank}: {self.evidence}.{place}",
            self.remedy,
            "" if is_mended else _ADVICE[self.cause],
        ]
        return " ".join(filter(None, sentences))


class Folder:
    """Has a folder for each incident. Those of an earlier run stay as they are."""

    def __init__(self, path: Path) -> None:
        self._path, self._has_failed = path, False
        self._last: tuple[int, Path] | None = None

    def write(self, incident: Incident, call: RecordedCall | None, policy: Policy) -> None:
        """Leave the report, the batch and the policy. A failure is logged once, and is no error."""
        try:
            with atomic.staged(self._folder_for(incident.step), folder=True) as scratch:
                scratch.mkdir()
                (scratch / "report.txt").write_text(f"{incident.cause}\n{incident}\n", encoding="utf-8")
                policy.save(scratch / "policy.toml")
                if call is not None:
                    batch = {"module": call.path, "args": call.batch.args, "kwargs": call.batch.kwargs}
                    torch.save(batch | {"rng_state": call.random_states.cpu}, scratch / "batch.pt")
        except Exception as error:
            pass_on_interrupt(error)
            if not self._has_failed:
                log.warning("watch could not save an incident in %s, and goes on. %s", self._path, first_line(error))
            self._has_failed = True

    def _folder_for(self, step: int) -> Path:
        if self._last is None or self._last[0] != step:
            name = f"step-{step:06}" + ("" if (rank := ranks.own_rank()) is None else f"-rank-{rank}")
            paths = (self._path / (f"{name}-{count}" if count > 1 else name) for count in itertools.count(1))
            self._last = step, next(path for path in paths if not path.exists())
        return self._last[1]
