"""Shows a watcher where each module begins and ends, also in a flat graph, whose nodes only name their modules."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import fx, nn

from amp_fx.capture import flat_graphs
from amp_fx.compat import graphs
from amp_fx.support.threads import PerThread

Visit = Callable[[str, object], None]  # takes the path of a module, and its inputs or its outputs

_watcher: PerThread[tuple[Visit, Visit]] = PerThread()


@contextlib.contextmanager
def watching(model: nn.Module, enter: Visit, leave: Visit) -> Iterator[None]:
    """Call `enter` and `leave` for each module below `model`, on this thread."""
    with contextlib.ExitStack() as hooks, _watcher.set((enter, leave)):
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                before, after = functools.partial(_before, enter, path), functools.partial(_after, leave, path)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield


def _before(visit: Visit, path: str, module: nn.Module, args: object, kwargs: object) -> None:
    visit(path, (args, kwargs))


def _after(visit: Visit, path: str, module: nn.Module, args: object, result: object) -> None:
    visit(path, result)


def mark_in(model: nn.Module) -> None:
    """Add the calls that `watching` needs to a copy of the user's model, if that is a flat graph."""
    if not graphs.has_own_graph(model):
        return
    calls: dict[tuple[str, str], dict[fx.Node, None]] = {}  # the nodes of each call of each module, outermost first
    for node in model.graph.nodes:
        for call in flat_graphs.traced_away(node).items():
            calls.setdefault(call, {})[node] = None
    outputs = {call: [node for node in nodes if node.users.keys() - nodes] for call, nodes in calls.items()}
    for call, nodes in calls.items():
        given = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes if operand not in nodes)
        with model.graph.inserting_before(first := min(nodes)):
            inputs = [operand for operand in given if operand.op != "get_attr" and operand < first]
            model.graph.call_function(_passed, (0, call[1], inputs))
        with model.graph.inserting_after(max(nodes)):
            model.graph.call_function(_passed, (1, call[1], outputs[call]))
    model.recompile()


def _passed(end: int, path: str, values: list[object]) -> None:
    if not torch.compiler.is_dynamo_compiling() and _watcher.value is not None:
        _watcher.value[end](path, values)
