"""No export writes a file that is wrong, and no data file is read before it is known to fit."""

import functools
import itertools
import json
import random
import zipfile

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from op_samples import OPERATORS, narrowed, plain, samples
from oracle import FP16, Model, assert_same, eager, mlp, relative_error, run_python, tensors, transform
from safetensors.torch import save_file
from torch import nn

import amp_fx
from amp_fx.numerics import data_files

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def evaluated(path, *inputs):
    session = onnx.reference.ReferenceEvaluator(str(path))
    found = session.run(None, {name: each.numpy() for name, each in zip(session.input_names, inputs, strict=True)})
    return [torch.tensor(each) for each in found]


@pytest.mark.parametrize("format", ["pt2", "onnx", "python"])
def test_a_file_that_gives_nan_replaces_nothing(format, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval()
    model[0].weight.data *= 1e6
    frozen = amp_fx.freeze(transform(model, X, dtype=FP16))
    with pytest.raises(amp_fx.AmpFxError, match="inf or NaN.*amp_fx.tune"):
        amp_fx.export(frozen, tmp_path / "m", format=format)
    assert not list(tmp_path.iterdir())
    assert amp_fx.export(frozen, tmp_path / "m", format=format, check=False).exists()


def test_what_is_not_finite_in_fp32_is_no_fault(tmp_path):
    model = Model(lambda m, x: m.fc(x).masked_fill(x > 0, -torch.inf), fc=nn.Linear(8, 8)).eval()
    path = amp_fx.export(amp_fx.freeze(transform(model, X)), tmp_path / "m.pt2")
    assert_same(torch.export.load(path).module()(X), eager(model)(X))


def test_a_file_that_differs_is_an_error(tmp_path):
    model = Model(lambda m, x: m.fc(x) * random.Random().random(), fc=nn.Linear(8, 8))
    with pytest.raises(amp_fx.AmpFxError, match="differs from the module's"):
        amp_fx.export(amp_fx.transform(model, "cpu"), tmp_path / "m.pt2", example_inputs=X)


def test_a_full_disk_is_an_error_and_leaves_nothing(tmp_path):
    script = """
        import os, resource, torch, amp_fx
        model, x = torch.nn.Linear(128, 128).eval(), torch.ones(2, 128)
        frozen = amp_fx.freeze(amp_fx.transform(model, "cpu", example_inputs=x))
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        for format in ["pt2"] + ["torchscript"] * hasattr(torch.jit, "script"):
            try:
                amp_fx.export(frozen, "m", format=format)
            except amp_fx.AmpFxError as error:
                assert "Cannot write" in str(error)
        print(os.listdir())
    """
    assert run_python(script, cwd=tmp_path).strip() == "[]"


def test_a_file_holds_only_what_it_reads_and_in_the_dtype_that_it_reads(tmp_path):
    model = Model(lambda m, x: m.fc(x) if x.dim() == 2 else m.idle(x), fc=nn.Linear(8, 8), idle=nn.Linear(8, 8)).eval()
    frozen = amp_fx.freeze(amp_fx.transform(model, "cpu", FP16))
    program = torch.export.load(amp_fx.export(frozen, tmp_path / "m.pt2", example_inputs=X))
    assert {name: each.dtype for name, each in program.state_dict.items()} == {"fc.weight": FP16, "fc.bias": FP16}


def test_a_module_named_like_a_keyword(tmp_path):
    model = Model(lambda m, x: m.heads["global"](x), heads=nn.ModuleDict({"global": mlp()})).eval()
    mixed = transform(model, X)
    compile(mixed.code, "code", "exec")
    assert_same(torch.export.load(amp_fx.export(mixed, tmp_path / "m.pt2")).module()(X), eager(model)(X))


def test_four_dimensions_are_an_image_only_for_a_convolution(tmp_path):
    model = Model(lambda m, x: m.fc(x), fc=nn.Linear(8, 8)).eval()
    path, x = amp_fx.export(transform(model, torch.randn(2, 2, 4, 8)), tmp_path / "m.pt2"), torch.randn(3, 2, 5, 8)
    assert_same(torch.export.load(path).module()(x), eager(model)(x))


def test_upsampling_under_the_cuda_table(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(scale_factor=2)).eval(), torch.randn(2, 3, 6, 6)
    path = amp_fx.export(transform(model, x, dtype=FP16, policy="cuda", fullgraph=True), tmp_path / "m.pt2")
    assert_same(torch.export.load(path).module()(x), model[1](eager(model[0], FP16)(x).float()))


def test_onnx_has_the_models_names(tmp_path):
    model = Model(lambda m, x: {"logits": m.fc(x), "states": (x * 2, x * 3), "x": x + 1}, fc=nn.Linear(8, 8)).eval()
    session = onnxruntime.InferenceSession(amp_fx.export(transform(model, X, dtype=FP16), tmp_path / "m.onnx"))
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("x", ["batch_size", 8])]
    assert [each.name for each in session.get_outputs()] == ["logits", "states_0", "states_1", "x_output"]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_is_one_onnx_node(kind, tmp_path):
    model = Model(
        lambda m, x: m.b(m.rnn(m.a(x))[0]), a=nn.Linear(8, 8), rnn=kind(8, 8, batch_first=True), b=nn.Linear(8, 8)
    )
    x = torch.randn(2, 5, 8)
    path = amp_fx.export(amp_fx.freeze(transform(model.eval(), x, dtype=FP16, policy="cuda")), tmp_path / "m.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node].count(kind.__name__) == 1
    assert relative_error(evaluated(path, x)[0], model(x)) < 5e-3


def test_onnx_works_in_fp32_where_the_kernel_does(tmp_path):
    def body(m, x):
        h = m.fc(x)
        large, keep = h * 400, (x > -1).to(h.dtype)
        return [
            (h + (1 - keep) * -1e9).softmax(-1),
            h * 100 / 65536,
            (h * 1e-4).div_(1e-8),
            F.scaled_dot_product_attention(*[large[None, None]] * 2, h[None, None]),
            F.layer_norm(large, (8,)),
            F.gelu(large, approximate="tanh"),
            (h.abs() * 2e4).mean(),
            large.std(),
            F.softplus(large),
        ]

    model = Model(body, fc=nn.Linear(8, 8)).eval()
    mixed = transform(model, X, dtype=FP16)
    for actual, expected in zip(evaluated(amp_fx.export(mixed, tmp_path / "m.onnx"), X), mixed(X), strict=True):
        assert actual.dtype == expected.dtype and relative_error(actual, expected) < 2e-3


def onnx_agrees(function, sample, dtype, path):
    """At a large and a small magnitude. None only if PyTorch or ONNX lacks the operator."""
    (first, *rest), kwargs = narrowed(sample, dtype)
    inputs = [first * scale for scale in (3e3, 1e-4)]

    def call(x):
        return function(x, *rest, **kwargs)

    try:
        expected = [tensors(call(x))[0] for x in inputs]
    except (RuntimeError, TypeError):
        return None
    mixed = amp_fx.transform(call, "cpu", FP16, enabled=False)
    try:
        amp_fx.export(mixed, path, example_inputs=first, dynamic_shapes={}, check=False)
    except amp_fx.AmpFxError as error:
        return None if "No ONNX function found" in str(error) else False
    try:
        actual = [evaluated(path, x)[0] for x in inputs]
    except (TypeError, ValueError):
        return False

    def is_close(actual, expected):
        wanted = expected[expected.isfinite()].double()
        floor = 1e-2 * max(wanted.abs().tolist(), default=0) + 2e-7
        return actual.shape == expected.shape and torch.allclose(
            actual[expected.isfinite()].double(), wanted, 1e-2, floor
        )

    return all(map(is_close, actual, expected))


def has_several_values(sample):
    (first, *_), _ = sample
    return isinstance(first, torch.Tensor) and first.numel() > 3


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_the_operator_database_in_onnx_at_large_and_small_magnitudes(part, tmp_path):
    """Reductions, norms and activations. One that fails in float32 too is the exporter's fault."""
    kinds = ("ReductionOpInfo", "UnaryUfuncInfo")
    names = ("norm", "softmax", "cumsum", "logsumexp", "avg_pool", "addc", "lerp", "logaddexp", "hypot", "var", "std")
    chosen = [each for each in OPERATORS if type(each).__name__ in kinds or any(map(each.name.count, names))]
    right, wrong = set(), set()
    for info in chosen[part::4]:
        if info.name == "logit":  # the CPU's kernel rounds 1 - eps to float16, and the file does not
            continue
        for sample in itertools.islice(filter(has_several_values, samples(info, 6)), 1):
            agrees = functools.partial(onnx_agrees, plain(info), sample, path=tmp_path / "m.onnx")
            if found := agrees(FP16):
                right.add(info.full_name)
            elif found is False and agrees(torch.float32):
                wrong.add(info.full_name)
    print(f"{len(right)} of {len(chosen[part::4])} operators")
    assert not wrong
    assert len(right) > len(chosen[part::4]) / 2


# Data files


@pytest.fixture(scope="module")
def program():
    return torch.export.export(nn.Linear(8, 2), (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def write_header_alone(path, key, shape, dtype):
    """A file whose data is missing, so that any attempt to read it fails."""
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive, archive.open(f"{key}.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, dict(descr=dtype, fortran_order=False, shape=shape))
    else:
        entry = dict(dtype={"<f4": "F32", "|u1": "U8"}[dtype], shape=shape, data_offsets=[0, 1 << 30])
        header = json.dumps({key: entry}).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize(
    ("key", "shape", "dtype", "message"),
    [
        ("lm_head.weight", (1 << 40, 8), "<f4", "'lm_head.weight' is no argument"),
        ("input", (1 << 40, 7), "<f4", r"'input' is float32 of size \[1099511627776, 7\]"),
        ("input", (1 << 40, 8), "|u1", "'input' is uint8"),
        ("input", (2, 8), "<f4", "is truncated"),
    ],
)
def test_a_data_file_is_judged_by_its_header_first(program, suffix, key, shape, dtype, message, tmp_path):
    write_header_alone(path := tmp_path / f"data{suffix}", key, shape, dtype)
    with pytest.raises(amp_fx.AmpFxError, match=message):
        data_files.batches_for(program, [path])


@pytest.mark.parametrize("content", [b"", b"\x02" + bytes(7) + b"[]", b"\x09" + bytes(7) + b"{", b"no header at all"])
def test_a_damaged_safetensors_header_is_named(program, content, tmp_path):
    (path := tmp_path / "data.safetensors").write_bytes(content)
    with pytest.raises(amp_fx.AmpFxError, match="data.safetensors is truncated, or is no"):
        data_files.batches_for(program, [path])


def test_data_files_that_fit_are_converted(program, tmp_path):
    x = X.bfloat16()
    save_file({"input": x}, tmp_path / "a.safetensors", metadata={"format": "pt"})
    np.savez_compressed(tmp_path / "b.npz", input=np.asfortranarray(x.double().numpy()).astype(">f8"))
    batches = data_files.batches_for(program, sorted(tmp_path.iterdir()))
    assert_same([batch.args[0] for batch in batches], [x.float(), x.float()])


def test_floats_pass_for_indices_only_if_they_are_whole(tmp_path):
    program, path = torch.export.export(nn.Embedding(4, 2), (torch.tensor([1, 2]),)), tmp_path / "a.npz"
    np.savez(path, input=[0.0, 3.0])
    assert_same(data_files.batches_for(program, [path])[0].args[0], torch.tensor([0, 3]))
    np.savez(path, input=[0.5, 3.0])
    with pytest.raises(amp_fx.AmpFxError, match="'input' is float64 .* Expected int64"):
        data_files.batches_for(program, [path])


def test_data_that_exhausts_memory_is_not_called_truncated(program, tmp_path):
    write_header_alone(path := tmp_path / "data.npz", "input", (1 << 55, 8), "<f4")
    with pytest.raises(amp_fx.AmpFxError, match="does not fit in memory"):
        data_files.batches_for(program, [path])
