"""`cls in registry`, for a set of classes. Dynamo would guard each member, and capture again when the set grows."""

from typing import Any

from torch._dynamo.variables import LazyVariableTracker, SetVariable
from torch._dynamo.variables.base import ValueMutationNew

from amp_fx.compat import guards


def narrow_lookup(frame: Any) -> None:
    """Before a test of membership, guard its answer alone, and let Dynamo see a set that gives it."""
    item, container = frame.stack[-2:]
    if type(container) is not LazyVariableTracker or container.is_realized() or container.source is None:
        return
    registry = container.peek_value()
    if type(registry) is not set or registry in frame.output.side_effects or not item.is_python_constant():
        return
    if isinstance(cls := item.as_python_constant(), type):
        answer = cls in registry
        wording = f"whether {cls.__name__} is in {container.source.name}"
        guards.require(frame.output, lambda found: (cls in found) == answer, [container.source], wording)
        frame.stack[-1] = SetVariable([item.realize()] * answer, mutation_type=ValueMutationNew())
