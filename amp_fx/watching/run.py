"""One watched run, step by step.

1. Each call of the model is recorded, and every so often measured.
2. After each backward pass, one number tells whether the gradients are finite.
3. If they are not, the step is diagnosed. For a repair, its gradients and its writes to buffers are undone.
4. An optimizer that steps after that shows that no scaler has skipped it. For a repair, it gets no gradients.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_fx.compat import dispatcher, modules, tensors, training
from amp_fx.compat.training import Factors
from amp_fx.module.session import Session
from amp_fx.policy.policy import with_overrides
from amp_fx.runtime import context
from amp_fx.support import trees
from amp_fx.support.batches import Batch
from amp_fx.support.errors import first_line, pass_on_interrupt
from amp_fx.watching import diagnosis, hooks, ranks, replay
from amp_fx.watching.diagnosis import Diagnosis, Step
from amp_fx.watching.episodes import Episodes, Symptoms
from amp_fx.watching.history import History, Probe
from amp_fx.watching.incidents import Cause, Folder, log
from amp_fx.watching.recorder import RecordedCall, Recorder

_SKIPPED = "The step is skipped."


class Run:
    """The observer of a session, and a listener to backward passes and optimizers."""

    def __init__(self, session: Session, repairs: bool, every: int, folder: Path | None) -> None:
        self.session, self.steps, self.episodes, self.history = session, 0, Episodes(), History()
        self._repairs, self._every, self._folder = repairs, every, folder and Folder(folder)
        self._recorder = Recorder(session, self._note_old_gradients)
        self._probe: Probe | None = None
        self._can_sample, self._is_busy, self._were_bad_before = True, False, False
        self._ddp_group: torch.distributed.ProcessGroup | None = None
        self._spoilt: dict[int, Tensor] = {}  # the leaves that the last step has reached, if it was bad
        self._left_to_scaler: tuple[Step, Diagnosis] | None = None
        self._stop_listening = hooks.listen(self)
        session.observer = self

    def close(self) -> None:
        """Leave no hook, and hold no tensor."""
        self._stop_listening()
        self._recorder.close()
        self._probe, self._spoilt, self._left_to_scaler = None, {}, None
        if self.session.observer is self:
            self.session.observer = None

    # Forward

    @dispatcher.untraced
    def __call__(self, path: str, method: str, batch: Batch, compiler: object, run: Callable[[], object]) -> object:
        # A part that runs with no gradient, such as a frozen encoder, may be where a training step fails.
        is_part_of_step = bool(path) and self.session.model.training and not torch.is_inference_mode_enabled()
        if self._is_busy or not (torch.is_grad_enabled() or is_part_of_step):
            return run()
        self._ddp_group = training.running_ddp_group() or self._ddp_group
        is_sampled = self.steps % self._every == 0
        if not is_sampled or compiler or self._has_graphs() or not torch.is_grad_enabled():
            return self._recorder.record(path, method, batch, run, learns=is_sampled)
        self._probe = probe = self._probe or Probe()
        with probe.watching(self.session.model):
            result = self._recorder.record(path, method, batch, run, learns=True)
        probe.add(path, result)
        return result

    def _has_graphs(self) -> bool:
        """Hooks would change those, so their modules are measured in a replay."""
        session, settings = self.session, self.session.settings
        is_captured = settings.asks_for_graphs or not (session.is_applied or settings.capture is False)
        return bool(is_captured or session.compiler or modules.compiled_in(session.model))

    def _replayed_probe(self, calls: list[RecordedCall]) -> Probe | None:
        """None for a sharded model, whose whole weights may not fit."""
        if not self._can_sample or ranks.shard_groups(self._weights()):
            return None
        probe = Probe()
        try:
            weights = replay.weights_of(self.session.model)
            with replay.apart():
                for call in (call for call in calls if call.cotangents):
                    again = replay.Replay(self.session, call, weights)
                    way = replace(again.way, watching=lambda model=again.sandbox.model: probe.watching(model))  # type: ignore[misc]
                    probe.add(call.path, [*again.sandbox.run(again.sample, way).outputs.values()])
        except Exception as error:
            pass_on_interrupt(error)
            self._can_sample = False
            log.warning("watch takes no more samples, since a step could not be replayed. %s", first_line(error))
            return None
        return probe

    # Backward

    def _weights(self) -> list[Tensor]:
        held = (modules.parameters_of(module).values() for module in modules.members(self.session.model))
        return [weight for some in held for weight in some if weight is not None]

    def _groups(self, weights: list[Tensor]) -> "list[torch.distributed.ProcessGroup]":
        """The ranks that must act as one. Under DDP, they need not while nothing is repaired."""
        if ranks.own_rank() is None:
            return []
        return ranks.shard_groups(weights) + ([self._ddp_group] if self._repairs and self._ddp_group else [])

    def _note_old_gradients(self) -> None:
        self._were_bad_before = bool(self._spoilt) and not _are_finite(_gradients(self._weights()))

    @dispatcher.untraced
    def after_backward(self, losses: list[Tensor], factors: Factors, *, is_step: bool) -> None:
        """Look at the step, if the pass has reached the model."""
        if self._is_busy:
            return
        calls, running = self._recorder.take_reached(ends_step=is_step), context.active.value
        if is_step and (calls or (running is not None and running.key == self.session.key)):
            self._is_busy = True
            try:
                self._check(calls, losses, factors)
            finally:
                self._is_busy, self._probe, self.steps = False, None, self.steps + 1

    def _check(self, calls: list[RecordedCall], losses: list[Tensor], factors: Factors) -> None:
        weights, probe = self._weights(), self._probe
        if probe is None and self.steps % self._every == 0:
            probe = self._replayed_probe(calls)
        groups, device = self._groups(weights), weights[0].device if weights else torch.device("cpu")
        numbers = [*training.norms(_gradients(weights)), *(loss.detach().sum().clamp(-1, 1) for loss in losses)]
        is_suspect = ranks.on_any(~_on(device, numbers).isfinite().all(), groups)
        is_suspect, *sampled = _on(device, [is_suspect, *(probe.pending if probe else ())]).tolist()  # the one read
        symptoms = self._symptoms(calls, losses, weights, device) if is_suspect else None
        if probe is not None:
            self.history.add(self.steps, ranges := probe.ranges(sampled))
            if symptoms is None:
                self.history.warn(self.steps, ranges)
        if symptoms is None:
            self._spoilt, self._left_to_scaler = {}, None
            self.episodes.note_healthy()
            return
        step = Step(self.steps, calls, losses, factors.product() if factors.values else None)
        self._spoilt = {id(leaf): leaf for leaf in (*weights, *tensors.leaves_behind(*losses))}
        if symptoms.in_loss or not symptoms.is_carried_over:
            self._handle(step, symptoms._replace(is_carried_over=False))
        if self._repairs:
            self._undo(step, symptoms)

    def _symptoms(
        self, calls: list[RecordedCall], losses: list[Tensor], weights: list[Tensor], device: torch.device
    ) -> Symptoms | None:
        """None if only the norm has overflowed."""
        inputs = [tensor for call in calls for tensor in trees.named((call.batch.args, call.batch.kwargs)).values()]
        own = Symptoms(
            not _are_finite(_gradients(weights)),
            not _are_finite(losses),
            not _are_finite([*filter(tensors.has_plain_memory, inputs)]),
            not _are_finite([*map(training.local_values, weights)]),
            self._were_bad_before,
        )
        flags = torch.tensor([*own, any(bool(loss.isnan()) for loss in losses)], device=device)
        *agreed, is_nan = map(bool, ranks.on_any(flags, self._groups(weights)).tolist())
        return Symptoms(*agreed) if agreed[0] or is_nan else None

    # A bad step

    def _handle(self, step: Step, symptoms: Symptoms) -> None:
        known = self.episodes.note_bad(symptoms)
        own = (
            self._diagnosed(step)
            if known is None
            else known._replace(incident=replace(known.incident, step=step.number))
        )
        self.episodes.remember(own)
        agreed, self._left_to_scaler = self._agreed(own), None
        if agreed.incident.cause is not Cause.LOSS_SCALE:
            self._conclude(step, own, may_search=known is None)
        elif step.scale is None:
            self._blame_precision(step, own, "and no scaler skips the step", may_search=known is None)
        elif self.episodes.scale_keeps_falling(step.scale):
            self._blame_precision(step, own, "and holds the scale down", may_search=known is None)
        else:
            self._left_to_scaler = step, own
            self._conclude(step, own, may_search=False)

    def _diagnosed(self, step: Step) -> Diagnosis:
        found = diagnosis.diagnose(self.session, step)
        return found._replace(incident=replace(found.incident, rank=ranks.own_rank()))

    def _agreed(self, own: Diagnosis) -> Diagnosis:
        found = ranks.from_all(own, self._groups(self._weights()))
        return min(found, key=lambda diagnosed: list(Cause).index(diagnosed.incident.cause))

    def _blame_precision(self, step: Step, own: Diagnosis, why: str, *, may_search: bool) -> None:
        """No scaler gets over the overflow in backward. The first time, the step is replayed for its place."""
        if self.episodes.is_first_to_last():
            own, may_search = own if may_search else self._diagnosed(step), True
        if own.incident.cause is Cause.LOSS_SCALE:
            incident = replace(own.incident, cause=own.if_lasting, evidence=f"{own.incident.evidence}, {why}")
            own = own._replace(incident=incident)
        self._conclude(step, own, may_search=may_search)

    def _conclude(self, step: Step, own: Diagnosis, *, may_search: bool) -> None:
        incident = self._agreed(own).incident
        if self._repairs and incident.cause is not Cause.LOSS_SCALE:
            is_overflow = incident.cause is Cause.OVERFLOW
            mended = (
                (self._mend(step, own) if may_search else "") or "No override was found that mends it."
                if is_overflow
                else ""
            )
            incident = replace(incident, remedy=f"{_SKIPPED} {mended}".strip())
        if self.episodes.report(incident) and self._folder:
            call = step.calls[min(own.call, len(step.calls) - 1)] if step.calls else None
            self._folder.write(incident, call, self.session.settings.rulebook.policy)

    def _mend(self, step: Step, own: Diagnosis) -> str:
        """Returns a sentence on the overrides that have come into force, if any."""
        found = ranks.from_all(diagnosis.overrides_for(self.session, step, own), self._groups(self._weights()))
        added = {replace(override, reason=""): override for some in found for override in some}
        if not added:
            return ""
        self.session.adopt(with_overrides(self.session.settings.rulebook.policy, *added.values()))
        self.episodes.note_repair()
        wide = [str(override) for override in added if override.rule == "fp32"]
        listed = "; ".join(wide[:3]) + f"; and {len(wide) - 3} more" * (len(wide) > 3)
        return f"From now on, float32 is used for {listed}. To start so next time, save watcher.policy."

    def _undo(self, step: Step, symptoms: Symptoms) -> None:
        for old in (old for call in reversed(step.calls) for old in call.buffers):
            old.restore()
        # A scaler must see an overflow in backward, and so must ranks that exchange their gradients by hand.
        is_for_scaler = step.scale is not None and not (symptoms.in_loss or symptoms.in_inputs)
        if not (is_for_scaler or self._has_unknown_ranks()):
            for gradient in _gradients([*self._spoilt.values()]):
                gradient.zero_()

    def _has_unknown_ranks(self) -> bool:
        return ranks.own_rank() is not None and not self._groups(self._weights())

    # The optimizer

    @dispatcher.untraced
    def before_update(self, optimizer: Optimizer) -> None:
        """Keep a bad step from the optimizer, for a repair."""
        asks_others = self._repairs and self._has_unknown_ranks()
        if not (self._spoilt or asks_others):
            self.episodes.note_update()
            return
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        is_spoilt = any(id(weight) in self._spoilt for weight in held)
        if not (is_spoilt or (asks_others and not _are_finite(_gradients(held)))):
            self.episodes.note_update()
        elif not getattr(optimizer, "found_inf", False):  # by which a scaler tells a fused optimizer to skip the step
            if (left := self._left_to_scaler) is not None:
                self._left_to_scaler, self._is_busy = None, True
                try:
                    self._blame_precision(*left, "and no scaler skips the step", may_search=False)
                finally:
                    self._is_busy = False
            for weight in held if self._repairs else ():
                weight.grad = None


def _gradients(leaves: list[Tensor]) -> list[Tensor]:
    return [training.local_values(leaf.grad).detach() for leaf in leaves if leaf.grad is not None]


def _are_finite(values: list[Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in values)


def _on(device: torch.device, numbers: list[Tensor]) -> Tensor:
    """Scalars as one tensor, with no wait for any device."""
    moved = [
        number if number.device == device else number.to(device, non_blocking=device.type != "cpu")
        for number in numbers
    ]
    return torch.stack(moved) if moved else torch.zeros(0, device=device)
