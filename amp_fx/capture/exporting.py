"""Capture by `torch.export`, ours or somebody else's: the nodes that the model makes are lowered in place."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, fx, nn

from amp_fx.capture import flat_graphs
from amp_fx.compat import exports, graphs, modules, programs, tensors
from amp_fx.compat.patching import Overlay
from amp_fx.passes.lower import Lowered, Target, Traced, lower
from amp_fx.passes.regions import CallSite
from amp_fx.passes.sharing import Form
from amp_fx.passes.stored import SCALES
from amp_fx.runtime import context, scaled_weights
from amp_fx.runtime.casts import WideningWrites
from amp_fx.runtime.regions import annotations
from amp_fx.runtime.weights import Weight
from amp_fx.support import source, trees

NO_AUTOCAST = "A plain graph cannot run autocast"
_INPUT_NAME = "amp_fx.input_name"


@dataclass(frozen=True)
class Recording:
    """What a model returned to the tracer, and what was learnt on the way."""

    result: object
    lowered: Lowered
    regions: frozenset[str]  # the devices for which the model has autocast regions
    outline: object  # equal for two traces that compute the same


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
        before, parameters = set(graph.nodes), list(model.parameters())
        with exports.on_each_node(tracer, _stamp), WideningWrites():
            result = run()
    graphs.drop_metadata_assertions(node for node in graph.nodes if node not in before)
    new_nodes = [node for node in graph.nodes if node not in before]
    flat_graphs.restore_origins(new_nodes, model)
    regions = frozenset(str(node.args[0]) for node in new_nodes if node.target is graphs.ENTER_AUTOCAST)
    outline = _outline(tracer, new_nodes, result)
    traced, rulebook = Traced(graph, tracer.root, site, before=before, weights=parameters), context.current().rulebook
    lowered = lower(traced, rulebook, Target(Form.EXPORTED, stored, needs_one_dtype=needs_one_dtype))
    for widened in [node for node, weight in stored.items() if weight.is_narrowed]:
        graphs.replace(widened, widened.args[0])
    for node in new_nodes:
        if node.op == "get_attr" and not node.users and not graphs.is_erased(node):  # a shared cast has left it idle
            graph.erase_node(node)
    exports.follow_replacements(tracer)
    return Recording(result, lowered, regions, outline)


def name_input(tensor: Tensor, name: str) -> None:
    """Let the outline know an input by its name, and not by its place."""
    if (node := exports.node_of(exports.tracer(), tensor)) is not None:
        node.meta[_INPUT_NAME] = name


def _outline(tracer: exports.Tracer, nodes: list[fx.Node], result: object) -> object:
    """How each result is computed, and each write and draw in turn. Other calls may come in any order."""
    inputs = tracer.graph.find_nodes(op="placeholder")
    numbers: dict[fx.Node | None, int] = {node: hash(node.meta.get(_INPUT_NAME, node.name)) for node in inputs}
    effects = []
    for node in nodes:
        if node.op == "get_attr":
            with tensors.no_modes():
                value = graphs.attribute(tracer.root, node.target)
                numbers[node] = hash(repr(value.code if isinstance(value, fx.GraphModule) else value))
        elif programs.is_idle_dropout(node):
            numbers[node] = numbers.get(node.all_input_nodes[0], 0)
        else:
            arguments = graphs.values_in((node.args, node.kwargs), numbers.get)
            numbers[node] = hash((str(node.target), repr(arguments)))
            if graphs.is_in_place(node) or graphs.draws(node) or node.target is graphs.ENTER_AUTOCAST:
                effects.append(numbers[node])
    made = {name: exports.node_of(tracer, tensor) for name, tensor in trees.named(result).items()}
    return effects, {name: numbers.get(node) for name, node in made.items()}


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
                nodes[node := next(iter(reversed(tracer.graph.nodes)))] = weight
                if weight.scales is not None:
                    node.meta[SCALES] = exports.node_of(tracer, model.get_buffer(name + scaled_weights.SUFFIX))
            entries.append((holder, key, holder[key], wide[id(holder[key])]))
        elif weight is not None and (read := exports.node_of(tracer, holder[key])) is not None:
            nodes[read] = weight  # to learn how it is read
    with Overlay(entries):
        yield nodes
