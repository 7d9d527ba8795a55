"""An exported program as an ordinary GraphModule, which takes the model's arguments and checks them."""

import keyword
import re
from collections.abc import Callable

from torch import Tensor, fx, nn

from amp_fx.compat import graphs, modules, programs, tensors
from amp_fx.export.modes import Mode
from amp_fx.export.tracing import Trace
from amp_fx.passes import checks, marks
from amp_fx.passes.sharing import cast_name

_TAKEN = frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph())))


def module_of(trace: Trace) -> fx.GraphModule:
    """The plain graph of `trace`. It holds the model's own tensors, by name where code allows."""
    exported, model = trace.exported, modules.with_writable_names(trace.source.model)
    unlifted = exported.module(check_guards=False)
    for inner in unlifted.modules():
        if isinstance(inner, fx.GraphModule):
            graphs.drop_metadata_assertions(inner.graph.nodes)
    graph, root = fx.Graph(), nn.Module()
    copies, examples = _arguments(graph, unlifted, trace)
    own = {name: holder[key] for name, holder, key in modules.tensor_slots(model, remove_duplicate=False)}
    paths: dict[str, str] = {}
    for node in unlifted.graph.nodes:
        if node.op == "get_attr" and node.users:
            name = str(node.target)
            path = paths.setdefault(name, _safe_path(name, len(paths)))
            value = own[name] if name in own else graphs.attribute(unlifted, name)
            if isinstance(value, Tensor):  # `to_folder` takes any parameter to be one that can require grad
                is_floating = value.is_floating_point() or value.is_complex()
                value = trace.gradients.attached(value) if is_floating else value.detach()
            modules.assign(root, path, value)
            copies[node] = graph.create_node("get_attr", path)
            copies[node].meta = dict(node.meta)
        elif node.op == "output":
            leaves = fx.map_arg(node.args[0], copies.__getitem__)
            graph.output(tensors.tree_unflatten(leaves, exported.call_spec.out_spec))  # type: ignore[arg-type]
        elif node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            cast = marks.conversion_of(node)  # export numbers its inputs
            name = cast_name(args[0], cast.dtype) if cast and cast.is_ours else node.name
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, name)
            copies[node].meta = dict(node.meta)
            if programs.SIZE_LIMIT in node.meta:  # one of our checks, which all raise alike
                graphs.retarget(copies[node], graphs.ASSERT)
    checks.check_inputs(
        graph, examples, checks.Strictness(Mode.KEY_ORDER in trace.modes, Mode.SEQUENCES in trace.modes)
    )
    root.training = model.training
    return fx.GraphModule(root, graph, type(model).__name__ + "Graph")


def _arguments(
    graph: fx.Graph, unlifted: fx.GraphModule, trace: Trace
) -> tuple[dict[fx.Node, fx.Node], dict[fx.Node, object]]:
    """The new node for each flattened input, and what each new placeholder was traced with."""
    flat = unlifted.graph.find_nodes(op="placeholder")
    leaves, tree = tensors.tree_flatten(trace.exported.example_inputs)
    traced = [
        leaf if graphs.value_of(node) is None else graphs.value_of(node)
        for node, leaf in zip(flat, leaves, strict=True)
    ]
    args, kwargs = tensors.tree_unflatten(traced, tree)
    given = checks.add_placeholders(graph, trace.signature, len(args), kwargs)
    examples = dict(zip((*given[0], *given[1].values()), (*args, *kwargs.values()), strict=True))
    copies = {}
    for node, (path, value) in zip(flat, tensors.tree_flatten_with_path((args, kwargs))[0], strict=True):
        group, name, *rest = path
        copies[node] = graphs.index(graph, name.get(group.get(given)), rest)
        copies[node].meta["val"] = value
    for node, example in examples.items():
        node.meta["val"] = example
    return copies, examples


def _safe_path(path: str, number: int) -> str:
    """A path that can stand in code, since module names can be any text."""
    parts = [re.sub(r"\W", "_", part, flags=re.ASCII) for part in path.split(".")]
    cleaned = ".".join(f"{part}_" if keyword.iskeyword(part) else part for part in parts)
    return path if cleaned == path and parts[0] not in _TAKEN else f"renamed{number}.{cleaned}"


def called_like_the_model(module: Callable[..., object]) -> Callable[..., object]:
    """A file of such a graph, whose keywords may be spelt otherwise."""
    return lambda *args, **kwargs: module(*args, **{checks.parameter_name(name): kwargs[name] for name in kwargs})


def tensors_of(module: fx.GraphModule) -> dict[str, Tensor]:
    """All that the graph reads, by path."""
    found = {str(node.target): graphs.attribute(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
    return {path: value for path, value in found.items() if isinstance(value, Tensor)}
