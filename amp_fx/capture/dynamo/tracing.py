"""How one frame is traced, and the way to declare a patch of Dynamo that lasts for that long."""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from torch import Tensor
from torch._dynamo import exc
from torch._dynamo.variables.base import VariableTracker as Variable

from amp_fx.capture.dynamo.definitions import Definitions
from amp_fx.compat.patching import Patch, patch

Original = Callable[..., Any]

VARIABLES, FRAMES = "torch._dynamo.variables", "torch._dynamo.symbolic_convert"
PATCHES: list[Patch] = []  # each takes the `Tracing`


class ScriptBreak(exc.Unsupported):
    """A graph break at TorchScript code."""


def break_graph(reason: str) -> NoReturn:
    """End the graph before the call that Dynamo is evaluating."""
    raise exc.Unsupported(reason)


@dataclass
class Tracing:
    """How one frame is traced, and what is found on the way."""

    is_whole: bool = True  # a graph break is an error
    is_call: bool = False  # the graph would be all of a call, which can be made again if it fails
    reports_is_compiling: bool = False  # libraries see `is_compiling()` as True, so one graph serves all data
    is_dynamic: bool | None = None  # whether sizes are symbolic. None makes them so once they have changed
    has_backend: bool = False  # another compiler takes the graph next
    is_frozen: bool = False  # the model has frozen weights
    entered: object = None  # the module that the frame is already inside
    is_in_backward: bool = False  # of an autograd function
    wanted: CodeType | None = None  # code that Dynamo must not pass over
    caught_at: list[traceback.FrameSummary] = field(default_factory=list)  # a kernel inside a `try` with an `except`
    failed_guards: list[str] = field(default_factory=list)  # those of the frame's earlier graphs
    context_values: dict[object, list[Variable]] = field(default_factory=dict)  # of context variables that are set
    frozen_weights: dict[int, Tensor] = field(default_factory=dict)  # by the id of what Dynamo takes them for
    definitions: Definitions = field(default_factory=Definitions)
    thread: int = field(default_factory=threading.get_ident)

    @property
    def is_on_this_thread(self) -> bool:
        """A patch is there for all threads."""
        return self.thread == threading.get_ident()

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Apply every patch."""
        with contextlib.ExitStack() as applied:
            for found in PATCHES:
                applied.enter_context(found.applied(self))
            yield


def around(*targets: str) -> Callable[[Original], Original]:
    """Declare a function that is called in place of each target, with the `Tracing` and the original first."""

    def declare(function: Original) -> Original:
        @functools.wraps(function)
        def substitute(original: Original, tracing: Tracing) -> Original:
            return lambda *args, **kwargs: function(tracing, original, *args, **kwargs)

        PATCHES.extend(patch(target)(substitute) for target in targets)
        return function

    return declare


def behind(variable: Variable) -> object:
    """The real object that a variable of Dynamo's stands for, if it holds one."""
    fields = vars(variable.realize())
    builtin = getattr(type(variable.realize()), "_fn", None)  # newer versions have a class for each
    return next((fields[name] for name in ("fn", "cv_obj", "value") if name in fields), builtin)
