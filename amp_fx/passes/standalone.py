"""Turns a Dynamo graph into the one that users see: it takes the model's arguments, and reads its weights."""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import graphs, sizes, tensors
from amp_fx.passes import checks, marks
from amp_fx.passes.lower import Argument, Attribute, Constant, Input, Lowered, Output, Signature
from amp_fx.passes.sharing import cast_name
from amp_fx.runtime import expectations
from amp_fx.support import trees
from amp_fx.support.batches import Batch
from amp_fx.support.snapshots import Snapshot

HOLDER = "amp_fx_constants"  # the attribute for all that a graph reads and the model does not have


@dataclass
class View:
    """A graph for `mixed.graph`, with the values behind its `HOLDER` attributes."""

    graph: fx.Graph
    holder: nn.Module
    can_run: bool  # in place of the model
    code: str = ""  # as it was before any edit, without its checks
    modes: list[bool] | None = None  # for a symbolic graph, the training flags that it was traced with
    aliases: list[str] = field(default_factory=list)  # the code of the same graph as a later release captures it
    forward: Callable[..., object] | None = None  # what calls run, once an edit is adopted
    model_state: Snapshot | None = None  # for a symbolic graph, that in which it was last found to hold
    is_loaded: bool = False  # it comes from a pickle, and has not been called since

    def __post_init__(self) -> None:
        if graphs.plain_codegen(self.graph):
            self.graph.set_codegen(graphs.ShortNames())
        self.code = self.code or self._current_code()

    @property
    def is_changed(self) -> bool:
        """Whether the user has edited the graph."""
        return self._current_code() != self.code

    def began_as(self, other: "View") -> bool:
        """Whether the two were one graph before any edit. The names of nodes follow those of the model's variables."""
        return _without_names(other.code) in map(_without_names, (self.code, *self.aliases))

    def adopted(self) -> "View":
        """Make `forward` run the graph as it is now. It has no checks, since guards may find that other sizes fit."""
        self.forward = graphs.generate(checks.without_checks(self.graph))[1]
        return self

    def copy(self) -> "View":
        """An adopted edit that can be changed without this one."""
        return replace(self, graph=graphs.copy_of(self.graph), model_state=None).adopted()

    def lines(self) -> list[tuple[fx.Node | None, str]]:
        """The code, without the statements that free values, and the node behind each line of it."""
        code = re.sub(r";  (\w+ = )+None$", "", self.graph.python_code("self").src.strip(), flags=re.MULTILINE)
        nodes = {node.name: node for node in self.graph.nodes}
        assigned = {line: re.findall(r"(\w+) = ", line.rpartition(";  ")[2])[:1] for line in code.split("\n")}
        return [(next(map(nodes.get, assigned[line]), None), line) for line in code.split("\n")]

    def _current_code(self) -> str:
        return graphs.with_full_names(checks.without_checks(self.graph)).python_code("self").src


@functools.lru_cache(maxsize=64)
def _without_names(code: str) -> str:
    tree, numbers = ast.parse(code), dict[str, str]()
    for found in ast.walk(tree):
        if isinstance(found, ast.arguments):  # they are passed by name
            found.args.sort(key=lambda argument: argument.arg)
    names = [name for name in ast.walk(tree) if isinstance(name, ast.Name)]
    for name in names:
        if isinstance(name.ctx, ast.Store):
            numbers.setdefault(name.id, str(len(numbers)))
    for name in names:
        name.id = numbers.get(name.id, name.id)
    return ast.dump(tree)


def build(
    lowered: Lowered,
    parameters: inspect.Signature | None,
    constants: list[object] | None,
    result_dtypes: list[torch.dtype] | None,
) -> View:
    """`constants` are those of a folded graph, each a value or an `Attribute`. Without them, nothing is folded."""
    builder = _Builder(lowered.signature, parameters)
    folding = lowered.folding if constants is not None else None
    graph, places = (folding.body, folding.kept) if folding else (lowered.graph, range(len(lowered.signature.inputs)))
    placeholders = graph.find_nodes(op="placeholder")
    inputs = dict(zip(placeholders, places, strict=False))
    values = dict(zip(placeholders[len(places) :], constants or (), strict=True))
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:  # inputs appear where they are first used
            copies[node] = builder.input(inputs[node]) if node in inputs else builder.constant(node.name, values[node])
        return copies[node]

    for node in graph.nodes:
        if node.op == "get_attr":
            copies[node] = builder.constant(node.name, graphs.attribute(lowered.owner, node.target))
        elif node.op == "output":
            builder.finish(fx.map_arg(node.args[0], copy_of), result_dtypes)
        elif node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copy_of)
            cast = marks.conversion_of(node)  # Dynamo's names for inputs are long
            name = cast_name(args[0], cast.dtype) if cast and cast.is_ours and cast.dtype else node.name
            copies[node] = builder.graph.create_node(node.op, node.target, args, kwargs, name)
            copies[node].meta = dict(node.meta)
            if graphs.OUTCOME in node.meta:
                _expect(builder.graph, expectations.expect_branch, (copies[node], node.meta[graphs.OUTCOME]), {})
    _expect_arguments(builder.graph, builder.examples)
    return View(builder.graph, builder.holder, builder.can_run)


