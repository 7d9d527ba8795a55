"""Mends the places where Dynamo and eager autocast do not agree. `patches` lists them, each with its reason."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn

import torch
from torch._dynamo import exc
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from amp_fx.compat.patches import Patch
from amp_fx.compat.state import State

Original = Callable[..., Any]


class ScriptBreak(exc.Unsupported):
    """A graph break at TorchScript code."""


def break_graph(reason: str) -> NoReturn:
    """End the graph before the call that Dynamo is evaluating."""
    raise exc.Unsupported(reason)


@contextlib.contextmanager
def like_eager(wanted: CodeType | None) -> Iterator[None]:
    """Apply the patches, while one frame is traced. `wanted` is code that Dynamo must not pass over."""
    with contextlib.ExitStack() as patches:
        for patch, substitute in (_SUBSTITUTES | {Patch.SKIPPED_CODE: functools.partial(_skips, wanted)}).items():
            patches.enter_context(patch.applied(functools.partial(_around, substitute)))
        yield


def _around(substitute: Original, original: Original) -> Original:
    return lambda *args, **kwargs: substitute(original, *args, **kwargs)


def _skips(wanted: CodeType | None, check: Original, code: object, *args: object, **kwargs: object) -> bool:
    return (wanted is None or code is not wanted) and check(code, *args, **kwargs)


def _without_autocast(trace_backward: Original, *args: object, **kwargs: object) -> object:
    with State.current().off().installed():
        return trace_backward(*args, **kwargs)


def _returning_self(enter: Original, region: VariableTracker, *args: object) -> VariableTracker:
    enter(region, *args)
    return region


def _unless_script_function(call: Original, function: Any, *args: object, **kwargs: object) -> object:
    if isinstance(function.wrapper_obj, getattr(torch.jit, "ScriptFunction", ())) and State.current().enabled:
        raise ScriptBreak(f"{getattr(function.wrapper_obj, 'name', 'it')} is a TorchScript function")
    return call(function, *args, **kwargs)


def _unless_script_module(wrap: Original, builder: object, module: object) -> object:
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        raise ScriptBreak(f"{getattr(module, 'original_name', 'it')} is a TorchScript module")
    return wrap(builder, module)


@functools.cache
def _object_rules(rules: Original) -> dict[object, object]:
    return rules() | {torch.clear_autocast_cache: TorchInGraphFunctionVariable}


_SUBSTITUTES: dict[Patch, Original] = {
    Patch.CUSTOM_BACKWARD: _without_autocast,
    Patch.ENTER_AUTOCAST: _returning_self,
    Patch.SCRIPT_FUNCTION: _unless_script_function,
    Patch.SCRIPT_MODULE: _unless_script_module,
    Patch.OBJECT_RULES: _object_rules,
    Patch.MARKING_GUARD: lambda *_: None,
    Patch.GUARD_TIMING: lambda *_: 0.0,
}
