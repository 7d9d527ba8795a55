"""The first answer and the steady speed of pretrained distilgpt2: python benchmarks/generation.py [--device cuda].

It needs transformers, and downloads the model.
"""

import argparse
import copy
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers as hf
from tabulate import tabulate

import amp_fx

NAME = "distilbert/distilgpt2"
PROMPT = "Mixed precision keeps most of a model in sixteen bits, because"
WAYS: dict[str, Callable[[Any, str, torch.dtype], Callable[..., object]]] = {
    "autocast": lambda model, device, dtype: torch.autocast(device, dtype)(model.generate),
    "model.to(dtype)": lambda model, _, dtype: model.to(dtype).generate,
    "apply": lambda model, device, dtype: amp_fx.apply(model, device, dtype).generate,
    "freeze": lambda model, device, dtype: amp_fx.freeze(amp_fx.transform(model, device, dtype)).generate,
    "apply, capture=True": lambda model, device, dtype: amp_fx.apply(model, device, dtype, capture=True).generate,
}


def load(device: str) -> tuple[Any, dict[str, object]]:
    """The model, and the arguments of one answer."""
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    prompt = hf.AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").to(device)
    model = hf.AutoModelForCausalLM.from_pretrained(NAME).to(device)
    return model, {**prompt, "min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}


def seconds(generate: Callable[..., Any], arguments: dict[str, object]) -> float:
    """Until the tokens have reached the CPU."""
    start = time.perf_counter()
    generate(**arguments).cpu()
    return time.perf_counter() - start


def first_answer(way: str, device: str, dtype: torch.dtype) -> tuple[float, float]:
    """The seconds to set this way up, and those of its first answer. It needs a process of its own."""
    model, arguments = load(device)
    start = time.perf_counter()
    generate = WAYS[way](model, device, dtype)
    return time.perf_counter() - start, seconds(generate, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device, dtype = options.device, getattr(torch, options.dtype)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        first = {way: fresh.submit(first_answer, way, device, dtype).result() for way in WAYS}
    model, arguments = load(device)
    calls = {way: set_up(copy.deepcopy(model), device, dtype) for way, set_up in WAYS.items()}
    rounds = [{way: seconds(call, arguments) for way, call in calls.items()} for _ in range(1 + options.rounds)][1:]
    steady = {way: statistics.median(times[way] for times in rounds) for way in WAYS}
    lines = [
        (way, setup, answer, answer / first["autocast"][1], steady[way], steady["autocast"] / steady[way])
        for way, (setup, answer) in first.items()
    ]
    print(f"torch {torch.__version__}, {dtype}, {device}. Ratios are to autocast.")
    print(
        tabulate(
            lines,
            ("", "set-up, s", "first answer, s", "times as long", "steady, s", "speed-up"),
            "github",
            floatfmt=".2f",
        )
    )


if __name__ == "__main__":
    main()
