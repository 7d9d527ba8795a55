"""Each model has one planted fault between two healthy layers. It must be found, and nothing else."""

import copy
import warnings

import pytest
import torch
from oracle import BF16, FP16, Model, assert_same, mlp, relative_error, weight
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import amp_fx


def scaled(factor):
    layer = nn.Linear(16, 16, bias=False)
    layer.weight.data = nn.init.orthogonal_(layer.weight.data) * factor
    return layer


def planted(body, **parts):
    return nn.Sequential(scaled(1), Model(body, **parts), scaled(1))


def masked(m, x):
    scores = x @ x.t() / 16
    return scores.masked_fill(m.hide, torch.finfo(torch.float32).min).softmax(-1) @ x


def added_mask(m, x):
    return torch.addmm(m.hide * torch.finfo(torch.float32).min, x, x.t(), alpha=1 / 16).softmax(-1) @ x


def epsilon(m, x):
    h = x * m.keep
    return h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-12)


def long_sum(m, x):
    total = x
    for _ in range(400):
        total = total + x.detach().sign() * 0.01
    return total


HIDE = torch.ones(8, 8, dtype=torch.bool).triu()
FAULTS = {
    "overflow": (
        FP16,
        lambda: planted(lambda m, x: m.norm(m.up(x).float()), up=scaled(1e5), norm=nn.LayerNorm(16)),
        {"1.up"},
    ),
    "near the limit": (FP16, lambda: planted(lambda m, x: m.up(x).float() / 1e4, up=scaled(1e4)), {"1.up"}),
    "downstream": (
        FP16,
        lambda: planted(lambda m, x: m.down(m.up(x * 100).relu()), up=scaled(1e3), down=scaled(1e-3)),
        {"1.up", "1.down"},
    ),
    "a large weight": (FP16, lambda: planted(lambda m, x: m.up(x * 1e-3), up=scaled(1e6)), {"1.up"}),
    "a tiny weight": (FP16, lambda: planted(lambda m, x: m.down(x).float() * 1e8, down=scaled(1e-8)), {"1.down"}),
    "an operator in a module": (
        FP16,
        lambda: planted(lambda m, x: (m.up(x) ** 2).float().sqrt() / 1e3, up=scaled(1e3)),
        {"pow in 1"},
    ),
    "a mask constant": (FP16, lambda: planted(masked, hide=HIDE), {"masked_fill in 1"}),
    "a mask tensor": (FP16, lambda: planted(added_mask, hide=HIDE), {"addmm in 1"}),
    "an epsilon": (FP16, lambda: planted(epsilon, keep=torch.arange(8)[:, None] > 0), {"mul in 1"}),
    "rotary angles": (
        BF16,
        lambda: planted(
            lambda m, x: m.q(x) * (m.places @ m.rates).cos(),
            q=scaled(1),
            places=torch.arange(4001.0, 4009)[:, None],
            rates=torch.logspace(0, -2, 16)[None],
        ),
        {"matmul in 1"},
    ),
    "a long reduction": (BF16, lambda: planted(long_sum), {"add in 1"}),
}


def data(count=3):
    return [torch.randn(8, 16) for _ in range(count)]


def in_fp32(policy):
    return {str(each) for each in policy.overrides if each.rule == "fp32"}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_planted_fault_is_found(fault, tmp_path):
    dtype, build, expected = FAULTS[fault]
    model, (x,) = build(), data(1)
    policy = amp_fx.tune(model, data(), "cpu", dtype)
    assert in_fp32(policy) == expected and all(each.reason for each in policy.overrides)
    policy.save(tmp_path / "policy.toml")
    result = amp_fx.transform(model, "cpu", dtype, policy=tmp_path / "policy.toml")(x)
    assert relative_error(result, model(x)) < (5e-3 if dtype == FP16 else 4e-2)


def test_a_healthy_model_with_its_own_mask_needs_nothing():
    def forward(m, x):
        scores = x @ x.t() / 16
        return (scores + m.hide.to(scores.dtype) * torch.finfo(scores.dtype).min / 1).softmax(-1) @ x

    assert not amp_fx.tune(planted(forward, hide=HIDE.triu(1)), data(), "cpu", FP16).overrides


def test_headroom_is_adjustable():
    assert not amp_fx.tune(FAULTS["near the limit"][1](), data(), "cpu", FP16, headroom=1).overrides


def test_an_in_place_overflow_is_traced_to_its_producer():
    model = planted(lambda m, x: m.fc(x).mul_(1e5).float() / 1e5, fc=scaled(1))
    assert in_fp32(amp_fx.tune(model, data(), "cpu", FP16)) == {"1.fc"}


