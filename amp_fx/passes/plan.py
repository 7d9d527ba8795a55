"""Plan: a decision for each node of a graph whose values are known. Changes no graph.

1. A node that reaches no rule, or whose rule finds nothing to do, is left as it is.
2. A node that is one operator with a rule gets casts, or a dtype argument.
3. A node that hides rules inside is opened up, and what it calls is planned.
4. The subgraphs of a higher-order operator are planned.
5. Anything else is opaque.
"""

import operator
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.passes import composites, probe, regions
from amp_fx.passes.marks import (
    Cast,
    CastInputs,
    Decision,
    InFloat8,
    Inline,
    Plan,
    Recurse,
    RunOpaque,
    SetDtype,
    Sharing,
    operator_name,
)
from amp_fx.passes.probe import Hit, Observation
from amp_fx.passes.regions import CallSite
from amp_fx.policy import Rule, rules
from amp_fx.policy.rulebook import Rulebook, override_reason
from amp_fx.runtime.context import is_cached_by_autocast
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError, TracingMismatch, first_line, pass_on_interrupt

# These run their subgraphs as eager mode would. Others, such as flex_attention, have rules of their own.
_TRANSPARENT = {
    "autograd_function_apply", "cond", "map_impl", "scan", "tag_activation_checkpoint", "while_loop", "wrap",
    "wrap_activation_checkpoint", "wrap_with_autocast", "wrap_with_set_grad_enabled",
}  # fmt: skip


def plan(
    nodes: Iterable[fx.Node], owner: nn.Module, site: CallSite, rulebook: Rulebook, weights: Iterable[Tensor] = ()
) -> Plan:
    """Decide on `nodes`, which start in `site`, and whose `get_attr` targets are in `owner`."""
    storages = {*map(tensors.storage_id, weights)} - {0} if FLOAT8 in rulebook.dtypes else set()
    with tensors.no_modes():
        return _Planner(rulebook, storages).plan(list(nodes), owner, site)


