"""`keep_io_types`: the dtypes that a model's outputs have in plain PyTorch.

For a call that is one whole graph, a second capture with casting off tells them. For any other call, each output
in the low dtype gets the model's own.
"""

import itertools
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from amp_fx.compat import graphs, tracers
from amp_fx.module.session import Dtypes, Session
from amp_fx.policy.rulebook import Rulebook, default_policy
from amp_fx.policy.settings import Settings
from amp_fx.runtime.weights import WeightView
from amp_fx.support import trees
from amp_fx.support.batches import Batch
from amp_fx.support.devices import FLOAT8, LOW_DTYPES

if TYPE_CHECKING:
    from amp_fx.capture.dynamo.captured import Captured


def restored(session: Session, result: object, batch: Batch, module: nn.Module, graph: "Captured | None") -> object:
    """`result`, which `module` has given for `batch`, in the dtypes that the caller is to get."""
    settings = session.settings
    if settings.keep_io_types is None and torch.is_autocast_enabled(settings.autocast[0]) and not session.exporting:
        return result
    wanted = session.exporting.io_dtypes if session.exporting else None
    if graph is not None and module is session.model:
        wanted = of_graph(session, graph, batch)
    given = trees.dtypes(result)
    if wanted is None or len(wanted) != len(given):
        if (low := {_low_dtype(session), *settings.rulebook.dtypes}).isdisjoint(given):
            return result
        own = _own_dtype(session, module, batch)
        wanted = [own if dtype in low - {FLOAT8} else dtype for dtype in given]
    # What the caller or the module holds must stay itself: a weight, or a list that the model fills as its cache.
    held = {id(tensor) for tensor in (*batch.tensors(), *module.buffers(recurse=False))}
    remaining, made = iter(wanted), dict[tuple[int, torch.dtype], Tensor]()

    def restore(tensor: Tensor) -> Tensor:
        key = id(tensor), next(remaining)
        if key not in made:
            made[key] = tensor if id(tensor) in held or isinstance(tensor, nn.Parameter) else tensor.to(key[1])
        return made[key]

    return trees.map_tensors(result, restore)


def captured(session: Session, batch: Batch) -> Dtypes:
    """The dtypes for a call of the model, if it is one graph."""
    device = "cpu" if session.is_away(batch) else session.settings.device
    rulebook = Rulebook(device, default_policy(device, quiet=True))
    plain = Settings(rulebook=rulebook, dtype=session.settings.dtype, enabled=False)
    with session.weights_in(WeightView.ORIGINAL):
        found = session.succeeded_by(session.model, plain).whole_graph(batch)
    result = found and found.lowered.signature.result
    return result.dtypes if result else None


def of_graph(session: Session, graph: "Captured", batch: Batch) -> Dtypes:
    """The dtypes for the calls that `graph` serves. Graphs that differ only in sizes share one answer."""
    if graph.io_dtypes is None:
        if (outline := _outline(graph)) not in session.io_dtypes:
            if not tracers.may_capture():
                return None
            session.io_dtypes[outline] = captured(session, batch)
        graph.io_dtypes = session.io_dtypes[outline] or []
    return graph.io_dtypes


def _low_dtype(session: Session) -> torch.dtype | None:
    """The low dtype of a call that is made now, if anything is cast."""
    device, dtype, enabled = session.settings.autocast
    is_on = torch.is_autocast_enabled(device) if enabled is None else enabled
    if not (is_on or session.has_lowered_modules):
        return None
    return torch.get_autocast_dtype(device) if enabled is None else dtype


def _own_dtype(session: Session, module: nn.Module, batch: Batch) -> torch.dtype:
    """float32, unless all floating weights and arguments have one 16-bit dtype."""
    frozen, has_weights = session.frozen_weights, next(module.parameters(), None) is not None
    named = module.named_parameters() if has_weights else itertools.islice(session.model.named_parameters(), 1)
    weights = (frozen.get(name, weight).dtype for name, weight in named)
    dtypes = (dtype for dtype in itertools.chain(weights, trees.dtypes(batch.tensors())) if dtype.is_floating_point)
    first = next(dtypes, torch.float32)
    return first if first in LOW_DTYPES and all(dtype == first for dtype in dtypes) else torch.float32


def _outline(graph: "Captured") -> object:
    """What a graph does to tensors, and which of them it returns, without the sizes."""
    nodes = [node for node in graph.lowered.graph.nodes if graphs.tensors_of(node)]
    places = {node: place for place, node in enumerate(nodes)}
    calls = [(node.op != "placeholder" and node.target, *trees.dtypes(graphs.tensors_of(node))) for node in nodes]
    return *calls, *map(places.get, graph.lowered.graph.output_node().all_input_nodes)
