"""The module that `transform` returns."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import dispatcher, exports, graphs, modules, tracers
from amp_fx.module import methods, storage
from amp_fx.module.links import application_of
from amp_fx.module.models import Function
from amp_fx.module.program import Program
from amp_fx.module.routes import Route
from amp_fx.module.transformation import Transformation
from amp_fx.passes.standalone import HOLDER
from amp_fx.runtime.weights import Showing
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import AmpFxError, ArgumentError

_SAVING = ("save", "push_to_")  # methods that write the weights out, and so must see them as they are stored
_CONTAINER_METHODS = ("__len__", "__iter__", "__contains__", "__getitem__", "__setitem__", "__delitem__")


class MixedModule(modules.Delegate, graphs.LazyGraphModule):
    """A `GraphModule` that is called like the model, and shares its submodules, tensors and attributes."""

    def __init__(self, inside: Transformation) -> None:
        super().__init__()
        program, model, own = inside.program, inside.program.model, vars(self)
        own.update({name: getattr(model, name) for name in modules.SHARED_STATE})
        own["_amp_fx"] = inside
        del own["training"]
        cls = type(self)  # each GraphModule has a class of its own
        cls.__name__ = cls.__qualname__ = type(model).__name__
        is_special = isinstance(model, Function | fx.GraphModule | torch.jit.ScriptModule)
        own["_amp_fx_class"] = cls if is_special else None
        cls.forward = _forward_like(program.forward)  # type: ignore[method-assign]
        for name in modules.SHARED_STATE:  # the model may rebind them, as `del` on a Sequential does
            setattr(cls, name, _shared(name))
        for name in _CONTAINER_METHODS:  # Python looks these up on the class, past `__getattr__`
            if hasattr(type(model), name):
                setattr(cls, name, _delegated(name))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Frameworks ask what class a model is, to know how to call it and how to save it."""
        own = vars(self)
        if "_amp_fx_class" not in own or tracers.is_dynamo_asking():  # which would trace the model's own forward
            return type(self)
        return own["_amp_fx_class"] or self._owner().__class__

    @__class__.setter
    def __class__(self, derived: type) -> None:
        """FSDP and parametrizations give a module a class that they derive from the one that it has."""
        bases = tuple(type(self) if each is self.__class__ else each for each in derived.__bases__)
        members = {name: value for name, value in vars(derived).items() if name not in ("__dict__", "__weakref__")}
        vars(object)["__class__"].__set__(self, type(derived.__name__, bases, members))
        vars(self)["_amp_fx_class"] = derived

    # The graph

    @property
    def graph(self) -> fx.Graph:
        """The main graph captured so far. Edit it and call `recompile()`, as with any `GraphModule`."""
        if self._amp_fx.edited is None and exports.is_caller():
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

    def recompile(self) -> fx.graph.PythonCode:
        """Make calls run `graph` as it is now."""
        return self._amp_fx.adopt_edits().graph.python_code("self")

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Write `graph` as Python source, with what it reads."""
        graphs.write_folder(fx.GraphModule(self, graphs.copy_of(self.graph)), Path(folder), module_name)

    def delete_all_unused_submodules(self) -> None:
        """Does nothing. The submodules are the model's, which needs even those that `graph` never calls."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise AmpFxError('torch.jit.script cannot read a transformed module. Use export(..., format="torchscript").')

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise AmpFxError("nn.DataParallel cannot replicate a transformed module. Use DistributedDataParallel.")

    # The model

    def _owner(self) -> nn.Module:
        return self._amp_fx.program.model

    def _change(self, change: Callable[[], object], convert: Callable[[Tensor], Tensor] | None = None) -> Any:
        if not self._amp_fx.program.weights.is_trainable:
            self._amp_fx.views.forget()
        return self._amp_fx.program.weights.changed_by(change, convert)

    def _readable(self, tensor: Tensor) -> Tensor:
        return self._amp_fx.program.weights.readable(tensor)

    def train(self, mode: bool = True) -> Self:
        if mode and not self._amp_fx.program.weights.is_trainable:
            raise AmpFxError("A frozen module cannot be trained. Train the module that it was frozen from.")
        self._owner().train(mode)
        return self

    def compile(self, *args: object, **kwargs: object) -> None:
        """Compile in place. Unlike `torch.compile(mixed)`, this also reaches methods such as `generate`."""
        self._amp_fx.compile(tracers.compiler_for(*args, **kwargs))

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._owner().apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self._owner().state_dict(*args, **kwargs)
        state.update({name: self._readable(each) for name, each in state.items() if isinstance(each, Tensor)})
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._change(lambda: self._owner().load_state_dict(*args, **kwargs))

    @functools.partial(dispatcher.untraced, callees=False)
    def __getattr__(self, name: str) -> Any:
        inside: Transformation | None = vars(self).get("_amp_fx")
        if inside is None or name.startswith("__"):
            raise AttributeError(name)
        if name in ("graph", "code", HOLDER):  # for the first two, this raises what the property has raised
            return inside.view().holder
        model = inside.program.model
        value = copies.original(getattr(model, name))
        return _in_mixed_precision(self, name, value) if methods.is_method(value, model) else value

    def __setattr__(self, name: str, value: object) -> None:
        is_own_method = getattr(value, "__self__", None) is self  # the model must not come to refer to this module
        if "_amp_fx" not in vars(self) or name in vars(self) or hasattr(type(self), name) or is_own_method:
            object.__setattr__(self, name, value)
        else:
            setattr(self._owner(), name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._owner(), name)

    # Copies

    def __reduce__(self) -> tuple[object, ...]:
        return restore, (storage.state_of(self._amp_fx) | {"hooks": modules.own_hooks(self)},)

    def __copy__(self) -> "MixedModule":
        return with_program(self, self._amp_fx.program.variant())

    def __deepcopy__(self, memo: dict[int, object]) -> "MixedModule":
        copied = twin(self, copy.deepcopy(self._owner(), memo))
        vars(copied).update(copy.deepcopy(modules.own_hooks(self), memo))
        return copied

    # Display

    def extra_repr(self) -> str:
        settings, label = self._amp_fx.program.settings, self._amp_fx.program.weights.label
        return f"amp_fx: {label}, device={settings.device}, dtype={dtype_name(settings.dtype)}"

    def __str__(self) -> str:
        return repr(self) + (f"\n{self.code}" if hasattr(self, "graph") else "")

    def _repr_html_(self) -> str | None:
        from amp_fx.report import explain  # the one import against the arrows: a notebook asks the module

        return explain(self)._repr_html_() if hasattr(self, "graph") else None


