"""Capture by somebody else's `torch.export`: the part of its graph that the model makes is rewritten in place."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx.capture.captured import Lowered
from amp_fx.compat import exports, graphs, modules, tensors
from amp_fx.passes import fold, one_dtype, plan, rewrite
from amp_fx.passes.regions import Site
from amp_fx.passes.sharing import Form
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime.overlay import Overlay
from amp_fx.runtime.weights import FrozenWeights
from amp_fx.support.errors import AmpFxError


def trace(
    tracer: Any, run: Callable[[], Any], rulebook: Rulebook, snapshot: FrozenWeights | None, uniform_dtypes: bool
) -> tuple[Any, Lowered]:
    """Call `run`, which `tracer` records, and make the casts among the new nodes explicit."""
    site, start = Site.current(), len(tracer.graph.nodes)
    with _widened(tracer, snapshot) as widened:
        result = run()

    def new_nodes() -> list[fx.Node]:
        return list(itertools.islice(tracer.graph.nodes, start, None))

    graphs.drop_metadata_assertions(new_nodes())
    planned = plan.plan([node for node in new_nodes() if node not in widened], tracer.root, site, rulebook)
    named = frozenset(str(each.args[0]) for each in planned.regions.markers if each.target is graphs.ENTER_AUTOCAST)
    lowered = Lowered(
        tracer.graph, rewrite.rewrite(planned, tracer.root, rulebook, Form.EXPORTED), names_region_for=named
    )
    lowered.refuse_opaque("An exported graph cannot run autocast")
    casts = {node: dtype for node in new_nodes() if (dtype := fold.cast_dtype(node, lowered.rewritten))}
    everything = set(new_nodes())
    for node, loss in widened.items():
        narrow = node.all_input_nodes[0]
        if node.users and fold.only_read_as(node, casts, everything) != graphs.value_of(narrow).dtype:
            raise AmpFxError(loss)
        _read_narrow(node, narrow, casts)
    if uniform_dtypes:
        with tensors.no_modes():
            one_dtype.unify_dtypes(new_nodes())
    exports.follow_replacements(tracer)
    return result, lowered


@contextlib.contextmanager
def _widened(tracer: Any, snapshot: FrozenWeights | None) -> Iterator[dict[fx.Node, str]]:
    """Show the model its frozen weights in their original dtype, through casts that are removed again."""
    nodes: dict[fx.Node, str] = {}
    wide: dict[int, Tensor] = {}
    entries = []
    weights = {each.name: each for each in snapshot.weights.values() if each.is_narrowed} if snapshot else {}
    for name, holder, key in modules.tensor_slots(snapshot.model) if snapshot else ():
        if name in weights:
            wide[id(holder[key])] = graphs.TO_COPY(holder[key], dtype=weights[name].dtype)
            nodes[next(iter(reversed(tracer.graph.nodes)))] = weights[name].loss
        if id(holder[key]) in wide:
            entries.append((holder, key, holder[key], wide[id(holder[key])]))
    with Overlay(entries):
        yield nodes


def _read_narrow(wide: fx.Node, narrow: fx.Node, casts: dict[fx.Node, torch.dtype]) -> None:
    dtype = graphs.value_of(narrow).dtype
    pending = list(wide.users)
    wide.replace_all_uses_with(narrow)
    wide.graph.erase_node(wide)
    while pending:
        node = pending.pop()
        if node not in casts:  # a view, which now has the narrow dtype
            pending += node.users
            with tensors.no_modes(), tensors.fake_mode_of(graphs.value_of(narrow)):
                graphs.set_value(
                    node, tensors.tree_map_only(Tensor, lambda each: each.to(dtype), graphs.value_of(node)), like=node
                )
        elif node.args[0] is narrow:  # the cast of a view stays, since it may close gaps
            node.replace_all_uses_with(narrow)
            graphs.note_replacement(node, narrow)
            node.graph.erase_node(node)
