"""From a transformed module to an `ExportedProgram` that depends on nothing but PyTorch."""

import functools
import inspect
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from amp_fx.capture.exporting import Recording
from amp_fx.compat import exports, modules, tensors
from amp_fx.export import caches, hidden_calls, lookalikes, reference
from amp_fx.export.caches import Decoding
from amp_fx.export.modes import Mode
from amp_fx.export.reference import Reference
from amp_fx.export.tracer import Shapes, Tracer
from amp_fx.module import away, examples, io_types, views
from amp_fx.module.mixed import module_for, session_of
from amp_fx.module.session import Exporting, Session
from amp_fx.policy.operators import RECURRENT
from amp_fx.policy.settings import Settings
from amp_fx.support import copies, source
from amp_fx.support.batches import Batch, Inputs, Keywords
from amp_fx.support.errors import AmpFxError, ArgumentError


@dataclass(frozen=True)
class Trace:
    """One call of `source`, as aten operators."""

    exported: torch.export.ExportedProgram
    source: Session
    settings: Settings  # under which it was traced
    keeps_grad: bool  # whether it was traced with grad on
    gradients: exports.Gradients
    example: Batch  # as the graph takes it
    reference: Reference
    argument_names: list[str]  # of those that can be passed by position
    cache_name: str | None
    signature: inspect.Signature | None
    modes: Mode  # those that the graph holds only for as they were


def example_for(mixed: nn.Module, inputs: Inputs, kwargs: Keywords) -> Batch:
    """The example that was given, or else the module's own."""
    session = session_of(mixed)
    example = Batch.of_examples(inputs, kwargs) or session.example
    if example is None and "" in session.seen:
        example = examples.filled_in(session, "")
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
        given_settings = session.settings.as_previewed()
        if session.is_away(example):
            given_settings = away.simulated(given_settings, session.model, example, "A plain graph or a file")
        settings = _with_whole_recurrent_layers(given_settings) if for_onnx else given_settings
        copied = session.derived(copies.copy_model(session.model, share_memory=True), settings)
        io_dtypes = None if settings.keep_io_types is False else io_types.captured(session, example)
        copied.exporting = exporting = Exporting(for_onnx, io_dtypes)
        copy = module_for(copied, like=mixed)
        model = Reference(copy, reference.reach_of(copy), io_dtypes=io_dtypes)
        given, example = example, Batch(*reference.with_dictionaries((example.args, example.kwargs)))
        model = replace(model, adapt=functools.partial(_in_containers_of, given))
        if caches.place_in(example) is not None:
            decoding = Decoding(example, names, lambda batch: model.fill(_in_containers_of(given, batch)))
            example = decoding.example(*decoding.lengths)
            model = replace(model, adapt=lambda batch: _in_containers_of(given, decoding.with_cache(batch)))
        if session.edit is not None:  # nothing says for which other shapes the edit holds
            if modules.has_hooks(mixed):
                raise AmpFxError("A module with an edited graph cannot be exported with its own hooks. Remove them.")
            example, shapes = (
                Batch(tuple(views.edited_arguments(copied if settings.rulebook.simulated else session, given))),
                shapes or {},
            )
        with exports.watching_gradients() as gradients:
            tracer = Tracer(mixed, copied, model)
            exported, origin = tracer.most_dynamic(example, shapes, decoding), session
            # Only this trace may have shown that the file needs no more than 16 bits of some frozen weights.
            if for_file and copied.frozen is not None and copied.frozen.narrow_as_read():
                tracer = Tracer(mixed, copied, model)
                exported, origin = tracer.most_dynamic(example, shapes, decoding), copied
        for recording in exporting.recordings[-1:]:
            _check_casts(recording, given_settings)
            gradients.lost += ["a backward pass for float8"] * bool(recording.lowered.float8_scopes())
        tracer.effects.check_settles(exported, model, example)
        hidden_calls.check(exported, model, example, settings.rulebook)
        matter = Mode(0)
        if not for_onnx:  # whose arguments are named arrays, and whose one mode is inference
            matter = tracer.modes_that_matter(exported, gradients)
            matter |= lookalikes.told_apart(exported, model, example, asks_about_layout=bool(tracer.layout_reads))
    exported.example_inputs = tensors.tree_map_only(Tensor, copies.blank, exported.example_inputs)
    names += [f"input_{place}" for place in range(len(names), len(example.args))]
    signature = modules.signature_of(tracer.shell.forward)
    return Trace(
        exported,
        origin,
        given_settings,
        keeps_grad,
        gradients,
        example,
        model,
        names,
        decoding.name if decoding else None,
        signature,
        matter,
    )


def _in_containers_of(given: Batch, batch: Batch) -> Batch:
    return Batch(*reference.in_containers_of((given.args, given.kwargs), (batch.args, batch.kwargs)))


def _with_whole_recurrent_layers(settings: Settings) -> Settings:
    """ONNX has an operator for each, which takes one dtype, as cuDNN's does."""
    policy = settings.rulebook.policy
    unnamed = sorted(RECURRENT - {op for override in policy.overrides for op in override.ops})
    return settings.with_policy(policy.override("lower", ops=unnamed)) if unnamed else settings


def _check_casts(recording: Recording, settings: Settings) -> None:
    if settings.enabled is False:
        return
    if not recording.lowered.changes_anything:
        device = settings.rulebook.simulated or settings.device
        raise AmpFxError(
            f"Nothing would be cast in this graph, although casting is enabled for {device}. "
            "For an fp32 graph, pass enabled=False."
        )
    others = ", ".join(sorted(recording.regions - {"cpu"}))
    if settings.device == "cpu" and others and not settings.rulebook.is_native and not settings.rulebook.simulated:
        source.warn(
            f"The model has autocast regions for {others}. They do not apply to CPU tensors, so the graph does not "
            "follow them. Pass that as device=, and leave the model where it is."
        )
