"""A model with its settings: every route that a call can take."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from amp_fx.capture import exporting
from amp_fx.capture.captured import Break, Captured, Lowered
from amp_fx.compat import dispatcher, exports, graphs, modules, tensors
from amp_fx.compat.state import State
from amp_fx.policy.settings import Settings
from amp_fx.runtime import context, eager, flat_graphs, module_regions, recomputation
from amp_fx.runtime.context import Call, WeightCasts
from amp_fx.runtime.overlay import Overlay
from amp_fx.runtime.weights import FrozenWeights
from amp_fx.support import copies, results
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError

if TYPE_CHECKING:
    from amp_fx.capture.capturer import Capturer


class Program:
    """Calls `model`, or its `method`, in mixed precision."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        method: str | None = None,
        example: Batch | None = None,
        snapshot: FrozenWeights | None = None,
    ) -> None:
        self.model, self.settings, self.method = model, settings, method
        self.example, self.snapshot = example, snapshot
        self.exported: Lowered | None = None
        self.uniform_dtypes = False  # whether an export must give each operator one dtype
        self.traced_dtypes: list[torch.dtype] | None = None  # for keep_io_types, where no capture can find them
        self.compiler: Any = None  # from `mixed.compile()`
        self.captures = True  # False runs every call eagerly, for trials that are made only once
        rules = module_regions.select(settings.rulebook.policy, model)
        paths = dict(model.named_modules(remove_duplicate=False))
        self._module_rules = {path: rule for path, rule in rules.items() if path in paths}
        self._flat_forward, self._origins = flat_graphs.forward_with_regions(model, rules, settings.device)
        self._is_native = settings.rulebook.is_native
        # A function may call any module. Eager mode takes the fused path on the CPU, but not under CUDA autocast.
        attends = any(isinstance(each, nn.MultiheadAttention) for each in model.modules())
        self._avoids_fast_path = attends or next(model.parameters(), None) is None
        self._uses_onednn = bool(torch.backends.mkldnn.enabled)
        self._capturers: dict[Any, Capturer] = {}
        self._fp32_dtypes: dict[Any, list[torch.dtype] | None] = {}
        self._lock = threading.RLock()
        self._running = 0
        eager.watch(settings.rulebook)

    def variant(self, **changes: Any) -> "Program":
        """A program that has captured nothing, with other arguments."""
        own = {name: getattr(self, name) for name in ("model", "settings", "method", "example", "snapshot")}
        return Program(**own | changes)

    def for_copy(self, model: nn.Module) -> "Program":
        """The same program for a copy of the model."""
        return self.variant(model=model, snapshot=self.snapshot and self.snapshot.for_copy(model))

    @property
    def target(self) -> Callable[..., Any]:
        """What a call calls."""
        return getattr(self.model, self.method) if self.method else (self._flat_forward or self.model)

    @property
    def forward(self) -> Callable[..., Any]:
        """The function whose signature a call has."""
        return getattr(self.model, self.method or "forward")

    @property
    def graphs(self) -> list[Captured]:
        """Every graph captured so far."""
        return [each for capturer in list(self._capturers.values()) for each in capturer.graphs]

    @property
    def breaks(self) -> list[Break]:
        """Every graph break met so far."""
        return list(dict.fromkeys(each for capturer in list(self._capturers.values()) for each in capturer.breaks))

    @dispatcher.untraced
    def call(self, batch: Batch, compiler: Any = None) -> Any:
        """The result of one call. `compiler` is that of a `torch.compile` around it."""
        if (tracer := exports.tracer()) is not None:
            result = self._export(tracer, batch)
        elif graphs.traced_below_autocast() or tensors.in_func_transform():
            result = self.call_eagerly(batch, requires_grad=False)
        elif not self.captures:
            result = self.call_eagerly(batch)
        else:
            if self.example is None:
                self._remember(batch)
            with self.running(batch):
                folds = self.snapshot.folds if self.snapshot else None
                result = self._capturer(compiler or self.compiler).run(self.model, "", self.target, batch, folds)
            self._settle()
        return self._with_io_types(result, batch) if self.settings.keep_io_types else result

    def call_eagerly(self, batch: Batch, requires_grad: bool = True) -> Any:
        """The same result with no graph, where a tracer or a `torch.func` transform needs to see each operator."""
        with self.running(batch, requires_grad=requires_grad):
            return self.target(*batch.args, **batch.kwargs)

    @dispatcher.untraced
    def call_method(self, method: Callable[..., Any], batch: Batch, is_edited: bool = False) -> Any:
        """Run a method such as `generate` as Python, and each module that it calls as graphs."""
        with self.running(batch) as call, contextlib.ExitStack() as overlays:
            call.in_method = True
            folds = self.snapshot.folds if self.snapshot else {}
            call.route = _refuse_edited if is_edited else functools.partial(self._route, folds)
            call.routed = {id(module): path for path, module in self.model.named_modules()}
            for module in self.model.modules() if self.captures else ():
                overlays.enter_context(_routing(module))
            result = method(*batch.args, **batch.kwargs)
        self._settle()
        return results.with_dtypes(result, None) if self.settings.keep_io_types else result

    def _route(self, folds: dict[Any, Any], module: nn.Module, path: str, batch: Batch) -> Any:
        # An overridden __call__ has already run, and would run twice.
        target = module if type(module).__call__ is nn.Module.__call__ else modules.hooked_forward(module)
        return self._capturer(self.compiler, in_method=True).run(self.model, path, target, batch, folds)

    @dispatcher.untraced
    def preview(self, batch: Batch) -> Any:
        """The graph for this call, or why there is no single one. Nothing is run."""
        with copies.same_randomness(), self.running(batch, previewing=True):
            return self._capturer(None).preview(self.model, self.target, batch)

    def run_on_copy(self, batch: Batch) -> "Program":
        """Make the call for real, on a copy of everything. Returns the copy."""
        twin = self.for_copy(copies.copy_model(self.model))
        with (
            copies.same_randomness(),
            tensors.no_saved_tensor_hooks(),
            self.settings.state(previewing=True).installed(),
        ):
            twin.call(batch.deep_copy())
        return twin

    @contextlib.contextmanager
    def running(
        self, batch: Batch, *, previewing: bool = False, requires_grad: bool = True, stand_ins: bool = True
    ) -> Iterator[Call]:
        """The state, the policy and the overrides of one call."""
        caller, frozen = State.current(), self.snapshot if stand_ins else None
        with contextlib.ExitStack() as stack:
            if frozen is not None:
                if torch.is_grad_enabled() and not any(each.requires_grad for each in batch.tensors()):
                    stack.enter_context(torch.no_grad())
                if not frozen.settled:
                    stack.enter_context(self._counted())
                stack.enter_context(frozen.overlay(requires_grad and not torch.is_grad_enabled()))
            call = self._enter_policy(stack, frozen or WeightCasts())
            with context.running(call, self.settings.state(caller, previewing=previewing), caller):
                yield call

    @contextlib.contextmanager
    def _resumed(self) -> Iterator[Call]:
        with contextlib.ExitStack() as stack:
            call = self._enter_policy(stack, WeightCasts())
            with context.running(call, State.current()):
                yield call

    def _enter_policy(self, stack: contextlib.ExitStack, casts: WeightCasts) -> Call:
        call = Call(self.settings.rulebook, casts=casts, origins=self._origins)
        overlays = [Overlay.shared(*modules.FAST_PATH_SWITCH, lambda _: False)] if self._avoids_fast_path else []
        if not self._is_native and torch.is_grad_enabled():
            call.resume = self._resumed
            overlays += recomputation.overlays()
        for path, rule in self._module_rules.items():
            module = _submodule(self.model, path)
            call.module_rules[id(module)] = rule
            overlays += module_regions.overlays(module, rule)
        for overlay in overlays:
            stack.enter_context(overlay)
        return call

    def fp32_dtypes(self, batch: Batch) -> list[torch.dtype] | None:
        """The dtypes of what the model returns with casting off, if a capture can tell."""
        plain = Settings(self.settings.rulebook, self.settings.dtype, enabled=False)
        with self.snapshot.overlay(False) if self.snapshot else contextlib.nullcontext():
            found = self.variant(settings=plain, snapshot=None).preview(batch)
        return found.layout.result_dtypes if isinstance(found, Captured) else None

    def _with_io_types(self, result: Any, batch: Batch) -> Any:
        key = (tuple(results.dtypes(result)), tuple(each.dtype for each in batch.tensors()))
        is_traced = exports.tracer() or graphs.traced_below_autocast() or tensors.in_func_transform()
        if key not in self._fp32_dtypes and not is_traced:
            self._fp32_dtypes[key] = self.fp32_dtypes(batch)
        return results.with_dtypes(result, self._fp32_dtypes.get(key, self.traced_dtypes))

    def _export(self, tracer: Any, batch: Batch) -> Any:
        uniform = self.uniform_dtypes or torch.onnx.is_in_onnx_export()
        kernels = exports.onednn(self._uses_onednn and not uniform)  # ONNX has none of its operators
        with self.running(batch, previewing=True, stand_ins=False) as call, kernels:
            call.exporting = True
            run = functools.partial(self.target, *batch.args, **batch.kwargs)
            result, self.exported = exporting.trace(tracer, run, self.settings.rulebook, self.snapshot, uniform)
        return result

    def _capturer(self, compiler: Any, in_method: bool = False) -> "Capturer":
        key = (compiler, in_method)
        if key not in self._capturers:
            from amp_fx.capture.capturer import Capturer  # loads Dynamo

            self._capturers.setdefault(key, Capturer(self.settings, compiler))
        return self._capturers[key]

    def _remember(self, batch: Batch) -> None:
        """The first call serves as the example, unless it holds objects that may be large or may change."""
        leaves = tensors.tree_leaves((batch.args, batch.kwargs))
        if all(isinstance(each, Tensor | bool | int | float | str | None) for each in leaves):
            with tensors.no_saved_tensor_hooks():
                self.example = batch.copy()

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        with self._lock:
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1

    def _settle(self) -> None:
        """A module that was frozen without examples learns from its first call what it can drop."""
        if self.snapshot is not None and not self.snapshot.settled and self.graphs:
            with self._lock:
                if not self._running and not self.snapshot.settled and not self.breaks:
                    self.snapshot.settle(narrow=True, copy=False)


def _routing(module: nn.Module) -> Overlay:
    return Overlay.shared(vars(module), modules.CALL_OVERRIDE, lambda _: functools.partial(_routed, module))


@functools.partial(dispatcher.untraced, callees=False)
def _routed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the call of each of the model's modules while one of its methods runs."""
    if not torch.compiler.is_dynamo_compiling() and (path := _path_to_route(module)) is not None:
        return context.current().route(module, path, Batch(args, kwargs))  # type: ignore[union-attr, misc]
    return modules.hooked_forward(module)(*args, **kwargs)


@dispatcher.untraced
def _path_to_route(module: nn.Module) -> str | None:
    call = context.current()
    return call.routed.get(id(module)) if call is not None and call.driver is None else None


def _refuse_edited(module: nn.Module, path: str, batch: Batch) -> None:
    raise AmpFxError("This module's graph was edited, and its other methods would not run the edit. Call it directly.")


def _submodule(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise AmpFxError(f"The policy overrides {path!r}, which the model no longer has. Transform it again.") from None


def argument_names(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be passed by position."""
    signature = modules.signature_of(function)
    parameters = signature.parameters.values() if signature else ()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
