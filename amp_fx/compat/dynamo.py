"""Dynamo, as a way to get graphs together with the guards that say when they hold."""

import contextlib
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import exc, trace_rules, utils
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.ctx_manager import AutocastModeVariable
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

from amp_fx.compat import guards, tensors
from amp_fx.compat.state import State

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

_CONFIG = {
    "accumulated_recompile_limit": sys.maxsize,  # counted by the caller, for each model
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": True,  # or a step counter would need a graph for each value
    "optimize_ddp": False,  # it would hand us the graph in pieces
    "recompile_limit": sys.maxsize,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "suppress_errors": False,
    # Each of these would let a graph outlive a change: new defaults, a new hook, newly tied weights, `.double()`.
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
}
_DEFAULT_RECOMPILE_LIMIT = 8
_unique = itertools.count()


class TraceFailure(Exception):
    """Dynamo could not put a frame into one graph."""

    def __init__(self, reason: str, stack: list[traceback.FrameSummary], is_graph_break: bool) -> None:
        super().__init__(reason)
        self.reason, self.stack = reason, stack
        self.is_graph_break = is_graph_break  # if not, the code itself is likely to raise


@dataclass(frozen=True)
class Frame:
    """A Python frame that is about to run, and for which Dynamo has no valid graph."""

    code: types.CodeType
    locals: dict[str, Any]
    _convert: Callable[[], Any]

    def trace(self, *, whole: bool) -> Any:
        """Compile the frame. With `whole`, a graph break is a `TraceFailure`."""
        # Where a break is allowed, it is the cheaper way to deal with values that depend on data.
        config = _CONFIG | {"capture_scalar_outputs": whole, "capture_dynamic_output_shape_ops": whole}
        before, state, nesting = utils._get_error_on_graph_break(), State.current(), _autocast_nesting()
        utils._set_error_on_graph_break(whole)
        try:
            with (
                torch._dynamo.config.patch(config),
                _patched(),
                guards.lean(),
                self._even_if_a_layer(),
                tensors.no_saved_tensor_hooks(),
            ):
                return self._convert()
        except exc.BackendCompilerFailed as error:
            if isinstance(error.inner_exception, TraceFailure):
                raise error.inner_exception from error
            raise error.inner_exception from None
        except Exception as error:
            raise _failure(error) from error
        finally:
            utils._set_error_on_graph_break(before)
            while _autocast_nesting() > nesting:  # some versions enter a marker that they then fail to trace
                torch.autocast_decrement_nesting()
            state.install(over=State.current())

    @contextlib.contextmanager
    def _even_if_a_layer(self) -> Iterator[None]:
        """Dynamo passes over the `forward` of PyTorch's own layers, but those are where the casts are."""
        check, is_layer = trace_rules.check, self.code is _layer_code(self.locals.get("self"))

        def skips(code: Any, *args: Any, **kwargs: Any) -> bool:
            return not (is_layer and code is self.code) and check(code, *args, **kwargs)

        with mock.patch.object(trace_rules, "check", skips):
            yield

    def run_eagerly(self) -> Any:
        """Let the frame run as it is, this time."""
        return ConvertFrameReturn(apply_to_code=False)


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def offer_layers(model: torch.nn.Module) -> None:
    """Make Dynamo ask about the layers of `model` again, if it has learnt to pass over them."""
    frames = torch._C._dynamo.eval_frame
    for code in filter(None, map(_layer_code, model.modules())):
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
        )


def _layer_code(module: Any) -> types.CodeType | None:
    forward: Any = getattr(type(module), "forward", None)
    has_weights = isinstance(module, torch.nn.Module) and bool(vars(module).get("_parameters"))
    return forward.__code__ if has_weights and getattr(forward, "__module__", "").startswith("torch.nn.") else None


def made_code(outcome: Any) -> bool:
    """Whether `Frame.trace` compiled anything. It passes over frames that have nothing to do with tensors."""
    return outcome.guarded_code is not None


def _failure(error: Exception) -> TraceFailure:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    explanation = next((line for line in lines if line.startswith("Explanation:")), "")
    reason = (
        lines[0].rstrip(":") + explanation.removeprefix("Explanation").replace("e.g. ", "").split(". ")[0][:200]
    ).rstrip(".: ")
    raises = isinstance(error, exc.TorchRuntimeError) or lines[0].startswith("Observed exception")
    return TraceFailure(reason, list(getattr(error, "real_stack", None) or _traced_stack(error)), not raises)


