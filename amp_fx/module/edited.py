"""The route through a graph that the user has changed."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from torch import nn

from amp_fx.compat import dispatcher, graphs, modules, tensors
from amp_fx.module import methods
from amp_fx.module.program import Part, Program
from amp_fx.module.views import GraphViews
from amp_fx.passes import checks
from amp_fx.passes.standalone import HOLDER, View
from amp_fx.runtime.weights import Showing
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError


class Edited:
    """Runs the edited graph, provided that the one it came from holds for the call."""

    def __init__(self, view: View, views: GraphViews) -> None:
        self.view, self._views = view, views
        self._as_stored: Program | None = None
        # The guards have the last word, and they may find that the graph holds for other sizes too.
        self._forward = graphs.generate(checks.without_checks(view.graph))[1]

    @dispatcher.untraced
    def call(self, program: Program, batch: Batch, part: Part | None = None) -> object:
        arguments = self.arguments(program, batch)
        with program.running(Showing.STORED), dispatcher.without_casting():
            return self._forward(_Owner(program.model, self.view.holder), *arguments)

    def call_method(self, program: Program, method: Callable[..., object], batch: Batch) -> object:
        with program.running(), methods.routing(program.model, _refuse):
            return method(*batch.args, **batch.kwargs)

    def arguments(self, program: Program, batch: Batch) -> list[object]:
        """The inputs of the edited graph for this call."""
        if self.view.modes is None:
            holds = self.view.can_run and (self._holds(program, batch) or self._held_in_format_1(program, batch))
            passed = [*batch.args, *batch.kwargs.values()]
        else:  # a symbolic graph has no guards
            named = inspect.signature(program.forward).bind(*batch.args, **batch.kwargs).arguments
            passed = list(named.values())
            holds = (
                list(named) == [node.target for node in self.view.graph.find_nodes(op="placeholder")]
                and all(each is not None for each in passed)
                and program.settings.state() == program.settings.state(previewing=True)
                and self.view.modes == modules.training_flags(program.model)
            )
        if not holds:
            raise AmpFxError(
                "This module's graph was edited, and it does not hold for this call: the inputs, the mode or the "
                "model differ from those captured, or the model needs Python around its graph. "
                "Transform the model again with such inputs, and repeat the edit."
            )
        return passed

    def _holds(self, program: Program, batch: Batch) -> bool:
        with tensors.no_modes():
            found = program.whole_graph(batch)
        return found is not None and self.view.began_as(self._views.of(found, program))

    def _held_in_format_1(self, program: Program, batch: Batch) -> bool:
        """A pickled edit may be of a graph that took a library's tracing path, and kept its round trips."""
        if self._as_stored is None:
            self._as_stored = program.variant(settings=replace(program.settings, as_in_format_1=True))
        return self._holds(self._as_stored, batch)


@dataclass(frozen=True)
class _Owner:
    """What the graph's `get_attr` and `call_module` nodes read."""

    _amp_fx_model: nn.Module
    _amp_fx_holder: nn.Module

    def __getattr__(self, name: str) -> object:
        return self._amp_fx_holder if name == HOLDER else getattr(self._amp_fx_model, name)


def _refuse(path: str, target: methods.Target, batch: Batch) -> NoReturn:
    raise AmpFxError("This module's graph was edited, and its other methods would not run the edit. Call it directly.")
