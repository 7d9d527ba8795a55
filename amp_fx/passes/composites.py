"""Opens a composite call by one level, into the aten operators that it makes."""

import torch
from torch import fx

from amp_fx.compat import dispatcher, graphs, tensors, tracers
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import probe
from amp_fx.passes.regions import CallSite
from amp_fx.policy import operators


def signature(node: fx.Node) -> object:
    """A key that is equal for two nodes that open into the same graph."""

    def describe(value: object) -> str:
        if not isinstance(value, torch.Tensor):
            return str(value)
        kind = (type(value).__name__, isinstance(value, torch.nn.Parameter), value.requires_grad, value.is_leaf)
        return f"{value.dtype} {value.device} {value.shape} {value.stride()} {kind} {tensors.is_view(value)}"

    return probe.signature(node, describe), [operand.op == "placeholder" for operand in probe.operands(node)]


def open_up(node: fx.Node, site: CallSite, prober: probe.Prober) -> fx.Graph:
    """A graph with a placeholder for each of the input nodes of `node`, and the same result."""
    inputs = node.all_input_nodes
    values = [graphs.value_of(source) for source in inputs]
    places = [inputs.index(operand) for operand in probe.operands(node)]
    body = node
    if isinstance(op := node.target, Op):
        if not dispatcher.is_composite(op):
            raise NotImplementedError(f"{op} is not composite")
        body = _Body(node, op)  # type: ignore[assignment]

    def run(*traced: object) -> object:
        return probe.invoke(body, [traced[place] for place in places])

    def trace() -> fx.GraphModule:
        with tensors.fake_mode_of(tensors.tensors_in(values)[0]):
            with torch.enable_grad():  # aliases, since the tracer tells its inputs apart by identity
                aliases = tensors.tree_map_only(torch.Tensor, lambda tensor: tensor.view_as(tensor), values)
            with prober.at(site):
                return tracers.trace_aten(run, aliases)

    try:
        with tensors.cpp_dispatcher():
            opened = trace()
    except RuntimeError:  # some C++ kernels cannot take symbolic sizes
        if isinstance(op, Op) and dispatcher.packet_name(op) in operators.RECURRENT:  # Python's round differently
            raise
        with tensors.python_dispatcher():
            opened = trace()
    if not graphs.plain_codegen(opened.graph) and any(isinstance(value, tuple | list) for value in values):
        raise NotImplementedError("it takes another node's list of tensors")
    if opened.graph.find_nodes(op="get_attr"):
        _inline_constants(opened)
    for placeholder, value in zip(opened.graph.find_nodes(op="placeholder"), values, strict=True):
        placeholder.meta["val"] = value
    graphs.drop_metadata_assertions(opened.graph.nodes)
    return opened.graph


class _Body:
    """The node's call, made to the kernel behind its operator."""

    def __init__(self, node: fx.Node, op: Op) -> None:
        self.args, self.kwargs = node.args, node.kwargs
        self.target = lambda *args, **kwargs: dispatcher.call_composite(op, *args, **kwargs)


def _inline_constants(opened: fx.GraphModule) -> None:
    """Unwrap the numbers, such as an epsilon, that a composite kernel has put in tensors."""
    for node in opened.graph.find_nodes(op="get_attr"):
        constant = graphs.attribute(opened, node.target)
        if constant.dim() or tensors.is_fake(constant):
            raise NotImplementedError("it makes a constant tensor")
        with tensors.no_modes():
            number = constant.item()
        with opened.graph.inserting_before(node):
            options = {"dtype": constant.dtype, "device": constant.device}
            made = opened.graph.call_function(torch.ops.aten.scalar_tensor.default, (number,), options)
        node.replace_all_uses_with(made, propagate_meta=True)
        opened.graph.erase_node(node)
