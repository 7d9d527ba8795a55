"""A product in float8 as nodes: each operand is quantised, and then they are multiplied."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.passes import marks, probe
from amp_fx.passes.marks import Decision, InFloat8
from amp_fx.runtime import float8 as runtime

_PRODUCTS = (runtime.linear_by_scaled_mm, runtime.linear_in_float32)


def write_out(node: fx.Node, action: InFloat8, decision: Decision) -> None:
    """Replace `node`, whose bias has been cast. New nodes must go before it."""
    operands, product = probe.operands(node), action.product
    given = [operands[position] for position in action.positions]
    result = runtime.build(
        product, given, None if product.bias is None else given[product.bias], _Nodes(node, decision)
    )
    graphs.set_value(result, graphs.value_of(node), like=node)  # the one with the right aliases
    graphs.replace(node, result)


class _Nodes:
    def __init__(self, original: fx.Node, decision: Decision) -> None:
        self._original, self._decision = original, decision

    def __call__(self, function: Callable[..., object], /, *args: Any) -> fx.Node:
        original, site, first = self._original, self._decision.site, args[0]
        if function is runtime.without_backward and not site.grad:
            return first
        node = original.graph.create_node("call_function", function, args, name=_name(function, args, original))
        fake = tensors.fake_mode_of(graphs.tensors_of(first)[0])
        with fake, torch.no_grad(), dispatcher.without_casting():
            graphs.set_value(node, function(*graphs.values_in(args)), like=original)
        marks.inherit_origin(node, original)
        marks.set_decision(
            node, replace(self._decision, pure=True) if function in _PRODUCTS else Decision(site, pure=True)
        )
        return node

    def example(self, value: fx.Node) -> Tensor:
        return graphs.value_of(value)


def _name(function: object, args: tuple[Any, ...], original: fx.Node) -> str | None:
    if function is operator.getitem:
        return f"{args[0].name.removesuffix('_quantised')}_{('fp8', 'scales')[args[1]]}"
    return (
        f"{args[0].name.rstrip('_')}_quantised"
        if function is runtime.quantise
        else original.name
        if function in _PRODUCTS
        else None
    )


def is_written_out(node: fx.Node) -> bool:
    """Whether `write_out` has made `node`, and it is no aten operator."""
    return node.target is runtime.quantise or node.target in _PRODUCTS


def drop_guards(graph: fx.Graph, *, only_of_weights: bool) -> None:
    """Let backward passes go unchecked: for frozen weights, or altogether for a graph that has checks of its own."""
    for guard in graph.find_nodes(op="call_function", target=runtime.without_backward):
        if only_of_weights:
            guard.update_arg(1, None)
        else:
            graphs.replace(guard, guard.args[0])
