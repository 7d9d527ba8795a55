"""Narrowing: a frozen weight that is only ever cast to one dtype can be stored in that dtype alone."""

from collections.abc import Container

import torch
from torch import Tensor, fx

from amp_fx.compat import graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import marks
from amp_fx.runtime.weights import Weight


def casts_of(node: fx.Node, allowed: Container[fx.Node] | None = None) -> list[fx.Node] | None:
    """The casts that read `node`, straight away or through views. None if anything else reads its values."""
    found = []
    for user in node.users:
        if allowed is not None and user not in allowed:
            return None
        if marks.conversion_of(user) and user.args[0] is node:
            found.append(user)
        elif is_view_of(user, node) and (behind := casts_of(user, allowed)) is not None:
            found += behind
        else:
            return None
    return found


def read_dtype(casts: list[fx.Node] | None, device: str | None = None) -> torch.dtype | None:
    """The one dtype that all these casts give on `device`, if there is one."""
    conversions = filter(None, map(marks.conversion_of, casts or ()))
    dtypes = {conversion.dtype if conversion.device in (None, device) else None for conversion in conversions}
    return dtypes.pop() if len(dtypes) == 1 else None


def read_as_stored(node: fx.Node, weight: Weight) -> None:
    """Tell `weight` how `node` is read. If it is narrowed, let `node` have its dtype, and drop the casts."""
    if node.users:
        weight.require(read_dtype(casts_of(node), weight.stored.device.type))
    if not weight.is_narrowed:
        return
    pending = [node]
    while pending:
        view = pending.pop()
        if (value := graphs.value_of(view)) is not None:
            with tensors.no_modes():
                narrowed = tensors.tree_map_only(Tensor, lambda tensor: tensor.to(weight.stored.dtype), value)
            graphs.set_value(view, narrowed, like=view)
        for user in list(view.users):
            if (conversion := marks.conversion_of(user)) is None:
                pending.append(user)
            elif view is node and not conversion.is_private:  # the cast of a view stays, since it may close gaps
                graphs.replace(user, node)


def is_view_of(user: fx.Node, node: fx.Node) -> bool:
    """Whether `user` only looks at the memory of `node`, whatever dtype that has."""
    before, after = (tensors.tensors_in(graphs.value_of(end)) for end in (node, user))
    if not after or not before or user.all_input_nodes != [node] or marks.operator_name(user) in marks.CONVERTERS:
        return False
    if any(tensor.dtype != before[0].dtype for tensor in after):
        return False
    # Inlined nodes carry the values of the first composite of their kind, so there the schema must tell.
    unpacks = not isinstance(graphs.value_of(node), Tensor)
    is_view = isinstance(user.target, Op) and user.target.is_view
    return unpacks or is_view or graphs.storages_of(user) <= graphs.storages_of(node)
