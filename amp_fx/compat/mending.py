"""Makes Dynamo follow a model as eager mode runs it, or else break the graph. `patches` has the reason for each."""

import contextlib
import contextvars
import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import torch
from torch._dynamo import exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Frame
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch._dynamo.variables.base import VariableTracker as Variable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.misc import DebuggingVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, tracing_state_functions
from torch.fx.experimental.symbolic_shapes import DimDynamic

from amp_fx.compat import branches, graphs, guards, handlers, keys, libraries, modules, registries, sizes, switches
from amp_fx.compat.handlers import Handler
from amp_fx.compat.patches import Patch
from amp_fx.compat.state import State, clear_cache

Original = Callable[..., Any]

_TRUTH_TESTS = ("_IF_TRUE", "_IF_FALSE", "_OR_POP", "TO_BOOL", "UNARY_NOT")
_SPLIT = (torch.addcdiv, torch.full, torch._foreach_lerp_, torch._foreach_pow, getattr(math, "fma", None))
_EXACT_NUMPY_TYPES = ("float64", "int64", "bool")  # which compute as Python's own do
_INNER_COMPILE = "the model has a torch.compile of its own here"


class ScriptBreak(exc.Unsupported):
    """A graph break at TorchScript code."""


def break_graph(reason: str) -> NoReturn:
    """End the graph before the call that Dynamo is evaluating."""
    raise exc.Unsupported(reason)


