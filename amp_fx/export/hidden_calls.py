"""Calls whose kernels tracing cannot look into. A graph may make one as it is, if autocast casts nothing inside."""

import operator
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from amp_fx.capture.exporting import NO_AUTOCAST
from amp_fx.compat import dispatcher, graphs
from amp_fx.export import reference
from amp_fx.export.reference import Reference
from amp_fx.passes import marks
from amp_fx.passes.lower import refusal
from amp_fx.passes.marks import RunOpaque
from amp_fx.policy import rules
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.rules import CastOperands
from amp_fx.runtime import context, eager
from amp_fx.runtime.context import Call, PassOn
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.invocation import Invocation


def check(exported: ExportedProgram, model: Reference, example: Batch, rulebook: Rulebook) -> None:
    """Run the example, with each such call under autocast. Raise for one in which anything is cast."""
    if not (opaque := _opaque_nodes(exported.graph_module)):
        return
    for node in opaque:  # a higher-order operator has its rules in Python, where they are not seen
        if not isinstance(node.target, dispatcher.Op) or not reference.can_run(exported, example):
            raise refusal(node, NO_AUTOCAST)
    module = copies.scratch(exported.module(check_guards=False), not reference.writes_to_parameters(exported))
    casts: dict[fx.Node, bool] = {}
    watched = _opaque_nodes(module)
    for node in watched:
        graphs.retarget(node, _watching(node, rulebook, casts))
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            inner.recompile()
    reference.outcome(module, example)
    for node in watched:
        if casts.get(node, True):
            raise refusal(node, NO_AUTOCAST)
    if not reference.agrees(exported, model, example):  # a kernel may also ask whether autocast is on
        raise refusal(opaque[0], NO_AUTOCAST)
    for node in opaque:
        decision = marks.decision_of(node)
        assert decision is not None
        marks.set_decision(node, replace(decision, action=None, reason="nothing is cast inside it, for the example"))


def _opaque_nodes(module: nn.Module) -> list[fx.Node]:
    # The nodes that call and unpack a block, such as one under `no_grad`, have the marks of a node inside.
    calls = (
        node for node in graphs.all_nodes(module) if node.op == "call_function" and node.target is not operator.getitem
    )
    decided = (
        (node, marks.decision_of(node)) for node in calls if not marks.operator_name(node).startswith("wrap_with")
    )
    return [node for node, decision in decided if decision and isinstance(decision.action, RunOpaque)]


def _watching(node: fx.Node, rulebook: Rulebook, casts: dict[fx.Node, bool]) -> Callable[..., object]:
    """The call of `node`, which notes in `casts` whether a rule changes anything inside."""
    function, site = graphs.as_function(node), marks.decision_of(node).site  # type: ignore[union-attr]

    def handle(call: Call, invocation: Invocation, pass_on: PassOn) -> object:
        casts[node] |= _is_changed(call, invocation)
        return eager.follow_policy(call, invocation, pass_on)

    def watched(*args: object, **kwargs: object) -> object:
        casts.setdefault(node, False)
        with context.running(Call(rulebook, scope=site.overrides, handler=handle), site.state):
            return function(*args, **kwargs)

    return watched


def _is_changed(call: Call, invocation: Invocation) -> bool:
    device = eager.device_of(invocation)
    if device is None or not torch.is_autocast_enabled(device):
        return False
    verdict = call.rulebook.verdict(invocation.op, device, call.scope)
    if verdict is None or verdict.rule is None:
        return verdict is not None
    effect = rules.effect_of(verdict.rule, invocation, device, torch.get_autocast_dtype(device))
    if isinstance(effect, CastOperands):
        return any(rules.is_eligible(given, device) and given.dtype != effect.dtype for given in invocation.tensors())
    return effect is not None
