"""Dynamo, as a way to get graphs together with the guards that say when they hold."""

import atexit
import contextlib
import inspect
import itertools
import logging
import re
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import exc, utils
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.base import (
    AsPythonConstantNotImplementedError,
    AttributeMutationExisting,
    ValueMutationExisting,
)
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, GuardOnDataDependentSymNode
from tqdm import tqdm

from amp_fx.capture.breaks import Cause, TraceFailure
from amp_fx.capture.dynamo import bystanders
from amp_fx.capture.dynamo.tracing import ScriptBreak, Tracing
from amp_fx.compat import locks, patching, state, tensors
from amp_fx.compat.state import State
from amp_fx.support.errors import pass_on_interrupt

Backend = Callable[[fx.GraphModule, list[object]], Callable[..., object]]

Entry = Callable[..., object]
FrameResult = ConvertFrameReturn

# Dynamo's settings while it traces for us: the value, and the reason.
_WANTED: dict[str, tuple[object, str]] = {
    "accumulated_recompile_limit": (2**62, "graphs are counted by us, for each model"),
    "recompile_limit": (2**62, "they are counted by us, for each function"),
    "allow_rnn": (True, "recurrent layers have casts too"),
    "allow_unspec_int_on_nn_module": (True, "a step counter would need a graph for each value"),
    "capture_scalar_outputs": (True, "for a whole graph; where a break is allowed, that is the cheaper way"),
    "capture_dynamic_output_shape_ops": (True, "as for scalars"),
    "enable_dynamo_decompositions": (False, "a split operator rounds twice, and can overflow on the way"),
    "optimize_ddp": (False, "it would hand us the graph in pieces"),
    "skip_fwd_side_effects_in_bwd_under_checkpoint": (True, "or a checkpoint with a side effect is a break"),
    "record_runtime_overhead": (False, "marking it for the profiler is a part of it"),
    "suppress_errors": (False, "an internal error must reach us"),
    "skip_guards_on_constant_func_defaults": (False, "a graph would outlive new defaults"),
    "skip_nnmodule_hook_guards": (False, "or a new hook"),
    "skip_no_tensor_aliasing_guards_on_parameters": (False, "or newly tied weights"),
    "skip_tensor_guards_with_matching_dict_tags": (False, "or `.double()`"),
    "use_recursive_dict_tags_for_guards": (False, "or any other change that no tag records"),
}
_NEWER_SETTINGS = {"enable_dynamo_decompositions"}  # for a torch that lacks these, patches do the same
_SETTINGS = {name: value for name, (value, _) in _WANTED.items() if hasattr(torch._dynamo.config, name)}
# The errors by which Dynamo says that it cannot follow the code. Any other is a fault of its own.
_REFUSALS = (
    exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError, exc.UnsafeScriptObjectError,
    ConstraintViolationError, GuardOnDataDependentSymNode,
)  # fmt: skip
_DEFAULT_RECOMPILE_LIMIT = 8
_unique = itertools.count(1000)

# Dynamo tidies up after each graph that dies, which fails aloud once Python has begun to shut down.
atexit.register(utils.CleanupManager.instance.clear)


@dataclass(frozen=True)
class Frame:
    """A Python frame that is about to run, and for which Dynamo has no valid graph."""

    code: types.CodeType
    locals: dict[str, object]
    _convert: Callable[[], FrameResult]

    @property
    def suspends(self) -> bool:
        """Whether it is a generator's or a coroutine's, which Dynamo never compiles."""
        return bool(self.code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))

    def trace(self, tracing: Tracing) -> FrameResult:
        """Compile the frame. If it must be whole, a graph break is a `TraceFailure`, as any other failure is."""
        whole = tracing.is_whole
        settings = _SETTINGS | {"capture_scalar_outputs": whole, "capture_dynamic_output_shape_ops": whole}
        if tracing.is_dynamic is False:
            settings |= {"automatic_dynamic_shapes": False}
        tracing.wanted = self.code if self.code is _layer_code(self.locals.get("self")) else None
        try:
            with (
                _breaks_as_errors(whole),
                _same_autocast_afterwards(),
                torch._dynamo.config.patch(settings),
                tracing.patched(),
                tensors.no_saved_tensor_hooks(),
            ):
                outcome = self._convert()
            if any(tracing.context_values.values()):
                raise exc.Unsupported("a context variable is set, and not reset in the same function")
            return outcome
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except Exception as error:
            pass_on_interrupt(error)
            raise _failure(error) from error

    def run_eagerly(self) -> FrameResult:
        """Let the frame run as it is, this time."""
        return ConvertFrameReturn(apply_to_code=False)


