"""`freeze`: an inference copy whose weights are cast once."""

import contextlib

from torch import fx, nn

from amp_fx.module import rounding
from amp_fx.module.mixed import inside_of, twin, with_program
from amp_fx.module.models import with_own_modules
from amp_fx.module.transformation import Transformation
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
    inside = inside_of(mixed)
    program = inside.program
    training = [path for path, module in program.model.named_modules() if getattr(module, "training", False)]
    if training:
        what = f"its submodule {training[0]!r}" if training[0] else "it"
        raise ArgumentError(f"mixed cannot be frozen, because {what} is in training mode. Call mixed.eval() first.")
    if inside.edited is not None:
        raise ArgumentError("mixed cannot be frozen, because its graph was edited. Freeze it first, and edit the copy.")
    if not isinstance(compact, bool):
        raise ArgumentError(f"compact must be True or False; got {compact!r}.")
    if (stored := program.weights.pickled()) is None:
        weights = FrozenWeights.sharing(with_own_modules(program.model))
    elif compact:
        weights = FrozenWeights(copies.copy_model(program.model, share_memory=True), *stored)
    else:
        return twin(mixed, copies.copy_model(program.model))
    frozen = with_program(mixed, program := program.variant(weights=weights))
    is_known = _learn_needs(inside_of(frozen))
    rounded = weights.round(*rounding.choose(program), program.settings.dtype) if compact else {}
    weights.separate(rounded, narrow=is_known)
    if compact:  # its graphs have read these weights as they were
        program.refresh()
    inside_of(frozen).views.forget()
    if program.example is not None and program.settings.capture and not weights.is_learning:
        program.prepare(program.example)  # which makes the constants
    return frozen


def _learn_needs(frozen: Transformation) -> bool:
    """Find out how the weights are read. If that takes a real call, the first one does it."""
    program = frozen.program
    if program.settings.enabled is None:  # any caller may turn casting off
        return True
    if program.example is not None:
        return program.whole_graph(program.example) is not None
    with contextlib.suppress(NoGraphError):
        return not frozen.views.symbolic()[1].opaque_nodes()
    return False
