"""Random numbers for a run that the user has not asked for. It draws none of the user's, in this thread or another."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from amp_fx.compat import dispatcher, tensors
from amp_fx.compat.patching import patch
from amp_fx.support.invocation import Invocation
from amp_fx.support.threads import PerThread

_own: PerThread[torch.Generator] = PerThread()


@contextlib.contextmanager
def private(seed: int = 0) -> Iterator[torch.Generator]:
    """A block in which this thread has a default generator of its own, on the CPU."""
    dispatcher.intercept(dispatcher.ASIDE, dispatcher.with_generator(), _draw)
    generator, before = torch.Generator().manual_seed(seed), dispatcher.set_intercepting(dispatcher.ASIDE, True)
    try:
        with _own.set(generator), _default_generator.applied():
            yield generator
    finally:
        dispatcher.set_intercepting(dispatcher.ASIDE, before)


@contextlib.contextmanager
def borrowed(seed: int) -> Iterator[None]:
    """Seed the generators of an accelerator, and put them back afterwards. Its fused kernels take no others."""
    module = _started_accelerator()
    states = [module.get_rng_state(index) for index in range(module.device_count())] if module else []
    try:
        if module is not None:
            getattr(module, "manual_seed_all", module.manual_seed)(seed)
        yield
    finally:
        for index, state in enumerate(states):
            module.set_rng_state(state, index)  # type: ignore[union-attr]


def _started_accelerator() -> ModuleType | None:
    device = torch.accelerator.current_accelerator()  # to ask whether it is available would load its driver
    module = torch.get_device_module(device) if device else None
    is_started = module is not None and getattr(module, "is_initialized", module.is_available)()
    return module if is_started and hasattr(module, "get_rng_state") else None


def _draw(op: dispatcher.Op, keys: dispatcher.Keys, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    call = Invocation(op, args, kwargs)
    named, given = call.named(), call.tensors()
    device = torch.device(named.get("device") or (given[0].device if given else "cpu"))
    is_real = not (tensors.is_faking() or any(map(tensors.is_fake, given)))
    if named.get("generator") is None and device.type == "cpu" and is_real and _own.value is not None:
        op, args, kwargs = dispatcher.with_generator()[op.name()], (), named | {"generator": _own.value}
    return op.redispatch(keys, *args, **kwargs)


class _ThisThreadsGenerator:
    def __getattr__(self, name: str) -> object:
        return getattr(_own.value or torch.default_generator, name)


@patch("torch.random:default_generator")
def _default_generator(_original: torch.Generator) -> object:
    """A model may seed the generator, and a checkpoint puts its state back."""
    return _ThisThreadsGenerator()
