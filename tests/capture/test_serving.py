"""How often a module stalls to capture, and the ways not to."""

import concurrent.futures
import contextlib
import copy
import logging
import sys

import pytest
import torch
import transformers as hf
from oracle import BF16, FP16, FP32, Model, assert_same, autocast, eager, mlp, observed, transform
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from toy_models import SMALL

import amp_fx
from amp_fx.capture.dynamo.capturer import Capturer
from amp_fx.compat.state import State, nesting

CPU = amp_fx.Policy.load("cpu")


@pytest.fixture
def captures(caplog):
    """The messages that were logged since the last time that it was called."""
    caplog.set_level(logging.INFO, "amp_fx")

    def since():
        messages = [each.getMessage() for each in caplog.records if each.name == "amp_fx"]
        caplog.clear()
        return messages

    return since


@pytest.fixture
def entries(monkeypatch):
    """One item for each time that a call has entered Dynamo."""
    entered, enter = [], Capturer._enter
    monkeypatch.setattr(Capturer, "_enter", lambda *args, **kwargs: entered.append(1) or enter(*args, **kwargs))
    return entered


def python_kernels(call):
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames.count("_kernel")


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, pad_token_id=0, **SMALL | {"num_hidden_layers": 1})).eval()


def test_each_capture_is_logged_with_the_guard_that_failed(captures):
    mixed = amp_fx.transform(mlp(), "cpu")
    for rows in (2, 2, 3, 4):
        mixed(torch.ones(rows, 8))
    first, second = captures()
    assert first.startswith("captured Sequential in ") and "size mismatch" in second and "size" not in first


@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2), (False, 3)])
def test_dynamic(dynamic, count, captures):
    model = mlp()
    mixed = amp_fx.transform(model, "cpu", dynamic=dynamic)
    for shape in [(8, 8, 8), (3, 5, 8), (4, 2, 8)]:
        assert_same(mixed(x := torch.randn(shape)), eager(model)(x))
    assert len(captures()) == count


def test_no_grad_and_inference_mode_share_a_graph(captures):
    model = mlp().eval()
    mixed = amp_fx.transform(model, "cpu")
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode) * 2:
        with mode():
            x = torch.randn(2, 3, 8).transpose(0, 1)
            result = mixed(x)
            assert_same(result, eager(model)(x))
            assert result.is_inference() == (mode is torch.inference_mode)
    assert len(captures()) == 1


def test_a_model_that_turns_grad_on_has_a_graph_for_inference_mode():
    model, x = Model(torch.enable_grad()(lambda m, x: m.net(x)), net=mlp()), torch.randn(2, 8)
    mixed = amp_fx.transform(model, "cpu")
    for mode in (torch.no_grad, torch.inference_mode) * 3:
        with mode():
            assert mixed(x).requires_grad == eager(model)(x).requires_grad


def test_a_size_that_has_changed_is_dynamic_in_other_modes_and_when_frozen(captures):
    mixed = amp_fx.transform(mlp().eval(), "cpu")
    for rows in (2, 3):
        mixed(torch.ones(rows, 8))
    captures()
    with torch.no_grad():
        for module in (mixed, amp_fx.freeze(mixed)):
            for rows in (4, 5, 6):
                module(torch.ones(rows, 8))
    assert len(captures()) == 2


def test_decoding_takes_a_graph_for_the_prompt_and_one_for_the_steps(captures):
    mixed = amp_fx.transform(llama(), "cpu", capture=True)
    for shape in [(2, 5), (3, 9)]:
        mixed.generate(torch.randint(3, 90, shape), min_new_tokens=4, max_new_tokens=4)
    assert len(captures()) == 2
    ids = torch.randint(3, 90, (2, 5))
    counts = {python_kernels(lambda: mixed.generate(ids, min_new_tokens=n, max_new_tokens=n)) for n in (2, 8)}  # noqa: B023
    assert len(counts) == 1  # none for a step


