"""The autocast state of a thread, which PyTorch offers only piece by piece."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from amp_fx.compat import dispatcher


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
            frozenset(filter(torch.is_autocast_enabled, devices)),
            tuple(zip(devices, map(torch.get_autocast_dtype, devices), strict=True)),
            torch.is_autocast_cache_enabled(),
        )

    def install(self, over: "State") -> None:
        """Make this the state of the calling thread, which is now `over`."""
        for device in self.enabled ^ over.enabled:
            torch.set_autocast_enabled(device, device in self.enabled)
        if self.dtypes != over.dtypes:
            for device, dtype in self.dtypes:
                torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.cache)

    @contextlib.contextmanager
    def installed(self, over: "State | None" = None) -> Iterator[None]:
        """A region with this state, for all devices at once. `over` saves reading the current one again."""
        outer = over or State.current()
        self.install(over=outer)
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
            outer.install(over=State.current())

    def dtype(self, device: str) -> torch.dtype:
        """The low precision of `device`, whether or not casting is on."""
        return dict(self.dtypes)[device]

    def enter(
        self, device: str, dtype: torch.dtype | None = None, enabled: bool = True, cache: bool | None = None
    ) -> "State":
        """The state inside a region with these arguments."""
        return State(
            self.enabled | {device} if enabled else self.enabled - {device},
            tuple((each, (dtype or low) if each == device else low) for each, low in self.dtypes),
            self.cache if cache is None else cache,
        )

    def off(self) -> "State":
        """The same, with casting off everywhere."""
        return State(frozenset(), self.dtypes, cache=True)

    def __str__(self) -> str:
        return ", ".join(f"{each} {self.dtype(each)}" for each in sorted(self.enabled)).replace("torch.", "") or "off"


def nesting() -> int:
    """How many autocast blocks are open on this thread."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def set_nesting(depth: int) -> None:
    """Count this many blocks as open."""
    while (now := nesting()) != depth:
        (torch.autocast_increment_nesting if now < depth else torch.autocast_decrement_nesting)()
