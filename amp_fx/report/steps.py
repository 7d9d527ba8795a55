"""Reads rewritten graphs into plain data, from which every form of the report is made."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.capture.captured import Break, Lowered
from amp_fx.compat import graphs, tensors
from amp_fx.passes import probe
from amp_fx.passes.decisions import Decision
from amp_fx.passes.plan import operator_name
from amp_fx.policy import Rule
from amp_fx.support import source
from amp_fx.support.devices import LOW_DTYPES, dtype_name

OPAQUE = "opaque"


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


@dataclass(frozen=True)
class Step:
    """A call that computes floating tensors, whether or not it reaches a rule."""

    row: Row
    key: int
    uses: tuple[int, ...]  # the keys of the steps whose results it takes
    precision: str  # the name of a dtype, or OPAQUE, or empty if unknown

    @property
    def is_decision(self) -> bool:
        """Whether the report has a row for it."""
        return bool(self.row.reason)


def read(lowered: list[Lowered], breaks: list[Break]) -> list[Step]:
    """The steps of all graphs, then one for each graph break."""
    steps = [step for number, each in enumerate(lowered, 1) for step in _steps(each, f"graph {number}")]
    for each in breaks:
        row = Row(each.module, "graph break", OPAQUE, (), (), "", f"opaque: {each.reason}", str(each.line), "Python")
        steps.append(Step(row, id(each), (), OPAQUE))
    return steps


def tone(precision: str) -> str:
    """The family of a precision, which decides its colour."""
    if precision in map(dtype_name, LOW_DTYPES):
        return "low"
    return {OPAQUE: OPAQUE, "": "unknown", "mixed": "mixed"}.get(precision, "full")


def inside(path: str, module: str) -> bool:
    """Whether `path` is `module` or lies below it."""
    return not module or path == module or path.startswith(module + ".")


def _steps(lowered: Lowered, name: str) -> Iterator[Step]:
    rewritten = lowered.rewritten
    origins: dict[fx.Node, tuple[int, ...]] = {}
    for node in lowered.graph.nodes:
        uses = tuple(dict.fromkeys(key for each in node.all_input_nodes for key in origins[each]))
        decision, origins[node] = rewritten.decisions.get(node), uses
        for number, (body, inner) in enumerate(rewritten.bodies.get(node, ()), 1):
            nested = dataclasses.replace(lowered, graph=body, rewritten=inner, root=_module(node, lowered))
            yield from _steps(nested, f"{name}, {operator_name(node)} {number}")
        if decision is None or node in rewritten.bodies:
            continue
        row = _row(node, decision, lowered, name)
        if row.reason or row.dtypes_out:
            origins[node] = (id(node),)
            yield Step(row, id(node), uses, _precision(row, decision))


def _row(node: fx.Node, decision: Decision, lowered: Lowered, graph: str) -> Row:
    casts = lowered.rewritten.casts
    operands = probe.operands(node)
    own = [each for each in dict.fromkeys(operands) if casts.get(each) is node and each not in lowered.folded]
    before = [graphs.value_of(each.all_input_nodes[0] if each in casts else each) for each in operands]
    made = {each: dtype for each in own if isinstance(dtype := _cast_to(each), torch.dtype)}
    if node.target == "float" and source.is_ours(node):  # an input of a module that is overridden to fp32
        own, made = [node], {node: torch.float32}
    return Row(
        module=_module(node, lowered),
        operator=(decision.operator or operator_name(node)).removeprefix("aten."),
        rule=OPAQUE if decision.reason.startswith(OPAQUE) else str(decision.rule or ""),
        dtypes_in=_dtypes(before),
        dtypes_out=_dtypes(graphs.value_of(node)),
        region=str(decision.site.state),
        reason=decision.reason,
        source=str(source.of_node(node)),
        graph=graph,
        casts=tuple(
            dtype_name(made[each]) if each in made else "widest" for each in own if each in made or _cast_to(each)
        ),
        bytes_cast=sum(_bytes(graphs.value_of(each.all_input_nodes[0])) for each in made),
        flops={dtype_name(dtype): work for dtype, work in decision.flops.items()},
    )


def _cast_to(cast: fx.Node) -> Any:
    """A dtype, or the node that computes it. None for a reused cast, which converts nothing."""
    second = cast.kwargs.get("dtype") or cast.args[1]
    return None if isinstance(second, fx.Node) and len(cast.args) == 2 else second


def _precision(row: Row, decision: Decision) -> str:
    if row.rule == OPAQUE:
        return OPAQUE
    if row.dtypes_out:
        return row.dtypes_out[0]
    if decision.rule in (Rule.FP32, Rule.FP32_SET_OPT_DTYPE, Rule.FP32_APPEND_DTYPE):
        return "float32"
    return row.casts[0] if row.casts and decision.rule is Rule.LOWER else ""


def _module(node: fx.Node, lowered: Lowered) -> str:
    for identity, path in reversed(graphs.module_stack(node)):
        if identity is None or identity in lowered.paths:
            return path if identity is None else lowered.paths[identity]
    return lowered.root


def _dtypes(values: Any) -> tuple[str, ...]:
    return tuple(dtype_name(each.dtype) for each in tensors.tensors_in(values) if each.is_floating_point())


def _bytes(value: Any) -> int:
    return tensors.example_number(value.numel()) * value.element_size() if isinstance(value, Tensor) else 0
