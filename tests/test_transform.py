"""What `transform` accepts and returns, and what it leaves alone."""

import collections
import copy
import dataclasses
import gc
import inspect
import random
import threading
import weakref

import pytest
import torch
import torchvision
from oracle import (
    BF16,
    FP16,
    FP32,
    FP64,
    Model,
    assert_same,
    autocast_hits,
    casts,
    dtypes,
    eager,
    mlp,
    run_python,
    transform,
)
from torch import fx, nn
from toy_models import bert

import amp_fx


def test_a_resnet_for_cuda_shows_its_casts_without_a_gpu(capsys):
    model = torchvision.models.resnet18().eval()
    mixed = amp_fx.transform(model, device="cuda", dtype=torch.float16)
    assert isinstance(mixed, fx.GraphModule)
    assert mixed.code.count("torch.float16, 'cuda'") == 20 * 2 + 3
    mixed.graph.print_tabular()
    assert "torch.float16" in capsys.readouterr().out
    assert "opaque" not in mixed.code and "torch.float16" in mixed.print_readable(print_output=False)
    x = torch.randn(1, 3, 32, 32)
    assert_same(fx.Interpreter(mixed).run(x), model(x))  # these tensors are not on the GPU


def test_the_graph_stands_alone_with_keywords_containers_and_output_classes():
    model, inputs = bert()
    mixed = transform(model.eval(), kwargs=inputs)
    mixed.graph.lint()
    names = [node.target for node in mixed.graph.find_nodes(op="placeholder")]
    assert names == list(inspect.signature(model.forward).parameters)[: len(names)] and set(inputs) <= set(names)
    result, reference = fx.GraphModule(mixed, mixed.graph)(**inputs), eager(model)(**inputs)
    assert type(result) is type(reference) is type(mixed(**inputs))
    assert_same(result, reference)


def test_nested_containers(examples):
    Pair = collections.namedtuple("Pair", "left right")

    def function(batch, scale=2):
        return {"out": [batch["pair"].left @ batch["more"][0] * scale, None], "same": batch["pair"].right}

    batch = {"pair": Pair(torch.randn(2, 2), torch.randn(2)), "more": [torch.randn(2, 2)]}
    mixed = transform(function, batch, examples=examples)
    assert_same(mixed(batch), eager(function)(batch))
    assert_same(fx.Interpreter(mixed).run(batch), eager(function)(batch))


@pytest.mark.parametrize("kind", ["graph module", "exported program", "method", "built-in", "compiled"])
def test_other_kinds_of_model(kind, examples):
    model, x = mlp(), torch.randn(8, 8)
    given, reference, args = {
        "graph module": lambda: (fx.symbolic_trace(model), model, (x,)),
        "exported program": lambda: (torch.export.export(model, (x,)), model, (x,)),
        "method": lambda: (model.forward, model, (x,)),
        "built-in": lambda: (torch.mm, torch.mm, (x, x)),
        "compiled": lambda: (torch.compile(model, backend="eager"), model, (x,)),
    }[kind]()
    mixed = transform(given, *args, examples=examples, fullgraph=True).eval()
    assert_same(mixed(*args), eager(reference)(*args))
    assert casts(mixed) and autocast_hits(lambda: mixed(*args)) == 0


def test_an_exported_program_keeps_its_shape_checks():
    mixed = amp_fx.transform(torch.export.export(Model(lambda m, x: x @ x.t() / len(x)), (torch.randn(3, 8),)), "cpu")
    with pytest.raises((AssertionError, RuntimeError), match="size|shape"):
        mixed(torch.randn(5, 8))


def test_sizes_become_dynamic_after_they_change():
    model = Model(lambda m, x: torch.einsum("bsi,io->bso", m.fc(x), m.fc.weight).flatten(0, 1), fc=nn.Linear(8, 8))
    mixed = transform(model, torch.randn(2, 3, 8))
    for batch, length in [(2, 3), (3, 4), (5, 6), (7, 2), (1, 1), (4, 9)]:
        assert_same(mixed(x := torch.randn(batch, length, 8)), eager(model)(x))
    assert len(mixed._amp_fx.graphs) == 3


def stateful(m, x):
    m.calls.append(1)
    m.steps += 1
    m.total = m.total + x.sum()
    x.mul_(2)
    h = m.norm(torch.dropout(m.fc(x), 0.5, True)) * random.random()
    return h if not m.branch or h.sum() > 0 else -h


