"""What a GPU does and a CPU does not, with the CPU standing in."""

import random

import pytest
import torch
from oracle import Model, assert_same, eager, relative_error, run_python, transform
from torch import nn

import amp_fx
from amp_fx.compat import switches
from amp_fx.module.mixed import session_of

X = torch.linspace(-1, 1, 16).view(2, 8)


@pytest.fixture
def recording(monkeypatch):
    """A list, which stands for a CUDA graph that records for as long as it has an item."""
    monkeypatch.setattr(switches, "is_recording", lambda: bool(flags))
    flags = []
    return flags


ASKING = {
    "nothing": lambda m, x: m.fc(x),
    "whether a graph records": lambda m, x: m.fc(x) + (0 if torch.cuda.is_current_stream_capturing() else 1e-9),
    "about a mask": lambda m, x: m.fc(x) if m.mask.all() else x,
}


@pytest.mark.parametrize("asks", ASKING)
@pytest.mark.parametrize("warm_up", [0, 1])
@pytest.mark.parametrize("make", [lambda mixed: mixed, amp_fx.freeze], ids=["transformed", "frozen"])
def test_nothing_is_captured_or_marked_while_a_cuda_graph_records(asks, warm_up, make, recording, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", switches.is_recording)
    model = Model(ASKING[asks], fc=nn.Linear(8, 8), mask=torch.ones(2, dtype=torch.bool)).eval()
    mixed = make(amp_fx.transform(model, "cpu"))
    with torch.no_grad():
        for _ in range(warm_up):
            mixed(X)
        session = session_of(mixed)
        before = len(session.graphs), session.breaks, session.kept_example
        recording.append(True)
        assert_same([mixed(X), mixed(X[:1])], [eager(model)(X), eager(model)(X[:1])])
        assert (len(session.graphs), session.breaks, session.kept_example) == before
        addresses = [weight.data_ptr() for weight in mixed.parameters()]
        recording.clear()
        assert_same(mixed(X), eager(model)(X))
    assert session.graphs and not session.breaks
    assert [weight.data_ptr() for weight in mixed.parameters()] == addresses


def test_a_frozen_module_keeps_no_constant_that_was_made_in_a_recording(recording):
    model = Model(lambda m, x: m.fc(x) + m.fc.weight.sum(0), fc=nn.Linear(8, 8)).eval()
    frozen = amp_fx.freeze(transform(model, X))
    frozen.fc.weight.data.mul_(2)
    recording.append(True)
    before = dict(session_of(frozen).frozen._latest)
    with torch.no_grad():
        assert_same(frozen(X), frozen(X))
    assert session_of(frozen).frozen._latest == before


def test_the_first_attention_call_may_reorder_the_backends():
    before = torch._C._get_sdp_priority_order()

    @torch.compiler.allow_in_graph
    def attend(q):
        torch._C._set_sdp_priority_order([3, 1, 2, 0, 4][: len(before)])
        return nn.functional.scaled_dot_product_attention(q, q, q)

    try:
        mixed = transform(lambda q: attend(q), q := torch.randn(1, 2, 4, 8), fullgraph=True)
        assert_same(mixed(q), eager(attend)(q))
        assert len(session_of(mixed).graphs) == 1
    finally:
        torch._C._set_sdp_priority_order(before)


def test_nothing_starts_cuda():
    code = """
        import torch, amp_fx

        def start(*args):
            raise SystemExit("CUDA was started")

        torch._C._ensureCUDADeviceGuardSet()  # or autograd on fakes would ask the missing driver for a stream
        torch.cuda.is_available, torch.cuda._lazy_init = lambda: True, start
        torch.accelerator.is_available, torch.accelerator.current_stream = lambda: True, start
        model, x = torch.nn.Linear(4, 4).eval(), torch.ones(2, 4)
        for dtype in (torch.float16, torch.bfloat16):
            mixed = amp_fx.transform(model, "cuda", dtype, example_inputs=x)
            amp_fx.explain(mixed), amp_fx.freeze(mixed), amp_fx.compare(model, mixed, [x])
        print(amp_fx.transform(model, "cpu")(x).dtype)
    """
    assert run_python(code) == "torch.bfloat16\n"


def test_kernels_that_vary_from_run_to_run_are_exported(tmp_path):
    @torch.library.custom_op("like_a_gpu::total", mutates_args=())
    def total(rows: torch.Tensor) -> torch.Tensor:
        return rows[random.SystemRandom().sample(range(len(rows)), len(rows))].sum(0)

    total.register_fake(lambda rows: rows.new_empty(rows.shape[1]))
    model, x = Model(lambda m, x: total(m.fc(x).float().exp()), fc=nn.Linear(8, 8)).eval(), torch.randn(256, 8)
    mixed = transform(model, x)
    for shipped in (amp_fx.to_graph(mixed), torch.export.load(amp_fx.export(mixed, tmp_path / "m.pt2")).module()):
        assert relative_error(shipped(x), mixed(x)) < 1e-5


def test_a_bfloat16_onnx_file_has_only_operators_with_a_cuda_kernel(tmp_path):
    onnx = pytest.importorskip("onnx")
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU6(), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2), nn.LeakyReLU()]
    mixed = transform(nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8), policy="cuda")
    graph = onnx.shape_inference.infer_shapes(onnx.load(amp_fx.export(mixed, tmp_path / "m.onnx"))).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    narrow = {node.op_type for node in graph.node if types.get(node.output[0]) == onnx.TensorProto.BFLOAT16}
    assert narrow == {"Cast", "Conv"} and types["output"] == onnx.TensorProto.BFLOAT16
