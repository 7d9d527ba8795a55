"""The whole graphs of a model, with their guards. A call that one of them fits never enters Dynamo."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from amp_fx.capture.dynamo import interrupts
from amp_fx.capture.dynamo.captured import Captured
from amp_fx.compat import dispatcher
from amp_fx.support.threads import OnePerThread

Target = Callable[..., object]

_frames = torch._dynamo.eval_frame


class CachedGraph:
    """A graph with the guards and the code that Dynamo has made for it.

    `call(target, args, kwargs)` is that code: it fetches the inputs, runs the graph and builds the model's result.
    """

    def __init__(self, captured: Captured, compiled: Any, scope: dict[str, object]) -> None:
        self.captured, self._guards = captured, compiled.guard_manager
        run = functools.partial(
            captured.run, functools.partial(getattr, OnePerThread(dispatcher.without_casting), "value")
        )
        names = {name: _without_switching(scope[name]) for name in compiled.code.co_names if name in scope}
        names |= {name: run for name in compiled.code.co_names if name.startswith("__compiled_fn")}
        self.call = types.FunctionType(compiled.code, names | {"__builtins__": scope["__builtins__"]})
        self._check = self._guards.root.check

    def holds(self, variables: dict[str, object]) -> bool:
        """Whether Dynamo would run this code for a frame with these variables."""
        is_live = self._guards.cache_entry is not None  # until a reset, or the death of an object that is guarded
        return is_live and self._check(variables) and self.captured.lowered.signature.result is not None


class GraphCache:
    """The graphs that need nothing of autocast or of Dynamo while they run, by the path of their module."""

    def __init__(self) -> None:
        self._graphs: dict[str, list[CachedGraph]] = {}

    def add(self, path: str, graph: CachedGraph) -> None:
        """Keep a graph that has just been captured."""
        self._graphs[path] = [graph, *self._graphs.get(path, ())]

    def find(
        self, path: str, target: Target, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> CachedGraph | None:
        """The graph whose guards hold for this call. Nothing is run."""
        graphs, variables = self._graphs.get(path, []), {"target": target, "args": args, "kwargs": kwargs}
        for graph in graphs if _frames._stance.stance != "force_eager" else ():
            if graph.holds(variables):
                if graph is not graphs[0]:  # the next call is likely to be like this one
                    self._graphs[path] = [graph, *(other for other in self._graphs[path] if other is not graph)]
                return graph
            interrupts.raise_caught()
        return None


def _without_switching(value: object) -> object:
    """`call_size` and its like switch Dynamo off and on again at each use. Here it is off already."""
    if value is not torch._dynamo.utils:
        return value
    helpers = {name: inspect.unwrap(helper) for name, helper in vars(value).items() if name.startswith("call_")}
    return types.SimpleNamespace(**vars(value) | helpers)
