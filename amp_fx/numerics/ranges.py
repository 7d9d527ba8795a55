"""Watches a mixed-precision run, operator by operator, for values that the low dtype cannot hold."""

import contextlib
import math
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.numerics import boundaries
from amp_fx.numerics.samples import Sample
from amp_fx.numerics.sandbox import Sandbox, Way
from amp_fx.policy.settings import Settings
from amp_fx.runtime import context, eager
from amp_fx.support import source
from amp_fx.support.devices import LOW_DTYPES, dtype_name
from amp_fx.support.errors import first_line, pass_on_interrupt
from amp_fx.support.invocation import Invocation, count_flops


class ModuleOperator(NamedTuple):
    """All the calls of one operator that one module makes itself. This is what `tune` can override."""

    module: str
    operator: str


@dataclass
class Usage:
    """What is known of a site that computes in low precision."""

    flops: int = 0
    is_lowered: bool = True  # and not merely in the other 16-bit dtype, in which its weights came
    source: str = ""


@dataclass(frozen=True)
class Fault:
    """A value out of range. The first of `suspects` that is not yet in fp32 is the one to try."""

    suspects: list[ModuleOperator]
    evidence: str
    is_certain: bool
    place: ModuleOperator  # where it shows
    source: str
    is_in_backward: bool = False


@dataclass
class Ranges:
    """The sites, in the order in which they first ran, and the faults."""

    sites: dict[ModuleOperator, Usage] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)


class _Poisoned(Exception):
    """Ends a run at an inf, after which every value would look like a fault."""


def watch(sandbox: Sandbox, sample: Sample, way: Way, headroom: float, found: Ranges) -> None:
    """Run one sample, and add what it shows to `found`."""
    assert way.session is not None
    eager.watch(way.session.settings.rulebook)
    watcher = _RangeWatch(sandbox.model, way.session.settings, headroom, found)
    try:
        sandbox.run(sample, replace(way, watching=watcher.watching))
    except _Poisoned:
        pass
    except Exception as error:  # the sample has run in float32, so the precision is the cause
        pass_on_interrupt(error)
        watcher.blame_error(error)
    finally:
        for handle in watcher.handles:
            handle.remove()


