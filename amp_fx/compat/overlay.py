"""Attributes that are replaced for the length of a call, however many threads are in one."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

ABSENT: Any = object()

Entry = tuple[dict[str, Any], str, object, object]  # a dictionary, a key, the value found there, its substitute
Substitute = Callable[[Any], object]  # from the value found, or ABSENT, to what takes its place

_lock = threading.RLock()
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


def replaced(owner: object, name: str, substitute: Substitute) -> contextlib.AbstractContextManager[None]:
    """Give `owner` its own attribute `substitute(found)`, for callers whose substitutes would all do the same."""
    return all_replaced([(owner, name, substitute)])


@contextlib.contextmanager
def all_replaced(attributes: Iterable[tuple[object, str, Substitute]]) -> Iterator[None]:
    """`replaced`, for each of these."""
    entered: list[tuple[object, str]] = []
    try:
        with _lock:
            for owner, name, substitute in attributes:
                if (users := _users.get(key := (id(owner), name))) is None:
                    made = substitute(found := vars(owner).get(name, ABSENT))
                    _write(owner, name, made)
                    _users[key] = [(found, made)]
                else:
                    users.append(users[0])
                entered.append((owner, name))
        yield
    finally:
        with _lock:
            for owner, name in reversed(entered):
                found, made = (users := _users[key := (id(owner), name)]).pop()
                if not users:
                    del _users[key]
                    if vars(owner).get(name, ABSENT) is made:
                        _write(owner, name, found)


def _write(owner: object, name: str, value: object) -> None:
    """Past the `__setattr__` of an instance, which may register or refuse what it is given."""
    if isinstance(owner, type):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif value is ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
