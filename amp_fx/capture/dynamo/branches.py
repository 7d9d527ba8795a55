"""A branch on a tensor, as a guard: it is decided on the real inputs, and each outcome gets a graph.

That is done where the condition
1. comes from small integer or boolean inputs and from sizes alone, such as "is any token padding?";
2. is made by operators that draw no random numbers, and give no floating values, which autocast could change;
3. reads no memory that has been written to earlier in the graph.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch._dynamo.output_graph import OutputGraph
from torch._guards import Source

from amp_fx.capture.dynamo import guards
from amp_fx.compat import dispatcher, graphs, sizes, switches, tensors

_MOST_ELEMENTS = 1 << 22
_MOST_BRANCHES = 8  # in one graph, since each can double the number of graphs


def decide(output: OutputGraph, condition: fx.Node) -> bool | None:
    """The outcome for the real inputs, which is now guarded. None if that cannot be known before the graph runs."""
    if graphs.OUTCOME in condition.meta:
        return condition.meta[graphs.OUTCOME]
    earlier = list(output.graph.nodes)
    needed = _needed_by(condition)
    if needed is None or condition.graph is not output.root_tracer.graph or _is_overwritten(needed, earlier):
        return None
    if sum(graphs.OUTCOME in node.meta for node in earlier) >= _MOST_BRANCHES:
        return None
    try:
        function, sources = _as_function(output, [node for node in earlier if node in needed], condition)
        scope = {"L": output.local_scope, "G": output.global_scope}
        with tensors.no_modes(), dispatcher.without_casting(), _OnlyPure():
            outcome = bool(function(*(guards.value_at(source, scope) for source in sources)))
    except Exception:  # such as for fake inputs
        return None
    if sources:
        line = output.current_tx.frame_summary()
        holds = functools.partial(_holds, function, outcome)
        guards.require(output, holds, sources, f"the branch at {line.filename}:{line.lineno} is {outcome}")
    condition.meta[graphs.OUTCOME] = outcome
    for node in needed:
        node.meta[graphs.DECIDES] = True
    return outcome


def _holds(function: Callable[..., object], outcome: bool, *inputs: object) -> bool:
    return not switches.is_recording() and bool(function(*inputs)) is outcome  # a recording can read no tensor


def _needed_by(condition: fx.Node) -> set[fx.Node] | None:
    """The nodes that the condition depends on, or None if any gives a large or floating tensor."""
    found: set[fx.Node] = set()
    pending = [condition]
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        if _is_size(node):
            continue
        if not node.op.startswith(("call_function", "call_method", "placeholder")) or not _is_discrete(node, found):
            return None
        pending += node.all_input_nodes
    return found


def _is_size(node: fx.Node) -> bool:
    return sizes.is_known(graphs.value_of(node))


def _is_discrete(node: fx.Node, needed: set[fx.Node]) -> bool:
    values = graphs.tensors_of(node)
    if any(tensors.example_number(tensor.numel()) > _MOST_ELEMENTS for tensor in values):
        return False
    if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in values):
        return True
    # A mask of ones and zeros may begin as floats.
    is_given = node.op == "placeholder" or node.target in (torch.ones, torch.zeros)
    return is_given and all(user.target in ("to", "bool") for user in node.users if user in needed)


def _is_overwritten(needed: set[fx.Node], earlier: list[fx.Node]) -> bool:
    read = set().union(*map(graphs.storages_of, needed))
    values = (tensor for node in earlier for tensor in graphs.tensors_of(node))
    return any(tensors.storage_id(tensor) in read and tensors.version(tensor) for tensor in values)


def _as_function(
    output: OutputGraph, nodes: list[fx.Node], condition: fx.Node
) -> tuple[Callable[..., object], list[Source]]:
    """A function that computes `condition`, and where the frame has its arguments."""
    graph, copies, sources = fx.Graph(), {}, []
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def argument(source: Source) -> fx.Node:
        sources.append(source)
        return graph.placeholder(f"argument{len(sources)}")

    expressions = {node: graphs.value_of(node).node.expr for node in nodes if _is_size(node)}
    symbols = {symbol for expression in expressions.values() for symbol in expression.free_symbols}
    known = {symbol: fx.Proxy(argument(output.shape_env.var_to_sources[symbol][0]), tracer) for symbol in symbols}
    for node in nodes:
        if node.op == "placeholder" and node not in expressions:
            copies[node] = argument(node.meta["grapharg"].source)
    for node in nodes:
        if node in expressions:
            computed = sizes.computed(expressions[node], known)
            copies[node] = getattr(computed, "node", computed)
        elif node not in copies:
            args, kwargs = graphs.values_in((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(copies[condition])
    return functools.partial(graphs.generate(graph)[1], None), sources


class _OnlyPure(tensors.TorchDispatchMode):
    def __torch_dispatch__(
        self, op: dispatcher.Op, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        is_pure = torch.Tag.nondeterministic_seeded not in op.tags and not dispatcher.schema(op).is_mutable
        if not is_pure or op.namespace != "aten" or any(isinstance(arg, Tensor) and arg.is_meta for arg in args):
            raise NotImplementedError(op)
        return op(*args, **kwargs or {})
