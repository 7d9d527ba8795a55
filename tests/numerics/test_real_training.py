"""`compare`, `tune` and `export` on models as they are really loaded and trained."""

import copy
import logging
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import BF16, FP16, Model, assert_same, mlp, relative_error, transform
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import amp_fx
from amp_fx.export import onnx_file

X, Y = torch.linspace(-2, 2, 64).view(8, 8).cos(), torch.arange(8) % 4


def compare(model, batches, dtype=FP16, policy=None, **options):
    return amp_fx.compare(
        model, amp_fx.transform(model, "cpu", dtype, policy=policy, capture=False), batches, **options
    )


def tune(model, batches, dtype=FP16, **options):
    with warnings.catch_warnings(action="ignore"):
        return amp_fx.tune(model, batches, "cpu", dtype, **options)


def assert_not_calm(found, *words):
    text = " ".join(found.verdict())
    assert "usual" not in text and all(word in text for word in words), text


# 16-bit checkpoints


@pytest.mark.parametrize("form", ["module", "function", "program", "several dtypes"])
def test_the_reference_is_float32(form):
    model, x = mlp().bfloat16(), X.bfloat16()
    if form == "several dtypes":
        model[2].float()
    given = {"function": lambda: lambda x: model(x), "program": lambda: torch.export.export(model, (x,))}
    given, before = given.get(form, lambda: model)(), copy.deepcopy(model.state_dict())
    true = relative_error(transform(model, x)(x), copy.deepcopy(model).float()(x.float()))
    assert true > 1e-3 and compare(given, [x], BF16).error == pytest.approx(true)
    assert_same(model.state_dict(), before)


def test_the_reference_ignores_the_models_regions_and_takes_its_paths():
    def body(m, x):
        with torch.autocast("cpu", BF16):
            return m.encoder(x[None], src_key_padding_mask=torch.arange(8)[None] > 5)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    assert 1e-4 < compare(Model(body, encoder=encoder).eval(), [X], BF16).error < 0.04


