"""Capture by `torch.export`, ours or somebody else's: the nodes that the model makes are lowered in place."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, fx, nn

from amp_fx.capture import flat_graphs
from amp_fx.compat import exports, graphs, modules
from amp_fx.compat.patching import Overlay
from amp_fx.passes.lower import Lowered, Target, Traced, lower
from amp_fx.passes.regions import CallSite
from amp_fx.passes.sharing import Form
from amp_fx.runtime import context
from amp_fx.runtime.casts import WideningWrites
from amp_fx.runtime.regions import annotations
from amp_fx.runtime.weights import Weight
from amp_fx.support import source


@dataclass(frozen=True)
class Recording:
    """What a model returned to the tracer, and what was learnt on the way."""

    result: object
    lowered: Lowered
    regions: frozenset[str]  # the devices for which the model has autocast regions


def trace(
    tracer: exports.Tracer,
    run: Callable[[], object],
    model: nn.Module,
    weights: Mapping[str, Weight],
    needs_one_dtype: bool,
) -> Recording:
    """Call `run`, which `tracer` records, and make the casts among the new nodes explicit."""
    graph, site = tracer.graph, CallSite.current()
    with _in_original_dtypes(tracer, model, weights) as stored:
        before = set(graph.nodes)
        with exports.on_each_node(tracer, _stamp), WideningWrites():
            result = run()
    graphs.drop_metadata_assertions(node for node in graph.nodes if node not in before)
    new_nodes = [node for node in graph.nodes if node not in before]
    flat_graphs.restore_origins(new_nodes, model)
    regions = frozenset(str(node.args[0]) for node in new_nodes if node.target is graphs.ENTER_AUTOCAST)
    traced, rulebook = Traced(graph, tracer.root, site, before=before), context.current().rulebook
    lowered = lower(traced, rulebook, Target(Form.EXPORTED, stored, needs_one_dtype=needs_one_dtype))
    lowered.refuse_opaque("A plain graph cannot run autocast")
    for widened in [node for node, weight in stored.items() if weight.is_narrowed]:
        graphs.replace(widened, widened.args[0])
    for node in new_nodes:
        if node.op == "get_attr" and not node.users and not graphs.is_erased(node):  # a shared cast has left it idle
            graph.erase_node(node)
    exports.follow_replacements(tracer)
    return Recording(result, lowered, regions)


def _stamp(node: fx.Node) -> None:
    """Export itself notes only the frames that are called `forward`."""
    node.meta["stack_trace"] = source.stack_inside(trace)
    if scope := context.current().scope:
        node.meta["custom"] = graphs.annotations(node) | annotations(scope)


@contextlib.contextmanager
def _in_original_dtypes(
    tracer: exports.Tracer, model: nn.Module, weights: Mapping[str, Weight]
) -> Iterator[dict[fx.Node, Weight]]:
    """Show the model its frozen weights in their original dtype, through casts that are removed again."""
    nodes: dict[fx.Node, Weight] = {}
    wide: dict[int, Tensor] = {}
    entries = []
    for name, holder, key in modules.tensor_slots(model):
        if (weight := weights.get(name)) is not None and weight.is_narrowed:
            if id(holder[key]) not in wide:
                wide[id(holder[key])] = graphs.TO_COPY(holder[key], dtype=weight.dtype)
                nodes[next(iter(reversed(tracer.graph.nodes)))] = weight
            entries.append((holder, key, holder[key], wide[id(holder[key])]))
        elif weight is not None and (node := exports.node_of(tracer, holder[key])) is not None:
            nodes[node] = weight  # to learn how it is read
    with Overlay(entries):
        yield nodes
