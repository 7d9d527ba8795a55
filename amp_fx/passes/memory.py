"""What a rewritten graph allocates, and which of that autograd keeps for backward. Changes no graph."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import marks, probe

# Beside pointwise operators and views, these kernels take one pass over their data, and give the same bits each time.
_CHEAP = """
    _batch_norm_no_update _batch_norm_with_update _fused_rms_norm _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_no_training _softmax _to_copy _unsafe_view cat cudnn_batch_norm empty gelu hardswish
    hardswish_ hardtanh hardtanh_ miopen_batch_norm native_batch_norm native_group_norm native_layer_norm
""".split()  # noqa: SIM905
_NORMS_OF_SEVERAL_KERNELS = ("rms_norm", "normalize")


@dataclass(eq=False)
class Value:
    """The content of one piece of memory, from when `node` writes it until something else does."""

    node: fx.Node
    size: int  # in bytes
    sources: list["Value"] = field(default_factory=list)
    is_cheap: bool = False  # it can be made again from `sources`
    is_overwritten: bool = False
    is_shared: bool = False  # with the caller, as an input or an output
    savers: list[fx.Node] = field(default_factory=list)  # the calls that keep it for backward

    @property
    def is_weight(self) -> bool:
        """Whether it is there anyway."""
        return is_weight(self.node)


@dataclass(frozen=True)
class Memory:
    """The values of a graph, in its order."""

    values: list[Value]
    internal: dict[fx.Node, int]  # the bytes that calls keep and no node shows, such as a dropout mask


@dataclass(frozen=True)
class _Behaviour:
    """What one call does. A position counts its operands, and -1 is its result."""

    saves: tuple[int, ...] = ()
    aliases: int | None = None
    internal: int = 0
    is_cheap: bool = False
    requires_grad: bool = False


def is_weight(node: fx.Node) -> bool:
    """Whether `node` is an input that is a parameter."""
    return node.op == "placeholder" and isinstance(graphs.value_of(node), nn.Parameter)


@tensors.without_gpu_context()
def analyse(graph: fx.Graph) -> Memory:
    """The values of `graph` and their savers, from a run of each distinct call on fake tensors."""
    behaviour_of, values, internal = _Watcher(), [], {}
    owner: dict[fx.Node, fx.Node] = {}  # the node that allocated the memory of each
    current: dict[fx.Node, Value] = {}  # what that memory holds by now
    tracked: set[fx.Node] = set()  # the nodes that require grad
    for node in graph.nodes:
        operands, results = probe.operands(node), graphs.tensors_of(node)
        given = [current.get(owner.get(operand, operand)) for operand in operands]
        if node.op == "output":
            for value in filter(None, given):
                value.is_shared = True
            continue
        if node.op.startswith("call_"):
            seen = behaviour_of(node, [operand in tracked for operand in operands])
        else:
            seen = _Behaviour(requires_grad=any(result.requires_grad for result in results))
        if seen.requires_grad:
            tracked.add(node)
        internal[node] = seen.internal
        decision = marks.decision_of(node)
        written = [place for place in decision.writes if given[place]] if decision else []
        made = Value(node, _size(node), list(filter(None, given)), seen.is_cheap, is_shared=node.op == "placeholder")
        for place in written:
            before = given[place]
            assert before is not None
            before.is_overwritten = True
            is_result = place == seen.aliases and seen.is_cheap and before.node.op != "placeholder"
            before.is_cheap &= is_result  # a write through `.data` cannot be seen at run time
            after = Value(node, before.size, made.sources, is_result, is_shared=before.is_shared)
            values.append(after)
            current[owner[operands[place]]] = after
        if seen.aliases is not None and operands[seen.aliases] in owner:
            owner[node] = owner[operands[seen.aliases]]
        elif results:
            owner[node], current[node] = node, made
            made.sources = [value for place, value in enumerate(given) if value and place not in written]
            values.append(made)
        for place in seen.saves:
            if (saved := current.get(owner.get(node if place < 0 else operands[place], node))) is not None:
                saved.savers.append(node)
    return Memory(values, internal)


def _size(node: fx.Node) -> int:
    return sum(tensors.example_number(tensor.numel()) * tensor.itemsize for tensor in graphs.tensors_of(node))


class _Watcher:
    def __init__(self) -> None:
        self._mode = tensors.new_fake_mode()
        self._seen: dict[object, _Behaviour] = {}

    def __call__(self, node: fx.Node, tracked: list[bool]) -> _Behaviour:
        conversion, decision = marks.conversion_of(node), marks.decision_of(node)
        if conversion is not None and conversion.is_ours:
            return _Behaviour(aliases=1 if conversion.is_reused else None, is_cheap=True, requires_grad=tracked[0])
        if decision is None or not graphs.tensors_of(node) or not decision.is_transparent or node.op == "call_module":
            return _Behaviour(requires_grad=any(tracked))
        key = (probe.signature(node, probe.concrete_description), decision.site.grad, *tracked)
        if key not in self._seen:
            try:
                with tensors.no_modes(), self._mode, tensors.cpp_dispatcher(), dispatcher.without_casting():
                    self._seen[key] = _watch(node, tracked, decision.site.grad)
            except Exception:  # then all that it keeps stays kept
                self._seen[key] = _Behaviour(requires_grad=any(tracked))
        return self._seen[key]


def _watch(node: fx.Node, tracked: list[bool], grad: bool) -> _Behaviour:
    @functools.cache
    def fresh(operand: fx.Node, requires_grad: bool) -> object:
        return tensors.tree_map(lambda value: probe.concrete_copy(value, requires_grad), graphs.value_of(operand))

    inputs, saved, log = list(map(fresh, probe.operands(node), tracked)), list[Tensor](), _Kernels()
    with (
        torch.set_grad_enabled(grad),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed),
        log,
    ):
        result = probe.invoke(node, inputs)
    places = {
        tensors.storage_id(tensor): place
        for place, value in [(-1, result), *reversed(list(enumerate(inputs)))]
        for tensor in tensors.tensors_in(value)
    }
    kept, results = {tensors.storage_id(tensor): tensor for tensor in saved}, tensors.tensors_in(result)
    alias = places[tensors.storage_id(results[0])]
    is_norm = marks.operator_name(node).removeprefix("aten.") in _NORMS_OF_SEVERAL_KERNELS
    return _Behaviour(
        saves=tuple(places[key] for key in kept if key in places),
        aliases=alias if alias >= 0 else None,
        internal=sum(tensors.storage_bytes(tensor) for key, tensor in kept.items() if key not in places),
        is_cheap=(log.is_cheap or is_norm) and isinstance(result, Tensor) and not result.is_complex(),
        requires_grad=any(tensor.requires_grad for tensor in results),
    )


class _Kernels(tensors.TorchDispatchMode):
    is_cheap = True

    def __torch_dispatch__(
        self, op: Op, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        is_listed = dispatcher.packet_name(op).removeprefix("aten.") in _CHEAP or op.namespace == "prim"
        is_pointwise = op.namespace == "aten" and (torch.Tag.pointwise in op.tags or op.is_view)
        self.is_cheap &= (is_listed or is_pointwise) and torch.Tag.nondeterministic_seeded not in op.tags
        return op(*args, **kwargs or {})
