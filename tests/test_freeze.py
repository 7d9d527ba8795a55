import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hard_cases import CASES
from oracle import (
    BF16,
    FP32,
    Model,
    assert_same,
    autocast_hits,
    casts,
    conversions,
    eager,
    events,
    mlp,
    transform,
    weight,
)
from torch import fx, nn

import amp_fx


def frozen_like_eager(model, x, **options):
    reference = copy.deepcopy(model.eval())
    frozen = amp_fx.freeze(transform(model, x, **options))
    with torch.no_grad():
        for batch in (x, x * 2, torch.cat([x, x])):
            assert_same(frozen(batch), eager(reference)(batch))
    return frozen


def stored(module):
    return {name: value.dtype for name, value in module.state_dict().items()}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_hard_cases_frozen(case):
    model, args = case()
    reference, frozen = copy.deepcopy(model.eval()), amp_fx.freeze(transform(model, *args))
    for _ in range(2):
        assert_same(frozen(*copy.deepcopy(args)), eager(reference)(*copy.deepcopy(args)))


def test_one_cast_is_left_of_a_product_with_a_constant(examples):
    model, x = Model(lambda m, x: torch.mm(m.w, x), w=weight(4, 4)).eval(), torch.randn(4, 4)
    frozen = amp_fx.freeze(transform(model, x, examples=examples))
    assert [node.args[0].op for node in casts(frozen)] == ["placeholder"]
    assert_same(fx.Interpreter(frozen).run(x), eager(model)(x))
    assert_same(frozen(x), eager(model)(x))
    assert conversions(lambda: frozen(x)) == 1


def test_a_function_with_a_constant():
    constant, x = torch.randn(4, 4), torch.randn(4, 4)
    frozen = amp_fx.freeze(transform(lambda x: torch.mm(constant, x), x))
    assert len(casts(frozen)) == 1
    assert_same(frozen(x), constant.bfloat16() @ x.bfloat16())


def test_weights_are_stored_once_and_the_model_is_untouched(examples):
    model = nn.Sequential(nn.LayerNorm(8), mlp())
    frozen = frozen_like_eager(model, x := torch.randn(3, 8), examples=examples)
    assert stored(frozen) == {name: FP32 if name.startswith("0") else BF16 for name in model.state_dict()}
    assert set(stored(model).values()) == {FP32} and all(p.requires_grad for p in model.parameters())
    before = frozen(x)
    for parameter in model.parameters():
        parameter.data.add_(1)
    assert_same(frozen(x), before)
    assert not before.requires_grad and autocast_hits(lambda: frozen(x)) == 0


def test_tied_weights(examples):
    parts = dict(embed=nn.Embedding(9, 8), a=nn.Linear(8, 8), b=nn.Linear(8, 8), head=nn.Linear(8, 9, bias=False))
    model = Model(lambda m, ids: m.head(m.b(m.a(m.embed(ids)))), **parts)
    model.head.weight, model.b.weight = model.embed.weight, model.a.weight
    reference, ids = eager(model.eval()), torch.tensor([1, 2])
    frozen = amp_fx.freeze(transform(model, ids, examples=examples))
    assert frozen.head.weight is frozen.embed.weight and frozen.embed.weight.dtype == FP32
    assert frozen.a.weight is frozen.b.weight and frozen.a.weight.dtype == BF16
    assert_same(frozen(ids), reference(ids))
    assert conversions(lambda: frozen(ids), [9, 8]) == 0


def test_views_of_weights_are_narrowed_and_constants_are_folded():
    def forward(m, x):
        return x @ m.w.t(), x @ m.w[:, ::2], F.linear(x, m.v.softmax(0) * 2) + torch.arange(8).cos()

    frozen = frozen_like_eager(Model(forward, w=weight(8, 8), v=weight(8, 8)), x := torch.randn(3, 8))
    assert stored(frozen) == {"w": BF16, "v": FP32}
    assert not {"aten::softmax", "aten::cos"} & {event.name for event in events(lambda: frozen(x))}
    assert_same(fx.Interpreter(frozen).run(x), frozen(x))


