"""The insides of `nn.Module`."""

import functools
import inspect
import itertools
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from amp_fx.compat import dispatcher, switches

_BEFORE, _AFTER, _BEFORE_BACKWARD, _AFTER_BACKWARD = switches.HOOKS  # the global ones
_script_tracer = torch._C._get_tracing_state

SHARED_STATE = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
CALL_OVERRIDE = "_compiled_call_impl"  # `Module.__call__` defers to it where it is set
CALL = "_call_impl"  # which runs the hooks and `forward`
NORM = nn.modules.batchnorm._NormBase  # of batch and instance norms
CHILDREN = "_modules"
REPLICATE = "_replicate_for_data_parallel"
SOURCE_OF_IS_TRACED = "hasattr(torch.nn.Module.__getattr__, '__wrapped__')"  # as it is by a symbolic tracer


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs anything but its `forward`."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


@functools.partial(dispatcher.untraced, callees=False)
def does_more_than_forward(own: dict[str, Any]) -> object:
    """Whether `Module._call_impl` has a hook to run, or a tracer to tell, for a module with these attributes."""
    has_own = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return has_own or _BEFORE or _AFTER or _BEFORE_BACKWARD or _AFTER_BACKWARD or _script_tracer()


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` has made `function`."""
    return inspect.isfunction(function) and "get_compiler_config" in vars(function)


def has_forward(module: nn.Module) -> bool:
    """False for a container such as `ModuleList`."""
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def compiled_in(model: nn.Module) -> list[nn.Module]:
    """The modules of `model` that have been given to `torch.compile`."""
    wrapped = [module._modules["_orig_mod"] for module in model.modules() if "_orig_mod" in module._modules]
    return [
        *(module for module in wrapped if module is not None),
        *(module for module in model.modules() if vars(module).get(CALL_OVERRIDE)),
    ]


def source_of_submodule(names: list[str]) -> str:
    """Code that reaches a submodule of `self` without `__getattr__`."""
    return "self" + "".join(f"._modules[{name!r}]" for name in names)


def source_of_parameters(module: str) -> str:
    """Code for the dictionary that holds the parameters of the module in this variable."""
    return f"{module}._parameters"


def drop_next_registration(module: nn.Module, delegate: nn.Module) -> None:
    """For a registration hook: `__setattr__` is about to write to the dictionary that it has already looked up."""
    if vars(delegate)["_modules"] is module._modules:
        vars(delegate)["_modules"] = vars(module)["_modules"] = dict(module._modules)
    else:
        vars(module)["_modules"] = dict(module._modules)


def tensor_slots(root: nn.Module, *, remove_duplicate: bool = True) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each place that holds a parameter, buffer or tensor attribute: its path, dictionary and key."""
    for prefix, module in root.named_modules(remove_duplicate=remove_duplicate):
        for holder in (module._parameters, module._buffers, vars(module)):
            if isinstance(holder, dict):  # a ScriptModule keeps its tensors in C++
                for key, value in holder.items():
                    if isinstance(value, Tensor):
                        yield f"{prefix}.{key}" if prefix else key, holder, key


def own_tensors(module: nn.Module) -> Iterator[Tensor | None]:
    """The parameters and buffers of `module` itself. `parameters()` takes ten times as long."""
    return itertools.chain(module._parameters.values(), module._buffers.values())


def members(root: nn.Module) -> list[nn.Module]:
    """As `root.modules()`, in any order, and in a tenth of the time."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The dictionary that holds the parameters of `module`."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The dictionary that holds the buffers of `module`."""
    return module._buffers


def buffer_holders(root: nn.Module) -> list[dict[str, Any]]:
    """The dictionary of each module's buffers."""
    return [module._buffers for module in root.modules()]


def assign(root: nn.Module, path: str, value: object) -> None:
    """Put a parameter, a buffer or a module at `path`, with empty modules on the way."""
    *parents, leaf = path.split(".")
    for parent in parents:
        root = root._modules.setdefault(parent, nn.Module())  # type: ignore[assignment]
    is_buffer = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
    holder: dict[str, Any] = (
        root._buffers if is_buffer else root._parameters if isinstance(value, Tensor) else root._modules
    )
    holder[leaf] = value


def with_writable_names(module: nn.Module) -> nn.Module:
    """`module`, or else one with the same tensors, under names that FX can write into code: `in_` for `in`."""
    children = {name: None if child is None else with_writable_names(child) for name, child in module._modules.items()}
    attributes = (name for name, value in vars(module).items() if isinstance(value, Tensor))
    names = (*children, *module._parameters.keys(), *module._buffers.keys(), *attributes)
    if all(map(_is_writable, names)) and all(module._modules[name] is children[name] for name in children):
        return module
    renamed, taken = nn.Module(), set(names)
    vars(renamed).update(_parameters=_Renamed(module._parameters, taken), _buffers=_Renamed(module._buffers, taken))
    vars(renamed).update(
        _modules=dict(_Renamed(children, taken)), _non_persistent_buffers_set=module._non_persistent_buffers_set
    )
    return renamed


def _is_writable(name: str) -> bool:
    """FX puts a name that is no identifier between double quotes, and escapes nothing."""
    return name.isprintable() and not keyword.iskeyword(name) and not {'"', "'", "\\"} & set(name)


class _Renamed(dict[str, object]):
    """Writes go to the original too, since a tracer swaps tensors in by name."""

    def __init__(self, original: dict[str, Any], taken: set[str]) -> None:
        self._original, self._names = original, {}
        for old in original:
            new = old if _is_writable(old) else re.sub(r"\W", "_", old)
            while not _is_writable(old) and new in taken:
                new += "_"
            taken.add(new)
            self._names[new] = old
        super().__init__({new: original[old] for new, old in self._names.items()})

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self._original[self._names.get(name, name)] = value


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None for a built-in that has no signature."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def public_methods(cls: type, bases: Iterable[type]) -> tuple[str, ...]:
    """The plain public methods of `cls` that these of its `bases` define, without those that are PyTorch's."""
    names = dict.fromkeys(name for base in bases if not base.__module__.startswith("torch.") for name in vars(base))
    public = (name for name in names if not name.startswith("_") and not hasattr(nn.Module, name))
    return tuple(name for name in public if inspect.isfunction(inspect.getattr_static(cls, name)))


def positional_names(function: Callable[..., object]) -> list[str]:
    """The names of the parameters that can be passed by position."""
    signature = signature_of(function)
    parameters = signature.parameters.values() if signature else ()
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


def training_flags(model: nn.Module) -> list[bool]:
    """The mode of each module."""
    return [module.training for module in model.modules()]


def is_batch_norm(module: nn.Module) -> bool:
    """Whether `module` is one of PyTorch's own batch or instance norms."""
    return isinstance(module, NORM) and type(module).__module__.startswith("torch.nn")


def own_hooks(module: nn.Module) -> dict[str, Any]:
    """The dictionaries that hold the hooks of `module`, by attribute name."""
    return {
        name: value
        for name, value in vars(module).items()
        if "hook" in name and name.startswith(("_forward", "_backward", "_is_full"))
    }


class Delegate(nn.Module):
    """A module whose tensors are another's, which therefore converts and loads them, and runs the global hooks."""

    _call_impl = switches.without_global_hooks(nn.Module._call_impl)  # type: ignore[assignment]

    def _owner(self) -> nn.Module:
        raise NotImplementedError

    def _change(self, change: Callable[[], object], convert: Callable[[Tensor], Tensor] | None = None) -> object:
        raise NotImplementedError

    def _readable(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool) -> Self:
        self._change(lambda: self._owner()._apply(fn, *args, **kwargs), fn)
        return self

    def _named_members(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._readable(tensor)) for name, tensor in super()._named_members(*args, **kwargs))

    def _before_loading(self, state: Mapping[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._before_loading(*args[:2])
        self._owner()._load_from_state_dict(*args, **kwargs)