@contextlib.contextmanager
def _breaks_as_errors(enabled: bool) -> Iterator[None]:
    before = utils._get_error_on_graph_break()
    utils._set_error_on_graph_break(enabled)
    try:
        yield
    finally:
        utils._set_error_on_graph_break(before)


@contextlib.contextmanager
def _same_autocast_afterwards() -> Iterator[None]:
    """Some versions enter a marker that they then fail to trace."""
    before, nesting = State.current(), state.nesting()
    try:
        yield
    finally:
        state.set_nesting(nesting)
        before.install(over=State.current())


def offer_layers(model: torch.nn.Module) -> None:
    """Make Dynamo ask about the layers of `model` again, if it has learnt to pass over them."""
    frames = torch._C._dynamo.eval_frame
    for code in filter(None, map(_layer_code, model.modules())):
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
        )


def _layer_code(module: object) -> types.CodeType | None:
    forward: Any = getattr(type(module), "forward", None)
    has_weights = isinstance(module, torch.nn.Module) and bool(vars(module).get("_parameters"))
    return forward.__code__ if has_weights and getattr(forward, "__module__", "").startswith("torch.nn.") else None


def _failure(error: Exception) -> TraceFailure:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    explanation = next((line for line in lines if line.startswith("Explanation:")), "")
    reason = (
        lines[0].rstrip(":") + explanation.removeprefix("Explanation").replace("e.g. ", "").split(". ")[0][:200]
    ).rstrip(".: ")
    return TraceFailure(_cause(error), reason, list(getattr(error, "real_stack", None) or _traced_stack(error)))


def _cause(error: BaseException) -> Cause:
    if isinstance(error, exc.TorchRuntimeError) or isinstance(error.__cause__, exc.ObservedException):
        return Cause.RAISES
    if not isinstance(error, _REFUSALS) and not isinstance(error.__context__, AsPythonConstantNotImplementedError):
        return Cause.INTERNAL
    while not isinstance(error, ScriptBreak) and isinstance(error.__context__, exc.Unsupported):
        error = error.__context__
    return Cause.SCRIPT if isinstance(error, ScriptBreak) else Cause.BREAK


def _traced_stack(error: Exception) -> list[traceback.FrameSummary]:
    """Dynamo's internal errors do not say where in the user's code they arose, but their frames know."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return [owner.frame_summary() for owner in owners if isinstance(owner, InstructionTranslatorBase)]


def compiler(backend: Backend, on_frame: Callable[[Frame], FrameResult]) -> Callable[[Entry], Entry]:
    """A decorator like `torch.compile`, which asks `on_frame` what to do with each new frame."""
    can_isolate = hasattr(torch._C._dynamo.eval_frame, "set_eval_frame_isolate_recompiles_id")
    context: Any = torch._dynamo.optimize(backend, **{"isolate_recompiles": True} if can_isolate else {})
    if not hasattr(context, "callback"):  # Dynamo is switched off in this process
        return context
    convert = context.callback

    def callback(frame: types.FrameType, *rest: object) -> FrameResult:
        try:
            return on_frame(Frame(frame.f_code, frame.f_locals, lambda: convert(frame, *rest)))
        finally:
            bystanders.note_callback(sys._getframe(1))

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    callback.is_amp_fx = True  # type: ignore[attr-defined]
    context.callback = callback
    return context


def with_our_backend() -> contextlib.AbstractContextManager[object]:
    """The block in which to call what `compiler` has decorated, whatever the stance."""
    stance = torch._dynamo.eval_frame._stance
    if stance.backend is None and not stance.stance.endswith("eager_then_compile"):
        return contextlib.nullcontext()
    return _any_stance.applied()


@patching.patch("torch._dynamo.eval_frame:_callback_from_stance")
def _any_stance(choose: Callable[[object], object]) -> Callable[[object], object]:
    """A stance that delays or replaces the backend would replace the lowering."""
    return lambda given: given if hasattr(given, "is_amp_fx") else choose(given)


def missing_settings() -> list[str]:
    """The settings that capture needs and this torch lacks."""
    return [f"torch._dynamo.config.{name}" for name in _WANTED.keys() - _SETTINGS.keys() - _NEWER_SETTINGS]


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Dynamo's own lock also protects what we patch while it traces."""
    with locks.tracing, torch._dynamo.convert_frame.compile_lock:
        yield


