"""A call that a graph was not captured for gets another graph, never a wrong result."""

import copy
import threading

import pytest
import torch
from oracle import BF16, Model, assert_same, autocast_hits, check, eager, mlp, observed, transform, weight
from torch import nn

import amp_fx


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop, self.scale = nn.Linear(8, 8), nn.Dropout(0.5), 2.0

    def forward(self, x, mask=None, twice=False):
        with torch.no_grad():
            hint = self.fc(x)
        h = self.drop(self.fc(x)) * self.scale + hint
        h = h if mask is None else h * mask
        return self.fc(h) if twice or x.shape[0] > 4 else h


CHANGES = {
    "eval": lambda m: m.eval(),
    "one submodule in eval": lambda m: m.drop.eval(),
    "attribute": lambda m: setattr(m, "scale", 0.3),
    "attribute of a submodule": lambda m: setattr(m.drop, "p", 0.1),
    "submodule": lambda m: setattr(m, "drop", nn.Tanh()),
    "parameter": lambda m: setattr(m.fc, "bias", None),
    "requires_grad": lambda m: m.requires_grad_(False),
    "dtype": lambda m: m.to(BF16),
    "forward hook": lambda m: m.fc.register_forward_hook(lambda module, args, out: out + 1),
    "pre-hook on the model": lambda m: m.register_forward_pre_hook(lambda module, args: (args[0] * 3,)),
    "forward": lambda m: setattr(m.drop, "forward", torch.sin),
}


def assert_like_eager(mixed, model, *args, **kwargs):
    results = []
    for call in (mixed, eager(model)):
        torch.manual_seed(1)
        results.append(call(*args, **kwargs))
    assert_same(*results)
    assert results[0].requires_grad == results[1].requires_grad


@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_the_model(change, examples):
    model, x = Flexible(), torch.randn(3, 8)
    mixed = transform(model, x, examples=examples)
    assert_like_eager(mixed, model, x)
    CHANGES[change](model)
    assert_like_eager(mixed, model, x)
    assert autocast_hits(lambda: mixed(x)) == 0


@pytest.mark.parametrize(
    "change",
    [nn.Module.double, lambda m: m.a.requires_grad_(False), lambda m: setattr(m.b, "weight", m.a.weight)],
    ids=["double", "requires_grad", "tied"],
)
def test_changes_to_weights_that_no_input_shows(change):
    def forward(m, ids):
        return m.b(m.a(m.table(ids))) * (1 + m.a.weight.requires_grad)

    model, ids = Model(forward, table=nn.Embedding(9, 8), a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.arange(5)
    mixed = amp_fx.transform(model, "cpu")
    for _ in range(3):  # Dynamo learns to skip checks
        mixed(ids)
    change(model)
    reference = copy.deepcopy(model)
    assert_same(observed(model, mixed, (ids,)), observed(reference, eager(reference), (ids,)))


def test_changes_to_the_call(examples):
    model, x = Flexible(), torch.randn(3, 8)
    mixed = transform(model, x, examples=examples)
    for args, kwargs in [
        ((x,), {"twice": True}),
        ((x, x > 0), {}),
        ((x.half(),), {}),
        ((x.repeat(2, 1),), {}),
        ((x[0],), {}),
    ]:
        assert_like_eager(mixed, model, *args, **kwargs)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_like_eager(mixed, model, x)
    assert mixed.to("meta")(x.to("meta")).is_meta


def test_an_input_that_is_a_leaf_in_one_call_only():
    def function(x, w):
        return x @ w, x @ w.t(), (x @ w) @ x

    leaf, w = torch.randn(16, 16, requires_grad=True), torch.randn(16, 16)
    mixed = transform(function, leaf, w)
    for make in (lambda: leaf, lambda: leaf * 1):
        gradients = [torch.autograd.grad(sum(call(make(), w)).sum(), leaf) for call in (mixed, eager(function))]
        assert_same(*gradients)


def test_inputs_that_overlap_in_a_later_call():
    def function(a, b):
        first = a @ a
        b.mul_(2)
        return first, a @ a

    mixed, x = transform(function, torch.randn(4, 4), torch.randn(2, 4)), torch.randn(4, 4)
    ours, theirs = x.clone(), x.clone()
    assert_same(mixed(ours, ours[:2]), eager(function)(theirs, theirs[:2]))


def test_python_side_effects(examples):
    def forward(m, x):
        m.log.append(m.steps)
        m.steps += 1
        m.mean = m.mean * 0.5 + m.fc(x).mean().detach()
        return m.fc(x) * m.mean

    model = Model(forward, fc=nn.Linear(4, 4), mean=torch.zeros(()), log=[], steps=0)
    check(model, torch.randn(2, 4), examples=examples, explicit=False, kernels=False)
    assert model.log == [0, 1]


def test_graph_breaks_share_weight_casts_with_each_other_and_with_python(examples):
    def forward(m, x):
        for _ in range(3):  # a break in a loop leaves this function to Python
            x = m.fc(x) + x @ m.fc.weight
            if x.sum().item() > 1e9:
                break
        return m.fc(x)

    check(Model(forward, fc=nn.Linear(16, 16)), torch.randn(5, 16), examples=examples, explicit=False)


def test_pytorchs_own_layers_stay_explicit_in_a_loop_with_a_break():
    def forward(m, x):
        for layer in m.layers:
            x = layer(x) if x.sum().item() < 1e9 else x
        return x

    check(Model(forward, layers=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 2)])), torch.randn(3, 4))


