import copy
import gc
import html
import json
import types

import pytest
import torch
from oracle import FP16, Model, assert_same, eager, mlp, relative_error
from torch import nn

import amp_fx


def compare(model, batches, dtype=FP16, policy=None, **options):
    return amp_fx.compare(model, amp_fx.transform(model, "cpu", dtype, policy=policy), batches, **options)


def scaled(factor):
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.data = torch.eye(8) * factor
    return layer


def test_errors_are_those_of_all_batches_together():
    model, batches = mlp(), torch.randn(3, 4, 8)
    found = compare(model, iter([batches[0], (batches[1],), {"input": batches[2]}]))
    assert found.bit_equal and found.first_non_finite is None and found.loss_scale is None
    assert found.error == pytest.approx(relative_error(eager(model, FP16)(batches), model(batches)), rel=0.05)
    assert found.modules["0"].peak == pytest.approx(model[0](batches).abs().max().item())
    assert list(found.modules) == ["0", "1", "2"] and len(json.loads(json.dumps(found.records()))) == 4
    assert "Bit-equal" in str(found) and "<table>" in found._repr_html_()
    assert len(found.plot().axes) == 2


def test_a_policy_of_ones_own_is_not_bit_equal():
    found = compare(mlp(), [torch.randn(4, 8)], policy=amp_fx.Policy.load("cpu").override("fp32", modules="0"))
    assert not found.bit_equal and found.modules["0"].error == 0 < found.modules["2"].error


def test_the_first_overflow_and_the_share_that_underflows():
    found = compare(nn.Sequential(scaled(300), scaled(1000), scaled(1e-4)), [torch.ones(2, 8)])
    assert found.first_non_finite == "1" and found.modules["1"].peak == 3e5 and "300,000" in str(found)
    x = torch.tensor([[1.0] * 6 + [1e-6] * 2])
    assert compare(nn.Sequential(scaled(1e-3)), [x]).modules["0"].underflow == 0.25


def test_an_overflow_between_modules_is_blamed_on_their_parent():
    inner = Model(lambda m, x: m.b(m.a(x) * 1e5), a=scaled(1), b=scaled(1e-3))
    assert compare(Model(lambda m, x: m.inner(x), inner=inner), [torch.ones(2, 8)]).first_non_finite == "inner"


def test_gradients_and_the_loss_scale():
    model, x = nn.Sequential(scaled(1), scaled(1)), torch.ones(1, 8)
    found = compare(model, [x], loss_fn=lambda out: out.float().sum() * 1e-9)
    assert found.bit_equal and found.gradients["0.weight"].underflow == 1 and found.loss_scale == 2**24
    found = compare(model, [x], loss_fn=lambda out, batch: (out.float() * batch).sum() * 1e6)
    assert found.first_non_finite_gradient == "1" and found.loss_scale == 2**-5


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    batches = [torch.randn(16, 8)] * 2
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    found = compare(model, batches, loss_fn=lambda out: out.float().square().sum())
    assert found.bit_equal and found.error < 5e-3
    assert_same((model.state_dict(), torch.get_rng_state()), before)
    assert model.training and all(p.grad is None for p in model.parameters()) and not model[0]._forward_hooks


def test_frozen_modules_and_functions():
    model, x = mlp().eval(), torch.randn(8, 8)
    found = amp_fx.compare(model, amp_fx.freeze(amp_fx.transform(model, "cpu", example_inputs=x)), [x])
    assert found.bit_equal and found.modules["2"].error == found.error > 0
    assert compare(torch.mm, [(x, x)]).bit_equal


@pytest.mark.slow
def test_memory_does_not_grow_with_the_batches():
    counts = []

    def batches():
        for _ in range(12):
            gc.collect()
            counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            yield torch.randn(4, 8)

    compare(mlp(), batches())
    assert counts[-1] <= counts[3]


def test_a_warning_when_nothing_ran_low():
    model = mlp()
    with pytest.warns(UserWarning, match="Nothing ran in low precision"):
        amp_fx.compare(model, amp_fx.transform(model, "cpu", enabled=False), [torch.randn(2, 8)])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "batches is empty"),
        ([torch.zeros(2, 3)], "batch 1 does not fit"),
        (["text"], "a batch is"),
        (torch.zeros(2, 8), "iterable of batches"),
    ],
)
def test_bad_batches(batches, message):
    with pytest.raises(ValueError, match=message):
        compare(mlp(), batches)


def test_state_in_attributes_and_containers_does_not_pass_from_run_to_run():
    def forward(m, x):
        m.last = m.fc(x) + (0 if m.last is None else m.last.detach())
        m.memory["seen"].append(m.last)
        return m.last * len(m.memory["seen"])

    model = Model(forward, fc=nn.Linear(8, 8), last=None, memory={"seen": []})
    found = amp_fx.compare(model, amp_fx.transform(model, "cpu"), [torch.randn(3, 8)] * 2)
    assert found.bit_equal and 0 < found.error < 0.02


