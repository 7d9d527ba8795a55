"""Runs the calibration data under candidate policies. No graph is captured for a trial."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from amp_fx.compat import tensors
from amp_fx.module.mixed import MixedModule
from amp_fx.module.session import Session
from amp_fx.numerics.ranges import Findings, Poisoned, RangeWatch
from amp_fx.numerics.sandbox import Outcome, Sample, Sandbox, positional_count
from amp_fx.policy import Policy
from amp_fx.policy.settings import Settings
from amp_fx.runtime import eager
from amp_fx.support import devices, distances
from amp_fx.support.errors import AmpFxError, ArgumentError

_KEPT_BYTES = 256 << 20  # of fp32 results; the others are computed again in each trial


@dataclass(frozen=True)
class Score:
    """The largest error in any batch, and whether the user's check agreed."""

    error: float
    is_valid: bool = True
    worst: Sample | None = None


class Trials:
    """The model, its data, and the ways to try a policy on them."""

    def __init__(
        self,
        sandbox: Sandbox,
        method: str | None,
        samples: list[Sample],
        settings: Settings,
        validate_fn: Callable[..., object] | None,
    ) -> None:
        self.model = sandbox.model
        self._sandbox, self._method, self._samples = sandbox, method, samples
        self._settings, self._validate_fn = settings, validate_fn
        self._kept: dict[int, Outcome] = {}
        room = _KEPT_BYTES
        for sample in samples:
            reference = self._reference(sample)
            values = reference.outputs | reference.gradients
            _check_finite(values, sample)
            room -= 2 * sum(tensor.nbytes for tensor in values.values())
            if room > 0:
                self._kept[sample.number] = reference

    def score(self, policy: Policy, *, validate: bool = True) -> Score:
        """How far `policy` is from fp32."""
        mixed = MixedModule(self._session(policy))
        takes_results = self._validate_fn is not None and positional_count(self._validate_fn) >= 2
        score = Score(0.0, worst=self._samples[0])
        for sample in self._samples:
            reference = self._reference(sample)
            try:
                outcome = self._sandbox.run(mixed, sample)
            except AmpFxError:
                raise
            except RuntimeError:  # such as an in-place call on dtypes that no longer match
                return Score(math.inf, False, sample)
            if (error := _error(outcome, reference)) > score.error:
                score = replace(score, error=error, worst=sample)
            if math.isinf(error):
                return replace(score, is_valid=False)
            if validate and takes_results and not self._validates(reference.result, outcome.result):
                score = replace(score, is_valid=False)
        if validate and self._validate_fn is not None and not takes_results:
            with self._sandbox.restoring():
                score = replace(score, is_valid=self._validates(mixed))
        return score

    def watch(self, policy: Policy, headroom: float) -> Findings:
        """The sites that run in low precision, and the faults of the first batch that has any."""
        findings, session = Findings(), self._session(policy)
        for sample in self._samples:
            watch = RangeWatch(self.model, self._settings.dtype, headroom, findings)

            def call(*args: object, watch: RangeWatch = watch, **kwargs: object) -> object:
                with session.running(handler=eager.follow_policy), watch.watching():
                    return session.target(*args, **kwargs)

            try:
                self._sandbox.run(call, sample)
            except Poisoned:
                pass
            finally:
                for handle in watch.handles:
                    handle.remove()
            if findings.faults:
                self._samples.sort(key=lambda other: other is not sample)  # likely to fail next
                break
        return findings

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

    def captured_error(self, policy: Policy, sample: Sample) -> float:
        """The error of one batch through `transform`'s graphs."""
        mixed = MixedModule(self._session(policy, capture=True))
        return _error(self._sandbox.run(mixed, sample), self._reference(sample))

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
        return Session(self.model, settings, self._method)

    def _reference(self, sample: Sample) -> Outcome:
        target = self.model if self._method is None else getattr(self.model, self._method)
        return self._kept.get(sample.number) or self._sandbox.run_fp32(target, sample)


def _check_finite(values: dict[str, Tensor], sample: Sample) -> None:
    if not any(tensor.is_floating_point() for tensor in values.values()):
        raise ArgumentError(
            "model returns no floating tensor, so its error cannot be measured. Return its scores or logits."
        )
    for name, value in values.items():
        if not value.isfinite().all():
            raise ArgumentError(
                f"The fp32 run is itself not finite, in {name} for {sample}. "
                "No policy can mend that; check the data and the model."
            )


def _error(outcome: Outcome, reference: Outcome) -> float:
    """The worst output, or the gradients as a whole, or a gradient that has mostly underflowed."""
    if outcome.outputs.keys() != reference.outputs.keys() or outcome.gradients.keys() != reference.gradients.keys():
        return math.inf
    gradients = [(outcome.gradients[name], each) for name, each in reference.gradients.items()]
    errors = [distances.worst_error(outcome.outputs, reference.outputs), distances.relative_error(gradients)]
    vanished = [pair for pair in gradients if torch.count_nonzero(pair[0]) < torch.count_nonzero(pair[1]) / 2]
    errors += [
        distances.relative_error([pair]) for pair in vanished if tensors.peak(pair[0]) <= tensors.peak(pair[1]) * 2
    ]
    return max(errors)