@pytest.mark.parametrize("policy", [CPU, CPU.override("fp32", modules="2"), CPU.override("fp32", ops="gelu"), "cuda"])
def test_without_capture_the_bits_are_the_same(policy, captures):
    model, x = mlp(), torch.randn(2, 8)
    twin = copy.deepcopy(model)
    live = transform(model, x, policy=policy, capture=False)
    actual = observed(model, live, (x,))
    assert not captures()
    assert_same(actual, observed(twin, transform(twin, x, policy=policy), (x,)))
    assert (python_kernels(lambda: live(x)) == 0) == (policy in (CPU, CPU.override("fp32", modules="2")))


def test_without_capture_the_other_verbs_capture_when_asked(tmp_path):
    model, x = mlp().eval(), torch.randn(2, 8)
    live = amp_fx.transform(model, "cpu", capture=False)
    expected, frozen = live(x), amp_fx.freeze(live)
    assert amp_fx.explain(live).casts == 5 and "bfloat16" in live.code and frozen[0].weight.dtype == BF16
    assert_same([frozen(x), torch.export.load(amp_fx.export(live, tmp_path / "m.pt2")).module()(x)], [expected] * 2)
    assert_same(copy.deepcopy(live)(x), expected)


def test_without_capture_an_outer_block_of_another_dtype_has_no_effect():
    model, x = mlp(), torch.randn(2, 8)
    with autocast(FP16):
        results = [model(x), amp_fx.transform(model, "cpu", BF16, capture=False)(x), model(x)]
    assert_same(results, [eager(model, FP16)(x), eager(model)(x), eager(model, FP16)(x)])


@pytest.mark.parametrize("other", ["fullgraph", "recompute"])
def test_options_that_need_a_graph(other):
    with pytest.raises(ValueError, match=f"capture=False .* {other}=True"):
        amp_fx.transform(mlp(), "cpu", capture=False, **{other: True})


@pytest.mark.parametrize("prepare", [lambda mixed: mixed, amp_fx.freeze])
@torch.no_grad()
def test_warm_up_and_then_never_capture(prepare, captures):
    model, policy = mlp().eval(), CPU.override("fp32", ops="gelu")
    mixed = prepare(transform(model, torch.ones(2, 8), policy=policy))
    live = amp_fx.transform(model, "cpu", policy=policy, capture=False)
    captures()
    with torch.compiler.set_stance("eager_on_recompile"):
        for shape in [(2, 8), (5, 8), (2, 3, 8), (2, 8)]:
            assert_same(mixed(x := torch.randn(shape)), live(x))
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        mixed(torch.ones(7, 8))
    assert not captures()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "stance",
    [{"stance": "eager_then_compile"}, {"stance": "aot_eager_then_compile"}, {"force_backend": "eager"}],
    ids=str,
)
def test_a_stance_that_replaces_backends_leaves_the_policy(stance, compiled):
    model, policy = mlp(), CPU.override("fp32", ops="gelu")
    mixed, live = (amp_fx.transform(model, "cpu", policy=policy, capture=each) for each in (True, False))
    call = torch.compile(mixed, backend="eager") if compiled else mixed
    with torch.compiler.set_stance(**stance):
        for rows in (2, 2, 3, 4):
            assert_same(call(x := torch.randn(rows, 8)), live(x))
    assert 0 < len(amp_fx.explain(mixed)) <= 6


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].register_forward_hook(lambda _, args, output: output * 2),
        lambda model: model.double(),
        lambda model: model.append(nn.Tanh()),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_a_cached_graph_checks_every_guard(change, grad, entries):
    model, x = mlp(), torch.randn(2, 8)
    mixed = amp_fx.transform(model, "cpu", enabled=None)
    with torch.set_grad_enabled(grad):
        for _ in range(4):
            assert eager(mixed)(x).dtype == BF16
        assert len(entries) == 1
        assert (eager(mixed, FP16)(x).dtype, mixed(x).dtype, eager(mixed)(x).dtype) == (FP16, FP32, BF16)
        change(model)
        x = x.to(model[0].weight.dtype)
        assert_same(eager(mixed)(x), eager(model)(x))


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Embedding(4, 8))

    def forward(self, x, row):
        return self.step[1](self.step[0](x)) + self.step[2](row)

    def generate(self, x, between):
        outputs, row = [], torch.tensor(1)
        for step in range(8):
            with (step == 5 and between(self, row)) or contextlib.nullcontext():
                try:
                    outputs.append(x := self(x, row))
                except IndexError:
                    outputs.append(torch.zeros(()))
        return outputs


