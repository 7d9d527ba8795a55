"""From a transformed module to an `ExportedProgram` that depends on nothing but PyTorch."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx.capture.exporting import Recording
from amp_fx.compat import exports, graphs, modules, programs, sizes, tensors
from amp_fx.export import caches, reference
from amp_fx.export.caches import Decoding
from amp_fx.export.reference import Reference
from amp_fx.module import examples, io_types, views
from amp_fx.module.mixed import module_for, session_of
from amp_fx.module.session import Exporting, Session
from amp_fx.policy.operators import RECURRENT
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.settings import Settings
from amp_fx.support import copies, source
from amp_fx.support.batches import Batch, Inputs, Keywords
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line

Shapes = dict[str, Any] | tuple[Any, ...] | list[Any] | torch.export.ShapesCollection | None

_ALL: Any = object()  # stands for every size that the model allows


@dataclass(frozen=True)
class Trace:
    """One call of `source`, as aten operators."""

    exported: torch.export.ExportedProgram
    source: Session
    keeps_grad: bool  # whether it was traced with grad on
    gradients: exports.Gradients
    example: Batch  # as the graph takes it
    reference: Reference
    argument_names: list[str]  # of those that can be passed by position
    cache_name: str | None


def example_for(mixed: nn.Module, inputs: Inputs, kwargs: Keywords) -> Batch:
    """The example that was given, or else the module's own."""
    session = session_of(mixed)
    seen = session.seen.get("")
    example = Batch.of_examples(inputs, kwargs) or session.example or (seen and examples.filled_in(seen.batch))
    if example is None:
        called = f", and only its submodule {next(iter(session.seen))!r} has been called" if session.seen else ""
        raise ArgumentError(f"This needs example_inputs or example_kwargs, since the model was given none{called}.")
    example.check_fits(session.forward, "example_inputs")
    return example


def trace(
    mixed: nn.Module,
    example: Batch,
    shapes: Shapes,
    *,
    keeps_grad: bool,
    for_file: bool = False,
    for_onnx: bool = False,
) -> Trace:
    """The user's model is not touched, since a copy is traced."""
    session = session_of(mixed)
    keeps_grad, names, decoding = keeps_grad and session.frozen is None, modules.positional_names(session.forward), None
    with torch.inference_mode(False), torch.set_grad_enabled(keeps_grad):
        settings = _with_whole_recurrent_layers(session.settings) if for_onnx else session.settings
        copied = session.derived(copies.copy_model(session.model, share_memory=True), settings)
        io_dtypes = None if settings.keep_io_types is False else io_types.captured(session, example)
        copied.exporting = exporting = Exporting(for_onnx, io_dtypes)
        model = Reference(module_for(copied, like=mixed), io_dtypes=io_dtypes)
        if caches.place_in(example) is not None:
            decoding = Decoding(example, names, model.fill)
            example, model = decoding.example(*decoding.lengths), replace(model, adapt=decoding.with_cache)

        def shell() -> nn.Module:
            if session.edit is not None:
                return fx.GraphModule(mixed, graphs.copy_of(session.edit.graph))
            return _Shell(module_for(copied, like=mixed), model.adapt)

        if session.edit is not None:  # nothing says for which other shapes the edit holds
            if modules.has_hooks(mixed):
                raise AmpFxError("A module with an edited graph cannot be exported with its own hooks. Remove them.")
            example, shapes = Batch(tuple(views.edited_arguments(session, example))), shapes or {}
        with exports.watching_gradients() as gradients:
            exported, origin = _most_dynamic(shell(), example, shapes, model, decoding), session
            # Only this trace may have shown that the file needs no more than 16 bits of some frozen weights.
            if for_file and copied.frozen is not None and copied.frozen.narrow_as_read():
                exported, origin = _most_dynamic(shell(), example, shapes, model, decoding), copied
    for recording in exporting.recordings[-1:]:
        _check_casts(recording, session.settings)
    exported.example_inputs = tensors.tree_map_only(Tensor, copies.blank, exported.example_inputs)
    names += [f"input_{place}" for place in range(len(names), len(example.args))]
    return Trace(exported, origin, keeps_grad, gradients, example, model, names, decoding.name if decoding else None)


