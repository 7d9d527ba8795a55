"""A frozen weight that is stored in float8. Its scales are a buffer beside it: `weight_scale` for `weight`."""

import functools
from collections.abc import Container

from torch import Tensor, nn

from amp_fx.compat import modules
from amp_fx.runtime.float8 import Quantised
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError

SUFFIX = "_scale"
NO_CONVERSION = "A weight that is stored in float8 has scales, and cannot be converted. Freeze the original again."


def axis_of(values: Tensor, scales: Tensor) -> Quantised:
    """How they were made."""
    return Quantised(next(axis for axis in range(values.dim()) if values.shape[axis] != scales.shape[axis]))


def has_room(model: nn.Module, name: str) -> bool:
    """Whether the name for the scales of this weight is free."""
    path, _, key = name.rpartition(".")
    return not hasattr(model.get_submodule(path), key + SUFFIX)


def find(model: nn.Module, name: str, stored: Tensor, own_names: Container[str]) -> Tensor | None:
    """The scales of this weight, if it has any. `own_names` are those of the tensors that the model came with."""
    path, _, key = name.rpartition(".")
    if stored.dim() < 2 or name + SUFFIX in own_names:
        return None
    scales = modules.buffers_of(model.get_submodule(path)).get(key + SUFFIX)
    if scales is not None and stored.dtype != FLOAT8:
        raise AmpFxError(NO_CONVERSION)
    return scales


def attach(model: nn.Module, name: str, scales: Tensor) -> None:
    """Keep the scales of this weight, and quantise any wider values that are loaded into it."""
    path, _, key = name.rpartition(".")
    model.get_submodule(path).register_buffer(key + SUFFIX, scales)
    model.get_submodule(path).register_load_state_dict_pre_hook(functools.partial(quantise_loaded, key))


def quantise_loaded(key: str, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """The hook for that."""
    own, given = getattr(module, key), state.get(name := prefix + key)
    # Values that come with their scales are those of float8, whatever they have been converted to.
    if given is not None and given.dtype != FLOAT8 and given.shape == own.shape and name + SUFFIX not in state:
        state[name], state[name + SUFFIX] = axis_of(own, getattr(module, key + SUFFIX)).of(given)
