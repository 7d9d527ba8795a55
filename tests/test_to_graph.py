"""`to_graph`, and `mixed.graph` when it is taken out."""

import collections
import copy
import importlib
import io
import math
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import BF16, FP16, FP32, Model, assert_same, eager, events, mlp, observed, run_python, transform, weight
from torch import fx, nn
from torch.nn.utils import parametrize

import amp_fx

aten = torch.ops.aten
REFUSALS = (AssertionError, RuntimeError)


def pooled():
    return Model(lambda m, x: m.down(m.up(x).relu()).sum(1) / x.shape[1], up=nn.Linear(8, 16), down=nn.Linear(16, 4))


def graph_of(model, *args, frozen=False, **options):
    mixed = transform(model, *(args or [torch.randn(2, 5, 8)]))
    return amp_fx.to_graph(amp_fx.freeze(mixed) if frozen else mixed, **options)


def reloaded(graph, _):
    torch.save(graph, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def from_folder(graph, folder):
    graph.to_folder(folder / "written")
    sys.modules.pop("written", None), sys.modules.pop("written.module", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("written").FxModule()


TOOLS = {
    "as it is": lambda graph, _: graph,
    "deepcopy": lambda graph, _: copy.deepcopy(graph),
    "torch.save": reloaded,
    "to_folder": from_folder,
    "Interpreter": lambda graph, _: fx.Interpreter(graph).run,
    "Transformer": lambda graph, _: fx.Transformer(graph).transform(),
    "torch.compile": lambda graph, _: torch.compile(lambda *args: graph(*args), backend="eager", fullgraph=True),
}


def gated_under_no_grad(m, x):
    with torch.no_grad():
        gate = m.fc(x).sigmoid()
    return m.fc(x) * gate


def counts_calls(m, x):
    m.calls.add_(1)
    return m.fc(x) * m.calls


def noisy(m, x):
    return m.fc(x + torch.randn(8))


def floored(m, x):
    return m.fc(x)[:, : math.floor(x.shape[1] / 2) + 1]


def sliced(m, x):
    h = m.fc(x + m.table[:, : x.shape[1]] + m.row.expand(x.shape[1], 8))
    return h[:, 1:, ::2].reshape(x.shape[0], -1), h[..., -3:-1].permute(2, 0, 1), h[:, 2:]


def numbers_first(m, x):
    h = m.fc(x)
    operators = (torch.add, torch.sub, torch.mul, torch.div)
    return [op(number, h) for op in operators for number in (x.shape[1], math.inf, 2)]


def integer_parameter():
    order = nn.Parameter(torch.tensor([2, 0, 1]), requires_grad=False)
    return Model(lambda m, x: (x @ m.w)[..., m.order], w=weight(8, 4), order=order)


MODELS = {
    "pooled": pooled,
    "no_grad": lambda: Model(gated_under_no_grad, fc=nn.Linear(8, 8)),
    "buffer update": lambda: Model(counts_calls, fc=nn.Linear(8, 8), calls=torch.zeros(())),
    "random factory": lambda: Model(noisy, fc=nn.Linear(8, 8)),
    "slices and sizes": lambda: Model(sliced, fc=nn.Linear(8, 8), table=torch.randn(1, 20, 8), row=torch.randn(8)),
    "rounded size": lambda: Model(floored, fc=nn.Linear(8, 8)),
    "numbers first": lambda: Model(numbers_first, fc=nn.Linear(8, 8)),
    "integer parameter": integer_parameter,
    "keyword names": lambda: nn.Sequential(
        collections.OrderedDict({"in": nn.Linear(8, 8), "graph": nn.GELU(), "a b": nn.Linear(8, 2)})
    ),
    "attention": lambda: Model(lambda m, x: m.mha(x, x, x)[0], mha=nn.MultiheadAttention(8, 2, batch_first=True)),
}


@pytest.mark.parametrize("frozen", [False, True], ids=["mixed", "frozen"])
@pytest.mark.parametrize("name", MODELS)
def test_other_tools_take_it_at_other_sizes(name, frozen, tmp_path):
    def results(call):
        torch.manual_seed(1)
        with torch.no_grad():
            return [call(torch.randn(3, length, 8)) for length in (7, 12)]

    torch.compiler.reset()
    model = MODELS[name]().eval()
    expected, graph = results(eager(copy.deepcopy(model))), graph_of(model, frozen=frozen)
    assert not any(each.__module__.startswith("amp_fx") for each in type(graph).__mro__)
    for tool in reversed(TOOLS):  # the graph itself comes last, since a call may change its buffers
        given = graph if tool == "as it is" else copy.deepcopy(graph)
        assert_same({tool: results(TOOLS[tool](given, tmp_path))}, {tool: expected})


def test_a_pattern_can_be_replaced():
    def expected(m, x):
        return m.down(m.up(x).tanh()).sum(1) / x.shape[1]

    graph, x = graph_of(model := pooled()), torch.randn(3, 7, 8)
    assert len(fx.replace_pattern(graph, lambda h: aten.relu.default(h), lambda h: aten.tanh.default(h))) == 1
    model.body = expected
    assert_same(graph(x), eager(model)(x))


def first_call_of(graph, target):
    return graph.graph.find_nodes(op="call_function", target=target)[0]


@pytest.mark.parametrize("tool", ["as it is", "deepcopy"])
def test_its_nodes_are_aten_and_its_code_calls_bindings(tool):
    graph = TOOLS[tool](graph_of(MODELS["slices and sizes"]()), None)
    assert first_call_of(graph, aten.linear.default) and first_call_of(graph, aten.slice.Tensor)
    for spelling in ("torch.nn.functional.linear(", ".bfloat16()", "[:, :, -3:-1]", ".permute(2, 0, 1)"):
        assert spelling in graph.code


@pytest.mark.parametrize("tool", ["as it is", "deepcopy", "Transformer"])
@pytest.mark.parametrize("first", ["size", "tensor", math.inf, 2j], ids=str)
def test_code_follows_an_edit_of_the_nodes(first, tool):
    graph, x = TOOLS[tool](graph_of(pooled()), None), torch.randn(3, 7, 8)
    division = first_call_of(graph, aten.div.Tensor)
    total, size = division.args
    with graph.graph.inserting_before(division):  # these nodes have no values
        total = graph.graph.call_function(aten.to.dtype, (total, FP32))
        nodes = {"size": graph.graph.call_function(abs, (size,)), "tensor": total}
    division.target, division.args = aten.mul.Tensor, (nodes.get(first, first), total)
    graph.recompile()
    assert ("torch.ops.aten.mul" in graph.code) == (first != "tensor")
    torch.testing.assert_close(graph(x), fx.Interpreter(graph).run(x), rtol=0, atol=0, equal_nan=True)


def test_a_cast_that_is_edited_into_a_copy_copies():
    graph, x = graph_of(nn.Linear(8, 8)), torch.randn(3, 7, 8)
    casts = graph.graph.find_nodes(op="call_function", target=aten._to_copy.default)
    (cast,) = [node for node in casts if node.args[0].op == "placeholder"]
    cast.kwargs = {"dtype": FP32}
    graph.graph.output_node().args = (cast,)
    graph.graph.erase_node(first_call_of(graph, aten.linear.default))
    graph.recompile()
    assert torch.equal(graph(x), x) and graph(x).data_ptr() != x.data_ptr()


def test_a_hook_on_its_code_runs_beside_the_bindings():
    graph = graph_of(pooled())
    graph.graph.on_generate_code(lambda _: lambda body: ["hooked = True\n", *body])
    graph.recompile()
    assert "hooked = True" in graph.code and "torch.nn.functional.linear(" in graph.code


def test_it_runs_where_amp_fx_and_transformers_are_missing(tmp_path):
    config = hf.BertConfig(vocab_size=99, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    model, ids = hf.BertModel(config).eval(), torch.randint(3, 90, (3, 11))
    with torch.no_grad():
        expected = eager(model)(ids).last_hidden_state
    torch.save((graph_of(model, ids[:2, :5].clone(), frozen=True), ids, expected), tmp_path / "graph.pt")
    code = """
        import sys, torch
        sys.modules["amp_fx"] = sys.modules["transformers"] = None
        graph, ids, expected = torch.load(sys.argv[1], weights_only=False)
        print(torch.equal(graph(ids)["last_hidden_state"], expected))
    """
    assert run_python(code, tmp_path / "graph.pt") == "True\n"


def test_a_call_does_not_go_through_dynamo():
    graph = graph_of(pooled())
    assert not [each.name for each in events(lambda: graph(torch.randn(3, 4, 8))) if "Dynamo" in each.name]


# Training


def clamps_its_weight(m, x):
    with torch.no_grad():
        m.fc.weight.clamp_(-0.2, 0.2)
    return m.fc(x)


TRAINED = {
    "pooled": pooled,
    "no_grad": MODELS["no_grad"],
    "write under no_grad": lambda: Model(clamps_its_weight, fc=nn.Linear(8, 8)),
    "weight with three uses": lambda: Model(lambda m, x: m.fc(m.fc(m.fc(x))), fc=nn.Linear(8, 8)),
    "input with three uses": lambda: Model(lambda m, x: x @ m.a + x @ m.b + x @ m.a.T, a=weight(8, 8), b=weight(8, 8)),
    "dropout and batch norm": lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(5)),
    "attention": MODELS["attention"],
}


@pytest.mark.parametrize("is_leaf", [True, False], ids=["leaf", "computed"])
@pytest.mark.parametrize("name", TRAINED)
def test_it_trains_the_models_own_parameters(name, is_leaf):
    def fed(call):
        return call if is_leaf else lambda x: call(x * 2)

    model, args = TRAINED[name](), (torch.randn(3, 5, 8, requires_grad=True),)
    reference = copy.deepcopy(model)
    assert_same(observed(model, fed(graph_of(model)), args), observed(reference, fed(eager(reference)), args))


@pytest.mark.parametrize("tool", ["as it is", "torch.save"])
def test_it_reads_its_weights_at_each_call_wherever_they_are_kept(tool):
    model, x = pooled(), torch.randn(3, 5, 8)
    graph = TOOLS[tool](graph_of(copy.deepcopy(model)), None)
    for each in (model, graph):
        each.up.weight = nn.Parameter(each.up.weight.detach() * 2)
        parametrize.register_parametrization(each.down, "weight", nn.Tanh())
    assert_same(graph(x), eager(model)(x))


def test_a_function_trains_the_model_that_it_closes_over():
    def thrice(x):
        return model(model(model(x)))

    model, x = nn.Linear(8, 8), torch.randn(3, 5, 8)
    weights, graph = list(model.parameters()), graph_of(thrice)
    assert_same(torch.autograd.grad(graph(x).sum(), weights), torch.autograd.grad(eager(thrice)(x).sum(), weights))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def with_tensor_hook(m, x):
    h = m.fc(x)
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * 2)
    return h


def with_module_hook():
    model = Model(lambda m, x: m.fc(x), fc=nn.Linear(8, 8))
    model.fc.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 2,))
    return model


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Model(lambda m, x: Reversal.apply(m.fc(x)), fc=nn.Linear(8, 8)), "custom backward of Reversal"),
        (lambda: Model(with_tensor_hook, fc=nn.Linear(8, 8)), "a gradient hook"),
        (with_module_hook, "a backward hook"),
    ],
)
def test_gradients_that_would_differ_are_refused(make, named, tmp_path):
    graph, x = graph_of(model := make()), torch.randn(3, 4, 8)
    for each in (graph, reloaded(graph, tmp_path)):
        with pytest.raises(REFUSALS, match=named):
            each(x)
        with torch.no_grad():
            assert_same(each(x), eager(model)(x))


