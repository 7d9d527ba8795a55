"""Warnings for the overrides to a dtype that are known, with no call, to change nothing."""

import torch
from torch import nn

from amp_fx.compat import dispatcher, modules
from amp_fx.policy import products, selection
from amp_fx.policy.rulebook import Rulebook
from amp_fx.policy.rules import Rule
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8

_NEVER_LOWERED = (
    nn.Embedding,
    nn.LayerNorm,
    nn.Dropout,
    nn.ReLU,
    nn.GELU,
    nn.SiLU,
    nn.Identity,
    nn.Sequential,
    nn.ModuleList,
    modules.NORM,
)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_DEMANDS = " with a weight whose sizes 16 divides"


def warn(rulebook: Rulebook, model: nn.Module, low: torch.dtype | None) -> None:
    """`low` is the dtype that the model runs in, if that is known."""
    overrides, named = rulebook.policy.overrides, dict(model.named_modules(remove_duplicate=False))
    regions = selection.select(rulebook, model)
    is_all_low = all(override.rule is Rule.LOWER and override.dtype in (None, low) for override in overrides)
    for index, override in enumerate(overrides):
        if override.dtype is not None and override.dtype == low and is_all_low and not override.ops:
            why = f"the model runs in {override.precision} anyway, unless it has regions of its own"
        elif override.dtype == FLOAT8 and override.ops and {*override.ops}.isdisjoint(_products()):
            why = f"float8 is only for {', '.join(name[5:] for name in (*products.NAMES, *products.COMPOSITES))}"
        elif override.dtype is not None and override.selects_modules:
            selected = [named.get(path) for path, region in regions.items() if index in region.scope]
            is_idle = all(module is not None and _lowers_nothing(module, override.dtype) for module in selected)
            why = f"{override.precision} has no product there{_DEMANDS * (override.dtype == FLOAT8)}" * is_idle
        else:
            why = ""
        if why:
            source.warn(f"The override of {override} has no effect: {why}.")


def _products() -> set[str]:
    names = (*products.NAMES, *products.COMPOSITES)
    return {*names, *(str(op) for name in names for op in dispatcher.overloads(name))}


def _lowers_nothing(module: nn.Module, dtype: torch.dtype) -> bool:
    """Only PyTorch's own layers can be known without a call."""

    def may_lower(layer: nn.Module) -> bool:
        if not type(layer).__module__.startswith("torch.nn"):
            return True
        if dtype == FLOAT8 and isinstance(layer, nn.Linear):
            return products.has_fit_sizes(layer.out_features, layer.in_features)
        return not isinstance(layer, (_NEVER_LOWERED, _CONVOLUTIONS) if dtype == FLOAT8 else _NEVER_LOWERED)

    return not any(map(may_lower, module.modules()))
