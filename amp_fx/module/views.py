"""The graph that a transformed module shows, and what happens when the user edits it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx.capture import standalone, symbolic
from amp_fx.capture.captured import Break, Captured, Lowered
from amp_fx.capture.standalone import View
from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.module.program import Program, argument_names
from amp_fx.passes import plan_by_name, rewrite
from amp_fx.passes.regions import Site
from amp_fx.passes.sharing import Form
from amp_fx.runtime import casts
from amp_fx.runtime.weights import FrozenWeights
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, NoGraphError, first_line


@dataclass
class Edit:
    """A graph that the user has changed."""

    view: View
    modes: list[bool] | None  # for a symbolic graph, the training flags that it was traced with
    forward: Callable[..., Any]


class GraphViews:
    """Builds graphs to look at, when they are first asked for."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.edit: Edit | None = None
        self._views: dict[Captured, View] = {}
        self._shown: list[View] = []
        self._symbolic: tuple[View, Lowered, list[bool]] | None = None
        self._ran_on_copy: Program | None = None

    def forget(self) -> None:
        """Drop the views, whose constants are out of date."""
        self._views, self._symbolic = {}, None

    def view(self) -> View:
        """The edited graph; else the first that covers a whole call; else the largest; else a symbolic one."""
        if self.edit is not None:
            return self.edit.view
        program = self._source()
        found = program.graphs
        if not found and program.breaks:
            raise NoGraphError(f"No part of the model could be captured: {program.breaks[0].reason}.")
        if found:
            whole = [each for each in found if each.is_whole and not each.lowered.root]
            view = self._view_of(
                whole[0] if whole else max(found, key=lambda each: len(each.lowered.graph.nodes)), program
            )
        else:
            view = self.symbolic()[0]
        if not any(view is each for each in self._shown):
            self._shown.append(view)
        return view

    def everything(self) -> tuple[list[Lowered], list[Break]]:
        """All the graphs and graph breaks so far, for a report."""
        program = self._source()
        if not program.graphs and not program.breaks:
            return [self.symbolic()[1]], []
        frozen = program.snapshot is not None
        return [
            replace(each.lowered, folded=frozenset(each.split.folded if frozen else ())) for each in program.graphs
        ], program.breaks

    def _source(self) -> Program:
        """The program whose graphs are shown. Graph breaks take a real run, which is made on a copy."""
        program, example = self.program, self.program.example
        if program.graphs or example is None:
            return program
        if self._ran_on_copy is None:
            found = program.preview(example)
            if found is None or isinstance(found, Captured):
                return program
            self._ran_on_copy = program.run_on_copy(example)
        return self._ran_on_copy

    def _view_of(self, captured: Captured, program: Program) -> View:
        if captured not in self._views:
            wants_dtypes = program.settings.keep_io_types and program.example is not None
            dtypes = program.fp32_dtypes(program.example) if wants_dtypes and program.example else None
            folded = _constants(captured, program.snapshot) if program.snapshot else None
            self._views[captured] = standalone.build(captured, argument_names(program.forward), folded, dtypes)
        return self._views[captured]

    def symbolic(self) -> tuple[View, Lowered, list[bool]]:
        """The graph that can be had without inputs."""
        if self._symbolic is None:
            try:
                self._symbolic = (*_trace(self.program), _modes(self.program.model))
            except AmpFxError:
                raise
            except Exception as error:
                raise NoGraphError(
                    f"There is no graph yet, since this model cannot be traced without inputs ({first_line(error)}). "
                    "Call the module once, or give transform example_inputs or example_kwargs."
                ) from error
        return self._symbolic

    def recompile(self) -> Any:
        """Adopt the user's changes to any graph that was shown."""
        shown = self.view()
        for view in reversed([*self._shown, shown]):
            code, forward = graphs.generate(view.graph)
            if code.src != view.code:
                is_symbolic = self._symbolic is not None and view is self._symbolic[0]
                modes = self.edit.modes if self.edit and self.edit.view is view else None
                self.edit = Edit(view, self._symbolic[2] if self._symbolic and is_symbolic else modes, forward)
                return code
        self.edit = None
        return shown.graph.python_code("self")

    @dispatcher.untraced
    def call_edited(self, owner: nn.Module, batch: Batch) -> Any:
        """Run the edited graph, provided that the one it came from holds for this call."""
        assert self.edit is not None
        program, arguments = self.program, self.arguments_for_edit(batch)
        with program.running(batch, stand_ins=False), dispatcher.without_casting():
            return self.edit.forward(owner, *arguments)

    def arguments_for_edit(self, batch: Batch) -> list[Any]:
        """The inputs of the edited graph for this call."""
        edit = self.edit
        assert edit is not None
        if edit.modes is not None:
            arguments = self._symbolic_arguments(edit, batch)
        else:
            with tensors.no_modes():
                found = self.program.preview(batch)
            holds = isinstance(found, Captured) and self._view_of(found, self.program).code == edit.view.code
            arguments = [*batch.args, *batch.kwargs.values()] if holds and edit.view.can_run else None
        if arguments is None:
            raise AmpFxError(
                "This module's graph was edited, and it does not hold for this call: the inputs, the mode or the "
                "model differ from those captured, or the model needs Python around its graph. "
                "Transform the model again with such inputs, and repeat the edit."
            )
        return arguments

    def _symbolic_arguments(self, edit: Edit, batch: Batch) -> list[Any] | None:
        passed = inspect.signature(self.program.forward).bind(*batch.args, **batch.kwargs).arguments
        names = [node.target for node in edit.view.graph.find_nodes(op="placeholder")]
        holds = list(passed) == names and all(each is not None for each in passed.values())
        same_state = self.program.settings.state() == self.program.settings.state(previewing=True)
        return list(passed.values()) if holds and same_state and edit.modes == _modes(self.program.model) else None


