"""Which methods of an applied module are ways into mixed precision, and which only look after its weights."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Callable
from typing import cast

from torch import nn

from amp_fx.compat import modules
from amp_fx.support import trees
from amp_fx.support.batches import Batch
from amp_fx.support.threads import PerThread

_UPKEEP_WORDS = re.compile(
    r"(?:^|_)(?:adapters?|delta|deploy|(?:un)?fold|(?:un)?fuse|init|initiali[sz]e|(?:un|re)?load|(?:un)?merge|prune|push"
    r"|(?:de)?quanti[sz]e|reparameteri[sz]e|reset|resize|save|(?:un)?tie)(?:_|$)"
)

_in_upkeep: PerThread[bool] = PerThread()


def names_for(module: nn.Module) -> tuple[str, ...]:
    """The ways into `module` that may compute, such as `forward`, `generate`, and a second name for either."""
    own = vars(module)
    calls = ("forward", modules.CALL, "__call__") if modules.has_forward(module) else ("__call__",)
    compiled = (modules.CALL_OVERRIDE,) if own.get(modules.CALL_OVERRIDE) else ()
    bound = (name for name, value in own.items() if inspect.ismethod(value) and value.__self__ is module)
    aliases = [name for name in bound if not name.startswith("_") and not hasattr(type(module), name)]
    return *calls, *compiled, *aliases, *_public_methods(cast(type, type(module)))


@functools.lru_cache(maxsize=1024)
def _public_methods(cls: type) -> tuple[str, ...]:
    """Without the names of a framework's base class, since the framework asks whether they are overridden."""
    package = cls.__module__.partition(".")[0]
    foreign = [base for base in cls.__mro__ if nn.Module in base.__bases__ and not base.__module__.startswith(package)]
    names = modules.public_methods(cls, cls.__mro__)
    return tuple(name for name in names if not any(hasattr(base, name) for base in foreign))


def is_upkeep(module: nn.Module, name: str, batch: Batch) -> bool:
    """Whether this call is there to change weights, which autocast would round: merging an adapter is a product.

    It takes no tensor, and either has no result, or says so by its name, or is made by another such call.
    """
    is_suspect = _in_upkeep.value or _UPKEEP_WORDS.search(name) or _has_no_result(getattr(type(module), name, None))
    return bool(is_suspect) and not trees.named((batch.args, batch.kwargs))


def run_upkeep(method: Callable[..., object], batch: Batch) -> object:
    """Make such a call, as it would be made without amp_fx."""
    with _in_upkeep.set(True):
        return method(*batch.args, **batch.kwargs)


@functools.lru_cache(maxsize=4096)
def _has_no_result(method: Callable[..., object] | None) -> bool:
    """Whether each `return` of a plain function gives a constant or `self`."""
    function = method and inspect.unwrap(method)
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    if not inspect.isfunction(function) or function.__code__.co_flags & suspends:
        return False
    return all(
        load.opname == "LOAD_CONST" or (load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and load.argval == "self")
        for load, following in itertools.pairwise(dis.get_instructions(function))
        if following.opname == "RETURN_VALUE"
    )
