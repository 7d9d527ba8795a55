"""The dispatch keys of a thread, as Dynamo's guards see them. Each tensor's guard depends on them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp_fx.compat import dispatcher

_C: Any = torch._C
_AUTOGRAD = tuple(
    getattr(_C.DispatchKey, name)
    for name in ("ADInplaceOrView", "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
)
_AUTOGRAD_KEYS = dispatcher.key_set(_AUTOGRAD)
_excluded, _included = _C._dispatch_tls_local_exclude_set, _C._dispatch_tls_local_include_set

Keys = tuple[dispatcher.Keys, dispatcher.Keys]  # those that a thread includes, and those that it excludes

forced: Callable[..., contextlib.AbstractContextManager[object]] = _C._ForceDispatchKeyGuard


def current() -> Keys:
    """This thread's keys."""
    return _included(), _excluded()


def for_guards() -> contextlib.AbstractContextManager[object]:
    """The block in which the guards of a whole graph are made and checked."""
    return contextlib.nullcontext() if torch.is_grad_enabled() else AutogradHidden()


class AutogradHidden:
    """Makes `no_grad` and `inference_mode`, and the tensors of both, look alike, so that one graph serves them."""

    __slots__ = ("_excluded", "_guard", "_included")

    def __enter__(self) -> None:
        self._included, self._excluded = _included(), _excluded()
        self._guard = _C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS)
        self._guard.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._guard.__exit__(*exception)

    def caller_keys_restored(self, *, casting: bool) -> contextlib.AbstractContextManager[object]:
        """The caller's own keys, for code that really runs."""
        excluded = self._excluded if casting else self._excluded | dispatcher.CASTING_KEYS
        return forced(self._included, excluded)


@contextlib.contextmanager
def for_tracing() -> Iterator[None]:
    """A tracer's operators reach the policy and autograd, whatever the guards are to see afterwards."""
    hidden = [] if torch.is_inference_mode_enabled() else list(filter(_excluded().has, _AUTOGRAD))
    for key in hidden:
        _C._dispatch_tls_set_dispatch_key_excluded(key, False)
    before = dispatcher.set_intercepting(dispatcher.EVERY_RULE, True)
    try:
        yield
    finally:
        dispatcher.set_intercepting(dispatcher.EVERY_RULE, before)
        for key in hidden:
            _C._dispatch_tls_set_dispatch_key_excluded(key, True)
