"""Eager autocast as the oracle, and ways to compare with it bit for bit."""

import collections
import contextlib
import copy
import dataclasses
import subprocess
import sys
import textwrap
from collections.abc import Mapping

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map_only

import amp_fx

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
PRODUCTS = {f"aten::{op}" for op in ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d"]}
KERNELS = {f"aten::{op}" for op in ["mm", "addmm", "bmm", "baddbmm", "convolution", "scaled_dot_product_attention"]}


class Model(nn.Module):
    """`Model(lambda m, x: m.fc(x), fc=nn.Linear(8, 8))`"""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) * 0.4)


@contextlib.contextmanager
def autocast(dtype=BF16, device="cpu"):
    """The fused encoder path is off, as it is under CUDA autocast."""
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.autocast(device, dtype=dtype):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def eager(model, dtype=BF16, device="cpu"):
    def call(*args, **kwargs):
        with autocast(dtype, device):
            return model(*args, **kwargs)

    return call


@contextlib.contextmanager
def forced_autocast(device, dtype):
    """PyTorch's own kernels for a device that this host may lack, for use on fake tensors."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)
        torch.clear_autocast_cache()


def fake_like(tree, device):
    return tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=device), tree)


def dtypes_on(device, dtype, function, *args, **kwargs):
    with FakeTensorMode():
        args, kwargs = fake_like((args, kwargs), device)
        with forced_autocast(device, dtype):
            return dtypes(function(*args, **kwargs))


def leaves(value, path=(), around=()):
    """Each plain value in containers and objects, with the keys and field names that lead to it."""
    if isinstance(value, Mapping):
        parts = [((key,), item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        parts = [((), item) for item in value]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [((field.name,), getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif hasattr(value, "__dict__") and not isinstance(value, torch.Tensor) and not callable(value):
        parts = [((name,), item) for name, item in vars(value).items()]
    else:
        return [(path, value)]
    inner = [(key, item) for key, item in parts if id(item) not in around]
    return [leaf for key, item in inner for leaf in leaves(item, path + key, (*around, id(value)))]


def tensors(tree):
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def dtypes(tree):
    return [each.dtype for each in tensors(tree)]


def assert_same(actual, expected):
    """The same keys, plain values and bits. Any NaN equals any other, and 0.0 is not -0.0."""
    actual, expected = leaves(actual), leaves(expected)
    assert any(isinstance(leaf, torch.Tensor) for _, leaf in expected), "there is no tensor to compare"
    assert [path for path, _ in actual] == [path for path, _ in expected]
    for place, ((path, ours), (_, theirs)) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(theirs, torch.Tensor):
            assert isinstance(ours, torch.Tensor), (place, path)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, msg=f"{place} {path}: {{}}".format)
            assert torch.equal(negative_zeros(ours), negative_zeros(theirs)), f"{place} {path}: the sign of a zero"
        else:
            assert (type(ours), repr(ours)) == (type(theirs), repr(theirs)), (place, path)


def negative_zeros(tensor):
    values = tensor.detach().to_dense().resolve_conj()
    values = torch.view_as_real(values) if values.is_complex() else values
    return (values == 0) & values.double().signbit()


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def events(call):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        call()
    return trace.events()


def autocast_hits(call):
    """How many matrix products were cast as they ran. The profiler shows those nested in themselves."""
    return sum(e.name in PRODUCTS and any(c.name == e.name for c in e.cpu_children) for e in events(call))


def conversions(call, shape=None):
    return sum(e.name == "aten::_to_copy" and shape in (None, e.input_shapes[0]) for e in events(call))


def kernel_calls(call):
    """The matrix and attention kernels, with their arguments. Equal calls carry equal bits over to a GPU."""
    innermost = [e for e in events(call) if e.name in KERNELS and all(c.name != e.name for c in e.cpu_children)]
    return collections.Counter(
        repr((e.name, e.input_shapes, getattr(e, "input_dtypes", None), e.concrete_inputs)) for e in innermost
    )


def assert_same_kernels(actual, expected, args, kwargs=None):
    def calls(function):
        torch.manual_seed(0)
        given = copy.deepcopy((args, kwargs or {}))
        return kernel_calls(lambda: function(*given[0], **given[1]))

    assert calls(actual) == calls(expected)


def observed(model, call, args, kwargs=None, steps=2):
    """All that a user can see of a few training steps: outputs, inputs, state and gradients."""
    seen = []
    for step in range(steps):
        torch.manual_seed(step)
        given = copy.deepcopy((args, kwargs or {}))
        result = call(*given[0], **given[1])
        outputs = tensors(result)
        seen += [leaf for leaf in leaves(result) if isinstance(leaf[1], bool | int | float | str | None)]
        live = [out for out in outputs if out.requires_grad]
        seen += [torch.tensor([out.requires_grad for out in outputs]), *(out.detach().clone() for out in outputs)]
        if live:
            torch.autograd.backward(live, [torch.randn(out.shape).to(out) for out in live])
        for value in [*model.parameters(), *model.buffers(), *tensors(given)]:
            has_grad = value.is_leaf and value.grad is not None
            seen += [value.detach().clone(), value.grad.clone() if has_grad else None]
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.9)
    return seen


def transform(model, *args, examples=True, device="cpu", dtype=BF16, kwargs=None, **options):
    given = {"example_inputs": args, "example_kwargs": kwargs} if examples else {}
    return amp_fx.transform(model, device, dtype, **given, **options)


def check(model, *args, kwargs=None, dtype=BF16, explicit=True, kernels=True, **options):
    """Train `model` transformed and a copy under autocast, and compare. Returns the transformed module."""
    reference, spare = copy.deepcopy(model), copy.deepcopy(model)
    mixed = transform(model, *args, dtype=dtype, kwargs=kwargs, **options)
    assert_same(observed(model, mixed, args, kwargs), observed(reference, eager(reference, dtype), args, kwargs))

    def once(call):
        given = copy.deepcopy((args, kwargs or {}))
        return lambda: call(*given[0], **given[1])

    assert conversions(once(eager(spare, dtype))), "the oracle cast nothing"
    if explicit:
        assert autocast_hits(once(mixed)) == 0
    if kernels:  # a capture would show its fake ones
        assert_same_kernels(mixed, eager(reference, dtype), args, kwargs)
    return mixed


def casts(mixed):
    """The cast nodes of a module's graph."""
    return [n for n in mixed.graph.nodes if n.target == "to" or "cast" in getattr(n.target, "__name__", "")]


def run_python(code, *args, cwd=None):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)], capture_output=True, text=True, cwd=cwd
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
