"""Calls of a function under `functools.lru_cache`, whose body Dynamo would run anew each time.

The real function is called while the frame is traced, and its result is an input of the graph, which each call takes
from the cache again. If the result is missing, it is made now, unless it could then be another than at its proper time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables.base import VariableTracker as Variable

from amp_fx.capture.dynamo.tracing import behind, break_graph
from amp_fx.compat import dispatcher, tensors
from amp_fx.policy import operators
from amp_fx.runtime import context, regions
from amp_fx.runtime.context import Call
from amp_fx.support.errors import first_line
from amp_fx.support.reach import Reach


def is_users(function: Any) -> bool:
    """Whether `function` has a cache. Those of PyTorch's own functions only save time."""
    return hasattr(function, "cache_info") and (function.__module__ or "").partition(".")[0] not in ("torch", "amp_fx")


def call(frame: Translator, function: Any, args: list[Variable], kwargs: dict[str, Variable]) -> Variable:
    """The result of the call, with its guards."""
    named = {name: _argument(frame, value) for name, value in kwargs.items()}
    bound = functools.partial(function, *(_argument(frame, value) for value in args), **named)
    if _reads_what_is_written(frame, bound):
        break_graph("a function under lru_cache must see what has been written before it")
    before = function.cache_info()
    try:
        with (
            tensors.no_modes(),
            context.active.set(Call(context.current().rulebook, scope=regions.overrides_at())),
            _OnlySelfContained(),
        ):
            result = bound()
    except Exception as error:
        break_graph(f"a function under lru_cache must run in its turn ({first_line(error)})")
    if before.currsize == before.maxsize and function.cache_info().misses > before.misses:
        break_graph("a function under lru_cache has more results than its cache keeps")
    is_literal = all(isinstance(leaf, bool | int | float | str | None) for leaf in tensors.tree_leaves(result))
    fetch = bound if is_literal else functools.partial(_from_cache, bound)
    name = frame.output.install_global_by_id("__amp_fx_cached", fetch)
    return Variable.build(frame, result, CallFunctionNoArgsSource(GlobalSource(name)))


def inlined(frame: Translator, trace: Callable[[], Variable]) -> Variable:
    """Where one graph must serve all sizes, the body is traced, provided that it would give the same each time."""
    known = len(frame.output.graph.nodes)
    result = trace()
    for node in list(frame.output.graph.nodes)[known:]:
        ops = (op for name in operators.lookup(node.target) for op in dispatcher.overloads(name))
        if any(torch.Tag.nondeterministic_seeded in op.tags for op in ops):
            break_graph("a function under lru_cache draws random numbers, for a size that varies")
    return result


def _reads_what_is_written(frame: Translator, bound: Callable[[], object]) -> bool:
    """Dynamo puts the frame's writes off until the graph has run."""
    effects = frame.output.side_effects
    written = {
        key: found for key, found in effects.id_to_variable.items() if found.source and effects.is_modified(found)
    }
    if not written:
        return False
    reach = Reach({"": bound})
    names = (getattr(found.source, "global_name", getattr(found.source, "member", None)) for found in written.values())
    return not written.keys().isdisjoint(map(id, reach.found)) or not reach.names.isdisjoint(names)


def _argument(frame: Translator, variable: Variable) -> object:
    variable = variable.realize()
    if variable.source and (value := behind(variable)) is not None and hasattr(value, "__dict__"):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return value
    if not variable.is_python_constant():
        break_graph("a function under lru_cache has an argument that is only known as the model runs")
    return variable.as_python_constant()


@dispatcher.untraced
def _from_cache(bound: Callable[[], object]) -> object:
    """For guards. A tensor that has left the cache cannot be made here, outside the model's regions."""
    with _NoOperators():
        return bound()


class _NoOperators(tensors.TorchDispatchMode):
    def __torch_dispatch__(self, op: dispatcher.Op, types: object, args: Any = (), kwargs: Any = None) -> object:
        raise LookupError(op)


class _OnlySelfContained(tensors.TorchDispatchMode):
    """Refuses what the graph before the call could bear on: random numbers, and tensors from outside."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, op: dispatcher.Op, types: object, args: Any = (), kwargs: Any = None) -> object:
        given = () if op is torch.ops.aten.lift_fresh.default else tensors.tensors_in((args, kwargs))
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise RuntimeError("it draws random numbers")
        if any(tensors.storage_id(tensor) not in self._made for tensor in given):
            raise RuntimeError("it reads a tensor")
        result = op(*args, **kwargs or {})
        self._made |= {tensors.storage_id(tensor): tensor for tensor in tensors.tensors_in(result)}
        return result
