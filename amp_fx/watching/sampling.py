"""Samples the ranges of a step: by hooks as it runs, or in a replay where hooks would change its graphs."""

import functools
from collections.abc import Callable
from dataclasses import replace

from amp_fx.compat import modules
from amp_fx.module.session import Session
from amp_fx.support.errors import first_line, pass_on_interrupt
from amp_fx.watching import ranks, replay
from amp_fx.watching.history import Probe
from amp_fx.watching.incidents import log
from amp_fx.watching.recorder import RecordedCall


class Sampler:
    """Holds the probe of the step that is running."""

    def __init__(self, session: Session) -> None:
        self._session, self._can_replay = session, True
        self._probe: Probe | None = None

    def around(self, path: str, run: Callable[[], object], compiler: object) -> object:
        """Make a call of a step that is sampled."""
        session, settings = self._session, self._session.settings
        is_captured = settings.asks_for_graphs or not (session.is_applied or settings.capture is False)
        if is_captured or compiler or session.compiler or modules.compiled_in(session.model):
            return run()
        self._probe = probe = self._probe or Probe()
        with probe.watching(session.model):
            result = run()
        probe.add(path, result)
        return result

    def take(self, calls: list[RecordedCall]) -> Probe | None:
        """The probe of a step that has ended. A sharded model has no replay, since its whole weights may not fit."""
        probe, self._probe = self._probe, None
        if probe is not None or not self._can_replay or ranks.shard_groups([*self._session.model.parameters()]):
            return probe
        try:
            return self._replayed(calls)
        except Exception as error:
            pass_on_interrupt(error)
            self._can_replay = False
            log.warning("watch takes no more samples, since a step could not be replayed. %s", first_line(error))
            return None

    def _replayed(self, calls: list[RecordedCall]) -> Probe:
        probe, weights = Probe(), replay.weights_of(self._session.model)
        with replay.apart():
            for call in calls:
                again = replay.Replay(self._session, call, weights)
                way = replace(again.way, watching=functools.partial(probe.watching, again.sandbox.model))
                probe.add(call.path, [*again.sandbox.run(again.sample, way).outputs.values()])
        return probe
