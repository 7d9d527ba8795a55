"""The tensors in what a model returns: in containers, output classes, dataclasses and namespaces, but not in caches."""

import copy
import dataclasses
import types
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from amp_fx.compat import tensors

Result = TypeVar("Result")


def named(result: object, name: str = "output") -> dict[str, Tensor]:
    """Each tensor, under the expression that leads to it."""
    found: dict[str, Tensor] = {}
    for path, leaf in tensors.tree_flatten_with_path(result)[0]:
        if isinstance(leaf, Tensor):
            found[name + tensors.keystr(path)] = leaf
        for field, value in _fields(leaf).items():
            found |= named(value, f"{name}{tensors.keystr(path)}.{field}")
    return found


def dtypes(result: object) -> list[torch.dtype]:
    """The dtype of each tensor."""
    return [each.dtype for each in named(result).values()]


def with_dtypes(result: Result, wanted: list[torch.dtype]) -> Result:
    """`result` with its tensors in these dtypes."""
    remaining = iter(wanted)
    return result if wanted == dtypes(result) else mapped(result, lambda each: each.to(next(remaining)))


def same_bits(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Whether the tensors are equal one by one. Any NaN equals any other, and 0.0 is not -0.0."""
    return actual.keys() == expected.keys() and all(_identical(actual[name], expected[name]) for name in actual)


def _identical(actual: Tensor, expected: Tensor) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if actual.is_complex():
        return _identical(actual.real, expected.real) and _identical(actual.imag, expected.imag)
    equal = (actual == expected) & (actual.signbit() == expected.signbit())
    return bool((equal | (actual.isnan() & expected.isnan())).all())


def mapped(result: Result, convert: Callable[[Tensor], Tensor]) -> Result:
    """A copy of `result` with each tensor converted."""

    def visit(leaf: object) -> object:
        if not (fields := _fields(leaf)):
            return convert(leaf) if isinstance(leaf, Tensor) else leaf
        leaf = copy.copy(leaf)
        for field, value in fields.items():
            object.__setattr__(leaf, field, mapped(value, convert))
        return leaf

    return tensors.tree_map(visit, result)


def _fields(value: object) -> dict[str, object]:
    if isinstance(value, types.SimpleNamespace):
        return vars(value).copy()
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {}
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
