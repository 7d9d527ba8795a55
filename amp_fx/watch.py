"""`watch`: says why a step of training is not finite, and mends it."""

import os
from pathlib import Path
from typing import Any, Self

from torch import nn

from amp_fx.module.mixed import MixedModule, session_of
from amp_fx.module.session import Session
from amp_fx.policy import Policy
from amp_fx.runtime.links import link_of, owner_of
from amp_fx.support import atomic
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import ArgumentError
from amp_fx.watching import display
from amp_fx.watching.incidents import Incident
from amp_fx.watching.run import Run


class Watcher:
    """What `watch` returns. It goes on watching until it is closed, whether or not it is kept.

    Example:
        >>> model = amp_fx.apply(torch.nn.Sequential(torch.nn.Linear(4, 2)), "cpu")
        >>> with amp_fx.watch(model) as watcher:
        ...     model(torch.randn(3, 4)).sum().backward()
        >>> watcher.incidents, watcher.records()[0]["module"]
        ([], '0')
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def incidents(self) -> list[Incident]:
        """Each has a `step`, a `cause`, a `module`, an `operator` and a `source`, and prints as a few sentences."""
        return self._run.episodes.incidents

    @property
    def policy(self) -> Policy:
        """The policy that is in force, with any repairs."""
        return self._run.session.settings.rulebook.policy

    def records(self) -> list[dict[str, Any]]:
        """The sampled ranges as plain data, one for each step and module."""
        return [
            {"step": step, "module": path, "dtype": dtype_name(found.dtype), "peak": found.peak}
            | {"headroom": found.headroom, "underflow": found.underflow or 0.0}
            for step, ranges in self._run.history.samples
            for path, found in ranges.items()
        ]

    def plot(self) -> Any:
        """A matplotlib figure of the headroom of the worst modules over the steps, with the incidents marked."""
        return display.figure(self._run.history, self.incidents)

    def close(self) -> None:
        """Stop watching. What has been found stays, and so do repairs."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        """A model or a trainer that holds its watcher is copied and saved without it."""
        return type(None), ()

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *map(str, self.incidents[-3:])])

    def _repr_html_(self) -> str:
        return display.page(self._summary(), self._run.history, self.incidents)

    def _summary(self) -> str:
        worst = next(iter(display.worst_modules(self._run.history).items()), None)
        least = "" if worst is None else f" The least headroom was {worst[1]:.3g}x, in {worst[0] or 'the model'}."
        return f"{self._run.steps} steps watched, {self._run.episodes.bad_steps} not finite.{least}"


def watch(
    model: nn.Module, *, repair: bool = False, every: int = 100, folder: str | os.PathLike[str] | None = None
) -> Watcher:
    """Watch the training of `model`, in any loop. A step that is not finite is replayed, and its cause is logged.

    Args:
        model: an applied model or a transformed module, or a wrapper around one, such as DDP.
        repair: skip each such step, and after an overflow put the fewest overrides in force that mend it.
        every: how many steps lie between two samples of the modules' ranges.
        folder: where each incident leaves its batch and a report.

    Example:
        >>> model = amp_fx.apply(torch.nn.Sequential(torch.nn.Linear(4, 2)), "cpu", torch.float16)
        >>> watcher = amp_fx.watch(model, repair=True)
        >>> model(torch.full((1, 4), 1e6)).sum().backward()
        >>> watcher.incidents[0].cause, watcher.incidents[0].module, len(watcher.policy.overrides)
        ('overflow', '0', 1)
    """
    session = _session_in(model)
    if session.frozen is not None or session.edit is not None:
        state = "is frozen, and so cannot be trained" if session.frozen else "has an edited graph, which no replay runs"
        raise ArgumentError(f"model {state}. Watch the module that it was made from.")
    if not isinstance(repair, bool):
        raise ArgumentError(f"repair must be True or False; got {repair!r}.")
    if isinstance(every, bool) or not (isinstance(every, int) and every >= 1):
        raise ArgumentError(f"every must be a positive integer; got {every!r}.")
    path = None if folder is None else _made(folder)
    if isinstance(session.observer, Run):  # as when a notebook's cell is run again
        session.observer.close()
    return Watcher(Run(session, repair, every, path))


def _session_in(model: object) -> Session:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be an nn.Module; got a {type(model).__name__}.")
    if (link := link_of(model)) is not None and link.owners and not owner_of(model):
        raise ArgumentError(f"model is a part of an applied {type(link.owners[-1].model).__name__}. Watch that.")
    found = {
        path: module for path, module in model.named_modules() if isinstance(module, MixedModule) or owner_of(module)
    }
    if not found:
        raise ArgumentError(
            "model is neither applied nor transformed. Add the line amp_fx.apply(model) first, or "
            "amp_fx.apply(model, enabled=None) in a script that has an autocast of its own."
        )
    if "" not in found and len(found) > 1:
        raise ArgumentError(f"model holds several applied or transformed modules: {', '.join(found)}. Watch each.")
    return session_of(next(iter(found.values())))


def _made(folder: object) -> Path:
    path = atomic.as_path(folder).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"folder={str(path)!r} cannot be made: {error.strerror}.") from None
    return path
