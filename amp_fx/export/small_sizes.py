"""Checks for the sizes of 0 and 1 at which a traced graph would be wrong.

A tracer rules those out without a word: `if x.size(1) > 1` leaves no condition behind. Most graphs hold for them all
the same, so they are tried against the model itself:

1. each size at 1;
2. each size at 0, if the model has tested any;
3. small sizes together, where they would turn a test of the model's the other way.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from torch import SymBool
from torch.export import ExportedProgram

from amp_fx.compat import programs, tensors
from amp_fx.export import caches, reference
from amp_fx.export.reference import Reference
from amp_fx.support.batches import Batch

Symbol = Any  # of sympy's, which is loaded only with a tracer


def add_checks(
    exported: ExportedProgram,
    model: Reference,
    example: Batch,
    tests: Iterable[tuple[SymBool, bool]],
    tried: Container[tuple[int, int]] = (),
) -> None:
    """`tests` are the model's own, with their outcomes. The inputs and dimensions that are `tried` are left out."""
    import sympy

    inputs, leaves = programs.user_inputs(exported), tensors.tree_leaves((example.args, example.kwargs))
    found = programs.dynamic_sizes(exported).items()
    places = {size: where for size, where in found if not any(place in tried for place in where)}
    conditions = {test.node.expr if outcome else ~test.node.expr for test, outcome in tests}

    def holds(sizes: Mapping[Symbol, int]) -> bool:
        batch = resized(example, {place: sizes[size] for size in sizes for place in places[size]})
        return reference.agrees(exported, model, batch, may_raise=True)

    for size, ((index, dim), *_) in places.items():
        least = next((small + 1 for small in ((1, 0) if conditions else (1,)) if not holds({size: small})), None)
        if least is not None:
            message = f"{inputs[index].name} must have size at least {least} in dimension {dim}"
            programs.require(exported, sympy.Ge(size, least, evaluate=False), message)
    usual = {size: leaves[index].shape[dim] for size, ((index, dim), *_) in places.items()}
    words = {size: sympy.Symbol(f"{inputs[index].name}.size({dim})") for size, ((index, dim), *_) in places.items()}
    for condition in sorted(conditions, key=str):
        is_joint = 1 < len(condition.free_symbols) <= 4 and condition.free_symbols <= usual.keys()
        if is_joint and not all(map(holds, _turning(condition, usual))):
            programs.require(exported, condition, f"the sizes of the inputs must satisfy {condition.xreplace(words)}")


def _turning(condition: Symbol, usual: Mapping[Symbol, int]) -> Iterator[dict[Symbol, int]]:
    """The least and the greatest small sizes for which `condition` is false."""
    symbols = sorted(condition.free_symbols, key=str)
    choices = itertools.product(*(sorted({1, 2, usual[symbol]}) for symbol in symbols))
    candidates = (dict(zip(symbols, sizes, strict=True)) for sizes in choices if 1 in sizes)
    false = [sizes for sizes in candidates if not condition.subs(sizes)]
    yield from false[:1] + false[1:][-1:]


def resized(example: Batch, sizes: Mapping[tuple[int, int], int]) -> Batch:
    """`example` with these sizes, by input and dimension."""
    leaves, tree = tensors.tree_flatten((example.args, example.kwargs))
    for (index, dim), size in sizes.items():
        leaves[index] = caches.resized(leaves[index], dim, size)
    return Batch(*tensors.tree_unflatten(leaves, tree))
