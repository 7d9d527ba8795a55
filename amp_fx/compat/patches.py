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

    # While Dynamo traces
    CUSTOM_BACKWARD = (
        f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph",
        "it runs after the call has ended, and so without autocast",
    )
    ENTER_AUTOCAST = (f"{_VARIABLES}.ctx_manager:AutocastModeVariable.enter", "`with ... as region` would give None")
    SCRIPT_FUNCTION = (
        f"{_VARIABLES}.functions:WrapperUserFunctionVariable.call_function",
        "its source would be inlined, but TorchScript has autocast rules of its own",
    )
    SCRIPT_MODULE = (f"{_VARIABLES}.builder:VariableBuilder.wrap_module", "this graph break bypasses a policy")
    OBJECT_RULES = (
        "torch._dynamo.trace_rules:get_torch_obj_rule_map",
        "some versions would clear autocast's cache between two graphs, where our casts do not hear of it",
    )
    SKIPPED_CODE = ("torch._dynamo.trace_rules:check", "PyTorch's own layers would be passed over, with their casts")
    MARKING_GUARD = (
        "torch._dynamo.guards:GuardManager.add_dimension_marking_guard|",
        "a later `mark_dynamic` would only ask for another graph with the same results",
    )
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
        module, _, path = self.target.partition(":")
        cls, _, names = path.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):
            owner = pkgutil.resolve_name(f"{module}:{cls}")
            return next(((owner, name) for name in names.split("|") if hasattr(owner, name)), None)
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
    "optimize_ddp": (False, "it would hand us the graph in pieces"),
    "skip_fwd_side_effects_in_bwd_under_checkpoint": (True, "or a checkpoint with a side effect is a break"),
    "suppress_errors": (False, "an internal error must reach us"),
    "skip_guards_on_constant_func_defaults": (False, "a graph would outlive new defaults"),
    "skip_nnmodule_hook_guards": (False, "or a new hook"),
    "skip_no_tensor_aliasing_guards_on_parameters": (False, "or newly tied weights"),
    "skip_tensor_guards_with_matching_dict_tags": (False, "or `.double()`"),
    "use_recursive_dict_tags_for_guards": (False, "likewise"),
}


@functools.cache
def missing() -> list[str]:
    """What the two tables name and this torch lacks. This loads Dynamo."""
    try:
        import amp_fx.compat.dynamo  # noqa: F401
    except (ImportError, AttributeError) as error:
        return [str(error)]
    patches = [each.target for each in Patch if each.is_needed and each.place is None]
    return patches + [
        f"torch._dynamo.config.{name}" for name in DYNAMO_SETTINGS if not hasattr(torch._dynamo.config, name)
    ]
