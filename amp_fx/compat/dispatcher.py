"""PyTorch's dispatcher: what it knows about operators, and a place in it to intercept them.

Autocast works because its dispatch key sits above autograd, where it also sees the calls that a
composite operator makes. We take spare keys above autocast's, which do nothing until a thread includes them:

1. `EVERY_RULE` has a kernel for each operator with a rule. It serves tracers, and tables other than autocast's own.
2. `OVERRIDES` has one only for the operators that overrides name, so that all others run at autocast's speed.
3. `ASIDE` has those that draw random numbers, and the kernel by which `cached_cast` reads autocast's cache.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import torch

from amp_fx.compat import locks

Op: TypeAlias = torch._ops.OpOverload
OpPacket: TypeAlias = torch._ops.OpOverloadPacket
HigherOrderOp: TypeAlias = torch._ops.HigherOrderOperator
Keys: TypeAlias = torch._C.DispatchKeySet
Kernel: TypeAlias = Callable[[Op, Keys, tuple[Any, ...], dict[str, Any]], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
EVERY_RULE, OVERRIDES, ASIDE = "DeferredInit", "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
_key = functools.cache(_C._dispatch_key_parse)
_NAMED_DEVICES = ("cpu", "cuda", "xpu", "mps", "mtia", "maia", "xla", "ipu", "hpu")
_AUTOCAST_KEY_NAMES = {device: f"Autocast{device.upper()}" for device in _NAMED_DEVICES} | {
    "privateuseone": "AutocastPrivateUse1"
}


def key_set(keys: Iterable[object]) -> Keys:
    """These dispatch keys, as one set."""
    return functools.reduce(Keys.__or__, map(Keys, keys))  # type: ignore[arg-type]


_AUTOCAST_KEYS = key_set(map(_key, _AUTOCAST_KEY_NAMES.values()))
_is_included, _set_included = _C._dispatch_tls_is_dispatch_key_included, _C._dispatch_tls_set_dispatch_key_included
_is_excluded, _set_excluded = _C._dispatch_tls_is_dispatch_key_excluded, _C._dispatch_tls_set_dispatch_key_excluded
_SPARE_KEYS = key_set(map(_key, (EVERY_RULE, OVERRIDES)))
CASTING_KEYS = _AUTOCAST_KEYS | _SPARE_KEYS

_frames = _C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
_SKIP_ALL = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)

_libraries: dict[tuple[str, str], torch.library.Library] = {}  # by key and namespace
_lent_fallbacks: "weakref.WeakValueDictionary[str, torch.library.Library]" = weakref.WeakValueDictionary()
_intercepted: set[tuple[str, str]] = set()
_asking = threading.local()


def custom_backend() -> str:
    """The name under which the PrivateUse1 backend goes."""
    return _C._get_privateuse1_backend_name()


def autocast_devices() -> tuple[str, ...]:
    """Every device type that has an autocast state."""
    return (*_NAMED_DEVICES, custom_backend())


def _autocast_key_name(device: str) -> str:
    return _AUTOCAST_KEY_NAMES.get(device, "AutocastPrivateUse1")


def schema(op: Op) -> torch.FunctionSchema:
    """The signature of `op`."""
    return op._schema


@functools.cache
def argument_names(op: Op) -> tuple[str, ...]:
    """The names of the arguments of `op`."""
    return tuple(argument.name for argument in op._schema.arguments)


def packet_name(op: Op) -> str:
    """`aten.mm` for every overload of that operator."""
    return op._schema.name.replace("::", ".")


def all_op_names() -> list[str]:
    """Every overload that the dispatcher has, as `aten::mm` or `aten::mm.out`."""
    return _C._dispatch_get_all_op_names()


@functools.cache
def with_generator() -> dict[str, Op]:
    """For each overload that draws random numbers, by name, the one that does the same from a given generator."""
    schemas = (found for found in _C._jit_get_all_schemas() if "Generator" in str(found))
    packets = {found.name.replace("::", ".") for found in schemas if found.name.startswith("aten::")}

    def others(op: Op) -> list[str]:
        return [f"{found.type} {found.name}" for found in op._schema.arguments if found.name != "generator"]

    return {
        op.name(): taking
        for siblings in map(overloads, packets)
        for op, taking in itertools.product(siblings, siblings)
        if "generator" in argument_names(taking) and others(op) == others(taking)
    }


def autocast_op_names(device: str) -> list[str]:
    """The overloads that have an autocast kernel for `device`."""
    return _C._dispatch_get_registrations_for_dispatch_key(_autocast_key_name(device))


def find_op(name: str) -> Op | OpPacket | None:
    """The packet `aten.mm`, or the overload `aten.mm.default`, if this PyTorch has it."""
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, Op | OpPacket) else None


def behind_custom_op(target: Any) -> Op | None:
    """The operator, if `target` is what `torch.library.custom_op` returns."""
    return getattr(target, "_opoverload", None)


def overloads(name: str) -> list[Op]:
    """The overloads that a packet's or an overload's name covers, without those of TorchScript alone."""
    found = find_op(name)
    if isinstance(found, OpPacket):
        return [op for overload in found.overloads() for op in overloads(f"{name}.{overload}")]
    return [found] if found is not None and _C._dispatch_has_kernel(found.name()) else []


def has_autocast_kernel(op: Op, device: str) -> bool:
    """Whether eager autocast does anything of its own for `op`."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), _autocast_key_name(device))