def test_a_frozen_graph_has_narrow_weights_and_no_gradients():
    graph = graph_of(pooled().eval(), frozen=True)
    assert {each.dtype for each in graph.parameters()} == {BF16}
    assert not graph(torch.randn(3, 4, 8)).requires_grad
    with pytest.raises(REFUSALS, match="frozen"):
        graph(torch.randn(3, 4, 8, requires_grad=True))


# Checks


def test_inputs_and_modes_that_it_does_not_hold_for_raise():
    graph, fixed = graph_of(pooled()), graph_of(pooled(), dynamic_shapes={})
    for wrong, message in [(torch.randn(2, 5, 8).half(), "dtype"), (torch.randn(5, 8), "3 dimensions")]:
        with pytest.raises(REFUSALS, match=f"x must have .*{message}"):
            graph(wrong)
    with pytest.raises(REFUSALS, match="x must have size 5 in dimension 1"):
        fixed(torch.randn(2, 6, 8))
    with torch.autocast("cpu", FP16), pytest.raises(REFUSALS, match="autocast would change"):
        graph(torch.randn(2, 5, 8))
    with pytest.raises(REFUSALS, match="training mode"):
        graph_of(nn.Sequential(nn.Linear(8, 8), nn.Dropout())).eval()(torch.randn(2, 5, 8))


