"""State that each thread has for itself, and turns that threads take."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")
Kind = TypeVar("Kind", bound=Hashable)


class PerThread(threading.local, Generic[Value]):
    """A variable that is None, except in a thread that is inside `set`."""

    def __init__(self) -> None:
        self.value: Value | None = None  # on the instance, where Dynamo guards it

    @contextlib.contextmanager
    def set(self, value: Value | None) -> Iterator[None]:
        """Give this thread `value`, until the block ends."""
        outer, self.value = self.value, value
        try:
            yield
        finally:
            self.value = outer


class OnePerThread(threading.local, Generic[Value]):
    """What `make` gives, made once for each thread that asks."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self.value = make()


class Turns(Generic[Kind]):
    """Any number of threads can be inside at once, provided that all have come for the same kind of work.

    The block that `setting` gives for that kind lasts from the first entry to the last exit.
    """

    __slots__ = ("_block", "_changed", "_inside", "_kind", "_lock", "_setting", "_waiting")

    def __init__(self, setting: Callable[[Kind], AbstractContextManager[object]]) -> None:
        self._setting, self._lock = setting, threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside: list[int] = []
        self._waiting = 0
        self._kind: Kind
        self._block: AbstractContextManager[object]

    def take(self, kind: Kind, *, wait: bool = True) -> "Turn[Kind]":
        """The block for one kind of work. Any number of threads can use it, any number of times."""
        return Turn(self, kind, wait)


@dataclass(frozen=True, slots=True)
class Turn(Generic[Kind]):
    """Waits for the turn of `kind`, and gives the kind whose turn it is. A thread that is inside never waits."""

    turns: Turns[Kind]
    kind: Kind
    waits: bool

    def __enter__(self) -> Kind:
        turns, thread = self.turns, threading.get_ident()
        with turns._lock:
            while turns._inside and self.waits and turns._kind != self.kind and thread not in turns._inside:
                turns._waiting += 1
                turns._changed.wait()
                turns._waiting -= 1
            if not turns._inside:
                turns._kind, turns._block = self.kind, turns._setting(self.kind)
                turns._block.__enter__()
            turns._inside.append(thread)
            return turns._kind

    def __exit__(self, *exception: object) -> None:
        turns = self.turns
        with turns._lock:
            turns._inside.remove(threading.get_ident())
            if not turns._inside:
                turns._block.__exit__(None, None, None)
                del turns._block  # which may hold much memory
                if turns._waiting:
                    turns._changed.notify_all()
