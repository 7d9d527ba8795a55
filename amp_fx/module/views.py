"""The graphs that a transformed module shows."""

import inspect
from typing import TYPE_CHECKING

from amp_fx.capture import symbolic
from amp_fx.capture.breaks import Break, TraceFailure
from amp_fx.compat import dispatcher, graphs, modules, tensors, tracers
from amp_fx.module import routes
from amp_fx.module.program import Program
from amp_fx.passes import standalone
from amp_fx.passes.lower import Lowered
from amp_fx.passes.signature import Attribute
from amp_fx.passes.standalone import View
from amp_fx.runtime import eager
from amp_fx.runtime.weights import Showing, Weights
from amp_fx.support import copies
from amp_fx.support.errors import AmpFxError, NoGraphError, first_line

if TYPE_CHECKING:
    from amp_fx.capture.dynamo.captured import Captured


class GraphViews:
    """Builds graphs to look at, when they are first asked for."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._views: dict[Captured, View] = {}
        self._symbolic: tuple[View, Lowered] | None = None
        self._copy: Program | None = None
        self._epoch = program.epoch
        self.shown: list[View] = []  # any of which the user may have changed

    def forget(self) -> None:
        """Drop the views, whose constants are out of date."""
        self._views, self._symbolic = {}, None

    def main(self) -> View:
        """The first graph that covers a whole call; else the largest; else a symbolic one."""
        program = self._source()
        found = program.graphs
        if not found and program.breaks:
            raise NoGraphError(f"No part of the model could be captured: {program.breaks[0].reason}.")
        if found:
            whole = (each for each in found if each.is_whole and not each.root)
            view = self.of(next(whole, None) or max(found, key=lambda each: len(each.lowered.graph.nodes)), program)
        else:
            view = self.symbolic()[0]
        if not any(view is each for each in self.shown):
            self.shown.append(view)
        return view

    def everything(self) -> tuple[list[Lowered], list[Break]]:
        """All the graphs and graph breaks so far, for a report."""
        program = self._source()
        if not program.graphs and not program.breaks:
            return [self.symbolic()[1]], []
        return [each.lowered for each in program.graphs], program.breaks

    def of(self, captured: "Captured", program: Program) -> View:
        """The view of one of the graphs of `program`."""
        if captured not in self._views:
            example = program.example if program.settings.keep_io_types else None
            self._views[captured] = standalone.build(
                captured.lowered,
                modules.positional_names(program.forward),
                _constants(captured.lowered, program.weights),
                program.io_types.captured(example) if example else None,
            )
        return self._views[captured]

    def symbolic(self) -> tuple[View, Lowered]:
        """The graph that can be had without inputs."""
        if self._symbolic is None:
            try:
                self._symbolic = _trace(self._program)
            except AmpFxError:
                raise
            except Exception as error:
                raise NoGraphError(
                    f"There is no graph yet, since this model cannot be traced without inputs ({first_line(error)}). "
                    "Call the module once, or give transform example_inputs or example_kwargs."
                ) from error
        return self._symbolic

    def _source(self) -> Program:
        """The program whose graphs are shown. Graph breaks take a real run, which is made on a copy."""
        program, example = self._program, self._program.example
        program.follow_edits()
        if self._epoch != program.epoch:
            self._epoch, self._copy = program.epoch, None
            self.forget()
        if program.graphs or example is None:
            return program
        if self._copy is None and isinstance(program.preview(example), TraceFailure):
            self._copy = routes.run_on_copy(program, example)
        return self._copy or program


def _constants(lowered: Lowered, weights: Weights) -> list[object] | None:
    """A folded graph's constants. One that is simply a stored weight goes by its name."""
    origins = [each.origin for each in lowered.signature.inputs]
    if lowered.folding is None or any(origins[place] is None for place in lowered.folding.recipe.places):
        return None
    with weights.showing(Showing.ORIGINAL), dispatcher.without_casting(), tensors.no_modes():
        inputs = [
            graphs.attribute(weights.model, each.name) if isinstance(each, Attribute) else getattr(each, "value", None)
            for each in origins
        ]
        values = map(copies.original, weights.constants(lowered.folding.recipe, inputs))
    names = {id(each.stored): Attribute(each.name) for each in weights.by_name().values()}
    return [names.get(id(value), value) for value in values]


def _trace(program: Program) -> tuple[View, Lowered]:
    scratch = program.variant(weights=Weights(symbolic.scratch_copy(program.model)))
    running = scratch.running(previewing=True, handler=eager.under_tracer)
    with copies.same_randomness(), tracers.cuda_regions_as_written(), running:
        signature, widens = inspect.signature(program.forward), program.settings.keep_io_types
        lowered, holder = symbolic.trace(scratch.model, scratch.target, signature, program.weights, widens)
    return View(lowered.graph, holder, can_run=True, modes=modules.training_flags(program.model)), lowered
