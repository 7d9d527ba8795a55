"""`transform`: checks the arguments, and captures the example."""

import dataclasses

import torch
from torch import fx, nn

from amp_fx.compat.failures import Cause, TraceFailure
from amp_fx.module import routes
from amp_fx.module.mixed import MixedModule, inside_of, with_program
from amp_fx.module.models import Function, Model, as_module
from amp_fx.module.program import Program
from amp_fx.module.transformation import Transformation
from amp_fx.policy.policy import PolicySource
from amp_fx.policy.settings import Settings, settings_for, tensors_of
from amp_fx.runtime.weights import Weights
from amp_fx.support import source
from amp_fx.support.batches import Batch, Inputs, Keywords
from amp_fx.support.errors import AmpFxError, ArgumentError, NothingCastWarning, first_line

__all__ = ["Function", "transform"]  # pickles of format 1 name the class here


def transform(
    model: Model,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    example_inputs: Inputs = None,
    example_kwargs: Keywords = None,
    policy: PolicySource | None = None,
    enabled: bool | None = True,
    keep_io_types: bool = False,
    fullgraph: bool = False,
) -> fx.GraphModule:
    """Return a module that computes what `model` computes under autocast, with the casts as graph nodes.

    It shares the model's submodules, parameters and buffers, and leaves the model as it was.

    Args:
        model: an `nn.Module`, a function, a `GraphModule` or an `ExportedProgram`.
        device: whose tensors are cast. By default it is inferred.
        dtype: the low precision. By default, the device's autocast default.
        example_inputs: a tuple, or one tensor, to capture with now. Otherwise the first call captures.
        example_kwargs: keyword arguments to capture with now.
        policy: a `Policy`, a built-in name or a path. By default, the device's own table.
        enabled: whether casting is on outside the model's own regions. None follows the caller's autocast.
        keep_io_types: return outputs in the dtypes that the fp32 model gives.
        fullgraph: raise where a graph break or an opaque node would be needed.

    Example:
        >>> mixed = amp_fx.transform(torch.nn.Linear(4, 2), device="cpu", dtype=torch.bfloat16)
        >>> mixed(torch.randn(3, 4)).dtype
        torch.bfloat16
    """
    example = Batch.of_examples(example_inputs, example_kwargs)
    if isinstance(model, torch.export.ExportedProgram) and example is None and model.example_inputs:
        example = Batch(*model.example_inputs)
    root, method = as_module(model)
    for name, flag in (("enabled", enabled), ("keep_io_types", keep_io_types), ("fullgraph", fullgraph)):
        if not isinstance(flag, bool) and not (name == "enabled" and flag is None):
            raise ArgumentError(f"{name} must be True or False; got {flag!r}.")
    settings = settings_for(root, example, device, dtype, policy, enabled)
    settings = dataclasses.replace(settings, keep_io_types=keep_io_types, fullgraph=fullgraph)
    if isinstance(root, MixedModule) and method is None:
        if inside_of(root).edited is not None:
            return root
        mixed = with_program(root, _again(inside_of(root).program, settings, example))
    else:
        mixed = MixedModule(Transformation(Program(Weights(root), settings, method, example and example.copy())))
    if example is not None:
        program = inside_of(mixed).program
        example.check_fits(program.forward, "example_inputs and example_kwargs" if example.kwargs else "example_inputs")
        _capture(program, example)
    return mixed


def _again(program: Program, asked: Settings, example: Batch | None) -> Program:
    """A transformed module ignores the autocast around it, so transforming it adds no casts."""
    example = example.copy() if example else program.example
    own = program.settings
    if own.enabled is None:
        own = dataclasses.replace(own, dtype=asked.dtype, enabled=asked.enabled)
    elif (own.rulebook, own.dtype) != (asked.rulebook, asked.dtype):
        source.warn("model is already transformed, and keeps its precisions. To change them, transform the original.")
    flags = {name: getattr(own, name) or getattr(asked, name) for name in ("keep_io_types", "fullgraph")}
    return program.variant(settings=dataclasses.replace(own, **flags), example=example)


def _capture(program: Program, example: Batch) -> None:
    settings, held = program.settings, tensors_of(program.model, example)
    if any(map(nn.parameter.is_lazy, held)):  # tracing would initialise them
        return
    found = program.preview(example)
    if isinstance(found, TraceFailure) and found.cause is Cause.RAISES:
        try:
            routes.run_on_copy(program, example)
        except AmpFxError:
            raise
        except Exception as error:
            place = source.of_stack(found.stack).suffix
            raise ArgumentError(f"The model fails on example_inputs with {first_line(error)}{place}") from error
    elsewhere = held and all(each.device.type != settings.device for each in held)
    is_idle = found is None or isinstance(found, TraceFailure) or not found.lowered.changes_anything
    if settings.enabled is not False and elsewhere and is_idle:
        source.warn(
            f"Nothing will be cast: device={settings.device!r}, but no tensor of the model or the examples is there. "
            f"Move them, or pass device={held[0].device.type!r}, policy={settings.device!r} for the same rules here.",
            NothingCastWarning,
        )
