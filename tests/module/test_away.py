"""`device` names an accelerator, and the model is on the CPU or on `meta`. The oracle is the model on fake tensors."""

import copy
import io
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import BF16, FP16, FP32, Model, assert_same, mlp, relative_error
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import amp_fx
from amp_fx.module.mixed import session_of
from amp_fx.support.batches import Batch, HostBatch

X, IDS = torch.linspace(-1, 1, 32).view(4, 8), torch.arange(3, 19).view(2, 8)
SMALL = dict(vocab_size=99, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)


def for_gpu(model, *args, **options):
    return amp_fx.transform(model, "cuda", FP16, example_inputs=args or None, **options)


def decisions(mixed):
    return [(row.module, row.operator, row.rule, row.dtypes_in, row.dtypes_out) for row in amp_fx.explain(mixed)]


def on_fake_cuda(model, x):
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor):
        return FakeTensor(mode, tensor.detach().to("meta"), torch.device("cuda:0"))

    memo = {id(weight): nn.Parameter(fake(weight)) for weight in model.parameters()}
    twin = copy.deepcopy(model, memo | {id(buffer): fake(buffer) for buffer in model.buffers()})
    with mode:
        return decisions(for_gpu(twin, fake(x)))


class Wide(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=FP32)
    def forward(ctx, x, weight, bias):
        return F.linear(x, weight, bias)


def inside(region):
    def call(gate, h):
        with region(h):
            return gate(h.float())

    return call


def spelt_for_the_cpu(gate, h):
    with torch.autocast("cpu", enabled=False):
        return gate(h.float()) if h.device.type in ("cpu", "cuda") else None


def for_both(gate, h):
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=True):
        return gate(h.float())


def if_enabled(gate, h):
    if not torch.is_autocast_enabled(h.device.type):
        return gate(h.float())
    return inside(lambda h: torch.autocast(h.device.type, enabled=False))(gate, h)


REGIONS = {  # with the dtype in which a GPU runs the gate
    "named": (inside(lambda h: torch.autocast("cuda", enabled=False)), FP32),
    "of the tensor": (inside(lambda h: torch.autocast(h.device.type, enabled=False)), FP32),
    "chosen": (inside(lambda h: torch.autocast("cuda" if h.is_cuda else "cpu", enabled=False)), FP32),
    "by the host": (
        inside(lambda h: torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False)),
        FP32,
    ),
    "for both": (for_both, FP32),
    "turned on": (inside(lambda h: torch.autocast(h.device.type)), FP16),
    "to float32": (inside(lambda h: torch.autocast(h.device.type, FP32)), FP32),
    "to bfloat16": (inside(lambda h: torch.autocast("cuda", BF16)), BF16),
    "ours": (inside(lambda h: amp_fx.autocast(enabled=False)), FP32),
    "decorator": (torch.autocast("cuda", enabled=False)(lambda gate, h: gate(h.float())), FP32),
    "asked about": (if_enabled, FP32),
    "custom_fwd": (lambda gate, h: Wide.apply(h, gate.weight, gate.bias), FP32),
    "for the CPU alone": (spelt_for_the_cpu, FP16),
}


def router(region="named"):
    call = REGIONS[region][0]
    return Model(lambda m, x: call(m.gate, m.fc(x)), fc=nn.Linear(8, 8), gate=nn.Linear(8, 4)).eval()


def by_hand(model, dtype, x=X):
    hidden = F.linear(x.half(), model.fc.weight.half(), model.fc.bias.half())
    return F.linear(hidden.float().to(dtype), model.gate.weight.to(dtype), model.gate.bias.to(dtype))


MODELS = {
    "region": lambda: (router(), X),
    "device branch": lambda: (Model(lambda m, x: m.fc(x).exp() if x.is_cuda else x, fc=nn.Linear(8, 8)), X),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(use_cache=False, **SMALL)), IDS),
}


