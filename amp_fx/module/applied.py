"""A program that is attached to the user's own model, in place."""

import copy
import functools
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from amp_fx.compat import modules
from amp_fx.compat.patching import ABSENT
from amp_fx.module import entries, storage
from amp_fx.module.links import LINK, Link, application_of, link_of
from amp_fx.module.transformation import Transformation
from amp_fx.support import copies
from amp_fx.support.errors import AmpFxError

by_key: "weakref.WeakValueDictionary[int, Application]" = weakref.WeakValueDictionary()


class Application:
    """Gives each module of the model its entries, or else the model alone one for the method `only`."""

    def __init__(self, inside: Transformation, only: str | None = None) -> None:
        self.inside, self.model, self.only = inside, inside.program.model, only
        self._members: dict[int, tuple[nn.Module, str]] = {}  # with their paths, by id
        self._children: list[int] = []
        by_key[id(self)] = self
        _watch_registrations()
        self._attach()

    def is_for(self, name: str) -> bool:
        """Whether this method is the program's own target."""
        return name == self.inside.program.method

    def path_of(self, module: nn.Module) -> str:
        """Where `module` is in the model, or was."""
        return self._members[id(module)][1] if id(module) in self._members else type(module).__name__

    def follow_changes(self) -> None:
        """Take in the modules that have been added, and let go of those that have left."""
        if self._children_now() != self._children:
            self._attach()
            self.inside.program.follow_modules()

    def adopt(self, module: nn.Module) -> None:
        """Give entries to a module that is about to be added, since it may be called before the model is."""
        for each, _ in self._reach(module, ""):
            _join(each, self)

    def release(self, module: nn.Module) -> None:
        """Let go of a part of the model."""
        for each, _ in list(self._reach(module, "")):
            _leave(each, self)
        self._children = []

    def detach(self) -> None:
        """Leave each module as it was."""
        for module, _ in [*self._members.values(), *self._reach(self.model, "")]:
            _leave(module, self)

    def _attach(self) -> None:
        members = {id(module): (module, path) for module, path in reversed(list(self._reach(self.model, "")))}
        for key in self._members.keys() - members.keys():
            _leave(self._members[key][0], self)
        for module, _ in members.values():
            _join(module, self)
        self._members = members
        self._children = self._children_now()

    def _reach(self, module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
        """A module that has been applied or transformed by itself keeps its own settings."""
        is_foreign = isinstance(module, modules.Delegate) or application_of(module) not in (None, self)
        if module is self.model or not (is_foreign or isinstance(module, torch.jit.ScriptModule)):
            yield module, path
            for name, child in module.named_children() if self.only is None else ():
                yield from self._reach(child, f"{path}.{name}" if path else name)

    def _children_now(self) -> list[int]:
        children = (modules.children_of(module) for module, _ in self._members.values())
        return list(map(id, itertools.chain.from_iterable(children)))


def _join(module: nn.Module, application: Application) -> None:
    own = vars(module)
    link = own.setdefault(LINK, Link())
    if application not in link.applications:
        link.follow([*link.applications, application])
    wanted: dict[str, object] = {
        name: entries.entry(module, name, own.get(name, ABSENT))
        for name in ([application.only] if application.only else entries.names_for(module))
        if name not in link.attributes
    }
    plumbing = {"__reduce_ex__": _reduce, modules.REPLICATE: _refuse_replicas}
    plumbing |= {"__deepcopy__": _deep_copy} if hasattr(type(module), "__deepcopy__") else {}
    if application.only is None and own.get(modules.CALL_OVERRIDE) is None:
        plumbing[modules.CALL_OVERRIDE] = entries.call_with_hooks
    wanted |= {name: types.MethodType(each, module) for name, each in plumbing.items() if name not in link.attributes}  # type: ignore[arg-type]
    link.attributes |= {name: (own.get(name, ABSENT), value) for name, value in wanted.items()}
    own.update(wanted)


def _leave(module: nn.Module, application: Application) -> None:
    if (link := link_of(module)) is not None:
        link.follow([each for each in link.applications if each is not application])
        if not link.applications:
            _strip(vars(module))


def _strip(attributes: dict[str, object]) -> dict[str, object]:
    """An entry that a framework has wrapped stays where it is, and does nothing without the link."""
    link: Any = attributes.pop(LINK, None)
    for name, (before, ours) in link.attributes.items() if link else ():
        if _is_same_method(attributes.get(name), ours):
            attributes.pop(name) if before is ABSENT else attributes.update({name: before})
    return attributes


def _is_same_method(found: object, ours: object) -> bool:
    """A framework that takes its wrapper off may bind the method again."""
    while isinstance(found, types.MethodType) and found is not ours and found != ours:
        found = found.__func__
    return found is ours or (isinstance(found, types.MethodType) and found == ours)


@functools.cache
def _watch_registrations() -> None:
    def added(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None and (link := link_of(parent)) is not None:
            for application in link.applications:
                if application.only is None:
                    application.adopt(module)

    nn.modules.module.register_module_module_registration_hook(added)


# Copies. That of a whole model is applied again. That of a part has no trace of amp_fx, nor of the rest.


def _bare(module: nn.Module) -> Any:
    bare = object.__new__(type(module))
    vars(bare).update(_strip(dict(vars(module))))
    return bare


def _kept_application(module: nn.Module) -> Application | None:
    return None if copies.copying.value is module else application_of(module)


def _reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
    create, arguments, *rest = _bare(module).__reduce_ex__(protocol)
    if (application := _kept_application(module)) is None:
        return create, arguments, *rest
    has_state = bool(rest) and rest[0] is not None
    stored = storage.settings_of(application.inside) | {"only": application.only}
    return restore_applied, (create, arguments, has_state, stored), *rest


def restore_applied(create: Any, arguments: tuple[object, ...], has_state: bool, stored: dict[str, Any]) -> nn.Module:
    """Unpickle an applied model. It is attached only once it has its state, and so its submodules."""
    model = create(*arguments)

    def finish(*state: object) -> None:
        vars(model).pop("__setstate__", None)
        if state:
            model.__setstate__(*state)
        Application(storage.from_state(stored | {"model": model}), stored["only"])

    vars(model).update(__setstate__=finish) if has_state else finish()
    return model


restore_applied.__module__ = "amp_fx.module"  # the name that pickles have for it


def _deep_copy(module: nn.Module, memo: dict[int, object]) -> nn.Module:
    copied = copy.deepcopy(_bare(module), memo)
    if (application := _kept_application(module)) is not None:
        Application(Transformation(application.inside.program.for_copy(copied)), application.only)
    return copied


def _refuse_replicas(module: nn.Module) -> NoReturn:
    raise AmpFxError("nn.DataParallel cannot replicate an applied model. Use DistributedDataParallel.")
