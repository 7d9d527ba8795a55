"""Changes what a model's own autocast regions do, on this thread: for a model that is away from its accelerator, and
for a run that must be all in float32.
"""

import contextlib
import dis
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from amp_fx.compat import dispatcher, state
from amp_fx.compat.patching import Patch, patch
from amp_fx.compat.state import State, linked


class _Thread(threading.local):
    accelerator: str | None = None
    ignores_regions = False


_thread = _Thread()
_TORCH = os.path.dirname(torch.__file__) + os.sep  # whose checkpoints restore the CPU's state by name


@contextlib.contextmanager
def as_if_on(accelerator: str) -> Iterator[None]:
    """A block in which the model makes the regions that it would make on `accelerator`."""
    outer, _thread.accelerator = _thread.accelerator, accelerator
    try:
        with regions_as_written(accelerator), _made.applied():
            yield
    finally:
        _thread.accelerator = outer


@contextlib.contextmanager
def of(accelerator: str) -> Iterator[None]:
    """The same, and those regions govern CPU tensors: the two devices have one state, at first the CPU's."""
    outer, before = linked.devices, State.current()
    with as_if_on(accelerator), _entered.applied(), _left.applied(), _custom_cast.applied():
        try:
            linked.devices = frozenset(("cpu", accelerator))
            _follow("cpu")
            yield
        finally:
            linked.devices = outer
            before.install(over=State.current())


@contextlib.contextmanager
def without_regions() -> Iterator[None]:
    """A block in which no region turns casting on."""
    outer, _thread.ignores_regions = _thread.ignores_regions, True
    try:
        with regions_as_written("cuda"), _entered.applied():
            yield
    finally:
        _thread.ignores_regions = outer


def is_active() -> bool:
    """Whether `as_meant` may change anything."""
    return _thread.accelerator is not None


def as_meant(arguments: dict[str, Any], code: CodeType, call: dis.Positions | None) -> dict[str, Any]:
    """The arguments that this `call` of `torch.autocast` would have on the accelerator, or some with the same effect.

    A "cpu" that the model has worked out, as from `x.device.type`, would be the accelerator there. One that the call
    spells is meant for the CPU, whose tensors here only stand for the accelerator's.
    """
    accelerator = _thread.accelerator
    if accelerator is None or arguments["device_type"] != "cpu":
        return arguments
    if code.co_filename.startswith(_TORCH):
        return arguments
    if _constants_in(code, call) & {"cpu", accelerator} != {"cpu"}:
        return arguments | {"device_type": accelerator}
    return (
        {"device_type": accelerator, "enabled": torch.is_autocast_enabled(accelerator)} if linked.devices else arguments
    )


@functools.lru_cache(maxsize=256)
def _constants_in(code: CodeType, call: dis.Positions | None) -> set[object]:
    if call is None or None in call:
        return set()
    start, end = (call.lineno, call.col_offset), (call.end_lineno, call.end_col_offset)
    loads = (
        step
        for step in dis.get_instructions(code)
        if step.opname == "LOAD_CONST" and step.positions and None not in step.positions
    )
    return {step.argval for step in loads if start <= (step.positions.lineno, step.positions.col_offset) < end}  # type: ignore[operator, union-attr]


def _follow(device: str) -> None:
    if _thread.ignores_regions:
        torch.set_autocast_enabled(device, False)
    if device in linked.devices:
        state.set_enabled(device, torch.is_autocast_enabled(device))
        state.set_dtype(device, torch.get_autocast_dtype(device))


def _following(target: str) -> Patch:
    @patch(target)
    def substitute(change: Callable[..., object]) -> Callable[..., object]:
        """A region changes the state of its own device alone."""

        def changed(region: torch.autocast, *exception: object) -> object:
            result = change(region, *exception)
            _follow(region.device)
            return result

        return dispatcher.untraced(changed)

    return substitute


_entered, _left = _following("torch.amp:autocast.__enter__"), _following("torch.amp:autocast.__exit__")


@patch("torch.amp:autocast.__init__")
def _made(initialise: Callable[..., None]) -> Callable[..., None]:
    """Its device is the one that the model is on now."""

    @functools.wraps(initialise)
    def __init__(region: torch.autocast, *args: Any, **kwargs: Any) -> None:
        named = dict(zip(("device_type", "dtype", "enabled", "cache_enabled"), args, strict=False)) | kwargs
        caller = sys._getframe(1)
        call = dis.Positions(*next(itertools.islice(caller.f_code.co_positions(), caller.f_lasti // 2, None)))
        initialise(region, **as_meant(named, caller.f_code, call))

    return dispatcher.untraced(__init__)


@patch("torch.amp.autocast_mode:_cast")
def _custom_cast(cast: Callable[..., object]) -> Callable[..., object]:
    """`custom_fwd` casts only the tensors of the device that it names."""
    return lambda value, device, dtype: cast(value, "cpu" if device in linked.devices else device, dtype)


@contextlib.contextmanager
def regions_as_written(device: str) -> Iterator[None]:
    """Keep `torch.autocast("cuda")` from switching itself off on a host that has no GPU."""
    with contextlib.ExitStack() as patches:
        for found in (
            (_cuda_is_there, _cuda_has_bfloat16) if device == "cuda" and not torch.cuda.is_initialized() else ()
        ):
            patches.enter_context(found.applied())
        yield


@patch("torch.cuda.amp.common:amp_definitely_not_available")
def _cuda_is_there(_original: object) -> Callable[[], bool]:
    """A CUDA region would switch itself off on a host with no GPU."""
    return lambda: False


@patch("torch.cuda:is_bf16_supported")
def _cuda_has_bfloat16(_original: object) -> Callable[..., bool]:
    """A CUDA region in bfloat16 would raise on a host with no GPU."""
    return lambda *args, **kwargs: True
