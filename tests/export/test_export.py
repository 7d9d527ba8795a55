import copy
import importlib.util
import sys

import onnx
import onnx.reference
import onnxruntime
import pytest
import torch
import torchvision
import transformers as hf
from oracle import (
    BF16,
    FP16,
    FP32,
    Model,
    assert_same,
    eager,
    mlp,
    relative_error,
    run_python,
    tensors,
    transform,
    weight,
)
from torch import nn

import amp_fx

CAN_SCRIPT = hasattr(torch.jit, "script")
REFUSALS = (AssertionError, RuntimeError, getattr(torch.jit, "Error", RuntimeError))

pytestmark = pytest.mark.filterwarnings("ignore")


def convnet():
    def forward(m, x):
        h = m.norm(m.bn(m.conv(x)).mean((2, 3)))
        with torch.autocast("cpu", enabled=False):
            gate = m.fc(h.float())
        return {"sum": torch.einsum("bi,oi->bo", h, m.w) + gate, "both": torch.cat([h, gate], 1)}

    parts = dict(
        conv=nn.Conv2d(3, 8, 3), bn=nn.BatchNorm2d(8), norm=nn.LayerNorm(8), fc=nn.Linear(8, 8), w=weight(8, 8)
    )
    return Model(forward, **parts).to(memory_format=torch.channels_last).eval()


def images(count):
    return torch.randn(count, 3, 8, 8)


def load(path, form):
    if form == "pt2":
        return torch.export.load(path).module()
    if form == "torchscript":
        return torch.jit.load(path)
    spec = importlib.util.spec_from_file_location(path.name, path / "__init__.py")
    sys.modules.pop(f"{path.name}.model", None)
    package = sys.modules[path.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package.load()


def run_onnx(path, inputs, reference=False):
    onnx.checker.check_model(path, full_check=True)
    feed = {each.name: value.numpy() for each, value in zip(onnx.load(path).graph.input, inputs, strict=True)}
    session = onnx.reference.ReferenceEvaluator(str(path)) if reference else onnxruntime.InferenceSession(path)
    return [torch.tensor(each.astype("float32")) for each in session.run(None, feed)]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("form", ["pt2", pytest.param("torchscript", marks=pytest.mark.jit), "python"])
def test_files_are_bit_equal_at_other_batch_sizes(form, frozen, tmp_path):
    model = convnet()
    mixed = transform(model, images(1))
    path = amp_fx.export(
        amp_fx.freeze(mixed) if frozen else mixed,
        tmp_path / "exported.pt2".replace(".", "_" if form == "python" else "."),
        format=form,
    )
    loaded = load(path, form)
    for count in (1, 3, 3, 3):
        assert_same(loaded(x := images(count)), eager(model)(x))
    with pytest.raises(REFUSALS, match="size|shape"):
        loaded(torch.randn(2, 3, 9, 9))
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize(("dtype", "policy"), [(FP16, "cpu"), (FP16, "cuda"), (BF16, "cpu")])
def test_onnx_gets_the_casts_that_it_needs(dtype, policy, tmp_path):
    model, x = convnet(), images(3)
    path = amp_fx.export(amp_fx.freeze(transform(model, images(2), dtype=dtype, policy=policy)), tmp_path / "m.onnx")
    assert [each.name for each in onnx.load(path).graph.output] == ["sum", "both"]
    for reference in [True, False] if dtype == FP16 else [True]:
        for result, expected in zip(run_onnx(path, [x], reference), tensors(model(x)), strict=True):
            assert relative_error(result, expected) < (5e-3 if dtype == FP16 else 4e-2)


@pytest.mark.parametrize("frozen", [False, True])
def test_pytorchs_own_exporters(frozen, examples, tmp_path):
    model = convnet()
    mixed = transform(model, images(2), dtype=FP16, examples=examples)
    mixed = amp_fx.freeze(mixed) if frozen else mixed
    program = torch.export.export(mixed, (), {"x": images(4)}, dynamic_shapes={"x": {0: torch.export.Dim("batch")}})
    assert "autocast" not in program.graph_module.code
    assert_same(program.module()(x=(x := images(5))), eager(model, FP16)(x))
    torch.onnx.export(mixed, (x,), tmp_path / "m.onnx", verbose=False)
    assert relative_error(run_onnx(tmp_path / "m.onnx", [x])[0], model(x)["sum"]) < 5e-3


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -1] = 0
    return {"input_ids": torch.randint(3, 90, (batch, length)), "attention_mask": mask}


def resnet18():
    return torchvision.models.resnet18(), lambda batch, _: {"x": torch.randn(batch, 3, 32, 32)}


def llama():
    sizes = dict(hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=512)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, use_cache=False, **sizes))
    return model, text


def t5():
    config = hf.T5Config(vocab_size=99, d_model=256, d_kv=64, d_ff=1024, num_layers=1, num_heads=4, use_cache=False)
    model = hf.T5ForConditionalGeneration(config)
    return (model, lambda b, n: text(b, n) | {"decoder_input_ids": torch.randint(3, 90, (b, n - 2))})


