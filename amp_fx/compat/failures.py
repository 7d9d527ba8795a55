"""Why Dynamo did not give a graph, in terms that need no Dynamo."""

import enum
import traceback
from collections.abc import Sequence


class Cause(enum.Enum):
    """Whose doing it is."""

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
