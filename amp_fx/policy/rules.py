"""What each rule does to one call of an aten operator. The meanings are those of PyTorch's autocast."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeGuard, assert_never

import torch
from torch import Tensor

from amp_fx.compat import dispatcher
from amp_fx.compat.dispatcher import Op
from amp_fx.policy.products import Float8Product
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
    def parse(cls, name: object) -> "Rule":
        """The rule with this name, in any letter case."""
        text = str(name).strip().lower()
        if isinstance(name, str) and text in list(cls):
            return cls(text)
        hint = suggestion(text.replace("float32", "fp32"), map(str, cls))
        raise ArgumentError(f"Unknown rule {name!r}.{hint} The rules are {', '.join(cls)}.")


class Precision(enum.Enum):
    """The dtype to which a rule casts operands."""

    LOW = enum.auto()
    FP32 = enum.auto()
    WIDEST = enum.auto()

    def fixed_dtype(self, low: torch.dtype) -> torch.dtype | None:
        """The dtype in a region that lowers to `low`. None if it is the `widest` of the operands."""
        return {Precision.LOW: low, Precision.FP32: torch.float32, Precision.WIDEST: None}[self]


class Demand(enum.Enum):
    """What a rule does if it does not cast operands."""

    NOTHING = enum.auto()
    FP32_RESULT = enum.auto()  # through the operator's dtype argument
    REFUSAL = enum.auto()


# What each rule means. Given a new kind of meaning or of `Effect`, mypy names each `match` that has
# to learn it, and each raises until it has. Reports only compare meanings, so check them by hand.
Meaning = Precision | Demand
_MEANINGS: dict[Rule, Meaning] = {
    Rule.LOWER: Precision.LOW,
    Rule.FP32: Precision.FP32,
    Rule.FP32_SET_OPT_DTYPE: Demand.FP32_RESULT,
    Rule.FP32_APPEND_DTYPE: Demand.FP32_RESULT,
    Rule.PROMOTE: Precision.WIDEST,
    Rule.BANNED: Demand.REFUSAL,
    Rule.KEEP: Demand.NOTHING,
}


@dataclass(frozen=True)
class CastOperands:
    """Cast each eligible operand to `dtype`."""

    dtype: torch.dtype


@dataclass(frozen=True)
class CallInstead:
    """Make this other call, on the same tensors."""

    call: Invocation


Effect = CastOperands | CallInstead | Float8Product | None  # a meaning, for one call whose operands are known


def meaning_of(rule: Rule) -> Meaning:
    """What `rule` asks of any call."""
    if rule not in _MEANINGS:
        raise AmpFxError(f"amp_fx does not know what the rule '{rule}' means.")
    return _MEANINGS[rule]


def is_eligible(value: object, device: str) -> TypeGuard[Tensor]:
    """Whether any rule may cast `value`."""
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and value.device.type == device
    )


def effect_of(rule: Rule, call: Invocation, device: str, low: torch.dtype) -> Effect:
    """What `rule` does to `call`, in a region that lowers `device` to `low`. A refusal is the caller's to raise."""
    match meaning := meaning_of(rule):
        case Precision():
            return CastOperands(meaning.fixed_dtype(low) or widest(call.tensors(), device, low))
        case Demand.FP32_RESULT:
            if (overload := dtype_overload(call.op)) is None:
                return CastOperands(torch.float32)
            first = next(iter(call.tensors()), None)
            if is_eligible(first, device) and first.dtype != torch.float32 and call.named().get("dtype") is None:
                return CallInstead(with_fp32_result(call, overload))
            return None
        case Demand.NOTHING | Demand.REFUSAL:
            return None
        case _:
            assert_never(meaning)


def refuses(rule: Rule | None) -> bool:
    """Whether a call under `rule` is an error."""
    return rule is not None and meaning_of(rule) is Demand.REFUSAL


def widest(values: Iterable[object], device: str, low: torch.dtype) -> torch.dtype:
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
    return next((sibling for sibling in siblings if _argument_names(sibling) == [*names, "dtype"]), None)


def with_fp32_result(call: Invocation, overload: Op) -> Invocation:
    """`call`, sent to `overload` with `dtype=torch.float32`."""
    # The dispatcher drops arguments that equal their defaults, and the sibling may have no defaults.
    arguments = dispatcher.schema(call.op).arguments
    named = {
        argument.name: argument.default_value for argument in arguments if argument.has_default_value()
    } | call.named()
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
