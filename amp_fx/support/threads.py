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
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._kind: Kind | None = None

    @contextlib.contextmanager
    def take(self, kind: Kind, *, wait: bool = True) -> Iterator[Kind]:
        """Wait for the turn of `kind`, and yield the kind whose turn it is. A thread that is inside never waits."""
        thread = threading.get_ident()
        with self._changed:
            while wait and self._inside and self._kind != kind and thread not in self._inside:
                self._changed.wait()
            current = self._kind = self._kind if self._inside and self._kind is not None else kind
            self._inside.append(thread)
        try:
            yield current
        finally:
            with self._changed:
                self._inside.remove(thread)
                if not self._inside:
                    self._changed.notify_all()
