"""The command line: `amp-fx`, or `python -m amp_fx`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

import amp_fx
from amp_fx import demo
from amp_fx.compat import exports
from amp_fx.export import api, torch_files
from amp_fx.policy.files import built_in_names
from amp_fx.support.errors import AmpFxError, ArgumentError, NothingCastWarning, first_line, suggestion

_DTYPES = {
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. A failure is one line on standard error."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name or a reason may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch's, which the user of a command can do nothing about
            warnings.filterwarnings("default", module="amp_fx|__main__|runpy")
            return options.run(options) or 0
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        message = " ".join(str(error).split()) if isinstance(error, AmpFxError) else first_line(error)
        print(f"amp-fx: error: {message}", file=sys.stderr)
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"amp-fx: error: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="amp-fx", description="Mixed precision as explicit, bit-exact graphs.")
    parser.add_argument("--version", action="version", version=f"amp-fx {amp_fx.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int | None], name: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        added.set_defaults(run=run)
        return added

    convert, explain = command(_convert, "convert"), command(_explain, "explain")
    for each in (convert, explain):
        each.add_argument("model", type=Path, metavar="MODEL.pt2", help="an fp32 program, from a source that you trust")
        each.add_argument("--device", help="whose tensors are cast (default: where the program's are)")
        each.add_argument("--dtype", help=f"{', '.join(_DTYPES)} (default: the device's)")
        each.add_argument("--policy", metavar="NAME_OR_FILE", help="a built-in table or a policy file")
    convert.add_argument("--keep-io-types", action="store_true", help="keep the dtypes of the outputs")
    convert.add_argument("--format", help=f"{', '.join(api.FORMATS)} (default: by the suffix)")
    convert.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="the file to write")
    explain.add_argument("-o", "--output", type=Path, metavar="OUT", help="write .html, .svg or .dot, and do not print")
    command(_policy, "policy").add_argument("name", metavar="NAME", help=f"{', '.join(built_in_names())}, or a file")
    command(_demo, "demo")
    return parser


def _convert(options: argparse.Namespace) -> None:
    """Freeze an fp32 program in mixed precision, and export it."""
    api.choose_format(options.output, options.format)
    program = torch_files.read_pt2(options.model)
    mixed = _transform(program, options, keep_io_types=options.keep_io_types)
    if mixed.training:
        raise ArgumentError(f"{options.model} was exported in training mode. Call model.eval(), and export it again.")
    shapes = exports.dynamic_shapes_of(program, mixed)
    print(f"wrote {amp_fx.export(amp_fx.freeze(mixed), options.output, dynamic_shapes=shapes, format=options.format)}")


def _explain(options: argparse.Namespace) -> None:
    """Show the precision that each operator of an fp32 program would get, and why."""
    report = amp_fx.explain(_transform(torch_files.read_pt2(options.model), options))
    if options.output is None:
        print(report)
    else:
        report.save(options.output)
        print(f"wrote {options.output}")


def _policy(options: argparse.Namespace) -> None:
    """Print a table of rules."""
    print(amp_fx.Policy.load(options.name))


def _demo(options: argparse.Namespace) -> int:
    """Transform a small model, check it against eager autocast, and time both."""
    return demo.run()


def _transform(
    program: torch.export.ExportedProgram, options: argparse.Namespace, keep_io_types: bool = False
) -> torch.fx.GraphModule:
    name = options.dtype and options.dtype.lower().removeprefix("torch.")
    if name is not None and name not in _DTYPES:
        raise ArgumentError(f"Unknown --dtype {options.dtype!r}.{suggestion(name, _DTYPES)} Use {', '.join(_DTYPES)}.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NothingCastWarning)  # convert refuses, and explain shows it
        return amp_fx.transform(
            program, options.device, _DTYPES.get(name), policy=options.policy, keep_io_types=keep_io_types
        )