def _modes(model: nn.Module) -> list[bool]:
    return [module.training for module in model.modules()]


def _constants(captured: Captured, snapshot: FrozenWeights) -> list[tuple[fx.Node, Any]] | None:
    """A frozen graph's constants. One that is simply a stored weight goes by its name."""
    layout, split = captured.layout, captured.split
    if layout is None or not set(split.weights) <= {*layout.attributes, *layout.constants}:
        return None
    with snapshot.overlay(False), dispatcher.without_casting(), tensors.no_modes():
        named = {place: graphs.attribute(snapshot.model, name) for place, name in layout.attributes.items()}
        inputs = tuple(map((named | layout.constants).get, range(len(captured.inputs))))
        values = split.evaluate(inputs, snapshot.get, snapshot.readable)
    weights = [snapshot.weight(each) if isinstance(each, Tensor) else None for each in values]
    return [
        (node, weight.name if weight else value)
        for node, weight, value in zip(split.constants, weights, values, strict=True)
    ]


def _trace(program: Program) -> tuple[View, Lowered]:
    model = copies.copy_model(program.model, share_memory=True)
    for module in model.modules():  # parameters and buffers are traced, but these are really used
        vars(module).update({key: each.clone() for key, each in vars(module).items() if isinstance(each, Tensor)})
    scratch, rulebook = program.variant(model=model, snapshot=None), program.settings.rulebook
    with copies.same_randomness(), graphs.cuda_regions_as_written(), scratch.running(Batch(), previewing=True):
        site = Site(Site.current().state, grad=True)
        graph, holder = symbolic.trace(model, scratch.target, inspect.signature(program.forward))
    rewritten = rewrite.rewrite(plan_by_name.plan(graph, model, site, rulebook), model, rulebook, Form.ALONE)
    if program.settings.keep_io_types:
        output = graph.output_node()
        with graph.inserting_before(output):
            widen = lambda node: graph.call_function(casts.cast, (node, torch.float32, rulebook.device))  # noqa: E731
            output.args = fx.map_arg(output.args, widen)
    if program.snapshot is not None:
        _read_frozen_weights(graph, program.snapshot)
    return View(graph, holder, can_run=True), Lowered(graph, rewritten)


def _read_frozen_weights(graph: fx.Graph, snapshot: FrozenWeights) -> None:
    """Tell `snapshot` how the graph reads its weights, and drop the casts that it has already made."""
    for node in graph.find_nodes(op="get_attr"):
        weight = (
            snapshot.weight(graphs.attribute(snapshot.model, node.target))
            if standalone.HOLDER not in str(node.target)
            else None
        )
        for user in list(node.users) if weight else ():
            assert weight is not None
            is_cast = user.target is casts.cast and user.args[0] is node and user.args[2] == weight.stored.device.type
            dtype = user.args[1] if is_cast and isinstance(user.args[1], torch.dtype) else None
            weight.needs.add(dtype)
            if dtype == weight.stored.dtype:
                user.replace_all_uses_with(node)
                graph.erase_node(user)
