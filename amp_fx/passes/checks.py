"""Checks, as nodes, that make a graph raise for inputs that it does not hold for.

Each is PyTorch's own assert on plain Python, so it needs only torch, and survives when the graph is traced again.
"""

import inspect
import keyword
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, sizes, tensors

_ON_TYPE = "amp_fx.on_type"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class Checker(fx.proxy.GraphAppendingTracer):
    """Adds checks at the graph's place of insertion."""

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> fx.Node:
        return self.graph.create_node(kind, target, args, kwargs, graphs.CHECK)

    def call(self, function: Callable[..., object], *args: object) -> fx.Proxy:
        """Add a node that calls `function`, even where no argument is a node."""
        return self.create_proxy("call_function", function, args, {})

    def require(self, condition: object, message: str, *, on_type: bool = False) -> None:
        """Raise `message` at run time, unless `condition` holds."""
        self.call(graphs.ASSERT, condition, message).node.meta[_ON_TYPE] = on_type


def is_check(node: fx.Node) -> bool:
    """Whether `node` is a check, or serves only checks."""
    return node.name.startswith(graphs.CHECK)


def is_argument(node: fx.Node) -> bool:
    """Whether `node` is an argument of the model's, or an item of one."""
    while node.target in (operator.getitem, getattr) and not is_check(node):
        node = node.all_input_nodes[0]
    return node.op == "placeholder" and not is_check(node)


def first_call(graph: fx.Graph, needed: Collection[fx.Node]) -> fx.Node:
    """The node after the checks so far, before which another can go. The inputs that are `needed` are moved up."""
    first = next(node for node in graph.nodes if not (is_check(node) or is_argument(node)))
    while first in needed:
        first = first.next
    for node in needed:
        if node > first:
            first.prepend(node)
    return first


def without_checks(graph: fx.Graph) -> fx.Graph:
    """A copy for a caller that has other means to know that the graph holds."""
    bare = without_left_out(graph)
    for node in reversed(bare.nodes):
        if is_check(node) and not node.users:
            bare.erase_node(node)
    return bare


def without_left_out(graph: fx.Graph) -> fx.Graph:
    """A copy that takes only the arguments that it reads, and checks those."""
    made = graphs.copy_of(graph)
    for node in made.find_nodes(op="placeholder"):
        if is_check(node):
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            made.erase_node(node)
        else:
            node.args = ()
    return made


def add_placeholders(
    graph: fx.Graph, signature: inspect.Signature | None, count: int, keywords: Iterable[str]
) -> tuple[list[fx.Node], dict[str, fx.Node]]:
    """Placeholders for a call with `count` positional arguments and these keywords, where the model has them.

    So a call that the model takes means the same to the graph. A parameter in between gets one that is only checked.
    """
    parameters = dict(signature.parameters) if signature else {}
    positional = [name for name, found in parameters.items() if found.kind in _POSITIONAL]
    args = [
        _placeholder(graph, positional[place] if place < len(positional) else f"arg{place}") for place in range(count)
    ]
    wanted, kwargs, has_gap = list(keywords), dict[str, fx.Node](), False
    for name in dict.fromkeys((*positional[count:], *wanted)):
        if len(kwargs) < len(wanted):
            has_gap |= name not in wanted
            default = parameters[name].default if name in parameters else None
            default = default if isinstance(default, _LITERALS) else None
            node = _placeholder(graph, name, None if name in wanted else graphs.CHECK)
            node.args = (default,) if has_gap else ()
            if name in wanted:
                kwargs[name] = node
            else:
                node.meta["val"] = default
    return args, {name: kwargs[name] for name in wanted}


def parameter_name(name: str) -> str:
    """What a graph calls the model's argument, since a keyword can be any text."""
    name = re.sub(r"\W|^(?=\d)|^$", "_", name)
    return f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def _placeholder(graph: fx.Graph, name: str, node_name: str | None = None) -> fx.Node:
    return graph.create_node("placeholder", parameter_name(name), name=node_name)


def at_start(graph: fx.Graph) -> AbstractContextManager[None]:
    """Insert nodes after the placeholders of `graph`, in the order in which they are made."""
    return graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder"))


