"""Whatever the user passes as a model, as an `nn.Module`."""

import inspect
import types
from collections.abc import Callable

import torch
from torch import fx, nn

from amp_fx.compat import graphs, modules, programs
from amp_fx.passes import limits, regions
from amp_fx.support.errors import ArgumentError

Model = Callable[..., object] | torch.export.ExportedProgram


class Function(nn.Module):
    """A plain function as a model."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]
        self.training = False


class OwningFunction(Function):
    """A function with the modules that it names, through its closure or its globals. A copy calls their copies."""

    def __init__(self, function: types.FunctionType, named: dict[str, nn.Module]) -> None:
        super().__init__(function)
        self._function, self._names = function, list(named)
        self.owned = nn.ModuleList(named.values())
        self.owned.training = False

    def named(self) -> dict[str, nn.Module]:
        """The modules, under the function's names for them."""
        return dict(zip(self._names, self.owned, strict=True))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "forward"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.forward = _rebound(self._function, self.named())  # type: ignore[method-assign]


def with_own_modules(model: nn.Module, *, in_any_mode: bool = False) -> nn.Module:
    """`model` in a form whose copies are independent, if it is a function that names modules in eval mode."""
    if type(model) is not Function or not inspect.isfunction(function := model.forward):
        return model
    named = {
        name: value
        for name, value in modules_named_by(function).items()
        if not any(
            (module.training and not in_any_mode) or isinstance(module, modules.Delegate) for module in value.modules()
        )
    }
    return OwningFunction(function, named) if named else model


def modules_named_by(function: object) -> dict[str, nn.Module]:
    """The modules that a plain function names, in its closure or among its globals."""
    if not inspect.isfunction(function):
        return {}
    found = inspect.getclosurevars(function)
    return {name: value for name, value in {**found.globals, **found.nonlocals}.items() if isinstance(value, nn.Module)}


def _rebound(function: types.FunctionType, values: dict[str, nn.Module]) -> Callable[..., object]:
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(types.CellType(values[name]) if name in values else cell for name, cell in cells)
    scope = function.__globals__
    if own := {name: value for name, value in values.items() if name not in code.co_freevars}:
        # With a `__name__`, Dynamo would read the globals from that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | own
    made = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def as_module(model: Model) -> tuple[nn.Module, str | None]:
    """The module behind what the user passed, and the name of the method if it was one."""
    if isinstance(model, torch.export.ExportedProgram):
        return _of_program(model), None
    if graphs.has_own_graph(model):
        regions.resolve(model.graph.nodes, regions.CallSite.current())  # raises for unbalanced markers
    if isinstance(model, nn.Module):
        return model, None
    if inspect.ismethod(model) and isinstance(model.__self__, nn.Module) and hasattr(model.__self__, model.__name__):
        return model.__self__, model.__name__
    if isinstance(model, type) or not callable(model):
        got = f"the class {model.__name__}, not an instance" if isinstance(model, type) else f"a {type(model).__name__}"
        raise ArgumentError(f"model must be an nn.Module, a function or an ExportedProgram; got {got}.")
    return Function(model), None


def _of_program(program: torch.export.ExportedProgram) -> nn.Module:
    module = programs.module_of(program)
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            limits.follow_dtypes(inner)
            inner.recompile()
    return module
