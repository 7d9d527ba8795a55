"""An applied model, and the methods of a transformed one, have no graph until somebody asks for one."""

import collections
import copy
import logging
import sys

import pytest
import torch
from oracle import BF16, FP16, FP32, Model, assert_same, autocast, conversions, eager, mlp, run_python
from torch import nn

import amp_fx

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))
CPU = amp_fx.Policy.load("cpu")


class Coder(nn.Module):
    """Has no `forward`."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(), nn.Linear(4, 8)

    def reconstruct(self, x):
        return self.decoder(self.encoder(x))


def test_dynamo_is_not_imported():
    script = """
        import sys, torch, amp_fx
        class Model(torch.nn.Sequential):
            def twice(self, x):
                return self(self(x))
        policy = amp_fx.Policy.load("cpu").override("fp32", modules="0").override("fp32", modules="1", ops="gelu")
        model, x = Model(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8)), torch.randn(2, 8)
        amp_fx.transform(model, "cpu", policy=policy).twice(x)
        amp_fx.apply(model, "cpu", policy=policy, example_inputs=x)
        (model(x) + model.twice(x) + model[2](x)).sum().backward()
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(script).strip() == "False"


@pytest.mark.parametrize(
    ("options", "captures"), [({}, False), *(({name: True}, True) for name in ("capture", "fullgraph", "recompute"))]
)
def test_graphs_are_captured_only_when_they_are_asked_for(options, captures, caplog):
    model = Coder()
    expected = eager(model.reconstruct)(X)
    with caplog.at_level(logging.INFO, "amp_fx"):
        assert_same(amp_fx.transform(model, "cpu", **options).reconstruct(X), expected)
        assert_same(amp_fx.apply(model, "cpu", **options).reconstruct(X), expected.float())
    assert any(record.name == "amp_fx" for record in caplog.records) == captures


@pytest.mark.parametrize("capture", [None, True])
def test_a_caller_outside_autocast_gets_float32(capture):
    model, labels = nn.Linear(8, 100), torch.randint(100, (20000,))
    x, loss = torch.randn(20000, 8), nn.functional.cross_entropy
    with autocast(FP16):
        expected = loss(model(x), labels)
    amp_fx.apply(model, "cpu", FP16, capture=capture)
    assert_same(loss(model(x), labels), expected)
    with autocast(FP16):
        assert model(x).dtype == FP16
    assert amp_fx.apply(model, "cpu", FP16, capture=capture, keep_io_types=False)(x).dtype == FP16


@pytest.mark.parametrize("capture", [None, True])
@pytest.mark.parametrize("enabled", [None, True])
def test_calls_in_one_block_share_its_casts(enabled, capture):
    def unrolled(model):
        with autocast():
            state = X
            for _ in range(5):
                state = model["cell"](state).tanh()
        return torch.autograd.grad(state.float().square().sum(), list(model.parameters()))

    plain = nn.ModuleDict({"cell": nn.Linear(8, 8)})
    model = amp_fx.apply(copy.deepcopy(plain), "cpu", enabled=enabled, capture=capture)
    assert_same(unrolled(model), unrolled(plain))
    assert conversions(lambda: unrolled(model), [8, 8]) == conversions(lambda: unrolled(plain), [8, 8]) == 2


def test_python_runs_only_for_an_operator_that_is_named_in_a_module_that_is_named():
    def kernels_run(model):
        files = []
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
        try:
            model(X)
        finally:
            sys.setprofile(None)
        return sum(code.co_filename.endswith("eager.py") for code in files)

    def applied(layers, **override):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(layers)))
        return amp_fx.apply(model, "cpu", policy=CPU.override("fp32", **override))

    assert kernels_run(applied(3, modules="0")) == 0
    assert kernels_run(applied(9, modules="0", ops="gelu")) == kernels_run(applied(1, modules="0", ops="gelu")) > 0


@pytest.mark.parametrize("use", [lambda model: model.reconstruct(X), lambda model: model.decoder(model.encoder(X))])
def test_explain_and_freeze_capture_a_model_of_which_only_parts_were_called(use):
    plain = Coder().eval()
    use(model := amp_fx.apply(copy.deepcopy(plain), "cpu"))
    assert {row.module for row in amp_fx.explain(model) if row.casts} == {"encoder.0", "encoder.2", "decoder"}
    frozen = amp_fx.freeze(model)
    assert {weight.dtype for weight in frozen.parameters()} == {BF16}
    assert {weight.dtype for weight in model.parameters()} == {FP32}
    assert_same(frozen.reconstruct(X), eager(plain.reconstruct)(X).float())


def test_export_captures_from_a_call_that_had_no_graph(tmp_path):
    model = amp_fx.apply(mlp().eval(), "cpu")
    expected = model(X)
    file = torch.export.load(amp_fx.export(model, tmp_path / "model.pt2")).module()
    assert_same([file(X), amp_fx.to_graph(model)(X)], [expected] * 2)


def test_the_models_own_compile_gets_what_it_would_under_autocast():
    def graphs(wrap):
        torch.compiler.reset()
        model, seen = Model(lambda m, x: m.net(x) + 1, net=mlp()), []
        model.net = torch.compile(model.net, backend=lambda graph, _: seen.append(graph) or graph)
        wrap(model)(X)
        return [[node.target for node in graph.graph.nodes if node.op == "call_function"] for graph in seen]

    assert graphs(lambda model: amp_fx.apply(model, "cpu")) == graphs(eager) != []


@pytest.mark.parametrize("capture", [None, True])
def test_float32_outputs_leave_what_the_caller_holds_as_it_is(capture):
    class Caching(Coder):
        def forward(self, x, cache):
            cache.append(self.encoder(x))
            output = self.decoder(cache[-1])
            return output, output, cache

    model, cache = amp_fx.apply(Caching(), "cpu", capture=capture), []
    first, second, returned = model(X, cache)
    assert first is second and returned is cache and (first.dtype, cache[0].dtype) == (FP32, BF16)


def test_float32_outputs_are_found_in_a_user_dict():
    model = amp_fx.apply(Model(lambda m, x: collections.UserDict(logits=m.net(x)), net=mlp()), "cpu")
    assert isinstance(result := model(X), collections.UserDict) and result["logits"].dtype == FP32
