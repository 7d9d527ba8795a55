"""The deliberate differences from eager autocast that docs/limits.md lists."""

import copy

import pytest
import torch
import transformers as hf
from oracle import BF16, FP16, Model, assert_same, eager, events, relative_error, transform, weight
from torch import nn


def test_a_weight_overwritten_between_two_uses_is_cast_again(examples):
    def forward(m, x):
        first = x @ m.w
        with torch.no_grad():
            m.w.mul_(2)
        return first, x @ m.w

    model, x = Model(forward, w=weight(4, 4)), torch.randn(2, 4)
    stale = eager(copy.deepcopy(model))(x)
    first, second = transform(model, x, examples=examples)(x)
    assert_same(stale, (first, first))
    assert_same(second, first * 2)


def test_calls_do_not_share_weight_casts():
    model, batches = nn.Linear(32, 32), torch.randn(6, 4, 32)

    def gradient(call):
        return torch.autograd.grad(sum(call(x).sum() for x in batches), model.weight)[0]

    ours = gradient(transform(model, batches[0]))
    assert_same(ours, gradient(eager(model)))
    with torch.autocast("cpu"):
        assert not torch.equal(ours, gradient(model))


def test_one_weight_in_two_low_dtypes(examples):
    def forward(m, x):
        first = x @ m.w
        with torch.autocast("cpu", FP16):
            return first, x @ m.w

    model, x = Model(forward, w=weight(4, 4)), torch.randn(2, 4)
    assert_same(transform(model, x, examples=examples)(x), [x.to(low) @ model.w.to(low) for low in (BF16, FP16)])


def test_the_fused_encoder_path_is_never_taken(examples):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        mixed = transform(model, x, examples=examples)
        assert_same(mixed(x), eager(model)(x))
        fused = [any("encoder_layer_fwd" in e.name for e in events(lambda f=f: f(x))) for f in (model, mixed)]
    assert fused == [True, False]


@pytest.mark.filterwarnings("ignore")
def test_a_library_that_detects_tracing_gives_equal_outputs_and_close_gradients():
    sizes = dict(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, intermediate_size=64
    )
    model, ids = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, **sizes)), torch.randint(99, (2, 8))
    inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    ours, theirs = transform(model, kwargs=inputs)(**inputs), eager(model)(**inputs)
    assert_same(ours.logits, theirs.logits)
    gradients = [torch.autograd.grad(each.loss, model.model.embed_tokens.weight)[0] for each in (ours, theirs)]
    assert relative_error(*gradients) < 2e-2
