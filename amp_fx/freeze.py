"""`freeze`: an inference copy whose weights are cast once."""

import contextlib
from typing import NamedTuple

import torch
from torch import fx, nn

from amp_fx.module import away, examples, views
from amp_fx.module.mixed import module_for, session_of
from amp_fx.module.models import with_own_modules
from amp_fx.module.session import Session
from amp_fx.passes import aliases, marks
from amp_fx.passes.lower import Attribute
from amp_fx.policy import Rule
from amp_fx.runtime.float8 import Quantised
from amp_fx.runtime.frozen_weights import FrozenWeights
from amp_fx.runtime.narrowing import fits, warn_of_unfit
from amp_fx.runtime.weights import Weight
from amp_fx.support import copies
from amp_fx.support.devices import FLOAT8, LOW_DTYPES
from amp_fx.support.errors import ArgumentError, NoGraphError


def freeze(mixed: nn.Module, *, compact: bool = False) -> fx.GraphModule:
    """Return an independent copy of `mixed` for inference, with the same results, bit for bit.

    A weight that is only used in low precision is stored in low precision alone. Whatever depends
    only on weights is computed once. Tensors that `forward` writes to stay as they are.

    With `compact`, every weight of two or more dimensions is stored in low precision, embeddings too. The results
    are then those of the model with these weights rounded, each to the dtype of its layer.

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
    rounded = weights.round(*_weights_to_round(frozen, learnt)) if compact else {}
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


def _weights_to_round(session: Session, learnt: _Learnt) -> tuple[dict[str, torch.dtype], set[str]]:
    """The dtype of each weight to round, and the names of those that must stay as they are, even if only ever cast."""
    named = dict(session.model.named_parameters(remove_duplicate=False))
    by_region, exempt = _dtypes_of_regions(session), _seen_in_graphs(learnt.session)
    in_region: dict[int, torch.dtype | None] = {}  # a tied weight has one for all its names
    for name, weight in named.items():
        dtype = None if name in exempt else by_region[path := name.rpartition(".")[0]]
        if dtype == FLOAT8 and (learnt.is_complete or isinstance(session.model.get_submodule(path), nn.Embedding)):
            dtype = session.settings.dtype  # for any other, the first call will tell
        in_region[id(weight)] = dtype and in_region.get(id(weight), dtype)
    by_need = {id(named.get(name)): _dtype_by_need(found, session) for name, found in session.frozen_weights.items()}
    dtypes = {
        name: in_region[id(weight)] and (by_need.get(id(weight)) or in_region[id(weight)])
        for name, weight in named.items()
    }
    chosen = {name: dtype for name, dtype in dtypes.items() if dtype and _is_wider(named[name], dtype)}
    unfit = [name for name, dtype in chosen.items() if not fits(named[name], dtype)]
    if unfit:
        warn_of_unfit(unfit, chosen[unfit[0]])
    return {name: dtype for name, dtype in chosen.items() if name not in unfit}, set(unfit)


def _dtype_by_need(weight: Weight, session: Session) -> torch.dtype | None:
    """The dtype that an override has `weight` read in, if there is no other low one."""
    if len(weight.needs) == 1 and isinstance(next(iter(weight.needs)), Quantised):
        return FLOAT8
    low = [dtype for dtype in LOW_DTYPES if dtype in weight.needs]
    return low[0] if len(low) == 1 and low[0] in session.settings.rulebook.dtypes else None


def _is_wider(weight: nn.Parameter, dtype: torch.dtype) -> bool:
    """Whether `weight` is a matrix that can be rounded to `dtype`. Float8 needs scales, and so is left out."""
    wider = {torch.float16: (torch.float32, torch.bfloat16), torch.bfloat16: (torch.float32,)}  # in range
    return weight.dim() >= 2 and weight.dtype in wider.get(dtype, ()) and type(weight) is nn.Parameter


def _dtypes_of_regions(session: Session) -> dict[str, torch.dtype | None]:
    """The low dtype in each module, by its innermost region. None where casting is off."""
    overrides, low = session.settings.rulebook.policy.overrides, session.settings.dtype
    found: dict[str, torch.dtype | None] = {}
    for path, _ in session.model.named_modules(remove_duplicate=False):
        outer, region = found[path.rpartition(".")[0]] if path else low, session.regions.get(path)
        if region is None or region.enabled is None:
            found[path] = outer
        else:
            inherited = outer if outer in LOW_DTYPES else low
            found[path] = (overrides[region.override].dtype or inherited) if region.enabled else None
    return found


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
