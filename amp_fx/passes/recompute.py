"""Recompute: which of the values that autograd would keep are made again in backward. One is, if

1. it is cheap: a cast, a pointwise operator or a normalisation, at most `_LONGEST` calls away from what is kept;
2. its sources are weights, or are kept anyway, or take less room than it does;
3. no source is overwritten in the graph, or is one that the caller may overwrite and eager would not have kept;
4. it is not small, or may not be in another call.

Autograd's graph stays as it is, so gradients add up in the same order. `runtime.tape` carries the plan out.
"""

import collections
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import fx

from amp_fx.compat import graphs, tensors
from amp_fx.passes import aliases, marks, memory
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
    largest = max((value.size for value in _choose(values, 0)[1] if value.savers), default=0)
    kept, made = _choose(values, min(_SMALL, largest // 8))
    for value in made:
        marks.set_in_backward(value.node, Backward.RECOMPUTED)
        for saver in value.savers:
            marks.set_in_backward(saver, Backward.SAVES_RECOMPUTED)
    for value in kept:
        marks.set_in_backward(value.node, Backward.KEPT)


def _choose(values: list[Value], small: int) -> tuple[set[Value], dict[Value, _Way]]:
    """What is kept, and how the rest is made."""
    kept = {value for value in values if value.savers and (_is_small(value, small) or not _can_remake(value))}
    made: dict[Value, _Way] = {}
    for value in values:
        if value.savers and value not in kept:
            way = _cheapest(value, kept, made, _LONGEST) or _Way(frozenset({value}))
            kept |= way.keeps
            made |= {step: made.get(step, way) for step in way.makes}
    return kept, made


def _is_small(value: Value, small: int) -> bool:
    """Whether `value` is small in every call. A symbolic size may be far larger in the next."""
    return value.size <= small and all(map(tensors.has_fixed_shape, graphs.tensors_of(value.node)))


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
    writes_elsewhere = bool(_written(value.node)) and not _is_in_place(value)
    return value.is_cheap and not value.is_shared and (not writes_elsewhere or _updates_statistics(value.node))


def _is_in_place(value: Value) -> bool:
    return bool(value.sources) and value.sources[0].is_overwritten and _written(value.node) == {0}


def _written(node: fx.Node) -> frozenset[int]:
    decision = marks.decision_of(node)
    return decision.writes if decision else frozenset()


def _updates_statistics(node: fx.Node) -> bool:
    return node.target in _STATISTICS and len(node.args) > 5 and node.args[5] is True


def _cheapest(value: Value, kept: set[Value], made: dict[Value, _Way], steps: int) -> _Way | None:
    """The way to have `value` in backward that keeps least, or None if there is no way."""
    if value in kept or value.is_weight:
        return None if value.is_overwritten else _Way()
    if value in made:
        return made[value]
    can_keep = not value.is_overwritten and (bool(value.savers) or not value.is_shared)
    keeping = _Way(frozenset({value})) if can_keep else None
    if not steps or not _can_remake(value):
        return keeping
    ways = [_cheapest(source, kept, made, steps - 1) for source in value.sources]
    if None in ways:
        return keeping
    keeps = frozenset().union(*(way.keeps for way in ways if way))
    makes = frozenset({value}).union(*(way.makes for way in ways if way))
    is_better = len(makes) <= _LONGEST and sum(source.size for source in keeps - kept) < value.size
    return _Way(keeps, makes) if is_better or (keeping is None and len(makes) <= _LONGEST) else keeping


def run_on_tape(graph: fx.Graph) -> None:
    """In the graph that runs, send the marked calls through a `Tape`."""
    marked = [node for node in graph.nodes if marks.in_backward(node) - {Backward.KEPT}]
    if not marked:
        return
    written, exposed = aliases.written(graph), _exposed(graph)
    casts = {next(iter(node.users)): node for node in marked if _has_one_use_of_a_weight(node, written)}
    with graph.inserting_before(marked[0]):
        tape = graph.call_function(Tape.start)
    spared = set(casts.values())
    for node in (call for call in marked if call not in spared):
        function, decided = graphs.as_function(node), marks.in_backward(node)
        if node in casts:
            function, given = Tape.sparing_cast(function, node.args.index(casts[node])), [tape, casts[node].args[0]]
        else:
            remake = _remake(node) if Backward.RECOMPUTED in decided else None
            for source in _sources(node, remake) if remake else ():
                if source in exposed:
                    with graph.inserting_before(node):
                        graph.call_function(Tape.protect, (tape, source))
            function, given = Tape.wrapping(function, remake, Backward.SAVES_RECOMPUTED in decided), [tape]
        graphs.retarget(node, function)
        node.args = (*given, *node.args)


def _exposed(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that code outside the graph can reach, beside the weights."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if not memory.is_weight(node)]
    reached = aliases.of(graph, [*inputs, *graph.output_node().all_input_nodes])
    return {node for node in reached if isinstance(graphs.value_of(node), torch.Tensor)}


def _sources(node: fx.Node, remake: Remake) -> list[fx.Node]:
    left_out = [node.args[place] for place in remake.left_out]
    return [source for source in node.all_input_nodes if source not in left_out]


def _has_one_use_of_a_weight(node: fx.Node, written: set[fx.Node]) -> bool:
    """Whether `node` casts a weight for one call, which saves that cast and is not itself made again."""
    conversion, source = marks.conversion_of(node), node.all_input_nodes[:1]
    if conversion is None or not conversion.is_ours or len(node.users) != 1 or not memory.is_weight(source[0]):
        return False
    user = next(iter(node.users))
    is_only_saved = marks.in_backward(user) - {Backward.KEPT} == {Backward.SAVES_RECOMPUTED}
    return is_only_saved and node in user.args and written.isdisjoint((node, *source))


def _remake(node: fx.Node) -> Remake:
    conversion = marks.conversion_of(node)
    if conversion is not None and conversion.is_ours:
        return Remake(lambda source, *_: source.to(dtype=conversion.dtype))
    if _updates_statistics(node):
        return Remake(graphs.as_function(node), left_out=_STATISTICS[node.target])
    return Remake(graphs.as_function(node), is_in_place=bool(_written(node)))
