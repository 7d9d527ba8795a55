"""`apply` and `remove`: mixed precision on the user's own model, in place."""

from typing import TypeVar

import torch
from torch import nn

from amp_fx.compat import modules
from amp_fx.module import examples
from amp_fx.module.applied import Application
from amp_fx.module.session import Session
from amp_fx.policy.policy import PolicySource
from amp_fx.policy.settings import Options, settings_for
from amp_fx.runtime.links import link_of, owner_of
from amp_fx.support.batches import Batch, Inputs, Keywords
from amp_fx.support.errors import ArgumentError

Module = TypeVar("Module", bound=nn.Module)


def apply(
    model: Module,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    example_inputs: Inputs = None,
    example_kwargs: Keywords = None,
    policy: PolicySource | None = None,
    enabled: bool | None = True,
    keep_io_types: bool | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    capture: bool | None = None,
    recompute: bool = False,
) -> Module:
    """Put `model` itself in mixed precision, and return it. The arguments are those of `transform`.

    Its forward, its methods such as `generate`, and each submodule that is called on its own run under the policy.
    Applying again replaces the settings. In a script that has an autocast of its own, pass `enabled=None` to follow
    that. Two defaults differ from those of `transform`:

    Args:
        capture: by default there is no graph, and so no stall. True runs the model as graphs, with the same bits.
        keep_io_types: by default, True for a caller who is outside any autocast block, whose loss needs float32.

    Example:
        >>> model = amp_fx.apply(torch.nn.Sequential(torch.nn.Linear(4, 2)), "cpu", torch.bfloat16)
        >>> with torch.autocast("cpu"):
        ...     inside = model(torch.randn(3, 4))
        >>> type(model).__name__, inside.dtype, model[0](torch.randn(3, 4)).dtype
        ('Sequential', torch.bfloat16, torch.float32)
    """
    _check_is_plain_module(model)
    example = Batch.of_examples(example_inputs, example_kwargs)
    options = Options(enabled, keep_io_types, fullgraph, dynamic, capture, recompute)
    settings = settings_for(model, example, device, dtype, policy, options)
    session = Session(model, settings, example=example and example.copy())
    earlier = list(filter(None, map(owner_of, model.modules())))
    for replaced in earlier:
        replaced.detach()
    application = Application(session)
    try:
        examples.capture_example(session, has_graph=settings.asks_for_graphs)
    except BaseException:
        application.detach()
        for replaced in earlier:
            Application(replaced.session, replaced.only)
        raise
    return model


def remove(model: Module) -> Module:
    """Undo `apply`, and return the model.

    Example:
        >>> model = amp_fx.apply(torch.nn.Linear(4, 2), "cpu")
        >>> amp_fx.remove(model)(torch.randn(3, 4)).dtype
        torch.float32
    """
    if (application := owner_of(model)) is not None:
        application.detach()
        return model
    inner = [path for path, module in model.named_modules() if owner_of(module)] if isinstance(model, nn.Module) else []
    if (link := link_of(model)) is not None and link.owners:
        hint = f" It is a part of an applied {type(link.owners[-1].model).__name__}: pass that."
    else:
        hint = f" Its submodule {inner[0]!r} was: pass that." if inner else ""
    raise ArgumentError(f"This {type(model).__name__} was never given to amp_fx.apply, or is already removed.{hint}")


def _check_is_plain_module(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError(
            f"apply changes an nn.Module in place; got a {type(model).__name__}. "
            "For a function, a ScriptModule or an exported program, use transform."
        )
    if isinstance(model, modules.Delegate):
        raise ArgumentError("model comes from amp_fx.transform or amp_fx.freeze. Give apply the original model.")
