"""What only a GPU can show. The rules themselves are in test_rules.py."""

import copy

import pytest
import torch
import torchvision
from oracle import BF16, FP16, assert_same, autocast_hits, eager, mlp, observed
from torch import nn

import amp_fx

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def repeatable_kernels():
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        yield


def test_a_resnet_that_was_transformed_on_the_cpu_runs_after_cuda():
    model, x = torchvision.models.resnet18().eval(), torch.randn(2, 3, 64, 64, device="cuda")
    mixed = amp_fx.transform(model, device="cuda", dtype=FP16)
    assert "torch.float16" in mixed.code
    frozen = amp_fx.freeze(mixed).cuda()
    with torch.no_grad():
        assert_same([mixed.cuda()(x), frozen(x)], [eager(model, FP16, "cuda")(x)] * 2)
    assert mixed(x).dtype == FP16 and autocast_hits(lambda: mixed(x)) == 0


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("build", [mlp, lambda: nn.LSTM(8, 8), lambda: nn.Sequential(nn.LayerNorm(8), mlp())])
def test_training(build, dtype):
    model, x = build().cuda(), torch.randn(4, 3, 8, device="cuda")
    reference = copy.deepcopy(model)
    expected = observed(reference, eager(reference, dtype, "cuda"), (x,))
    assert_same(observed(model, amp_fx.transform(model, "cuda", dtype), (x,)), expected)


def test_a_frozen_module_replays_in_a_cuda_graph():
    x = torch.randn(4, 8, device="cuda")
    frozen = amp_fx.freeze(amp_fx.transform(mlp().cuda().eval(), example_inputs=x))
    frozen(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = frozen(x)
    x.normal_()
    graph.replay()
    assert_same(result, frozen(x))
