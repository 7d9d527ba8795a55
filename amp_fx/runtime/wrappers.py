"""The one way in which amp_fx gets between a module and its methods.

A `Link` puts wrappers on a module: for good if it is applied, and else for the length of a call. A wrapper

1. starts a call of the applied model, if it is called from outside one;
2. or hands `forward` to whoever runs the modules of the present call as graphs;
3. and enters the region of any override.

Wrappers are real bound methods, which frameworks can wrap and unwrap as they do a model's own. Dynamo traces them,
ours and the user's, so all that decides their way is plain data that it can guard.
"""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import fx, nn

from amp_fx.compat import dispatcher, graphs, locks, modules, patching, tracers
from amp_fx.compat.patching import ABSENT
from amp_fx.policy.selection import Region
from amp_fx.runtime import context, links, regions, suspension
from amp_fx.runtime.casts import WideningWrites
from amp_fx.runtime.links import LINK, Link, Method, Owner
from amp_fx.support.batches import Batch

Wanted = tuple[nn.Module, Iterable[str], Region | None]  # a module, the methods to wrap, and its region

_EXPORTING = "amp_fx.applied"  # annotates what Dynamo traces for `torch.export`, inside an applied model

_is_dynamo_compiling, _does_more_than_forward = torch.compiler.is_dynamo_compiling, modules.does_more_than_forward
_owners: "weakref.WeakValueDictionary[str, Owner]" = weakref.WeakValueDictionary()  # by key


# Putting wrappers on, and taking them off


def attach(module: nn.Module, key: str, names: Iterable[str], owner: Owner | None = None) -> None:
    """Wrap these methods of `module`, until `detach` is called with the same key."""
    own = vars(module)
    with locks.registering:
        link = own.get(LINK) or own.setdefault(LINK, Link())
        if owner is None or owner not in link.owners:
            link.users.append(key)
            link.owners += [owner] if owner else []
        if owner is not None:
            _owners[key] = owner
            link.update()
        for name in (
            *names,
            "__reduce_ex__",
            modules.REPLICATE,
            *(["__deepcopy__"] if links.copies_itself(module) else []),
        ):
            if name == "__call__":
                link.class_call = link.class_call or _wrap_class_call(module)
            elif name not in link.replaced:
                link.replaced[name] = (own.get(name, ABSENT), wrapper := _wrapper(module, name))
                own[name] = wrapper
                if name == "forward" and isinstance(wrapper, types.MethodType):
                    link.plain_forward = wrapper


def detach(module: nn.Module, key: str) -> None:
    """Undo one `attach`. After the last, the module is as it was."""
    with locks.registering:
        link = vars(module)[LINK]
        link.users.remove(key)
        if key not in link.users:
            link.regions.pop(key, None)
            link.owners = [owner for owner in link.owners if owner.key != key]
            link.update()
        if not link.users:
            links.strip(vars(module))
            if link.class_call is not None:
                link.class_call()


def set_region(module: nn.Module, key: str, region: Region | None) -> None:
    """Give a module that is attached its region, for the calls that have this key."""
    link = vars(module)[LINK]
    if region is None:
        link.regions.pop(key, None)
    else:
        link.regions[key], link.covered = region, covered_methods(cast(type, type(module)))
    link.update()


def await_region(module: nn.Module, key: str) -> None:
    """Make the wrappers of a module that has just joined a model ask its owner, before they do anything else."""
    (link := vars(module)[LINK]).regions.setdefault(key, None)
    link.update()


@contextlib.contextmanager
def attached(key: str, wanted: Iterable[Wanted]) -> Iterator[None]:
    """A block in which each of these modules has its wrappers and its region."""
    done = []
    try:
        for module, names, region in wanted:
            attach(module, key, names)
            done.append(module)
            if region is not None:
                set_region(module, key, region)
        yield
    finally:
        for module in done:
            detach(module, key)


