"""Runs a model through Dynamo, with the lowering as the backend. Dynamo's guards decide which graph holds."""

import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType

import torch
from torch import fx, nn

from amp_fx.capture import idle_overrides
from amp_fx.capture.breaks import Breaks, Cause, GraphFailed, TraceFailure
from amp_fx.capture.dynamo import bystanders, frontend, guards, interrupts, patches
from amp_fx.capture.dynamo.cache import CachedGraph, GraphCache, Target
from amp_fx.capture.dynamo.captured import Captured, Span
from amp_fx.capture.dynamo.definitions import Definitions
from amp_fx.capture.dynamo.tracing import Tracing, break_graph
from amp_fx.compat import dispatcher, patching, simulation, switches, tensors, tracers
from amp_fx.passes.sharing import Form
from amp_fx.policy.settings import Settings
from amp_fx.runtime import context, eager
from amp_fx.runtime.frozen_weights import FrozenWeights
from amp_fx.support import source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import TracingMismatch
from amp_fx.support.threads import PerThread

_RECOMPILE_LIMIT = 32  # graphs for one function of one model
_MOST_FAILURES = 3  # after which it is not the inputs that a function fails on, but fake tensors


@dataclass(slots=True)
class _Attempt:
    """One call of a module through Dynamo."""

    capturer: "Capturer"
    path: str
    batch: Batch
    previewing: bool = False
    hides_grad: bool = False  # the caller has grad on, but nothing is known to need it
    inference: bool = field(default_factory=torch.is_inference_mode_enabled)  # Dynamo turns it off while it traces
    span: Span | None = None  # while Dynamo traces it
    ran: Captured | None = None  # the last graph
    outputs: Sequence[object] | None = None  # kept only until the signature of `ran` is complete
    undo: Sequence[tuple[object, dict[str, object]]] = ()
    autograd_keys_hidden: dispatcher.AutogradHidden | None = None

    def without_casting(self) -> contextlib.AbstractContextManager[object]:
        """The block in which a graph really runs."""
        hidden = self.autograd_keys_hidden
        return hidden.caller_keys_restored(casting=False) if hidden else dispatcher.without_casting()


class _Stop(BaseException):
    """Ends an attempt before anything real has run."""


_attempt: PerThread[_Attempt] = PerThread()


