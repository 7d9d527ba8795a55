"""What the dispatcher's kernel needs to know of the call that is running on its thread."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from amp_fx.compat import dispatcher, tensors
from amp_fx.compat.state import State
from amp_fx.policy.rulebook import Rulebook, Scope
from amp_fx.support.invocation import Invocation
from amp_fx.support.threads import PerThread

PassOn = Callable[[bool], object]  # lets an intercepted call go on, with or without its own autocast kernel
Handler = Callable[["Call", Invocation, PassOn], object]


def is_cached_by_autocast(tensor: Tensor) -> bool:
    """Whether eager autocast lowers `tensor` once, so that its gradients add up in low precision."""
    return tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32 and not tensors.is_view(tensor)


class WeightCasts:
    """Casts that are made once. Unlike autocast's cache, it notices when a weight is overwritten."""

    def __init__(self) -> None:
        self._casts: dict[tuple[int, torch.dtype], tuple[Tensor, int, Tensor]] = {}

    def holds(self, tensor: Tensor) -> bool:
        """Whether every cast of `tensor` must come from here, as those of a frozen weight must."""
        return False

    def compact(self, tensor: Tensor) -> Tensor | None:
        """The stored values of the compact weight that `tensor` stands in for."""
        return None

    def forget(self) -> None:
        """Cast each weight again at its next use."""
        self._casts.clear()

    def renew(self) -> None:
        """After the weights were written to, bring the casts up to date where they are."""
        for key, (weight, _, cast) in self._casts.items():
            cast.detach().copy_(weight.detach())
            self._casts[key] = (weight, tensors.version(weight), cast)

    def made(self, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The cast of `weight` to `dtype`, if there is one and it is up to date."""
        entry = self._casts.get((id(weight), dtype))
        return entry[2] if entry is not None and entry[1] == tensors.version(weight) else None

    def get(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight` in `dtype`."""
        if (cast := self.made(weight, dtype)) is None:
            # A cast that is made without grad must serve the uses that follow, with grad.
            with torch.inference_mode(False), torch.enable_grad():
                self._casts[id(weight), dtype] = (weight, tensors.version(weight), cast := weight.to(dtype))
        return cast


@dataclass(slots=True)
class Call:
    """One call of a transformed model."""

    rulebook: Rulebook
    casts: WeightCasts = field(default_factory=WeightCasts)
    scope: Scope = ()
    handler: Handler | None = None  # for tracers and observers, in place of simply following the policy
    applications: tuple[int, ...] = ()  # the keys of the applied models whose modules are already in this call


active: PerThread[Call] = PerThread()


def current() -> Call:
    """The innermost call on this thread, for code that runs only inside one."""
    assert active.value is not None
    return active.value


class Together:
    """Several blocks as one, of which all or none are entered. An `ExitStack` takes as long as a small model."""

    __slots__ = ("_blocks",)

    def __init__(self, blocks: Sequence[AbstractContextManager[object]]) -> None:
        self._blocks = blocks

    def __enter__(self) -> None:
        for count, block in enumerate(self._blocks):
            try:
                block.__enter__()
            except BaseException:
                Together(self._blocks[:count]).__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        for block in reversed(self._blocks):
            block.__exit__(None, None, None)


class Running:
    """Runs Python in `blocks`, which set autocast, and under the policy of `call`."""

    __slots__ = ("_blocks", "_call", "_intercepts", "_outer")

    def __init__(self, call: Call, blocks: Sequence[AbstractContextManager[object]], intercepts: bool = True) -> None:
        self._call, self._blocks, self._intercepts = call, Together(blocks), intercepts

    def __enter__(self) -> None:
        self._blocks.__enter__()
        intercepted, bypassed = dispatcher.set_intercepting(self._intercepts), dispatcher.set_bypassing(False)
        self._outer = active.value, torch.is_grad_enabled(), intercepted, bypassed
        active.value = self._call

    def __exit__(self, error: object, *rest: object) -> None:
        active.value, grad, intercepted, bypassed = self._outer
        dispatcher.set_intercepting(intercepted)
        dispatcher.set_bypassing(bypassed)
        if error is not None:
            torch.set_grad_enabled(grad)  # a graph has no `finally` around its no_grad blocks
        self._blocks.__exit__()


def running(call: Call, state: State) -> Running:
    """Run Python with autocast in `state`, under the policy of `call`. The caller's state comes back."""
    return Running(call, [state.installed()])
