"""How far some tensors are from those that they should equal."""

import math

import torch
from torch import Tensor

from amp_fx.compat import tensors

_MOST_LOST = 0.3
_FEW = 4  # values, among which no collapse shows
_MOST_ROWS = 256
BUFFER_ALLOWANCE = 10  # times the error of an output. A running mean may be near zero


def default_rtol(dtype: torch.dtype) -> float:
    """The relative error that is usual in this low precision."""
    return {torch.bfloat16: 4e-2, torch.float8_e4m3fn: 5e-2}.get(dtype, 5e-3)


def relative_error(pairs: list[tuple[Tensor, Tensor]]) -> float:
    """The relative L2 distance of all the first tensors, taken as one, from the second."""
    found = [squares(*pair) for pair in pairs]
    return ratio(sum(difference for difference, _ in found), sum(size for _, size in found))


def worst_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The largest relative error of any floating tensor. One that is missing counts as infinite."""
    wanted = {name: tensor for name, tensor in expected.items() if tensor.is_floating_point()}
    if not wanted.keys() <= actual.keys():
        return math.inf
    return max((relative_error([(actual[name], tensor)]) for name, tensor in wanted.items()), default=0.0)


def ordinary(expected: Tensor) -> Tensor:
    """Which values to measure: all but masks of -inf or of the dtype's minimum."""
    return expected.abs() < torch.finfo(torch.float32).max / 4


def squares(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The sums of the squares of the differences, and of the expected values."""
    if actual.shape != expected.shape:
        return math.inf, 1.0
    counted = ordinary(expected)
    wanted = expected.cpu().double().where(counted.cpu(), 0)
    difference = (actual.cpu().double() - wanted).where(counted.cpu(), 0).square().sum().item()
    return math.inf if math.isnan(difference) else difference, wanted.square().sum().item()


def ratio(difference: float, size: float) -> float:
    """The relative L2 distance, from two such sums."""
    return math.sqrt(difference / size) if size else math.sqrt(difference)


def collapse(actual: Tensor, expected: Tensor) -> float:
    """How much of the variation along the last axis is lost, if values that differed have become equal. Else 0.

    Scores that are large and close can all round to one number, at a small relative error.
    """
    rows = [tensor.detach().squeeze().float() for tensor in (actual, expected)]
    rows = [row.mT if row.dim() > 1 and row.shape[-1] < _FEW else row for row in rows]  # such as two logits
    if (
        actual.shape != expected.shape
        or rows[0].dim() == 0
        or rows[0].shape[-1] < _FEW
        or not bool(ordinary(rows[1]).all())
    ):
        return 0.0
    ours, wanted = (tensor - tensor.mean(-1, keepdim=True) for tensor in rows)
    if not (lost := relative_error([(ours, wanted)])) > _MOST_LOST:
        return 0.0
    distinct = [int(tensor.sort().values.diff().count_nonzero()) for tensor in rows]
    is_noise = wanted.abs().max() <= rows[1].abs().max() * 1e-6  # float32's own
    return lost if distinct[0] < distinct[1] / 2 and not is_noise else 0.0


class SingleScores:
    """Outputs of so few values that only several batches together show a collapse."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, int], list[Tensor]] = {}

    def add(self, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        """Take in one batch."""
        for name, wanted in expected.items():
            if (
                wanted.is_floating_point()
                and 0 < wanted.numel() < _FEW
                and name in actual
                and actual[name].shape == wanted.shape
            ):
                rows = self._rows.setdefault((name, wanted.numel()), [])
                rows += [torch.stack([actual[name].float().flatten(), wanted.float().flatten()])] * (
                    len(rows) < _MOST_ROWS
                )

    def collapses(self) -> dict[str, float]:
        """The `collapse` of each output that has one."""
        found = {name: collapse(*torch.stack(rows, 1)) for (name, _), rows in self._rows.items()}
        return {name: lost for name, lost in found.items() if lost}


def has_vanished(actual: Tensor, expected: Tensor) -> bool:
    """Whether most of a gradient has underflowed. One that is only the noise of a cancellation has not."""
    is_noise = tensors.peak(actual) > tensors.peak(expected) * 2
    return bool(torch.count_nonzero(actual) < torch.count_nonzero(expected) / 2) and not is_noise
