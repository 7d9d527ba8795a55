"""The graphs that a module shows, which are built when they are first asked for, and the one that the user edits."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.parameter import is_lazy

from amp_fx.capture import symbolic
from amp_fx.capture.breaks import Break
from amp_fx.compat import dispatcher, graphs, locks, modules, simulation, tensors
from amp_fx.module import away, examples, io_types
from amp_fx.module.session import Session
from amp_fx.passes import checks, standalone
from amp_fx.passes.lower import Attribute, Lowered
from amp_fx.passes.standalone import HOLDER, View
from amp_fx.runtime import eager
from amp_fx.runtime.weights import WeightView
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, NoGraphError, first_line
from amp_fx.support.reach import Reach
from amp_fx.support.snapshots import Snapshot

if TYPE_CHECKING:
    from amp_fx.capture.dynamo.captured import Captured


def main(session: Session) -> View:
    """The edited graph; else the first that covers a whole call; else the largest; else a symbolic one."""
    if session.edit is not None:
        return session.edit
    source = _source(session)
    if found := source.graphs:
        whole = (graph for graph in found if graph.is_whole and not graph.root)
        view = of(source, next(whole, None) or max(found, key=lambda graph: len(graph.lowered.graph.nodes)))
    elif source.breaks:
        raise NoGraphError(f"No part of the model could be captured: {source.breaks[0].reason}.")
    else:
        view = without_inputs(session)[0]
    if not any(view is known for known in session.shown.handed_out):
        session.shown.handed_out.append(view)
    return view


def everything(session: Session) -> tuple[list[tuple[View, Lowered]], list[Break]]:
    """All the graphs and graph breaks so far, for a report."""
    source = _source(session)
    if not source.graphs and not source.breaks:
        return [without_inputs(session)], []
    return [(of(source, graph), graph.lowered) for graph in source.graphs], source.breaks


def of(session: Session, captured: "Captured") -> View:
    """The view of one of the session's graphs."""
    built = session.shown.views
    if captured not in built:
        example = session.example if session.settings.keep_io_types is not False and not session.is_applied else None
        parameters, dtypes = (
            modules.signature_of(session.forward),
            io_types.captured(session, example) if example else None,
        )
        built[captured] = standalone.build(captured.lowered, parameters, _constants(session, captured.lowered), dtypes)
    return built[captured]


def without_inputs(session: Session) -> tuple[View, Lowered]:
    """The graph of a symbolic trace."""
    if session.shown.symbolic is None:
        try:
            session.shown.symbolic = _trace(session)
        except AmpFxError:
            raise
        except Exception as error:
            raise NoGraphError(
                f"There is no graph yet, since this model cannot be traced without inputs ({first_line(error)}). "
                "Call the module once, or give transform example_inputs or example_kwargs."
            ) from error
    return session.shown.symbolic


def _source(session: Session) -> Session:
    """The session whose graphs are shown. Calls that ran with no graph are captured now."""
    session.follow_edits()
    # No call will bring the graphs of a model that is away up to date.
    state = _outline(session.model) if (is_away := session.is_away()) else None
    if session.shown.away_as != state:
        session.forget_views()
        session.shown.away_as = state
    has_run_as_graphs = session.graphs and not session.seen and not is_away
    if session.shown.survey is None and not has_run_as_graphs:
        session.shown.survey = (
            away.on_device(session, examples.survey, _is_captured) if is_away else examples.survey(session)
        )
    return session if has_run_as_graphs else session.shown.survey or session


def _outline(model: nn.Module) -> list[object]:
    held = (
        (holder[key].dtype, holder[key].shape)
        for _, holder, key in modules.tensor_slots(model)
        if not is_lazy(holder[key])
    )
    return [*((id(module), module.training) for module in model.modules()), *held]


def _is_captured(survey: Session) -> bool:
    return not any(found.is_internal for found in survey.breaks)


@tensors.without_gpu_context()
def _constants(session: Session, lowered: Lowered) -> list[object] | None:
    """A folded graph's constants. One that is simply a stored weight goes by its name."""
    origins, folding = [given.origin for given in lowered.signature.inputs], lowered.folding
    if folding is None or session.frozen is None or any(origins[place] is None for place in folding.recipe.places):
        return None
    with session.weights_in(WeightView.ORIGINAL), dispatcher.without_casting(), tensors.no_modes():
        inputs = [
            graphs.attribute(session.model, origin.name)
            if isinstance(origin, Attribute)
            else getattr(origin, "value", None)
            for origin in origins
        ]
        values = map(copies.original, session.frozen.constants(folding.recipe, inputs))
    names = {id(weight.stored): Attribute(weight.name) for weight in session.frozen_weights.values()}
    return [names.get(id(value), value) for value in values]


