"""The checks in the graph that a module shows. Each is one node, which says in words what the graph holds for."""

import math
import re

import torch
from torch import Tensor, fx

from amp_fx.compat import sizes
from amp_fx.runtime.casts import one_node
from amp_fx.support import trees
from amp_fx.support.devices import dtype_name

_SYMBOL = re.compile(r"(?:(?<=\[)|(?<=\ ))(s\d+)(?=,|\\\]|$)")  # in escaped text


def description(named: dict[str, object], *, with_symbols: bool = False) -> str:
    """Such as `x: float32[2, 16], causal: True`."""

    def described(value: object) -> str:
        if isinstance(value, Tensor):
            return f"{dtype_name(value.dtype)}[{', '.join(map(described, value.shape))}]"
        if isinstance(value, torch.SymInt):
            return sizes.name_of(value) if with_symbols else str(int(value))
        if (parts := trees.parts(value)) is None:
            return (
                repr(value)
                if isinstance(value, bool | int | float | str | torch.dtype | torch.device | None)
                else "..."
            )
        if isinstance(value, list | tuple):
            return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(described, value)))
        return "{" + ", ".join(f"{key!r}: {described(part)}" for key, part in parts.items()) + "}"

    return ", ".join(f"{name}: {described(value)}" for name, value in named.items())


@fx.node.has_side_effect
@one_node
def expect(arguments: str, where: str = "", /, **given: object) -> None:
    """Raise unless `given` has the description `arguments`, and `where` is true of them and of its symbols."""
    actual, symbols = description(given), _SYMBOL.findall(escaped := re.escape(arguments))
    found = re.fullmatch(_SYMBOL.sub(r"(\\d+)", escaped), actual)
    pairs = set(zip(symbols, map(int, found.groups()), strict=True)) if found else set()
    is_alike = found is not None and len(pairs) == len(dict(pairs))
    if not (is_alike and eval(where or "True", {"math": math, "torch": torch}, given | dict(pairs))):
        raise AssertionError(f"This graph holds for {arguments}{where and f', where {where}'}. It got {actual}.")


@fx.node.has_side_effect
@one_node
def expect_branch(condition: object, outcome: bool) -> None:
    """Raise unless a branch goes the way that the graph was captured for."""
    if bool(condition) is not outcome:
        raise AssertionError(f"This graph holds only for inputs that make one of the model's conditions {outcome}.")
