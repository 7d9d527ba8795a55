"""Copies of a model that leave the user's own alone."""

import collections
import copy
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from amp_fx.compat import modules, tensors
from amp_fx.support.devices import LOW_DTYPES
from amp_fx.support.errors import AmpFxError, first_line
from amp_fx.support.threads import PerThread

Value = TypeVar("Value")

_STANDS_FOR = "amp_fx_stands_for"

copying: PerThread[nn.Module] = PerThread()  # the model in `copy_model`, whose copy is plain even if it is applied


def copy_model(
    model: nn.Module, *, share_memory: bool = False, convert: Callable[[Tensor], Tensor] | None = None
) -> nn.Module:
    """A deep copy in which tied tensors stay tied. With `share_memory`, its tensors are aliases of the originals.

    With `convert`, they are what that makes of the originals.
    What cannot be copied, such as a lock, an open file or a process group, is shared.
    """
    held = {id(tensor): tensor for tensor in (original(holder[key]) for _, holder, key in modules.tensor_slots(model))}
    originals = [tensor for tensor in held.values() if not nn.parameter.is_lazy(tensor)]
    with torch.inference_mode(False):
        values = [tensor.detach() for tensor in originals] if share_memory or convert else cloned(originals)
        values = list(map(convert, values)) if convert else values
        memo: dict[int, object] = {
            id(tensor): like(tensor, value, tensor.requires_grad)
            for tensor, value in zip(originals, values, strict=True)
        }
        # A parameter's attributes, such as the scales of a quantised one, are copied with the model.
        whole = (model, [vars(tensor) for tensor in originals if _has_plain_attributes(tensor)])
        with copying.set(model):
            try:
                copied, attributes = copy.deepcopy(whole, memo.copy())
            except Exception:
                copied, attributes = copy.deepcopy(whole, memo | _shared(_uncopyable(whole, memo)))
    for tensor, own in zip(filter(_has_plain_attributes, originals), attributes, strict=True):
        vars(memo[id(tensor)]).update(own)
    return copied


def scratch(module: nn.Module, shares_weights: bool = True) -> nn.Module:
    """A copy that a call can write to: to its buffers alone, if it `shares_weights`."""
    copied = copy_model(module, share_memory=shares_weights)
    for _, holder, key in modules.tensor_slots(copied) if shares_weights else ():
        if not isinstance(holder[key], nn.Parameter):
            holder[key].data = holder[key].data.clone()
    return copied


def in_float32(tensor: Tensor) -> Tensor:
    """`tensor`, widened if it has 16 bits. One that requires grad gives a leaf that does."""
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.dtype in LOW_DTYPES else tensor


def _uncopyable(value: object, memo: dict[int, object]) -> list[object]:
    """The smallest parts of `value` that refuse to be copied."""
    if _refusal(value, memo) is None:
        return []
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
    parts = [*items, *getattr(value, "__dict__", {}).values()]
    if (refusal := _refusal(value, _shared(parts) | memo)) is None:
        return [found for part in parts for found in _uncopyable(part, memo | _shared([value]))]
    if isinstance(value, nn.Module):  # sharing it would expose the user's weights
        raise AmpFxError(
            f"This needs a copy of the model, but its {type(value).__name__} cannot be copied ({first_line(refusal)}). "
            "Pass the model as it was before any wrapping or sharding."
        ) from refusal
    return [value]


def _refusal(value: object, memo: dict[int, object]) -> Exception | None:
    try:
        copy.deepcopy(value, memo.copy())
    except Exception as error:
        return error
    return None


def _shared(values: list[object]) -> dict[int, object]:
    return {id(value): value for value in values}


def cloned(originals: list[Tensor]) -> list[Tensor]:
    """Detached copies. Tensors that together fill one storage still share it, since forward may write to one."""
    values, memo = [tensor.detach() for tensor in originals], {}  # type: ignore[var-annotated]
    groups = collections.defaultdict(list)
    for tensor in values:
        if type(tensor) is Tensor and (key := tensors.storage_id(tensor)):
            groups[key].append(tensor.nbytes)

    def shares(tensor: Tensor) -> bool:
        sizes = groups[tensors.storage_id(tensor)]
        return len(sizes) > 1 and sum(sizes) >= tensor.untyped_storage().nbytes()

    return [copy.deepcopy(tensor, memo) if shares(tensor) else tensor.clone() for tensor in values]


def like(model: Tensor, data: Tensor, requires_grad: bool) -> Tensor:
    """`data` as a new leaf, with the attributes of `model`, and with its class if that is one of parameters."""
    with torch.inference_mode(data.is_inference()):
        if issubclass(type(model), nn.Parameter) and type(data) in (Tensor, type(model)):
            made = tensors.as_subclass(type(model), data, requires_grad)
        elif isinstance(model, nn.Parameter):  # such as a DTensor
            return nn.Parameter(data, requires_grad)
        else:
            made = data.detach().requires_grad_(requires_grad)
    if _has_plain_attributes(model) and _has_plain_attributes(made):
        vars(made).update(vars(original(model)))
    return made


def _has_plain_attributes(tensor: Tensor) -> bool:
    """Those of another subclass, such as a fake tensor, are part of its data."""
    return type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)


def stand_in(stored: Tensor, shown: Tensor) -> Tensor:
    """Mark `shown` as taking the place of `stored` for a while. A copy that is made meanwhile is one of `stored`."""
    vars(shown)[_STANDS_FOR] = stored
    vars(shown).update(__deepcopy__=functools.partial(copy.deepcopy, stored), __reduce_ex__=stored.__reduce_ex__)
    return shown


def is_stand_in(tensor: Tensor) -> bool:
    """Whether `stand_in` has marked `tensor`."""
    return _STANDS_FOR in vars(tensor)


def original(value: Value) -> Value:
    """`value`, or what it stands in for."""
    return vars(value).get(_STANDS_FOR, value) if isinstance(value, Tensor) else value


def shape_only(tensor: Tensor) -> object:
    """A tensor that has the shape and dtype of `tensor`, and no data."""
    return ... if tensor.is_nested else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def blank(tensor: Tensor) -> Tensor:
    """Zeros that take no room. Files keep the shapes and dtypes of examples, and not the user's data."""
    return _zero(tensor.dtype, tensor.device).expand(tensor.shape)


@functools.cache  # a process that is being spawned takes its memory only after the pickling has ended
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=dtype, device=device)
