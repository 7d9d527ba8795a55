"""How far some tensors are from those that they should equal."""

import math

import torch
from torch import Tensor


def default_rtol(dtype: torch.dtype) -> float:
    """The relative error that is usual in this low precision."""
    return 4e-2 if dtype == torch.bfloat16 else 5e-3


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
