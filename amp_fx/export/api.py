"""`export`: picks the format, traces the module, and writes the file atomically."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from amp_fx.export import onnx_file, python_folder, self_check, torch_files, tracing
from amp_fx.export.tracer import Shapes
from amp_fx.export.tracing import Trace
from amp_fx.support import atomic
from amp_fx.support.batches import Inputs, Keywords
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line, suggestion


@dataclass(frozen=True)
class Format:
    """How one kind of file is made."""

    write: Callable[[Trace, Path], None]
    load: self_check.Load
    suffixes: tuple[str, ...] = ()
    is_folder: bool = False
    keeps_grad: bool = False
    is_onnx: bool = False
    is_exact: bool = True
    check_available: Callable[[], None] = lambda: None
    check_replaceable: Callable[[Path], None] = lambda path: None


FORMATS = {
    "pt2": Format(torch_files.write_pt2, torch_files.load_pt2, (".pt2",), keeps_grad=True),
    "onnx": Format(
        onnx_file.write,
        onnx_file.load,
        (".onnx",),
        is_onnx=True,
        is_exact=False,
        check_available=onnx_file.check_available,
    ),
    "torchscript": Format(
        torch_files.write_torchscript,
        torch_files.load_torchscript,
        is_exact=False,
        check_available=torch_files.check_torchscript,
    ),
    "python": Format(
        python_folder.write, python_folder.load, is_folder=True, check_replaceable=python_folder.check_replaceable
    ),
}


def export(
    mixed: nn.Module,
    path: str | os.PathLike[str],
    *,
    example_inputs: Inputs = None,
    example_kwargs: Keywords = None,
    dynamic_shapes: Shapes = None,
    format: str | None = None,
    check: bool = True,
) -> Path:
    """Write `mixed` to a file that runs without amp_fx and without autocast, and return its path.

    Args:
        mixed: a transformed or frozen module. A frozen one gives a file of about half the size.
        path: a `.pt2` or `.onnx` file, or any path together with `format`.
        example_inputs: by default, those that `transform` was given, or else those of the first call.
        example_kwargs: likewise.
        dynamic_shapes: as for `torch.export.export`. By default, all that the model allows; `{}` for none.
        format: `pt2`, `onnx`, `torchscript` or `python`.
        check: load the file and run the example before anything is replaced. That takes memory for the file's weights.

    Example:
        >>> mixed = amp_fx.transform(torch.nn.Linear(4, 2), "cpu", example_inputs=torch.randn(3, 4))
        >>> path = amp_fx.export(mixed, "linear.pt2")
        >>> torch.export.load(path).module()(torch.randn(5, 4)).dtype
        torch.bfloat16
    """
    destination = atomic.as_path(path)
    example = tracing.example_for(mixed, example_inputs, example_kwargs)
    name, chosen = choose_format(destination, format)
    chosen.check_replaceable(destination)
    with atomic.staged(destination, folder=chosen.is_folder) as scratch:
        trace = tracing.trace(
            mixed, example, dynamic_shapes, keeps_grad=chosen.keeps_grad, for_file=True, for_onnx=chosen.is_onnx
        )
        try:
            chosen.write(trace, scratch)
        except (AmpFxError, OSError):
            raise
        except Exception as error:
            raise AmpFxError(f"The {name} format cannot hold this model: {first_line(_root(error))}") from error
        if check:
            self_check.run(trace, scratch, chosen.load, is_exact=chosen.is_exact)
    return destination


def choose_format(path: Path, name: str | None) -> tuple[str, Format]:
    """The format that was named, or else the one that the suffix stands for. It is checked to be usable."""
    if name is None:
        name = next((key for key, known in FORMATS.items() if path.suffix.lower() in known.suffixes), None)
    if name is None:
        raise ArgumentError(
            f"Unknown suffix {path.suffix!r} in {path}. Use .pt2 or .onnx, or name the format: {', '.join(FORMATS)}."
        )
    key = str(name).lower().lstrip(".")
    if key not in FORMATS:
        raise ArgumentError(f"Unknown format {name!r}.{suggestion(key, FORMATS)} The formats are {', '.join(FORMATS)}.")
    FORMATS[key].check_available()
    return key, FORMATS[key]


def _root(error: BaseException) -> BaseException:
    """The innermost cause of an exporter's error, since only that one names the operator."""
    return error if error.__cause__ is None else _root(error.__cause__)
