"""Products in float8: the same bits on every path, and close to torchao's recipe by rows."""

import copy
import io
import sys
import warnings

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import BF16, FP16, Model, assert_same, eager, relative_error, transform
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import amp_fx

FP8 = torch.float8_e4m3fn
X = torch.linspace(-9, 9, 2 * 5 * 32).view(2, 5, 32).cos() * torch.logspace(-1, 1, 5)[:, None]


def in_float8(table="cpu", modules=""):
    return amp_fx.Policy.load(table).override("lower", modules=modules, dtype=FP8)


def with_weight(body, *shape):
    return Model(body, w=nn.Parameter(torch.randn(shape) / 6), b=nn.Parameter(torch.randn(48)))


SPELLINGS = {
    "linear": lambda: with_weight(lambda m, x: F.linear(x, m.w, m.b), 48, 32),
    "addmm": lambda: with_weight(lambda m, x: torch.addmm(m.b, x.flatten(0, 1), m.w), 32, 48),
    "matmul": lambda: with_weight(lambda m, x: x @ m.w, 32, 48),
    "transposed": lambda: with_weight(lambda m, x: x.transpose(0, 1) @ m.w.T, 48, 32),
    "weight first": lambda: with_weight(lambda m, x: m.w @ x.mT, 48, 32),
    "vector": lambda: with_weight(lambda m, x: x[0, 0] @ m.w.detach(), 32, 48),
    "einsum": lambda: with_weight(lambda m, x: torch.einsum("btd,dhk->bthk", x, m.w), 32, 3, 16),
    "tensordot": lambda: with_weight(lambda m, x: torch.tensordot(x, m.w, 1), 32, 48),
    "slices": lambda: with_weight(lambda m, x: F.linear(x, m.w[16:]) + F.linear(x, m.w.chunk(3)[0]).sum(), 48, 32),
    "experts": lambda: with_weight(lambda m, x: x @ m.w[1] + x @ m.w[0], 2, 32, 48),
}


def rounded(tensor, dim=-1):
    scales = tensor.abs().amax(dim, keepdim=True) / 448
    return (tensor / scales).to(FP8).float() * scales


@pytest.mark.parametrize("table", ["cpu", "cuda"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_on_every_path(spelling, table):
    model, policy = SPELLINGS[spelling]().eval(), in_float8(table)
    mixed = transform(model, X, policy=policy)
    frozen, late = amp_fx.freeze(mixed), amp_fx.freeze(amp_fx.transform(model, "cpu", policy=policy, capture=False))
    by_hand = copy.deepcopy(model)
    by_hand.w.data = rounded(model.w.data, list(model.w.shape).index(32))
    with torch.no_grad():
        found = mixed(X)
        assert relative_error(found, by_hand(rounded(X))) < 0.006 < relative_error(found, model(X))
        others = [amp_fx.transform(model, "cpu", policy=policy, capture=False), frozen, late, late]
        assert_same([other(X) for other in others], [found] * 4)
        assert table == "cuda" or torch.equal(amp_fx.to_graph(frozen)(X), found)
    assert amp_fx.explain(mixed).flop_shares == {"float8_e4m3fn": 1.0} and frozen.w.dtype == late.w.dtype == FP8


def test_it_rounds_as_torchao_does():
    quantization = pytest.importorskip("torchao.quantization")
    layer, x = nn.Linear(32, 48).eval(), X.flatten(0, 1)
    theirs = [
        quantization.Float8Tensor.from_hp(given, granularity=quantization.PerRow())
        for given in (x, layer.weight.detach())
    ]
    frozen = amp_fx.freeze(transform(layer, x, policy=in_float8()))
    assert_same([frozen.weight.float(), frozen.weight_scale], [theirs[1].qdata.float(), theirs[1].scale])
    assert relative_error(frozen(x), F.linear(*(given.dequantize() for given in theirs), layer.bias)) < 2**-8


@pytest.mark.parametrize("capture", [True, False])
def test_zeros_stay_finite_an_overflow_shows_and_backward_is_an_error(capture):
    model, x = nn.Sequential(nn.Linear(32, 16, bias=False), nn.ReLU(True), nn.Linear(16, 3)), X[0].clone()
    x[0], x[1, 0], x[2] = 0, torch.inf, 1e30
    model[0].weight.data[0] = 0
    found = amp_fx.transform(model, "cpu", FP16, policy=in_float8(), capture=capture)(x)
    assert found.isfinite().all(-1).tolist() == [True, False, False, True, True]
    with pytest.raises(RuntimeError, match="float8"):
        found.sum().backward()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda m, x: F.linear(x, m.w[:40]), "16 does not divide the sizes of its weight, 40 x 32"),
        (lambda m, x: x @ x.mT, "neither operand is a weight"),
        (lambda m, x: F.conv1d(x.mT, m.w[..., None]), "no product of two matrices"),
        (lambda m, x: torch.addmm(m.b, x[0], m.w.T, alpha=2), "a factor"),
    ],
)
def test_what_float8_cannot_make_stays_in_16_bits_and_says_why(body, words):
    model = with_weight(body, 48, 32)
    mixed = transform(model, X, policy=in_float8())
    assert_same([mixed(X), amp_fx.transform(model, "cpu", policy=in_float8(), capture=False)(X)], [eager(model)(X)] * 2)
    assert words in amp_fx.explain(mixed).rows[0].reason


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch that can fake CUDA")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_cudas_kernel_takes_each_spelling(spelling):
    mixed = amp_fx.transform(SPELLINGS[spelling](), "cuda", FP16, policy=in_float8("cuda"), example_inputs=X)
    assert "linear_by_scaled_mm" in mixed.code and amp_fx.explain(mixed).flop_shares == {"float8_e4m3fn": 1.0}