def _expect_arguments(graph: fx.Graph, examples: dict[fx.Node, object]) -> None:
    given = {str(node.target): node for node in graph.find_nodes(op="placeholder")}
    traced = {name: node.args[0] if checks.is_check(node) else examples[node] for name, node in given.items()}
    traced = {name: value for name, value in traced.items() if not isinstance(value, torch.SymFloat | torch.SymBool)}
    found = (leaf.shape if isinstance(leaf, Tensor) else [leaf] for leaf in tensors.tree_leaves(traced))
    where = sizes.as_python([size for shape in found for size in shape if isinstance(size, torch.SymInt)])
    places: dict[int, str] = {}  # a tensor that was passed twice is one input of the graph
    named = (item for name, value in traced.items() for item in trees.named(value, name).items())
    twice = [
        f"{place} is {first}" for place, tensor in named if (first := places.setdefault(id(tensor), place)) != place
    ]
    where = " and ".join(filter(None, [*twice, where]))
    if traced:
        words = (expectations.description(traced, with_symbols=True), *filter(None, [where]))
        with checks.at_start(graph):
            _expect(graph, expectations.expect, words, {name: given[name] for name in traced})


def _expect(graph: fx.Graph, check: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    graph.create_node("call_function", check, args, kwargs, graphs.CHECK)


class _Builder:
    def __init__(self, signature: Signature, parameters: inspect.Signature | None) -> None:
        self.graph, self.holder, self._inputs = fx.Graph(), nn.Module(), signature.inputs
        self._result = signature.result if signature.result and signature.result.leaves is not None else None
        self.can_run = self._result is not None
        given = signature.arguments if self.can_run else Batch()
        self._arguments = args, kwargs = checks.add_placeholders(self.graph, parameters, len(given.args), given.kwargs)
        self.examples = dict(zip((*args, *kwargs.values()), (*given.args, *given.kwargs.values()), strict=True))
        self._made: dict[int, fx.Node] = {}

    def input(self, place: int) -> fx.Node:
        if place not in self._made:
            self._made[place] = self._input(self._inputs[place])
            self._made[place].meta = {"example_value": self._inputs[place].value}
        return self._made[place]

    def _input(self, given: Input) -> fx.Node:
        match given.origin:
            case Attribute():
                return self.constant(given.name, given.origin)
            case Constant(value):
                return self.constant(given.name, value)
            case Argument() if self._result is not None:
                return self._argument(given.origin)
        for place, other in enumerate(self._inputs) if isinstance(given.value, torch.SymInt) else ():
            sizes = list(map(str, other.value.shape)) if isinstance(other.value, Tensor) else []
            if str(given.value) in sizes:
                return self.graph.call_method("size", (self.input(place), sizes.index(str(given.value))))
        self.can_run = False
        node = self._placeholder(given.name.removeprefix("l_").removeprefix("kwargs_").strip("_"))
        self.examples[node] = given.value
        return node

    def _placeholder(self, name: str) -> fx.Node:
        earlier = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(earlier[-1]) if earlier else self.graph.inserting_before(None):
            node = self.graph.placeholder(checks.parameter_name(name))
        node.target, node.args = node.name, (None,) if earlier and earlier[-1].args else ()
        return node

    def _argument(self, argument: Argument) -> fx.Node:
        group, name, *rest = argument.path
        return graphs.index(self.graph, name.get(group.get(self._arguments)), rest)

    def constant(self, name: str, value: object) -> fx.Node:
        if isinstance(value, Attribute):
            short = re.search(r"([^.]+(\.\d+)*\.)?[^.]+$", value.name)  # such as `query.weight`
            return self.graph.create_node(
                "get_attr", graphs.safe_path(value.name), name=short and short[0].replace(".", "_")
            )
        key = name
        while hasattr(self.holder, key):  # a node may be named like a method of modules, such as `to`
            key += "_"
        if isinstance(value, Tensor):
            self.holder.register_buffer(key, value)
        else:
            setattr(self.holder, key, value)
        return self.graph.create_node("get_attr", f"{HOLDER}.{key}", name=name)

    def finish(self, outputs: Any, dtypes: list[torch.dtype] | None) -> None:
        if self._result is None:
            self.graph.output(outputs)
            return
        found = self._result.leaves or ()
        leaves: list[Any] = [self._argument(leaf) if isinstance(leaf, Argument) else leaf for leaf in found]
        leaves, spec = [outputs[leaf.place] if isinstance(leaf, Output) else leaf for leaf in leaves], self._result.tree
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, fx.Node)]
        if dtypes is not None and len(dtypes) == len(places):
            for place, has, wanted in zip(places, self._result.dtypes, dtypes, strict=False):
                if has != wanted:
                    leaves[place] = self.graph.call_method("to", (leaves[place], wanted))
        if _is_literal(spec):
            self.graph.output(tensors.tree_unflatten(leaves, spec))
        else:
            self.graph.output(
                self.graph.call_function(tensors.tree_unflatten, (leaves, self.constant("result_spec", spec)))
            )


def _is_literal(spec: tensors.TreeSpec) -> bool:
    return spec.is_leaf() or (spec.type in (tuple, list, dict) and all(map(_is_literal, spec.children())))