def doing(change):
    def between(model, row):
        change(model, row)

    return between


BETWEEN_STEPS = {
    "a hook": doing(lambda model, _: model.step[0].register_forward_hook(lambda _, args, output: output * 2)),
    "another layer": doing(lambda model, _: model.step.__setitem__(1, nn.Tanh())),
    "an attribute": doing(lambda model, _: setattr(model.step[1], "approximate", "tanh")),
    "a kernel that raises": doing(lambda _, row: row.fill_(9)),
    "no autocast": lambda *_: torch.autocast("cpu", enabled=False),
    "another grad mode": lambda *_: torch.set_grad_enabled(not torch.is_grad_enabled()),
}


@pytest.mark.parametrize("between", BETWEEN_STEPS.values(), ids=BETWEEN_STEPS)
@pytest.mark.parametrize("grad", [False, True])
def test_each_step_of_a_method_checks_every_guard(between, grad):
    model, x = Stepping(), torch.randn(2, 8)
    with torch.set_grad_enabled(grad):
        actual = amp_fx.transform(copy.deepcopy(model), "cpu", capture=True).generate(x, between)
        expected = eager(model.generate)(x, between)
    assert_same(actual, expected)
    assert [each.requires_grad for each in actual] == [each.requires_grad for each in expected]
    assert not torch.equal(expected[0], model(x, torch.tensor(1)))


@torch.no_grad()
def test_calls_that_have_a_graph_never_enter_dynamo_until_a_reset(entries, captures):
    mixed, row = amp_fx.transform(Stepping(), "cpu", capture=True, dynamic=False), torch.tensor(1)

    def calls():
        entries.clear(), captures()
        for rows in (2, 3, 2):
            mixed.generate(torch.randn(rows, 8), lambda *_: None), mixed(torch.randn(rows, 8), row)
        return len(entries), len(captures())

    first = calls()
    assert first[0] == first[1] > 0 and calls() == (0, 0)
    torch.compiler.reset()
    assert calls() == first


def test_frozen_constants_keep_their_addresses():
    model = Model(lambda m, x: x @ (m.fc.weight * 2) + m.fc(x) + m.fc.weight.sum(), fc=nn.Linear(8, 8)).eval()
    x, inputs = torch.randn(2, 8), []
    frozen = amp_fx.freeze(transform(model, x))

    def backend(graph, _):
        return lambda *given: inputs.append([each for each in given if each is not x]) or graph(*given)

    frozen.compile(backend=backend)
    with torch.no_grad():
        frozen(x)
        recorded = [each.clone() for each in inputs[0]]
        nn.init.normal_(model.fc.weight)
        frozen.to("cpu").load_state_dict(model.state_dict())
        assert not all(map(torch.equal, recorded, inputs[0]))  # with no call, as in the replay of a CUDA graph
        assert_same(frozen(x), eager(model)(x))
    assert [each.data_ptr() for each in inputs[0]] == [each.data_ptr() for each in inputs[1]]


@torch.no_grad()
def test_frozen_weights_are_static_inputs():
    counts, x = [], torch.randn(2, 8)

    def compiler(graph, inputs):
        counts.append(len(inputs) - len(torch._guards.TracingContext.get().fw_metadata.static_input_indices))
        return graph

    torch.compile(amp_fx.freeze(transform(mlp().eval(), x)), backend=aot_autograd(fw_compiler=compiler))(x)
    assert counts == [1]


def test_a_device_with_no_autocast_can_be_called_again_and_again():
    model, x = torch.nn.Linear(4, 4, device="meta"), torch.randn(2, 4, device="meta")
    plain = amp_fx.transform(model, "meta", torch.bfloat16, enabled=False)
    assert [plain(x).dtype for _ in range(4)] == [torch.float32] * 4


