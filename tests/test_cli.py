import io
import re
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from oracle import FP16, Model, assert_same, eager, mlp, run_python
from safetensors.torch import save_file
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import amp_fx
from amp_fx.cli import main


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp().eval()
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(model, (torch.randn(2, 8),), dynamic_shapes=shapes), "in.pt2")
    return model


@pytest.mark.parametrize("name", ["float16", "fp16", "half"])
def test_convert(model, name):
    assert main(["convert", "in.pt2", "--device", "cpu", "--dtype", name, "--keep-io-types", "-o", "out.pt2"]) == 0
    program, x = torch.export.load("out.pt2"), torch.randn(5, 8)
    assert_same(program.module()(x), eager(model, FP16)(x).float())
    assert {each.dtype for each in program.state_dict.values()} == {FP16}


def test_convert_for_a_gpu(model):
    assert main(["convert", "in.pt2", "--device", "cuda", "-o", "out.pt2"]) == 0
    x = torch.randn(5, 8)
    assert_same(torch.export.load("out.pt2").module()(x), eager(model, FP16)(x))


def test_convert_with_a_policy_file_and_explain(model, tmp_path, capsys):
    amp_fx.Policy.load("cuda").override("fp32", modules="2", reason="the head").save("policy.toml")
    assert main(["convert", "in.pt2", "--dtype", "bf16", "--policy", "policy.toml", "-o", "out.pt2"]) == 0
    x = torch.randn(5, 8)
    assert_same(torch.export.load("out.pt2").module()(x), amp_fx.transform(model, policy="policy.toml")(x))
    assert main(["explain", "in.pt2", "--policy", "policy.toml"]) == 0
    assert "override of 2: the head" in capsys.readouterr().out
    assert main(["explain", "in.pt2", "-o", "page.html"]) == 0
    assert "<svg" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert missing.pt2 -o out.pt2", "Cannot read missing.pt2"),
        ("convert cut.pt2 -o out.pt2", "cut.pt2 is truncated"),
        ("convert other.pt2 -o out.pt2", "other.pt2 is not a whole .pt2 file"),
        ("convert in.pt2 -o out.txt", "Unknown suffix '.txt'"),
        ("convert in.pt2 -o nowhere/out.pt2", "Cannot write"),
        ("convert in.pt2 --dtype fp61 -o out.pt2", "Did you mean 'fp16'"),
        ("policy cdua", "Did you mean 'cuda'"),
    ],
)
def test_a_failure_is_one_line(model, arguments, message, tmp_path, capfd):
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "in.pt2").read_bytes()[:500])
    torch.save(model.state_dict(), "other.pt2")
    before = set(tmp_path.iterdir())
    assert main(arguments.split()) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("amp-fx: error: ") and message in line
    assert set(tmp_path.iterdir()) == before


def test_policy_version_and_demo(capsys):
    assert main(["policy", "xla"]) == 0 and "max_pool2d" in capsys.readouterr().out
    assert main(["demo"]) == 0 and capsys.readouterr().out.count("bit-equal to eager autocast") == 2
    done = subprocess.run([sys.executable, "-m", "amp_fx", "--version"], capture_output=True, text=True)
    assert done.stdout.strip() == f"amp-fx {amp_fx.__version__}"


def test_a_reason_is_printed_in_any_encoding(tmp_path, monkeypatch):
    amp_fx.Policy.load("cpu").override("fp32", ops="gelu", reason="à").save(tmp_path / "policy.toml")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True))
    assert main(["policy", str(tmp_path / "policy.toml")]) == 0 and rb"\xe0" in written.getvalue()


@pytest.fixture
def overflowing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(3)]
    blocks[1][0].weight.data *= 1e6
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(nn.Sequential(*blocks).eval(), (torch.randn(2, 8),), dynamic_shapes=shapes), "in.pt2"
    )


