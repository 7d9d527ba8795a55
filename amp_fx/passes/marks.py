"""The vocabulary of the passes: a typed decision for each node, and the marks that they leave on it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs
from amp_fx.compat.dispatcher import Op
from amp_fx.passes.regions import CallSite, Regions
from amp_fx.policy.products import Float8Product
from amp_fx.policy.rules import Demand, Precision, Rule


class Sharing(enum.Enum):
    """How a cast may serve several uses without changing a bit of any result or gradient."""

    NONE = enum.auto()  # the result is a view of the cast, or the cast is written to
    VALUE = enum.auto()  # no gradient flows through it
    MEMORY = enum.auto()  # each use sends its own gradient back, to be added in fp32
    WEIGHT = enum.auto()  # eager caches it, so gradients add up in low precision
    TRACKED_WEIGHT = enum.auto()  # the same, and it must require grad even under no_grad
    MAYBE_WEIGHT = enum.auto()  # an input, which is cached in those calls in which it is a leaf


@dataclass(frozen=True)
class Cast:
    """A cast of one argument, whose position counts the node's `operands`."""

    position: int
    dtype: torch.dtype
    sharing: Sharing
    write_back: bool = False
    is_cached: bool = False  # whether eager would make it once, for a leaf that requires grad


@dataclass(frozen=True)
class CastInputs:
    """Insert these casts, in this order."""

    casts: tuple[Cast, ...]
    result_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class InFloat8:
    """Replace a product by the calls that make it in float8."""

    product: Float8Product
    positions: tuple[int, ...]  # among the node's `operands`, of each tensor of the call
    casts: tuple[Cast, ...]  # of the bias


@dataclass(frozen=True)
class SetDtype:
    """Ask for a float32 result: through `overload` for an aten call, else by keyword."""

    overload: Op | None


@dataclass(frozen=True)
class CastAtRunTime:
    """Follow the rule through calls that look at their input, whose dtype is not yet known."""

    meaning: Precision | Literal[Demand.FP32_RESULT]
    device: str
    low: torch.dtype


@dataclass(frozen=True)
class Inline:
    """Replace a composite call by the operators that it makes, which have a plan of their own."""

    graph: fx.Graph
    plan: "Plan"


@dataclass(frozen=True)
class Recurse:
    """Rewrite the subgraphs of a higher-order operator."""

    bodies: tuple[tuple[fx.GraphModule, "Plan"], ...]


@dataclass(frozen=True)
class RunOpaque:
    """Run the call as it is, under autocast."""


Action = CastInputs | InFloat8 | SetDtype | CastAtRunTime | Inline | Recurse | RunOpaque | None


@dataclass(frozen=True)
class Decision:
    """What to do with one node, and why. A node that reaches no rule has neither action nor reason."""

    site: CallSite
    action: Action = None
    operator: str = ""
    rule: Rule | None = None
    reason: str = ""
    writes: frozenset[int] = frozenset()  # positions among the node's `operands`
    pure: bool = False
    flops: dict[torch.dtype, int] = field(default_factory=dict)
    is_override: bool = False  # whether the rule is the user's
    is_random: bool = False
    reads_requires_grad: bool = False  # whether that flag of an operand chooses the kernel

    @property
    def is_transparent(self) -> bool:
        """Whether the node is a plain call, which does the same on fake tensors."""
        return not isinstance(self.action, Recurse | RunOpaque)

    @property
    def subgraphs(self) -> list[fx.Graph]:
        """The bodies of a higher-order operator, whose nodes have decisions of their own."""
        return [body.graph for body, _ in self.action.bodies] if isinstance(self.action, Recurse) else []


@dataclass(frozen=True)
class Plan:
    """The decisions for one graph, in its order."""

    regions: Regions
    decisions: dict[fx.Node, Decision]

    def any(self, holds: Callable[[Decision], object]) -> bool:
        """Whether `holds` is true of some decision, here or in what is inlined here."""
        return any(
            holds(decision) or (isinstance(decision.action, Inline) and decision.action.plan.any(holds))
            for decision in self.decisions.values()
        )


PREFIX = "amp_fx."  # of our keys in `node.meta`
CONVERTERS = {"to", "type", "type_as", "float", "half", "bfloat16", "aten.to", "aten._to_copy", "aten.type_as"}


