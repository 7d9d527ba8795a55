"""A model with its settings, and all that has been learnt and captured of it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from amp_fx.capture import flat_graphs
from amp_fx.capture.breaks import Break, TraceFailure
from amp_fx.capture.exporting import Recording
from amp_fx.compat import dispatcher, graphs, locks, modules, switches, tracers
from amp_fx.compat.patching import version_of
from amp_fx.compat.state import State
from amp_fx.module.models import Function, modules_named_by
from amp_fx.passes.lower import Lowered
from amp_fx.passes.sharing import Form
from amp_fx.passes.standalone import View
from amp_fx.policy import Policy, selection
from amp_fx.policy.settings import Settings, warn_of_other_dtype
from amp_fx.runtime import context, eager, links, subgraphs, widening, wrappers
from amp_fx.runtime.context import Call, Handler, RunModule
from amp_fx.runtime.frozen_weights import FrozenWeights
from amp_fx.runtime.weights import Weight, WeightView
from amp_fx.support import devices, source
from amp_fx.support.batches import Batch, HostBatch
from amp_fx.support.errors import AmpFxError
from amp_fx.support.threads import OnePerThread

if TYPE_CHECKING:  # these load Dynamo
    from amp_fx.capture.dynamo.captured import Captured
    from amp_fx.capture.dynamo.capturer import Capturer

Block = AbstractContextManager[object]
Dtypes = list[torch.dtype] | None
# Makes a call, given the path of its module, the name of its method, its arguments, any compiler, and the call itself.
Observer = Callable[[str, str, Batch, object, Callable[[], object]], object]

_numbers = itertools.count(1)
_NO_BLOCK = contextlib.nullcontext()


class Seen(NamedTuple):
    """A call of one module that ran with no graph, from which one can be captured when it is asked for."""

    outline: HostBatch
    state: State
    grad: bool


@dataclass
class Shown:
    """The graphs that have been built to look at. `views` fills it in."""

    views: "dict[Captured, View]" = field(default_factory=dict)
    symbolic: tuple[View, Lowered] | None = None
    survey: "Session | None" = None  # the session that has captured the calls which ran with no graph
    away_as: list[object] | None = None  # what the model was like when these were built, if it was away
    handed_out: list[View] = field(default_factory=list)  # any of which the user may have changed


@dataclass(frozen=True)
class Exporting:
    """Says of a session that it serves `to_graph` or `export`."""

    needs_one_dtype: bool = False
    io_dtypes: Dtypes = None  # for keep_io_types, since nothing can be captured from there
    recordings: list[Recording] = field(default_factory=list)


class Session:
    """What a call needs to run `model`, or its `method`, in mixed precision."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        method: str | None = None,
        example: Batch | None = None,
        frozen: FrozenWeights | None = None,
    ) -> None:
        self.model, self.settings, self.method, self.frozen = model, settings, method, frozen
        self.family = next(_numbers)  # the sessions of one family share what Dynamo has learnt of changing sizes
        self.key = f"session {self.family}"
        self._calls_method = bool(method) or isinstance(model, Function)  # no global hook runs for a function
        self.own_forward = vars(model).get(method or "forward")  # one that was put on the instance
        self.uses_onednn = bool(torch.backends.mkldnn.enabled)
        self.is_applied = False  # if so, the modules have their wrappers and regions for good
        self.compiler: object = None  # that of `mixed.compile()`
        self.observer: Observer | None = None  # that of `watch`, which no copy inherits
        self.edit: View | None = None
        self.exporting: Exporting | None = None
        self.seen: dict[str, Seen] = {}  # by the path of the module
        self.kept_example: HostBatch | None = None if example is None else self.kept(example)
        self.watched_methods: set[str] = set()  # those whose calls of modules are in `seen`
        self.shown = Shown()
        # For each state of a caller's thread from which a graph has run: the dispatch keys that its guards expect.
        self.guard_keys: dict[object, OnePerThread[Block]] = {}
        # For cached graphs, which run no Python that could change it. To make one takes 5% of a small model's call.
        self.spare_call = OnePerThread(functools.partial(Call, settings.rulebook, self.key))
        self.has_warned_of_device = False
        self._asks_for_dtype = settings.enabled is None  # which only a caller's autocast tells
        self._unsupported: list[Break] = []
        self.regions: dict[str, selection.Region] = {}
        self._code: str | None = None
        self.forget_graphs()
        self.follow_modules(has_changed=False)
        eager.watch(settings.rulebook, every_rule=False)

    def derived(
        self, model: nn.Module | None = None, settings: Settings | None = None, example: Batch | None = None
    ) -> "Session":
        """A session that has captured nothing, for a copy of the model or with other settings."""
        frozen = self.frozen if model is None or self.frozen is None else FrozenWeights(model, *self.frozen.state())
        return self.succeeded_by(self.model if model is None else model, settings, example, frozen)

    def succeeded_by(
        self,
        model: nn.Module,
        settings: Settings | None = None,
        example: Batch | None = None,
        frozen: FrozenWeights | None = None,
    ) -> "Session":
        """A session like this one, for `model` with these `frozen` weights."""
        made = Session(model, settings or self.settings, self.method, example, frozen)
        made.kept_example = made.kept_example or self.kept_example
        made.family, made.seen, made.edit = self.family, dict(self.seen), self.edit and self.edit.copy()
        return made

    def adopt(self, policy: Policy) -> None:
        """Follow other overrides from now on."""
        self.settings = self.settings.with_policy(policy)
        self.spare_call = OnePerThread(functools.partial(Call, self.settings.rulebook, self.key))
        self.guard_keys = {}
        self.forget_graphs()
        self.follow_modules()
        eager.watch(self.settings.rulebook, every_rule=False)
        if self.is_applied:
            links.owner_of(self.model).select_again()

    # The model

    def follow_modules(self, *, has_changed: bool = True) -> None:
        """Select among the modules that the model has now. Guards see a change of them, but not of their regions."""
        model, earlier = self.model, (self.regions, self._code)
        named = dict(model.named_modules(remove_duplicate=False))
        self.regions = selection.select(self.settings.rulebook, model, has_changed=has_changed)
        self._paths = {id(module): path for path, module in reversed(named.items())}
        self.may_be_compiled = [model, *modules.compiled_in(model)]  # `generate` compiles the model for a static cache
        self.real_regions = {path: region for path, region in self.regions.items() if path in named}
        overridden = [named[path] for path, region in self.real_regions.items() if region.widens_inputs]
        self._widened = widening.members(model, overridden)
        self.has_lowered_modules = any(region.enabled for region in self.regions.values())
        is_watched = any(override.selects_modules for override in self.settings.rulebook.policy.overrides)
        self._children = [vars(module)[modules.CHILDREN] for module in model.modules()] if is_watched else []
        self._children = [found for found in self._children if isinstance(found, dict)]
        self._versions = [*map(version_of, self._children)]
        self._code = model.code if graphs.has_own_graph(model) else None
        self.flat_forward = flat_graphs.forward_with_regions(model, self.regions)
        # A function may call any module. Eager mode takes the fused path on the CPU, but not under CUDA autocast.
        attends = any(isinstance(module, nn.MultiheadAttention) for module in named.values())
        self._avoids_fast_path = attends or isinstance(model, Function) or next(model.parameters(), None) is None
        self.seen = {path: call for path, call in self.seen.items() if path in named}
        if earlier != (self.regions, self._code) or not self.settings.asks_for_graphs:
            self.forget_graphs()

    def path_of(self, module: nn.Module) -> str:
        """Where `module` is in the model."""
        if id(module) not in self._paths:  # only an applied model hears of new modules
            self._paths = {id(found): path for path, found in self.model.named_modules()}
        return self._paths.get(id(module), type(module).__name__)

    def follow_edits(self) -> None:
        """Select again if a pass has changed the model's graph, or if overrides may select other modules by now."""
        is_edited = self._code is not None and self.model.code is not self._code
        if is_edited or (
            self._children and not self.is_applied and [*map(version_of, self._children)] != self._versions
        ):
            self.follow_modules()

    def forget_graphs(self) -> None:
        """Capture anew from now on."""
        self.capturers: dict[tuple[int | None, bool, Form], Capturer] = {}
        self.io_dtypes: dict[object, Dtypes] = {}  # by the outline of a graph
        self.forget_views()

    def forget_views(self) -> None:
        """Build the graphs that are shown anew."""
        self.shown = Shown(handed_out=self.shown.handed_out)

    @property
    def is_flat(self) -> bool:
        """Whether the model is a GraphModule."""
        return self._code is not None

    @property
    def frozen_weights(self) -> Mapping[str, Weight]:
        """Each frozen weight, by name."""
        return self.frozen.by_name if self.frozen else {}

    @property
    def forward(self) -> Callable[..., object]:
        """The function whose signature a call has."""
        return getattr(self.model, self.method or "forward")

    @property
    def target(self) -> Callable[..., object]:
        """What a call calls. Look it up while the wrappers are `installed`."""
        return self.forward if self._calls_method else self.flat_forward or self.model

    # Where the model is

    def _held(self, batch: Batch | None = None) -> Iterator[Tensor]:
        """The tensors that tell. Most calls need only the first, so that is the quickest to find."""
        if batch is not None:
            yield from (given for given in (*batch.args, *batch.kwargs.values()) if isinstance(given, Tensor))
        named = modules_named_by(self.model.forward) if type(self.model) is Function else {}
        for root in (self.model, *named.values()):
            yield from itertools.chain(root.parameters(), root.buffers())
        yield from batch.tensors() if batch else ()

    def is_away(self, batch: Batch | None = None) -> bool:
        """Whether the model and `batch` are on the CPU or on `meta`, and not on the device whose tensors are cast."""
        if batch is None and next(self._held(), None) is None:  # then only its calls can tell
            calls = filter(None, [self.kept_example, *(seen.outline for seen in self.seen.values())])
            return any(call.follows_model for call in calls) and not self.graphs
        return devices.are_away(self._held(batch), self.settings.device)

    def kept(self, batch: Batch) -> HostBatch:
        """`batch`, to be `placed` later."""
        return HostBatch.of(batch, follows_model=self.is_away(batch))

    def placed(self, kept: HostBatch) -> Batch:
        """A batch that was `kept`, for the model as it is now."""
        if self.is_away() or self.settings.rulebook.simulated:
            return kept.batch
        return kept.placed(
            next((held.device for held in self._held() if held.device.type == self.settings.device), None)
        )

    @property
    def example(self) -> Batch | None:
        """The arguments that `transform` was given, or else those of the first call."""
        return None if self.kept_example is None else self.placed(self.kept_example)

    # What a call puts in place

    def weights_in(self, view: WeightView) -> Block:
        """A block in which the model has any frozen weights in this view."""
        return self.frozen.swapped_in(view) if self.frozen else _NO_BLOCK

    def installed(self, view: WeightView = WeightView.ORIGINAL) -> Block:
        """The changes to the model and to torch that last for a call, and that guards therefore expect."""
        if not (self._avoids_fast_path or self.real_regions):
            return self.frozen.swapped_in(view) if self.frozen else _NO_BLOCK
        blocks = [self.frozen.swapped_in(view)] if self.frozen else []
        if self._avoids_fast_path:
            blocks.append(context.no_fast_path.applied())
        if self.real_regions:
            blocks.append(self._with_regions())
        return context.Together(blocks) if len(blocks) > 1 else blocks[0] if blocks else _NO_BLOCK

    def _with_regions(self) -> Block:
        blocks = widening.blocks_for(self._widened)
        if not self.is_applied:
            found = [(_submodule(self.model, path), region) for path, region in self.real_regions.items()]
            wanted = [(module, wrappers.names_for(module, region), region) for module, region in found]
            blocks.append(wrappers.attached(self.key, wanted))
        return context.Together(blocks) if blocks else _NO_BLOCK

    def forwards_wrapped(self, wanted: Iterable[nn.Module]) -> AbstractContextManager[None]:
        """A block in which the call hears of the `forward` of these modules. Those of an applied model need none."""
        if self.is_applied:
            return _NO_BLOCK
        return wrappers.attached(
            self.key, [(module, ["forward"], None) for module in filter(wrappers.can_wrap, wanted)]
        )

    def new_call(self) -> Call:
        """What the wrappers and the dispatcher's kernel are to know of a call."""
        link, rulebook = vars(self.model).get(links.LINK), self.settings.rulebook
        applications = link.applications if link else ()
        call = Call(
            rulebook, self.key, applications, self._with_regions if applications or not rulebook.is_native else None
        )
        if rulebook.dtypes:
            device, dtype, enabled = self.settings.autocast
            call.low, call.model = torch.get_autocast_dtype(device) if enabled is None else dtype, self.model
        return call

    def running(
        self,
        view: WeightView = WeightView.ORIGINAL,
        *,
        previewing: bool = False,
        handler: Handler | None = None,
        run_step: RunModule | None = None,
        run_compiled: RunModule | None = None,
    ) -> context.Running:
        """The weights, the autocast state, the policy and the regions of one call."""
        call, settings = self.new_call(), self.settings
        call.handler, call.run_step, call.run_compiled = handler, run_step, run_compiled
        if self._asks_for_dtype and torch.is_autocast_enabled(settings.device):
            self._asks_for_dtype = False
            warn_of_other_dtype(settings.rulebook.policy, torch.get_autocast_dtype(settings.device))
        blocks = [self.installed(view), settings.block(previewing=previewing)]
        if call.install is not None:
            blocks.append(subgraphs.backward_under_policy())
        if settings.device != "cpu" and not settings.rulebook.is_native and torch.is_grad_enabled():
            blocks.append(torch.autograd.set_multithreading_enabled(False))  # or `autograd.grad` would leave the thread
        if settings.device not in ("cpu", "cuda"):
            blocks.append(dispatcher.autocast_allowed(settings.device))
        every_rule = handler is not None or (self.frozen is not None and tracers.traced_below_autocast())
        if every_rule:
            eager.watch(settings.rulebook)
        return context.Running(call, blocks, every_rule)

    # Graphs

    def capturer(self, compiler: object = None, form: Form = Form.WHOLE_CALL) -> "Capturer | None":
        """What captures for the `torch.compile` of this `compiler`. None if this version of torch allows no capture."""
        backend, fullgraph = tracers.backend_of(compiler)  # some stances make a new compiler for each call
        if (found := self.capturers.get(key := (backend and id(backend), fullgraph, form))) is not None:
            return found
        if (unsupported := _unsupported_torch()) is not None:
            if self.settings.fullgraph:
                raise AmpFxError(f"fullgraph=True, but {unsupported.reason}. Upgrade amp_fx.")
            self._unsupported = [unsupported]
            return None
        from amp_fx.capture.dynamo.capturer import Capturer

        with locks.tracing:  # which loads more of Dynamo
            made = Capturer(self.model, self.settings, self.frozen, compiler, form, self.family)
        return self.capturers.setdefault(key, made)

    @property
    def graphs(self) -> list["Captured"]:
        """Every graph captured so far."""
        return [graph for capturer in list(self.capturers.values()) for graph in capturer.graphs]

    @property
    def breaks(self) -> list[Break]:
        """Every graph break met so far."""
        found = (place for capturer in list(self.capturers.values()) for place in capturer.breaks.found)
        return [*self._unsupported, *dict.fromkeys(found)]

    @dispatcher.untraced
    def preview(self, batch: Batch) -> "Captured | TraceFailure | None":
        """The graph for a call of the model, or why there is no single one. Nothing is run."""
        self.follow_edits()
        with self.running(previewing=True):
            capturer = self.capturer()
            return capturer.preview("", self.target, batch) if capturer else None

    def whole_graph(self, batch: Batch) -> "Captured | None":
        """The one graph for a call of the model, if there is one. Nothing is run."""
        found = self.preview(batch)
        return None if isinstance(found, TraceFailure) else found


def _submodule(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise AmpFxError(f"The policy overrides {path!r}, which the model no longer has. Transform it again.") from None


@functools.cache
def _unsupported_torch() -> Break | None:
    """Why nothing can be captured with this version of torch, if that is so. It warns once."""
    try:
        with locks.tracing:
            from amp_fx.capture.dynamo import capturer

            missing = capturer.missing_internals()
            switches.keep_fake_cuda_alive()
    except (ImportError, AttributeError) as error:
        missing = [str(error)]
    if not missing:
        return None
    reason = f"torch {torch.__version__} lacks what amp_fx needs to capture graphs ({', '.join(missing)})"
    source.warn(f"{reason}. Results are the same, but models run under autocast, with no graph. Upgrade amp_fx.")
    return Break(reason, source.SourceLine(), "", is_internal=True)
