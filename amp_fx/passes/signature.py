"""How a traced graph relates to the call of the model: where its inputs come from, and what becomes of its outputs."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from amp_fx.compat.tensors import KeyPath, TreeSpec
from amp_fx.support.batches import Batch


@dataclass(frozen=True)
class Argument:
    """The leaf of `(args, kwargs)` at this key path."""

    path: KeyPath


@dataclass(frozen=True)
class Attribute:
    """The model's tensor of this name."""

    name: str


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor from elsewhere, such as a closure."""

    value: Tensor


@dataclass(frozen=True, eq=False)
class Input:
    """One input of the graph. Sizes, and the local variables at a graph break, have no origin."""

    name: str
    value: object  # as the tracer saw it
    origin: Argument | Attribute | Constant | None


@dataclass(frozen=True)
class Output:
    """The graph's output at this place."""

    place: int


@dataclass(frozen=True)
class Result:
    """What the model returns. `leaves` is None unless each is an `Output`, an `Argument` or a literal."""

    leaves: list[object] | None
    tree: TreeSpec
    dtypes: list[torch.dtype]


@dataclass(frozen=True)
class Signature:
    """How a graph's inputs and outputs relate to the call that it was captured from.

    `arguments` has the call's shapes and plain values. `result` is known once the call is made.
    """

    inputs: tuple[Input, ...] = ()
    arguments: Batch = field(default_factory=Batch)
    result: Result | None = None
