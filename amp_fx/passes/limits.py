"""Lets the limits of float32 in an exported program follow the dtypes that it now runs in.

A model that masks with `torch.finfo(scores.dtype).min` leaves a fixed number in its program. In 16 bits that is an
error, or an infinity, which turns a row that is all masked into NaN. So such a number takes the limit of

1. the tensor that it is given to an operator with;
2. the tensor that it meets as part of a mask, where that meeting would narrow the mask.
"""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import marks
from amp_fx.runtime import casts

_CARRYING = {"add", "clone", "detach", "lift_fresh_copy", "masked_fill", "repeat", "to", "tril", "triu", "where"}
_NARROWING = {"addmm", "baddbmm", "type_as"}


def follow_dtypes(module: fx.GraphModule) -> None:
    """Change the graph of `module`, whose nodes have their float32 values."""
    graph, masks = module.graph, set[fx.Node]()
    for node in list(graph.nodes):
        if node.op == "get_attr" and _is_limit_constant(graphs.attribute(module, node.target)):
            masks.add(node)
        if not isinstance(node.target, Op):
            continue
        name = marks.operator_name(node).removeprefix("aten.")
        given = [source for source in node.all_input_nodes if _is_float32(graphs.value_of(source)) or source in masks]
        like = next((source for source in given if source not in masks), None)
        with graph.inserting_before(node):
            if any(map(_is_limit, (*node.args, *node.kwargs.values()))):
                masks.add(node)
                if given and node.kwargs.get("dtype") is None:
                    _give_limits_of(like or given[0], node)
            elif not masks.isdisjoint(given):
                if node.target.is_view or name.rstrip("_") in _CARRYING:
                    masks.add(node)
                for mask in filter(masks.__contains__, given) if like else ():
                    is_number = getattr(graphs.value_of(mask), "ndim", 0) == 0
                    if is_number or name in _NARROWING or (graphs.is_in_place(node) and mask is not node.args[0]):
                        node.replace_input_with(mask, _call(casts.mask_for, mask, like, node))


def _give_limits_of(like: fx.Node, node: fx.Node) -> None:
    def follow(value: fx.node.Argument) -> fx.node.Argument:
        return _call(casts.limit_for, value, like, node) if _is_limit(value) else value

    node.args, node.kwargs = tuple(map(follow, node.args)), {name: follow(value) for name, value in node.kwargs.items()}


def _call(function: Callable[..., object], value: fx.node.Argument, like: fx.Node | None, user: fx.Node) -> fx.Node:
    made = user.graph.call_function(function, (value, like))
    marks.inherit_origin(made, user)
    return made


def _is_limit(value: object) -> bool:
    wide = torch.finfo(torch.float32)
    return isinstance(value, float) and (casts.HUGE <= abs(value) <= wide.max or value == wide.tiny)


def _is_limit_constant(value: object) -> bool:
    is_number = isinstance(value, Tensor) and value.numel() == 1 and tensors.has_plain_memory(value)
    return is_number and _is_float32(value) and _is_limit(value.item())  # type: ignore[attr-defined]


def _is_float32(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32
