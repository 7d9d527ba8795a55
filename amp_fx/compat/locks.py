"""The locks of the whole process. A fork waits for them, since its child has no thread that would let go of one."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")

tracing = threading.RLock()  # held for as long as a tracer is loaded or runs, since tracers change globals
registering = threading.RLock()  # held for a moment, to put on or take off a patch, a wrapper or a kernel

_held: list[Any] = []


class cached_property(functools.cached_property[Value]):  # noqa: TID251
    """Without the lock that Python 3.11 shares among all instances, and for which no fork waits."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()


def _acquire() -> None:
    tracing.acquire()
    dynamos = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    others = [registering] if dynamos is None else [dynamos, registering]
    for lock in others:
        lock.acquire()
    _held[:] = tracing, *others


def _release() -> None:
    while _held:
        _held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
