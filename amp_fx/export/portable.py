"""Makes a plain graph hold up where PyTorch takes it: traced again, written as source, moved, or under autocast."""

import math
import operator

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import dispatcher, graphs, programs
from amp_fx.passes import checks

aten = torch.ops.aten


def anchor_to_inputs(module: fx.GraphModule) -> None:
    """Let each call depend on an argument or a parameter, by taking its device from one.

    `torch.load` traces a GraphModule again, and would run any other call once and for all: a random draw, or the
    update of a buffer. This also lets the graph follow its module to another device.
    """
    graph = module.graph
    traced = [node for node in graph.nodes if node.op == "placeholder" or _is_parameter(node, module)]
    anchor = next((node for node in traced if isinstance(graphs.value_of(node), Tensor)), None)
    if anchor is None:
        return
    follows, devices = set(traced), dict[torch.device, fx.Node]()

    def device_node(device: torch.device) -> fx.Node:
        if device not in devices:
            there = anchor
            if device != graphs.value_of(anchor).device:
                there = graph.call_method("new_empty", (anchor, 0), {"device": device})
            devices[device] = graph.call_function(getattr, (there, "device"))
        return devices[device]

    if anchor.op == "get_attr":
        next(node for node in graph.nodes if node.op != "placeholder").prepend(anchor)
    for node in [call for call in graph.nodes if call.op == "call_function" and not checks.is_check(call)]:
        is_loose, results = follows.isdisjoint(node.all_input_nodes), graphs.tensors_of(node)
        operands = [source for source in node.all_input_nodes if isinstance(graphs.value_of(source), Tensor)]
        with graph.inserting_before(node):
            if results and (
                node.kwargs.get("device") or (is_loose and not operands and programs.takes(node, "device"))
            ):
                node.update_kwarg("device", device_node(results[0].device))
            elif is_loose and operands:
                place: dict[str, fx.node.Argument] = {"device": device_node(graphs.value_of(operands[0]).device)}
                node.replace_input_with(operands[0], graph.call_function(aten.to.dtype_layout, (operands[0],), place))
        follows.add(node)


def _is_parameter(node: fx.Node, module: nn.Module) -> bool:
    return node.op == "get_attr" and isinstance(graphs.attribute(module, node.target), nn.Parameter)


def drop_unused_values(graph: fx.Graph) -> None:
    """Erase the views, ranges and pointwise results that export keeps though nothing reads them."""
    for node in reversed(graph.nodes):
        if isinstance(op := node.target, dispatcher.Op) and not node.users and not graphs.is_in_place(node):
            is_pure = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
            if is_pure or op.is_view or op.overloadpacket is aten.arange:
                graph.erase_node(node)


def round_with_torch(graph: fx.Graph) -> None:
    """Round sizes with `torch.sym_int` in place of `math`, which `to_folder` does not import."""
    for node in list(graph.nodes):
        if node.target in (math.trunc, math.floor, math.ceil):
            number = node.args[0]
            with graph.inserting_before(node):
                if node.target is not math.trunc:
                    step = 1 if node.target is math.floor else -1
                    number = graph.call_function(operator.floordiv, (number, step))
                    number = graph.call_function(operator.mul, (number, step))
            graphs.retarget(node, torch.sym_int)
            node.args = (number,)
