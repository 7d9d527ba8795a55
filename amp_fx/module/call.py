"""The one path of a call. It takes the first of these branches that fits:

1. the graph that the user has edited;
2. a cached graph whose guards hold, with no more around it than those guards expect;
3. into the graph that `torch.export` is recording;
4. no graph, but autocast itself;
5. the capturer, which finds a graph, or captures one, or runs the model in pieces.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch
from torch import fx, nn

from amp_fx.capture import exporting
from amp_fx.capture.breaks import GraphFailed
from amp_fx.compat import dispatcher, exports, state, switches, tensors, tracers
from amp_fx.module import away, entries, examples, io_types, views
from amp_fx.module.session import Exporting, Session
from amp_fx.passes.sharing import Form
from amp_fx.policy.selection import Region
from amp_fx.runtime import casts, context, eager, links, regions, suspension, wrappers
from amp_fx.runtime.weights import WeightView
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, NoGraphError
from amp_fx.support.threads import OnePerThread

if TYPE_CHECKING:
    from amp_fx.capture.dynamo.captured import Captured

Target = Callable[..., object]

_MISS = object()


class Part(NamedTuple):
    """The `forward` of one of the model's modules, which an applied model runs in place of the whole."""

    path: str
    module: nn.Module
    forward: Target
    is_compiled: bool = False  # by a `torch.compile` that the call has yet to enter


@dispatcher.untraced
def call(
    session: Session,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    compiler: object,
    part: Part | None = None,
    is_observed: bool = False,
) -> object:
    """Run the session's own target, or else `part`. `compiler` is that of a `torch.compile` around the call."""
    if session.observer is not None and not is_observed and _is_real():
        again = functools.partial(call, session, args, kwargs, compiler, part, True)
        name = "forward" if part and part.path else ""
        return session.observer(part.path if part else "", name, Batch(args, kwargs), compiler, again)
    session.follow_edits()
    compiler, settings = compiler or session.compiler, session.settings
    if session.edit is not None:
        return views.run_edited(session, Batch(args, kwargs))
    has_graph = compiler or (settings.asks_for_graphs if session.is_applied else settings.capture is not False)
    # The modules of an applied model share their casts within the script's autocast block, as they would in eager.
    form = Form.METHOD_STEP if session.is_applied and not settings.recompute and state.nesting() else Form.WHOLE_CALL
    try:
        if has_graph and not compiler and (result := _from_cache(session, form, part, args, kwargs)) is not _MISS:
            return result
    except GraphFailed:
        has_graph = False
    if args and isinstance(args[0], fx.Proxy):
        raise NoGraphError(
            "A transformed module cannot be traced again. amp_fx.to_graph(mixed) gives a graph that can."
        )

    batch = Batch(args, kwargs)

    def run() -> object:
        return (part.forward if part else session.target)(*args, **kwargs)

    if exports.is_tracing():
        if session.is_away(batch):
            simulated = session.derived(settings=away.simulated(settings, session.model, batch, "An exported program"))
            return call(simulated, args, kwargs, None, part)
        return _finished(session, _recorded(session, run), batch, part)
    if session.exporting is not None or _is_traced():
        with session.running(WeightView.ORIGINAL_DTYPES):
            result = run()
        return _finished(session, result, batch, part)
    path, graph = part.path if part else "", None
    if not path and session.kept_example is None:
        examples.keep_first(session, batch)
    is_away = session.is_away(batch)
    if is_away or not has_graph or (capturer := session.capturer(compiler, form)) is None:
        with _without_graphs(session, is_away):
            examples.note(session, path, batch, part.module.forward if part else session.forward)
            result = run()
    else:
        caller = dispatcher.thread_mode()
        with session.running():
            _note_guard_keys(session, caller)
            result, graph = capturer.run(path, part.forward if part else session.target, batch)
    if is_away:
        away.warn_of_result(session, result)
    return _finished(session, result, batch, part, graph)


@dispatcher.untraced
def call_method(
    session: Session,
    name: str,
    method: Target,
    batch: Batch,
    compiler: object = None,
    part: Part | None = None,
    is_observed: bool = False,
) -> object:
    """Run Python that calls the model's modules, such as `generate` or a hook, as one autocast block."""
    if session.observer is not None and name and not is_observed and _is_real():
        again = functools.partial(call_method, session, name, method, batch, compiler, part, True)
        path, _, name = name.rpartition(".")
        return session.observer(path, name, batch, compiler or (part and part.is_compiled), again)
    session.follow_edits()
    compiler, run = compiler or session.compiler, functools.partial(method, *batch.args, **batch.kwargs)
    if session.real_regions and (region := _region_of_mixin(session, name.rpartition(".")[2], batch, part)):
        run = functools.partial(regions.enter, region, method, *batch.args, **batch.kwargs)
    if session.edit is not None:
        with session.running(run_step=_refuse_edited), session.forwards_wrapped(session.model.modules()):
            return _finished(session, run(), batch, part)
    if exports.is_tracing():
        return _finished(session, _recorded(session, run), batch, part)
    is_away = session.is_away(batch) and bool(batch.tensors())  # a method that takes none may only look at the model
    with contextlib.ExitStack() as blocks:
        if session.exporting is not None or _is_traced():
            blocks.enter_context(session.running(WeightView.ORIGINAL_DTYPES))
        elif not is_away and (compiler or session.settings.asks_for_graphs or (part is not None and part.is_compiled)):
            step = functools.partial(_run_as_graph, session, compiler)
            blocks.enter_context(session.running(run_step=step, run_compiled=step))
            blocks.enter_context(session.forwards_wrapped(session.model.modules()))
        else:
            blocks.enter_context(_without_graphs(session, is_away))
            if name not in session.watched_methods:
                blocks.enter_context(examples.watching_modules(session, name))
        blocks.enter_context(casts.cleared_by_optimizers.applied())
        result = run()
    if is_away:
        away.warn_of_result(session, result)
    return _finished(session, result, batch, part)


