"""The definitions that tracing has read, which Dynamo takes to be fixed. A graph holds only while

1. each class that it met has the same methods and descriptors, as has `torch.nn.functional`;
2. each name that the traced code spells is present or absent as it was, in classes, modules and functions;
3. each function that it inlined has the same code and defaults;
4. each abstract class that it met has the same subclasses among the others;
5. the switches of the process are as they were. Those of the backends count where they may have been read.

Dynamo guards plain values itself. Nothing is compared until a dictionary's version has changed.
"""

import abc
import gc
import inspect
import operator
import types
from typing import cast

import torch
import torch.nn.functional as F

from amp_fx.compat import switches
from amp_fx.compat.patching import version_of
from amp_fx.support import source

Namespace = dict[str, object]

_IS_HEAP_TYPE = 1 << 9  # in `__flags__`. Other classes cannot be changed
_parts_of = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class Definitions:
    """Collects what the trace of one frame reads, and then tells whether that is still as it was."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._namespaces: dict[int, Namespace] = {id(vars(F)): vars(F)}
        self._whole = set(self._namespaces)  # those whose members are also called without being named
        self._functions: dict[object, None] = {}
        self._classes: set[type] = set()
        self._switches = switches.others()
        self.reads_backends = False  # the traced code may have, or a kernel of the graph
        self.note_value(torch.Tensor)

    def note_code(self, code: types.CodeType, scope: Namespace, function: object) -> None:
        """`code` is traced, with these globals."""
        self._names.update(code.co_names)
        if not code.co_filename.startswith(source.PREFIXES):
            self._namespaces[id(scope)] = scope
            if inspect.isfunction(function):
                self._functions[function] = None

    def note_name(self, name: str) -> None:
        """An attribute is looked up by a name that no code spells."""
        self._names.add(name)

    def note_value(self, value: object) -> None:
        """The traced code has come upon `value`."""
        kind = type(value)
        self.reads_backends |= switches.may_read_backends(value)
        if kind is types.ModuleType or kind is types.FunctionType:
            owner = vars(value).get("__name__") or value.__module__ or ""
            if owner.partition(".")[0] not in ("torch", "amp_fx"):
                self._namespaces[id(vars(value))] = vars(value)
        self._classes.add(cls := cast(type, value) if issubclass(kind, type) else kind)
        for base in cls.__mro__:
            if base.__flags__ & _IS_HEAP_TYPE and not base.__module__.startswith("amp_fx."):
                (members,) = gc.get_referents(vars(base))  # the dictionary behind the proxy
                self._namespaces[id(members)] = members
                self._whole.add(id(members))

    def settle(self) -> None:
        """Tracing has ended."""
        self._backends = switches.backends()  # on some GPUs, the first attention call reorders them
        self._watched = list(self._namespaces.values())
        self._expected = list(map(self._view, self._watched))
        self._parts = list(map(_parts_of, self._functions))
        self._versions = list(map(version_of, self._watched))
        self._registrations, self._kinship = abc.get_cache_token(), self._find_kinship()

    def are_unchanged(self, variables: object) -> bool:
        """Whether a new trace would find the same, whatever the frame's `variables`."""
        if switches.others() != self._switches or (self.reads_backends and switches.backends() != self._backends):
            return False
        if (versions := [*map(version_of, self._watched)]) != self._versions:
            for namespace, expected, now, before in zip(
                self._watched, self._expected, versions, self._versions, strict=True
            ):
                if now != before and not _same(self._view(namespace), expected):
                    return False
            self._versions = versions
        if self._kinship and (registrations := abc.get_cache_token()) != self._registrations:
            if self._find_kinship() != self._kinship:
                return False
            self._registrations = registrations
        return not self._parts or [*map(_parts_of, self._functions)] == self._parts

    def _find_kinship(self) -> list[bool]:
        """`register` makes a subclass, and changes no dictionary."""
        abstract = (cls for cls in self._classes if type(cls) is abc.ABCMeta)
        return [issubclass(cls, base) for base in abstract for cls in self._classes]

    def _view(self, namespace: Namespace) -> dict[str, object]:
        members = dict(namespace)  # in one step, since other threads may write
        named = {name: None for name in self._names if name in members}
        considered = members if id(namespace) in self._whole else named
        return named | {name: members[name] for name in considered if _is_behaviour(members[name])}


def _is_behaviour(value: object) -> bool:
    """A module is callable too, but Dynamo guards that by its contents."""
    return (callable(value) or hasattr(type(value), "__get__")) and not issubclass(type(value), torch.nn.Module)


def _same(found: dict[str, object], expected: dict[str, object]) -> bool:
    return found.keys() == expected.keys() and all(value is expected[name] for name, value in found.items())