def _with_whole_recurrent_layers(settings: Settings) -> Settings:
    """ONNX has an operator for each, which takes one dtype, as cuDNN's does."""
    policy = settings.rulebook.policy
    unnamed = sorted(RECURRENT - {op for override in policy.overrides for op in override.ops})
    return (
        replace(settings, rulebook=Rulebook(settings.device, policy.override("lower", ops=unnamed)))
        if unnamed
        else settings
    )


class _Shell(nn.Module):
    """Has the model's tensors under their own names, and takes and returns plain containers."""

    def __init__(self, mixed: fx.GraphModule, adapt: Callable[[Batch], Batch]) -> None:
        super().__init__()
        session = session_of(mixed)
        model = modules.without_keywords(session.model)
        vars(self).update({name: getattr(model, name) for name in modules.SHARED_STATE})

        def forward(*args: object, **kwargs: object) -> object:
            batch = adapt(Batch(args, kwargs))
            return reference.plain(mixed(*batch.args, **batch.kwargs))

        if (signature := modules.signature_of(session.forward)) is not None:
            forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign]


def _most_dynamic(
    shell: nn.Module, example: Batch, shapes: Shapes, model: Reference, decoding: Decoding | None
) -> torch.export.ExportedProgram:
    if isinstance(shapes, torch.export.ShapesCollection):  # it knows the example's tensors by identity
        shapes = shapes.dynamic_shapes(shell, example.args, example.kwargs)
    if shapes is None and decoding is not None:
        return _for_all_lengths(shell, model, decoding)
    # Tracing fixes any size that is 1, so a batch of one is doubled, unless the model treats it specially.
    if shapes is None and (doubled := _doubled(example)) is not None:
        with contextlib.suppress(AmpFxError):
            wider = _export(shell, doubled, _ALL)
            if reference.agrees(wider, model, example):
                return reference.with_unit_sizes_checked(wider, model, doubled)
    try:
        exported = _export(shell, example, _ALL if shapes is None else shapes or None)
    except AmpFxError:
        if shapes is not None:
            raise
        return _export(shell, example, None)
    return reference.with_unit_sizes_checked(exported, model, example)


def _for_all_lengths(shell: nn.Module, model: Reference, decoding: Decoding) -> torch.export.ExportedProgram:
    """One graph for the prompt, whose cache is empty, and for each step, which has one token."""
    past, new = (max(length, 2) for length in decoding.lengths)
    example = _doubled(decoding.example(past, new)) or decoding.example(past, new)
    exported = _export(shell, example, _ALL)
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
        if not reference.agrees(exported, model, decoding.example(*lengths)):
            raise AmpFxError(
                f"The model takes another path for {lengths[1]} tokens after a cache of {lengths[0]}, so one graph "
                "cannot serve every step. Pass dynamic_shapes, and export the prompt and the steps one by one."
            )
    return reference.with_unit_sizes_checked(exported, model, example, tried)


def _export(shell: nn.Module, example: Batch, shapes: Any) -> torch.export.ExportedProgram:
    # Export merges inputs that are one tensor, and a failed attempt leaves its tensors marked as dynamic.
    batch = Batch(
        *tensors.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (example.args, example.kwargs))
    )
    try:
        with copies.same_randomness():
            shapes = _all_dynamic(shell, batch) if shapes is _ALL else shapes
            return torch.export.export(shell, batch.args, batch.kwargs, dynamic_shapes=shapes, strict=False)
    except AmpFxError:
        raise
    except Exception as error:
        raise _explained(error) from error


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


def _check_casts(recording: Recording, settings: Settings) -> None:
    if settings.enabled is False:
        return
    if not recording.lowered.changes_anything:
        raise AmpFxError(
            f"Nothing would be cast in this graph, although casting is enabled for {settings.device}. If the tensors "
            f'are on the CPU, transform with device="cpu", policy="{settings.device}". '
            "For an fp32 graph, pass enabled=False."
        )
    others = ", ".join(sorted(recording.regions - {"cpu"}))
    if settings.device == "cpu" and others and not settings.rulebook.is_native:
        source.warn(
            f"The model has autocast regions for {others}. They do not apply to CPU tensors, so the graph does not "
            "follow them. Write them as amp_fx.autocast(...), or override those modules."
        )
