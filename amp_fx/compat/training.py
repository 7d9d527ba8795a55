"""What a training step shows of itself only in PyTorch's insides: its backward pass, its gradients and its ranks."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_fx.compat import dispatcher
from amp_fx.compat.patching import patch

_C: Any = torch._C


class Pass(NamedTuple):
    """One call of `backward` or of `grad`."""

    run: Callable[[], Any]
    roots: list[Tensor]
    accumulates: bool  # in `grad`, as `backward` does
    gives_weights: bool  # it returns the gradients of parameters, and records nothing


@patch("torch.autograd:_engine_run_backward")
def each_backward(run: Callable[..., object], around: Callable[[Pass], object]) -> Callable[..., object]:
    """No hook is told where a backward pass starts, and none runs after those of DDP and FSDP."""

    def run_backward(roots: Sequence[object], *args: Any, **kwargs: Any) -> object:
        named = dict(zip(("grad_tensors", "keep_graph", "create_graph", "inputs"), args, strict=False)) | kwargs
        gives_weights = not named.get("create_graph") and any(
            isinstance(given, nn.Parameter) for given in named.get("inputs", ())
        )
        given = [root for root in roots if isinstance(root, Tensor)]
        return around(
            Pass(lambda: run(roots, *args, **kwargs), given, bool(named.get("accumulate_grad")), gives_weights)
        )

    return dispatcher.untraced(run_backward, callees=False)


class Factors(NamedTuple):
    """The constants that a loss has last been multiplied by, as it is by a scaler. They may be on a device."""

    values: list[Tensor | float]

    @staticmethod
    def of(loss: Tensor) -> "Factors":
        """Ask before the backward pass, which frees them."""
        node: Any = loss.grad_fn
        while node is not None and node.name().startswith("DivBackward"):  # by the number of accumulated batches
            node = node.next_functions[0][0]
        if node is None or not node.name().startswith("MulBackward"):
            return Factors([])
        operands = zip(("_saved_self", "_saved_other"), (*node.next_functions, (None, 0)), strict=False)
        constants = (getattr(node, name) for name, (source, _) in operands if source is None)
        scalars = [value for value in constants if not isinstance(value, Tensor) or value.numel() == 1]
        is_number = [
            isinstance(value, Tensor) and value.is_cpu and value.itemsize == 8 for value in scalars
        ]  # Python's
        return Factors([float(value) if plain else value for value, plain in zip(scalars, is_number, strict=True)])

    def are_a_scale(self) -> bool:
        """Whether a scaler may be behind them: its scale is a tensor, or a power of two."""
        return any(isinstance(value, Tensor) or (value > 1 and math.frexp(value)[0] == 0.5) for value in self.values)

    def product(self) -> float:
        """As one number."""
        return math.prod(map(float, self.values), start=1.0)


def newest_node() -> int:
    """The number of the autograd node that this thread has last made."""
    return _C._autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """The number of the node whose backward is running, if any."""
    return None if (node := _C._current_autograd_node()) is None else node._sequence_nr()


def local_values(tensor: Tensor) -> Tensor:
    """The values that this process holds of a tensor that may be sparse or sharded."""
    return tensor._values() if tensor.is_sparse else getattr(tensor, "_local_tensor", tensor)


def norms(values: list[Tensor]) -> Sequence[Tensor]:
    """The L2 norm of each, in one kernel where the device has that."""
    with torch.no_grad():
        return torch._foreach_norm(values) if values else ()


def running_ddp_group() -> "torch.distributed.ProcessGroup | None":
    """The ranks of the DDP whose forward is running, if all of them will get the same gradients from it."""
    running: Any = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    is_in_step = running is not None and running.require_backward_grad_sync and not running._join_config.enable
    return running.process_group if is_in_step else None


def class_before_sharding(module: nn.Module) -> type[nn.Module]:
    """`fully_shard` derives a class from its own mixin and the module's."""
    fsdp, cls = sys.modules.get("torch.distributed.fsdp"), type(module)
    return cls.__bases__[-1] if fsdp is not None and fsdp.FSDPModule in cls.__bases__ else cls


def is_sharding_state(attribute: str) -> bool:
    """Whether a module has this attribute from `fully_shard`."""
    return attribute.startswith("__composable_api")
