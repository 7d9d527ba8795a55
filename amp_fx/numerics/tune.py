"""`tune`: checks its arguments, searches for a policy, and verifies that through `transform`."""

import logging
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from tqdm import tqdm

from amp_fx.module import away
from amp_fx.module.mixed import MixedModule
from amp_fx.module.models import Model, as_module
from amp_fx.numerics import samples
from amp_fx.numerics.sandbox import Sandbox
from amp_fx.numerics.search import Search
from amp_fx.numerics.trials import Trials
from amp_fx.policy import Policy
from amp_fx.policy.policy import PolicySource
from amp_fx.policy.settings import settings_for, tensors_of
from amp_fx.support import devices, distances, randomness
from amp_fx.support.errors import ArgumentError


def tune(
    model: Model,
    calibration_data: Iterable[object],
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    dtypes: Iterable[torch.dtype] = (),
    policy: PolicySource | None = None,
    rtol: float | None = None,
    headroom: float = 4.0,
    validate_fn: Callable[..., object] | None = None,
    loss_fn: Callable[..., Tensor] | None = None,
    max_trials: int = 200,
) -> Policy:
    """Return a policy under which `model` stays in range and close to fp32. Each override carries its evidence.

    Args:
        model: as for `transform`. It is not changed.
        calibration_data: batches, each a tensor, a tuple or a mapping, as for `compare`.
        device: as for `transform`.
        dtype: as for `transform`.
        dtypes: what overrides may use beside float32. The other 16-bit dtype is tried first as a repair, and
            `torch.float8_e4m3fn` goes to as much of the matrix work as `rtol` allows.
        policy: the policy to start from.
        rtol: the relative L2 error that any output may have: by default 5e-3 in float16, 4e-2 in bfloat16, and
            5e-2 with float8.
        headroom: how many times below the dtype's limit each value must stay.
        validate_fn: a further check, as `validate_fn(mixed)` or `validate_fn(fp32_result, mixed_result)`.
        loss_fn: as for `compare`. With it, gradients must pass too.
        max_trials: how often the data may be run.

    Raises:
        TuneError: if the target cannot be met.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> policy = amp_fx.tune(model, [torch.full((1, 4), 1e6)], "cpu", torch.float16)
        >>> [(str(override.rule), override.paths) for override in policy.overrides]
        [('fp32', ('0',))]
    """
    if isinstance(model, MixedModule):
        raise ArgumentError("model is already transformed. Pass the original model to tune.")
    _check_numbers(rtol, headroom, max_trials)
    if not (validate_fn is None or callable(validate_fn)):
        raise ArgumentError(f"validate_fn must be a function; got a {type(validate_fn).__name__}.")
    dtypes = [*map(devices.parsed_dtype, [dtypes] if isinstance(dtypes, torch.dtype | str) else dtypes or ())]
    if devices.FLOAT8 in dtypes and loss_fn is not None:
        raise ArgumentError("float8 is for inference, so it cannot be tuned with a loss_fn.")
    root, method = as_module(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in root.modules()):
        raise ArgumentError("model holds a ScriptModule, which no policy can reach. Pass the unscripted model.")
    with randomness.private():  # a DataLoader may shuffle
        given = list(samples.read(calibration_data, "calibration_data", getattr(root, method or "forward"), loss_fn))
    settings = settings_for(root, given[0].parts.arguments, device, dtype, policy)
    for other in {*dtypes} - {devices.FLOAT8}:
        devices.checked_dtype(settings.device, other, True)
    if devices.are_away(tensors_of(root, given[0].parts.arguments), settings.device):
        logging.getLogger("amp_fx").warning("tune: %s", away.notice(settings.device))
        settings = away.simulated(settings, root, given[0].parts.arguments, "tune")
    trials = Trials(Sandbox(root, method, loss_fn), given, settings, validate_fn)
    rtol = (
        distances.default_rtol(devices.FLOAT8 if devices.FLOAT8 in dtypes else settings.dtype) if rtol is None else rtol
    )
    with tqdm(desc="tune", unit=" trials", leave=False, disable=None) as bar:

        def progress(result: str | None) -> None:
            if result is None:
                bar.update()
            else:
                bar.set_postfix_str(result)
                logging.getLogger("amp_fx").info("tune: %s", result)

        search = Search(trials, settings.rulebook.policy, rtol, headroom, max_trials, progress)
        return search.verified(search.run(dtypes))


def _check_numbers(rtol: object, headroom: object, max_trials: object) -> None:
    if not (rtol is None or (isinstance(rtol, int | float) and rtol >= 0)):
        raise ArgumentError(f"rtol must be a number that is not negative; got {rtol!r}.")
    if not (isinstance(headroom, int | float) and 1 <= headroom < math.inf):
        raise ArgumentError(f"headroom must be a number of at least 1; got {headroom!r}.")
    if not (isinstance(max_trials, int) and max_trials >= 1):
        raise ArgumentError(f"max_trials must be a positive integer; got {max_trials!r}.")
