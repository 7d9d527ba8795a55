"""ONNX, through PyTorch's exporter."""

import importlib
import warnings
from pathlib import Path

import torch

from amp_fx.compat import exports, graphs, sizes, tensors
from amp_fx.export.tracing import Trace
from amp_fx.support import source
from amp_fx.support.errors import AmpFxError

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
    exports.drop_provenance(program)
    _warn_of_size_limits(program)
    values = tensors.tensors_in([graphs.value_of(node) for node in program.graph.nodes])
    opset = _BFLOAT16_OPSET if any(each.dtype == torch.bfloat16 for each in values) else None
    keys = program.call_spec.out_spec.context if program.call_spec.out_spec.type is dict else []
    names = list(map(str, keys)) if len(keys) == program.call_spec.out_spec.num_leaves else None
    with warnings.catch_warnings(action="ignore"), exports.quiet_logs():
        exported = torch.onnx.export(program, (), opset_version=opset, output_names=names, verbose=False)
    assert exported is not None
    for node in exported.model.graph:
        node.metadata_props.clear()  # the source of each node, which can outweigh a small model
    exported.save(path)
    onnx.checker.check_model(path, full_check=True)


def _warn_of_size_limits(program: torch.export.ExportedProgram) -> None:
    limits = [node.meta[exports.AT_LEAST_TWO] for node in program.graph.nodes if exports.AT_LEAST_TWO in node.meta]
    for node in exports.user_inputs(program):
        for dim, (least, most) in enumerate(map(sizes.limits, getattr(graphs.value_of(node), "shape", ()))):
            bounds = [(words, each) for words, each in (("least", least), ("most", most)) if each and least != most]
            limits += [f"{node.name} must have size at {words} {each} in dimension {dim}" for words, each in bounds]
    if limits:
        source.warn(f"The file holds only for some sizes, which ONNX cannot check: {'; '.join(limits)}.")
