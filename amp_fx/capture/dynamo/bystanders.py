"""Keeps a capture from reaching the rest of the process: other threads, and the handlers of signals."""

import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from amp_fx.capture.dynamo import interrupts
from amp_fx.capture.dynamo.tracing import Original, Tracing, around
from amp_fx.compat import dispatcher, patching
from amp_fx.support.threads import PerThread

# The instruction at which Dynamo has last called back about a new frame.
_called_back_at: PerThread[tuple[int, int]] = PerThread()


@around("torch.random:set_rng_state", "torch.cuda:set_rng_state")
def _leave_generators(tracing: Tracing, restore: Original, *args: object, **kwargs: object) -> None:
    """Tracing draws nothing, so to put a generator back would only make other threads draw their numbers twice."""
    if tracing.has_backend or not tracing.is_on_this_thread:
        restore(*args, **kwargs)


@around(
    "torch.cuda:get_rng_state",
    "torch.utils._triton:has_triton",
    "torch.utils._triton:_device_supports_tma|",
    "torch._dynamo.utils:has_triton|",
)
def _leave_cuda_unstarted(tracing: Tracing, ask: Original, *args: object, **kwargs: object) -> object:
    """These questions would start CUDA, after which no process can be forked to use it."""
    return None if _spares_cuda(tracing) else ask(*args, **kwargs)


@around("torch._dynamo.variables.streams:SymbolicStreamState.__init__|")
def _without_streams(tracing: Tracing, initialise: Original, streams: object) -> None:
    """So would a look at the current stream."""
    with patching.Replaced(torch.accelerator, "is_available", lambda ask: lambda: not _spares_cuda(tracing) and ask()):
        initialise(streams)


def _spares_cuda(tracing: Tracing) -> bool:
    is_idle = torch.backends.cuda.is_built() and not torch.cuda.is_initialized()
    return is_idle and tracing.is_on_this_thread and not tracing.has_backend


def note_callback(caller: types.FrameType) -> None:
    """Dynamo has called back about a frame that `caller` starts."""
    _called_back_at.value = id(caller), caller.f_lasti


@patching.patch("random:setstate")
def python_generator_left(restore: Callable[[object], None]) -> Callable[[object], None]:
    """Dynamo puts Python's generator back too: as tracing ends, or from C++, as soon as its callback has returned."""

    @dispatcher.untraced
    def setstate(state: object) -> None:
        caller, noted = sys._getframe(1), _called_back_at.value
        _called_back_at.value = None
        if noted != (id(caller), caller.f_lasti) and caller.f_globals.get("__name__") != "torch._dynamo.convert_frame":
            restore(state)

    return setstate


@around("torch.compiler:_compile_session_context|")
def _not_compiling(tracing: Tracing, enter: Original) -> contextlib.AbstractContextManager[object]:
    """`is_compiling()` would be true in every thread, where libraries would take other paths."""
    return enter() if tracing.has_backend else contextlib.nullcontext()


@around("torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root")
def _add_python_guard(tracing: Tracing, add: Original, builder: Any, *args: object, **kwargs: object) -> None:
    """Each guard that runs Python would swallow an interrupt."""
    root = builder.guard_manager.root

    def adder(name: str) -> Callable[..., None]:
        return lambda check, *rest: getattr(root, name)(interrupts.shielded(check), *rest)

    shielding = types.SimpleNamespace(
        **{name: adder(name) for name in ("add_lambda_guard", "add_epilogue_lambda_guard")}
    )
    with patching.Replaced(builder.guard_manager, "root", lambda _: shielding):
        add(builder, *args, **kwargs)


@around("torch._dynamo.guards:GuardBuilder.AUTOGRAD_SAVED_TENSORS_HOOKS")
def _guard_saved_tensor_hooks(tracing: Tracing, add: Original, *args: object) -> None:
    """This one runs Python too. Only a compiler puts those hooks into a graph."""
    if tracing.has_backend:
        add(*args)
