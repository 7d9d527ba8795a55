"""What a pickled module holds: the model and plain data, so that later releases can read it.

Graphs are captured again after loading. Only one that the user has edited is stored.
"""

import contextlib
import dataclasses
import re
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs
from amp_fx.module import views
from amp_fx.module.session import Session
from amp_fx.passes.standalone import View
from amp_fx.policy import Policy, files
from amp_fx.policy.policy import document_of
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.settings import Options, Settings
from amp_fx.runtime.frozen_weights import FrozenWeights
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError

FORMAT = 2


def state_of(session: Session) -> dict[str, object]:
    """What is pickled beside the model."""
    settings, edit = session.settings, session.edit
    example = session.example and session.example.map(copies.blank)
    return {
        "format": FORMAT,
        "method": session.method,
        "device": settings.device,
        "dtype": settings.dtype,
        "policy": files.render(document_of(settings.rulebook.policy)),
        "options": {field.name: getattr(settings, field.name) for field in dataclasses.fields(Options)},
        "example": example and (example.args, example.kwargs),
        "frozen": session.frozen and session.frozen.state(),
        "edit": edit and (_records(edit.graph), edit.holder, edit.can_run, edit.code, edit.modes, edit.aliases),
    }


def session_from(state: dict[str, Any], model: torch.nn.Module) -> Session:
    """The session that `state_of` describes, in this format or an earlier one."""
    if (version := state["format"]) > FORMAT:
        raise AmpFxError(f"This module was saved in format {version}, and this amp_fx reads {FORMAT}. Upgrade amp_fx.")
    state = _from_format_1(state) if version == 1 else state
    rulebook = Rulebook(state["device"], Policy(files.parse(state["policy"])))
    settings = Settings(**state["options"], rulebook=rulebook, dtype=state["dtype"])
    example = state["example"] and Batch(*state["example"]).map(Tensor.contiguous)
    session = Session(
        model, settings, state["method"], example, state["frozen"] and FrozenWeights(model, *state["frozen"])
    )
    if session.frozen is not None:
        session.frozen.own_memory()
    if state["edit"]:
        edit = View(_graph(state["edit"][0]), *state["edit"][1:])
        session.edit = dataclasses.replace(edit, is_loaded=True).adopted()
    return _with_edit_rebased(session) if version == 1 else session


def _records(graph: fx.Graph) -> list[tuple[object, ...]]:
    """Pickling a GraphModule would trace it again, and lose nodes. A use of a node is stored as `{name}`."""

    def use(node: fx.Node) -> set[str]:
        return {node.name}

    def target(node: fx.Node) -> object:
        return {str(node.target)} if isinstance(node.target, dispatcher.Op | dispatcher.OpPacket) else node.target

    return [(node.name, node.op, target(node), graphs.values_in((node.args, node.kwargs), use)) for node in graph.nodes]


def _graph(records: list[tuple[Any, ...]]) -> fx.Graph:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for name, op, target, arguments in records:
        given: Any = fx.node.map_aggregate(
            arguments, lambda value: nodes[min(value)] if isinstance(value, set) else value
        )
        function: Any = dispatcher.find_op(min(target)) if isinstance(target, set) else target
        nodes[name] = graph.create_node(op, function, given[0], given[1], name)
    return graph


# Migration from format 1


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Its modules ran graphs unless they said otherwise, and go on doing so."""
    dtype, *flags = state["options"]
    options = dict(zip(("enabled", "keep_io_types", "fullgraph"), flags, strict=True))
    return state | {"dtype": dtype, "options": {"capture": True} | options | state.get("more options", {})}


def _with_edit_rebased(session: Session) -> Session:
    """An edit holds for the graph that it was made to, which in format 1 may differ from today's in two ways.

    1. It took the path that libraries take when they are traced, as `fullgraph=True` does today.
    2. It kept casts to float32 and straight back.

    So the example is captured, and each graph that makes the same calls apart from casts counts as the same.
    """
    if session.edit is None or session.edit.modes is not None or session.example is None:
        return session
    stored, example = _calls_in(session.edit.code), session.example
    for candidate in (session, session.derived(settings=dataclasses.replace(session.settings, fullgraph=True))):
        assert candidate.edit is not None
        for grad in (True, False):
            with contextlib.suppress(AmpFxError), torch.inference_mode(False), torch.set_grad_enabled(grad):
                found = candidate.whole_graph(example)
                if found and _calls_in(code := views.of(candidate, found).code) == stored:
                    candidate.edit.aliases.append(code)
        if candidate.edit.aliases:
            return candidate
    return session


def _calls_in(code: str) -> list[str]:
    """The statements of a graph that are no casts and no reads of weights, without the names of their nodes."""
    statements = re.findall(r"^ +(\w+) = (.+?)(?:;  .*)?$", code, re.MULTILINE)
    names = {name for name, _ in statements}
    plain = (
        re.sub(r"(?<![.\w])\w+", lambda word: "_" if word[0] in names else word[0], value) for _, value in statements
    )
    is_cast = re.compile(
        r"\w+\.(to\((dtype = )?torch\.\w+|float\(|half\(|bfloat16\(|view_as\(_)\)|amp_fx_runtime_casts_.*|.*\bself\b.*"
    )
    return [value for value in plain if not is_cast.fullmatch(value)]