def test_cudas_demands_are_checked_on_fakes():
    with FakeTensorMode(), pytest.raises(RuntimeError, match="divisible by 16"):
        left, right, scale = (
            torch.empty(4, 24, dtype=FP8, device="cuda"),
            torch.empty(16, 24, dtype=FP8, device="cuda"),
            torch.ones((), device="cuda"),
        )
        torch._scaled_mm(left, right.t(), scale, scale, out_dtype=BF16)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_gpu_gives_what_the_cpu_does(spelling, dtype):
    model, policy = SPELLINGS[spelling]().eval(), in_float8("cuda")
    expected = amp_fx.freeze(transform(model, X, dtype=dtype, policy=policy))(X)
    frozen = amp_fx.freeze(transform(model.cuda(), X.cuda(), device="cuda", dtype=dtype, policy=policy))
    assert relative_error(frozen(X.cuda()).cpu(), expected) < 0.01


def test_attention_a_checkpoint_and_a_compiler():
    def body(m, x):
        return checkpoint(m.fc, m.attend(x, x[:, :3] * 2, x[:, :3])[0], use_reentrant=False)

    model = Model(body, attend=nn.MultiheadAttention(32, 2, batch_first=True), fc=nn.Linear(32, 16)).eval()
    mixed = transform(model, X, policy=in_float8())
    with torch.no_grad():
        found = amp_fx.transform(model, "cpu", policy=in_float8(), capture=False)(X)
        frozen = amp_fx.freeze(mixed)
        assert_same([mixed(X), frozen(X), torch.compile(frozen, backend="aot_eager")(X)], [found] * 3)
    assert frozen.attend.in_proj_weight.dtype == FP8 and amp_fx.explain(mixed).flop_shares["float8_e4m3fn"] > 0.9


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_gpt2_generates_frozen_and_compact(dtype):
    config = hf.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = hf.GPT2LMHeadModel(config).eval().to(dtype), torch.tensor([[5, 6, 7]])
    mixed = amp_fx.transform(
        model, "cpu", policy=in_float8(modules="*.h"), example_kwargs=dict(input_ids=ids, use_cache=False)
    )
    frozen = amp_fx.freeze(mixed)
    assert_same(*(module.generate(ids, max_new_tokens=3, pad_token_id=0) for module in (frozen, mixed)))
    stored = amp_fx.freeze(mixed, compact=True).transformer
    assert (stored.h[0].mlp.c_fc.weight.dtype, stored.wte.weight.dtype) == (FP8, BF16)
    with pytest.raises(amp_fx.AmpFxError, match="scales"):
        frozen.save_pretrained("nowhere")


@pytest.fixture
def frozen():
    return amp_fx.freeze(transform(nn.Sequential(nn.Linear(32, 16)).eval(), X, dtype=FP16, policy=in_float8()))


