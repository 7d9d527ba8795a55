"""What `watch` says of planted faults, and what it does about them."""

import logging
import math
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import BF16, FP16, Model, assert_same, mlp
from planted import applied, bad_row, grows, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx.watching import diagnosis

X = torch.linspace(-2, 2, 64).view(8, 8).cos()
WAYS = {
    "applied": applied,
    "transformed": lambda model, dtype: amp_fx.transform(model, "cpu", dtype),
    "recompute": lambda model, dtype: amp_fx.apply(model, "cpu", dtype, recompute=True),
}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def steep(slope):
    return lambda step, model, x: model.slope.fill_(slope(step))


@pytest.mark.parametrize("way", WAYS)
def test_watching_changes_no_bit_and_an_overflow_is_placed(way, caplog):
    run = train(grows, way=WAYS[way], every=2)
    after = torch.get_rng_state()
    assert_same(run.state, train(grows, way=WAYS[way], watching=False).state)
    assert torch.equal(after, torch.get_rng_state())
    (incident,), (warning,) = run.watcher.incidents, warnings_in(caplog)
    assert (incident.step, incident.cause, incident.module, incident.operator) == (4, "overflow", "wide", "linear")
    assert "planted.py:" in incident.source and warning == str(incident) and "repair=True" in warning
    assert {record["module"] for record in run.watcher.records()} >= {"up", "wide", "head", ""}


@pytest.mark.parametrize("way", WAYS)
def test_repair_puts_the_one_override_in_force(way, tmp_path):
    run = train(grows, way=WAYS[way], repair=True)
    assert run.found == [(4, "overflow")] and run.is_finite and run.scales[-1] == 256
    run.watcher.policy.save(tmp_path / "policy.toml")
    assert [override.paths for override in amp_fx.Policy.load(tmp_path / "policy.toml").overrides] == [("wide",)]


@pytest.mark.parametrize(
    ("plant", "cause", "operator"),
    [
        (bad_row, "data", None),
        (lambda step, model, x: step == 4 and x[0].fill_(-math.inf), "data", None),
        (lambda step, model, x: model.shift.fill_(-1 if step == 4 else 1), "fp32", "sqrt"),
        (lambda step, model, x: step == 4 and (lambda logits: logits.sum() * math.nan), "loss", None),
        (lambda step, model, x: step == 4 and (lambda y: (y - y.detach()).abs().sqrt().sum()), "loss", None),
    ],
)
@pytest.mark.parametrize(("dtype", "fused"), [(FP16, False), (FP16, True), (BF16, False)])
def test_other_faults_are_told_apart_and_write_nothing(plant, cause, operator, dtype, fused):
    run = train(plant, dtype=dtype, fused=fused, steps=5, repair=True)
    assert run.found == [(4, cause)] and run.watcher.incidents[0].operator == operator
    before = train(dtype=dtype, fused=fused, steps=4, watching=False).state
    assert_same(run.state | {"shift": before["shift"]}, before)
    assert not run.watcher.policy.overrides


def test_a_gradient_that_is_nan_in_float32_too_names_the_forward_call():
    inner = Model(lambda m, x: (x - x.detach()).norm(dim=-1).log().clamp(min=-9) + (x * 0).sqrt().sum(-1))
    model = amp_fx.apply(Model(lambda m, x: m.inner(m.fc(x).float()), fc=nn.Linear(8, 8), inner=inner), "cpu")
    with amp_fx.watch(model) as watcher:
        model(X).sum().backward()
    assert (watcher.incidents[0].cause, watcher.incidents[0].module) == ("fp32", "inner")


def test_a_mask_is_not_blamed_for_the_nan_that_comes_later():
    def body(m, given):
        x, mask = given
        return (m.fc(x).float() + mask + (x * 0).log().clamp(min=-1)).softmax(-1).sub(1).sqrt()

    model = amp_fx.apply(Model(body, fc=nn.Linear(8, 8)), "cpu")
    with amp_fx.watch(model) as watcher:
        model((X, torch.full((8, 8), -math.inf).triu(1))).sum().backward()
    assert (watcher.incidents[0].cause, watcher.incidents[0].operator) == ("fp32", "sqrt")


