"""Facts about tensors, real or fake, and about their history, that have no public API."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import (
    SUPPORTED_NODES,
    KeyPath,
    MappingKey,
    SequenceKey,
    TreeSpec,
    _get_node_type,
    keystr,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

from amp_fx.compat.patching import patch

__all__ = [
    "KeyPath",
    "TorchDispatchMode",
    "TreeSpec",
    "is_fake",
    "keystr",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]


_C: Any = torch._C
_is_cpp_fake: Callable[[Tensor], bool] = getattr(_C, "_is_fake_tensor", lambda tensor: False)


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors in nested containers."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def tree_flatten_with_path(
    tree: object, is_leaf: Callable[[object], bool] | None = None
) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    """As PyTorch's own, which refuses the containers that were registered without keys, as diffusers' are."""

    def walk(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
        node = None if is_leaf and is_leaf(value) else SUPPORTED_NODES.get(_get_node_type(value))
        if node is None:
            yield path, value
            return
        if node.flatten_with_keys_fn is not None:
            keyed = node.flatten_with_keys_fn(value)[0]
        else:
            children = node.flatten_fn(value)[0]
            is_mapping = isinstance(value, Mapping) and len(value) == len(children)
            keys: Any = map(MappingKey, value) if is_mapping else map(SequenceKey, range(len(children)))  # type: ignore[call-overload]
            keyed = list(zip(keys, children, strict=True))
        for key, child in keyed:
            yield from walk(child, (*path, key))

    return list(walk(tree, ())), tree_flatten(tree, is_leaf)[1]


def tree_children(tree: object) -> tuple[list[object], TreeSpec] | None:
    """What a registered container holds itself, and how to put it together again. None for anything else."""
    return tree_flatten(tree, lambda part: part is not tree) if _get_node_type(tree) in SUPPORTED_NODES else None


def key_names(path: KeyPath) -> list[object]:
    """The index, key or attribute name of each step."""
    return [next(getattr(key, name) for name in ("idx", "key", "name") if hasattr(key, name)) for key in path]


def as_subclass(cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    """A leaf of this class, made past a constructor that may want other arguments."""
    return Tensor._make_subclass(cls, data, requires_grad)


def as_empty_subclass(cls: type[Tensor], like: Tensor, requires_grad: bool) -> Tensor:
    """A leaf of this class that is laid out as `like` is, and has no memory."""
    layout = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
    return Tensor._make_wrapper_subclass(cls, like.shape, **layout, device=like.device, requires_grad=requires_grad)  # type: ignore[arg-type]


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true of a tensor subclass."""
    vars(tensor)["_is_param"] = True


def version(tensor: Tensor) -> int:
    """A number that changes when `tensor` is written to. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether `tensor` has real values, in one block of memory."""
    # A frozen module asks at each call, and these tests are slow.
    is_bare = type(tensor) in (Tensor, torch.nn.Parameter) and not _may_be_fake(tensor)
    if not is_bare and (has_own_dispatch(tensor) or is_fake(tensor) or torch.nn.parameter.is_lazy(tensor)):
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _may_be_fake(tensor: Tensor) -> bool:
    is_wrapper = torch._is_functional_tensor(tensor) or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapper or _is_cpp_fake(tensor)


def is_view(tensor: Tensor) -> bool:
    """Whether autograd regards `tensor` as a view of another."""
    return tensor._is_view()


def storage_id(tensor: Tensor) -> int:
    """The same number for all tensors that share memory; 0 where that cannot be known."""
    try:
        return tensor.untyped_storage()._cdata
    except (NotImplementedError, RuntimeError):
        return 0


def storage_bytes(tensor: Tensor) -> int:
    """The size of the memory that `tensor` keeps alive."""
    return example_number(tensor.untyped_storage().nbytes() if storage_id(tensor) else tensor.numel() * tensor.itemsize)


def has_fixed_shape(value: object) -> bool:
    """Whether `value` is a tensor with no symbolic size."""
    return isinstance(value, Tensor) and all(isinstance(size, int) for size in value.shape)


def share_memory(value: object, tensor: Tensor) -> bool:
    """Whether `value` is known to be `tensor`, or a view of the same memory."""
    return isinstance(value, Tensor) and storage_id(value) == storage_id(tensor) != 0


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the class of `tensor` makes its operators itself, as a DTensor or a quantised weight does."""
    is_traced = isinstance(tensor, FakeTensor | FunctionalTensor)
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_traced


def is_distributed(tensor: Tensor) -> bool:
    """Whether `tensor` is a DTensor."""
    return hasattr(tensor, "device_mesh")


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` lives inside `vmap`, `grad` or another `torch.func` transform."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` is the innermost transform around `tensor`."""
    return _C._functorch.is_batchedtensor(tensor)


def in_func_transform() -> bool:
    """Whether the caller is inside a `torch.func` transform."""
    return _C._functorch.maybe_current_level() is not None


def outside_func_transforms() -> AbstractContextManager[object]:
    """For plain tensors. A transform would turn autocast on again for each operator, as it was at its start."""
    return temporarily_clear_interpreter_stack() if in_func_transform() else nullcontext()


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than the one behind `with torch.device(...)`."""
    return not all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def unreadable_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that is laid out like `tensor`, and has no memory. No kernel must get it."""
    if is_fake(tensor) or tensor.is_meta:
        return torch.empty_like(tensor, dtype=dtype)
    storage = _C._construct_storage_from_data_pointer(0, tensor.device, tensor.numel() * dtype.itemsize)
    hollow = tensor.new_empty(0, dtype=dtype).set_(storage, 0, tensor.shape, tensor.stride())
    return hollow


