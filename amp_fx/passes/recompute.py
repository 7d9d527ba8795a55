"""Recompute: which of the values that autograd would keep are made again in backward. One is, if

1. it is cheap: a cast, a pointwise operator or a normalisation, at most `_LONGEST` calls away from what is kept;
2. its sources are weights, or are kept anyway, or take less room than it does;
3. no source is overwritten in the graph, or is one that the caller may overwrite and eager would not have kept;
4. it is not small.

Autograd's graph stays as it is, so gradients add up in the same order. `runtime.tape` carries the plan out.
"""

import collections
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import fx

from amp_fx.compat import graphs
from amp_fx.passes import marks, memory
from amp_fx.passes.marks import Backward
from amp_fx.passes.memory import Value
from amp_fx.runtime.tape import Remake, Tape

_LONGEST = 6
_SMALL = 1 << 15  # bytes that are not worth the time of a recipe, beside values that are many times larger

# The places of the running statistics, which a second call must not update. `training` is the sixth argument of all.
_STATISTICS = {F.batch_norm: (1, 2), torch.batch_norm: (3, 4), torch.ops.aten.batch_norm.default: (3, 4)}


@dataclass(frozen=True)
class _Way:
    """A way to have a value in backward."""

    keeps: frozenset[Value] = frozenset()
    makes: frozenset[Value] = frozenset()


def mark(graph: fx.Graph) -> None:
    """Mark the calls that are made again, and those that would have kept their results."""
    values = memory.analyse(graph).values
    largest = max((each.size for each in _choose(values, 0)[1] if each.savers), default=0)
    kept, made = _choose(values, min(_SMALL, largest // 8))
    for value in made:
        marks.set_in_backward(value.node, Backward.RECOMPUTED)
        for saver in value.savers:
            marks.set_in_backward(saver, Backward.SAVES_RECOMPUTED)
    for value in kept:
        marks.set_in_backward(value.node, Backward.KEPT)


def _choose(values: list[Value], small: int) -> tuple[set[Value], dict[Value, _Way]]:
    """What is kept, and how the rest is made."""
    kept = {each for each in values if each.savers and (each.size <= small or not _can_remake(each))}
    made: dict[Value, _Way] = {}
    for value in values:
        if value.savers and value not in kept:
            way = _cheapest(value, kept, made, _LONGEST) or _Way(frozenset({value}))
            kept |= way.keeps
            made |= {each: made.get(each, way) for each in way.makes}
    return kept, made


def bytes_kept(graph: fx.Graph) -> dict[fx.Node, int]:
    """What each node leaves allocated for backward. Weights do not count."""
    found = memory.analyse(graph)
    sizes = collections.Counter(found.internal)
    for value in found.values:
        decided = marks.in_backward(value.node)
        if (value.savers or Backward.KEPT in decided) and not value.is_weight and Backward.RECOMPUTED not in decided:
            sizes[value.node] += value.size
    return sizes


def _can_remake(value: Value) -> bool:
    decision = marks.decision_of(value.node)
    writes_elsewhere = decision is not None and len(decision.writes) > _is_in_place(value)
    return value.is_cheap and not value.is_shared and (not writes_elsewhere or _updates_statistics(value.node))


def _is_in_place(value: Value) -> bool:
    return bool(value.sources) and value.sources[0].is_overwritten and _written(value.node) == {0}


def _written(node: fx.Node) -> frozenset[int]:
    decision = marks.decision_of(node)
    return decision.writes if decision else frozenset()


def _updates_statistics(node: fx.Node) -> bool:
    return node.target in _STATISTICS and len(node.args) > 5 and node.args[5] is True


def _cheapest(value: Value, kept: set[Value], made: dict[Value, _Way], steps: int) -> _Way | None:
    """Conditions 1 to 3. None if `value` can neither be kept nor be made."""
    if value in kept or (value.is_weight and not value.is_overwritten):
        return _Way()
    if value in made:
        return made[value]
    can_keep = not value.is_overwritten and (bool(value.savers) or not value.is_shared)
    keeping = _Way(frozenset({value})) if can_keep else None
    if not steps or not _can_remake(value):
        return keeping
    ways = [_cheapest(each, kept, made, steps - 1) for each in value.sources]
    if None in ways:
        return keeping
    keeps = frozenset().union(*(way.keeps for way in ways if way))
    makes = frozenset({value}).union(*(way.makes for way in ways if way))
    is_better = len(makes) <= _LONGEST and sum(each.size for each in keeps - kept) < value.size
    return _Way(keeps, makes) if is_better or (keeping is None and len(makes) <= _LONGEST) else keeping


def run_on_tape(graph: fx.Graph) -> None:
    """In the graph that runs, send the marked calls through a `Tape`."""
    marked = [node for node in graph.nodes if marks.in_backward(node) - {Backward.KEPT}]
    if not marked:
        return
    with graph.inserting_before(marked[0]):
        tape = graph.call_function(Tape.start)
    for node in marked:
        function, remake = (
            graphs.as_function(node),
            _remake(node) if Backward.RECOMPUTED in marks.in_backward(node) else None,
        )
        with graph.inserting_before(node):
            taped = graph.call_function(
                Tape.wrapping(function, remake, Backward.SAVES_RECOMPUTED in marks.in_backward(node)),
                (tape, *node.args),
                node.kwargs,
            )
        graphs.set_value(taped, graphs.value_of(node), like=node)
        node.replace_all_uses_with(taped)
        graph.erase_node(node)


def _remake(node: fx.Node) -> Remake:
    conversion = marks.conversion_of(node)
    if conversion is not None and conversion.is_ours:
        return Remake(lambda source, *_: source.to(dtype=conversion.dtype))
    if _updates_statistics(node):
        return Remake(graphs.as_function(node), left_out=_STATISTICS[node.target])
    return Remake(graphs.as_function(node), is_in_place=bool(_written(node)))