def test_an_overflow_that_spares_the_outputs_is_no_matter_of_scale():
    model = Model(lambda m, x: (m.fc(x * 6e4) * m.gain).tanh(), fc=nn.Linear(8, 8), gain=nn.Parameter(torch.ones(8)))
    model.fc.weight.data.fill_(1)
    with amp_fx.watch(amp_fx.apply(model, "cpu", FP16)) as watcher:
        (model(X.abs()).sum() * 2).backward()
    assert (watcher.incidents[0].cause, watcher.incidents[0].module) == ("overflow", "fc")


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"accumulate": 3}, {"repair": True}], ids=str)
def test_a_scaler_that_finds_its_scale_is_no_warning(options, caplog):
    run = train(scale=2.0**24, steps=40, **options)
    assert run.scales[-1] == run.scales[-6] < 2**24 and {cause for _, cause in run.found} == {"loss scale"}
    assert not warnings_in(caplog) and not run.watcher.policy.overrides


@pytest.mark.parametrize("slope", [lambda step: 1e12, lambda step: 2.0 ** (step // 3 + 8)], ids=["at once", "slowly"])
def test_a_scale_that_keeps_falling_is_a_warning(slope, caplog):
    run = train(steep(slope), scale=2.0**16, steps=36, every=1000)
    assert [cause for _, cause in run.found if cause != "loss scale"][:1] == ["overflow"]
    assert run.watcher.incidents[-1].module == "wide" and "holds the scale down" in warnings_in(caplog)[0]


@pytest.mark.parametrize("factor", [1, 2])
def test_an_overflow_in_backward_that_nothing_skips_is_mended(factor):
    model = amp_fx.apply(Model(lambda m, x: m.fc(x * 1e-3).float() * 1e6, fc=nn.Linear(8, 8)), "cpu", FP16)
    optimizer, before = torch.optim.SGD(model.parameters(), 1e-9), model.fc.weight.clone()
    with amp_fx.watch(model, repair=True) as watcher:
        for step in range(2):
            loss = model(X).sum()
            (loss if factor == 1 else loss * factor).backward()
            optimizer.step(), optimizer.zero_grad()
            assert torch.equal(model.fc.weight, before) == (step == 0) and model.fc.weight.isfinite().all()
    assert [(found.step, found.cause, found.module) for found in watcher.incidents] == [(0, "overflow", "fc")]


def test_a_second_network_in_the_loss_is_left_to_the_scaler(caplog):
    model, critic = (
        amp_fx.apply(nn.Sequential(nn.Linear(8, 8)), "cpu", FP16),
        amp_fx.transform(mlp(), "cpu", FP16, capture=False),
    )
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**24)
    with amp_fx.watch(model, repair=True) as watcher:
        for _ in range(10):
            scaler.scale(critic(model(X)).float().mean()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert {found.cause for found in watcher.incidents} == {"loss scale"} and not warnings_in(caplog)
    assert 2**15 <= scaler.get_scale() < 2**24


@pytest.mark.parametrize(
    "plant", [grows, lambda step, model, x: step % 2 and x.fill_(math.nan)], ids=["lasting", "on and off"]
)
def test_a_fault_that_goes_on_is_seldom_replayed_or_logged(plant, caplog, monkeypatch):
    replays, diagnose = [], diagnosis.diagnose
    monkeypatch.setattr(diagnosis, "diagnose", lambda *args: replays.append(args) or diagnose(*args))
    train(plant, steps=60)
    assert len(replays) <= 6 and 1 <= len(warnings_in(caplog)) <= 2


@pytest.mark.parametrize("repair", [False, True])
def test_with_accumulation_only_the_bad_batch_is_an_incident(repair):
    run = train(bad_row, accumulate=4, steps=12, repair=repair)
    assert run.found == [(4, "data")] and run.scales[-1] == (256 if repair else 128)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_checkpoint_is_part_of_its_step(reentrant, is_inside):
    def run(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    model = amp_fx.apply(Model(lambda m, x: run(m.net, x) if is_inside else m.net(x), net=mlp()), "cpu", FP16)
    with amp_fx.watch(model, repair=True, every=1) as watcher:
        for size in (1, 1e5, 1e5):
            x = (X * size).requires_grad_()
            (model(x) if is_inside else run(model, x)).float().softmax(-1)[0, 0].backward()
    assert [(found.step, found.cause, found.module) for found in watcher.incidents] == [(1, "overflow", "net.0")]


def test_the_replay_has_the_steps_random_numbers_inputs_and_buffers():
    def body(m, x):
        gain = m.table[-1].clone() * (torch.rand(()) < 0.3) * (random.random() < 0.7)
        m.table.data.add_(1e5).remainder_(2e5)  # on every other step
        return m.fc(x.mul_(gain))

    random.seed(0)
    model, bad = amp_fx.apply(Model(body, fc=nn.Linear(8, 8), table=torch.zeros(5000)), "cpu", FP16), []
    with amp_fx.watch(model) as watcher:
        for step in range(30):
            (loss := model(X.clone()).sum()).backward()
            bad += [step] * (not loss.isfinite())
            model.zero_grad()
    assert bad and [(found.step, found.cause) for found in watcher.incidents] == [(step, "overflow") for step in bad]


def test_parts_that_are_called_one_by_one():
    model = amp_fx.apply(nn.ModuleDict({"frozen": nn.Linear(8, 8), "head": nn.Linear(8, 2)}), "cpu", FP16)
    with amp_fx.watch(model, repair=True) as watcher:
        for _ in range(2):
            with torch.no_grad():
                features = F.normalize(model["frozen"](X * 1e6))
            model["head"](features).sum().backward()
    assert [(found.cause, found.module) for found in watcher.incidents] == [("overflow", "frozen")]


def test_a_result_inside_an_object_and_an_optimizer_with_a_closure():
    model = Model(
        lambda m, x: torch.distributions.Normal(m.fc(x).float(), 1.0, validate_args=False), fc=nn.Linear(8, 8)
    )
    optimizer, before = torch.optim.Adam(model.parameters()), model.fc.weight.clone()
    with amp_fx.watch(amp_fx.apply(model, "cpu", FP16), repair=True) as watcher:
        optimizer.step(lambda: model(X * 1e6).log_prob(X).mean().backward())
    assert watcher.incidents[0].module == "fc" and torch.equal(model.fc.weight, before) and not optimizer.state


def test_weights_outside_the_model_are_spared_too():
    model, head = amp_fx.apply(mlp(), "cpu"), nn.Linear(4, 1)
    optimizer, before = torch.optim.AdamW(head.parameters()), head.weight.clone()
    with amp_fx.watch(model, repair=True):
        head(model(X * math.nan)).sum().backward()
        optimizer.step()
    assert torch.equal(head.weight, before)


def test_what_no_replay_shows_and_a_replay_that_raises():
    calls = []

    def body(m, x):
        calls.append(x)
        return m.fc(x) if m.fc.weight.grad is None and (len(calls) < 2 or not m.raises) else 1 / 0

    for raises, words in ((False, "when it is replayed"), (True, "ZeroDivisionError")):
        model = amp_fx.apply(Model(body, fc=nn.Linear(8, 8)), "cpu")
        model.raises, calls[:] = raises, []
        model.fc.weight.register_hook(lambda gradient: gradient * math.nan)
        with amp_fx.watch(model) as watcher:
            model(X).sum().backward()
        assert watcher.incidents[0].cause == "not reproduced" and words in str(watcher.incidents[0])


def test_a_16_bit_model_is_replayed_in_real_float32():
    model = amp_fx.apply(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16(), "cpu", FP16, policy="cuda")
    with amp_fx.watch(model, repair=True) as watcher:
        for _ in range(2):
            model(X.bfloat16() * 1e6)[0, 0].backward()
    assert [(found.cause, found.module) for found in watcher.incidents] == [("overflow", "0")]


def test_a_new_cause_is_not_taken_for_the_last():
    def plant(step, model, x):
        model.gain.fill_(4e4 if step >= 24 else 1)
        return step < 24 and step % 2 == 1 and (lambda logits: logits.sum() * math.nan)

    assert train(plant, steps=26, repair=True).found[-1] == (24, "overflow")


def test_a_scaler_that_skips_one_of_two_optimizers():
    model, scaler = amp_fx.apply(mlp(), "cpu", FP16), torch.amp.GradScaler("cpu", 2.0**12)
    model[2].weight.data *= 1e3
    optimizers = [torch.optim.SGD(model[place].parameters(), 0) for place in (2, 0)]
    with amp_fx.watch(model, repair=True) as watcher:
        scaler.scale(model(X / 100).sum()).backward()
        assert model[2].weight.grad.isfinite().all()
        for optimizer in optimizers:
            scaler.step(optimizer)
    assert [found.cause for found in watcher.incidents] == ["loss scale"]


def test_state_in_an_attribute_and_odd_buffers():
    def body(m, x):
        result = m.fc(x) + (0 if m.carried is None else m.carried)
        m.carried = result.detach() / 2
        return result

    model = Model(
        body, fc=nn.Linear(8, 8), carried=None, sparse=torch.eye(80).to_sparse(), ids=torch.arange(8).expand(4, 8)
    )
    with amp_fx.watch(amp_fx.apply(model, "cpu", FP16), repair=True) as watcher:
        for size in (1, 1e6, 1):
            model(X * size).sum().backward()
    assert [(found.step, found.cause) for found in watcher.incidents] == [(1, "overflow")]


def test_an_overflow_in_a_method_is_mended():
    class Scorer(nn.Linear):
        def loss(self, x):
            return F.linear(x, self.weight).float().mean()

    model = amp_fx.apply(Scorer(8, 8), "cpu", FP16)
    with amp_fx.watch(model, repair=True):
        model.loss(X * 1e6).backward()
        assert model.loss(X * 1e6).isfinite()


def test_a_loop_that_skips_a_bad_loss_by_itself():
    model = amp_fx.apply(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), "cpu", FP16)
    with amp_fx.watch(model, repair=True) as watcher:
        for _ in range(5):
            if (loss := model(X * 1e6)[0, 0]).isfinite():
                loss.backward()
    assert (watcher.incidents[0].cause, watcher.incidents[0].module) == ("overflow", "0") and loss.isfinite()
    assert model[1].running_var.isfinite().all()


def test_a_teachers_call_leaves_no_nan_in_the_statistics():
    model = amp_fx.apply(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), "cpu")
    with amp_fx.watch(model, repair=True) as watcher:
        with torch.no_grad():
            model(X * math.nan)
        model(X)[0, 0].backward()
    assert watcher.incidents[0].cause == "data" and model[1].running_mean.isfinite().all()


@pytest.mark.parametrize("loop", ["by hand", "autograd.grad", "in backward", "master weights"])
def test_other_ways_to_update_write_nothing(loop):
    model = amp_fx.apply(mlp(), "cpu")
    weights, before = list(model.parameters()), model[0].weight.clone()
    masters = [weight.detach().clone() for weight in weights]
    for weight in weights if loop == "in backward" else ():
        weight.register_post_accumulate_grad_hook(lambda own: torch.optim.AdamW([own]).step())
    with amp_fx.watch(model, repair=True) as watcher:
        loss = model(X * math.nan).sum() * 0.5
        found = (
            torch.autograd.grad(loss, weights)
            if loop == "autograd.grad"
            else loss.backward() or [w.grad for w in weights]
        )
        if loop == "master weights":
            masters[0].grad = found[0].clone()
            torch.optim.AdamW(masters).step()
        elif loop != "in backward":
            weights[0].data -= found[0]
    assert watcher.incidents[0].cause == "data" and torch.equal(weights[0], before) and torch.equal(masters[0], before)
