"""The tensors in what a model takes or returns: in containers, output classes, dataclasses and namespaces.

Other objects, such as a cache, are written to by the model, and so are never opened. Dynamo traces `changed`.
"""

import copy
import dataclasses
import types
from collections import UserDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from amp_fx.compat import tensors

Tree = TypeVar("Tree")


def changed(tree: object, convert: Callable[[Any], object], *, opens_registered: bool = True) -> Any:
    """`tree` with each leaf for which `convert` gives a new one replaced, or None if there is no such leaf.

    So a container in which nothing changes keeps its identity. `opens_registered` says whether a class that is
    registered with PyTorch's pytree counts as a container.
    """
    old = None if isinstance(tree, Tensor) else parts(tree, opens_registered=opens_registered)
    if old is None:
        return convert(tree)
    new = {key: changed(part, convert, opens_registered=opens_registered) for key, part in old.items()}
    if all(part is None for part in new.values()):
        return None
    return rebuilt(tree, {key: old[key] if part is None else part for key, part in new.items()})


def parts(tree: object, *, opens_registered: bool = True) -> dict[Any, object] | None:
    """What a container holds, by index, key or field. None for a leaf."""
    if isinstance(tree, Tensor | type):
        return None
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, dict | UserDict):
        return dict(tree.items())
    if isinstance(tree, types.SimpleNamespace):
        return dict(vars(tree))
    if dataclasses.is_dataclass(tree):
        return {
            field.name: getattr(tree, field.name) for field in dataclasses.fields(tree) if hasattr(tree, field.name)
        }
    children = tensors.tree_children(tree) if opens_registered else None
    return children and dict(enumerate(children[0]))


def rebuilt(tree: Any, new: dict[Any, object]) -> Any:
    """A container like `tree`, with these `parts`. No constructor of the user's runs, since it may compute."""
    if isinstance(tree, tuple | list):
        return tree._make(new.values()) if hasattr(tree, "_make") else type(tree)(list(new.values()))
    if type(tree) is dict:
        return new
    if isinstance(tree, types.SimpleNamespace):
        return type(tree)(**new)
    if not isinstance(tree, dict | UserDict) and not dataclasses.is_dataclass(tree):
        return tensors.tree_unflatten(new.values(), tensors.tree_children(tree)[1])  # type: ignore[index]
    made = copy.copy(tree)
    if isinstance(made, UserDict):  # a subclass with its own way to be pickled may share the dictionary
        made.data = {}
    for key, part in new.items():  # transformers' output classes refuse `update`
        made.__setitem__(key, part) if isinstance(made, dict | UserDict) else object.__setattr__(made, key, part)
    return made


def named(tree: object, name: str = "output") -> dict[str, Tensor]:
    """Each tensor, under the expression that leads to it."""
    if isinstance(tree, Tensor):
        return {name: tree}
    found: dict[str, Tensor] = {}
    fields = getattr(tree, "_fields", None) if isinstance(tree, tuple) else None
    for key, part in (parts(tree) or {}).items():
        is_item = isinstance(tree, dict | UserDict) or isinstance(key, int)
        found |= named(part, f"{name}.{fields[key]}" if fields else f"{name}[{key!r}]" if is_item else f"{name}.{key}")
    return found


def map_tensors(tree: Tree, convert: Callable[[Tensor], Tensor]) -> Tree:
    """`tree` with each tensor converted."""

    def visit(leaf: object) -> Tensor | None:
        return made if isinstance(leaf, Tensor) and (made := convert(leaf)) is not leaf else None

    return tree if (new := changed(tree, visit)) is None else new


def dtypes(tree: object) -> list[torch.dtype]:
    """The dtype of each tensor."""
    return [tensor.dtype for tensor in named(tree).values()]


def same_bits(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Whether two sets of named tensors are equal one by one. Any NaN equals any other, and 0.0 is not -0.0."""
    return actual.keys() == expected.keys() and all(_identical(actual[name], expected[name]) for name in actual)


def _identical(actual: Tensor, expected: Tensor) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if actual.is_complex():
        return _identical(actual.real, expected.real) and _identical(actual.imag, expected.imag)
    equal = (actual == expected) & (actual.signbit() == expected.signbit())
    return bool((equal | (actual.isnan() & expected.isnan())).all())
