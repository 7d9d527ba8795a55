"""Random programs against eager autocast. `--programs 5000` makes a long run."""

import copy
import itertools
import linecache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, reject, seed, settings
from hypothesis import strategies as st
from oracle import BF16, FP32, FP64, Model, assert_same, casts, eager, observed, transform, weight
from torch import fx

import amp_fx

# Every value is a 48 by 48 matrix, which is large enough for casts to be shared.
EXPRESSIONS = [
    "{a} @ {b}",
    "F.linear({a}, {b}, m.bias)",
    "torch.addmm({a}, {b}, {c})",
    "torch.einsum('ij,kj->ik', {a}, {b})",
    "torch.tensordot({a}, {b}, 1)",
    "F.scaled_dot_product_attention({a}[None], {b}[None], {c}[None])[0]",
    "F.pad({a}[None], (1, 0), 'reflect')[0, :, :-1]",
    "F.mse_loss({a}, {b}, reduction='none')",
    "{a} + {b}.tanh().prod(0)",
    "torch.cat([{a}[:20], {b}[20:]])",
    "torch.stack([{a}, {b}]).sum(0)",
    "{a} * {b}",
    "{a}.softmax(-1)",
    "F.layer_norm({a}, (48,))",
    "{a}.t()",
    "{a}.view_as({a})",
    "{a}.contiguous()",
    "{a}.detach()",
    "{a}.float()",
    "{a}.bfloat16()",
    "{a}.to({b}.dtype)",
    "{a}.clone()",
    "F.dropout({a}, 0.2, m.training)",
    "torch.einsum('ij,jk->ik', m.u, m.v)",
    "torch.tensordot(m.v, m.u, 1)",
    "(m.u * m.gain).t()",
    "torch.addcdiv({a}, {b}, {c}.abs() + 1, value=0.3)",
    "torch.add({a}, {b}, alpha=m.gain)",
    "torch.addmm({a}, {b}, {c}, beta=0.5, alpha=m.gain)",
    "torch.lerp({a}, {b}.to({a}.dtype), 0.3)",
    "(1 - {a} / 3) ** 2",
]
WRITES = [
    "{a}.mul_(0.5)",
    "{a}[0] = 1",
    "{a}.t()[:2].add_({b}[:2].detach())",
    "{a}.addcmul_({b}.detach(), {c}.detach(), value=0.01)",
    "{a}.add_({b}.detach(), alpha=0.3)",
    "{a} += {b}",
]
CHANGES = [
    lambda model: None,
    lambda model: model.train(not model.training),
    lambda model: setattr(model, "gain", 0.25),
    lambda model: model.u.requires_grad_(False),
    lambda model: model.v.data.mul_(0.5),
    lambda model: setattr(model, "v", torch.nn.Parameter(model.v.detach().flip(0))),
    lambda model: model.register_forward_hook(lambda module, inputs, outputs: outputs[::-1]),
]
CONTEXTS = [
    "torch.autocast('cpu', enabled=False)",
    "torch.autocast('cpu')",
    "torch.autocast('cpu', cache_enabled=False)",
    "torch.autocast('cuda', enabled=False)",
    "torch.no_grad()",
    "torch.enable_grad()",
]
NUMBER = itertools.count()


@st.composite
def programs(draw):
    # Weights are never written to, nor are views of them, since eager would then use a stale cast.
    weights, names, lines, depth = ["m.u", "m.v", "m.u", "x[1]"], ["x[0]", "m.state"], [], 1
    for step in range(draw(st.integers(2, 7))):
        depth = draw(st.integers(1, depth))
        if depth < 4 and draw(st.integers(0, 3)) == 0:
            lines.append("    " * depth + f"with {draw(st.sampled_from(CONTEXTS))}:")
            depth += 1
        picks = {key: draw(st.sampled_from(names + weights)) for key in "abc"}
        if draw(st.integers(0, 5)) == 0:
            target = draw(st.sampled_from(names))
            line = draw(st.sampled_from(WRITES if target.startswith("v") else WRITES[:-1])).format(
                **picks | {"a": target}
            )
        else:
            expression = draw(st.sampled_from(EXPRESSIONS))
            line = f"v{step} = " + expression.format(**picks)
            is_alias = (
                expression.startswith(("{a}.", "F.dropout")) and picks["a"] in weights and "softmax" not in expression
            )
            (weights if is_alias else names).append(f"v{step}")
        lines.append("    " * depth + line)
    results = [name for name in names + weights if name.startswith("v")]
    return "\n".join(["def forward(m, x):", *lines, f"    return [{', '.join([*results, 'x[0].float() @ m.u'])}]", ""])


