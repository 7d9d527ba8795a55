"""Makes cast nodes, and lets several uses share one wherever every bit stays the same."""

import enum
from dataclasses import dataclass

import torch
from torch import fx

from amp_fx.compat import graphs, tensors
from amp_fx.passes.decisions import Cast, Sharing
from amp_fx.runtime import casts as runtime

# Below this, an autograd function costs more time than the cast that it saves.
_WORTH_SHARING = 2048


class Form(enum.Enum):
    """What a rewritten graph is for, which limits the nodes that it can use."""

    ALONE = enum.auto()  # it is the whole call
    PART = enum.auto()  # other graphs or Python in the same call may use the same weights
    COMPILED = enum.auto()  # another compiler takes it next
    EXPORTED = enum.auto()  # aten operators alone, with their values

    @property
    def runs_as_python(self) -> bool:
        """Whether the graph may call the functions of `runtime`."""
        return self in (Form.ALONE, Form.PART)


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
        self._weights: dict[tuple[int, torch.dtype], _Shared] = {}
        self._values: dict[tuple[fx.Node, torch.dtype], _Shared] = {}
        self._input_storages: set[int] | None = None

    def cast(self, source: fx.Node, cast: Cast, grad: bool) -> tuple[fx.Node, bool]:
        """The node for one use of `source`, and whether it is that use's alone."""
        if cast.sharing is Sharing.NONE:
            return self.convert(source, cast.dtype), True
        if cast.sharing in (Sharing.VALUE, Sharing.MEMORY):
            return self._activation(source, cast), False
        return self._weight(source, cast, grad), False

    def convert(self, source: fx.Node, dtype: torch.dtype) -> fx.Node:
        """A new, plain cast."""
        graph, name = source.graph, cast_name(source, dtype)
        if self._form is not Form.EXPORTED:
            return graph.create_node("call_method", "to", (source, dtype), name=name)
        node = graph.create_node("call_function", graphs.TO_COPY, (source,), {"dtype": dtype}, name=name)
        with tensors.fake_mode_of(value := graphs.value_of(source)):
            graphs.set_value(node, value.to(dtype), like=source)
        return node

    def forget(self, written: list[fx.Node]) -> None:
        """End the sharing for all that is in the same memory as these nodes."""
        if not written:
            return
        storages = {tensors.storage_id(each) for each in tensors.tensors_in([graphs.value_of(n) for n in written])}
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
            arguments = (source, earlier.node)
            return source.graph.create_node(
                "call_function", runtime.reuse_cast, arguments, name=cast_name(source, cast.dtype)
            )
        node = self.convert(source, cast.dtype)
        self._values[source, cast.dtype] = self._remember(node, source, needs_gradient)
        return node

    def _weight(self, source: fx.Node, cast: Cast, grad: bool) -> fx.Node:
        key = (id(graphs.value_of(source)), cast.dtype)  # `w.float()` is another node, but the same weight
        earlier = self._weights.get(key)
        if not self._form.runs_as_python:
            is_leaf = graphs.value_of(source).is_leaf
            if earlier is None or not is_leaf or (grad and not earlier.has_gradient):
                earlier = self._weights[key] = self._remember(self.convert(source, cast.dtype), source, grad)
            return earlier.node
        first = earlier is None
        if earlier is None:
            earlier = self._weights[key] = self._remember(self.convert(source, cast.dtype), source, grad)
        if (
            (grad and (self._form is Form.PART or not earlier.has_gradient))
            or cast.sharing is Sharing.TRACKED_WEIGHT
            or (cast.sharing is Sharing.MAYBE_WEIGHT and not first)
        ):
            graphs.retarget(earlier.node, runtime.cast_weight)
        if cast.sharing is Sharing.MAYBE_WEIGHT and not first:
            arguments = (source, cast.dtype)
            return source.graph.create_node(
                "call_function", runtime.cast_weight, arguments, name=cast_name(source, cast.dtype)
            )
        return earlier.node

    def _remember(self, node: fx.Node, source: fx.Node, has_gradient: bool) -> _Shared:
        storage = tensors.storage_id(graphs.value_of(source))
        return _Shared(node, storage, self._is_input(source.graph, storage), has_gradient)

    def _is_input(self, graph: fx.Graph, storage: int) -> bool:
        if self._input_storages is None:
            values = [graphs.value_of(node) for node in graph.find_nodes(op="placeholder")]
            self._input_storages = set(map(tensors.storage_id, tensors.tensors_in(values)))
        return storage in self._input_storages


def cast_name(source: fx.Node, dtype: torch.dtype) -> str:
    """What to call the node that casts `source`."""
    short = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}.get(dtype, "cast")
    return f"{source.name.rstrip('_')}_{short}"


def _is_large(source: fx.Node) -> bool:
    size = graphs.value_of(source).numel()
    return not isinstance(size, int) or size >= _WORTH_SHARING
