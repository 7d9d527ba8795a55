"""PyTorch's own operator database, against eager autocast.

CI takes a few samples of a share of the operators. `--slow` takes many more, of all.
"""

import itertools
import warnings

import pytest
import torch
from op_samples import FAILED, OPERATORS, attempt, compare_values, has_result_of_its_own, narrowed, plain, same, samples
from oracle import BF16, FP16, dtypes, dtypes_on, eager
from torch.utils._pytree import tree_map_only

import amp_fx

CHUNKS = [
    pytest.param(OPERATORS[start::12], id=str(start), marks=[pytest.mark.slow] if start else []) for start in range(12)
]


@pytest.fixture
def most(request):
    with warnings.catch_warnings(action="ignore"):
        yield 12 if request.config.getoption("--slow") else 2


@pytest.mark.parametrize("chunk", CHUNKS)
def test_values_on_the_cpu(chunk, most):
    checked, wrong = compare_values(chunk, most, "cpu", BF16)
    print(f"{checked} samples")
    assert checked and not wrong


@pytest.mark.parametrize("chunk", CHUNKS)
def test_in_place_variants_and_operators_with_no_rule(chunk, most):
    """On 16-bit inputs, where a split operator rounds differently."""
    checked, wrong = 0, set()
    for info in chunk:
        name = getattr(info.inplace_variant, "__name__", "")
        in_place = [lambda x, *args, name=name, **kwargs: getattr(x, name)(*args, **kwargs)] * hasattr(
            torch.Tensor, name
        )
        for function, sample in itertools.product([plain(info), *in_place], samples(info, most // 2)):
            arguments = narrowed(sample, BF16)
            if has_result_of_its_own(eager(function), arguments):
                if not same(attempt(amp_fx.transform(function, "cpu"), arguments), attempt(eager(function), arguments)):
                    wrong.add(info.full_name)
                checked += 1
    print(f"{checked} samples")
    assert checked and not wrong


@pytest.mark.parametrize("chunk", CHUNKS)
def test_rules_that_kernels_reach_under_the_cuda_table(chunk, most):
    """Fake tensors do not show what a kernel calls. A real run with no graph does."""
    checked, wrong = 0, set()
    for info in (each for each in chunk if "embedding" not in each.name):  # max_norm calls `norm` on the CPU alone
        function = plain(info)
        live = amp_fx.transform(function, "cpu", FP16, policy="cuda", capture=False)
        for arguments in (each for sample in samples(info, most) for each in (sample, narrowed(sample, FP16))):
            if has_result_of_its_own(live, arguments, unlike=function):
                graphed = amp_fx.transform(function, "cpu", FP16, policy="cuda")
                if not same(attempt(graphed, arguments), attempt(live, arguments)):
                    wrong.add(info.full_name)
                checked += 1
    print(f"{checked} samples")
    assert checked and not wrong


@pytest.mark.parametrize("chunk", CHUNKS)
def test_dtypes_of_the_cuda_table(chunk, most):
    checked, wrong = 0, set()
    for info in (each for each in chunk if each.name != "trace"):  # fake tensors miss the `sum` in its CUDA kernel
        function = plain(info)
        for args, kwargs in (each for sample in samples(info, most) for each in (sample, narrowed(sample, FP16))):
            try:
                expected = dtypes_on("cuda", FP16, function, *args, **kwargs)
                if expected == dtypes_on(
                    "cuda", FP16, torch.autocast("cuda", enabled=False)(function), *args, **kwargs
                ):
                    continue
            except Exception:  # it does not run on fake tensors
                continue
            with torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
                fakes = tree_map_only(
                    torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="cuda"), (args, kwargs)
                )
                on_cuda = attempt(amp_fx.transform(function, "cuda", FP16), fakes)
            on_cpu = attempt(amp_fx.transform(function, "cpu", FP16, policy="cuda"), (args, kwargs))
            runs_on_cpu = on_cpu is not FAILED or attempt(function, narrowed((args, kwargs), FP16)) is not FAILED
            results = [on_cuda, on_cpu] if runs_on_cpu else [on_cuda]
            if any(result is FAILED or dtypes(result) != expected for result in results):
                wrong.add(info.full_name)
            checked += 1
    print(f"{checked} samples")
    assert checked and not wrong
