"""Keeps what it takes to make a call of the model again: its inputs, its random state and the state that it writes.

A call is *reached* if a backward pass comes to its outputs. It is *loose* if none can: it has no gradient, or its
outputs have been dropped, as they are by a loop that skips a loss which is not finite.
"""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from amp_fx.compat import tensors, training
from amp_fx.module.session import Session
from amp_fx.policy.settings import Settings
from amp_fx.support import randomness, trees
from amp_fx.support.batches import Batch
from amp_fx.watching.state import Places, State

IS_OUTPUT = "amp_fx_output"  # in the metadata of an output's autograd node
_MOST_LOOSE = 8


@dataclass(eq=False)
class RecordedCall:
    """One call of the model, or of one of its modules."""

    number: int
    thread: int | None  # None inside a backward pass
    path: str
    method: str  # empty for whatever the session calls
    batch: Batch
    settings: Settings
    autocast: tuple[bool, torch.dtype]  # the caller's
    ddp_group: "torch.distributed.ProcessGroup | None"
    random_states: randomness.States
    state: State
    peaks: list[Tensor] = field(default_factory=list)  # the largest value of each output, so that a mask is none
    cotangents: dict[int, Tensor] = field(default_factory=dict)  # the gradient of each output, by its place
    is_dropped: bool = False


def outputs_of(result: object, depth: int = 4) -> list[Tensor]:
    """The tensors of a result. If its containers have none, they are inside an object, such as a distribution."""
    if (found := list(trees.named(result).values())) or not depth or isinstance(result, nn.Module | type):
        return found
    parts = trees.parts(result) or getattr(result, "__dict__", {})
    return [output for part in parts.values() for output in outputs_of(part, depth - 1)]


@dataclass(eq=False)
class _Ticket:
    """All that the hooks on a call's outputs hold. It dies with the last of them."""

    number: int


class Recorder:
    """Records the calls of one session."""

    def __init__(self, session: Session, on_first_gradient: Callable[[], None]) -> None:
        self._session, self._on_first_gradient = session, on_first_gradient
        self._numbers = itertools.count()
        self._draws_outside = False
        self._places: dict[str, Places] = {}
        self._awaiting: dict[int, tuple[RecordedCall, weakref.ref[_Ticket]]] = {}  # by number
        self._reached: dict[RecordedCall, None] = {}
        self._done: set[int] = set()  # which await only another pass, until the next call
        self._loose: collections.deque[RecordedCall] = collections.deque(maxlen=_MOST_LOOSE)

    def forget(self) -> None:
        """Let go of all calls. The hooks that are still on outputs then do nothing."""
        for calls in (self._awaiting, self._done, self._reached, self._loose):
            calls.clear()

    def record(self, path: str, method: str, batch: Batch, run: Callable[[], object], *, learns: bool) -> object:
        """Make the call. If it `learns`, it looks anew for the state that is written."""
        device, is_in_backward = self._session.settings.autocast[0], tensors.backward_pass() is not None
        if learns := learns or path not in self._places:
            model = self._session.model
            self._places.setdefault(path, Places(dict(model.named_modules()).get(path, model)))
        while self._done and not is_in_backward:
            self._awaiting.pop(self._done.pop(), None)
        with tensors.unrecorded():
            call = RecordedCall(
                next(self._numbers),
                None if is_in_backward else threading.get_ident(),
                path,
                method,
                _copied(batch),
                self._session.settings,
                (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)),
                training.running_ddp_group(),
                randomness.States.current(with_outside=learns or self._draws_outside),
                self._places[path].whole_state() if learns else self._places[path].state(),
            )
        outputs = outputs_of(result := run())
        with tensors.unrecorded():
            call.state = self._places[path].learn(call.state) if learns else call.state
            self._draws_outside |= learns and call.random_states.has_drawn_outside()
            call.peaks = [output.amax() for output in outputs if is_measurable(output)]
        tracked, ticket = (
            [(place, output) for place, output in enumerate(outputs) if output.grad_fn is not None],
            _Ticket(call.number),
        )
        for place, output in tracked:
            output.grad_fn.metadata[IS_OUTPUT] = True  # type: ignore[union-attr, index]
            output.register_hook(functools.partial(self._reach, ticket, place))
        if tracked:
            self._awaiting[call.number] = call, weakref.ref(ticket, functools.partial(self._drop, call.number))
        else:
            self._loose.append(call)
        return result

    def _drop(self, number: int, _ticket: object) -> None:
        call, _ = self._awaiting.pop(number, (None, None))
        if call is not None and call.thread is not None and number not in self._done:
            call.is_dropped = True
            self._loose.append(call)

    def _reach(self, ticket: _Ticket, place: int, gradient: Tensor | None) -> None:
        call, _ = self._awaiting.get(ticket.number, (None, None))
        if gradient is not None and call is not None:
            if not self._reached:
                self._on_first_gradient()
            self._reached[call], call.cotangents[place] = None, gradient.detach()

    def take_reached(self, *, ends_step: bool) -> list[RecordedCall]:
        """The calls that this thread's backward pass has reached."""
        taken = []
        for call in [call for call in list(self._reached) if call.thread in (None, threading.get_ident())]:
            del self._reached[call]
            self._done.update([call.number] * ends_step)
            taken.append(replace(call))
            call.cotangents = {}
        return taken

    @property
    def is_reached(self) -> bool:
        """Whether a backward pass that is running has come to any call."""
        return bool(self._reached)

    @property
    def has_overdue(self) -> bool:
        """Whether the loose calls cannot wait for the end of a step, since none may come."""
        return len(self._loose) == _MOST_LOOSE or any(call.is_dropped for call in list(self._loose))

    def take_loose(self) -> list[RecordedCall]:
        """The loose calls so far."""
        return [self._loose.popleft() for _ in range(len(self._loose))]


def is_measurable(tensor: Tensor) -> bool:
    """Whether `tensor` has floating values to take the largest of."""
    return (
        tensor.is_floating_point() and tensor.itemsize > 1 and tensors.has_plain_memory(tensor) and tensor.numel() > 0
    )


def _copied(batch: Batch) -> Batch:
    """The model or the data loader may write to it. A tensor that is passed twice stays one tensor."""
    made: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return made[id(tensor)]

    return Batch(trees.map_tensors(batch.args, copy), batch.kwargs and trees.map_tensors(dict(batch.kwargs), copy))
