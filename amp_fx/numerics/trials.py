"""Runs the calibration data under candidate policies. No graph is captured for a trial."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from amp_fx.compat import tensors
from amp_fx.module.mixed import MixedModule
from amp_fx.module.session import Session
from amp_fx.numerics import ranges, sensitivity
from amp_fx.numerics.ranges import ModuleOperator, Ranges
from amp_fx.numerics.samples import Sample, required_names
from amp_fx.numerics.sandbox import Outcome, Sandbox, Way, has_nan
from amp_fx.numerics.sensitivity import Candidate
from amp_fx.policy import Policy
from amp_fx.policy.settings import Settings
from amp_fx.support import devices, distances, trees
from amp_fx.support.errors import ArgumentError, pass_on_interrupt

_KEPT_BYTES = 256 << 20  # of fp32 results; the others are computed again in each trial


@dataclass(frozen=True)
class Score:
    """The largest error in any batch, and whether the user's check agreed."""

    error: float
    is_valid: bool = True
    worst: Sample | None = None
    lenient_error: float = math.inf  # with an allowance for the outputs that the first is computed from


class Trials:
    """The model, its data, and the ways to try a policy on them."""

    def __init__(
        self,
        sandbox: Sandbox,
        samples: list[Sample],
        settings: Settings,
        validate_fn: Callable[..., object] | None = None,
    ) -> None:
        self.model = sandbox.model
        self._sandbox, self._wide, self._samples = sandbox, sandbox.in_float32(), samples
        self.wide_model, self.samples = self._wide.model, len(samples)
        self._settings, self._validate_fn = settings, validate_fn
        self._intermediates: list[str] = []
        self._kept: dict[int, Outcome] = {}
        self._users_scales: dict[int, float] = {}
        room = _KEPT_BYTES
        for sample in samples:
            reference = self._reference(sample)
            _check_finite(reference.tensors, sample)
            self._users_scales[sample.number] = reference.users_scale
            room -= 2 * sum(tensor.nbytes for tensor in reference.tensors.values())
            if room > 0:
                self._kept[sample.number] = reference
        sandbox.needs_grad = self._wide.needs_grad

    def score(self, policy: Policy, *, validate: bool = True) -> Score:
        """How far `policy` is from fp32."""
        session = self._session(policy)
        takes_results = self._validate_fn is not None and len(required_names(self._validate_fn)) >= 2
        score, singles = Score(0.0, worst=self._samples[0], lenient_error=0.0), distances.SingleScores()
        for sample in self._samples:
            reference = self._reference(sample)
            try:
                outcome = self._sandbox.run_with_scaler(sample, Way(session), reference.buffers)
            except Exception as error:  # such as a call on dtypes that no longer match, or the model's own check
                pass_on_interrupt(error)
                return Score(math.inf, False, sample)
            if (error_found := _error(outcome, reference)) > score.error:
                score = replace(score, error=error_found, worst=sample)
            lenient = _error(outcome, reference, self._intermediates) if self._intermediates else error_found
            score = replace(score, lenient_error=max(score.lenient_error, lenient))
            singles.add(outcome.outputs, reference.outputs)
            if math.isinf(error_found):
                return replace(score, is_valid=False)
            if validate and takes_results and not self._validates(reference.result, outcome.result):
                score = replace(score, is_valid=False)
        lost = max(singles.collapses().values(), default=0.0)
        score = replace(score, error=max(score.error, lost), lenient_error=max(score.lenient_error, lost))
        if validate and self._validate_fn is not None and not takes_results:
            with self._sandbox.restoring():
                score = replace(score, is_valid=self._validates(MixedModule(session)))
        return score

    def watch(self, policy: Policy, headroom: float) -> Ranges:
        """The sites that run in low precision, and the faults of the first batch that has any."""
        found, session = Ranges(), self._session(policy)
        for sample in self._samples:
            # A scaler takes the user's loss scale down as far as need be, so that is no cause.
            scale = 1 / self._users_scales[sample.number]
            ranges.watch(self._sandbox, sample, Way(session, scale=scale), headroom, found)
            if found.faults:
                self._samples.sort(key=lambda other: other is not sample)  # likely to fail next
                break
        return found

    def find_intermediates(self) -> list[str]:
        """The outputs that the first one is computed from, such as the states of an encoder. Later scores know them."""

        def note(result: object) -> None:
            outputs = {
                name: output
                for name, output in trees.named(result).items()
                if output.grad_fn is not None and output.dim()
            }
            if outputs:
                first, *others = outputs
                behind = tensors.nodes_behind(outputs[first]) - {outputs[first].grad_fn}
                self._intermediates = [name for name in others if outputs[name].grad_fn in behind]

        self._wide.run_recorded(self._samples[0], Way(after_forward=note))
        return self._intermediates

    def float8_candidates(self) -> dict[ModuleOperator, Candidate]:
        """The sites that could be in float8, with estimates of their errors."""
        return sensitivity.candidates(self._wide, self._samples)

    def in_other_dtype(self) -> "Trials | None":
        """The same trials in the other 16-bit dtype, if the device has that."""
        other = next(dtype for dtype in devices.LOW_DTYPES if dtype != self.dtype)
        if other not in devices.supported_dtypes(self._settings.device):
            return None
        trials = copy.copy(self)
        trials._settings = replace(self._settings, dtype=other)
        return trials

    @property
    def dtype(self) -> torch.dtype:
        """The low precision."""
        return self._settings.dtype

    def captured_error(self, policy: Policy, sample: Sample, *, is_lenient: bool) -> float:
        """The error of one batch through `transform`'s graphs."""
        session, reference = self._session(policy, capture=True), self._reference(sample)
        outcome = self._sandbox.run_with_scaler(sample, Way(session, MixedModule(session)), reference.buffers)
        return _error(outcome, reference, self._intermediates if is_lenient else ())

    def _validates(self, *arguments: object) -> bool:
        assert self._validate_fn is not None
        verdict = self._validate_fn(*arguments)
        if verdict is None or (isinstance(verdict, Tensor) and verdict.numel() != 1):
            raise ArgumentError(f"validate_fn must return True or False; got a {type(verdict).__name__}.")
        return bool(verdict)

    def _session(self, policy: Policy, *, capture: bool = False) -> Session:
        settings = replace(
            self._settings.with_policy(policy), capture=capture and not self._settings.rulebook.simulated
        )
        return Session(self.model, settings, self._sandbox.method)

    def _reference(self, sample: Sample) -> Outcome:
        return self._kept.get(sample.number) or self._wide.run_fp32(sample)


