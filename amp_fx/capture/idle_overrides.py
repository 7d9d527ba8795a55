"""Warnings for overrides that have no effect on a captured graph."""

from torch import fx, nn

from amp_fx.passes import marks
from amp_fx.policy import Rule
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime import module_regions
from amp_fx.support import source


def warn_of_operators(rulebook: Rulebook) -> None:
    """For a graph of the whole model, in which no call is the operator that an override names."""
    for each in rulebook.idle_overrides():
        source.warn(
            f"The override of {each} has no effect here: no call reaches it, except in place or inside an operator "
            "that has a rule. amp_fx.explain names the operators that have."
        )


def warn_of_modules(graph: fx.Graph, examples: list[object], model: nn.Module) -> None:
    """For a module whose weights are taken without a call. `examples` are the real inputs of the graph."""
    users = {
        id(each): list(node.users) for node, each in zip(graph.find_nodes(op="placeholder"), examples, strict=True)
    }
    overridden = module_regions.in_force.value
    for path, module in model.named_modules() if overridden else ():
        _, rule = (overridden or {}).get(id(module), (None, None))
        if rule is None or rule.rule not in (Rule.FP32, Rule.KEEP) or module_regions.is_inside(rule):
            continue
        uses = [node for weight in module.parameters() for node in users.get(id(weight), ())]
        casts = [node for node in uses if (found := marks.conversion_of(node)) and found.is_ours]
        if casts and not any(map(module_regions.overrides_at, uses)):
            source.warn(
                f"The override of {path!r} has no effect here: the model uses that module's weights without calling "
                f"it. Override the module that uses them.{source.of_node(casts[0]).suffix}"
            )
