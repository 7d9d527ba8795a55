"""The module that `transform` returns."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import dispatcher, exports, graphs, modules, tracers
from amp_fx.module import call, storage, views
from amp_fx.module.models import Function
from amp_fx.module.session import Session
from amp_fx.passes.standalone import HOLDER
from amp_fx.runtime import links
from amp_fx.runtime.weights import WeightView
from amp_fx.support import copies
from amp_fx.support.batches import Batch
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import AmpFxError, ArgumentError

_SAVING = ("save", "push_to_")  # methods that write the weights out, and so must see them as they are stored
_CONTAINER_METHODS = ("__len__", "__iter__", "__contains__", "__getitem__", "__setitem__", "__delitem__")


class MixedModule(modules.Delegate, graphs.LazyGraphModule):
    """A `GraphModule` that is called like the model, and shares its submodules, tensors and attributes."""

    _page_of: ClassVar[Callable[["MixedModule"], str]]  # what a notebook shows, which `report` fills in

    def __init__(self, session: Session) -> None:
        super().__init__()
        model, own = session.model, vars(self)
        own.update({name: getattr(model, name) for name in modules.SHARED_STATE})
        own["_amp_fx"] = session
        del own["training"]
        cls = type(self)  # each GraphModule has a class of its own
        cls.__name__ = cls.__qualname__ = type(model).__name__
        is_special = isinstance(model, Function | fx.GraphModule | torch.jit.ScriptModule)
        own["_amp_fx_class"] = cls if is_special else None
        cls.forward = _forward_like(session.forward)  # type: ignore[method-assign]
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
        bases = tuple(type(self) if base is self.__class__ else base for base in derived.__bases__)
        members = {name: value for name, value in vars(derived).items() if name not in ("__dict__", "__weakref__")}
        vars(object)["__class__"].__set__(self, type(derived.__name__, bases, members))
        vars(self)["_amp_fx_class"] = derived

    # The graph

    @property
    def graph(self) -> fx.Graph:
        """The main graph captured so far. Edit it and call `recompile()`, as with any `GraphModule`."""
        if self._amp_fx.edit is None and exports.is_caller():
            return exports.graph_that_calls(self)  # so that it is traced for the inputs that export was given
        graph = views.main(self._amp_fx).graph
        graph.owning_module = self
        return graph

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        views.main(self._amp_fx).graph = graph
        self.recompile()

    @property
    def code(self) -> str:
        """The Python code of `graph`, without the statements that free each value after its last use."""
        return "".join(f"{line}\n" for _, line in views.main(self._amp_fx).lines())

    def recompile(self) -> fx.graph.PythonCode:
        """Make calls run `graph` as it is now."""
        return views.adopt_edits(self._amp_fx).graph.python_code("self")

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Write `graph` as Python source, with what it reads."""
        if modules.with_writable_names(self._owner()) is not self._owner():
            raise AmpFxError('to_folder would write a name of this model as code. Use export(..., format="python").')
        graphs.write_folder(fx.GraphModule(self, graphs.copy_of(self.graph)), Path(folder), module_name)

    def delete_all_unused_submodules(self) -> None:
        """Does nothing. The submodules are the model's, which needs even those that `graph` never calls."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise AmpFxError('torch.jit.script cannot read a transformed module. Use export(..., format="torchscript").')

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise AmpFxError("nn.DataParallel cannot replicate a transformed module. Use DistributedDataParallel.")

    # The model

    def _owner(self) -> nn.Module:
        return self._amp_fx.model

    def _change(self, change: Callable[[], object], convert: Callable[[Tensor], Tensor] | None = None) -> Any:
        if (frozen := self._amp_fx.frozen) is None:
            return change()
        self._amp_fx.forget_views()
        return frozen.changed_by(change, convert)

    def _readable(self, tensor: Tensor) -> Tensor:
        return tensor if self._amp_fx.frozen is None else self._amp_fx.frozen.readable(tensor)

    def train(self, mode: bool = True) -> Self:
        if mode and self._amp_fx.frozen is not None:
            raise AmpFxError("A frozen module cannot be trained. Train the module that it was frozen from.")
        self._owner().train(mode)
        return self

    def compile(self, *args: object, **kwargs: object) -> None:
        """Compile in place. Unlike `torch.compile(mixed)`, this also reaches methods such as `generate`."""
        self._amp_fx.compiler = tracers.compiler_for(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._owner().apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self._owner().state_dict(*args, **kwargs)
        state.update({name: self._readable(value) for name, value in state.items() if isinstance(value, Tensor)})
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._before_loading(state_dict, "")
        return self._change(lambda: self._owner().load_state_dict(state_dict, *args, **kwargs))

    def _before_loading(self, state: Mapping[str, Any], prefix: str) -> None:
        if (frozen := self._amp_fx.frozen) is not None and frozen.widen_unfit(state, prefix):
            self._amp_fx.forget_graphs()

    @functools.partial(dispatcher.untraced, callees=False)
    def __getattr__(self, name: str) -> Any:
        session: Session | None = vars(self).get("_amp_fx")
        if session is None or name.startswith("__"):
            raise AttributeError(name)
        if name in ("graph", "code", HOLDER):  # for the first two, this raises what the property has raised
            return views.main(session).holder
        model = session.model
        value = copies.original(getattr(model, name))
        return _in_mixed_precision(self, name, value) if _is_method(value, model) else value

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
        return restore, (storage.state_of(self._amp_fx) | {"model": self._owner(), "hooks": modules.own_hooks(self)},)

    def __copy__(self) -> "MixedModule":
        return module_for(self._amp_fx.derived(), like=self)

    def __deepcopy__(self, memo: dict[int, object]) -> "MixedModule":
        copied = MixedModule(self._amp_fx.derived(copy.deepcopy(self._owner(), memo)))
        vars(copied).update(copy.deepcopy(modules.own_hooks(self), memo))
        return copied

    # Display

    def extra_repr(self) -> str:
        settings, label = self._amp_fx.settings, "mixed" if self._amp_fx.frozen is None else "frozen"
        return f"amp_fx: {label}, device={settings.device}, dtype={dtype_name(settings.dtype)}"

    def __str__(self) -> str:
        return repr(self) + (f"\n{self.code}" if hasattr(self, "graph") else "")

    def _repr_html_(self) -> str | None:
        return MixedModule._page_of(self) if hasattr(self, "graph") else None


def session_of(mixed: object) -> Session:
    """The session behind a transformed module or an applied model."""
    if isinstance(mixed, MixedModule):
        return mixed._amp_fx
    if (application := links.owner_of(mixed)) is None:
        raise ArgumentError(f"mixed must come from amp_fx.transform, apply or freeze; got a {type(mixed).__name__}.")
    application.follow_changes()
    return application.session


def module_for(session: Session, *, like: nn.Module) -> MixedModule:
    """A module that runs `session`, with the hooks that have been put on `like` itself."""
    made = MixedModule(session)
    if isinstance(like, MixedModule):  # the hooks of an applied model are the model's
        vars(made).update({name: copy.copy(value) for name, value in modules.own_hooks(like).items()})
    return made


def restore(state: dict[str, Any]) -> MixedModule:
    """Unpickle a module."""
    mixed = MixedModule(storage.session_from(state, state["model"]))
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
        return call.call(self._amp_fx, args, kwargs, tracers.running_compiler() and tracers.users_compiler())

    if (signature := modules.signature_of(function)) is not None:
        name = "self_" if "self" in signature.parameters else "self"
        first = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    return dispatcher.untraced(forward, callees=False)


def _is_method(value: object, model: nn.Module) -> bool:
    """Also true of static and class methods, and of functions that were put on the instance."""
    if inspect.ismethod(value):
        return value.__self__ is model or value.__self__ is type(model)
    return inspect.isfunction(value) or isinstance(value, functools.partial)


def _in_mixed_precision(mixed: MixedModule, name: str, method: Callable[..., object]) -> Callable[..., object]:
    session: Session = mixed._amp_fx

    def in_its_region(*args: object, **kwargs: object) -> object:
        """Looked up during the call, when any wrapper is in place."""
        return vars(session.model).get(name, method)(*args, **kwargs)

    @functools.wraps(method)
    def run(*args: object, **kwargs: object) -> object:
        if name.startswith(_SAVING) and session.frozen is not None:
            if any(weight.scales is not None for weight in session.frozen_weights.values()):
                raise AmpFxError(f"Whoever loads what {name} writes would ignore the scales of float8. Use export.")
            with session.weights_in(WeightView.STORED):
                return method(*args, **kwargs)
        result = call.call_method(session, name, in_its_region, Batch(args, kwargs))
        return mixed if result is session.model else result

    return dispatcher.untraced(run)
