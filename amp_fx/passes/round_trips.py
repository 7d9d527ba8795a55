"""Round trips: a 16-bit value that is cast to float32 and straight back is the value that it was.

1. With no gradient, the value itself takes the place of the second cast.
2. Where the first cast serves only the second, a view takes the place of both. It stands where the first stood, so
   that gradients arrive in the same order.
3. Otherwise the gradients must still add up in float32, so the second cast stays, and shares the value's memory.

All need the value to be laid out as a cast would be, and that nobody can write to it or to the result.
"""

import torch
from torch import fx

from amp_fx.compat import graphs
from amp_fx.passes import aliases, marks, peephole
from amp_fx.passes.marks import Conversion, Decision
from amp_fx.runtime import casts as runtime
from amp_fx.support.devices import LOW_DTYPES


def drop(graph: fx.Graph, *, may_call_runtime: bool) -> None:
    """Drop the round trips of a rewritten graph, in place."""
    trips = [(node, trip) for node in graph.nodes if (trip := _way_back(node))]
    if not trips:
        return
    written, returned = aliases.written(graph), aliases.of(graph, graph.output_node().all_input_nodes)
    exposed = returned | aliases.of(graph, graph.find_nodes(op="placeholder"))
    for back, (*between, wide) in trips:
        value, users = wide.all_input_nodes[0], list(filter(None, map(marks.decision_of, back.users)))
        is_recorded = any(decision.site.grad for decision in users)
        if {value, wide, back} & written or back in returned or (is_recorded and value in exposed) or not users:
            continue
        if not is_recorded and not graphs.value_of(value).requires_grad:
            graphs.replace(back, value)
        elif all(len(step.users) == 1 for step in (*between, wide)) and _same_grad_mode(wide, back):
            with graph.inserting_before(wide):
                view = graph.call_method("view_as", (value, value))
            marks.inherit_origin(view, wide)
            marks.set_decision(view, Decision(users[0].site, pure=True))
            graphs.set_value(view, graphs.value_of(value), like=back)
            graphs.replace(back, view)
        elif may_call_runtime and is_recorded:
            back.args = (back.args[0], value)
            back.kwargs = {}
            graphs.retarget(back, runtime.reuse_cast)
            marks.set_conversion(back, Conversion(graphs.value_of(value).dtype, is_reused=True))
        for step in (*between, wide):
            if not step.users and not graphs.is_erased(step):
                graph.erase_node(step)


def _way_back(back: fx.Node) -> list[fx.Node] | None:
    """The nodes from `back` to the cast that it undoes, through calls that only return their input."""
    conversion = marks.conversion_of(back)
    if conversion is None or conversion.dtype not in LOW_DTYPES or conversion.is_reused or conversion.is_cached:
        return None
    way = [back.all_input_nodes[0]]
    while way[-1].op.startswith("call_") and peephole.returns_its_input(way[-1]):
        way.append(way[-1].all_input_nodes[0])
    first = marks.conversion_of(way[-1])
    if first is None or first.dtype != torch.float32 or first.is_reused:
        return None
    before, after = graphs.value_of(way[-1].all_input_nodes[0]), graphs.value_of(back)
    is_same = before.dtype == after.dtype and str(before.stride()) == str(after.stride())
    return way if is_same else None


def _same_grad_mode(wide: fx.Node, back: fx.Node) -> bool:
    node = wide
    while node is not back:
        if node.target in (graphs.SET_GRAD_ENABLED, graphs.ENTER_INFERENCE, graphs.EXIT_INFERENCE):
            return False
        node = node.next
    return True
