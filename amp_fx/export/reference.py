"""What the module itself gives for a call of a plain graph. It runs on a copy that shares the weights."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import exports, graphs, modules, simulation, tensors
from amp_fx.export import caches
from amp_fx.module.mixed import MixedModule, module_for, session_of
from amp_fx.module.session import Dtypes, Exporting, Session
from amp_fx.policy.rulebook import default_policy
from amp_fx.support import copies, distances, snapshots, substitution, trees
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError
from amp_fx.support.reach import Reach

Results = dict[str, Tensor]
_RERUNS, _MOST_VARIATION = 4, 0.02  # `index_add` and its like add in whichever order a GPU's threads arrive


@dataclass(frozen=True)
class Reference:
    """`adapt` turns the arguments of the graph into those of the model."""

    mixed: nn.Module
    reach: Reach  # of the model, with all that its copies share
    adapt: Callable[[Batch], Batch] = lambda batch: batch
    shares_weights: bool = True
    io_dtypes: Dtypes = None

    def result(self, batch: Batch) -> Results:
        """On the path that a tracer takes. No weight requires grad, since a file cannot follow that flag."""
        with exports.on_tracing_path():
            return outcome(self.on_copy(), self.adapt(batch), self.reach)

    def beside(self, exported: torch.export.ExportedProgram) -> "Reference":
        """The same, with weights of its own if the graph has shown that a call writes to them."""
        return replace(self, shares_weights=not writes_to_parameters(exported))

    def on_copy(self) -> MixedModule:
        """A module that a call can write to."""
        session = session_of(self.mixed)
        return self._module(session.derived(copies.scratch(session.model, self.shares_weights).requires_grad_(False)))

    def fill(self, batch: Batch) -> None:
        """Make the call, so that a cache among its arguments is written to."""
        with snapshots.trial(self.reach), torch.no_grad():
            self.on_copy()(*batch.args, **batch.kwargs)

    def in_fp32(self, batch: Batch) -> Results:
        """With casting off, and all in float32. Weights that freezing has rounded stay so."""
        session = session_of(self.mixed)
        model = copies.copy_model(copies.scratch(session.model, self.shares_weights), convert=copies.in_float32)
        for name, weight in session.frozen_weights.items():
            if weight.scales is not None:
                modules.assign(model, name, nn.Parameter(weight.stored.float() * weight.scales, requires_grad=False))
        settings = replace(
            session.settings.with_policy(default_policy(session.settings.device, quiet=True)),
            enabled=False,
            keep_io_types=False,
        )
        module = self._module(session.succeeded_by(model, settings))
        with exports.on_tracing_path(), simulation.without_regions(), substitution.AllInFloat32():
            return outcome(module, self.adapt(batch.map(copies.in_float32)), self.reach)

    def _module(self, session: Session) -> MixedModule:
        session.exporting = Exporting(io_dtypes=self.io_dtypes)
        return module_for(session, like=self.mixed)


def outcome(call: Callable[..., object], batch: Batch, reach: Reach | None = None) -> Results:
    """The tensors that a call returns, by their place. It has the same random numbers each time."""
    with snapshots.trial(reach or Reach({})):
        return results(call, batch)


def results(call: Callable[..., object], batch: Batch) -> Results:
    """The same, with whatever the call changes left so."""
    with torch.no_grad():
        batch = batch.deep_copy()
        found = tensors.tensors_in(plain(call(*batch.args, **batch.kwargs)))
    return {str(place): tensor.clone() for place, tensor in enumerate(found)}


def reach_of(mixed: nn.Module, **others: object) -> Reach:
    """The Python state that a module can change."""
    return Reach({"model": session_of(mixed).model, "a hook": modules.own_hooks(mixed), **others})


def plain(value: object, name: str = "the result") -> object:
    """`value` in tuples, lists and dictionaries. A file that named a library's class would need that library."""
    if isinstance(value, Tensor | bool | int | float | str | torch.SymInt | torch.SymFloat | torch.SymBool | None):
        return value
    if caches.is_cache(value):
        return caches.pairs_of(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(item, name) for item in value)
    if (parts := value if isinstance(value, Mapping) else trees.parts(value, opens_registered=False)) is not None:
        return {key: plain(part, repr(key)) for key, part in parts.items()}
    raise AmpFxError(
        f"A plain graph cannot hold {name}, which is a {type(value).__name__}. Make the model return tensors only; "
        "for a language model, pass use_cache=False in example_kwargs."
    )


def with_dictionaries(value: object) -> Any:
    """An argument, with a dictionary for each mapping, dataclass or namespace that `torch.export` would refuse."""
    if (parts := trees.parts(value, opens_registered=False)) is None:
        return value
    new = {key: with_dictionaries(part) for key, part in parts.items()}
    if tensors.tree_children(value) is None and not isinstance(value, list | tuple):
        return new
    return value if all(map(operator.is_, new.values(), parts.values())) else trees.rebuilt(value, new)


def in_containers_of(example: object, value: object) -> Any:
    """The other way: `value` in the containers that `example` has."""
    if with_dictionaries(example) is example:
        return value
    like, parts = trees.parts(example) or {}, trees.parts(value) or {}
    new = {key: in_containers_of(like[key], part) for key, part in parts.items()}
    return trees.rebuilt(example, new)


# A graph, held against that


def matches(rerun: Callable[[], Results], actual: Results, expected: Results) -> bool:
    """Whether the two have the same bits, or are close where the graph's own kernels vary from run to run."""
    if trees.same_bits(actual, expected):
        return True
    if [tensor.dtype for tensor in actual.values()] != [tensor.dtype for tensor in expected.values()]:
        return False
    is_close = distances.worst_error(actual, expected) <= _MOST_VARIATION
    first = rerun() if is_close else {}
    return is_close and not all(trees.same_bits(rerun(), first) for _ in range(_RERUNS))


def agrees(exported: torch.export.ExportedProgram, model: Reference, batch: Batch, *, may_raise: bool = False) -> bool:
    """Whether the graph gives the model's bits for `batch`. One that cannot run here is taken to."""
    if not can_run(exported, batch):
        return True
    try:
        actual = run_graph(exported, batch)
    except Exception:
        return may_raise
    with contextlib.suppress(Exception):
        return matches(lambda: run_graph(exported, batch), actual, model.beside(exported).result(batch))
    return may_raise and not all(tensor.numel() for tensor in batch.tensors())  # few models take an empty input


def run_graph(exported: torch.export.ExportedProgram, batch: Batch) -> Results:
    """What the graph gives, on a copy that it can write to."""
    return outcome(copies.scratch(exported.module(check_guards=False), not writes_to_parameters(exported)), batch)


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
