"""Runs `torch.export` on a transformed module, with as many sizes dynamic as the model allows."""

import contextlib
import traceback
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from amp_fx.compat import exports, graphs, locks, modules, programs, sizes, tensors
from amp_fx.export import modes, reference, small_sizes
from amp_fx.export.caches import Decoding
from amp_fx.export.effects import Effects
from amp_fx.export.modes import Mode
from amp_fx.export.reference import Reference
from amp_fx.module.mixed import module_for, session_of
from amp_fx.module.session import Session
from amp_fx.passes import checks
from amp_fx.support import source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, first_line, pass_on_interrupt

Shapes = dict[str, Any] | tuple[Any, ...] | list[Any] | torch.export.ShapesCollection | None

_ALL: Any = object()  # stands for every size that the model allows


class Tracer:
    """Traces `copied`, the session of a copy of `mixed`, and holds what it gets against `model`."""

    def __init__(self, mixed: nn.Module, copied: Session, model: Reference) -> None:
        self._copied, self._model = copied, model
        self.effects = Effects(module_for(copied, like=mixed))
        self.layout_reads: set[object] = set()  # in any trace
        self.shell: nn.Module
        if (edit := session_of(mixed).edit) is None:
            self.shell = _Shell(copied, self.effects, model.adapt)
        else:
            self.shell = fx.GraphModule(mixed, checks.without_left_out(edit.graph))
        self._last: tuple[Batch, Any]  # the arguments and the shapes of the last trace
        self._tests: list[tuple[torch.SymBool, bool]] = []  # that the model has made of sizes in it

    def most_dynamic(self, example: Batch, shapes: Shapes, decoding: Decoding | None) -> ExportedProgram:
        """The program with these `shapes`, or else with all that can be had."""
        if isinstance(shapes, torch.export.ShapesCollection):  # it knows the example's tensors by identity
            shapes = shapes.dynamic_shapes(self.shell, example.args, example.kwargs)
        if shapes is None and decoding is not None:
            return self._for_all_lengths(decoding)
        # Tracing fixes any size that is 1, so a batch of one is doubled, unless the model treats it specially.
        if shapes is None and (doubled := _doubled(example)) is not None:
            with contextlib.suppress(AmpFxError):
                wider = self._export(doubled, _ALL)
                if reference.agrees(wider, self._model, example):
                    return self._with_checks(wider, doubled)
        try:
            exported = self._export(example, _ALL if shapes is None else shapes or None)
        except AmpFxError:
            if shapes is not None:
                raise
            return self._export(example, None)
        return self._with_checks(exported, example)

    def _for_all_lengths(self, decoding: Decoding) -> ExportedProgram:
        """One graph for the prompt, whose cache is empty, and for each step, which has one token."""
        past, new = (max(length, 2) for length in decoding.lengths)
        example = _doubled(decoding.example(past, new)) or decoding.example(past, new)
        exported = self._export(example, _ALL)
        other = decoding.example(past + 1, new + 1)
        pairs = zip(*(tensors.tree_leaves((batch.args, batch.kwargs)) for batch in (example, other)), strict=True)
        tried = {
            (index, dim)
            for index, (one, two) in enumerate(pairs)
            if isinstance(one, Tensor)
            for dim in range(1, one.dim())
            if one.shape[dim] != two.shape[dim]
        }
        for index, dim in tried:  # such as that of the mask, which covers both the cache and the new tokens
            programs.forget_least_size(exported, graphs.value_of(programs.user_inputs(exported)[index]).shape[dim])
        for lengths in ((0, new), (0, 1), (1, 1), (past + 1, 1)):
            if not reference.agrees(exported, self._model, step := decoding.example(*lengths)):
                raise AmpFxError(
                    f"The model takes another path for {lengths[1]} tokens after a cache of {lengths[0]}, so one graph "
                    "cannot serve every step. Pass dynamic_shapes, and export the prompt and the steps one by one."
                )
            programs.allow_inputs(exported, self.shell, step.args, step.kwargs)
        return self._with_checks(exported, example, tried)

    def _with_checks(
        self, exported: ExportedProgram, example: Batch, tried: Container[tuple[int, int]] = ()
    ) -> ExportedProgram:
        small_sizes.add_checks(exported, self._model, example, self._tests, tried)
        return exported

    def _export(self, example: Batch, shapes: Any) -> ExportedProgram:
        self._last = example, shapes
        # Export merges inputs that are one tensor, and a failed attempt leaves its tensors marked as dynamic.
        batch = Batch(*tensors.tree_map_only(Tensor, _fresh, (example.args, example.kwargs)))
        try:
            shapes = _all_dynamic(self.shell, batch) if shapes is _ALL else shapes
            with (
                locks.tracing,
                exports.watching_layouts(self.layout_reads),
                exports.watching_conditions() as self._tests,
            ):
                return exports.export(self.shell, batch.args, batch.kwargs, shapes)
        except AmpFxError:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            raise _explained(error) from error

    def modes_that_matter(self, exported: ExportedProgram, gradients: exports.Gradients) -> Mode:
        """Those in which the last trace, which gave `exported`, would be another."""
        session, (example, shapes) = self._copied, self._last
        recordings = session.exporting.recordings if session.exporting else []
        relevant = (
            Mode.KEY_ORDER
            if session.frozen
            else ~Mode(0)
            if torch.is_grad_enabled()
            else Mode.KEY_ORDER | Mode.TRAINING
        )
        known = modes.is_training_in(exported.graph_module)
        if "is_inference_mode_enabled" in self.effects.names:  # in which nothing can be traced
            known |= Mode.GRAD
        known &= relevant
        if not recordings:  # an edited graph runs no Python of the model's
            return known
        outline, flags = recordings[-1].outline, [(module, module.training) for module in session.model.modules()]

        def is_same_with(mode: Mode) -> bool:
            try:
                if Mode.TRAINING in mode:
                    session.model.train(not session.model.training)
                with torch.set_grad_enabled(torch.is_grad_enabled() and Mode.GRAD not in mode):
                    self._export(modes.changed(example, mode), shapes)
            except AmpFxError:
                return False
            finally:
                for module, flag in flags:
                    module.training = flag
            return recordings[-1].outline == outline

        possible = modes.possible(
            session.model, self.effects.names, example, asks_about_history=gradients.is_asked_about
        )
        return modes.those_that_matter(possible & relevant, known, is_same_with)


