"""Folding: what depends on frozen weights alone is computed once. A node is folded if

1. it is a cast or a pure call, and all its inputs are weights or folded;
2. its memory is neither written to nor returned, under any alias;
3. what is kept of it takes no more room than the weights that it comes from.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, tensors
from amp_fx.passes import aliases, marks, stored
from amp_fx.runtime import float8
from amp_fx.runtime.weights import Recipe, laid_out_like_a_cast


@dataclass(frozen=True)
class Folding:
    """A split graph: `body` takes the inputs at `kept`, then the constants that `recipe` makes."""

    body: fx.Graph
    kept: list[int]
    recipe: Recipe


def fold(graph: fx.Graph, places: Collection[int]) -> Folding:
    """Split a rewritten graph, whose inputs at `places` are weights. The graph itself only gets marks."""
    inputs = list(graph.find_nodes(op="placeholder"))
    weights = {place: inputs[place] for place in places}
    sources = _sources(graph, weights.values())
    casts = {place: stored.casts_of(node, sources) if node in sources else None for place, node in weights.items()}
    needs = {place: stored.need_of(node, casts[place]) for place, node in weights.items()}
    folded, constants = _without_growth(graph, sources)
    for node in folded.difference(inputs):
        marks.set_folded(node)
    order = list(weights.values())
    recipe = Recipe(
        places=tuple(weights),
        needs=tuple(needs.values()),
        sources=tuple(tuple(sorted(map(order.index, sources[node]))) for node in constants),
        tracked=tuple(map(_must_require_grad, constants)),
        evaluate=graphs.generate(_prologue(graph, order, sources, constants))[1],
    )
    kept = [place for place, node in enumerate(inputs) if node not in folded]
    late_casts = {
        cast for place in weights if isinstance(needs[place], torch.dtype) for cast in casts[place] or ()
    } - folded
    return Folding(_body(graph, folded, constants, late_casts), kept, recipe)


def _sources(graph: fx.Graph, weights: Collection[fx.Node]) -> dict[fx.Node, frozenset[fx.Node]]:
    """The weights behind each node that is pure, constant, and neither written to nor returned."""
    changing, returned = aliases.written(graph), aliases.of(graph, graph.output_node().all_input_nodes)
    found = {node: frozenset({node}) for node in weights if node not in changing}
    for node in graph.nodes:
        conversion, decision = marks.conversion_of(node), marks.decision_of(node)
        repeatable = decision.pure if decision else conversion is not None and not conversion.is_private
        if repeatable and node not in changing and node not in returned and found.keys() >= {*node.all_input_nodes}:
            found[node] = frozenset().union(*map(found.__getitem__, node.all_input_nodes))
    return found


def _without_growth(graph: fx.Graph, sources: dict[fx.Node, frozenset[fx.Node]]) -> tuple[set[fx.Node], list[fx.Node]]:
    """The nodes that fold without taking more room, and the constants that replace them."""
    folded = set(sources)
    for node in reversed(graph.nodes):  # one that is too large to keep leaves its inputs to be kept instead
        is_kept = node in folded and not folded.issuperset(node.users)
        if is_kept and sources[node] and _bytes(node) > sum(map(_bytes, sources[node])):
            folded.remove(node)
    return folded, [node for node in graph.nodes if node in folded and not folded.issuperset(node.users)]


def _bytes(node: fx.Node) -> int:
    values = tensors.tensors_in(graphs.value_of(node))
    return sum({tensors.storage_id(tensor): tensors.storage_bytes(tensor) for tensor in values}.values())


def _must_require_grad(constant: fx.Node) -> bool:
    """Whether a constant must require grad, as its weight does, since that can choose a kernel.

    With grad on, the flag also makes autograd record, so then it is set only if a kernel reads it.
    """
    value, users = graphs.value_of(constant), list(filter(None, map(marks.decision_of, constant.users)))
    is_harmless = not any(decision.site.grad for decision in users)
    matters = any(decision.reads_requires_grad for decision in users)
    return isinstance(value, Tensor) and value.requires_grad and (matters or (is_harmless and bool(users)))


def _prologue(
    graph: fx.Graph, weights: list[fx.Node], known: Collection[fx.Node], constants: list[fx.Node]
) -> fx.Graph:
    """The graph that makes the constants from the store and the weights as they are stored."""
    prologue = fx.Graph()
    store = prologue.placeholder("amp_fx_store")
    copies = {node: prologue.placeholder(node.name) for node in weights}
    reads = ((cast, weight) for weight in weights for cast in stored.casts_of(weight) or ())
    quantised = {cast: weight for cast, weight in reads if cast.target is float8.quantise}
    for node in graph.nodes:
        if node not in known or node in copies:
            continue
        if node in quantised:  # it may be stored so
            copies[node] = prologue.call_method(
                "quantised", (store, copies[quantised[node]], copies[node.all_input_nodes[0]])
            )
        elif (conversion := marks.conversion_of(node)) is None:
            copies[node] = prologue.node_copy(node, copies.__getitem__)
        elif (given := node.all_input_nodes[0]).op == "placeholder":  # other graphs use the same cast
            copies[node] = prologue.call_method("get", (store, copies[given], conversion.dtype))
        else:
            cast = prologue.call_method("to", (copies[given], conversion.dtype))
            copies[node] = prologue.call_function(laid_out_like_a_cast, (cast,))
    prologue.output([copies[node] for node in constants])
    prologue.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return prologue


def _body(graph: fx.Graph, folded: set[fx.Node], constants: list[fx.Node], late_casts: set[fx.Node]) -> fx.Graph:
    body = fx.Graph()
    copies = {node: body.node_copy(node) for node in graph.find_nodes(op="placeholder") if node not in folded}
    for node in constants:
        copies[node] = body.placeholder(node.name)
        copies[node].target, copies[node].meta = copies[node].name, {"example_value": graphs.value_of(node)}
    for node in graph.nodes:
        if node in late_casts:  # its input may be narrow already, and only a copy is laid out as a cast is
            given = (copies[node.all_input_nodes[0]], graphs.value_of(node).dtype)
            copies[node] = body.create_node("call_method", "to", given, {"copy": True}, node.name)
            copies[node].meta = dict(node.meta)
        elif node not in copies and node not in folded:
            copies[node] = body.node_copy(node, copies.__getitem__)
    return body