def minilm():
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return model, text


@pytest.mark.parametrize(
    "build",
    [
        llama,
        pytest.param(resnet18, marks=pytest.mark.slow),
        pytest.param(t5, marks=pytest.mark.slow),
        pytest.param(minilm, marks=[pytest.mark.pretrained, pytest.mark.slow]),
    ],
)
def test_real_models_in_a_fresh_process(build, tmp_path, record_property):
    model, inputs = build()
    full = sum(each.nbytes for each in model.eval().parameters())
    frozen = amp_fx.freeze(transform(model, kwargs=inputs(2, 6), dtype=FP16), compact=True)
    other, rounded = inputs(3, 9), copy.deepcopy(model)
    rounded.load_state_dict(frozen.state_dict())
    with torch.no_grad():
        torch.save((other, tensors(eager(rounded, FP16)(**other))), tmp_path / "expected.pt")
        wide = tensors(model(**other))
    paths = [amp_fx.export(frozen, tmp_path / name) for name in ("m.pt2", "m.onnx")]
    script = """
        import sys, torch
        sys.modules["amp_fx"] = sys.modules["transformers"] = None
        torch.set_num_threads(1)
        inputs, expected = torch.load("expected.pt")
        result = torch.utils._pytree.tree_leaves(torch.export.load("m.pt2").module()(**inputs))
        ours, theirs = ([(each.dtype, repr(each.tolist())) for each in side] for side in (result, expected))
        print(ours == theirs)
    """
    assert run_python(script, cwd=tmp_path).strip() == "True"
    error = max(map(relative_error, run_onnx(paths[1], other.values()), wide))
    sizes = [path.stat().st_size / full for path in paths]
    print(f"{build.__name__}: ONNX error {error:.1e}, sizes {sizes[0]:.3f} and {sizes[1]:.3f}")
    assert error < 5e-3 and max(sizes) <= 0.55


@pytest.mark.parametrize("form", ["pt2", "python"])
def test_subgraphs_policies_keywords_and_io_types(form, tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, *, scale, more):
            h = torch.cond(x.sum() > 0, lambda t: self.a(t), lambda t: self.a(-t), (x,))
            return self.b(h) * scale, more["y"] @ self.a.weight

    x, kwargs = torch.randn(2, 8), {"scale": 2, "more": {"y": torch.randn(2, 8)}}
    policy = amp_fx.Policy.load("cuda").override("fp32", modules="b", ops="linear")
    mixed = transform(Net().requires_grad_(False).eval(), x, kwargs=kwargs, policy=policy, keep_io_types=True)
    loaded = load(amp_fx.export(mixed, tmp_path / ("m.pt2" if form == "pt2" else "m"), format=form), form)
    for batch in (x, -x):
        assert_same(loaded(batch, **kwargs), mixed(batch, **kwargs))
    assert loaded(x, **kwargs)[1].dtype == FP32
    with pytest.raises(amp_fx.AmpFxError, match="cannot hold the operator cond" if CAN_SCRIPT else "no TorchScript"):
        amp_fx.export(mixed, tmp_path / "m.pt", format="torchscript")


@pytest.mark.parametrize("policy", ["cpu", "cuda"])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrent_layers_take_the_kernels_of_a_real_run(layer, policy, tmp_path):
    model, x = Model(lambda m, x: m.fc(m.rnn(x)[0]), rnn=layer(8, 8), fc=nn.Linear(8, 8)).eval(), torch.randn(3, 2, 8)
    if layer is nn.LSTM and policy == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("eager autocast cannot run it on this CPU")
    frozen = amp_fx.freeze(transform(model, x, policy=policy))
    loaded = torch.export.load(amp_fx.export(frozen, tmp_path / "model.pt2")).module()
    assert_same(loaded(x), frozen(x))


def test_sizes_are_fixed_where_the_model_cannot_take_dynamic_ones(tmp_path):
    def body(model, x):
        return model.fc(x) * {3: 2.0}[x.shape[0]]  # a symbolic size cannot be hashed

    model, x = Model(body, fc=nn.Linear(8, 8)), torch.randn(3, 8)
    loaded = torch.export.load(amp_fx.export(transform(model, x), tmp_path / "model.pt2")).module()
    assert_same(loaded(x), eager(model)(x))


def test_a_tensor_that_is_given_twice_stays_two_inputs(tmp_path):
    x, y = torch.randn(3, 8), torch.randn(3, 8)
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim.AUTO}
    mixed = transform(lambda a, b: a @ b.T, x, x)
    for options in ({}, {"example_inputs": (x, x), "dynamic_shapes": shapes}):
        loaded = load(amp_fx.export(mixed, tmp_path / "model.pt2", **options), "pt2")
        assert_same(loaded(x[:2], y[:2]), mixed(x[:2], y[:2]))


