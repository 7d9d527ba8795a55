"""Where the inputs and outputs of a Dynamo graph come from and go to, seen from the model's caller."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx.capture.captured import Captured
from amp_fx.compat import modules, tensors
from amp_fx.support import results
from amp_fx.support.batches import Batch

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Output:
    """Stands for the graph's output at this place."""

    place: int


@dataclass(frozen=True)
class Argument:
    """Stands for the leaf of `(args, kwargs)` at this key path."""

    path: tuple[Any, ...]


@dataclass(frozen=True)
class Layout:
    """Inputs are known by their place. `result` is None unless the graph can stand in for the whole call."""

    attributes: dict[int, str]
    constants: dict[int, Tensor]
    is_complete: bool = False
    arguments: dict[int, Argument] = field(default_factory=dict)
    signature: tuple[int, tuple[str, ...]] = (0, ())  # how many arguments were positional; the keywords
    result: tuple[list[Any], tensors.TreeSpec] | None = None
    result_dtypes: list[torch.dtype] | None = None


def of_inputs(captured: Captured, inputs: tuple[Any, ...], model: nn.Module) -> Layout:
    """What can be told when the graph is first about to run."""
    names = {id(holder[key]): name for name, holder, key in reversed(list(modules.tensor_slots(model)))}
    own = {place: each for place, each in enumerate(inputs) if isinstance(each, Tensor)}
    if captured.is_whole:
        own = {place: each for place, each in own.items() if place not in captured.argument_places}
    attributes = {place: names[id(each)] for place, each in own.items() if id(each) in names}
    constants = {place: each for place, each in own.items() if captured.is_whole and place not in attributes}
    return Layout(attributes, constants)


def completed(
    captured: Captured, inputs: tuple[Any, ...], outputs: Any, batch: Batch, result: Any, had_side_effects: bool
) -> Layout:
    """The rest, once Dynamo has built the model's `result` from the graph's `outputs`."""
    paths, _ = tensors.tree_flatten_with_path((batch.args, batch.kwargs))
    given = {id(leaf): Argument(path) for path, leaf in reversed(paths) if isinstance(leaf, Tensor)}
    produced = {id(each): Output(place) for place, each in reversed(list(enumerate(outputs)))}
    leaves, spec = tensors.tree_flatten(result)
    found = [produced.get(id(leaf)) or given.get(id(leaf)) or leaf for leaf in leaves]
    tensor_places = [place for place in captured.argument_places if isinstance(inputs[place], Tensor)]
    stands_alone = (
        captured.side_effects is not None
        and not had_side_effects
        and all(isinstance(each, (Output, Argument, *_LITERALS)) for each in found)
        and all(produced[id(each)] in found for each in outputs)
        and all(id(inputs[place]) in given for place in tensor_places)
    )
    return replace(
        captured.layout,
        is_complete=True,
        arguments={place: given[id(inputs[place])] for place in tensor_places if id(inputs[place]) in given},
        signature=(len(batch.args), tuple(batch.kwargs)),
        result=(found, spec) if stands_alone else None,
        result_dtypes=results.dtypes(result),
    )
