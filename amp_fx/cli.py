"""The command line: `amp-fx`, or `python -m amp_fx`."""

import argparse
import io
import itertools
import os
import shlex
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

import amp_fx
from amp_fx import demo
from amp_fx.compat import programs
from amp_fx.export import api, torch_files
from amp_fx.module.mixed import session_of
from amp_fx.numerics import data_files
from amp_fx.policy.files import built_in_names
from amp_fx.support import atomic
from amp_fx.support.batches import Batch
from amp_fx.support.devices import LOW_DTYPES, dtype_name, parsed_dtype, size_name
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. A failure is one line on standard error."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name or a reason may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch's, which the user of a command can do nothing about
            warnings.filterwarnings("default", module="amp_fx|__main__|runpy")
            warnings.showwarning = _show_warning
            return options.run(options) or 0
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        message = " ".join(str(error).split()) if isinstance(error, AmpFxError) else first_line(error)
        print(f"amp-fx: error: {message.replace('check=False', '--no-check')}", file=sys.stderr)
        return 1


def _show_warning(message: Warning | str, *origin: object, **named: object) -> None:
    print(f"amp-fx: warning: {message}", file=sys.stderr)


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
    compare, tune = command(_compare, "compare"), command(_tune, "tune")
    for subparser in (convert, explain, compare, tune):
        subparser.add_argument("model", type=Path, metavar="MODEL.pt2", help="a program, from a source that you trust")
        subparser.add_argument("--device", help="whose tensors are cast (default: where the program's are)")
        subparser.add_argument("--dtype", help="float16 or bfloat16 (default: the device's)")
        subparser.add_argument("--policy", metavar="NAME_OR_FILE", help="a built-in table or a policy file")
    for subparser in (compare, tune):
        subparser.add_argument(
            "--data",
            type=Path,
            nargs="+",
            action="extend",
            metavar="FILE",
            help=".npz or .safetensors, one batch each, keyed by argument name (default: the program's example)",
        )
    compare.add_argument("--table", action="store_true", help="also print the measures of every module")
    tune.add_argument("--rtol", type=float, help="the relative error that an output may have")
    tune.add_argument(
        "--dtypes",
        nargs="+",
        action="extend",
        default=[],
        metavar="DTYPE",
        help="what layers may get beside float32: float16, bfloat16, float8",
    )
    tune.add_argument("--plot", type=Path, metavar="OUT.png", help="with float8, draw error against size")
    tune.add_argument("-o", "--output", type=Path, required=True, metavar="POLICY.toml", help="the file to write")
    convert.add_argument("--compact", action="store_true", help="store embeddings and all other matrices in 16 bits")
    convert.add_argument("--no-check", action="store_true", help="do not load and run the file before it is kept")
    convert.add_argument("--keep-io-types", action="store_true", help="keep the dtypes of the outputs")
    convert.add_argument("--format", help=f"{', '.join(api.FORMATS)} (default: by the suffix)")
    convert.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="the file to write")
    explain.add_argument("-o", "--output", type=Path, metavar="OUT", help="write .html, .svg or .dot, and do not print")
    command(_policy, "policy").add_argument("name", metavar="NAME", help=f"{', '.join(built_in_names())}, or a file")
    command(_demo, "demo")
    return parser


def _convert(options: argparse.Namespace) -> None:
    """Freeze a program in mixed precision, and export it."""
    api.choose_format(options.output, options.format)
    program = torch_files.read_pt2(options.model)
    mixed = _transform(program, options, keep_io_types=options.keep_io_types)
    if mixed.training:
        raise ArgumentError(f"{options.model} was exported in training mode. Call model.eval(), and export it again.")
    shapes, frozen = programs.dynamic_shapes_of(program, mixed), amp_fx.freeze(mixed, compact=options.compact)
    before = options.model.stat().st_size
    if options.output.exists() and options.output.samefile(options.model):
        print(f"kept the fp32 program as {_backed_up(options.model)}")
    path = amp_fx.export(
        frozen, options.output, dynamic_shapes=shapes, format=options.format, check=not options.no_check
    )
    size = sum(file.stat().st_size for file in (path, *path.glob("*"), Path(f"{path}.data")) if file.is_file())
    low = dtype_name(session_of(mixed).settings.dtype)
    print(f"wrote {path}: {size_name(size)}, {size / before:.2f}x of {options.model}, in {low}")
    if not options.no_check:
        error = amp_fx.compare(program, frozen, [Batch(*program.example_inputs)]).error
        print(f"Relative L2 error against fp32, on the example: {error:.2e}.")


def _backed_up(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-fp32" + f"-{number}" * bool(number)) for number in itertools.count())
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def _compare(options: argparse.Namespace) -> None:
    """Measure a program in mixed precision against itself, module by module."""
    program = torch_files.read_pt2(options.model)
    found = amp_fx.compare(program, _transform(program, options, capture=False), _batches(program, options))
    data = ["--data", *options.data] if options.data else []
    words = [options.model, *_given(options, "device", "dtype", "policy"), *data]
    print(*found.verdict(f"amp-fx tune {shlex.join(map(str, words))} -o policy.toml"), sep="\n")
    if options.table:
        print(f"\n{found.table()}")


def _tune(options: argparse.Namespace) -> None:
    """Find the precision that each place of a program needs, and save that as a policy."""
    program = torch_files.read_pt2(options.model)
    batches, dtype = _batches(program, options), _dtype(options)
    if options.output.exists() and any(map(options.output.samefile, (options.model, *(options.data or ())))):
        raise ArgumentError(f"{options.output} is an input of this command. Write the policy to another file.")
    dtypes = [parsed_dtype(name) for given in options.dtypes for name in given.split(",")]
    policy = amp_fx.tune(
        program, batches, options.device, dtype, dtypes=dtypes, policy=options.policy, rtol=options.rtol
    )
    policy.save(options.output)
    if options.plot:
        with atomic.staged(options.plot) as scratch:
            policy.plot().savefig(scratch)
    for override in policy.overrides:
        print(f"{override.precision}: {override}: {override.reason}")
    print(f"wrote {options.output}, with {len(policy.overrides)} overrides")
    words = [options.model, *_given(options, "device", "dtype"), "--policy", options.output]
    print(f"To use it: amp-fx convert {shlex.join(map(str, words))} -o OUT")


def _given(options: argparse.Namespace, *names: str) -> list[str]:
    """These options, as the user has typed them."""
    return [word for name in names if getattr(options, name) for word in (f"--{name}", getattr(options, name))]


def _batches(program: torch.export.ExportedProgram, options: argparse.Namespace) -> list[Batch]:
    return data_files.batches_for(program, options.data) if options.data else [Batch(*program.example_inputs)]


def _explain(options: argparse.Namespace) -> None:
    """Show the precision that each operator of a program would get, and why."""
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


def _dtype(options: argparse.Namespace) -> torch.dtype | None:
    return options.dtype and parsed_dtype(options.dtype, LOW_DTYPES)


def _transform(
    program: torch.export.ExportedProgram, options: argparse.Namespace, **flags: Any
) -> torch.fx.GraphModule:
    return amp_fx.transform(program, options.device, _dtype(options), policy=options.policy, **flags)
