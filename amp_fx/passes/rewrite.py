"""Rewrite: carries out a plan. It decides nothing, except which uses share a cast."""

import operator
from dataclasses import replace
from typing import assert_never

import torch
from torch import fx, nn

from amp_fx.compat import graphs, state, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import composites, float8, marks, probe
from amp_fx.passes.marks import (
    CastAtRunTime,
    CastInputs,
    Conversion,
    Decision,
    InFloat8,
    Inline,
    Plan,
    Recurse,
    RunOpaque,
    SetDtype,
)
from amp_fx.passes.regions import Regions
from amp_fx.passes.sharing import Caster, Form, cast_name
from amp_fx.policy import rules
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.rules import Demand
from amp_fx.runtime import casts as runtime
from amp_fx.runtime import subgraphs
from amp_fx.runtime.eager import Opaque
from amp_fx.support.invocation import Invocation


def rewrite(plan: Plan, owner: nn.Module, rulebook: Rulebook, form: Form) -> None:
    """Change the graph that `plan` was made for, in place. Each call gets its decision as a mark."""
    if form is Form.WHOLE_CALL and plan.any(lambda decision: isinstance(decision.action, Recurse | RunOpaque)):
        form = Form.FRAGMENT
    rewriter = _Rewriter(owner, rulebook, form)
    with tensors.no_modes():
        for node, decision in plan.decisions.items():
            rewriter.visit(node, decision)
    for marker in reversed(plan.regions.markers):
        marker.replace_all_uses_with(None)  # type: ignore[arg-type]
        marker.graph.erase_node(marker)


