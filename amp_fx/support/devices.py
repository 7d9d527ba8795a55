"""Devices and the dtypes that they can use, through one path for all of them."""

from collections.abc import Iterable

import torch

from amp_fx.compat import dispatcher
from amp_fx.support.errors import ArgumentError, suggestion

LOW_DTYPES = (torch.float16, torch.bfloat16)
FLOAT8 = torch.float8_e4m3fn
_DTYPE_NAMES = {
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float8_e4m3fn", "float8", "fp8"), FLOAT8),
}


def dtype_name(dtype: torch.dtype) -> str:
    """`float16` for `torch.float16`."""
    return str(dtype).removeprefix("torch.")


def parsed_dtype(given: object, allowed: tuple[torch.dtype, ...] = (*LOW_DTYPES, FLOAT8)) -> torch.dtype:
    """One of the `allowed` dtypes, given as itself or by a name such as `bf16`."""
    name = str(given).strip().lower().removeprefix("torch.")
    if (dtype := _DTYPE_NAMES.get(name)) is None or dtype not in allowed:
        hint = "" if isinstance(given, torch.dtype) or dtype else suggestion(name, _DTYPE_NAMES)
        raise ArgumentError(
            f"The dtype {given!r} cannot be used here.{hint} Use {' or '.join(map(dtype_name, allowed))}."
        )
    return dtype


def size_name(count: int) -> str:
    """A number of bytes, for people."""
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"


def device_type(device: object, argument: str = "device") -> str:
    """`cuda` for `"cuda:1"` or `torch.device("cuda")`."""
    if isinstance(device, torch.device):
        return device.type
    if not isinstance(device, str):
        raise ArgumentError(f"{argument} must be a string such as 'cuda', or a torch.device; got {device!r}.")
    try:
        return torch.device(device).type
    except RuntimeError:
        hint = suggestion(device.lower().replace("gpu", "cuda"), dispatcher.autocast_devices())
        raise ArgumentError(f"{argument}={device!r} is not a device name.{hint}") from None


def infer_device(tensors: Iterable[torch.Tensor] = ()) -> str:
    """Where `tensors` are, by preference not the CPU; else the current accelerator; else the CPU."""
    found = {tensor.device.type for tensor in tensors} - {"meta"}
    accelerators = sorted(found - {"cpu"})
    if len(accelerators) > 1:
        raise ArgumentError(f"The tensors are on {' and '.join(accelerators)}. Pass device= to choose one.")
    if found:
        return accelerators[0] if accelerators else "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def are_away(tensors: Iterable[torch.Tensor], device: str) -> bool:
    """Whether there are any, and all are on the CPU or on `meta` while `device` is another."""
    found = False
    for tensor in tensors:
        if (place := tensor.device.type) == device or place not in ("cpu", "meta"):
            return False
        found = True
    return found and torch.amp.is_autocast_available(device)


def supported_dtypes(device: str) -> tuple[torch.dtype, ...]:
    """The dtypes that autocast can use on `device`."""
    if device == dispatcher.custom_backend():
        ask = getattr(getattr(torch, device, None), "get_amp_supported_dtype", None)
        if ask is None:
            raise ArgumentError(
                f"device={device!r} is a custom backend whose module has no get_amp_supported_dtype(). "
                "Register a module that has this function for the backend."
            )
        return tuple(ask())
    if device == "cuda" and torch.cuda.is_initialized() and not torch.cuda.is_bf16_supported():  # which would start it
        return (torch.float16,)
    return LOW_DTYPES


def region_takes_effect(device: str, dtype: torch.dtype) -> bool:
    """Whether `torch.autocast` stays enabled with this dtype. CUDA's accepts any."""
    return device == "cuda" or dtype in supported_dtypes(device)


def checked_dtype(device: str, dtype: object, enabled: bool) -> torch.dtype:
    """The low precision to use, after checking that `device` can autocast to it."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ArgumentError(f"dtype must be a floating dtype such as torch.float16; got {dtype!r}.")
    if not torch.amp.is_autocast_available(device):
        if enabled:
            devices = ", ".join(dispatcher.autocast_devices())
            raise ArgumentError(f"device={device!r} has no autocast. Those that do: {devices}.")
        return dtype or torch.float32
    dtype = dtype or torch.get_autocast_dtype(device)
    if enabled and dtype not in (usable := supported_dtypes(device)):
        hint = " float8 is for single layers: see Policy.override(..., dtype=) and tune(..., dtypes=)." * (
            dtype == FLOAT8
        )
        raise ArgumentError(f"dtype={dtype} cannot be used on {device}. Use {' or '.join(map(str, usable))}.{hint}")
    return dtype