@dataclass(frozen=True)
class Conversion:
    """Says of a node that it gives its first input in another dtype, and does nothing else."""

    dtype: torch.dtype | None  # None if that is the widest of several operands, found at run time
    is_ours: bool = True  # and not the author's
    is_private: bool = False  # it is written to or handed on, so each call makes it anew
    is_cached: bool = False  # eager makes it once, if its input is a leaf
    is_reused: bool = False  # it shares the memory of an earlier cast
    is_of_result: bool = False  # it was made for the call before it, not for the one after
    device: str | None = None  # in a symbolic graph, the one device on which it takes effect


def operator_name(node: fx.Node) -> str:
    """What a report calls the target of `node`."""
    if isinstance(node.target, Op):
        return dispatcher.packet_name(node.target)
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def decision_of(node: fx.Node) -> Decision | None:
    """What was decided for `node`, or None if it is no call of the model's."""
    return node.meta.get(PREFIX + "decision")


def set_decision(node: fx.Node, decision: Decision) -> None:
    """Record what was decided for `node`."""
    node.meta[PREFIX + "decision"] = decision


def conversion_of(node: fx.Node) -> Conversion | None:
    """The cast that `node` makes, whether ours or the author's, or None if it makes none."""
    if (ours := node.meta.get(PREFIX + "conversion")) is not None:
        return ours
    if not converts(node) or len(node.all_input_nodes) != 1:
        return None
    before, after = graphs.value_of(node.all_input_nodes[0]), graphs.value_of(node)
    is_cast = before.device == after.device and before.dtype != after.dtype
    return Conversion(after.dtype, is_ours=False) if is_cast else None


def set_conversion(node: fx.Node, conversion: Conversion) -> None:
    """Record that `node` is a cast of ours."""
    node.meta[PREFIX + "conversion"] = conversion


def converts(node: fx.Node) -> bool:
    """Whether `node` asks for a dtype or a device, which its input may already have."""
    is_call = node.op.startswith("call_") and operator_name(node) in CONVERTERS
    return is_call and "memory_format" not in node.kwargs and isinstance(graphs.value_of(node), Tensor)


def module_of(node: fx.Node) -> str:
    """The path of the innermost module that was running at `node`."""
    paths = [path for path, _ in graphs.module_calls(node).values()]
    return node.meta.get(PREFIX + "module", paths[-1] if paths else "")


def set_module(node: fx.Node, path: str) -> None:
    """Record the module of `node`, for a tracer whose own paths do not start at the model."""
    node.meta[PREFIX + "module"] = path


def is_folded(node: fx.Node) -> bool:
    """Whether `node` is computed once, and not at each call."""
    return PREFIX + "folded" in node.meta


def set_folded(node: fx.Node) -> None:
    """Record that `node` depends on frozen weights alone."""
    node.meta[PREFIX + "folded"] = True


class Backward(enum.Enum):
    """What `recompute` has decided for a node."""

    RECOMPUTED = enum.auto()  # its result is made again
    SAVES_RECOMPUTED = enum.auto()  # it would keep such a result
    KEPT = enum.auto()  # its result is kept, perhaps only as a source


def in_backward(node: fx.Node) -> frozenset[Backward]:
    """What `recompute` has decided for `node`. Empty if the graph was lowered without it."""
    return node.meta.get(PREFIX + "backward", frozenset())


def set_in_backward(node: fx.Node, decided: Backward) -> None:
    """Add to what `in_backward` gives."""
    node.meta[PREFIX + "backward"] = in_backward(node) | {decided}


def inherit_origin(node: fx.Node, original: fx.Node) -> None:
    """Say that `node` comes from the same module and source line as `original`."""
    keys = (*graphs.ORIGIN_KEYS, PREFIX + "module")
    node.meta.update({key: original.meta[key] for key in keys if key in original.meta})


def of_other_passes(node: fx.Node) -> dict[str, object]:
    """The metadata of `node` that neither a tracer nor amp_fx has put there."""
    return without_ours({key: value for key, value in node.meta.items() if key not in graphs.TRACER_KEYS})


def without_ours(meta: dict[str, object]) -> dict[str, object]:
    """The entries that amp_fx has not made."""
    return {key: value for key, value in meta.items() if not f"{key}.".startswith(PREFIX)}
