"""How large the values of a tensor are."""

import math

from torch import Tensor


def peak(values: Tensor) -> float:
    """The largest finite magnitude. If all are finite, no copy is made."""
    if not values.numel():
        return 0.0
    least, most = (each.item() for each in values.detach().aminmax())
    if math.isfinite(least) and math.isfinite(most):
        return max(-least, most)
    return values.detach().nan_to_num(0, 0, 0).abs().max().item()
