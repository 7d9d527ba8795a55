"""Regions: from the markers in a graph to the state in which each node runs.

The markers are:
1. `_enter_autocast` and `_exit_autocast`, which must nest.
2. `torch.set_autocast_*` and the nesting count, whose effects can outlast the graph.
3. Changes of grad mode and inference mode. These stay in the graph.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from amp_fx.compat import graphs
from amp_fx.compat.state import State
from amp_fx.runtime.regions import overrides_at
from amp_fx.support import devices, source
from amp_fx.support.errors import AmpFxError


@dataclass(frozen=True)
class CallSite:
    """All that the place of a call contributes to its precision."""

    state: State
    grad: bool
    inference: bool = False
    overrides: tuple[int, ...] = ()  # those whose modules are running, outermost first

    @staticmethod
    def current() -> "CallSite":
        """The site of the caller."""
        return CallSite(State.current(), torch.is_grad_enabled(), torch.is_inference_mode_enabled())


@dataclass(frozen=True)
class Regions:
    """The site of each node, in the order of the graph."""

    sites: dict[fx.Node, CallSite]
    markers: list[fx.Node]  # to be removed
    final: State


def resolve(nodes: Iterable[fx.Node], site: CallSite) -> Regions:
    """Follow the markers through `nodes`, which start in `site`. Changes no graph."""
    sites, markers = {}, []
    inherited = site.overrides
    entered: list[tuple[fx.Node, CallSite]] = []
    for node in nodes:
        target = node.target if node.op == "call_function" else None
        if target in (graphs.ENTER_AUTOCAST, graphs.ENTER_INFERENCE):
            entered.append((node, site))
        if target in (graphs.EXIT_AUTOCAST, graphs.EXIT_INFERENCE):
            outer = _leave(entered, node)
            site = (
                replace(site, state=outer.state) if target is graphs.EXIT_AUTOCAST else replace(outer, state=site.state)
            )
        elif target is graphs.ENTER_INFERENCE:
            site = replace(site, inference=bool(node.args[0]), grad=not node.args[0])
        elif target is graphs.SET_GRAD_ENABLED:
            site = replace(site, grad=node.args[0] is not False)
        elif target in _STATE_CHANGES:
            site = replace(site, state=_STATE_CHANGES[target](site.state, *node.args, **node.kwargs))
        if target is graphs.EXIT_AUTOCAST or target in _STATE_CHANGES:
            markers.append(node)
        else:
            overrides = tuple(dict.fromkeys((*inherited, *overrides_at(node))))
            sites[node] = site if overrides == site.overrides else replace(site, overrides=overrides)
    if entered:
        raise _unbalanced("is entered and never left", entered[-1][0])
    nesting = [node for node in sites if node.target in _NESTING and not node.users]
    if sum(_NESTING[node.target] for node in nesting) == 0:
        markers += nesting
        sites = {node: place for node, place in sites.items() if node not in nesting}
    return Regions(sites, markers, site.state)


def entered(
    state: State,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> State:
    """The state inside `torch.autocast` with these arguments."""
    enabled = bool(enabled) and devices.region_takes_effect(device_type, dtype or state.dtype(device_type))
    return state.enter(device_type, dtype, enabled, cache_enabled)


def _set_enabled(state: State, *args: Any) -> State:
    return state.enter(args[0] if len(args) == 2 else "cuda", enabled=args[-1])


_STATE_CHANGES: dict[object, Any] = {
    graphs.ENTER_AUTOCAST: entered,
    torch.set_autocast_enabled: _set_enabled,
    torch.set_autocast_dtype: lambda state, device, dtype: state.enter(device, dtype, device in state.enabled),
    torch.set_autocast_cache_enabled: lambda state, cache: replace(state, cache=cache),
}


_NESTING: dict[object, int] = {
    torch.autocast_increment_nesting: 1,
    torch.autocast_decrement_nesting: -1,
    graphs.IS_AUTOCAST_AVAILABLE: 0,
}


def _leave(entered: list[tuple[fx.Node, CallSite]], node: fx.Node) -> CallSite:
    if not entered:
        raise _unbalanced("is left without having been entered", node)
    opening, outer = entered.pop()
    if node.args and isinstance(node.args[0], fx.Node) and node.args[0] is not opening:
        raise _unbalanced("is left before the region inside it", node)
    return outer


def _unbalanced(problem: str, node: fx.Node) -> AmpFxError:
    return AmpFxError(
        f"The graph has unbalanced autocast markers: the region of node '{node.name}' {problem}. "
        f"Pair each _enter_autocast with one _exit_autocast.{source.of_node(node).suffix}"
    )
