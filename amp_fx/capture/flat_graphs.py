"""Regions for a model that is already one flat graph, as an exported program is.

Such a graph never calls the modules that it was traced from. Its nodes still say which they were in.
"""

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx, nn

from amp_fx.compat import dispatcher, graphs
from amp_fx.passes import marks
from amp_fx.policy.selection import Region
from amp_fx.runtime.casts import widened
from amp_fx.runtime.regions import run_inside
from amp_fx.support import source
from amp_fx.support.errors import ArgumentError

# For each GraphModule that has been given regions, the node behind each line of that `forward`.
_lines: "weakref.WeakKeyDictionary[nn.Module, dict[source.SourceLine, fx.Node]]" = weakref.WeakKeyDictionary()


def forward_with_regions(model: nn.Module, regions: dict[str, Region]) -> Callable[..., object] | None:
    """The `forward` of `model`, with regions for its markers and its traced-away modules. None if it has none."""
    for prefix, inner in model.named_modules() if regions else ():
        if prefix and isinstance(inner, fx.GraphModule):
            for path in [f"{prefix}.{traced}" for node in inner.graph.nodes for traced in traced_away(node).values()]:
                if path in regions:
                    raise ArgumentError(
                        f"The policy overrides {path!r}, which the GraphModule {prefix!r} never calls. "
                        "Override that GraphModule, or transform it by itself."
                    )
    if not graphs.has_own_graph(model):
        return None
    if not set(regions) - {""} and not model.graph.find_nodes(op="call_function", target=graphs.ENTER_AUTOCAST):
        return None
    graph = graphs.copy_of(model.graph)
    _markers_to_regions(graph)
    around = {node: {call: path for call, path in traced_away(node).items() if path in regions} for node in graph.nodes}
    for node, calls in around.items():
        for call, path in calls.items():
            for given in node.all_input_nodes if regions[path].widens_inputs else ():
                if given.op != "get_attr" and call not in around.get(given, calls):
                    with graph.inserting_before(node):
                        node.replace_input_with(
                            given, wide := graph.call_function(widened, (given, regions[path].device))
                        )
                    wide.meta = {key: value for key, value in node.meta.items() if key == "nn_module_stack"}
        if calls:
            function = graphs.as_function(node)
            for path in reversed(calls.values()):
                function = _inside(regions[path], function)
            graphs.retarget(node, function)
    code, generated = graphs.generate(graph)
    _lines.setdefault(model, {}).update(_assignments(graph, code.src, generated))
    forward = functools.partial(generated, model)
    return _inside(regions[""], forward) if "" in regions else forward


def _inside(region: Region, function: Callable[..., object]) -> Callable[..., object]:
    def inside_module(*args: object, **kwargs: object) -> object:
        return run_inside(region, function, *args, **kwargs)

    return dispatcher.untraced(inside_module, callees=False)


def _nodes_by_line(model: fx.GraphModule) -> dict[source.SourceLine, fx.Node]:
    """The node behind each line of the code that has been generated for `model`."""
    return _assignments(model.graph, model.code, inspect.unwrap(type(model).forward)) | _lines.get(model, {})


def _assignments(graph: fx.Graph, code: str, function: Callable[..., object]) -> dict[source.SourceLine, fx.Node]:
    nodes, file = {node.name: node for node in graph.nodes}, function.__code__.co_filename
    assigned = enumerate(re.findall(r"^ *(\w*)", code, re.MULTILINE), 1)
    return {source.SourceLine(file, line): nodes[name] for line, name in assigned if name in nodes}


def _markers_to_regions(graph: fx.Graph) -> None:
    """Dynamo follows `with torch.autocast(...)` in every version, but not the nodes that stand for it."""
    entered: list[fx.Node] = []
    for node in list(graph.nodes):
        if node.target is graphs.ENTER_AUTOCAST:
            entered.append(node)
        elif node.target is graphs.EXIT_AUTOCAST:
            graph.erase_node(node)
            graph.erase_node(entered.pop())
        elif entered and node.op.startswith("call_"):
            function = graphs.as_function(node)
            for marker in reversed(entered):
                function = _under_autocast(function, marker.args, marker.kwargs)
            graphs.retarget(node, function)


def _under_autocast(
    function: Callable[..., object], options: tuple[Any, ...], named: dict[str, Any]
) -> Callable[..., object]:
    options, named = tuple(options), dict(named)

    def in_region(*args: object, **kwargs: object) -> object:
        with torch.autocast(*options, **named):
            return function(*args, **kwargs)

    return in_region


def traced_away(node: fx.Node) -> dict[str, str]:
    """The path of each module call that `node` is part of, outermost first, under a key for that call."""
    stack = graphs.module_calls(node) if node.op.startswith("call_") else {}
    return {call: path for call, (path, _) in stack.items() if path and (node.op, node.target) != ("call_module", path)}


def restore_origins(nodes: Iterable[fx.Node], model: nn.Module) -> None:
    """Give the nodes that are traced from a GraphModule what its own nodes know.

    Each gets the metadata of earlier passes and, if the whole model is one graph, its module and line.
    """
    sources = [module for module in model.modules() if graphs.has_own_graph(module)]
    lines = {line: (node, module) for module in sources for line, node in _nodes_by_line(module).items()}
    for node in nodes if lines else ():
        for original, owner in filter(None, map(lines.get, source.frames(node))):
            node.meta |= marks.of_other_passes(original)
            if annotations := graphs.annotations(original):
                node.meta["custom"] = marks.without_ours(annotations) | graphs.annotations(node)
            if owner is model and original.meta.get("stack_trace"):
                node.meta["stack_trace"] = original.meta["stack_trace"]
            if owner is model and original.op != "call_module" and graphs.module_calls(original):
                node.meta["nn_module_stack"] = graphs.module_calls(original)
                marks.set_module(node, marks.module_of(original))
