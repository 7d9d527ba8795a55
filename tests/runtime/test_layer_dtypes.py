"""An override to the other 16-bit dtype equals the autocast region that one would write by hand."""

import copy
import warnings

import onnx
import pytest
import torch
from oracle import BF16, FP16, FP32, Model, assert_same, autocast, autocast_hits, eager, mlp, observed, transform
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx

X = torch.linspace(-2, 2, 32).view(4, 8).cos()
POLICY = amp_fx.Policy.load("cpu").override("lower", modules="part", dtype=BF16)
WAYS = {
    "graph": lambda model, policy=POLICY: amp_fx.transform(model, "cpu", FP16, policy=policy),
    "no graph": lambda model, policy=POLICY: amp_fx.transform(model, "cpu", FP16, policy=policy, capture=False),
    "applied": lambda model, policy=POLICY: amp_fx.apply(model, "cpu", FP16, policy=policy, keep_io_types=False),
    "recompute": lambda model, policy=POLICY: amp_fx.transform(model, "cpu", FP16, policy=policy, recompute=True),
}


def breaking(m, x):
    x = m.fc(x)
    torch._dynamo.graph_break()
    return m.fc(x)


PARTS = {
    "linear": lambda: nn.Linear(8, 8),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0),
    "checkpoint": lambda: Model(lambda m, x: checkpoint(m.fc, x, use_reentrant=False), fc=nn.Linear(8, 8)),
    "graph break": lambda: Model(breaking, fc=nn.Linear(8, 8)),
}


def body(m, x):
    return m.last(m.part(m.part(m.first(x).float())))


def model_with(part="linear"):
    return Model(body, first=nn.Linear(8, 8), part=PARTS[part](), last=nn.Linear(8, 8))


def by_hand(model):
    model = copy.deepcopy(model)
    forward = model.part.forward

    def in_region(x):
        with autocast(BF16):
            return forward(x)

    model.part.forward = in_region
    return model


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("part", PARTS)
def test_it_trains_as_the_region_does(part, way):
    reference = by_hand(model := model_with(part))
    mixed = WAYS[way](model)
    assert_same(observed(model, mixed, (X,)), observed(reference, eager(reference, FP16), (X,)))
    assert way != "graph" or autocast_hits(lambda: mixed(X)) == 0


@pytest.mark.parametrize("way", ["graph", "no graph"])
def test_an_operator_can_have_the_dtype(way):
    reference = by_hand(model := model_with())
    mixed = WAYS[way](model, amp_fx.Policy.load("cpu").override("lower", modules="part", ops="linear", dtype=BF16))
    assert "bfloat16" in mixed.code
    assert_same(observed(model, mixed, (X,)), observed(reference, eager(reference, FP16), (X,)))


def test_two_calls_in_the_scripts_block_share_their_casts():
    reference = by_hand(model := model_with())
    amp_fx.apply(model, "cpu", policy=POLICY, enabled=None)
    twice = [eager(lambda x, m=m: m(x) + m(x * 2), FP16) for m in (model, reference)]
    assert_same(observed(model, twice[0], (X,)), observed(reference, twice[1], (X,)))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("partner", ["first", "last"])
def test_a_weight_in_both_dtypes_gets_a_cast_to_each(partner, way):
    model = model_with()
    getattr(model, partner).load_state_dict(model.part.state_dict())
    reference = by_hand(model)
    getattr(model, partner).weight = model.part.weight
    found, expected = WAYS[way](model)(X), eager(reference, FP16)(X)
    torch.autograd.backward([found.sum(), expected.sum()])
    assert_same(
        [found, model.part.weight.grad],
        [expected, reference.part.weight.grad + getattr(reference, partner).weight.grad],
    )


@pytest.mark.parametrize("examples", [True, False])
@pytest.mark.parametrize("compact", [True, False])
def test_a_frozen_weight_is_stored_in_its_layers_dtype(compact, examples):
    model = model_with().eval()
    frozen = amp_fx.freeze(transform(model, X, examples=examples, dtype=FP16, policy=POLICY), compact=compact)
    assert_same(frozen(X), eager(by_hand(model), FP16)(X).detach())
    assert (frozen.first.weight.dtype, frozen.part.weight.dtype) == (FP16, BF16)


def test_reports_and_files_follow_it(tmp_path):
    mixed = transform(model := model_with().eval(), X, dtype=FP16, policy=POLICY)
    assert amp_fx.explain(mixed).flop_shares == {"float16": 0.5, "bfloat16": 0.5}
    found = amp_fx.compare(model, mixed, [X])
    assert found.modules["part"].dtype == "bfloat16" and "usual for bfloat16" in found.verdict()[-1]
    frozen = amp_fx.freeze(mixed)
    assert_same(torch.export.load(amp_fx.export(frozen, tmp_path / "m.pt2")).module()(X), frozen(X))
    stored = onnx.load(amp_fx.export(frozen, tmp_path / "m.onnx")).graph.initializer
    assert {weight.data_type for weight in stored} == {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}


def test_an_applied_model_returns_float32_from_that_layer_too():
    policy = amp_fx.Policy.load("cpu").override("lower", modules="2", dtype=BF16)
    assert amp_fx.apply(mlp(), "cpu", FP16, policy=policy)(X).dtype == FP32


def test_watch_names_a_float16_layer_of_a_bfloat16_model():
    policy = amp_fx.Policy.load("cpu").override("lower", modules="2", dtype=FP16)
    model = amp_fx.apply(mlp(), "cpu", BF16, policy=policy)
    with amp_fx.watch(model, repair=True) as watcher:
        model(X * 1e6).sum().backward()
    assert watcher.incidents[0].module == "2" and "in float16" in str(watcher.incidents[0])
    assert model(X * 1e6).isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        dict(modules="0", dtype=FP16),
        dict(modules="1", dtype=BF16),
        dict(modules="0", dtype=torch.float8_e4m3fn),
        dict(ops="conv2d", dtype=torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_an_override_that_would_change_nothing_warns(options):
    with pytest.warns(UserWarning, match="has no effect"):
        amp_fx.apply(mlp(), "cpu", FP16, policy=amp_fx.Policy.load("cpu").override("lower", **options))
    with warnings.catch_warnings(action="error"):
        amp_fx.apply(model_with(), "cpu", FP16, policy=POLICY)


@pytest.mark.parametrize(
    ("rule", "dtype"), [("fp32", BF16), ("lower", FP32), ("lower", torch.float8_e5m2), ("lower", "bf1")]
)
def test_a_dtype_that_cannot_be_used(rule, dtype):
    with pytest.raises(ValueError, match="dtype"):
        POLICY.override(rule, modules="part", dtype=dtype)


@pytest.mark.parametrize("way", ["no graph", "applied"])
def test_an_override_of_the_model_covers_a_mixins_method(way):
    class Generating:
        def generate(self, x):
            return self[0](x)

    class Generator(nn.Sequential, Generating):
        pass

    policy = amp_fx.Policy.load("cpu").override("lower", modules="", dtype=BF16)
    assert WAYS[way](Generator(nn.Linear(8, 8)), policy).generate(X).dtype == BF16
