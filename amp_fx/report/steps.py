"""Reads rewritten graphs into plain data, from which every form of the report is made."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from amp_fx.capture.breaks import Break
from amp_fx.compat import graphs, tensors
from amp_fx.passes import marks, probe, recompute
from amp_fx.passes.lower import Lowered
from amp_fx.passes.marks import Backward, Decision, RunOpaque, operator_name
from amp_fx.policy.rules import Demand, Precision, meaning_of
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8, LOW_DTYPES, dtype_name, size_name

OPAQUE = "opaque"
NO_SIZES = "Sizes and FLOPs are unknown until the model has example inputs, or has been called."


@dataclass(frozen=True)
class Row:
    """One decision. Dtypes are empty where they are known only at run time."""

    module: str
    operator: str
    rule: str
    dtypes_in: tuple[str, ...]
    dtypes_out: tuple[str, ...]
    region: str
    reason: str
    source: str
    graph: str
    casts: tuple[str, ...] = ()  # the dtypes of those that are made for this call
    bytes_cast: int = 0
    flops: dict[str, int] = field(default_factory=dict)
    recomputed: bool = False  # whether its result, or a cast for it, is made again in backward

    @property
    def remark(self) -> str:
        """What a table shows as the reason."""
        again = "made again in backward" if self.recomputed else ""
        return "; ".join(filter(None, [self.reason, again]))


@dataclass(frozen=True)
class Step:
    """A call that computes floating tensors, whether or not it reaches a rule."""

    row: Row
    key: int
    uses: tuple[int, ...]  # the keys of the steps whose results it takes
    precision: str  # the name of a dtype, or OPAQUE, or empty if unknown
    is_override: bool = False
    bytes_kept: int = 0  # for backward, by the call and its casts
    knows_sizes: bool = True

    @property
    def is_decision(self) -> bool:
        """Whether the report has a row for it."""
        return bool(self.row.reason or self.row.recomputed)


def read(lowered: list[Lowered], breaks: list[Break]) -> list[Step]:
    """The steps of all graphs, then one for each graph break."""
    steps = [
        step
        for number, graph in enumerate(lowered, 1)
        for step in _steps(graph.graph, f"graph {number}", graph.needs_grad)
    ]
    for graph_break in breaks:
        operator = "no capture" if graph_break.is_internal else "graph break"
        row = Row(
            graph_break.module,
            operator,
            OPAQUE,
            (),
            (),
            "",
            f"opaque: {graph_break.reason}",
            str(graph_break.line),
            "Python",
        )
        steps.append(Step(row, id(graph_break), (), OPAQUE))
    return steps


def tone(precision: str) -> str:
    """The family of a precision, which decides its colour."""
    if precision in map(dtype_name, (*LOW_DTYPES, FLOAT8)):
        return "low"
    return {OPAQUE: OPAQUE, "": "unknown", "mixed": "mixed"}.get(precision, "full")


def inside(path: str, module: str) -> bool:
    """Whether `path` is `module` or lies below it."""
    return not module or path == module or path.startswith(module + ".")


def row_of(node: fx.Node, decision: Decision, graph: str) -> Row:
    """The row for one call of a lowered graph."""
    operands = probe.operands(node)
    ours = {operand: found for operand in operands if (found := marks.conversion_of(operand)) and found.is_ours}
    before = [graphs.value_of(operand.all_input_nodes[0] if operand in ours else operand) for operand in operands]
    made = {
        operand: conversion.dtype
        for operand, conversion in ours.items()
        if not (conversion.is_reused or conversion.is_of_result or marks.is_folded(operand))
        and _first_call(operand) is node
    }
    if node.target == "float" and source.is_ours(node):  # an input of a module that is overridden to fp32
        made = {node: torch.float32}
    return Row(
        module=marks.module_of(node),
        operator=(decision.operator or operator_name(node)).removeprefix("aten."),
        rule=OPAQUE if isinstance(decision.action, RunOpaque) else str(decision.rule or ""),
        dtypes_in=_dtypes(before),
        dtypes_out=_dtypes(graphs.value_of(node)),
        region=str(decision.site.state),
        reason=decision.reason,
        source=str(source.of_node(node)),
        graph=graph,
        casts=tuple(dtype_name(dtype) if dtype else "widest" for dtype in made.values()),
        bytes_cast=sum(_bytes(graphs.value_of(cast.all_input_nodes[0])) for cast in made),
        flops={dtype_name(dtype): work for dtype, work in decision.flops.items()},
        recomputed=any(Backward.RECOMPUTED in marks.in_backward(call) for call in (node, *ours)),
    )


def _steps(graph: fx.Graph, name: str, needs_grad: bool = False) -> Iterator[Step]:
    kept, unclaimed = recompute.bytes_kept(graph) if needs_grad else {}, 0
    origins: dict[fx.Node, tuple[int, ...]] = {}
    for node in graph.nodes:
        uses = origins[node] = tuple(dict.fromkeys(key for source in node.all_input_nodes for key in origins[source]))
        unclaimed += kept.get(node, 0)
        if (decision := marks.decision_of(node)) is None:
            continue
        for number, body in enumerate(decision.subgraphs, 1):
            yield from _steps(body, f"{name}, {operator_name(node)} {number}")
        if not decision.subgraphs and ((row := row_of(node, decision, name)).reason or row.dtypes_out):
            origins[node], knows_sizes = (id(node),), not graphs.TRACED_VALUES.isdisjoint(node.meta)
            yield Step(row, id(node), uses, _precision(row, decision), decision.is_override, unclaimed, knows_sizes)
            unclaimed = 0


def _first_call(cast: fx.Node) -> fx.Node:
    """The call that a shared cast is counted for."""
    return min(filter(marks.decision_of, cast.users))


def _precision(row: Row, decision: Decision) -> str:
    if FLOAT8 in decision.flops:
        return dtype_name(FLOAT8)
    if row.rule == OPAQUE or row.dtypes_out:
        return OPAQUE if row.rule == OPAQUE else row.dtypes_out[0]
    meaning = decision.rule and meaning_of(decision.rule)  # in a symbolic graph, only the rule can tell
    if meaning in (Precision.FP32, Demand.FP32_RESULT):
        return "float32"
    return row.casts[0] if row.casts and meaning is Precision.LOW else ""


def _dtypes(values: object) -> tuple[str, ...]:
    return tuple(dtype_name(tensor.dtype) for tensor in tensors.tensors_in(values) if tensor.is_floating_point())


def _bytes(value: object) -> int:
    return tensors.example_number(value.numel()) * value.element_size() if isinstance(value, Tensor) else 0


def percent(share: float) -> str:
    """A share as a percentage. One that is not all or nothing never reads as if it were."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


