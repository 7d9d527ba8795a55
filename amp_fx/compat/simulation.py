"""Lets the CPU stand for an accelerator: a model's autocast regions for that device then govern CPU tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp_fx.compat import dispatcher, state
from amp_fx.compat.patching import Patch, patch
from amp_fx.compat.state import State, linked


@contextlib.contextmanager
def of(accelerator: str) -> Iterator[None]:
    """A block in which this thread has one autocast state for `accelerator` and the CPU, at first the CPU's."""
    outer, before = linked.devices, State.current()
    with contextlib.ExitStack() as patches:
        patches.enter_context(regions_as_written(accelerator))
        for found in (_made, _entered, _left, _custom_cast):
            patches.enter_context(found.applied())
        try:
            linked.devices = frozenset(("cpu", accelerator))
            _follow("cpu")
            yield
        finally:
            linked.devices = outer
            before.install(over=State.current())


def _follow(device: str) -> None:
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
    """A region for `x.device.type` would be the accelerator's there, and one that spells "cpu" would do nothing."""

    @functools.wraps(initialise)
    def __init__(region: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "cpu" and linked.devices:
            (accelerator,) = linked.devices - {"cpu"}
            if _is_spelt_by_caller(device_type, accelerator):
                args, kwargs = (), {"enabled": torch.is_autocast_enabled(accelerator)}
            device_type = accelerator
        initialise(region, device_type, *args, **kwargs)

    return dispatcher.untraced(__init__)


def _is_spelt_by_caller(name: str, accelerator: str) -> bool:
    """Code that spells both is choosing between them."""
    caller = sys._getframe(2)
    is_the_models = caller.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "amp_fx")
    constants = caller.f_code.co_consts
    return is_the_models and any(constant is name for constant in constants) and accelerator not in constants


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
