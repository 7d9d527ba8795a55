"""`torch.compile` on top of a transformed module."""

import pytest
import torch
from oracle import BF16, FP32, Model, assert_same, dtypes, eager, mlp, relative_error, transform

import amp_fx


class Recorder:
    def __init__(self):
        self.graphs = []

    def __call__(self, module, examples):
        self.graphs.append(module.code)
        return module.forward


@pytest.mark.parametrize("frozen", [False, True])
def test_the_backend_gets_the_explicit_graph(frozen, examples):
    model, x, backend = mlp().eval(), torch.randn(3, 8), Recorder()
    mixed = transform(model, x, policy=amp_fx.Policy.load("cpu").override("fp32", modules="2"), examples=examples)
    expected = mixed(x)
    compiled = torch.compile(amp_fx.freeze(mixed) if frozen else mixed, backend=backend, fullgraph=True)
    assert_same([compiled(x), compiled(x)], [expected] * 2)
    (code,) = backend.graphs
    assert code.count("torch.bfloat16") == (1 if frozen else 3) and "autocast" not in code


@pytest.mark.parametrize("frozen", [False, True])
def test_inductor(frozen):
    model, x = mlp().eval(), torch.randn(3, 8)
    mixed = transform(model, x)
    compiled = torch.compile(amp_fx.freeze(mixed) if frozen else mixed, fullgraph=True)
    for batch in (x, torch.randn(5, 8)):
        result, expected = compiled(batch), eager(model)(batch)
        assert result.dtype == BF16 and relative_error(result, expected) < 2e-2  # fused kernels round less often
    if not frozen:
        gradients = [torch.autograd.grad(each.sum(), model[0].weight)[0] for each in (result, expected)]
        assert relative_error(*gradients) < 2e-2


def test_modes_and_graph_breaks_under_compile():
    def forward(m, x):
        h = m.net(x)
        return h.float() if m.training or h.sum() > 1e9 else h

    mixed, x = amp_fx.transform(Model(forward, net=mlp()), "cpu"), torch.randn(3, 8)
    compiled = torch.compile(mixed, backend="aot_eager")
    assert dtypes([compiled.train()(x), compiled.eval()(x)]) == [FP32, BF16]
    with pytest.raises(amp_fx.AmpFxError, match="graph break"):
        torch.compile(mixed, backend="eager", fullgraph=True)(x)


def test_compiling_in_place_reaches_other_methods():
    class Net(Model):
        def twice(self, x):
            return self(x) * 2

    model, x, backend = Net(lambda m, x: m.net(x), net=mlp()), torch.randn(3, 8), Recorder()
    mixed = amp_fx.transform(model, "cpu")
    mixed.compile(backend=backend)
    assert_same(mixed.twice(x), eager(model.twice)(x))
    assert "torch.bfloat16" in backend.graphs[0]


def test_inside_a_larger_compiled_function():
    model, x, backend = mlp(), torch.randn(8, 8), Recorder()
    mixed = transform(model, x)
    step = torch.compile(lambda x: (mixed(x.sin()).float().sum(), x @ x), backend=backend)
    assert_same(step(x), (eager(model)(x.sin()).float().sum(), x @ x))
    assert any("torch.bfloat16" in code for code in backend.graphs)
