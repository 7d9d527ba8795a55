"""A recorded call as a sample for the sandbox of `compare` and `tune`, on the model as it was at that call."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx.compat import modules, tensors, training
from amp_fx.module.session import Session
from amp_fx.numerics.samples import Parts, Sample
from amp_fx.numerics.sandbox import Sandbox, Way
from amp_fx.runtime import context, links
from amp_fx.support import copies, trees
from amp_fx.support.batches import Batch
from amp_fx.watching import ranks
from amp_fx.watching.recorder import RecordedCall, outputs_of

Weights = dict[int, Tensor]  # the whole value of each parameter, by its id

# Their weights are most of a model, and no forward pass writes to them, so a replay shares those.
_READ_ONLY = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MODULE_CALLS = (modules.CALL, modules.CALL_OVERRIDE)


def weights_of(model: nn.Module) -> Weights:
    """For the replays of one step. All ranks of a sharded model must ask together."""
    found = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            with torch.no_grad():
                whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight.detach()
            whole = whole if isinstance(module, _READ_ONLY) else whole.clone()
            found[id(weight)] = (
                nn.Parameter(whole, weight.requires_grad)
                if hasattr(weight, "full_tensor")
                else copies.like(weight, whole, weight.requires_grad)
            )
    return found


@dataclass(frozen=True, kw_only=True)
class Replayed(Sample):
    """Its parts are the call's arguments, and the gradients that the loss gave to its outputs."""

    call: RecordedCall
    method: str

    def fresh(self, convert: Callable[[Tensor], Tensor]) -> Parts:
        parts = super().fresh(convert)  # the model may also write to an object, such as a cache
        arguments = (parts.arguments.args, parts.arguments.kwargs)
        memo = {id(tensor): tensor for tensor in trees.named(arguments).values()}
        return parts._replace(arguments=Batch(*copy.deepcopy(arguments, memo)))

    def called(self, session: Session, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        target = getattr(session.model.get_submodule(self.call.path), self.method) if self.method else session.target
        with self.call.random_states.of_python():
            self.call.random_states.set_for_torch()
            return outputs_of(target(*args, **kwargs))

    def with_inputs(self, convert: Callable[[Tensor], Tensor]) -> "Replayed":
        """The same call, on other values."""
        given = self.parts.arguments
        arguments = Batch(*trees.map_tensors((given.args, given.kwargs), convert))
        return replace(self, parts=self.parts._replace(arguments=arguments))

    def with_finite_cotangents(self) -> "Replayed":
        """Where one has overflowed, it is the largest number of its dtype, or of float16."""
        most = torch.finfo(torch.float16).max
        finite = {place: given.nan_to_num(0, most, -most) for place, given in self.call.cotangents.items()}
        return replace(self, parts=self.parts._replace(given=finite))


class Replay:
    """All that is needed to run one call again, in the precisions that it had."""

    def __init__(self, session: Session, call: RecordedCall, weights: Weights) -> None:
        settings = replace(session.settings, capture=False, fullgraph=False, recompute=False, keep_io_types=False)
        if settings.enabled is None:
            settings = replace(settings, enabled=call.autocast[0], dtype=call.autocast[1])
        model = _as_it_was(session.model, call, weights)
        # Only a call of a module shows a watcher where that begins.
        is_all = call.method == "forward" and not modules.has_hooks(model.get_submodule(call.path))
        method = "__call__" if is_all or call.method in _MODULE_CALLS else call.method
        self.settings, self.sample = settings, Replayed(Parts(call.batch, call.cotangents), call=call, method=method)
        self.sandbox = Sandbox(
            model, session.method, _from_cotangents if call.cotangents else None, shares_weights=True
        )
        self.way = Way(Session(self.sandbox.model, settings, session.method))


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """A block that knows nothing of the caller's modes, of a running model, or of other ranks."""
    with ranks.alone(), tensors.no_modes(), context.active.set(None), torch.autograd.set_detect_anomaly(False):
        yield


def _from_cotangents(outputs: list[Tensor], batch: dict[int, Tensor]) -> Tensor:
    """A loss with the recorded gradients. That of an output which another is computed from would count twice."""
    reached = {place: outputs[place] for place in batch if outputs[place].requires_grad}
    inner = {source for node in tensors.nodes_behind(*reached.values()) for source, _ in node.next_functions}
    last = {place: output for place, output in reached.items() if output.grad_fn is None or output.grad_fn not in inner}
    terms = [(output * batch[place].float()).real.sum() for place, output in last.items()]
    return functools.reduce(lambda total, term: total + term.to(total.device), terms)


def _as_it_was(model: nn.Module, call: RecordedCall, weights: Weights) -> nn.Module:
    """New modules with the same attributes, and with none of the wrappers or hooks of amp_fx or of sharding."""
    made = {id(module): object.__new__(training.class_before_sharding(module)) for module in model.modules()}
    old = call.state.values()

    def rebound(value: Any) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in made:
            return types.MethodType(value.__func__, made[id(value.__self__)])
        if type(value) is functools.partial:
            return functools.partial(rebound(value.func), *map(rebound, value.args), **value.keywords)
        if isinstance(value, Tensor) and value.grad_fn is not None:  # which cannot be copied
            return value.detach()
        return made.get(id(value), weights.get(id(value), value))

    for module in model.modules():
        plain = {
            name: old.get((id(vars(module)), name), value) for name, value in links.attributes_beneath(module).items()
        }
        own = {name: rebound(value) for name, value in plain.items() if not training.is_sharding_state(name)}
        own |= {
            name: dict(zip(own[name], map(rebound, own[name].values()), strict=True))
            for name in modules.SHARED_STATE
            if isinstance(own[name], dict)
        }
        for name, hooks in modules.own_hooks(module).items():
            if isinstance(hooks, dict):
                own[name] = type(hooks)((key, rebound(hook)) for key, hook in hooks.items() if not _is_sharding(hook))
        own.pop(modules.CALL_OVERRIDE, None)
        vars(twin := made[id(module)]).update(own)
        buffers = modules.buffers_of(module)
        modules.buffers_of(twin).update(
            {name: rebound(old[id(buffers), name]) for name in buffers if (id(buffers), name) in old}
        )
    return made[id(model)]


def _is_sharding(hook: object) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed")
