"""Counts the floating-point operations of matrix products, convolutions and attention."""

import torch

from amp_fx.compat import dispatcher
from amp_fx.support.invocation import Invocation


def count(totals: dict[torch.dtype, int], invocation: Invocation, result: object) -> None:
    """Add the work of one call that has reached its kernel to `totals`, under its dtype."""
    from torch.utils.flop_counter import flop_registry

    args, name = invocation.args, dispatcher.packet_name(invocation.op).removesuffix("_")  # in place or not
    if formula := flop_registry.get(dispatcher.find_op(name)):
        work = formula(*args, **invocation.kwargs, out_val=result)
    elif name.startswith("aten._scaled_dot_product") and "backward" not in name:
        query, key, value = args[:3]
        work = 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    elif name in ("aten.dot", "aten.mv", "aten.addmv"):
        work = 2 * args[-2].numel()
    else:
        return
    dtype = invocation.tensors()[0].dtype
    totals[dtype] = totals.get(dtype, 0) + int(work)
