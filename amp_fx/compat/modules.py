"""The insides of `nn.Module`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from amp_fx.compat import dispatcher

SHARED_STATE = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
CALL_OVERRIDE = "_compiled_call_impl"  # `Module.__call__` defers to this attribute where it is set
_GENERATOR = "_checkpoint_without_reentrant_generator"
NON_REENTRANT_CHECKPOINT = (
    vars(torch.utils.checkpoint),
    f"{_GENERATOR}_impl" if hasattr(torch.utils.checkpoint, f"{_GENERATOR}_impl") else _GENERATOR,
)
REENTRANT_CHECKPOINT = (vars(torch.utils.checkpoint), "CheckpointFunction")
FAST_PATH_SWITCH = (vars(torch.backends.mha), "_is_fastpath_enabled")


@functools.partial(dispatcher.untraced, callees=False)
def hooked_forward(module: nn.Module) -> Callable[..., Any]:
    """What `Module.__call__` runs when no `CALL_OVERRIDE` is set."""
    return module._call_impl


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs anything but its `forward`."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def tensor_slots(root: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each place that holds a parameter, buffer or tensor attribute: its path, dictionary and key."""
    for prefix, module in root.named_modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            if isinstance(holder, dict):  # a ScriptModule keeps its tensors in C++
                for key, value in holder.items():
                    if isinstance(value, Tensor):
                        yield f"{prefix}.{key}" if prefix else key, holder, key


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None for a built-in that has no signature."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def own_values(module: nn.Module) -> list[Any]:
    """The attributes and buffers of `module` itself."""
    return [*vars(module).values(), *module._buffers.values()]


def is_batch_norm(module: nn.Module) -> bool:
    """Whether `module` is one of PyTorch's own batch or instance norms."""
    return isinstance(module, nn.modules.batchnorm._NormBase) and type(module).__module__.startswith("torch.nn")


def own_hooks(module: nn.Module) -> dict[str, Any]:
    """The dictionaries that hold the hooks of `module`, by attribute name."""
    return {
        name: value
        for name, value in vars(module).items()
        if "hook" in name and name.startswith(("_forward", "_backward", "_is_full"))
    }


class Delegate(nn.Module):
    """A module whose tensors are another's, which therefore converts and loads them."""

    def _owner(self) -> nn.Module:
        raise NotImplementedError

    def _converted(self) -> None:
        """Called after `.to()` and its like."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._owner()._apply(*args, **kwargs)
        self._converted()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._owner()._load_from_state_dict(*args, **kwargs)
