"""A copy of a model on which steps can be repeated: each starts from the same state and the same seed."""

import contextlib
import copy
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from amp_fx.compat import modules, simulation, tensors, training
from amp_fx.compat.state import State
from amp_fx.module.models import OwningFunction, modules_named_by, with_own_modules
from amp_fx.module.session import Session
from amp_fx.numerics import boundaries, samples
from amp_fx.numerics.samples import LossFunction, Parts, Sample
from amp_fx.policy.policy import without_overrides
from amp_fx.policy.settings import Options, settings_for
from amp_fx.support import copies, snapshots, substitution, trees
from amp_fx.support.batches import FileBatch
from amp_fx.support.devices import LOW_DTYPES
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line
from amp_fx.support.reach import Reach

Block = AbstractContextManager[object]


@dataclass(frozen=True)
class Way:
    """How a step is run. By default, with casting off."""

    session: Session | None = None  # of the sandbox's model
    module: nn.Module | None = None  # to call in place of the model, which then enters the session by itself
    watching: Callable[[], Block] = contextlib.nullcontext  # around the model's own code
    after_forward: Callable[[object], None] = lambda result: None
    before_backward: Callable[[Tensor], None] = lambda loss: None
    scale: float = 1.0  # of the loss, which is taken out of the gradients again


