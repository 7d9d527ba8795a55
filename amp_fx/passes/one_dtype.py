"""Gives each operator inputs of one floating dtype. PyTorch lets many mix them, and ONNX does not."""

import functools
import operator
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import fp32_inside, marks
from amp_fx.passes.marks import Conversion
from amp_fx.passes.sharing import Caster, Form

# These take only a dtype, a shape or nothing at all from their other tensor.
_EXEMPT = {"aten.copy", "aten.expand_as", "aten.reshape_as", "aten.to", "aten.type_as", "aten.view_as"}


def unify_dtypes(nodes: Iterable[fx.Node], *, with_fp32_inside: bool = False) -> None:
    """Compute each mixed call in the widest of its dtypes, as its kernel does, and cast the result back."""
    caster = Caster(Form.EXPORTED)
    for call in nodes:
        with tensors.no_modes():
            needs_fp32 = with_fp32_inside and fp32_inside.is_needed(call)
            node = fp32_inside.out_of_place(call) if needs_fp32 and graphs.is_in_place(call) else call
            if node is None or not isinstance(node.target, Op) or graphs.is_in_place(node):
                continue
            given = {
                source: value.dtype for source in node.all_input_nodes if _is_floating(value := graphs.value_of(source))
            }
            dtypes = {*given.values(), torch.float32} if needs_fp32 else set(given.values())
            if len(dtypes) > 1 and dispatcher.packet_name(node.target) not in _EXEMPT:
                _widen(node, given, functools.reduce(torch.promote_types, dtypes), caster)


def _widen(node: fx.Node, given: dict[fx.Node, torch.dtype], wide: torch.dtype, caster: Caster) -> None:
    with node.graph.inserting_before(node):
        for source in [source for source, dtype in given.items() if dtype != wide]:
            node.replace_input_with(source, _like(caster.convert(source, Conversion(wide)), node))
    unpacked = [user for user in node.users if user.target is operator.getitem]
    if isinstance(value := graphs.value_of(node), tuple | list):
        with tensors.fake_mode_of(tensors.tensors_in(value)[0]):
            graphs.set_value(
                node, type(value)(item.to(wide) if _is_floating(item) else item for item in value), like=node
            )
    for result in [node] if isinstance(graphs.value_of(node), Tensor) else unpacked:
        value = graphs.value_of(result)
        if _is_floating(value) and value.dtype != wide:
            with node.graph.inserting_after(result):
                back = _like(caster.convert(result, Conversion(value.dtype, is_of_result=True)), node)
            result.replace_all_uses_with(back, delete_user_cb=lambda user, back=back: user is not back)  # type: ignore[misc]
            graphs.note_replacement(result, back)
            with tensors.fake_mode_of(value):
                graphs.set_value(result, value.to(wide), like=result)


def _like(cast: fx.Node, original: fx.Node) -> fx.Node:
    marks.inherit_origin(cast, original)
    return cast


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