class Strictness(NamedTuple):
    """What else must be as it was, of the containers among the arguments."""

    key_order: bool
    sequence_types: bool


def check_inputs(graph: fx.Graph, examples: Mapping[fx.Node, object], strictness: Strictness) -> None:
    """Check each placeholder against what it was traced with: containers, plain values and fake tensors."""
    checker = Checker(graph)
    traced: list[tuple[fx.Proxy, int | torch.SymInt, str, int]] = []
    with at_start(graph):
        for node in filter(is_check, graph.find_nodes(op="placeholder")):
            holds = checker.call(operator.eq, checker.proxy(node), node.args[0])
            checker.require(holds, f"{node.target} must be left out, as it was when the graph was made")
        for node, example in examples.items():
            if node.args and not isinstance(example, _LITERALS):
                checker.require(checker.call(operator.ne, checker.proxy(node), None), f"{node.target} must be given")
            for given, name, leaf in _leaves(checker, checker.proxy(node), str(node.target), example, strictness):
                if isinstance(leaf, Tensor):
                    checker.require(given.dtype == leaf.dtype, f"{name} must have dtype {leaf.dtype}")
                    checker.require(given.dim() == leaf.dim(), f"{name} must have {leaf.dim()} dimensions")
                    traced += [(given.size(dim), size, name, dim) for dim, size in enumerate(leaf.shape)]
                elif isinstance(leaf, _LITERALS):
                    _check_literal(checker, given, name, leaf)
        for condition, wording in sizes.conditions(traced):
            checker.require(condition, wording)
    _drop_unused(graph)


def _check_literal(checker: Checker, given: fx.Proxy, name: str, example: object) -> None:
    message = f"{name} must be {example!r}, as it was when the graph was made"
    is_nan = example != example
    holds = checker.call(operator.ne, given, given) if is_nan else checker.call(operator.eq, given, example)
    checker.require(holds, message)
    if isinstance(example, int | float) and not is_nan:  # 1 equals 1.0 and True. `str` cannot be traced again
        text = checker.call(operator.mod, checker.call(operator.mul, holds, "%s"), (given,))
        checker.require(text == str(example), message, on_type=True)


def drop_type_checks(graph: fx.Graph) -> None:
    """Drop the checks that annotations can stand for."""
    for node in graph.find_nodes(op="call_function", target=graphs.ASSERT):
        if node.meta.get(_ON_TYPE):
            graph.erase_node(node)
    _drop_unused(graph)


def _drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if is_check(node) and not node.users and node.target is not graphs.ASSERT and node.op != "placeholder":
            graph.erase_node(node)


def _leaves(
    checker: Checker, given: Any, name: str, example: object, strictness: Strictness
) -> Iterator[tuple[Any, str, object]]:
    """The leaves of `example`, after checks that its containers hold nothing more. `len` cannot be traced again."""
    if isinstance(example, dict) and all(isinstance(key, _LITERALS) for key in example):
        keys = given.keys()
        checker.require(keys ^ tuple(example) == keys & (), f"{name} must have the keys {list(example)}", on_type=True)
        if strictness.key_order and len(example) > 1:
            empty = checker.call(operator.mul, keys != keys, [0])  # a list that is a node
            listed = checker.create_proxy("call_method", "__iadd__", (empty, keys), {})
            checker.require(listed == list(example), f"{name} must have its keys in the order {list(example)}")
    elif isinstance(example, list | tuple):
        checker.require(given[len(example) :] == given[:0], f"{name} must have {len(example)} items", on_type=True)
        if strictness.sequence_types:
            checker.require(given[:0] == example[:0], f"{name} must be a {type(example[:0]).__name__}")
    children, tree = tensors.tree_flatten_with_path(example, is_leaf=lambda part: part is not example)
    for path, child in children:
        if tree.is_leaf():
            yield given, name, child
        else:
            part = graphs.index(checker.graph, given.node, path, graphs.CHECK)
            yield from _leaves(checker, checker.proxy(part), name + tensors.keystr(path), child, strictness)