@dataclass(frozen=True)
class Outcome:
    """What a step gives, by name: the tensors that it returns, the buffers that it writes, and any gradients."""

    result: object
    outputs: dict[str, Tensor]
    buffers: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    loss: Tensor | None = None
    users_scale: float = 1.0  # the power of two that the user's loss is multiplied by
    scale: float = 1.0  # ours, on top of that

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All of them."""
        return self.outputs | self.buffers | self.gradients


class Sandbox:
    """A copy of a model, in `dtype` if given. Nothing that runs here reaches the original."""

    def __init__(
        self,
        original: nn.Module,
        method: str | None = None,
        loss_fn: LossFunction | None = None,
        dtype: torch.dtype | None = None,
        *,
        shares_weights: bool = False,
    ) -> None:
        if any(map(nn.parameter.is_lazy, original.parameters())):
            raise ArgumentError("model has lazy parameters that have no values yet. Call it once first.")
        self.method, self._loss_fn, self._dtype, self._shares_weights = method, loss_fn, dtype, shares_weights
        self.needs_grad = loss_fn is not None
        # Unless its weights have to be converted, a function is not copied, and neither are the modules that it names.
        self._original = original if dtype is None else with_own_modules(original, in_any_mode=True)
        if dtype is None:
            self.model = copies.scratch(original, shares_weights)
        else:
            self.model = copies.copy_model(
                self._original,
                convert=lambda tensor: self._converted(tensor, copy=not shares_weights or tensor.dim() < 2),
            )
        boundaries.mark_in(self.model)
        originals = {name: holder[key] for name, holder, key in modules.tensor_slots(self._original)}
        self._restored = [(holder[key], originals[name]) for name, holder, key in modules.tensor_slots(self.model)]
        is_owning = isinstance(self.model, OwningFunction) and not isinstance(original, OwningFunction)
        self._roots = self.model.named() if is_owning else {"": self.model} | modules_named_by(original.forward)  # type: ignore[operator]
        self._reach = Reach({"model": self.model})
        # A session, so that the model takes the same paths as in mixed precision.
        self._uncast = Session(
            self.model, settings_for(self.model, None, "cpu", None, None, Options(enabled=False)), method
        )

    def in_float32(self) -> "Sandbox":
        """The sandbox for reference, which is this one unless the model has 16-bit tensors."""
        held = (holder[key] for root in self._roots.values() for _, holder, key in modules.tensor_slots(root))
        if not any(tensor.dtype in LOW_DTYPES for tensor in held):
            return self
        return Sandbox(self._original, self.method, self._loss_fn, torch.float32, shares_weights=self._shares_weights)

    def run_recorded(self, sample: Sample, way: Way) -> None:
        """Run a sample forward in float32: with grad on, unless the model cannot take that, as with NumPy."""
        recording = self.without_loss()
        recording.needs_grad = True
        try:
            recording.run_fp32(sample, way)
        except ArgumentError:
            self.without_loss().run_fp32(sample, way)

    def without_loss(self) -> "Sandbox":
        """The same model, for forward passes alone."""
        made = copy.copy(self)
        made._loss_fn, made.needs_grad = None, False
        return made

    def run(self, sample: Sample, way: Way, buffers: Collection[str] = ()) -> Outcome:
        """Call the model, and go backward if there is a loss. The `buffers` are reported even if they stay the same."""
        return self._run(sample, way, buffers, self._converted)

    def run_with_scaler(self, sample: Sample, way: Way, buffers: Collection[str] = ()) -> Outcome:
        """The same. If the user has scaled the loss, the scale is halved while gradients overflow, as a scaler does."""
        while True:
            outcome = self.run(sample, way, buffers)
            if outcome.users_scale * way.scale <= 1 or are_finite(outcome.gradients) or has_nan(outcome.outputs):
                return outcome
            way = replace(way, scale=way.scale / 2)

    def run_fp32(self, sample: Sample, way: Way = Way()) -> Outcome:
        """Run a sample in float32, for reference. If that fails, the batch is at fault."""
        try:
            outcome = self._run(sample, way, (), copies.in_float32)
        except AmpFxError:
            raise
        except Exception as error:
            if not self.needs_grad and "require grad" in str(error):  # the model differentiates in forward
                self.needs_grad = True
                return self.run_fp32(sample, way)
            where = "" if isinstance(sample.parts.given, FileBatch) else f"{sample.argument}: "
            raise ArgumentError(f"{where}{sample} does not fit the model. {first_line(error)}{sample.hint}") from error
        if not outcome.outputs:
            raise ArgumentError(
                f"model returns a {type(outcome.result).__name__}, in which no tensor can be found to measure. "
                "Return tensors, in containers or dataclasses if need be."
            )
        return outcome

    def _converted(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        if self._dtype is None or tensor.dtype not in (torch.float32, *LOW_DTYPES):
            return tensor.clone() if copy else tensor
        return tensor.detach().to(self._dtype, copy=copy).requires_grad_(tensor.requires_grad)

    def _run(self, sample: Sample, way: Way, buffers: Collection[str], convert: Callable[[Tensor], Tensor]) -> Outcome:
        with self.restoring(sample.number), torch.inference_mode(False), State.current().off().installed():
            parts = sample.fresh(convert)
            is_widened = self._dtype == torch.float32
            with (
                torch.set_grad_enabled(self.needs_grad),
                substitution.AllInFloat32() if is_widened else contextlib.nullcontext(),
            ):
                result = self._call(way, sample, parts)
                way.after_forward(result)
                outputs = {name: tensor.detach().clone() for name, tensor in trees.named(result).items()}
                outcome = Outcome(result, outputs, self._written(buffers))
                return outcome if self._loss_fn is None else self._with_gradients(outcome, parts, way)

    def _call(self, way: Way, sample: Sample, parts: Parts) -> object:
        session, args, kwargs = way.session, parts.arguments.args, parts.arguments.kwargs
        if session is None:
            with self._uncast.running(), simulation.without_regions(), way.watching():
                return sample.called(self._uncast, args, kwargs)
        if way.module is None:
            with session.running(previewing=True), way.watching():
                return sample.called(session, args, kwargs)
        with session.settings.block(previewing=True) if session.settings.enabled is None else contextlib.nullcontext():
            return way.module(*args, **kwargs)

    def _written(self, wanted: Collection[str]) -> dict[str, Tensor]:
        before = dict(self._original.named_buffers())
        floating = (
            (name, buffer)
            for name, buffer in self.model.named_buffers()
            if buffer.is_floating_point() and tensors.has_plain_memory(buffer)
        )
        return {
            name: buffer.detach().clone()
            for name, buffer in floating
            if name in wanted or not (name in before and trees.same_bits({"": buffer}, {"": before[name].to(buffer)}))
        }

    def _with_gradients(self, outcome: Outcome, parts: Parts, way: Way) -> Outcome:
        with substitution.OfCopy({id(original): tensor for tensor, original in self._restored}):  # as for weight decay
            loss = self._loss(outcome.result, parts, way.session)
        factor = training.Factors.of(loss).product()
        named: dict[str, Tensor] = {
            name: parameter for prefix, root in self._roots.items() for name, parameter in root.named_parameters(prefix)
        }
        named |= {f"input {place}": tensor for place, tensor in enumerate(parts.arguments.tensors())}
        wanted = {name: tensor for name, tensor in named.items() if tensor.requires_grad and tensor.is_leaf}
        # The loss may also reach tensors of the user's own, whose gradients must stay as they are.
        before = {leaf: leaf.grad for leaf in (*wanted.values(), *tensors.leaves_behind(loss))}
        try:
            for leaf in before:
                leaf.grad = None
            way.before_backward(loss)
            loss.backward(torch.full_like(loss, way.scale))
            found = {name: leaf.grad.to_dense() for name, leaf in wanted.items() if leaf.grad is not None}
        finally:
            for leaf, gradient in before.items():
                leaf.grad = gradient
        gradients = found if way.scale in (0, 1) else {name: given.float() / way.scale for name, given in found.items()}
        is_scale = factor > 1 and math.frexp(factor)[0] == 0.5
        return replace(
            outcome, loss=loss.detach(), gradients=gradients, users_scale=factor if is_scale else 1.0, scale=way.scale
        )

    def _loss(self, result: object, parts: Parts, session: Session | None) -> Tensor:
        """As in training: inside the autocast block, and outside the policy's overrides."""
        assert self._loss_fn is not None
        if session is not None:
            settings = session.settings.with_policy(without_overrides(session.settings.rulebook.policy))
            with Session(nn.Identity(), settings).running(previewing=True):
                return samples.loss_of(self._loss_fn, result, parts)
        try:
            loss = samples.loss_of(self._loss_fn, result, parts)
        except Exception as error:
            raise ArgumentError(
                "loss_fn takes the model's result, and optionally the batch or its labels. "
                f"It failed with {first_line(error)}"
            ) from error
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ArgumentError("loss_fn must return a scalar tensor that depends on something that requires grad.")
        return loss

    @contextlib.contextmanager
    def restoring(self, seed: int = 0) -> Iterator[None]:
        """Put back what a forward pass changes: the values of tensors, attributes, and what containers hold."""
        versions = [tensors.version(tensor) for tensor, _ in self._restored]
        try:
            with snapshots.trial(self._reach, seed):
                yield
        finally:
            with torch.no_grad():
                for (tensor, original), before in zip(self._restored, versions, strict=True):
                    # Batch norm updates its statistics without a new version.
                    if tensors.version(tensor) != before or not isinstance(tensor, nn.Parameter):
                        tensor.copy_(original)


def are_finite(named: dict[str, Tensor]) -> bool:
    """Whether no value is inf or NaN."""
    return all(bool(tensor.isfinite().all()) for tensor in named.values())


def has_nan(named: dict[str, Tensor]) -> bool:
    """Whether any value is NaN or +inf. The other infinity may be a mask."""
    return any(bool((~(tensor < math.inf)).any()) for tensor in named.values() if tensor.is_floating_point())
