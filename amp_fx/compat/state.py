"""The autocast state of a thread, which PyTorch offers only piece by piece."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import Any

import torch

from amp_fx.compat import dispatcher, tensors

SOURCE_OF_ANY_AUTOCAST = "torch._C._is_any_autocast_enabled()"  # for the CPU or CUDA, among others

clear_cache = torch.clear_autocast_cache  # the original, whatever is patched


class _Linked(threading.local):
    devices: frozenset[str] = frozenset()


linked = _Linked()  # while the CPU simulates an accelerator, the two have one state


def _with_linked(device: str) -> frozenset[str]:
    return linked.devices if device in linked.devices else frozenset((device,))


def set_enabled(device: str, enabled: bool) -> None:
    """Switch casting on or off, and change nothing else."""
    for name in _with_linked(device):
        torch.set_autocast_enabled(name, enabled)


def set_dtype(device: str, dtype: torch.dtype) -> None:
    """Choose the low precision, and change nothing else."""
    for name in _with_linked(device):
        torch.set_autocast_dtype(name, dtype)


@dataclass(frozen=True)
class State:
    """The autocast state of a thread: where casting is on, to what, and whether weights are cached."""

    enabled: frozenset[str]
    dtypes: tuple[tuple[str, torch.dtype], ...]
    cache: bool

    @staticmethod
    def current() -> "State":
        """The state of the calling thread."""
        devices = dispatcher.autocast_devices()
        return State(
            dispatcher.autocasting_devices(),
            tuple(zip(devices, map(torch.get_autocast_dtype, devices), strict=True)),
            torch.is_autocast_cache_enabled(),
        )

    def install(self, over: "State") -> None:
        """Make this the state of the calling thread, which is now `over`."""
        _switch(over.enabled, self.enabled)
        if self.dtypes != over.dtypes:
            for device, dtype in self.dtypes:
                torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.cache)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A region with this state, for all devices at once."""
        outer = State.current()
        self.install(over=outer)
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            if torch.autocast_decrement_nesting() == 0:
                clear_cache()
            outer.install(over=State.current())

    def dtype(self, device: str) -> torch.dtype:
        """The low precision of `device`, whether or not casting is on."""
        return dict(self.dtypes)[device]

    def enter(
        self, device: str, dtype: torch.dtype | None = None, enabled: bool = True, cache: bool | None = None
    ) -> "State":
        """The state inside a region with these arguments."""
        devices = _with_linked(device)
        return State(
            self.enabled | devices if enabled else self.enabled - devices,
            tuple((name, (dtype or low) if name in devices else low) for name, low in self.dtypes),
            self.cache if cache is None else cache,
        )

    def off(self) -> "State":
        """The same, with casting off everywhere."""
        return State(frozenset(), self.dtypes, cache=True)

    def __str__(self) -> str:
        others = self.enabled - {"cpu"}
        named = others if self.dtype("cpu") in map(self.dtype, others) else self.enabled  # the CPU may only simulate
        described = ", ".join(f"{device} {self.dtype(device)}" for device in sorted(named))
        return described.replace("torch.", "") or "off"


class Block:
    """`torch.autocast` for one device, with casting off for all others. If `enabled` is None, it changes nothing."""

    __slots__ = ("_device", "_dtype", "_enabled", "_is_apart", "_outer")

    def __init__(self, device: str, dtype: torch.dtype, enabled: bool | None) -> None:
        self._device, self._dtype, self._enabled = device, dtype, enabled

    def __enter__(self) -> None:
        device, on, low = self._device, dispatcher.autocasting_devices(), torch.get_autocast_dtype(self._device)
        self._outer = on, low, torch.is_autocast_cache_enabled()
        is_nested = torch.autocast_increment_nesting() > 1
        self._is_apart = is_nested and self._enabled is not None and low != self._dtype
        if self._enabled is not None:
            _switch(on, _with_linked(device) if self._enabled else set())
            set_dtype(device, self._dtype)
            torch.set_autocast_cache_enabled(True)
        if self._is_apart:  # the cache does not tell dtypes apart
            clear_cache()

    def __exit__(self, *exception: object) -> None:
        on, low, cache = self._outer
        if torch.autocast_decrement_nesting() == 0 or self._is_apart:
            clear_cache()
        _switch(dispatcher.autocasting_devices(), on)
        set_dtype(self._device, low)
        torch.set_autocast_cache_enabled(cache)


def _switch(now: Set[str], wanted: Set[str]) -> None:
    for device in now ^ wanted:
        torch.set_autocast_enabled(device, device in wanted)


def cache_entry() -> Callable[[], object] | None:
    """A weak reference to a new entry of autocast's cache, which dies when that is cleared."""
    if not (nesting() and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return None
    with tensors.no_modes():
        entry = dispatcher.cached_cast(torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True))
    return tensors.weak_memory(entry)


@functools.cache
def _anchor() -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


def beside_cache() -> dict[object, Any]:
    """A dictionary that is emptied with autocast's cache, since it hangs on an entry of that."""
    with tensors.no_modes():
        return vars(dispatcher.cached_cast(_anchor())).setdefault("amp_fx_beside", {})


def nesting() -> int:
    """How many autocast blocks are open on this thread."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def set_nesting(depth: int) -> None:
    """Count this many blocks as open."""
    while (now := nesting()) != depth:
        (torch.autocast_increment_nesting if now < depth else torch.autocast_decrement_nesting)()
