"""Keeps what it takes to make a call of the model again: its inputs, its random state and the buffers that it writes.

A record lives in the hooks on the call's outputs, and so for as long as a backward pass can still reach them.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amp_fx.compat import modules, tensors
from amp_fx.module.session import Session
from amp_fx.support import randomness, trees
from amp_fx.support.batches import Batch

IS_OUTPUT = "amp_fx_output"  # in the metadata of an output's autograd node
_SMALL = 4096  # elements of a buffer that is kept without asking whether it is written
_MOST_WITHOUT_GRAD = 8  # calls in one step


class OldBuffer(NamedTuple):
    """A buffer before a call."""

    module: nn.Module
    name: str
    tensor: Tensor  # the call may put another in its place
    values: Tensor | None  # if the call may write to it

    def restore(self) -> None:
        """Undo what the call did to it."""
        modules.buffers_of(self.module)[self.name] = self.tensor
        if self.values is not None and self.values.shape == self.tensor.shape:
            self.tensor.data.copy_(self.values)  # another pending backward pass may have saved it


@dataclass(eq=False)
class RecordedCall:
    """One call of the model, or of one of its modules."""

    number: int
    thread: int | None  # None inside a backward pass
    path: str
    method: str  # empty for whatever the session calls
    batch: Batch
    autocast: tuple[bool, torch.dtype]  # the caller's
    random_states: randomness.States
    buffers: list[OldBuffer]
    cotangents: dict[int, Tensor] = field(default_factory=dict)  # the gradient of each output, by its place


def outputs_of(result: object, depth: int = 4) -> list[Tensor]:
    """The tensors of a result. If its containers have none, they are inside an object, such as a distribution."""
    if (found := list(trees.named(result).values())) or not depth or isinstance(result, nn.Module | type):
        return found
    parts = trees.parts(result) or getattr(result, "__dict__", {})
    return [output for part in parts.values() for output in outputs_of(part, depth - 1)]


class Recorder:
    """Records the calls of one session, and knows which of them a backward pass has reached."""

    def __init__(self, session: Session, on_first_gradient: Callable[[], None]) -> None:
        self._session, self._on_first_gradient = session, on_first_gradient
        self._numbers = itertools.count()
        self._written: set[tuple[int, str]] = set()  # large buffers, by the id of their module and their name
        self._reached: dict[RecordedCall, None] = {}
        self._without_grad: collections.deque[RecordedCall] = collections.deque(maxlen=_MOST_WITHOUT_GRAD)
        self._is_open = True

    def close(self) -> None:
        """Make the hooks that are still on outputs do nothing."""
        self._is_open = False
        self._reached.clear()
        self._without_grad.clear()

    def record(self, path: str, method: str, batch: Batch, run: Callable[[], object], *, learns: bool) -> object:
        """Make the call. If it `learns`, each buffer is compared, since a write may leave its version as it is."""
        device, is_in_backward = self._session.settings.autocast[0], tensors.backward_pass() is not None
        with tensors.no_modes():
            call = RecordedCall(
                next(self._numbers),
                None if is_in_backward else threading.get_ident(),
                path,
                method,
                _copied(batch),
                (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)),
                randomness.States.current(),
                self._old_buffers(learns),
            )
        large = [(old, tensors.version(old.tensor)) for old in call.buffers if old.tensor.numel() > _SMALL]
        result = run()
        for old, version in large:
            if tensors.version(old.tensor) != version or (
                learns and old.values is not None and not trees.same_bits({"": old.tensor}, {"": old.values})
            ):
                self._written.add((id(old.module), old.name))
        if large and learns:
            call.buffers = [old if self._is_kept(*old[:3]) else old._replace(values=None) for old in call.buffers]
        tracked = [(place, output) for place, output in enumerate(outputs_of(result)) if output.grad_fn is not None]
        for place, output in tracked:
            output.grad_fn.metadata[IS_OUTPUT] = True  # type: ignore[union-attr, index]
            output.register_hook(functools.partial(self._reach, call, place))
        if not tracked:
            self._without_grad.append(call)
        return result

    def _old_buffers(self, keeps_all: bool) -> list[OldBuffer]:
        return [
            OldBuffer(
                module,
                name,
                buffer,
                buffer.detach().clone() if keeps_all or self._is_kept(module, name, buffer) else None,
            )
            for module in modules.members(self._session.model)
            for name, buffer in modules.buffers_of(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]

    def _is_kept(self, module: nn.Module, name: str, buffer: Tensor) -> bool:
        return buffer.numel() <= _SMALL or (id(module), name) in self._written

    def _reach(self, call: RecordedCall, place: int, gradient: Tensor | None) -> None:
        if self._is_open and gradient is not None:
            if not self._reached:
                self._on_first_gradient()
            self._reached[call], call.cotangents[place] = None, gradient.detach()

    def take_reached(self, *, ends_step: bool) -> list[RecordedCall]:
        """The calls that this thread's backward pass has reached, in order. A step also has those with no gradient."""
        reached = [call for call in list(self._reached) if call.thread in (None, threading.get_ident())]
        taken = []
        for call in reached:  # its outputs may outlive the step
            del self._reached[call]
            taken.append(RecordedCall(**vars(call)))
            call.cotangents = {}
        if taken and ends_step:
            taken += self._without_grad
            self._without_grad.clear()
        return sorted(taken, key=lambda call: call.number)


def _copied(batch: Batch) -> Batch:
    """The model or the data loader may write to it. A tensor that is passed twice stays one tensor."""
    given = {id(tensor): tensor for tensor in trees.named((batch.args, batch.kwargs)).values()}
    made = {key: tensor.detach().clone().requires_grad_(tensor.requires_grad) for key, tensor in given.items()}
    return Batch(*trees.map_tensors((batch.args, batch.kwargs), lambda tensor: made[id(tensor)]))
