"""The built-in tables against the installed dispatcher, operator by operator."""

import itertools

import pytest
import torch
from oracle import BF16, FP16, FP32, forced_autocast
from torch._subclasses.fake_tensor import FakeTensorMode

from amp_fx import Policy
from amp_fx.compat import dispatcher
from amp_fx.compat.state import State
from amp_fx.policy import Rule, operators, rules
from amp_fx.policy.operators import ENDS_IN
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime import context, eager
from amp_fx.support.invocation import Invocation

DEVICES = ["cpu", "cuda", "xpu", "mps", "mtia", "maia"]


def aten_ops(names):
    found = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    return [dispatcher.find_op(f"aten.{packet}.{overload or 'default'}") for packet, _, overload in found]


@pytest.mark.parametrize("device", DEVICES)
def test_exactly_the_operators_with_a_kernel_have_a_row(device):
    rulebook = Rulebook(device, Policy.load(device))
    verdicts = {op: rulebook.verdict(op, device) for op in aten_ops(dispatcher.all_op_names()) if op}
    with_kernel = set(aten_ops(dispatcher.autocast_op_names(device)))
    assert len(with_kernel) > 90
    through_others = {op for op in verdicts if str(op).endswith(".vec") or dispatcher.packet_name(op) in ENDS_IN}
    assert {op for op, verdict in verdicts.items() if verdict} - through_others == with_kernel - through_others
    left_to_autocast = {dispatcher.packet_name(op) for op in with_kernel if verdicts[op].rule is None}
    assert left_to_autocast <= {"aten._cudnn_rnn"}


class Arrived(Exception):
    pass


def made_up_call(op, device, dtypes):
    """Arguments of the right types. Their shapes do not matter, since the call is stopped on arrival."""
    next_dtype = itertools.cycle(dtypes).__next__
    makers = {
        "Tensor": lambda: torch.empty(2, 2, dtype=next_dtype(), device=device),
        "List[Tensor]": lambda: [makers["Tensor"](), makers["Tensor"]()],
        "List[Optional[Tensor]]": lambda: [],
        "List[int]": lambda: [1],
        "Optional[Tensor]": lambda: makers["Tensor"](),
        "float": lambda: 1.0,
        "bool": lambda: False,
        "str": lambda: "",
    }
    required = [each for each in op._schema.arguments if not each.has_default_value()]
    values = {
        each.name: makers.get(str(each.type), lambda each=each: None if "Optional" in str(each.type) else 1)()
        for each in required
    }
    keywords = {each.name: values.pop(each.name) for each in required if each.kwarg_only}
    return Invocation(op, tuple(values.values()), keywords)


def summary(call):
    return call.op, [each.dtype for each in call.tensors()], call.named().get("dtype")


def after_pytorchs_kernel(call, device):
    """The call that PyTorch's autocast kernel makes in its turn."""
    started = []

    def observer(call, invocation, pass_on):
        if started:
            raise Arrived(summary(invocation))
        started.append(True)
        return pass_on(True)

    state = State.current()
    running = context.running(context.Call(Rulebook("cpu", Policy.load("cpu")), handler=observer), state)
    with running, forced_autocast(device, FP16), pytest.raises((Arrived, RuntimeError)) as caught:
        call()
    return caught.value.args[0] if caught.type is Arrived else "refused"


def after_our_rule(rule, call, device):
    if rule is Rule.BANNED:
        return "refused"
    match rules.effect_of(rule, call, device, FP16):
        case rules.CallInstead(other):
            return summary(other)
        case rules.CastOperands(dtype):
            return summary(call.map(lambda each: each.to(dtype)))
    return summary(call)


@pytest.mark.parametrize("device", ["cpu", "cuda", "xpu", "mps"])
def test_each_row_does_what_pytorchs_kernel_does(device):
    rulebook = Rulebook(device, Policy.load(device))
    eager.watch(rulebook)
    dispatcher.intercept(dispatcher.EVERY_RULE, operators.dispatcher_names("aten.norm"), eager._kernel)
    checked = 0
    with FakeTensorMode():
        for op in aten_ops(dispatcher.autocast_op_names(device)):
            if "_cudnn_rnn" in op.name():  # its kernel also repacks the weights, so it is left to autocast
                assert rulebook.verdict(op, device).rule is None
                continue
            if "dimname" in op.name().lower() or "names_" in op.name():  # named tensors cannot be faked
                continue
            rule = rulebook.verdict(op, device).rule
            sets_dtype = rule in (Rule.FP32_SET_OPT_DTYPE, Rule.FP32_APPEND_DTYPE)
            for dtypes in [[FP16], [FP16, FP32]] + [[FP32], [FP32, BF16]] * (not sets_dtype):
                call = made_up_call(op, device, dtypes)
                assert after_our_rule(rule, call, device) == after_pytorchs_kernel(call, device), (op, rule)
                checked += 1
    assert checked > 300
