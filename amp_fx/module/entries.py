"""The methods that `apply` puts on each module of a model. Called from outside, they start a call of the program.

They are real bound methods, which frameworks can wrap and unwrap as they do a model's own.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, fx, nn

from amp_fx.compat import dispatcher, graphs, modules, tensors, tracers
from amp_fx.compat.patching import ABSENT
from amp_fx.module import methods
from amp_fx.module.links import LINK, link_of
from amp_fx.module.program import Part
from amp_fx.runtime import context, module_regions
from amp_fx.runtime.cache_writes import WideningWrites
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError
from amp_fx.support.threads import PerThread

Method = Callable[..., object]

_EXPORTING = "amp_fx.applied"  # annotates what Dynamo traces for `torch.export`, inside an applied model

# The module whose hooks have started the running call, and the `torch.compile` that they were called in.
_hooked: PerThread[tuple[nn.Module, object]] = PerThread()


def names_for(module: nn.Module) -> tuple[str, ...]:
    """The methods of `module` that may compute, such as `forward` and `generate`."""
    return ("forward",) * module_regions.has_forward(module) + _public_methods(cast(type, type(module)))


@functools.lru_cache(maxsize=1024)
def _public_methods(cls: type) -> tuple[str, ...]:
    """Without the names of a framework's base class, since the framework asks whether they are overridden."""
    package = cls.__module__.partition(".")[0]
    foreign = [each for each in cls.__mro__ if nn.Module in each.__bases__ and not each.__module__.startswith(package)]
    return tuple(
        name for name in modules.public_methods(cls, cls.__mro__) if not any(hasattr(each, name) for each in foreign)
    )


def entry(module: nn.Module, name: str, own: object) -> Method:
    """What takes the place of a method. `own` is what the instance itself had under that name."""
    inner = getattr(module, name)
    if own is ABSENT and inspect.ismethod(inner) and inner.__self__ is module:
        return types.MethodType(_method(name, inner.__func__), module)
    wrapper = functools.partial(_enter, module, name, inner)
    vars(wrapper).update(__name__=name, __doc__=inner.__doc__, __signature__=modules.signature_of(inner))
    return wrapper


@functools.lru_cache(maxsize=4096)
def _method(name: str, like: Method) -> Method:
    def method(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return _enter(module, name, None, *args, **kwargs)

    # With `__wrapped__`, a framework that takes off its own wrapper would take this one too.
    method.__name__, method.__doc__ = name, like.__doc__
    method.__signature__ = modules.signature_of(like)  # type: ignore[attr-defined]
    return dispatcher.untraced(method, callees=False)


@functools.partial(dispatcher.untraced, callees=False)
def _enter(module: nn.Module, name: str, own: Method | None, /, *args: object, **kwargs: object) -> object:
    inner = functools.partial(getattr(type(module), name), module) if own is None else own
    if torch.compiler.is_dynamo_compiling():
        link = getattr(module, LINK, None)
        if link is None or _is_running(link.keys):
            return inner(*args, **kwargs)
        if _is_strict_export():
            return _in_regions(module, name, inner, args, kwargs)
        tracers.break_here("an applied model captures its own graphs; compile it by itself")
    start = _start(module, name, inner, args, kwargs, tracers.users_compiler())
    return inner(*args, **kwargs) if start is None else start()


@tracers.constant_when_traced
@dispatcher.untraced
def _is_running(keys: tuple[int, ...]) -> bool:
    call = context.active.value
    return call is not None and not set(keys).isdisjoint(call.applications)


@dispatcher.untraced
def _start(
    module: nn.Module, name: str, inner: Method, args: tuple[object, ...], kwargs: dict[str, object], compiler: object
) -> Callable[[], object] | None:
    """What makes this call in mixed precision. None if nothing more is needed for that."""
    if (link := link_of(module)) is None:
        return None
    application, batch = link.applications[-1], Batch(args, kwargs)
    is_inside = _is_running(link.keys)
    if name == "forward" and _hooked.value is not None and _hooked.value[0] is module:
        is_inside, compiler = False, compiler or _hooked.value[1]
    if name != "forward" and not application.is_for(name):
        has_tensors = any(isinstance(each, Tensor) for each in tensors.tree_leaves((args, kwargs)))
        if is_inside or not has_tensors:  # such as a method that saves the model, or merges its weights
            return None

    @dispatcher.untraced
    def start() -> object:
        application.follow_changes()
        function = application.inside.program.overriding(module, name, inner)
        with _hooked.set(None), methods.not_routing():
            if name != "forward" and not application.is_for(name):
                return application.inside.call_method(function, batch)
            return application.inside.call(args, kwargs, compiler, Part(application.path_of(module), function))

    if not is_inside:
        return start
    routed = methods.route_to(module)
    return routed and functools.partial(routed, application.inside.program.overriding(module, name, inner), batch)


@functools.partial(dispatcher.untraced, callees=False)
def call_with_hooks(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Takes the place of `Module.__call__`, so that hooks run under the policy too, as they would under autocast."""
    if (
        not torch.compiler.is_dynamo_compiling()
        and (start := _start_hooks(module, tracers.users_compiler())) is not None
    ):
        return start(Batch(args, kwargs))
    return modules.hooked_forward(module)(*args, **kwargs)


@dispatcher.untraced
def _start_hooks(module: nn.Module, compiler: object) -> Callable[[Batch], object] | None:
    link = link_of(module)
    if link is None or _is_running(link.keys):
        return None
    if not modules.has_hooks(module) and vars(module).get("forward") is link.attributes.get("forward", (0, 0))[1]:
        return None
    application = link.applications[-1]

    @dispatcher.untraced
    def start(batch: Batch) -> object:
        application.follow_changes()
        with _hooked.set((module, compiler)):
            return application.inside.call_around(modules.hooked_forward(module), batch)

    return start


# A strict `torch.export` allows no graph break, so there the policy is written as autocast regions.


@tracers.constant_when_traced
@dispatcher.untraced
def _is_strict_export() -> bool:
    return torch.compiler.is_exporting()


def _in_regions(
    module: nn.Module, name: str, inner: Method, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    outermost, region = _regions_for(getattr(module, LINK).keys[-1], id(module), name)
    if region is not None:
        inner = functools.partial(module_regions.call_in, region, inner)
    if outermost is None:
        return inner(*args, **kwargs)
    with torch.autocast(*outermost), fx.traceback.annotate({_EXPORTING: True}), WideningWrites():
        return inner(*args, **kwargs)


@tracers.constant_when_traced
@dispatcher.untraced
def _regions_for(
    key: int, module_id: int, name: str
) -> tuple[tuple[str, torch.dtype, bool] | None, module_regions.Region | None]:
    from amp_fx.module.applied import by_key

    application = by_key[key]
    program, settings = application.inside.program, application.inside.program.settings
    if not settings.rulebook.needs_only_autocast:
        raise AmpFxError("A strict torch.export cannot follow rules for operators. Pass strict=False, or use export.")
    rule = next((rule for module, rule in program.overridden().values() if id(module) == module_id), None)
    is_inside = _EXPORTING in graphs.annotations() or settings.enabled is None
    outermost = None if is_inside else (settings.device, settings.dtype, bool(settings.enabled))
    return outermost, module_regions.region_for(rule, settings.device) if rule and name == "forward" else None