def _trace(session: Session) -> tuple[View, Lowered]:
    scratch = session.succeeded_by(symbolic.scratch_copy(session.model))
    running = scratch.running(previewing=True, handler=eager.under_tracer)
    with locks.tracing, simulation.regions_as_written(session.settings.device), running:
        signature, widens = inspect.signature(session.forward), bool(session.settings.keep_io_types)
        weights, home = session.frozen_weights, session.settings.device if session.is_away() else None
        lowered, holder = symbolic.trace(scratch.model, scratch.target, signature, weights, widens, home)
    return View(lowered.graph, holder, can_run=True, modes=modules.training_flags(session.model)), lowered


# Edits


def adopt_edits(session: Session) -> View:
    """Let calls run the last graph that was shown and then changed. Returns what is shown now."""
    changed = [view for view in (*session.shown.handed_out, main(session)) if view.is_changed]
    session.edit = changed[-1].adopted() if changed else None
    return main(session)


def run_edited(session: Session, batch: Batch) -> object:
    """Run the edited graph, provided that the one that it came from holds for the call."""
    assert session.edit is not None and session.edit.forward is not None
    arguments = edited_arguments(session, batch)
    with session.running(WeightView.STORED), dispatcher.without_casting():
        return session.edit.forward(_Owner(session.model, session.edit.holder), *arguments)


def edited_arguments(session: Session, batch: Batch) -> list[object]:
    """The inputs of the edited graph for this call."""
    assert session.edit is not None
    if session.edit.modes is None:
        with tensors.no_modes():
            found = session.whole_graph(batch) if session.edit.can_run else None
        holds = found is not None and session.edit.began_as(of(session, found))
        if found is not None and holds and any(map(tensors.is_fake, session.edit.holder.buffers())):
            session.edit.holder = of(session, found).holder  # it was edited before the model came to its device
        passed = _in_order(session.edit, batch) if holds else []
    else:  # a symbolic graph has no guards
        named = inspect.signature(session.forward).bind(*batch.args, **batch.kwargs).arguments
        passed = list(named.values())
        holds = (
            list(named) == [node.target for node in session.edit.graph.find_nodes(op="placeholder")]
            and all(value is not None for value in passed)
            and session.settings.state() == session.settings.state(previewing=True)
            and session.edit.modes == modules.training_flags(session.model)
            and _traces_alike(session, session.edit)
        )
    if not holds and session.is_away(batch):
        raise AmpFxError(f"This module's edited graph is for {session.settings.device}. Move the module there.")
    if not holds:
        raise AmpFxError(
            "This module's graph was edited, and it does not hold for this call: the inputs, the mode or the "
            "model differ from those captured, or the model needs Python around its graph. "
            "Transform the model again with such inputs, and repeat the edit."
        )
    return passed


def _traces_alike(session: Session, edit: View) -> bool:
    """Whether the model still gives the symbolic graph that was edited. It is traced again only if it has changed."""
    if edit.model_state is not None and not edit.model_state.changes():
        return True
    now = _trace(session)[0]
    if edit.is_loaded:  # perhaps from another version, which traces otherwise
        edit.aliases, edit.is_loaded = [*edit.aliases, now.code], False
    if holds := edit.began_as(now):
        edit.model_state = Snapshot(Reach({"model": session.model}))
    return holds


def _in_order(edit: View, batch: Batch) -> list[object]:
    named = {checks.parameter_name(name): value for name, value in batch.kwargs.items()}
    wanted = [node.target for node in edit.graph.find_nodes(op="placeholder") if not checks.is_check(node)]
    others = (value for name, value in named.items() if name not in wanted)  # a stored edit may spell them otherwise
    return [*batch.args, *(named[name] if name in named else next(others) for name in wanted[len(batch.args) :])]


@dataclass(frozen=True)
class _Owner:
    """What the `get_attr` and `call_module` nodes of an edited graph read."""

    _amp_fx_model: nn.Module
    _amp_fx_holder: nn.Module

    def __getattr__(self, name: str) -> object:
        return self._amp_fx_holder if name == HOLDER else getattr(self._amp_fx_model, name)
