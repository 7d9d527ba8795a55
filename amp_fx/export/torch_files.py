"""PyTorch's own formats: `.pt2` and TorchScript."""

import re
import warnings
from pathlib import Path

import torch
from torch import Tensor

from amp_fx.compat import exports, graphs
from amp_fx.compat.dispatcher import Op
from amp_fx.export import gradients, plain
from amp_fx.export.tracing import Trace
from amp_fx.passes import checks
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line


def write_pt2(trace: Trace, path: Path) -> None:
    """Write what `torch.export.load` reads."""
    program = trace.exported
    for name in (*program.state_dict, *program.constants):
        if re.search(r'["\\\n\r]', name):  # loading would write it into Python code, unescaped
            raise AmpFxError(f'The pt2 format cannot hold the name {name!r}. Rename it, or use format="python".')
    exports.require_dtypes(program)
    exports.drop_provenance(program)
    with path.open("wb") as file:
        torch.export.save(program, file)


def read_pt2(path: Path) -> torch.export.ExportedProgram:
    """Load a program. This unpickles, so the file must come from a trusted source."""
    try:
        with path.open("rb") as file, exports.quiet_logs():
            return torch.export.load(file)
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise ArgumentError(
            f"{path} is not a whole .pt2 file that this PyTorch can load ({first_line(error)[:120]}). "
            "Make one with torch.export.save."
        ) from error


def check_torchscript() -> None:
    """Raise if this PyTorch has dropped TorchScript."""
    if not hasattr(torch.jit, "script"):
        raise AmpFxError(f"PyTorch {torch.__version__} has no TorchScript. Export to .pt2 instead.")


def write_torchscript(trace: Trace, path: Path) -> None:
    """Script the graph. Tracing it would fix its sizes."""
    module = plain.module_of(trace)
    gradients.inline_grad_regions(module)
    checks.drop_container_checks(module.graph)  # the annotations stand for them
    for node in list(module.graph.nodes):
        if name := graphs.higher_order_name(node):
            raise AmpFxError(f"The torchscript format cannot hold the operator {name}. Export to .pt2 instead.")
        if isinstance(node.target, Op):
            exports.make_scriptable(node)
        elif node.op == "placeholder":
            node.type = _annotation(graphs.value_of(node))
    module.recompile()
    with warnings.catch_warnings(action="ignore"):  # of its deprecation, which the user's choice has settled
        torch.jit.script(module.eval()).save(str(path))


def _annotation(example: object) -> object:
    if isinstance(example, Tensor):
        return Tensor
    if isinstance(example, dict):
        return dict[str, Tensor]
    if isinstance(example, list | tuple):
        return list[Tensor] if isinstance(example, list) else tuple[tuple(map(_annotation, example))]  # type: ignore[misc]
    return None if example is None else int if isinstance(example, torch.SymInt) else type(example)
