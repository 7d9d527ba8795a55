"""Runs a model through Dynamo, with the lowering as the backend. Dynamo's guards decide which graph holds."""

import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import NamedTuple

import torch
from torch import fx, nn

from amp_fx.capture import idle_overrides
from amp_fx.capture.breaks import Breaks, Cause, TraceFailure
from amp_fx.capture.dynamo import frontend, guards, patches, progress
from amp_fx.capture.dynamo.cache import CompiledFrame
from amp_fx.capture.dynamo.captured import Captured, Frame
from amp_fx.compat import dispatcher, keys, patching, tensors, tracers
from amp_fx.passes.sharing import Form
from amp_fx.passes.signature import Constant
from amp_fx.policy.settings import Settings
from amp_fx.runtime import context, eager
from amp_fx.runtime.weights import Weights
from amp_fx.support import source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import KERNEL_ERRORS, AmpFxError, TracingMismatch
from amp_fx.support.threads import PerThread

Target = Callable[..., object]

_RECOMPILE_LIMIT = 32  # graphs for one function of one model
_MOST_FAILURES = 3  # after which it is not the inputs that a function fails on, but fake tensors


@dataclass(slots=True)
class _Attempt:
    """One call of a module through Dynamo."""

    capturer: "Capturer"
    path: str
    batch: Batch
    previewing: bool = False
    is_whole: bool = False
    hides_grad: bool = False  # the caller has grad on, but nothing is known to need it
    inference: bool = field(default_factory=torch.is_inference_mode_enabled)  # Dynamo turns it off while it traces
    ran: Captured | None = None
    outputs: Sequence[object] | None = None  # kept only until the signature of `ran` is complete
    undo: Sequence[tuple[object, dict[str, object]]] = ()
    disguise: keys.WithoutAutograd | None = None

    def without_casting(self) -> contextlib.AbstractContextManager[object]:
        """The block in which a graph really runs."""
        return self.disguise.lifted(casting=False) if self.disguise else dispatcher.without_casting()


class Served(NamedTuple):
    """A whole graph that has served a call, and the dispatch keys under which its guards held."""

    path: str
    frame: CompiledFrame
    keys: keys.Keys


class _Stop(BaseException):
    """Ends an attempt before anything real has run."""


class _Failed(BaseException):
    """A whole graph has raised, and written to nothing."""


_attempt: PerThread[_Attempt] = PerThread()
_frame: PerThread[Frame] = PerThread()  # while Dynamo traces it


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
    return attempt.disguise.lifted(casting=True) if attempt and attempt.disguise else contextlib.nullcontext()


