"""ONNX, through PyTorch's exporter."""

import importlib
import operator
import warnings
from pathlib import Path

import torch

from amp_fx.compat import exports, graphs, tensors
from amp_fx.export.plain import size_conditions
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


def write(program: torch.export.ExportedProgram, path: Path) -> None:
    """Write one file, or beyond 2 GB two, and check it."""
    import onnx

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
    limits = [
        f"{node.name} {wording}"
        for node in program.graph.find_nodes(op="placeholder")
        if isinstance(value := graphs.value_of(node), torch.Tensor)
        for relation, _, _, wording in size_conditions(value)
        if relation is not operator.eq
    ]
    if limits:
        source.warn(f"The file holds only for some sizes, which ONNX cannot check: {'; '.join(limits)}.")
