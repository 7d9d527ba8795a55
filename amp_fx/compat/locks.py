"""The locks of the whole process. A fork waits for them, since its child has no thread that would let go of one."""

import os
import sys
import threading
from typing import Any

tracing = threading.RLock()  # held for as long as a tracer is loaded or runs, since tracers change globals
registering = threading.RLock()  # held for a moment, to put on or take off a patch, a wrapper or a kernel

_held: list[Any] = []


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
