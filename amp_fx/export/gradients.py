"""Makes a plain graph give eager's gradients, or refuse to give any.

1. A block under `no_grad` becomes plain nodes that read detached inputs.
2. The uses of an argument share one cast only if it turns out to be a leaf, as under autocast's cache.
3. Where the trace has lost part of the backward pass, a call that would record one raises.
"""

from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs
from amp_fx.export.tracing import Trace
from amp_fx.passes import checks, marks

aten = torch.ops.aten


def inline_grad_regions(module: fx.GraphModule) -> None:
    """Replace the operator that switches grad off for a subgraph, which cannot be traced again."""
    graph = module.graph
    for node in list(graph.nodes):
        if graphs.higher_order_name(node) != "wrap_with_set_grad_enabled":
            continue
        (body,), holder, operands = graphs.subgraphs(node, module), node.args[1], node.args[2:]
        inline_grad_regions(body)
        if body.graph.find_nodes(op="get_attr"):
            continue
        inputs = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            copies = {inner: outer if node.args[0] else _detached(outer) for inner, outer in inputs.items()}
            graph.graph_copy(body.graph, copies)  # type: ignore[arg-type]
        outputs: Any = body.graph.output_node().args[0]
        for user in list(node.users):
            inner = outputs[user.args[1]] if isinstance(outputs, tuple | list) else outputs
            written: Any = inner
            while graphs.is_in_place(written) and isinstance(written.args[0], fx.Node):
                written = written.args[0]
            graphs.replace(user, inputs.get(written) or copies[inner])  # an input that is written to keeps its history
        graph.erase_node(node)
        graph.erase_node(holder)  # type: ignore[arg-type]
        module.delete_submodule(holder.target)  # type: ignore[union-attr, arg-type]


def _detached(node: fx.Node) -> fx.Node:
    if not isinstance(graphs.value_of(node), Tensor) or not graphs.value_of(node).is_floating_point():
        return node
    return node.graph.call_function(aten.detach.default, (node,))


def share_casts_of_leaves_alone(graph: fx.Graph) -> None:
    """Let the uses of an argument share one cast only if it is a leaf at run time.

    Eager adds up the gradients of a leaf in low precision, and those of any other tensor in fp32.
    """
    for cast in list(graph.nodes):
        conversion = marks.conversion_of(cast)
        uses = [(user, place) for user in cast.users for place, argument in enumerate(user.args) if argument is cast]
        if (
            not conversion
            or not conversion.is_cached
            or len(uses) < 2
            or not checks.is_argument(cast.all_input_nodes[0])
        ):
            continue
        with graph.inserting_before(cast):
            given: Any = fx.Proxy(cast.all_input_nodes[0], fx.proxy.GraphAppendingTracer(graph))
            is_cached = given.is_leaf & (graphs.base_of(given) == None)  # noqa: E711
            dtypes = given.stride()[:0] + (torch.float32, conversion.dtype)  # noqa: RUF005 (a tuple that is a node)
            shared = graph.call_function(aten.to.dtype, (given.node, dtypes[is_cached].node))
            shared.meta["val"] = graphs.value_of(given.node)
        for user, place in sorted(uses, key=lambda use: (use[0], -use[1])):
            with graph.inserting_before(user):
                own = graph.call_function(aten.to.dtype, (shared, conversion.dtype))
            own.meta = dict(cast.meta)
            user.update_arg(place, own)
        if not cast.users:
            graph.erase_node(cast)


def refuse_wrong_gradients(graph: fx.Graph, trace: Trace) -> None:
    """Add a check on each tensor from which a wrong gradient could start."""
    if trace.keeps_grad and not trace.gradients.lost:
        return
    reason = f"it lacks {' and '.join(trace.gradients.lost)}" if trace.keeps_grad else "it is frozen"
    message = (
        f"This graph cannot give gradients, since {reason}. Call it under torch.no_grad(), or train the module "
        "that amp_fx.transform returns."
    )
    checker = checks.Checker(graph)
    for node in list(graph.nodes):
        value = graphs.value_of(node)
        is_input = checks.is_argument(node) or (node.op == "get_attr" and trace.keeps_grad)
        if is_input and isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            with graph.inserting_before(checks.first_call(graph, [node])):
                checker.require(checker.call(aten.alias.default, checker.proxy(node)).grad_fn == None, message)  # noqa: E711
