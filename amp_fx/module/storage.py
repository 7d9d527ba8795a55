"""What a pickled module holds: the model and plain data, so that later releases can read it.

Graphs are captured again after loading. Only one that the user has edited is stored.
"""

from typing import Any

from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs
from amp_fx.module.program import Program
from amp_fx.module.transformation import Transformation
from amp_fx.passes.standalone import View
from amp_fx.policy import Policy, files
from amp_fx.policy.policy import document_of
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.settings import Settings
from amp_fx.runtime.frozen_weights import FrozenWeights
from amp_fx.runtime.weights import Weights
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError

FORMAT = 1


def state_of(inside: Transformation) -> dict[str, object]:
    """The state to pickle."""
    return settings_of(inside) | {"model": inside.program.model}


def settings_of(inside: Transformation) -> dict[str, object]:
    """The same without the model."""
    program, settings, view = inside.program, inside.program.settings, inside.edited and inside.edited.view
    example = program.example and program.example.map(copies.blank)
    return {
        "format": FORMAT,
        "method": program.method,
        "device": settings.device,
        "policy": files.render(document_of(settings.rulebook.policy)),
        "options": (settings.dtype, settings.enabled, settings.keep_io_types, settings.fullgraph),
        "more options": {name: getattr(settings, name) for name in ("dynamic", "capture", "recompute")},
        "example": example and (example.args, example.kwargs),
        "frozen": program.weights.pickled(),
        "edit": view and (_records(view.graph), view.holder, view.can_run, view.code, view.modes),
    }


def from_state(state: dict[str, Any]) -> Transformation:
    """The opposite of `state_of`."""
    if state["format"] > FORMAT:
        raise AmpFxError(
            f"This module was saved in format {state['format']}, and this amp_fx reads {FORMAT}. Upgrade amp_fx."
        )
    weights = FrozenWeights(state["model"], *state["frozen"]) if state["frozen"] else Weights(state["model"])
    rulebook, (dtype, *flags) = Rulebook(state["device"], Policy(files.parse(state["policy"]))), state["options"]
    settings = Settings(*flags, **state.get("more options", {}), rulebook=rulebook, dtype=dtype)
    example = state["example"] and Batch(*state["example"]).map(Tensor.contiguous)
    edit = state["edit"] and View(_graph(state["edit"][0]), *state["edit"][1:])
    return Transformation(Program(weights, settings, state["method"], example), edit=edit)


def _records(graph: fx.Graph) -> list[tuple[object, ...]]:
    """Pickling a GraphModule would trace it again, and lose nodes. A use of a node is stored as `{name}`."""

    def use(node: fx.Node) -> set[str]:
        return {node.name}

    def target(node: fx.Node) -> object:
        return {str(node.target)} if isinstance(node.target, dispatcher.Op | dispatcher.OpPacket) else node.target

    return [(node.name, node.op, target(node), graphs.values_in((node.args, node.kwargs), use)) for node in graph.nodes]


def _graph(records: list[tuple[Any, ...]]) -> fx.Graph:
    graph, nodes = fx.Graph(), {}
    for name, op, target, arguments in records:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda each: nodes[min(each)] if isinstance(each, set) else each
        )  # type: ignore[misc]
        function: Any = dispatcher.find_op(min(target)) if isinstance(target, set) else target
        nodes[name] = graph.create_node(op, function, args, kwargs, name)
    return graph
