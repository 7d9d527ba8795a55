"""Replays the calls of a bad step to find its cause, and searches for the overrides that mend an overflow.

The first of these that holds is the cause:

1. A weight is not finite.
2. A call fails in float32: for its inputs, or by itself.
3. A call loses values in low precision, in forward.
4. The loss, or a gradient that it gave, is not finite for a reason that is not its scale.
5. A call overflows in backward.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from amp_fx.compat import modules, tensors
from amp_fx.module.session import Session
from amp_fx.numerics import origins, ranges
from amp_fx.numerics.ranges import Fault, Ranges
from amp_fx.numerics.sandbox import Outcome, Sandbox, Way, are_finite, has_nan
from amp_fx.numerics.search import Search, TuneError
from amp_fx.numerics.trials import Trials
from amp_fx.policy.overrides import Override
from amp_fx.support import distances, trees
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import first_line, pass_on_interrupt
from amp_fx.watching import ranks, replay, state
from amp_fx.watching.incidents import Cause, Incident
from amp_fx.watching.recorder import IS_OUTPUT, RecordedCall
from amp_fx.watching.replay import Replay, Replayed, Weights

_HEADROOM = 2.0  # so that the next batch does not overflow in the layer beside
_ANY_FINITE_ERROR = 1e30
_MOST_TRIALS = 100


@dataclass(frozen=True)
class Step:
    """One backward pass that has reached the model, or a call whose outputs have got none."""

    number: int
    calls: list[RecordedCall]
    losses: list[Tensor]
    has_finite_loss: bool
    scale: float | None = None  # that a scaler may have multiplied the loss by
    groups: "list[torch.distributed.ProcessGroup]" = field(default_factory=list)  # the ranks that act as one in it


class Diagnosis(NamedTuple):
    """An incident, with what is needed to act on it."""

    incident: Incident
    call: int = 0  # the place of the call that failed, among those of the step
    is_in_backward: bool = False
    if_lasting: Cause = Cause.OVERFLOW  # what a "loss scale" turns out to be, if no scaler gets over it


def diagnose(session: Session, step: Step) -> Diagnosis:
    """An error in the replay is a finding like any other, since it must not end the training."""
    try:
        weights, is_among_ranks = replay.weights_of(session.model), ranks.own_rank() is not None and not step.groups
        with replay.apart():
            return _of_weights(session, step, weights) or _of_calls(session, step, weights, is_among_ranks)
    except Exception as error:
        pass_on_interrupt(error)
        why = first_line(error.__cause__ or error).rstrip(".")
        evidence = f"the gradients are not finite, and the step could not be replayed ({why})"
        return Diagnosis(Incident(step.number, Cause.NOT_REPRODUCED, evidence))


def overrides_for(session: Session, step: Step, found: Diagnosis) -> tuple[Override, ...]:
    """The fewest that mend an overflow, or none if the search fails. A rank that has met none only shares weights."""
    try:
        weights = replay.weights_of(session.model)
        if found.incident.cause is not Cause.OVERFLOW:
            return ()
        with replay.apart():
            again, base = Replay(session, step.calls[found.call], weights), session.settings.rulebook.policy
            sandbox = again.sandbox if found.is_in_backward else again.sandbox.without_loss()
            trials = Trials(sandbox, [again.sample.with_finite_cotangents()], again.settings)
            try:
                policy = Search(trials, base, _ANY_FINITE_ERROR, _HEADROOM, _MOST_TRIALS).run()
            except TuneError as error:  # it may lack headroom, and still be finite
                policy = error.best if math.isfinite(trials.score(error.best).error) else base
    except Exception as error:
        pass_on_interrupt(error)
        return ()
    return policy.overrides[len(base.overrides) :]


def _of_weights(session: Session, step: Step, weights: Weights) -> Diagnosis | None:
    for name, weight in session.model.named_parameters():
        if has_nan({name: weights[id(weight)]}):
            evidence = f"the weight {name} is itself not finite, so go back to a checkpoint from before it was written"
            return Diagnosis(Incident(step.number, Cause.FP32, evidence, name.rpartition(".")[0]))
    return None


def _of_calls(session: Session, step: Step, weights: Weights, is_among_ranks: bool) -> Diagnosis:
    has_bad_inputs = any(_bad_inputs(session, call) for call in step.calls) or not step.losses
    in_backward: Diagnosis | None = None
    for place, call in enumerate(step.calls):
        if call.cotangents or has_bad_inputs:  # else its result has done no harm
            found = _CallExamination(session, step, Replay(session, call, weights)).run()
            if found is not None and (found.incident.cause is not Cause.LOSS_SCALE):
                return found._replace(call=place)
            in_backward = found._replace(call=place) if found else in_backward  # the last call is the first in backward
    if not step.calls:
        evidence = "the gradients are not finite. The step ran inside a method of the model, which cannot be replayed"
    else:
        evidence = "the step is not finite, but it is when it is replayed"
    unknown = Diagnosis(Incident(step.number, Cause.NOT_REPRODUCED, evidence))
    if step.scale and is_among_ranks:  # another rank's scaled gradients may have overflowed
        unknown = Diagnosis(replace(unknown.incident, cause=Cause.LOSS_SCALE), if_lasting=Cause.NOT_REPRODUCED)
    return _of_loss(step, in_backward) or in_backward or unknown


def _of_loss(step: Step, in_backward: Diagnosis | None) -> Diagnosis | None:
    """The model's outputs are known to be sound."""
    if not step.has_finite_loss and step.losses:
        return Diagnosis(Incident(step.number, Cause.LOSS, "the model's outputs are sound, but the loss is not finite"))
    last = max(
        (place for place, call in enumerate(step.calls) if not state.are_finite([*call.cotangents.values()])),
        default=None,
    )
    if last is None or (in_backward is not None and in_backward.call > last):
        return None
    given = [tensor for tensor in step.calls[last].cotangents.values() if not tensor.isfinite().all()]
    if in_backward and all(tensor.dtype == torch.float16 and not tensor.isnan().any() for tensor in given):
        return None
    incident = Incident(step.number, Cause.LOSS, "the loss is finite, but the gradient that it gives the model is not")
    # A second network in the loss, such as a discriminator, turns an overflow of scaled gradients into NaN.
    outside = tensors.nodes_behind(*step.losses, until=lambda node: IS_OUTPUT in node.metadata)
    if step.scale and any(word in node.name().lower() for node in outside for word in ("mmbackward", "convolution")):
        return Diagnosis(replace(incident, cause=Cause.LOSS_SCALE), last, True, Cause.LOSS)
    return Diagnosis(incident, last, True)


