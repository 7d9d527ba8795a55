"""Makes Dynamo follow a model as eager mode runs it, or else break the graph. Each patch's docstring says why."""

import contextvars
import functools
import inspect
import math
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo import exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch._dynamo.variables.base import VariableTracker as Variable
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.misc import DebuggingVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, tracing_state_functions
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from amp_fx.capture.dynamo import branches, guards, handlers, memoised, values
from amp_fx.capture.dynamo.handlers import Handling
from amp_fx.capture.dynamo.tracing import (
    FRAMES,
    PATCHES,
    VARIABLES,
    Original,
    ScriptBreak,
    Tracing,
    around,
    behind,
    break_graph,
)
from amp_fx.capture.dynamo.values import EXACT_NUMPY_TYPES, INNER_COMPILE, NUMPY
from amp_fx.compat import dispatcher, graphs, modules, simulation, sizes, switches
from amp_fx.compat.patching import Replaced, patch
from amp_fx.compat.state import State, clear_cache
from amp_fx.support import source

IN_TRY = "a graph would skip the `except`, `finally` or `__exit__` around this call, if it raised"
_GENERATOR = "a generator outlives the graph, and must run only when it is resumed"
_TOKEN = "the token of a context variable"

_TRUTH_TESTS = ("_IF_TRUE", "_IF_FALSE", "_OR_POP", "TO_BOOL", "UNARY_NOT")
_SPLIT = (torch.addcdiv, torch.full, torch._foreach_lerp_, torch._foreach_pow, getattr(math, "fma", None))
_ABOUT_PROCESSES = {vars(torch.distributed).get(name) for name in ("is_initialized", "get_rank", "get_world_size")}
_CHECKPOINT_OPTIONS = {*inspect.signature(checkpoint).parameters, "preserve_rng_state"}
_XPU_IS_RECORDING = getattr(torch.xpu, "is_current_stream_capturing", object())


# Frames and instructions


@around(f"{FRAMES}:InstructionTranslator.run")
def _with_keys_for_tracing(tracing: Tracing, run: Original, frame: Translator) -> None:
    """Tracing needs dispatch keys that the guards must not ask for."""
    with dispatcher.for_tracing():
        run(frame)


@around("torch._dynamo.trace_rules:check")
def _skips(tracing: Tracing, check: Original, code: object, *args: object, **kwargs: object) -> bool:
    """PyTorch's own layers would be passed over, with their casts."""
    return code is not tracing.wanted and check(code, *args, **kwargs)


@around("torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons")
def _note_failed_guards(tracing: Tracing, find: Original, *args: object, **kwargs: object) -> list[str]:
    """Our log names the guards that failed too."""
    tracing.failed_guards = find(*args, **kwargs)
    return tracing.failed_guards


@around(f"{FRAMES}:InstructionTranslatorBase.step")
def _step(tracing: Tracing, step: Original, frame: Translator) -> bool:
    """A branch on a mask can be a guard, a graph has no `except`, and one lookup in a set would guard all of it."""
    if frame.instruction_pointer is None:
        return step(frame)
    if frame.instruction_pointer == 0:
        _start(tracing, frame)
    opname, last = frame.instructions[frame.instruction_pointer].opname, _last_node(frame)
    if opname == "CONTAINS_OP":
        guards.narrow_lookup(frame)
    if tracing.is_in_backward and opname in values.READS and not tracing.reports_is_compiling:
        return values.read_in_backward(step, frame, opname)
    is_test = opname.endswith(_TRUTH_TESTS)
    goes_on = _test(step, frame) if is_test and not tracing.reports_is_compiling else step(frame)
    if not frame.output.should_exit and (node := _last_node(frame)) is not last:
        if is_test and node.target is torch._assert_async:
            node.meta[graphs.IS_ASSERT] = True
        elif node.op.startswith("call_") and graphs.tensors_of(node):
            values.refuse_subclass(graphs.value_of(node))
            _note_kernel(tracing, frame)
    return goes_on


def _start(tracing: Tracing, frame: Translator) -> None:
    tracing.definitions.note_code(frame.f_code, frame.f_globals, vars(getattr(frame, "funcvar", frame)).get("fn"))
    if frame.parent is None:
        tracing.context_values.clear()
        guards.require_unchanged(frame.output, tracing.definitions)
    elif frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        break_graph("a coroutine must run only when it is awaited")
    elif frame.f_code.co_argcount and not tracing.reports_is_compiling:
        owner = frame.symbolic_locals.get(frame.f_code.co_varnames[0])
        value = behind(owner) if owner is not None and owner.is_realized() else None
        if modules.is_compiled(inspect.getattr_static(type(value), frame.f_code.co_name, None)):
            break_graph(INNER_COMPILE)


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


