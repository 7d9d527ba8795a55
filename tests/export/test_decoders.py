"""Language models at half size, and files that decode with a cache."""

import copy
import inspect

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import BF16, FP16, FP32, Model, assert_same, eager, relative_error, run_python, transform, weight
from torch import nn
from toy_models import SMALL, t5, whisper

import amp_fx

pytestmark = pytest.mark.filterwarnings("ignore")

CACHE = "cache" if "cache" in inspect.signature(hf.LlamaForCausalLM.forward).parameters else "past_key_values"
PROMPT = torch.tensor([[30, 31, 55]])
SIZES = dict(vocab_size=99, num_key_value_heads=2, initializer_range=0.3, **SMALL | {"num_hidden_layers": 1})
CPU = amp_fx.Policy.load("cpu")


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=500, n_embd=32, n_layer=1, n_head=4, n_positions=16)).eval()


def rounded_like(model, frozen):
    rounded = copy.deepcopy(model)
    rounded.load_state_dict(frozen.state_dict())
    return rounded


@pytest.mark.parametrize("options", [{}, {"capture": False}, {"examples": False}], ids=str)
@torch.no_grad()
def test_compact_equals_autocast_on_the_rounded_model(options, tmp_path):
    model = gpt2()
    frozen = amp_fx.freeze(transform(model, PROMPT, **options), compact=True)
    assert {each.dtype for each in frozen.parameters() if each.dim() > 1} == {BF16}
    assert frozen.lm_head.weight is frozen.transformer.wte.weight and model.lm_head.weight.dtype == FP32
    rounded, given = rounded_like(model, frozen), dict(output_hidden_states=True, use_cache=False)
    torch.save(frozen, tmp_path / "frozen.pt")
    for each in (frozen, torch.load(tmp_path / "frozen.pt", weights_only=False)):
        assert_same(each(PROMPT, **given), eager(rounded)(PROMPT, **given))
    assert_same(frozen.generate(PROMPT, max_new_tokens=2), eager(rounded.generate)(PROMPT, max_new_tokens=2))
    frozen.save_pretrained(tmp_path)
    assert_same(hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=FP32).state_dict(), rounded.state_dict())


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.table[: len(x)] + x @ m.table.t() @ m.table,
        lambda m, x: (F.embedding(x.argmax(1), m.table), x @ m.table),
        lambda m, x: (m.table.exp().sum(0) + m.table[:, ::2].sum(), x @ (m.table * 2)),
        lambda m, x: x @ m.table if x.sum() > 1e9 else x @ m.table + F.embedding(x.argmax(1), m.table),
    ],
)
@torch.no_grad()
def test_a_compact_weight_is_widened_where_fp32_reads_it(body):
    model, x = Model(body, table=weight(8, 8)).eval(), torch.randn(3, 8)
    frozen = amp_fx.freeze(amp_fx.freeze(transform(model, x)), compact=True)
    expected = eager(rounded_like(model, frozen))(x)
    assert frozen.table.dtype == BF16
    assert_same(frozen(x), expected)
    if not any(row.rule == "opaque" for row in amp_fx.explain(frozen)):
        assert_same(amp_fx.to_graph(frozen)(x), expected)
        assert_same(torch.fx.Interpreter(frozen).run(x), expected)


def test_only_what_is_looked_up_is_widened():
    frozen = amp_fx.freeze(
        transform(nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 8)).eval(), PROMPT % 8), compact=True
    )
    values = [node.meta["val"] for node in amp_fx.to_graph(frozen).graph.nodes]
    assert {each.dtype for each in values if isinstance(each, torch.Tensor) and each.shape[:1] == (500,)} == {BF16}


def test_weights_that_stay_in_fp32(recwarn):
    model = nn.Sequential(nn.Embedding(99, 8, max_norm=1.0), *(nn.Linear(8, 8) for _ in range(4))).eval()
    model[3].weight.data *= 1e6
    policy = CPU.override("fp32", modules="1").override("fp32", modules="2", ops="linear")
    frozen = amp_fx.freeze(transform(model, PROMPT, dtype=FP16, policy=policy), compact=True)
    assert [each.weight.dtype for each in frozen] == [FP32, FP32, FP32, FP32, FP16]
    assert [str(each.message)[:36] for each in recwarn if "compact" in str(each.message)] == [
        "compact=True keeps '3.weight' in ful"
    ]


