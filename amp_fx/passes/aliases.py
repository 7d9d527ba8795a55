"""Which nodes of a rewritten graph may share memory, and which of them are written to."""

from collections.abc import Collection

from torch import fx

from amp_fx.compat import graphs
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import marks, narrow, probe


def written(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory some call writes to, under any alias."""
    decided = ((node, decision) for node in graph.nodes if (decision := marks.decision_of(node)))
    return of(graph, [probe.operands(node)[place] for node, decision in decided for place in decision.writes])


def of(graph: fx.Graph, nodes: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes that may share memory with any of these, by their values or by the schemas of views."""
    sharing: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        for storage in graphs.storages_of(node):
            sharing.setdefault(storage, []).append(node)
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [alias for storage in graphs.storages_of(node) for alias in sharing.pop(storage, ())]
            pending += [source for source in node.all_input_nodes if _may_alias(node, source)]
            pending += [user for user in node.users if _may_alias(user, node)]
    return found


def _may_alias(user: fx.Node, node: fx.Node) -> bool:
    conversion = marks.conversion_of(user)
    if conversion is not None:
        return conversion.is_reused and user.args[1] is node
    is_view = isinstance(user.target, Op) and user.target.is_view and user.all_input_nodes[0] is node
    return is_view or narrow.is_view_of(user, node)
