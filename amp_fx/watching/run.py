"""One watched run, step by step.

1. Each call of the model is recorded, and every so often measured.
2. After each backward pass, one read tells whether the gradients are finite, and the outputs that got none.
3. If they are not, the `Response` takes over. For a repair, the step's gradients and its writes are undone.
4. An optimizer that steps after that shows that no scaler has skipped it. For a repair, it gets no gradients.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_fx.compat import dispatcher, modules, tensors, training
from amp_fx.module.session import Session
from amp_fx.runtime import context
from amp_fx.support import trees
from amp_fx.support.batches import Batch
from amp_fx.watching import hooks, ranks
from amp_fx.watching.diagnosis import Step
from amp_fx.watching.episodes import Symptoms
from amp_fx.watching.history import History, Probe
from amp_fx.watching.hooks import Ended
from amp_fx.watching.recorder import RecordedCall, Recorder
from amp_fx.watching.response import Response
from amp_fx.watching.sampling import Sampler
from amp_fx.watching.state import are_finite

_MOST_OPTIMIZERS = 16


class Run:
    """The observer of a session, and a listener to backward passes and optimizers."""

    def __init__(self, session: Session, repairs: bool, every: int, folder: Path | None) -> None:
        self.session, self.steps, self.history = session, 0, History()
        self._repairs, self._every = repairs, every
        self._recorder, self._sampler = Recorder(session, self._note_old_gradients), Sampler(session)
        self._response = Response(session, repairs, folder)
        self.episodes = self._response.episodes
        self._is_busy = self._were_bad_before = self._is_on_its_own = False
        self._companions: dict[int, list[Tensor]] = {}  # by optimizer: what it trains beside the model
        self._spoilt: dict[int, Tensor] = {}  # the leaves that the last step has reached, if it was bad
        self._stop_listening = hooks.listen(self)
        session.observer = self

    def close(self) -> None:
        """Leave no hook, and hold no tensor."""
        self._stop_listening()
        self._recorder.forget()
        self._response.forget_step()
        self._sampler, self._spoilt, self._companions = Sampler(self.session), {}, {}
        if self.session.observer is self:
            self.session.observer = None

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """A block whose calls and backward passes are our own."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    # Forward

    @dispatcher.untraced
    def __call__(self, path: str, method: str, batch: Batch, compiler: object, run: Callable[[], object]) -> object:
        has_grad = torch.is_grad_enabled()  # without, it may be a frozen part or a teacher in a step of training
        if self._is_busy or not (has_grad or (self.session.model.training and not torch.is_inference_mode_enabled())):
            return run()
        if self._recorder.has_overdue and tensors.backward_pass() is None:
            with self._busy():
                self._look_into(self._recorder.take_loose())
        if not has_grad or self.steps % self._every:
            return self._recorder.record(path, method, batch, run, learns=False)
        recorded = functools.partial(self._recorder.record, path, method, batch, run, learns=True)
        return self._sampler.around(path, recorded, compiler)

    def _look_into(self, loose: list[RecordedCall]) -> None:
        """For calls that no backward pass has reached. A sharded model cannot be replayed by one rank."""
        for call in (call for call in loose if not _has_sound_outputs(call)):
            if call.settings is self.session.settings and not ranks.shard_groups(self._weights()):  # else it is mended
                symptoms = Symptoms(in_outputs=True, in_inputs=not _has_finite_inputs(call))
                self._response.to_bad_step(Step(self.steps, [call], [], has_finite_loss=False), symptoms)
            if self._repairs:
                call.state.restore(only_if_spoilt=True)

    # Backward

    def _weights(self) -> list[Tensor]:
        held = (modules.parameters_of(module).values() for module in modules.members(self.session.model))
        return [weight for some in held for weight in some if weight is not None]

    def _note_old_gradients(self) -> None:
        self._were_bad_before = bool(self._spoilt) and not are_finite(_gradients(self._weights()))

    @dispatcher.untraced
    def after_backward(self, ended: Ended | None) -> None:
        """Look at the step, if the pass has reached the model."""
        calls = [] if self._is_busy else self._recorder.take_reached(ends_step=ended is not None)
        is_inside = (running := context.active.value) is not None and running.key == self.session.key
        if ended is not None and not self._is_busy and (calls or is_inside):
            with self._busy():
                self._check(sorted(calls, key=lambda call: call.number), ended)
            self.steps += 1

    def _check(self, calls: list[RecordedCall], ended: Ended) -> None:
        weights, loose, is_alone = self._weights(), self._recorder.take_loose(), ranks.own_rank() is None
        shards = [] if is_alone else ranks.shard_groups(weights)
        # All ranks of DDP get the same gradients, so they need no word to agree on those. It takes one to repair.
        replicas = [call.ddp_group for call in calls if call.ddp_group and self._repairs][:1]
        self._is_on_its_own = not (is_alone or shards or replicas)
        trained = weights + [weight for some in self._companions.values() for weight in some if is_alone]
        gradients = _gradients(trained) if ended.returned is None else [*map(training.local_values, ended.returned)]
        losses = [] if replicas else [loss.detach().sum().clamp(-1, 1) for loss in ended.losses]  # NaN alone counts
        probe = self._sampler.take(calls) if self.steps % self._every == 0 else None
        is_suspect, has_bad_loose, *sampled = _read(
            weights[0].device if weights else torch.device("cpu"),
            [*training.norms(gradients), *losses],
            shards,
            loose,
            probe,
        )
        in_order = sorted(calls + loose, key=lambda call: call.number)
        step = Step(self.steps, in_order, ended.losses, has_finite_loss=True, groups=shards + replicas)
        symptoms = self._symptoms(step, gradients, losses, weights) if is_suspect else None
        if probe is not None:
            self.history.add(self.steps, ranges := probe.ranges(sampled))
            if symptoms is None:
                self.history.warn(self.steps, ranges)
        if symptoms is None:
            self._spoilt = {}
            self._response.forget_step()
            self.episodes.note_healthy()
            self._look_into(loose if has_bad_loose else [])
        else:
            scale = ended.factors.product() if ended.factors.are_a_scale() else None
            self._spoilt = {id(leaf): leaf for leaf in (*trained, *tensors.leaves_behind(*ended.losses))}
            self._respond(replace(step, has_finite_loss=are_finite(ended.losses), scale=scale), symptoms, gradients)

    def _symptoms(
        self, step: Step, gradients: list[Tensor], losses: list[Tensor], weights: list[Tensor]
    ) -> Symptoms | None:
        """None if only a norm has overflowed."""
        own = Symptoms(
            not are_finite(gradients),
            not are_finite(step.losses),
            not all(map(_has_sound_outputs, step.calls)),
            not all(map(_has_finite_inputs, step.calls)),
            not are_finite([*map(training.local_values, weights)]),
            self._were_bad_before,
        )
        *agreed, is_nan = map(any, zip(*ranks.from_all((*own, not are_finite(losses)), step.groups), strict=True))
        return Symptoms(*agreed) if agreed[0] or is_nan else None

    def _respond(self, step: Step, symptoms: Symptoms, gradients: list[Tensor]) -> None:
        if symptoms.in_loss or not symptoms.is_carried_over:
            self._response.to_bad_step(step, symptoms._replace(is_carried_over=False))
        if not self._repairs:
            return
        self._response.share_overrides(step)
        for call in reversed(step.calls):
            call.state.restore()
        # A scaler must see an overflow in backward, and so must the ranks that have yet to exchange gradients.
        is_for_scaler = step.scale is not None and not (symptoms.in_loss or symptoms.in_inputs)
        if not (is_for_scaler or self._is_on_its_own):
            for gradient in (*gradients, *_gradients([*self._spoilt.values()])):
                gradient.detach().zero_()

    # The optimizer

    @dispatcher.untraced
    def before_update(self, optimizer: Optimizer) -> None:
        """Keep a bad step from the optimizer, for a repair."""
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        if id(optimizer) not in self._companions and len(self._companions) < _MOST_OPTIMIZERS:
            own = {*map(id, self._weights())}
            others = [weight for weight in held if id(weight) not in own]
            self._companions[id(optimizer)] = others if len(others) < len(held) else []
        # Gradients may come from other ranks, or an optimizer may step before the backward pass has ended.
        is_unchecked = self._repairs and (self._is_on_its_own or self._recorder.is_reached)
        if not (self._spoilt or is_unchecked):
            self.episodes.note_update()
        elif not getattr(optimizer, "found_inf", False):  # by which a scaler tells a fused optimizer to skip the step
            self._before_doubtful_update(held)

    def _before_doubtful_update(self, held: list[Tensor]) -> None:
        gradients = _gradients(held)
        is_bad = ranks.on_any_rank(not are_finite(gradients), ranks.shard_groups(held))
        if is_bad:
            with self._busy():
                self._response.to_update()
        is_copied = bool(self._spoilt) and not any(gradient.any() for gradient in gradients)  # as to master weights
        if not (is_bad or is_copied or any(id(weight) in self._spoilt for weight in held)):
            self.episodes.note_update()
        elif self._repairs:
            for weight in held:
                weight.grad = None


