"""The module that `transform` returns."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import fx, nn

from amp_fx.capture.standalone import HOLDER, View
from amp_fx.compat import dispatcher, exports, graphs, modules
from amp_fx.module import methods, storage
from amp_fx.module.program import Program
from amp_fx.module.views import Edit, GraphViews
from amp_fx.support.batches import Batch
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import AmpFxError, ArgumentError, NoGraphError

_CONTAINER_METHODS = ("__len__", "__iter__", "__contains__", "__getitem__", "__setitem__", "__delitem__")


class MixedModule(modules.Delegate, graphs.LazyGraphModule):
    """A `GraphModule` that is called like the model, and shares its submodules, tensors and attributes."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        model, own = program.model, vars(self)
        own.update({name: getattr(model, name) for name in modules.SHARED_STATE})
        own["_amp_fx"] = GraphViews(program)
        del own["training"]
        cls = type(self)  # each GraphModule has a class of its own
        cls.__name__ = cls.__qualname__ = ("Frozen" if program.snapshot else "Mixed") + type(model).__name__
        cls.forward = _forward_like(program.forward)  # type: ignore[method-assign]
        for name in _CONTAINER_METHODS:  # Python looks these up on the class, past `__getattr__`
            if hasattr(type(model), name):
                setattr(cls, name, _delegated(name))

    # The graph

    @property
    def graph(self) -> fx.Graph:
        """The main graph captured so far. Edit it and call `recompile()`, as with any `GraphModule`."""
        if self._amp_fx.edit is None and exports.is_caller():
            return exports.graph_that_calls(self)  # so that it is traced for the inputs that export was given
        graph = self._amp_fx.view().graph
        graph.owning_module = self
        return graph

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        self._amp_fx.view().graph = graph
        self.recompile()

    @property
    def code(self) -> str:
        """The Python code of `graph`."""
        return self.graph.python_code("self").src

    def recompile(self) -> Any:
        """Make calls run `graph` as it is now."""
        return self._amp_fx.recompile()

    def delete_all_unused_submodules(self) -> None:
        """Does nothing. The submodules are the model's, which needs even those that `graph` never calls."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise AmpFxError('torch.jit.script cannot read a transformed module. Use export(..., format="torchscript").')

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise AmpFxError("nn.DataParallel cannot replicate a transformed module. Use DistributedDataParallel.")

    # The model

    def _owner(self) -> nn.Module:
        return self._amp_fx.program.model

    def _converted(self) -> None:
        if (snapshot := self._amp_fx.program.snapshot) is not None:
            snapshot.refresh()
            self._amp_fx.forget()

    def train(self, mode: bool = True) -> Self:
        if mode and self._amp_fx.program.snapshot is not None:
            raise AmpFxError("A frozen module cannot be trained. Train the module that it was frozen from.")
        self._owner().train(mode)
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile in place. Unlike `torch.compile(mixed)`, this also reaches methods such as `generate`."""
        self._amp_fx.program.compiler = graphs.compiler_for(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._owner().apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._owner().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        outcome = self._owner().load_state_dict(*args, **kwargs)
        self._converted()
        return outcome

    @functools.partial(dispatcher.untraced, callees=False)
    def __getattr__(self, name: str) -> Any:
        viewer: GraphViews | None = vars(self).get("_amp_fx")
        if viewer is None or name.startswith("__"):
            raise AttributeError(name)
        if name in ("graph", "code", HOLDER):  # for the first two, this raises what the property has raised
            return viewer.view().holder
        model = viewer.program.model
        value = getattr(model, name)
        return _in_mixed_precision(self, name, value) if methods.is_method(value, model) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_amp_fx" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._owner(), name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._owner(), name)

    # Copies

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (storage.state_of(self._amp_fx) | {"hooks": modules.own_hooks(self)},)

    def __copy__(self) -> "MixedModule":
        return with_program(self, self._amp_fx.program.variant())

    def __deepcopy__(self, memo: dict[int, Any]) -> "MixedModule":
        copied = twin(self, copy.deepcopy(self._owner(), memo))
        vars(copied).update(copy.deepcopy(modules.own_hooks(self), memo))
        return copied

    # Display

    def extra_repr(self) -> str:
        settings = self._amp_fx.program.settings
        return f"device={settings.device}, dtype={dtype_name(settings.dtype)}"

    def __str__(self) -> str:
        return repr(self) + (f"\n{self.code}" if hasattr(self, "graph") else "")

    def _repr_html_(self) -> str | None:
        from amp_fx.report import explain  # the one import against the arrows: a notebook asks the module

        return explain(self)._repr_html_() if hasattr(self, "graph") else None


def viewer_of(mixed: Any, argument: str = "mixed") -> GraphViews:
    """The insides of a transformed module, for the rest of amp_fx."""
    if not isinstance(mixed, MixedModule):
        raise ArgumentError(
            f"{argument} must come from amp_fx.transform or amp_fx.freeze; got a {type(mixed).__name__}."
        )
    return mixed._amp_fx


def twin(mixed: Any, model: nn.Module) -> MixedModule:
    """The same transformation of `model`, which is a copy of the model in `mixed`."""
    return with_program(mixed, viewer_of(mixed).program.for_copy(model))


def with_program(mixed: Any, program: Program) -> MixedModule:
    """A module that runs `program`, with the hooks and the edited graph of `mixed`."""
    hooks = {name: copy.copy(value) for name, value in modules.own_hooks(mixed).items()}
    return _rebuilt(program, viewer_of(mixed).edit, hooks)


def restore(state: dict[str, Any]) -> MixedModule:
    """Unpickle a module."""
    return _rebuilt(*storage.from_state(state), state["hooks"])


restore.__module__ = "amp_fx.module"  # the name that pickles have for it


def _rebuilt(program: Program, edit: Edit | None, hooks: dict[str, Any]) -> MixedModule:
    mixed = MixedModule(program)
    vars(mixed).update(hooks)
    if edit is not None:
        graph = graphs.copy_of(edit.view.graph)
        view = View(graph, edit.view.holder, edit.view.can_run, edit.view.code)
        mixed._amp_fx.edit = Edit(view, edit.modes, graphs.generate(graph)[1])
    return mixed


def _delegated(name: str) -> Callable[..., Any]:
    return lambda mixed, *args: getattr(mixed._owner(), name)(*args)


def _forward_like(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` with the model's signature, which trainers and exporters read."""

    def forward(self: MixedModule, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            graphs.break_here("a transformed module captures its own graphs; compile it by itself")
        return _call(self, args, kwargs, graphs.users_compiler())

    if (signature := modules.signature_of(function)) is not None:
        name = "self_" if "self" in signature.parameters else "self"
        first = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    return dispatcher.untraced(forward, callees=False)


@dispatcher.untraced
def _call(mixed: MixedModule, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
    viewer: GraphViews = mixed._amp_fx
    if args and isinstance(args[0], fx.Proxy):
        raise NoGraphError(
            "A transformed module cannot be traced again. Trace torch.fx.GraphModule(mixed, mixed.graph)."
        )
    if viewer.edit is not None:
        return viewer.call_edited(mixed, Batch(args, kwargs))
    return viewer.program.call(Batch(args, kwargs), compiler)


def _in_mixed_precision(mixed: MixedModule, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    viewer: GraphViews = mixed._amp_fx

    def overridden(*args: Any, **kwargs: Any) -> Any:
        """Looked up during the call, when the policy's wrapper is in place."""
        return vars(viewer.program.model).get(name, method)(*args, **kwargs)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(viewer.program.call_method, is_edited=viewer.edit is not None)
        result = run(overridden, Batch(args, kwargs))
        return mixed if result is viewer.program.model else methods.resumed_by(run, result)

    return dispatcher.untraced(call)
