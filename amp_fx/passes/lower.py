"""The one function that wires the passes, and the value that it gives.

regions -> plan -> rewrite -> round trips -> [narrow or fold weights] -> [recompute] -> [one dtype] -> peephole
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import locks
from amp_fx.compat.state import State
from amp_fx.compat.tensors import KeyPath, TreeSpec
from amp_fx.passes import (
    aliases,
    float8,
    fold,
    marks,
    one_dtype,
    peephole,
    plan,
    plan_by_name,
    recompute,
    rewrite,
    round_trips,
    stored,
)
from amp_fx.passes.marks import Decision, Recurse, RunOpaque
from amp_fx.passes.regions import CallSite
from amp_fx.passes.sharing import Form
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime.weights import Weight
from amp_fx.support import source
from amp_fx.support.batches import Batch
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError


@dataclass(frozen=True)
class Argument:
    """The leaf of `(args, kwargs)` at this key path."""

    path: KeyPath


@dataclass(frozen=True)
class Attribute:
    """The model's tensor of this name."""

    name: str


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor from elsewhere, such as a closure."""

    value: Tensor


@dataclass(frozen=True, eq=False)
class Input:
    """One input of the graph. Sizes, and the local variables at a graph break, have no origin."""

    name: str
    value: object  # as the tracer saw it
    origin: Argument | Attribute | Constant | None


@dataclass(frozen=True)
class Output:
    """The graph's output at this place."""

    place: int


@dataclass(frozen=True)
class Result:
    """What the model returns. `leaves` is None unless each is an `Output`, an `Argument` or a literal."""

    leaves: list[object] | None
    tree: TreeSpec
    dtypes: list[torch.dtype]


@dataclass(frozen=True)
class Signature:
    """How a graph's inputs and outputs relate to the call that it was captured from.

    `arguments` has the call's shapes and plain values. `result` is known once the call is made.
    """

    inputs: tuple[Input, ...] = ()
    arguments: Batch = field(default_factory=Batch)
    result: Result | None = None


@dataclass(frozen=True)
class Traced:
    """A graph as a tracer gives it. Lowering changes it in place."""

    graph: fx.Graph
    owner: nn.Module  # of what its `get_attr` nodes read
    site: CallSite  # in which it starts
    signature: Signature = field(default_factory=Signature)
    before: Collection[fx.Node] = ()  # the nodes that were somebody else's work, and are left alone
    weights: Collection[Tensor] = ()  # the values that parameters have in it


@dataclass(frozen=True)
class Target:
    """What a graph is lowered for, and which frozen weights it reads."""

    form: Form
    stored: Mapping[fx.Node, Weight] = field(default_factory=dict)  # for a graph that keeps no constants
    stored_on: str | None = None  # the device that those are for, if they are not there yet
    constant_inputs: Collection[int] | None = None  # for one that does: the inputs that stay the same in every call
    rounded_inputs: Mapping[int, Weight] = field(default_factory=dict)  # those of them that are stored compact
    recomputes: bool = False  # cheap values are made again in backward, and not kept
    needs_one_dtype: bool = False  # each operator must get all its operands in one dtype, as ONNX asks