def fresh_copy(function: Entry, name: str) -> Entry:
    """The same function, with no graphs. Copies of one `name` share what Dynamo has learnt of changing sizes."""
    constants = (*function.__code__.co_consts, next(_unique))  # since equality of code ignores the file
    code = function.__code__.replace(co_filename=f"<amp_fx entry {name}>", co_consts=constants)
    return types.FunctionType(code, function.__globals__, function.__name__)


def recompile_limit(default: int) -> int:
    """The user's own setting of Dynamo's limit, if there is one."""
    limit = torch._dynamo.config.recompile_limit
    return default if limit == _DEFAULT_RECOMPILE_LIMIT else limit


def ends_in_break() -> bool:
    """Whether the graph that a backend is being given stops short of the end of its frame."""
    return InstructionTranslator.current_tx().output.compile_subgraph_reason.graph_break


def objects_with_side_effects() -> list[object] | None:
    """The plain objects whose attributes this frame sets, or None if it changes anything else."""
    effects = InstructionTranslator.current_tx().output.side_effects
    existing = (AttributeMutationExisting, ValueMutationExisting)
    changed = [variable for variable in effects._get_modified_vars() if isinstance(variable.mutation_type, existing)]
    if effects.tensor_hooks or any(type(variable) is not UserDefinedObjectVariable for variable in changed):
        return None
    objects = [variable.value for variable in changed]  # type: ignore[attr-defined]
    return objects if all(hasattr(value, "__dict__") for value in objects) else None


def local_behind(placeholder: fx.Node) -> str | None:
    """The variable of the traced frame through which this input is reached; None for a global."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    while hasattr(source, "base"):
        source = source.base  # type: ignore[union-attr]
    return getattr(source, "local_name", None)


def stands_for_number(placeholder: fx.Node) -> bool:
    """Whether this input is a Python number that has changed between calls, which Dynamo passes as a new tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def as_static_input(value: object) -> object:
    """A fake of `value`, with which to add an input to the graph that is being compiled."""
    mode = torch._guards.TracingContext.get().fake_mode
    assert mode is not None
    return tensors.tree_map_only(torch.Tensor, lambda tensor: mode.from_tensor(tensor, static_shapes=True), value)


def with_static_inputs(module: fx.GraphModule, original: fx.GraphModule, count: int) -> fx.GraphModule:
    """Tell a backend that the last `count` inputs keep their addresses, so that a CUDA graph need not copy them."""
    inputs = module.graph.find_nodes(op="placeholder")
    for place, node in enumerate(inputs):
        node._dynamo_source = getattr(node.meta.get("grapharg"), "source", None)
        if place >= len(inputs) - count:
            node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    module.meta |= original.meta
    vars(module)["_param_name_to_source"] = {}
    return module


# A sign of life while a model is captured, and a record afterwards


_log = logging.getLogger("amp_fx")


def log_capture(module: str, seconds: float, failed_guards: list[str]) -> None:
    """The one INFO record of a capture. `failed_guards` are Dynamo's, for each earlier graph."""
    reasons = dict.fromkeys(
        re.sub(r"^[\d/]+: ", "", guard).partition("\n")[0].partition("  #")[0].strip() for guard in failed_guards
    )
    because = f"guard failed: {'; '.join(reasons)}" if reasons else "it had no graph"
    _log.info("captured %s in %.2f s (%s)", module, seconds, because)


@contextlib.contextmanager
def shown_if_slow() -> Iterator[None]:
    """After two seconds, and on a terminal only, show that capture is under way."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    done = threading.Event()

    def tick() -> None:
        with tqdm(bar_format="amp_fx: capturing the model [{elapsed}]", delay=2, leave=False) as bar:
            while not done.wait(0.5):
                bar.update()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
