"""A file is loaded and run on its example, before it replaces anything."""

from collections.abc import Callable
from pathlib import Path

import torch

from amp_fx.export import reference
from amp_fx.export.tracing import Trace
from amp_fx.support import trees
from amp_fx.support.errors import AmpFxError, first_line

Load = Callable[[Trace, Path], Callable[..., object]]

_SKIP = "Nothing was written. check=False skips this check."


def run(trace: Trace, path: Path, load: Load, *, is_exact: bool) -> None:
    """Raise unless the file gives what the module gives: its bits if `is_exact`, and else its shapes."""
    if not reference.can_run(trace.exported, trace.example):
        return
    model = trace.reference.beside(trace.exported)
    try:
        loaded = load(trace, path)
    except Exception as error:
        raise AmpFxError(f"The file does not load ({first_line(error)}). {_SKIP}") from error
    try:
        actual = reference.outcome(loaded, trace.example)
    except Exception as error:
        raise AmpFxError(f"The file raises for its own example ({first_line(error)}). {_SKIP}") from error
    try:
        expected = model.result(trace.example)
    except Exception as error:
        raise AmpFxError(f"The module itself raises for the example ({first_line(error)}). {_SKIP}") from error
    if not all(bool(tensor.isfinite().all()) for tensor in (*actual.values(), *expected.values())):
        _check_finite(actual, expected, model.in_fp32(trace.example))
    if [tensor.shape for tensor in actual.values()] != [tensor.shape for tensor in expected.values()]:
        raise AmpFxError(f"The file gives other shapes than the module does, for its own example. {_SKIP}")
    if is_exact and not reference.matches(lambda: reference.outcome(loaded, trace.example), actual, expected):
        place = next(key for key in expected if not trees.same_bits({key: actual[key]}, {key: expected[key]}))
        raise AmpFxError(
            f"The file's output {place} differs from the module's, for its own example. Does the model draw Python's "
            f"random numbers, or keep state that is no buffer? {_SKIP}"
        )


def _check_finite(actual: reference.Results, expected: reference.Results, fp32: reference.Results) -> None:
    def is_lost(found: reference.Results) -> bool:
        # A mask of float32's least value is as good as infinite.
        pairs = ((ours.cpu(), wide.cpu()) for ours, wide in zip(found.values(), fp32.values(), strict=False))
        return any(
            ours.shape == wide.shape and bool((~torch.isfinite(ours) & (wide.abs() < 1e37)).any())
            for ours, wide in pairs
        )

    if is_lost(expected):
        raise AmpFxError(
            "The model gives inf or NaN for the example in mixed precision, and not in fp32. "
            f"amp_fx.tune, or `amp-fx tune`, finds a policy that mends that. {_SKIP}"
        )
    if is_lost(actual):
        raise AmpFxError(
            "The file gives inf or NaN for its example, where the module does not. Override the module in which that "
            f"arises to fp32, or let amp_fx.tune leave more headroom. {_SKIP}"
        )
