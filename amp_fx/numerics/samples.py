"""The user's batches: which part of each goes to the model, and which to the loss.

1. A tensor is the model's argument, and so are a tuple and a mapping that fit its signature.
2. The items of a tuple beyond the model's arguments are labels. So are the keys of a mapping that it does not take.
3. A tuple or a mapping at the start of a tuple holds the model's arguments, unless the model takes it as one.
4. An item that could be an optional argument or a label is an error, if the loss takes a batch.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from amp_fx.compat import modules
from amp_fx.module.session import Session
from amp_fx.support import trees
from amp_fx.support.batches import Batch, FileBatch, clone
from amp_fx.support.errors import ArgumentError

LossFunction = Callable[..., Tensor]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_LABEL_NAME = re.compile(r"target|label|truth|^y(_|$)|^gt$")


class Parts(NamedTuple):
    """One batch, in the forms that the model and the loss take. They hold the same tensors."""

    arguments: Batch
    given: object
    labels: tuple[object, ...] = ()


@dataclass(frozen=True)
class Sample:
    """A batch that can be run any number of times, and its place."""

    parts: Parts
    number: int = 1
    argument: str = ""  # that it was given in

    def fresh(self, convert: Callable[[Tensor], Tensor]) -> Parts:
        """A copy for one run, with its tensors converted."""
        made: dict[int, Tensor] = {}
        arguments, *rest = self.parts

        def copied(tensor: Tensor) -> Tensor:
            return made[id(tensor)] if id(tensor) in made else made.setdefault(id(tensor), convert(clone(tensor)))

        args, kwargs, given, labels = trees.map_tensors((arguments.args, arguments.kwargs, *rest), copied)
        return Parts(Batch(args, kwargs), given, labels)  # type: ignore[arg-type]

    def called(self, session: Session, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Call the model of a session that is running."""
        return session.target(*args, **kwargs)

    @property
    def hint(self) -> str:
        """For an error, if labels may have been taken for arguments."""
        arguments = self.parts.arguments
        has_parts = len(arguments.args) > 1 or any(isinstance(given, Mapping) for given in arguments.args)
        return "\nIf it holds labels, pass the model's arguments apart from them, as in ((x,), labels)." * has_parts

    def __str__(self) -> str:
        return str(self.parts.given.path) if isinstance(self.parts.given, FileBatch) else f"batch {self.number}"


def read(
    batches: object, argument: str, forward: Callable[..., object], loss_fn: LossFunction | None
) -> Iterator[Sample]:
    """The batches, one at a time. It is an error if there are none."""
    if not (loss_fn is None or callable(loss_fn)):
        raise ArgumentError(f"loss_fn must be a function of the model's result; got a {type(loss_fn).__name__}.")
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise ArgumentError(
            f"{argument} must be an iterable of batches; got a {type(batches).__name__}. For one batch, pass [batch]."
        )
    number, may_have_labels = 0, loss_fn is not None and len(required_names(loss_fn)) > 1
    for number, given in enumerate(batches, 1):
        arguments, labels = _split(given, forward, argument, may_have_labels)
        # An iterator may fill the same tensors again.
        yield Sample(Sample(Parts(arguments, given, labels)).fresh(lambda tensor: tensor), number, argument)
    if not number:
        raise ArgumentError(f"{argument} is empty. Pass at least one batch.")


def _split(
    given: Any, forward: Callable[..., object], argument: str, may_have_labels: bool
) -> tuple[Batch, tuple[object, ...]]:
    whole, signature = Batch.of(given, argument), modules.signature_of(forward)
    if signature is None or isinstance(given, Batch | Tensor):
        return whole, ()
    parameters = signature.parameters.values()
    if whole.kwargs:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        taken = Batch(
            (), {name: value for name, value in whole.kwargs.items() if takes_all or name in signature.parameters}
        )
        if not taken.kwargs or not taken.fits(forward):
            return (Batch((given,)) if len(required_names(forward)) == 1 else whole), ()
        return taken, tuple(value for name, value in whole.kwargs.items() if name not in taken.kwargs)
    items, needed = whole.args, len(required_names(forward))
    has_options = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    has_options |= len(modules.positional_names(forward)) > needed
    if items and isinstance(items[0], Mapping | tuple | list) and len(items) in (1, 2):
        inner = Batch.of(items[0], argument)
        if inner.fits(forward) and (inner.kwargs or needed != 1 or has_options) and len(items) != needed * (needed > 1):
            return inner, items[1:]
    if len(items) <= max(needed, 1) or (whole.fits(forward) and not may_have_labels):
        return whole, ()
    if has_options:
        raise ArgumentError(
            f"{argument}: a batch has {len(items)} items, and the model takes ({', '.join(signature.parameters)}), "
            "so it is not clear which are labels. Put the model's arguments in a tuple or a dictionary of their own, "
            "as in ((x,), labels) or ((x, mask),)."
        )
    return Batch(items[:needed]), items[needed:]


def required_names(function: Callable[..., object]) -> list[str]:
    """The positional parameters that a user's callback has no default for."""
    signature = modules.signature_of(function.forward if isinstance(function, nn.Module) else function)
    if signature is None:
        return ["result"]
    return [
        name
        for name, found in signature.parameters.items()
        if found.kind in _POSITIONAL and found.default is found.empty
    ]


def loss_of(loss_fn: LossFunction, result: object, parts: Parts) -> Tensor:
    """Give `loss_fn` the batch, or the labels if it asks for them by name, or by failing on the batch."""
    _, *wanted = required_names(loss_fn) or ["result"]
    if not wanted:
        return loss_fn(result)
    if len(wanted) == 1 < len(parts.labels) and _LABEL_NAME.search(wanted[0]) and isinstance(parts.given, tuple | list):
        return loss_fn(result, parts.labels[0])  # the others may be names or indices
    if len(wanted) != len(parts.labels):
        return loss_fn(result, *parts.given) if len(wanted) > 1 else loss_fn(result, parts.given)  # type: ignore[misc]
    if len(wanted) == 1 and not _LABEL_NAME.search(wanted[0]):
        with contextlib.suppress(*() if "batch" in wanted[0] else (TypeError, AttributeError)):
            return loss_fn(result, parts.given)
    return loss_fn(result, *parts.labels)