def test_many_models_of_one_class_stay_explicit():
    def forward(m, x):
        h = m.fc(x)
        return m.fc(h) if h.sum() > -1e9 else h

    x = torch.randn(2, 4)
    for _ in range(12):
        mixed = amp_fx.transform(Model(forward, fc=nn.Linear(4, 4)), "cpu")
        mixed(x)
    assert autocast_hits(lambda: mixed(x)) == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_numbers_that_keep_changing_share_a_graph(frozen):
    class Scheduled(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.step, self.scale = nn.Linear(8, 8), 0, 1.0

        def forward(self, x, time):
            self.step += 1
            return self.fc(x) * time + self.fc(x * self.step) * (self.scale / 3)

    model, x = Scheduled().eval(), torch.randn(3, 8)
    reference, mixed = copy.deepcopy(model), transform(model, x, 0.5)
    mixed = amp_fx.freeze(mixed) if frozen else mixed
    for step in range(12):
        mixed.scale = reference.scale = 1.1**step
        assert_same(mixed(x, step / 7), eager(reference)(x, step / 7))
    assert mixed.step == 12 and len({row.graph for row in amp_fx.explain(mixed)}) <= 4


def test_the_recompile_limit_warns_and_stays_right():
    def function(x, name):
        return x @ x * len(name)

    mixed, x = amp_fx.transform(function, "cpu"), torch.randn(2, 2)
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(UserWarning, match="recompile limit") as caught:
        for name in ("a", "bb", "ccc", "dddd"):
            assert_same(mixed(x, name), eager(function)(x, name))
    assert len([each for each in caught if "amp_fx" in str(each.message)]) == 1


class Refusal(Exception):
    pass


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_users_exceptions_arrive_as_they_are(mode, examples):
    def forward(m, x):
        with mode(), torch.autocast("cpu", torch.float16):
            if x.dim() == 3:
                raise Refusal("three")
            row = m.w[x.long().flatten()].sum()
        return x @ m.w, row

    model, x = Model(forward, w=weight(4, 4)), torch.rand(2, 4)
    mixed = transform(model, x, examples=examples)
    for bad, error, message in [
        (x[None], Refusal, "three"),
        (x + 9, IndexError, "out of bounds"),
        (x[:, :3], RuntimeError, "shapes"),
    ]:
        with pytest.raises(error, match=message) as caught:
            mixed(bad)
        assert type(caught.value) is error
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        assert not torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == BF16
    assert_same(mixed(x), eager(model)(x))
    assert autocast_hits(lambda: mixed(x)) == 0


@pytest.mark.parametrize("kind", ["plain", "frozen", "overridden"])
def test_threads_from_the_first_call_on(kind):
    model = Model(lambda m, x: m.net(x), net=mlp()).eval()
    policy = amp_fx.Policy.load("cpu").override("fp32", modules="net.2") if kind == "overridden" else None
    mixed = amp_fx.transform(model, "cpu", policy=policy)
    mixed = amp_fx.freeze(mixed) if kind == "frozen" else mixed
    batches, results, start = [torch.randn(2 + i % 3, 8) for i in range(8)], {}, threading.Barrier(8)

    def work(i):
        start.wait()
        results[i] = [(mixed(batches[i]), model(batches[i])) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(8)]
    [each.start() for each in threads], [each.join() for each in threads]
    alone = amp_fx.transform(copy.deepcopy(model), "cpu", policy=policy)
    for i, x in enumerate(batches):
        assert_same(results[i], [(alone(x), model(x))] * 20)
    assert "forward" not in vars(model.net[2])


def test_torch_func_transforms_around_the_module():
    model, x = mlp(), torch.randn(3, 8)
    mixed = transform(model, x)
    for wrap in (torch.vmap, lambda f: torch.func.grad(lambda x: f(x).float().sum())):
        assert_same(wrap(mixed)(x), wrap(eager(model))(x))
    other = {name: torch.randn_like(value) for name, value in model.named_parameters()}
    assert_same(torch.func.functional_call(mixed, other, x), eager(torch.func.functional_call)(model, other, x))


def test_a_transformed_module_inside_another():
    inner, x = mlp(), torch.randn(3, 8)
    model = Model(
        lambda m, x: m.inner(m.fc(x).float()), fc=nn.Linear(8, 8), inner=amp_fx.transform(inner, "cpu", torch.float16)
    )
    assert_same(transform(model, x)(x), eager(inner, torch.float16)(eager(model.fc)(x).float()))
