"""The vocabulary of a plan: one typed decision for each node."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import fx

from amp_fx.compat.dispatcher import Op
from amp_fx.passes.regions import Regions, Site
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
class SetDtype:
    """Ask for a float32 result: through `overload` for an aten call, else by keyword."""

    overload: Op | None


@dataclass(frozen=True)
class CastAtRunTime:
    """Follow the rule through calls that look at their input, whose dtype is not yet known."""

    meaning: Precision | Literal[Demand.FP32_RESULT]
    device: str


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


Action = CastInputs | SetDtype | CastAtRunTime | Inline | Recurse | RunOpaque | None


@dataclass(frozen=True)
class Decision:
    """What to do with one node, and why. A node that reaches no rule has neither action nor reason."""

    site: Site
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
