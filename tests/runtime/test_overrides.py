"""What overrides do to a model."""

import collections
import copy
import dataclasses
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from oracle import BF16, FP32, Model, assert_same, autocast_hits, dtypes, eager, mlp, observed, transform
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import amp_fx

CPU = amp_fx.Policy.load("cpu")


class Block(nn.Module):
    def __init__(self, branch=False):
        super().__init__()
        self.wi, self.wo, self.branch = nn.Linear(8, 8), nn.Linear(8, 8), branch

    def forward(self, x):
        h = F.gelu(self.wi(x))
        if self.branch and h.sum() > 1e9:
            return x
        return self.wo(h).to(x.dtype) @ self.wo.weight


class ByHand(nn.Module):
    def __init__(self, inner, widen=True):
        super().__init__()
        self.inner, self.widen = inner, widen

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.inner(x.float() if self.widen else x)


def network(branch=False):
    def forward(m, x):
        a = m.a(m.first(x))
        b = m.b(a)
        return a, b, x.to(a.dtype)

    return Model(forward, first=nn.Linear(8, 8), a=Block(branch), b=Block(branch))


def dtypes_under(policy, model=None, **options):
    x = torch.randn(3, 8)
    return dtypes(transform(model or network(), x, policy=policy, **options)(x))


@pytest.mark.parametrize("branch", [False, True])
def test_an_fp32_module_is_a_handwritten_region(branch, examples):
    model, x = network(branch), torch.randn(3, 8)
    reference = copy.deepcopy(model)
    reference.a = ByHand(reference.a)
    mixed = transform(model, x, policy=CPU.override("fp32", modules="a"), examples=examples)
    assert_same(observed(model, mixed, (x,)), observed(reference, eager(reference), (x,)))
    assert dtypes(mixed(x)) == [FP32, BF16, FP32] and autocast_hits(lambda: mixed(x)) == 0
    assert "forward" not in vars(model.a)
    assert_same(amp_fx.freeze(mixed.eval())(x), eager(reference)(x))


def test_the_symbolic_graph_follows_overrides():
    model, x = network(), torch.randn(3, 8)
    policy = CPU.override("fp32", modules="a").override("fp32", modules="b", ops="matmul")
    assert_same(
        fx.Interpreter(amp_fx.transform(model, "cpu", policy=policy)).run(x), transform(model, x, policy=policy)(x)
    )


def test_keep_opts_a_module_out(examples):
    model, x = Model(lambda m, x: (m.a(x), m.b(x)), a=Block(), b=Block()), torch.randn(3, 8)
    mixed = transform(model, x, policy=CPU.override("keep", modules="a"), examples=examples)
    assert_same(mixed(x), (model.a(x), eager(model.b)(x)))


@pytest.mark.parametrize("exported", [False, True])
def test_the_members_of_a_container_stand_for_it(exported):
    layers = nn.ModuleDict({"group": nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])})
    model = Model(lambda m, x: [layer(x) for layer in m.layers["group"]], layers=layers)
    model = torch.export.export(model, (torch.randn(3, 8),)) if exported else model
    assert dtypes_under(CPU.override("fp32", modules="layers"), model) == [FP32, FP32]
    assert dtypes_under(CPU.override("fp32", modules="layers", ops="linear"), model) == [FP32, FP32]
    assert dtypes_under(CPU.override("lower", modules="*.1").override("fp32", modules="layers"), model) == [FP32, BF16]


