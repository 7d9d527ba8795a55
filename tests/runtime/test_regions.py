import copy
import warnings

import pytest
import torch
from oracle import (
    BF16,
    FP16,
    FP32,
    Model,
    assert_same,
    autocast_hits,
    casts,
    check,
    dtypes,
    eager,
    fake_like,
    mlp,
    transform,
    weight,
)
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import amp_fx

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def off():
    return torch.autocast("cpu", enabled=False)


def nested(m, x):
    with off():
        a = m.fc(x)
        with torch.autocast("cpu"):
            b = m.fc(x)
            with off():
                c = m.fc(x)
            d = m.fc(x)
        e = m.fc(x)
    return a, b, c, d, e, m.fc(x)


def several_in_one_with(m, x):
    with off(), torch.autocast("cpu"):
        a = m.fc(x)
    with torch.autocast("cpu"), off():
        return a, m.fc(x)


def disabled_does_not_force_fp32(m, x):
    h = m.fc(x)
    with off():
        return h @ h.t(), h.prod()


def entered_twice(m, x):
    region = off()
    with region:
        a = m.fc(x)
    b = m.fc(x)
    with region as _:
        return a, b, m.fc(x)


def entered_through_its_alias(m, x):
    with off() as region:
        a = m.fc(x)
    with region:
        b = m.fc(x)
    return a, b, m.fc(x)


@torch.autocast("cpu", enabled=False)
def decorated_helper(m, x):
    return m.fc(x)


@amp_fx.autocast(enabled=False)
def our_decorated_helper(m, x):
    return m.fc(x)


def every_spelling(m, x):
    results = []
    with off():
        with torch.cpu.amp.autocast():
            results.append(m.fc(x))
        with torch.cpu.amp.autocast(dtype=FP16):
            results.append(x @ x.t())
        with amp_fx.autocast():
            results.append(m.fc(x))
        with amp_fx.autocast("cpu", FP16):
            results.append(x @ x.t())
        with torch.cuda.amp.autocast(), torch.cuda.amp.autocast(dtype=BF16):
            results.append(m.fc(x))
    return results


def helpers_inherit(m, x):
    def helper():
        return m.fc(x)

    with off():
        a = helper()
    return a, helper(), decorated_helper(m, x), our_decorated_helper(m, x)


def asks_for_the_state(m, x):
    def answers():
        on = torch.is_autocast_enabled("cpu") and torch.is_autocast_cpu_enabled()
        return x.to(torch.get_autocast_dtype("cpu")) if on else x

    with off():
        inside = answers()
    with torch.autocast("cpu", FP16):
        return inside, answers(), x @ x.t()


def grad_modes(m, x):
    with torch.no_grad():
        a = m.fc(x)
        with torch.enable_grad():
            b = m.fc(x)
    with torch.inference_mode():
        c = x @ x.t()
    return a, b, c, m.fc(x)


def without_the_cache(m, x):
    with torch.autocast("cpu", cache_enabled=False):
        return m.fc(m.fc(m.fc(x)))


def setters(m, x):
    torch.set_autocast_enabled("cpu", False)
    a = m.fc(x)
    torch.set_autocast_enabled("cpu", True)
    return a, m.fc(x)


REGIONS = {
    nested: [FP32, BF16, FP32, BF16, FP32, BF16],
    several_in_one_with: [BF16, FP32],
    disabled_does_not_force_fp32: [BF16, BF16],
    entered_twice: [FP32, BF16, FP32],
    entered_through_its_alias: [FP32, FP32, BF16],
    every_spelling: [BF16, FP16, BF16, FP16, FP32],
    helpers_inherit: [FP32, BF16, FP32, FP32],
    asks_for_the_state: [FP32, FP16, FP16],
    grad_modes: [BF16] * 4,
    without_the_cache: [BF16],
    setters: [FP32, BF16],
}