def decoder(build):
    """A model, the name of its tokens, and its other arguments."""
    if build in (t5, whisper):
        model, inputs = build()
        source = {name: each[:1] for name, each in inputs.items() if name in ("input_ids", "input_features")}
        with torch.no_grad():
            encoded = (model.eval().get_encoder()(**source)[0],)
        return model, "decoder_input_ids", {"encoder_outputs": encoded}
    return build().eval(), "input_ids", {}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def mistral():
    return hf.MistralForCausalLM(hf.MistralConfig(sliding_window=4, **SIZES))


def decoded(step, cache, name):
    """The logits of the prompt and of four steps, on fixed tokens."""
    found, seen = [], 0
    for tokens in (PROMPT, *torch.arange(4, 8).view(4, 1, 1)):
        seen += tokens.shape[1]
        mask = {name.replace("input_ids", "attention_mask"): torch.ones(1, seen, dtype=torch.long)}
        logits, cache = step({name: tokens, **mask}, cache)
        found.append(logits)
    return found


@pytest.mark.parametrize(
    ("build", "suffix"),
    [(llama, "pt2"), (mistral, "pt2"), (whisper, "pt2"), (gpt2, "onnx")]
    + [
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [(llama, "onnx"), (t5, "onnx"), (t5, "pt2"), (whisper, "onnx"), (gpt2, "pt2")]
    ],
)
@torch.no_grad()
def test_one_file_serves_the_prompt_and_every_step(build, suffix, tmp_path):
    model, name, more = decoder(build)

    def stepping(call):
        return lambda given, cache: (lambda result: (result["logits"], result[CACHE]))(
            call(**given, **more, **{CACHE: cache})
        )

    cache = eager(model, FP16)(**{name: PROMPT}, **more)[CACHE]
    layers = getattr(cache, "self_attention_cache", cache).layers
    empty = tuple((each.keys[:, :, :0], each.values[:, :, :0]) for each in layers)
    example = {name: PROMPT[:, :1], name.replace("input_ids", "attention_mask"): torch.ones(1, 4, dtype=torch.long)}
    frozen = amp_fx.freeze(amp_fx.transform(model, "cpu", FP16))
    path = amp_fx.export(frozen, tmp_path / f"m.{suffix}", example_kwargs=example | more | {CACHE: cache})
    assert layers[0].keys.shape[2] == 3
    expected = decoded(stepping(eager(model, FP16)), None, name)
    if suffix == "pt2":
        actual = decoded(stepping(torch.export.load(path).module()), empty, name)
        exact = slice(2 if build is mistral else None)  # past the window, the masked keys are in the sums too
        assert_same(actual[exact], expected[exact])
    else:
        session = onnxruntime.InferenceSession(path)
        names = [f"{layer}.{kind}" for layer in range(len(layers)) for kind in ("key", "value")]
        inputs = {each.name: each.shape for each in session.get_inputs()}
        assert (
            inputs[name] == ["batch_size", "sequence_length"]
            and inputs["past_key_values.0.key"][2] == "past_sequence_length"
        )

        def step(given, cache):
            feed = {key: each.numpy() for key, each in (given | {f"{k}_0": v[0] for k, v in more.items()}).items()}
            feed |= {f"past_key_values.{key}": each for key, each in zip(names, cache, strict=True)}
            logits, *cache = session.run(["logits", *(f"present.{key}" for key in names)], feed)
            return torch.from_numpy(logits), cache

        actual = decoded(step, [each.numpy() for pair in empty for each in pair], name)
    assert max(map(relative_error, actual, expected)) < 5e-3


class PassesOn(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids, **kwargs):
        return self.decoder(input_ids, **kwargs)


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
@torch.no_grad()
def test_a_cache_that_goes_through_kwargs(suffix, tmp_path):
    """As under a name that transformers has deprecated."""
    model, token = PassesOn(llama()).eval(), PROMPT[:, :1]
    cache = eager(model, FP16)(PROMPT)[CACHE]
    example, pair = {"input_ids": PROMPT, CACHE: cache}, (cache.layers[0].keys, cache.layers[0].values)
    path = amp_fx.export(amp_fx.transform(model, "cpu", FP16), tmp_path / f"m.{suffix}", example_kwargs=example)
    expected = eager(model, FP16)(token, **{CACHE: cache}).logits
    if suffix == "pt2":
        assert_same(torch.export.load(path).module()(input_ids=token, **{CACHE: (pair,)})["logits"], expected)
    else:
        session = onnxruntime.InferenceSession(path)
        feed = {each.name: value.numpy() for each, value in zip(session.get_inputs(), (token, *pair), strict=True)}
        assert relative_error(torch.from_numpy(session.run(["logits"], feed)[0]), expected) < 5e-3


