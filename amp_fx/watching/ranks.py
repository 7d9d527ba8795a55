"""The other processes that train the same model: how to agree with them, and how to run without them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

from amp_fx.compat import dispatcher, tensors
from amp_fx.compat.patching import patch
from amp_fx.support.errors import AmpFxError
from amp_fx.support.threads import PerThread

Value = TypeVar("Value")

_is_alone: PerThread[bool] = PerThread()


def own_rank() -> int | None:
    """None if there is no other process."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


def shard_groups(weights: Sequence[Tensor]) -> "list[dist.ProcessGroup]":
    """The groups over which any of these weights are spread."""
    meshes = dict.fromkeys(cast(Any, weight).device_mesh for weight in weights if tensors.is_distributed(weight))
    return list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))


def on_any(flags: Tensor, groups: "list[dist.ProcessGroup]") -> Tensor:
    """Each flag as 1.0, if any rank has it."""
    numbers = flags.float()
    for group in groups:
        dist.all_reduce(numbers, dist.ReduceOp.MAX, group)
    return numbers


def on_any_rank(flag: bool, groups: "list[dist.ProcessGroup]") -> bool:
    """Whether any rank has it. This waits for them."""
    return any(from_all(flag, groups))


def from_all(value: Value, groups: "list[dist.ProcessGroup]") -> list[Value]:
    """What each rank has given, in the same order on all."""
    values = [value]
    for group in groups:
        gathered: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, values, group)
        values = [found for some in gathered for found in some]
    return values


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """A block for a replay, in which the others take no part. A collective call would wait for them for ever."""
    if own_rank() is None:
        yield
        return
    names = [name for name in dispatcher.all_op_names() if name.startswith(("c10d::", "_c10d_functional::"))]
    dispatcher.intercept(dispatcher.ASIDE, names, _collective)
    with _is_alone.set(True), _initialized.applied():
        yield


@patch("torch.distributed:is_initialized|")
def _initialized(is_initialized: Callable[[], bool]) -> Callable[[], bool]:
    """A model that asks, as a synchronised batch norm does, then takes its path for one process."""
    return lambda: not _is_alone.value and is_initialized()


def _collective(op: dispatcher.Op, keys: dispatcher.Keys, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    if _is_alone.value:
        raise AmpFxError(f"the model calls {dispatcher.packet_name(op)}, which needs the other ranks")
    return op.redispatch(keys, *args, **kwargs)
