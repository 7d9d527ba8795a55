"""A comparison in a few sentences: how good the result is, what is wrong with it, and what to do next."""

import enum
from collections.abc import Iterator

import torch

from amp_fx.numerics.findings import BUFFER, GRADIENT, LOSS, MODULE, MODULE_GRADIENT, OUTPUT, Findings
from amp_fx.numerics.statistics import overall_error
from amp_fx.support.devices import FLOAT8, dtype_name
from amp_fx.support.distances import BUFFER_ALLOWANCE, default_rtol


class _Remedy(enum.Enum):
    DATA = enum.auto()
    TUNE = enum.auto()
    SCALE = enum.auto()
    WIDE_WEIGHTS = enum.auto()
    WIDE_BUFFER = enum.auto()
    WIDE_LOSS = enum.auto()


def lines(found: Findings, mend: str | None) -> list[str]:
    """`mend` is how the reader would call `tune`."""
    faults = list(_faults(found))
    said = [*_accuracy(found), f"{'Bit-equal to' if found.bit_equal else 'Not bit-equal to'} eager autocast."]
    said += [line for line, _ in faults]
    if found.settled_scale is not None:
        said.append(f"A scaler would skip a few steps, and bring the loss scale down to {found.settled_scale:.10g}.")
    elif found.loss_scale is not None:
        said.append(f"A loss scale of {found.loss_scale:.10g} fits the gradients.")
    if most := list(found.added_errors.items())[:5]:
        listed = ", ".join(f"{_place(name)} ({error:.1e})" for name, error in most)
        said.append(f"Most error is added by: {listed}.")
    return [*said, *filter(None, [found.notice]), *_advice(found, {remedy for _, remedy in faults}, mend)]


def _place(module: str) -> str:
    return module or "the forward of the model itself"


def _accuracy(found: Findings) -> Iterator[str]:
    errors, has_outputs = found.batch_errors, bool(found.of_kind(OUTPUT))
    if has_outputs:
        batch = f" in the worst batch (number {errors.index(max(errors)) + 1}), {found.error:.2e} overall" * (
            len(errors) > 1
        )
        fails = "does not run" + " on this graph, whose dtypes are fixed" * found.is_flat
        converted = fails if found.converted_error is None else f"gives {found.converted_error:.2e}"
        beside = f"model.to({dtype_name(found.dtype)}) {converted}"
        yield f"Relative L2 error against fp32: {max(errors):.2e}{batch}. {beside}."
    if found.changed_integers or not (has_outputs or found.failure):
        yield f"{found.changed_integers:,} of {found.integers:,} integer and boolean output values differ from fp32."
    if gradients := found.of_kind(GRADIENT):
        yield f"The gradients, as a whole, have an error of {overall_error(gradients.values()):.2e}."


