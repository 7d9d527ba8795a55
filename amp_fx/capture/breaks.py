"""What has kept a model out of one whole graph so far."""

import enum
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from amp_fx.support import source
from amp_fx.support.errors import AmpFxError


class Cause(enum.Enum):
    """Why a frame could not be put into one graph."""

    BREAK = enum.auto()  # the code cannot be in a graph
    SCRIPT = enum.auto()  # the same, for TorchScript, which has autocast rules of its own
    RAISES = enum.auto()  # the code is likely to raise, for these inputs
    LIMIT = enum.auto()  # the code has too many graphs already
    INTERNAL = enum.auto()  # Dynamo itself failed


class TraceFailure(Exception):
    """Dynamo could not put a frame into one graph."""

    def __init__(self, cause: Cause, reason: str, stack: Sequence[traceback.FrameSummary] = ()) -> None:
        super().__init__(reason)
        self.cause, self.reason, self.stack = cause, reason, stack


class GraphFailed(BaseException):
    """A whole graph has raised, and written to nothing. Only a plain run gives the error to the model's handlers."""


@dataclass(frozen=True)
class Break:
    """A place where Python runs outside any graph, under autocast."""

    reason: str
    line: source.SourceLine
    module: str
    is_internal: bool = False  # PyTorch's fault or ours, and not that of the code there


class Breaks:
    """A break in the model's code is for good. After an internal error, a whole graph is tried again."""

    def __init__(self, are_refused: bool, may_bypass_policy: bool) -> None:
        self.found: list[Break] = []
        self._are_refused, self._may_bypass_policy = are_refused, may_bypass_policy
        self._broken: set[str] = set()
        self._failed: dict[str, int] = {}  # the calls of each module since its first internal error

    def may_be_whole(self, path: str) -> bool:
        """Whether to ask for one graph. After an internal error, at calls that are further and further apart."""
        if path in self._failed:
            self._failed[path] += 1
            return self._failed[path].bit_count() == 1 and path not in self._broken
        return path not in self._broken

    def note_whole(self, path: str) -> None:
        """The module at `path` has run as one graph, so any internal error has passed."""
        if self._failed.pop(path, None) is not None:
            self.found = [known for known in self.found if not (known.is_internal and known.module.startswith(path))]

    def note_not_whole(self, failure: TraceFailure, path: str) -> None:
        """The module at `path` could not be one graph."""
        self.note(failure, path)
        if failure.cause not in (Cause.INTERNAL, Cause.LIMIT):
            self._broken.add(path)

    def note(self, failure: TraceFailure, path: str) -> bool:
        """Record a break, unless it is known or not allowed. Returns whether it is new."""
        line, is_internal = source.of_stack(failure.stack), failure.cause is Cause.INTERNAL
        if is_internal:
            reason = f"an internal error of Dynamo in torch {torch.__version__} ({failure.reason})"
            if self._are_refused:
                raise AmpFxError(f"fullgraph=True, but capture met {reason}. Pass fullgraph=False.") from failure
            if not any(known.is_internal for known in self.found):
                source.warn(
                    f"amp_fx met {reason}. Results are the same, but some code runs under autocast, with no graph."
                )
            self._failed.setdefault(path, 0)
            return self._add(Break(reason, line, path, is_internal))
        if self._are_refused:
            raise AmpFxError(
                f"fullgraph=True, but the model needs a graph break: {failure.reason}. "
                f"Change that code, or pass fullgraph=False.{line.suffix}"
            ) from None
        if failure.cause is Cause.SCRIPT and not self._may_bypass_policy:
            raise AmpFxError(
                "TorchScript code follows autocast's own rules, and would bypass the policy. "
                f"Use the unscripted code, or leave policy out.{line.suffix}"
            ) from None
        return self._add(Break(failure.reason, line, path))

    def _add(self, found: Break) -> bool:
        is_new = not any((known.line, known.reason) == (found.line, found.reason) for known in self.found)
        if is_new:
            self.found.append(found)
        return is_new
