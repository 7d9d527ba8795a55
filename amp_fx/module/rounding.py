"""Which weights `freeze(compact=True)` stores in the low dtype."""

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import modules, tensors
from amp_fx.module.program import Program
from amp_fx.passes import aliases, marks
from amp_fx.passes.signature import Attribute
from amp_fx.policy import Rule
from amp_fx.support import magnitudes, source
from amp_fx.support.devices import dtype_name


def choose(program: Program) -> tuple[set[str], set[str]]:
    """The names of the weights to round, and of those that must stay as they are, even if they are only ever cast."""
    dtype, exempt = program.settings.dtype, _overridden(program) | _seen_in_graphs(program)
    weights = {
        name: each
        for name, each in program.model.named_parameters(remove_duplicate=False)
        if each.dim() >= 2 and each.dtype == torch.float32 and type(each) is nn.Parameter
    }
    whole = {id(each) for name, each in weights.items() if name in exempt}
    unfit = [name for name, each in weights.items() if id(each) not in whole and not _fits(each, dtype)]
    if unfit:
        more = f" and {len(unfit) - 1} more" * (len(unfit) > 1)
        source.warn(
            f"compact=True keeps {unfit[0]!r}{more} in float32: the values do not fit the range of {dtype_name(dtype)}."
        )
    return {name for name, each in weights.items() if id(each) not in whole} - {*unfit}, set(unfit)


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    peak = 0 if weight.is_meta or tensors.is_fake(weight) else magnitudes.peak(weight)
    return peak == 0 or torch.finfo(dtype).tiny <= peak <= torch.finfo(dtype).max


def _overridden(program: Program) -> set[str]:
    """The tensors whose innermost module with a rule is not lowered."""
    rules, found = program.overridden(), set()
    kept = {"": False}
    for path, module in program.model.named_modules(remove_duplicate=False):
        rule = rules[id(module)][1].rule if id(module) in rules else None
        kept[path] = kept[path.rpartition(".")[0]] if rule is None else rule is not Rule.LOWER
    for name, _, _ in modules.tensor_slots(program.model, remove_duplicate=False):
        found |= {name} if kept[name.rpartition(".")[0]] else set()
    return found


def _seen_in_graphs(program: Program) -> set[str]:
    """The tensors that a graph writes to, or gives to a call that is overridden to fp32."""
    overrides, found = program.settings.rulebook.policy.overrides, set()

    def is_overridden(node: fx.Node) -> bool:
        if (decision := marks.decision_of(node)) is None:
            return False
        around = [overrides[index].rule for index in decision.site.overrides if not overrides[index].ops]
        return (decision.is_override and decision.rule is Rule.FP32) or (bool(around) and around[-1] is not Rule.LOWER)

    for lowered in (each.lowered for each in program.graphs):
        read = [each for node in lowered.graph.nodes if is_overridden(node) for each in node.all_input_nodes]
        needed = aliases.written(lowered.graph) | aliases.of(lowered.graph, read)
        inputs = zip(lowered.graph.find_nodes(op="placeholder"), lowered.signature.inputs, strict=True)
        found |= {each.origin.name for node, each in inputs if node in needed and isinstance(each.origin, Attribute)}
    return found