@pytest.mark.parametrize("branch", [False, True])
def test_transform_and_its_graph_change_nothing(branch, examples):
    parts = dict(fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), total=torch.zeros(()))
    model, x = Model(stateful, calls=[], steps=0, branch=branch, **parts), torch.randn(3, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    attributes, python_state = set(vars(model)), random.getstate()
    mixed = transform(model, x, examples=examples)
    assert hasattr(mixed, "graph") == examples
    assert_same((model.state_dict(), x, torch.get_rng_state()), before)
    assert (model.calls, model.steps, set(vars(model)), random.getstate()) == ([], 0, attributes, python_state)


def test_the_result_shares_the_model():
    model = Model(lambda m, x: m.fc(x), fc=nn.Linear(4, 4), count=torch.zeros(1), config={"a": 1})
    mixed = amp_fx.transform(model, "cpu")
    assert list(mixed.state_dict()) == list(model.state_dict())
    assert mixed.fc is model.fc and mixed.config is model.config
    assert inspect.signature(mixed.forward) == inspect.signature(model.forward)
    assert mixed.eval() is mixed and not model.training and not mixed.training
    assert model.train() and mixed.training
    assert mixed.double() is mixed and model.count.dtype == FP64
    mixed.config = 2
    assert model.config == 2
    with pytest.raises(AttributeError, match="nothing"):
        _ = mixed.nothing


def test_a_container_is_indexed_like_the_model():
    model = mlp()
    mixed = amp_fx.transform(model, "cpu")
    assert mixed[0] is model[0] and len(mixed) == 3 and list(mixed) == list(model)
    mixed[1] = nn.Tanh()
    assert isinstance(model[1], nn.Tanh)
    assert not hasattr(amp_fx.transform(model[0], "cpu"), "__len__")


def test_cleaning_up_after_a_pass_leaves_the_model_whole():
    model = mlp()
    transform(model, torch.randn(3, 8)).delete_all_unused_submodules()
    assert len(model) == 3


@pytest.mark.jit
def test_scripting_points_to_export():
    with pytest.raises(amp_fx.AmpFxError, match="torchscript"):
        torch.jit.script(amp_fx.transform(mlp(), "cpu"))


def test_hooks_on_the_result_follow_it(tmp_path):
    model, x = mlp().eval(), torch.randn(3, 8)
    mixed = transform(model, x)
    mixed.register_forward_hook(lambda module, args, out: -out)
    exported = torch.export.load(amp_fx.export(mixed, tmp_path / "model.pt2")).module()
    for derived in (amp_fx.freeze(mixed), amp_fx.transform(mixed, "cpu"), copy.copy(mixed), exported):
        assert_same(derived(x), -eager(model)(x))
    assert not amp_fx.compare(model, mixed, [x]).bit_equal


def test_a_model_may_hold_what_cannot_be_copied(tmp_path):
    with (tmp_path / "log").open("w") as log:
        held = {
            "lock": threading.Lock(),
            "log": log,
            "library": random,
            "history": [torch.ones(1).requires_grad_() * 2],
        }
        model, x = Model(lambda m, x: m.fc(x), fc=nn.Linear(8, 8), held=held).eval(), torch.randn(3, 8)
        held["owner"] = model
        mixed = amp_fx.transform(model, "cpu")
        assert casts(mixed) and amp_fx.compare(model, mixed, [x]).bit_equal
        frozen = amp_fx.freeze(mixed)
    assert_same(frozen(x), eager(model)(x))
    assert frozen.held["lock"] is held["lock"] and frozen.held["history"] is not held["history"]
    assert model.fc.weight.dtype == FP32


def test_a_module_that_refuses_to_be_copied_is_named():
    class Sharded(nn.Linear):
        def __deepcopy__(self, memo):
            raise AssertionError("no copies")

    with pytest.raises(amp_fx.AmpFxError, match="Sharded cannot be copied"):
        amp_fx.freeze(amp_fx.transform(nn.Sequential(Sharded(8, 8)).eval(), "cpu"))


def test_the_graph_of_a_model_that_needs_inputs_says_what_to_do():
    model, inputs = bert()
    mixed = amp_fx.transform(nn.Sequential(model), "cpu")
    for name in ("graph", "code"):
        with pytest.raises(amp_fx.AmpFxError, match="Call the module once, or give transform example_inputs"):
            getattr(mixed, name)
    assert "BertForMaskedLM" in str(mixed)
    mixed(inputs["input_ids"])
    assert "torch.bfloat16" in mixed.code


def test_keep_io_types_gives_the_dtypes_of_the_fp32_model(examples):
    def forward(m, x):
        h = m.fc(x)
        return {"wide": h, "narrow": h.half(), "double": h.double(), "index": h.argmax()}

    model, x = Model(forward, fc=nn.Linear(4, 4)), torch.randn(2, 4)
    mixed = transform(model, x, keep_io_types=True, examples=examples)
    result = mixed(x)
    assert dtypes(result) == dtypes(model(x)) == [FP32, FP16, FP64, torch.int64]
    assert_same(result["wide"], eager(model)(x)["wide"].float())
    assert_same(fx.Interpreter(mixed).run(x), result)
    result["wide"].sum().backward()
    assert model.fc.weight.grad.dtype == FP32


@pytest.mark.parametrize("options", [{}, {"capture": False}], ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("prepare", [lambda mixed: mixed, amp_fx.freeze], ids=["mixed", "frozen"])
def test_keep_io_types_leaves_the_authors_own_16_bit_outputs(options, dtype, prepare):
    model = Model(lambda m, x: (m.fc(x), x.half(), m.fc(x).float()), fc=nn.Linear(8, 8)).to(dtype).eval()
    x = torch.randn(2, 8, dtype=dtype)
    mixed = prepare(amp_fx.transform(model, "cpu", keep_io_types=True, **options))
    for _ in range(3):
        assert [each.dtype for each in mixed(x)] == [dtype, FP16, FP32]


def test_keep_io_types_follows_flags_and_weights():
    class Net(nn.Sequential):
        def forward(self, x, low):
            return super().forward(x).to(BF16 if low else self[1].weight.dtype)

    model, ids = Net(nn.Embedding(4, 8), nn.Linear(8, 8)), torch.tensor([1, 2])
    mixed = amp_fx.transform(model, "cpu", keep_io_types=True)
    for dtype in (BF16, FP32, FP16):
        model.to(dtype)
        assert [mixed(ids, low).dtype for low in (True, False, True)] == [BF16, dtype, BF16]


@pytest.mark.parametrize("enabled", [True, False, None])
@pytest.mark.parametrize("capture", [True, False])
def test_keep_io_types_with_a_module_that_the_policy_lowers(enabled, capture):
    policy = amp_fx.Policy.load("cpu").override("lower", modules="2")
    mixed = amp_fx.transform(mlp(), "cpu", policy=policy, enabled=enabled, capture=capture, keep_io_types=True)
    assert mixed(torch.randn(2, 8)).dtype == FP32


@pytest.mark.parametrize("stance", ["eager_on_recompile", "fail_on_recompile"])
@pytest.mark.parametrize("options", [{}, {"capture": False}], ids=str)
def test_keep_io_types_captures_nothing_after_the_example(stance, options):
    x = torch.randn(2, 8, dtype=BF16)
    mixed = transform(mlp().bfloat16(), x, keep_io_types=True, **options)
    with torch.compiler.set_stance(stance):
        assert mixed(x).dtype == BF16


def test_keep_io_types_in_a_file_whose_output_the_author_has_narrowed(tmp_path):
    model, x = Model(lambda m, x: (m.fc(x), m.fc(x).bfloat16()), fc=nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    path = amp_fx.export(transform(model, x, keep_io_types=True), tmp_path / "model.pt2")
    assert [each.dtype for each in torch.export.load(path).module()(x)] == [FP32, BF16]


def test_keep_io_types_reaches_into_dataclasses():
    Result = dataclasses.make_dataclass("Result", ["scores"], frozen=True)
    x = torch.randn(2, 2)
    assert transform(lambda x: [Result(x @ x)], x, keep_io_types=True)(x)[0].scores.dtype == FP32


def test_examples_are_not_run_even_where_dynamo_is_off():
    model = nn.BatchNorm1d(4)
    with torch.compiler.set_stance("force_eager"):
        transform(model, torch.randn(3, 4))
    assert model.num_batches_tracked == 0


def test_lazy_modules_are_initialised_by_the_first_call_only():
    model, x = nn.Sequential(nn.LazyLinear(4)), torch.randn(2, 3)
    mixed = transform(model, x)
    assert model[0].has_uninitialized_params()
    assert_same(mixed(x), eager(model)(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(model=3), "model must be"),
        (dict(model=nn.Linear), "model must be.*not an instance"),
        (dict(device="gpu"), "device='gpu' is not a device name. Did you mean 'cuda'"),
        (dict(device=0), "device must be"),
        (dict(dtype=torch.int8), "dtype must be a floating"),
        (dict(dtype="float16"), "dtype must be"),
        (dict(example_inputs=(1, 2, 3)), "example_inputs do not fit"),
        (dict(example_inputs={"x": 1}), "example_inputs must be.*example_kwargs"),
        (dict(example_inputs=torch.zeros(2, 5)), "fails on example_inputs.*shapes"),
        (dict(example_kwargs={"y": 1}), "example_kwargs do not fit"),
        (dict(example_kwargs=[1]), "example_kwargs must be"),
        (dict(policy="cdua"), "policy='cdua'.*Did you mean 'cuda'"),
        (dict(policy=1), "policy must be"),
        (dict(enabled="yes"), "enabled must be"),
    ],
)
def test_bad_input_names_the_argument(arguments, message):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message) as caught:
        amp_fx.transform(**{"model": model, "device": "cpu"} | arguments)
    assert isinstance(caught.value, amp_fx.AmpFxError)
    assert_same(model.state_dict(), before)


def test_a_model_is_freed_with_its_transformed_modules():
    model, x = mlp().eval(), torch.randn(2, 8)
    mixed = transform(model, x)
    frozen = amp_fx.freeze(mixed)
    assert mixed(x).dtype == frozen(x).dtype == BF16
    alive = [weakref.ref(each) for each in (model, model[0].weight, frozen.get_parameter("0.weight"))]
    del model, mixed, frozen
    gc.collect()
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_importing_does_not_load_dynamo():
    assert run_python("import sys, amp_fx; print('torch._dynamo' in sys.modules)").strip() == "False"