def test_containers_and_plain_arguments_are_checked():
    def function(parts, *, scale, bias=None):
        return sum(parts["all"]) @ parts["w"] * scale

    parts = {"all": [torch.randn(3, 4), torch.randn(3, 4)], "w": torch.randn(4, 4)}
    graph = amp_fx.to_graph(transform(function, parts, kwargs={"scale": 2}))
    assert_same(graph(parts, scale=2), eager(function)(parts, scale=2))
    with pytest.raises(REFUSALS, match="scale must be 2"):
        graph(parts, scale=3)
    with pytest.raises(REFUSALS, match="must have 2 items"):
        graph(parts | {"all": parts["all"] * 2}, scale=2)


def test_a_size_of_one_is_right_or_raises():
    model, x = pooled(), torch.randn(1, 1, 8)
    assert_same(graph_of(model)(x), eager(model)(x))
    special = Model(lambda m, x: m.fc(x) if x.size(1) > 1 else -m.fc(x), fc=nn.Linear(8, 8))
    with pytest.raises(REFUSALS, match="at least 2 in dimension 1"):
        graph_of(special)(x)


def test_a_break_and_an_opaque_node_are_named():
    with pytest.raises(amp_fx.AmpFxError, match=r"(?s)graph break.*test_to_graph.py"):
        graph_of(Model(lambda m, x: m.fc(x) if x.sum() > 0 else x, fc=nn.Linear(8, 8)))
    with pytest.raises(amp_fx.AmpFxError, match="linalg_pinv is opaque"):
        graph_of(Model(lambda m, x: torch.linalg.pinv(m.fc(x).float()), fc=nn.Linear(8, 8)))