def test_attention_weights_are_narrowed_in_every_layer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, enable_nested_tensor=False)
    frozen = frozen_like_eager(model, torch.randn(3, 2, 8))
    assert {name for name, dtype in stored(frozen).items() if dtype == FP32} == {
        n for n in stored(model) if "norm" in n
    }


@pytest.mark.parametrize("write", ["in place", "through a view", "through data", "rebinding"])
def test_what_forward_writes_to_is_left_alone(write, examples):
    def forward(m, x):
        result = x @ m.state
        if write == "rebinding":
            m.state = m.state + 0.01
        else:
            {"in place": m.state, "through a view": m.state[0], "through data": m.state.data}[write].add_(0.01)
        return result

    model = Model(forward, state=torch.randn(8, 8))
    before = model.state.clone()
    assert frozen_like_eager(model, torch.randn(3, 8), examples=examples).state.dtype == FP32
    assert_same(model.state, before)


def test_buffers_that_share_memory_still_do():
    def build():
        base = torch.arange(128.0).view(16, 8)
        return Model(lambda m, x: (m.base.mul_(2), x @ m.top)[1], base=base, top=base[:8]).eval()

    model, reference, x = build(), build(), torch.randn(3, 8)
    frozen = amp_fx.freeze(transform(model, x))
    for _ in range(2):
        assert_same(frozen(x), eager(reference)(x))
    assert_same(model.base, build().base)


def test_a_weight_whose_cast_is_reused_with_grad_is_narrowed(examples):
    def forward(m, x):
        with torch.autocast("cpu", cache_enabled=False), torch.enable_grad():
            return x @ m.w @ m.w

    model, x = Model(forward, w=nn.Parameter(torch.randn(48, 48))).eval(), torch.randn(3, 48)
    frozen = amp_fx.freeze(transform(model, x, examples=examples))
    assert_same(frozen(x), eager(model)(x))
    assert frozen.w.dtype == BF16


def test_random_fresh_and_returned_tensors_are_not_folded():
    def forward(m, x):
        total = torch.zeros(8)
        total += x[0]
        return torch.rand(8), total, m.w * 2, x @ m.w

    frozen = amp_fx.freeze(transform(Model(forward, w=weight(8, 8)).eval(), x := torch.randn(3, 8)))
    first = frozen(x)
    kept = copy.deepcopy(first)
    first[2].zero_()
    second = frozen(x)
    assert not torch.equal(second[0], kept[0])
    assert_same(second[1:], kept[1:])


def test_python_sees_the_original_dtype_and_dropped_values_are_refused():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 8)

        def forward(self, x, precise=False):
            with torch.autocast("cpu", enabled=not precise):
                return self.fc(x).to(self.fc.weight.dtype), x.to(next(self.parameters()).dtype)

        def project(self, x):
            return x @ self.fc.weight.t()

        def peek(self):
            return self.fc.weight + 1

    model, x = Net(), torch.randn(3, 8)
    frozen = frozen_like_eager(model, x)
    assert frozen.fc.weight.dtype == BF16
    assert_same(frozen.project(x), eager(model.project)(x))
    with pytest.raises(amp_fx.AmpFxError, match=r"needs the torch.float32 values of 'fc.\w+'"):
        frozen(x, precise=True)
    with pytest.raises(RuntimeError, match="freeze dropped them"):
        frozen.peek()


def test_a_model_with_graph_breaks_keeps_its_weights_and_casts_them_once(examples):
    def forward(m, x):
        for layer in m.layers:
            x = layer(x) if x.sum().item() < 1e9 else x
        return x

    layers = nn.ModuleList(Model(lambda m, x: m.fc(x), fc=nn.Linear(8, 8)) for _ in range(3))
    frozen = frozen_like_eager(Model(forward, layers=layers), x := torch.randn(3, 8), examples=examples)
    assert conversions(lambda: torch.no_grad()(frozen)(x), [8, 8]) == 0