def _read(
    device: torch.device,
    totals: list[Tensor],
    shards: "list[torch.distributed.ProcessGroup]",
    loose: list[RecordedCall],
    probe: Probe | None,
) -> list[float]:
    """The one read of a step: whether a total is not finite on any shard, whether a loose output is, and any sample."""
    is_suspect = ranks.on_any(~_on(device, totals).isfinite().all(), shards)
    has_bad_loose = ~(_on(device, [peak for call in loose for peak in call.peaks]) < math.inf).all()
    return _on(device, [is_suspect, has_bad_loose.float(), *(probe.pending if probe else ())]).tolist()


def _has_sound_outputs(call: RecordedCall) -> bool:
    return all(bool(peak < math.inf) for peak in call.peaks)


def _has_finite_inputs(call: RecordedCall) -> bool:
    return are_finite([*trees.named((call.batch.args, call.batch.kwargs)).values()])


def _gradients(leaves: list[Tensor]) -> list[Tensor]:
    found = (leaf.grad for leaf in leaves)
    return [training.local_values(gradient) for gradient in found if gradient is not None]


def _on(device: torch.device, numbers: list[Tensor]) -> Tensor:
    """Scalars as one tensor, with no wait for any device."""
    moved = [
        number if number.device == device else number.to(device, non_blocking=device.type != "cpu")
        for number in numbers
    ]
    return torch.stack(moved) if moved else torch.zeros(0, device=device)
