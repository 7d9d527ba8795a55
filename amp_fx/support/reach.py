"""The Python state that a model can reach: what it holds itself, and what its code names in classes and modules.

The walk reads code and runs none. It enters the user's own code, and the installed libraries that the model's parts
come from. Of PyTorch, NumPy and the standard library it notes only random generators.
"""

import collections
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import operator
import pickle
import random
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

Contents = dict[Any, Any]

_CLOSED = {"torch", "amp_fx", "numpy", "sympy", *sys.stdlib_module_names} - {"__main__"}  # a tracer uses these too
_LEADING_TO_GENERATORS = ("random", "numpy", "numpy.random")
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.BitGenerator, torch.Generator)
_OPEN_CLASSES = (
    nn.Module, types.SimpleNamespace, threading.local, collections.ChainMap, collections.UserDict, collections.UserList,
    weakref.WeakKeyDictionary, weakref.WeakValueDictionary,
)  # fmt: skip
_WRAPPED = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords", "bit_generator")
# In a library, which is large, only these special methods are followed without being named.
_IMPLICIT = (
    "__call__",
    "__enter__",
    "__exit__",
    "__getattr__",
    "__getitem__",
    "__iter__",
    "__setattr__",
    "__setitem__",
)
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages())
_CACHED = type(functools.cache(print))
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_MOST_OPENED = 10_000  # items of one container. A larger one is data, and not state


class Place(NamedTuple):
    """Something that code can write to."""

    name: str  # the expression that leads to it
    holder: Any
    is_shared: bool  # with other instances: a copy of the model has the same
    read: Callable[[], Contents]
    write: Callable[[Contents], object]

    @property
    def is_generator(self) -> bool:
        """Whether it gives random numbers."""
        return isinstance(self.holder, _GENERATORS)

    @property
    def is_cache(self) -> bool:
        """Whether it belongs to a function under `lru_cache`."""
        return isinstance(self.holder, _CACHED)


class Reach:
    """The places that lie behind some objects, and the tensors."""

    def __init__(self, roots: Mapping[str, object], *, with_shared: bool = True) -> None:
        self.places: list[Place] = []
        self.tensors: list[Tensor] = []
        self.names = {"forward", "backward"}  # that the code so far spells
        self._unnamed = collections.defaultdict[str, list[tuple[str, object]]](list)  # members that none does yet
        self._own, self._shared = collections.deque(roots.items()), collections.deque[tuple[str, object]]()
        self._seen: dict[int, object] = {}
        self._libraries: set[str] = set()  # that the model's own parts come from
        for pending in (self._own, self._shared) if with_shared else (self._own,):
            while pending:
                name, value = pending.popleft()
                if not issubclass(type(value), _PLAIN) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    pending.extend(self._open(name, value, is_shared=pending is self._shared))

    @property
    def found(self) -> list[object]:
        """Each object on the way, but for plain values."""
        return list(self._seen.values())

    def _open(self, name: str, value: Any, *, is_shared: bool) -> Iterator[tuple[str, object]]:
        """Note the places in `value`, and give what it holds."""
        kind = type(value)

        def note(read: Callable[[], Contents], write: Callable[[Contents], object]) -> None:
            self.places.append(Place(name, value, is_shared, read, write))

        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif issubclass(kind, type | types.ModuleType | types.FunctionType | _CACHED) and not is_shared:
            owners = value.__mro__ if issubclass(kind, type) else () if issubclass(kind, types.ModuleType) else (value,)
            self._libraries.update(_package(owner.__module__) for owner in owners)
            del self._seen[id(value)]
            self._shared.append((name, value))
        elif issubclass(kind, type):
            yield from self._open_class(value)
        elif issubclass(kind, types.ModuleType):
            self._open_module(vars(value))
        elif issubclass(kind, _GENERATORS):
            note(lambda: {"state": _state_of(value)}, lambda old: _set_state(value, old["state"]))
        elif kind is bytearray or (kind is numpy.ndarray and value.size <= _MOST_OPENED and not value.dtype.hasobject):
            note(
                lambda: {"": bytes(value) if kind is bytearray else value.tobytes()},
                functools.partial(_fill_array, value),
            )
        elif hasattr(kind, "__next__") and _is_closed(kind.__module__):  # its place can be read, but not put back
            note(
                lambda: {"": repr(value) if kind is itertools.count else operator.length_hint(value)}, lambda old: None
            )
        elif kind is types.BuiltinFunctionType:
            self.names.add(value.__name__)  # it may have been imported under another
            yield name, value.__self__
        elif kind is types.CellType:
            note(lambda: dict(enumerate(gc.get_referents(value))), functools.partial(_fill_cell, value))
            yield from ((name, held) for held in gc.get_referents(value))
        elif issubclass(kind, dict):
            note(lambda: dict(dict.items(value)), functools.partial(_fill_dict, value))
            items = list(itertools.islice(dict.items(value), _MOST_OPENED))
            yield from ((entry_name(name, key), item) for key, item in items)
        elif issubclass(kind, list | collections.deque | set | tuple):
            if not issubclass(kind, tuple):
                note(functools.partial(_items, value), functools.partial(_fill_collection, value))
            yield from ((f"{name}[{place}]", item) for place, item in enumerate(list(value)[:_MOST_OPENED]))
        else:
            yield from self._open_object(name, value, note, is_shared)

    def _open_object(
        self, name: str, value: Any, note: Callable[..., None], is_shared: bool
    ) -> Iterator[tuple[str, object]]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._open_function(value)
        elif kind is _CACHED:
            entries = [found for found in gc.get_referents(value) if type(found) is dict and found is not vars(value)]
            note(entries[-1].copy, lambda old: [entries[-1].pop(key) for key in entries[-1].keys() - old.keys()])
            yield name, value.__wrapped__
        elif issubclass(kind, _OPEN_CLASSES) or (
            self._may_enter(kind.__module__) if is_shared else not _is_closed(kind.__module__)
        ):
            yield kind.__name__, kind
            if slots := [key for base in kind.__mro__ for key, slot in vars(base).items() if _is_slot(slot)]:
                note(functools.partial(_attributes, value, slots), functools.partial(_fill_attributes, value, slots))
                yield from ((f"{name}.{key}", held) for key, held in _attributes(value, slots).items())
            if kind.__dictoffset__ or issubclass(kind, threading.local):
                yield f"{name}.", vars(value)
        else:  # such as a bound method, a property or a partial function
            yield from ((name, getattr(value, key)) for key in _WRAPPED if hasattr(kind, key))

    def _open_class(self, cls: type) -> Iterator[tuple[str, object]]:
        if self._may_enter(cls.__module__):
            fill = functools.partial(_fill_class, cls)
            self.places.append(Place(f"{cls.__name__}.", cls, True, vars(cls).copy, fill))
            is_users = not _is_installed(cls.__module__)
            for key, member in vars(cls).copy().items():
                is_named = key in self.names or key in _IMPLICIT or (is_users and key.startswith("__"))
                if is_named or not (inspect.isroutine(member) or isinstance(member, property | type)):
                    yield f"{cls.__name__}.{key}", member
                elif key != "__init__":
                    self._unnamed[key].append((f"{cls.__name__}.{key}", member))
            yield from ((base.__name__, base) for base in cls.__bases__)

    def _open_module(self, members: dict[str, Any]) -> None:
        if self._may_enter(name := members.get("__name__", "")) or name in _LEADING_TO_GENERATORS:
            self._note_globals(members)
            for key, member in members.copy().items():
                (self._shared if key in self.names else self._unnamed[key]).append((f"{name}.{key}", member))

    def _open_function(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        code, scope = function.__code__, function.__globals__
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)  # a decorator's function, perhaps
        if self._may_enter(module := scope.get("__name__", "")):
            self._note_globals(scope)
            yield f"{function.__name__}.", vars(function)
            yield f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__)
            for key in _names_in(code):
                if key != "__init__":  # that of a library's base class names all that the library has
                    self.names.add(key)
                yield from self._unnamed.pop(key, ())
                yield key, scope.get(key)
            if not _is_installed(module):
                yield from ((name, sys.modules.get(name)) for name in _imports_in(code, scope.get("__package__")))

    def _may_enter(self, module: str) -> bool:
        return not _is_closed(module) and (not _is_installed(module) or _package(module) in self._libraries)

    def _note_globals(self, scope: dict[str, Any]) -> None:
        def read() -> Contents:
            return {key: value for key, value in scope.copy().items() if key in self.names}

        if id(scope) not in self._seen:
            self._seen[id(scope)] = scope
            fill = functools.partial(_fill_dict, scope, read=read)
            self.places.append(Place(f"{scope.get('__name__')}.", scope, True, read, fill))


