"""`transform`: checks the arguments, and captures the example."""

import dataclasses
import functools

import torch
from torch import fx, nn

from amp_fx.compat import modules
from amp_fx.module import examples
from amp_fx.module.applied import Application
from amp_fx.module.mixed import MixedModule, module_for, session_of
from amp_fx.module.models import Function, Model, as_module
from amp_fx.module.session import Session
from amp_fx.policy.policy import PolicySource
from amp_fx.policy.settings import Options, Settings, settings_for
from amp_fx.runtime.links import owner_of
from amp_fx.support import source
from amp_fx.support.batches import Batch, Inputs, Keywords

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
    dynamic: bool | None = None,
    capture: bool | None = None,
    recompute: bool = False,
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
        dynamic: True makes sizes symbolic from the first capture, and False never. By default, once they change.
        capture: by default a call runs its graph, and a method such as `generate` runs with none. True gives graphs
            to the modules that methods call too, and False gives none to anything, so that nothing stalls.
        recompute: keep less for backward, by making casts and other cheap values again there.

    Example:
        >>> mixed = amp_fx.transform(torch.nn.Linear(4, 2), device="cpu", dtype=torch.bfloat16)
        >>> mixed(torch.randn(3, 4)).dtype
        torch.bfloat16
    """
    example = Batch.of_examples(example_inputs, example_kwargs)
    if isinstance(model, torch.export.ExportedProgram) and example is None and model.example_inputs:
        example = Batch(*model.example_inputs)
    root, method = as_module(model)
    options = Options(enabled, keep_io_types, fullgraph, dynamic, capture, recompute)
    settings, example = settings_for(root, example, device, dtype, policy, options), example and example.copy()
    if method is None and (isinstance(root, MixedModule) or owner_of(root)):
        if (earlier := session_of(root)).edit is not None:
            return root  # type: ignore[return-value]
        session = earlier.derived(settings=_transformed_again(earlier.settings, settings), example=example)
    else:
        session = Session(root, settings, method, example)
    if root is not model:
        _allow_rebinding()
    if example is not None:
        examples.capture_example(session, has_graph=session.settings.capture is not False)
    return module_for(session, like=root) if method is None else MixedModule(session)


def _transformed_again(own: Settings, asked: Settings) -> Settings:
    """A transformed module ignores the autocast around it, so transforming it adds no casts."""
    if own.enabled is None:
        own = dataclasses.replace(own, dtype=asked.dtype, enabled=asked.enabled)
    elif (own.rulebook, own.dtype) != (asked.rulebook, asked.dtype):
        source.warn("model is already transformed, and keeps its precisions. To change them, transform the original.")
    flags = {name: getattr(asked, name) or getattr(own, name) for name in ("keep_io_types", "fullgraph", "recompute")}
    flags |= {name: getattr(own if getattr(asked, name) is None else asked, name) for name in ("dynamic", "capture")}
    if flags["capture"] is False and (flags["fullgraph"] or flags["recompute"]):
        flags["capture"] = None
    return dataclasses.replace(own, **flags)


@functools.cache
def _allow_rebinding() -> None:
    """Let `model.forward = transform(model.forward)` work, which `nn.Module` would take for a new submodule."""
    nn.modules.module.register_module_module_registration_hook(_assigned)


def _assigned(parent: nn.Module, name: str, value: nn.Module | None) -> None:
    if not isinstance(value, MixedModule) or not callable(getattr(type(parent), name, None)):
        return
    session = session_of(value)
    modules.drop_next_registration(parent, value)
    if session.model is not parent:
        vars(parent)[name] = value
        return
    if session.own_forward is not None:  # the assignment has already removed it
        vars(parent)[name] = session.own_forward
    Application(session, only=name)
