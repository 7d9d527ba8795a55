"""Ordinary objects, and ordinary things done to a module while a call runs."""

import asyncio
import copy
import gc
import io
import threading
import weakref

import pytest
import torch
import transformers as hf
from diffusers.models.unets.unet_2d import UNet2DOutput
from oracle import BF16, FP32, Model, assert_same, eager, mlp, run_python, transform
from torch import nn

import amp_fx

X = torch.ones(2, 8)
FIRST_IN_FP32 = amp_fx.Policy.load("cpu").override("fp32", modules="net.0")
GLOBAL_MODEL = mlp().eval()


def pickled(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x).to(self.net[0].weight.dtype)

    def run(self, function):
        return function(self)

    def stream(self, x):
        with torch.autocast("cpu", enabled=False):
            yield self.net(x).dtype
            yield self.net(x).dtype
        yield self.net(x).dtype

    async def later(self, x):
        with torch.autocast("cpu", enabled=False):
            await asyncio.sleep(0)
            return self.net(x).dtype


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_made_during_a_call_has_its_own_weights(duplicate):
    model = Net()
    twin, expected = amp_fx.transform(model, "cpu", policy=FIRST_IN_FP32).run(duplicate), model(X)
    nn.init.zeros_(model.net[0].weight)
    assert_same(twin(X), expected)


def test_a_frozen_module_survives_other_threads_and_idle_conversions():
    mixed = transform(Net().eval(), X)
    frozen, inside, leave = amp_fx.freeze(mixed), threading.Event(), threading.Event()
    thread = threading.Thread(target=frozen.run, args=(lambda _: (inside.set(), leave.wait(30)),))
    thread.start()
    inside.wait(60)
    x = X.clone().requires_grad_()
    during = frozen.to("cpu")(x)
    leave.set()
    thread.join()
    assert_same([during, frozen(x), frozen.cpu()(X)], [mixed(X)] * 3)
    assert frozen.state_dict()["net.0.weight"].dtype == BF16


def test_a_region_holds_across_yield_and_await_and_not_for_the_caller():
    mixed = amp_fx.transform(Net(), "cpu")
    seen = [(dtype, torch.is_autocast_enabled("cpu")) for dtype in mixed.stream(X)]
    assert seen == [(FP32, False), (FP32, False), (BF16, False)]
    assert asyncio.run(mixed.later(X)) == FP32


def test_an_override_holds_for_each_step_of_a_generator():
    policy = amp_fx.Policy.load("cpu").override("fp32", modules=Net)
    assert list(amp_fx.transform(Net(), "cpu", policy=policy).stream(X)) == [FP32] * 3


def test_the_output_classes_of_diffusers():
    model = Model(lambda m, x: UNet2DOutput(m.net(x)), net=mlp()).eval()
    assert_same(amp_fx.freeze(transform(model, X))(X), eager(model)(X))
    assert transform(model, X, keep_io_types=True)(X).sample.dtype == FP32
    assert not amp_fx.compare(model, transform(model, X), [X]).first_non_finite


class Packed(nn.Parameter):
    def __new__(cls, data, scale):
        made = super().__new__(cls, data, False)
        made.scale = scale
        return made


def test_a_parameter_keeps_its_class_and_attributes():
    model = Model(lambda m, x: x @ (m.w * m.w.scale), w=Packed(torch.ones(8, 8, dtype=torch.uint8), torch.tensor(0.5)))
    mixed = transform(model.eval(), X)
    frozen, expected = amp_fx.freeze(mixed), eager(model)(X)
    assert amp_fx.compare(model, mixed, [X]).bit_equal and type(frozen.w) is Packed
    model.w.scale.zero_()
    assert_same(frozen(X), expected)


def test_a_module_can_be_sent_to_a_spawned_process():
    run_python("""
        import torch, amp_fx
        x = torch.ones(1, 2)
        mixed = amp_fx.transform(torch.nn.Linear(2, 2).eval(), "cpu", example_inputs=x)
        child = torch.multiprocessing.get_context("spawn").Process(target=amp_fx.freeze(mixed), args=(x,))
        child.start()
        child.join()
        assert child.exitcode == 0
    """)


def test_a_model_that_a_function_closes_over_is_freed():
    def use():
        model = mlp()
        amp_fx.transform(lambda x: model(x), "cpu")(X)
        return weakref.ref(model[0].weight)

    reference = use()
    gc.collect()
    gc.collect()
    assert reference() is None


def test_a_frozen_function_owns_the_models_that_it_names():
    model = nn.Linear(4, 4).eval()
    mixed = transform(lambda x: model(GLOBAL_MODEL(x)), X)
    frozen, expected = amp_fx.freeze(mixed), mixed(X)
    for each in (model, GLOBAL_MODEL[0]):
        nn.init.zeros_(each.weight)
    assert_same([frozen(X), copy.deepcopy(frozen)(X)], [expected] * 2)
    assert {each.dtype for each in frozen.parameters()} == {BF16}


def test_freeze_warns_of_parameters_that_it_cannot_copy():
    models = [mlp().eval()]
    with pytest.warns(UserWarning, match="freeze could not copy"):
        amp_fx.freeze(transform(lambda x: models[0](x), X))


def test_frozen_generation_with_a_static_cache_that_transformers_compiles():
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
    model, ids = (
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, pad_token_id=0, **sizes)).eval(),
        torch.arange(3, 9)[None],
    )
    config = hf.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True  # as on CUDA
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    options |= dict(cache_implementation="static")
    actual = amp_fx.freeze(transform(model, ids)).generate(ids, compile_config=config, **options)
    assert_same(actual.logits, eager(model.generate)(ids, **options).logits)
