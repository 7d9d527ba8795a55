"""Where Dynamo, left to itself, would not do what eager mode does."""

import asyncio
import contextlib
import copy
import functools
import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import BF16, FP16, FP32, Model, assert_same, check, eager, kernel_calls, mlp, transform, weight
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from toy_models import SMALL

import amp_fx

IDS = torch.arange(3, 19).view(2, 8)
FULL = torch.ones_like(IDS)
PADDED = FULL.tril(5)


def reasons(mixed):
    return " ".join(row.reason for row in amp_fx.explain(mixed) if row.rule == "opaque")


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, num_key_value_heads=2, pad_token_id=0, **SMALL))


# The path that a library takes


@pytest.mark.parametrize("build", [llama, lambda: hf.BertModel(hf.BertConfig(vocab_size=99, **SMALL))])
def test_attention_gets_a_mask_only_where_eager_gives_it_one(build):
    model = build().eval()
    mixed = amp_fx.transform(model, "cpu")
    for mask in (FULL, PADDED, FULL, PADDED.flip(1)):
        runs = [functools.partial(each, IDS, attention_mask=mask) for each in (mixed, eager(model))]
        assert_same(*(run()[0] for run in runs))
        assert kernel_calls(runs[0]) == kernel_calls(runs[1])
    assert {row.graph for row in amp_fx.explain(mixed)} == {"graph 1", "graph 2"} and not reasons(mixed)


def test_padded_decoding_calls_eagers_kernels():
    model, options = llama().eval(), dict(attention_mask=PADDED.flip(1), max_new_tokens=3, do_sample=False)
    runs = [
        functools.partial(each, IDS, **options)
        for each in (transform(model, examples=False).generate, eager(model.generate))
    ]
    assert_same(*(run() for run in runs))
    assert kernel_calls(runs[0]) == kernel_calls(runs[1])


def test_only_fullgraph_tells_the_model_that_it_is_traced():
    model, x = Model(lambda m, x: m.fc(x) + torch.compiler.is_compiling(), fc=nn.Linear(8, 8)), torch.randn(2, 8)
    check(model, x)
    assert_same(transform(model, x, fullgraph=True)(x), eager(model)(x) + 1)


def test_a_branch_on_a_mask_is_a_guard_and_a_check():
    def body(m, x):
        return m.fc(x[0]) if x[1].all() else m.fc(x[0]).tanh()

    model, x = Model(body, fc=nn.Linear(8, 8)), torch.randn(2, 8)
    mixed = transform(model, (x, FULL))
    taken_out = torch.fx.GraphModule(mixed, copy.deepcopy(mixed.graph))
    with pytest.raises(AssertionError, match="holds only for inputs"):
        taken_out((x, PADDED))
    for mask in (FULL, PADDED, FULL):
        assert_same(mixed((x, mask)), eager(model)((x, mask)))
    assert not reasons(mixed)


def test_a_mask_that_was_written_to_is_no_guard():
    def body(m, x):
        x[1][0].zero_()
        return m.fc(x[0]) if x[1].all() else m.fc(x[0]).tanh()

    check(Model(body, fc=nn.Linear(8, 8)), (torch.randn(2, 8), FULL.clone()))


# Folding


class Accumulates(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.a, self.b, self.returns = weight(4, 4), weight(4, 4), returns

    def forward(self, x):
        y = torch.einsum("ij,jk->ik", self.a, self.b)
        return y if self.returns else y.add_(x).relu()

    @torch.no_grad()
    def repeat(self, x):
        return [self(x).add_(1).clone() for _ in range(3)]


@pytest.mark.parametrize("returns", [False, True])
def test_what_is_written_to_or_returned_is_not_folded(returns):
    model, x = Accumulates(returns).eval(), torch.ones(4, 4)
    mixed, expected = transform(model, x), eager(model.repeat)(x)
    frozen = amp_fx.freeze(mixed)
    assert_same([mixed.repeat(x), frozen.repeat(x), [frozen(x).add_(1) for _ in range(3)]], [expected] * 3)


@pytest.mark.parametrize("step", [lambda m, o: o.step(), lambda m, o: m.w.data.mul_(0.5)], ids=["fused", ".data"])
def test_a_method_sees_writes_that_no_version_counter_does(step):
    class Fits(Model):
        def fit(self, x):
            optimizer, seen = torch.optim.AdamW(self.parameters(), 0.1, fused=True), []
            for _ in range(3):
                self(x).sum().backward()
                step(self, optimizer)
                with torch.no_grad():
                    seen.append(self(x))
            return seen

    model, x = Fits(lambda m, x: x @ m.w.exp(), w=weight(2, 2)), torch.ones(2, 2)
    assert_same(transform(copy.deepcopy(model), x).fit(x), eager(model.fit)(x))


class Halving(Model):
    def halves(self, x):
        seen = []
        for _ in range(3):
            seen.append(self.fc(x))
            torch._dynamo.graph_break()  # in a loop, so that no graph holds what follows
            self.fc.weight.data.mul_(0.5)
            torch.clear_autocast_cache()
        return seen


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["halves", "forward"])
@pytest.mark.parametrize("capture", [True, False])
def test_python_outside_a_graph_can_clear_the_cache(grad, name, capture):
    model, x, clear = Halving(Halving.halves, fc=nn.Linear(8, 8)), torch.randn(2, 8), torch.clear_autocast_cache
    policy = amp_fx.Policy.load("cpu").override("fp32", ops="gelu")  # so that autocast's own cache is never used
    mixed = transform(copy.deepcopy(model), examples=False, capture=capture, policy=policy)
    with torch.set_grad_enabled(grad):
        expected = eager(getattr(model, name))(x)
        assert_same(getattr(mixed, name)(x), expected)
    assert expected[0].dtype == BF16 and not torch.equal(*expected[:2]) and torch.clear_autocast_cache is clear