@around(f"{FRAMES}:InstructionTranslator.replace_tos_if_return_is_generator")
def _return_generator(tracing: Tracing, unpack: Original, frame: Translator) -> None:
    """A generator that is returned would be run to its end."""
    if frame.stack and isinstance(frame.stack[-1], LocalGeneratorObjectVariable):
        break_graph(_GENERATOR)


@around(f"{VARIABLES}.functions:LocalGeneratorObjectVariable.reconstruct")
def _keep_generator(*_: object) -> NoReturn:
    """A generator that is stored would be run to its end."""
    break_graph(_GENERATOR)


# Calls


@patch(f"{VARIABLES}.torch:TorchInGraphFunctionVariable._get_handlers")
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
        kept[torch.compile] = lambda *args, **kwargs: break_graph(INNER_COMPILE)
    return staticmethod(kept.copy)


PATCHES.append(_handlers)


@around(*(f"{VARIABLES}.tensor:TensorVariable.method_{name}_" for name in ("add", "addcmul", "addcdiv")))
def _leave_whole(*args: object, **kwargs: object) -> None:
    """A torch without `enable_dynamo_decompositions`, such as 2.11, would split these, and round twice."""


@around("torch._dynamo.guards:GuardManager.add_dimension_marking_guard|")
def _ignore_later_marks(*args: object) -> None:
    """A later `mark_dynamic` would only ask for another graph with the same results, at five lookups a tensor."""


@around("torch._subclasses.fake_tensor:log.exception|", "torch._dynamo.utils:warn_once|")
def _say_nothing(*args: object, **kwargs: object) -> None:
    """The real call raises with no log before it, and Dynamo's advice is for users of `torch.compile`."""