def test_a_registry_of_classes_is_guarded_by_the_answer_alone(captures):
    registry, x = {nn.Linear}, torch.randn(2, 8)
    model = Model(lambda m, x: m.fc(x) * (2 if type(m.fc) in registry else 3), fc=nn.Linear(8, 8))
    mixed = amp_fx.transform(model, "cpu", fullgraph=True)
    for change, count in [(lambda: None, 1), (lambda: registry.add(nn.ReLU), 0), (registry.clear, 1)]:
        change()
        assert_same([mixed(x), mixed(x)], [eager(model)(x)] * 2)
        assert len(captures()) == count


def test_a_registry_that_the_call_adds_to():
    def forward(m, x):
        known = type(m.fc) in registry
        registry.add(type(m.fc))
        return m.fc(x) * (1 + known + 2 * (type(m.fc) in registry))

    registry, x, model = set(), torch.randn(2, 8), Model(forward, fc=nn.Linear(8, 8))
    expected = [eager(model)(x) for _ in range(3)]
    registry.clear()
    mixed = amp_fx.transform(model, "cpu")
    assert_same([mixed(x) for _ in range(3)], expected)


@pytest.mark.parametrize("start", [amp_fx.transform, amp_fx.apply])
@pytest.mark.parametrize("policy", [CPU, CPU.override("fp32", modules="2")])
@torch.no_grad()
def test_without_capture_later_calls_follow_writes_and_leave_the_thread_as_it_was(start, policy):
    model, x = mlp(), torch.randn(2, 8)
    twin = copy.deepcopy(model)
    live, before = start(model, "cpu", FP16, policy=policy, capture=False, keep_io_types=False), State.current()
    graphed = amp_fx.transform(twin, "cpu", FP16, policy=policy)
    for around in (contextlib.nullcontext(),) * 3 + (autocast(BF16), torch.inference_mode(), contextlib.nullcontext()):
        for each in (model, twin):
            each[0].weight.mul_(1.5)
        with around:
            assert_same(live(x), graphed(x))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        live(torch.randn(2, 7))
    assert (State.current(), nesting()) == (before, 0)


def test_without_capture_each_call_of_a_generator_runs_under_the_policy():
    model, x = Model(lambda m, x: (m.fc(x) for _ in range(2)), fc=nn.Linear(8, 8)), torch.randn(2, 8)
    live = amp_fx.transform(model, "cpu", capture=False)
    assert {each.dtype for _ in range(3) for each in live(x)} == {BF16}


def test_threads_share_a_compact_module_that_has_no_graph():
    model = Model(lambda m, x: m.fc(x) + m.table.weight.sum(), fc=nn.Linear(8, 8), table=nn.Embedding(9, 8)).eval()
    frozen = amp_fx.freeze(transform(model, x := torch.randn(2, 8), capture=False), compact=True)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(torch.no_grad()(frozen), [x] * 400)), [frozen(x)] * 400)


def test_a_compact_module_shows_other_threads_its_stored_weights():
    def forward(m, x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.extend(pool.map(lambda each: {tensor.dtype for tensor in each()}, readers))
        return m.table(x)

    seen, readers, ids = [], [], torch.tensor([1])
    model = Model(forward, table=nn.Embedding(9, 8)).eval()
    frozen = amp_fx.freeze(amp_fx.transform(model, "cpu", capture=False), compact=True)
    readers += frozen.parameters, lambda: frozen.state_dict().values()
    assert frozen(ids).dtype == FP32 and seen == [{BF16}] * 2


def test_without_capture_a_checkpoint_follows_the_policy_where_the_model_turns_grad_on():
    model = Model(torch.enable_grad()(lambda m, x: checkpoint(m.net, x, use_reentrant=False)), net=mlp())
    x, policy, gradients = torch.randn(2, 8), CPU.override("fp32", modules="net.2"), []
    live = amp_fx.transform(model, "cpu", policy=policy, capture=False)
    for grad in (True, False, False):
        with torch.set_grad_enabled(grad):
            result = live(x)
        gradients.append(torch.autograd.grad(result.sum(), list(model.parameters())))
    assert_same(gradients[1:], gradients[:1] * 2)
