"""Which weights `freeze(compact=True)` stores in the low dtype."""

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import modules, tensors
from amp_fx.module.session import Session
from amp_fx.passes import aliases, marks
from amp_fx.passes.signature import Attribute
from amp_fx.policy import Rule
from amp_fx.support import magnitudes, source
from amp_fx.support.devices import dtype_name


def choose(session: Session) -> tuple[set[str], set[str]]:
    """The names of the weights to round, and of those that must stay as they are, even if they are only ever cast."""
    dtype, exempt = session.settings.dtype, _overridden(session) | _seen_in_graphs(session)
    weights = {
        name: each
        for name, each in session.model.named_parameters(remove_duplicate=False)
        if each.dim() >= 2 and each.dtype == torch.float32 and type(each) is nn.Parameter
    }
    whole = {id(each) for name, each in weights.items() if name in exempt}
    unfit = [name for name, each in weights.items() if id(each) not in whole and not _fits(each, dtype)]
    if unfit:
        more = f" and {len(unfit) - 1} more" * (len(unfit) > 1)
        source.warn(
            f"compact=True keeps {unfit[0]!r}{more} in float32: the values do not fit the range of {dtype_name(dtype)}."
        )
    return {name for name, each in weights.items() if id(each) not in whole} - {*unfit}, set(unfit)


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    peak = 0 if weight.is_meta or tensors.is_fake(weight) else magnitudes.peak(weight)
    return peak == 0 or torch.finfo(dtype).tiny <= peak <= torch.finfo(dtype).max


def _overridden(session: Session) -> set[str]:
    """The tensors whose innermost module with a region has casting off."""
    is_off = {"": False}
    for path, _ in session.model.named_modules(remove_duplicate=False):
        enabled = session.regions[path].enabled if path in session.regions else None
        is_off[path] = is_off[path.rpartition(".")[0]] if enabled is None else not enabled
    names = (name for name, _, _ in modules.tensor_slots(session.model, remove_duplicate=False))
    return {name for name in names if is_off[name.rpartition(".")[0]]}


def _seen_in_graphs(session: Session) -> set[str]:
    """The tensors that a graph writes to, or gives to a call that is overridden to fp32."""
    rulebook, found = session.settings.rulebook, set()

    def is_overridden(node: fx.Node) -> bool:
        if (decision := marks.decision_of(node)) is None:
            return False
        is_off = rulebook.disabling_override(decision.site.overrides) is not None
        return is_off or (decision.is_override and decision.rule is Rule.FP32)

    for lowered in (each.lowered for each in session.graphs):
        read = [each for node in lowered.graph.nodes if is_overridden(node) for each in node.all_input_nodes]
        needed = aliases.written(lowered.graph) | aliases.of(lowered.graph, read)
        inputs = zip(lowered.graph.find_nodes(op="placeholder"), lowered.signature.inputs, strict=True)
        found |= {each.origin.name for node, each in inputs if node in needed and isinstance(each.origin, Attribute)}
    return found
