"""Which modules a policy's overrides select, and the region that each of them then is."""

import dataclasses
import re
from typing import NamedTuple

import torch
from torch import fx, nn

from amp_fx.compat import graphs, modules
from amp_fx.policy.overrides import Override, class_names
from amp_fx.policy.rulebook import Rulebook, Scope
from amp_fx.policy.rules import Rule
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8, LOW_DTYPES
from amp_fx.support.errors import ArgumentError

Classes = dict[str, tuple[str, ...]]  # the `class_names` of each module, by its path

# What `torch.compile` and activation checkpointing put into the paths below a module that they wrap.
_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Region(NamedTuple):
    """The autocast block that an override stands for, as the model's author could have written it by hand."""

    device: str
    enabled: bool | None = None  # None if only operators are overridden, which leaves autocast as it is
    widens_inputs: bool = False
    override: int = -1  # the place in the policy of the override that `enabled` comes from
    operator_overrides: Scope = ()
    dtype: torch.dtype | None = None  # of the block, if it has its own
    has_float8: bool = False  # which is no dtype for a block

    @property
    def has_own_rules(self) -> bool:
        """Whether operators inside do what no autocast block could make them."""
        return self.has_float8 or bool(self.operator_overrides)

    @property
    def scope(self) -> Scope:
        """The overrides that hold inside."""
        return self.operator_overrides if self.enabled is None else (*self.operator_overrides, self.override)


def select(rulebook: Rulebook, model: nn.Module, *, has_changed: bool = False) -> dict[str, Region]:
    """The region at each path. An override that selects nothing is an error, unless the model `has_changed`."""
    if not rulebook.policy.overrides:
        return {}
    real, traced = dict(model.named_modules(remove_duplicate=False)), _traced_classes(model)
    classes, plain = classes_in(model), Region(rulebook.device)
    identities = {path: id(real[path]) if path in real else path for path in classes}
    unwrapped = {_WRAPPERS.sub("", path): path for path in classes} | {path: path for path in classes}
    selectable = {name: classes[path] for name, path in unwrapped.items()}
    regions: dict[int | str, Region] = {}
    for index, override in enumerate(rulebook.policy.overrides):
        selected = _still_selected(override, selectable) if has_changed else override.select(selectable)
        for identity in {identities[unwrapped[name]] for name in selected}:
            regions[identity] = _with_override(regions.get(identity, plain), override, index)
    # A container such as ModuleList is never called, so its members stand for it.
    containers = {path for path, module in real.items() if path not in traced and not modules.has_forward(module)}
    for path in sorted(classes, key=len):
        parent = path.rpartition(".")[0]
        if path and parent in containers and (outer := regions.get(identities[parent])):
            own = regions.get(identities[path], outer)
            merged = tuple(sorted({*own.operator_overrides, *outer.operator_overrides}))
            regions[identities[path]] = (outer if own.enabled is None else own)._replace(operator_overrides=merged)
    return {path: regions[identity] for path, identity in identities.items() if identity in regions}


def _with_override(region: Region, override: Override, index: int) -> Region:
    """The one place that says what a rule for a whole module means."""
    if override.ops:
        return region._replace(operator_overrides=(*region.operator_overrides, index))
    enabled, widens = override.rule is Rule.LOWER, override.rule is Rule.FP32
    dtype = override.dtype if override.dtype in LOW_DTYPES else None
    return region._replace(
        enabled=enabled, widens_inputs=widens, override=index, dtype=dtype, has_float8=override.dtype == FLOAT8
    )


def _still_selected(override: Override, classes: Classes) -> list[str]:
    """A model may lose a module that is overridden, and must still run."""
    alone = [dataclasses.replace(override, paths=(path,), classes=()) for path in override.paths]
    alone += [dataclasses.replace(override, paths=(), classes=(name,)) for name in override.classes]
    selected = []
    for selector in alone:
        try:
            selected += selector.select(classes)
        except ArgumentError as error:
            source.warn(f"The model has changed, and an override has no effect now. {error}")
    return selected


def classes_in(model: nn.Module) -> Classes:
    """The classes of the modules of `model`. Those that were traced away count too."""
    own = {path: class_names(type(module)) for path, module in model.named_modules(remove_duplicate=False)}
    return own | _traced_classes(model)


def _traced_classes(model: nn.Module) -> Classes:
    nodes = model.graph.nodes if isinstance(model, fx.GraphModule) else ()
    return {path: class_names(cls) for node in nodes for path, cls in graphs.module_calls(node).values() if path}
