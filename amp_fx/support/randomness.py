"""Random numbers for a run that the user has not asked for. It draws none of the user's, in this thread or another."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy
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


class States(NamedTuple):
    """Those of the generators that a model may draw from."""

    cpu: torch.Tensor
    accelerator: torch.Tensor | None
    outside: tuple[Any, Any] | None  # of Python and of NumPy, which take ten times as long to get

    @staticmethod
    def current(*, with_outside: bool) -> "States":
        """As they are now. No device is waited for."""
        module = _started_accelerator()
        accelerator = None if module is None else module.get_rng_state()
        return States(torch.get_rng_state(), accelerator, _outside() if with_outside else None)

    def has_drawn_outside(self) -> bool:
        """Whether Python's or NumPy's generator has moved on since."""
        return self.outside is not None and pickle.dumps(self.outside) != pickle.dumps(_outside())

    @contextlib.contextmanager
    def of_python(self) -> Iterator[None]:
        """A block in which Python's and NumPy's generators start from here."""
        outer = _outside()
        try:
            _set_outside(*self.outside or outer)
            yield
        finally:
            _set_outside(*outer)

    def set_for_torch(self) -> None:
        """Inside `private` and `borrowed`, draw again what was drawn from here."""
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and (module := _started_accelerator()) is not None:
            module.set_rng_state(self.accelerator)


def _outside() -> tuple[Any, Any]:
    return random.getstate(), numpy.random.get_state(legacy=False)


def _set_outside(python: Any, of_numpy: Any) -> None:
    random.setstate(python)
    numpy.random.set_state(of_numpy)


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
