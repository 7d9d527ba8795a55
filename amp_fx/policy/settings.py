"""The checked arguments of `transform`."""

import dataclasses
import itertools
from dataclasses import dataclass

import torch
from torch import nn

from amp_fx.compat import locks
from amp_fx.compat.state import Block, State
from amp_fx.policy import idle_dtypes
from amp_fx.policy.policy import Policy, PolicySource, document_of
from amp_fx.policy.rulebook import Rulebook, default_policy
from amp_fx.support import devices, source
from amp_fx.support.batches import Batch
from amp_fx.support.errors import ArgumentError


@dataclass(frozen=True)
class Options:
    """The keywords of `transform` that are flags."""

    enabled: bool | None = True
    keep_io_types: bool | None = False  # None: for a caller who is outside any autocast block
    fullgraph: bool = False
    dynamic: bool | None = None
    capture: bool | None = None
    recompute: bool = False

    @locks.cached_property
    def asks_for_graphs(self) -> bool:
        """Whether applied models, and the modules that methods call, run as graphs too."""
        is_implied = self.recompute or self.fullgraph or self.dynamic is not None
        return is_implied if self.capture is None else self.capture

    def check(self) -> None:
        """Raise for a value that is no flag, and for flags that contradict each other."""
        for name, flag in dataclasses.asdict(self).items():
            if not isinstance(flag, bool) and not (flag is None and name not in ("fullgraph", "recompute")):
                raise ArgumentError(f"{name} must be True or False; got {flag!r}.")
        for name in ("fullgraph", "recompute"):
            if getattr(self, name) and self.capture is False:
                raise ArgumentError(
                    f"capture=False runs with no graph, which {name}=True needs. Leave one of them out."
                )


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """How a model is to run: under which policy, in which low dtype, and with which options."""

    rulebook: Rulebook
    dtype: torch.dtype

    @locks.cached_property
    def device(self) -> str:
        """The type of device whose tensors are cast."""
        return self.rulebook.device

    @property
    def first_to_overflow(self) -> torch.dtype:
        """The 16-bit dtype in use that has the least range."""
        return torch.float16 if torch.float16 in self.rulebook.dtypes else self.dtype

    def with_policy(self, policy: Policy) -> "Settings":
        """The same settings, under other rules."""
        return dataclasses.replace(self, rulebook=Rulebook(self.device, policy, self.rulebook.simulated))

    def as_previewed(self) -> "Settings":
        """For a file, which has no caller's autocast to follow. It gets the one in force now, or else the default."""
        if self.enabled is not None:
            return self
        dtype = torch.get_autocast_dtype(self.device) if torch.is_autocast_enabled(self.device) else self.dtype
        return dataclasses.replace(self, enabled=True, dtype=dtype)

    def simulated(self) -> "Settings":
        """For CPU tensors, under this device's table and the model's regions for it."""
        rulebook = Rulebook("cpu", self.rulebook.policy, None if self.device == "cpu" else self.device)
        return dataclasses.replace(self, rulebook=rulebook, capture=False, fullgraph=False, recompute=False)

    def block(self, *, previewing: bool = False) -> Block:
        """The autocast block in which the model starts. A preview for `enabled=None` shows the casts."""
        device, dtype, enabled = self.autocast
        if previewing and enabled is None and not torch.is_autocast_enabled(device):
            enabled = True
        return Block(device, dtype, enabled)

    @locks.cached_property
    def autocast(self) -> tuple[str, torch.dtype, bool | None]:
        """The device, the dtype and the flag of that block."""
        if torch.amp.is_autocast_available(self.device):
            return self.device, self.dtype, self.enabled
        return "cpu", torch.bfloat16, False

    def state(self, *, previewing: bool = False) -> State:
        """The autocast state in which the model starts."""
        with self.block(previewing=previewing):
            return State.current()


def settings_for(
    model: nn.Module,
    example: Batch | None,
    device: str | torch.device | None,
    dtype: torch.dtype | None,
    policy: PolicySource | None,
    options: Options = Options(),
) -> Settings:
    """Check the arguments, and fill in those that were left out."""
    options.check()
    enabled = options.enabled
    if device is None:
        device = devices.infer_device(tensors_of(model, example))
    device, is_dtype_known = devices.device_type(device), enabled or dtype is not None
    dtype = devices.checked_dtype(device, dtype, enabled is not False)
    if policy is None:
        policy = default_policy(device, quiet=enabled is False)
    rulebook = Rulebook(device, Policy.load(policy))
    if not rulebook.is_native and any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ArgumentError(
            "model holds a ScriptModule, which follows autocast's own rules and would bypass the policy. "
            "Pass the unscripted model, or leave policy out."
        )
    for named in rulebook.dtypes - {devices.FLOAT8}:
        devices.checked_dtype(device, named, True)
    if rulebook.dtypes:
        idle_dtypes.warn(rulebook, model, dtype if enabled else None)
    if is_dtype_known and enabled is not False:
        warn_of_other_dtype(rulebook.policy, dtype)
    return Settings(rulebook=rulebook, dtype=dtype, **dataclasses.asdict(options))


def warn_of_other_dtype(policy: Policy, dtype: torch.dtype) -> None:
    """For a policy that was tuned for another low dtype than it runs in."""
    if (tuned := document_of(policy).tuned) is not None and tuned.dtype != dtype:
        wanted, given = map(devices.dtype_name, (tuned.dtype, dtype))
        source.warn(f"The policy was tuned for {wanted}, and is used with {given}. Use {wanted}, or tune it again.")


def tensors_of(model: nn.Module, example: Batch | None) -> list[torch.Tensor]:
    """The tensors that show where a model runs."""
    return list(itertools.chain(model.parameters(), model.buffers(), example.tensors() if example else ()))
