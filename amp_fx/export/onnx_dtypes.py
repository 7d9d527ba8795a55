"""bfloat16 and float8 in an ONNX graph. The standard allows them far more widely than onnxruntime has kernels."""

from collections.abc import Iterable, Iterator

import numpy
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass

_NARROW, _WIDE = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_NEGLIGIBLE = 2**-13  # as a relative error. It comes from the few values that are too small for float16
# The operators that onnxruntime's CUDA provider runs in bfloat16, as of 1.32, or that need no kernel.
_HAS_KERNEL = frozenset(
    """
    Abs Add Cast CastLike Concat Constant ConstantOfShape Conv Cos Div Erf Exp Expand Flatten Gather GatherElements
    Gelu Gemm Identity If Loop MatMul Max Min Mul Neg Relu Reshape Scan ScatterElements ScatterND SequenceAt
    SequenceConstruct SequenceInsert Shape Sigmoid Sin Size Slice Softmax Split SplitToSequence Sqrt Squeeze Sub Tanh
    Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)


def widen_where_no_kernel(model: ir.Model) -> None:
    """Compute each other bfloat16 operator in float32, between casts."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)  # the exporter leaves some values without a type
    for node in [node for node in model.graph.all_nodes() if node.op_type not in _HAS_KERNEL]:
        for place, given in enumerate(node.inputs):
            if given is not None and given.dtype == _NARROW:
                node.prepend(cast := _cast(given, _WIDE))
                node.replace_input_with(place, cast.outputs[0])
        for result in _narrow(node.outputs):
            _cast_after(result, node)
            if "dtype" in node.attributes:
                node.attributes["dtype"] = ir.AttrInt64("dtype", _WIDE)
    NameFixPass()(model)


def _narrow(values: Iterable[ir.Value]) -> Iterator[ir.Value]:
    return (value for value in values if value.dtype == _NARROW)


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype, node.outputs[0].shape = dtype, value.shape
    return node


def _cast_after(result: ir.Value, node: ir.Node) -> None:
    """Let `result` be float32, and its users get what they got."""
    uses, outputs = list(result.uses()), node.graph.outputs
    node.append(cast := _cast(result, _NARROW))
    result.dtype = _WIDE
    for user, place in uses:
        user.replace_input_with(place, cast.outputs[0])
    for place in [place for place, output in enumerate(outputs) if output is result]:
        outputs[place] = cast.outputs[0]


def remove_bfloat16(model: ir.Model) -> None:
    """For a float16 file of a bfloat16 checkpoint. Such values become float32, and weights float16 if they fit."""
    for graph in (model.graph, *model.graph.subgraphs()):
        for weight in list(_narrow(graph.initializers.values())):
            _store_without_bfloat16(weight, graph)
        for value in _narrow((*graph.inputs, *(result for node in graph for result in node.outputs))):
            value.dtype = _WIDE
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype") and attribute.value == _NARROW:
                    node.attributes[name] = ir.AttrInt64(name, _WIDE)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _NARROW:
                    node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype("float32")))
    NameFixPass()(model)


def _store_without_bfloat16(weight: ir.Value, graph: ir.Graph) -> None:
    wide = weight.const_value.numpy().astype("float32")
    with numpy.errstate(over="ignore", invalid="ignore"):
        half = wide.astype("float16")
        fits = numpy.linalg.norm(half - wide) <= numpy.linalg.norm(wide) * _NEGLIGIBLE
    weight.const_value = ir.tensor(half if fits else wide, name=weight.name)
    weight.dtype = weight.const_value.dtype
    if fits:
        uses = list(weight.uses())
        graph.insert_before(graph[0], cast := _cast(weight, _WIDE))
        for user, place in uses:
            user.replace_input_with(place, cast.outputs[0])


def quantise_to_float8(model: ir.Model) -> None:
    """Let `QuantizeLinear` make each float8 value, and `DequantizeLinear` alone read it. The scales stay apart."""
    graph, float8 = model.graph, ir.DataType.FLOAT8E4M3FN
    one, zero = (
        ir.val(name, const_value=ir.tensor(numpy.array(number, dtype.numpy()), name=name))
        for name, number, dtype in (("float8.scale", 1, _WIDE), ("float8.zero_point", 0, float8))
    )
    sources = [weight for weight in graph.initializers.values() if weight.dtype == float8]
    for node in graph.all_nodes():
        if node.op_type == "Cast" and node.attributes["to"].value == float8:
            node.op_type = "QuantizeLinear"
            node.attributes.clear()
            node.resize_inputs(3)
            node.replace_input_with(1, one)
            node.replace_input_with(2, zero)
            sources.append(node.outputs[0])
        else:  # a view, which now gets float32
            for result in (result for result in node.outputs if result.dtype == float8):
                result.dtype = _WIDE
    for source in sources:
        uses, node = list(source.uses()), ir.node("DequantizeLinear", [source, one])
        node.outputs[0].dtype, node.outputs[0].shape = _WIDE, source.shape
        maker = source.producer()
        graph.insert_before(graph[0], node) if maker is None else maker.append(node)
        for user, place in uses:
            user.replace_input_with(place, node.outputs[0])
    for constant in (one, zero):
        graph.register_initializer(constant)
    NameFixPass()(model)
