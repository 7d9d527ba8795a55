"""`recompute=True`, and the round trips through float32 that are dropped with or without it."""

import copy
import threading
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hard_cases import CASES, UNDER_AUTOCAST
from oracle import BF16, FP16, Model, assert_same, check, conversions, eager, kernel_calls, transform, weight
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_models import MODELS, SMALL

import amp_fx

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))


def block():
    layers = [nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(inplace=True), nn.Linear(64, 64), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(64, 32), nn.LayerNorm(32), nn.Dropout(0.1), nn.Linear(32, 32))


def both(model, **options):
    """The recomputing module, and eager autocast on a copy, each with its model."""
    plain = copy.deepcopy(model)
    return (amp_fx.transform(model, "cpu", recompute=True, **options), model), (eager(plain), plain)


def held(call, model):
    """The bytes that reach saved-tensor hooks, beside the weights."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    call()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        call()
    own = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_hard_case_trains_like_eager(case):
    model, args = case()
    check(model, *args, recompute=True, explicit=case.__name__ not in UNDER_AUTOCAST)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(b, id=b.__name__, marks=[pytest.mark.slow] * (b.__name__ not in ("resnet", "llama")))
        for b in MODELS
    ],
)
def test_an_architecture_trains_like_eager(build):
    model, inputs = build()
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
    assert any(row.recomputed for row in amp_fx.explain(check(model, *args, kwargs=kwargs, recompute=True)))


def test_less_is_kept_and_explain_says_how_much():
    (mixed, model), (oracle, plain) = both(block())
    assert held(lambda: mixed(X), model) < 0.7 * held(lambda: oracle(X), plain)
    report, without = amp_fx.explain(mixed), amp_fx.explain(transform(model, X))
    assert 0 < report.bytes_kept < 0.7 * without.bytes_kept and not any(row.recomputed for row in without)
    assert {"gelu", "linear"} <= {row.operator for row in report if row.recomputed}
    assert "made again in backward" in repr(report) and "kept for backward" in report._repr_html_()


def test_no_product_runs_twice():
    steps = [lambda run=run: run(X).sum().backward() for run, _ in both(block())]
    steps[0]()
    assert kernel_calls(steps[0]) == kernel_calls(steps[1])


def twice(run, model):
    loss = run(X).float().square().sum()
    return [torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2)]


def second_derivative(run, model):
    x = X.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(run(x).float().square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), list(model.parameters()), allow_unused=True)


def backward(loss, model):
    loss.backward()
    return [each.grad for each in model.parameters()]


def offloaded(run, model):
    with torch.autograd.graph.save_on_cpu():
        loss = run(X).sum()
    return backward(loss, model)


def on_another_thread(run, model):
    thread = threading.Thread(target=run(X).sum().backward)
    thread.start()
    thread.join()
    return [each.grad for each in model.parameters()]


def written_input_and_output(run, model):
    x = X.clone()
    loss = run(x).mul_(2).sum()
    x.zero_()
    return backward(loss, model)


def under_an_outer_autocast(run, model):
    with torch.autocast("cpu", BF16):
        return backward(run(X).sum(), model)


@pytest.mark.parametrize(
    "use",
    [
        twice,
        second_derivative,
        offloaded,
        on_another_thread,
        written_input_and_output,
        under_an_outer_autocast,
        lambda run, model: backward(checkpoint(run, X, use_reentrant=False).sum(), model),
        lambda run, model: backward(checkpoint(run, X.clone().requires_grad_(), use_reentrant=True).sum(), model),
        lambda run, model: backward(torch.amp.GradScaler("cpu").scale(run(X).float().sum()), model),
    ],
)
def test_gradients_and_statistics_are_eagers(use):
    assert_same(*((torch.manual_seed(0), use(run, model), model.state_dict())[1:] for run, model in both(block())))


def test_the_authors_own_casts_in_a_chain():
    def body(m, x):
        h = m.fc(x).float()
        return m.fc((h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True))).to(BF16) * m.fc.bias)

    assert any(row.recomputed for row in amp_fx.explain(check(Model(body, fc=nn.Linear(32, 32)), X, recompute=True)))


def test_graph_breaks_and_a_weight_with_several_uses():
    def body(m, x):
        h = F.gelu(x @ m.w)
        h = h @ m.w if h.sum() > 0 else h
        h = h.float()
        h += F.silu(h @ m.w) @ m.w
        return h

    check(Model(body, w=weight(32, 32)), X, recompute=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: model[3].weight.data.mul_(0.5),
        lambda model: model[2].weight.data[-1].zero_(),
    ],
)
def test_a_weight_that_is_written_to_before_backward_is_an_error(write):
    (mixed, model), _ = both(nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))))
    mixed(X).sum().backward()
    loss = mixed(X).sum()
    write(model)
    with pytest.raises(RuntimeError, match="written to between forward and backward"):
        loss.backward()


def test_a_write_between_two_backward_passes_is_seen_and_a_nan_is_no_write():
    (mixed, model), _ = both(nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))))
    model[1].weight.data[0] = torch.nan
    loss = mixed(X).sum()
    loss.backward(retain_graph=True)
    model[2].weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="written to between forward and backward"):
        loss.backward()


def test_a_weight_that_this_backward_pass_does_not_need_may_be_written_to():
    def step(run, model):
        first, second = run(X)
        first.sum().backward()
        torch.optim.Adam(model.a.parameters(), fused=True).step()
        return backward(second.sum(), model)

    heads = {name: nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)) for name in "ab"}
    assert_same(*(step(*each) for each in both(Model(lambda m, x: (m.a(x), m.b(x)), **heads))))


def test_statistics_that_are_updated_before_backward():
    def step(run, model):
        model.eval()
        loss = run(X).sum()
        model.train()
        torch.manual_seed(0)
        run(X * 3)
        return backward(loss, model)

    assert_same(*(step(*each) for each in both(block())))


@pytest.mark.parametrize("write", ["buffer", "buffer after a break", "saved value"])
def test_a_source_that_forward_writes_to_through_data(write):
    def body(m, x):
        hidden = m.a(x)
        result = m.b(F.gelu(hidden) * m.scale)
        if "break" in write:
            torch._dynamo.graph_break()
        (hidden if write == "saved value" else m.scale).data.mul_(1.5)
        return result

    check(Model(body, a=nn.Linear(32, 32), b=nn.Linear(32, 32), scale=torch.rand(32).bfloat16()), X, recompute=True)


def test_a_large_argument_that_is_written_to_unseen_is_an_error():
    (mixed, _), _ = both(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)))
    loss = mixed(x := torch.randn(512, 32)).sum()
    x.data.zero_()
    with pytest.raises(RuntimeError, match="written to between forward and backward"):
        loss.backward()


def test_a_small_first_batch_does_not_decide_for_large_ones():
    def saved(first):
        (mixed, model), _ = both(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256)), dynamic=True)
        mixed(torch.randn(first, 32))
        return held(lambda: mixed(torch.ones(512, 32)), model)

    assert saved(2) == saved(512) < 1.2 * 512 * 256 * 2


def test_nothing_is_held_after_backward_or_after_an_error():
    def body(m, x):
        return m.fc(F.gelu(m.fc(x)))[x[:, 0].long()]

    mixed = amp_fx.transform(Model(body, fc=nn.Linear(32, 32)), "cpu", recompute=True)
    x = X.clone()
    mixed(x).sum().backward()
    with pytest.raises(IndexError):
        mixed(X + 100)
    alive = weakref.ref(x.untyped_storage())
    del x
    assert alive() is None


def test_a_saved_value_that_is_written_to_raises_as_in_eager():
    for run, _ in both(Model(lambda m, x: (h := m.fc(x), m.fc(F.gelu(h))), fc=nn.Linear(32, 32))):
        hidden, result = run(X)
        hidden.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    "body",
    [
        lambda m, h: m.b(h.float()),
        lambda m, h: m.b(F.dropout(h.float(), 0.0)) + m.a(h) * h,
        lambda m, h: (wide := h.float(), m.a(h) * h, m.b(wide) + m.a(wide) + wide.sin())[1:],
    ],
)
def test_a_round_trip_through_float32_is_dropped(body, dtype):
    model = Model(lambda m, x: body(m, m.a(x)), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    mixed = check(model, X, dtype=dtype)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_same(mixed(X), eager(model, dtype)(X))
            assert conversions(lambda: mixed(X), [64, 32]) < conversions(lambda: eager(model, dtype)(X), [64, 32])


@pytest.mark.parametrize(
    "body",
    [
        lambda m, h: h.float().bfloat16().add_(1) * h,
        lambda m, h: (wide := h.float(), h.add_(1), m.a(wide))[1:],
        lambda m, h: h.half().float().bfloat16() * 2,
        lambda m, h: h[:, ::2].float().bfloat16().view(-1) * 2,
    ],
)
def test_a_round_trip_stays_where_dropping_it_would_change_a_result(body):
    check(Model(lambda m, x: body(m, m.a(x)), a=nn.Linear(32, 32)), X)


def test_lora_keeps_no_second_copy_of_its_input():
    base, ids = (
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, use_cache=False, **SMALL)),
        torch.randint(3, 90, (2, 32)),
    )
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["o_proj"]))
    mixed = check(model, ids)
    assert held(lambda: mixed(ids), model) <= held(lambda: eager(model)(ids), model) - ids.numel() * 32 * 2
