"""Attributes that are replaced for the length of a block, however many threads are in one.

Each attribute of torch's that amp_fx replaces is a `Patch`, declared on the function that makes its substitute.
These few changes to the process last longer, and do nothing outside a call:

1. Spare dispatch keys get our kernels, and higher-order operators pass those keys by (`compat.dispatcher`).
2. Dynamo forgets that it has passed over the `forward` of PyTorch's layers (`capture.dynamo.frontend`).
3. After `transform(model.forward)`, a hook sees each registration of a module (`transform`).
4. A class's own `__call__` is wrapped for as long as one of its instances is applied (`runtime.wrappers`).
5. After a call that needs more than autocast, each autograd function looks for a call (`runtime.subgraphs`).
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch

from amp_fx.compat import locks

ABSENT: Any = object()

Entry = tuple[dict[str, Any], str, object, object]  # a dictionary, a key, the value found there, its substitute

version_of: Callable[[dict[str, Any]], int] = torch._C._dynamo.guards.dict_version  # changes at each write

_users: dict[tuple[int, str], list[tuple[object, object]]] = {}  # for each user, the value found and its substitute


class Overlay:
    """Substitutes dictionary entries for one block at a time. Others' writes stay."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = list(entries)

    def __enter__(self) -> None:
        for holder, key, found, substitute in self._entries:
            if holder.get(key) is found:
                holder[key] = substitute

    def __exit__(self, *exception: object) -> None:
        for holder, key, found, substitute in self._entries:
            if holder.get(key) is substitute:
                holder[key] = found


class Patch:
    """An attribute of torch's, and what takes its place. The docstring of `substitute` says why.

    `target` is `module:path`. Where versions differ, `|` parts the paths, and the last is empty if some need no patch.
    """

    def __init__(self, target: str, substitute: Callable[..., object]) -> None:
        self.target, self.substitute = target, substitute  # which takes the original

    @locks.cached_property
    def place(self) -> tuple[object, str] | None:
        """The owner of the attribute and its name, if this torch has it."""
        module, _, paths = self.target.partition(":")
        for path in filter(None, paths.split("|")):
            with contextlib.suppress(ImportError, AttributeError):
                parent, _, name = path.rpartition(".")
                getattr(owner := pkgutil.resolve_name(f"{module}:{parent}"), name)
                return owner, name
        return None

    def applied(self, *arguments: object) -> contextlib.AbstractContextManager[None]:
        """A block in which the attribute is `substitute(original, *arguments)`, if this torch has it."""
        if self.place is None:
            return contextlib.nullcontext()
        return Replaced(*self.place, self.substitute, *arguments)


DECLARED: list[Patch] = []


def patch(target: str) -> Callable[[Callable[..., object]], Patch]:
    """Declare the decorated function as the maker of a substitute for `target`."""

    def declare(substitute: Callable[..., object]) -> Patch:
        DECLARED.append(Patch(target, substitute))
        return DECLARED[-1]

    return declare


def missing() -> list[str]:
    """The targets that are declared so far, and that this torch lacks."""
    return [found.target for found in DECLARED if found.place is None and not found.target.endswith("|")]


class Replaced:
    """A block in which `owner` has its own attribute `substitute(original, *arguments)`. Blocks may overlap."""

    __slots__ = ("_arguments", "_name", "_owner", "_substitute")

    def __init__(self, owner: object, name: str, substitute: Callable[..., object], *arguments: object) -> None:
        self._owner, self._name, self._substitute, self._arguments = owner, name, substitute, arguments

    # An interrupt can come between any two of these steps, and the next block must still work.

    def __enter__(self) -> None:
        owner, name = self._owner, self._name
        with locks.registering:
            present = vars(owner).get(name, ABSENT)
            if (users := _users.get(key := (id(owner), name))) is None:
                made = self._substitute(getattr(owner, name) if present is ABSENT else present, *self._arguments)
                users = _users[key] = [(present, made)]
            else:
                users.append(users[0])
            if present is users[0][0]:
                _write(owner, name, users[0][1])

    def __exit__(self, *exception: object) -> None:
        owner, name = self._owner, self._name
        with locks.registering:
            found, made = (users := _users[key := (id(owner), name)])[0]
            if len(users) > 1:
                users.pop()
                return
            if vars(owner).get(name, ABSENT) is made:
                _write(owner, name, found)
            del _users[key]


def _write(owner: object, name: str, value: object) -> None:
    """Past the `__setattr__` of an instance, which may register or refuse what it is given."""
    if isinstance(owner, type):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif value is ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
