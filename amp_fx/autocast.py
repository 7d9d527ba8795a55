"""`autocast`: a region that needs no device name."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from amp_fx.compat import dispatcher, tensors, tracers
from amp_fx.runtime import context
from amp_fx.support import devices


@functools.partial(dispatcher.untraced, callees=False)
def autocast(
    device_type: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> Any:
    """A context manager and decorator like `torch.autocast`, for eager code and for transformed models.

    With no `device_type`, it takes the device of the transformed model that is running; else that of a
    decorated function's tensors; else the current accelerator; else the CPU.

    Example:
        >>> with amp_fx.autocast("cpu", torch.bfloat16):
        ...     (torch.ones(2, 2) @ torch.ones(2, 2)).dtype
        torch.bfloat16
    """
    device = _device(device_type)
    if not _has_autocast(device, enabled):
        return _NoRegion()
    if torch.compiler.is_dynamo_compiling():
        return torch.autocast(device, dtype, enabled, cache_enabled)
    return _Region(device, (device_type, dtype, enabled, cache_enabled))


@tracers.constant_when_traced
@dispatcher.untraced
def _device(named: str | torch.device | None) -> str:
    if named is not None:
        return devices.device_type(named, "device_type")
    call = context.active.value
    return devices.infer_device() if call is None else call.rulebook.simulated or call.rulebook.device


@tracers.constant_when_traced
@dispatcher.untraced
def _has_autocast(device: str, enabled: bool) -> bool:
    if enabled and not torch.amp.is_autocast_available(device):
        devices.checked_dtype(device, None, enabled)
    return torch.amp.is_autocast_available(device)


@tracers.constant_when_traced
@dispatcher.untraced
def _is_transformed() -> bool:
    return context.active.value is not None


class _NoRegion(contextlib.nullcontext, contextlib.ContextDecorator):  # type: ignore[type-arg]
    """For a device that has no autocast to disable."""


class _Region(torch.autocast):
    """Infers its device anew each time that it is entered, since it may have been made at import time."""

    def __init__(self, device: str, arguments: tuple[Any, ...]) -> None:
        super().__init__(device, *arguments[1:])
        self._arguments = arguments
        self._entered: list[torch.autocast] = []

    @dispatcher.untraced
    def __enter__(self) -> "_Region":
        self._entered.append(torch.autocast(_device(self._arguments[0]), *self._arguments[1:]))
        self._entered[-1].__enter__()
        return self

    @dispatcher.untraced
    def __exit__(self, *exception: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        named, dtype, enabled, cache_enabled = self._arguments

        @functools.wraps(function)
        def decorated(*args: object, **kwargs: object) -> object:
            device = named
            if device is None and not _is_transformed() and not torch.compiler.is_dynamo_compiling():
                device = devices.infer_device(tensors.tensors_in((args, kwargs)))
            with autocast(device, dtype, enabled, cache_enabled):
                return function(*args, **kwargs)

        return decorated