@pytest.mark.parametrize("wrap", [amp_fx.transform, amp_fx.apply])
@pytest.mark.parametrize("capture", [None, True])
def test_an_override_of_operators_holds_in_the_modules_that_a_method_calls(wrap, capture):
    class Inner(Model):
        def decode(self, x):
            return self.fc(x)

    class Outer(Model):
        def generate(self, x):
            return [each(x) for each in (self.b.fc, self.b.fc, self.b.decode, self.b.decode, self.b.fc)]

    model, x = Outer(None, b=Inner(None, fc=nn.Linear(8, 8))), torch.randn(2, 8)
    low, full = eager(model.b.fc)(x), model.b.fc(x)
    policy = amp_fx.Policy.load("cpu").override("lower", modules="b").override("fp32", modules="b", ops="linear")
    assert_same(
        wrap(model, "cpu", policy=policy, keep_io_types=False, capture=capture).generate(x), [low, low, full, full, low]
    )


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is F.linear else result


@pytest.mark.parametrize("grad", [False, True])
def test_a_function_mode_around_a_call_acts_once(grad):
    model, x = mlp(), torch.randn(2, 8)
    mixed = transform(model, x)
    for mode in (contextlib.nullcontext, Doubling, Doubling, contextlib.nullcontext, Doubling):
        with torch.set_grad_enabled(grad), mode():
            assert_same([mixed(x), mixed(x)], [eager(model)(x)] * 2)


@pytest.mark.parametrize("between", [lambda: None, torch._dynamo.graph_break], ids=["whole", "break"])
def test_a_function_mode_inside_a_call_acts_once(between):
    def forward(m, x):
        with Doubling():
            x = m.fc(x)
            between()
            x = m.inner(x)
        return m.fc(x)

    model, x = (
        Model(forward, fc=nn.Linear(8, 8), inner=Model(lambda m, x: m.fc(x), fc=nn.Linear(8, 8))),
        torch.randn(2, 8),
    )
    mixed = transform(model, examples=False)
    assert_same([mixed(x), mixed(x)], [eager(model)(x)] * 2)


def test_a_default_device_does_not_prevent_capture():
    with torch.device("cpu"):
        check(mlp(), torch.randn(2, 8))


def test_a_frozen_module_keeps_the_gradient_of_a_tensor_from_outside():
    scale = torch.ones(8, requires_grad=True)
    model, x = Model(lambda m, x: x @ (m.w * scale), w=weight(8, 8)).eval(), torch.randn(2, 8)
    gradients = [torch.autograd.grad(run(x).sum(), scale) for run in (amp_fx.freeze(transform(model, x)), eager(model))]
    assert_same(*gradients)


# Dynamo's rewrites


@pytest.mark.parametrize(
    "use",
    [
        lambda h: h.clone().addcmul_(h, h, value=1e-3),
        lambda h: h.clone().addcdiv_(h, h.abs().sqrt() + 1, value=-0.3),
        lambda h: h.clone().add_(h, alpha=0.3),
        lambda h: torch.addcdiv(h, h, h.abs().sqrt() + 1, value=0.3),
        lambda h: h * np.float32(0.3),
        lambda h: h.sum() * np.sqrt(h.shape[-1]),
        lambda h: h * torch.from_numpy(np.arange(16) / 3),
    ],
)
def test_operators_are_neither_split_nor_promoted_otherwise(use):
    check(Model(lambda m, x: use(m.fc(x)), fc=nn.Linear(16, 16)), torch.randn(8, 16) * 500, dtype=FP16)


@pytest.mark.parametrize("draws", [False, True])
def test_an_except_block_runs(draws):
    def jittered(a):
        noise = torch.rand(()) if draws else 0
        try:
            return torch.linalg.cholesky(a) @ a + noise
        except RuntimeError:
            return torch.linalg.cholesky(a + 2 * torch.eye(2)) @ a + noise

    mixed = amp_fx.transform(jittered, "cpu")
    for a in (torch.eye(2), -torch.eye(2), torch.eye(2)):
        assert_same(*((torch.manual_seed(0), run(a))[1] for run in (mixed, eager(jittered))))