def linear(body):
    return Model(body, fc=nn.Linear(8, 8))


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("body", REGIONS, ids=lambda body: body.__name__)
def test_regions(body, examples):
    x = torch.randn(3, 8)
    mixed = check(linear(body), x, examples=examples)
    assert dtypes(mixed(x)) == REGIONS[body]
    assert "_autocast" not in mixed.code


@pytest.mark.parametrize("body", [each for each in REGIONS if each is not grad_modes], ids=lambda body: body.__name__)
def test_the_symbolic_tracer_records_regions(body):
    model, x = linear(body), torch.randn(3, 8)
    with warnings.catch_warnings(action="ignore"):
        assert_same(fx.Interpreter(amp_fx.transform(model, "cpu")).run(x), eager(model)(x))


def test_each_device_has_its_own_state(examples):
    def both(a, b):
        with torch.autocast("cpu", BF16):
            with torch.autocast("cuda", enabled=False):
                first = a @ a, b @ b
            with torch.autocast("cuda", BF16), off():
                second = a @ a, b @ b
            return first, second, (a @ a, b @ b)

    with FakeTensorMode(allow_non_fake_inputs=True):
        a, b = torch.empty(2, 2), fake_like(torch.empty(2, 2), "cuda")
        mixed = transform(both, a, b, device="cuda", dtype=FP16, examples=examples, fullgraph=True)
        assert dtypes(mixed(a, b)) == [BF16, FP32, FP32, BF16, BF16, FP16]


def gelu_of_product(x, w):
    return torch.nn.functional.gelu(x @ w).softmax(-1)


@pytest.mark.jit
@pytest.mark.parametrize("kind", ["scripted module", "traced module", "scripted function", "the model"])
def test_torchscript_runs_as_in_eager(kind, examples):
    x = torch.randn(3, 8)
    if kind == "scripted function":
        function = torch.jit.script(gelu_of_product)
        model = Model(lambda m, x: function(x, m.w), w=weight(8, 8))
    else:
        inner = torch.jit.trace(mlp(), x) if kind == "traced module" else torch.jit.script(mlp())
        model = inner if kind == "the model" else Model(lambda m, x: m.inner(m.fc(x)), fc=nn.Linear(8, 8), inner=inner)
    mixed = transform(model, x, examples=examples)
    for _ in range(3):  # TorchScript profiles before it optimises
        eager(model)(x)
    assert_same(mixed(x), eager(model)(x))
    with pytest.raises(amp_fx.AmpFxError, match="bypass the policy"):
        transform(model, x, policy="cuda", examples=examples)(x)


def marked_graph(balanced=True):
    graph = fx.Graph()
    x = graph.placeholder("x")
    region = graph.call_function(torch.amp._enter_autocast, ("cpu", BF16, False, True))
    inside = graph.call_function(torch.mm, (x, x))
    if balanced:
        graph.call_function(torch.amp._exit_autocast, (region,))
    graph.output((inside, graph.call_function(torch.mm, (x, x))))
    return fx.GraphModule(nn.Module(), graph)


def test_markers_that_a_graph_already_has(examples):
    x = torch.randn(4, 4)
    mixed = transform(marked_graph(), x, examples=examples, fullgraph=True)
    assert "_autocast" not in mixed.code
    assert_same(mixed(x), (x @ x, x.bfloat16() @ x.bfloat16()))
    with pytest.raises(amp_fx.AmpFxError, match="unbalanced"):
        transform(marked_graph(balanced=False), x, examples=examples)


def test_an_exported_program_with_autocast_subgraphs():
    model, x = linear(nested), torch.randn(3, 8)
    program = torch.export.export(model, (x,))
    before = str(program.graph)
    assert "wrap_with_autocast" in before
    mixed = amp_fx.transform(program, "cpu", fullgraph=True)
    assert_same(mixed(x), eager(model)(x))
    assert autocast_hits(lambda: mixed(x)) == 0
    assert str(program.graph) == before


def test_enabled_as_a_python_argument(examples):
    def function(x, flag):
        with torch.autocast("cpu", enabled=flag):
            return x @ x

    x = torch.randn(4, 4)
    mixed = transform(function, x, True, examples=examples)
    assert [mixed(x, flag).dtype for flag in (True, False, True)] == [BF16, FP32, BF16]