def test_from_nan_to_a_file(overflowing, capsys):
    np.savez("a.npz", input=np.asfortranarray(np.random.default_rng(0).normal(size=(5, 8))).astype(">f8"))
    save_file({"input": torch.randn(3, 8)}, "b.safetensors")
    assert main(["convert", "in.pt2", "--dtype", "fp16", "-o", "out.pt2"]) == 1
    assert "amp-fx tune" in capsys.readouterr().err
    assert main(["compare", "in.pt2", "--dtype", "fp16", "--data", "a.npz", "b.safetensors"]) == 0
    verdict = capsys.readouterr().out.splitlines()
    assert len(verdict) < 8 and any(line.startswith("First inf or NaN: 1.0,") for line in verdict)
    assert main(shlex.split(verdict[-1].partition("amp-fx ")[2])) == 0
    assert [each.paths for each in amp_fx.Policy.load("policy.toml").overrides] == [("1.0",)]
    assert main(["convert", "in.pt2", "--dtype", "fp16", "--policy", "policy.toml", "--compact", "-o", "out.pt2"]) == 0
    assert re.search(r"wrote out.pt2: .* kB.*\nRelative L2 error .* \d\.\d\de-0[34]", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({}, "'input' is missing. Expected float32 of size [any, 8]"),
        ({"inputs": np.ones((2, 8))}, "'inputs' is no argument. Expected input"),
        ({"input": np.ones((2, 7))}, "'input' is float64 of size [2, 7]. Expected float32 of size [any, 8]"),
        ({"input": np.ones((2, 8), "uint8")}, "'input' is uint8"),
        ({"input": np.array([{}])}, "'input' holds text or objects"),
        ({"arr_0": np.ones((2, 8))}, "Save each array under its argument's name"),
        ({"input": np.ones((0, 8))}, "'input' is empty"),
        ({"input": np.full((2, 8), 1e300)}, "'input' has values beyond the range of float32"),
        (b"PK\x03\x04", "is truncated"),
    ],
)
def test_data_that_does_not_fit(content, words, model, tmp_path, capsys):
    (tmp_path / "a.npz").write_bytes(content) if isinstance(content, bytes) else np.savez("a.npz", **content)
    assert main(["compare", "in.pt2", "--data", "a.npz"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "a.npz" in line and words in line


def test_data_that_the_model_refuses_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(nn.Embedding(4, 2).eval(), (torch.tensor([1, 2]),)), "in.pt2")
    np.savez("good.npz", input=[0, 3]), np.savez("bad.npz", input=[0, 4])
    with zipfile.ZipFile("good.npz", "a") as archive:
        archive.writestr("__MACOSX/._input.npy", "x"), archive.writestr(".DS_Store", "x")
    assert main(["tune", "in.pt2", "--data", "good.npz", "bad.npz", "-o", "policy.toml"]) == 1
    assert capsys.readouterr().err.startswith("amp-fx: error: bad.npz does not fit the model. IndexError")


def test_converting_in_place_keeps_the_original(model, tmp_path, capsys):
    original = (tmp_path / "in.pt2").read_bytes()
    assert main(["convert", "in.pt2", "-o", "in.pt2"]) == 0
    assert (tmp_path / "in-fp32.pt2").read_bytes() == original and "in bfloat16" in capsys.readouterr().out


def test_a_truncated_program(model, tmp_path, capsys):
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "in.pt2").read_bytes()[:2000])
    assert main(["tune", "cut.pt2", "-o", "policy.toml"]) == 1
    assert "cut.pt2 is truncated" in capsys.readouterr().err


def test_a_program_that_returns_the_output_class_of_a_library(tmp_path):
    model = Model(lambda m, x: BaseModelOutput(last_hidden_state=m.net(x)), net=mlp()).eval()
    torch.export.save(torch.export.export(model, (torch.randn(2, 8),)), tmp_path / "in.pt2")
    run_python(
        "import sys, amp_fx.cli; sys.exit(amp_fx.cli.main(['convert', 'in.pt2', '-o', 'out.pt2']))", cwd=tmp_path
    )
    assert list(torch.export.load(tmp_path / "out.pt2").module()(torch.randn(2, 8))) == ["last_hidden_state"]
