"""Checks, as nodes, that make a graph raise for inputs that it does not hold for.

Each is PyTorch's own assert on plain Python, so it needs only torch, and survives when the graph is traced again.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, sizes, tensors

_NAME = "amp_check"  # names outlive metadata, in pickles and in copies
_ON_CONTAINER = "amp_fx.on_container"
_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class Checker(fx.proxy.GraphAppendingTracer):
    """Adds checks at the graph's place of insertion."""

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> fx.Node:
        return self.graph.create_node(kind, target, args, kwargs, _NAME)

    def call(self, function: Callable[..., object], *args: object) -> fx.Proxy:
        """Add a node that calls `function`, even where no argument is a node."""
        return self.create_proxy("call_function", function, args, {})

    def require(self, condition: object, message: str, *, on_container: bool = False) -> None:
        """Raise `message` at run time, unless `condition` holds."""
        self.call(graphs.ASSERT, condition, message).node.meta[_ON_CONTAINER] = on_container


def is_check(node: fx.Node) -> bool:
    """Whether `node` is a check, or serves only checks."""
    return node.name.startswith(_NAME)


def without_checks(graph: fx.Graph) -> fx.Graph:
    """A copy for a caller that has other means to know that the graph holds."""
    bare = graphs.copy_of(graph)
    for node in reversed(bare.nodes):
        if is_check(node) and not node.users:
            bare.erase_node(node)
    return bare


def at_start(graph: fx.Graph) -> AbstractContextManager[None]:
    """Insert nodes after the placeholders of `graph`, in the order in which they are made."""
    return graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder"))


def check_inputs(graph: fx.Graph, examples: Mapping[fx.Node, object], *, for_reading: bool = False) -> None:
    """Check each placeholder against what it was traced with: containers, plain values and fake tensors.

    Tracers assume that a dynamic size is at least 2. A graph `for_reading` checks that too, and takes fewer nodes.
    """
    checker = Checker(graph)
    traced: list[tuple[fx.Proxy, int | torch.SymInt, str, int]] = []
    with at_start(graph):
        for node, example in examples.items():
            for given, name, leaf in _leaves(checker, checker.proxy(node), str(node.target), example):
                if for_reading and isinstance(leaf, Tensor) and tensors.has_fixed_shape(leaf):
                    holds = checker.call(operator.eq, (given.dtype, given.shape), (leaf.dtype, tuple(leaf.shape)))
                    checker.require(holds, f"{name} must have dtype {leaf.dtype} and size {list(leaf.shape)}")
                elif isinstance(leaf, Tensor):
                    checker.require(given.dtype == leaf.dtype, f"{name} must have dtype {leaf.dtype}")
                    checker.require(given.dim() == leaf.dim(), f"{name} must have {leaf.dim()} dimensions")
                    traced += [(given.size(dim), size, name, dim) for dim, size in enumerate(leaf.shape)]
                elif isinstance(leaf, _LITERALS):
                    is_nan = isinstance(leaf, float) and math.isnan(leaf)
                    holds = (
                        checker.call(operator.ne, given, given) if is_nan else checker.call(operator.eq, given, leaf)
                    )
                    checker.require(holds, f"{name} must be {leaf!r}, as it was when the graph was made")
        for condition, wording in sizes.conditions(traced, least_size=2 if for_reading else 0):
            checker.require(condition, wording)
    _drop_unused(graph)


def check_outcome(condition: fx.Node) -> None:
    """Check that a branch goes the way that the graph was captured for."""
    checker, outcome = Checker(condition.graph), condition.meta[graphs.OUTCOME]
    holds = checker.call(operator.ne if outcome else operator.eq, checker.proxy(condition), 0)
    checker.require(holds, f"this graph holds only for inputs that make {condition.name} {outcome}")


def drop_container_checks(graph: fx.Graph) -> None:
    """Keep only the checks on tensors and plain values."""
    for node in graph.find_nodes(op="call_function", target=graphs.ASSERT):
        if node.meta.get(_ON_CONTAINER):
            graph.erase_node(node)
    _drop_unused(graph)


def _drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if is_check(node) and not node.users and node.target is not graphs.ASSERT:
            graph.erase_node(node)


def _leaves(checker: Checker, given: Any, name: str, example: object) -> Iterator[tuple[Any, str, object]]:
    """The leaves of `example`, after checks that its containers hold nothing more. `len` cannot be traced again."""
    if isinstance(example, dict) and all(isinstance(key, _LITERALS) for key in example):
        keys = given.keys()
        checker.require(
            keys ^ tuple(example) == keys & (), f"{name} must have the keys {list(example)}", on_container=True
        )
    elif isinstance(example, list | tuple):
        checker.require(given[len(example) :] == given[:0], f"{name} must have {len(example)} items", on_container=True)
    children, tree = tensors.tree_flatten_with_path(example, is_leaf=lambda part: part is not example)
    for path, child in children:
        if tree.is_leaf():
            yield given, name, child
        else:
            part = graphs.index(checker.graph, given.node, path, _NAME)
            yield from _leaves(checker, checker.proxy(part), name + tensors.keystr(path), child)