def test_a_frozen_weight_is_copied_saved_and_loaded_with_its_scales(frozen):
    torch.save(frozen, file := io.BytesIO())
    again, expected = torch.load(io.BytesIO(file.getvalue()), weights_only=False), frozen(X)
    assert_same([again(X), copy.deepcopy(frozen)(X), amp_fx.freeze(frozen, compact=True)(X)], [expected] * 3)
    other = nn.Sequential(nn.Linear(32, 16)).eval()
    again.load_state_dict(other.state_dict())
    assert_same(again(X), transform(other, X, dtype=FP16, policy=in_float8())(X).detach())
    again.load_state_dict(frozen.state_dict())
    assert_same(again(X), expected)
    assert 0.01 < amp_fx.compare(other, amp_fx.freeze(transform(other, X, policy=in_float8())), [X]).error < 0.06
    with pytest.raises(amp_fx.AmpFxError, match="cannot be converted"):
        frozen.half()


def test_files_hold_one_byte_for_each_value(frozen, tmp_path, monkeypatch):
    program = torch.export.load(amp_fx.export(frozen, tmp_path / "m.pt2"))
    amp_fx.export(frozen, tmp_path / "in_float8", format="python")
    monkeypatch.syspath_prepend(tmp_path)
    folder, x = __import__("in_float8").load(), X[:1, :3]
    del sys.modules["in_float8"]
    assert_same([program.module()(x), folder(x)], [frozen(x)] * 2)
    assert program.state_dict["0.weight"].dtype == folder.get_parameter("0.weight").dtype == FP8
    assert "amp_fx" not in str(program.graph)


@pytest.mark.jit
def test_torchscript(frozen, tmp_path):
    assert_same(torch.jit.load(amp_fx.export(frozen, tmp_path / "m.pt", format="torchscript"))(X), frozen(X))


@pytest.mark.parametrize("spelling", ["addmm", "slices"])
def test_onnx_has_its_standard_nodes_and_runs(spelling, tmp_path):
    frozen = amp_fx.freeze(transform(SPELLINGS[spelling]().eval(), X, dtype=FP16, policy=in_float8()))
    graph = onnx.load(path := amp_fx.export(frozen, tmp_path / "m.onnx")).graph
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in graph.node}
    assert max(graph.initializer, key=lambda weight: len(weight.raw_data)).data_type == onnx.TensorProto.FLOAT8E4M3FN
    session, x = onnxruntime.InferenceSession(path), X.clone()
    assert relative_error(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), frozen(x)) < 2e-3
    x[0, 0, 0] = torch.inf
    assert not torch.from_numpy(session.run(None, {"x": x.numpy()})[0]).isfinite().all()


def test_a_plain_graph_that_is_not_frozen_refuses_gradients():
    plain = amp_fx.to_graph(transform(nn.Linear(32, 16), X, policy=in_float8()))
    with pytest.raises(Exception, match="float8"):
        plain(X).sum().backward()


@pytest.mark.parametrize("capture", [True, False])
def test_under_torch_func(capture):
    model = with_weight(lambda m, x: torch.vmap(lambda rows: rows @ m.w)(x), 32, 48)
    plain = amp_fx.transform(
        with_weight(lambda m, x: x @ m.w, 32, 48), "cpu", FP16, policy=in_float8(), capture=capture
    )
    plain.load_state_dict(model.state_dict())
    with torch.no_grad():
        found = amp_fx.transform(model, "cpu", FP16, policy=in_float8(), capture=capture)(X)
        assert_same([found, torch.func.functional_call(plain, model.state_dict(), X)], [plain(X)] * 2)
    with pytest.raises(RuntimeError, match="float8"):
        torch.func.grad(lambda x: plain(x).float().sum())(X)


def test_a_state_that_was_widened_keeps_its_scales(frozen):
    expected = frozen(X)
    frozen.load_state_dict({name: value.float() for name, value in frozen.state_dict().items()})
    assert_same(frozen(X), expected)


def test_only_an_override_that_finds_no_product_warns():
    with pytest.warns(UserWarning, match="all stays in 16 bits"):
        transform(with_weight(lambda m, x: x @ m.w, 32, 30), X, policy=in_float8())
    program = torch.export.export(nn.Sequential(nn.Linear(32, 16)), (X,))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no effect")
        amp_fx.transform(program, "cpu", policy=in_float8(modules="0"))
