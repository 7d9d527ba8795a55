"""Symbolic tracing, which gives a graph before any input has been seen.

Nothing guards such a graph, so it runs only if the user edits it. Where a symbolic trace would
quietly differ from the model (hooks, custom backwards, constants drawn at random), this one refuses.
"""

import inspect
import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import fx, nn

from amp_fx.compat import dispatcher, graphs, modules, tracers
from amp_fx.compat.state import State
from amp_fx.passes.lower import Lowered, Target, Traced, lower
from amp_fx.passes.regions import CallSite
from amp_fx.passes.sharing import Form, cast_name
from amp_fx.passes.standalone import HOLDER
from amp_fx.runtime import casts, context, regions
from amp_fx.runtime.weights import Weight
from amp_fx.support import copies, randomness, snapshots, source
from amp_fx.support.devices import LOW_DTYPES
from amp_fx.support.reach import Reach
from amp_fx.support.snapshots import Snapshot


class _Proxy(fx.Proxy):
    """Keeps in-place operators in place: `low += wide` stays low, where `low + wide` would not."""

    def __setitem__(self, key: object, value: object) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})


def _in_place(function: Callable[..., object]) -> Callable[..., object]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    """Compares the thread's real state at each node with that at the last, and records the difference."""

    proxy_buffer_attributes = True

    def __init__(self, required: list[str], call: Callable[..., object]) -> None:
        super().__init__()
        self.holder = nn.Module()
        self._required, self._call = required, call
        self._thread = threading.get_ident()  # FX patches `nn.Module` for all threads
        self._start = self._state = State.current()
        self._open: list[fx.Node] = []
        self._outer_grad: fx.Node | None = None

    def create_args_for_root(self, root_fn: object, is_module: bool, concrete_args: object = None) -> Any:
        # Optional arguments keep their defaults, so that `if mask is None` takes the right side.
        return self._call, [self.create_proxy("placeholder", name, (), {}) for name in self._required]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        """Layers are traced through, to show the casts of their weights. Norms check their input's rank."""
        return modules.is_batch_norm(module) and not modules.has_hooks(module)

    def call_module(self, module: nn.Module, forward: Callable[..., object], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        if modules.has_hooks(module):
            raise NotImplementedError(f"a {type(module).__name__} has hooks")
        return super().call_module(module, forward, args, kwargs)

    def getattr(self, name: str, value: object, cache: dict[str, Any]) -> object:
        if threading.get_ident() != self._thread:
            return value
        found, call = super().getattr(name, value, cache), context.current()
        is_narrow = isinstance(value, nn.Parameter) and value.dtype in LOW_DTYPES
        return casts.widened(found, call.rulebook.device) if is_narrow and call.rulebook.widens(call.scope) else found

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value not in self.tensor_attrs:
            known = next((name for name, each in self.root.named_parameters() if each is value), None)
            name = f"tensor{len(list(self.holder.buffers()))}"
            if known is None:
                self.holder.register_buffer(name, value)
            return self.create_node("get_attr", known or f"{HOLDER}.{name}", (), {})
        return super().create_arg(value)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> fx.Node:
        if kind not in ("placeholder", "get_attr"):
            self._record_state()
        target = graphs.safe_path(target) if kind in ("get_attr", "call_module") else target
        node = super().create_node(kind, target, args, kwargs, *rest, **options)
        node.meta["stack_trace"] = source.stack_inside(trace)
        node.meta["custom"] = graphs.annotations() | regions.annotations(context.current().scope)
        return node

    def _record_state(self) -> None:
        if torch.is_inference_mode_enabled():
            raise NotImplementedError("it enters inference_mode")
        if (state := State.current()) != self._state:
            while self._open:
                self.graph.call_function(graphs.EXIT_AUTOCAST, (self._open.pop(),))
            for device in dispatcher.autocast_devices():
                arguments = (device, state.dtype(device), device in state.enabled, state.cache)
                if self._start.enter(*arguments) != self._start and device in state.enabled | self._start.enabled:
                    self._open.append(self.graph.call_function(graphs.ENTER_AUTOCAST, arguments))
            self._state = state
        if torch.is_grad_enabled() and self._outer_grad is not None:
            self.graph.call_function(graphs.SET_GRAD_ENABLED, (self._outer_grad,))
            self._outer_grad = None
        elif not torch.is_grad_enabled() and self._outer_grad is None:
            self._outer_grad = self.graph.call_function(torch.is_grad_enabled)
            self.graph.call_function(graphs.SET_GRAD_ENABLED, (False,))


def scratch_copy(model: nn.Module) -> nn.Module:
    """A copy to trace. Its parameters and buffers are never read, but its other tensors are really used."""
    copy = copies.copy_model(model, share_memory=True)
    for module in copy.modules():
        vars(module).update(
            {key: value.clone() for key, value in vars(module).items() if isinstance(value, torch.Tensor)}
        )
    return copy


def trace(
    model: nn.Module,
    target: Callable[..., object],
    signature: inspect.Signature,
    weights: Mapping[str, Weight],
    widens: bool,
    stored_on: str | None,
) -> tuple[Lowered, nn.Module]:
    """The graph of `target` and its constants, from a scratch copy in a running call. `widens` is for its outputs."""
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [parameter for parameter in signature.parameters.values() if parameter.default is parameter.empty]
    names = [parameter.name for parameter in required if parameter.kind in positional]
    if not names or modules.has_hooks(model):
        raise NotImplementedError("it has hooks" if names else "all its arguments are optional")
    tracer = _Tracer(names, model.forward if target is model else target)
    site, rulebook = CallSite(State.current(), grad=True), context.current().rulebook
    with randomness.private() as generator, Snapshot(Reach({"model": model, "torch": generator})) as before:
        with torch.inference_mode(False), torch.enable_grad(), tracers.watching_autograd_functions(_refuse):
            graph = tracer.trace(model)
        if before.written_tensors():
            raise NotImplementedError("it writes to a tensor that is no buffer")
        for change in before.changes():
            if change.place.is_generator:
                raise NotImplementedError("it draws random numbers that a trace would fix")
            if any(isinstance(part, fx.Proxy) for part in snapshots.parts_of(change.new)):
                raise NotImplementedError(f"it stores a result in {change.name}")
    tracers.forget_tracer(graph)
    output = graph.output_node()

    def widened(node: fx.Node) -> fx.Node:
        name = cast_name(node, torch.float32)
        return graph.create_node("call_function", casts.cast, (node, torch.float32, rulebook.device), name=name)

    if widens:
        with graph.inserting_before(output):
            output.args = fx.map_arg(output.args, widened)
    stored = {node: weights[str(node.target)] for node in graph.find_nodes(op="get_attr") if node.target in weights}
    return lower(Traced(graph, model, site), rulebook, Target(Form.SYMBOLIC, stored, stored_on)), tracer.holder


def _refuse(function: type) -> NoReturn:
    raise NotImplementedError(f"it calls the autograd function {function.__name__}")
