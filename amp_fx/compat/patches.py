"""Everything that amp_fx changes in torch, and why. Nothing else in the package assigns to torch's attributes."""

import contextlib
import enum
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from amp_fx.compat import overlay

_VARIABLES = "torch._dynamo.variables"


class Patch(enum.Enum):
    """An attribute that is replaced for a while. Where versions differ, each of its names is given.

    The last name is empty if some supported versions have none of the others, and need no patch.
    """

    # During a call
    FAST_PATH = (
        "torch.backends.mha:_is_fastpath_enabled",
        "the fused encoder path ignores the CPU's autocast, and is off under CUDA's",
    )
    CHECKPOINT = (
        "torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl|_checkpoint_without_reentrant_generator",
        "a recomputation must follow the policy",
    )
    REENTRANT_CHECKPOINT = ("torch.utils.checkpoint:CheckpointFunction", "likewise")
    CLEAR_CACHE = ("torch:clear_autocast_cache", "Python outside a graph must be able to drop our casts of weights too")
    STANCE = (
        "torch._dynamo.eval_frame:_callback_from_stance",
        "a stance that delays or replaces the backend would replace the lowering",
    )
    MODULE_CALL = ("torch.nn:Module._compiled_call_impl", "the modules that a method calls run as graphs")

    # While any tracer runs
    CUDA_AVAILABLE = (
        "torch.cuda.amp.common:amp_definitely_not_available",
        "a CUDA region would switch itself off on a host with no GPU",
    )
    CUDA_BFLOAT16 = ("torch.cuda:is_bf16_supported", "likewise")
    AUTOGRAD_FUNCTION = (
        "torch.autograd.function:Function.apply",
        "tracers other than Dynamo drop a custom backward without a word",
    )

    IS_COMPILING = ("torch.compiler:_is_compiling_flag", "an exported graph is compared with the path that it took")

    # While a .pt2 file is read
    CONTAINER_NAMES = (
        "torch.utils._pytree:SERIALIZED_TYPE_TO_PYTHON_TYPE",
        "a file may name the output class of a library that is not loaded, and a dictionary has the same items",
    )

    # While Dynamo traces
    CUSTOM_BACKWARD = (
        f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph",
        "it runs after the call has ended, and so without autocast",
    )
    ENTER_AUTOCAST = (f"{_VARIABLES}.ctx_manager:AutocastModeVariable.enter", "`with ... as region` would give None")
    STEP = (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step",
        "a branch on a mask can be a guard; a graph has no `except`; a coroutine would be run to its end; "
        "one lookup in a set would guard all its members",
    )
    CALL = (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
        "the eager paths of libraries ask about CUDA graphs, and use operators that fake tensors lack",
    )
    RUN = (
        "torch._dynamo.symbolic_convert:InstructionTranslator.run",
        "tracing needs dispatch keys that the guards must not ask for",
    )
    DYNAMIC_SIZES = (
        f"{_VARIABLES}.builder:_automatic_dynamic",
        "Dynamo's own dynamic=True would make every number symbolic too, which slows each call",
    )
    FAILED_GUARDS = ("torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons", "our log says them too")
    HANDLERS = (
        f"{_VARIABLES}.torch:TorchInGraphFunctionVariable._get_handlers",
        "libraries take other paths when told that they are traced; some operators would be split, and round twice",
    )
    ADD_ = (f"{_VARIABLES}.tensor:TensorVariable.method_add_", "it would be split")
    ADDCMUL_ = (f"{_VARIABLES}.tensor:TensorVariable.method_addcmul_", "likewise")
    ADDCDIV_ = (f"{_VARIABLES}.tensor:TensorVariable.method_addcdiv_", "likewise")
    VALUES = (f"{_VARIABLES}.builder:VariableBuilder._wrap", "NumPy's values would become tensors, and promote as such")
    NUMPY_CALL = (f"{_VARIABLES}.misc:NumpyVariable.call_function", "likewise")
    TO_NUMPY = (f"{_VARIABLES}.tensor:NumpyNdarrayVariable.create", "likewise")
    RANDOM = (f"{_VARIABLES}.misc:RandomVariable.call_method", "a shuffle would be the same in each call")
    GENERATOR = (f"{_VARIABLES}.functions:LocalGeneratorObjectVariable.reconstruct", "it would be run to its end")
    RETURNED_GENERATOR = (
        "torch._dynamo.symbolic_convert:InstructionTranslator.replace_tos_if_return_is_generator",
        "likewise",
    )
    STREAM = (f"{_VARIABLES}.streams:StreamContextVariable.enter", "the block would be only an annotation")
    CONTEXT_VARIABLE = (
        f"{_VARIABLES}:misc.ContextVarVariable.call_method|UserDefinedObjectVariable.call_method",
        "the eager paths of libraries set them, which would be a graph break",
    )
    LOGGER = (
        f"{_VARIABLES}.misc:LoggingLoggerVariable.call_method",
        "and they log, which can wait for the graph's end",
    )
    WRAPPED_FUNCTION = (
        f"{_VARIABLES}.functions:WrapperUserFunctionVariable.call_function",
        "the source would be inlined, past the autocast rules of TorchScript or the backend of a torch.compile",
    )
    MODULES = (
        f"{_VARIABLES}.builder:VariableBuilder.wrap_module",
        "likewise, and an edit of a GraphModule is not seen",
    )
    OBJECT_RULES = (
        "torch._dynamo.trace_rules:get_torch_obj_rule_map",
        "some versions would clear autocast's cache between two graphs, where our casts do not hear of it",
    )
    SKIPPED_CODE = ("torch._dynamo.trace_rules:check", "PyTorch's own layers would be passed over, with their casts")
    MARKING_GUARD = (
        "torch._dynamo.guards:GuardManager.add_dimension_marking_guard|",
        "a later `mark_dynamic` would only ask for another graph with the same results",
    )
    GROUPED_PRODUCT = (
        "torch._meta_registrations:_meta_grouped_mm_common|",
        "the fake kernel refuses float32, which the real one takes, and the experts of transformers use",
    )
    FAKE_ERRORS = ("torch._subclasses.fake_tensor:log.exception", "the real call raises, and needs no log before it")
    ADVICE = ("torch._dynamo.utils:warn_once", "it is for users of torch.compile, about their libraries' code")
    GUARD_TIMING = (
        "torch._dynamo.guards:profile_guard_manager|",
        "timing each new set of guards, for the logs, is an eighth of a small capture",
    )

    # For good, and with no effect outside a call
    HIGHER_ORDER_KEYS = (
        "torch._ops:_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS",
        "higher-order operators are dispatched in Python, which must pass through our dispatch key",
    )

    def __init__(self, target: str, reason: str) -> None:
        self.target, self.reason = target, reason
        self.is_needed = not target.endswith("|")

    @functools.cached_property
    def place(self) -> tuple[object, str] | None:
        """The owner of the attribute and its name, if this torch has it."""
        module, _, paths = self.target.partition(":")
        for path in filter(None, paths.split("|")):
            with contextlib.suppress(ImportError, AttributeError):
                parent, _, name = path.rpartition(".")
                getattr(owner := pkgutil.resolve_name(f"{module}:{parent}"), name)
                return owner, name
        return None

    def applied(self, substitute: Callable[[Any], object]) -> contextlib.AbstractContextManager[None]:
        """Replace the attribute by `substitute(original)`, if this torch has it."""
        if self.place is None:
            return contextlib.nullcontext()
        owner, name = self.place
        return overlay.replaced(
            owner, name, lambda found: substitute(getattr(owner, name) if found is overlay.ABSENT else found)
        )


