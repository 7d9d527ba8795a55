"""Whatever the user passes as a model, as an `nn.Module`."""

import inspect
from collections.abc import Callable

import torch
from torch import nn

from amp_fx.compat import exports, graphs
from amp_fx.passes import regions
from amp_fx.support.errors import ArgumentError

Model = Callable[..., object] | torch.export.ExportedProgram


class Function(nn.Module):
    """A plain function as a model."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]
        self.training = False


def as_module(model: Model) -> tuple[nn.Module, str | None]:
    """The module behind what the user passed, and the name of the method if it was one."""
    if isinstance(model, torch.export.ExportedProgram):
        return exports.module_of(model), None
    if graphs.has_own_graph(model):
        regions.resolve(model.graph.nodes, regions.Site.current())  # raises for unbalanced markers
    if isinstance(model, nn.Module):
        return model, None
    if inspect.ismethod(model) and isinstance(model.__self__, nn.Module) and hasattr(model.__self__, model.__name__):
        return model.__self__, model.__name__
    if isinstance(model, type) or not callable(model):
        got = f"the class {model.__name__}, not an instance" if isinstance(model, type) else f"a {type(model).__name__}"
        raise ArgumentError(f"model must be an nn.Module, a function or an ExportedProgram; got {got}.")
    return Function(model), None
