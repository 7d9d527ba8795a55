"""Warnings for overrides that have no effect on a captured graph."""

from torch import fx, nn

from amp_fx.passes import marks
from amp_fx.passes.lower import Lowered
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime import context, links, regions
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8


def warn_of_operators(rulebook: Rulebook) -> None:
    """For a graph of the whole model, in which no call is the operator that an override names."""
    for idle in rulebook.idle_overrides():
        why = (
            "no call reaches it, except in place or inside an operator that has a rule"
            if idle.ops
            else "nothing there is lowered"
        )
        source.warn(
            f"The override of {idle} has no effect here: {why}. amp_fx.explain names the operators that have rules."
        )


def warn_of_float8(rulebook: Rulebook, lowered: Lowered) -> None:
    """For a graph of the whole model, in which an override to float8 finds no product that it can make."""
    scopes = lowered.float8_scopes() if FLOAT8 in rulebook.dtypes else []
    for index, override in enumerate(rulebook.policy.overrides):
        is_used = any(index in scope or not override.selects_modules for scope in scopes)
        if override.dtype == FLOAT8 and not (
            is_used or lowered.opaque_nodes() or override in rulebook.idle_overrides()
        ):
            source.warn(
                f"The override of {override} has no effect here: all stays in 16 bits. amp_fx.explain says why."
            )


def warn_of_modules(graph: fx.Graph, examples: list[object], model: nn.Module) -> None:
    """For a module whose weights are taken without a call. `examples` are the real inputs of the graph."""
    users = {
        id(example): list(node.users)
        for node, example in zip(graph.find_nodes(op="placeholder"), examples, strict=True)
    }
    call = context.current()
    for path, module in model.named_modules() if call.rulebook.policy.overrides else ():
        region = link.regions.get(call.key) if (link := links.link_of(module)) else None
        if region is None or region.enabled is not False or regions.is_inside(region.override):
            continue
        uses = [node for weight in module.parameters() for node in users.get(id(weight), ())]
        casts = [node for node in uses if (found := marks.conversion_of(node)) and found.is_ours]
        if casts and not any(map(regions.overrides_at, uses)):
            source.warn(
                f"The override of {path!r} has no effect here: the model uses that module's weights without calling "
                f"it. Override the module that uses them.{source.of_node(casts[0]).suffix}"
            )
