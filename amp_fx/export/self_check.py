"""A file is loaded, run and measured on its example, before it replaces anything."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from amp_fx.export import reference
from amp_fx.export.tracing import Trace
from amp_fx.passes import marks
from amp_fx.support import distances, source, trees
from amp_fx.support.errors import AmpFxError, first_line

Load = Callable[[Trace, Path], Callable[..., object]]

_log = logging.getLogger("amp_fx")
_SKIP = "Nothing was written. check=False skips this check."


def run(trace: Trace, path: Path, load: Load, *, is_exact: bool) -> None:
    """Raise unless the file gives what the module gives: its bits if `is_exact`, and else nearly those."""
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
    fp32 = _in_fp32(model, trace)
    _check_finite(actual, expected, fp32)
    if [tensor.shape for tensor in actual.values()] != [tensor.shape for tensor in expected.values()]:
        raise AmpFxError(f"The file gives other shapes than the module does, for its own example. {_SKIP}")
    if is_exact and not reference.matches(lambda: reference.outcome(loaded, trace.example), actual, expected):
        place = next(key for key in expected if not trees.same_bits({key: actual[key]}, {key: expected[key]}))
        raise AmpFxError(
            f"The file's output {place} differs from the module's, for its own example. Does the model draw Python's "
            f"random numbers, or keep state that is no buffer? {_SKIP}"
        )
    if any(decision.is_random for decision in filter(None, map(marks.decision_of, trace.exported.graph.nodes))):
        _log.warning("export has not measured the file's error, since the model draws random numbers.")
    else:
        _check_distances(
            actual,
            expected,
            fp32,
            max(map(distances.default_rtol, {trace.settings.dtype, *trace.settings.rulebook.dtypes})),
        )


def _in_fp32(model: reference.Reference, trace: Trace) -> reference.Results:
    """Nothing, for a model that insists on a 16-bit dtype."""
    try:
        return model.in_fp32(trace.example)
    except RuntimeError as error:
        _log.warning("export could not run the model in float32, to measure the file (%s).", first_line(error))
        return {}


def _check_distances(
    actual: reference.Results, expected: reference.Results, fp32: reference.Results, usual: float
) -> None:
    large = min(10 * usual, 0.2)
    error, own_error = (distances.worst_error(found, fp32) for found in (actual, expected))
    # ONNX computes more in float32 than the module does, and so may rightly be the closer of the two.
    if (distance := distances.worst_error(actual, expected)) > large and not error < own_error / 2:
        raise AmpFxError(
            f"The file is at a relative error of {distance:.2g} from the module, for its own example. {_SKIP}"
        )
    whole = [
        (actual[name], wanted)
        for name, wanted in fp32.items()
        if not (wanted.is_floating_point() or wanted.is_complex())
    ]
    changed = sum(int((ours.cpu() != wanted.cpu()).sum()) for ours, wanted in whole if ours.shape == wanted.shape)
    if total := sum(wanted.numel() for _, wanted in whole):
        said = f"On its example, {changed:,} of the file's {total:,} integer and boolean values differ from float32."
        source.warn(f"{said} Return scores too, for amp_fx.compare.") if changed > total / 2 else _log.info(said)
    if len(fp32) > len(whole):
        _log.info("The file has a relative L2 error of %.2e against float32, on its example.", error)
    if max(error, own_error) > large:
        source.warn(
            f"On its example, the file has a relative error of {error:.2g} against float32, and the module one of "
            f"{own_error:.2g}. amp_fx.compare finds the cause, and amp_fx.tune mends it."
        )


def _check_finite(actual: reference.Results, expected: reference.Results, fp32: reference.Results) -> None:
    def is_lost(found: reference.Results) -> bool:
        # A mask of float32's least value is as good as infinite.
        pairs = ((ours.cpu(), wide.cpu()) for ours, wide in zip(found.values(), fp32.values(), strict=False))
        return any(
            ours.shape == wide.shape
            and wide.dtype != torch.bool
            and bool((~torch.isfinite(ours) & (wide.abs() < 1e37)).any())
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
