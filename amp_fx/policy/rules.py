"""What each rule does to one call of an aten operator. The meanings are those of PyTorch's autocast."""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import dispatcher
from amp_fx.compat.dispatcher import Op
from amp_fx.support.errors import AmpFxError, ArgumentError, suggestion
from amp_fx.support.invocation import Invocation


class Rule(enum.StrEnum):
    """How an operator's precision is chosen."""

    LOWER = "lower"
    FP32 = "fp32"
    FP32_SET_OPT_DTYPE = "fp32_set_opt_dtype"
    FP32_APPEND_DTYPE = "fp32_append_dtype"
    PROMOTE = "promote"
    BANNED = "banned"
    KEEP = "keep"

    @classmethod
    def parse(cls, name: Any) -> "Rule":
        """The rule with this name, in any letter case."""
        text = str(name).strip().lower()
        if isinstance(name, str) and text in list(cls):
            return cls(text)
        hint = suggestion(text.replace("float32", "fp32"), map(str, cls))
        raise ArgumentError(f"Unknown rule {name!r}.{hint} The rules are {', '.join(cls)}.")


@dataclass(frozen=True)
class Effect:
    """What a rule changes in a call: at most one of the two."""

    cast_to: torch.dtype | None = None
    overload: Op | None = None  # to be called with dtype=torch.float32


def is_eligible(value: Any, device: str) -> bool:
    """Whether any rule may cast `value`."""
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and value.device.type == device
    )


def effect_of(rule: Rule, call: Invocation, device: str, low: torch.dtype) -> Effect:
    """What `rule` does to `call`, in a region that lowers `device` to `low`."""
    match rule:
        case Rule.LOWER:
            return Effect(cast_to=low)
        case Rule.FP32:
            return Effect(cast_to=torch.float32)
        case Rule.PROMOTE:
            return Effect(cast_to=widest(list(call.tensors()), device, low))
        case Rule.FP32_SET_OPT_DTYPE | Rule.FP32_APPEND_DTYPE:
            overload = dtype_overload(call.op)
            if overload is None:
                return Effect(cast_to=torch.float32)
            first = next(call.tensors(), None)
            if first is not None and is_eligible(first, device) and call.named().get("dtype") is None:
                return Effect(overload=None if first.dtype == torch.float32 else overload)
    return Effect()


def widest(values: list[Any], device: str, low: torch.dtype) -> torch.dtype:
    """The dtype that the `promote` rule picks."""
    found = low
    for value in values:
        if not is_eligible(value, device) or found == torch.float32:
            continue
        if value.dtype not in (low, torch.float32):
            raise AmpFxError(
                f"A {value.dtype} tensor cannot be promoted in a {low} region, and eager autocast refuses "
                f"it too. Cast it to {low} or torch.float32 first."
            )
        found = value.dtype
    return found


def dtype_overload(op: Op) -> Op | None:
    """`op` if it takes a dtype, or else its sibling that differs only in taking one."""
    names = _argument_names(op)
    if "dtype" in names:
        return op
    siblings = dispatcher.overloads(dispatcher.packet_name(op))
    return next((each for each in siblings if _argument_names(each) == [*names, "dtype"]), None)


def with_fp32_result(call: Invocation, overload: Op) -> Invocation:
    """`call`, sent to `overload` with `dtype=torch.float32`."""
    # The dispatcher drops arguments that equal their defaults, and the sibling may have no defaults.
    arguments = dispatcher.schema(call.op).arguments
    named = {each.name: each.default_value for each in arguments if each.has_default_value()} | call.named()
    first = named.pop(arguments[0].name)
    return Invocation(overload, (first,), named | {"dtype": torch.float32})


def ban_message(operator: str) -> str:
    """Why a banned operator was refused, and what to do."""
    if operator.endswith("binary_cross_entropy"):
        return (
            "binary_cross_entropy and BCELoss are unsafe in mixed precision. Use "
            "binary_cross_entropy_with_logits or BCEWithLogitsLoss, or call it in a disabled region."
        )
    return f"The policy bans {operator}. Call it in a disabled region, or override its rule."


def _argument_names(op: Op) -> list[str]:
    return [argument.name for argument in dispatcher.schema(op).arguments]
