"""The calls from which graphs are captured when somebody asks, and the dry runs that capture them.

The model's own example is kept whole. Of the other calls that ran with no graph, only the outline is kept.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from amp_fx.capture.breaks import Cause, TraceFailure
from amp_fx.compat import dispatcher, modules, switches, tensors
from amp_fx.compat.state import State
from amp_fx.module import io_types
from amp_fx.module.session import Seen, Session
from amp_fx.policy.settings import tensors_of
from amp_fx.runtime import context
from amp_fx.support import copies, snapshots, source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError, ArgumentError, first_line
from amp_fx.support.reach import Reach

if TYPE_CHECKING:
    from amp_fx.capture.dynamo.captured import Captured

_MOST_BYTES = 1 << 20  # of a tensor of integers whose values are kept


def keep_first(session: Session, batch: Batch) -> None:
    """Keep the arguments of the model's first call as its example, unless they hold objects that may change."""
    if _is_plain((batch.args, batch.kwargs)) and not switches.is_recording():
        with tensors.no_saved_tensor_hooks():
            session.kept_example = session.kept(batch.copy())


def note(session: Session, path: str, batch: Batch, forward: Callable[..., object]) -> bool:
    """Keep the outline of a call that runs with no graph. Returns whether the module at `path` now has one.

    An optional argument that is an object, such as a cache, is left out.
    """
    known = session.seen.get(path)
    if known is not None and (known.state.enabled or not dispatcher.autocasting_devices()):
        return True
    if switches.is_recording() or (path in known_paths(session) and session.is_away(batch)):
        return True
    kwargs = {name: value for name, value in batch.kwargs.items() if _is_plain(value)}
    if not _is_plain(batch.args) or (len(kwargs) < len(batch.kwargs) and not Batch(batch.args, kwargs).fits(forward)):
        return False
    with tensors.no_modes():
        outline = session.kept(Batch(batch.args, kwargs).map(_outline))
        session.seen[path] = Seen(outline, State.current(), torch.is_grad_enabled())
    if not outline.follows_model:  # a call that is away changes nothing that has been shown
        session.forget_views() if known is None else session.forget_graphs()
    return True


def _is_plain(value: object) -> bool:
    leaves = tensors.tree_leaves(value)
    return all(
        isinstance(leaf, Tensor | bool | int | float | str | torch.dtype | torch.device | None) for leaf in leaves
    )


def _outline(tensor: Tensor) -> Tensor:
    """Token ids and masks decide which path a model takes, and are small. Activations are neither."""
    if tensor.layout != torch.strided or tensor.is_nested or type(tensor) not in (Tensor, nn.Parameter):
        return tensor.detach()
    is_kept = not tensor.is_floating_point() and tensor.nbytes <= _MOST_BYTES
    with torch.inference_mode(False):
        return tensor.clone() if is_kept else copies.blank(tensor).detach().requires_grad_(tensor.requires_grad)


def filled_in(session: Session, path: str) -> Batch:
    """Arguments like those that the module at `path` was seen with, which it can run on, and write to."""
    outline = session.placed(session.seen[path].outline)
    with torch.inference_mode(False), torch.enable_grad():
        return outline.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))


@contextlib.contextmanager
def watching_modules(session: Session, method: str) -> Iterator[None]:
    """In the first call of a method, `note` each module that it calls. The model itself is the last."""
    running = context.current()

    @dispatcher.untraced
    def step(module: nn.Module, forward: Callable[..., object], batch: Batch, compiler: object) -> object:
        if not note(session, session.path_of(module), batch, module.forward):  # then the modules inside it are tried
            return forward(*batch.args, **batch.kwargs)
        session.watched_methods.add(method)
        if module is session.model:  # a wrapper that stayed would make the model's own `torch.compile` run twice
            running.run_step = None
            wrapped.close()
        with context.active.set(replace(context.current(), run_step=None)):
            return forward(*batch.args, **batch.kwargs)

    running.run_step = step
    with contextlib.ExitStack() as wrapped:
        wrapped.enter_context(session.forwards_wrapped(_uncompiled(session.model)))
        yield
    session.watched_methods.add(method)


def _uncompiled(model: nn.Module) -> Iterator[nn.Module]:
    compiled = {id(inner) for module in modules.compiled_in(model) for inner in module.modules()}
    yield from (module for module in model.modules() if id(module) not in compiled)