@functools.lru_cache(maxsize=1024)
def covered_methods(cls: type) -> tuple[str, ...]:
    """The methods that a region covers beside `forward`, such as an autoencoder's `decode`."""
    last = next((place for place, base in enumerate(cls.__mro__) if "forward" in vars(base)), len(cls.__mro__))
    return modules.public_methods(cls, cls.__mro__[: last + 1])  # the classes above that are a framework's


def names_for(module: nn.Module, region: Region | None) -> tuple[str, ...]:
    """The methods to wrap for `region`."""
    return ("forward",) if region is None else ("forward", *covered_methods(cast(type, type(module))))


def can_wrap(module: nn.Module) -> bool:
    """Whether `module` has a `forward` in Python, and no policy of its own."""
    return not isinstance(module, torch.jit.ScriptModule | modules.Delegate) and modules.has_forward(module)


def has_our_forward(module: nn.Module) -> bool:
    """Whether `forward` is our wrapper, and not one that somebody has put over it."""
    own = vars(module)
    return own.get("forward") is own[LINK].replaced.get("forward", (None, ABSENT))[1]


def _wrapper(module: nn.Module, name: str) -> Method:
    if name in links.PLUMBING:
        return types.MethodType(links.PLUMBING[name], module)
    inner = getattr(module, name)
    if name not in vars(module) and inspect.ismethod(inner) and inner.__self__ is module:
        return types.MethodType(_call_impl if name == modules.CALL else _method(name, inner.__func__), module)
    wrapper = functools.partial(_enter, module, name, inner)
    vars(wrapper).update(
        enters_region=True, __name__=name, __doc__=inner.__doc__, __signature__=modules.signature_of(inner)
    )
    return wrapper