class _CallExamination:
    def __init__(self, session: Session, step: Step, again: Replay) -> None:
        self._session, self._step, self._again = session, step, again
        self._sample, self._unscaled = again.sample.with_finite_cotangents(), 1 / max(step.scale or 1, 1)

    def run(self) -> Diagnosis | None:
        again, wide = self._again, self._again.sandbox.in_float32()
        reference = wide.run_fp32(self._sample, Way(scale=self._unscaled))
        if self._has_failed(reference):
            return self._in_fp32(wide)
        expected = reference.outputs
        del reference, wide  # whose gradients are as large as the model
        outcome = again.sandbox.run(again.sample, again.way)
        pairs = ((outcome.outputs[name], wanted) for name, wanted in expected.items() if wanted.is_floating_point())
        is_lost = any((distances.ordinary(wanted) & ~actual.isfinite()).any() for actual, wanted in pairs)
        is_finite = are_finite(outcome.gradients)
        del outcome
        if is_lost and not (is_finite and again.sample.call.cotangents and self._step.has_finite_loss):
            return self._overflow(self._first_fault(again.sample, in_backward=False), in_backward=False)
        if is_finite:
            return None
        # A value that overflows in forward may spare the outputs, as it does in tanh, and still spoil any gradient.
        forward = self._first_fault(self._sample, in_backward=False)
        if forward and not are_finite(again.sandbox.run(self._sample, replace(again.way, scale=0.0)).gradients):
            return self._overflow(forward, in_backward=False)
        return self._overflow(self._first_fault(again.sample, in_backward=True), in_backward=True)

    def _has_failed(self, outcome: Outcome) -> bool:
        return not are_finite(outcome.gradients) or (not self._step.has_finite_loss and has_nan(outcome.outputs))

    def _in_fp32(self, wide: Sandbox) -> Diagnosis:
        number, bad = self._step.number, _bad_inputs(self._session, self._sample.call)
        mended = self._sample.with_inputs(
            lambda given: given.detach().nan_to_num(1, 1, 1).requires_grad_(given.requires_grad)
        )
        if bad and not self._has_failed(wide.run_fp32(mended, Way(scale=self._unscaled))):
            name, given = max(bad.items(), key=lambda item: has_nan({"": item[1]}))
            count = f"{int((~given.isfinite()).sum()):,} of the {given.numel():,} values of {name}"
            return Diagnosis(Incident(number, Cause.DATA, f"the batch is not finite: {count} are NaN or inf"))
        origin = origins.in_fp32(wide, self._sample, self._unscaled)
        what = "a gradient is" if origin and origin.is_in_backward else "the model gives values that are"
        return Diagnosis(Incident(number, Cause.FP32, f"{what} not finite in float32 too", *(origin or ())[:3]))

    def _first_fault(self, sample: Replayed, *, in_backward: bool) -> Fault | None:
        sandbox = self._again.sandbox if in_backward else self._again.sandbox.without_loss()
        ranges.watch(sandbox, sample, self._again.way, 1.0, found := Ranges())
        return next((fault for fault in found.faults if fault.is_in_backward == in_backward), None)

    def _overflow(self, fault: Fault | None, *, in_backward: bool) -> Diagnosis:
        low, scale = dtype_name(self._again.settings.first_to_overflow), self._step.scale
        evidence = f"{'a gradient' if in_backward else 'a value'} overflows in {low}, and not in float32"
        evidence += f", at a loss scale of {scale:.10g}" if in_backward and scale else ""
        cause = Cause.LOSS_SCALE if in_backward else Cause.OVERFLOW
        if fault is None:
            return Diagnosis(Incident(self._step.number, cause, evidence), is_in_backward=in_backward)
        evidence += "" if in_backward else f": {fault.evidence}"
        place = fault.place.module, fault.place.operator.removeprefix("aten.") or None, fault.source or None
        return Diagnosis(Incident(self._step.number, cause, evidence, *place), is_in_backward=in_backward)


def _bad_inputs(session: Session, call: RecordedCall) -> dict[str, Tensor]:
    """The arguments that are not finite, by name."""
    module = session.model.get_submodule(call.path)
    method = call.method if call.method and not call.method.startswith("_") else session.method or "forward"
    names = modules.positional_names(getattr(module, method, module.forward))
    named = {
        names[place] if place < len(names) else f"argument {place}": given
        for place, given in enumerate(call.batch.args)
    }
    found = (item for name, given in (named | call.batch.kwargs).items() for item in trees.named(given, name).items())
    return {name: tensor for name, tensor in found if tensors.has_plain_memory(tensor) and not tensor.isfinite().all()}
