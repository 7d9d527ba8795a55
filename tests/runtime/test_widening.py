"""An fp32 override of a module with 16-bit weights computes what `module.float()` would."""

import copy
import threading

import pytest
import torch
from oracle import BF16, FP16, FP32, Model, assert_same, eager, transform
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx

POLICY = amp_fx.Policy.load("cpu").override("fp32", modules="part")
PARTS = {
    "linear": lambda: nn.Linear(8, 8),
    "norms": lambda: nn.Sequential(nn.LayerNorm(8), nn.BatchNorm1d(8)),
    "arithmetic on weights": lambda: Model(
        lambda m, x: x.to(m.gain.dtype) * (1 + m.gain) + m.gain.exp(), gain=nn.Parameter(torch.randn(8))
    ),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0),
    "checkpoint": lambda: Model(lambda m, x: checkpoint(m.fc, x, use_reentrant=False), fc=nn.Linear(8, 8)),
    "parametrized": lambda: nn.utils.parametrizations.orthogonal(
        nn.Linear(8, 8), orthogonal_map="cayley", use_trivialization=False
    ),
}
WAYS = {
    "graph": lambda model, dtype: amp_fx.transform(model, "cpu", dtype, policy=POLICY),
    "no graph": lambda model, dtype: amp_fx.transform(model, "cpu", dtype, policy=POLICY, capture=False),
    "applied": lambda model, dtype: amp_fx.apply(model, "cpu", dtype, policy=POLICY, keep_io_types=False),
}


def model_with(part, dtype):
    return Model(lambda m, x: m.part(m.first(x)), first=nn.Linear(8, 8), part=PARTS[part]()).to(dtype)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("part", PARTS)
def test_it_trains_as_the_widened_module_does(part, way):
    model, x = model_with(part, BF16), torch.randn(4, 8).bfloat16()
    first, wide = copy.deepcopy(model.first), copy.deepcopy(model.part).float()
    expected, found = wide(eager(first)(x).float()), WAYS[way](model, BF16)(x)
    assert_same(found, expected)
    torch.autograd.backward([found, expected], [torch.randn(4, 8)] * 2)
    assert_same(model.first.weight.grad, first.weight.grad)
    if part != "arithmetic on weights":  # each read has its own gradient, and those add up in 16 bits
        assert_same([p.grad for p in model.part.parameters()], [p.grad.bfloat16() for p in wide.parameters()])
    assert_same(model.part.state_dict() | {"": x}, wide.bfloat16().state_dict() | {"": x})
    assert "__getattr__" not in vars(nn.Linear)


@pytest.mark.parametrize("part", ["linear", "norms"])
@pytest.mark.parametrize("compact", [False, True])
def test_it_is_frozen_no_wider_and_exported(part, compact, examples):
    model, x = model_with(part, BF16).eval(), torch.randn(4, 8).bfloat16()
    with torch.no_grad():
        expected = copy.deepcopy(model.part).float()(eager(model.first, FP16)(x).float())
        frozen = amp_fx.freeze(transform(model, x, dtype=FP16, policy=POLICY, examples=examples), compact=compact)
        assert_same([frozen(x), amp_fx.to_graph(frozen)(x)], [expected] * 2)
    assert {weight.dtype for weight in frozen.part.parameters()} == {BF16} and frozen.first.weight.dtype == FP16


def test_another_thread_reads_the_weights_as_they_are():
    seen = []

    def body(m, x):
        (thread := threading.Thread(target=lambda: seen.append(m.fc.weight.dtype))).start()
        thread.join()
        seen.append(m.fc.weight.dtype)
        return m.fc(x)

    model = Model(lambda m, x: m.part(x), part=Model(body, fc=nn.Linear(8, 8))).bfloat16()
    WAYS["no graph"](model, BF16)(torch.randn(4, 8).bfloat16())
    assert seen == [BF16, FP32]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(8), nn.BatchNorm1d(8), nn.GroupNorm(2, 8)], ids=["layer", "batch", "group"]
)
def test_a_16_bit_norm_after_it_takes_its_result(norm, way):
    model = Model(lambda m, x: m.norm(m.part(x)), part=nn.Linear(8, 8), norm=copy.deepcopy(norm)).bfloat16()
    x, wide = torch.randn(4, 8).bfloat16(), copy.deepcopy(model).float()
    assert_same(WAYS[way](model, BF16)(x), wide(x.float()))