def _faults(found: Findings) -> Iterator[tuple[str, _Remedy]]:
    low = dtype_name(found.dtype)
    if found.own_faults:
        more = f", and so do {len(found.own_faults) - 1} more" * (len(found.own_faults) > 1)
        yield f"Whatever the precision, {found.own_faults[0]}{more}. Those values are not measured.", _Remedy.DATA
    if (failure := found.failure) is not None:
        where = f"{_place(failure.module)}{failure.source and f' ({failure.source})'}"
        yield (
            f"In {low}, {failure.batch} raises in {where}: {failure.message.rstrip('.')}.",
            _Remedy.WIDE_LOSS if failure.module == LOSS else _Remedy.TUNE,
        )
    if found.loses_loss:
        yield f"The outputs are finite, but in {low} the loss is not.", _Remedy.WIDE_LOSS
    for what, direction, kinds in (
        ("inf or NaN", "forward", (OUTPUT, MODULE)),
        ("inf or NaN gradient", "backward", (GRADIENT, MODULE_GRADIENT)),
    ):
        if (name := found.first_non_finite.get(direction)) is not None:
            peaks = [found.measures[kind, name].peak for kind in kinds if (kind, name) in found.measures]
            size = "".join(f", which reaches {peak:,.0f} in fp32" for peak in peaks[-1:])
            yield f"First {what}: {_place(name)}{size}.", _Remedy.TUNE
    for name, buffer in list(found.of_kind(BUFFER).items()):
        if buffer.error > BUFFER_ALLOWANCE * default_rtol(found.dtype):
            state = "is inf or NaN" if buffer.non_finite else f"has an error of {buffer.error:.2g}"
            is_too_narrow = buffer.dtype == "float16" and buffer.peak > torch.finfo(torch.float16).max
            yield f"After a call, the buffer {name} {state}.", _Remedy.WIDE_BUFFER if is_too_narrow else _Remedy.TUNE
            break
    for name, output in found.of_kind(OUTPUT).items():
        if output.is_collapsed:
            yield (
                f"The values of {name} have collapsed: they differ from each other by less than {low} can tell.",
                _Remedy.TUNE,
            )
    if vanished := [name for name, gradient in found.of_kind(GRADIENT).items() if gradient.has_vanished]:
        more = f" and {len(vanished) - 1} more" * (len(vanished) > 1)
        can_scale = (found.loss_scale or 1) > 1
        yield f"The gradients of {vanished[0]}{more} underflow to zero.", _Remedy.SCALE if can_scale else _Remedy.TUNE
    for dtype, share in found.stuck_weights.items():
        narrow = f"{share:.0%} of the trainable values are {dtype_name(dtype)} weights"
        yield f"{narrow} for which an update of 1e-5 would round away.", _Remedy.WIDE_WEIGHTS


def _advice(found: Findings, remedies: set[_Remedy], mend: str | None) -> Iterator[str]:
    if _Remedy.DATA in remedies:
        yield "No policy mends that: check the data and the model."
    if _Remedy.WIDE_WEIGHTS in remedies:
        yield "To train them, keep them in float32, as model.float() does. The products still run in 16 bits."
    if _Remedy.WIDE_LOSS in remedies:
        yield "No policy reaches the loss. Compute it outside autocast, from outputs in float32."
        return
    if _Remedy.WIDE_BUFFER in remedies:
        yield "That buffer is itself float16, which no policy mends. Call float() on the module that holds it."
        return
    if not (found.of_kind(OUTPUT) or found.failure):
        yield "To measure the error or to tune, let the model return its scores or logits."
        return
    gradients, usual = found.of_kind(GRADIENT).values(), default_rtol(found.coarsest)
    gradient_error = overall_error(gradients)
    # Before they vanish, small gradients lose their last bits.
    is_faint = (
        gradient_error > usual and any(gradient.is_faint for gradient in gradients) and (found.loss_scale or 1) > 1
    )
    if _Remedy.SCALE in remedies or is_faint:
        remedies, gradient_error = remedies | {_Remedy.SCALE}, 0.0
        yield f'To mend the underflow, scale the loss: torch.amp.GradScaler("{found.device}", {found.loss_scale:.10g}).'
    worst = max(*found.batch_errors, gradient_error)
    is_close = worst <= usual and _Remedy.TUNE not in remedies
    options = (
        ", policy=policy" * (found.has_policy and FLOAT8 not in found.other_dtypes)
        + f", rtol={worst / 2:.0e}" * is_close
    )
    options += f", dtypes=[{FLOAT8}]" * (FLOAT8 in found.other_dtypes)
    options += ", loss_fn=loss_fn" * (bool(gradients) and _Remedy.SCALE not in remedies)
    call = mend or f'policy = amp_fx.tune(model, batches, "{found.device}", {found.dtype}{options})'
    if not is_close:
        yield f"To mend it: {call}"
    elif worst and not mend and not remedies:
        yield f"That is usual for {dtype_name(found.coarsest)}. For less: {call}"
