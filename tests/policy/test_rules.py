"""CUDA's rules: on CPU tensors, on fake CUDA tensors, and on a GPU where there is one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    BF16,
    FP16,
    FP32,
    FP64,
    Model,
    assert_same,
    casts,
    check,
    dtypes,
    dtypes_on,
    fake_like,
    transform,
    weight,
)
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import amp_fx

LOW = "low"


def with_out(a, b):
    return torch.addmm(a, a, b, out=torch.empty_like(a))


def mm_then_sum(a, b):
    product = torch.mm(a, b)
    return product, product.sum()


ROWS = {
    "mm, then sum": (mm_then_sum, [LOW, FP32]),
    "the author's double": (lambda a, b: (a.double() @ b.double(), (a @ b).double().log()), [FP64, FP64]),
    "the author's float": (lambda a, b: (a @ b).float().relu(), [FP32]),
    "float64 under each rule": (
        lambda a, b: (a.double().sum(), a.double().norm(), a.double().softmax(0), torch.addcmul(a.double(), a @ b, b)),
        [FP64] * 4,
    ),
    "one value used twice": (lambda a, b: torch.mm(a, a), [LOW]),
    "log": (lambda a, b: torch.log(a @ b), [FP32]),
    "addcmul of low and fp32": (lambda a, b: torch.addcmul(a @ b, a @ b, b), [FP32]),
    "addcmul of low": (lambda a, b: torch.addcmul(a @ b, a @ b, b @ a), [LOW]),
    "softmax": (
        lambda a, b: (torch.softmax(a @ b, 0), F.softmax(a @ b, 0, dtype=None), (a @ b).softmax(0)),
        [FP32] * 3,
    ),
    "softmax with None by position": (lambda a, b: torch.softmax(a @ b, 0, None), [FP32]),
    "softmax with a dtype": (lambda a, b: torch.softmax(a @ b, 0, FP64), [FP64]),
    "norm": (lambda a, b: (torch.norm(a @ b), (a @ b).norm(1, dim=0), torch.ops.aten.norm.Scalar(a @ b)), [FP32] * 3),
    "addmm": (lambda a, b: torch.addmm(a, a, b), [LOW]),
    "addmm with out": (with_out, [FP32]),
    "addmm_": (lambda a, b: a.clone().addmm_(a, b), [FP32]),
    "operators": (lambda a, b: ((a @ b) ** 2, 2 ** (a @ b), 1 / (a @ b), (a @ b) * 2), [FP32, FP32, FP32, LOW]),
    "aten targets": (lambda a, b: torch.ops.aten.sum.default(torch.ops.aten.mm(a, b)), [FP32]),
    "rules inside composites": (lambda a, b: (F.normalize(a @ b), F.cross_entropy(a @ b, b.softmax(1))), [FP32, FP32]),
    "Python sees the table's dtypes": (
        lambda a, b: (a.to((a @ b).exp().dtype), a.to((a @ b).prod(0).dtype)),
        [FP32] * 2,
    ),
    "CPU rules are not applied": (
        lambda a, b: (F.max_pool3d((a @ b)[None, None], 1), F.pad((a @ b)[None], (1, 1), "reflect")),
        [LOW] * 2,
    ),
}


def expected(row, dtype):
    return [dtype if each is LOW else each for each in ROWS[row][1]]


def inputs():
    return torch.rand(4, 4), torch.rand(4, 4)


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("row", ROWS)
def test_cuda_rules_on_cpu_tensors(row, dtype, examples):
    function, args = ROWS[row][0], inputs()
    assert dtypes_on("cuda", dtype, function, *args) == expected(row, dtype)
    mixed = transform(function, *args, dtype=dtype, policy="cuda", examples=examples, fullgraph=True)
    result = mixed(*args)
    assert dtypes(result) == expected(row, dtype)
    assert_same(torch.fx.Interpreter(mixed).run(*args), result)


@pytest.mark.parametrize("row", ROWS)
def test_symbolic_graph_gives_what_the_captured_one_gives(row):
    function, args = ROWS[row][0], inputs()
    symbolic = amp_fx.transform(function, "cpu", FP16, policy="cuda")
    assert_same(torch.fx.Interpreter(symbolic).run(*args), transform(function, *args, dtype=FP16, policy="cuda")(*args))


@pytest.mark.parametrize("row", ROWS)
def test_cuda_rules_on_fake_cuda_tensors(row, examples):
    with FakeTensorMode(allow_non_fake_inputs=True):
        args = fake_like(inputs(), "cuda")
        mixed = transform(ROWS[row][0], *args, device="cuda", dtype=FP16, examples=examples, fullgraph=True)
        assert dtypes(mixed(*args)) == expected(row, FP16)


@pytest.mark.cuda
@pytest.mark.parametrize("row", ROWS)
def test_cuda_rules_on_a_gpu(row, examples):
    function, args = ROWS[row][0], [each.cuda() for each in inputs()]
    with torch.autocast("cuda"):
        reference = function(*args)
    assert dtypes(reference) == expected(row, FP16)
    assert_same(transform(function, *args, device="cuda", dtype=FP16, examples=examples)(*args), reference)


def test_cuda_rules_equal_handwritten_casts_forward_and_backward(examples):
    def by_hand(m, x):
        h = F.linear(x.half(), m.fc.weight.half(), m.fc.bias.half())
        h = F.layer_norm(h.float(), (8,))
        return (h.half() @ m.w.half()).softmax(-1, dtype=FP32)

    model = Model(lambda m, x: (F.layer_norm(m.fc(x), (8,)) @ m.w).softmax(-1), fc=nn.Linear(8, 8), w=weight(8, 8))
    reference, x = copy.deepcopy(model), torch.randn(5, 8)
    results = transform(model, x, dtype=FP16, policy="cuda", examples=examples)(x), by_hand(reference, x)
    for result in results:
        result[:, 0].sum().backward()
    assert_same(*results)
    assert_same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_cpu_table_leaves_softmax_low_and_promotes_cat_visibly():
    a, b = torch.randn(2, 2), torch.randn(2, 2).bfloat16()
    assert transform(lambda b: b.softmax(0), b)(b).dtype == BF16
    mixed = transform(lambda a, b: torch.cat([a, b]), a, b)
    assert [node.args[1] for node in casts(mixed)] == [FP32]
    assert_same(mixed(a, b), torch.cat([a, b.float()]))


def test_promoting_another_low_dtype_is_an_error_as_in_eager():
    a = torch.randn(2).half()
    with pytest.raises(RuntimeError), torch.autocast("cpu"):
        torch.cat([a, a])
    with pytest.raises(amp_fx.AmpFxError, match="cannot be promoted"):
        transform(lambda a: torch.cat([a, a]), a)


def test_binary_cross_entropy_is_banned_on_cuda_unless_disabled(examples):
    def loss(p, y):
        return F.binary_cross_entropy(p, y)

    def careful(p, y):
        with torch.autocast("cpu", enabled=False):
            return loss(p, y)

    args = inputs()
    with pytest.raises(
        amp_fx.AmpFxError, match=rf"(?s)with_logits.*test_rules.py\", line {loss.__code__.co_firstlineno + 1}"
    ):
        transform(loss, *args, policy="cuda", examples=examples)(*args)
    assert_same(transform(careful, *args, policy="cuda", examples=examples)(*args), loss(*args))
    assert_same(transform(loss, *args, examples=examples)(*args), loss(*args))


def test_parameters_directly_and_through_submodules(examples):
    model = Model(lambda m, x: (m.fc(x), x @ m.w), fc=nn.Linear(8, 8), w=weight(8, 8))
    x = torch.randn(3, 8, requires_grad=True)
    assert dtypes(check(model, x, examples=examples)(x)) == [BF16, BF16]


@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN, nn.LSTM])
def test_recurrent_layers(layer):
    model, x = layer(4, 4, 2, batch_first=True), torch.randn(2, 3, 4)
    try:
        with torch.autocast("cpu"):
            model(x)
    except RuntimeError:
        pytest.skip("eager autocast cannot run this layer on this CPU")
    mixed = check(model, x)
    for length in (5, 6):
        with torch.autocast("cpu"):
            reference = model(x := torch.randn(2, length, 4))
        assert_same(amp_fx.transform(model, "cpu")(x), reference)
        assert_same(mixed(x), reference)


@torch.library.custom_op("amp_fx_tests::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


product.register_fake(lambda x, w: x.new_empty(x.shape[0], w.shape[1]))


@pytest.mark.parametrize(
    "hidden",
    [
        lambda m, x: product(x, m.w),
        lambda m, x: torch.linalg.pinv(x @ m.w.float() * torch.ones(8)),
        lambda m, x: F.bilinear(x, x, m.w[None]),
    ],
    ids=["custom operator", "pinv", "bilinear"],
)
def test_kernels_that_meet_autocast_unseen_give_python_their_real_dtype(hidden, examples):
    def forward(m, x):
        result = hidden(m, x)
        return result, x.to(result.dtype), x @ m.w

    check(Model(forward, w=torch.randn(8, 8)), torch.randn(8, 8), examples=examples, explicit=False)


def test_an_override_makes_a_custom_operator_explicit():
    x, policy = torch.randn(4, 4), amp_fx.Policy.load("cpu").override("lower", ops=[product])
    mixed = transform(lambda x: product(x, x), x, policy=policy, fullgraph=True)
    assert_same(mixed(x), x.bfloat16() @ x.bfloat16())


def test_a_registered_kernel_that_casts_its_result_back():
    from torchvision.ops import roi_align

    boxes = torch.tensor([[0.0, 0, 0, 3, 3]])
    model = Model(lambda m, x: roi_align(m.conv(x), m.boxes, 2), conv=nn.Conv2d(2, 2, 1), boxes=boxes)
    check(model, torch.randn(1, 2, 5, 5), fullgraph=True)


@pytest.mark.parametrize("cast_inputs", [None, FP32])
def test_custom_fwd_and_a_second_derivative(cast_inputs):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g @ x.t() + x.t() @ g

    model, x = (Model(lambda m, x: Square.apply(m.fc(x)), fc=nn.Linear(4, 4)), torch.randn(4, 4, requires_grad=True))
    mixed = check(model, x)

    def second(call):
        (first,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    if cast_inputs is None:  # otherwise backward sees a copy of x, and eager has no second derivative
        assert_same(second(mixed), second(torch.autocast("cpu")(model)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_strided_batch_takes_the_kernel_that_eager_takes(mode):
    from oracle import events

    model = Model(lambda m, x: m.fc(x.transpose(0, 1)), fc=nn.Linear(64, 64, bias=False)).eval()
    x = torch.randn(3, 5, 64)
    with mode():
        mixed = transform(model, x)
        calls = [torch.autocast("cpu")(model), mixed, amp_fx.freeze(mixed)]
        kernels = [
            {e.name for e in events(lambda call=call: call(x))} & {"aten::mm", "aten::bmm"}
            for call in calls
            for _ in "12"
        ]
    assert kernels[1] == kernels[3] == kernels[5] != set()