class _Shell(nn.Module):
    """Has the model's tensors under their own names, and takes and returns plain containers."""

    def __init__(self, session: Session, effects: Effects, adapt: Callable[[Batch], Batch]) -> None:
        super().__init__()
        model, names = modules.with_writable_names(session.model), modules.positional_names(session.forward)
        vars(self).update({name: getattr(model, name) for name in modules.SHARED_STATE})

        def forward(*args: object, **kwargs: object) -> object:
            batch = adapt(Batch(args, kwargs))
            spelt = (*names, *(f"args[{place}]" for place in range(len(names), len(args))))
            return effects.traced(batch, dict(zip(spelt, batch.args, strict=False)) | batch.kwargs)

        if (signature := modules.signature_of(session.forward)) is not None:
            forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign]


def _fresh(tensor: Tensor) -> Tensor:
    """One that requires grad is no leaf, so that the model can write to it."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _doubled(example: Batch) -> Batch | None:
    sized = [tensor for tensor in example.tensors() if tensor.dim()]
    batched = [tensor for tensor in sized if tensor.dim() > 1] or sized
    if not batched or any(len(tensor) != 1 for tensor in batched):
        return None
    return example.map(lambda tensor: torch.cat([tensor, tensor]) if tensor.dim() and len(tensor) == 1 else tensor)


def _all_dynamic(shell: nn.Module, batch: Batch) -> Shapes:
    shapes = torch.export.ShapesCollection()
    for tensor in batch.tensors():
        is_image = tensor.dim() > 3 and any(
            weight.shape[1:2] == tensor.shape[1:2] for weight in shell.parameters() if weight.dim() == tensor.dim()
        )
        shapes[tensor] = dict.fromkeys(range(1 if is_image else tensor.dim()), torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(shell, batch.args, batch.kwargs)


def _explained(error: Exception) -> AmpFxError:
    line = source.of_stack(traceback.extract_tb(error.__traceback__))
    if sizes.depends_on_data(error):
        problem = "it needs a graph break, where Python depends on a tensor's data. Use torch.cond or torch.where"
    else:
        problem = first_line(error).rstrip(".")
    return AmpFxError(f"The model cannot be exported as one graph: {problem}.{line.suffix}")
