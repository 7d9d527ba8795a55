"""The classes that the pickles in `stored/` name."""

import torch
from torch import nn


class RoundTrip(nn.Module):
    """Casts a 16-bit value to float32, from where autocast casts it straight back."""

    def __init__(self, activation=nn.functional.gelu):
        super().__init__()
        self.first, self.second, self.activation = nn.Linear(8, 8), nn.Linear(8, 4), activation
        self.scale = 1.0

    def forward(self, x):
        return self.second(self.activation(self.first(x)).float()) * self.scale


class TwoPaths(RoundTrip):
    """Leaves a step out when it is traced, as libraries do with their checks of the inputs."""

    def forward(self, x):
        return super().forward(x if torch.compiler.is_compiling() else x.clone())