def test_finally_and_exit_run_after_an_error():
    log = []

    def attend(x, index):
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return F.scaled_dot_product_attention(x, x, x).index_select(0, index)
        finally:
            log.append("finally")

    with pytest.raises((IndexError, RuntimeError)):
        amp_fx.transform(attend, "cpu")(torch.randn(1, 2, 4, 8), torch.tensor([5]))
    assert torch.backends.cuda.flash_sdp_enabled() and log == ["finally"]


@pytest.mark.parametrize("pick", [lambda order: random.shuffle(order) or order, lambda order: random.sample(order, 2)])
def test_pythons_random_numbers_are_drawn_anew(pick):
    def shuffled(x):
        return x[pick([0, 1, 2, 3])] @ x

    def runs(function):
        random.seed(0)
        return [function(x) for _ in range(3)]

    x, mixed = torch.randn(4, 4), amp_fx.transform(shuffled, "cpu")
    assert_same(runs(mixed), runs(eager(shuffled)))


def test_generators_and_coroutines_run_when_they_are_resumed():
    made, x = [], torch.ones(2, 2)

    def stream(x):
        while True:
            made.append(len(made))
            yield x @ x

    async def product(x):
        return x @ x

    assert next(amp_fx.transform(stream, "cpu")(x)).dtype == BF16 and made == [0]
    coroutine = amp_fx.transform(product, "cpu")(x)
    assert inspect.iscoroutine(coroutine) and asyncio.run(coroutine).dtype == BF16


def test_a_stream_block_is_a_break_with_a_reason():
    stream = torch.Stream(device="cpu")

    def body(m, x):
        with stream:
            return m.fc(x)

    model, x = Model(body, fc=nn.Linear(8, 8)), torch.randn(2, 8)
    with pytest.raises(amp_fx.AmpFxError, match="with stream"):
        transform(model, x, fullgraph=True)


@pytest.mark.parametrize("how", ["module", "in place", "function"])
def test_an_inner_compile_reaches_its_backend(how):
    ran, inner, x = [], mlp(), torch.randn(2, 8)
    torch.compiler.reset()  # torch 2.11 counts earlier tests' graphs of `Model.forward` against this backend's limit

    def backend(graph, _):
        return lambda *inputs: ran.append(1) or graph(*inputs)

    if how == "function":
        activate = torch.compile(lambda h: h.tanh() * 2, backend=backend)
        model = Model(lambda m, x: activate(m.inner(x)), inner=inner)
    elif how == "module":
        model = nn.Sequential(nn.Linear(8, 8), torch.compile(inner, backend=backend))
    else:
        inner = Model(lambda m, x: m.net(x), net=inner)
        inner.compile(backend=backend)
        model = nn.Sequential(nn.Linear(8, 8), inner)
    mixed = amp_fx.transform(model, "cpu")
    result = mixed(x)
    assert ran and "torch.compile of its own" in reasons(mixed)
    assert_same(result, eager(model)(x))


# Changes between calls


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_global_hooks_run_as_in_eager(wrap):
    model, x = wrap(mlp()), torch.randn(2, 8)
    mixed = transform(model, x)
    before = mixed(x)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2 + 1):
        assert_same(mixed(x), eager(model)(x))
    assert_same(mixed(x), before)


def test_a_backend_flag_chooses_the_kernel_at_each_call():
    model, x = (
        Model(lambda m, x: m.attention(x, x, x, need_weights=False)[0], attention=nn.MultiheadAttention(8, 2)),
        torch.randn(3, 2, 8),
    )
    mixed = transform(model, x)
    for flags in (contextlib.nullcontext(), sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False)):
        with flags:
            assert_same(mixed(x), eager(model)(x))


@pytest.mark.parametrize("policy", [None, amp_fx.Policy.load("cpu").override("lower", modules="0")])
def test_an_edit_of_the_source_graph_is_followed(policy):
    source, x = (
        torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), Model(lambda m, x: torch.relu(x)))),
        torch.randn(2, 8),
    )
    mixed = transform(source, x, policy=policy)
    mixed(x)
    source.graph.find_nodes(op="call_function", target=torch.relu)[0].target = torch.tanh
    source.recompile()
    assert "tanh" in mixed.code
    assert_same(mixed(x), eager(source)(x))


def test_del_and_append_on_a_sequential():
    model, x = mlp(), torch.randn(2, 8)
    mixed = transform(model, x)
    del mixed[-1]
    assert_same(mixed(x), eager(model)(x))
    mixed.append(nn.Linear(16, 3))
    assert_same(mixed(x), eager(model)(x))
    assert list(mixed.named_parameters()) == list(model.named_parameters())


def test_trace_follows_sum_where_its_kernel_calls_that():
    x = torch.randn(4, 4).half()
    assert_same(amp_fx.transform(torch.trace, "cpu", FP16, policy="cuda")(x), x.diagonal().sum(dtype=FP32))