class _Planner:
    def __init__(self, rulebook: Rulebook, weights: set[int]) -> None:
        self._rulebook = rulebook
        self._prober = probe.Prober(rulebook, weights)
        self._opened: dict[str, Inline] = {}
        self._depth = 0  # of composites being opened

    def plan(self, nodes: list[fx.Node], owner: nn.Module, site: CallSite) -> Plan:
        resolved = regions.resolve(nodes, site)
        reshaped = {id(graphs.value_of(node.all_input_nodes[0])) for node in resolved.sites if _changes_metadata(node)}
        decisions = {}
        for node, place in resolved.sites.items():
            if node.op.startswith("call_"):
                try:
                    decisions[node] = self._decide(node, owner, place, reshaped)
                except AmpFxError as error:
                    raise type(error)(f"{error}{source.of_node(node).suffix}") from None
        return Plan(resolved, decisions)

    def _decide(self, node: fx.Node, owner: nn.Module, site: CallSite, reshaped: set[int]) -> Decision:
        given = tensors.tensors_in([graphs.value_of(source) for source in node.all_input_nodes])
        made = tensors.tensors_in(graphs.value_of(node))
        everything = frozenset(range(len(probe.operands(node))))
        unknown = Decision(site, operator=operator_name(node), writes=everything)
        if name := graphs.higher_order_name(node):
            return self._higher_order(node, name, owner, unknown)
        if not given and not made:
            return Decision(site)
        if node.target is graphs.mark_static:
            return Decision(site)
        if _only_unpacks(node):
            return Decision(site, pure=True)
        if node.op == "call_module":
            return _opaque(unknown, given, "it calls a module that was not traced")
        if any(map(tensors.is_transformed, given + made)):
            return _opaque(unknown, given, "it is inside a torch.func transform")
        if _changes_metadata(node):
            return Decision(site, writes=frozenset({0}))
        seen = self._prober.observe(node, site)
        found = Decision(site, None, operator_name(node), writes=seen.writes, pure=seen.pure, flops=seen.flops)
        reads_flag = any(map(_kernel_reads_requires_grad, seen.hits))
        found = replace(found, is_random=seen.is_random, reads_requires_grad=reads_flag)
        for reached in seen.hits:
            if reached.enabled and rules.refuses(reached.verdict.rule):
                raise AmpFxError(rules.ban_message(dispatcher.packet_name(reached.op)))
        if seen.obstacle:
            return _opaque(found, given, seen.obstacle)
        if [tensor.dtype for tensor in made] != [tensor.dtype for tensor in tensors.tensors_in(seen.result)] and made:
            raise TracingMismatch(f"tracing gives {found.operator} another dtype than a real run does")
        if not any(hit.changes_call for hit in seen.hits):
            return self._explained(found, seen.hits[0], given) if seen.hits else found
        if (hit := seen.direct_hit) and (action := self._direct_action(node, site, seen, hit)):
            return replace(self._explained(found, hit, given), action=action)
        if reshaped.intersection(map(id, given)):
            return _opaque(found, given, "the shape of an input is changed in place")
        try:
            return replace(found, action=self._inline(node, owner, site, seen), flops={})
        except AmpFxError:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            return _opaque(found, given, f"it cannot be opened up ({first_line(error)})")

    def _explained(self, decision: Decision, hit: Hit, given: list[Tensor]) -> Decision:
        reason, around = hit.verdict.reason, self._rulebook.disabling_override(decision.site.overrides)
        rule, is_override = hit.verdict.rule or _rule_of_kernel(hit), hit.verdict.is_override
        if not hit.enabled and around is not None:
            rule, reason, is_override = around.rule, override_reason(around), True
        elif not hit.enabled:
            rule, reason, is_override = (
                Rule.KEEP,
                f"region: casting is off for {self._rulebook.simulated or hit.device}",
                False,
            )
        elif not hit.changes_call and any(tensor.dtype == torch.float64 for tensor in given):
            reason, is_override = "float64 is never cast", False
        elif hit.obstacle_to_float8:
            reason = f"{reason}; it stays in 16 bits, since {hit.obstacle_to_float8}"
        name = dispatcher.packet_name(hit.op)
        return replace(decision, operator=name, rule=rule, reason=reason, is_override=is_override)

    def _direct_action(
        self, node: fx.Node, site: CallSite, seen: Observation, hit: Hit
    ) -> CastInputs | InFloat8 | SetDtype | None:
        if hit.product is not None:
            positions = (
                next(place for place, value in enumerate(seen.inputs) if value is given) for given in hit.given
            )
            return InFloat8(hit.product, tuple(positions), tuple(self._casts(node, site, seen, hit)))
        if hit.overload is None:
            return CastInputs(tuple(self._casts(node, site, seen, hit)), hit.result_dtype)
        if node.target is hit.op:
            return SetDtype(hit.overload)
        asked = self._prober.observe(node, site, dtype=torch.float32).direct_hit
        return SetDtype(None) if asked and asked.op is hit.overload and not asked.changes_call else None

    def _casts(self, node: fx.Node, site: CallSite, seen: Observation, hit: Hit) -> Iterable[Cast]:
        operands = probe.operands(node)
        free = list(range(len(operands)))[:: -1 if dispatcher.casts_right_to_left() else 1]
        for tensor, dtype in hit.casts:
            position = next(place for place in free if seen.inputs[place] is tensor)
            free.remove(position)
            written = any(tensor is statistic for statistic in hit.statistics)
            cacheable = hit.cached and site.state.cache and dtype == hit.verdict.low_dtype(site.state.dtype(hit.device))
            sharing = self._sharing(operands[position], site, hit, cacheable)
            is_weight = sharing in (Sharing.WEIGHT, Sharing.TRACKED_WEIGHT, Sharing.MAYBE_WEIGHT) and site.grad
            private = written or (seen.returns_its_cast and not is_weight)
            yield Cast(position, dtype, Sharing.NONE if private else sharing, written, is_cached=cacheable)

    def _sharing(self, operand: fx.Node, site: CallSite, hit: Hit, cacheable: bool) -> Sharing:
        value, is_input = graphs.value_of(operand), operand.op == "placeholder"
        if site.inference:
            return Sharing.VALUE
        if self._depth and not is_input:  # the tracer does not record what requires grad
            return Sharing.NONE if site.grad else Sharing.VALUE
        if cacheable and value.requires_grad and value.dtype == torch.float32:
            if is_input and site.grad and not isinstance(value, nn.Parameter):
                return Sharing.MAYBE_WEIGHT
            if is_cached_by_autocast(value):
                return Sharing.TRACKED_WEIGHT if not site.grad and _kernel_reads_requires_grad(hit) else Sharing.WEIGHT
        return Sharing.MEMORY if site.grad and value.requires_grad else Sharing.VALUE

    def _inline(self, node: fx.Node, owner: nn.Module, site: CallSite, seen: Observation) -> Inline:
        key = repr((composites.signature(node), id(node.target), site, self._prober.weights_among(node)))
        if key not in self._opened:
            graph = composites.open_up(node, site, self._prober)
            self._depth += 1
            try:
                self._opened[key] = Inline(graph, self.plan(list(graph.nodes), owner, site))
            finally:
                self._depth -= 1
        opened = self._opened[key]
        returned = tensors.tensors_in(fx.map_arg(opened.graph.output_node().args, graphs.value_of))
        if [tensor.dtype for tensor in returned] != [tensor.dtype for tensor in tensors.tensors_in(seen.result)]:
            raise NotImplementedError("tracing takes another path than a real run")
        return opened

    def _higher_order(self, node: fx.Node, name: str, owner: nn.Module, unknown: Decision) -> Decision:
        site, bodies = unknown.site, graphs.subgraphs(node, owner)
        if name not in _TRANSPARENT:
            given = tensors.tensors_in([graphs.value_of(source) for source in node.all_input_nodes])
            return _opaque(unknown, given, f"amp_fx has no rule for the higher-order operator {name}")
        sites = [site] * len(bodies)
        if name == "wrap_with_autocast":
            sites = [replace(site, state=regions.entered(site.state, *node.args[:4]))]  # type: ignore[arg-type]
        elif name == "wrap_with_set_grad_enabled":
            sites = [replace(site, grad=bool(node.args[0]))]
        elif name == "autograd_function_apply":  # backward runs outside the call, and may be differentiated
            sites = [replace(site, grad=False), CallSite(site.state.off(), grad=True)]
        plans = [self.plan(list(body.graph.nodes), body, start) for body, start in zip(bodies, sites, strict=True)]
        writes = unknown.writes if any(map(_writes_to_inputs, bodies, plans)) else frozenset()
        return replace(unknown, action=Recurse(tuple(zip(bodies, plans, strict=True))), writes=writes)


