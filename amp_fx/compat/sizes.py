"""Symbolic sizes, and the conditions on them under which a traced graph holds."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import torch

Size = int | torch.SymInt

_OF_TRACING = [os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))]
_TESTED = "amp_fx_tested"
_INDEX_LIMIT = 2**31 - 1  # kernels ask about the limits of their index types


def fixed_number(size: Size) -> int | None:
    """The value of a size, unless it can vary."""
    return size if isinstance(size, int) else size.node.maybe_as_int()


def is_known(value: object) -> bool:
    """Whether `value` is a symbolic integer or truth value that follows from sizes, and not from data."""
    return isinstance(value, torch.SymInt | torch.SymBool) and value.node.hint is not None


def is_from_data(value: object) -> bool:
    """Whether `value` is a symbolic number that has been read from a tensor."""
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and value.node.hint is None


def limits(size: Size) -> tuple[int | None, int | None]:
    """The least and the greatest value that a traced graph holds for, where the model has set one."""
    if (fixed := fixed_number(size)) is not None:
        return fixed, fixed
    node: Any = size.node  # type: ignore[union-attr]
    ranges = node.shape_env.var_to_range
    bounds = node.shape_env.bound_sympy(node.expr)
    if not node.expr.is_Symbol and all(ranges[symbol].lower <= 2 for symbol in node.expr.free_symbols):
        bounds = type(bounds)(0, bounds.upper)  # its least value follows only from taking each symbol to be at least 2
    return int(bounds.lower) if bounds.lower > 2 else None, int(bounds.upper) if bounds.upper < _INDEX_LIMIT else None


def depends_on_data(error: Exception) -> bool:
    """Whether a tracer has raised `error` because Python asked for what only a tensor's data can tell."""
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException)


def computed(expression: Any, values: dict[Any, Any]) -> Any:
    """Nodes that compute a symbolic `expression` from the proxies of its symbols, and that can be traced again."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    class WithoutMath(PythonReferenceAnalysis):
        floor = floor_to_int = staticmethod(lambda number, *_: torch.sym_int(number // 1))
        ceil = ceil_to_int = staticmethod(lambda number, *_: torch.sym_int(-(-number // 1)))
        int_truediv = staticmethod(operator.truediv)
        ne = staticmethod(operator.ne)
        trunc = trunc_to_int = staticmethod(lambda number, *_: torch.sym_int(number))

    return sympy_interp(WithoutMath, values, expression)


def name_of(size: torch.SymInt) -> str:
    """The value of a size, or else its symbol. One that has turned out to follow from others has its first."""
    node: Any = size.node
    return str(node.expr if node.expr.is_Atom else node._expr)


def as_python(traced: Sequence[Size]) -> str:
    """All the conditions on these sizes, as an expression in what `name_of` gives."""
    from torch.utils._sympy.printers import PythonPrinter

    nodes: list[Any] = [size.node for size in traced if isinstance(size, torch.SymInt) and fixed_number(size) is None]
    symbols, spell = {node.expr for node in nodes if node.expr.is_Symbol}, PythonPrinter().doprint
    found = []
    for node in nodes:
        name, (least, most) = name_of(size := torch.SymInt(node)), limits(size)
        found.append(f"{least or 2} <= {name}" + (f" <= {most}" if most else ""))  # tracers assume at least 2
        if not node.expr.is_Symbol and node.expr.free_symbols <= symbols:
            found.append(f"{name} == {spell(node.expr)}")
    guards = guards_on(nodes[0].shape_env, symbols, of_kernels_too=True) if nodes else []
    return " and ".join(dict.fromkeys([*found, *(f"({spell(guard)})" for guard in guards)]))


def conditions(traced: Sequence[tuple[Any, Size, str, int]]) -> Iterator[tuple[object, str]]:
    """Each condition as a node, and in words. A size comes as a node, as traced, and with its input and place."""
    import sympy

    values: dict[Any, Any] = {}  # the node for each symbol
    words: dict[Any, Any] = {}
    others = []
    for given, size, name, dim in traced:
        least, most = limits(size)
        if least is not None and least == most:
            yield given == least, f"{name} must have size {least} in dimension {dim}"
            continue
        node: Any = size.node  # type: ignore[union-attr]
        if least:
            yield given >= least, f"{name} must have size at least {least} in dimension {dim}"
        if most:
            yield given <= most, f"{name} must have size at most {most} in dimension {dim}"
        if len(free := node.expr.free_symbols) == 1 and free.isdisjoint(values) and node.expr.is_polynomial():
            (symbol,) = free
            scale, offset = int(node.expr.coeff(symbol)), int(node.expr.coeff(symbol, 0))
            values[symbol] = given if node.expr.is_Symbol else (given - offset) // scale
            words[symbol] = (sympy.Symbol(f"{name}.size({dim})") - offset) / scale
            if node.expr.is_Symbol:
                continue
        others.append((given, node.expr, name, dim))
    if not values:
        return

    for given, expression, name, dim in others:
        if expression.free_symbols <= values.keys():
            yield (
                given == computed(expression, values),
                f"{name} must have size {expression.xreplace(words)} in dimension {dim}",
            )
    for guard in guards_on(node.shape_env, values.keys()):
        yield computed(guard, values), f"the sizes of the inputs must satisfy {sympy.sstr(guard.xreplace(words))}"


def guards_on(env: Any, symbols: Set[object], *, of_kernels_too: bool = False) -> list[Any]:
    """The conditions of a trace on these symbols alone, without those that follow from their ranges.

    Those of fake kernels only predict layouts, which an aten graph leaves to the real ones.
    """
    guards = (guard for guard in env.guards if of_kernels_too or _is_the_models(guard, env))
    found = dict.fromkeys(env.simplify(guard.expr) for guard in guards)
    about_them = (guard for guard in found if guard.free_symbols and guard.free_symbols <= symbols)
    return [guard for guard in about_them if env._maybe_evaluate_static(guard, axioms=()) is None]  # each is an axiom


def tested_by_model(condition: torch.SymBool, test: Callable[[torch.SymBool], bool]) -> bool:
    """The outcome of `test`. Any guard that it leaves is noted as the model's own."""
    env: Any = condition.node.shape_env
    known, outcome = len(env.guards), test(condition)
    own = [condition.node.expr, ~condition.node.expr]  # a kernel may have left that guard already
    vars(env).setdefault(_TESTED, set()).update(own, (guard.expr for guard in env.guards[known:]))
    return outcome


def _is_the_models(guard: Any, env: Any) -> bool:
    """It comes from a test, or from a call such as `range(size)`."""
    place = str(guard.sloc.framework_loc)
    return guard.expr in vars(env).get(_TESTED, ()) or not any(folder in place for folder in _OF_TRACING)


def require_equal(size: Size, other: Size) -> None:
    """Raise unless they are. A tracer then takes the two for one."""
    torch._check(size == other)