def test_a_bfloat16_model_is_mended_and_shipped_in_float16(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = hf.LlamaConfig(vocab_size=999, use_cache=False, tie_word_embeddings=True, initializer_range=0.3, **sizes)
    model, ids = hf.LlamaForCausalLM(config).bfloat16().eval(), torch.randint(999, (2, 6))
    model.model.layers[0].mlp.up_proj.weight.data *= 2**16
    model.model.layers[0].mlp.down_proj.weight.data /= 2**16
    assert compare(model, [ids], policy="cuda").first_non_finite.endswith("up_proj")
    frozen = amp_fx.freeze(transform(model, ids, dtype=FP16, policy=tune(model, [ids], policy="cuda")), compact=True)
    path = amp_fx.export(frozen, tmp_path / "m.onnx")
    assert "BFLOAT16" not in onnx.helper.printable_graph(onnx.shape_inference.infer_shapes(onnx.load(path)).graph)
    assert {weight.data_type for weight in onnx.load(path).graph.initializer if weight.dims[:1] == [999]} == {10}
    logits = onnxruntime.InferenceSession(path).run(["logits"], {"input_ids": ids.numpy()})[0]
    assert relative_error(torch.from_numpy(logits), model.float()(ids).logits) < 5e-3


def test_weights_whose_updates_round_away_are_named():
    assert_not_calm(compare(mlp().bfloat16(), [X.bfloat16()], BF16, loss_fn=torch.sum), "round away", "model.float()")
    assert "round away" not in str(compare(mlp().bfloat16(), [X.bfloat16()], BF16))
    assert "round away" not in str(compare(mlp(), [X], BF16, loss_fn=torch.sum))


# A real step


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


@pytest.mark.parametrize(
    ("batch", "loss_fn"),
    [
        ((X, Y), lambda logits, batch: F.cross_entropy(logits, batch[1])),
        ((X, Y), F.cross_entropy),
        ((X, Y), nn.CrossEntropyLoss()),
        ((X, Y), lambda logits, y: F.cross_entropy(logits, y)),
        ((X, Y), lambda logits, t: F.cross_entropy(logits, t)),
        ((X, Y, 1.0), lambda logits, y, weight: F.cross_entropy(logits, y) * weight),
        ({"input": X, "label": Y}, lambda logits, batch: F.cross_entropy(logits, batch["label"])),
        (({"input": X}, Y), F.cross_entropy),
    ],
)
def test_labels_go_to_the_loss(batch, loss_fn):
    model = mlp()
    expected = compare(model, [X], loss_fn=lambda logits: F.cross_entropy(logits, Y))
    assert compare(model, [batch], loss_fn=loss_fn).records() == expected.records()


def test_a_loader_with_labels_needs_no_loss_and_an_ambiguous_batch_says_what_to_do():
    assert not tune(mlp(), DataLoader(TensorDataset(X, Y), 4)).overrides
    with pytest.raises(ValueError, match=r"not clear which are labels.*\(\(x,\), labels\)"):
        compare(Masked(8, 4), [(X, Y)], loss_fn=F.cross_entropy)
    for batch in (((X,), Y), ((X, torch.ones(8)), Y)):
        assert compare(Masked(8, 4), [batch], loss_fn=F.cross_entropy).gradients


def test_a_gradient_penalty_and_a_derivative_in_forward():
    def penalty(scores, batch):
        return torch.autograd.grad(scores.sum(), batch[0], create_graph=True)[0].square().mean()

    def slope(m, x):
        return torch.autograd.grad(m.net(x := x.detach().requires_grad_()).sum(), x, create_graph=True)[0]

    found = compare(mlp(), [(X.clone().requires_grad_(),)], loss_fn=penalty)
    assert found.bit_equal and 0 < found.gradients["0.weight"].error < 5e-3
    assert 0 < compare(Model(slope, net=mlp()), [X]).error < 5e-3 and not tune(Model(slope, net=mlp()), [X]).overrides


@pytest.mark.parametrize("policy", ["cpu", "cuda"])
def test_a_real_step_is_finite_at_the_loss_scale(policy):
    model = Model(lambda m, x: F.cross_entropy(m.fc(x) * 30, m.fc(x).argmax(-1)), fc=nn.Linear(8, 4))
    scale = compare(model, [X], policy=policy, loss_fn=lambda loss: loss).loss_scale
    (transform(model, X, dtype=FP16, policy=policy)(X) * scale).backward()
    assert scale > 1 and model.fc.weight.grad.isfinite().all()


@pytest.mark.parametrize("rows", [8, 1], ids=["finite", "a scaler steps down"])
def test_a_healthy_model_is_no_error_at_the_scalers_default(rows):
    model, loss_fn = mlp(), lambda logits, y: F.cross_entropy(logits, y) * 65536
    found = compare(model, [(X[:rows] * (8 if rows == 1 else 3), Y[:rows])], loss_fn=loss_fn)
    assert found.first_non_finite_gradient is None and "usual" in found.verdict()[-1]
    assert ("A scaler would skip" in str(found)) == (rows == 1)
    assert not tune(model, [(X[:rows] * (8 if rows == 1 else 3), Y[:rows])], loss_fn=loss_fn).overrides


def checking(m, x):
    boxes = m.norm(m.fc(x * 1e5))
    assert boxes.isfinite().all(), "degenerate boxes"
    return boxes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (checking, "degenerate boxes"),
        (lambda m, x: torch.zeros_like(x).index_add_(0, Y, m.fc(x)), "index_add_"),
        (lambda m, x: F.binary_cross_entropy(m.fc(x).sigmoid(), x.sigmoid()), "binary_cross_entropy"),
    ],
)
def test_an_error_in_low_precision_is_named_and_mended(body, message):
    model = Model(lambda m, x: m.inner(x), inner=Model(body, fc=nn.Linear(8, 8), norm=nn.LayerNorm(8)))
    found = compare(model, [X], policy="cuda")
    assert found.failure.module == "inner" and __file__ in found.failure.source and found.error == math.inf
    assert_not_calm(found, message, "amp_fx.tune")
    assert compare(model, [X], policy=tune(model, [X], policy="cuda")).error < 5e-3


# A verdict that is never falsely calm


def test_nan_in_the_batch():
    with pytest.warns(UserWarning, match="NaN"):
        assert_not_calm(compare(mlp(), [X, X.where(X > 0, torch.nan)]), "batch 2 holds NaN", "check the data")


def test_underflow_asks_for_a_loss_scale():
    found = compare(mlp(), [X], loss_fn=lambda y: y.float().sum() * 1e-9)
    assert_not_calm(found, "underflow to zero", "GradScaler")
    assert "amp_fx.tune" not in str(found)


def test_a_buffer_at_inf_is_named_and_mended():
    def body(m, x):
        m.energy.copy_((hidden := m.fc(x) * 1e3).detach().square().mean())
        return hidden

    model = Model(body, fc=nn.Linear(8, 8), energy=torch.zeros(()))
    assert_not_calm(compare(model, [X]), "the buffer energy is inf")
    assert compare(model, [X], policy=tune(model, [X])).buffers["energy"].error < 0.01


def test_scores_that_collapse_are_named_and_mended():
    model, x = nn.Sequential(nn.Linear(8, 1)), torch.randn(64, 8)
    model[0].bias.data += 1000
    assert_not_calm(compare(model, [x], BF16), "collapsed")
    assert transform(model, x, policy=tune(model, [x], BF16))(x).unique().numel() == 64


def test_the_error_of_the_roots_own_operators_is_the_roots():
    model = Model(lambda m, x: m.out((m.fc(x) + 64) - 64), fc=nn.Linear(8, 8), out=nn.Linear(8, 2))
    found = compare(model, [X], BF16)
    assert next(iter(found.added_errors)) == "" and "added by: the forward of the model itself" in str(found)