# Dynamo's settings while it traces for us: the value, and the reason.
DYNAMO_SETTINGS: dict[str, tuple[object, str]] = {
    "accumulated_recompile_limit": (2**62, "graphs are counted by us, for each model"),
    "recompile_limit": (2**62, "likewise"),
    "allow_rnn": (True, "recurrent layers have casts too"),
    "allow_unspec_int_on_nn_module": (True, "a step counter would need a graph for each value"),
    "capture_scalar_outputs": (True, "for a whole graph; where a break is allowed, that is the cheaper way"),
    "capture_dynamic_output_shape_ops": (True, "likewise"),
    "enable_dynamo_decompositions": (False, "a split operator rounds twice, and can overflow on the way"),
    "optimize_ddp": (False, "it would hand us the graph in pieces"),
    "skip_fwd_side_effects_in_bwd_under_checkpoint": (True, "or a checkpoint with a side effect is a break"),
    "record_runtime_overhead": (False, "marking it for the profiler is a part of it"),
    "suppress_errors": (False, "an internal error must reach us"),
    "skip_guards_on_constant_func_defaults": (False, "a graph would outlive new defaults"),
    "skip_nnmodule_hook_guards": (False, "or a new hook"),
    "skip_no_tensor_aliasing_guards_on_parameters": (False, "or newly tied weights"),
    "skip_tensor_guards_with_matching_dict_tags": (False, "or `.double()`"),
    "use_recursive_dict_tags_for_guards": (False, "likewise"),
}
_NEWER_SETTINGS = {"enable_dynamo_decompositions"}  # for a torch that lacks these, patches do the same


@functools.cache
def missing() -> list[str]:
    """What the two tables name and this torch lacks. This loads Dynamo."""
    try:
        import amp_fx.compat.dynamo  # noqa: F401
    except (ImportError, AttributeError) as error:
        return [str(error)]
    patches = [each.target for each in Patch if each.is_needed and each.place is None]
    settings = (name for name in DYNAMO_SETTINGS if name not in _NEWER_SETTINGS)
    return patches + [f"torch._dynamo.config.{name}" for name in settings if not hasattr(torch._dynamo.config, name)]
