"""`watch` beside anomaly mode and transformers' DebugUnderflowOverflow: python benchmarks/watching.py [--device cuda].

It times a healthy step under each, and then prints what each reports for the same planted faults.
"""

import argparse
import contextlib
import io
import logging
import statistics
import warnings
from collections.abc import Callable, Iterator

import torch
import transformers as hf
from run import seconds
from tabulate import tabulate
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

import amp_fx

EVERY = 100  # steps between two samples, as by default. So this many steps are timed together


@contextlib.contextmanager
def by_debug_utility(model: nn.Module) -> Iterator[None]:
    DebugUnderflowOverflow(model)  # whose hooks stay
    yield


TOOLS: dict[str, Callable[[nn.Module], contextlib.AbstractContextManager[object]]] = {
    "none": lambda model: contextlib.nullcontext(),
    "amp_fx.watch": amp_fx.watch,
    "detect_anomaly": lambda model: torch.autograd.detect_anomaly(),
    "DebugUnderflowOverflow": by_debug_utility,
}


def step_of(tool: str, device: str) -> Callable[[], None]:
    """One healthy step of a Llama, which is small on a CPU."""
    width, layers, tokens = (1024, 8, (8, 512)) if device == "cuda" else (128, 4, (2, 64))
    config = hf.LlamaConfig(
        vocab_size=999,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=3 * width,
        use_cache=False,
    )
    model = amp_fx.apply(hf.LlamaForCausalLM(config).to(device), device, torch.bfloat16)
    ids, optimizer = torch.randint(3, 900, tokens, device=device), torch.optim.AdamW(model.parameters())
    if tool != "detect_anomaly":  # which alone would also slow the others' turns
        TOOLS[tool](model).__enter__()

    def step() -> None:
        with torch.autograd.set_detect_anomaly(tool == "detect_anomaly"):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def costs(device: str) -> str:
    """The mean includes the one step in a hundred that `watch` samples."""
    steps = {tool: step_of(tool, device) for tool in TOOLS}
    for step in steps.values():
        step()
    turns = [{tool: seconds(step, device) for tool, step in steps.items()} for _ in range(EVERY)]
    rows = [
        (
            tool,
            statistics.median(turn[tool] / turn["none"] for turn in turns),
            sum(turn[tool] for turn in turns) / sum(turn["none"] for turn in turns),
        )
        for tool in TOOLS
    ]
    return tabulate(rows[1:], ("Time of a healthy step", "median", "mean"), "github", floatfmt=".3f")


class Planted(nn.Module):
    """Has one fault, or none."""

    def __init__(self, fault: str) -> None:
        super().__init__()
        self.fault, self.first, self.second, self.norm = fault, nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.mask = nn.Threshold(0, -torch.inf)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.first(x).float()
        if self.fault == "a harmless mask":
            hidden = self.mask(hidden).clamp(min=-1)
        hidden = self.norm(self.second(hidden * (1e6 if self.fault == "an overflow in second" else 1)).float())
        return hidden.sqrt() if self.fault == "the root of a negative number" else hidden


FAULTS = (
    "an overflow in second",
    "NaN in the batch",
    "the root of a negative number",
    "too high a loss scale",
    "a harmless mask",
)


def report(tool: str, fault: str, device: str) -> str:
    """What one tool says of one step."""
    torch.manual_seed(0)
    model, x = amp_fx.apply(Planted(fault).to(device), device, torch.float16), torch.randn(4, 8, device=device)
    x[0, 0] = torch.nan if fault == "NaN in the batch" else x[0, 0]
    with contextlib.redirect_stdout(printed := io.StringIO()), TOOLS[tool](model) as watcher:
        try:
            (model(x)[:, 0].mean() * (2.0**30 if fault == "too high a loss scale" else 2.0)).backward()
        except RuntimeError as error:
            return f"raises: {error}"
        except ValueError:
            frames = [line.split() for line in printed.getvalue().splitlines() if line.startswith(" " * 18)]
            return f"raises, after a table that ends at {' '.join(frames[-1])}"
    if isinstance(watcher, amp_fx.Watcher) and watcher.incidents:
        found = watcher.incidents[0]
        return f"{found.cause}: {found.operator} in {found.module or 'the model'}" if found.operator else found.cause
    return "nothing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("amp_fx").setLevel(logging.ERROR)
    tools = list(TOOLS)[1:]
    print(
        tabulate(
            [(fault, *(report(tool, fault, device) for tool in tools)) for fault in FAULTS], ("Fault", *tools), "github"
        )
    )
    print()
    print(costs(device))


if __name__ == "__main__":
    main()