class Program(Model):
    gain = 0.5

    def repeat(self, x):
        return repeated(self, x)


def repeated(call, x):
    """Each result is written to, as a caller may. That must not reach a later call, unless it does in eager."""
    seen = []
    for _ in range(3):
        results = call(x)
        seen.append([each.detach().clone() for each in results])
        for each in results:
            if not any(each.untyped_storage() is w.untyped_storage() for w in (call.u, call.v, x[1])):
                each.detach().mul_(0.5)
    return seen


def build(text):
    name, scope = f"<program {next(NUMBER)}>", {"torch": torch, "F": F, "__name__": __name__}
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    exec(compile(text, name, "exec"), scope)
    torch.manual_seed(0)
    return Program(scope["forward"], u=weight(48, 48), v=weight(48, 48), bias=weight(48), state=torch.randn(48, 48))


@pytest.mark.parametrize("part", range(10))
def test_random_programs(part, request):
    wanted, valid, lowered = request.config.getoption("--programs") // 10, set(), set()

    @seed(part)
    @settings(
        max_examples=wanted,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(
        programs(), st.sampled_from([FP32, FP32, BF16, FP64]), st.booleans(), st.booleans(), st.sampled_from(CHANGES)
    )
    def check(text, dtype, needs_grad, examples, change):
        assume(text not in valid)
        model = build(text)
        x = [torch.randn(48, 48).to(dtype), torch.randn(48, 48, requires_grad=needs_grad)]
        reference, fresh = copy.deepcopy(model), copy.deepcopy(model).eval()
        try:
            expected = observed(reference, eager(reference), (x,))
            change(reference)
            changed = observed(reference, eager(reference), (x,), steps=1)
        except RuntimeError:  # such as mixed dtypes in a disabled region, or a write to what backward needs
            reject()

        mixed = transform(model, x, examples=examples, fullgraph=True, recompute=len(valid) % 2 == 1)
        assert_same(observed(model, mixed, (x,)), expected)
        if len(valid) % 10 == 0:
            assert len(casts(transform(mixed, x))) == len(casts(mixed))
        change(model)
        assert_same(observed(model, mixed, (x,), steps=1), changed)
        x = [each.detach() for each in x]
        with torch.no_grad():
            results = eager(copy.deepcopy(fresh))(copy.deepcopy(x))
            lowered.add(results[-1].dtype)
            repeats = eager(copy.deepcopy(fresh).repeat)(copy.deepcopy(x))
            assert_same(repeated(amp_fx.freeze(transform(fresh, x, examples=examples)), copy.deepcopy(x)), repeats)
            assert_same(amp_fx.transform(copy.deepcopy(fresh), "cpu").repeat(copy.deepcopy(x)), repeats)
            assert_same(fx.Interpreter(amp_fx.transform(fresh, "cpu")).run(copy.deepcopy(x)), results)
        valid.add(text)

    check()
    print(f"{len(valid)} programs")
    assert len(valid) >= wanted and lowered == {BF16}


OVERRIDES = st.tuples(
    st.sampled_from(["fp32", "keep", "lower"]),
    st.lists(st.text() | st.sampled_from([torch.nn.Linear, Model]), max_size=3),
    st.lists(st.sampled_from(["mm", F.gelu, torch.ops.aten.sum.default, F.interpolate]), max_size=3),
    st.none() | st.text(),
).filter(lambda override: override[1] or override[2])


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.sampled_from(["cpu", "cuda", "xla"]), st.lists(OVERRIDES, max_size=4))
def test_a_policy_survives_save_and_load(tmp_path_factory, table, overrides):
    policy, path = amp_fx.Policy.load(table), tmp_path_factory.getbasetemp() / "random.toml"
    for rule, modules, ops, reason in overrides:
        policy = policy.override(rule, modules=modules or None, ops=ops or None, reason=reason)
    policy.save(path)
    assert amp_fx.Policy.load(path) == policy