def test_a_batch_of_one_stays_fixed_if_the_model_treats_it_specially(tmp_path):
    model, x = Model(lambda m, x: m.fc(x) * (2 if x.shape[0] == 1 else 1), fc=nn.Linear(8, 8)), torch.randn(1, 8)
    loaded = load(amp_fx.export(transform(model, x), tmp_path / "model.pt2"), "pt2")
    assert_same(loaded(x), eager(model)(x))
    with pytest.raises((AssertionError, RuntimeError)):
        loaded(torch.randn(2, 8))
    loaded = load(amp_fx.export(transform(model.fc, x), tmp_path / "model.pt2"), "pt2")
    assert loaded(torch.randn(5, 8)).shape == (5, 8)


def test_limits_on_sizes_are_checked_or_named(tmp_path):
    model, x = Model(lambda m, x: m.fc(x) * (2 if x.shape[0] > 4 else 1), fc=nn.Linear(8, 8)), torch.randn(3, 8)
    mixed = transform(model.eval(), x, dtype=FP16)
    for form in ("python", "torchscript") if CAN_SCRIPT else ("python",):
        loaded = load(amp_fx.export(mixed, tmp_path / f"limited_{form}", format=form), form)
        assert_same(loaded(x[:2]), mixed(x[:2]))
        with pytest.raises(REFUSALS, match="size at most 4 in dimension 0"):
            loaded(torch.randn(6, 8))
    with pytest.warns(UserWarning, match="size at most 4 in dimension 0"):
        amp_fx.export(mixed, tmp_path / "model.onnx")


def test_module_names_stay_text_in_generated_code(tmp_path):
    name = 'a"); raise SystemExit("'
    model = Model(lambda m, x: getattr(m, name)(x), **{name: nn.Linear(4, 4)}).eval()
    x = torch.randn(2, 4)
    for mixed in (amp_fx.transform(model, "cpu"), transform(model, x)):
        assert_same(torch.fx.GraphModule(mixed, mixed.graph)(x), eager(model)(x))
    assert_same(load(amp_fx.export(mixed, tmp_path / "odd", format="python"), "python")(x), eager(model)(x))
    assert_same(load(amp_fx.export(mixed, tmp_path / "odd.pt2"), "pt2")(x), eager(model)(x))


def test_an_edited_graph_is_what_is_exported(tmp_path):
    from test_editing import edited, with_tanh

    model, x = mlp(), torch.randn(3, 8)
    path = amp_fx.export(edited(transform(model, x)), tmp_path / "m.pt2")
    assert_same(load(path, "pt2")(x), with_tanh(model)(x))


def branching(m, x):
    return m.fc(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (branching, {}, rf"(?s)graph break.*test_export.py\", line {branching.__code__.co_firstlineno + 1}"),
        (lambda m, x: torch.linalg.pinv(m.fc(x).float()), {}, "linalg_pinv is opaque"),
        (lambda m, x: (m.fc(x), object()), {}, "cannot hold the result"),
        (lambda m, x: x + 1, {"device": "cuda", "dtype": FP16}, "Nothing would be cast.*enabled for cuda"),
    ],
)
def test_a_failed_export_names_the_cause_and_leaves_the_old_file(body, options, message, tmp_path):
    (path := tmp_path / "m.pt2").write_text("old")
    model = Model(body, fc=nn.Linear(4, 4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(amp_fx.AmpFxError, match=message):
        amp_fx.export(transform(model, torch.rand(2, 4), **options), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    assert_same(model.state_dict(), before)


def test_bad_arguments(tmp_path, monkeypatch):
    mixed = transform(mlp(), torch.randn(2, 8))
    for arguments, options, message in [
        ((mixed, tmp_path / "m.bin"), {}, "Unknown suffix '.bin'"),
        ((mixed, tmp_path / "m"), {"format": "onxx"}, "Did you mean 'onnx'"),
        ((mixed, tmp_path / "missing" / "m.pt2"), {}, "Cannot write"),
        ((mlp(), tmp_path / "m.pt2"), {}, "mixed must come from"),
        ((amp_fx.transform(mlp(), "cpu"), tmp_path / "m.pt2"), {}, "needs example_inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            amp_fx.export(*arguments, **options)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(amp_fx.AmpFxError, match="onnx extra"):
        amp_fx.export(mixed, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_python_folder_keeps_the_users_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    amp_fx.export(transform(mlp(), torch.randn(2, 8)), tmp_path, format="python")
    assert {each.name for each in tmp_path.iterdir()} == {"notes.txt", "__init__.py", "model.py", "weights.safetensors"}
    assert "amp_fx" not in (tmp_path / "model.py").read_text()
    amp_fx.export(transform(mlp(), torch.randn(2, 8)), tmp_path, format="python")
    (tmp_path / "__init__.py").write_text("# mine")
    with pytest.raises(ValueError, match="that no export made"):
        amp_fx.export(transform(mlp(), torch.randn(2, 8)), tmp_path, format="python")
    assert (tmp_path / "__init__.py").read_text() == "# mine"
