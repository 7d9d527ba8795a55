"""PyTorch's own formats: `.pt2` and TorchScript."""

import io
import operator
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Optional

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, programs
from amp_fx.compat.dispatcher import Op
from amp_fx.export import gradients, lookalikes, modes, plain, portable
from amp_fx.export.modes import Mode
from amp_fx.export.tracing import Trace
from amp_fx.passes import checks
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line


def write_pt2(trace: Trace, path: Path) -> None:
    """Write what `torch.export.load` reads."""
    program = trace.exported
    if Mode.KEY_ORDER in trace.modes:
        raise AmpFxError(
            "The model depends on the order of a dictionary among its arguments, which a pt2 file cannot check. "
            'Make it look the items up by key, or use format="python".'
        )
    if trace.modes & (Mode.GRAD | Mode.HISTORY):
        raise AmpFxError(
            "The model depends on whether gradients are recorded, which a pt2 file cannot check. Export it frozen."
        )
    if trace.gradients.lost:  # the file would give other gradients than the model does
        programs.detach_outputs(program)
    programs.add_conditions(program, lookalikes.conditions(program, trace.modes))
    programs.require_dtypes(program)
    programs.require_uncast(program, modes.uncast_dtype(program.graph_module, trace.settings))
    programs.drop_fixed_outputs(program, str)
    programs.drop_unread_weights(program)
    programs.drop_provenance(program)
    with programs.text_kept_out_of_code(program), _DeferredErrorFile(path) as file:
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
    return _read(path).module()


def load_torchscript(trace: Trace, path: Path) -> Callable[..., object]:
    """The file, ready to call."""
    with warnings.catch_warnings(action="ignore"):
        return plain.called_like_the_model(torch.jit.load(path))


def read_pt2(path: Path) -> torch.export.ExportedProgram:
    """Load a program that has an example. This unpickles, so the file must come from a trusted source."""
    if (program := _read(path)).example_inputs is None:
        raise ArgumentError(f"{path} has no example inputs. Save the program as torch.export.export returns it.")
    return program


def _read(path: Path) -> torch.export.ExportedProgram:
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
    return program


def check_torchscript() -> None:
    """Raise if this PyTorch has dropped TorchScript."""
    if not hasattr(torch.jit, "script"):
        raise AmpFxError(f"PyTorch {torch.__version__} has no TorchScript. Export to .pt2 instead.")


def write_torchscript(trace: Trace, path: Path) -> None:
    """Script the graph. Tracing it would fix its sizes."""
    if Mode.SEQUENCES in trace.modes:
        raise AmpFxError("The model tells a list from a tuple, which TorchScript does not. Export to .pt2 instead.")
    module = plain.module_of(trace)
    gradients.inline_grad_regions(module)
    portable.anchor_to_inputs(module)
    checks.drop_type_checks(module.graph)
    modes.add_checks(module, trace.modes & ~(Mode.GRAD | Mode.HISTORY), trace.settings, is_traced_again=False)
    for node in list(module.graph.nodes):
        if name := graphs.higher_order_name(node):
            raise AmpFxError(f"The torchscript format cannot hold the operator {name}. Export to .pt2 instead.")
        if isinstance(node.target, Op):
            programs.make_scriptable(node)
        elif node.op == "placeholder":
            _annotate(node)
        elif node.target in (operator.eq, operator.ne) and node.args[1] is None:
            graphs.retarget(node, programs.IS if node.target is operator.eq else programs.IS_NOT)
    module.recompile()
    with warnings.catch_warnings(action="ignore"):  # of its deprecation, which the user's choice has settled
        scripted = torch.jit.script(module)
        with _DeferredErrorFile(path) as file:
            torch.jit.save(scripted, file)


def _annotate(placeholder: fx.Node) -> None:
    example = placeholder.args[0] if checks.is_check(placeholder) else graphs.value_of(placeholder)
    kind: Any = _annotation(example)
    placeholder.type = Optional[kind or Tensor] if kind is None or placeholder.args == (None,) else kind  # noqa: UP045
    if kind is not None and placeholder.args == (None,):
        with checks.at_start(placeholder.graph):
            given = placeholder.graph.call_function(programs.UNWRAP_OPTIONAL, (placeholder,))
        placeholder.replace_all_uses_with(given, delete_user_cb=lambda user: user is not given)


def _annotation(example: object) -> object:
    if isinstance(example, Tensor):
        return Tensor
    if isinstance(example, dict):
        return dict[str, Tensor]
    if isinstance(example, list | tuple):
        return list[Tensor] if isinstance(example, list) else tuple[tuple(map(_annotation, example))]  # type: ignore[misc]
    return None if example is None else int if isinstance(example, torch.SymInt) else type(example)
