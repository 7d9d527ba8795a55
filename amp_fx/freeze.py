"""`freeze`: an inference copy whose weights are cast once."""

import contextlib
from typing import NamedTuple

import torch
from torch import fx, nn

from amp_fx.compat import modules
from amp_fx.module import away, examples, views
from amp_fx.module.mixed import module_for, session_of
from amp_fx.module.models import with_own_modules
from amp_fx.module.session import Session
from amp_fx.passes import aliases, marks
from amp_fx.passes.lower import Attribute
from amp_fx.policy import Rule
from amp_fx.runtime.frozen_weights import FrozenWeights, fits, warn_of_unfit
from amp_fx.support import copies
from amp_fx.support.errors import ArgumentError, NoGraphError


def freeze(mixed: nn.Module, *, compact: bool = False) -> fx.GraphModule:
    """Return an independent copy of `mixed` for inference, with the same results, bit for bit.

    A weight that is only used in low precision is stored in low precision alone. Whatever depends
    only on weights is computed once. Tensors that `forward` writes to stay as they are.

    With `compact`, every weight of two or more dimensions is stored in low precision, embeddings too. The results
    are then those of the model with these weights rounded.

    Example:
        >>> model = torch.nn.Linear(4, 2).eval()
        >>> frozen = amp_fx.freeze(amp_fx.transform(model, "cpu", example_inputs=torch.randn(3, 4)))
        >>> frozen.weight.dtype, model.weight.dtype
        (torch.bfloat16, torch.float32)
    """
    session = session_of(mixed)
    training = [path for path, module in session.model.named_modules() if getattr(module, "training", False)]
    if training:
        what = f"its submodule {training[0]!r}" if training[0] else "it"
        raise ArgumentError(f"mixed cannot be frozen, because {what} is in training mode. Call mixed.eval() first.")
    if session.edit is not None:
        raise ArgumentError("mixed cannot be frozen, because its graph was edited. Freeze it first, and edit the copy.")
    if not isinstance(compact, bool):
        raise ArgumentError(f"compact must be True or False; got {compact!r}.")
    if session.frozen is None:
        weights = FrozenWeights.sharing(with_own_modules(session.model))
    elif compact:
        weights = FrozenWeights(copies.copy_model(session.model, share_memory=True), *session.frozen.state())
    else:
        return module_for(session.derived(copies.copy_model(session.model)), like=mixed)
    frozen = session.succeeded_by(weights.model, frozen=weights)
    frozen.seen = {path: call._replace(grad=False) for path, call in frozen.seen.items()}
    learnt = (
        away.on_device(frozen, _learn_needs, lambda found: found.is_complete)
        if frozen.is_away() and examples.known_paths(frozen)
        else _learn_needs(frozen)
    )
    is_known = learnt.is_complete
    for name, weight in learnt.session.frozen_weights.items() if is_known else ():
        weights.by_name[name].needs |= weight.needs
    if learnt.session.settings.rulebook.simulated:  # cuDNN's kernel reads the float32 values itself
        for path, layer in weights.model.named_modules():
            for name, _ in layer.named_parameters(path) if isinstance(layer, nn.RNNBase) else ():
                weights.by_name[name].needs.add(None)
    rounded = weights.round(*_weights_to_round(frozen, learnt.session), frozen.settings.dtype) if compact else {}
    weights.separate(rounded, narrow=is_known)
    frozen.forget_graphs() if compact else frozen.forget_views()  # graphs have read the rounded weights as they were
    is_ready = frozen.settings.capture is not False and not weights.is_narrowing_pending and not frozen.is_away()
    if is_ready and (example := frozen.example) is not None:
        examples.prepare(frozen, example)  # which makes the constants
    return module_for(frozen, like=mixed)


class _Learnt(NamedTuple):
    session: Session  # whose weights know how they are read
    is_complete: bool


def _learn_needs(frozen: Session) -> _Learnt:
    """Find out how the weights are read. If that takes a real call, the first one does it."""
    if frozen.settings.enabled is None:  # any caller may turn casting off
        return _Learnt(frozen, True)
    if examples.known_paths(frozen):
        return _Learnt(frozen, examples.capture_known_calls(frozen))
    with contextlib.suppress(NoGraphError):
        return _Learnt(frozen, not views.without_inputs(frozen)[1].opaque_nodes())
    return _Learnt(frozen, False)


# Which weights compact=True stores in the low dtype


def _weights_to_round(session: Session, captured: Session) -> tuple[set[str], set[str]]:
    """The names of the weights to round, and of those that must stay as they are, even if they are only ever cast."""
    dtype, exempt = session.settings.dtype, _overridden(session) | _seen_in_graphs(captured)
    wider = (torch.float32, torch.bfloat16) if dtype == torch.float16 else (torch.float32,)  # in range
    weights = {
        name: weight
        for name, weight in session.model.named_parameters(remove_duplicate=False)
        if weight.dim() >= 2 and weight.dtype in wider and type(weight) is nn.Parameter
    }
    whole = {id(weight) for name, weight in weights.items() if name in exempt}
    unfit = [name for name, weight in weights.items() if id(weight) not in whole and not fits(weight, dtype)]
    if unfit:
        warn_of_unfit(unfit, dtype)
    return {name for name, weight in weights.items() if id(weight) not in whole} - {*unfit}, set(unfit)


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

    for lowered in (graph.lowered for graph in session.graphs):
        read = [operand for node in lowered.graph.nodes if is_overridden(node) for operand in node.all_input_nodes]
        needed = aliases.written(lowered.graph) | aliases.of(lowered.graph, read)
        inputs = zip(lowered.graph.find_nodes(op="placeholder"), lowered.signature.inputs, strict=True)
        found |= {given.origin.name for node, given in inputs if node in needed and isinstance(given.origin, Attribute)}
    return found
