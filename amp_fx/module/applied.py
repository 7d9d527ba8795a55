"""A session that is attached to the user's own model, in place, and follows whatever is done to that model."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from amp_fx.compat import dispatcher, exports, modules
from amp_fx.module import call, entries, storage
from amp_fx.module.session import Session
from amp_fx.runtime import links, wrappers
from amp_fx.runtime.links import Method
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError


class Application:
    """Keeps wrappers on each module of the model, or else on the model alone, for the method `only`."""

    def __init__(self, session: Session, only: str | None = None) -> None:
        self.session, self.model, self.key, self.only = session, session.model, session.key, only
        session.is_applied = only is None
        self._members: dict[int, nn.Module] = {}
        self._passive: set[int] = set()  # the members that start no call
        self._is_stale, self._is_attached, self._lock = False, True, threading.RLock()
        link = links.link_of(self.model)
        # The applied models around this one, which leave its modules to it for as long as it lasts.
        self._outer: weakref.WeakSet[Any] = weakref.WeakSet(link.owners if link and only is None else ())
        self._attach()
        self._tell_outer()

    def detach(self) -> None:
        """Leave each module as it was."""
        self._is_attached = self.session.is_applied = self._is_stale = False
        for module in list(self._members.values()):
            self._leave(module)
        self._tell_outer()

    # Which modules are members

    def children_changed(self, parent: nn.Module, added: Iterable[nn.Module | None]) -> None:
        """A new module may be called before the model is, so it joins at once. All else can wait for a call."""
        self._is_stale = True
        self._join(parent)  # a parametrization gives it another class
        for child in added:
            for module in () if child is None or id(child) in self._members else self._reach(child):
                self._join(module)
                wrappers.await_region(module, self.key)

    def follow_changes(self) -> None:
        """Take in the modules that have been added, and let go of those that have left."""
        if self._is_stale:
            with self._lock:
                if self._is_stale:
                    self.session.follow_modules()
                    self._attach()
                    self._is_stale = False

    def select_again(self) -> None:
        """Find the members and their regions anew."""
        self._is_stale = True
        self.follow_changes()

    def _attach(self) -> None:
        members = {id(module): module for module in self._reach(self.model)}
        for module in [module for key, module in self._members.items() if key not in members]:
            self._leave(module)
        regions = {id(self.model.get_submodule(path)): region for path, region in self.session.real_regions.items()}
        for key, module in members.items():
            self._join(module)
            if self.only is None:
                if key in regions:
                    wrappers.attach(module, self.key, wrappers.names_for(module, regions[key]), self)
                wrappers.set_region(module, self.key, regions.get(key))
        # Reading a parametrized weight is no call of the model, and must give the weight that would be saved.
        lists = (module for module in members.values() if isinstance(module, parametrize.ParametrizationList))
        self._passive = {id(inner) for module in lists for inner in module.modules()}

    def _reach(self, module: nn.Module) -> Iterator[nn.Module]:
        """A module that has been applied or transformed by itself keeps its own settings."""
        inner = links.owner_of(module)
        if module is not self.model and inner not in (None, self) and inner.only is None:
            inner._outer.add(self)
        elif module is self.model or not isinstance(module, modules.Delegate | torch.jit.ScriptModule):
            yield module
            for child in module.children() if self.only is None else ():
                yield from self._reach(child)

    def _join(self, module: nn.Module) -> None:
        self._members[id(module)] = module
        if self.only is None:
            _Children.watch(module)
        wrappers.attach(module, self.key, [self.only] if self.only else entries.names_for(module), self)

    def _leave(self, module: nn.Module) -> None:
        del self._members[id(module)]
        wrappers.detach(module, self.key)
        if not _applications_of(module):
            _Children.unwatch(module)

    def _tell_outer(self) -> None:
        for outer in [outer for outer in self._outer if outer._is_attached]:
            outer.select_again()

    # Calls

    def starter(
        self, module: nn.Module, name: str, batch: Batch, compiler: object
    ) -> Callable[[Method], object] | None:
        """What runs this method of `module` in mixed precision. None if it is to run as it is."""
        session = self.session
        if id(module) in self._passive:
            return None
        is_module_call = name in ("__call__", modules.CALL, modules.CALL_OVERRIDE)
        if is_module_call and (exports.is_tracing() or (name != "__call__" and not _does_more_than_forward(module))):
            return None  # `forward` will start the call
        if not is_module_call and name not in ("forward", session.method) and entries.is_upkeep(module, name, batch):
            return dispatcher.untraced(lambda method: entries.run_upkeep(method, batch))
        path = session.path_of(module)

        @dispatcher.untraced
        def start(method: Method) -> object:
            if name not in ("forward", session.method):
                is_compiled = is_module_call and (name == modules.CALL_OVERRIDE or modules.is_compiled(module.forward))
                part = call.Part(path, module, method, is_compiled)
                return call.call_method(session, f"{path}.{name}", method, batch, compiler, part)
            forward = session.flat_forward if not path and session.flat_forward and name == "forward" else method
            return call.call(session, batch.args, batch.kwargs, compiler, call.Part(path, module, forward))

        return start

    def block_for_export(self) -> tuple[str, torch.dtype, bool] | None:
        """The arguments of the autocast block that stands for a call in a strict `torch.export`."""
        self.follow_changes()
        if not self.session.settings.rulebook.needs_only_autocast:
            raise AmpFxError(
                "A strict torch.export cannot follow rules for operators. Pass strict=False, or use export."
            )
        device, dtype, enabled = self.session.settings.autocast
        return None if enabled is None else (device, dtype, enabled)

    # Copies

    def reduced(self, plain: tuple[Any, ...]) -> tuple[object, ...]:
        """How the applied model is pickled, given how the plain one is."""
        create, arguments, *rest = plain
        stored = storage.state_of(self.session) | {"only": self.only}
        return restore_applied, (create, arguments, bool(rest) and rest[0] is not None, stored), *rest

    def apply_to(self, copied: nn.Module) -> None:
        """Do for a copy of the model what has been done for the model."""
        Application(self.session.derived(copied), self.only)


def restore_applied(create: Any, arguments: tuple[object, ...], has_state: bool, stored: dict[str, Any]) -> nn.Module:
    """Unpickle an applied model. It is attached only once each of its modules has its state."""
    model = create(*arguments)

    def attach_if_whole() -> None:
        # A submodule that refers back to the model may be the object that is being loaded.
        pending = next((module for module in model.modules() if modules.CHILDREN not in vars(module)), None)
        if pending is None:
            Application(storage.session_from(stored, model), stored["only"])
        else:
            _after_state(pending, attach_if_whole)

    _after_state(model, attach_if_whole) if has_state else attach_if_whole()
    return model


def _after_state(module: nn.Module, then: Callable[[], None]) -> None:
    def set_state(state: dict[str, object]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        then()

    vars(module).update(__setstate__=set_state)


restore_applied.__module__ = "amp_fx.module"  # the name that pickles have for it


def _applications_of(module: nn.Module) -> list[Any]:
    """Those that follow the children of `module`."""
    link: Any = links.link_of(module)
    return [owner for owner in link.owners if owner.only is None] if link else []


def _does_more_than_forward(module: nn.Module) -> bool:
    return bool(modules.does_more_than_forward(vars(module))) or not wrappers.has_our_forward(module)


class _Children(dict[str, nn.Module | None]):
    """The children of an applied module. It tells of each change, since `insert` and `del` run no hook of PyTorch's."""

    _parent: Callable[[], nn.Module | None] | None = None

    @staticmethod
    def watch(module: nn.Module) -> None:
        if type(found := vars(module)[modules.CHILDREN]) in (dict, OrderedDict):
            vars(module)[modules.CHILDREN] = watched = _Children(found)
            watched._parent = weakref.ref(module)

    @staticmethod
    def unwatch(module: nn.Module) -> None:
        if isinstance(watched := vars(module)[modules.CHILDREN], _Children):
            vars(module)[modules.CHILDREN] = dict(watched)

    def _changed(self, added: Iterable[nn.Module | None] | None = None) -> None:
        if (parent := self._parent and self._parent()) is not None:
            for application in _applications_of(parent):
                application.children_changed(parent, list(parent.children()) if added is None else added)

    def __setitem__(self, name: str, module: nn.Module | None) -> None:
        is_same = name in self and self[name] is module
        super().__setitem__(name, module)
        if not is_same:
            self._changed([module])

    def move_to_end(self, name: str, last: bool = True) -> None:
        """As the `OrderedDict` does that this may stand for."""
        (ordered := OrderedDict(self)).move_to_end(name, last)
        super().clear()
        self.update(ordered)

    def __del__(self) -> None:
        self._changed()  # it has been replaced, as `del` on a Sequential does

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _telling(name: str) -> Callable[..., object]:
    def change(children: _Children, *args: object, **kwargs: object) -> object:
        result = getattr(dict, name)(children, *args, **kwargs)
        children._changed()
        return result

    return change


for _name in ("__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    setattr(_Children, _name, _telling(_name))
