"""`keep_io_types`: the dtypes that a model's outputs have in plain PyTorch."""

import itertools
import weakref
from typing import TYPE_CHECKING

import torch

from amp_fx.compat import graphs, tracers
from amp_fx.policy import Rule
from amp_fx.policy.rulebook import Rulebook, default_policy
from amp_fx.policy.settings import Settings
from amp_fx.runtime.weights import Showing, Weights
from amp_fx.support import trees
from amp_fx.support.batches import Batch
from amp_fx.support.devices import LOW_DTYPES

if TYPE_CHECKING:
    from amp_fx.capture.dynamo.captured import Captured
    from amp_fx.module.program import Program

Dtypes = list[torch.dtype] | None


class IoTypes:
    """A second capture, with casting off, tells them. Graphs that differ only in sizes share its answer."""

    def __init__(self, program: "Program") -> None:
        self._program = program
        self._of_graph: weakref.WeakKeyDictionary[Captured, Dtypes] = weakref.WeakKeyDictionary()
        self._of_outline: dict[object, Dtypes] = {}

    def captured(self, batch: Batch) -> Dtypes:
        """The dtypes for this call, if it is one graph."""
        program, device = self._program, self._program.settings.device
        rulebook = Rulebook(device, default_policy(device, quiet=True))
        plain = Settings(rulebook=rulebook, dtype=program.settings.dtype, enabled=False)
        with program.weights.showing(Showing.ORIGINAL):
            found = program.variant(weights=Weights(program.model), settings=plain).whole_graph(batch)
        result = found and found.lowered.signature.result
        return result.dtypes if result else None

    def of_graph(self, graph: "Captured", batch: Batch) -> Dtypes:
        """The dtypes for the calls that `graph` serves, of which `batch` is one."""
        if graph not in self._of_graph:
            if (outline := _outline(graph)) not in self._of_outline:
                if not tracers.may_capture():
                    return None
                self._of_outline[outline] = self.captured(batch)
            self._of_graph[graph] = self._of_outline[outline]
        return self._of_graph[graph]

    def restored(self, result: object, batch: Batch, wanted: Dtypes = None) -> object:
        """`result` in the dtypes `wanted`. Where they are unknown, what is in the low dtype gets the model's own."""
        if not self._program.settings.keep_io_types:
            return result
        given = trees.dtypes(result)
        if wanted is None or len(wanted) != len(given):
            low, own = self._low_dtype(), self._own_dtype(batch)
            wanted = [own if each == low else each for each in given]
        remaining = iter(wanted)
        return trees.map_tensors(result, lambda tensor: tensor.to(next(remaining)))

    def _low_dtype(self) -> torch.dtype | None:
        """That of a call which is made now, if anything is cast."""
        settings = self._program.settings
        follows = settings.enabled is None
        is_on = torch.is_autocast_enabled(settings.device) if follows else settings.enabled
        if not (is_on or any(each.rule is Rule.LOWER for each in settings.rulebook.policy.overrides)):
            return None
        return torch.get_autocast_dtype(settings.device) if follows else settings.dtype

    def _own_dtype(self, batch: Batch) -> torch.dtype:
        """float32, unless all floating weights and arguments have one 16-bit dtype."""
        frozen = self._program.weights.by_name()
        weights = (frozen.get(name, each).dtype for name, each in self._program.model.named_parameters())
        dtypes = (each for each in itertools.chain(weights, trees.dtypes(batch.tensors())) if each.is_floating_point)
        first = next(dtypes, torch.float32)
        return first if first in LOW_DTYPES and all(each == first for each in dtypes) else torch.float32


def _outline(graph: "Captured") -> object:
    """What a graph does to tensors, and which of them it returns, without the sizes."""
    nodes = [node for node in graph.lowered.graph.nodes if graphs.tensors_of(node)]
    places = {node: place for place, node in enumerate(nodes)}
    calls = [(node.op != "placeholder" and node.target, *trees.dtypes(graphs.tensors_of(node))) for node in nodes]
    return *calls, *map(places.get, graph.lowered.graph.output_node().all_input_nodes)