def has_python_autocast_kernel(op: Op, device: str) -> bool:
    """Whether that kernel is written in Python, from where autocast's cache is out of reach."""
    key = _autocast_key_name(device)
    registrations = _C._dispatch_dump(op.name()).splitlines()
    return any(line.startswith(f"{key}:") and "[ boxed ]" in line for line in registrations)


def is_composite(op: Op) -> bool:
    """Whether `op` is only a sequence of other operators, which tracing can see."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def call_composite(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the body of a composite operator, and so open it by one level."""
    with _C.DisableTorchFunction():
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_kernel(op: Op, like: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that `op` has for the device of `like`, past any dispatch mode."""
    return op.redispatch(Keys(_key(_C._dispatch_key_for_device(like.device.type))), *args, **kwargs)


def intercept(key: str, names: Iterable[str], kernel: Kernel) -> None:
    """Send the overloads with these dispatcher names to `kernel`, in the threads that include `key`."""
    with locks.registering:
        if (key, "_") not in _libraries:
            _libraries[key, "_"] = torch.library.Library("_", "IMPL")
            _libraries[key, "_"].fallback(torch.library.fallthrough_kernel, key)
            torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_key(key))
            for higher_order in torch._ops._higher_order_ops.values():
                higher_order.fallthrough(_key(key))
        for name in (name for name in names if (key, name) not in _intercepted):
            namespace, _, local = name.partition("::")
            if (key, namespace) not in _libraries:
                _libraries[key, namespace] = torch.library.Library(namespace, "IMPL")
            _libraries[key, namespace].impl(local, _boxed(key, name, kernel), key, with_keyset=True)
            _intercepted.add((key, name))


def cached_cast(weight: torch.Tensor) -> torch.Tensor:
    """The cast of `weight` that autocast's cache has, which is made if need be.

    The cache has no API. So autocast's kernel for `prelu` casts the weight, and ours then returns what it is given.
    """
    if (ASIDE, "aten::prelu") not in _intercepted:
        intercept(ASIDE, ["aten::prelu"], _echo)
    autocast = Keys(_key(_autocast_key_name(weight.device.type)))
    _asking.is_for_cast = True
    try:
        with _C._IncludeDispatchKeyGuard(_key(ASIDE)), without_interception():
            return torch.ops.aten.prelu.default.redispatch(autocast, weight, weight)
    finally:
        _asking.is_for_cast = False


def _echo(op: Op, keys: Keys, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if getattr(_asking, "is_for_cast", False) else op.redispatch(keys, *args, **kwargs)


@contextlib.contextmanager
def autocast_allowed(device: str) -> Iterator[None]:
    """Let operators through on a backend that has not set autocast up, where they would all raise.

    The fallback ends with the last such block, since the backend may yet be imported, and bring its own.
    """
    key = _autocast_key_name(device)
    with locks.registering:
        lent = _lent_fallbacks.get(key)
        if torch.amp.is_autocast_available(device) and not _C._dispatch_has_backend_fallback(_key(key)):
            lent = _lent_fallbacks[key] = torch.library.Library("_", "IMPL")
            lent.fallback(torch.library.fallthrough_kernel, key)
    try:
        yield
    finally:
        lent = None  # a library takes its kernels back as it dies


def _boxed(key: str, name: str, kernel: Kernel) -> Callable[..., Any]:
    path = name.replace("::", ".") + ("" if "." in name else ".default")
    # A custom operator can be defined anew, so it is looked up at each call.
    find: Any = functools.cache(find_op) if name.startswith("aten::") else find_op
    below = _C._dispatch_keyset_full_after(_key(key)) | Keys(_C.DispatchKey.PythonDispatcher)

    @untraced
    def boxed(keys: Keys, /, *args: Any, **kwargs: Any) -> Any:
        if key == OVERRIDES and keys.has(_key(EVERY_RULE)):  # whose kernel does the same
            with _C._ExcludeDispatchKeyGuard(Keys(_key(key))):
                return find(path)(*args, **kwargs)
        return kernel(find(path), keys & below, args, kwargs)

    return boxed


def set_intercepting(key: str, enabled: bool) -> bool:
    """Say whether this thread's operators reach the kernels on `key`. Returns whether they did."""
    before = _is_included(_key(key))
    if before != enabled:
        _set_included(_key(key), enabled)
    return before


def set_bypassing(enabled: bool) -> bool:
    """Say whether they pass our kernels by even so, as they do inside a graph. Returns whether they did."""
    before = _is_excluded(_key(EVERY_RULE))
    if before != enabled:
        _set_excluded(_key(EVERY_RULE), enabled)
        _set_excluded(_key(OVERRIDES), enabled)
    return before


def autocasting_devices() -> frozenset[str]:
    """The devices for which autocast is on in this thread."""
    return _devices_in(_C._dispatch_tls_local_exclude_set().raw_repr())


@functools.cache
def _devices_in(keys: int) -> frozenset[str]:
    """Asking for each device takes ten times as long as reading the keys that say it."""
    return frozenset(filter(torch.is_autocast_enabled, autocast_devices()))


def without_casting() -> AbstractContextManager[object]:
    """Switch off autocast, for every device, and interception."""
    return _C._ExcludeDispatchKeyGuard(CASTING_KEYS)


def without_interception() -> AbstractContextManager[object]:
    """Leave operators to autocast alone."""
    return _C._ExcludeDispatchKeyGuard(_SPARE_KEYS)


def pass_on(op: Op, keys: Keys, args: tuple[Any, ...], kwargs: dict[str, Any], *, autocast: bool) -> Any:
    """Continue an intercepted call, with or without the operator's own autocast kernel."""
    if _C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        # The 2 of `x * 2` arrives as a number, which only a fresh call wraps in a tensor again.
        with without_interception() if autocast else without_casting():
            return op(*args, **kwargs)
    return op.redispatch(keys if autocast else keys - _AUTOCAST_KEYS, *args, **kwargs)


@functools.cache
def casts_right_to_left() -> bool:
    """The order in which autocast casts arguments, which is up to the C++ compiler that built PyTorch."""

    def measure() -> None:
        left, right = (torch.zeros(0, 0, device="cpu", dtype=torch.float32).requires_grad_() for _ in "lr")
        with torch.autocast("cpu"):
            product: Any = torch.mm(left, right)
        numbers.extend(cast._sequence_nr() for cast, _ in product.grad_fn.next_functions)

    numbers: list[int] = []
    thread = threading.Thread(target=measure)  # a new thread has none of the caller's modes
    thread.start()
    thread.join()
    return numbers[0] > numbers[1]


def untraced(function: Function, *, callees: bool = True) -> Function:
    """Keep Dynamo from compiling `function` when it runs, and by default all that it calls."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_ALL if callees else _SKIP)
    return function


# The keys of a thread, on which Dynamo's guard of each tensor depends


_AUTOGRAD = tuple(
    getattr(_C.DispatchKey, name)
    for name in ("ADInplaceOrView", "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
)
_AUTOGRAD_KEYS = key_set(_AUTOGRAD)
_excluded, _included = _C._dispatch_tls_local_exclude_set, _C._dispatch_tls_local_include_set


forced_keys: Callable[..., contextlib.AbstractContextManager[object]] = _C._ForceDispatchKeyGuard


def thread_keys() -> tuple[Keys, Keys]:
    """The keys that this thread includes, and those that it excludes."""
    return _included(), _excluded()


def thread_mode() -> tuple[bool, int, int]:
    """This thread's grad mode and its keys, as numbers. Those tell of any tracer, transform or autocast in force."""
    return torch.is_grad_enabled(), _included().raw_repr(), _excluded().raw_repr()


def for_guards() -> contextlib.AbstractContextManager[object]:
    """The block in which the guards of a whole graph are made and checked."""
    return contextlib.nullcontext() if torch.is_grad_enabled() else AutogradHidden()


class AutogradHidden:
    """Makes `no_grad` and `inference_mode`, and the tensors of both, look alike, so that one graph serves them."""

    __slots__ = ("_excluded", "_guard", "_included")

    def __enter__(self) -> None:
        self._included, self._excluded = _included(), _excluded()
        self._guard = _C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS)
        self._guard.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._guard.__exit__(*exception)

    def caller_keys_restored(self, *, casting: bool) -> contextlib.AbstractContextManager[object]:
        """The caller's own keys, for code that really runs."""
        excluded = self._excluded if casting else self._excluded | CASTING_KEYS
        return forced_keys(self._included, excluded)


@contextlib.contextmanager
def for_tracing() -> Iterator[None]:
    """A tracer's operators reach the policy and autograd, whatever the guards are to see afterwards."""
    hidden = [] if torch.is_inference_mode_enabled() else list(filter(_excluded().has, _AUTOGRAD))
    for key in hidden:
        _C._dispatch_tls_set_dispatch_key_excluded(key, False)
    before = set_intercepting(EVERY_RULE, True)
    try:
        yield
    finally:
        set_intercepting(EVERY_RULE, before)
        for key in hidden:
            _C._dispatch_tls_set_dispatch_key_excluded(key, True)
