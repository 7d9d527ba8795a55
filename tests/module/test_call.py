"""The branches of a call hold the same promises, cold or warm."""

import pytest
import torch
from oracle import mlp
from torch import nn

import amp_fx

X, RUNS, ERRORS = torch.ones(2, 8), [], []


@torch.library.custom_op("amp_fx_tests::may_fail", mutates_args=())
def may_fail(x: torch.Tensor) -> torch.Tensor:
    RUNS.append(1)
    if ERRORS:
        raise ERRORS[0]
    return x.clone()


may_fail.register_fake(torch.empty_like)


@pytest.mark.parametrize("calls_before", [0, 3])
@pytest.mark.parametrize(("error", "runs"), [(torch.OutOfMemoryError, 1), (RuntimeError, 2)])
def test_running_out_of_memory_is_not_retried_and_another_error_only_once(error, runs, calls_before):
    model = mlp()
    mixed, args = amp_fx.transform(lambda x, ids: (model(x), may_fail(ids)), "cpu"), (X, torch.arange(4))
    ERRORS.clear()
    for _ in range(calls_before):
        mixed(*args)
    RUNS.clear()
    ERRORS.append(error("planted"))
    with pytest.raises(error, match="planted"):
        mixed(*args)
    assert len(RUNS) == runs


@pytest.mark.parametrize("calls_before", [0, 3])
@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("verb", [amp_fx.transform, amp_fx.apply])
def test_symbolic_tracing_is_refused(verb, capture, calls_before):
    mixed = verb(mlp(), "cpu", capture=capture)
    for _ in range(calls_before):
        mixed(X)
    with pytest.raises(amp_fx.AmpFxError, match="cannot be traced again"):
        torch.fx.symbolic_trace(nn.Sequential(mixed))