def inside_of(mixed: object) -> Transformation:
    """The insides of a transformed module or an applied model, for the rest of amp_fx."""
    if isinstance(mixed, MixedModule):
        return mixed._amp_fx
    if (application := application_of(mixed)) is None:
        raise ArgumentError(f"mixed must come from amp_fx.transform, apply or freeze; got a {type(mixed).__name__}.")
    application.follow_changes()
    return application.inside


def twin(mixed: nn.Module, model: nn.Module, route: Route | None = None) -> MixedModule:
    """The same transformation of `model`, which is a copy of the model in `mixed`."""
    return with_program(mixed, inside_of(mixed).program.for_copy(model), route)


def with_program(mixed: nn.Module, program: Program, route: Route | None = None) -> MixedModule:
    """A module that runs `program`, with the hooks and the edited graph of `mixed`."""
    edited = inside_of(mixed).edited
    made = MixedModule(Transformation(program, route, edited.view if edited else None))
    if isinstance(mixed, MixedModule):  # the hooks of an applied model are the model's
        vars(made).update({name: copy.copy(value) for name, value in modules.own_hooks(mixed).items()})
    return made


def restore(state: dict[str, Any]) -> MixedModule:
    """Unpickle a module."""
    mixed = MixedModule(storage.from_state(state))
    vars(mixed).update(state["hooks"])
    return mixed


restore.__module__ = "amp_fx.module"  # the name that pickles have for it


def _shared(name: str) -> property:
    return property(
        lambda mixed: getattr(mixed._owner(), name), lambda mixed, value: setattr(mixed._owner(), name, value)
    )


def _delegated(name: str) -> Callable[..., object]:
    return lambda mixed, *args: getattr(mixed._owner(), name)(*args)


def _forward_like(function: Callable[..., object]) -> Callable[..., object]:
    """A `forward` with the model's signature, which trainers and exporters read."""

    def forward(self: MixedModule, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            tracers.break_here("a transformed module captures its own graphs; compile it by itself")
        return self._amp_fx.call(args, kwargs, tracers.users_compiler())

    if (signature := modules.signature_of(function)) is not None:
        name = "self_" if "self" in signature.parameters else "self"
        first = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    return dispatcher.untraced(forward, callees=False)


def _in_mixed_precision(mixed: MixedModule, name: str, method: Callable[..., object]) -> Callable[..., object]:
    inside: Transformation = mixed._amp_fx

    def overridden(*args: object, **kwargs: object) -> object:
        """Looked up during the call, when the policy's wrapper is in place."""
        return vars(inside.program.model).get(name, method)(*args, **kwargs)

    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> object:
        if name.startswith(_SAVING) and not inside.program.weights.is_trainable:
            with inside.program.weights.showing(Showing.STORED):
                return method(*args, **kwargs)
        result = inside.call_method(overridden, Batch(args, kwargs))
        return mixed if result is inside.program.model else result

    return dispatcher.untraced(call)
