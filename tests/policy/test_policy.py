"""`Policy` as a value and as a file."""

import dataclasses
import operator
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import BF16, FP16, FP32, assert_same, dtypes, transform
from torch import nn

from amp_fx import AmpFxError, Policy

FILE = """format = 1
extends = "cuda"

[rules]
fp32 = ["aten.mm"]

[[override]]
rule = "fp32"
modules = ["*.wo"]
classes = ["torch.nn.LayerNorm"]
reason = "overflows"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (path := tmp_path / "policy.toml").write_bytes(text.encode(encoding))
        return Policy.load(path)

    return load


def test_a_policy_is_an_immutable_value():
    base = Policy.load("cuda")
    changed = base.override("fp32", ops="gelu")
    assert base == Policy.load("CUDA") != changed and not base.overrides
    assert len({changed, base.override("FP32", ops=[F.gelu]), pickle.loads(pickle.dumps(changed))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        base.name = "other"


@pytest.mark.parametrize(
    "spelling",
    [
        "matmul",
        "aten::matmul",
        "aten.matmul",
        "torch.matmul",
        torch.matmul,
        torch.Tensor.matmul,
        operator.matmul,
        torch.ops.aten.matmul,
    ],
)
def test_spellings_of_an_operator(spelling):
    assert Policy.load("cpu").override("keep", ops=[spelling]).overrides[0].ops == ("aten.matmul",)


def test_functions_whose_operator_has_another_name():
    override = Policy.load("cpu").override("keep", ops=[F.cross_entropy, torch.linalg.inv, torch.ops.aten.sum.default])
    assert override.overrides[0].ops == ("aten.cross_entropy_loss", "aten.linalg_inv", "aten.sum.default")


@pytest.mark.parametrize("name", ["cpu", "cuda", "xpu", "mps", "mtia", "maia", "xla", "torchscript"])
def test_built_in_tables_print_and_save(name, tmp_path):
    policy = Policy.load(name).override("fp32", modules=["<b>", nn.LayerNorm], reason='a "quote"\n\\ é')
    assert "lower" in str(policy) and "addmm" in str(policy)
    assert "<b>" not in policy._repr_html_() and "&lt;b&gt;" in policy._repr_html_()
    policy.save(path := tmp_path / "saved.toml")
    assert Policy.load(str(path)) == policy
    assert len(path.read_text().splitlines()) < 16


def test_a_file_extends_a_table(load):
    x = torch.randn(2, 2)
    policy = load(FILE.partition("[[override]]")[0])
    assert dtypes(transform(lambda x: (x.mm(x), x @ x, (x @ x).exp()), x, policy=policy)(x)) == [FP32, BF16, FP32]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FILE, "utf-8-sig"),
        (FILE, "utf-16"),
        (FILE, "utf-16-be"),
        (FILE, "utf-32"),
        (FILE.replace("\n", "\r\n"), "utf-16"),
        (FILE.replace("\n", "\r\n"), "utf-8"),
        (FILE.replace("fp32", "FP32"), "utf-8"),
        (FILE.replace("aten.mm", "aten::mm"), "utf-8"),
        (FILE.replace('["aten.mm"]', '"mm"'), "utf-8"),
    ],
)
def test_files_as_people_save_them(load, text, encoding):
    assert load(text, encoding) == load(FILE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aten.mm", "aten.matmull", "key 'rules.fp32'.*Did you mean 'matmul'"),
        ("fp32 =", "fp33 =", "key 'rules.fp33'.*Did you mean 'fp32'"),
        ("modules =", "module =", "override 1: unknown key 'module'. Did you mean 'modules'"),
        ("extends", "extend", "unknown key 'extend'. Did you mean 'extends'"),
        ('"cuda"', '"cdua"', "key 'extends'.*Did you mean 'cuda'"),
        ('rule = "fp32"', "", "override 1: key 'rule' is missing"),
        ('["*.wo"]', "[1]", "key 'modules' must be a list of strings"),
        ("[rules]", "[rules", "line 4"),
        ("[rules]", '[rules]\nlower = ["mm"]', "already listed under 'lower'"),
        ("format = 1", "format = 3\nnovel = true", "format version 3.*Upgrade"),
        ("format = 1", "", "format = 2"),
        ("overflows", "x" * (1 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_errors_name_the_file_and_the_key_or_line(load, old, new, message):
    with pytest.raises(ValueError, match=f"policy.toml: .*{message}") as caught:
        load(FILE.replace(old, new))
    assert isinstance(caught.value, AmpFxError)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (FILE.encode("utf-16")[:-3], "line 11 is not UTF-16-.E text .truncated"),
        (FILE.replace("cuda", "\u010a").encode("utf-16")[:-3], "line 11 is not UTF-16"),
        (FILE.encode("utf-32")[:-5], "line 11 is not UTF-32"),
        (FILE.replace("*.wo", "é").encode("cp1252"), "line 9 is not UTF-8"),
        (b"\xef\xbb\xbf\n\n\xe9", "line 3 is not UTF-8"),
    ],
    ids=["cut UTF-16", "a byte like a line feed", "cut UTF-32", "cp1252", "after a BOM"],
)
def test_bytes_that_are_no_text_name_the_encoding_and_the_line(raw, message, tmp_path):
    (path := tmp_path / "policy.toml").write_bytes(raw)
    with pytest.raises(AmpFxError, match=message):
        Policy.load(path)


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("a" + ".a" * 20_000 + " = 1", "dots"),
        ("a" + " . 'a'.\"#\"" * 2000 + " = 1", "dots"),
        ("[extends" + ".a" * 3000 + "]", "dots"),
        ('x = {a = """"a"""", b' + ".b" * 3000 + " = 1}", "dots"),
        ("x = {a = '''a\\'''', b" + ".b" * 3000 + " = 1}", "dots"),
        ("extends = " + "[" * 3000 + "]" * 3000, "nested brackets"),
        ("extends = " + "{a = " * 3000, "nested brackets"),
        ("extends = " + "9" * 5000, "characters in a number"),
        ("extends = 0x" + "f_f" * 5000, "characters in a number"),
    ],
    ids=lambda value: value[:16],
)
def test_a_file_that_would_stall_the_parser_is_refused(load, line, limit):
    with pytest.raises(AmpFxError, match=f"policy.toml: line 2 exceeds the limit of 100 {limit}"):
        load(f"format = 1\n{line}")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_strings_and_comments_count_towards_no_limit(load, quote):
    reason = ".[{" * 200 + "9" * 200
    text = FILE.replace('"overflows"', f"{quote}{reason}{quote} # it's {reason}")
    assert load(text + '[[override]]\nrule = "keep"\nops = "mm"\n' * 200).overrides[0].reason == reason


def test_a_missing_file():
    with pytest.raises(ValueError, match="nowhere.toml: cannot be read"):
        Policy.load("nowhere.toml")


def test_loading_imports_nothing(load):
    policy = load(FILE.replace("torch.nn.LayerNorm", "this.Zen"))
    assert policy.overrides[0].classes == ("this.Zen",) and "this" not in sys.modules


@pytest.mark.parametrize(
    ("rule", "selection", "message"),
    [
        ("fp23", dict(ops="mm"), "Did you mean 'fp32'"),
        ("fp32", dict(ops="gelo"), "Did you mean 'gelu'"),
        ("fp32", dict(ops=[nn.Linear]), "Pass it in modules="),
        ("fp32", dict(ops=[print]), "Unknown operator"),
        ("fp32", dict(modules=[nn.ReLU()]), "modules must hold"),
        ("fp32", {}, "selects nothing"),
        ("promote", dict(modules="*"), "needs ops"),
    ],
)
def test_bad_overrides(rule, selection, message):
    with pytest.raises(ValueError, match=message):
        Policy.load("cpu").override(rule, **selection)


def test_the_torchscript_table_applies_as_written():
    def function(x):
        h = x @ x
        return F.gelu(h), h + x, h * 2, h.softmax(0), torch.einsum("ij,jk", x, x)

    x = torch.randn(2, 2)
    assert dtypes(transform(function, x, policy="torchscript")(x)) == [FP32, FP32, BF16, FP32, BF16]


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("stored", [FP32, BF16])
def test_the_xla_table_still_updates_running_statistics(dtype, stored):
    model, x = nn.Sequential(nn.BatchNorm1d(4).to(stored), nn.ReLU()), torch.randn(8, 4).to(dtype)
    assert transform(model, x, dtype=dtype, policy="xla")(x).dtype == dtype
    reference = nn.BatchNorm1d(4)
    reference(x.float())
    for name in ("running_mean", "running_var"):
        assert_same(getattr(model[0], name), getattr(reference, name).to(stored))


@pytest.mark.parametrize(
    ("name", "message"), [("sofmax", "Did you mean 'softmax'"), ("gelu", 'Write `extends = "cpu"` instead')]
)
def test_a_row_that_is_added_to_a_copied_table_is_never_ignored(name, message, tmp_path):
    text, path = (Path(__file__).parents[2] / "policies" / "cpu.toml").read_text(), tmp_path / "copy.toml"
    path.write_text(text.replace("fp32 = [", f'fp32 = ["{name}", '))
    with pytest.raises(ValueError, match=message):
        Policy.load(path)


def test_an_empty_selection_does_not_select_everything(tmp_path):
    for selection in ({"modules": [], "ops": "linear"}, {"modules": "fc", "ops": []}):
        with pytest.raises(ValueError, match="is empty"):
            Policy.load("cpu").override("fp32", **selection)
    (tmp_path / "p.toml").write_text(
        'format = 1\nextends = "cpu"\n[[override]]\nrule = "fp32"\nmodules = []\nops = "mm"'
    )
    with pytest.raises(ValueError, match="'modules' is empty"):
        Policy.load(tmp_path / "p.toml")