def data_branch(m, x):
    if x.sum() > 0:
        return m.fc(x)
    return x * 2


def data_enabled(m, x):
    with torch.autocast("cpu", enabled=bool(x.sum() > 0)):
        return m.fc(x)


def data_manager(m, x):
    with torch.autocast("cpu") if x.sum() > 0 else off():
        return m.fc(x)


@pytest.mark.parametrize("body", [data_branch, data_enabled, data_manager])
def test_choices_that_depend_on_data(body, examples):
    model, x = linear(body), torch.rand(3, 8)
    mixed = check(model, x, examples=examples)
    assert dtypes([mixed(x), mixed(-x)]) == [BF16, FP32]
    assert_same(mixed(-x), eager(model)(-x))
    with pytest.raises(
        amp_fx.AmpFxError, match=rf"(?s)fullgraph=True.*test_regions.py\", line {body.__code__.co_firstlineno + 1}"
    ):
        transform(model, x, examples=examples, fullgraph=True)(x)


def test_while_loop(examples):
    def loop(m, x):
        return torch._higher_order_ops.while_loop(
            lambda i, h: i < 3, lambda i, h: (i + 1, m.fc(h).float()), (torch.tensor(0), x)
        )

    check(linear(loop).requires_grad_(False), torch.randn(3, 8), examples=examples, fullgraph=True)


def test_an_outer_autocast_changes_nothing(examples):
    model, x = linear(nested), torch.randn(3, 8)
    mixed, never = (transform(model, x, examples=examples), transform(mlp(), x, enabled=False, examples=examples))
    with torch.autocast("cpu", FP16):
        result = mixed(x)
        assert never(x).dtype == FP32
        assert torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == FP16
    assert_same(result, eager(model)(x))


def test_enabled_none_follows_the_caller(examples):
    model, x = mlp(), torch.randn(3, 8)
    mixed = transform(model, x, enabled=None, examples=examples)
    for _ in range(2):
        assert_same(mixed(x), model(x))
        for dtype in (FP16, BF16):
            assert_same(eager(mixed, dtype)(x), eager(model, dtype)(x))
    assert autocast_hits(lambda: eager(mixed)(x)) == 0


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_that_share_weights_with_the_rest(reentrant, examples):
    def forward(m, x):
        def segment(t):
            return torch.dropout(m.fc(t) + m.fc(t * 2) + t @ t.t() @ t, 0.3, True).float()

        for _ in range(2):
            x = checkpoint(segment, m.fc(x).float(), use_reentrant=reentrant)
        return x

    check(linear(forward), torch.randn(3, 8, requires_grad=True), examples=examples, fullgraph=True)


def test_selective_checkpointing():
    import functools

    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model = linear(lambda m, x: checkpoint(lambda t: m.fc(t).sin(), x, use_reentrant=False, context_fn=contexts))
    check(model, torch.randn(3, 8), explicit=False)


def test_transforming_again_adds_no_casts(examples):
    model, x = mlp(), torch.randn(3, 8)
    once = transform(model, x, examples=examples)
    twice = transform(once, x, examples=examples)
    assert len(casts(twice)) == len(casts(once)) > 0
    assert_same(twice(x), eager(model)(x))
    plain = fx.GraphModule(once, copy.deepcopy(transform(model, x).graph))
    assert len(casts(transform(plain, x))) == len(casts(transform(model, x)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.jit)])
def test_conv_and_batch_norm(layout, frozen, traced, examples):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(memory_format=layout).eval()
    x = torch.randn(2, 3, 6, 6).contiguous(memory_format=layout)
    mixed = transform(model, x, examples=examples)
    mixed = amp_fx.freeze(mixed) if frozen else mixed
    mixed = torch.jit.trace(mixed, x) if traced else mixed
    assert_same(mixed(x), eager(model)(x))
    assert mixed(x).is_contiguous(memory_format=layout)
    assert autocast_hits(lambda: mixed(x)) == 0
