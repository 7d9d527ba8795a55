"""Whatever is done to an applied model, its very next call is that of the same model under autocast."""

import copy
import gc
import pickle
import sys

import pytest
import torch
from oracle import BF16, FP32, assert_same, autocast, eager, mlp, observed
from torch import nn

import amp_fx

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=[None, True], ids=["no graph", "graphs"])
def apply(request):
    return lambda model, **options: amp_fx.apply(model, "cpu", keep_io_types=False, capture=request.param, **options)


def layers(count=3):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))


CHANGES = {
    "append": lambda model: model.append(nn.Linear(8, 8)),
    "insert": lambda model: model.insert(0, nn.Linear(8, 8)),
    "swap": lambda model: model.__setitem__(1, nn.Sequential(nn.Linear(8, 8))),
    "del": lambda model: model.__delitem__(0),
    "pop": lambda model: model.pop(1),
    "hook": lambda model: model.register_forward_hook(lambda m, args, output: output + m[1](args[0] * 3)),
    "pre-hook": lambda model: model[0].register_forward_pre_hook(lambda _, args: args[0] @ torch.eye(8) + 1),
    "parametrization": lambda model: nn.utils.parametrizations.orthogonal(model[1], orthogonal_map="householder"),
    "weight norm": lambda model: nn.utils.parametrizations.weight_norm(model[1]),
    "compile": lambda model: model[1].compile(backend="eager"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_the_next_call_follows_a_change(change, apply):
    plain = layers()
    model = apply(copy.deepcopy(plain))
    model(X)
    before = list(model)
    for changed in (model, plain):
        torch.manual_seed(1)
        change(changed)
    assert_same([layer(X) for layer in model], [eager(layer)(X) for layer in plain])
    assert all(layer(X).dtype == FP32 for layer in before if layer not in model)
    assert_same(observed(model, model, (X,)), observed(plain, eager(plain), (X,)))
    assert_same(copy.deepcopy(model)(X), eager(plain)(X))
    assert_same(model[1].state_dict(), plain[1].state_dict())


def test_overrides_select_anew_after_a_change(apply):
    model = apply(layers(), policy=amp_fx.Policy.load("cpu").override("fp32", modules="1"))
    model(X)
    model.insert(0, nn.Linear(8, 8))
    assert [layer(X).dtype for layer in model] == [BF16, FP32, BF16, BF16]


def test_a_module_that_has_left_does_not_apply_the_model_again(apply):
    model, head = apply(layers()), nn.Linear(8, 2)
    model[2] = head
    model[2] = nn.Linear(8, 3)
    amp_fx.remove(model)
    assert [model(X).dtype, head(X).dtype, model(X).dtype] == [FP32] * 3


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.delta = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))

    def __call__(self, x):
        return super().__call__(x @ self.delta) @ self.delta

    def forward(self, x):
        return self.fc(x)

    def sample(self, count):
        with torch.autocast("cpu", enabled=False):
            exact = self.fc(torch.ones(count, 8))
        return exact, self.fc(exact) @ self.delta

    def merge_weights(self):
        self.fc.weight.data += self.delta @ self.delta

    def fit(self, x):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            self.fc(x).float().square().mean().backward()
            optimizer.step()


def test_a_classs_own_call_and_a_method_with_no_tensor(apply):
    plain, own_call = Sampler(), Sampler.__call__
    model = apply(copy.deepcopy(plain))
    assert_same([model(X), model.sample(2)], [eager(plain)(X), eager(plain.sample)(2)])
    assert plain(X).dtype == FP32
    amp_fx.remove(model)
    gc.collect()
    assert Sampler.__call__ is own_call


def test_looking_after_weights_does_not_round_them(apply):
    plain = Sampler()
    model = apply(copy.deepcopy(plain))
    model.merge_weights()
    plain.merge_weights()
    assert_same(amp_fx.remove(model).state_dict(), plain.state_dict())


def test_a_method_that_steps_an_optimizer_uses_no_stale_cast(apply):
    plain = Sampler()
    model = apply(copy.deepcopy(plain))
    model.fit(X)
    with torch.autocast("cpu", cache_enabled=False):
        plain.fit(X)
    assert_same(amp_fx.remove(model).state_dict(), plain.state_dict())


def test_the_work_of_a_call_does_not_grow_with_the_model(apply):
    def python_calls(count):
        model, calls = apply(layers(count), policy=amp_fx.Policy.load("cpu").override("fp32", modules="*0")), []
        for _ in range(3):
            model[1](X)
        sys.setprofile(lambda *_: calls.append(1))
        model[1](X)
        sys.setprofile(None)
        return len(calls)

    assert python_calls(200) < python_calls(5) * 1.2


@pytest.mark.parametrize("fails", [False, True])
def test_no_patch_outlives_a_call(fails, apply):
    def patchable():
        places = (torch, torch.autocast, torch.compiler, torch.utils.checkpoint, nn.Module, nn.modules.module)
        return [
            {
                name: copy.copy(value) if isinstance(value, dict) else value
                for name, value in vars(place).items()
                if callable(value) or name.startswith("_global")
            }
            for place in places
        ]

    policy = amp_fx.Policy.load("cpu").override("fp32", modules="0").override("fp32", ops="gelu")
    apply(mlp(), policy=policy)(X)  # whatever importing Dynamo changes
    before, model = patchable(), apply(mlp(), policy=policy)
    if fails:
        with pytest.raises(RuntimeError, match="shapes"):
            model(X[:, :3])
    else:
        with autocast():
            model(X)
    assert patchable() == before
    assert nn.functional.gelu(X.bfloat16()).dtype == BF16


def test_a_method_with_no_tensor_and_no_result_does_not_round_weights(apply):
    class Rotating(Sampler):
        def rotate(self):
            self.fc.weight.data = self.fc.weight.data @ self.delta.data

    plain = Rotating()
    model = apply(copy.deepcopy(plain))
    model.rotate()
    plain.rotate()
    assert_same(amp_fx.remove(model).state_dict(), plain.state_dict())


def test_a_second_name_for_a_method_is_covered(apply):
    model = Sampler()
    model.draw = model.sample
    expected = eager(model.draw)(2)
    assert_same([apply(model).draw(2), copy.deepcopy(model).draw(2)], [expected] * 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_part_that_refers_back_to_the_model_can_be_copied(duplicate, apply):
    model = layers()
    model[0].owners = [model]
    expected = eager(model)(X)
    assert_same(duplicate(apply(model)[0]).owners[0](X), expected)
