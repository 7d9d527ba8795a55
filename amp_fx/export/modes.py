"""What a call depends on beside its arguments' values, and the checks that hold a plain graph to it.

A tracer fixes these without a word. So where the model may have looked at one, it is traced again with that changed.
Each check is computed from a tensor, since `torch.load` traces a GraphModule again, and drops any that is not.
"""

import enum
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from amp_fx.compat import graphs, modules, programs, tensors
from amp_fx.passes import checks, marks
from amp_fx.policy.settings import Settings
from amp_fx.support.batches import Batch

FLAG_HOLDER = "amp_mode"  # an empty submodule, which `train()` and `eval()` reach


class Mode(enum.Flag):
    """Things that the model's Python can ask about."""

    TRAINING = enum.auto()
    GRAD = enum.auto()
    HISTORY = enum.auto()  # whether the arguments require grad
    KEY_ORDER = enum.auto()  # of the dictionaries among the arguments
    # These are found by `lookalikes`, in real runs.
    KEYWORD_ORDER = enum.auto()
    SEQUENCES = enum.auto()  # whether each is a list or a tuple
    IDENTITY = enum.auto()  # whether two arguments are one tensor
    LAYOUT = enum.auto()  # the strides of the arguments


def kind_of(tensor: Tensor) -> object:
    """Two arguments can be one tensor only if this is equal."""
    return tensor.dtype, tensor.dim()


def possible(model: nn.Module, names: Collection[str], example: Batch, *, asks_about_history: bool) -> Mode:
    """Those that may matter to a model whose code spells these `names`."""
    found = Mode.GRAD | Mode.HISTORY if asks_about_history else Mode(0)
    if "training" in names or any(map(_may_ask_for_mode, model.modules())):
        found |= Mode.TRAINING
    if "is_grad_enabled" in names:
        found |= Mode.GRAD
    values = (*example.args, *example.kwargs.values())
    if tensors.tree_flatten(_reversed(values))[1] != tensors.tree_flatten(values)[1]:
        found |= Mode.KEY_ORDER
    return found


def _may_ask_for_mode(module: nn.Module) -> bool:
    """PyTorch's own code has no part in `names`."""
    code = getattr(type(module).forward, "__code__", None)
    is_asking = code is not None and "training" in code.co_names
    return is_asking or modules.has_hooks(module) or parametrize.is_parametrized(module)


def those_that_matter(candidates: Mode, known: Mode, is_same_with: Callable[[Mode], bool]) -> Mode:
    """`known`, and each of `candidates` that changes the trace, alone or together with others."""
    for count in range(1, len(candidates) + 1):
        for together in itertools.combinations(candidates, count):
            mode = Mode(sum(flag.value for flag in together))
            if not mode & known and not is_same_with(mode):
                known |= together[-1]
    return known


def changed(example: Batch, mode: Mode) -> Batch:
    """The arguments, as far as `mode` is about them."""
    if Mode.KEY_ORDER in mode:
        example = Batch(_reversed(example.args), {name: _reversed(value) for name, value in example.kwargs.items()})
    if Mode.HISTORY in mode:
        example = example.map(lambda x: x.detach().requires_grad_(x.is_floating_point() and not x.requires_grad))
    return example


def _reversed(value: Any) -> Any:
    def is_ordered(part: object) -> bool:
        return type(part) in (dict, OrderedDict)

    def reverse(part: Any) -> object:
        return type(part)((key, _reversed(item)) for key, item in reversed(part.items())) if is_ordered(part) else part

    return tensors.tree_map(reverse, value, is_leaf=is_ordered)


def is_training_in(module: fx.GraphModule) -> Mode:
    """`TRAINING`, if an operator shows that it matters."""
    nodes = graphs.all_nodes(module)
    return (
        Mode.TRAINING
        if any(programs.has_training_mode(n) or programs.is_in_training_mode(n) for n in nodes)
        else Mode(0)
    )


def uncast_dtype(module: fx.GraphModule, settings: Settings) -> torch.dtype:
    """A dtype that autocast leaves alone only where it would leave the whole graph alone."""
    device, sites = (
        settings.device,
        {found.site.state for found in map(marks.decision_of, graphs.all_nodes(module)) if found},
    )
    is_alike = all(device in state.enabled and state.dtype(device) == settings.dtype for state in sites)
    return settings.dtype if settings.rulebook.is_native and sites and is_alike else torch.float32


def add_checks(module: fx.GraphModule, matters: Mode, settings: Settings, *, is_traced_again: bool) -> None:
    """Raise under an autocast that would cast again, and in another mode than that of the trace, if it `matters`."""
    graph, checker = module.graph, checks.Checker(module.graph)
    inputs = [node for node in graph.nodes if checks.is_argument(node) and isinstance(graphs.value_of(node), Tensor)]
    held = (
        node
        for node in graph.find_nodes(op="get_attr")
        if isinstance(graphs.attribute(module, node.target), nn.Parameter)
    )
    if (anchor := next(itertools.chain(inputs, held), None)) is None:
        return
    tensor: Any = checker.proxy(anchor)
    with graph.inserting_before(checks.first_call(graph, [anchor, *inputs])):
        probe = tensor.new_empty(1, dtype=(dtype := uncast_dtype(module, settings)))
        holds = checker.call(getattr, checker.call(torch.prelu, probe, probe), "dtype") == dtype
        checker.require(holds, "This graph has its own precisions, which autocast would change. Call it outside.")
        if Mode.TRAINING in matters:
            made, wanted = ("training", "eval") if module.training else ("eval", "train")
            message = f"This graph was made in {made} mode. Make another after model.{wanted}()."
            checker.require(_training(module, checker, tensor, is_traced_again) == module.training, message)
        if Mode.GRAD in matters:
            message = "The model computes something else with grad off. Make another graph, of the frozen module."
            checker.require((tensor.new_empty(0, dtype=torch.float32).requires_grad_() * 1).requires_grad, message)
        for node in inputs if Mode.HISTORY in matters else ():
            flag = graphs.value_of(node).requires_grad
            message = f"{node.name} must have requires_grad={flag}, as it had when the graph was made"
            checker.require(checker.proxy(node).requires_grad == flag, message)
        for node in inputs if Mode.LAYOUT in matters else ():
            message = f"The model looks at strides, so {node.name} must be laid out in memory as the example was."
            checker.require(checker.proxy(node).permute(graphs.value_of(node).dim_order()).is_contiguous(), message)
        for one, other in itertools.combinations(inputs, 2) if Mode.IDENTITY in matters else ():
            if kind_of(graphs.value_of(one)) == kind_of(graphs.value_of(other)):
                message = f"The model takes another path if {one.name} and {other.name} are one tensor. Clone one."
                is_one = checker.proxy(one).is_set_to(checker.proxy(other))
                is_one.node.meta["val"] = False  # it has no kernel for fake tensors
                checker.require(is_one == 0, message)


def _training(module: fx.GraphModule, checker: checks.Checker, tensor: Any, is_traced_again: bool) -> fx.Proxy:
    if not is_traced_again:
        return checker.create_proxy("get_attr", "training", (), {})
    module.add_module(FLAG_HOLDER, nn.Module().train(module.training))
    holder = checker.create_proxy("get_attr", FLAG_HOLDER, (), {})
    return (tensor.stride()[:0] + (holder,))[0].training  # noqa: RUF005 (a tuple that is a node)