# Metadata


def test_each_node_has_its_value_module_and_line():
    nodes = list(graph_of(pooled()).graph.nodes)
    assert all({"val", "nn_module_stack", "stack_trace"} <= node.meta.keys() for node in nodes)
    products = [node for node in nodes if node.target is aten.linear.default]
    rows = [node.meta["amp_fx"] for node in products]
    assert [(row.module, row.rule, row.dtypes_out) for row in rows] == [
        (name, "lower", ("bfloat16",)) for name in ("up", "down")
    ]
    assert [list(node.meta["nn_module_stack"].values())[-1][0] for node in products] == ["up", "down"]
    assert all(node.meta["val"].dtype == BF16 and __file__ in node.meta["stack_trace"] for node in products)


def test_the_meta_of_earlier_passes_is_kept():
    traced = fx.symbolic_trace(pooled())
    for node in traced.graph.nodes:
        node.meta["mine"] = node.name
    kept = {node.target: node.meta.get("mine") for node in graph_of(traced).graph.nodes}
    assert (kept["x"], kept[aten.relu.default], kept[aten.linear.default]) == ("x", "relu", "down")


def test_an_edit_is_in_the_graph():
    mixed, x = transform(mlp(), torch.randn(2, 5, 8)), torch.randn(2, 5, 8)
    next(node for node in mixed.graph.nodes if "gelu" in str(node.target)).kwargs = {"approximate": "tanh"}
    mixed.recompile()
    graph = amp_fx.to_graph(mixed)
    assert "tanh" in graph.code
    assert_same(graph(x), mixed(x))


# mixed.graph


def test_the_modules_own_graph_is_right_or_raises_when_taken_out():
    model, x = pooled(), torch.randn(2, 5, 8)
    mixed = transform(model, x)
    taken = fx.GraphModule(mixed, copy.deepcopy(mixed.graph))
    assert_same(taken(x), eager(model)(x))
    for wrong in (torch.randn(2, 20, 8), x.double()):
        with pytest.raises(AssertionError, match=r"holds for x: float32\[2, 5, 8\]. It got"):
            taken(wrong)


def test_the_modules_own_graph_checks_sizes_that_vary_and_arguments_that_were_one_tensor():
    layer, x = nn.Linear(8, 8), torch.randn(6, 8)
    mixed = transform(lambda a, b: layer(a) + b if len(a) % 2 == 0 else a, x, x, dynamic=True)
    assert sum("amp_check" in line for line in mixed.code.splitlines()) == 1
    for taken in (fx.GraphModule(mixed, mixed.graph), fx.symbolic_trace(fx.GraphModule(mixed, mixed.graph))):
        assert_same(taken(*[x[:4]] * 2), mixed(*[x[:4]] * 2))
        for wrong in ([x[:3]] * 2, [x[:0]] * 2, [x, x + 1]):
            with pytest.raises(AssertionError, match="This graph holds for"):
                taken(*wrong)


def test_code_reads_well(examples):
    mixed = transform(nn.Sequential(nn.Linear(8, 4)), x := torch.randn(2, 8), examples=examples)
    for code in (mixed.code, amp_fx.to_graph(mixed, example_inputs=x).code):
        assert "_0_weight_bf16 = " in code and "amp_fx_" not in code
        assert sum("amp_check" in line for line in code.splitlines()) <= 1


def test_a_frozen_module_prints_and_writes_itself(tmp_path):
    def forward(m, x):
        return F.linear(x, m.fc.weight.to(FP32)) + m.position.weight[: x.shape[1]] @ m.fc.weight

    model, x = Model(forward, fc=nn.Linear(8, 8), position=nn.Embedding(9, 8)).eval(), torch.randn(2, 5, 8)
    frozen = amp_fx.freeze(transform(model, x))
    assert "def forward" in str(frozen)
    assert_same(from_folder(frozen, tmp_path)(x), eager(model)(x))
