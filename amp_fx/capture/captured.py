"""A graph from Dynamo, rewritten, and the ways in which it runs."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.compat.state import State
from amp_fx.passes import fold, plan, rewrite, streamline
from amp_fx.passes.decisions import Recurse, RunOpaque
from amp_fx.passes.regions import Site
from amp_fx.passes.rewrite import Rewritten
from amp_fx.passes.sharing import Form
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime.context import WeightCasts
from amp_fx.runtime.weights import FrozenWeights
from amp_fx.support import source
from amp_fx.support.errors import AmpFxError


@dataclass(frozen=True)
class Lowered:
    """A rewritten graph, with all that a report needs."""

    graph: fx.Graph
    rewritten: Rewritten
    paths: dict[int, str] = field(default_factory=dict)  # of the model's modules, by id
    root: str = ""  # the module in which the graph starts
    folded: frozenset[fx.Node] = frozenset()  # what freeze has computed once and for all
    names_region_for: frozenset[str] = frozenset()  # the devices of the model's own regions

    @property
    def changes_anything(self) -> bool:
        """False if the graph is as it was captured."""
        bodies = [Lowered(*body) for group in self.rewritten.bodies.values() for body in group]
        actions = [each.action for each in self.rewritten.decisions.values() if not isinstance(each.action, Recurse)]
        return any(actions) or any(body.changes_anything for body in bodies)

    def opaque_nodes(self) -> list[tuple[fx.Node, str]]:
        """The nodes that run under autocast, each with its reason, in subgraphs too."""
        decisions = self.rewritten.decisions.items()
        found = [
            (node, f"{each.operator} is {each.reason}")
            for node, each in decisions
            if isinstance(each.action, RunOpaque)
        ]
        bodies = [Lowered(*body) for group in self.rewritten.bodies.values() for body in group]
        return found + [each for body in bodies for each in body.opaque_nodes()]

    def refuse_opaque(self, because: str) -> None:
        """Raise for the first opaque node."""
        for node, reason in self.opaque_nodes():
            raise AmpFxError(f"{because}, but {reason}.{source.of_node(node).suffix}")


@dataclass(frozen=True)
class Break:
    """A place where Python runs between graphs, under autocast."""

    reason: str
    line: source.SourceLine
    module: str


@dataclass(frozen=True)
class _Folded:
    inputs: list[Any]  # held, so that their ids are not reused
    watched: list[Tensor]
    versions: list[int]
    constants: list[Any]


class Captured:
    """Dynamo passes every tensor that the graph reads as an input, weights included."""

    def __init__(
        self, module: fx.GraphModule, rulebook: Rulebook, form: Form, paths: dict[int, str], root: str
    ) -> None:
        self.module, self.site = module, Site.current()
        self.inputs = list(module.graph.find_nodes(op="placeholder"))
        self.fake_outputs = fx.map_arg(module.graph.output_node().args[0], graphs.value_of)
        planned = plan.plan(module.graph.nodes, module, self.site, rulebook)
        self.lowered = Lowered(module.graph, rewrite.rewrite(planned, module, rulebook, form), paths, root)
        self.needs_grad = planned.any(lambda each: each.site.grad)
        self._final: State | None = None if planned.regions.final == self.site.state else planned.regions.final
        self.is_whole = False
        self.can_fold = True
        self.weight_places: list[int] = []  # the inputs that stay the same from call to call
        self.argument_places: set[int] = set()
        self.side_effects: list[Any] | None = None
        self.layout: Any = None

    @functools.cached_property
    def split(self) -> fold.Split:
        """The graph without what depends on its weights alone."""
        return fold.split(self.lowered.graph, self.lowered.rewritten, self.weight_places)

    @functools.cached_property
    def plain(self) -> Callable[..., Any]:
        """The whole graph, as a function."""
        return functools.partial(streamline.function_of(self.lowered.graph), self.module)

    @functools.cached_property
    def body(self) -> Callable[..., Any]:
        """`split.body`, as a function."""
        return functools.partial(streamline.function_of(self.split.body), self.module)

    def run(self, inputs: tuple[Any, ...], casts: WeightCasts, folds: dict[Any, Any] | None) -> Any:
        """Run with autocast off. With `folds`, what depends on weights alone is computed once and kept there."""
        try:
            with dispatcher.without_casting():
                if folds is None:
                    outputs = self.plain(*inputs)
                else:
                    outputs = self.body(*[inputs[i] for i in self.split.kept], *self.constants(inputs, casts, folds))
        except BaseException as error:
            if torch.is_inference_mode_enabled() != self.site.inference:
                traceback.clear_frames(error.__traceback__)  # the graph's inference_mode ends with its variable
            raise
        if self._final is not None:
            self._final.install(over=self.site.state)
        return outputs

    def note_needs(self, inputs: tuple[Any, ...], snapshot: FrozenWeights) -> None:
        """Tell `snapshot` how its weights are read here."""
        for place, needs in self.split.needs.items():
            snapshot.note(inputs[place], needs)

    def constants(self, inputs: tuple[Any, ...], casts: WeightCasts, folds: dict[Any, Any]) -> list[Any]:
        """The folded values for these weights. One graph can serve several layers of the same class."""
        weights = [inputs[place] for place in self.weight_places]
        key = (self, *map(id, weights))
        found = folds.get(key)
        if found is not None and tensors.versions(found.watched) == found.versions:
            return found.constants
        if isinstance(casts, FrozenWeights):
            self.note_needs(inputs, casts)
            constants = self.split.evaluate(inputs, casts.get, casts.readable)
            watched = self.split.copied(inputs, constants, casts.readable)
            if not all(map(casts.holds, weights)):  # forward may rebind these at every call
                folds.pop(folds.get(self), None)
                folds[self] = key
        else:
            constants, watched = self.split.evaluate(inputs, casts.get), weights
        watched = [each for each in watched if not each.is_inference()]
        folds[key] = _Folded(weights, watched, tensors.versions(watched), constants)
        return constants

    def choose_weights(self, examples: list[Any], snapshot: FrozenWeights | None) -> None:
        """Unfrozen, only parameters count. Frozen, so does any tensor that does not come from the arguments."""
        for place, example in enumerate(examples):
            value = graphs.value_of(self.inputs[place])
            if not isinstance(value, Tensor) or not all(isinstance(size, int) for size in value.shape):
                continue
            if snapshot is None:
                chosen = isinstance(example, nn.Parameter)
            else:
                chosen = snapshot.holds(example) or (self.is_whole and place not in self.argument_places)
            if chosen:
                self.weight_places.append(place)
