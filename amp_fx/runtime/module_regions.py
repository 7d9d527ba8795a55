"""Module overrides, as the regions that the model's author could have written by hand."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import fx, nn

from amp_fx.compat import dispatcher, graphs, modules, patching, tracers
from amp_fx.compat.patching import ABSENT
from amp_fx.policy import Policy, Rule
from amp_fx.policy.overrides import class_names
from amp_fx.policy.rulebook import Scope
from amp_fx.runtime import context, suspension
from amp_fx.runtime.casts import widened
from amp_fx.support.threads import PerThread

_MARK = "amp_fx.override."  # annotates the nodes that are traced inside an override's modules

# The device, the rule, the overrides and whether any is for operators, as values that Dynamo treats as constants.
Region = tuple[str, str, Scope, bool]


@dataclass(frozen=True)
class ModuleRule:
    """What the overrides say about one module."""

    rule: Rule | None = None  # for the module as a whole
    index: int = -1  # the override that `rule` comes from
    scope: frozenset[int] = frozenset()  # the operator overrides that hold inside it


Overridden = dict[int, tuple[nn.Module, ModuleRule]]  # by the id of the module

in_force: PerThread[Overridden] = PerThread()


def select(policy: Policy, model: nn.Module) -> dict[str, ModuleRule]:
    """The rule for each module path that an override selects."""
    if not policy.overrides:
        return {}
    real = dict(model.named_modules(remove_duplicate=False))
    traced = _traced_classes(model)
    classes = _own_classes(model) | traced
    identities = {path: id(real[path]) if path in real else path for path in classes}
    rules: dict[int | str, ModuleRule] = {}
    for index, override in enumerate(policy.overrides):
        for identity in map(identities.__getitem__, override.select(classes)):
            before = rules.get(identity, ModuleRule())
            if override.ops:
                rules[identity] = ModuleRule(before.rule, before.index, before.scope | {index})
            else:
                rules[identity] = ModuleRule(override.rule, index, before.scope)
    # A container such as ModuleList is never called, so its members stand for it.
    containers = {path for path, module in real.items() if path not in traced and not has_forward(module)}
    for path in sorted(classes, key=len):
        parent = path.rpartition(".")[0]
        if path and parent in containers and (outer := rules.get(identities[parent])):
            own = rules.get(identities[path], outer)
            rules[identities[path]] = replace(own if own.rule else outer, scope=own.scope | outer.scope)
    return {path: rules[identity] for path, identity in identities.items() if identity in rules}


def classes_in(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """The `class_names` of each module, by its path. Those that were traced away count too."""
    return _own_classes(model) | _traced_classes(model)


def _own_classes(model: nn.Module) -> dict[str, tuple[str, ...]]:
    return {path: class_names(type(module)) for path, module in model.named_modules(remove_duplicate=False)}


def _traced_classes(model: nn.Module) -> dict[str, tuple[str, ...]]:
    nodes = model.graph.nodes if isinstance(model, fx.GraphModule) else ()
    return {path: class_names(cls) for node in nodes for path, cls in graphs.module_calls(node).values() if path}


def has_forward(module: nn.Module) -> bool:
    """False for a container such as `ModuleList`."""
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


@contextlib.contextmanager
def applied(overridden: Overridden) -> Iterator[None]:
    """Make these modules follow their rules, on this thread."""
    wrapped: list[tuple[object, str, patching.Substitute]] = []
    for module, rule in overridden.values():
        cls: type = type(module)
        names = ("forward", *_other_methods(cls)) if rule.rule else ("forward",)
        wrapped += [(module, name, functools.partial(_wrap, module, name)) for name in names]
    with in_force.set(overridden), patching.all_replaced(wrapped):
        yield


@functools.lru_cache(maxsize=1024)
def _other_methods(cls: type) -> tuple[str, ...]:
    """Such as an autoencoder's `decode`. The classes above the one with `forward` are a framework's."""
    last = next((place for place, each in enumerate(cls.__mro__) if "forward" in vars(each)), len(cls.__mro__))
    return modules.public_methods(cls, cls.__mro__[: last + 1])


def annotations(scope: Scope) -> dict[str, bool]:
    """What a node that is traced in `scope` gets as its custom metadata."""
    return {f"{_MARK}{index}": True for index in scope}


def overrides_at(node: fx.Node | None = None) -> Scope:
    """The overrides whose modules were running when `node`, or the next node, was traced."""
    return tuple(int(key.removeprefix(_MARK)) for key in graphs.annotations(node) if key.startswith(_MARK))


def is_inside(rule: ModuleRule) -> bool:
    """Whether a module with this rule is running, in the graph that is being traced or around it."""
    return rule.index in (*context.current().scope, *overrides_at())


def inside(rule: ModuleRule, device: str, function: Callable[..., object]) -> Callable[..., object]:
    """`function`, as a call that the code of a module with this rule makes."""
    region = region_for(rule, device)

    def inside_module(*args: object, **kwargs: object) -> object:
        return _in_region(region, function, args, kwargs)

    return dispatcher.untraced(inside_module, callees=False)


def overridden(module: nn.Module, name: str, method: Callable[..., object]) -> Callable[..., object]:
    """`method` of `module`, under whichever rule is in force for it when it is called."""
    return functools.partial(_call_overridden, module, name, False, method)


def _wrap(module: nn.Module, name: str, found: Callable[..., object]) -> Callable[..., object]:
    """No closure holds the module, so that in a copy which is made during the call, the wrapper is the copy's."""
    if found is ABSENT and inspect.isfunction(function := inspect.getattr_static(type(module), name, None)):
        return types.MethodType(_method(function, name), module)
    inner = getattr(module, name) if found is ABSENT else found
    wrapper = functools.partial(_call_overridden, module, name, suspension.suspends(inner), inner)
    return functools.update_wrapper(wrapper, inner, assigned=("__name__",), updated=())