def _call(target: Target, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if not torch.compiler.is_dynamo_compiling():  # Dynamo is switched off, or has passed over this frame
        with _for_real():
            return target(*args, **kwargs)
    return target(*args, **kwargs)


@dispatcher.untraced
def _for_real() -> contextlib.AbstractContextManager[object]:
    attempt = _attempt.value
    if attempt is not None and (attempt.previewing or attempt.hides_grad):
        raise _Stop
    hidden = attempt and attempt.autograd_keys_hidden
    return hidden.caller_keys_restored(casting=True) if hidden else contextlib.nullcontext()


class Capturer:
    """Finds or captures the graphs of one model, for one backend.

    Each module is first asked for one whole graph. If that fails, nothing has run, and breaks are allowed.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        frozen: FrozenWeights | None,
        next_compiler: object,
        form: Form,
        family: int,
    ) -> None:
        self._model, self._settings, self._frozen, self._form, self._family = model, settings, frozen, form, family
        self._next_backend: frontend.Backend | None
        self._next_backend, fullgraph = tracers.backend_of(next_compiler) if next_compiler else (None, False)
        self._fullgraph = settings.fullgraph or fullgraph
        self.graphs: list[Captured] = []
        self.cache, self.breaks = GraphCache(), Breaks(self._fullgraph, settings.rulebook.is_native)
        # Dynamo keeps these two for good, so they must not refer to the model. It tells models apart by them.
        self._compile = frontend.compiler(lambda *args: _backend(*args), _on_frame)
        self._entries: dict[tuple[str, bool], Target] = {}
        self._entry_codes: dict[CodeType, bool] = {}  # whether each must give one whole graph
        self._definitions: list[Definitions] = []  # to which guards refer weakly
        self._untraceable: set[CodeType] = set()
        self._traces: collections.Counter[CodeType] = collections.Counter()
        self._failures: collections.Counter[CodeType] = collections.Counter()

    @dispatcher.untraced
    def run(self, path: str, target: Target, batch: Batch) -> tuple[object, Captured | None]:
        """Call `target`, the module at `path` or its `forward`. Returns the graph too, if one was all of the call."""
        if self.breaks.may_be_whole(path):
            try:
                result = self._run_whole(attempt := _Attempt(self, path, batch), target)
            except TraceFailure as failure:
                refusal = failure.with_traceback(None)
            except GraphFailed:
                refusal = None
            else:
                self.breaks.note_whole(path)
                return result, attempt.ran
            if refusal is None or refusal.cause in (Cause.RAISES, Cause.LIMIT):
                result = target(*batch.args, **batch.kwargs)  # if it raises, the code is not to blame for a break
                if refusal is not None:
                    self.breaks.note_not_whole(refusal, path)
                return result, None
            self.breaks.note_not_whole(refusal, path)
        if (path, False) not in self._entries:
            frontend.offer_layers(self._model)
        return self._enter(_Attempt(self, path, batch), target, whole=False), None

    def preview(self, path: str, target: Target, batch: Batch) -> Captured | TraceFailure | None:
        """The one graph that would serve this call, found without running anything."""
        attempt = _Attempt(self, path, batch, previewing=True)
        try:
            with contextlib.suppress(_Stop):
                self._run_whole(attempt, target)
        except TraceFailure as failure:
            if failure.cause not in (Cause.RAISES, Cause.LIMIT):
                self.breaks.note(failure, path)
            return failure
        finally:
            for changed, attributes in attempt.undo:
                vars(changed).clear()
                vars(changed).update(attributes)
        return attempt.ran

    def _run_whole(self, attempt: _Attempt, target: Target) -> object:
        """A whole graph shows all that it reads before it runs, so a frozen one is first tried without grad."""
        if self._frozen is not None and self._form is Form.WHOLE_CALL and torch.is_grad_enabled():
            attempt.hides_grad = not self._frozen.needs_grad(attempt.batch.tensors())
        if attempt.hides_grad:
            try:
                with torch.no_grad():
                    return self._find_or_capture(attempt, target)
            except _Stop:
                if attempt.ran is not None:
                    raise
                attempt.hides_grad = False
        return self._find_or_capture(attempt, target)

    def _find_or_capture(self, attempt: _Attempt, target: Target) -> object:
        args, kwargs = attempt.batch.args, attempt.batch.kwargs
        with dispatcher.for_guards():
            found = self.cache.find(attempt.path, target, args, kwargs)
        if found is not None and attempt.hides_grad and found.captured.needs_grad:
            raise _Stop
        if found is not None and not (attempt.previewing and self._frozen is not None):  # which has constants to make
            attempt.ran = found.captured
            return None if attempt.previewing else found.call(target, args, kwargs)
        result = self._enter(attempt, target, whole=True)
        if attempt.ran is not None and attempt.outputs is not None:
            changes = (vars(owner).get(key) is not old.get(key) for owner, old in attempt.undo for key in vars(owner))
            attempt.ran.learn_result(attempt.outputs, attempt.batch, result, mutated_python_state=any(changes))
        return result

    def _enter(self, attempt: _Attempt, target: Target, whole: bool) -> object:
        entry = self._entries.get((attempt.path, whole))
        if entry is None:
            function = frontend.fresh_copy(_call, f"{self._family} {attempt.path}")
            self._entry_codes[function.__code__] = whole
            entry = self._entries.setdefault((attempt.path, whole), self._compile(function))
        needs_autograd = not whole or torch.is_grad_enabled() or self._next_backend
        attempt.autograd_keys_hidden = hidden = None if needs_autograd else dispatcher.AutogradHidden()
        generator = contextlib.nullcontext() if self._next_backend else bystanders.python_generator_left.applied()
        try:
            with _attempt.set(attempt), frontend.with_our_backend(), generator, hidden or contextlib.nullcontext():
                return entry(target, attempt.batch.args, attempt.batch.kwargs)
        finally:
            interrupts.raise_caught()

    def _trace(self, frame: frontend.Frame, attempt: _Attempt) -> frontend.FrameResult:
        is_entry, must_be_whole = frame.code in self._entry_codes, self._entry_codes.get(frame.code, False)
        target = frame.locals.get("target") if is_entry else None
        owner = next(iter(target.args), None) if isinstance(target, functools.partial) else frame.locals.get("self")
        paths = (path for path, module in self._model.named_modules() if module is owner)
        path = next(paths, attempt.path) if isinstance(owner, nn.Module) and not is_entry else attempt.path
        known, start = len(self.graphs), time.perf_counter()
        for whole in (must_be_whole,) if is_entry else (True, False):
            try:
                self._check_limit(frame.code, path)
                if is_entry:
                    eager.watch(self._settings.rulebook)
                is_for_all_data = self._fullgraph or _has_no_data(attempt.batch)
                is_dynamic, has_backend = self._is_dynamic(attempt.batch), self._next_backend is not None
                tracing = Tracing(
                    whole, must_be_whole, is_for_all_data, is_dynamic, has_backend, self._frozen is not None, owner
                )
                attempt.span = Span(path, attempt.batch if is_entry else None, tracing)
                outcome = frame.trace(tracing)
            except TraceFailure as failure:
                if must_be_whole:
                    raise
                self.breaks.note(failure, path)
                is_final = not whole or failure.cause is not Cause.RAISES  # in pieces, the real call is made
                if is_final and failure.cause in (Cause.RAISES, Cause.LIMIT, Cause.INTERNAL):  # another may fare better
                    self._traces[frame.code] += 1
                    self._failures[frame.code] += failure.cause is Cause.RAISES
                    if self._failures[frame.code] >= _MOST_FAILURES:
                        break
                    return frame.run_eagerly()
            else:
                self._traces[frame.code] += (code := outcome.guarded_code) is not None
                self._definitions += [] if code is None else [tracing.definitions]
                if len(self.graphs) > known:
                    name = path or type(self._model).__name__
                    frontend.log_capture(name, time.perf_counter() - start, tracing.failed_guards)
                    if must_be_whole and code is not None and self.graphs[-1].runs_alone:
                        self.cache.add(path, CachedGraph(self.graphs[-1], code, globals()))
                return outcome
        self._untraceable.add(frame.code)
        return frame.run_eagerly()

    def _is_dynamic(self, batch: Batch) -> bool | None:
        """A method that passes an object around, such as a cache, is decoding, and no size will come twice."""
        leaves = tensors.tree_leaves((batch.args, batch.kwargs))
        is_decoding = self._form is Form.METHOD_STEP and any(
            hasattr(leaf, "__dict__") and not callable(leaf) and not isinstance(leaf, torch.Tensor) for leaf in leaves
        )
        asked = self._settings.dynamic
        return True if asked is None and is_decoding and not self._next_backend else asked

    def _check_limit(self, code: CodeType, path: str) -> None:
        if self._traces[code] >= (limit := frontend.recompile_limit(_RECOMPILE_LIMIT)):
            reason = f"the recompile limit is reached, with {limit} graphs for {path or 'the model'}"
            failure = TraceFailure(Cause.LIMIT, reason)
            if self.breaks.note(failure, path):
                source.warn(
                    f"amp_fx: {reason}. Calls that fit none of them give the same results, but run under autocast "
                    "with no graph. TORCH_LOGS=recompiles shows what keeps changing."
                )
            raise failure

    def _capture(self, module: fx.GraphModule, examples: list[object], span: Span) -> Captured:
        if frontend.ends_in_break():
            span = replace(span, batch=None)
        form = Form.FRAGMENT if self._form is Form.WHOLE_CALL and span.batch is None else self._form
        is_first_whole = form is Form.WHOLE_CALL and not self.graphs and not span.root
        form = Form.COMPILED if self._next_backend else form
        captured = Captured(module, examples, span, self._model, self._settings, self._frozen, form, self._next_backend)
        lowered = captured.lowered
        if self._fullgraph:
            lowered.refuse_opaque("fullgraph=True")
        elif span.tracing.caught_at and (lowered.writes_to_inputs or lowered.is_random):
            raise TraceFailure(Cause.BREAK, patches.IN_TRY, span.tracing.caught_at)
        idle_overrides.warn_of_modules(lowered.graph, examples, self._model)
        if is_first_whole and lowered.site.state.enabled:
            idle_overrides.warn_of_operators(self._settings.rulebook)
            idle_overrides.warn_of_float8(self._settings.rulebook, lowered)
        if lowered.needs_grad and not lowered.site.grad:
            guards.require_same(_in_inference_mode, "inference mode")  # in which turning grad on records nothing
        if not span.tracing.is_call:
            # Where no new graph may be made, torch 2.11 tries those of any backend.
            guards.require_same(_running_capturer, "the transformed module")
        guards.drop_idle_hook_guards(lowered.needs_grad)
        self.graphs.append(captured)
        return captured


def missing_internals() -> list[str]:
    """What capture needs of this torch, and does not find."""
    return patching.missing() + frontend.missing_settings()


def _in_inference_mode() -> bool:
    return torch.is_inference_mode_enabled() if _attempt.value is None else _attempt.value.inference


def _running_capturer() -> int:
    return id(_attempt.value and _attempt.value.capturer)


def _has_no_data(batch: Batch) -> bool:
    return any(tensor.is_meta or tensors.is_fake(tensor) for tensor in batch.tensors())


def _on_frame(frame: frontend.Frame) -> frontend.FrameResult:
    interrupts.raise_caught()
    attempt, call = _attempt.value, context.active.value
    if attempt is None or call is None or frame.code in attempt.capturer._untraceable or frame.suspends:
        return frame.run_eagerly()
    if switches.is_recording():  # a capture may read tensors, and would learn nothing that holds afterwards
        return frame.run_eagerly()
    if tensors.has_function_mode():  # Dynamo would trace it into the graph, and it would act again as that runs
        return frame.run_eagerly()
    tracing = context.active.set(replace(call, handler=eager.under_dynamo(break_graph)))
    as_written = simulation.regions_as_written(call.rulebook.device)
    with frontend.one_at_a_time(), tracing, as_written, frontend.shown_if_slow():
        return attempt.capturer._trace(frame, attempt)


def _backend(module: fx.GraphModule, examples: list[object]) -> Target:
    attempt = _attempt.value
    assert attempt is not None and attempt.span is not None
    try:
        captured = attempt.capturer._capture(module, examples, attempt.span)
    except TracingMismatch as error:
        raise TraceFailure(Cause.BREAK, str(error).splitlines()[0]) from error
    return functools.partial(_run, weakref.ref(captured))  # Dynamo keeps this for good


def _run(reference: Callable[[], Captured | None], *inputs: object) -> Sequence[object]:
    attempt, captured = _attempt.value, reference()
    assert attempt is not None and captured is not None
    if attempt.hides_grad and captured.needs_grad:
        raise _Stop
    attempt.ran, is_new = captured, captured.is_whole and captured.lowered.signature.result is None
    if not attempt.previewing:
        outputs = captured.run(attempt.without_casting, *inputs)
        attempt.outputs = outputs if is_new else None
        return outputs
    with attempt.without_casting():
        captured.prepare(inputs)
    if not is_new or captured.changed_objects is None:
        raise _Stop
    # Dynamo can build the model's result from fake outputs, and leave no trace.
    attempt.undo = [(changed, vars(changed).copy()) for changed in captured.changed_objects]
    attempt.outputs = outputs = captured.fake_outputs
    return outputs