@pytest.mark.parametrize("factor", [1e6, 1e-9])
def test_gradients_are_held_to_the_same_tests(factor):
    model = Model(lambda m, x: (m.a(x), m.b(x)), a=scaled(1), b=scaled(1))
    policy = amp_fx.tune(
        model, data(), "cpu", FP16, loss_fn=lambda out: out[0].float().sum() + out[1].float().sum() * factor
    )
    assert in_fp32(policy) == {"b"} and all(p.grad is None for p in model.parameters())


def test_validate_fn_in_both_forms():
    model, (x,) = Model(lambda m, x: (x @ m.a, m.b(x)), a=weight(16, 16), b=scaled(1)), data(1)
    for validate in (
        lambda mixed: torch.equal(mixed(x)[1].float(), model(x)[1]),
        lambda wide, low: torch.equal(wide[1], low[1].float()),
    ):
        assert in_fp32(amp_fx.tune(model, [x], "cpu", FP16, validate_fn=validate)) == {"b"}


def test_iterators_loaders_and_the_same_answer_every_run():
    model, batches = nn.Sequential(FAULTS["overflow"][1](), nn.BatchNorm1d(16), nn.Dropout(0.2)), data()
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    loader = DataLoader(TensorDataset(torch.cat(batches)), batch_size=8, shuffle=True)
    found = [amp_fx.tune(model, each, "cpu", FP16) for each in (loader, loader, iter(batches))]
    assert found[0] == found[1] and in_fp32(found[2]) == {"0.1.up"}
    assert_same((model.state_dict(), torch.get_rng_state()), before)


def test_a_target_that_cannot_be_met():
    model = FAULTS["overflow"][1]()
    with pytest.raises(amp_fx.TuneError, match="every operator in fp32") as caught:
        amp_fx.tune(model, data(), "cpu", FP16, validate_fn=lambda mixed: False)
    assert "1.up" in in_fp32(caught.value.best)
    with pytest.raises(amp_fx.TuneError, match="max_trials=1"):
        amp_fx.tune(model, data(), "cpu", FP16, max_trials=1)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "calibration_data is empty"),
        ([torch.full((2, 8), torch.inf)], {}, "fp32 run is itself not finite"),
        ([torch.zeros(2, 3)], {}, "batch 1 does not fit"),
        ([torch.zeros(2, 8)], {"headroom": 0}, "headroom must be"),
    ],
)
def test_bad_input(batches, options, message):
    with pytest.raises(ValueError, match=message):
        amp_fx.tune(mlp(), batches, "cpu", **options)


def test_an_iterator_may_reuse_its_tensors():
    buffer = torch.empty(3, 8)
    batches = (buffer.fill_(value) for value in (2e6, 1.0))
    assert amp_fx.tune(mlp(), batches, "cpu", FP16).overrides


def test_a_table_that_is_built_at_the_first_call_is_built_in_each_trial():
    def forward(m, x):
        if m.table is None:
            m.table = (torch.arange(3000.0, 3003.0)[:, None] @ torch.ones(1, 8)).cos()
        return m.fc(x * m.table)

    policy = amp_fx.tune(Model(forward, fc=nn.Linear(8, 8), table=None), [torch.randn(3, 8)], "cpu", BF16)
    assert [each.ops for each in policy.overrides] == [("aten.matmul",)]


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        pytest.param(lambda: nn.Sequential(torch.jit.script(mlp())), {}, "a ScriptModule", marks=pytest.mark.jit),
        (lambda: nn.LazyLinear(3), {}, "lazy parameters"),
        (mlp, {"validate_fn": lambda mixed: None}, "must return True or False"),
        (mlp, {"validate_fn": lambda fp32, ours: fp32 == ours}, "must return True or False"),
        (mlp, {"validate_fn": lambda mixed: False}, "validate_fn fails even with every operator in fp32"),
    ],
)
def test_the_cause_of_a_refusal_is_named(build, options, message):
    with pytest.raises(amp_fx.AmpFxError, match=message):
        amp_fx.tune(build(), [torch.randn(3, 8)], "cpu", **options)


def test_it_says_when_the_other_dtype_would_do_better():
    model, batches = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), [torch.randn(8, 16)]
    with pytest.warns(
        UserWarning, match="In float16, the error is .* larger, but within rtol=0.002: consider that dtype"
    ):
        assert amp_fx.tune(model, batches, "cpu", torch.bfloat16, rtol=2e-3).overrides
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert amp_fx.tune(model, batches, "cpu", torch.float16, rtol=1e-4).overrides
