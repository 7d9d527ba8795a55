"""Dynamo's guards: ours beside them, and without those that cannot change a result. Each is checked at every call."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo import guards
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import LazyVariableTracker, SetVariable
from torch._dynamo.variables.base import ValueMutationNew
from torch._guards import Guard, Source

from amp_fx.capture.dynamo import interrupts
from amp_fx.capture.dynamo.definitions import Definitions


def require(output: OutputGraph, holds: Callable[..., bool], sources: Sequence[Source], wording: str) -> None:
    """Use the graph only where `holds` is true of the values at `sources`. It runs after Dynamo's own guards."""

    def add(builder: Any, guard: Guard) -> None:
        code = f"___holds({', '.join(source.name for source in sources)})"
        builder.add_python_lambda_leaf_guard_to_root(
            [code], [wording], guards._get_closure_vars() | {"___holds": holds}
        )

    output.guards.add(Guard(GlobalStateSource(), add))


def require_same(find: Callable[[], object], wording: str) -> None:
    """For a backend to call. Use the graph only where `find` gives what it gives now."""
    expected = find()
    require(InstructionTranslator.current_tx().output, lambda: find() == expected, (), wording)


def require_unchanged(output: OutputGraph, definitions: Definitions) -> None:
    """Use the graph only with the definitions that its trace reads."""
    known: Any = weakref.proxy(definitions)  # Dynamo keeps its guards for good

    def add(builder: Any, guard: Guard) -> None:
        known.settle()
        check = functools.partial(Definitions.are_unchanged, known)
        wording = "the definitions of classes and functions, global hooks and backend flags"
        builder.guard_manager.root.add_epilogue_lambda_guard(interrupts.shielded(check), [wording], None)

    output.guards.add(Guard(GlobalStateSource(), add))


def value_at(source: Source, scope: Mapping[str, object]) -> object:
    """The real value behind a source, whose name is an expression over the frame's locals and globals."""
    return eval(source.name, {**guards._get_closure_vars(), **scope})


def drop_idle_hook_guards(needs_grad: bool) -> None:
    """For a backend to call. Dynamo watches six dictionaries in each module, of which inference needs two."""
    installed = InstructionTranslator.current_tx().output.guards.inner
    on_no_hooks = [found for found in installed if found.create_fn is guards.GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]
    empty = {found.name for found in on_no_hooks}
    for guard in on_no_hooks:
        hooks, with_kwargs, _ = guard.name.rpartition("_with_kwargs")
        describes_no_hook = bool(with_kwargs) and hooks in empty
        never_runs = not needs_grad and guard.name.endswith(("._backward_hooks", "._backward_pre_hooks"))
        if describes_no_hook or never_runs:
            installed.discard(guard)


def narrow_lookup(frame: Any) -> None:
    """Before `cls in registry`, guard the answer alone, and let Dynamo see a set that gives it.

    Dynamo would guard each member, and capture again whenever the set grows.
    """
    item, container = frame.stack[-2:]
    if type(container) is not LazyVariableTracker or container.is_realized() or container.source is None:
        return
    registry = container.peek_value()
    if type(registry) is not set or registry in frame.output.side_effects or not item.is_python_constant():
        return
    if isinstance(cls := item.as_python_constant(), type):
        answer = cls in registry
        wording = f"whether {cls.__name__} is in {container.source.name}"
        require(frame.output, lambda found: (cls in found) == answer, [container.source], wording)
        frame.stack[-1] = SetVariable([item.realize()] * answer, mutation_type=ValueMutationNew())
