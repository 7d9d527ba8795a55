"""Splits a rewritten graph into what depends on its weights alone, and the rest."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import probe
from amp_fx.passes.plan import operator_name
from amp_fx.passes.rewrite import Rewritten
from amp_fx.runtime.casts import reuse_cast
from amp_fx.runtime.weights import laid_out_like_a_cast

_CASTS = {"to", "half", "bfloat16", "type", "aten.to", "aten._to_copy"}


@dataclass(frozen=True)
class Split:
    """`body` takes the inputs at `kept`, and then the values of `constants`."""

    body: fx.Graph
    kept: list[int]
    weights: dict[int, fx.Node]  # by their place among the inputs
    needs: dict[int, torch.dtype | None]  # the one dtype in which a weight is read, if there is one
    folded: list[fx.Node]
    constants: list[fx.Node]
    casts: dict[fx.Node, torch.dtype]

    def evaluate(
        self,
        inputs: tuple[Any, ...],
        cast: Callable[[Tensor, torch.dtype], Tensor],
        readable: Callable[[Tensor], Tensor] = lambda weight: weight,
    ) -> list[Any]:
        """The values of the constants. Weights are cast by `cast`, and otherwise read through `readable`."""
        given = {node: inputs[index] for index, node in self.weights.items()}
        values = {node: readable(weight) for node, weight in given.items()}
        with torch.no_grad():
            for node in self.folded:
                if node in self.casts and node.args[0] in given:
                    values[node] = cast(given[node.args[0]], self.casts[node])  # type: ignore[index]
                elif node in self.casts:
                    values[node] = laid_out_like_a_cast(values[node.args[0]].to(self.casts[node]))  # type: ignore[index]
                else:
                    values[node] = probe.invoke(node, [values[each] for each in probe.operands(node)])
        return [values[node] for node in self.constants]

    def copied(self, inputs: tuple[Any, ...], values: list[Any], readable: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The weights after a write to which the constants' `values` would be stale."""
        folded = set(self.folded)
        last = {node: each for node, each in zip(self.constants, values, strict=True) if folded.isdisjoint(node.users)}
        stored = {node: readable(inputs[index]) for index, node in self.weights.items()}
        return [
            weight
            for node, weight in stored.items()
            if not all(tensors.share_memory(last.get(user), weight) for user in folded.intersection(node.users))
        ]


def split(graph: fx.Graph, rewritten: Rewritten, weight_places: Collection[int]) -> Split:
    """Fold what can be computed once from the inputs at `weight_places`. Changes no graph."""
    inputs = list(graph.find_nodes(op="placeholder"))
    weights = {index: inputs[index] for index in weight_places}
    written, exposed = _storages_in_use(graph, rewritten)
    known = {node for node in weights.values() if not _storages(node) & written}
    casts = {node: dtype for node in graph.nodes if (dtype := cast_dtype(node, rewritten))}
    folded = []
    for node in graph.nodes:
        decision = rewritten.decisions.get(node)
        repeatable = node not in rewritten.private if node in rewritten.casts else decision and decision.pure
        if repeatable and known.issuperset(node.all_input_nodes) and not _storages(node) & (written | exposed):
            known.add(node)
            folded.append(node)
    hoisted = set(folded)
    constants = [node for node in folded if not hoisted.issuperset(node.users)]
    kept = [i for i, node in enumerate(inputs) if i not in weights or not hoisted.issuperset(node.users)]
    needs = {index: only_read_as(node, casts, hoisted) for index, node in weights.items()}

    body = fx.Graph()
    copies = {inputs[index]: body.node_copy(inputs[index]) for index in kept}
    for node in constants:
        copies[node] = body.placeholder(node.name)
        copies[node].target = copies[node].name
    for node in graph.nodes:
        if node.op != "placeholder" and node not in hoisted:
            copies[node] = body.node_copy(node, copies.__getitem__)
    return Split(body, kept, weights, needs, folded, constants, {n: casts[n] for n in casts if n in hoisted})


def cast_dtype(node: fx.Node, rewritten: Rewritten) -> torch.dtype | None:
    """The dtype that `node` converts its input to, if it does nothing else. The author's casts count."""
    if node.target is reuse_cast:
        return cast_dtype(node.all_input_nodes[1], rewritten)
    if node in rewritten.casts:
        return next((each for each in (*node.args, *node.kwargs.values()) if isinstance(each, torch.dtype)), None)
    if node.op.startswith("call_") and operator_name(node) in _CASTS and len(node.all_input_nodes) == 1:
        before, after = graphs.value_of(node.all_input_nodes[0]), graphs.value_of(node)
        plain = isinstance(after, Tensor) and before.device == after.device and "memory_format" not in node.kwargs
        return after.dtype if plain and before.dtype != after.dtype else None
    return None


def only_read_as(node: fx.Node, casts: dict[fx.Node, torch.dtype], allowed: Collection[fx.Node]) -> torch.dtype | None:
    """The dtype to which every use of `node` casts it, straight away or after taking views."""
    found: set[torch.dtype | None] = set()
    for user in node.users:
        if user not in allowed:
            return None
        if user in casts:
            found.add(casts[user])
        elif _is_view_of(user, node):
            found |= {only_read_as(user, casts, allowed)} if user.users else set()
        else:
            return None
    return found.pop() if len(found) == 1 else None


def _is_view_of(user: fx.Node, node: fx.Node) -> bool:
    before, after = (tensors.tensors_in(graphs.value_of(each)) for each in (node, user))
    if not after or user.all_input_nodes != [node] or any(each.dtype != before[0].dtype for each in after):
        return False
    if operator_name(user) in _CASTS | {"float"}:  # a no-op now, but not on a narrower weight
        return False
    # Inlined nodes carry the values of the first composite of their kind, so there the schema must tell.
    unpacks = not isinstance(graphs.value_of(node), Tensor)
    return unpacks or (isinstance(user.target, Op) and user.target.is_view) or _storages(user) <= _storages(node)


def _storages(node: fx.Node) -> set[int]:
    return set(map(tensors.storage_id, tensors.tensors_in(graphs.value_of(node))))


def _storages_in_use(graph: fx.Graph, rewritten: Rewritten) -> tuple[set[int], set[int]]:
    """The memory that the graph writes to, and the memory that it hands to its caller."""
    written: set[int] = set()
    for node, decision in rewritten.decisions.items():
        operands = probe.operands(node)
        written.update(*(_storages(operands[position]) for position in decision.writes))
    return written, set().union(*map(_storages, graph.output_node().all_input_nodes))