def _writes_to_inputs(body: fx.GraphModule, plan: Plan) -> bool:
    given = set().union(*map(graphs.storages_of, body.graph.find_nodes(op="placeholder")))
    written = (probe.operands(node)[place] for node, decision in plan.decisions.items() for place in decision.writes)
    return any(given & graphs.storages_of(node) for node in written)


def _opaque(decision: Decision, given: list[Tensor], why: str) -> Decision:
    """Decide to run a call under autocast, or as it is if autocast would find nothing to cast."""
    if not any(tensor.is_floating_point() and tensor.device.type in decision.site.state.enabled for tensor in given):
        return replace(decision, pure=False)
    return replace(decision, action=RunOpaque(), reason=f"opaque: {why}", pure=False)


def _rule_of_kernel(hit: Hit) -> Rule:
    dtypes = {dtype for _, dtype in hit.casts} or {tensor.dtype for tensor in hit.given if tensor.is_floating_point()}
    return Rule.FP32 if dtypes == {torch.float32} else Rule.LOWER


def _only_unpacks(node: fx.Node) -> bool:
    first = node.args[0] if node.args else None
    return (
        node.target is operator.getitem
        and isinstance(first, fx.Node)
        and not isinstance(graphs.value_of(first), Tensor)
    )


def _changes_metadata(node: fx.Node) -> bool:
    """Whether `node` changes a shape or flag in place, and so what earlier uses have recorded."""
    if not node.op.startswith("call_") or not node.args or not isinstance(node.args[0], fx.Node):
        return False
    name = operator_name(node).removeprefix("aten.")
    if not name.endswith("_") or not name.isidentifier() or name.startswith("__"):
        return False
    return name == "requires_grad_" or any(
        torch.Tag.inplace_view in op.tags for op in dispatcher.overloads(f"aten.{name}")
    )


def _kernel_reads_requires_grad(hit: Hit) -> bool:
    """Whether the bits of a call depend on which operands require grad.

    `matmul` folds a strided batch into one `mm` only if the matrix does, and `bmm` rounds
    otherwise.
    """
    is_matmul = dispatcher.packet_name(hit.op) in ("aten.linear", "aten.matmul")
    strided = (tensor.dim() >= 3 and not (tensor is hit.given[0] and tensor.is_contiguous()) for tensor in hit.given)
    return is_matmul and any(strided)
