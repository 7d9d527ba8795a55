"""The policy holds for tensor subclasses, in a custom backward, and for the masks of an exported program."""

import pytest
import torch
import torch.nn.functional as F
from oracle import BF16, FP16, Model, assert_same, eager
from torch import nn

import amp_fx


class Quantised(torch.Tensor):
    """A weight that multiplies by its scales itself, before autocast sees it."""

    def __new__(cls, values, scales):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=scales.dtype)

    def __init__(self, values, scales):
        self.numbers, self.scales = values, scales

    def __tensor_flatten__(self):
        return ["numbers", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Quantised(inner["numbers"], inner["scales"])

    def __repr__(self):
        return "Quantised"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].numbers * args[1].scales, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return Quantised(args[0].numbers, args[0].scales.to((kwargs or {}).get("dtype") or args[0].dtype))


@pytest.mark.parametrize(
    "make",
    [
        lambda model, x: amp_fx.transform(model, "cpu"),
        lambda model, x: amp_fx.transform(model, "cpu", example_inputs=x),
        lambda model, x: amp_fx.freeze(amp_fx.transform(model, "cpu", example_inputs=x)),
        lambda model, x: amp_fx.freeze(amp_fx.transform(model, "cpu")),
        lambda model, x: amp_fx.apply(model, "cpu", capture=True, keep_io_types=False),
        lambda model, x: amp_fx.to_graph(amp_fx.transform(model, "cpu", example_inputs=x)),
    ],
)
def test_a_quantised_weight_is_not_cast_before_its_own_function(make):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    model[0].weight = nn.Parameter(Quantised(torch.randint(-99, 99, (8, 8), dtype=torch.int8), torch.rand(8, 1)), False)
    with torch.no_grad():
        expected, ours = eager(model)(x), make(model, x)
        assert_same([ours(x), ours(x)], [expected, expected])


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.t(), x.t() @ gradient


product = Product.apply


@pytest.mark.parametrize("modules", [None, "inner"])
@pytest.mark.parametrize("verb", [amp_fx.transform, amp_fx.apply])
@pytest.mark.parametrize("capture", [True, False])
def test_a_custom_backward_follows_an_override(capture, verb, modules):
    inner = Model(lambda m, x: product(x, m.w), w=nn.Parameter(torch.ones(8, 8)))
    policy = amp_fx.Policy.load("cpu").override("fp32", ops=["matmul"], modules=modules)
    mixed = verb(Model(lambda m, x: m.inner(x), inner=inner), "cpu", FP16, policy=policy, capture=capture)
    mixed(torch.full((4, 8), 1e5)).sum().backward()
    assert_same(inner.w.grad, torch.full((8, 8), 4e5))


def least(scores):
    return torch.finfo(scores.dtype).min


def assigned(scores, keep):
    scores[~keep] = least(scores)
    return scores


MASKINGS = {
    "masked_fill": lambda scores, keep: scores.masked_fill(~keep, least(scores)),
    "in place": lambda scores, keep: scores.masked_fill_(~keep, least(scores)),
    "half": lambda scores, keep: scores.masked_fill(~keep, least(scores) / 2),
    "negated max": lambda scores, keep: scores.masked_fill(~keep, -torch.finfo(scores.dtype).max),
    "where": lambda scores, keep: torch.where(keep, scores, least(scores)),
    "full": lambda scores, keep: torch.where(keep, scores, torch.full([], least(scores), dtype=scores.dtype)),
    "full_like": lambda scores, keep: torch.where(keep, scores, torch.full_like(scores, least(scores))),
    "tensor": lambda scores, keep: torch.where(keep, scores, torch.tensor(least(scores), dtype=scores.dtype)),
    "index": assigned,
    "product": lambda scores, keep: scores * keep + (~keep).type_as(scores) * least(scores),
    "added in place": lambda scores, keep: scores.mul_(keep).add_(
        torch.zeros(keep.shape, dtype=scores.dtype).masked_fill(~keep, least(scores))
    ),
    "clamp": lambda scores, keep: scores.masked_fill(~keep, -torch.inf).clamp(min=least(scores)),
    "maximum": lambda scores, keep: scores.masked_fill(~keep, -torch.inf).maximum(torch.tensor(least(scores))),
}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", MASKINGS)
def test_a_programs_mask_is_that_of_its_module(name, dtype):
    keep = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 1]]).bool()
    model = Model(
        lambda m, x: MASKINGS[name]((q := m.fc(x)) @ q.mT, m.keep).softmax(-1) @ q, fc=nn.Linear(8, 8), keep=keep
    )
    mixed = amp_fx.transform(torch.export.export(model.eval(), (x := torch.randn(3, 8),)), "cpu", dtype)
    expected = eager(model, dtype)(x)
    assert expected.isfinite().all()
    assert_same(mixed(x), expected)
    if dtype == FP16:
        assert_same(amp_fx.to_graph(amp_fx.freeze(mixed))(x), expected)
