"""`to_graph`: a plain GraphModule, for other FX passes and for servers."""

import inspect

import torch
from torch import fx, nn

from amp_fx.compat import graphs, tensors
from amp_fx.export import bindings, effects, gradients, modes, plain, portable, tracing
from amp_fx.export.tracer import Shapes
from amp_fx.passes import marks
from amp_fx.report.steps import row_of
from amp_fx.support.batches import Inputs, Keywords


def to_graph(
    mixed: nn.Module, *, example_inputs: Inputs = None, example_kwargs: Keywords = None, dynamic_shapes: Shapes = None
) -> fx.GraphModule:
    """Return `mixed` as one graph of aten operators, whose calls need nothing but PyTorch.

    It shares the parameters and buffers of `mixed`. Checks in the graph raise for inputs that it does not hold for.
    Each node has its value in `meta["val"]`, and each decision is a row of the report in `meta["amp_fx"]`.

    Args:
        mixed: a transformed or frozen module.
        example_inputs: by default, those that `transform` was given, or else those of the first call.
        example_kwargs: likewise.
        dynamic_shapes: as for `torch.export.export`. By default, all that the model allows; `{}` for none.

    Example:
        >>> mixed = amp_fx.transform(torch.nn.Linear(4, 2), "cpu", example_inputs=torch.randn(3, 4))
        >>> graph = amp_fx.to_graph(mixed)
        >>> [node.meta["amp_fx"].operator for node in graph.graph.nodes if "amp_fx" in node.meta]
        ['linear']
        >>> graph(torch.randn(5, 4)).dtype
        torch.bfloat16
    """
    example = tracing.example_for(mixed, example_inputs, example_kwargs)
    trace = tracing.trace(mixed, example, dynamic_shapes, keeps_grad=True)
    if not trace.modes & (modes.Mode.GRAD | modes.Mode.HISTORY):  # the two are compared with grad off
        effects.check_example(trace.exported, trace.reference, trace.example)
    module = plain.module_of(trace)
    gradients.inline_grad_regions(module)
    portable.drop_unused_values(module.graph)
    _write_rows(module)
    gradients.share_casts_of_leaves_alone(module.graph)
    gradients.refuse_wrong_gradients(module.graph, trace)
    portable.round_with_torch(module.graph)
    portable.anchor_to_inputs(module)
    modes.add_checks(module, trace.modes, trace.settings, is_traced_again=True)
    _complete_meta(module, trace.source.model)
    bindings.use_in(module)
    return module


def _write_rows(module: fx.GraphModule) -> None:
    for node in graphs.all_nodes(module):
        if (decision := marks.decision_of(node)) is not None and decision.reason:
            node.meta["amp_fx"] = row_of(node, decision, "graph 1")


def _complete_meta(module: fx.GraphModule, model: nn.Module) -> None:
    """A node that the model did not make is put down to the call that it serves, or else to `forward`."""
    earlier = {(node.op, node.target): node for node in model.graph.nodes} if graphs.has_own_graph(model) else {}
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    whole = {
        "nn_module_stack": {"L__self__": ("", f"{type(model).__module__}.{type(model).__qualname__}")},
        "stack_trace": f'  File "{code.co_filename}", line {code.co_firstlineno}, in forward\n' if code else "",
    }
    for node in reversed(module.graph.nodes):
        if not node.op.startswith("call_") and (node.op, node.target) in earlier:
            node.meta |= marks.of_other_passes(earlier[node.op, node.target])
        served = next(iter(node.users), node).meta
        node.meta |= {key: node.meta.get(key) or served.get(key) or default for key, default in whole.items()}
    for node in module.graph.nodes:
        if "val" not in node.meta:
            node.meta["val"] = _value(node, module)
    for node in graphs.all_nodes(module):
        node.meta = {key: value for key, value in node.meta.items() if not key.startswith(marks.PREFIX)}
        if "custom" in node.meta:
            node.meta["custom"] = marks.without_ours(node.meta["custom"])


def _value(node: fx.Node, module: fx.GraphModule) -> object:
    args, kwargs = fx.map_arg((node.args, node.kwargs), graphs.value_of)
    if node.op in ("get_attr", "output"):
        return graphs.attribute(module, node.target) if node.op == "get_attr" else args[0]
    if node.target in graphs.ASSERTIONS:
        return None
    fakes = tensors.tensors_in(args)
    with tensors.fake_mode_of(fakes[0]) if fakes else torch.enable_grad():
        return graphs.as_function(node)(*args, **kwargs)
