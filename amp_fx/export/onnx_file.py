"""ONNX, through PyTorch's exporter."""

import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy
import torch

from amp_fx.compat import graphs, programs, sizes, tensors
from amp_fx.export import onnx_names
from amp_fx.export.tracing import Trace
from amp_fx.passes import marks, one_dtype
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError

if TYPE_CHECKING:
    import onnxruntime

_LATE_OPSET = 22  # the first in which convolution and pooling take bfloat16. It can also quantise to float8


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

    from amp_fx.export import onnx_dtypes

    program = trace.exported
    with programs.following_outputs(program):  # only now, since this changes bits that the tracing has compared
        one_dtype.unify_dtypes(graphs.all_nodes(program.graph_module), with_fp32_inside=True)
    programs.drop_provenance(program)
    programs.drop_fixed_outputs(program, str, int, float)
    _warn_of_size_limits(program)
    has_float8 = _has(program, FLOAT8)
    opset = _LATE_OPSET if has_float8 or _has(program, torch.bfloat16) else None
    with warnings.catch_warnings(action="ignore"), programs.quiet_logs(), programs.text_kept_out_of_code(program):
        exported = torch.onnx.export(program, (), opset_version=opset, verbose=False, optimize=False)
        assert exported is not None
        if has_float8:  # before a cast of a small weight is folded
            onnx_dtypes.quantise_to_float8(exported.model)
        exported.optimize()
    for node in exported.model.graph:
        node.metadata_props.clear()  # the source of each node, which can outweigh a small model
    if _needs_bfloat16(trace):
        onnx_dtypes.widen_where_no_kernel(exported.model)
    elif _has(program, torch.bfloat16):
        onnx_dtypes.remove_bfloat16(exported.model)
    onnx_names.rename(exported.model.graph, trace)
    exported.save(path)
    onnx.checker.check_model(path, full_check=True)


def load(trace: Trace, path: Path) -> Callable[..., object]:
    """The file, ready to call."""
    import onnx.reference

    session = None if _needs_bfloat16(trace) else _onnxruntime_session(path)
    if session is None:  # ONNX's own evaluator is slow, but has every kernel
        session = onnx.reference.ReferenceEvaluator(str(path))
        names = session.input_names
    else:
        names = [given.name for given in session.get_inputs()]

    def run(*args: object, **kwargs: object) -> list[torch.Tensor]:
        with warnings.catch_warnings(action="ignore"):  # NumPy's, of overflows that the check will name
            given = tensors.tensors_in((args, kwargs))
            given = given if _needs_bfloat16(trace) else [t.float() if t.dtype == torch.bfloat16 else t for t in given]
            found = session.run(None, dict(zip(names, map(_array, given), strict=True)))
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


def _needs_bfloat16(trace: Trace) -> bool:
    """Whether the user or the model's author has asked for it. A checkpoint may merely come in it."""
    decisions = filter(None, map(marks.decision_of, graphs.all_nodes(trace.exported.graph_module)))
    asked = {found.site.state.dtype(device) for found in decisions for device in found.site.state.enabled}
    asked |= {trace.settings.dtype, *trace.settings.rulebook.dtypes}
    return torch.bfloat16 in asked and _has(trace.exported, torch.bfloat16)


def _has(program: torch.export.ExportedProgram, dtype: torch.dtype) -> bool:
    return any(tensor.dtype == dtype for node in program.graph.nodes for tensor in graphs.tensors_of(node))


def _array(tensor: torch.Tensor) -> numpy.ndarray:
    import ml_dtypes  # which onnx needs too

    tensor = tensor.detach().cpu().contiguous()
    return (
        tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def _warn_of_size_limits(program: torch.export.ExportedProgram) -> None:
    limits = [node.meta[programs.SIZE_LIMIT] for node in program.graph.nodes if programs.SIZE_LIMIT in node.meta]
    for node in programs.user_inputs(program):
        for dim, (least, most) in enumerate(map(sizes.limits, getattr(graphs.value_of(node), "shape", ()))):
            bounds = [(words, bound) for words, bound in (("least", least), ("most", most)) if bound and least != most]
            limits += [f"{node.name} must have size at {words} {bound} in dimension {dim}" for words, bound in bounds]
    if limits := limits + programs.other_conditions(program):
        source.warn(f"The file holds only for some sizes, which ONNX cannot check: {'; '.join(limits)}.")
