"""Sizes of 0 and 1, which a tracer rules out without a word: `if x.size(1) > 1` leaves no condition behind.

Most graphs hold for them all the same. So each dynamic size is tried at 1, against the model itself.
"""

import contextlib
from collections.abc import Container
from dataclasses import replace

import torch
from torch import fx

from amp_fx.compat import graphs, programs, sizes, tensors
from amp_fx.export import reference
from amp_fx.export.reference import Reference
from amp_fx.support import trees
from amp_fx.support.batches import Batch


def checked(
    exported: torch.export.ExportedProgram, model: Reference, example: Batch, tried: Container[tuple[int, int]] = ()
) -> torch.export.ExportedProgram:
    """`exported`, with a check for each size at whose value 1 it would be wrong, but for those `tried` elsewhere."""
    inputs = programs.user_inputs(exported)
    places: dict[str, list[tuple[int, int]]] = {}  # the inputs and dimensions that have each size
    for index, node in enumerate(inputs):
        for dim, size in enumerate(getattr(graphs.value_of(node), "shape", ())):
            if sizes.fixed_number(size) is None and (index, dim) not in tried:
                places.setdefault(str(size), []).append((index, dim))
    for same_size in places.values():
        leaves, tree = tensors.tree_flatten((example.args, example.kwargs))
        for index, dim in same_size:
            leaves[index] = leaves[index].narrow(dim, 0, 1).contiguous()
        if not agrees(exported, model, Batch(*tensors.tree_unflatten(leaves, tree)), may_raise=True):
            index, dim = same_size[0]
            programs.require_at_least_two(exported, inputs[index], dim)
    return exported


def agrees(exported: torch.export.ExportedProgram, model: Reference, batch: Batch, *, may_raise: bool = False) -> bool:
    """Whether the graph gives the model's bits for `batch`. One that cannot run here is taken to."""
    if not can_run(exported, batch):
        return True
    shares_weights = not writes_to_parameters(exported)
    try:
        actual = reference.outcome(reference.scratch(exported.module(check_guards=False), shares_weights), batch)
    except Exception:
        return may_raise
    with contextlib.suppress(Exception):
        return trees.same_bits(actual, replace(model, shares_weights=shares_weights).result(batch))
    return False


def can_run(exported: torch.export.ExportedProgram, batch: Batch) -> bool:
    """Whether the weights and the arguments have data."""
    return not any(
        tensor.is_meta or tensors.is_fake(tensor) for tensor in (*exported.state_dict.values(), *batch.tensors())
    )


def writes_to_parameters(exported: torch.export.ExportedProgram) -> bool:
    """Whether the program writes to any tensor of the model's that is no buffer."""
    harmless = {*exported.graph_signature.inputs_to_buffers, *exported.graph_signature.user_inputs}
    held: list[fx.Node] = [node for node in exported.graph.find_nodes(op="placeholder") if node.name not in harmless]
    storages = set().union(*map(graphs.storages_of, held))
    return any(
        graphs.is_in_place(node) and graphs.storages_of(node) & storages
        for node in graphs.all_nodes(exported.graph_module)
    )
