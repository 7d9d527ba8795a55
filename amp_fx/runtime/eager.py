"""A policy applied as operators are called, the way autocast applies its own.

Graphs do not need this. It lets Python see the policy's dtypes while a model is captured, and where there is no
graph, it makes the calls for which the policy differs from autocast.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn, assert_never

import torch
from torch import Tensor

from amp_fx.compat import dispatcher, tensors, tracers
from amp_fx.compat.dispatcher import Keys, Op
from amp_fx.compat.state import State
from amp_fx.policy import operators, products, rules
from amp_fx.policy.products import Float8Product
from amp_fx.policy.rulebook import Rulebook, Scope
from amp_fx.policy.rules import CallInstead, CastOperands, Effect
from amp_fx.runtime import context, float8, regions
from amp_fx.runtime.context import Call, Handler, PassOn
from amp_fx.runtime.weights import StandIn
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError
from amp_fx.support.invocation import Invocation


def watch(rulebook: Rulebook, *, every_rule: bool = True) -> None:
    """Register our kernel for the operators that `rulebook` overrides, and if need be for all that it cares about."""
    if overridden := rulebook.overridden():
        dispatcher.intercept(dispatcher.OVERRIDES, overridden, _kernel)
    if every_rule or not rulebook.has_native_table:
        rulebook.follow_registrations()
        dispatcher.intercept(dispatcher.EVERY_RULE, rulebook.watched() + operators.suspects(), _kernel)


def device_of(invocation: Invocation) -> str | None:
    """The device whose region governs a call. A CPU scalar beside a GPU tensor does not count."""
    found = None
    for tensor in invocation.tensors():
        if tensor.is_floating_point() and not tensor.is_cpu:
            return tensor.device.type if torch.amp.is_autocast_available(tensor.device.type) else None
        found = "cpu" if tensor.is_floating_point() else found
    return found


def apply(effect: Effect, invocation: Invocation, device: str, cast: Callable[[Tensor, torch.dtype], Tensor]) -> object:
    """Make the call as `effect` says, with no rule in force inside it."""
    with dispatcher.without_casting():
        match effect:
            case None:
                return invocation()
            case CallInstead(other):
                return other()
            case CastOperands(dtype):
                converted = invocation.map(
                    lambda tensor: (
                        cast(tensor, dtype) if rules.is_eligible(tensor, device) and tensor.dtype != dtype else tensor
                    )
                )
                result = converted()
                for place, own in enumerate(invocation.updated_statistics()):
                    if own is not (copy := converted.updated_statistics()[place]):
                        own.copy_(copy)
                return result
            case Float8Product():
                given = invocation.tensors()
                bias = None if effect.bias is None else given[effect.bias]
                bias = bias if bias is None or bias.dtype == effect.dtype else cast(bias, effect.dtype)
                if any(map(tensors.is_transformed, given)):
                    raise AmpFxError("torch.func cannot differentiate a product in float8, which is for inference.")
                with tensors.outside_func_transforms():
                    return float8.build(effect, given, bias, _AtOnce())
            case _:
                assert_never(effect)


class _AtOnce:
    def __call__(self, function: Callable[..., Any], /, *args: Any) -> Any:
        return args[0].quantised() if function is float8.quantise and isinstance(args[0], StandIn) else function(*args)

    def example(self, value: Tensor) -> Tensor:
        return value


def _kernel(op: Op, keys: Keys, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    call, invocation = context.active.value, Invocation(op, args, kwargs)

    def pass_on(autocast: bool) -> object:
        return dispatcher.pass_on(op, keys, args, kwargs, autocast=autocast)

    if call is None:
        return pass_on(True)
    if call.handler is None:
        return follow_policy(call, invocation, pass_on)
    if not any(map(Tensor.is_floating_point, invocation.tensors())):  # such as token ids
        with dispatcher.without_interception():
            return invocation()
    return call.handler(call, invocation, pass_on)


def follow_policy(call: Call, invocation: Invocation, pass_on: PassOn, *, traced: bool = False) -> object:
    """Make one intercepted call. If it is `traced`, a ban is left to the planner, which knows the line."""
    if (device := _governing_device(invocation)) is None:
        return pass_on(True)
    verdict = call.rulebook.verdict(invocation.op, device, call.scope)
    if verdict is None or verdict.rule is None:
        return pass_on(verdict is not None)
    if rules.refuses(verdict.rule) and not traced:
        raise AmpFxError(rules.ban_message(dispatcher.packet_name(invocation.op)) + source.of_caller().suffix)
    low = verdict.low_dtype(torch.get_autocast_dtype(device))

    def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(tensor, StandIn) and tracers.traced_below_autocast():  # whose graph must hold the stored weight
            return tensor.values_in(dtype)
        caches = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (dtype == low and caches and context.is_cached_by_autocast(tensor)):
            return Tensor.to(tensor, dtype)
        is_beside_autocast = call.rulebook.has_native_table and call.handler is None  # which alone hears of a clearing
        return context.shared_cast(tensor, dtype) if is_beside_autocast else call.casts.cast(tensor, dtype)

    if verdict.dtype == FLOAT8 and not traced:  # a tracer needs only the result's dtype, which is the same
        product = products.in_float8(invocation, device, low, call.is_weight)
        if isinstance(product, Float8Product):
            return apply(product, invocation, device, cast)
    return apply(rules.effect_of(verdict.rule, invocation, device, low), invocation, device, cast)


under_tracer: Handler = functools.partial(follow_policy, traced=True)


def under_dynamo(break_graph: Callable[[str], NoReturn]) -> Handler:
    """Give Dynamo the dtypes of a real run, and keep a call out of the graph if only that can tell."""

    def handle(call: Call, invocation: Invocation, pass_on: PassOn) -> object:
        op, device, name = invocation.op, _governing_device(invocation), dispatcher.packet_name(invocation.op)
        call = Call(call.rulebook, scope=regions.overrides_at())  # casts of fake tensors must not be kept
        if device is not None and call.rulebook.verdict(op, device, call.scope) is None:
            if call.rulebook.hides_calls(op, device):
                break_graph(hidden_reason(name))
            if name in operators.RECURRENT:
                try:
                    with tensors.cpp_dispatcher():  # the Python kernels pick other operators
                        return dispatcher.call_composite(op, *invocation.args, **invocation.kwargs)
                except RuntimeError:
                    break_graph(f"{name} cannot be opened up for these inputs")
        return under_tracer(call, invocation, pass_on)

    return handle


def _governing_device(invocation: Invocation) -> str | None:
    """The device of the call, if casting is on there. Autocast meets an operator only after vmap has taken it apart."""
    device = device_of(invocation)
    if device is None or not torch.is_autocast_enabled(device):
        return None
    return None if tensors.in_func_transform() and any(map(tensors.is_batched, invocation.tensors())) else device


def hidden_reason(name: str) -> str:
    """Why an operator for which `hides_calls` holds cannot be made explicit."""
    return (
        f"the kernel of {name} may call operators that have rules, which tracing cannot see; "
        f"Policy.override(..., ops=[{name!r}]) gives it a rule of its own"
    )


class Opaque:
    """The target of a node that could not be opened up, and so runs under autocast."""

    def __init__(
        self, name: str, function: Callable[..., object], state: State, rulebook: Rulebook, scope: Scope
    ) -> None:
        self.function, self.state, self.rulebook, self.scope = function, state, rulebook, scope
        self.__name__, self.__module__ = "opaque_" + re.sub(r"\W", "_", name), "amp_fx"

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        outer = context.active.value
        if outer is None:
            watch(self.rulebook)
        call = outer or Call(self.rulebook)
        with context.running(dataclasses.replace(call, scope=(*call.scope, *self.scope)), self.state):
            return self.function(*args, **kwargs)
