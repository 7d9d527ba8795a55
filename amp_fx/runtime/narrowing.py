"""Whether a frozen weight can be stored in fewer bits, and what is said of one that cannot."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from amp_fx.compat import tensors
from amp_fx.runtime.float8 import Quantised
from amp_fx.runtime.weights import Need, Weight
from amp_fx.support import source
from amp_fx.support.devices import LOW_DTYPES, dtype_name
from amp_fx.support.errors import AmpFxError


def fits(weight: Tensor, dtype: torch.dtype, *, may_vanish: bool = False) -> bool:
    """Whether `weight` can be stored in `dtype`: its largest value neither overflows nor is lost."""
    peak = 0 if weight.is_meta or tensors.is_fake(weight) or weight.dtype == dtype else tensors.peak(weight)
    return (may_vanish or peak == 0 or torch.finfo(dtype).tiny <= peak) and peak <= torch.finfo(dtype).max


def refuse_unfit(keys: list[str], module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """A hook on each submodule with compact weights, which cannot widen them when it is loaded by itself."""
    for key in keys:
        if (
            (dtype := getattr(module, key).dtype) in LOW_DTYPES
            and prefix + key in state
            and not fits(state[prefix + key], dtype)
        ):
            raise AmpFxError(
                f"The values for {prefix + key!r} do not fit the range of {dtype_name(dtype)}, in which compact=True "
                "stores it. Load them through the whole frozen module, with strict=False, which keeps it in full."
            )


def warn_of_unfit(names: list[str], dtype: torch.dtype) -> None:
    """Say that these weights stay as they are."""
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    source.warn(
        f"compact=True keeps {names[0]!r}{more} in full: the values do not fit the range of {dtype_name(dtype)}."
    )


def only_need(weight: Weight) -> Need:
    """The form in which alone `weight` can be stored, if there is one."""
    if weight.is_narrowed or len(weight.needs) != 1 or (dtype := next(iter(weight.needs))) is None:
        return None
    if type(weight.stored) not in (Tensor, nn.Parameter) and not tensors.is_fake(weight.stored):  # such as a DTensor
        return None
    if isinstance(dtype, Quantised):
        return dtype
    if not dtype.is_floating_point or dtype == weight.dtype or dtype.itemsize > weight.dtype.itemsize:
        return None
    keeps_layout = torch.empty_like(weight.stored, device="meta").stride() == weight.stored.stride()
    # One that its cast destroys keeps its values, so that `export` can tell what is lost.
    return dtype if keeps_layout and fits(weight.stored, dtype, may_vanish=weight.stored.dim() < 2) else None