@pytest.fixture(params=["this build", "a build for the CPU alone"])
def build(request, monkeypatch):
    if request.param != "this build":
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="the oracle needs a build for CUDA")
@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("name", MODELS)
def test_the_graph_is_the_gpus(name, place, build):
    if name == "device branch" and not torch.backends.cuda.is_built():
        pytest.skip("only fake CUDA tensors say that they are on a GPU")
    model, x = MODELS[name]()
    expected = on_fake_cuda(model.eval(), x)
    with warnings.catch_warnings(action="error", category=UserWarning):
        mixed = for_gpu(model.to(place), x.to(place))
        assert decisions(mixed) == expected and "weight_fp16" in mixed.code
    assert {weight.device.type for weight in model.parameters()} == {place}


def test_a_model_of_transformers_needs_no_example(build):
    mixed = for_gpu(hf.BertModel(hf.BertConfig(**SMALL)).eval())
    assert amp_fx.explain(mixed).flop_shares == {"float16": 1.0}


def test_a_model_that_reads_its_data_is_shown_in_pieces():
    def body(m, x):
        hidden = m.fc(x)
        return inside(lambda h: torch.autocast("cuda", enabled=False))(m.gate, hidden if hidden.sum() > 0 else -hidden)

    rows = decisions(for_gpu(Model(body, fc=nn.Linear(8, 8), gate=nn.Linear(8, 4)), X))
    assert {(row[0], *row[-1]) for row in rows if row[1] == "linear"} == {("fc", "float16"), ("gate", "float32")}
    assert ("sum", ("float32",)) in {(row[1], row[-1]) for row in rows}


@pytest.mark.parametrize("device", ["xpu", "mps"])
def test_other_accelerators(device):
    report = amp_fx.explain(amp_fx.transform(mlp(), device, FP16, example_inputs=X))
    assert report.flop_shares == {"float16": 1.0} and report.rows[0].reason == f"{device} table"


@pytest.mark.parametrize("make", [for_gpu, lambda model, *args: amp_fx.apply(model, "cuda", FP16, example_inputs=args)])
def test_a_call_casts_nothing_warns_once_and_changes_nothing_shown(make):
    model = mlp()
    expected, mixed = model(X[:2]), make(model, X)
    before = amp_fx.explain(mixed).records()
    with warnings.catch_warnings(record=True, action="always") as seen, torch.no_grad():
        assert_same([mixed(X[:2]), mixed(X[:2])], [expected] * 2)
    assert [warning.filename for warning in seen if "Nothing was cast" in str(warning.message)] == [__file__]
    assert amp_fx.explain(mixed).records() == before and not session_of(mixed).graphs


@pytest.mark.parametrize("region", REGIONS)
def test_files_and_figures_follow_the_models_regions(region, build):
    model, dtype = router(region), REGIONS[region][1]
    expected, mixed = by_hand(model, dtype).detach(), for_gpu(model, X)
    frozen = amp_fx.freeze(mixed)
    assert (frozen.fc.weight.dtype, frozen.gate.weight.dtype) == (FP16, dtype)
    assert_same(amp_fx.to_graph(frozen)(X), expected)
    found = amp_fx.compare(model, mixed, [X])
    assert found.error == pytest.approx(relative_error(expected, model.gate(model.fc(X)))) and found.bit_equal
    assert "on the CPU, under the rules of cuda" in str(found)


@pytest.mark.parametrize("name", ["m.pt2", "m.onnx"])
def test_a_file_for_the_gpu(name, tmp_path):
    model = router()
    path = amp_fx.export(amp_fx.freeze(for_gpu(model, X)), tmp_path / name)
    if name == "m.pt2":
        assert_same(torch.export.load(path).module()(X[:3]), by_hand(model, FP32, X[:3]).detach())
    else:
        weights = pytest.importorskip("onnx").load(path).graph.initializer
        assert {weight.name: weight.data_type for weight in weights if weight.name.endswith("bias")} == {
            "fc.bias": 10,
            "gate.bias": 1,
        }


def test_tune_speaks_for_the_gpu(caplog):
    model = router()
    model.gate.weight.data *= 1e6
    with caplog.at_level(logging.WARNING, "amp_fx"):
        assert not amp_fx.tune(model, [X], "cuda", FP16).overrides
    assert "under the rules of cuda" in caplog.text
    model.fc.weight.data *= 1e6
    with warnings.catch_warnings(action="ignore"):
        policy = amp_fx.tune(model, [X], "cuda", FP16)
    assert [override.paths for override in policy.overrides] == [("fc",)]
    assert amp_fx.compare(model, for_gpu(model, policy=policy), [X]).error == 0


