"""From a transformed module to an `ExportedProgram` that depends on nothing but PyTorch."""

import contextlib
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import exports, graphs, modules, tensors
from amp_fx.module.mixed import twin, viewer_of
from amp_fx.module.program import Program
from amp_fx.support import copies, results, source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, first_line

_ALL = object()  # stands for every size that the model allows


def trace(
    mixed: fx.GraphModule, example: Batch, dynamic_shapes: Any, uniform_dtypes: bool
) -> torch.export.ExportedProgram:
    """The user's model is not touched, since a copy is traced."""
    viewer = viewer_of(mixed)
    original = viewer.program
    copied = twin(mixed, copies.copy_model(original.model, share_memory=True))
    program = viewer_of(copied).program
    program.uniform_dtypes = uniform_dtypes
    if program.settings.keep_io_types:
        program.traced_dtypes = original.fp32_dtypes(example)
    shell: nn.Module = _Shell(copied)
    if viewer.edit is not None:  # nothing says for which other shapes the edit holds
        if modules.has_hooks(mixed):
            raise AmpFxError("A module with an edited graph cannot be exported with its own hooks. Remove them.")
        example = Batch(tuple(viewer.arguments_for_edit(example)))
        shell, dynamic_shapes = (fx.GraphModule(mixed, graphs.copy_of(viewer.edit.view.graph)), dynamic_shapes or {})
    exported = _most_dynamic(shell, example, dynamic_shapes)
    _check_casts(program)
    exports.drop_provenance(exported)
    exported.example_inputs = tensors.tree_map_only(Tensor, copies.blank, exported.example_inputs)
    return exported


class _Shell(nn.Module):
    """Has the model's tensors under their own names, and returns plain containers."""

    def __init__(self, mixed: fx.GraphModule) -> None:
        super().__init__()
        program = viewer_of(mixed).program
        vars(self).update({name: getattr(program.model, name) for name in modules.SHARED_STATE})

        def forward(*args: Any, **kwargs: Any) -> Any:
            return _plain(mixed(*args, **kwargs), "the result")

        if (signature := modules.signature_of(program.forward)) is not None:
            forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign]


def _plain(value: Any, name: str) -> Any:
    """A file that named a library's output class could be loaded only where that library is imported."""
    if isinstance(value, Mapping):
        return {key: _plain(item, repr(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_plain(item, name) for item in value)
    if isinstance(value, Tensor | bool | int | float | str | torch.SymInt | torch.SymFloat | torch.SymBool | None):
        return value
    if hasattr(value, "__dataclass_fields__"):
        return _plain(vars(value), name)
    raise AmpFxError(
        f"A file cannot hold {name}, which is a {type(value).__name__}. Make the model return tensors only; "
        "for a language model, pass use_cache=False in example_kwargs."
    )


def _most_dynamic(shell: nn.Module, example: Batch, dynamic_shapes: Any) -> torch.export.ExportedProgram:
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the example's tensors by identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(shell, example.args, example.kwargs)
    if dynamic_shapes is not None:
        return _export(shell, example, dynamic_shapes or None)
    try:
        exported = _export(shell, example, _ALL)
    except AmpFxError:
        return _export(shell, example, None)
    # Tracing fixes any size that is 1, so a batch of one is doubled, unless the model treats it specially.
    if (doubled := _doubled(example)) is not None:
        with contextlib.suppress(AmpFxError):
            wider = _export(shell, doubled, _ALL)
            return wider if _agree(wider, exported, example) else exported
    return exported


def _export(shell: nn.Module, example: Batch, shapes: Any) -> torch.export.ExportedProgram:
    # Export merges inputs that are one tensor, and a failed attempt leaves its tensors marked as dynamic.
    batch = Batch(*tensors.tree_map_only(Tensor, lambda each: each.detach().clone(), (example.args, example.kwargs)))
    try:
        with copies.same_randomness():
            shapes = _all_dynamic(shell, batch) if shapes is _ALL else shapes
            return torch.export.export(shell, batch.args, batch.kwargs, dynamic_shapes=shapes, strict=False)
    except AmpFxError:
        raise
    except Exception as error:
        raise _explained(error) from error


def _doubled(example: Batch) -> Batch | None:
    sized = [each for each in example.tensors() if each.dim()]
    batched = [each for each in sized if each.dim() > 1] or sized
    if not batched or any(len(each) != 1 for each in batched):
        return None
    return example.map(lambda each: torch.cat([each, each]) if each.dim() and len(each) == 1 else each)


def _agree(first: torch.export.ExportedProgram, second: torch.export.ExportedProgram, example: Batch) -> bool:
    """Whether the programs give the same bits for `example`. Two that cannot run here are taken to."""

    def outcome(program: torch.export.ExportedProgram) -> dict[str, Tensor]:
        batch = example.copy()
        with contextlib.suppress(Exception), copies.seeded(0), torch.no_grad():
            return results.named(copies.copy_model(program.module())(*batch.args, **batch.kwargs))
        return {}

    is_real = not any(each.is_meta or tensors.is_fake(each) for each in example.tensors())
    return not is_real or results.same_bits(outcome(first), outcome(second))


def _all_dynamic(shell: nn.Module, batch: Batch) -> Any:
    shapes = torch.export.ShapesCollection()
    for tensor in batch.tensors():
        is_image = tensor.dim() > 3 and tensor.is_floating_point()
        shapes[tensor] = dict.fromkeys(range(1 if is_image else tensor.dim()), torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(shell, batch.args, batch.kwargs)


def _explained(error: Exception) -> AmpFxError:
    line = source.of_stack(traceback.extract_tb(error.__traceback__))
    if "DataDependent" in type(error).__name__:
        problem = "it needs a graph break, where Python depends on a tensor's data. Use torch.cond or torch.where"
    else:
        problem = first_line(error).rstrip(".")
    return AmpFxError(f"The model cannot be exported: {problem}.{line.suffix}")


def _check_casts(program: Program) -> None:
    lowered, settings = program.exported, program.settings
    if lowered is None or settings.enabled is False:
        return
    if not lowered.changes_anything:
        raise AmpFxError(
            f"Nothing would be cast in this export, although casting is enabled for {settings.device}. If the tensors "
            f'are on the CPU, transform with device="cpu", policy="{settings.device}". '
            "For an fp32 file, pass enabled=False."
        )
    others = ", ".join(sorted(lowered.names_region_for - {"cpu"}))
    if settings.device == "cpu" and others and not settings.rulebook.is_native:
        source.warn(
            f"The model has autocast regions for {others}. They do not apply to CPU tensors, so the file does not "
            "follow them. Write them as amp_fx.autocast(...), or override those modules."
        )
