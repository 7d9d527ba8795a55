"""The record of what amp_fx has put on a module, and how that is kept out of the module's copies."""

import copy
import types
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from amp_fx.compat import modules
from amp_fx.compat.patching import ABSENT
from amp_fx.policy.selection import Region
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError

Method = Callable[..., object]

LINK = "_amp_fx_link"  # the attribute that holds a module's `Link`


class Owner(Protocol):
    """What a wrapper needs of `amp_fx.apply`."""

    key: str
    model: nn.Module

    def follow_changes(self) -> None:
        """Take in the modules that have been added, and let go of those that have left."""

    def starter(
        self, module: nn.Module, name: str, batch: Batch, compiler: object
    ) -> Callable[[Method], object] | None:
        """What runs this method of `module` in mixed precision. None if it is to run as it is."""

    def block_for_export(self) -> tuple[str, torch.dtype, bool] | None:
        """The arguments of the autocast block that stands for a call in a strict `torch.export`."""

    def reduced(self, plain: tuple[Any, ...]) -> tuple[object, ...]:
        """How the applied model is pickled, given how the plain one is."""

    def apply_to(self, copied: nn.Module) -> None:
        """Do for a copy of the model what has been done for the model."""


class Link:
    """What amp_fx has put on one module. Several models can share it; called on its own, it follows the last."""

    __slots__ = (
        "applications",
        "class_call",
        "covered",
        "idle_in",
        "owners",
        "plain_forward",
        "regions",
        "replaced",
        "users",
    )

    def __init__(self) -> None:
        self.owners: list[Owner] = []
        self.applications: tuple[str, ...] = ()  # the keys of the owners
        self.users: list[str] = []  # those, and the keys of the running calls that need the wrappers
        self.regions: dict[str, Region | None] = {}  # by key. None while the overrides have yet to select
        self.covered: tuple[str, ...] = ()  # the methods, beside `forward`, that a region covers
        self.replaced: dict[str, tuple[object, object]] = {}  # what the module had of its own, and what it has now
        self.plain_forward: object = ABSENT  # the wrapper, if all that it wraps is the class's `forward`
        self.class_call: Callable[[], object] | None = None  # lets go of the class's own `__call__`
        self.idle_in: tuple[str, ...] | None = ()  # the `applications` of the calls in which it has nothing to do

    def update(self) -> None:
        """After a change of the owners or the regions."""
        self.applications = tuple(owner.key for owner in self.owners)
        self.idle_in = None if self.regions else self.applications


def link_of(module: object) -> Link | None:
    """None for a module that has no wrappers."""
    return vars(module).get(LINK) if isinstance(module, nn.Module) else None


def owner_of(model: object) -> Any:
    """The `Owner` whose whole model this is, if any."""
    link = link_of(model)
    return next((owner for owner in link.owners if owner.model is model), None) if link else None


def strip(attributes: dict[str, object]) -> dict[str, object]:
    """A wrapper that a framework has wrapped stays where it is, and does nothing without the link."""
    link: Any = attributes.pop(LINK, None)
    for name, (before, ours) in link.replaced.items() if link else ():
        if _is_same_method(attributes.get(name), ours):
            attributes.pop(name) if before is ABSENT else attributes.update({name: before})
    return attributes


def attributes_beneath(module: nn.Module) -> dict[str, Any]:
    """The attributes of `module` without our wrappers, and without whatever has been put over those."""
    attributes = dict(vars(module))
    if (link := attributes.get(LINK)) is not None:
        attributes |= {name: ours for name, (_, ours) in link.replaced.items()}
    return strip(attributes)


def _is_same_method(found: object, ours: object) -> bool:
    """A framework that takes its wrapper off may bind the method again."""
    while isinstance(found, types.MethodType) and found is not ours and found != ours:
        found = found.__func__
    return found is ours or (isinstance(found, types.MethodType) and found == ours)


# Copies. That of a whole applied model is applied again. Any other has no trace of amp_fx.


def copies_itself(module: nn.Module) -> bool:
    """Whether its class has its own way to be copied."""
    return hasattr(type(module), "__deepcopy__")


def _bare(module: nn.Module) -> Any:
    bare = object.__new__(type(module))
    vars(bare).update(strip(dict(vars(module))))
    return bare


def _owner_to_copy(module: nn.Module) -> Owner | None:
    return None if copies.copying.value is module else owner_of(module)


def _reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
    plain, owner = _bare(module).__reduce_ex__(protocol), _owner_to_copy(module)
    return plain if owner is None else owner.reduced(plain)


def _deep_copy(module: nn.Module, memo: dict[int, object]) -> nn.Module:
    copied = copy.deepcopy(_bare(module), memo)
    if (owner := _owner_to_copy(module)) is not None:
        owner.apply_to(copied)
    return copied


def _refuse_replicas(module: nn.Module) -> NoReturn:
    raise AmpFxError("nn.DataParallel cannot replicate a model under amp_fx. Use DistributedDataParallel.")


PLUMBING: dict[str, Method] = {
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deep_copy,
    modules.REPLICATE: _refuse_replicas,
}