@around(f"{FRAMES}:InstructionTranslatorBase.call_function")
def _call(
    tracing: Tracing,
    call: Original,
    frame: Translator,
    function: Variable,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> None:
    """The eager paths of libraries ask about CUDA graphs, and use operators that fake tensors lack."""
    value = behind(function)
    name = behind(args[1]) if (value is getattr or value is hasattr) and len(args) > 1 else None
    if isinstance(name, str):
        tracing.definitions.note_name(name)
    elif inspect.isfunction(value) and value in _ABOUT_PROCESSES and all(arg.is_python_constant() for arg in args):
        guards.require_same(functools.partial(value, *map(behind, args)), value.__name__)
    if value is torch.cuda.is_current_stream_capturing or value is _XPU_IS_RECORDING:
        guards.require(frame.output, lambda: not switches.is_recording(), (), "no CUDA graph records")
        return frame.push(ConstantVariable.create(False))  # nothing is captured while one does
    if value is torch.autocast and simulation.is_active():
        named = dict(zip(("device_type", "dtype", "enabled", "cache_enabled"), args, strict=False)) | kwargs
        given = {name: argument.as_python_constant() for name, argument in named.items()}
        meant = simulation.as_meant(given, frame.f_code, frame.current_instruction.positions)
        args, kwargs = [], {name: ConstantVariable.create(argument) for name, argument in meant.items()}
    if value is torch._dynamo.mark_static_address and isinstance(args[0], TensorVariable):
        frame.output.create_proxy("call_function", graphs.mark_static, (args[0].as_proxy(),), {})
        return frame.push(ConstantVariable.create(None))
    if (
        value is tag_activation_checkpoint
        and tracing.is_frozen
        and not torch.is_grad_enabled()
        and "context_fn" not in kwargs
    ):
        passed = {key: given for key, given in kwargs.items() if key not in _CHECKPOINT_OPTIONS}
        return frame.call_function(args[0], args[1:], passed)  # in a subgraph, its weights would stay in float32
    try:
        return call(frame, function, args, kwargs)
    except exc.ObservedAttributeError:
        if isinstance(name, str):
            values.guard_absence(args[0], name)
        raise
    except AssertionError as error:
        if value is not graphs.ASSERT:
            raise
        raise exc.TorchRuntimeError(str(error)) from None  # the model's own, and no fault of Dynamo's
    except exc.TorchRuntimeError:
        if tracing.is_whole:
            raise
    break_graph("it does not run on fake tensors")  # the real call will tell


@around(f"{VARIABLES}.functions:WrapperUserFunctionVariable.call_function")
def _call_wrapped(
    tracing: Tracing,
    call: Original,
    function: Any,
    frame: Translator,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> object:
    """The source would be inlined, past a cache, the autocast rules of TorchScript or the backend of a compile."""
    if memoised.is_users(function.wrapper_obj):
        if function.source and not function.self_args():
            install_guard(function.source.make_guard(GuardBuilder.ID_MATCH))
        if tracing.reports_is_compiling and any(
            isinstance(arg.realize(), SymNodeVariable) for arg in (*args, *kwargs.values())
        ):
            return memoised.inlined(frame, lambda: call(function, frame, args, kwargs))
        return memoised.call(frame, function.wrapper_obj, [*function.self_args(), *args], kwargs)
    if isinstance(function.wrapper_obj, getattr(torch.jit, "ScriptFunction", ())) and State.current().enabled:
        raise ScriptBreak(f"{getattr(function.wrapper_obj, 'name', 'it')} is a TorchScript function")
    if modules.is_compiled(function.wrapper_obj) and not tracing.reports_is_compiling:
        break_graph(INNER_COMPILE)
    return call(function, frame, args, kwargs)


@around(f"{VARIABLES}.misc:NumpyVariable.call_function")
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
        if type(value).__name__ in EXACT_NUMPY_TYPES and type(value).__module__ == "numpy":
            return ConstantVariable.create(value.item())
    return call(function, frame, args, kwargs) if tracing.reports_is_compiling else break_graph(NUMPY)


@around(f"{VARIABLES}.tensor:NumpyNdarrayVariable.create")
def _to_numpy(tracing: Tracing, create: Original, *args: object, **kwargs: object) -> Variable:
    """An array that is made from a tensor would stay a tensor, and promote as such."""
    return create(*args, **kwargs) if tracing.reports_is_compiling else break_graph(NUMPY)


@around(f"{VARIABLES}.misc:RandomVariable.call_method")
def _draw(tracing: Tracing, call: Original, generator: Variable, frame: Translator, name: str, *_: object) -> NoReturn:
    """A shuffle would be the same in each call."""
    break_graph(f"Dynamo would fix the result of random.{name}")


@around(f"{VARIABLES}.user_defined:UserDefinedObjectVariable.is_supported_random")
def _draw_from_module(tracing: Tracing, is_draw: Original, function: Variable) -> bool:
    """Tracing would draw a number itself, and the graph would get the next as a tensor."""
    return is_draw(function) and break_graph("Dynamo would make a tensor of a number that Python draws")


@around(f"{VARIABLES}:misc.ContextVarVariable.call_method|UserDefinedObjectVariable.call_method")
def _use_context_variable(
    tracing: Tracing, call: Original, variable: Any, frame: Translator, name: str, args: list[Variable], kwargs: object
) -> Variable:
    """The eager paths of libraries set context variables. One that is reset inside the graph need not be set at all."""
    real = behind(variable)
    if isinstance(real, contextvars.ContextVar) and tracing.is_whole:
        held = tracing.context_values.setdefault(real, [])
        if name == "set":
            held.append(args[0])
            return ConstantVariable.create(_TOKEN)
        if name == "get" and held:
            return held[-1]
        if name == "reset" and held:
            held.pop()
            return ConstantVariable.create(None)
    try:
        return call(variable, frame, name, args, kwargs)
    except exc.Unsupported:  # some versions cannot read one
        if not (isinstance(real, contextvars.ContextVar) and name == "get" and variable.source and not args):
            raise
    return Variable.build(frame, real.get(), CallFunctionNoArgsSource(AttrSource(variable.source, "get")))


@around(f"{VARIABLES}.misc:LoggingLoggerVariable.call_method")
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


@around(f"{VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph")
def _without_autocast(tracing: Tracing, trace_backward: Original, *args: object, **kwargs: object) -> object:
    """A custom backward runs after the call has ended, and so without autocast."""
    with State.current().off().installed(), Replaced(tracing, "is_in_backward", lambda _: True):
        return trace_backward(*args, **kwargs)


@around("torch._meta_registrations:_meta_grouped_mm_common|")
def _grouped_product(tracing: Tracing, fake_kernel: Original, left: Tensor, right: Tensor, **named: Any) -> Tensor:
    """The fake kernel refuses float32, which the real one takes, and the experts of transformers use."""
    if not left.dtype == right.dtype == torch.float32:
        return fake_kernel(left, right, **named)
    return torch._meta_registrations._create_grouped_mm_output_tensor(left, right, named["offs"], named["out_dtype"])


# Blocks


@around(f"{VARIABLES}.ctx_manager:AutocastModeVariable.enter")
def _enter_autocast(tracing: Tracing, enter: Original, region: Variable, *args: object) -> Variable:
    """`with ... as region` would give None."""
    enter(region, *args)
    return region


@around(f"{VARIABLES}.streams:StreamContextVariable.enter")
def _enter_stream(*_: object) -> NoReturn:
    """The block would be only an annotation."""
    break_graph("a graph cannot hold `with stream:`")


@around("torch._dynamo.trace_rules:get_torch_obj_rule_map")
def _object_rules(tracing: Tracing, rules: Original) -> dict[object, object]:
    """Torch 2.11 would clear autocast's cache between two graphs, where our casts do not hear of it."""
    return _with_clear_cache(rules)


@functools.cache
def _with_clear_cache(rules: Original) -> dict[object, object]:
    return rules() | {clear_cache: TorchInGraphFunctionVariable}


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
