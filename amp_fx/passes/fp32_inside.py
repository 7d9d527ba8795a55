"""For ONNX: a 16-bit kernel of PyTorch's works in float32 inside, and rounds once. An ONNX operator need not.

So each call is made in float32, and its result is cast back, unless it is known to round only once:
1. it moves, compares or selects values;
2. it is one step of arithmetic, and any number that it is given fits the dtype;
3. it is a matrix product or a convolution, for which runtimes have wide accumulators.

Recurrent layers are left out of 3, since onnxruntime's optimiser crashes on one in float16.
"""

import math

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import marks
from amp_fx.support.devices import LOW_DTYPES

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


def is_needed(node: fx.Node) -> bool:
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