class _RangeWatch(tensors.TorchDispatchMode):
    """A fault is an operator whose low result is near the limit, when its low inputs are not."""

    def __init__(self, model: nn.Module, settings: Settings, headroom: float, found: Ranges) -> None:
        super().__init__()
        self._model, self._found = model, found
        self._low, self._lowered = settings.first_to_overflow, {settings.dtype, *settings.rulebook.dtypes}
        self._limit = torch.finfo(self._low).max / headroom
        self._running = [""]
        self._ruled: tuple[ModuleOperator, Invocation] | None = None  # the operator with a rule that is being called
        self._recent: dict[ModuleOperator, None] = {}
        self._producers: dict[int, ModuleOperator] = {}  # by storage
        self._failed: tuple[ModuleOperator, bool, list[Tensor]] | None = None  # the last call, if it has raised
        self.handles: list[RemovableHandle] = []  # of the gradient hooks, to be removed when the backward pass is over

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the call that is running."""
        modules = boundaries.watching(self._model, lambda path, _: self._running.append(path), self._leave)
        call = replace(context.current(), handler=self._intercepted)
        with context.Running(call, []), modules, self:
            yield

    def blame_error(self, error: Exception) -> None:
        """The run has raised, in an operator or in the model's own check."""
        site, is_ruled, given = self._failed or (ModuleOperator("", ""), False, [])
        line = str(source.of_stack(traceback.extract_tb(error.__traceback__)))
        suspects = [*[site] * is_ruled, *self._producers_of(given), *reversed(self._recent)]
        evidence = f"in low precision, the model raises {first_line(error).rstrip('.')}"
        self._found.faults.append(Fault(suspects, evidence, False, site, line))

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def _intercepted(self, call: context.Call, invocation: Invocation, pass_on: context.PassOn) -> object:
        device = eager.device_of(invocation)
        if (
            self._ruled
            or not device
            or not torch.is_autocast_enabled(device)
            or not call.rulebook.verdict(invocation.op, device, call.scope)
        ):
            return eager.follow_policy(call, invocation, pass_on)
        site = ModuleOperator(self._running[-1], dispatcher.packet_name(invocation.op))
        self._ruled = (site, invocation)
        try:
            result = eager.follow_policy(call, invocation, pass_on)
        except RuntimeError:
            self._failed = site, True, invocation.tensors()
            raise
        finally:
            self._ruled = None
        if isinstance(result, Tensor) and result.dtype == self._low and result.requires_grad:
            for what, tensor in [
                ("result", result),
                *(("input", tensor) for tensor in invocation.tensors() if tensor.dtype != self._low),
            ]:
                if tensor.requires_grad:
                    self._watch_gradient(site, what, tensor)
        return result

    def _watch_gradient(self, site: ModuleOperator, what: str, tensor: Tensor) -> None:
        line = self._found.sites[site].source if site in self._found.sites else ""

        def check(gradient: Tensor | None) -> None:
            handle.remove()  # a parameter outlives the run
            if gradient is not None and not gradient.abs().max() <= self._limit:
                size = f"reaches {gradient.abs().max().item():.3g}" if gradient.isfinite().all() else "overflows"
                self._found.faults.append(
                    Fault([site], f"the gradient of its {what} {size}{self._bound}", False, site, line, True)
                )

        handle = tensor.register_hook(check)
        self.handles.append(handle)

    @property
    def _bound(self) -> str:
        headroom = "with headroom, " * (self._limit < torch.finfo(self._low).max)
        return f"; {headroom}{dtype_name(self._low)} allows {self._limit:.3g}"

    def __torch_dispatch__(
        self, op: Op, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        invocation = Invocation(op, args, kwargs or {})
        name = dispatcher.packet_name(op)
        if op.is_view or "empty" in name or torch.Tag.inplace_view in op.tags:
            return invocation()
        writes = dispatcher.schema(op).is_mutable
        given = [tensor for tensor in invocation.tensors() if tensor.is_floating_point()]
        before = invocation.map(Tensor.clone) if writes and given and given[0].dtype == self._low else invocation
        site = self._ruled[0] if self._ruled else ModuleOperator(self._running[-1], name)
        # An in-place call, the author's own cast, and a new tensor all take their dtype from something else.
        can_override = bool(self._ruled) or not (
            writes or op is graphs.TO_COPY or "_like" in name or "new_" in name or not given
        )
        try:
            result, self._failed = invocation(), None
        except RuntimeError as error:
            self._failed = site, can_override, given
            numbers = [number for number in (*args, *invocation.kwargs.values()) if isinstance(number, int | float)]
            if not any(torch.finfo(self._low).max < abs(number) < math.inf for number in numbers):
                raise
            self._blame(
                site,
                can_override,
                given,
                f"{name.removeprefix('aten.')} is given a constant that overflows{self._bound}",
            )
            raise _Poisoned from error
        made = [tensor for tensor in tensors.tensors_in(result) if tensor.dtype in LOW_DTYPES and tensor.numel()]
        if made and can_override:
            work: dict[torch.dtype, int] = {}
            count_flops(work, invocation, result)
            if site not in self._found.sites:
                self._found.sites[site] = Usage(0, made[0].dtype in self._lowered, str(source.of_caller()))
            self._found.sites[site].flops += sum(work.values())
            self._recent[site] = self._recent.pop(site, None)
            self._producers[tensors.storage_id(made[0])] = site
        if made and made[0].dtype == self._low and (evidence := self._evidence(before, made[0])):
            self._blame(site, can_override, given, evidence)
            if not made[0].isfinite().all():
                raise _Poisoned
        return result

    def _evidence(self, invocation: Invocation, made: Tensor) -> str:
        lowest, highest = (bound.item() for bound in made.aminmax())
        if -self._limit <= lowest and highest <= self._limit:
            return ""
        exact = self._in_fp32(invocation)
        if exact is None or exact.shape != made.shape:
            return ""
        exact = exact.nan_to_num(0, 0, 0)
        if self._applies_mask(invocation, exact):
            exact = exact.clamp(min=0)
        inherited = max(
            (
                tensors.peak(tensor.clamp(min=0) if exact.min() >= 0 else tensor)
                for tensor in invocation.tensors()
                if tensor.dtype == self._low
            ),
            default=0,
        )
        size = tensors.peak(exact)
        if size <= self._limit or (inherited > self._limit and size <= torch.finfo(self._low).max):
            return ""
        return f"{'an input' if invocation.op is graphs.TO_COPY else 'its result'} reaches {size:.3g}{self._bound}"

    def _in_fp32(self, invocation: Invocation) -> Tensor | None:
        """The result from the same inputs, if they were widened."""
        wide = invocation.map(lambda tensor: tensor.float() if tensor.dtype == self._low else tensor)
        kwargs = {key: torch.float32 if value is self._low else value for key, value in wide.kwargs.items()}
        if torch.Tag.nondeterministic_seeded in invocation.op.tags and "attention" not in invocation.op.name():
            return None
        return next(iter(tensors.tensors_in(Invocation(wide.op, wide.args, kwargs)())), None)

    def _applies_mask(self, invocation: Invocation, exact: Tensor) -> bool:
        """Whether the very negative values here are meant: the author's `finfo(dtype).min`, or a harmless -inf."""
        floor = torch.finfo(self._low).min
        if any(isinstance(value, float) and value == floor for value in invocation.args) or exact.min() == floor:
            return True
        if any(
            tensor.dtype == self._low and tensor.numel() and tensor.min() <= floor * 0.9
            for tensor in invocation.tensors()
        ):
            return True
        mask = self._ruled[1].named().get("attn_mask") if self._ruled else None
        is_mask = mask is not None and invocation.op is graphs.TO_COPY and exact.shape == mask.shape
        return is_mask and bool((exact.amax(-1) > floor).all())  # no row is hidden entirely

    def _blame(self, site: ModuleOperator, can_override: bool, given: list[Tensor], evidence: str) -> None:
        suspects = [*[site] * can_override, *self._producers_of(given), *reversed(self._recent)]
        where = "" if can_override else f"later, in {site.module or 'the model'}, "
        self._found.faults.append(Fault(suspects, where + evidence, can_override, site, str(source.of_caller())))

    def _producers_of(self, given: list[Tensor]) -> list[ModuleOperator]:
        return [self._producers[key] for key in map(tensors.storage_id, given) if key in self._producers]
