"""Follows inf and NaN through a run, forward and backward, to tell which operator a bad result stems from.

The first such value may be harmless, as a mask is. So each tensor carries the origin of its own.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from amp_fx.compat import dispatcher, tensors, training
from amp_fx.numerics import boundaries
from amp_fx.numerics.samples import Sample
from amp_fx.numerics.sandbox import Sandbox, Way
from amp_fx.support import source
from amp_fx.support.invocation import Invocation


class Origin(NamedTuple):
    """A call of the model's, which makes inf or NaN itself or in its gradient."""

    module: str
    operator: str
    source: str
    is_in_backward: bool = False


def in_fp32(sandbox: Sandbox, sample: Sample, scale: float = 1.0) -> Origin | None:
    """The origin of the first output or gradient that has one."""
    with (tracker := _Tracker(sandbox)):
        outcome = sandbox.run_fp32(sample, Way(watching=tracker.in_forward, scale=scale))
    results = [*outcome.outputs.values(), *outcome.gradients.values()]
    return tracker.origin_of(results)


class _Tracker(tensors.TorchDispatchMode):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._model = sandbox.model
        self._running: list[str] = []
        self._calls: dict[int, Origin] = {}  # by the number of their autograd node
        self._origins: dict[int, Origin] = {}  # by storage

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        running = self._running = [""]
        with boundaries.watching(self._model, lambda path, _: running.append(path), self._leave):
            yield
        self._running = []

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def origin_of(self, given: list[Tensor]) -> Origin | None:
        """That of a NaN if there is any, and else that of an infinity."""
        marked = [tensor for tensor in given if tensors.storage_id(tensor) in self._origins and _is_bad(tensor)]
        marked.sort(key=lambda tensor: not tensor.isnan().any())
        return self._origins[tensors.storage_id(marked[0])] if marked else None

    def __torch_dispatch__(self, op: dispatcher.Op, types: object, args: Any = (), kwargs: Any = None) -> object:
        invocation, name = Invocation(op, args, kwargs or {}), dispatcher.packet_name(op)
        if op.is_view:
            return invocation()
        if self._running:
            here: Origin | None = Origin(
                self._running[-1], name.removeprefix("aten.").strip("_"), str(source.of_caller())
            )
            self._calls.setdefault(training.newest_node(), here)  # type: ignore[arg-type]
        else:
            here = self._calls.get(training.running_node())  # type: ignore[arg-type]
            here = here and here._replace(is_in_backward=True)
        given = [] if "empty" in name else invocation.tensors()
        inherited = self.origin_of(given)
        is_masking = any(isinstance(value, float) and math.isinf(value) for value in args) or any(map(_is_bad, given))
        for made in tensors.tensors_in(result := invocation()):
            self._origins.pop(key := tensors.storage_id(made), None)
            is_bad = "empty" not in name and _is_bad(made)
            if is_bad and (origin := inherited or (None if is_masking and not made.isnan().any() else here)):
                self._origins[key] = origin
        return result


def _is_bad(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensors.has_plain_memory(tensor) and not bool(tensor.isfinite().all())
