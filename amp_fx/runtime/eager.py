"""A policy applied as operators are called, the way autocast applies its own.

Graphs do not need this. It is what lets Python see the policy's dtypes while a model is captured,
and what keeps code that no graph holds, such as the loop of `generate`, under the same policy.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import dispatcher, tensors
from amp_fx.compat.dispatcher import Keys, Op
from amp_fx.compat.state import State
from amp_fx.policy import operators, rules
from amp_fx.policy.rulebook import Rulebook, Scope
from amp_fx.policy.rules import Effect, Rule
from amp_fx.runtime import context, module_regions
from amp_fx.runtime.context import Call
from amp_fx.support import source
from amp_fx.support.errors import AmpFxError
from amp_fx.support.invocation import Invocation


def watch(rulebook: Rulebook) -> None:
    """Make sure that every operator that `rulebook` cares about is intercepted."""
    dispatcher.casts_right_to_left()
    dispatcher.intercept(rulebook.watched() + operators.suspects(), _kernel)


def device_of(invocation: Invocation) -> str | None:
    """The device whose region governs a call. A CPU scalar beside a GPU tensor does not count."""
    devices = {tensor.device.type for tensor in invocation.tensors() if tensor.is_floating_point()}
    found = next(iter(devices - {"cpu"} or devices), None)
    return found if found and torch.amp.is_autocast_available(found) else None


def apply(effect: Effect, invocation: Invocation, device: str, cast: Callable[[Tensor, torch.dtype], Tensor]) -> Any:
    """Make the call as `effect` says, with no rule in force inside it."""
    dtype = effect.cast_to
    with dispatcher.without_casting():
        if effect.overload is not None:
            return rules.with_fp32_result(invocation, effect.overload)()
        if dtype is None:
            return invocation()
        converted = invocation.map(
            lambda each: cast(each, dtype) if rules.is_eligible(each, device) and each.dtype != dtype else each
        )
        result = converted()
        for own, copy in zip(invocation.updated_statistics(), converted.updated_statistics(), strict=True):
            if own is not copy:
                own.copy_(copy)
        return result


def _kernel(op: Op, keys: Keys, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call, invocation = context.current(), Invocation(op, args, kwargs)

    def pass_on(autocast: bool = True) -> Any:
        return dispatcher.pass_on(op, keys, args, kwargs, autocast=autocast)

    if call is None:
        return pass_on()
    if not any(map(Tensor.is_floating_point, invocation.tensors())):  # such as the token ids of `generate`
        with dispatcher.without_interception():
            return op(*args, **kwargs)
    if call.observer is not None:
        return call.observer(invocation, pass_on)
    return follow_policy(call, invocation, pass_on)


def follow_policy(call: Call, invocation: Invocation, pass_on: Callable[[bool], Any]) -> Any:
    """Make one intercepted call."""
    op, device = invocation.op, device_of(invocation)
    # Autocast meets an operator under vmap only after vmap has taken it apart.
    if device is None or not torch.is_autocast_enabled(device) or any(map(tensors.is_batched, invocation.tensors())):
        return pass_on(True)
    scope = frozenset(module_regions.overrides_at()) if call.break_graph else call.scope
    verdict = call.rulebook.verdict(op, device, scope)
    if verdict is None:
        return _traced(call.break_graph, invocation, device, pass_on) if call.break_graph else pass_on(False)
    if verdict.rule is None:
        return pass_on(True)
    if verdict.rule is Rule.BANNED and not (call.break_graph or call.exporting):  # the plan knows the line
        raise AmpFxError(rules.ban_message(dispatcher.packet_name(op)) + source.of_caller().suffix)
    low = torch.get_autocast_dtype(device)
    cached = torch.is_autocast_cache_enabled() and not call.break_graph

    def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        shared = (cached and dtype == low and context.is_cached_by_autocast(tensor)) or call.casts.holds(tensor)
        return call.casts.get(tensor, dtype) if shared and not call.break_graph else tensor.to(dtype)

    return apply(rules.effect_of(verdict.rule, invocation, device, low), invocation, device, cast)


def _traced(
    break_graph: Callable[[str], None], invocation: Invocation, device: str, pass_on: Callable[[bool], Any]
) -> Any:
    """Give Dynamo the dtypes of a real run, or keep the call out of the graph if only that can tell."""
    name = dispatcher.packet_name(invocation.op)
    if operators.hides_calls(invocation.op, device):
        break_graph(hidden_reason(name))
    if name in operators.RECURRENT:
        try:
            with tensors.cpp_dispatcher():  # the Python kernels pick other operators
                return dispatcher.call_composite(invocation.op, *invocation.args, **invocation.kwargs)
        except RuntimeError:
            break_graph(f"{name} cannot be opened up for these inputs")
    return pass_on(False)


def hidden_reason(name: str) -> str:
    """Why an operator for which `hides_calls` holds cannot be made explicit."""
    return (
        f"the kernel of {name} may call operators that have rules, which tracing cannot see; "
        f"Policy.override(..., ops=[{name!r}]) gives it a rule of its own"
    )


class Opaque:
    """The target of a node that could not be opened up, and so runs under autocast."""

    def __init__(self, name: str, function: Callable[..., Any], state: State, rulebook: Rulebook, scope: Scope) -> None:
        self.function, self.state, self.rulebook, self.scope = function, state, rulebook, scope
        self.__name__, self.__module__ = "opaque_" + re.sub(r"\W", "_", name), "amp_fx"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = context.current()
        if call is None:
            watch(self.rulebook)
        inner = dataclasses.replace(call or Call(self.rulebook), scope=self.scope, break_graph=None)
        with context.running(inner, self.state):
            return self.function(*args, **kwargs)
