"""A frame that Dynamo has compiled, run without Dynamo: its guards are checked, and its code is called."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch


class CompiledFrame:
    """`function` takes the frame's arguments, and calls `graph` where Dynamo's code calls the backend's result."""

    def __init__(self, outcome: Any, scope: dict[str, object], graph: Callable[..., object]) -> None:
        code, self._guards = outcome.guarded_code.code, outcome.guarded_code.guard_manager
        calls = {name: graph for name in code.co_names if name.startswith("__compiled_fn")}
        self.function = types.FunctionType(
            code,
            {name: _without_switching(scope[name]) for name in code.co_names if name in scope}
            | calls
            | {"__builtins__": scope["__builtins__"]},
        )
        self._check, self._frames = self._guards.root.check, torch._dynamo.eval_frame

    def holds(self, variables: dict[str, object]) -> bool:
        """Whether Dynamo would run this code for a frame with these variables."""
        is_cached = self._guards.cache_entry is not None  # until a reset, or the death of an object that is guarded
        return is_cached and self._frames._stance.stance != "force_eager" and self._check(variables)


def _without_switching(value: object) -> object:
    """`call_size` and its like switch Dynamo off and on again at each use. Here it is off already."""
    if value is not torch._dynamo.utils:
        return value
    helpers = {name: inspect.unwrap(each) for name, each in vars(value).items() if name.startswith("call_")}
    return types.SimpleNamespace(**vars(value) | helpers)