def is_faking() -> bool:
    """Whether new tensors are fake."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def new_fake_mode() -> FakeTensorMode:
    """A fake mode of its own, which also copes with sizes that depend on data."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)


def can_fake(device: str) -> bool:
    """On fakes of a device that PyTorch is not built for, autograd ends the process."""
    return device == "cpu" or (device == "cuda" and torch.backends.cuda.is_built())


def fake_on(mode: FakeTensorMode, device: str, tensor: Tensor) -> Tensor:
    """A fake that is like `tensor`, on a device that this host need not have."""
    place = torch.device(device) if device == "cpu" else torch.device(device, 0)
    with no_modes(), torch.inference_mode(False):
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(mode, like, place).requires_grad_(tensor.requires_grad)


@patch("torch._subclasses.fake_tensor:init_gpu_context|")
def _no_gpu_context(_original: object) -> Callable[..., None]:
    """Only a backward pass on fake tensors needs CUDA to have started."""
    return lambda device: None


@contextmanager
def without_gpu_context() -> Iterator[None]:
    """A block, or a function, in which fakes of CUDA tensors do not start CUDA."""
    with _no_gpu_context.applied():
        yield


def fake_mode_of(tensor: Tensor) -> AbstractContextManager[object]:
    """The mode that a fake tensor belongs to."""
    from torch._guards import detect_fake_mode

    return getattr(tensor, "fake_mode", None) or detect_fake_mode([tensor])  # type: ignore[return-value]


def example_number(number: Any) -> Any:
    """The value that a symbolic number had at capture; a plausible one if it depends on data."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    node: Any = number.node
    if node.hint is not None:
        return node.hint
    env = node.shape_env
    known = node.expr.xreplace(env.backed_var_to_val)
    guesses = {s: min(max(2, env.var_to_range[s].lower), env.var_to_range[s].upper) for s in known.free_symbols}
    return node.pytype(known.xreplace(guesses))


def python_dispatcher() -> AbstractContextManager[object]:
    """Prefer PyTorch's Python kernels, which cope with symbolic sizes."""
    return _C._EnablePythonDispatcher()


def cpp_dispatcher() -> AbstractContextManager[object]:
    """Use the kernels that eager mode uses."""
    return _C._DisablePythonDispatcher()


@contextmanager
def no_modes() -> Iterator[None]:
    """Hide what happens inside from the caller's tracers, modes and hooks."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    script_tracer = _C._get_tracing_state()
    if script_tracer is not None:
        _C._set_tracing_state(None)
    try:
        with _disable_current_modes(), no_saved_tensor_hooks():
            yield
    finally:
        if script_tracer is not None:
            _C._set_tracing_state(script_tracer)
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


def unrecorded() -> AbstractContextManager[object]:
    """As `no_grad`, with dispatch modes hidden too, such as that of a checkpoint which counts operators."""
    return _hidden() if _C._len_torch_dispatch_stack() else torch.no_grad()


@contextmanager
def _hidden() -> Iterator[None]:
    with no_modes(), torch.no_grad():
        yield


def is_in_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is a parameter, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def is_in(tensor: Tensor, whole: Tensor) -> bool:
    """Whether `tensor` is a plain one that is `whole`, or a view of it in the same dtype."""
    return (tensor is whole or tensor._base is whole) and type(tensor) is Tensor and tensor.dtype == whole.dtype


def weak_memory(tensor: Tensor) -> Callable[[], object]:
    """A weak reference to the memory of `tensor`. While that lives, no other has its `storage_id`."""
    return weakref.ref(tensor.untyped_storage())


scaled_mm: Callable[..., Tensor] = torch._scaled_mm
no_torch_function: Any = _C._disabled_torch_function_impl


def peak(values: Tensor) -> float:
    """The largest finite magnitude. If all are finite, no copy is made."""
    if not values.numel():
        return 0.0
    least, most = (bound.item() for bound in values.detach().aminmax())
    if math.isfinite(least) and math.isfinite(most):
        return max(-least, most)
    return values.detach().nan_to_num(0, 0, 0).abs().max().item()


# Autograd's history, and its saved-tensor hooks


SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def nodes_behind(*outputs: Tensor, until: Callable[[Any], bool] = lambda node: False) -> set[Any]:
    """The nodes that a backward pass from `outputs` would run, before it comes to those for which `until` holds."""
    seen: set[Any] = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) not in seen and node is not None and not until(node):
            seen.add(node)
            pending += [successor for successor, _ in node.next_functions]
    return seen


def leaves_behind(*outputs: Tensor) -> list[Tensor]:
    """The tensors whose `grad` a backward pass from `outputs` would add to."""
    reached = [node.variable for node in nodes_behind(*outputs) if isinstance(node, _C._functions.AccumulateGrad)]
    return reached + [output for output in outputs if output.is_leaf]


@contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """Hide what happens inside from the caller's saved-tensor hooks."""
    stack = []
    while (hooks := saved_tensor_hooks()) is not None:
        stack.append(hooks)
        pop_saved_tensor_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            push_saved_tensor_hooks(*hooks)


def as_non_leaf(tensor: Tensor) -> Tensor:
    """Give a fresh tensor a history, in place, so that it requires grad and can still be written to."""
    with torch.enable_grad():
        return _Identity.apply(tensor, tensor.new_empty((), dtype=torch.float32).requires_grad_())


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is running, if any."""
    return None if (number := _C._current_graph_task_id()) < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` as the running backward pass ends. That raises whatever it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The pair that is in force."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


allows_saved_tensor_hooks: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