def test_what_a_function_or_a_loss_refers_to_is_left_as_it_was():
    net, head = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), nn.Linear(8, 1)
    before = copy.deepcopy(net.state_dict())

    def function(x):
        return net(x)

    mixed = amp_fx.transform(function, "cpu")
    found = amp_fx.compare(function, mixed, [torch.randn(3, 8)], loss_fn=lambda out: head(out.float()).square().sum())
    assert found.bit_equal and "net.0.weight" in found.gradients
    assert_same(net.state_dict(), before)
    assert all(each.grad is None for each in (*net.parameters(), *head.parameters()))


def test_nothing_to_measure_is_never_a_perfect_result():
    model, x = Model(lambda m, x: types.SimpleNamespace(y=m.fc(x)), fc=nn.Linear(8, 8)), torch.randn(3, 8)
    assert amp_fx.compare(model, amp_fx.transform(model, "cpu"), [x]).error > 0
    assert amp_fx.transform(model, "cpu", keep_io_types=True)(x).y.dtype == torch.float32
    with pytest.warns(UserWarning, match="itself gives NaN for batch 2"):
        amp_fx.compare(model, amp_fx.transform(model, "cpu"), [x, x * torch.nan])
    model.body = lambda m, x: torch.distributions.Normal(m.fc(x), 1)
    with pytest.raises(ValueError, match="returns a Normal"):
        amp_fx.compare(model, amp_fx.transform(model, "cpu"), [x])


def test_the_verdict_comes_first_and_is_short():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(10)))
    model[6][0].weight.data[:, 1] = -model[6][0].weight.data[:, 0].mul_(300)  # two large terms that cancel
    model[5][0].weight.data[1], model[5][0].bias.data[1] = model[5][0].weight.data[0] * 1.01, model[5][0].bias.data[0]
    found = amp_fx.compare(model, amp_fx.transform(model, "cpu"), [torch.randn(4, 8), torch.randn(4, 8) * 30])
    text, worst = repr(found), max(found.batch_errors)
    assert (
        len(text.splitlines()) < 7 and f"{worst:.2e} in the worst batch" in text.splitlines()[0] and worst > found.error
    )
    assert next(iter(found.added_errors)) == "6.0" and "Most error is added by: 6.0" in text
    assert 'amp_fx.tune(model, batches, "cpu", torch.bfloat16' in text and len(found.table().splitlines()) > 30
    assert all(html.escape(line) in found._repr_html_() for line in found.verdict())


def test_the_error_of_a_converted_model_stands_beside_ours():
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), torch.randn(4, 8)
    found = amp_fx.compare(model, amp_fx.transform(model, "cpu"), [x])
    assert found.converted_error == pytest.approx(
        relative_error(copy.deepcopy(model).bfloat16()(x.bfloat16()), model(x))
    )
    assert model[1].weight.dtype == torch.float32
    picky = Model(lambda m, x: m.fc(x @ torch.eye(8)), fc=nn.Linear(8, 8))
    assert "model.to(bfloat16) does not run" in repr(amp_fx.compare(picky, amp_fx.transform(picky, "cpu"), [x]))


def test_an_exported_program_is_measured_module_by_module():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 8)), torch.randn(4, 8)
    flat, own = (
        amp_fx.compare(each, amp_fx.transform(each, "cpu"), [x]) for each in (torch.export.export(model, (x,)), model)
    )
    assert list(flat.modules) == ["0.0", "0.1", "0", "1"] and flat.records() == own.records()


def test_the_verdict_counts_integer_outputs():
    model, x = Model(lambda m, x: m.fc(x).argmax(-1), fc=torch.nn.Linear(8, 64)), torch.randn(2000, 8)
    mixed = amp_fx.transform(model, "cpu")
    changed, verdict = int((mixed(x) != model(x)).sum()), amp_fx.compare(model, mixed, [x]).verdict()
    assert changed and verdict[0].startswith(f"{changed} of 2,000 integer") and "logits" in verdict[-1]


def test_the_verdict_counts_gradients_and_keeps_the_policy():
    model = torch.nn.Linear(8, 4)
    mixed = amp_fx.transform(model, "cpu", torch.float16, policy="cuda")
    verdict = amp_fx.compare(model, mixed, [torch.randn(3, 8)], loss_fn=lambda y: y.float().sum() * 1e-9).verdict()
    assert "The gradients, as a whole, have an error of 1.00e+00." in verdict
    assert "A loss scale of 16777216 fits the gradients." in verdict
    verdict = amp_fx.compare(model, mixed, [torch.randn(3, 8)], loss_fn=lambda y: y.float().sum() * 1e6).verdict()
    assert verdict[-1].startswith("To mend it") and "policy=policy, loss_fn=loss_fn" in verdict[-1]
