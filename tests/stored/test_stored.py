"""What earlier releases have stored must open whole. A file is named for its format, or for its release."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import FP16, assert_same, autocast_hits, eager, mlp, transform
from stored_models import RoundTrip
from torch import nn

import amp_fx

FOLDER = Path(__file__).parent
RELEASES = ["e2d2ef3", "ca146f6"]


def load(name):
    return torch.load(FOLDER / name, weights_only=False)


def saved_again(module):
    torch.save(module, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def test_files_of_format_1_still_load():
    stored = load("modules-1.pt")
    mixed, x = stored["mixed"], stored["x"]
    again = amp_fx.transform(stored["model"], "cpu", FP16, policy=FOLDER / "policy-1.toml", keep_io_types=True)
    assert_same([mixed(x), stored["frozen"](x)], [again(x)] * 2)
    assert stored["frozen"].get_parameter("2.weight").dtype == FP16
    assert_same(stored["edited"](x), eager(nn.Sequential(stored["model"][0], nn.Tanh(), stored["model"][2]))(x))


@pytest.mark.parametrize("kind", ["", "frozen", "edited", "edited frozen", "frozen before its first call"])
def test_a_layer_pickled_in_format_1_gives_eagers_bits(kind):
    if "edited" in kind and not torch.__version__.startswith("2.14"):
        pytest.skip("an edit holds for the graph that it was made to, and other versions write attention otherwise")
    mixed, (x,) = load("kinds-1.pt")[kind or "plain"]
    reference = nn.TransformerEncoderLayer(8, 2, 16, activation=torch.tanh if "edited" in kind else "gelu")
    reference.self_attn.batch_first = True
    reference.eval().load_state_dict(mixed.state_dict())
    with torch.set_grad_enabled("frozen" not in kind):
        assert_same(mixed(x), eager(reference)(x))


def test_other_kinds_pickled_in_format_1():
    stored = load("kinds-1.pt")
    policy = amp_fx.Policy.load("cuda").override("fp32", modules="0").override("fp32", ops="gelu")
    with_tanh = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    for kind, reference in {
        "function": transform(F.linear, examples=False),
        "method": transform(mlp(), examples=False),
        "policy": transform(mlp(), examples=False, policy=policy),
        "edited with a policy": transform(with_tanh, examples=False, policy=policy.override("fp32", ops="tanh")),
        "edited symbolic": transform(
            nn.Sequential(with_tanh, nn.Softmax(-1), nn.InstanceNorm1d(3)), examples=False, policy="cuda"
        ),
    }.items():
        mixed, args = stored[kind]
        reference.load_state_dict(mixed.state_dict())
        assert_same(mixed(*args), reference(*args))


def test_applied_and_compact_models_pickled_in_format_1():
    stored = load("options-1.pt")
    policy, x = amp_fx.Policy.load("cuda").override("fp32", modules="3"), stored["x"]
    fresh = transform(stored["model"], x, dtype=FP16, policy=policy)
    assert_same([stored[kind](x) for kind in ("applied", "no capture")], [fresh(x)] * 2)
    assert_same(stored["compact"](x), amp_fx.freeze(fresh, compact=True)(x))
    assert type(stored["applied"]) is nn.Sequential and any(row.recomputed for row in amp_fx.explain(stored["applied"]))
    assert stored["compact"][0].weight.dtype == FP16


@pytest.mark.parametrize("release", RELEASES)
def test_an_edit_holds_though_the_release_captured_another_graph(release):
    stored = load(f"edits-{release}.pt")
    names = [name for name in stored if name.startswith(("edited", "saved again"))]
    assert len(names) >= 2
    for name in names:
        reference = RoundTrip(torch.tanh).eval()
        reference.load_state_dict(stored[name].state_dict())
        for module in (stored[name], saved_again(stored[name])):
            assert_same(module(stored["x"]), eager(reference)(stored["x"]))
            module.scale = 2.0
            with pytest.raises(amp_fx.AmpFxError, match="was edited"):
                module(stored["x"])
            module.scale = 1.0


@pytest.mark.parametrize(
    ("release", "kind"),
    [(release, kind) for release in RELEASES for kind in ("plain", "frozen")]
    + [("ca146f6", "applied"), ("ca146f6", "rebound")],
)
def test_an_override_holds_and_calls_still_run_graphs(release, kind):
    stored, reference = load(f"edits-{release}.pt"), RoundTrip().eval()
    reference.load_state_dict(stored["plain"].state_dict())
    x = stored["x"]
    expected = reference.second(F.gelu(eager(reference.first)(x)).float())
    for module in (stored[kind], saved_again(stored[kind])):
        assert_same(module(x), expected)
        assert autocast_hits(lambda module=module: module(x)) == 0


@pytest.mark.skipif(
    not (torch.__version__.startswith("2.14") and hf.__version__.startswith("5.27")),
    reason="an edit holds for the graph that it was made to, and other versions write BERT otherwise",
)
@pytest.mark.parametrize("release", RELEASES)
def test_an_edited_bert(release):
    stored = load(f"bert-{release}.pt")
    mixed, kwargs = stored["mixed"], stored["kwargs"]
    reference = hf.BertModel(copy.deepcopy(mixed.config)).eval()
    reference.load_state_dict(mixed.state_dict())
    reference.encoder.layer[0].intermediate.intermediate_act_fn = nn.Tanh()
    assert_same(mixed(**kwargs), eager(reference)(**kwargs))


def test_a_policy_of_format_2_loads_whole(tmp_path):
    policy = amp_fx.Policy.load(FOLDER / "policy-2.toml")
    policy.save(tmp_path / "again.toml")
    assert [override.dtype for override in policy.overrides] == [torch.bfloat16, torch.float8_e4m3fn]
    assert (tmp_path / "again.toml").read_text() == (FOLDER / "policy-2.toml").read_text()