@functools.lru_cache(maxsize=1024)
def _method(function: Callable[..., object], name: str) -> Callable[..., object]:
    suspends = suspension.suspends(function)

    @functools.wraps(function, assigned=(), updated=())
    def method(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return _call_overridden(module, name, suspends, functools.partial(function, module), *args, **kwargs)

    method.__name__ = name  # by which a bound method is pickled
    return dispatcher.untraced(method, callees=False)


@functools.partial(dispatcher.untraced, callees=False)
def _call_overridden(
    module: nn.Module, name: str, suspends: bool, inner: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    region = _region_of(id(module), name == "forward")
    if region is None:
        return inner(*args, **kwargs)
    result = call_in(region, inner, *args, **kwargs)
    return suspension.resumed_by(lambda step: _in_region(region, step, (), {}), result) if suspends else result


@functools.partial(dispatcher.untraced, callees=False)
def call_in(region: Region, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call a module's method in its region."""
    if region[1] == Rule.FP32.value:
        args, kwargs = widened(args, region[0]), widened(kwargs, region[0])
    return _in_region(region, method, args, kwargs)


@tracers.constant_when_traced
@dispatcher.untraced
def _region_of(module_id: int, is_forward: bool) -> Region | None:
    if (found := (in_force.value or {}).get(module_id)) is None:
        return None
    rule = found[1]
    opens_region = is_forward or (rule.rule and not is_inside(rule))
    return region_for(rule, context.current().rulebook.device) if opens_region else None


def region_for(rule: ModuleRule, device: str) -> Region:
    """The region of a module with this rule."""
    return (
        device,
        str(rule.rule or ""),
        tuple(each for each in (*rule.scope, rule.index) if each >= 0),
        bool(rule.scope),
    )


@functools.partial(dispatcher.untraced, callees=False)
def _in_region(
    region: Region, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    device, rule, scope, has_operators = region
    with torch.autocast(device, enabled=rule == Rule.LOWER.value) if rule else contextlib.nullcontext():
        if torch.compiler.is_dynamo_compiling():
            with fx.traceback.annotate(annotations(scope)):
                return function(*args, **kwargs)
        with _in_scope(scope):
            # Dynamo would reuse a graph that it made here for the same code outside the scope.
            return _without_dynamo(function, args, kwargs) if has_operators else function(*args, **kwargs)


@dispatcher.untraced
def _in_scope(scope: Scope) -> contextlib.AbstractContextManager[None]:
    call = context.current()
    return context.active.set(replace(call, scope=(*call.scope, *scope)))


@dispatcher.untraced
def _without_dynamo(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return function(*args, **kwargs)
