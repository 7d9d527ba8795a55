"""The model's own names for the inputs, outputs and axes of an ONNX file. Those of a cache are optimum's."""

import collections
import contextlib
import itertools
import re
from collections.abc import Container
from typing import TYPE_CHECKING

from torch import Tensor

from amp_fx.compat import graphs, programs, tensors
from amp_fx.export import reference, small_sizes
from amp_fx.export.tracing import Trace

if TYPE_CHECKING:
    import onnx_ir

_CACHE_NAMES = ("cache", "past_key_values")
_MOST_TRIALS = 16  # of the sizes that might go with one
_KINDS = ("key", "value")


def rename(graph: "onnx_ir.Graph", trace: Trace) -> None:
    """Change the names in the ONNX `graph` that was made from `trace`."""
    program = trace.exported
    args, kwargs = program.example_inputs
    given = dict(zip((*trace.argument_names[: len(args)], *kwargs), (*args, *kwargs.values()), strict=True))
    leaves = tensors.tree_flatten_with_path(given)[0]
    leaves = leaves if len(leaves) == len(graph.inputs) else [leaf for leaf in leaves if isinstance(leaf[1], Tensor)]
    wanted = {
        value: _name(path, "past_key_values", trace) for value, (path, _) in zip(graph.inputs, leaves, strict=True)
    }
    results = tensors.tree_unflatten(
        graphs.values_in(program.graph.output_node().args[0])[-program.call_spec.out_spec.num_leaves :],
        program.call_spec.out_spec,
    )
    found = tensors.tree_flatten_with_path(results if isinstance(results, dict) else {"output": results})[0]
    found = found if len(found) == len(graph.outputs) else [leaf for leaf in found if isinstance(leaf[1], Tensor)]
    for output, (path, _) in zip(graph.outputs, found, strict=False):
        name = _name(path, "present", trace)
        wanted.setdefault(output, f"{name}_output" if name in wanted.values() else name)
    values = [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in (*values, *graph.initializers.values()):
        if value in wanted:
            value.name = wanted[value]
        elif value.name in wanted.values():
            value.name += "_inner"
    _name_axes(graph, values, _same_sizes(trace))


def _name(path: tensors.KeyPath, for_cache: str, trace: Trace) -> str:
    first, *rest = tensors.key_names(path)
    if first in (*_CACHE_NAMES, trace.cache_name) and len(rest) == 2 and rest[1] in (0, 1):
        return f"{for_cache}.{rest[0]}.{_KINDS[rest[1] == 1]}"
    return "_".join(map(str, (first, *rest)))


def _same_sizes(trace: Trace) -> dict[str, str]:
    """One symbol for each set of sizes that the tracer has kept apart, though the model takes them only together."""
    leaves = tensors.tree_leaves((trace.example.args, trace.example.kwargs))
    places, alike = programs.dynamic_sizes(trace.exported), collections.defaultdict(list)
    for symbol, ((index, dim), *_) in places.items():
        if symbol.is_Symbol and reference.can_run(trace.exported, trace.example):
            alike[dim, leaves[index].shape[dim]].append(symbol)
    model = trace.reference.beside(trace.exported)

    def takes(group: list[object], larger: Container[object], size: int) -> bool:
        lengths = {place: max(size, 2) + (symbol in larger) for symbol in group for place in places[symbol]}
        with contextlib.suppress(Exception):
            return bool(model.result(small_sizes.resized(trace.example, lengths)))
        return False

    same: dict[str, str] = {}
    for (_, size), group in alike.items():
        left = group if len(group) > 1 and takes(group, group, size) else []
        while left:
            parts = (
                {left[0], *more} for count in range(len(left) - 1) for more in itertools.combinations(left[1:], count)
            )
            apart = (
                part
                for part in itertools.islice(parts, _MOST_TRIALS)
                if takes(group, part, size) and takes(group, {*group} - part, size)
            )
            together = next(apart, set(left) if 2 ** (len(left) - 1) <= _MOST_TRIALS else {left[0]})
            same |= dict.fromkeys(map(str, together), str(left[0]))
            left = [symbol for symbol in left if symbol not in together]
    return same


def _name_axes(graph: "onnx_ir.Graph", values: "list[onnx_ir.Value]", same: dict[str, str]) -> None:
    names: dict[str, str] = {}
    for given in sorted(graph.inputs, key=lambda value: "mask" in value.name):
        for axis, size in enumerate(given.shape or ()):
            if not isinstance(size, int) and str(size.value).isidentifier() and size.value not in names:
                name = _axis_name(given.name, axis, len(given.shape))
                equal = [size.value, *(other for other in same if same[other] == same.get(size.value))]
                names |= dict.fromkeys(equal, f"{given.name}_{name}" if name in names.values() else name)
    for value in values:
        if value.shape is not None and not value.shape.is_static():
            value.shape = shape = value.shape.copy()
            for axis, size in enumerate(shape):
                if not isinstance(size, int) and size.value:
                    text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)
                    shape[axis] = int(text) if text.isdigit() else text


def _axis_name(given: str, axis: int, rank: int) -> str:
    if axis == 0:
        return "batch_size"
    if given.startswith("past_key_values."):
        return "past_sequence_length"
    return "sequence_length" if axis == 1 and rank <= 3 else f"{given}_dim_{axis}"