def test_training_mode_is_refused():
    mixed = amp_fx.transform(mlp(), "cpu")
    with pytest.raises(ValueError, match=r"training mode. Call mixed.eval\(\)"):
        amp_fx.freeze(mixed)
    with pytest.raises(amp_fx.AmpFxError, match="cannot be trained"):
        amp_fx.freeze(mixed.eval()).train()
    with pytest.raises(ValueError, match="mixed must come from amp_fx.transform"):
        amp_fx.freeze(mlp())


def test_gradients_still_reach_an_input_that_asks_for_them():
    model, x = mlp().eval(), torch.randn(3, 8, requires_grad=True)
    frozen = amp_fx.freeze(transform(model, x))
    assert_same(*(torch.autograd.grad(call(x).sum(), x) for call in (frozen, eager(model))))


@pytest.mark.parametrize("name", ["cast", "sliced", "scaled", "plain"])
def test_a_write_to_a_frozen_weight_is_seen(name):
    def forward(m, x):
        return x @ m.cast @ m.sliced[:, ::2].t().contiguous().t() @ (m.scaled * 3) + m.plain

    model = Model(forward, cast=weight(8, 8), sliced=weight(8, 16), scaled=weight(8, 8), plain=weight(8))
    frozen = frozen_like_eager(model, x := torch.randn(3, 8))
    with torch.no_grad():
        for each in (model, frozen):
            each.get_parameter(name).mul_(2)
        assert_same(frozen(x), eager(model)(x))


def test_copying_saving_and_loading_weights(examples):
    model, other, x = mlp().eval(), mlp().eval(), torch.randn(3, 8)
    frozen = frozen_like_eager(model, x, examples=examples)
    torch.save(frozen, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (loaded, copy.deepcopy(frozen), amp_fx.freeze(frozen), frozen.to("cpu")):
        assert_same(each(x), eager(model)(x))
        assert set(stored(each).values()) == {BF16}
    frozen.load_state_dict(other.state_dict())
    assert_same(frozen(x), eager(other)(x))


def test_freezing_allocates_no_more_than_the_frozen_weights():
    mixed = transform(nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))).eval(), torch.randn(1, 256))
    with torch.profiler.profile(profile_memory=True) as trace:
        amp_fx.freeze(mixed)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())
    assert 4 * 256 * 256 * 2 <= allocated < 4 * 256 * 256 * 2.2


@torch.inference_mode()
def test_a_model_that_was_built_under_inference_mode():
    model, x = mlp().eval(), torch.randn(3, 8)
    assert_same(amp_fx.freeze(transform(model, x))(x), eager(model)(x))


def test_freezing_under_inference_mode():
    model, x = mlp().eval(), torch.randn(3, 8)
    with torch.inference_mode():
        frozen = amp_fx.freeze(transform(model, x))
        inside = frozen(x)
    assert_same([inside, frozen(x)], [eager(model)(x)] * 2)


@pytest.mark.parametrize("capture", [None, False])
def test_a_recurrent_layer_follows_its_weights_though_cudnn_moves_them(capture):
    class Flattening(nn.GRU):
        @torch.compiler.disable
        @torch.no_grad()
        def flatten_parameters(self):
            for flat in self._flat_weights:
                flat.set_(flat.clone())

    old, new, x = Flattening(8, 8).eval(), nn.GRU(8, 8).eval(), torch.randn(4, 3, 8)
    frozen = amp_fx.freeze(amp_fx.transform(old, "cpu", enabled=False, capture=capture))
    with torch.no_grad():
        frozen(x), frozen.double().float()(x)
        frozen.load_state_dict(new.state_dict())
        assert_same(frozen(x), new(x))
