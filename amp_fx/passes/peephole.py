"""Peephole: the function that a graph runs as. It has the graph's results, with less Python on the way.

1. Calls that only return their input, such as dropout in eval mode, are left out. So are unused sizes and casts.
2. So are the conditions of branches that a guard has decided.
3. Python wrappers give way to the bindings that they call.

The graph that users see keeps the author's calls.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.node import Argument

from amp_fx.compat import graphs
from amp_fx.passes import marks, recompute

_CONVERSIONS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}
_SIZES = ("size", "numel", torch.sym_sum)


def function_of(graph: fx.Graph) -> Callable[..., object]:
    """`forward(self, ...)` for `graph`, which is not changed."""
    lean = graphs.copy_of(graph)
    drop_decided(lean)
    for node in list(lean.nodes):
        if returns_its_input(node):
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            lean.erase_node(node)
        elif node.op.startswith("call_") and not node.users and (node.target in _SIZES or marks.converts(node)):
            lean.erase_node(node)
        elif node.op.startswith("call_"):
            _bind_directly(node)
    recompute.run_on_tape(lean)
    return graphs.generate(lean)[1]


def drop_decided(graph: fx.Graph) -> None:
    """Erase, in place, the conditions of branches that a guard has decided."""
    for node in reversed(graph.nodes):
        if graphs.DECIDES in node.meta and not node.users and node.op != "placeholder":
            graph.erase_node(node)


def returns_its_input(node: fx.Node) -> bool:
    """Whether `node` does nothing. `contiguous` does not count, since fake kernels may lay results out otherwise."""
    if not node.args or not isinstance(node.args[0], fx.Node):
        return False
    if node.target is F.dropout:
        named = _dropout_arguments(*node.args, **node.kwargs)
        return bool(named[1] == 0) or named[2] is False
    is_idle = marks.converts(node) and marks.conversion_of(node) is None
    return is_idle and graphs.value_of(node) is graphs.value_of(node.args[0])


def _bind_directly(node: fx.Node) -> None:
    if node.target == "to" and len(node.args) == 2 and not node.kwargs and isinstance(node.args[1], torch.dtype):
        if node.args[1] in _CONVERSIONS:  # `to` has several signatures to try
            node.target, node.args = _CONVERSIONS[node.args[1]], node.args[:1]
    elif graphs.IS_ASSERT in node.meta:  # on a GPU, the asynchronous one would end the process
        node.target = graphs.ASSERT
    elif node.target is F.layer_norm:
        node.target, node.args, node.kwargs = (torch.layer_norm, _layer_norm_arguments(*node.args, **node.kwargs), {})
    elif node.target is F.dropout and not (arguments := _dropout_arguments(*node.args, **node.kwargs))[3]:
        node.target, node.args, node.kwargs = torch.dropout, arguments[:3], {}


def _dropout_arguments(
    input: Argument, p: Argument = 0.5, training: Argument = True, inplace: Argument = False
) -> tuple[Argument, ...]:
    return input, p, training, inplace


def _layer_norm_arguments(
    input: Argument, normalized_shape: Argument, weight: Argument = None, bias: Argument = None, eps: Argument = 1e-5
) -> tuple[Argument, ...]:
    return input, normalized_shape, weight, bias, eps