def test_a_frozen_module_holds_only_16_bits_and_says_where_it_runs(examples):
    frozen = amp_fx.freeze(for_gpu(mlp().eval(), *[X] * examples))
    torch.save(frozen, file := io.BytesIO())
    for module in (frozen, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert {weight.dtype for weight in module.parameters()} == {FP16} and "weight_fp16" not in module.code
        with pytest.raises(amp_fx.AmpFxError, match=r"frozen for cuda.*\.to\('cuda'\)"):
            module(X)


def test_what_needs_values_says_so_on_meta():
    model = mlp().to("meta").eval()
    mixed = for_gpu(model, x := X.to("meta"))
    with pytest.raises(amp_fx.AmpFxError, match="load its weights"):
        amp_fx.explain(for_gpu(Model(lambda m, x: m.fc(x) if x.sum() > 0 else x, fc=model), x))
    for needs in (amp_fx.to_graph, lambda mixed: amp_fx.compare(model, mixed, [x])):
        with pytest.raises(amp_fx.AmpFxError, match="needs values"):
            needs(mixed)


def test_an_example_follows_the_model_to_its_device():
    kept = HostBatch.of(Batch((X, X, torch.zeros(()).expand(4, 8))), follows_model=True)
    first, second, blank = kept.placed(torch.device("meta")).args
    assert first is second and first.is_meta and blank.is_meta and not any(blank.stride())
    assert kept.placed(None).args[0] is X


def test_a_model_that_asks_about_the_gpu_is_captured_on_the_cpu():
    def body(m, x):
        return m.fc(x) * (2 if x.is_cuda and torch.cuda.get_device_capability(x.device) > (8, 0) else 1)

    with warnings.catch_warnings(action="error", category=UserWarning):
        mixed = for_gpu(Model(body, fc=nn.Linear(8, 8)).eval(), X)
        assert amp_fx.explain(mixed).flop_shares == {"float16": 1.0}
        assert amp_fx.freeze(mixed).fc.weight.dtype == FP16


def test_a_recurrent_layer_keeps_the_weights_that_cudnn_reads():
    model = Model(lambda m, x: m.fc(m.gru(x)[0]), gru=nn.GRU(8, 8), fc=nn.Linear(8, 8)).eval()
    frozen = amp_fx.freeze(for_gpu(model, X))
    assert (frozen.gru.weight_ih_l0.dtype, frozen.fc.weight.dtype) == (FP32, FP16)


def test_the_graph_follows_a_change_of_the_model_and_a_bad_example_is_named():
    mixed = for_gpu(model := mlp(), X)
    assert len(amp_fx.explain(mixed)) == 2
    model.append(nn.Linear(4, 4))
    assert len(amp_fx.explain(mixed)) == 3
    model.append(nn.Linear(5, 5))
    with pytest.raises(amp_fx.AmpFxError, match="fails on its example"):
        amp_fx.explain(mixed)


def test_other_ways_out_have_the_gpus_casts(tmp_path):
    mixed = for_gpu(model := router(), X)
    expected = by_hand(model, FP32).detach()
    assert_same(torch.export.export(mixed, (X,)).module()(X), expected)
    mixed.graph.output_node().prepend(negated := mixed.graph.call_function(torch.neg, mixed.graph.output_node().args))
    mixed.graph.output_node().args = (negated,)
    mixed.recompile()
    assert_same(amp_fx.to_graph(mixed)(X), -expected)


@pytest.mark.jit
def test_a_torchscript_file_can_be_loaded_on_another_device(tmp_path):
    mixed = for_gpu(Model(lambda m, x: m.fc(x) + torch.arange(8, device=x.device), fc=nn.Linear(8, 8)).eval(), X)
    path = amp_fx.export(amp_fx.freeze(mixed), tmp_path / "m.pt", format="torchscript")
    assert torch.jit.load(path, map_location="meta")(X.to("meta")).is_meta


def test_a_module_that_follows_its_caller_is_exported_with_its_casts():
    model = mlp().eval()
    graph = amp_fx.to_graph(amp_fx.transform(model, "cpu", FP16, example_inputs=X, enabled=None))
    assert_same(graph(X), amp_fx.transform(model, "cpu", FP16)(X))