@dataclass(frozen=True)
class Totals:
    """Sums over some steps."""

    casts: int
    bytes_cast: int
    flops: dict[str, int]
    opaque: int
    bytes_kept: int
    knows_sizes: bool

    @staticmethod
    def of(steps: list[Step]) -> "Totals":
        """The sums over `steps`."""
        flops: collections.Counter[str] = collections.Counter()
        for step in steps:
            flops.update(step.row.flops)
        return Totals(
            sum(len(step.row.casts) for step in steps),
            sum(step.row.bytes_cast for step in steps),
            {dtype: work for dtype, work in flops.most_common() if work},
            sum(step.precision == OPAQUE for step in steps),
            sum(step.bytes_kept for step in steps),
            all(step.knows_sizes for step in steps),
        )

    @property
    def flop_shares(self) -> dict[str, float]:
        """Each dtype's share of the matrix work, largest first."""
        return {dtype: work / sum(self.flops.values()) for dtype, work in self.flops.items()}

    def __str__(self) -> str:
        if not self.knows_sizes:
            return f"{self.casts} casts, {self.opaque} opaque. {NO_SIZES}"
        shares = ", ".join(f"{percent(share)} {dtype}" for dtype, share in self.flop_shares.items())
        counts = f"{self.casts} casts, {size_name(self.bytes_cast)} cast, {self.opaque} opaque."
        kept = f" {size_name(self.bytes_kept)} kept for backward." if self.bytes_kept else ""
        return f"{counts} Matrix FLOPs: {shares or 'none'}.{kept}"
