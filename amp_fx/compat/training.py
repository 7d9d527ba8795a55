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

# Takes the pass to run, the tensors that it starts from, and whether it adds to `grad`, as `backward` does.
AroundBackward = Callable[[Callable[[], object], list[Tensor], bool], object]


@patch("torch.autograd:_engine_run_backward")
def each_backward(run: Callable[..., object], around: AroundBackward) -> Callable[..., object]:
    """No hook is told where a backward pass starts, and none runs after those of DDP and FSDP."""

    def run_backward(roots: Sequence[object], *args: object, **kwargs: object) -> object:
        given = [root for root in roots if isinstance(root, Tensor)]
        return around(lambda: run(roots, *args, **kwargs), given, bool(kwargs.get("accumulate_grad")))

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
        return Factors([value for value in constants if not isinstance(value, Tensor) or value.numel() == 1])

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
    return torch._foreach_norm(values) if values else ()


def running_ddp_group() -> "torch.distributed.ProcessGroup | None":
    """The ranks of the `DistributedDataParallel` whose forward is running."""
    running = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return None if running is None else running.process_group


def class_before_sharding(module: nn.Module) -> type[nn.Module]:
    """`fully_shard` derives a class from its own mixin and the module's."""
    fsdp, cls = sys.modules.get("torch.distributed.fsdp"), type(module)
    return cls.__bases__[-1] if fsdp is not None and fsdp.FSDPModule in cls.__bases__ else cls


def is_sharding_state(attribute: str) -> bool:
    """Whether a module has this attribute from `fully_shard`."""
    return attribute.startswith("__composable_api")
