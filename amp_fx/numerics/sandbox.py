"""A copy of a model on which calls can be repeated: each starts from the same state and the same seed."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from amp_fx.compat import modules, tensors
from amp_fx.compat.state import State
from amp_fx.module.models import modules_named_by
from amp_fx.numerics import boundaries
from amp_fx.support import copies, snapshots, trees
from amp_fx.support.batches import Batch, FileBatch
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line
from amp_fx.support.reach import Reach


@dataclass(frozen=True)
class Sample:
    """A batch, with the form in which the user gave it, and its place."""

    batch: Batch
    given: object
    number: int
    argument: str  # that it was given in

    def __str__(self) -> str:
        return str(self.batch.path) if isinstance(self.batch, FileBatch) else f"batch {self.number}"


@dataclass(frozen=True)
class Outcome:
    """The tensors that a call returns and, with a loss, the gradients of the parameters, by name."""

    result: object
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


def samples(batches: object, argument: str) -> Iterator[Sample]:
    """The batches, one at a time. It is an error if there are none."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise ArgumentError(
            f"{argument} must be an iterable of batches; got a {type(batches).__name__}. For one batch, pass [batch]."
        )
    number = 0
    for number, given in enumerate(batches, 1):
        given = Batch((given,)).copy().args[0]  # an iterator may fill the same tensors again
        yield Sample(Batch.of(given, argument), given, number, argument)
    if not number:
        raise ArgumentError(f"{argument} is empty. Pass at least one batch.")


def positional_count(function: Callable[..., object]) -> int:
    """How many arguments a user's callback needs."""
    signature = modules.signature_of(function.forward if isinstance(function, nn.Module) else function)
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return (
        sum(
            parameter.kind in kinds and parameter.default is parameter.empty
            for parameter in signature.parameters.values()
        )
        if signature
        else 1
    )


class Sandbox:
    """A copy of a model, in `dtype` if given. Nothing that runs here reaches the original."""

    def __init__(
        self, original: nn.Module, loss_fn: Callable[..., Tensor] | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if not (loss_fn is None or callable(loss_fn)):
            raise ArgumentError(f"loss_fn must be a function of the model's result; got a {type(loss_fn).__name__}.")
        if any(map(nn.parameter.is_lazy, original.parameters())):
            raise ArgumentError("model has lazy parameters that have no values yet. Call it once first.")
        self.model, self._loss_fn = copies.copy_model(original), loss_fn
        if dtype is not None:
            self.model.to(dtype)
        boundaries.mark_in(self.model)
        originals = {name: holder[key] for name, holder, key in modules.tensor_slots(original)}
        self._restored = [(holder[key], originals[name]) for name, holder, key in modules.tensor_slots(self.model)]
        # A function is not copied, and neither are the modules that it refers to.
        self._roots = {"": self.model} | modules_named_by(original.forward)
        self._reach = Reach({"model": self.model})

    def run(
        self,
        call: Callable[..., object],
        sample: Sample,
        around: contextlib.AbstractContextManager[object] | None = None,
    ) -> Outcome:
        """Call, inside the context manager `around`, then go backward if there is a loss."""
        batch = sample.batch.copy()
        with (
            self.restoring(sample.number),
            torch.inference_mode(False),
            torch.set_grad_enabled(self._loss_fn is not None),
        ):
            with around or contextlib.nullcontext():
                result = call(*batch.args, **batch.kwargs)
            outputs = {name: tensor.detach().clone() for name, tensor in trees.named(result).items()}
            return Outcome(result, outputs, self._gradients(result, sample, batch) if self._loss_fn else {})

    def run_fp32(self, call: Callable[..., object], sample: Sample) -> Outcome:
        """Run a sample with autocast off, for reference. If that fails, the batch is at fault."""
        try:
            with State.current().off().installed():
                outcome = self.run(call, sample)
        except AmpFxError:
            raise
        except Exception as error:
            where = "" if isinstance(sample.batch, FileBatch) else f"{sample.argument}: "
            raise ArgumentError(f"{where}{sample} does not fit the model. {first_line(error)}") from error
        if not outcome.outputs:
            raise ArgumentError(
                f"model returns a {type(outcome.result).__name__}, in which no tensor can be found to measure. "
                "Return tensors, in containers or dataclasses if need be."
            )
        return outcome

    def _gradients(self, result: object, sample: Sample, batch: Batch) -> dict[str, Tensor]:
        assert self._loss_fn is not None
        try:
            loss = self._loss_fn(*(result, sample.given)[: max(positional_count(self._loss_fn), 1)])
        except Exception as error:
            raise ArgumentError(
                f"loss_fn takes the model's result, and optionally the batch. It failed with {first_line(error)}"
            ) from error
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ArgumentError("loss_fn must return a scalar tensor that depends on something that requires grad.")
        named: dict[str, Tensor] = {
            name: parameter for prefix, root in self._roots.items() for name, parameter in root.named_parameters(prefix)
        }
        named |= {f"input {i}": tensor for i, tensor in enumerate(batch.tensors())}
        wanted = {name: tensor for name, tensor in named.items() if tensor.requires_grad and tensor.is_leaf}
        # The loss may also reach tensors of the user's own, whose gradients must stay as they are.
        before = {leaf: leaf.grad for leaf in (*wanted.values(), *tensors.leaves_behind(loss))}
        try:
            for leaf in before:
                leaf.grad = None
            loss.backward()
            return {name: leaf.grad.to_dense() for name, leaf in wanted.items() if leaf.grad is not None}
        finally:
            for leaf, gradient in before.items():
                leaf.grad = gradient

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