@dataclass(frozen=True)
class Lowered:
    """A graph whose casts are nodes. Each call in it has its value, and its decision: see `marks`."""

    graph: fx.Graph
    owner: nn.Module
    signature: Signature
    site: CallSite
    final_state: State  # which the model may have changed for the rest of the call
    needs_grad: bool
    folding: fold.Folding | None = None

    @property
    def body(self) -> fx.Graph:
        """What runs at each call: `graph`, without what is folded."""
        return self.graph if self.folding is None else self.folding.body

    @locks.cached_property
    def function(self) -> Callable[..., object]:
        """`body`, as a function of its placeholders."""
        return functools.partial(peephole.function_of(self.body), self.owner)

    @property
    def changes_anything(self) -> bool:
        """False if the graph computes what it did when it was traced."""
        actions = (decision.action for _, decision in _decisions(self.graph))
        return bool(self.float8_scopes()) or any(action and not isinstance(action, Recurse) for action in actions)

    def float8_scopes(self) -> list[tuple[int, ...]]:
        """For each product in float8, the overrides whose modules are running."""
        return [decision.site.overrides for _, decision in _decisions(self.graph) if FLOAT8 in decision.flops]

    @locks.cached_property
    def writes_to_inputs(self) -> bool:
        """Whether a run that fails may have changed something."""
        return any(node.op == "placeholder" for node in aliases.written(self.graph))

    @property
    def is_random(self) -> bool:
        """Whether a run draws random numbers."""
        return any(decision.is_random for _, decision in _decisions(self.graph))

    def opaque_nodes(self) -> list[tuple[fx.Node, Decision]]:
        """The nodes that run under autocast, in subgraphs too."""
        return [(node, decision) for node, decision in _decisions(self.graph) if isinstance(decision.action, RunOpaque)]

    def refuse_opaque(self, because: str) -> None:
        """Raise for the first opaque node."""
        for node, _ in self.opaque_nodes():
            raise refusal(node, because)


def refusal(opaque: fx.Node, because: str) -> AmpFxError:
    """The error for a node that would have to run under autocast."""
    decision = marks.decision_of(opaque)
    assert decision is not None
    return AmpFxError(f"{because}, but {decision.operator} is {decision.reason}.{source.of_node(opaque).suffix}")


def lower(traced: Traced, rulebook: Rulebook, target: Target) -> Lowered:
    """Make the casts of `rulebook` explicit in a traced graph."""
    graph, owner, form = traced.graph, traced.owner, target.form

    def own_nodes() -> list[fx.Node]:
        return [node for node in graph.nodes if node not in traced.before]

    if form is Form.SYMBOLIC:
        planned = plan_by_name.plan(own_nodes(), owner, traced.site, rulebook)
    else:
        planned = plan.plan(own_nodes(), owner, traced.site, rulebook, traced.weights)
    rewrite.rewrite(planned, owner, rulebook, form)
    if form is Form.EXPORTED or target.constant_inputs is not None:
        float8.drop_guards(graph, only_of_weights=form is not Form.EXPORTED)
    if form not in (Form.SYMBOLIC, Form.EXPORTED):  # these lack values, or outputs
        round_trips.drop(graph, may_call_runtime=form.runs_as_python)
    # A call that a symbolic graph cannot open up says nothing yet of how it reads a weight.
    is_partial = form is Form.SYMBOLIC and planned.any(lambda decision: isinstance(decision.action, RunOpaque))
    for node, weight in target.stored.items():
        if (weight.is_narrowed or not is_partial) and not _widen_if_needed(node, weight, form):
            stored.read_as_stored(node, weight, target.stored_on or weight.stored.device.type)
    inputs = graph.find_nodes(op="placeholder")
    for place, weight in target.rounded_inputs.items():
        _widen_if_needed(inputs[place], weight, form)
    folding = None if target.constant_inputs is None else fold.fold(graph, target.constant_inputs)
    needs_grad = planned.any(lambda decision: decision.site.grad)
    if target.recomputes and needs_grad and folding is None and form.runs_as_python:
        recompute.mark(graph)
    if form is Form.EXPORTED:
        rewrite.expand_float8(own_nodes(), owner, rulebook)
    if target.needs_one_dtype:
        one_dtype.unify_dtypes(own_nodes())
    return Lowered(graph, owner, traced.signature, traced.site, planned.regions.final, needs_grad, folding)


def _widen_if_needed(node: fx.Node, weight: Weight, form: Form) -> bool:
    is_needed = (
        weight.is_rounded and bool(node.users) and stored.need_of(node, stored.casts_of(node)) != weight.stored.dtype
    )
    if is_needed:
        weight.require(None)
        stored.read_rounded(node, weight.name, weight.stored.dtype, form)
    return is_needed


def _decisions(graph: fx.Graph) -> Iterator[tuple[fx.Node, Decision]]:
    for node in graph.nodes:
        if (decision := marks.decision_of(node)) is not None:
            yield node, decision
            for body in decision.subgraphs:
                yield from _decisions(body)
