"""For ONNX: gives each operator inputs of one floating dtype. PyTorch lets many mix them, and ONNX does not.

And a 16-bit kernel of PyTorch's works in float32 inside, and rounds once. An ONNX operator need not.

So each call is made in float32, and its result is cast back, unless it is known to round only once:
1. it moves, compares or selects values;
2. it is one step of arithmetic, and any number that it is given fits the dtype;
3. it is a matrix product or a convolution, for which runtimes have wide accumulators.

Recurrent layers are left out of 3, since onnxruntime's optimiser crashes on one in float16.
"""

import functools
import math
import operator
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import marks
from amp_fx.passes.marks import Conversion
from amp_fx.passes.sharing import Caster, Form
from amp_fx.support.devices import LOW_DTYPES

# These take only a dtype, a shape or nothing at all from their other tensor.
_EXEMPT = {"aten.copy", "aten.expand_as", "aten.reshape_as", "aten.to", "aten.type_as", "aten.view_as"}


def unify_dtypes(nodes: Iterable[fx.Node], *, with_fp32_inside: bool = False) -> None:
    """Compute each mixed call in the widest of its dtypes, as its kernel does, and cast the result back."""
    caster = Caster(Form.EXPORTED)
    for call in nodes:
        with tensors.no_modes():
            needs_fp32 = with_fp32_inside and needs_fp32_inside(call)
            node = out_of_place(call) if needs_fp32 and graphs.is_in_place(call) else call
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


# Where that dtype is float32


_MOVES = """
    _to_copy _unsafe_view amax amin argmax argmin cat clone concat copy dropout embedding flip gather index
    index_copy index_put index_select lift_fresh_copy masked_fill max max_pool1d max_pool2d max_pool3d min pad
    pixel_shuffle repeat repeat_interleave roll scatter slice_scatter sort stack tile to topk tril triu type_as
    upsample_nearest2d where
"""
_ONE_STEP = """
    abs add clamp cos div eq exp ge gt hardtanh isinf isnan le leaky_relu lt maximum minimum mul ne neg relu relu6
    rsub sigmoid sin sqrt sub tanh
"""
_PRODUCTS = """
    addmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum linear
    matmul mm
"""
_SAFE = {*_MOVES.split(), *_ONE_STEP.split(), *_PRODUCTS.split()}


def needs_fp32_inside(node: fx.Node) -> bool:
    """Whether `node` is a 16-bit call that has to be made in float32."""
    op, given = node.target, [graphs.value_of(source) for source in node.all_input_nodes]
    low = next((tensor.dtype for tensor in tensors.tensors_in(given) if tensor.dtype in LOW_DTYPES), None)
    if not isinstance(op, Op) or op.namespace != "aten" or low is None or not graphs.tensors_of(node):
        return False
    name, plain = dispatcher.packet_name(op).removeprefix("aten.").rstrip("_"), [*node.args, *node.kwargs.values()]
    names_dtype = any(isinstance(argument, torch.dtype) and argument != torch.float32 for argument in plain)
    if op.is_view or names_dtype or name.startswith(("new_", "fill", "zero")) or name.endswith(("_like", "_as")):
        return False
    if name not in _SAFE:
        return True
    is_scaled = any(node.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta"))
    return is_scaled or (name in _ONE_STEP.split() and not all(_fits(argument, low) for argument in plain))


def _fits(argument: object, dtype: torch.dtype) -> bool:
    if isinstance(argument, fx.Node):  # a size, or an integer tensor, may be any number
        value = graphs.value_of(argument)
        return isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.bool)
    if not isinstance(argument, int | float) or not argument or not math.isfinite(argument):
        return True
    return torch.finfo(dtype).tiny <= abs(argument) <= torch.finfo(dtype).max


def out_of_place(node: fx.Node) -> fx.Node | None:
    """Split a call that writes to its first argument into the call and a copy. Returns the call."""
    op, value = node.target, graphs.value_of(node)
    name = str(op).replace("_.", ".")
    if not isinstance(functional := dispatcher.find_op(name), Op) or functional is op:
        return None
    with node.graph.inserting_before(node):
        made = node.graph.call_function(functional, node.args, node.kwargs)
    with tensors.fake_mode_of(value):
        graphs.set_value(made, value.clone(), like=node)
    marks.inherit_origin(made, node)
    node.args, node.kwargs = (node.args[0], made), {}
    graphs.retarget(node, torch.ops.aten.copy_.default)
    return made
