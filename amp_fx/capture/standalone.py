"""Turns a Dynamo graph into the one that users see: it takes the model's arguments, and reads its weights."""

import keyword
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx.capture.captured import Captured
from amp_fx.capture.layout import Argument, Layout, Output
from amp_fx.compat import graphs, tensors
from amp_fx.passes.fold import cast_dtype
from amp_fx.passes.sharing import cast_name

HOLDER = "amp_fx_constants"  # the attribute for all that a graph reads and the model does not have


@dataclass
class View:
    """A graph for `mixed.graph`, with the values behind its `HOLDER` attributes."""

    graph: fx.Graph
    holder: nn.Module
    can_run: bool  # in place of the model
    code: str = ""  # as it was before any edit

    def __post_init__(self) -> None:
        self.code = self.code or self.graph.python_code("self").src


def build(
    captured: Captured,
    argument_names: list[str],
    folded: list[tuple[fx.Node, Any]] | None = None,
    result_dtypes: list[torch.dtype] | None = None,
) -> View:
    """`folded` gives a frozen graph's constants, each as a value or as the name of the weight that it is."""
    layout: Layout = captured.layout or Layout({}, {})
    builder = _Builder(layout, argument_names)
    values: dict[fx.Node, Callable[[], Any]] = {
        node: builder.input_at(place, captured.inputs) for place, node in enumerate(captured.inputs)
    }
    skipped = set(captured.split.folded) if folded is not None else set()
    for node, value in folded or []:
        values[node] = lambda node=node, value=value: builder.constant(node.name, value)  # type: ignore[misc]
    copies: dict[fx.Node, Any] = {}
    rewritten = captured.lowered.rewritten

    def copy_of(node: fx.Node) -> Any:
        if node not in copies:  # inputs appear where they are first used
            copies[node] = values[node]()
        return copies[node]

    for node in captured.lowered.graph.nodes:
        if node.op == "get_attr":
            copies[node] = builder.constant(node.name, graphs.attribute(captured.module, node.target))
        elif node.op == "output":
            builder.finish(fx.map_arg(node.args[0], copy_of), result_dtypes)
        elif node.op != "placeholder" and node not in skipped:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copy_of)
            dtype = cast_dtype(node, rewritten) if node in rewritten.casts else None
            name = cast_name(args[0], dtype) if dtype else node.name  # Dynamo's names for inputs are long
            copies[node] = builder.graph.create_node(node.op, node.target, args, kwargs, name)
            copies[node].meta = dict(node.meta)
    return View(builder.graph, builder.holder, builder.can_run)


class _Builder:
    def __init__(self, layout: Layout, argument_names: list[str]) -> None:
        self.graph, self.holder, self._layout = fx.Graph(), nn.Module(), layout
        self.can_run = layout.result is not None
        count, keywords = layout.signature
        names = [argument_names[i] if i < len(argument_names) else f"arg{i}" for i in range(count)]
        self._arguments = (
            [self._placeholder(name) for name in names] if self.can_run else [],
            {name: self._placeholder(name) for name in keywords} if self.can_run else {},
        )
        self._made: dict[int, fx.Node] = {}

    def input_at(self, place: int, inputs: list[fx.Node]) -> Callable[[], fx.Node]:
        def make() -> fx.Node:
            if place not in self._made:
                self._made[place] = self._input(place, inputs)
                self._made[place].meta = {"example_value": graphs.value_of(inputs[place])}
            return self._made[place]

        return make

    def _input(self, place: int, inputs: list[fx.Node]) -> fx.Node:
        layout, value = self._layout, graphs.value_of(inputs[place])
        if place in layout.attributes:
            return self.constant(inputs[place].name, layout.attributes[place])
        if place in layout.constants:
            return self.constant(inputs[place].name, layout.constants[place])
        if place in layout.arguments and self._layout.result is not None:
            return self._argument(layout.arguments[place])
        for other, tensor in enumerate(map(graphs.value_of, inputs)):
            sizes = list(map(str, tensor.shape)) if isinstance(tensor, Tensor) else []
            if isinstance(value, torch.SymInt) and str(value) in sizes:
                return self.graph.call_method("size", (self.input_at(other, inputs)(), sizes.index(str(value))))
        self.can_run = False
        return self._placeholder(inputs[place].name.removeprefix("l_").removeprefix("kwargs_").strip("_"))

    def _placeholder(self, name: str) -> fx.Node:
        earlier = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(earlier[-1]) if earlier else self.graph.inserting_before(None):
            node = self.graph.placeholder(name)
        if not name.isidentifier() or keyword.iskeyword(name) or name == "self":
            node.target = node.name
        return node

    def _argument(self, argument: Argument) -> fx.Node:
        group, name, *rest = argument.path
        return graphs.index(self.graph, name.get(group.get(self._arguments)), rest)

    def constant(self, name: str, value: Any) -> fx.Node:
        if isinstance(value, str):
            return graphs.get_attr(self.graph, value)
        if isinstance(value, Tensor):
            self.holder.register_buffer(name, value)
        else:
            setattr(self.holder, name, value)
        return self.graph.create_node("get_attr", f"{HOLDER}.{name}", name=name)

    def finish(self, outputs: Any, dtypes: list[torch.dtype] | None) -> None:
        if self._layout.result is None:
            self.graph.output(outputs)
            return
        found, spec = self._layout.result
        leaves = [
            outputs[each.place]
            if isinstance(each, Output)
            else self._argument(each)
            if isinstance(each, Argument)
            else each
            for each in found
        ]
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, fx.Node)]
        if dtypes is not None and len(dtypes) == len(places):
            for place, has, wanted in zip(places, self._layout.result_dtypes or [], dtypes, strict=False):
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
