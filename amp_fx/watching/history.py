"""Each module's range over the steps of a run, in bounded memory, and the warnings that it gives cause for."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amp_fx.compat import tensors
from amp_fx.numerics import boundaries
from amp_fx.support.devices import LOW_DTYPES, dtype_name
from amp_fx.watching.incidents import log
from amp_fx.watching.recorder import is_measurable

NEAR = 4.0  # the headroom below which a module is warned of
_MOST_SAMPLES = 200
_MOST_TIES = 8
_FAINT = 16  # times the smallest number, which leaves a gradient four bits
_PEAK, _NONZERO, _LOST, _NORMAL = "peak", "nonzero", "lost", "normal"


class Range(NamedTuple):
    """What one module gave in one step."""

    dtype: torch.dtype
    peak: float
    underflow: float | None  # None if no gradient has come
    is_faint: bool = False  # most of the gradient underflows, and no value of it keeps all its bits

    @property
    def headroom(self) -> float:
        """How many times the peak could grow."""
        return torch.finfo(self.dtype).max / self.peak if self.peak else math.inf


class Probe:
    """Measures the modules of one step. The numbers stay on the device until the step is over."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str], Tensor] = {}  # by module and kind
        self._dtypes: dict[str, torch.dtype] = {}

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """A block around a forward pass."""
        leaves = {path for path, module in model.named_modules() if next(module.children(), None) is None}
        inputs: dict[str, Tensor | None] = {}

        def enter(path: str, given: object) -> None:
            if path in leaves:
                inputs[path] = next(filter(is_measurable, tensors.tensors_in(given)), None)

        with boundaries.watching(model, enter, lambda path, result: self.add(path, result, inputs.pop(path, None))):
            yield

    def add(self, path: str, result: object, given: Tensor | None = None) -> None:
        """Measure the result of a module. A layer with a 16-bit result has cast what it was `given`."""
        outputs = [*filter(is_measurable, tensors.tensors_in(result))]
        outputs = [output for output in outputs if output.dtype in LOW_DTYPES] or outputs
        with tensors.no_modes():
            for output in outputs:
                self._dtypes[path] = output.dtype
                for values in (
                    (output, given) if given is not None and given.dtype != output.dtype in LOW_DTYPES else (output,)
                ):
                    peak, key = _peak(values.detach()), (path, _PEAK)
                    self._numbers[key] = peak.maximum(self._numbers.get(key, peak).to(peak.device))
                if output.grad_fn is not None and output.dtype in LOW_DTYPES:
                    output.register_hook(functools.partial(self._add_gradient, path))

    def _add_gradient(self, path: str, gradient: Tensor | None) -> None:
        if gradient is not None and is_measurable(gradient):
            limits, sizes = torch.finfo(gradient.dtype), gradient.detach().abs()
            nonzero = sizes.count_nonzero()
            lost = ((sizes > 0) & (sizes < limits.tiny * limits.eps * _FAINT)).count_nonzero()
            for kind, count in ((_NONZERO, nonzero), (_LOST, lost), (_NORMAL, (sizes >= limits.tiny).count_nonzero())):
                self._numbers[path, kind] = count.float() + self._numbers.get((path, kind), 0)

    @property
    def pending(self) -> list[Tensor]:
        """The numbers that are to be read."""
        return list(self._numbers.values())

    def ranges(self, numbers: list[float]) -> dict[str, Range]:
        """What the `pending` numbers say. A gradient that is zero throughout counts as lost."""
        found = dict(zip(self._numbers, numbers, strict=True))

        def of_module(path: str, dtype: torch.dtype) -> Range:
            if (nonzero := found.get((path, _NONZERO))) is None:
                return Range(dtype, found[path, _PEAK], None)
            share = found[path, _LOST] / nonzero if nonzero else 1.0
            return Range(dtype, found[path, _PEAK], share, share > 0.5 and not found[path, _NORMAL])

        return {path: of_module(path, dtype) for path, dtype in self._dtypes.items()}


def _peak(values: Tensor) -> Tensor:
    """Without masks: those at the dtype's minimum or below, and any least value that comes many times."""
    is_least = values == values.amin().clamp(max=0)
    is_mask = ~(values > torch.finfo(values.dtype).min * 0.99) | (is_least & (is_least.sum() > _MOST_TIES))
    return values.masked_fill(is_mask, 0).abs_().nan_to_num_(0, 0).amax().float()


class History:
    """The sampled steps. When there are too many, each stretch of steps keeps its worst."""

    def __init__(self) -> None:
        self.samples: list[tuple[int, dict[str, Range]]] = []
        self._warned_of: set[str] = set()
        self._has_warned_of_underflow = False

    def add(self, step: int, ranges: dict[str, Range]) -> None:
        """Keep one more sample."""
        self.samples.append((step, ranges))
        if len(self.samples) > _MOST_SAMPLES:
            stretch = 2 ** (2 * step // _MOST_SAMPLES).bit_length()  # which leaves half as many at most
            stretches = itertools.groupby(self.samples[:-1], lambda sample: sample[0] // stretch)
            self.samples[:-1] = [min(group, key=lambda sample: _least_headroom(sample[1])) for _, group in stretches]

    def warn(self, step: int, ranges: dict[str, Range]) -> None:
        """Speak of the modules that near a limit, once for each."""
        near = [path for path, found in ranges.items() if found.headroom < NEAR and path not in self._warned_of]
        if near:  # the first to finish is the likely source of the others
            self._warned_of.update(near)
            first, others = ranges[near[0]], f" So do {len(near) - 1} later modules." * (len(near) > 1)
            log.warning(
                f"Step {step}: {near[0] or 'the model'} nears the limit of {dtype_name(first.dtype)}: it reaches "
                f"{first.peak:.3g} of {torch.finfo(first.dtype).max:.3g}.{others} "
                "repair=True mends it when it overflows, and amp_fx.tune before."
            )
        shares = {
            path: found.underflow
            for path, found in ranges.items()
            if found.dtype == torch.float16 and found.underflow is not None
        }
        faint = [path for path in shares if ranges[path].is_faint]
        # A few gradients that are all zero may be meant, as they are behind a weight that starts at zero.
        if (
            faint
            and not self._has_warned_of_underflow
            and (len(faint) == len(shares) or min(map(shares.__getitem__, faint)) < 1)
        ):
            self._has_warned_of_underflow = True
            log.warning(
                f"Step {step}: most gradients of {faint[-1] or 'the model'} underflow in float16, as they do in "
                f"{len(faint)} of {len(shares)} modules. Scale the loss, with torch.amp.GradScaler."
            )


def _least_headroom(ranges: dict[str, Range]) -> float:
    return min((found.headroom for found in ranges.values()), default=math.inf)
