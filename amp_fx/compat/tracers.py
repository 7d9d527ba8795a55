"""Dynamo, `make_fx` and the symbolic tracer, from the outside. Nothing here loads Dynamo until it is needed."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx.compat import dispatcher, switches
from amp_fx.compat.dispatcher import Function
from amp_fx.compat.patching import patch

_watchers: dict[int, list[Callable[[type], None]]] = {}  # by thread


def trace_aten(function: Callable[..., Any], inputs: Sequence[Any]) -> fx.GraphModule:
    """The aten operators that `function` calls on fake `inputs`, with composite ones left whole."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, pre_dispatch=True)(*inputs)


def traced_below_autocast() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording, both of which see casts as operators."""
    return torch._C._is_tracing() or (torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None)


@contextlib.contextmanager
def watching_autograd_functions(seen: Callable[[type], None]) -> Iterator[None]:
    """Tell `seen` of each autograd function that this thread applies."""
    watchers = _watchers.setdefault(threading.get_ident(), [])
    watchers.append(seen)
    try:
        with _watched_apply.applied():
            yield
    finally:
        watchers.pop()


@patch("torch.autograd.function:Function.apply")
def _watched_apply(original: Any) -> object:
    """Tracers other than Dynamo drop a custom backward without a word."""

    def apply(function: type, *args: object, **kwargs: object) -> object:
        for watcher in _watchers.get(threading.get_ident(), ()):
            watcher(function)
        return original.__get__(None, function)(*args, **kwargs)

    return classmethod(apply)


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without loading Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


running_compiler: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback  # ours or the user's


def users_compiler() -> Any:
    """The callback of the user's `torch.compile`, if one is running. Only for frames that it skips."""
    callback = running_compiler()
    return callback if callback and not hasattr(callback, "is_amp_fx") else None


dispatcher.untraced(users_compiler, callees=False)


def backend_of(callback: Any) -> tuple[Any, bool]:
    """The backend of a running `torch.compile`, and whether that has `fullgraph=True`."""
    fullgraph = False
    while hasattr(callback, "_torchdynamo_orig_backend"):
        fullgraph |= getattr(callback, "_one_graph", False)
        callback = callback._torchdynamo_orig_backend
    return callback, fullgraph


def is_dynamo_asking() -> bool:
    """Whether the caller was called by Dynamo itself, as it looks into an object that it traces."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("torch._dynamo.variables.")


def may_capture() -> bool:
    """False where `torch.compiler.set_stance` forbids new graphs, and while a CUDA graph records."""
    stance = torch._dynamo.eval_frame._stance.stance
    return stance not in ("force_eager", "eager_on_recompile", "fail_on_recompile") and not switches.is_recording()


def forget_tracer(graph: fx.Graph) -> None:
    """Otherwise a pickled module of this graph would be traced again by the same class when it is loaded."""
    graph._tracer_cls = None


def compiler_for(*args: Any, **kwargs: Any) -> Any:
    """What `users_compiler` gives inside a `torch.compile` with these arguments."""
    return torch.compile(torch.nn.Identity(), *args, **kwargs).dynamo_ctx.callback  # type: ignore[attr-defined]


def break_here(reason: str) -> None:
    """End the graph that Dynamo is tracing."""
    torch._dynamo.graph_break(msg=reason)
