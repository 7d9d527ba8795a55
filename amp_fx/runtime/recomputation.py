"""Keeps the policy in force when a checkpoint that no graph holds is recomputed.

PyTorch restores autocast for the recomputation, which is enough only for the device's own table, and only where
the modules would not start calls of their own, as those of an applied model do.
"""

import contextlib
import types
from collections.abc import Callable, Iterator

import torch

from amp_fx.compat import dispatcher
from amp_fx.compat.patching import patch
from amp_fx.compat.state import State
from amp_fx.runtime import context, module_regions


@contextlib.contextmanager
def under_same_policy() -> Iterator[None]:
    """Reach the two places where `torch.utils.checkpoint` stores the function to recompute."""
    with _plain.applied(), _reentrant.applied():
        yield


@patch("torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl|_checkpoint_without_reentrant_generator")
def _plain(start: Callable[..., object]) -> object:
    """A checkpoint must recompute under the policy of its first run."""
    return _starting(start)


@patch("torch.utils.checkpoint:CheckpointFunction")
def _reentrant(function: type[torch.autograd.Function]) -> object:
    """A re-entrant checkpoint must recompute under the policy of its first run."""
    return types.SimpleNamespace(apply=_starting(function.apply))


def _starting(start: Callable[..., object]) -> Callable[..., object]:
    return dispatcher.untraced(lambda function, *args, **kwargs: start(_resumable(function), *args, **kwargs))


def _resumable(function: Callable[..., object]) -> Callable[..., object]:
    call, overridden = context.active.value, module_regions.in_force.value or {}
    if call is None or (call.rulebook.is_native and not call.applications):
        return function
    rulebook, scope, applications = call.rulebook, call.scope, call.applications

    def again(*args: object, **kwargs: object) -> object:
        if context.active.value is not None:
            return function(*args, **kwargs)
        resumed = context.running(context.Call(rulebook, scope=scope, applications=applications), State.current())
        with resumed, module_regions.applied(overridden), under_same_policy():
            return function(*args, **kwargs)

    return again
