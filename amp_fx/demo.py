"""`amp-fx demo`: a small model that needs no download."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from amp_fx.freeze import freeze
from amp_fx.support import trees
from amp_fx.support.devices import dtype_name
from amp_fx.transform import transform


class Router(nn.Module):
    """Two wide layers, and a gate that its author keeps in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(1024, 4096), nn.Linear(4096, 1024), nn.Linear(1024, 8)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.down(self.up(x).relu())
        with torch.autocast(x.device.type, enabled=False):
            return self.gate(hidden.float()).softmax(-1)


def run() -> int:
    """Print the graph, the check and the speed-up. Returns the exit status."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.get_autocast_dtype(device)
    model, x = Router().to(device).eval(), torch.randn(1, 1024, device=device)
    with torch.no_grad():
        mixed = transform(model, device, dtype, example_inputs=x)
        calls = {"eager autocast": torch.autocast(device, dtype)(model), "transform": mixed, "freeze": freeze(mixed)}
        print(f"The rewritten graph, for {dtype_name(dtype)} on {device}:\n\n{mixed.code.strip()}\n")
        expected = trees.named(calls["eager autocast"](x))
        equal = {name: trees.same_bits(trees.named(call(x)), expected) for name, call in calls.items()}
        seconds = _median_seconds(calls, x)
    for name in ("transform", "freeze"):
        check = "bit-equal to" if equal[name] else "DIFFERS from"
        print(f"{name:10} {check} eager autocast, speed-up {seconds['eager autocast'] / seconds[name]:.2f}x")
    return 0 if all(equal.values()) else 1


def _median_seconds(calls: dict[str, Callable[[Tensor], Tensor]], x: Tensor) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(40):
        for name, call in calls.items():
            start = time.perf_counter()
            call(x).cpu()  # waits for a GPU
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(rounds) for name, rounds in times.items()}