@functools.lru_cache(maxsize=4096)
def _method(name: str, like: Method) -> Method:
    def method(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        link, call, function = getattr(module, LINK, None), context.active.value, getattr(type(module), name)
        is_idle = link is None or (call is not None and link.idle_in == call.applications)
        if is_idle and (name != "forward" or call is None or (call.run_step is None and call.run_compiled is None)):
            return function(module, *args, **kwargs)
        return _enter(module, name, functools.partial(function, module), *args, **kwargs)

    # With `__wrapped__`, a framework that takes off its own wrapper would take this one too.
    method.__name__, method.__doc__ = name, like.__doc__
    vars(method).update(__signature__=modules.signature_of(like), enters_region=True)
    return dispatcher.untraced(method, callees=False)


@functools.partial(dispatcher.untraced, callees=False)
def _call_impl(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """The wrapper of `Module._call_impl`. With no hook to run it does that method's work, so calls take no longer."""
    if not _is_dynamo_compiling() and (link := (own := module.__dict__).get(LINK)) is not None:
        forward, call = own.get("forward"), context.active.value
        if forward is link.plain_forward and not _does_more_than_forward(own):
            is_idle = call is not None and link.idle_in == call.applications and call.run_step is None
            if is_idle and (call.run_compiled is None or not tracers.running_compiler()):  # type: ignore[union-attr]
                return type(module).forward(module, *args, **kwargs)
            return forward(*args, **kwargs)  # type: ignore[misc]
    return _enter(module, modules.CALL, functools.partial(getattr(type(module), modules.CALL), module), *args, **kwargs)


def _wrap_class_call(module: nn.Module) -> Callable[[], object] | None:
    """Python looks `__call__` up on the class. So that is wrapped, and its other instances pass straight through.

    Returns what undoes that, which the death of `module` does too.
    """

    def wrap(function: Method) -> Method:
        @functools.wraps(function)
        def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            link, running = getattr(module, LINK, None), context.active.value
            if link is None or (running is not None and link.applications == running.applications):
                return function(module, *args, **kwargs)
            return _enter(module, "__call__", functools.partial(function, module), *args, **kwargs)

        return dispatcher.untraced(call, callees=False)

    defining = next(base for base in type(module).__mro__ if "__call__" in vars(base))
    if defining.__module__.startswith("torch.") or not inspect.isfunction(vars(defining)["__call__"]):
        return None
    (replaced := patching.Replaced(defining, "__call__", wrap)).__enter__()
    return weakref.finalize(module, replaced.__exit__)


# What a wrapper does


@functools.partial(dispatcher.untraced, callees=False)
def _enter(module: nn.Module, name: str, inner: Method, /, *args: object, **kwargs: object) -> object:
    link, call = getattr(module, LINK, None), context.active.value
    if link is None:
        return inner(*args, **kwargs)
    if not _is_dynamo_compiling():
        compiler = tracers.running_compiler() and tracers.users_compiler()
        if (run := _runner(module, link, name, args, kwargs, compiler)) is not None:
            return run(functools.partial(_in_region, module, name, inner))
    elif _is_outside(link, call):
        if _is_strict_export():
            return _as_autocast_blocks(module, link.applications[-1], name, inner, args, kwargs)
        tracers.break_here("an applied model captures its own graphs; compile it by itself")
    elif name == "forward" and call is not None and call.run_compiled is not None:
        tracers.break_here("amp_fx writes the policy into this module's graph, and then hands that to the backend")
    return _in_region(module, name, inner, *args, **kwargs)


@functools.partial(dispatcher.untraced, callees=False)
def _is_outside(link: Link, call: context.Call | None) -> bool:
    if call is None or link.applications == call.applications:
        return call is None and bool(link.applications)
    return bool(link.applications) and not any(key in call.applications for key in link.applications)


@dispatcher.untraced
def _runner(
    module: nn.Module, link: Link, name: str, args: tuple[object, ...], kwargs: dict[str, object], compiler: object
) -> Callable[[Method], object] | None:
    """Cases 1 and 2. It only chooses, so that a method which runs as it is stays in reach of the user's compiler."""
    for owner in link.owners:
        owner.follow_changes()
    if _is_outside(link, call := context.active.value):
        return link.owners[-1].starter(module, name, Batch(args, kwargs), compiler)
    if call is None or name != "forward" or call.key not in link.users:
        return None
    if (run := call.run_compiled if compiler else call.run_step) is None:
        return None
    return dispatcher.untraced(lambda method: run(module, method, Batch(args, kwargs), compiler))


@functools.partial(dispatcher.untraced, callees=False)
def _in_region(module: nn.Module, name: str, inner: Method, /, *args: object, **kwargs: object) -> object:
    link, call = getattr(module, LINK, None), context.active.value
    if link is None or call is None or (region := _region(module, link, call.key, name)) is None:
        return inner(*args, **kwargs)
    result = regions.enter(region, inner, *args, **kwargs)
    if not isinstance(result, suspension.SUSPENDED):
        return result
    return suspension.resumed_by(functools.partial(regions.run_inside, region), result)


@functools.partial(dispatcher.untraced, callees=False)
def _region(module: nn.Module, link: Link, key: str, name: str) -> Region | None:
    """The region that a call of this method opens."""
    if not link.regions or (region := link.regions.get(key)) is None:
        return None
    if name == "forward":
        return region
    if name == modules.CALL:  # if `forward` has been replaced since it was wrapped
        return None if getattr(module.forward, "enters_region", False) else region
    return region if name in link.covered and not regions.is_inside(region.override) else None


# A strict `torch.export` allows no graph break, so there the policy is written as autocast blocks.


@tracers.constant_when_traced
@dispatcher.untraced
def _is_strict_export() -> bool:
    return torch.compiler.is_exporting()


@tracers.constant_when_traced
@dispatcher.untraced
def _outermost_block(key: str) -> tuple[str, torch.dtype, bool] | None:
    return None if _EXPORTING in graphs.annotations() else _owners[key].block_for_export()


def _as_autocast_blocks(
    module: nn.Module, key: str, name: str, inner: Method, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    outermost, region = _outermost_block(key), _region(module, getattr(module, LINK), key, name)
    if region is not None:
        inner = functools.partial(regions.enter, region, inner)
    if outermost is None:
        return inner(*args, **kwargs)
    with torch.autocast(*outermost), fx.traceback.annotate({_EXPORTING: True}), WideningWrites():
        return inner(*args, **kwargs)