@dataclass
class Tracing:
    """How one frame is traced, and what is found on the way."""

    is_whole: bool = True  # a graph break is an error
    is_call: bool = False  # the graph would be all of a call, which can be made again if it fails
    serves_all_data: bool = False  # so libraries are told that they are traced
    is_dynamic: bool | None = None  # whether sizes are symbolic. None makes them so once they have changed
    entered: object = None  # the module that the frame is already inside
    wanted: CodeType | None = None  # code that Dynamo must not pass over
    caught_at: list[traceback.FrameSummary] = field(default_factory=list)  # a kernel inside a `try` with an `except`
    failed_guards: list[str] = field(default_factory=list)  # those of the frame's earlier graphs
    context_values: dict[object, list[Variable]] = field(default_factory=dict)  # of context variables that are set

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Apply the patches."""
        with contextlib.ExitStack() as patches:
            for patch, substitute in self._substitutes().items():
                patches.enter_context(patch.applied(functools.partial(_around, substitute)))
            patches.enter_context(Patch.HANDLERS.applied(lambda found: staticmethod(self._handlers(found()).copy)))
            yield

    def _substitutes(self) -> dict[Patch, Original]:
        always: dict[Patch, Original] = {
            Patch.STEP: self._step,
            Patch.RUN: _with_keys_for_tracing,
            Patch.DYNAMIC_SIZES: self._choose_sizes,
            Patch.FAILED_GUARDS: self._note_failed_guards,
            Patch.CALL: self._call,
            Patch.VALUES: self._wrap,
            Patch.MODULES: self._wrap_module,
            Patch.WRAPPED_FUNCTION: self._call_wrapped,
            Patch.NUMPY_CALL: self._call_numpy,
            Patch.CONTEXT_VARIABLE: self._use_context_variable,
            Patch.SKIPPED_CODE: lambda check, code, *args, **kwargs: (
                code is not self.wanted and check(code, *args, **kwargs)
            ),
            Patch.CUSTOM_BACKWARD: _without_autocast,
            Patch.ENTER_AUTOCAST: _returning_self,
            Patch.OBJECT_RULES: _object_rules,
            Patch.RANDOM: _draw,
            Patch.LOGGER: _log_later,
            Patch.GENERATOR: _breaking(_GENERATOR),
            Patch.RETURNED_GENERATOR: _keep_generator,
            Patch.STREAM: _breaking("a graph cannot hold `with stream:`"),
            Patch.GROUPED_PRODUCT: _grouped_product,
            Patch.GUARD_TIMING: lambda *_: 0.0,
        }
        ignored = (Patch.MARKING_GUARD, Patch.FAKE_ERRORS, Patch.ADVICE, Patch.ADD_, Patch.ADDCMUL_, Patch.ADDCDIV_)
        numpy = {} if self.serves_all_data else {Patch.TO_NUMPY: _breaking(_NUMPY)}
        return always | dict.fromkeys(ignored, lambda *args, **kwargs: None) | numpy

    def _handlers(self, found: dict[object, Original]) -> dict[object, Original]:
        def is_tracing(function: TorchInGraphFunctionVariable, frame: Frame) -> Variable:
            if tracing_state_functions()[function.value] and not libraries.is_torch_or_ours(frame.f_code):
                return ConstantVariable.create(False)
            return found[function.value](function, frame)

        kept = {function: handler for function, handler in found.items() if function not in _SPLIT}
        if self.serves_all_data:
            return kept
        return kept | dict.fromkeys(tracing_state_functions(), is_tracing) | {torch.compile: _breaking(_INNER_COMPILE)}

    def _note_failed_guards(self, find: Original, *args: object, **kwargs: object) -> list[str]:
        self.failed_guards = find(*args, **kwargs)
        return self.failed_guards

    # Instructions

    def _step(self, step: Original, frame: Frame) -> bool:
        if frame.instruction_pointer is None:
            return step(frame)
        if frame.instruction_pointer == 0:
            self._start(frame)
        opname, last = frame.instructions[frame.instruction_pointer].opname, _last_node(frame)
        if opname == "CONTAINS_OP":
            registries.narrow_lookup(frame)
        is_test = opname.endswith(_TRUTH_TESTS)
        goes_on = self._test(step, frame) if is_test and not self.serves_all_data else step(frame)
        if not frame.output.should_exit and (node := _last_node(frame)) is not last:
            if is_test and node.target is torch._assert_async:
                node.meta[graphs.IS_ASSERT] = True
            elif node.op.startswith("call_") and graphs.tensors_of(node):
                self._note_kernel(frame)
        return goes_on

    def _start(self, frame: Frame) -> None:
        if frame.parent is None:
            self.context_values.clear()
            expected = switches.current()
            guards.require(frame.output, lambda: switches.current() == expected, (), "global hooks and backend flags")
        elif frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            break_graph("a coroutine must run only when it is awaited")
        elif frame.f_code.co_argcount and not self.serves_all_data:
            owner = frame.symbolic_locals.get(frame.f_code.co_varnames[0])
            value = _behind(owner) if owner is not None and owner.is_realized() else None
            if _is_compiled(inspect.getattr_static(type(value), frame.f_code.co_name, None)):
                break_graph(_INNER_COMPILE)

    def _test(self, step: Original, frame: Frame) -> bool:
        """Let Dynamo see a constant, in place of a condition that `branches` can decide."""
        tested, depth = frame.stack[-1].realize(), len(frame.stack)
        is_unknown = type(tested) is TensorVariable or (
            isinstance(tested, SymNodeVariable) and not sizes.is_known(tested.sym_num)
        )
        following = frame.instructions[frame.instruction_pointer :][:3]
        if not is_unknown or any(
            each.opname == "LOAD_ASSERTION_ERROR" or each.argval is AssertionError for each in following
        ):
            return step(frame)
        if (outcome := branches.decide(frame.output, tested.as_proxy().node)) is None:
            return step(frame)
        frame.stack[-1] = ConstantVariable.create(outcome)
        goes_on = step(frame)
        if following[0].opname.endswith("_OR_POP") and len(frame.stack) == depth:
            frame.stack[-1] = tested  # `and` and `or` give their operand
        return goes_on

    def _note_kernel(self, frame: Frame) -> None:
        handler = handlers.around(frame)
        if handler and not self.is_call:
            break_graph(IN_TRY)
        if handler is Handler.CATCHES and not self.caught_at:
            self.caught_at = torch._guards.TracingContext.extract_stack()

    # Calls

    def _call(self, call: Original, frame: Frame, function: Variable, args: list[Variable], kwargs: object) -> None:
        value = _behind(function)
        if value is torch.cuda.is_current_stream_capturing or value is _XPU_IS_RECORDING:
            answer = switches.is_recording()
            guards.require(frame.output, lambda: switches.is_recording() == answer, (), "CUDA graph recording")
            return frame.push(ConstantVariable.create(answer))
        if value is torch._dynamo.mark_static_address and isinstance(args[0], TensorVariable):
            frame.output.create_proxy("call_function", graphs.mark_static, (args[0].as_proxy(),), {})
            return frame.push(ConstantVariable.create(None))
        try:
            return call(frame, function, args, kwargs)
        except AssertionError as error:
            if value is not graphs.ASSERT:
                raise
            raise exc.TorchRuntimeError(str(error)) from None  # the model's own, and no fault of Dynamo's
        except exc.TorchRuntimeError:
            if self.is_whole:
                raise
        break_graph("it does not run on fake tensors")  # the real call will tell

    def _call_wrapped(self, call: Original, function: Any, *args: object, **kwargs: object) -> object:
        if isinstance(function.wrapper_obj, getattr(torch.jit, "ScriptFunction", ())) and State.current().enabled:
            raise ScriptBreak(f"{getattr(function.wrapper_obj, 'name', 'it')} is a TorchScript function")
        if _is_compiled(function.wrapper_obj) and not self.serves_all_data:
            break_graph(_INNER_COMPILE)
        return call(function, *args, **kwargs)

    def _call_numpy(
        self, call: Original, function: Any, frame: Frame, args: list[Variable], kwargs: dict[str, Variable]
    ) -> Variable:
        is_pure = isinstance(function.value, sys.modules["numpy"].ufunc) or function.value.__module__ == "numpy"
        if is_pure and not kwargs and all(map(_is_numbers, args)):
            value = function.value(*map(_numbers, args))
            if type(value).__name__ in _EXACT_NUMPY_TYPES and type(value).__module__ == "numpy":
                return ConstantVariable.create(value.item())
        return call(function, frame, args, kwargs) if self.serves_all_data else break_graph(_NUMPY)

    def _use_context_variable(
        self, call: Original, variable: Any, frame: Frame, name: str, args: list[Variable], kwargs: object
    ) -> Variable:
        """One that is set and reset again inside one graph never has to be set at all."""
        real = _behind(variable)
        if isinstance(real, contextvars.ContextVar) and self.is_whole:
            values = self.context_values.setdefault(real, [])
            if name == "set":
                values.append(args[0])
                return ConstantVariable.create(_TOKEN)
            if name == "get" and values:
                return values[-1]
            if name == "reset" and values:
                values.pop()
                return ConstantVariable.create(None)
        try:
            return call(variable, frame, name, args, kwargs)
        except exc.Unsupported:  # some versions cannot read one
            if not (isinstance(real, contextvars.ContextVar) and name == "get" and variable.source and not args):
                raise
        return Variable.build(frame, real.get(), CallFunctionNoArgsSource(AttrSource(variable.source, "get")))

    # Values

    def _choose_sizes(self, choose: Original, *args: object, **kwargs: object) -> object:
        if not self.is_dynamic:
            return choose(*args, **kwargs)
        with torch._dynamo.config.patch(assume_static_by_default=False):
            chosen = choose(*args, **kwargs)
        # Two sizes that happen to be equal would share a symbol.
        chosen.dynamic_sizes[:] = [
            DimDynamic.DYNAMIC if each is DimDynamic.DUCK else each for each in chosen.dynamic_sizes
        ]
        return chosen

    def _wrap(self, wrap: Original, builder: VariableBuilder, value: Any) -> Variable:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic) and type(value).__name__ in _EXACT_NUMPY_TYPES:
            builder.install_guards(
                GuardBuilder.EQUALS_MATCH if type(value).__name__ != "bool" else GuardBuilder.ID_MATCH
            )
            return ConstantVariable.create(value.item())
        if numpy and isinstance(value, numpy.generic | numpy.ndarray) and not self.serves_all_data:
            break_graph(_NUMPY)
        return wrap(builder, value)

    def _wrap_module(self, wrap: Original, builder: VariableBuilder, module: torch.nn.Module) -> Variable:
        if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            raise ScriptBreak(f"{getattr(module, 'original_name', 'it')} is a TorchScript module")
        own = vars(module)
        is_compiled = any(_is_compiled(own.get(name)) for name in ("forward", modules.CALL_OVERRIDE))
        if is_compiled and module is not self.entered and not self.serves_all_data:
            break_graph(_INNER_COMPILE)
        if graphs.has_own_graph(module):  # `recompile()` changes its class, which no guard watches
            install_guard(AttrSource(builder.source, "code").make_guard(GuardBuilder.EQUALS_MATCH))
        return wrap(builder, module)


IN_TRY = "a graph would skip the `except`, `finally` or `__exit__` around this call, if it raised"
_NUMPY = "Dynamo would compute NumPy's values with PyTorch, under other rules"
_GENERATOR = "a generator outlives the graph, and must run only when it is resumed"
_TOKEN = "the token of a context variable"
_XPU_IS_RECORDING = getattr(torch.xpu, "is_current_stream_capturing", object())


def _around(substitute: Original, original: Original) -> Original:
    return lambda *args, **kwargs: substitute(original, *args, **kwargs)


def _breaking(reason: str) -> Original:
    return lambda *args, **kwargs: break_graph(reason)


def _behind(variable: Variable) -> object:
    """The real object that a variable of Dynamo's stands for, if it holds one."""
    fields = vars(variable.realize())
    return next((fields[name] for name in ("fn", "cv_obj", "value") if name in fields), None)


