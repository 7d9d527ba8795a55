"""ONNX, through PyTorch's exporter."""

import importlib.util
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor

from amp_fx.compat import graphs, programs, sizes, tensors
from amp_fx.export.tracing import Trace
from amp_fx.passes import one_dtype
from amp_fx.support import source
from amp_fx.support.errors import AmpFxError

if TYPE_CHECKING:
    import onnxruntime

_BFLOAT16_OPSET = 22  # the first in which convolution and pooling take bfloat16


def check_available() -> None:
    """Raise if the extra is not installed."""
    for name in ("onnx", "onnxscript"):
        try:
            importlib.import_module(name)
        except ImportError:
            raise AmpFxError(
                f'ONNX export needs {name}. Install the onnx extra: pip install ".[onnx]" in a clone.'
            ) from None


def write(trace: Trace, path: Path) -> None:
    """Write one file, or beyond 2 GB two, and check it."""
    import onnx

    program = trace.exported
    with programs.following_outputs(program):  # only now, since this changes bits that the tracing has compared
        one_dtype.unify_dtypes(graphs.all_nodes(program.graph_module), with_fp32_inside=True)
    programs.drop_provenance(program)
    _warn_of_size_limits(program)
    opset = _BFLOAT16_OPSET if _has_bfloat16(program) else None
    with warnings.catch_warnings(action="ignore"), programs.quiet_logs():
        exported = torch.onnx.export(program, (), opset_version=opset, verbose=False)
    assert exported is not None
    for node in exported.model.graph:
        node.metadata_props.clear()  # the source of each node, which can outweigh a small model
    _rename(exported.model.graph, trace)
    exported.save(path)
    onnx.checker.check_model(path, full_check=True)


def load(trace: Trace, path: Path) -> Callable[..., object]:
    """The file, ready to call."""
    import onnx.reference

    session = None if _has_bfloat16(trace.exported) else _onnxruntime_session(path)
    if session is None:  # ONNX's own evaluator is slow, but has every kernel
        session = onnx.reference.ReferenceEvaluator(str(path))
        names = session.input_names
    else:
        names = [given.name for given in session.get_inputs()]

    def run(*args: object, **kwargs: object) -> list[torch.Tensor]:
        with warnings.catch_warnings(action="ignore"):  # NumPy's, of overflows that the check will name
            found = session.run(None, dict(zip(names, map(_array, tensors.tensors_in((args, kwargs))), strict=True)))
        return [torch.tensor(array.astype("float32") if array.dtype.name == "bfloat16" else array) for array in found]

    return run


def _onnxruntime_session(path: Path) -> "onnxruntime.InferenceSession | None":
    """A session for the file, or None if onnxruntime is not installed or lacks a kernel."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    import onnxruntime

    try:
        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return None


def _has_bfloat16(program: torch.export.ExportedProgram) -> bool:
    return any(tensor.dtype == torch.bfloat16 for node in program.graph.nodes for tensor in graphs.tensors_of(node))


def _array(tensor: torch.Tensor) -> numpy.ndarray:
    import ml_dtypes  # which onnx needs too

    tensor = tensor.detach().cpu().contiguous()
    return (
        tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def _warn_of_size_limits(program: torch.export.ExportedProgram) -> None:
    limits = [node.meta[programs.AT_LEAST_TWO] for node in program.graph.nodes if programs.AT_LEAST_TWO in node.meta]
    for node in programs.user_inputs(program):
        for dim, (least, most) in enumerate(map(sizes.limits, getattr(graphs.value_of(node), "shape", ()))):
            bounds = [(words, bound) for words, bound in (("least", least), ("most", most)) if bound and least != most]
            limits += [f"{node.name} must have size at {words} {bound} in dimension {dim}" for words, bound in bounds]
    if limits:
        source.warn(f"The file holds only for some sizes, which ONNX cannot check: {'; '.join(limits)}.")


# The model's own names for the inputs, outputs and axes. Those of a cache are optimum's.


if TYPE_CHECKING:
    import onnx_ir

_CACHE_NAMES = ("cache", "past_key_values")
_KINDS = ("key", "value")


def _rename(graph: "onnx_ir.Graph", trace: Trace) -> None:
    """Change the names in the ONNX `graph` that was made from `trace`."""
    program = trace.exported
    args, kwargs = program.example_inputs
    given = dict(zip((*trace.argument_names[: len(args)], *kwargs), (*args, *kwargs.values()), strict=True))
    leaves = tensors.tree_flatten_with_path(given)[0]
    leaves = leaves if len(leaves) == len(graph.inputs) else [leaf for leaf in leaves if isinstance(leaf[1], Tensor)]
    wanted = {
        value: _name(path, "past_key_values", trace) for value, (path, _) in zip(graph.inputs, leaves, strict=True)
    }
    results = tensors.tree_unflatten(
        graphs.values_in(program.graph.output_node().args[0])[-program.call_spec.out_spec.num_leaves :],
        program.call_spec.out_spec,
    )
    found = tensors.tree_flatten_with_path(results if isinstance(results, dict) else {"output": results})[0]
    found = found if len(found) == len(graph.outputs) else [leaf for leaf in found if isinstance(leaf[1], Tensor)]
    for output, (path, _) in zip(graph.outputs, found, strict=False):
        name = _name(path, "present", trace)
        wanted.setdefault(output, f"{name}_output" if name in wanted.values() else name)
    values = [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in (*values, *graph.initializers.values()):
        if value in wanted:
            value.name = wanted[value]
        elif value.name in wanted.values():
            value.name += "_inner"
    _name_axes(graph, values)


def _name(path: tensors.KeyPath, for_cache: str, trace: Trace) -> str:
    first, *rest = tensors.key_names(path)
    if first in (*_CACHE_NAMES, trace.cache_name) and len(rest) == 2 and rest[1] in (0, 1):
        return f"{for_cache}.{rest[0]}.{_KINDS[rest[1] == 1]}"
    return "_".join(map(str, (first, *rest)))


def _name_axes(graph: "onnx_ir.Graph", values: "list[onnx_ir.Value]") -> None:
    names: dict[str, str] = {}
    for given in sorted(graph.inputs, key=lambda value: "mask" in value.name):
        for axis, size in enumerate(given.shape or ()):
            if not isinstance(size, int) and str(size.value).isidentifier() and size.value not in names:
                name = _axis_name(given.name, axis, len(given.shape))
                names[size.value] = f"{given.name}_{name}" if name in names.values() else name
    for value in values:
        if value.shape is not None and not value.shape.is_static():
            value.shape = shape = value.shape.copy()
            for axis, size in enumerate(shape):
                if not isinstance(size, int) and size.value:
                    text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)
                    shape[axis] = int(text) if text.isdigit() else text


def _axis_name(given: str, axis: int, rank: int) -> str:
    if axis == 0:
        return "batch_size"
    if given.startswith("past_key_values."):
        return "past_sequence_length"
    return "sequence_length" if axis == 1 and rank <= 3 else f"{given}_dim_{axis}"
