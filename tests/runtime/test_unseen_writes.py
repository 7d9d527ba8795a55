"""Writes that no version counter sees, to a frozen module's weights and to what `recompute=True` needs."""

import copy
import io

import pytest
import torch
from oracle import BF16, FP16, Model, assert_same, conversions, eager, transform
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx

IDS = torch.tensor([[1, 2, 3]])


def tied():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 50, bias=False))
    model[3].weight = model[0].weight
    return model.eval()


def fused_step(weight, new):
    weight.grad = weight - new
    torch.optim.SGD([weight], lr=1, fused=True).step()
    weight.grad = None


WRITES = {
    "assign": lambda weight, new: setattr(weight, "data", new.to(weight.dtype)),
    "assign in float32": lambda weight, new: setattr(weight, "data", new),
    "transpose": lambda weight, new: setattr(weight, "data", weight.data.t() if len(weight) == 16 else new),
    "lerp": lambda weight, new: weight.data.lerp_(new.to(weight.dtype), 0.5),
    "one value": lambda weight, new: weight.data.view(-1)[-1:].fill_(5),
    "NumPy": lambda weight, new: weight.detach().view(torch.int16).numpy().fill(15000),
    "fused optimizer": lambda weight, new: fused_step(weight, new.to(weight.dtype)),
}


def like(frozen):
    model = tied()
    model.load_state_dict(frozen.state_dict())
    return model


def pickled(frozen):
    torch.save(frozen, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["graph", "no graph", "compact", "pickled"])
def test_a_frozen_module_follows_each_write(kind, write):
    frozen = amp_fx.freeze(transform(tied(), IDS, capture=kind != "no graph"), compact=kind == "compact")
    frozen = pickled(frozen) if kind == "pickled" else frozen
    before = frozen(IDS)
    assert kind == "no graph" or not conversions(lambda: frozen(IDS), [50, 16])
    for _ in range(2):
        for weight in frozen.parameters():
            WRITES[write](weight, torch.randn(weight.shape))
        assert_same(frozen(IDS), eager(like(frozen))(IDS))
    assert not torch.equal(frozen(IDS), before)


def test_a_view_that_numpy_keeps_is_followed():
    frozen = amp_fx.freeze(transform(tied(), IDS))
    view = frozen[0].weight.detach().numpy()
    for _ in range(2):
        view *= 2
        assert_same(frozen(IDS), eager(like(frozen))(IDS))


def test_a_write_to_a_constant_from_outside_is_followed():
    table, x = torch.randn(8, 8), torch.randn(2, 8)
    frozen = amp_fx.freeze(transform(lambda x: x @ table, x))
    frozen(x)
    table.data.mul_(2)
    assert_same(frozen(x), eager(torch.matmul)(x, table))
    assert table.resize_(16, 8).fill_(1).sum() == 128


@pytest.mark.parametrize("scale", [1e6, 1e-9])
@pytest.mark.parametrize("around", [lambda module: module, nn.Sequential], ids=["itself", "in a parent"])
def test_a_checkpoint_that_does_not_fit_is_kept_as_freezing_would_keep_it(around, scale):
    def compact(model):
        return amp_fx.freeze(transform(model, IDS, dtype=FP16), compact=True)

    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16, eps=0), nn.Linear(16, 4)).eval()
    loaded = compact(model)
    loaded(IDS)
    model[0].weight.data *= scale
    with pytest.warns(UserWarning, match="keeps '0.weight' in full"):
        around(loaded).load_state_dict(around(model).state_dict())
    with pytest.warns(UserWarning, match="keeps '0.weight' in full"):
        fresh = compact(model)
    assert_same([loaded(IDS), pickled(loaded)(IDS), loaded.state_dict()], [fresh(IDS), fresh(IDS), fresh.state_dict()])
    assert loaded(IDS).isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_stored_compact(reentrant, examples, tmp_path):
    model = Model(
        lambda m, x: checkpoint(lambda x: m.fc(x) + m.position, x, use_reentrant=reentrant),
        fc=nn.Linear(8, 8),
        position=nn.Parameter(torch.randn(2, 8).bfloat16().float()),
    ).eval()
    frozen = amp_fx.freeze(transform(model, x := torch.randn(2, 8), examples=examples), compact=True)
    assert_same(frozen(x), eager(model)(x))
    assert {weight.dtype for weight in frozen.parameters()} == {BF16}
    assert_same(torch.export.load(amp_fx.export(frozen, tmp_path / "m.pt2")).module()(x), eager(model)(x))


def swap_rows(data):
    data[[3, 9]] = data[[9, 3]]


@pytest.mark.parametrize(
    "write",
    [
        lambda data: data[1:20].zero_(),
        lambda data: data[7, 101].add_(1e-3),
        swap_rows,
        torch.Tensor.neg_,
        lambda data: data[2:4].neg_(),
    ],
)
def test_recompute_notices_a_write_to_any_part_of_a_weight(write):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    reference, x = copy.deepcopy(model), torch.randn(32, 64)
    mixed = amp_fx.transform(model, "cpu", BF16, recompute=True)
    for call in (mixed, eager(reference)):
        call(x).float().square().mean().backward()
    assert_same(model[0].weight.grad, reference[0].weight.grad)
    loss = mixed(x).float().square().mean()
    write(model[2].weight.data)
    with pytest.raises(amp_fx.AmpFxError, match="written to between forward and backward"):
        loss.backward()


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_a_submodule_of_a_compact_module_refuses_values_out_of_range(scale):
    frozen = amp_fx.freeze(transform(tied(), IDS, dtype=FP16), compact=True)
    torch.save(frozen, file := io.BytesIO())
    for module in (frozen, copy.deepcopy(frozen), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        before, new = module(IDS), torch.randn(50, 16)
        with pytest.raises(amp_fx.AmpFxError, match="'weight' do not fit the range of float16"):
            module[0].load_state_dict({"weight": new * scale})
        assert_same(module(IDS), before)
        module[0].load_state_dict({"weight": new})
        assert_same(module[0].weight, new.half())
