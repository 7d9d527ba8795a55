import copy
import io

import pytest
import torch
import torch.nn.functional as F
from oracle import BF16, FP16, Model, assert_same, check, conversions, eager, mlp, transform
from torch import nn
from torch._subclasses.fake_tensor import is_fake

import amp_fx


def test_float16_training_with_a_scaler_and_evaluation(examples):
    def train(model, call):
        torch.manual_seed(1)
        optimizer, scaler, seen = (
            torch.optim.AdamW(model.parameters(), 1e-2),
            torch.amp.GradScaler("cpu", 2.0**20),
            [],
        )
        for step in range(12):
            model.train()
            for _ in range(2):  # accumulation
                scaler.scale(F.cross_entropy(call(torch.randn(6, 8)).float(), torch.randint(4, (6,)))).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            if step % 3 == 0:
                model.eval()
                with torch.inference_mode():
                    seen.append(call(torch.randn(5, 8)))
        assert scaler.get_scale() < 2.0**20 and optimizer.state  # some steps overflowed, and some were taken
        return seen, model.state_dict()

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), mlp())
    reference, mixed = (copy.deepcopy(model), transform(model, torch.randn(6, 8), dtype=FP16, examples=examples))
    assert_same(train(mixed, mixed), train(reference, eager(reference, FP16)))


def test_saved_tensor_hooks_never_see_fake_tensors(examples):
    model, x, saved = (
        Model(lambda m, x: torch.einsum("bi,oi", m.fc(x), m.fc.weight), fc=nn.Linear(8, 8)),
        torch.randn(3, 8),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mixed = transform(model, x, examples=examples)
        assert not saved
        mixed(x).sum().backward()
    assert saved and not any(map(is_fake, saved))


def test_hooks_of_every_kind():
    def run(wrap):
        torch.manual_seed(0)
        model, seen = mlp(), []
        call = wrap(model)
        model[0].register_forward_hook(lambda module, args, out: seen.append(out.detach()))
        model[2].register_full_backward_hook(lambda module, grad_in, grad_out: seen.extend(grad_in))
        model[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad))
        call(torch.randn(3, 8, requires_grad=True)).sum().backward()
        assert len(seen) == 3
        return seen

    assert_same(run(lambda model: amp_fx.transform(model, "cpu")), run(eager))


def test_hooks_that_come_after_a_capture_without_grad():
    model, x, seen = mlp(), torch.randn(3, 8), []
    mixed = amp_fx.transform(model, "cpu")
    with torch.no_grad():
        before = mixed(x)
        model[0].register_forward_pre_hook(lambda module, args, kwargs: ((args[0] * 2,), kwargs), with_kwargs=True)
        assert_same(mixed(x), eager(model)(x))
        model[2].register_forward_hook(lambda module, args, kwargs, out: -out, with_kwargs=True)
        assert_same(mixed(x), eager(model)(x))
        assert not torch.equal(mixed(x), before)
    model[2].register_full_backward_hook(lambda module, grad_in, grad_out: seen.extend(grad_in))
    for call in (mixed, eager(model)):
        call(x).sum().backward()
    assert len(seen) == 2
    assert_same(*seen)


def test_a_late_backward_hook_is_seen_where_the_model_turns_grad_on():
    model, x, seen = mlp(), torch.randn(3, 8), []
    function = torch.enable_grad()(lambda x: model(x))
    mixed = amp_fx.transform(function, "cpu")
    with torch.no_grad():
        mixed(x)
        model[2].register_full_backward_hook(lambda module, grad_in, grad_out: seen.extend(grad_in))
        results = [mixed(x), eager(function)(x)]
    for each in results:
        each.sum().backward()
    assert len(seen) == 2
    assert_same(*seen)


def test_state_dicts_load_in_both_directions():
    model, other, x = mlp(), mlp(), torch.randn(3, 8)
    mixed = transform(model, x)
    mixed.load_state_dict(other.state_dict())
    assert_same(mixed(x), eager(other)(x))
    (third := mlp()).load_state_dict(mixed.state_dict())
    model.load_state_dict(mlp().state_dict(), assign=True)
    assert_same(mixed(x), eager(model)(x))
    nn.ModuleDict({"net": mixed}).load_state_dict(nn.ModuleDict({"net": third}).state_dict())
    assert_same(mixed(x), eager(other)(x))


@pytest.mark.parametrize("how", ["deepcopy", "save"])
def test_copies_are_independent_and_keep_their_settings(how, examples):
    policy, x = amp_fx.Policy.load("cuda").override("fp32", modules="0"), torch.randn(3, 8)
    mixed = transform(mlp(), x, dtype=FP16, policy=policy, keep_io_types=True, examples=examples)
    expected = mixed(x)
    torch.save(mixed, file := io.BytesIO())
    other = copy.deepcopy(mixed) if how == "deepcopy" else torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    mixed.get_parameter("0.weight").data.zero_()
    assert_same(other(x), expected)
    assert other.code == mixed.code
    assert x.numpy().tobytes() not in file.getvalue()


def attention(m, x):
    h = m.norm(x)
    return m.q(h), m.k(h), m.v(h), h.sin()


def test_an_activation_with_several_uses_is_converted_and_stored_once():
    parts = {name: nn.Linear(64, 64) for name in "qkv"}
    model, x = Model(attention, norm=nn.LayerNorm(64), **parts), torch.randn(48, 64)
    mixed, storages = check(model, x), set()
    assert conversions(lambda: mixed(x), [48, 64]) == 1 < conversions(lambda: eager(model)(x), [48, 64])

    def keep(tensor):
        if tensor.dtype == BF16 and tensor.shape == x.shape:
            storages.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        result = mixed(x)
    assert len(storages) == 1 and result[0].requires_grad


@pytest.mark.parametrize("recompute", [False, True])
def test_several_gradients_for_one_shared_cast_add_up_in_its_dtype(recompute):
    def losses(m, x):
        h = m.fc(x)
        return F.mse_loss(h, x) + F.triplet_margin_loss(h, x, -x) + F.cosine_embedding_loss(h, x, x[:, 0].sign())

    def product(m, x):
        h = m.fc(x).float().tanh()
        return m.a(h) * m.b(h)

    def second_derivatives(run):
        first = torch.autograd.grad(run(x).float().square().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), weights)

    x = torch.randn(128, 32)
    check(Model(losses, fc=nn.Linear(32, 32)), x, recompute=recompute)
    model = Model(product, **{name: nn.Linear(32, 32) for name in ("fc", "a", "b")})
    weights = list(model.parameters())
    assert_same(second_derivatives(transform(model, x, recompute=recompute)), second_derivatives(eager(model)))


def test_a_write_through_an_alias_ends_the_sharing():
    def forward(m, x):
        h = x * m.q.bias
        first = m.q(h)
        h.t()[:3].mul_(2)
        return first, m.q(h), m.q(h)

    check(Model(forward, q=nn.Linear(64, 64)), torch.randn(48, 64))


def test_a_cast_that_is_returned_as_a_view_is_not_shared():
    def function(x):
        view = torch.einsum("ij->ji", x)
        view.add_(1)
        return view, x @ x

    x = torch.randn(4, 4)
    assert_same(transform(function, x, policy="cuda")(x), (x.bfloat16().t() + 1, x.bfloat16() @ x.bfloat16()))
