"""A model that is away from its device: on the CPU or on `meta`, while `device` names an accelerator.

1. Its graphs are those of a copy on fake tensors of that device.
2. What needs values, such as `compare` or a file, runs on the CPU under that device's rules. So does a capture for
   which fake tensors do not suffice, or which this build of PyTorch cannot fake.
3. A real call casts nothing, as under that device's autocast, and leaves no graph.
"""

import functools
import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from amp_fx.compat import programs, simulation, tensors
from amp_fx.module.models import with_own_modules
from amp_fx.module.session import Session
from amp_fx.policy.settings import Settings, tensors_of
from amp_fx.support import copies, devices, source, trees
from amp_fx.support.batches import Batch, HostBatch
from amp_fx.support.errors import AmpFxError, ArgumentError, NoGraphError, first_line, pass_on_interrupt

Learnt = TypeVar("Learnt")
_TRACERS = ("torch._dynamo", "torch._subclasses.fake_tensor")  # which log what the next attempt may get past


def on_device(session: Session, learn: Callable[[Session], Learnt], is_enough: Callable[[Learnt], bool]) -> Learnt:
    """What `learn` finds in a session that stands for this one on its device. It may run the model."""
    settings = session.settings
    if tensors.can_fake(settings.device):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning), programs.quiet_logs(*_TRACERS):
                if is_enough(learnt := _on_fakes(session, settings, learn)):
                    return learnt
        except Exception as error:  # such as where Python reads a tensor, or asks about the GPU
            pass_on_interrupt(error)
    is_meta = any(tensor.is_meta for tensor in tensors_of(session.model, session.example))
    try:
        with programs.quiet_logs(*_TRACERS):
            if is_meta:
                return _on_fakes(session, settings.simulated(), learn)
            return learn(session.derived(copies.copy_model(session.model, share_memory=True), settings.simulated()))
    except AmpFxError:
        raise
    except Exception as error:
        pass_on_interrupt(error)
        advice = " If it reads the values of tensors, load its weights on the CPU." * is_meta
        place = source.of_stack(traceback.extract_tb(error.__traceback__)).suffix
        raise NoGraphError(f"The model fails on its example with {first_line(error)}.{advice}{place}") from error


@tensors.without_gpu_context()
def _on_fakes(session: Session, settings: Settings, learn: Callable[[Session], Learnt]) -> Learnt:
    mode = tensors.new_fake_mode()
    fake = functools.partial(tensors.fake_on, mode, settings.device)

    def faked(kept: HostBatch) -> HostBatch:
        return HostBatch.of(kept.batch.map(fake), follows_model=False)

    made = session.derived(copies.copy_model(with_own_modules(session.model), convert=fake), settings)
    made.kept_example = session.kept_example and faked(session.kept_example)
    made.seen = {path: call._replace(outline=faked(call.outline)) for path, call in session.seen.items()}
    with mode, simulation.as_if_on(settings.device):
        return learn(made)


def simulated(settings: Settings, model: nn.Module, batch: Batch | None, purpose: str) -> Settings:
    """The settings under which `model` runs on the CPU."""
    if any(tensor.is_meta for tensor in tensors_of(model, batch)):
        raise ArgumentError(
            f"{purpose} needs values, which tensors on `meta` lack. Load the weights, on the CPU if need be."
        )
    return settings.simulated()


def notice(device: str) -> str:
    """The line that goes with figures from a simulation."""
    return f"Measured on the CPU, under the rules of {device}, whose own kernels may round differently."


def check_call(session: Session) -> None:
    """Before a real call."""
    if any(weight.is_narrowed for weight in session.frozen_weights.values()):
        device = session.settings.device
        raise AmpFxError(
            f"This module was frozen for {device}, and has dropped the float32 weights that a call anywhere else "
            f"needs. Move it there with .to({device!r}). compare, to_graph and export work where it is."
        )


def warn_of_result(session: Session, result: object) -> None:
    """After a real call, unless the model has gone to the device by itself."""
    device, _, enabled = session.settings.autocast
    is_enabled = torch.is_autocast_enabled(device) if enabled is None else enabled
    if is_enabled and not session.has_warned_of_device and devices.are_away(trees.named(result).values(), device):
        session.has_warned_of_device = True
        source.warn(
            f"Nothing was cast in this call: device={device!r}, but the model and its arguments are not there. "
            f"Move them with .to({device!r}). Its graph, explain, compare, tune and export speak for {device} even so."
        )
