"""`torch.export`, while it traces. `programs` is for what it makes."""

import contextlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import fx
from torch.export import ExportedProgram

from amp_fx.compat import graphs, patching, sizes, tensors, tracers
from amp_fx.compat.patching import patch

_INFERENCE = "a block under inference_mode"
_ABOUT_HISTORY = [getattr(torch.Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")]
_ABOUT_LAYOUT = [getattr(torch.Tensor, name) for name in ("is_contiguous", "stride", "dim_order")]
_PASSING_ON = ("__bool__", "__torch_function__", "handle_torch_function")


class Tracer(Protocol):
    """What we use of the tracer of `torch.export`."""

    graph: fx.Graph
    root: torch.nn.Module
    tensor_tracker: Any


def is_tracing() -> bool:
    """Whether `torch.export` is running this thread's code."""
    is_here = torch._C._dispatch_tls_is_dispatch_key_included  # the modes themselves are global
    has_mode = torch._ops._get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY) is not None
    return has_mode and is_here(torch._C.DispatchKey.PreDispatch)


def tracer() -> Tracer:
    """The tracer, while it `is_tracing`."""
    return torch._ops._get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY).tracer


def on_each_node(tracer: Tracer, visit: Callable[[fx.Node], None]) -> contextlib.AbstractContextManager[None]:
    """Show `visit` each node that `tracer` makes."""
    create = tracer.create_node  # type: ignore[attr-defined]

    def create_node(*args: object, **kwargs: object) -> fx.Node:
        visit(node := create(*args, **kwargs))
        return node

    return patching.Replaced(tracer, "create_node", lambda _: create_node)


@dataclass
class Gradients:
    """What the traced code asks of autograd, and the tracer does not record."""

    lost: list[str] = field(default_factory=list)  # in words
    is_asked_about: bool = False  # the model has looked at whether a tensor has a history
    outside: dict[int, torch.Tensor] = field(default_factory=dict)  # tensors that the tracer detaches, by id

    def attached(self, constant: torch.Tensor) -> torch.Tensor:
        """The tensor that the tracer made `constant` from."""
        same = (
            tensor for tensor in self.outside.values() if tensor.dtype == constant.dtype and tensor.is_set_to(constant)
        )
        return next(same, constant)


@contextlib.contextmanager
def watching_gradients() -> Iterator[Gradients]:
    """Fill in `Gradients` while a model is traced."""
    seen = Gradients()

    def note(what: str) -> None:
        if torch.is_grad_enabled() and what not in seen.lost:
            seen.lost.append(what)

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
            if not torch.compiler.is_dynamo_compiling():  # as it is for the branches of `cond`
                if function is torch.Tensor.register_hook:
                    note("a gradient hook")
                elif function in _ABOUT_HISTORY:
                    seen.is_asked_about |= _is_called_by_model(sys._getframe(1))
                elif function == torch.Tensor.data.__set__ and is_tracing():  # type: ignore[attr-defined]
                    raise NotImplementedError("it assigns to `.data`, which a graph would not do")
                elif torch.is_inference_mode_enabled() and _INFERENCE not in seen.lost:
                    seen.lost.append(_INFERENCE)
                given = tensors.tensors_in((args, kwargs)) if is_tracing() else ()
                seen.outside |= {
                    id(tensor): tensor for tensor in given if tensor.requires_grad and not tensors.is_fake(tensor)
                }
            return function(*args, **kwargs or {})

    def applied(function: type) -> None:
        is_hook = function is torch.nn.modules._functions.BackwardHookFunction
        if function.__name__.startswith("GeneratedBackwardFor_"):  # a custom operator's, which the graph calls too
            return
        note("a backward hook" if is_hook else f"the custom backward of {function.__name__}")

    with tracers.watching_autograd_functions(applied), Watcher():
        yield seen


@contextlib.contextmanager
def watching_layouts(asked: set[object]) -> Iterator[None]:
    """Note each method by which the model asks for strides, and record `contiguous` even where it has nothing to do."""

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
            if not torch.compiler.is_dynamo_compiling() and is_tracing():
                if function is torch.Tensor.contiguous:
                    function = torch.ops.aten.contiguous.default
                elif function in _ABOUT_LAYOUT and _is_called_by_model(sys._getframe(1)):
                    asked.add(function)
            return function(*args, **kwargs or {})

    with Watcher():
        yield


@contextlib.contextmanager
def watching_conditions() -> Iterator[list[tuple[torch.SymBool, bool]]]:
    """Each condition on sizes that the model's own code tests, with its outcome. Not all leave a guard behind."""
    found: list[tuple[torch.SymBool, bool]] = []
    with _tested.applied(found):
        yield found