class Capturer:
    """Each module is first asked for one whole graph. If that fails, nothing has run, and breaks are allowed."""

    def __init__(
        self, weights: Weights, settings: Settings, next_compiler: object, in_method: bool, family: int
    ) -> None:
        self._weights, self._settings, self._in_method, self._family = weights, settings, in_method, family
        self._next_backend: frontend.Backend | None
        self._next_backend, fullgraph = tracers.backend_of(next_compiler) if next_compiler else (None, False)
        self._fullgraph = settings.fullgraph or fullgraph
        self.served: PerThread[Served] = PerThread()  # by the last call, if a shortcut can lead there
        self.whole: PerThread[Captured] = PerThread()  # the graph that was all of the last call
        self.graphs: list[Captured] = []
        self.breaks = Breaks(self._fullgraph, settings.rulebook.is_native)
        # Dynamo keeps these two for good, so they must not refer to the model. It tells models apart by them.
        self._compile = frontend.compiler(lambda *args: _backend(*args), _on_frame)
        self._entries: dict[tuple[str, bool], Target] = {}
        self._entry_codes: dict[CodeType, bool] = {}  # whether each must give one whole graph
        self._untraceable: set[CodeType] = set()
        self._traces: collections.Counter[CodeType] = collections.Counter()
        self._failures: collections.Counter[CodeType] = collections.Counter()

    def run(self, path: str, target: Target, batch: Batch) -> object:
        """Call `target`, which is the module at `path` or one of its methods."""
        self.whole.value = None
        if self.breaks.may_be_whole(path):
            try:
                result = self._run_whole(_Attempt(self, path, batch), target)
            except TraceFailure as failure:
                refusal = failure.with_traceback(None)
            except _Failed:
                refusal = None
            else:
                self.breaks.note_whole(path)
                return result
            # Only a plain run gives the model's own exception, to its own `except` and `finally`.
            if refusal is None:
                return _call_untraced(target, batch)
            if refusal.cause in (Cause.RAISES, Cause.LIMIT):
                result = _call_untraced(target, batch)
                self.breaks.note_not_whole(refusal, path)
                return result
            self.breaks.note_not_whole(refusal, path)
        if (path, False) not in self._entries:
            frontend.offer_layers(self._weights.model)
        return self._enter(_Attempt(self, path, batch), target, whole=False)

    def preview(self, target: Target, batch: Batch) -> Captured | TraceFailure | None:
        """The one graph that would serve this call, found without running anything."""
        attempt = _Attempt(self, "", batch, previewing=True)
        try:
            with contextlib.suppress(_Stop):
                self._run_whole(attempt, target)
        except TraceFailure as failure:
            if failure.cause not in (Cause.RAISES, Cause.LIMIT):
                self.breaks.note(failure, "")
            return failure
        finally:
            for changed, attributes in attempt.undo:
                vars(changed).clear()
                vars(changed).update(attributes)
        return attempt.ran

    def _run_whole(self, attempt: _Attempt, target: Target) -> object:
        """A whole graph shows all that it reads before it runs, so it can first be tried without grad."""
        if torch.is_grad_enabled() and not self._weights.is_trainable and not self._in_method:
            attempt.hides_grad = not self._weights.needs_grad(attempt.batch.tensors())
        if attempt.hides_grad:
            try:
                with torch.no_grad():
                    return self._finish(attempt, self._enter(attempt, target, whole=True))
            except _Stop:
                if attempt.ran is not None:
                    raise
                attempt.hides_grad = False
        return self._finish(attempt, self._enter(attempt, target, whole=True))

    def _finish(self, attempt: _Attempt, result: object) -> object:
        if attempt.ran is not None and attempt.outputs is not None:
            lasting = any(vars(each).get(key) is not old.get(key) for each, old in attempt.undo for key in vars(each))
            attempt.ran.learn_result(attempt.outputs, attempt.batch, result, left_traces=lasting)
        return result

    def _enter(self, attempt: _Attempt, target: Target, whole: bool) -> object:
        entry = self._entries.get((attempt.path, whole))
        if entry is None:
            function = frontend.fresh_copy(_call, f"{self._family} {attempt.path}")
            self._entry_codes[function.__code__] = whole
            entry = self._entries.setdefault((attempt.path, whole), self._compile(function))
        outer, _attempt.value, attempt.is_whole = _attempt.value, attempt, whole
        needs_autograd = not whole or torch.is_grad_enabled() or self._next_backend
        attempt.disguise = None if needs_autograd else keys.WithoutAutograd()
        try:
            with frontend.with_our_backend(), attempt.disguise or contextlib.nullcontext():
                return entry(target, attempt.batch.args, attempt.batch.kwargs)
        finally:
            _attempt.value = outer

    def _trace(self, frame: frontend.Frame, attempt: _Attempt) -> frontend.FrameResult:
        is_entry, must_be_whole = frame.code in self._entry_codes, self._entry_codes.get(frame.code, False)
        if is_entry:
            eager.watch(self._settings.rulebook)
        target = frame.locals.get("target") if is_entry else None
        owner = next(iter(target.args), None) if isinstance(target, functools.partial) else frame.locals.get("self")
        paths = (path for path, module in self._weights.model.named_modules() if module is owner)
        path = next(paths, attempt.path) if isinstance(owner, nn.Module) and not is_entry else attempt.path
        known, start = len(self.graphs), time.perf_counter()
        for whole in (must_be_whole,) if is_entry else (True, False):
            try:
                self._check_limit(frame.code, path)
                tracing = patches.Tracing(
                    whole,
                    must_be_whole,
                    self._fullgraph or self._settings.as_in_format_1 or _has_no_data(attempt.batch),
                    self._is_dynamic(attempt.batch),
                    owner,
                )
                with _frame.set(Frame(path, attempt.batch if is_entry else None, tracing)):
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
                self._traces[frame.code] += frontend.made_code(outcome)
                if len(self.graphs) > known:
                    name = path or type(self._weights.model).__name__
                    progress.log_capture(name, time.perf_counter() - start, tracing.failed_guards)
                    if must_be_whole and frontend.made_code(outcome):
                        self.graphs[-1].allow_shortcut(outcome, globals(), self._weights)
                return outcome
        self._untraceable.add(frame.code)
        return frame.run_eagerly()

    def _is_dynamic(self, batch: Batch) -> bool | None:
        """A method that passes an object around, such as a cache, is decoding, and no size will come twice."""
        leaves = tensors.tree_leaves((batch.args, batch.kwargs))
        is_decoding = self._in_method and any(
            hasattr(each, "__dict__") and not callable(each) and not isinstance(each, torch.Tensor) for each in leaves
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

    def _capture(self, module: fx.GraphModule, examples: list[object], frame: Frame) -> Captured:
        if frontend.ends_in_break():
            frame = replace(frame, batch=None)
        form = Form.REPEATED if self._in_method else Form.PART if frame.batch is None else Form.ALONE
        is_first_whole = form is Form.ALONE and not self.graphs and not frame.root
        form = Form.COMPILED if self._next_backend else form
        captured = Captured(module, examples, frame, self._settings, form, self._weights, self._next_backend)
        if self._fullgraph:
            captured.lowered.refuse_opaque("fullgraph=True")
        elif frame.tracing.caught_at and (captured.lowered.writes_to_inputs or captured.lowered.is_random):
            raise TraceFailure(Cause.BREAK, patches.IN_TRY, frame.tracing.caught_at)
        self._weights.warn_of_outsiders(
            each.origin.value for each in captured.lowered.signature.inputs if isinstance(each.origin, Constant)
        )
        idle_overrides.warn_of_modules(captured.lowered.graph, examples, self._weights.model)
        if is_first_whole and captured.lowered.site.state.enabled:
            idle_overrides.warn_of_operators(self._settings.rulebook)
        if captured.lowered.needs_grad and not captured.lowered.site.grad:
            guards.require_same(_in_inference_mode, "inference mode")  # in which turning grad on records nothing
        if not frame.tracing.is_call:
            # Where no new graph may be made, some versions of Dynamo try those of any backend.
            guards.require_same(_running_capturer, "the transformed module")
        guards.drop_idle_hook_guards(captured.lowered.needs_grad, is_compiled=self._next_backend is not None)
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
    return any(each.is_meta or tensors.is_fake(each) for each in batch.tensors())


@dispatcher.untraced
def _call_untraced(target: Target, batch: Batch) -> object:
    return target(*batch.args, **batch.kwargs)


def _on_frame(frame: frontend.Frame) -> frontend.FrameResult:
    attempt, call = _attempt.value, context.active.value
    if attempt is None or call is None or frame.code in attempt.capturer._untraceable or frame.suspends:
        return frame.run_eagerly()
    if tensors.has_function_mode():  # Dynamo would trace it into the graph, and it would act again as that runs
        return frame.run_eagerly()
    tracing = context.active.set(replace(call, handler=eager.under_dynamo(patches.break_graph)))
    as_written = tracers.cuda_regions_as_written() if call.rulebook.device == "cuda" else contextlib.nullcontext()
    with frontend.one_at_a_time(), tracing, as_written, progress.shown_if_slow():
        return attempt.capturer._trace(frame, attempt)


def _backend(module: fx.GraphModule, examples: list[object]) -> Target:
    assert _attempt.value is not None and _frame.value is not None
    try:
        captured = _attempt.value.capturer._capture(module, examples, _frame.value)
    except TracingMismatch as error:
        raise TraceFailure(Cause.BREAK, str(error).splitlines()[0]) from error
    return functools.partial(_run, weakref.ref(captured))  # Dynamo keeps this for good


def _run(reference: Callable[[], Captured | None], *inputs: object) -> Sequence[object]:
    attempt, captured = _attempt.value, reference()
    assert attempt is not None and captured is not None
    weights, lowered = attempt.capturer._weights, captured.lowered
    if attempt.hides_grad and captured.needs_grad:
        raise _Stop
    if not attempt.previewing:
        try:
            outputs = captured.run(weights, attempt.without_casting, *inputs)
        except KERNEL_ERRORS as error:
            if attempt.is_whole and not isinstance(error, AmpFxError) and not lowered.writes_to_inputs:
                raise _Failed from None
            raise
        if not attempt.is_whole and torch.is_grad_enabled():  # the graph may have turned it on
            dispatcher.set_intercepting(True)
        attempt.capturer.whole.value = captured if attempt.is_whole else None
        if lowered.signature.result is None and captured.is_whole:
            attempt.ran, attempt.outputs = captured, outputs
        elif captured.frame is not None and not attempt.hides_grad:
            attempt.capturer.served.value = Served(attempt.path, captured.frame, keys.current())
        return outputs
    attempt.ran = captured
    if lowered.folding is not None:
        with attempt.without_casting():
            weights.prepare(lowered.folding.recipe, inputs)
    if lowered.signature.result is not None or captured.changed_objects is None:
        raise _Stop
    # Dynamo can build the model's result from fake outputs, and leave no trace.
    attempt.undo = [(each, vars(each).copy()) for each in captured.changed_objects]
    attempt.outputs = outputs = captured.fake_outputs
    return outputs
