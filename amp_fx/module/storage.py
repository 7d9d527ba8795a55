"""What a pickled module holds: the model and plain data, so that later releases can read it.

Graphs are captured again after loading. Only one that the user has edited is stored.
"""

from typing import Any

from torch import Tensor, fx

from amp_fx.capture.standalone import View
from amp_fx.compat import dispatcher, graphs
from amp_fx.module.program import Program
from amp_fx.module.views import Edit, GraphViews
from amp_fx.policy import Policy, files
from amp_fx.policy.policy import document_of
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.settings import Settings
from amp_fx.runtime.weights import FrozenWeights
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError

FORMAT = 1


def state_of(viewer: GraphViews) -> dict[str, Any]:
    """The state to pickle."""
    program, edit = viewer.program, viewer.edit
    settings, snapshot = program.settings, program.snapshot
    example = program.example and program.example.map(copies.blank)
    return {
        "format": FORMAT,
        "model": program.model,
        "method": program.method,
        "device": settings.device,
        "policy": files.render(document_of(settings.rulebook.policy)),
        "options": (settings.dtype, settings.enabled, settings.keep_io_types, settings.fullgraph),
        "example": example and (example.args, example.kwargs),
        "frozen": snapshot and (snapshot.originals, snapshot.settled),
        "edit": edit and (_records(edit.view.graph), edit.view.holder, edit.view.can_run, edit.view.code, edit.modes),
    }


def from_state(state: dict[str, Any]) -> tuple[Program, Edit | None]:
    """The opposite of `state_of`."""
    if state["format"] > FORMAT:
        raise AmpFxError(
            f"This module was saved in format {state['format']}, and this amp_fx reads {FORMAT}. Upgrade amp_fx."
        )
    model = state["model"]
    settings = Settings(Rulebook(state["device"], Policy(files.parse(state["policy"]))), *state["options"])
    example = state["example"] and Batch(*state["example"]).map(Tensor.contiguous)
    program = Program(
        model, settings, state["method"], example, state["frozen"] and FrozenWeights(model, *state["frozen"])
    )
    if state["edit"] is None:
        return program, None
    records, *view, modes = state["edit"]
    graph = _graph(records)
    return program, Edit(View(graph, *view), modes, graphs.generate(graph)[1])


def _records(graph: fx.Graph) -> list[tuple[Any, ...]]:
    """Pickling a GraphModule would trace it again, and lose nodes. A use of a node is stored as `{name}`."""

    def use(node: fx.Node) -> Any:
        return {node.name}

    def target(node: fx.Node) -> Any:
        return {str(node.target)} if isinstance(node.target, dispatcher.Op | dispatcher.OpPacket) else node.target

    return [(node.name, node.op, target(node), fx.map_arg((node.args, node.kwargs), use)) for node in graph.nodes]


def _graph(records: list[tuple[Any, ...]]) -> fx.Graph:
    graph, nodes = fx.Graph(), {}
    for name, op, target, arguments in records:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda each: nodes[min(each)] if isinstance(each, set) else each
        )  # type: ignore[misc]
        function: Any = dispatcher.find_op(min(target)) if isinstance(target, set) else target
        nodes[name] = graph.create_node(op, function, args, kwargs, name)
    return graph
