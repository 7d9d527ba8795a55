"""Makes Dynamo follow a model as eager mode runs it, or else break the graph. Each patch's docstring says why."""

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
from torch import Tensor
from torch._dynamo import exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch._dynamo.variables.base import VariableTracker as Variable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.misc import DebuggingVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, tracing_state_functions
from torch.fx.experimental.symbolic_shapes import DimDynamic

from amp_fx.capture.dynamo import branches, guards, handlers
from amp_fx.capture.dynamo.handlers import Handling
from amp_fx.compat import dispatcher, graphs, modules, patching, sizes, switches
from amp_fx.compat.patching import Patch, patch
from amp_fx.compat.state import State, clear_cache
from amp_fx.runtime.weights import TRACED_AS, StandIn
from amp_fx.support import source

Original = Callable[..., Any]

IN_TRY = "a graph would skip the `except`, `finally` or `__exit__` around this call, if it raised"
_NUMPY = "Dynamo would compute NumPy's values with PyTorch, under other rules"
_GENERATOR = "a generator outlives the graph, and must run only when it is resumed"
_INNER_COMPILE = "the model has a torch.compile of its own here"
_TOKEN = "the token of a context variable"

_VARIABLES, _FRAMES = "torch._dynamo.variables", "torch._dynamo.symbolic_convert"
_TRUTH_TESTS = ("_IF_TRUE", "_IF_FALSE", "_OR_POP", "TO_BOOL", "UNARY_NOT")
_SPLIT = (torch.addcdiv, torch.full, torch._foreach_lerp_, torch._foreach_pow, getattr(math, "fma", None))
_EXACT_NUMPY_TYPES = ("float64", "int64", "bool")  # which compute as Python's own do
_XPU_IS_RECORDING = getattr(torch.xpu, "is_current_stream_capturing", object())

_patches: list[Patch] = []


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
    reports_is_compiling: bool = False  # libraries see `is_compiling()` as True, so one graph serves all data
    is_dynamic: bool | None = None  # whether sizes are symbolic. None makes them so once they have changed
    entered: object = None  # the module that the frame is already inside
    wanted: CodeType | None = None  # code that Dynamo must not pass over
    caught_at: list[traceback.FrameSummary] = field(default_factory=list)  # a kernel inside a `try` with an `except`
    failed_guards: list[str] = field(default_factory=list)  # those of the frame's earlier graphs
    context_values: dict[object, list[Variable]] = field(default_factory=dict)  # of context variables that are set
    frozen_weights: dict[int, Tensor] = field(default_factory=dict)  # by the id of what Dynamo takes them for

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Apply every patch of this file."""
        with contextlib.ExitStack() as applied:
            for found in (*_patches, _handlers):
                applied.enter_context(found.applied(self))
            yield


def _around(*targets: str) -> Callable[[Original], Original]:
    """Declare a function that is called in place of each target, with the `Tracing` and the original first."""

    def declare(function: Original) -> Original:
        @functools.wraps(function)
        def substitute(original: Original, tracing: Tracing) -> Original:
            return lambda *args, **kwargs: function(tracing, original, *args, **kwargs)

        _patches.extend(patch(target)(substitute) for target in targets)
        return function

    return declare


# Frames and instructions


@_around(f"{_FRAMES}:InstructionTranslator.run")
def _with_keys_for_tracing(tracing: Tracing, run: Original, frame: Translator) -> None:
    """Tracing needs dispatch keys that the guards must not ask for."""
    with dispatcher.for_tracing():
        run(frame)


@_around("torch._dynamo.trace_rules:check")
def _skips(tracing: Tracing, check: Original, code: object, *args: object, **kwargs: object) -> bool:
    """PyTorch's own layers would be passed over, with their casts."""
    return code is not tracing.wanted and check(code, *args, **kwargs)


@_around("torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons")
def _note_failed_guards(tracing: Tracing, find: Original, *args: object, **kwargs: object) -> list[str]:
    """Our log names the guards that failed too."""
    tracing.failed_guards = find(*args, **kwargs)
    return tracing.failed_guards


@_around(f"{_FRAMES}:InstructionTranslatorBase.step")
def _step(tracing: Tracing, step: Original, frame: Translator) -> bool:
    """A branch on a mask can be a guard, a graph has no `except`, and one lookup in a set would guard all of it."""
    if frame.instruction_pointer is None:
        return step(frame)
    if frame.instruction_pointer == 0:
        _start(tracing, frame)
    opname, last = frame.instructions[frame.instruction_pointer].opname, _last_node(frame)
    if opname == "CONTAINS_OP":
        guards.narrow_lookup(frame)
    is_test = opname.endswith(_TRUTH_TESTS)
    goes_on = _test(step, frame) if is_test and not tracing.reports_is_compiling else step(frame)
    if not frame.output.should_exit and (node := _last_node(frame)) is not last:
        if is_test and node.target is torch._assert_async:
            node.meta[graphs.IS_ASSERT] = True
        elif node.op.startswith("call_") and graphs.tensors_of(node):
            _note_kernel(tracing, frame)
    return goes_on


