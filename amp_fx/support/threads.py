"""State that each thread has for itself, and turns that threads take."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")
Kind = TypeVar("Kind", bound=Hashable)


class PerThread(threading.local, Generic[Value]):
    """A variable that is None, except in a thread that is inside `set`."""

    value: Value | None = None

    @contextlib.contextmanager
    def set(self, value: Value | None) -> Iterator[None]:
        """Give this thread `value`, until the block ends."""
        outer, self.value = self.value, value
        try:
            yield
        finally:
            self.value = outer


class Turns(Generic[Kind]):
    """Any number of threads can be inside at once, provided that all have come for the same kind of work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside: list[int] = []
        self._kind: Kind | None = None
        self._waiting = 0

    def enter(self, kind: Kind, *, wait: bool = True) -> Kind:
        """Wait for the turn of `kind`, and return the kind whose turn it is. A thread that is inside never waits."""
        thread = threading.get_ident()
        with self._lock:
            while wait and self._inside and self._kind != kind and thread not in self._inside:
                self._waiting += 1
                self._changed.wait()
                self._waiting -= 1
            current = self._kind = self._kind if self._inside and self._kind is not None else kind
            self._inside.append(thread)
        return current

    def leave(self) -> None:
        """End this thread's turn."""
        with self._lock:
            self._inside.remove(threading.get_ident())
            if self._waiting and not self._inside:
                self._changed.notify_all()

    @contextlib.contextmanager
    def take(self, kind: Kind, *, wait: bool = True) -> Iterator[Kind]:
        """`enter` and `leave`, as a block."""
        current = self.enter(kind, wait=wait)
        try:
            yield current
        finally:
            self.leave()
