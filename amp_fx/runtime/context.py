"""The call of a model that is running on this thread."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from amp_fx.compat import dispatcher, simulation, state, tensors, tracers
from amp_fx.compat.patching import patch
from amp_fx.compat.state import State
from amp_fx.policy.rulebook import Rulebook, Scope
from amp_fx.runtime.weights import StandIn
from amp_fx.support.batches import Batch
from amp_fx.support.invocation import Invocation
from amp_fx.support.threads import PerThread

PassOn = Callable[[bool], object]  # lets an intercepted call go on, with or without its own autocast kernel
Handler = Callable[["Call", Invocation, PassOn], object]
# Takes a module, its `forward`, the arguments, and the user's `torch.compile` if one is running.
RunModule = Callable[[nn.Module, Callable[..., object], Batch, object], object]

_VERSION = "amp_fx_version"  # on a cast in autocast's cache: that of its weight, when we first met it


def is_cached_by_autocast(tensor: Tensor) -> bool:
    """Whether eager autocast lowers `tensor` once, so that its gradients add up in low precision."""
    return tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32 and not tensors.is_view(tensor)


class WeightCasts(dict[tuple[int, torch.dtype], tuple[Tensor, int, Tensor]]):
    """The casts of weights in one call. They are those of autocast's cache, unless a weight has been overwritten.

    So graphs, our kernels and autocast share one cast of each weight, for as long as the outermost block lasts.
    """

    _cache_entry: Callable[[], object] | None = None

    def follow_autocast(self) -> None:
        """Forget the casts if Python has cleared autocast's cache since they were made."""
        if self._cache_entry is not None and self._cache_entry() is None:
            self.forget()

    def forget(self) -> None:
        """Cast each weight again at its next use."""
        self.clear()
        self._cache_entry = None

    def made(self, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The cast of `weight` to `dtype`, if there is one and it is up to date."""
        entry = self.get((id(weight), dtype))
        return entry[2] if entry is not None and entry[1] == tensors.version(weight) else None

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight` in `dtype`."""
        self.follow_autocast()
        if (cast := self.made(weight, dtype)) is None:
            if self._cache_entry is None and _is_real(weight):
                self._cache_entry = state.cache_entry()
            cast = shared_cast(weight, dtype)
            self[id(weight), dtype] = (weight, tensors.version(weight), cast)
        return cast


def _is_real(weight: Tensor) -> bool:
    return not (tensors.is_fake(weight) or tensors.in_func_transform() or tracers.traced_below_autocast())


def shared_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The cast that autocast's cache has or gets, unless that cannot serve. It has a history even under `no_grad`."""
    is_in_block = bool(state.nesting()) and torch.is_autocast_cache_enabled()
    with torch.enable_grad():
        if not (_is_real(weight) and is_in_block):
            return Tensor.to(weight, dtype)
        low, call = torch.get_autocast_dtype(weight.device.type), active.value
        if call is not None and dtype in call.rulebook.dtypes and dtype != (call.low or low):
            return _cast_beside_cache(weight, dtype)
        if dtype != low:
            return Tensor.to(weight, dtype)
        cast, version = dispatcher.cached_cast(weight), tensors.version(weight)
        if cast.dtype != dtype or not cast.requires_grad:  # another region has filled the cache
            return Tensor.to(weight, dtype)
    if vars(cast).setdefault(_VERSION, version) != version:
        state.clear_cache()
        return shared_cast(weight, dtype)
    return cast


def _cast_beside_cache(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast to an override's dtype, which lasts as long as the cache. There it would pass for the usual one."""
    casts, key = state.beside_cache(), (id(weight), dtype, tensors.version(weight))
    if key not in casts:
        casts[key] = weight, Tensor.to(weight, dtype)
    return casts[key][1]


@dataclass(slots=True)
class Call:
    """One call of a model in mixed precision."""

    rulebook: Rulebook
    key: str = ""  # under which modules have the regions of this call
    applications: tuple[str, ...] = ()  # the keys of the applied models whose modules are already in this call
    install: Callable[[], AbstractContextManager[object]] | None = None  # puts the regions on the modules again
    low: torch.dtype | None = None  # at its start, if overrides name other dtypes
    model: nn.Module | None = None  # likewise
    casts: WeightCasts = field(default_factory=WeightCasts)
    scope: Scope = ()
    handler: Handler | None = None  # for tracers and observers, in place of simply following the policy
    run_step: RunModule | None = None  # for the modules that a method calls
    run_compiled: RunModule | None = None  # for the modules that the model has given to `torch.compile`
    _weights: set[int] | None = None

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a parameter, or is in the memory of one."""
        if tensors.is_in_parameter(tensor.weight.stored if isinstance(tensor, StandIn) else tensor):
            return True
        if self._weights is None:
            self._weights = {*map(tensors.storage_id, self.model.parameters() if self.model else ())} - {0}
        return tensors.storage_id(tensor) in self._weights


active: PerThread[Call] = PerThread()


def current() -> Call:
    """The innermost call on this thread, for code that runs only inside one."""
    assert active.value is not None
    return active.value


_is_fast_path_enabled = torch.backends.mha.get_fastpath_enabled


@patch("torch.backends.mha:get_fastpath_enabled")
def no_fast_path(_original: object) -> Callable[[], bool]:
    """The fused encoder path ignores the CPU's autocast, and is off under CUDA's. Other threads keep it."""
    return _takes_fast_path


@functools.partial(dispatcher.untraced, callees=False)
def _takes_fast_path() -> bool:
    if torch.jit.is_scripting():  # TorchScript compiles this branch alone
        return True
    else:
        return active.value is None and _is_fast_path_enabled()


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
    """Runs Python in `blocks`, which set autocast, and under the policy of `call`.

    Our kernels get only the operators that autocast would get wrong, unless a tracer needs to see `every_rule`.
    """

    __slots__ = ("_blocks", "_call", "_every_rule", "_outer")

    def __init__(self, call: Call, blocks: Sequence[AbstractContextManager[object]], every_rule: bool = False) -> None:
        if call.rulebook.simulated is not None:
            blocks = [simulation.of(call.rulebook.simulated), *blocks]
        self._call, self._blocks, self._every_rule = call, Together(blocks), every_rule

    def __enter__(self) -> None:
        call, rulebook = self._call, self._call.rulebook
        every_rule = self._every_rule or call.handler is not None or not rulebook.has_native_table
        overrides = rulebook.overrides_operators_everywhere or bool(
            call.scope and rulebook.overrides_operators(call.scope)
        )
        self._blocks.__enter__()
        # Only a call sets these keys, so the outermost need not touch them unless it uses them.
        is_needed = every_rule or overrides or active.value is not None
        interception = _set_interception(every_rule, overrides, False) if is_needed else None
        self._outer, active.value = (active.value, torch.is_grad_enabled(), interception), call

    def __exit__(self, error: object, *rest: object) -> None:
        active.value, grad, interception = self._outer
        if interception is not None:
            _set_interception(*interception)
        if error is not None:
            torch.set_grad_enabled(grad)  # a graph has no `finally` around its no_grad blocks
        self._blocks.__exit__()


def _set_interception(every_rule: bool, overrides: bool, bypass: bool) -> tuple[bool, bool, bool]:
    """Returns the arguments that undo it."""
    return (
        dispatcher.set_intercepting(dispatcher.EVERY_RULE, every_rule),
        dispatcher.set_intercepting(dispatcher.OVERRIDES, overrides),
        dispatcher.set_bypassing(bypass),
    )


def running(call: Call, state: State) -> Running:
    """Run Python with autocast in `state`, under the policy of `call`. The caller's state comes back."""
    return Running(call, [state.installed()])