def _start(tracing: Tracing, frame: Translator) -> None:
    if frame.parent is None:
        tracing.context_values.clear()
        expected = switches.current()
        guards.require(frame.output, lambda: switches.current() == expected, (), "global hooks and backend flags")
    elif frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        break_graph("a coroutine must run only when it is awaited")
    elif frame.f_code.co_argcount and not tracing.reports_is_compiling:
        owner = frame.symbolic_locals.get(frame.f_code.co_varnames[0])
        value = _behind(owner) if owner is not None and owner.is_realized() else None
        if modules.is_compiled(inspect.getattr_static(type(value), frame.f_code.co_name, None)):
            break_graph(_INNER_COMPILE)


def _test(step: Original, frame: Translator) -> bool:
    """Let Dynamo see a constant, in place of a condition that `branches` can decide."""
    tested, depth = frame.stack[-1].realize(), len(frame.stack)
    is_unknown = type(tested) is TensorVariable or (
        isinstance(tested, SymNodeVariable) and not sizes.is_known(tested.sym_num)
    )
    following = frame.instructions[frame.instruction_pointer :][:3]
    is_assert = any(later.opname == "LOAD_ASSERTION_ERROR" or later.argval is AssertionError for later in following)
    if not is_unknown or is_assert or (outcome := branches.decide(frame.output, tested.as_proxy().node)) is None:
        return step(frame)
    frame.stack[-1] = ConstantVariable.create(outcome)
    goes_on = step(frame)
    if following[0].opname.endswith("_OR_POP") and len(frame.stack) == depth:
        frame.stack[-1] = tested  # `and` and `or` give their operand
    return goes_on


def _note_kernel(tracing: Tracing, frame: Translator) -> None:
    handling = handlers.around(frame)
    is_final = handling is Handling.CATCHES_OUT_OF_MEMORY and not tracing.reports_is_compiling  # it is never retried
    if handling and (is_final or not tracing.is_call):
        break_graph(IN_TRY)
    if handling >= Handling.CATCHES and not tracing.caught_at:
        tracing.caught_at = torch._guards.TracingContext.extract_stack()


@_around(f"{_FRAMES}:InstructionTranslator.replace_tos_if_return_is_generator")
def _return_generator(tracing: Tracing, unpack: Original, frame: Translator) -> None:
    """A generator that is returned would be run to its end."""
    if frame.stack and isinstance(frame.stack[-1], LocalGeneratorObjectVariable):
        break_graph(_GENERATOR)


@_around(f"{_VARIABLES}.functions:LocalGeneratorObjectVariable.reconstruct")
def _keep_generator(*_: object) -> NoReturn:
    """A generator that is stored would be run to its end."""
    break_graph(_GENERATOR)


# Calls


@patch(f"{_VARIABLES}.torch:TorchInGraphFunctionVariable._get_handlers")
def _handlers(original: Original, tracing: Tracing) -> object:
    """Libraries take other paths when told that they are traced, and some operators would be split, and round twice."""
    found = original()

    def is_tracing(function: TorchInGraphFunctionVariable, frame: Translator) -> Variable:
        if tracing_state_functions()[function.value] and not frame.f_code.co_filename.startswith(source.PREFIXES):
            return ConstantVariable.create(False)
        return found[function.value](function, frame)

    kept = {function: handler for function, handler in found.items() if function not in _SPLIT}
    if not tracing.reports_is_compiling:
        kept |= dict.fromkeys(tracing_state_functions(), is_tracing)
        kept[torch.compile] = lambda *args, **kwargs: break_graph(_INNER_COMPILE)
    return staticmethod(kept.copy)


@_around(*(f"{_VARIABLES}.tensor:TensorVariable.method_{name}_" for name in ("add", "addcmul", "addcdiv")))
def _leave_whole(*args: object, **kwargs: object) -> None:
    """A torch without `enable_dynamo_decompositions`, such as 2.11, would split these, and round twice."""


@_around("torch._subclasses.fake_tensor:log.exception|", "torch._dynamo.utils:warn_once|")
def _say_nothing(*args: object, **kwargs: object) -> None:
    """The real call raises with no log before it, and Dynamo's advice is for users of `torch.compile`."""


@_around(f"{_FRAMES}:InstructionTranslatorBase.call_function")
def _call(
    tracing: Tracing, call: Original, frame: Translator, function: Variable, args: list[Variable], kwargs: object
) -> None:
    """The eager paths of libraries ask about CUDA graphs, and use operators that fake tensors lack."""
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
        if tracing.is_whole:
            raise
    break_graph("it does not run on fake tensors")  # the real call will tell


