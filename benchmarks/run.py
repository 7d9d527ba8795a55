"""Times fp32, autocast, `model.to(dtype)` and amp_fx in turns: python benchmarks/run.py [--device cuda].

It needs transformers and torchvision. The weights are random, so nothing is downloaded.
"""

import argparse
import contextlib
import copy
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
import transformers as hf
from tabulate import tabulate
from torch import nn
from torch.profiler import ProfilerActivity, profile

import amp_fx

BASELINE = "autocast, entered for each call"
HELD_OPEN = "autocast, held open"


@dataclass(frozen=True)
class Work:
    """A model, its input, and what is done with the two."""

    model: nn.Module
    x: torch.Tensor
    kind: str = "inference"  # or "generation", or "training"

    def run(self, model: Any, dtype: torch.dtype | None = None, autocast: Any = None) -> None:
        """One unit of work. `dtype` is that of a model that was converted as a whole."""
        x = self.x.to(dtype) if dtype and self.x.is_floating_point() else self.x
        with autocast or contextlib.nullcontext(), torch.set_grad_enabled(self.kind == "training"):
            if self.kind == "generation":
                model.generate(x, min_new_tokens=16, max_new_tokens=16, do_sample=False)
                return
            result = model(x)[0]
        if self.kind == "training":
            result.float().square().mean().backward()
            model.zero_grad()


def workloads(device: str) -> dict[str, Callable[[], Work]]:
    """Realistic sizes on a GPU, and sizes that finish in minutes on a CPU."""
    big = device == "cuda"
    encoder = (
        {}
        if big
        else {
            "vocab_size": 1000,
            "hidden_size": 256,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "intermediate_size": 1024,
        }
    )
    width, layers, heads, inner, words = (2048, 16, 32, 8192, 32000) if big else (256, 2, 4, 704, 1000)
    decoder = hf.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        pad_token_id=0,
    )
    resnet, side = (torchvision.models.resnet50, 224) if big else (torchvision.models.resnet18, 32)

    def bert(shape: tuple[int, int], kind: str) -> Work:
        return Work(hf.BertModel(hf.BertConfig(**encoder)), torch.randint(3, 900, shape), kind)

    return {
        "encoder": lambda: bert((1, 128 if big else 8), "inference"),
        "encoder-training": lambda: bert((16, 128) if big else (1, 8), "training"),
        "decoder": lambda: Work(hf.LlamaForCausalLM(decoder), torch.randint(3, 900, (1, 8)), "generation"),
        "resnet": lambda: Work(resnet(), torch.randn(1, 3, side, side)),
    }


def contenders(work: Work, device: str, dtype: torch.dtype, compiled: bool) -> dict[str, Callable[[], None]]:
    """Each does one unit of work."""
    model, narrow = work.model, copy.deepcopy(work.model).to(dtype)
    mixed = amp_fx.transform(model, device, dtype, capture=True)
    calls = {
        "fp32": lambda: work.run(model),
        BASELINE: lambda: work.run(model, autocast=torch.autocast(device, dtype)),
        "model.to(dtype)": lambda: work.run(narrow, dtype),
        "amp_fx.transform": lambda: work.run(mixed),
    }
    best = mixed
    if work.kind != "training":  # there, a cast that is held open would go stale
        best = amp_fx.freeze(mixed)
        calls |= {HELD_OPEN: lambda: work.run(model), "amp_fx.freeze": lambda: work.run(best)}
    if compiled:
        theirs, ours = compiled_copy(model, work), compiled_copy(best, work)
        calls["autocast, torch.compile"] = lambda: work.run(theirs, autocast=torch.autocast(device, dtype))
        calls["amp_fx, torch.compile"] = lambda: work.run(ours)
    return calls


def compiled_copy(model: nn.Module, work: Work) -> nn.Module:
    """`torch.compile(model).generate` would call the model that is not compiled."""
    if work.kind != "generation":
        return torch.compile(model)  # type: ignore[return-value]
    model = copy.deepcopy(model)
    model.compile()
    return model


def seconds(call: Callable[[], None], device: str) -> float:
    """By CUDA events on a GPU. On a CPU, the time of this thread, which is the only one that works."""
    if device != "cuda":
        start = time.thread_time()
        call()
        return time.thread_time() - start
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    first.record()
    call()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1000


def peak_megabytes(call: Callable[[], None], device: str) -> float:
    """The most tensor memory that one call needs on top of what was allocated before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    changes = [each for each in trace.profiler.kineto_results.events() if each.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda each: each.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return peak / 1e6


def measure(work: Work, device: str, dtype: torch.dtype, rounds: int, compiled: bool) -> str:
    """The table for one workload."""
    calls = contenders(work, device, dtype, compiled)

    def turn(name: str, instrument: Callable[..., float]) -> float:
        with torch.autocast(device, dtype) if name == HELD_OPEN else contextlib.nullcontext():
            calls[name]()  # fills the caches, autocast's among them
            return instrument(calls[name], device)

    first = {}
    for name, call in calls.items():
        start = time.perf_counter()
        call()
        first[name] = time.perf_counter() - start
    times = [{name: turn(name, seconds) for name in calls} for _ in range(rounds)]
    median = {name: statistics.median(each[name] for each in times) for name in calls}
    lines = [
        (name, median[name] * 1000, median[BASELINE] / median[name], turn(name, peak_megabytes), first[name])
        for name in calls
    ]
    return tabulate(
        lines, ("", "ms", "speed-up", "peak MB", "first call, s"), "github", floatfmt=("", ".2f", ".2f", ".1f", ".1f")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads: encoder, encoder-training, decoder, resnet")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out, which takes minutes")
    options = parser.parse_args()
    device, dtype = options.device, torch.get_autocast_dtype(options.device)
    if unknown := set(options.names) - set(workloads(device)):
        parser.error(f"no such workload: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if device == "cuda":
        tf32 = f"TF32 for matmul {torch.backends.cuda.matmul.allow_tf32}, for cuDNN {torch.backends.cudnn.allow_tf32}"
        hardware = f"{torch.cuda.get_device_name()}, {tf32}"
    else:
        hardware = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, one thread"
    print(f"torch {torch.__version__}, {dtype}, {hardware}. Speed-ups are over {BASELINE}.")
    for name in options.names or workloads(device):
        built = workloads(device)[name]()
        work = Work(built.model.to(device).train(built.kind == "training"), built.x.to(device), built.kind)
        print(f"\n{name}\n\n{measure(work, device, dtype, options.rounds, not options.no_compile)}", flush=True)


if __name__ == "__main__":
    main()