class Autoencoder(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.block = Block(branch)

    def decode(self, x):
        return self.block(x) @ x.T

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.decode(x)


@pytest.mark.filterwarnings("error:The override")
@pytest.mark.parametrize("branch", [False, True])
def test_a_modules_other_methods_are_regions_too(branch):
    model, x = Model(lambda m, x: (m.vae.decode(x), m.vae(x)), vae=Autoencoder(branch)), torch.randn(3, 8).bfloat16()
    by_hand = model.vae.decode(x.float()), model.vae(x.float())
    assert dtypes(by_hand) == [FP32, BF16]
    assert_same(amp_fx.transform(model, "cpu", policy=CPU.override("fp32", modules="vae"))(x), by_hand)
    assert_same(amp_fx.transform(model.vae, "cpu", policy=CPU.override("fp32", modules="")).decode(x), by_hand[0])
    assert "decode" not in vars(model.vae)


Pair = collections.namedtuple("Pair", ["values", "label"])


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    label: str = ""


@pytest.mark.parametrize(
    "pack",
    [
        lambda h: Pair(h, "a"),
        lambda h: h.max(0),
        lambda h: Record(h),
        lambda h: types.SimpleNamespace(values=h),
        lambda h: collections.OrderedDict(values=h),
        lambda h: {"values": h},
    ],
    ids=["named tuple", "torch's tuple", "dataclass", "namespace", "ordered dict", "dict"],
)
def test_inputs_are_widened_in_every_kind_of_container(pack):
    inner = Model(lambda m, box: m.fc(box["values"] if isinstance(box, dict) else box.values), fc=nn.Linear(8, 8))
    model = Model(lambda m, x: m.inner(pack(m.fc(x))), fc=nn.Linear(8, 8), inner=inner)
    assert dtypes_under(CPU.override("fp32", modules="inner"), model) == [FP32]


@dataclasses.dataclass(slots=True)
class Doubling:
    values: torch.Tensor

    def __post_init__(self):
        self.values = self.values * 2


@pytest.mark.parametrize("capture", [False, True])
def test_widening_runs_no_constructor(capture):
    model = Model(lambda m, x: m.open(Doubling(m.fc(x))), fc=nn.Linear(8, 8), open=Model(lambda m, box: box.values + 0))
    x = torch.randn(3, 8)
    mixed = transform(model, x, policy=CPU.override("fp32", modules="open"), capture=capture)
    assert_same(mixed(x), eager(model)(x).float())


def test_a_result_with_slots_is_exported(tmp_path):
    model, x = Model(lambda m, x: Doubling(m.fc(x)), fc=nn.Linear(8, 8)), torch.randn(3, 8)
    file = torch.export.load(amp_fx.export(transform(model, x), tmp_path / "model.pt2")).module()
    assert_same(file(x)["values"], eager(model)(x).values)


def test_a_python_spelling_covers_the_operators_that_it_reaches():
    model = Model(lambda m, x: (torch.norm(h := m.fc(x)), h.norm(dim=0), 1 - h), fc=nn.Linear(8, 8))
    assert dtypes_under(CPU.override("fp32", ops=[torch.norm, "sub"]), model) == [FP32] * 3


def test_an_operator_override_that_no_call_reaches_warns():
    with pytest.warns(UserWarning, match="override of addmm has no effect"):
        dtypes_under(CPU.override("fp32", ops="addmm"))
    with pytest.warns(UserWarning, match="override of gelu in first has no effect"):
        dtypes_under(CPU.override("fp32", ops="gelu", modules="first"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        dtypes_under(CPU.override("fp32", ops=["silu", "gelu"], modules="a"))


def test_an_override_that_the_model_bypasses_warns():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8), torch.randn(3, 2, 8)
    with pytest.warns(UserWarning, match="'self_attn.out_proj' has no effect"):
        transform(layer, x, policy=CPU.override("fp32", modules="*.out_proj"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        transform(layer, x, policy=CPU.override("fp32", modules=["self_attn", nn.Linear]))
        dtypes_under(CPU.override("fp32", modules="*.wo"))


def test_selection_by_pattern_and_by_class():
    assert dtypes_under(CPU.override("fp32", modules=Block)) == [FP32] * 3
    assert dtypes_under(CPU.override("fp32", modules="[b]")) == [BF16, FP32, BF16]
    with pytest.raises(ValueError, match=r"'\*.w0' matches no module. Did you mean '\*.w[io]'"):
        dtypes_under(CPU.override("fp32", modules="*.w0"))
    with pytest.raises(ValueError, match="'torch.nn.Conv1d' matches no module"):
        dtypes_under(CPU.override("fp32", modules=nn.Conv1d))


@pytest.mark.parametrize("branch", [False, True])
def test_operators_inside_modules(branch, examples):
    policy = CPU.override("fp32", modules="a", ops=[torch.matmul])
    assert dtypes_under(policy, network(branch), examples=examples) == [FP32, BF16, FP32]


def test_precedence():
    everywhere = CPU.override("fp32", ops="matmul")
    assert dtypes_under(everywhere) == [FP32] * 3
    assert dtypes_under(everywhere.override("lower", ops="matmul")) == [BF16] * 3
    assert dtypes_under(CPU.override("lower", modules="b", ops="matmul").override("fp32", ops="matmul")) == [
        FP32,
        BF16,
        FP32,
    ]
    assert dtypes_under(CPU.override("fp32", modules="a").override("lower", ops="matmul")) == [FP32, BF16, FP32]
    assert dtypes_under(CPU.override("lower", modules="b").override("fp32", modules="")) == [FP32, BF16, FP32]
    assert dtypes_under(CPU.override("fp32", modules="b").override("lower", modules="b")) == [BF16] * 3


def test_operator_overrides_reach_python_composites_and_code_outside_graphs():
    def forward(x):
        for _ in range(2):
            h = torch.einsum("ij,jk", x, x)
            if h.sum().item() > 1e9:
                break
        return h, x.to((x @ x * 2).dtype), F.linear(x, x)

    policy, x = CPU.override("fp32", ops=["bmm", "mul"]).override("keep", ops="linear"), torch.randn(4, 4)
    assert_same(transform(forward, x, policy=policy)(x), (torch.einsum("ij,jk", x, x), x, F.linear(x, x)))


def test_a_banned_operator():
    with pytest.raises(amp_fx.AmpFxError, match="(?s)bans aten.gelu.*test_overrides.py"):
        dtypes_under(CPU.override("banned", ops="gelu"))


@pytest.mark.parametrize("branch", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_under_the_policy(branch, reentrant):
    model = Model(lambda m, x: checkpoint(m.a, x, use_reentrant=reentrant), a=Block(branch))
    reference, x = copy.deepcopy(model), torch.randn(3, 8, requires_grad=True)
    reference.a.wi = ByHand(reference.a.wi)
    mixed = transform(model, x, policy=CPU.override("fp32", modules="a.wi"))
    assert_same(observed(model, mixed, (x,)), observed(reference, eager(reference), (x,)))


@pytest.mark.parametrize(
    "trace", [lambda model, x: torch.export.export(model, (x,)), lambda model, x: fx.symbolic_trace(model)]
)
@pytest.mark.parametrize(
    "policy",
    [
        CPU.override("fp32", modules="1"),
        CPU.override("fp32", modules=nn.Linear),
        CPU.override("fp32", modules="1").override("lower", modules="1.2"),
        CPU.override("fp32", modules="1", ops="linear"),
    ],
)
def test_overrides_reach_modules_that_were_traced_away(trace, policy):
    model, x = nn.Sequential(nn.Linear(8, 8), mlp()), torch.randn(3, 8)
    expected = transform(model, x, policy=policy)(x)
    assert not torch.equal(expected.float(), eager(model)(x).float())
    assert_same(transform(trace(model, x), x, policy=policy, fullgraph=True)(x), expected)