@_around(f"{_VARIABLES}.functions:WrapperUserFunctionVariable.call_function")
def _call_wrapped(tracing: Tracing, call: Original, function: Any, *args: object, **kwargs: object) -> object:
    """The source would be inlined, past the autocast rules of TorchScript or the backend of a `torch.compile`."""
    if isinstance(function.wrapper_obj, getattr(torch.jit, "ScriptFunction", ())) and State.current().enabled:
        raise ScriptBreak(f"{getattr(function.wrapper_obj, 'name', 'it')} is a TorchScript function")
    if modules.is_compiled(function.wrapper_obj) and not tracing.reports_is_compiling:
        break_graph(_INNER_COMPILE)
    return call(function, *args, **kwargs)


@_around(f"{_VARIABLES}.misc:NumpyVariable.call_function")
def _call_numpy(
    tracing: Tracing,
    call: Original,
    function: Any,
    frame: Translator,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> Variable:
    """NumPy's results would become tensors, and promote as such."""
    is_pure = isinstance(function.value, sys.modules["numpy"].ufunc) or function.value.__module__ == "numpy"
    if is_pure and not kwargs and all(map(_is_numbers, args)):
        value = function.value(*map(_numbers, args))
        if type(value).__name__ in _EXACT_NUMPY_TYPES and type(value).__module__ == "numpy":
            return ConstantVariable.create(value.item())
    return call(function, frame, args, kwargs) if tracing.reports_is_compiling else break_graph(_NUMPY)


@_around(f"{_VARIABLES}.tensor:NumpyNdarrayVariable.create")
def _to_numpy(tracing: Tracing, create: Original, *args: object, **kwargs: object) -> Variable:
    """An array that is made from a tensor would stay a tensor, and promote as such."""
    return create(*args, **kwargs) if tracing.reports_is_compiling else break_graph(_NUMPY)


@_around(f"{_VARIABLES}.misc:RandomVariable.call_method")
def _draw(tracing: Tracing, call: Original, generator: Variable, frame: Translator, name: str, *_: object) -> NoReturn:
    """A shuffle would be the same in each call."""
    break_graph(f"Dynamo would fix the result of random.{name}")


@_around(f"{_VARIABLES}:misc.ContextVarVariable.call_method|UserDefinedObjectVariable.call_method")
def _use_context_variable(
    tracing: Tracing, call: Original, variable: Any, frame: Translator, name: str, args: list[Variable], kwargs: object
) -> Variable:
    """The eager paths of libraries set context variables. One that is reset inside the graph need not be set at all."""
    real = _behind(variable)
    if isinstance(real, contextvars.ContextVar) and tracing.is_whole:
        values = tracing.context_values.setdefault(real, [])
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


@_around(f"{_VARIABLES}.misc:LoggingLoggerVariable.call_method")
def _log_later(
    tracing: Tracing, call: Original, logger: Any, frame: Translator, name: str, args: list[Variable], kwargs: object
) -> Variable:
    """The eager paths of libraries log, which can wait for the graph's end."""
    is_record = name.startswith(("debug", "info", "warning", "error"))
    if not (is_record and logger.source and not kwargs and all(arg.is_python_constant() for arg in args)):
        return call(logger, frame, name, args, kwargs)
    method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
    frame.output.root_tx.debug_locals.append((method, list(args)))
    return ConstantVariable.create(None)


@_around(f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph")
def _without_autocast(tracing: Tracing, trace_backward: Original, *args: object, **kwargs: object) -> object:
    """A custom backward runs after the call has ended, and so without autocast."""
    with State.current().off().installed():
        return trace_backward(*args, **kwargs)


@_around("torch._meta_registrations:_meta_grouped_mm_common|")
def _grouped_product(tracing: Tracing, fake_kernel: Original, left: Tensor, right: Tensor, **named: Any) -> Tensor:
    """The fake kernel refuses float32, which the real one takes, and the experts of transformers use."""
    if not left.dtype == right.dtype == torch.float32:
        return fake_kernel(left, right, **named)
    return torch._meta_registrations._create_grouped_mm_output_tensor(left, right, named["offs"], named["out_dtype"])


# Blocks


@_around(f"{_VARIABLES}.ctx_manager:AutocastModeVariable.enter")
def _enter_autocast(tracing: Tracing, enter: Original, region: Variable, *args: object) -> Variable:
    """`with ... as region` would give None."""
    enter(region, *args)
    return region


@_around(f"{_VARIABLES}.streams:StreamContextVariable.enter")
def _enter_stream(*_: object) -> NoReturn:
    """The block would be only an annotation."""
    break_graph("a graph cannot hold `with stream:`")


@_around("torch._dynamo.trace_rules:get_torch_obj_rule_map")
def _object_rules(tracing: Tracing, rules: Original) -> dict[object, object]:
    """Torch 2.11 would clear autocast's cache between two graphs, where our casts do not hear of it."""
    return _with_clear_cache(rules)


@functools.cache
def _with_clear_cache(rules: Original) -> dict[object, object]:
    return rules() | {clear_cache: TorchInGraphFunctionVariable}


# Values


@_around(f"{_VARIABLES}.builder:_automatic_dynamic")
def _choose_sizes(tracing: Tracing, choose: Original, *args: object, **kwargs: object) -> object:
    """Dynamo's own `dynamic=True` would make every number symbolic too, which slows each call."""
    if not tracing.is_dynamic:
        return choose(*args, **kwargs)
    with torch._dynamo.config.patch(assume_static_by_default=False):
        chosen = choose(*args, **kwargs)
    # Two sizes that happen to be equal would share a symbol.
    chosen.dynamic_sizes[:] = [DimDynamic.DYNAMIC if kind is DimDynamic.DUCK else kind for kind in chosen.dynamic_sizes]
    return chosen


@_around(f"{_VARIABLES}.builder:VariableBuilder._wrap")
def _wrap(tracing: Tracing, wrap: Original, builder: VariableBuilder, value: Any) -> Variable:
    """NumPy's values would become tensors, and promote as such. A frozen weight would be an unknown subclass."""
    if issubclass(type(value), Tensor) and TRACED_AS in vars(value):
        return _wrap_frozen_weight(tracing, wrap, builder, value)
    if type(value) is StandIn:
        break_graph("a view of a frozen weight is made outside the graph")
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic) and type(value).__name__ in _EXACT_NUMPY_TYPES:
        builder.install_guards(GuardBuilder.EQUALS_MATCH if type(value).__name__ != "bool" else GuardBuilder.ID_MATCH)
        return ConstantVariable.create(value.item())
    if numpy and isinstance(value, numpy.generic | numpy.ndarray) and not tracing.reports_is_compiling:
        break_graph(_NUMPY)
    return wrap(builder, value)


def _wrap_frozen_weight(tracing: Tracing, wrap: Original, builder: VariableBuilder, shown: Tensor) -> Variable:
    """Trace and guard the plain tensor that it looks like. Python and the graph still get the weight itself."""
    plain = getattr(shown, TRACED_AS)
    tracing.frozen_weights[id(plain)] = shown
    with patching.Replaced(builder, "install_guards", lambda _: lambda *guards: None):
        variable = wrap(builder, plain)
    guarded, layouts = AttrSource(builder.source, TRACED_AS), builder.tx.output.input_source_to_sizes_strides
    layouts[guarded] = layouts[builder.source]
    install_guard(guarded.make_guard(GuardBuilder.TENSOR_MATCH))
    return variable


@_around(f"{_VARIABLES}.builder:VariableBuilder.wrap_module")
def _wrap_module(tracing: Tracing, wrap: Original, builder: VariableBuilder, module: torch.nn.Module) -> Variable:
    """A scripted or compiled module would be inlined, and an edit of a GraphModule would not be seen."""
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        raise ScriptBreak(f"{getattr(module, 'original_name', 'it')} is a TorchScript module")
    own = vars(module)
    is_compiled = any(modules.is_compiled(own.get(name)) for name in ("forward", modules.CALL_OVERRIDE))
    if is_compiled and module is not tracing.entered and not tracing.reports_is_compiling:
        break_graph(_INNER_COMPILE)
    if graphs.has_own_graph(module):  # `recompile()` changes its class, which no guard watches
        install_guard(AttrSource(builder.source, "code").make_guard(GuardBuilder.EQUALS_MATCH))
    return wrap(builder, module)


def _behind(variable: Variable) -> object:
    """The real object that a variable of Dynamo's stands for, if it holds one."""
    fields = vars(variable.realize())
    return next((fields[name] for name in ("fn", "cv_obj", "value") if name in fields), None)


def _last_node(frame: Translator) -> torch.fx.Node:
    return frame.output.graph._root.prev


def _is_numbers(value: Variable) -> bool:
    items = vars(value.realize()).get("items")
    if isinstance(items, list):
        return all(map(_is_numbers, items))
    return value.is_python_constant() or (isinstance(value, SymNodeVariable) and sizes.is_known(value.sym_num))


def _numbers(value: Any) -> object:
    if isinstance(vars(value.realize()).get("items"), list):
        return list(map(_numbers, value.items))
    return value.evaluate_expr() if isinstance(value, SymNodeVariable) else value.as_python_constant()
