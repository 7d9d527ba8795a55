"""Which nodes of a rewritten graph may share memory, and which of them are written to."""

from collections.abc import Collection

from torch import Tensor, fx

from amp_fx.compat import graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes import marks, probe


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
    return is_view or is_view_of(user, node)


def is_view_of(user: fx.Node, node: fx.Node) -> bool:
    """Whether `user` only looks at the memory of `node`, whatever dtype that has."""
    before, after = (tensors.tensors_in(graphs.value_of(end)) for end in (node, user))
    if not after or not before or user.all_input_nodes != [node] or marks.operator_name(user) in marks.CONVERTERS:
        return False
    if any(tensor.dtype != before[0].dtype for tensor in after):
        return False
    # Inlined nodes carry the values of the first composite of their kind, so there the schema must tell.
    unpacks = not isinstance(graphs.value_of(node), Tensor)
    is_view = isinstance(user.target, Op) and user.target.is_view
    return unpacks or is_view or graphs.storages_of(user) <= graphs.storages_of(node)
