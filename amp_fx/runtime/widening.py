"""The inputs of a module that is overridden to fp32. Dynamo traces this, so it keeps to plain Python."""

import copy
import dataclasses
import types
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.policy.rules import is_eligible
from amp_fx.runtime import casts


def widened(value: Any, device: str) -> Any:
    """`value` with its floating tensors in float32. A container that needs no cast keeps its identity."""
    if isinstance(value, fx.Proxy):
        return casts.cast(value, torch.float32, device)
    if not _needs_cast(value, device):
        return value
    if isinstance(value, Tensor):
        return value.float()
    parts = {key: widened(part, device) for key, part in _parts(value).items()}
    if isinstance(value, tuple | list):
        return type(value)(*parts.values()) if hasattr(value, "_make") else type(value)(list(parts.values()))
    if isinstance(value, dict):
        return parts if type(value) is dict else _updated(copy.copy(value), parts)
    return dataclasses.replace(value, **parts) if dataclasses.is_dataclass(value) else type(value)(**parts)  # type: ignore[type-var]


def _needs_cast(value: object, device: str) -> bool:
    if isinstance(value, Tensor):
        return is_eligible(value, device) and value.dtype != torch.float32
    return isinstance(value, fx.Proxy) or any(_needs_cast(part, device) for part in _parts(value).values())


def _parts(value: object) -> dict[Any, object]:
    """Other objects, such as a cache, are written to by the module, and so must stay themselves."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, types.SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
    return {}


def _updated(mapping: dict[object, object], parts: dict[object, object]) -> object:
    for key, part in parts.items():  # transformers' output classes refuse `update`
        mapping[key] = part
    return mapping
