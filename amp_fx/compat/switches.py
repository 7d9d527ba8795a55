"""The switches of the whole process that can change what a call does, and that Dynamo does not watch."""

import functools
import operator
import threading
import types
from collections.abc import Callable

import torch
from torch.nn.modules import module

_C = torch._C
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_ABOUT_BACKENDS = ("torch.backends", "torch.nn.attention")
_FLAGS: list[Callable[[], object]] = [
    *(getattr(_C, f"_get_{name}_sdp_enabled") for name in _ATTENTION),
    _C._get_sdp_priority_order,
    _C._get_mkldnn_enabled,
    _C._get_cudnn_enabled,
    _C._get_cudnn_deterministic,
    _C._get_cudnn_benchmark,
    _C._get_nnpack_enabled,
]
_GLOBAL_HOOKS = [f"_global_{kind}_hooks" for kind in ("forward_pre", "forward", "backward_pre", "backward")]
HOOKS = [getattr(module, name) for name in _GLOBAL_HOOKS]
_EINSUM = vars(torch.backends.opt_einsum)

Switches = list[object]


def backends() -> Switches:
    """Those that choose among kernels."""
    return [*map(operator.call, _FLAGS), _EINSUM.get("enabled"), _EINSUM.get("strategy")]


def may_read_backends(value: object) -> bool:
    """Whether traced code could learn of `backends` through this module, class, function or object."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return value is _C or vars(value).get("__name__", "").startswith(_ABOUT_BACKENDS)
    owner = value if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType) else kind
    return owner.__module__ == "torch._C" or (owner.__module__ or "").startswith(_ABOUT_BACKENDS)


def others() -> object:
    """The global hooks, and the autocast rules that Python has registered."""
    return _autocast_rules(len(torch.library._impls)), any(HOOKS) and [*map(list, HOOKS)]


@functools.lru_cache(maxsize=1)
def _autocast_rules(kernels: int) -> int:
    """How many of the `kernels` that Python has registered are autocast's."""
    return sum("/Autocast" in name for name in list(torch.library._impls))


def restore_attention(switches: Switches) -> None:
    """Undo an `sdpa_kernel` block that a graph has left by an error."""
    for name, enabled in zip(_ATTENTION, switches, strict=False):
        getattr(_C, f"_set_sdp_use_{name}")(enabled)
    _C._set_sdp_priority_order(switches[len(_ATTENTION)])  # type: ignore[arg-type]


def without_global_hooks(call: Callable[..., object]) -> Callable[..., object]:
    """`Module._call_impl`, under globals in which it finds no hook."""
    return types.FunctionType(call.__code__, vars(module) | {name: {} for name in _GLOBAL_HOOKS})


def is_recording() -> bool:
    """Whether this thread's kernels go into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_fake_cuda_alive() -> None:
    """With no GPU, older versions of torch let the first thread that fakes tensors own the stand-in for CUDA.

    Once that thread has ended, the next use ends the process. So a thread that never ends is made the owner.
    """
    is_affected = torch.__version__ < "2.14" and threading.current_thread() is not threading.main_thread()
    if is_affected and torch.backends.cuda.is_built() and not torch.cuda.is_available():
        is_set = threading.Event()

        def own() -> None:
            torch._C._ensureCUDADeviceGuardSet()
            is_set.set()
            threading.Event().wait()

        threading.Thread(target=own, name="amp_fx fake CUDA", daemon=True).start()
        is_set.wait()
