"""The matrix work that no graph shows: inside opaque calls, and in Python at a graph break. A real run counts it."""

import collections
import contextlib
from typing import Any

import torch

from amp_fx.compat import dispatcher, tensors
from amp_fx.module import examples
from amp_fx.module.session import Session
from amp_fx.policy import operators
from amp_fx.policy.settings import tensors_of
from amp_fx.report.steps import OPAQUE, Row, Step, Totals
from amp_fx.support import copies, snapshots
from amp_fx.support.devices import dtype_name
from amp_fx.support.invocation import Invocation, count_flops
from amp_fx.support.reach import Reach


def steps(session: Session, seen: list[Step]) -> list[Step]:
    """A step for what a call of the model computes beyond the `seen` steps, if there is any such work."""
    if not any(step.precision == OPAQUE for step in seen) or "" not in examples.known_paths(session):
        return []
    work: collections.Counter[str] = collections.Counter()
    with contextlib.suppress(RuntimeError, ValueError):  # the call is known only in outline, and fails at its zeros
        work = _measured(session) - collections.Counter(Totals.of(seen).flops)
    reason = "matrix work outside the graphs, or in their further runs, as a real call has it"
    row = Row("", "other products", "", (), tuple(work), "", reason, "", "Python", flops=dict(work))
    return [Step(row, id(row), (), next(iter(work)) if len(work) == 1 else "mixed")] if work else []


def _measured(session: Session) -> collections.Counter[str]:
    batch = session.example or examples.filled_in(session, "")
    if any(tensor.is_meta or tensors.is_fake(tensor) for tensor in tensors_of(session.model, batch)):
        return collections.Counter()
    settings, batch = session.settings.simulated() if session.is_away() else session.settings, batch.deep_copy()
    copied = session.derived(copies.scratch(session.model), settings)
    with (
        snapshots.trial(Reach({"model": copied.model})),
        torch.no_grad(),
        copied.running(previewing=True),
        _Counter() as counter,
    ):
        copied.target(*batch.args, **batch.kwargs)
    return collections.Counter({dtype_name(dtype): work for dtype, work in counter.flops.items()})


class _Counter(tensors.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops: dict[torch.dtype, int] = {}

    def __torch_dispatch__(self, op: dispatcher.Op, types: object, args: Any = (), kwargs: Any = None) -> object:
        invocation = Invocation(op, args, kwargs or {})
        if dispatcher.is_composite(op):  # inside a kernel, autograd no longer takes these apart
            with self:
                return dispatcher.call_composite(op, *args, **invocation.kwargs)
        if operators.is_custom(op) and invocation.tensors():  # whose kernel may call products of PyTorch's
            with self:
                return dispatcher.call_kernel(op, invocation.tensors()[0], *args, **invocation.kwargs)
        count_flops(self.flops, invocation, result := invocation())
        return result
