"""PyTorch's own operator database, against eager autocast.

CI takes a few samples of a share of the operators. `--slow` takes many more, of all.
"""

import itertools
import warnings

import pytest
import torch
from oracle import BF16, FP16, FP32, assert_same, dtypes, dtypes_on, eager, tensors
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import amp_fx

# Their results depend on uninitialised memory, or they run on a GPU only.
LEFT_OUT = ("empty", "jiterator", "lstsq", "resize")
OPERATORS = [info for info in op_db if not any(word in info.name for word in LEFT_OUT)]
FAILED = object()


def samples(info, most, device="cpu"):
    """In fp32, which `lower` changes, and in low precision, which the other rules change."""
    if FP32 not in info.supported_dtypes(device):
        return
    found = list(itertools.islice(info.sample_inputs(device, FP32), 40))
    for sample in found[:: -max(len(found) // most, 1)][:most]:
        arguments = ((sample.input, *sample.args), sample.kwargs)
        if all(each.layout == torch.strided for each in tensors(arguments)):
            yield arguments


def narrowed(arguments, dtype):
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.dtype == FP32 else each, arguments)


def attempt(function, arguments):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
    torch.manual_seed(0)
    try:
        return tensors(function(*args, **kwargs))
    except Exception:
        return FAILED


def same(actual, expected):
    """A failure equals nothing, not even another failure."""
    if actual is FAILED or expected is FAILED:
        return False
    try:
        assert_same(actual, expected)
    except AssertionError:
        return False
    return True


def has_result_of_its_own(oracle, arguments, unlike=None):
    """Whether `oracle` gives tensors, the same each time, and others than `unlike` does."""
    expected = attempt(oracle, arguments)
    if expected is FAILED or not expected or (unlike and same(attempt(unlike, arguments), expected)):
        return False
    return same(attempt(oracle, arguments), expected)


def with_dtype_read(function):
    """Python must also see the right dtype while the call is captured."""

    def call(*args, **kwargs):
        result = tensors(function(*args, **kwargs))
        return result, [torch.zeros(1, dtype=each.dtype) for each in result]

    return call


def plain(info):
    """The operator, without the wrapper by which the database seeds the random ones."""
    wrapped = getattr(info.op, "__name__", "") == "<lambda>" and "wrapper_set_seed" in info.op.__code__.co_names
    return torch.testing._internal.opinfo.core._getattr_qual(torch, info.name, info.op) if wrapped else info.op


@pytest.fixture
def most(request):
    with warnings.catch_warnings(action="ignore"):
        yield 12 if request.config.getoption("--slow") else 2


def chunks(in_ci):
    marks = [[]] * in_ci + [pytest.mark.slow] * (12 - in_ci)
    return [pytest.param(OPERATORS[start::12], id=str(start), marks=marks[start]) for start in range(12)]


def compare_values(chunk, most, device, dtype):
    """How many samples autocast changes, and the operators that then differ. benchmarks/gpu.py calls this too."""
    checked, wrong = 0, set()
    for info in chunk:
        function = plain(info)
        oracle, read = eager(function, dtype, device), with_dtype_read(function)
        for arguments in (each for sample in samples(info, most, device) for each in (sample, narrowed(sample, dtype))):
            if not has_result_of_its_own(oracle, arguments, unlike=function):
                continue
            actual = attempt(amp_fx.transform(read, device, dtype), arguments)
            if not same(actual, attempt(eager(read, dtype, device), arguments)):
                wrong.add(info.full_name)
            checked += 1
    return checked, wrong


@pytest.mark.parametrize("chunk", chunks(in_ci=3))
def test_values_on_the_cpu(chunk, most):
    checked, wrong = compare_values(chunk, most, "cpu", BF16)
    print(f"{checked} samples")
    assert checked and not wrong


@pytest.mark.parametrize("chunk", chunks(in_ci=1))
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


@pytest.mark.parametrize("chunk", chunks(in_ci=1))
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


@pytest.mark.parametrize("chunk", chunks(in_ci=3))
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
