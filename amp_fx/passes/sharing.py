"""Makes cast nodes, and lets several uses share one wherever every bit stays the same."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, tensors
from amp_fx.passes import marks
from amp_fx.passes.marks import Cast, Conversion, Sharing
from amp_fx.runtime import casts as runtime

# Below this, an autograd function costs more time than the cast that it saves.
_WORTH_SHARING = 2048
_SHORT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", None: "promoted"}


class Form(enum.Enum):
    """What a rewritten graph is for, which limits the nodes that it can use."""

    WHOLE_CALL = enum.auto()  # nothing else in the call uses its weights
    FRAGMENT = enum.auto()  # other graphs or Python in the same call may use the same weights
    METHOD_STEP = enum.auto()  # it is one of many calls in a method or an autocast block, with the same weights
    SYMBOLIC = enum.auto()  # it was traced without inputs, and is the whole call
    COMPILED = enum.auto()  # another compiler takes it next
    EXPORTED = enum.auto()  # aten operators alone, with their values

    __hash__ = object.__hash__  # that of Enum runs Python, at each call of a graph

    @property
    def runs_as_python(self) -> bool:
        """Whether the graph may call the functions of `runtime`."""
        return self not in (Form.COMPILED, Form.EXPORTED)

    @property
    def shares_weights(self) -> bool:
        """Whether the gradients of its weights may also come from elsewhere in the call."""
        return self in (Form.FRAGMENT, Form.METHOD_STEP)


@dataclass
class _Shared:
    node: fx.Node
    storage: int
    is_input: bool
    has_gradient: bool


class Caster:
    """Remembers the casts of one graph until their source is written to."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._weights: dict[tuple[object, torch.dtype], _Shared] = {}
        self._values: dict[tuple[fx.Node, torch.dtype], _Shared] = {}
        self._input_storages: set[int] | None = None

    def cast(self, source: fx.Node, cast: Cast, grad: bool) -> fx.Node:
        """The node for one use of `source`."""
        if cast.sharing is Sharing.NONE:
            return self.convert(source, Conversion(cast.dtype, is_private=True))
        if self._form is Form.EXPORTED and grad:  # any of its inputs may come to require grad
            leaf = _input_behind(source) if cast.is_cached and graphs.value_of(source).dtype == torch.float32 else None
            return self.convert(source, Conversion(cast.dtype)) if leaf is None else self._weight(leaf, cast, grad)
        if cast.sharing in (Sharing.VALUE, Sharing.MEMORY):
            return self._activation(source, cast)
        return self._weight(source, cast, grad)

    def convert(
        self, source: fx.Node, conversion: Conversion, function: Callable[..., Tensor] | None = None
    ) -> fx.Node:
        """A new cast: a plain one, or a call of `function` with the source and the dtype."""
        dtype = conversion.dtype
        assert dtype is not None
        graph, name, value = source.graph, cast_name(source, dtype), graphs.value_of(source)
        if self._form is Form.EXPORTED:
            node = graph.create_node("call_function", graphs.TO_COPY, (source,), {"dtype": dtype}, name=name)
        else:
            node = graph.create_node(
                "call_function" if function else "call_method", function or "to", (source, dtype), name=name
            )
        with tensors.fake_mode_of(value), torch.set_grad_enabled(conversion.is_cached):
            graphs.set_value(node, value.to(dtype), like=source)
        marks.set_conversion(node, conversion)
        return node

    def forget(self, written: list[fx.Node]) -> None:
        """End the sharing for all that is in the same memory as these nodes."""
        if not written:
            return
        storages = set().union(*map(graphs.storages_of, written))
        # Inputs that were apart at capture may overlap in a later call.
        hits_input = any(self._is_input(written[0].graph, storage) for storage in storages)
        self._weights = {key: each for key, each in self._weights.items() if each.storage not in storages}
        self._values = {
            key: each
            for key, each in self._values.items()
            if each.storage not in storages and not (hits_input and each.is_input)
        }

    def forget_weights(self) -> None:
        """End the sharing that stands for autocast's cache."""
        self._weights.clear()

    def _activation(self, source: fx.Node, cast: Cast) -> fx.Node:
        earlier, needs_gradient = self._values.get((source, cast.dtype)), cast.sharing is Sharing.MEMORY
        if earlier is not None and not needs_gradient and not earlier.has_gradient:
            return earlier.node
        if earlier is not None and needs_gradient and self._form.runs_as_python and _is_large(source):
            node = self.convert(source, Conversion(cast.dtype, is_reused=True), runtime.reuse_cast)
            node.update_arg(1, earlier.node)
        else:
            node = self.convert(source, Conversion(cast.dtype))
            self._values[source, cast.dtype] = self._remember(node, source, needs_gradient)
        graphs.value_of(node).requires_grad_(needs_gradient)
        return node

    def _weight(self, source: fx.Node, cast: Cast, grad: bool) -> fx.Node:
        # `w.float()` is another node, but the same weight.
        key = (source.target if source.op == "get_attr" else id(graphs.value_of(source)), cast.dtype)
        earlier, conversion = self._weights.get(key), Conversion(cast.dtype, is_cached=True)
        if not self._form.runs_as_python:
            is_leaf = graphs.value_of(source).is_leaf
            if earlier is None or not is_leaf or (grad and not earlier.has_gradient):
                earlier = self._weights[key] = self._remember(self.convert(source, conversion), source, grad)
            return earlier.node
        is_doubtful = cast.sharing is Sharing.MAYBE_WEIGHT and earlier is not None  # only the call can tell
        if earlier is None:
            earlier = self._weights[key] = self._remember(self.convert(source, conversion), source, grad)
        needs_history = grad and (self._form.shares_weights or not earlier.has_gradient)
        if needs_history or is_doubtful or self._form is Form.METHOD_STEP or cast.sharing is Sharing.TRACKED_WEIGHT:
            graphs.retarget(earlier.node, runtime.cast_weight)
        return self.convert(source, conversion, runtime.cast_weight) if is_doubtful else earlier.node

    def _remember(self, node: fx.Node, source: fx.Node, has_gradient: bool) -> _Shared:
        storage = tensors.storage_id(graphs.value_of(source))
        return _Shared(node, storage, self._is_input(source.graph, storage), has_gradient)

    def _is_input(self, graph: fx.Graph, storage: int) -> bool:
        if self._input_storages is None:
            self._input_storages = set().union(*map(graphs.storages_of, graph.find_nodes(op="placeholder")))
        return storage in self._input_storages


def cast_name(source: fx.Node, dtype: torch.dtype | None) -> str:
    """What to call the node that casts `source`."""
    return f"{source.name.rstrip('_')}_{_SHORT_NAMES.get(dtype, 'cast')}"


def _input_behind(node: fx.Node) -> fx.Node | None:
    """The input of an exported graph that `node` is, seen through calls that return the very same tensor."""
    while marks.operator_name(node) in (*marks.CONVERTERS, "aten.contiguous", "aten.dropout") and node.all_input_nodes:
        if graphs.storages_of(node) != graphs.storages_of(node := node.all_input_nodes[0]):
            return None
    return node if node.op in ("placeholder", "get_attr") else None


def _is_large(source: fx.Node) -> bool:
    size = graphs.value_of(source).numel()
    return not isinstance(size, int) or size >= _WORTH_SHARING
