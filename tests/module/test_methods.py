"""`generate`, and the model's other methods."""

import asyncio
import functools

import pytest
import torch
import transformers as hf
from oracle import BF16, Model, assert_same, autocast_hits, eager, events
from torch import nn

import amp_fx

OPTIONS = dict(max_new_tokens=4, min_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)


def decoder():
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=48)
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, pad_token_id=0, **sizes)).eval()


def encoder_decoder():
    sizes = dict(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes)).eval()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("build", [decoder, encoder_decoder])
@pytest.mark.parametrize("capture", [None, True])
def test_generate_with_a_cache(build, frozen, capture):
    model = build()
    mixed = amp_fx.transform(model, "cpu", capture=capture)
    mixed = amp_fx.freeze(mixed) if frozen else mixed
    for length in (3, 5):
        ids = torch.randint(3, 90, (1, length))
        assert_same(mixed.generate(ids, **OPTIONS).logits, eager(model.generate)(ids, **OPTIONS).logits)
    assert (autocast_hits(lambda: mixed.generate(ids, **OPTIONS)) == 0) == bool(capture)
    copied = [e for e in events(lambda: mixed.generate(ids, **OPTIONS)) if e.name == "aten::copy_"]
    casts_of_one_kind = sum(e.input_shapes[0] == [32, 48] for e in copied)
    assert casts_of_one_kind == (0 if frozen else sum(p.shape == (32, 48) for p in model.parameters()))
    assert {p.dtype for p in mixed.parameters() if p.shape == (32, 48)} == {BF16 if frozen else torch.float32}
    assert mixed.config.vocab_size == 99 and vars(model).keys() == vars(build()).keys()


class Towers(Model):
    def features(self, x):
        return self.fc(self.fc(x)) @ self.fc.weight

    def stream(self, x):
        for _ in range(2):
            x = self.fc(x)
            yield x

    def reset(self):
        return self


def test_other_methods_run_in_mixed_precision_and_train():
    model, x = Towers(lambda m, x: m.fc(x), fc=nn.Linear(16, 16)), torch.randn(5, 16)
    mixed = amp_fx.transform(model, "cpu")
    results = mixed.features(x), eager(model.features)(x)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(each.sum(), model.fc.weight) for each in results))
    assert [(each.dtype, torch.is_autocast_enabled("cpu")) for each in mixed.stream(x)] == [(BF16, False)] * 2
    assert mixed.reset() is mixed


def test_a_weight_that_changes_between_generations_is_cast_again():
    model, x = Towers(lambda m, x: m.fc(x), fc=nn.Linear(4, 4)), torch.randn(5, 4)
    mixed = amp_fx.transform(model, "cpu")
    with torch.no_grad():
        mixed.features(x)
        model.fc.weight.data.mul_(2)
        assert_same(mixed.features(x), eager(model.features)(x))


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.patched = functools.partial(self.scaled, scale=3)

    @staticmethod
    def static(x):
        return x @ x

    @classmethod
    def of_class(cls, x):
        return x @ x

    def scaled(self, x, scale):
        return x @ x * scale

    doubled = functools.partialmethod(scaled, scale=2)

    def conversation(self):
        x = yield
        yield x @ x

    async def later(self, x):
        await asyncio.sleep(0)
        return x @ x

    async def stream(self, x):
        for _ in range(2):
            yield await self.later(x)


def test_every_kind_of_method_runs_in_mixed_precision():
    mixed, x = amp_fx.transform(Assorted(), "cpu"), torch.randn(4, 4)

    async def collect():
        return [await mixed.later(x)] + [each async for each in mixed.stream(x)]

    next(conversation := mixed.conversation())
    results = [mixed.static(x), mixed.of_class(x), mixed.doubled(x), mixed.patched(x), conversation.send(x)]
    assert [each.dtype for each in results + asyncio.run(collect())] == [BF16] * 8
