"""The peak memory and the time of a training step, four ways: python benchmarks/memory.py [--device cuda]."""

import argparse
import copy
import statistics
import warnings
from collections.abc import Callable

import torch
import torchvision
import transformers as hf
from run import peak_megabytes, seconds
from tabulate import tabulate
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx


def workloads(scale: int) -> dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]]:
    """`scale` multiplies the widths and the batch."""
    sizes = {"hidden_size": 128 * scale, "intermediate_size": 512 * scale, "num_attention_heads": 4 * scale}
    sizes |= {"vocab_size": 99, "num_hidden_layers": 6, "use_cache": False}
    ids = torch.randint(3, 90, (4 * scale, 128))
    resnet = torchvision.models.resnet
    return {
        "Llama": lambda: (hf.LlamaModel(hf.LlamaConfig(**sizes)), ids),
        "BERT": lambda: (hf.BertModel(hf.BertConfig(attention_probs_dropout_prob=0, **sizes)), ids),
        "ResNet": lambda: (resnet.ResNet(resnet.Bottleneck, [1] * 4, 10), torch.randn(8 * scale, 3, 128, 128)),
    }


def checkpointed(model: nn.Module) -> nn.Module:
    """A copy in which each block keeps only its input."""
    model = copy.deepcopy(model)
    for each in model.modules():
        if type(each).__name__ in ("LlamaDecoderLayer", "BertLayer", "Bottleneck"):
            each.forward = lambda *args, run=each.forward, **kwargs: checkpoint(
                run, *args, use_reentrant=False, **kwargs
            )
    return model


def measure(model: nn.Module, x: torch.Tensor, device: str, rounds: int, compiled: bool) -> dict[str, str]:
    """A cell for each way."""
    autocast = torch.autocast(device)
    ways = {
        "autocast": autocast(model),
        "`recompute=True`": amp_fx.transform(model, device, recompute=True),
        "autocast, each block checkpointed": autocast(checkpointed(model)),
    } | ({"autocast, `torch.compile`": autocast(torch.compile(model))} if compiled else {})

    def step(way: Callable[..., torch.Tensor]) -> None:
        way(x)[0].float().square().mean().backward()
        for each in (model, way.__wrapped__ if hasattr(way, "__wrapped__") else way):
            each.zero_grad()

    steps = {name: lambda way=way: step(way) for name, way in ways.items()}
    times = [{name: seconds(call, device) for name, call in steps.items()} for _ in range(rounds + 2)][2:]
    median = {name: statistics.median(each[name] for each in times) for name in steps}
    return {
        name: f"{peak_megabytes(call, device):.0f} MB, {median['autocast'] / median[name]:.2f}x"
        for name, call in steps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out, which takes minutes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    columns = {}
    for name, build in workloads(8 if options.device == "cuda" else 1).items():
        model, x = (each.to(options.device) for each in build())
        columns[name] = measure(model, x, options.device, options.rounds, not options.no_compile)
    rows = [(way, *(cells[way] for cells in columns.values())) for way in columns[name]]
    print(tabulate(rows, ("Peak memory, speed", *columns), "github"))


if __name__ == "__main__":
    main()
