"""Carries what the nodes of a model that is itself a GraphModule know, over to the nodes that are traced from them."""

from collections.abc import Iterable

from torch import fx, nn

from amp_fx.compat import graphs
from amp_fx.passes import marks
from amp_fx.runtime import flat_graphs
from amp_fx.support import source


def restore(nodes: Iterable[fx.Node], model: nn.Module) -> None:
    """Each node gets the metadata of earlier passes and, if the whole model is one graph, its module and line."""
    sources = [each for each in model.modules() if graphs.has_own_graph(each)]
    lines = {line: (node, each) for each in sources for line, node in flat_graphs.nodes_by_line(each).items()}
    for node in nodes if lines else ():
        for original, owner in filter(None, map(lines.get, source.frames(node))):
            node.meta |= marks.of_other_passes(original)
            if annotations := graphs.annotations(original):
                node.meta["custom"] = marks.without_ours(annotations) | graphs.annotations(node)
            if owner is model and original.meta.get("stack_trace"):
                node.meta["stack_trace"] = original.meta["stack_trace"]
            if owner is model and original.op != "call_module" and graphs.module_calls(original):
                node.meta["nn_module_stack"] = graphs.module_calls(original)
                marks.set_module(node, marks.module_of(original))
