"""Real weights, from huggingface.co."""

import time

import pytest
import torch
import transformers as hf
from oracle import FP16, assert_same, autocast_hits, eager, relative_error, run_python

import amp_fx

pytestmark = pytest.mark.pretrained

CALIBRATION = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("summarize: The committee met on Tuesday and agreed to postpone the vote until spring.", "The vote is postponed."),
    ("What is the capital of Portugal?", "Lisbon"),
    ("Is this review positive or negative? The soup was cold and the waiter was rude.", "negative"),
    ("translate English to French: I would like a cup of tea, please.", "Je voudrais une tasse de thé."),
    ("Answer step by step: a box holds 12 eggs. How many eggs are in 5 boxes?", "5 times 12 is 60."),
    ("Write a sentence about the sea.", "The sea is calm tonight."),
    ("Premise: A dog runs in a park. Hypothesis: An animal is outside. Does the premise entail it?", "yes"),
]
HELD_OUT = [
    ("translate English to German: My train leaves at nine.", "Mein Zug fährt um neun."),
    ("Who wrote Hamlet?", "William Shakespeare"),
    ("summarize: Heavy rain closed three roads, and schools sent their pupils home early.", "Rain closed roads."),
    ("Which is larger, a whale or a mouse?", "a whale"),
    ("Correct the grammar: She go to school every days.", "She goes to school every day."),
    ("translate English to Romanian: The weather is good today.", "Vremea este bună astăzi."),
    ("Name three colours.", "red, green and blue"),
    ("What is 7 plus 15?", "22"),
    ("Give this story a title: A boy finds a map in his grandfather's attic and follows it.", "The Map"),
    ("Is water wet? Answer yes or no.", "yes"),
]


def seq2seq(name):
    tokenizer, model = (hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForSeq2SeqLM.from_pretrained(name).eval())

    def batch(prompt, answer):
        target = tokenizer(answer, return_tensors="pt").input_ids
        start = torch.full((1, 1), model.config.decoder_start_token_id)
        return dict(
            tokenizer(prompt, return_tensors="pt"),
            decoder_input_ids=torch.cat([start, target[:, :-1]], 1),
            use_cache=False,
        )

    return model, [batch(*each) for each in CALIBRATION], [batch(*each) for each in HELD_OUT]


@torch.no_grad()
def test_minilm_is_bit_equal_on_batches_of_other_sizes(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModel.from_pretrained(name)
    first, *others = (
        tokenizer([p for p, _ in part], padding=True, return_tensors="pt")
        for part in (CALIBRATION[:2], HELD_OUT[:3], HELD_OUT)
    )
    mixed = amp_fx.transform(model, "cpu", example_kwargs=first)
    frozen = amp_fx.freeze(mixed)
    for batch in (first, *others):
        assert_same([mixed(**batch), frozen(**batch)], [eager(model)(**batch)] * 2)
    assert autocast_hits(lambda: frozen(**batch)) == 0 < autocast_hits(lambda: eager(model)(**batch))
    cases = [(dict(batch), dict(eager(model)(**batch))) for batch in others]
    torch.save((amp_fx.to_graph(frozen), cases), tmp_path / "graph.pt")
    script = """
        import sys, torch
        sys.modules["amp_fx"] = sys.modules["transformers"] = None
        torch.set_num_threads(1)
        graph, cases = torch.load("graph.pt", weights_only=False)
        for batch, expected in cases:
            torch.testing.assert_close(graph(**batch), expected, rtol=0, atol=0)
    """
    run_python(script, cwd=tmp_path)


@pytest.mark.parametrize(
    ("frozen", "capture"),
    [(True, None), *(pytest.param(frozen, True, marks=pytest.mark.slow) for frozen in (False, True))],
)
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", pytest.param("google-t5/t5-small", marks=pytest.mark.slow)])
def test_generation_is_bit_equal(name, frozen, capture):
    model = (hf.AutoModelForCausalLM if "gpt" in name else hf.AutoModelForSeq2SeqLM).from_pretrained(name)
    tokenizer, mixed = hf.AutoTokenizer.from_pretrained(name), amp_fx.transform(model, "cpu", capture=capture)
    mixed = amp_fx.freeze(mixed) if frozen else mixed
    options = dict(
        min_new_tokens=5, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    for prompt, _ in HELD_OUT[:3]:
        inputs = dict(tokenizer(prompt, return_tensors="pt"), **options)
        assert_same(mixed.generate(**inputs).logits, eager(model.generate)(**inputs).logits)
    assert (autocast_hits(lambda: mixed.generate(**inputs)) == 0) == bool(capture)


@pytest.mark.slow  # the Trainer notebook covers this model in every run
@torch.no_grad()
def test_flan_t5_overflows_in_wo_and_an_override_mends_it():
    model, (batch, *_), held_out = seq2seq("google/flan-t5-small")
    found = amp_fx.compare(model, amp_fx.transform(model, "cpu", FP16), [batch, *held_out[:2]])
    first = "encoder.block.6.layer.1.DenseReluDense.wo"
    assert found.bit_equal and found.first_non_finite == first and found.modules[first].peak > 65504
    assert eager(model, FP16)(**batch).logits.isnan().any()
    mixed = amp_fx.transform(model, "cpu", FP16, policy=amp_fx.Policy.load("cpu").override("fp32", modules="*.wo"))
    error = relative_error(mixed(**batch).logits, model(**batch).logits)
    print(f"peak {found.modules[first].peak:.0f}, error with *.wo in fp32 {error:.1e}")
    assert error < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most"), [("google/flan-t5-small", 0.08), ("google-t5/t5-small", 0.05), ("google/flan-t5-base", 0.08)]
)
def test_tune(name, most):
    model, calibration, held_out = seq2seq(name)
    start = time.perf_counter()
    policy = amp_fx.tune(model, calibration, "cpu", FP16)
    seconds, mixed = time.perf_counter() - start, amp_fx.transform(model, "cpu", FP16, policy=policy)
    with torch.no_grad():
        error = max(relative_error(mixed(**batch).logits, model(**batch).logits) for batch in held_out)
    share = amp_fx.explain(mixed).flop_shares.get("float32", 0)
    print(f"{name}: {seconds:.0f} s, {len(policy.overrides)} overrides, {share:.1%} in fp32, error {error:.1e}")
    print(*(f"  {each}: {each.reason}" for each in policy.overrides), sep="\n")
    assert error < 2e-3 and share < most