@torch.no_grad()
def test_an_empty_cache_is_an_example_too():
    model = gpt2()
    given = dict(input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT))
    graph = amp_fx.to_graph(amp_fx.transform(model, "cpu"), example_kwargs=given | {CACHE: hf.DynamicCache()})
    empty = ((torch.zeros(1, 4, 0, 8, dtype=BF16),) * 2,)
    assert_same(graph(**given, **{CACHE: empty})["logits"], eager(model)(**given).logits)


def test_a_static_cache_is_refused_by_name(tmp_path):
    model = llama().eval()
    example = {"input_ids": PROMPT, CACHE: hf.StaticCache(model.config, max_cache_len=8)}
    with pytest.raises(amp_fx.AmpFxError, match="StaticLayer.*DynamicCache"):
        amp_fx.export(amp_fx.transform(model, "cpu"), tmp_path / "m.pt2", example_kwargs=example)


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai/whisper-tiny"])
@torch.no_grad()
def test_pretrained_models_ship_at_half_size(name, tmp_path):
    if "whisper" in name:
        model, key = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=FP32), "decoder_input_ids"
        tone = torch.sin(torch.arange(16000) * 0.1).numpy()
        more = dict(hf.AutoFeatureExtractor.from_pretrained(name)(tone, sampling_rate=16000, return_tensors="pt"))
        prompt = torch.tensor([[50258, 50259, 50359, 50363]])
    else:
        model, key, more = hf.AutoModelForCausalLM.from_pretrained(name), "input_ids", {}
        prompt = hf.AutoTokenizer.from_pretrained(name)("The capital of Portugal is", return_tensors="pt").input_ids
    frozen = amp_fx.freeze(amp_fx.transform(model, "cpu", FP16, example_kwargs={key: prompt, **more}), compact=True)
    loop = f"""
def tokens(call, new, more, cache):
    found = []
    for _ in range(6):
        result = call(**{{{key!r}: new}}, **more, {CACHE}=cache)
        new, cache = result["logits"][:, -1:].argmax(-1), result[{CACHE!r}]
        found.append(new.item())
    return found
"""
    exec(loop, scope := {})
    cache = frozen(**{key: prompt}, **more)[CACHE]
    empty = tuple(
        (each.keys[:, :, :0], each.values[:, :, :0]) for each in getattr(cache, "self_attention_cache", cache).layers
    )
    paths = [
        amp_fx.export(frozen, tmp_path / each, example_kwargs={key: prompt, **more, CACHE: cache})
        for each in ("m.pt2", "m.onnx")
    ]
    torch.save((prompt, more, empty), tmp_path / "given.pt")
    script = "import sys, torch\nsys.modules['amp_fx'] = sys.modules['transformers'] = None\n" + loop
    script += "print(tokens(torch.export.load('m.pt2').module(), *torch.load('given.pt')))"
    assert run_python(script, cwd=tmp_path).strip() == str(scope["tokens"](frozen, prompt, more, None))
    session = onnxruntime.InferenceSession(paths[1])
    feed = [prompt, *more.values(), *(each for pair in empty for each in pair)]
    (logits,) = session.run(
        ["logits"], {i.name: each.numpy() for i, each in zip(session.get_inputs(), feed, strict=True)}
    )
    error = relative_error(torch.from_numpy(logits), model(**{key: prompt}, **more).logits)
    sizes = [each.stat().st_size / sum(p.nbytes for p in model.parameters()) for each in paths]
    print(f"{name}: ONNX error {error:.1e}, sizes {sizes[0]:.3f} and {sizes[1]:.3f}")
    assert max(sizes) <= 0.53 and error < 5e-3 and onnx.load(paths[1]).graph.output[0].name == "logits"
    frozen.to_folder(tmp_path / "folder")
    assert "def forward" in str(frozen)
