"""The plan for a symbolically traced graph, where nothing is known about a node but its target.

With no values to probe, a call is looked up by name. Unless that decides it, it is opaque.
"""

import operator
from collections.abc import Iterable
from typing import assert_never

import torch
from torch import fx, nn

from amp_fx.compat import dispatcher, graphs
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import regions
from amp_fx.passes.marks import CastAtRunTime, Decision, Plan, RunOpaque, operator_name
from amp_fx.passes.regions import CallSite
from amp_fx.policy import operators, rules
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.rules import Demand, Meaning, Precision
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError

# Composite operators that only move data, or call one kernel that no built-in table has a row for.
_PLAIN_COMPOSITES = """
    adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d batch_norm chunk contiguous dim dropout expand_as flatten
    gelu layer_norm group_norm log_softmax max_pool1d max_pool2d movedim narrow relu6 reshape reshape_as selu
    size softmax sum mean to type_as unflatten view_as split squeeze transpose unbind max min
""".split()  # noqa: SIM905
_PLAIN_TARGETS = {
    getattr, operator.getitem, operator.setitem, operator.iadd, operator.isub, operator.imul, operator.floordiv,
    torch.is_grad_enabled, graphs.SET_GRAD_ENABLED, "float", "double", "half", "bfloat16", "long", "dim", "size",
}  # fmt: skip
_MODULES = {nn.BatchNorm1d: "batch_norm", nn.BatchNorm2d: "batch_norm", nn.BatchNorm3d: "batch_norm"}


def plan(nodes: Iterable[fx.Node], owner: nn.Module, site: CallSite, rulebook: Rulebook) -> Plan:
    """Decide on each of `nodes`."""
    resolved = regions.resolve(nodes, site)
    calls = {node: place for node, place in resolved.sites.items() if node.op.startswith("call_")}
    return Plan(resolved, {node: _decide(node, owner, place, rulebook) for node, place in calls.items()})


def _decide(node: fx.Node, owner: nn.Module, site: CallSite, rulebook: Rulebook) -> Decision:
    target: object = node.target
    if node.op == "call_module":
        target = _MODULES.get(type(graphs.attribute(owner, target)))
    ours = getattr(target, "__module__", "").startswith("amp_fx")
    if not site.state.enabled or target in _PLAIN_TARGETS or ours or node.kwargs.get("out") is not None:
        return Decision(site)
    ops = [op for name in operators.lookup(target) for op in dispatcher.overloads(name)]
    ops = [op for op in ops if not dispatcher.schema(op).is_mutable]
    if not ops and operators.lookup(target):  # in place
        return Decision(site)
    verdicts = {
        device: {verdict for op in ops if (verdict := rulebook.verdict(op, device, site.overrides))}
        for device in site.state.enabled
    }
    ruled = [(device, verdict) for device, found in verdicts.items() for verdict in found]
    name = dispatcher.packet_name(ops[0]) if ops else operator_name(node)
    is_reciprocal = target is operator.truediv and not isinstance(node.args[0], fx.Node)
    if ops and not ruled and not is_reciprocal and all(_is_plain(op, site, rulebook) for op in ops):
        return Decision(site)
    if len(ruled) == 1 and (rule := ruled[0][1].rule) and _covers_call(node, name, meaning := rules.meaning_of(rule)):
        device, verdict = ruled[0]
        if verdict.dtype != FLOAT8:  # which depends on shapes
            action = _action(node, name, meaning, device, verdict.low_dtype(site.state.dtype(device)))
            return Decision(site, action, name, rule, verdict.reason, is_override=verdict.is_override)
    return Decision(
        site, RunOpaque(), name, reason="opaque: what it calls depends on its inputs, which are not known yet"
    )


def _is_plain(op: Op, site: CallSite, rulebook: Rulebook) -> bool:
    if any(rulebook.hides_calls(op, device) for device in site.state.enabled):
        return False
    return not dispatcher.is_composite(op) or dispatcher.packet_name(op).removeprefix("aten.") in _PLAIN_COMPOSITES


def _action(node: fx.Node, name: str, meaning: Meaning, device: str, low: torch.dtype) -> CastAtRunTime | None:
    match meaning:
        case Precision():
            return CastAtRunTime(meaning, device, low)
        case Demand.FP32_RESULT:
            return None if _names_dtype(node) else CastAtRunTime(meaning, device, low)
        case Demand.REFUSAL:
            raise AmpFxError(rules.ban_message(name) + source.of_node(node).suffix)
        case Demand.NOTHING:
            return None
        case _:
            assert_never(meaning)


def _covers_call(node: fx.Node, name: str, meaning: Meaning) -> bool:
    """Whether casting the arguments of the Python call is the same as casting those of the operator."""
    if node.op == "call_module" or name.endswith(("batch_norm", "instance_norm")):
        return False
    if meaning is Demand.FP32_RESULT:
        return (
            None not in node.args
            and not isinstance(node.target, Op)
            and any(map(rules.dtype_overload, _functional(name)))
        )
    return not name.startswith("aten.upsample")  # some modes of `interpolate` reach no rule


def _functional(name: str) -> list[Op]:
    return [op for op in dispatcher.overloads(name) if not dispatcher.schema(op).is_mutable]


def _names_dtype(node: fx.Node) -> bool:
    return node.kwargs.get("dtype") is not None or any(isinstance(argument, torch.dtype) for argument in node.args)
