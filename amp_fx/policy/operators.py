"""From the many spellings of an operator to its aten names, and what is known about its kernel."""

import functools
import operator
import re

import torch

from amp_fx.compat import dispatcher
from amp_fx.compat.dispatcher import Op, OpPacket
from amp_fx.support.errors import ArgumentError, suggestion

_UPSAMPLERS = (
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
    "_upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa"
)

# The torch functions, methods and operators that are not called what their aten operators are called.
_ALIASES = {
    "cross_entropy": "cross_entropy_loss",
    "grid_sample": "grid_sampler",
    "interpolate": _UPSAMPLERS,
    "logsigmoid": "log_sigmoid",
    "nll_loss": "nll_loss nll_loss2d",
    "sdpa": "scaled_dot_product_attention",
    "truediv": "div",
}

_ALSO_REACHED = {"aten.norm": ("aten.linalg_vector_norm",), "aten.sub": ("aten.rsub",)}

# Kernels that call operators with rules where fake tensors cannot see it, so that only a real run
# under autocast shows what they do. The sweep over PyTorch's operator database keeps this list whole.
_HIDDEN = {
    "aten._cudnn_rnn",
    "aten._euclidean_dist",
    "aten._native_multi_head_attention",
    "aten._transformer_encoder_layer_fwd",
    "aten._trilinear",
    "aten.affine_grid_generator",
    "aten.linalg_matrix_exp",
    "aten.linalg_pinv",
    "aten.linalg_polar",
}
# On accelerators, these kernels end in a call of another operator, whose rule therefore decides their dtype.
ENDS_IN = {"aten.trace": "aten.sum.default", "aten._safe_softmax": "aten.softmax.int"}
# These call another operator on the way, which matters under a table that has a rule for it.
CALLS = {"aten.ldexp": "aten.pow.Scalar", "aten.mvlgamma": "aten.sum.dim_IntList"}
MORE_THAN_CASTS = {"aten._cudnn_rnn"}  # its autocast kernel also repacks the weights
RECURRENT = {"aten.gru", "aten.lstm", "aten.rnn_relu", "aten.rnn_tanh"}

# PyTorch's own namespaces. An operator from any other may run arbitrary code.
_BUILT_IN_NAMESPACES = {
    "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "_inductor_test", "_quantized", "_test",
    "aten", "c10d", "c10d_functional", "debug_mode_ops", "debugprims", "export", "fsdp", "inductor", "mkl",
    "mkldnn", "mkldnn_prepacked", "onednn", "prim", "prims", "profiler", "quantized", "rngprims", "sparse",
    "static_runtime", "streams", "symm_mem",
}  # fmt: skip


def resolve(target: object) -> tuple[str, ...]:
    """The aten names for what a user wrote: a name, an overload, a packet or a torch function."""
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        raise ArgumentError(f"{target.__name__} is a module class, not an operator. Pass it in modules=.")
    if found := lookup(target):
        return found
    if not isinstance(target, str) and not callable(target):
        raise ArgumentError(f"ops must hold names, aten operators or torch functions; got {target!r}.")
    name = target if isinstance(target, str) else getattr(target, "__name__", repr(target))
    local = name.replace("::", ".").removeprefix("aten.")
    known = {name.partition(".")[0].replace("::", ".").removeprefix("aten.") for name in dispatcher.all_op_names()}
    hint = suggestion(local.lower(), known | set(_ALIASES))
    custom = " A custom operator's library must be imported first." if "." in local else ""
    raise ArgumentError(f"Unknown operator {name!r}.{hint}{custom}")


def reached_by(target: object) -> tuple[str, ...]:
    """The aten names for `target`, and for the other operators that its spelling can reach."""
    names = resolve(target)
    is_exact = isinstance(target, Op | OpPacket) or (isinstance(target, str) and "aten" in re.split(r"[.:]", target))
    return names if is_exact else (*names, *(other for name in names for other in _ALSO_REACHED.get(name, ())))


def lookup(target: object) -> tuple[str, ...]:
    """The aten names for `target`, or none if it is no operator."""
    if isinstance(target, Op | OpPacket):
        return (str(target),)
    if isinstance(target, str):
        return _by_name(target.strip().replace("::", "."))
    if (custom := dispatcher.behind_custom_op(target)) is not None:
        return (dispatcher.packet_name(custom),)
    name = getattr(target, "__name__", "")
    owner = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    if owner.partition(".")[0] == "torch" or getattr(operator, name, None) is target:
        return _by_name(name.removeprefix("__").removesuffix("__"))
    return ()


def _by_name(name: str) -> tuple[str, ...]:
    name = name.removeprefix("torch.ops.")
    for prefix in ("torch.nn.functional.", "torch.Tensor.", "Tensor.", "F.", "torch."):
        name = name.removeprefix(prefix)
    if name in _ALIASES:
        return tuple(f"aten.{alias}" for alias in _ALIASES[name].split())
    if not all(part.isidentifier() and not part.startswith("__") for part in name.split(".")):
        return ()
    for spelling in (f"aten.{name}", f"aten.{name.replace('.', '_', 1)}", name):  # linalg.inv is linalg_inv
        if dispatcher.overloads(spelling):
            return (spelling,)
    return ()


def is_custom(op: Op) -> bool:
    """Whether `op` comes from outside PyTorch."""
    return op.namespace not in _BUILT_IN_NAMESPACES


def hides_calls(op: Op, device: str) -> bool:
    """Whether the kernel of `op` may call operators that have rules, unseen by fake tensors."""
    name = dispatcher.packet_name(op)
    if name in RECURRENT:
        return device != "cpu"  # only real tensors reach the vendor's fused kernel
    return name in _HIDDEN or (is_custom(op) and not dispatcher.is_composite(op))


def suspects() -> list[str]:
    """The dispatcher names of all the operators for which `hides_calls` may hold."""
    custom = [name for name in dispatcher.all_op_names() if name.partition("::")[0] not in _BUILT_IN_NAMESPACES]
    return custom + [name for packet in _HIDDEN | RECURRENT | {*ENDS_IN, *CALLS} for name in dispatcher_names(packet)]


@functools.cache
def dispatcher_names(name: str) -> tuple[str, ...]:
    """The overloads that a row covers. In-place and `out=` ones are always left alone."""
    return tuple(op.name() for op in dispatcher.overloads(name) if not dispatcher.schema(op).is_mutable)
