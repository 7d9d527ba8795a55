"""Sizes of 1, which a tracer rules out without a word: `if x.size(1) > 1` leaves no condition behind.

Most graphs hold for them all the same. So each dynamic size is tried at 1, against the model itself.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import exports, graphs, sizes, tensors
from amp_fx.module.mixed import inside_of, twin
from amp_fx.module.routes import Eager
from amp_fx.support import copies, results
from amp_fx.support.batches import Batch


def checked(exported: torch.export.ExportedProgram, mixed: nn.Module, example: Batch) -> torch.export.ExportedProgram:
    """`exported`, with a check for each dynamic size at whose value 1 it would be wrong."""
    inputs = exports.user_inputs(exported)
    places: dict[str, list[tuple[int, int]]] = {}  # the inputs and dimensions that have each size
    for index, node in enumerate(inputs):
        for dim, size in enumerate(getattr(graphs.value_of(node), "shape", ())):
            if sizes.fixed_number(size) is None:
                places.setdefault(str(size), []).append((index, dim))
    for same_size in places.values():
        leaves, tree = tensors.tree_flatten((example.args, example.kwargs))
        for index, dim in same_size:
            leaves[index] = leaves[index].narrow(dim, 0, 1).contiguous()
        if not agrees(exported, mixed, Batch(*tensors.tree_unflatten(leaves, tree)), may_raise=True):
            index, dim = same_size[0]
            exports.require_at_least_two(exported, inputs[index], dim)
    return exported


def agrees(exported: torch.export.ExportedProgram, mixed: nn.Module, batch: Batch, *, may_raise: bool = False) -> bool:
    """Whether the graph gives the model's bits for `batch`. One that cannot run here is taken to."""
    state = (*exported.state_dict.values(), *batch.tensors())
    if any(each.is_meta or tensors.is_fake(each) for each in state):
        return True
    shares_weights = not _writes_to_parameters(exported)
    actual = _outcome(lambda: _scratch(exported.module(check_guards=False), shares_weights), batch)
    if actual is None:
        return may_raise
    model = _scratch(inside_of(mixed).program.model, shares_weights)
    with exports.on_tracing_path():
        expected = _outcome(lambda: twin(mixed, model, Eager()), batch)
    return expected is not None and results.same_bits(actual, expected)


def _outcome(module: Callable[[], nn.Module], batch: Batch) -> dict[str, Tensor] | None:
    with contextlib.suppress(Exception), copies.seeded(0), torch.no_grad():
        batch = batch.deep_copy()
        found = results.named(module()(*batch.args, **batch.kwargs)).values()
        return {str(place): each for place, each in enumerate(found)}
    return None


def _scratch(module: nn.Module, shares_weights: bool) -> nn.Module:
    """A copy that a call can write to."""
    copied = copies.copy_model(module, share_memory=shares_weights)
    for buffer in copied.buffers() if shares_weights else ():
        buffer.data = buffer.data.clone()
    return copied


def _writes_to_parameters(exported: torch.export.ExportedProgram) -> bool:
    """Or to anything else of the model's that is no buffer."""
    harmless = {*exported.graph_signature.inputs_to_buffers, *exported.graph_signature.user_inputs}
    held: list[fx.Node] = [each for each in exported.graph.find_nodes(op="placeholder") if each.name not in harmless]
    storages = set().union(*map(graphs.storages_of, held))
    return any(
        graphs.is_in_place(node) and graphs.storages_of(node) & storages
        for node in graphs.all_nodes(exported.graph_module)
    )