def _check_finite(values: dict[str, Tensor], sample: Sample) -> None:
    if not any(tensor.is_floating_point() for tensor in values.values()):
        raise ArgumentError(
            "model returns no floating tensor, so its error cannot be measured. Return its scores or logits."
        )
    for name, value in values.items():
        if has_nan({name: value}):
            raise ArgumentError(
                f"The fp32 run is itself not finite, in {name} for {sample}. "
                "No policy can mend that; check the data and the model."
            )


def _error(outcome: Outcome, reference: Outcome, intermediates: Collection[str] = ()) -> float:
    """The worst output or buffer, or the gradients as a whole, or a gradient that has mostly underflowed."""
    if outcome.outputs.keys() != reference.outputs.keys() or outcome.gradients.keys() != reference.gradients.keys():
        return math.inf
    gradients = [(outcome.gradients[name], wanted) for name, wanted in reference.gradients.items()]
    outputs = [
        (outcome.outputs[name], wanted) for name, wanted in reference.outputs.items() if wanted.is_floating_point()
    ]
    allowed = reference.buffers | {name: wanted for name, wanted in reference.outputs.items() if name in intermediates}
    return max(
        distances.worst_error(
            outcome.outputs, {name: reference.outputs[name] for name in reference.outputs.keys() - allowed.keys()}
        ),
        distances.worst_error(outcome.outputs | outcome.buffers, allowed) / distances.BUFFER_ALLOWANCE,
        distances.relative_error(gradients),
        *(distances.collapse(*pair) for pair in outputs),
        *(distances.relative_error([pair]) for pair in gradients if distances.has_vanished(*pair)),
    )