def _region_of_mixin(session: Session, name: str, batch: Batch, part: Part | None) -> Region | None:
    """That of the module whose method this is, if no wrapper will enter it. `generate` comes from a framework."""
    module, is_public = part.module if part else session.model, bool(name) and not name.startswith("_")
    if not is_public or name in wrappers.names_for(
        module, region := session.real_regions.get(part.path if part else "")
    ):
        return None
    return None if entries.is_upkeep(module, name, batch) else region


def _finished(
    session: Session, result: object, batch: Batch, part: Part | None, graph: "Captured | None" = None
) -> object:
    """What the caller gets of the model's result."""
    if (frozen := session.frozen) is not None:
        if (
            frozen.is_narrowing_pending
            and not session.breaks
            and session.exporting is None
            and not exports.is_tracing()
        ):
            frozen.narrow_if_idle()
        result = frozen.detached(result)
    if isinstance(result, suspension.SUSPENDED):
        return suspension.resumed_by(lambda step: call_method(session, "", step, Batch(), part=part), result)
    if session.settings.keep_io_types is False:
        return result
    return io_types.restored(session, result, batch, part.module if part else session.model, graph)


def _is_traced() -> bool:
    """These tracers and transforms need to see each operator."""
    return tracers.traced_below_autocast() or tensors.in_func_transform()


def _is_real() -> bool:
    """Whether a call that is made now computes values."""
    return not (_is_traced() or exports.is_tracing() or tensors.is_faking() or switches.is_recording())


# A cached graph. Entering the whole policy takes longer than a small model does, and a graph needs none of it.


def _note_guard_keys(session: Session, caller: tuple[bool, int, int]) -> None:
    if caller not in session.guard_keys:
        with dispatcher.for_guards():
            session.guard_keys[caller] = OnePerThread(
                functools.partial(dispatcher.forced_keys, *dispatcher.thread_keys())
            )


def _from_cache(
    session: Session, form: Form, part: Part | None, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    caller, capturer = dispatcher.thread_mode(), session.capturers.get((None, False, form))
    if capturer is None or (guard_keys := session.guard_keys.get(caller)) is None:
        return _MISS
    (device, dtype, enabled), active = session.settings.autocast, context.active
    with session.installed():
        outer, outer_dtype = active.value, torch.get_autocast_dtype(device)
        running = session.new_call() if links.LINK in session.model.__dict__ else session.spare_call.value
        sets_dtype = enabled is not None and outer_dtype != dtype
        try:
            active.value = running
            target = part.forward if part else session.target
            if sets_dtype:
                torch.set_autocast_dtype(device, dtype)
            with guard_keys.value:
                graph = capturer.cache.find(part.path if part else "", target, args, kwargs)
            if graph is None or (sets_dtype and state.nesting()):  # the cache of that block has the other dtype
                return _MISS
            result = graph.call(target, args, kwargs)
        finally:
            active.value = outer
            if running.casts:
                running.casts.forget()
            if sets_dtype:
                torch.set_autocast_dtype(device, outer_dtype)
    frozen = session.frozen
    if session.settings.keep_io_types is False and not (frozen and (frozen.is_narrowing_pending or caller[0])):
        return result
    return _finished(session, result, Batch(args, kwargs), part, graph.captured)


def _recorded(session: Session, run: Callable[[], object]) -> object:
    export = session.exporting or Exporting()
    needs_one_dtype = export.needs_one_dtype or torch.onnx.is_in_onnx_export()
    is_ours = session.exporting is not None  # which leaves oneDNN as it is. ONNX has none of its operators
    kernels = contextlib.nullcontext() if is_ours else exports.onednn(session.uses_onednn and not needs_one_dtype)
    with session.running(WeightView.STORED, previewing=True, handler=eager.under_tracer), kernels:
        recording = exporting.trace(exports.tracer(), run, session.model, session.frozen_weights, needs_one_dtype)
    if not is_ours:  # only a real run could tell that nothing is cast inside such a call
        recording.lowered.refuse_opaque(exporting.NO_AUTOCAST)
    export.recordings.append(recording)
    return recording.result


# The modules that are called inside a call


@dispatcher.untraced
def _run_as_graph(
    session: Session, default_compiler: object, module: nn.Module, forward: Target, batch: Batch, compiler: object
) -> object:
    running, path = context.current(), session.path_of(module)
    with context.active.set(replace(running, run_step=None, run_compiled=None)):
        # No guard tells a call in the scope of an override of operators from one outside it.
        is_in_scope = running.rulebook.overrides_operators(running.scope)
        if is_in_scope or (capturer := session.capturer(compiler or default_compiler, Form.METHOD_STEP)) is None:
            return forward(*batch.args, **batch.kwargs)
        return capturer.run(path, forward, batch)[0]


def _without_graphs(session: Session, is_away: bool) -> contextlib.AbstractContextManager[object]:
    """The model's own `torch.compile` knows autocast, but neither other rules nor frozen weights, so it gets graphs."""
    if is_away:
        away.check_call(session)
        return session.running(WeightView.STORED)  # how it reads them says nothing of a call on the device
    if session.frozen is None and session.settings.rulebook.needs_only_autocast:
        return session.running()
    running = session.running(run_compiled=functools.partial(_run_as_graph, session, None))
    return context.Together([running, session.forwards_wrapped(session.may_be_compiled)])


def _refuse_edited(*_: object) -> NoReturn:
    raise AmpFxError("This module's graph was edited, and its other methods would not run the edit. Call it directly.")