def entry_name(name: str, key: object) -> str:
    """The expression for an entry of a place. The name of a dictionary of attributes ends in a dot."""
    if name.endswith(("._modules", "._buffers", "._parameters")):
        return f"{name.rpartition('.')[0]}.{key}"
    return f"{name}{key}" if name.endswith(".") else f"{name}[{key if isinstance(key, _PLAIN) else ...!r}]"


def _is_closed(module: object) -> bool:
    return _package(module) in _CLOSED


def _package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_installed(module: object) -> bool:
    file = getattr(sys.modules.get(_package(module)), "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.startswith(_INSTALLED)


def _imports_in(code: types.CodeType, package: object) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield from (step.argval, f"{package}.{step.argval}")


def _is_slot(member: object) -> bool:
    return type(member) is types.MemberDescriptorType and "__slots__" in vars(member.__objclass__)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier() and "getattr" in code.co_names:
            yield constant


# Reading and writing each kind of place


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator.__getstate__())


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.__setstate__(pickle.loads(state))


def _items(collection: Iterable[object]) -> Contents:
    return dict.fromkeys(collection) if isinstance(collection, set) else dict(enumerate(list(collection)))


def _attributes(owner: object, names: list[str]) -> Contents:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def _fill_collection(collection: Any, contents: Contents) -> None:
    collection.clear()
    collection.update(contents) if isinstance(collection, set) else collection.extend(contents.values())


def _fill_array(array: Any, contents: Contents) -> None:
    if isinstance(array, bytearray):
        array[:] = contents[""]
    else:
        array[...] = numpy.frombuffer(contents[""], array.dtype).reshape(array.shape)


def _fill_cell(cell: types.CellType, contents: Contents) -> None:
    if contents:
        cell.cell_contents = contents[0]


def _fill_dict(holder: Contents, contents: Contents, read: Callable[[], Contents] | None = None) -> None:
    """Past the methods of a subclass, which may refuse. An `OrderedDict` keeps its keys twice."""
    plain: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
    for key in (read() if read else holder).keys() - contents.keys():
        plain.__delitem__(holder, key)
    for key, value in contents.items():
        plain.__setitem__(holder, key, value)


def _fill_class(cls: type, contents: Contents) -> None:
    for key in vars(cls).keys() - contents.keys():
        type.__delattr__(cls, key)
    for key, value in contents.items():
        if key not in vars(cls) or vars(cls)[key] is not value:
            type.__setattr__(cls, key, value)


def _fill_attributes(owner: object, names: list[str], contents: Contents) -> None:
    for name in names:
        with contextlib.suppress(AttributeError):
            object.__setattr__(owner, name, contents[name]) if name in contents else object.__delattr__(owner, name)
