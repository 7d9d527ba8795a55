"""Estimates how much error each product would add in float8, from one backward pass in float32.

The pass starts from random signs at the outputs. A site's score is then the sum of (gradient x rounding error)^2,
which estimates the square of the relative error that it alone would cause. Such squares add up.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from amp_fx.compat import dispatcher, tensors
from amp_fx.numerics import boundaries
from amp_fx.numerics.ranges import ModuleOperator
from amp_fx.numerics.samples import Sample
from amp_fx.numerics.sandbox import Sandbox, Way
from amp_fx.policy import products
from amp_fx.policy.products import Float8Product
from amp_fx.runtime import context, eager
from amp_fx.support import distances, trees
from amp_fx.support.errors import pass_on_interrupt
from amp_fx.support.invocation import Invocation


@dataclass
class Candidate:
    """A site with products that float8 can make."""

    flops: int = 0
    score: float | None = None  # summed over the samples. None if no gradient reaches it
    weights: dict[int, int] = field(default_factory=dict)  # the number of values in each, by storage


def candidates(sandbox: Sandbox, samples: list[Sample]) -> dict[ModuleOperator, Candidate]:
    """`sandbox` is the one in float32."""
    scorer = _Scorer(sandbox.model)
    for sample in samples:
        sandbox.run_recorded(sample, Way(watching=scorer.watching, after_forward=scorer.go_backward))
    return scorer.found


class _Scorer:
    def __init__(self, model: nn.Module) -> None:
        self.found: dict[ModuleOperator, Candidate] = {}
        self._model, self._running = model, [""]
        self._anchor = torch.zeros((), requires_grad=True)  # whose gradient passes all products, and no weight

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        call = replace(context.current(), handler=self._intercepted, model=self._model)
        eager.watch(call.rulebook)
        modules = boundaries.watching(self._model, lambda path, _: self._running.append(path), self._leave)
        with context.Running(call, []), modules:
            yield

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def _intercepted(self, call: context.Call, invocation: Invocation, pass_on: context.PassOn) -> object:
        name, device = dispatcher.packet_name(invocation.op), eager.device_of(invocation)
        if name not in products.NAMES or device is None or dispatcher.schema(invocation.op).is_mutable:
            return pass_on(True)
        with dispatcher.without_interception():
            exact = invocation()
        product = products.in_float8(invocation, device, torch.float32, call.is_weight)
        if not isinstance(product, Float8Product):
            return exact
        with torch.no_grad():
            error = eager.apply(product, invocation, device, Tensor.to) - exact
        weight = invocation.tensors()[product.weight]
        found = self.found.setdefault(ModuleOperator(self._running[-1], name), Candidate())
        found.flops += 2 * exact.numel() * weight.shape[-2 if product.transposes_weight else -1]
        found.weights[tensors.storage_id(weight)] = weight.numel()
        if torch.is_grad_enabled():
            (exact := exact + self._anchor).register_hook(functools.partial(_add_score, found, error))
        return exact

    def go_backward(self, result: object) -> None:
        outputs = [
            output for output in trees.named(result).values() if output.requires_grad and output.is_floating_point()
        ]
        signs = []
        for output in outputs:
            counted = output.detach().where(ordinary := distances.ordinary(output), 0)
            signs.append((torch.randint_like(counted, 2) * 2 - 1) * ordinary / counted.norm().clamp_min(1e-30))
        try:
            torch.autograd.grad(outputs, self._anchor, signs, allow_unused=True) if outputs else None
        except RuntimeError as error:  # the model has no backward pass, so its sites are measured one by one
            pass_on_interrupt(error)


def _add_score(found: Candidate, error: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and gradient.any() and (score := (gradient * error).square().sum()).isfinite():
        found.score = (found.score or 0.0) + float(score)