def _last_node(frame: Frame) -> torch.fx.Node:
    return frame.output.graph._root.prev


def _is_compiled(function: object) -> bool:
    return inspect.isfunction(function) and "get_compiler_config" in vars(function)


def _is_numbers(value: Variable) -> bool:
    items = vars(value.realize()).get("items")
    if isinstance(items, list):
        return all(map(_is_numbers, items))
    return value.is_python_constant() or (isinstance(value, SymNodeVariable) and sizes.is_known(value.sym_num))


def _numbers(value: Any) -> object:
    if isinstance(vars(value.realize()).get("items"), list):
        return list(map(_numbers, value.items))
    return value.evaluate_expr() if isinstance(value, SymNodeVariable) else value.as_python_constant()


def _with_keys_for_tracing(run: Original, frame: Frame) -> None:
    with keys.for_tracing():
        run(frame)


def _without_autocast(trace_backward: Original, *args: object, **kwargs: object) -> object:
    with State.current().off().installed():
        return trace_backward(*args, **kwargs)


def _returning_self(enter: Original, region: Variable, *args: object) -> Variable:
    enter(region, *args)
    return region


@functools.cache
def _object_rules(rules: Original) -> dict[object, object]:
    return rules() | {clear_cache: TorchInGraphFunctionVariable}


def _keep_generator(unpack: Original, frame: Frame) -> None:
    if frame.stack and isinstance(frame.stack[-1], LocalGeneratorObjectVariable):
        break_graph(_GENERATOR)


def _grouped_product(fake_kernel: Original, left: torch.Tensor, right: torch.Tensor, **named: Any) -> torch.Tensor:
    if not left.dtype == right.dtype == torch.float32:
        return fake_kernel(left, right, **named)
    return torch._meta_registrations._create_grouped_mm_output_tensor(left, right, named["offs"], named["out_dtype"])


def _draw(call: Original, generator: Variable, frame: Frame, name: str, *args: object) -> NoReturn:
    break_graph(f"Dynamo would fix the result of random.{name}")


def _log_later(
    call: Original, logger: Any, frame: Frame, name: str, args: list[Variable], kwargs: dict[str, Variable]
) -> Variable:
    is_record = name.startswith(("debug", "info", "warning", "error"))
    if not (is_record and logger.source and not kwargs and all(each.is_python_constant() for each in args)):
        return call(logger, frame, name, args, kwargs)
    method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
    frame.output.root_tx.debug_locals.append((method, list(args)))
    return ConstantVariable.create(None)