@patch("torch:SymBool.__bool__")
def _tested(test: Callable[[torch.SymBool], bool], found: list[tuple[torch.SymBool, bool]]) -> object:
    """The tracer takes each size to be at least 2, and does not note what it has concluded from that."""

    def noted(condition: torch.SymBool) -> bool:
        if not (is_tracing() and _is_called_by_model(sys._getframe(1), or_layer=True)):
            return test(condition)
        found.append((condition, outcome := sizes.tested_by_model(condition, test)))
        return outcome

    return noted


def _is_called_by_model(frame: types.FrameType | None, *, or_layer: bool = False) -> bool:
    while frame is not None and frame.f_code.co_name in _PASSING_ON:
        frame = frame.f_back
    module = "torch" if frame is None else frame.f_globals.get("__name__", "")
    return module.partition(".")[0] not in ("torch", "amp_fx") or (or_layer and module.startswith("torch.nn."))


def is_caller() -> bool:
    """Whether `torch.export` is among this thread's callers, before, during or after its tracing."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "torch.export._trace" for frame, _ in frames)


@contextlib.contextmanager
def onednn(enabled: bool) -> Iterator[None]:
    """Export switches oneDNN off while it traces, so `nn.LSTM` would meet other rules than in a real run."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(enabled)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def follow_replacements(tracer: Tracer) -> None:
    """Point the tensors that `tracer` tracks at the nodes that now compute them."""
    for tracked in list(tracer.tensor_tracker.values()):
        while isinstance(successor := graphs.replacement_of(tracked.proxy.node), fx.Node):
            tracked.proxy.node = successor


def graph_that_calls(module: fx.GraphModule) -> fx.Graph:
    """A graph for `torch.export`, which interprets a GraphModule's graph and never calls the module.

    It passes keyword arguments by position, so their names have to be read from its frame.
    """

    def call_module(values: list[Any]) -> Any:
        frames = (frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe()))
        names = list(next(frame["kwargs"] for frame in frames if frame.get("mod") is module and "kwargs" in frame))
        count = len(values) - len(names)
        return module(*values[:count], **dict(zip(names, values[count:], strict=True)))

    graph = fx.Graph()
    graph.output(graph.call_function(call_module, (graph.placeholder("*values"),)))
    return graph


def node_of(tracer: Tracer, tensor: torch.Tensor) -> fx.Node | None:
    """The node that stands for `tensor` in the graph that is being recorded."""
    return tracer.tensor_tracker[tensor].proxy.node if tensor in tracer.tensor_tracker else None


def on_tracing_path() -> contextlib.AbstractContextManager[None]:
    """Let a real call take the path that a model takes while it is exported."""
    return _is_compiling.applied()


@patch("torch.compiler:_is_compiling_flag")
def _is_compiling(_original: bool) -> bool:
    """An exported graph is compared with the path that it took."""
    return True


def export(
    module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object], shapes: Any
) -> ExportedProgram:
    """`torch.export.export`, with less effect on other threads. Buffers that are assigned to are left to the caller."""
    parameters = inspect.signature(module.forward).parameters.values()
    rest = next((found.name for found in parameters if found.kind is found.VAR_KEYWORD), None)
    with _same_onednn.applied(), _no_buffer_hook.applied(), _keywords_once.applied(None if rest in kwargs else rest):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    # Its conditions would look for arguments in `**kwargs`, whereas the program's module names each one.
    program._guards_code[:] = [code.replace(f"L[{rest!r}][", "L[") for code in program._guards_code]
    return program


@patch("torch.export._trace:make_constraints")
def _keywords_once(original: Callable[..., object], rest: str | None) -> object:
    """Older versions list what `**rest` takes both there and by name, and then find no shapes for it."""

    def constrain(mode: object, graph: object, named: dict[str, object], shapes: Any, lifted: int) -> object:
        if rest in named and isinstance(shapes, dict) and rest in shapes:
            given = shapes | shapes[rest]
            named = {name: value for name, value in named.items() if name != rest}
            shapes = {name: given[name] for name in named}
        return original(mode, graph, named, shapes, lifted)

    return constrain


@patch("torch.export._trace:_ignore_backend_decomps|")
def _same_onednn(_original: object) -> object:
    """oneDNN would be off in all threads, whose kernels would then round otherwise."""
    return _without_other_backends


@contextlib.contextmanager
def _without_other_backends() -> Iterator[None]:
    """To choose one of their kernels, a convolution would put conditions on the sizes."""
    cudnn = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)


@patch("torch.export._trace:register_buffer_assignment_hook|")
def _no_buffer_hook(_original: object) -> object:
    """It sees only the buffers of the root, and fails on one that is new."""
    return lambda *args: types.SimpleNamespace(remove=lambda: None)
