"""A small model in which faults can be planted, and a loop that trains it."""

import contextlib
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from oracle import FP16, autocast
from torch import nn

import amp_fx


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.wide, self.norm, self.head = (
            nn.Linear(8, 16),
            nn.Linear(16, 16),
            nn.BatchNorm1d(16),
            nn.Linear(16, 3),
        )
        self.gain, self.shift, self.slope = (nn.Buffer(torch.tensor(1.0)) for _ in range(3))

    def forward(self, x):
        hidden = F.dropout(self.up(x), 0.1, self.training).masked_fill(x[:, :1] > 1, -torch.inf).clamp(min=-2)
        hidden = self.wide(hidden.float() * self.gain).float()
        hidden = hidden * self.slope - hidden.detach() * (self.slope - 1)  # which scales the gradient alone
        return self.head(self.norm(hidden)) * self.shift.sqrt()


def applied(model, dtype, **options):
    return amp_fx.apply(model, "cpu", dtype, enabled=None, **options)


@dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    watcher: amp_fx.Watcher | None
    scales: list = field(default_factory=list)

    @property
    def found(self):
        return [(incident.step, incident.cause) for incident in self.watcher.incidents]

    @property
    def state(self):
        states = self.optimizer.state_dict()["state"]
        return {
            **self.model.state_dict(),
            **{(key, name): value for key in states for name, value in states[key].items()},
        }

    @property
    def is_finite(self):
        return all(value.isfinite().all() for value in self.state.values())


def train(
    plant=None, *, dtype=FP16, steps=8, scale=256.0, way=applied, accumulate=1, fused=False, watching=True, **options
):
    """`plant(step, model, x)` may damage the run, and may return a function of the logits to add to the loss."""
    torch.manual_seed(0)
    model = way(Net(), dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=dtype == FP16 and scale is not None)
    with amp_fx.watch(model, **options) if watching else contextlib.nullcontext() as watcher:
        run = Training(model, optimizer, watcher)
        for step in range(steps):
            x, labels = torch.randn(32, 8), torch.randint(3, (32,))
            term = plant and plant(step, model, x)
            with autocast(dtype):
                loss = F.cross_entropy(logits := model(x), labels) + (term(logits) if callable(term) else 0)
            scaler.scale(loss / accumulate).backward()
            if (step + 1) % accumulate == 0:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            run.scales.append(scaler.get_scale())
    return run


def grows(step, model, x):
    model.gain.fill_(4e4 if step >= 4 else 1)


def bad_row(step, model, x):
    x[3, 2] = torch.nan if step == 4 else x[3, 2]
