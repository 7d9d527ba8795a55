"""Calls that have the sizes and values of the example, and that the model's Python can still tell from it.

No tracer sees `a is b` or `isinstance(pair, list)`, so the model is run both ways.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from amp_fx.compat import graphs, programs, tensors
from amp_fx.export import modes, reference
from amp_fx.export.modes import Mode
from amp_fx.export.reference import Reference
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError


def told_apart(exported: ExportedProgram, model: Reference, example: Batch, *, asks_about_layout: bool) -> Mode:
    """The modes whose change gives another result. A model that raises gives none."""
    found, model = Mode(0), model.beside(exported)
    if not reference.can_run(exported, example):
        return found
    usual = functools.cache(lambda: model.result(example))
    for mode, changed, like in _pairs(example, asks_about_layout):
        with contextlib.suppress(Exception):
            rerun = functools.partial(model.result, changed)
            if not reference.matches(rerun, rerun(), usual() if like is example else model.result(like)):
                found |= mode
    if Mode.KEYWORD_ORDER in found:
        raise AmpFxError(
            "The model depends on the order of its keyword arguments, which a graph cannot see. "
            "Make it look them up by name, or pass them by position."
        )
    return found


def _pairs(example: Batch, asks_about_layout: bool) -> Iterator[tuple[Mode, Batch, Batch]]:
    """Two calls that differ only in one mode."""
    if len(example.kwargs) > 1:
        yield Mode.KEYWORD_ORDER, Batch(example.args, dict(reversed(example.kwargs.items()))), example
    swapped = Batch(tuple(map(_swapped, example.args)), {key: _swapped(given) for key, given in example.kwargs.items()})
    if (
        tensors.tree_flatten((swapped.args, swapped.kwargs))[1]
        != tensors.tree_flatten((example.args, example.kwargs))[1]
    ):
        yield Mode.SEQUENCES, swapped, example
    first: dict[object, Tensor] = {}
    merged = example.map(lambda tensor: first.setdefault(modes.kind_of(tensor), tensor))
    if len(first) < len(tensors.tensors_in((example.args, example.kwargs))):
        yield Mode.IDENTITY, merged, Batch(*tensors.tree_map_only(Tensor, torch.clone, (merged.args, merged.kwargs)))
    for relaid in (Tensor.contiguous, _channels_last, _by_columns) if asks_about_layout else ():
        yield Mode.LAYOUT, example.map(relaid), example


def _swapped(value: Any) -> Any:
    """With a list for each tuple, and a tuple for each list."""

    def is_sequence(part: object) -> bool:
        return type(part) in (list, tuple)

    def swap(part: Any) -> object:
        return (tuple if type(part) is list else list)(map(_swapped, part)) if is_sequence(part) else part

    return tensors.tree_map(swap, value, is_leaf=is_sequence)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def _by_columns(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def conditions(program: ExportedProgram, matters: Mode) -> Iterator[str]:
    """What a `.pt2` file must check of its flat `args`, in Python. It tells a list from a tuple by itself."""
    values = dict(enumerate(map(graphs.value_of, programs.user_inputs(program))))
    for place, value in values.items():
        if isinstance(value, int | float):  # 1 equals 1.0 and True
            yield f"str(args[{place}]) == '{value}'"
    given = {f"args[{place}]": value for place, value in values.items() if isinstance(value, Tensor)}
    for name, tensor in given.items() if Mode.LAYOUT in matters else ():
        yield f"{name}.permute({tensor.dim_order()}).is_contiguous()"
    for one, other in itertools.combinations(given, 2) if Mode.IDENTITY in matters else ():
        if modes.kind_of(given[one]) == modes.kind_of(given[other]):
            yield f"{one} is not {other}"