def _traced_stack(error: Exception) -> list[traceback.FrameSummary]:
    """Dynamo's internal errors do not say where in the user's code they arose, but their frames know."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return [each.frame_summary() for each in owners if isinstance(each, InstructionTranslatorBase)]


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    """For the length of one trace, mend the places where Dynamo and eager autocast do not agree."""
    trace_backward, enter = AutogradFunctionApplyVariable.trace_backward_graph, AutocastModeVariable.enter
    call_wrapper = WrapperUserFunctionVariable.call_function

    def trace_backward_without_autocast(*args: Any, **kwargs: Any) -> Any:
        """A custom backward runs after the call has ended."""
        with State.current().off().installed():
            return trace_backward(*args, **kwargs)

    def enter_and_return_self(self: Any, *args: Any) -> Any:
        """`with torch.autocast(...) as region` would give None."""
        enter(self, *args)
        return self

    def call_unless_scripted(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Dynamo would inline the Python source, but TorchScript has autocast rules of its own."""
        if isinstance(self.wrapper_obj, torch.jit.ScriptFunction) and State.current().enabled:
            break_graph(f"{self.wrapper_obj.name} is a TorchScript function")
        return call_wrapper(self, *args, **kwargs)

    with (
        mock.patch.object(AutogradFunctionApplyVariable, "trace_backward_graph", trace_backward_without_autocast),
        # Some versions would clear the cache between two graphs, where our own casts do not hear of it.
        mock.patch.dict(
            trace_rules.get_torch_obj_rule_map(), {torch.clear_autocast_cache: TorchInGraphFunctionVariable}
        ),
        mock.patch.object(AutocastModeVariable, "enter", enter_and_return_self),
        mock.patch.object(WrapperUserFunctionVariable, "call_function", call_unless_scripted),
    ):
        yield


def compiler(backend: Backend, on_frame: Callable[[Frame], Any]) -> Callable[[Any], Any]:
    """A decorator like `torch.compile`, which asks `on_frame` what to do with each new frame."""
    isolation = {"isolate_recompiles": True} if _can_isolate() else {}
    context: Any = torch._dynamo.optimize(backend, **isolation)
    if not hasattr(context, "callback"):  # Dynamo is switched off in this process
        return context
    convert = context.callback

    def callback(frame: Any, *rest: Any) -> Any:
        return on_frame(Frame(frame.f_code, frame.f_locals, lambda: convert(frame, *rest)))

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    callback.is_amp_fx = True  # type: ignore[attr-defined]
    context.callback = callback
    return context


def one_at_a_time() -> contextlib.AbstractContextManager[Any]:
    """Dynamo's own lock, which also protects what we patch while it traces."""
    return torch._dynamo.convert_frame.compile_lock


def _can_isolate() -> bool:
    return hasattr(torch._C._dynamo.eval_frame, "set_eval_frame_isolate_recompiles_id")


def fresh_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, but one of which Dynamo remembers nothing: no graphs, and no sizes."""
    code = function.__code__.replace(co_filename=f"<amp_fx entry {next(_unique)}>")
    return types.FunctionType(code, function.__globals__, function.__name__)


def recompile_limit(default: int) -> int:
    """The user's own setting of Dynamo's limit, if there is one."""
    limit = torch._dynamo.config.recompile_limit
    return default if limit == _DEFAULT_RECOMPILE_LIMIT else limit


def break_graph(reason: str) -> NoReturn:
    """End the graph before the call that Dynamo is evaluating."""
    raise exc.Unsupported(reason)


def ends_in_break() -> bool:
    """Whether the graph that a backend is being given stops short of the end of its frame."""
    return InstructionTranslator.current_tx().output.compile_subgraph_reason.graph_break


def objects_with_side_effects() -> list[Any] | None:
    """The plain objects whose attributes this frame sets, or None if it changes anything else."""
    effects = InstructionTranslator.current_tx().output.side_effects
    existing = (AttributeMutationExisting, ValueMutationExisting)
    changed = [each for each in effects._get_modified_vars() if isinstance(each.mutation_type, existing)]
    if effects.tensor_hooks or any(type(each) is not UserDefinedObjectVariable for each in changed):
        return None
    objects = [each.value for each in changed]  # type: ignore[attr-defined]
    return objects if all(hasattr(each, "__dict__") for each in objects) else None


def local_behind(placeholder: fx.Node) -> str | None:
    """The variable of the traced frame through which this input is reached; None for a global."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    while hasattr(source, "base"):
        source = source.base  # type: ignore[union-attr]
    return getattr(source, "local_name", None)


def stands_for_number(placeholder: fx.Node) -> bool:
    """Whether this input is a Python number that has changed between calls, which Dynamo passes as a new tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def as_static_input(value: Any) -> Any:
    """A fake of `value`, with which to add an input to the graph that is being compiled."""
    mode = torch._guards.TracingContext.get().fake_mode
    assert mode is not None
    return tensors.tree_map_only(torch.Tensor, lambda each: mode.from_tensor(each, static_shapes=True), value)


def backend_of(callback: Any) -> tuple[Backend, bool]:
    """The backend of a running `torch.compile`, and whether that has `fullgraph=True`."""
    fullgraph = False
    while hasattr(callback, "_torchdynamo_orig_backend"):
        fullgraph |= getattr(callback, "_one_graph", False)
        callback = callback._torchdynamo_orig_backend
    return callback, fullgraph