def test_explain_counts_the_work_that_no_graph_shows():
    @torch.library.custom_op("real_training::experts", mutates_args=())
    def experts(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return x.float() @ weight

    experts.register_fake(lambda x, weight: x.new_empty(len(x), 24, dtype=torch.float32))
    model = Model(lambda m, x: experts(m.fc(x), m.table), fc=nn.Linear(8, 8), table=torch.randn(8, 24))
    assert amp_fx.explain(transform(model, X)).flop_shares == {"float32": 0.75, "bfloat16": 0.25}


# export measures its file


@pytest.mark.parametrize("name", ["m.pt2", "m.onnx"])
def test_export_logs_its_error_and_warns_of_a_large_one(name, tmp_path, caplog):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).eval()
    with caplog.at_level(logging.INFO, "amp_fx"), warnings.catch_warnings():
        warnings.filterwarnings("error", "On its example")
        amp_fx.export(amp_fx.freeze(transform(model, X, dtype=FP16)), tmp_path / name)
    assert "e-04 against float32" in caplog.text
    model[0].weight.data *= 1e-9
    with pytest.warns(UserWarning, match="relative error of 1 against float32"):
        amp_fx.export(amp_fx.freeze(transform(model, X, dtype=FP16)), tmp_path / name)


def test_a_file_that_is_far_from_its_module_is_refused(tmp_path, monkeypatch):
    real = onnx_file._array
    monkeypatch.setattr(onnx_file, "_array", lambda tensor: real(tensor * 2))
    with pytest.raises(amp_fx.AmpFxError, match="relative error of .* from the module"):
        amp_fx.export(transform(mlp().eval(), X, dtype=FP16), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_export_measures_a_model_with_attention_and_one_with_integer_outputs(tmp_path):
    def attending(m, x):
        return F.scaled_dot_product_attention(*[m.fc(x)[None, None]] * 3)

    faint = nn.Linear(8, 8, bias=False).eval()
    faint.weight.data *= 1e-9
    for body, words in ((attending, "relative error of 1"), (lambda m, x: m.fc(x).argmax(-1), "integer and boolean")):
        with pytest.warns(UserWarning, match=words):
            amp_fx.export(amp_fx.freeze(transform(Model(body, fc=faint).eval(), X, dtype=FP16)), tmp_path / "m.pt2")


# A loss and a reference that reach past the copy


def test_a_loss_that_names_the_models_weights_gets_those_that_are_measured():
    model = mlp()

    def loss_fn(logits):
        slopes = torch.autograd.grad(logits.sum(), list(model.parameters()), create_graph=True)
        return model[2].weight.square().sum() * 1e3 + sum(slope.square().sum() for slope in slopes) / 1e3

    found = compare(model, [X], loss_fn=loss_fn).gradients["2.weight"]
    assert model[2].weight.grad is None
    loss_fn(model(X)).backward()
    assert found.peak == pytest.approx(model[2].weight.grad.abs().max().item())


def test_the_reference_widens_the_dtype_that_a_16_bit_model_names():
    model = Model(lambda m, x: ((m.net(x.to(BF16)) + 64).to(BF16) - 64).float(), net=mlp()).bfloat16()
    true = relative_error(amp_fx.transform(model, "cpu", capture=False)(X), copy.deepcopy(model.net).float()(X))
    assert compare(model, [X], BF16).error == pytest.approx(true, rel=1e-3) and true > 0.1


@pytest.mark.parametrize(
    ("loss_fn", "words"),
    [
        (lambda y: (y.abs() * 3e4).sum(), "the loss is not"),
        (lambda y: y.mean() + math.nan, "in float32 too"),
        (lambda y: F.binary_cross_entropy(y.sigmoid(), X[:, :4].sigmoid()), "raises in the loss"),
    ],
)
def test_a_loss_that_fails_is_named(loss_fn, words):
    with warnings.catch_warnings(action="ignore"):
        found = compare(mlp(), [X], policy="cuda" if "raises" in words else None, loss_fn=loss_fn)
    assert_not_calm(found, words, "No policy")


@pytest.mark.parametrize(("width", "batches"), [(2, [X]), (1, list(X[:, None]))], ids=["two logits", "single rows"])
def test_a_collapse_across_rows_or_batches_is_named_and_mended(width, batches):
    model = nn.Sequential(nn.Linear(8, width))
    model[0].bias.data += 1000
    assert_not_calm(compare(model, batches, BF16), "collapsed")
    assert tune(model, batches, BF16).overrides


def test_a_buffer_that_is_spoilt_or_too_narrow_is_named():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).half()
    assert_not_calm(compare(model, [X.half() * 5e3]), "Call float()")
    model[1].running_var.fill_(math.inf)
    assert_not_calm(compare(model.eval(), [X.half()]), "running_var is not finite to begin with")
