"""A model with its settings, and the graphs that have been captured of it."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, fx, nn

from amp_fx.capture.breaks import Break, TraceFailure
from amp_fx.compat import autograd, dispatcher, graphs, modules, tensors, tracers
from amp_fx.module.io_types import IoTypes
from amp_fx.module.links import LINK
from amp_fx.module.models import Function
from amp_fx.policy.settings import Settings
from amp_fx.runtime import casts, context, eager, flat_graphs, module_regions, recomputation
from amp_fx.runtime.context import Call, Handler
from amp_fx.runtime.module_regions import ModuleRule
from amp_fx.runtime.weights import Showing, Weights
from amp_fx.support import copies, source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, NoGraphError

if TYPE_CHECKING:  # these load Dynamo
    from amp_fx.capture.dynamo.captured import Captured
    from amp_fx.capture.dynamo.capturer import Capturer

_families = itertools.count(1)  # the variants of one program share what they learn of changing sizes


class Part(NamedTuple):
    """The `forward` of one of the model's modules, which an applied model runs in place of the whole."""

    path: str
    function: Callable[..., object]


class Program:
    """What every route needs to call the model of `weights`, or its `method`, in mixed precision."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        method: str | None = None,
        example: Batch | None = None,
        family: int = 0,
    ) -> None:
        self.weights, self.model, self.settings = weights, weights.model, settings
        self.method, self.example = method, example
        self.own_forward = vars(self.model).get(method or "forward")  # one that was put on the instance
        self.uses_onednn = bool(torch.backends.mkldnn.enabled)
        self._is_native = settings.rulebook.is_native
        # Autocast knows neither other rules nor frozen weights.
        self.intercepts_always = not (settings.rulebook.needs_only_autocast and weights.is_trainable)
        self._family = family or next(_families)
        self._unsupported: list[Break] = []
        self.epoch = 0  # counts the times that all was forgotten
        self.refresh()
        eager.watch(settings.rulebook)

    def refresh(self) -> None:
        """Start again from the model as it is now."""
        rules = module_regions.select(self.settings.rulebook.policy, self.model)
        self._module_rules = self._of_real_modules(rules)
        self._code = self.model.code if graphs.has_own_graph(self.model) else None
        self._flat_forward = flat_graphs.forward_with_regions(self.model, rules, self.settings.device)
        # A function may call any module. Eager mode takes the fused path on the CPU, but not under CUDA autocast.
        attends = any(isinstance(each, nn.MultiheadAttention) for each in self.model.modules())
        self._avoids_fast_path = (
            attends or isinstance(self.model, Function) or next(self.model.parameters(), None) is None
        )
        self._capturers: dict[tuple[int, bool, bool], Capturer] = {}
        self.io_types = IoTypes(self)
        self.epoch += 1

    def _of_real_modules(self, rules: dict[str, ModuleRule]) -> dict[str, ModuleRule]:
        paths = dict(self.model.named_modules(remove_duplicate=False))
        return {path: rule for path, rule in rules.items() if path in paths}

    def follow_modules(self) -> None:
        """After modules were added or swapped. Guards see that, but not which overrides now select them."""
        rules = module_regions.select(self.settings.rulebook.policy, self.model)
        if self._of_real_modules(rules) != self._module_rules:
            self.refresh()
        self._avoids_fast_path |= any(isinstance(each, nn.MultiheadAttention) for each in self.model.modules())

    def overridden(self) -> module_regions.Overridden:
        """The modules that the policy's overrides select."""
        found = [(_submodule(self.model, path), rule) for path, rule in self._module_rules.items()]
        return {id(pair[0]): pair for pair in found}

    def overriding(self, module: nn.Module, name: str, method: Callable[..., object]) -> Callable[..., object]:
        """`method` of `module`, under any override that selects it."""
        return module_regions.overridden(module, name, method) if self._module_rules else method

    @property
    def can_be_edited(self) -> bool:
        """Whether the model is a GraphModule, which a pass may change at any time."""
        return self._code is not None

    def follow_edits(self) -> None:
        """Start again if the model's graph has changed."""
        if self._code is not None and self.model.code is not self._code:
            self.refresh()

    def variant(
        self, *, weights: Weights | None = None, settings: Settings | None = None, example: Batch | None = None
    ) -> "Program":
        """A program that has captured nothing, with other arguments."""
        return Program(
            weights or self.weights, settings or self.settings, self.method, example or self.example, self._family
        )

    def for_copy(self, model: nn.Module) -> "Program":
        """The same program for a copy of the model."""
        return self.variant(weights=self.weights.for_copy(model))

    @property
    def target(self) -> Callable[..., object]:
        """What a call calls. Look it up while `running`, when overrides have put their wrappers in place."""
        if self.method or isinstance(self.model, Function):  # a function is no module, so no global hook runs for it
            return self.forward
        return self._flat_forward or self.model

    def call_target(self, /, *args: object, **kwargs: object) -> object:
        """Call `target`."""
        return self.target(*args, **kwargs)

    @property
    def forward(self) -> Callable[..., object]:
        """The function whose signature a call has."""
        return getattr(self.model, self.method or "forward")

    @property
    def graphs(self) -> list["Captured"]:
        """Every graph captured so far."""
        return [each for capturer in list(self._capturers.values()) for each in capturer.graphs]

    @property
    def breaks(self) -> list[Break]:
        """Every graph break met so far."""
        found = (each for capturer in list(self._capturers.values()) for each in capturer.breaks.found)
        return [*self._unsupported, *dict.fromkeys(found)]

    def in_place(self, showing: Showing = Showing.ORIGINAL) -> AbstractContextManager[object]:
        """What a call puts in place on the model and in torch, and guards therefore expect."""
        blocks = [self.weights.showing(showing)]
        if self._avoids_fast_path:
            blocks.append(modules.no_fast_path.applied())
        if self._module_rules or module_regions.in_force.value:
            blocks.append(module_regions.applied(self.overridden()))
        return blocks[0] if len(blocks) == 1 else context.Together(blocks)

    def new_call(self, handler: Handler | None = None) -> Call:
        """What the dispatcher's kernel is to know of a call."""
        link = vars(self.model).get(LINK)
        return Call(self.settings.rulebook, self.weights.casts(), (), handler, link.keys if link else ())

    def for_backward(self) -> list[AbstractContextManager[object]]:
        """What lets the policy reach the checkpoints and the backward passes of a call that is made now."""
        blocks: list[AbstractContextManager[object]] = []
        grad = torch.is_grad_enabled()
        if not self._is_native or (grad and LINK in vars(self.model)):  # the model may turn grad on
            blocks.append(recomputation.under_same_policy())
        if grad and not self._is_native:  # or `autograd.grad` inside forward would run on a device's thread
            blocks.append(torch.autograd.set_multithreading_enabled(False))
        return blocks

    def running(
        self,
        showing: Showing = Showing.ORIGINAL,
        *,
        previewing: bool = False,
        handler: Handler | None = None,
        has_graphs: bool = True,
    ) -> context.Running:
        """The weights, the autocast state, the policy and the overrides of one call."""
        blocks = [self.in_place(showing), *self.for_backward(), self.settings.block(previewing=previewing)]
        blocks.append(dispatcher.autocast_allowed(self.settings.device))
        # A weight that graphs and Python both use must have one cast, for its gradients to add up as in eager.
        intercepts = self.intercepts_always or handler is not None or (has_graphs and torch.is_grad_enabled())
        if intercepts or has_graphs:
            blocks.append(casts.clearing_ours_too.applied())
        return context.Running(self.new_call(handler), blocks, intercepts)

    def capturer(self, compiler: object = None, *, in_method: bool = False) -> "Capturer | None":
        """What captures for the `torch.compile` of this `compiler`. None if this version of torch allows no capture."""
        backend, fullgraph = tracers.backend_of(compiler)  # some stances make a new compiler for each call
        if (found := self._capturers.get(key := (id(backend), fullgraph, in_method))) is not None:
            return found
        if (unsupported := _unsupported_torch()) is not None:
            if self.settings.fullgraph:
                raise AmpFxError(f"fullgraph=True, but {unsupported.reason}. Upgrade amp_fx.")
            self._unsupported = [unsupported]
            return None
        from amp_fx.capture.dynamo.capturer import Capturer

        made = Capturer(self.weights, self.settings, compiler, in_method, self._family)
        return self._capturers.setdefault(key, made)

    @dispatcher.untraced
    def preview(self, batch: Batch) -> "Captured | TraceFailure | None":
        """The graph for this call, or why there is no single one. Nothing is run."""
        self.follow_edits()
        with copies.same_randomness(), self.running(previewing=True):
            capturer = self.capturer()
            return capturer.preview(self.target, batch) if capturer else None

    def prepare(self, batch: Batch) -> "Captured | TraceFailure | None":
        """`preview`, with all else that this call would stall for."""
        found = self.preview(batch)
        if self.settings.keep_io_types and found is not None and not isinstance(found, TraceFailure):
            self.io_types.of_graph(found, batch)
        return found

    def whole_graph(self, batch: Batch) -> "Captured | None":
        """The one graph for this call, if there is one. Nothing is run."""
        found = self.preview(batch)
        return None if isinstance(found, TraceFailure) else found

    def needs_only_its_graph(self) -> bool:
        """Whether a call that is made now has nothing to do after its graph, nor an edit to look for before."""
        has_history = torch.is_grad_enabled() and not self.weights.is_trainable
        return not (self.settings.keep_io_types or self.weights.is_learning or has_history or self._flat_forward)

    def learn_from(self, batch: Batch, part: Part | None = None) -> None:
        """Before a call, keep its arguments as the example, unless they hold objects that may be large or change."""
        if self.example is None and not (part and part.path):
            leaves = tensors.tree_leaves((batch.args, batch.kwargs))
            if all(isinstance(each, Tensor | bool | int | float | str | None) for each in leaves):
                with autograd.no_saved_tensor_hooks():
                    self.example = batch.copy()

    def finish(self, result: object) -> object:
        """After a call. A module that was frozen without examples now knows what it can drop."""
        if self.weights.is_learning and self.graphs and not self.breaks:
            self.weights.narrow_if_idle()
        return self.weights.finish(result)


def refuse_proxies(args: tuple[object, ...]) -> None:
    """Raise if a symbolic tracer is making the call."""
    if args and isinstance(args[0], fx.Proxy):
        raise NoGraphError(
            "A transformed module cannot be traced again. amp_fx.to_graph(mixed) gives a graph that can."
        )


def _submodule(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise AmpFxError(f"The policy overrides {path!r}, which the model no longer has. Transform it again.") from None


@functools.cache
def _unsupported_torch() -> Break | None:
    """Why nothing can be captured with this version of torch, if that is so. It warns once."""
    try:
        from amp_fx.capture.dynamo import capturer

        missing = capturer.missing_internals()
    except (ImportError, AttributeError) as error:
        missing = [str(error)]
    if not missing:
        return None
    reason = f"torch {torch.__version__} lacks what amp_fx needs to capture graphs ({', '.join(missing)})"
    source.warn(f"{reason}. Results are the same, but models run under autocast, with no graph. Upgrade amp_fx.")
    return Break(reason, source.SourceLine(), "", is_internal=True)
