"""`tune` with further dtypes, and the file that it writes."""

import warnings

import pytest
import torch
from oracle import BF16, FP16, Model, relative_error, transform
from torch import nn

import amp_fx
from amp_fx.cli import main
from amp_fx.numerics.choices import patterns_for

FP8 = torch.float8_e4m3fn
X = torch.linspace(-40, 40, 16 * 32).view(16, 32).cos()


def branches(m, x):
    return sum(layer(x) * gain for layer, gain in zip(m.layers, (1, 0.01, 1, 0.01, 0.01, 1), strict=True))


def uneven(body=branches):
    """The same rounding error matters a hundred times as much in some layers."""
    return Model(body, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(6))).eval()


def chosen(policy):
    return [(override.precision, *override.paths) for override in policy.overrides]


@pytest.mark.parametrize(
    "body",
    [branches, torch.no_grad()(branches), lambda m, x: {"tiny": branches(m, x) * 1e-3, "x": x * 1e3}],
    ids=["plain", "no gradients", "a small output"],
)
def test_float8_goes_where_it_matters_least(body):
    policy = amp_fx.tune(model := uneven(body), [X], "cpu", FP16, dtypes=[FP8], rtol=0.005)
    assert chosen(policy) == [("float8_e4m3fn", "layers.[134]")]
    assert amp_fx.compare(model, amp_fx.transform(model, "cpu", FP16, policy=policy, capture=False), [X]).error < 0.005


def test_the_file_says_what_it_was_tuned_for(tmp_path):
    policy = amp_fx.tune(model := uneven(), [X], "cpu", FP16, dtypes=[BF16, FP8], rtol=0.1)
    policy.save(path := tmp_path / "policy.toml")
    error = relative_error(transform(model, X, dtype=FP16, policy=path)(X), model(X))
    assert f'[tuned]\ndtype = "float16"\nrtol = 0.1\nerror = {error:.3g}\n' in path.read_text()
    assert amp_fx.Policy.load(path) == policy and chosen(policy) == [("float8_e4m3fn", "layers.*")]
    with pytest.warns(UserWarning, match="tuned for float16, and is used with bfloat16"):
        amp_fx.transform(model, "cpu", BF16, policy=path)
    with pytest.warns(UserWarning, match="tuned for float16"), torch.autocast("cpu", BF16):
        amp_fx.apply(model, "cpu", policy=path, enabled=None)(X)
    estimated, measured, _ = policy.plot().axes[0].lines
    assert len(estimated.get_xdata()) == 7 and list(estimated.get_ydata()) == sorted(estimated.get_ydata())
    assert max(measured.get_ydata()) == pytest.approx(error, rel=1e-3)


def overflowing():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.LayerNorm(32)).eval()
    model[1].weight.data *= 1e6
    return model


@pytest.mark.parametrize(("rtol", "precision"), [(0.01, "bfloat16"), (0.001, "fp32")])
def test_the_other_dtype_is_tried_before_float32(rtol, precision):
    with warnings.catch_warnings(action="ignore"):
        assert chosen(amp_fx.tune(overflowing(), [X], "cpu", FP16, dtypes=[BF16], rtol=rtol)) == [(precision, "1")]


def test_float16_gives_a_bfloat16_model_its_digits():
    policy = amp_fx.tune(uneven(lambda m, x: branches(m, x).float()), [X], "cpu", BF16, dtypes=[FP16], rtol=0.002)
    assert "float16" in [override.precision for override in policy.overrides]
    assert not any(override.rule == "fp32" and not override.ops for override in policy.overrides)


def test_an_output_that_the_first_is_computed_from_has_an_allowance():
    def body(m, x):
        hidden = m.inner(x)
        return x + hidden.float() / 100, hidden

    with pytest.warns(UserWarning, match=r"lets output\[1\] have an error"):
        policy = amp_fx.tune(Model(body, inner=overflowing()), [X], "cpu", FP16, dtypes=[BF16], rtol=0.001)
    assert chosen(policy) == [("bfloat16", "inner.1")]


def test_patterns_select_just_what_is_wanted():
    paths = [f"h.{layer}.{name}" for layer in range(12) for name in ("out", "attn.out", "up")]
    wanted = [path for path in paths if path.endswith("up") or "attn" in path] + ["h.1.out", "h.3.out", "h.10.out"]
    assert patterns_for(wanted, paths) == ["h.*.attn.out", "h.*.up", "h.[13].out", "h.10.out"]


def test_the_command_takes_the_same_options(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(uneven(), (X,)), "in.pt2")
    command = "tune in.pt2 --dtype fp16 --dtypes bf16 fp8 --rtol 0.005 --plot curve.png -o p.toml"
    assert main(command.split()) == 0
    assert "float8_e4m3fn: layers.[134]" in capsys.readouterr().out and (tmp_path / "curve.png").stat().st_size
    assert main(["convert", "in.pt2", "--dtype", "fp16", "--policy", "p.toml", "-o", "out.pt2"]) == 0
    assert torch.export.load("out.pt2").state_dict["layers.1.weight"].dtype == FP8


@pytest.mark.parametrize(
    "options", [dict(dtypes=[torch.int8]), dict(dtypes=[FP8], loss_fn=torch.sum)], ids=["int8", "loss"]
)
def test_bad_dtypes(options):
    with pytest.raises(ValueError, match="float8"):
        amp_fx.tune(uneven(), [X], "cpu", FP16, **options)


def test_a_model_that_leaves_autograd_and_the_users_own_dtype():
    model = uneven(lambda m, x: torch.from_numpy(branches(m, x).float().numpy())).requires_grad_(False)
    own = amp_fx.Policy.load("cpu").override("lower", modules="layers.1", dtype=BF16)
    policy = amp_fx.tune(model, [X], "cpu", FP16, dtypes=[FP8], policy=own, rtol=0.01)
    assert chosen(policy) == [("bfloat16", "layers.1"), ("float8_e4m3fn", "layers.[34]")]


def test_float8_that_is_too_coarse_goes_back_to_16_bits():
    coarse = amp_fx.Policy.load("cpu").override("lower", modules="layers.*", dtype=FP8)
    policy = amp_fx.tune(model := uneven(), [X], "cpu", FP16, policy=coarse, rtol=0.005)
    assert amp_fx.explain(transform(model, X, dtype=FP16, policy=policy)).flop_shares.keys() == {
        "float16",
        "float8_e4m3fn",
    }
