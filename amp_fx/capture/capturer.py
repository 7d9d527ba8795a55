"""Runs a model through Dynamo, with the rewrite as the backend. Dynamo's guards decide which graph holds."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

from amp_fx.capture import idle_overrides, layout, progress
from amp_fx.capture.captured import Break, Captured
from amp_fx.compat import dispatcher, dynamo, graphs, guards
from amp_fx.compat.dynamo import Frame, TraceFailure
from amp_fx.passes.sharing import Form
from amp_fx.policy.settings import Settings
from amp_fx.runtime import context, eager, flat_graphs
from amp_fx.runtime.weights import FrozenWeights
from amp_fx.support import source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, TracingMismatch

_RECOMPILE_LIMIT = 32  # graphs for one function of one model


@dataclass
class _Attempt:
    """One call of a module through Dynamo."""

    capturer: "Capturer"
    model: nn.Module
    path: str
    folds: dict[Any, Any] | None
    previewing: bool = False
    tracing: tuple[bool, str] = (False, "")  # whether the frame is the entry, and its module
    ran: Captured | None = None
    outputs: Any = None
    undo: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)


class _Stop(BaseException):
    """Ends a preview before anything real has run."""


class _NotWhole(Exception):
    def __init__(self, failure: TraceFailure | None) -> None:
        self.failure = failure


def _call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # Dynamo is switched off, or has passed over this frame
        _stop_if_previewing()
    return target(*args, **kwargs)


@dispatcher.untraced
def _stop_if_previewing() -> None:
    if context.current().driver.previewing:  # type: ignore[union-attr]
        raise _Stop


class Capturer:
    """Each module is first asked for one whole graph. If that fails, nothing has run, and breaks are allowed."""

    def __init__(self, settings: Settings, next_compiler: Any = None) -> None:
        self.graphs: list[Captured] = []
        self.breaks: list[Break] = []
        self._settings = settings
        self._next_backend: dynamo.Backend | None
        self._next_backend, fullgraph = dynamo.backend_of(next_compiler) if next_compiler else (None, False)
        self._fullgraph = settings.fullgraph or fullgraph
        # Dynamo keeps these two for good, so they must not refer to the model. It tells models apart by them.
        self._compile = dynamo.compiler(lambda *args: _backend(*args), _on_frame)
        self._entries: dict[tuple[str, bool], Callable[..., Any]] = {}
        self._entry_codes: dict[CodeType, bool] = {}  # whether each must give one whole graph
        self._broken: set[str] = set()
        self._untraceable: set[CodeType] = set()
        self._traces: collections.Counter[CodeType] = collections.Counter()

    def run(self, model: nn.Module, path: str, target: Any, batch: Batch, folds: dict[Any, Any] | None) -> Any:
        """Call `target`, which is the module of `model` at `path` or one of its methods."""
        attempt = _Attempt(self, model, path, folds)
        if path not in self._broken:
            try:
                result = self._enter(attempt, target, batch, whole=True)
            except _NotWhole as refusal:
                failure = refusal.failure
            else:
                _finish(attempt, batch, result)
                return result
            if failure is None or not failure.is_graph_break:
                return self._run_untraced(attempt, target, batch, failure)
            self._note(failure, path)
            self._broken.add(path)
        if (path, False) not in self._entries:
            dynamo.offer_layers(model)
        return self._enter(attempt, target, batch, whole=False)

    def preview(self, model: nn.Module, target: Any, batch: Batch) -> Captured | TraceFailure | None:
        """The one graph that would serve this call, found without running anything."""
        attempt = _Attempt(self, model, "", None, previewing=True)
        try:
            result = self._enter(attempt, target, batch, whole=True)
            _finish(attempt, batch, result)
        except _Stop:
            pass
        except _NotWhole as refusal:
            if refusal.failure is not None and refusal.failure.is_graph_break:
                self._note(refusal.failure, "")
            return refusal.failure
        finally:
            for changed, attributes in attempt.undo:
                vars(changed).clear()
                vars(changed).update(attributes)
        return attempt.ran

    def _run_untraced(self, attempt: _Attempt, target: Any, batch: Batch, failure: TraceFailure | None) -> Any:
        """Most likely the model is about to raise. Only a plain run gives the user that very exception."""
        result = _call_untraced(target, batch)
        if failure is not None:
            self._note(failure, attempt.path)
            self._broken.add(attempt.path)
        return result

    def _enter(self, attempt: _Attempt, target: Any, batch: Batch, whole: bool) -> Any:
        entry = self._entries.get((attempt.path, whole))
        if entry is None:
            function = dynamo.fresh_copy(_call)
            self._entry_codes[function.__code__] = whole
            entry = self._entries.setdefault((attempt.path, whole), self._compile(function))
        call = context.current()
        assert call is not None
        outer, call.driver = call.driver, attempt
        try:
            return entry(target, batch.args, batch.kwargs)
        finally:
            call.driver = outer

    def _trace(self, frame: Frame, attempt: _Attempt) -> Any:
        if frame.code in self._untraceable:
            return frame.run_eagerly()
        is_entry, must_be_whole = frame.code in self._entry_codes, self._entry_codes.get(frame.code, False)
        owner = frame.locals.get("self")
        paths = (path for path, module in attempt.model.named_modules() if module is owner)
        path = next(paths, attempt.path) if isinstance(owner, nn.Module) else attempt.path
        attempt.tracing = (is_entry, path)
        if self._over_limit(frame.code, path):
            if must_be_whole:
                raise _NotWhole(None)
            return frame.run_eagerly()
        for whole in (must_be_whole,) if is_entry else (True, False):
            try:
                outcome = frame.trace(whole=whole)
            except TraceFailure as failure:
                if must_be_whole:
                    raise _NotWhole(failure) from None
                self._note(failure, path)
                if not failure.is_graph_break:  # these inputs may be at fault, so others get another try
                    self._traces[frame.code] += 1
                    return frame.run_eagerly()
            else:
                self._traces[frame.code] += dynamo.made_code(outcome)
                return outcome
        self._untraceable.add(frame.code)
        return frame.run_eagerly()

    def _over_limit(self, code: CodeType, path: str) -> bool:
        limit = dynamo.recompile_limit(_RECOMPILE_LIMIT)
        if self._traces[code] < limit:
            return False
        reason = f"the recompile limit is reached, with {limit} graphs for {path or 'the model'}"
        failure = TraceFailure(reason, [], is_graph_break=True)
        if self._note(failure, path):
            source.warn(
                f"amp_fx: {reason}. Calls that fit none of them give the same results, but run under autocast "
                "with no graph. TORCH_LOGS=recompiles shows what keeps changing."
            )
        return True

    def _note(self, failure: TraceFailure, path: str) -> bool:
        """Record a break, unless it is known or not allowed. Returns whether it is new."""
        line = source.of_stack(failure.stack)
        if self._fullgraph:
            raise AmpFxError(
                f"fullgraph=True, but the model needs a graph break: {failure.reason}. "
                f"Change that code, or pass fullgraph=False.{line.suffix}"
            )
        if not self._settings.rulebook.is_native and "Script" in failure.reason:
            raise AmpFxError(
                "TorchScript code follows autocast's own rules, and would bypass the policy. "
                f"Use the unscripted code, or leave policy out.{line.suffix}"
            )
        is_new = not any(each.line == line and each.reason == failure.reason for each in self.breaks)
        if is_new:
            self.breaks.append(Break(failure.reason, line, path))
        return is_new

    def _lower(self, module: fx.GraphModule, examples: list[Any], attempt: _Attempt) -> Callable[..., Any]:
        call = context.current()
        assert call is not None
        is_entry, root = attempt.tracing
        whole = is_entry and not dynamo.ends_in_break()
        # Inside a method, other calls share its weights.
        form = Form.ALONE if whole and not call.in_method else Form.PART
        paths = {id(each): path for path, each in attempt.model.named_modules()}
        flat_graphs.restore_origins(module.graph, call.origins)
        captured = Captured(module, call.rulebook, Form.COMPILED if self._next_backend else form, paths, root)
        if self._fullgraph:
            captured.lowered.refuse_opaque("fullgraph=True")
        idle_overrides.warn_of_modules(captured, examples, attempt.model, call.module_rules)
        if form is Form.ALONE and not self.graphs and captured.site.state.enabled:
            idle_overrides.warn_of_operators(call.rulebook)
        snapshot = call.casts if isinstance(call.casts, FrozenWeights) else None
        captured.is_whole = whole
        captured.argument_places = {
            place
            for place, node in enumerate(captured.inputs)
            if dynamo.local_behind(node) in ("args", "kwargs") or dynamo.stands_for_number(node)
        }
        captured.side_effects = dynamo.objects_with_side_effects()
        captured.choose_weights(examples, snapshot)
        guards.drop_idle_hook_guards(captured.needs_grad)
        if self._next_backend:
            _hand_over(captured, examples, snapshot, self._next_backend)
        self.graphs.append(captured)
        return lambda *inputs: _run(captured, inputs)


@dispatcher.untraced
def _call_untraced(target: Any, batch: Batch) -> Any:
    return target(*batch.args, **batch.kwargs)


def _on_frame(frame: Frame) -> Any:
    call = context.current()
    if call is None or call.driver is None:
        return frame.run_eagerly()
    attempt: _Attempt = call.driver
    if frame.code in attempt.capturer._entry_codes:
        eager.watch(call.rulebook)
        dispatcher.allow_autocast(call.rulebook.device)
    tracing = dataclasses.replace(call, break_graph=dynamo.break_graph)
    as_written = graphs.cuda_regions_as_written() if call.rulebook.device == "cuda" else contextlib.nullcontext()
    with dynamo.one_at_a_time(), context.switched_to(tracing), as_written, progress.shown_if_slow():
        return attempt.capturer._trace(frame, attempt)


def _backend(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    attempt: _Attempt = context.current().driver  # type: ignore[union-attr]
    try:
        return attempt.capturer._lower(module, examples, attempt)
    except TracingMismatch as error:
        raise TraceFailure(str(error).splitlines()[0], [], is_graph_break=True) from error


def _run(captured: Captured, inputs: tuple[Any, ...]) -> Any:
    call: Any = context.current()
    attempt: _Attempt = call.driver
    if captured.layout is None:
        captured.layout = layout.of_inputs(captured, inputs, attempt.model)
    if attempt.previewing:
        return _pretend(captured, inputs, attempt, call.casts)
    is_frozen = isinstance(call.casts, FrozenWeights)
    folds = attempt.folds if is_frozen or (captured.can_fold and not captured.needs_grad) else None
    outputs = captured.run(inputs, call.casts, folds)
    if captured.is_whole and not captured.layout.is_complete:
        attempt.ran, attempt.outputs = captured, (inputs, outputs)
    return outputs


def _pretend(captured: Captured, inputs: tuple[Any, ...], attempt: _Attempt, casts: Any) -> Any:
    """Give Dynamo fake results, if it can build the model's result from them and leave no trace."""
    attempt.ran = captured
    if isinstance(casts, FrozenWeights):
        captured.note_needs(inputs, casts)
    if captured.layout.is_complete or captured.side_effects is None:
        raise _Stop
    attempt.undo = [(each, vars(each).copy()) for each in captured.side_effects]
    outputs = captured.fake_outputs
    attempt.outputs = (inputs, outputs)
    return outputs


def _finish(attempt: _Attempt, batch: Batch, result: Any) -> None:
    if attempt.ran is not None and attempt.outputs is not None:
        lasting = any(vars(each).get(key) is not old.get(key) for each, old in attempt.undo for key in vars(each))
        inputs, outputs = attempt.outputs
        attempt.ran.layout = layout.completed(attempt.ran, inputs, outputs, batch, result, lasting)


def _hand_over(
    captured: Captured, examples: list[Any], snapshot: FrozenWeights | None, backend: dynamo.Backend
) -> None:
    """Let the user's `torch.compile` backend compile the rewritten graph."""
    with dispatcher.without_casting():
        captured.can_fold = False
        if snapshot is None:
            captured.module.recompile()
            captured.plain = backend(captured.module, examples)
            return
        constants = captured.constants(tuple(examples), snapshot, snapshot.folds)
        given = [*(examples[place] for place in captured.split.kept), *map(dynamo.as_static_input, constants)]
        captured.body = backend(fx.GraphModule(captured.module, captured.split.body), given)