# Capturing without a real call


def capture_example(session: Session, *, has_graph: bool) -> None:
    """Check the example that the user gave, if any, and capture its graph if calls will need that."""
    if (example := session.example) is None:
        return
    example.check_fits(session.forward, "example_inputs and example_kwargs" if example.kwargs else "example_inputs")
    is_lazy = any(map(nn.parameter.is_lazy, tensors_of(session.model, example)))  # tracing would initialise them
    found = prepare(session, example) if has_graph and not is_lazy and not session.is_away() else None
    if isinstance(found, TraceFailure) and found.cause is Cause.RAISES:
        try:
            _replay(_on_copy(session), "", for_real=True)
        except AmpFxError:
            raise
        except Exception as error:
            place = source.of_stack(found.stack).suffix
            message = first_line(_refusal_of_rule(found) or error)
            raise ArgumentError(f"The model fails on example_inputs with {message}{place}") from error


def _refusal_of_rule(error: BaseException | None) -> AmpFxError | None:
    """Our rules say how to mend a call, where autocast's own only refuse it."""
    while error is not None and not isinstance(error, AmpFxError):
        error = error.__cause__ or error.__context__
    return error


def prepare(session: Session, batch: Batch) -> "Captured | TraceFailure | None":
    """Do all that this call of the model would stall for."""
    found = session.preview(batch)
    if session.settings.keep_io_types and found is not None and not isinstance(found, TraceFailure):
        io_types.of_graph(session, found, batch)
    return found


def known_paths(session: Session) -> list[str]:
    """The modules of which a call is known."""
    return list(dict.fromkeys([*([""] if session.kept_example else []), *session.seen]))


def capture_known_calls(session: Session) -> bool:
    """Capture each known call that has no graph yet, and run nothing. Returns whether each is one whole graph."""
    captured = {graph.root for graph in session.graphs}
    whole = [_replay(session, path, for_real=False) for path in known_paths(session) if path not in captured]
    return all(whole)


def survey(session: Session) -> Session:
    """A session that has captured each known call. Graph breaks take a real run, which is made on a copy."""
    if not known_paths(session):
        return _with_declared_example(session) or session
    if capture_known_calls(session):
        return session
    copied = _on_copy(session)
    for path in known_paths(session):
        is_real = not path and session.kept_example is not None
        with contextlib.nullcontext() if is_real else contextlib.suppress(RuntimeError, ValueError):  # at the zeros
            _replay(copied, path, for_real=True)
    return copied


def _with_declared_example(session: Session) -> Session | None:
    """A model of transformers declares inputs, which serve for a graph to look at."""
    model = session.model
    if session.method or session.frozen or not hasattr(type(model), "dummy_inputs"):
        return None
    if getattr(model, "main_input_name", None) not in (given := Batch((), dict(model.dummy_inputs))).kwargs:  # type: ignore[arg-type]
        return None
    declared = session.derived(example=given.map(lambda tensor: tensor.to(next(model.parameters()).device)))
    return declared if capture_known_calls(declared) else None


def _on_copy(session: Session) -> Session:
    return session.derived(copies.copy_model(session.model))


@dispatcher.untraced
def _replay(session: Session, path: str, *, for_real: bool) -> bool:
    """Capture the known call of one module, in the mode that it had. Returns whether it is one whole graph."""
    seen, example = session.seen.get(path), None if path else session.example
    batch = filled_in(session, path) if example is None else example.deep_copy() if for_real else example
    with contextlib.ExitStack() as blocks:
        if for_real:
            blocks.enter_context(snapshots.trial(Reach({"model": session.model})))
        blocks.enter_context(tensors.no_saved_tensor_hooks())
        blocks.enter_context(session.running(previewing=True))
        if seen is not None:
            blocks.enter_context(torch.set_grad_enabled(seen.grad))
            if seen.state.enabled or session.settings.enabled is not None:
                blocks.enter_context(seen.state.installed())
        target = (
            session.target
            if example is not None or (session.method and not path)
            else session.model.get_submodule(path).forward
        )
        if (capturer := session.capturer()) is None:
            return False
        found = capturer.run(path, target, batch)[1] if for_real else capturer.preview(path, target, batch)
    return found is not None and not isinstance(found, TraceFailure)
