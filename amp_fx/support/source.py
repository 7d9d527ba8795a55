"""Finds the line of the user's code behind a node, an error or a warning."""

import inspect
import itertools
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

import torch
from torch import fx

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
PREFIXES = (OURS, os.path.dirname(torch.__file__) + os.sep, "<eval_with_key>", "<amp_fx")  # of torch's code and ours

_FRAME = re.compile(r'File "(.*)", line (\d+)')


@dataclass(frozen=True)
class SourceLine:
    """A place in a Python file. The empty one stands for an unknown place."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    @property
    def suffix(self) -> str:
        """The ending of a message about this place."""
        return f'\n  File "{self.file}", line {self.line}' if self.file else ""


def of_node(node: fx.Node) -> SourceLine:
    """Where the model made the call that `node` records."""
    return _innermost(frames(node))


def is_ours(node: fx.Node) -> bool:
    """Whether amp_fx itself made the call, while the model was traced."""
    return any(frame.file.startswith(OURS) for frame in frames(node)[-1:])


def of_stack(stack: Iterable[traceback.FrameSummary]) -> SourceLine:
    """The user's innermost frame in `stack`."""
    return _innermost(SourceLine(frame.filename, frame.lineno or 0) for frame in stack)


def of_caller() -> SourceLine:
    """The user's innermost frame on this thread."""
    return _innermost(reversed([SourceLine(frame.f_code.co_filename, line) for frame, line in _walk_stack()]))


def stack_inside(function: Callable[..., object]) -> str:
    """The model's frames below the running `function`, as FX writes a stack trace."""
    frames = itertools.takewhile(lambda pair: pair[0].f_code is not function.__code__, _walk_stack())
    kept = [pair for pair in frames if _is_the_models(pair[0].f_code)]
    return "".join(traceback.StackSummary.extract(reversed(kept)).format())


def _is_the_models(code: CodeType) -> bool:
    return not code.co_filename.startswith(PREFIXES) or (code.co_name == "forward" and OURS not in code.co_filename)


def _walk_stack() -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(inspect.currentframe().f_back)  # type: ignore[union-attr]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, and blame the user's innermost frame."""
    files = [frame.f_code.co_filename for frame, _ in _walk_stack()]
    depth = next((i for i, file in enumerate(files) if not file.startswith(PREFIXES)), 0)
    warnings.warn(message, category, stacklevel=depth + 1)


def frames(node: fx.Node) -> list[SourceLine]:
    """The stack at which `node` was traced, outermost first."""
    return [SourceLine(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def _innermost(places: Iterable[SourceLine]) -> SourceLine:
    """The user's innermost frame, or PyTorch's for a model made of torch.nn layers alone."""
    known = [place for place in places if not place.file.startswith((OURS, "<amp_fx"))]
    users = [place for place in known if not place.file.startswith(PREFIXES)]
    return (users or known or [SourceLine()])[-1]