class _Rewriter:
    def __init__(self, owner: nn.Module, rulebook: Rulebook, form: Form) -> None:
        self._owner, self._rulebook, self._form = owner, rulebook, form
        self._caster = Caster(form)

    def visit(self, node: fx.Node, decision: Decision) -> None:
        if graphs.is_erased(node):  # it unpacked the result of a composite that is now inlined
            return
        written = [operand for position, operand in enumerate(probe.operands(node)) if position in decision.writes]
        marks.set_decision(node, decision)
        with node.graph.inserting_before(node):
            match decision.action:
                case CastInputs() as action:
                    self._cast_inputs(node, action, decision)
                case InFloat8() as action:
                    self._cast_inputs(node, CastInputs(action.casts), decision)
                    float8.write_out(node, action, decision)
                case SetDtype(overload):
                    _set_dtype(node, overload)
                case CastAtRunTime() as action:
                    self._cast_at_run_time(node, action)
                case Inline() as action:
                    self._inline(node, action)
                case Recurse(bodies):
                    self._recurse(node, bodies)
                case RunOpaque():
                    self._make_opaque(node, decision)
                case None:
                    if node.target is state.clear_cache:
                        self._clear_cache(node)
                case unknown:
                    assert_never(unknown)
        self._caster.forget(written)

    def _cast_inputs(self, node: fx.Node, action: CastInputs, decision: Decision) -> None:
        operands = probe.operands(node)
        for cast in action.casts:
            original = operands[cast.position]
            made = operands[cast.position] = self._caster.cast(original, cast, decision.site.grad)
            if not made.users:
                marks.inherit_origin(made, node)
            if cast.write_back:
                with node.graph.inserting_after(node):
                    copy = node.graph.call_function(torch.ops.aten.copy_.default, (original, made))
                marks.inherit_origin(copy, node)
                graphs.set_value(copy, graphs.value_of(original), like=node)
                marks.set_decision(copy, Decision(decision.site, writes=frozenset({0})))
        _set_operands(node, operands)
        if action.result_dtype is not None:
            with node.graph.inserting_after(node):
                result = self._caster.convert(node, Conversion(action.result_dtype, is_private=True, is_of_result=True))
            marks.inherit_origin(result, node)
            graphs.set_value(result, graphs.value_of(node), like=node)  # the one with the right aliases
            node.replace_all_uses_with(result, delete_user_cb=lambda user: user is not result)

    def _cast_at_run_time(self, node: fx.Node, action: CastAtRunTime) -> None:
        graph, operands, low = node.graph, probe.operands(node), action.low
        if action.meaning is Demand.FP32_RESULT:
            first = node.args[0] if node.args else operands[0]
            node.update_kwarg("dtype", graph.call_function(runtime.fp32_if_eligible, (first, action.device)))
            return
        fixed = action.meaning.fixed_dtype(low)
        dtype = fixed or graph.call_function(runtime.promoted_dtype, (operands, low, action.device))
        made = [
            graph.create_node(
                "call_function", runtime.cast, (given, dtype, action.device), name=cast_name(given, fixed)
            )
            for given in reversed(operands)
        ]
        for cast in made:
            marks.set_conversion(cast, Conversion(fixed, device=action.device))
            marks.inherit_origin(cast, node)
        _set_operands(node, made[::-1])

    def _inline(self, node: fx.Node, action: Inline) -> None:
        copies = dict(zip(action.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
        for inner in action.plan.decisions:
            copies[inner] = node.graph.node_copy(inner, copies.__getitem__)
            copies[inner].meta = marks.of_other_passes(node)
            graphs.set_value(copies[inner], graphs.value_of(inner), like=node)
            marks.inherit_origin(copies[inner], node)
        # Through a node, so that it stays up to date when an inner composite is opened in turn.
        results = node.graph.call_function(tuple, (fx.map_arg(action.graph.output_node().args[0], copies.get),))
        for inner, decision in action.plan.decisions.items():
            self.visit(copies[inner], decision)
        result = results.args[0]
        node.graph.erase_node(results)
        self._replace(node, result)

    def _replace(self, node: fx.Node, result: object) -> None:
        """Let the users of `node` use `result`, a node or a tuple of them."""
        if isinstance(result, tuple | list):
            for user in list(node.users):
                if user.target is operator.getitem and isinstance(user.args[1], int):
                    self._replace(user, result[user.args[1]])
        elif isinstance(result, fx.Node) and marks.decision_of(result):
            graphs.set_value(result, graphs.value_of(node), like=node)  # the one with the right aliases
        graphs.replace(node, result)

    def _recurse(self, node: fx.Node, bodies: tuple[tuple[fx.GraphModule, Plan], ...]) -> None:
        name = graphs.higher_order_name(node) or ""
        # PyTorch traces the bodies of control flow again for backward, where no call is running.
        traced_again = name in ("cond", "map_impl", "scan", "while_loop") and self._form.shares_weights
        form = Form.COMPILED if traced_again else self._form
        for body, plan in bodies:
            rewrite(plan, body, self._rulebook, form)
        if name == "wrap_with_autocast":
            node.update_arg(2, False)
        elif name.endswith("activation_checkpoint") and self._form.shares_weights:
            graphs.retarget(node, subgraphs.checkpoint)
            body, (holder, *_) = bodies[0][0], node.all_input_nodes
            if (context_fn := graphs.checkpoint_context(body)) is not None:
                vars(body)["context_fn"] = context_fn
                node.update_kwarg("context_fn", node.graph.create_node("get_attr", f"{holder.target}.context_fn"))
        elif name == "autograd_function_apply" and self._form.shares_weights:
            graphs.retarget(node, subgraphs.autograd_function)
            for body, _ in bodies:
                _leave_grad_mode_to_autograd(body.graph)
        for body, _ in bodies:
            body.recompile()

    def _make_opaque(self, node: fx.Node, decision: Decision) -> None:
        if self._form is Form.EXPORTED:  # the caller refuses it, unless autocast turns out to cast nothing inside
            return
        site, function = decision.site, graphs.as_function(node)
        graphs.retarget(node, Opaque(decision.operator, function, site.state, self._rulebook, site.overrides))

    def _clear_cache(self, node: fx.Node) -> None:
        self._caster.forget_weights()
        if self._form.runs_as_python:
            graphs.retarget(node, runtime.forget_weight_casts)
        else:
            node.graph.erase_node(node)


def expand_float8(nodes: list[fx.Node], owner: nn.Module, rulebook: Rulebook) -> None:
    """For export: replace the calls of `runtime.float8` among `nodes` by the aten operators that they make."""
    rewriter, prober = _Rewriter(owner, rulebook, Form.EXPORTED), probe.Prober(rulebook)
    opened: dict[str, fx.Graph] = {}
    with tensors.no_modes():
        for node in filter(float8.is_written_out, nodes):
            decision = marks.decision_of(node)
            assert decision is not None
            plain = Decision(replace(decision.site, state=decision.site.state.off()), pure=True)
            if (key := repr(composites.signature(node))) not in opened:
                opened[key] = composites.open_up(node, plain.site, prober)
            calls = [inner for inner in opened[key].nodes if inner.op == "call_function"]
            decisions = dict.fromkeys(calls, plain) | dict.fromkeys(calls[-1:], replace(decision, action=None))
            inner = Plan(Regions({}, [], plain.site.state), decisions)
            rewriter.visit(node, replace(decision, action=Inline(opened[key], inner)))


def _set_dtype(node: fx.Node, overload: Op | None) -> None:
    if overload is None:
        node.update_kwarg("dtype", torch.float32)
    else:
        call = rules.with_fp32_result(Invocation(node.target, node.args, dict(node.kwargs)), overload)  # type: ignore[arg-type]
        graphs.retarget(node, call.op)
        node.args, node.kwargs = call.args, call.kwargs


def _leave_grad_mode_to_autograd(graph: fx.Graph) -> None:
    """Drop Dynamo's no_grad around an autograd function: it is wrong for a second derivative."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    if len(calls) > 1 and calls[0].target is calls[-1].target is graphs.SET_GRAD_ENABLED and calls[0].args == (False,):
        graph.erase_node(calls[0])
        graph.erase_node(calls[-1])


def _set_operands(node: fx.Node, operands: list[fx.Node]) -> None:
    remaining = iter(operands)
    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(remaining))
