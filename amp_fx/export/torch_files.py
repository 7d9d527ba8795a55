"""PyTorch's own formats: `.pt2` and TorchScript."""

import io
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import graphs, programs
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
    programs.require_dtypes(program)
    programs.drop_unread_weights(program)
    programs.drop_provenance(program)
    with _DeferredErrorFile(path) as file:
        torch.export.save(program, file)


class _DeferredErrorFile(io.FileIO):
    """A file that raises a write's error, such as a full disk, only when it is closed.

    If PyTorch's writer meets such an error, it ends the process.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w")
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self._error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return size

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self._error is not None:
            raise self._error


def load_pt2(trace: Trace, path: Path) -> Callable[..., object]:
    """The file, ready to call."""
    return read_pt2(path).module()


def load_torchscript(trace: Trace, path: Path) -> Callable[..., object]:
    """The file, ready to call."""
    with warnings.catch_warnings(action="ignore"):
        return plain.by_position(torch.jit.load(path))


def read_pt2(path: Path) -> torch.export.ExportedProgram:
    """Load a program. This unpickles, so the file must come from a trusted source."""
    try:
        with path.open("rb") as file, programs.quiet_logs(), programs.reading_any_container():
            if file.read(2) == b"PK" and not zipfile.is_zipfile(file):
                raise ArgumentError(f"{path} is truncated: its archive has no end. Copy or export it again.")
            file.seek(0)
            program = torch.export.load(file)
    except ArgumentError:
        raise
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        cause = "" if "warnings above" in str(error) else f" ({first_line(error)[:120]})"  # which are not shown
        raise ArgumentError(
            f"{path} is not a whole .pt2 file that this PyTorch can load{cause}. "
            "Make one with torch.export.save, not torch.save."
        ) from error
    if program.example_inputs is None:
        raise ArgumentError(f"{path} has no example inputs. Save the program as torch.export.export returns it.")
    return program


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
            programs.make_scriptable(node)
        elif node.op == "placeholder":
            node.type = _annotation(graphs.value_of(node))
    module.recompile()
    with warnings.catch_warnings(action="ignore"):  # of its deprecation, which the user's choice has settled
        scripted = torch.jit.script(module.eval())
        with _DeferredErrorFile(path) as file:
            torch.jit.save(scripted, file)


def _annotation(example: object) -> object:
    if isinstance(example, Tensor):
        return Tensor
    if isinstance(example, dict):
        return dict[str, Tensor]
    if isinstance(example, list | tuple):
        return list[Tensor] if isinstance(example, list) else tuple[tuple(map(_annotation, example))]  # type: ignore[misc]
    return None if example is None else int if isinstance(example, torch.SymInt) else type(example)
