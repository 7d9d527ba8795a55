"""`freeze`: an inference copy whose weights are cast once."""

import contextlib

from torch import fx, nn

from amp_fx.module import examples, rounding, views
from amp_fx.module.mixed import module_for, session_of
from amp_fx.module.models import with_own_modules
from amp_fx.module.session import Session
from amp_fx.runtime.frozen_weights import FrozenWeights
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
    is_known = _learn_needs(frozen)
    rounded = weights.round(*rounding.choose(frozen), frozen.settings.dtype) if compact else {}
    weights.separate(rounded, narrow=is_known)
    frozen.forget_graphs() if compact else frozen.forget_views()  # graphs have read the rounded weights as they were
    if frozen.example is not None and frozen.settings.capture is not False and not weights.is_narrowing_pending:
        examples.prepare(frozen, frozen.example)  # which makes the constants
    return module_for(frozen, like=mixed)


def _learn_needs(frozen: Session) -> bool:
    """Find out how the weights are read. If that takes a real call, the first one does it."""
    if frozen.settings.enabled is None:  # any caller may turn casting off
        return True
    if examples.known_paths(frozen):
        return examples.capture_known_calls(frozen)
    with contextlib.suppress(NoGraphError):
        return not views.without_inputs(frozen)[1].opaque_nodes()
    return False
