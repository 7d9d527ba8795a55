"""Size against error for SmolLM2 with layers in float8: python benchmarks/float8.py. It downloads the model.

Each policy is searched on eight prompts, and its compact frozen module is measured on six others.
"""

import random
import time
import warnings

import torch
import transformers as hf
from tabulate import tabulate
from torch import nn

import amp_fx

NAME, FP8, BUDGETS = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.float8_e4m3fn, (0.02, 0.04, 0.06)
CALIBRATION = [
    "A heron stood in the shallows until the light was gone.",
    "How many days are there in a leap year?",
    "def median(values): return sorted(values)[len(values) // 2]",
    "The council will repair the bridge in spring, once the river has fallen.",
    "Translate into French: the train leaves at nine.",
    "Name two metals that conduct heat well.",
    "She closed the shop early, and walked home through the snow.",
    "Interest rates were left unchanged for a fourth month.",
]
UNSEEN = [
    "Why does bread rise in the oven?",
    "The match was abandoned after an hour of heavy rain.",
    "Write a short note to thank a neighbour.",
    "for line in open(path): print(line.strip())",
    "Most of the museum's maps were drawn before 1800.",
    "What is the sum of 17 and 26?",
]


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    tokenizer, model = hf.AutoTokenizer.from_pretrained(NAME), hf.AutoModelForCausalLM.from_pretrained(NAME).float()
    seen, unseen = (
        [dict(tokenizer(text, return_tensors="pt"), use_cache=False) for text in texts]
        for texts in (CALIBRATION, UNSEEN)
    )
    with torch.no_grad():
        expected = torch.cat([model(**batch).logits[0] for batch in unseen])
    # The last layer is tied to the embedding, so float8 would not make it smaller.
    layers = {
        path: module.weight.numel()
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and path != "lm_head"
    }

    def measured(policy: amp_fx.Policy) -> tuple[float, float]:
        mixed = amp_fx.transform(model, "cpu", torch.float16, policy=policy, capture=False)
        with torch.no_grad():
            mixed(**unseen[0])
            frozen = amp_fx.freeze(mixed, compact=True)
            found = torch.cat([frozen(**batch).logits[0] for batch in unseen])
        size = sum(tensor.nbytes for tensor in (*frozen.parameters(), *frozen.buffers()))
        return size / 1e6, float((found.float() - expected).norm() / expected.norm())

    plain = amp_fx.tune(model, seen, "cpu", torch.float16, policy="cuda")
    mended = {path for override in plain.overrides for path in override.paths}
    free = [path for path in layers if path not in mended]
    rows = [("16 bits", *(whole := measured(plain)))]
    for budget in BUDGETS:
        start = time.perf_counter()
        policy = amp_fx.tune(model, seen, "cpu", torch.float16, policy="cuda", dtypes=[FP8], rtol=budget)
        seconds, (size, error) = time.perf_counter() - start, measured(policy)
        picked, saved = [], 0
        for path in random.Random(0).sample(free, len(free)):
            if saved + layers[path] <= (whole[0] - size) * 1.01e6:
                picked, saved = [*picked, path], saved + layers[path]
        at_random = measured(plain.override("lower", modules=picked, dtype=FP8))
        rows.append((f"rtol={budget}", size, error, seconds, *at_random))
        print(rows[-1], flush=True)
    rows.append(("all in float8", *measured(plain.override("lower", modules=free, dtype=FP8))))
    print(tabulate(rows, ("", "MB", "error", "search, s", "random: MB", "random: error"), "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
