"""The function that a graph runs as. It has the graph's results, with less Python on the way.

1. Calls that only return their input, such as dropout in eval mode, are left out. So are sizes that nothing uses.
2. Python wrappers give way to the bindings that they call.

The graph that users see keeps the author's calls.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from amp_fx.compat import graphs

_CONVERSIONS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}
_SIZES = ("size", "numel", torch.sym_sum)


def function_of(graph: fx.Graph) -> Callable[..., Any]:
    """`forward(self, ...)` for `graph`, which is not changed."""
    lean = graphs.copy_of(graph)
    for node in list(lean.nodes):
        if _returns_its_input(node):
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            lean.erase_node(node)
        elif node.op.startswith("call_") and node.target in _SIZES and not node.users:
            lean.erase_node(node)
        elif node.op.startswith("call_"):
            _bind_directly(node)
    return graphs.generate(lean)[1]


def _returns_its_input(node: fx.Node) -> bool:
    """`contiguous` does not count, since real kernels do not always lay results out as fake ones do."""
    if not node.args or not isinstance(node.args[0], fx.Node):
        return False
    if node.target is F.dropout:
        named = _dropout_arguments(*node.args, **node.kwargs)
        return named[1] == 0 or named[2] is False
    value = graphs.value_of(node)
    converts = node.op == "call_method" and node.target in ("to", "type_as", *_CONVERSIONS.values())
    return (
        converts
        and "memory_format" not in node.kwargs
        and isinstance(value, Tensor)
        and value is graphs.value_of(node.args[0])
    )


def _bind_directly(node: fx.Node) -> None:
    if node.target == "to" and len(node.args) == 2 and not node.kwargs and isinstance(node.args[1], torch.dtype):
        if node.args[1] in _CONVERSIONS:  # `to` has several signatures to try
            node.target, node.args = _CONVERSIONS[node.args[1]], node.args[:1]
    elif node.target is F.layer_norm:
        node.target, node.args, node.kwargs = (torch.layer_norm, _layer_norm_arguments(*node.args, **node.kwargs), {})
    elif node.target is F.dropout and not (arguments := _dropout_arguments(*node.args, **node.kwargs))[3]:
        node.target, node.args, node.kwargs = torch.dropout, arguments[:3], {}


def _dropout_arguments(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> tuple[Any, ...]:
    return input, p, training, inplace


def _layer_norm_arguments(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...]:
    return input, normalized_shape, weight, bias, eps
