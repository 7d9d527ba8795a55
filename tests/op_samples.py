"""Samples from PyTorch's own operator database, and their comparison with eager autocast."""

import itertools

import torch
from oracle import FP32, assert_same, eager, tensors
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
