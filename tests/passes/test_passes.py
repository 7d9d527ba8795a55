"""Each pass alone, on small graphs that are made by hand."""

import operator

import pytest
import torch
import torch.nn.functional as F
from oracle import BF16, FP16, FP32, assert_same, eager
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode

import amp_fx
from amp_fx.compat import dispatcher, graphs
from amp_fx.compat.state import State
from amp_fx.passes import (
    checks,
    fold,
    marks,
    memory,
    one_dtype,
    peephole,
    plan,
    plan_by_name,
    recompute,
    regions,
    rewrite,
    round_trips,
    stored,
)
from amp_fx.passes.lower import Target, Traced, lower
from amp_fx.passes.marks import Backward, CastAtRunTime, CastInputs, Inline, RunOpaque, SetDtype, Sharing
from amp_fx.passes.regions import CallSite
from amp_fx.passes.sharing import Form
from amp_fx.policy import rules
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime import eager as eager_policy
from amp_fx.runtime.weights import Weight

aten = torch.ops.aten
OWNER = nn.Module()


def site(grad=False):
    return CallSite(State.current().enter("cpu", BF16), grad)


def rulebook(name="cpu"):
    eager_policy.watch(book := Rulebook("cpu", amp_fx.Policy.load(name)))
    return book


def traced(function, *inputs, grad=False, casting=True):
    """The graph of `function`, with the values that a tracer would record under autocast."""
    module, mode = fx.symbolic_trace(function), FakeTensorMode()

    class Recorder(fx.Interpreter):
        def run_node(self, node):
            node.meta["val"] = super().run_node(node)
            return node.meta["val"]

    fakes = [mode.from_tensor(each) for each in inputs]
    with mode, torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=casting):
        Recorder(module).run(*fakes)
    return module.graph


def planned(graph, policy="cpu", grad=False):
    return plan.plan(graph.nodes, OWNER, site(grad), rulebook(policy))


def rewritten(graph, grad=False, form=Form.WHOLE_CALL):
    rewrite.rewrite(planned(graph, grad=grad), OWNER, rulebook(), form)
    graph.lint()
    return graph


def run(graph, *inputs):
    return fx.GraphModule(OWNER, graph)(*inputs)


def targets(graph):
    return [marks.operator_name(node) for node in graph.nodes if node.op.startswith("call_")]


def matrices(count, **options):
    return [torch.randn(4, 4, **options) for _ in range(count)]


# regions


def test_the_innermost_region_wins_and_leaving_restores():
    graph = fx.Graph()
    x = graph.placeholder("x")
    outer = graph.call_function(graphs.ENTER_AUTOCAST, ("cpu", FP16, True, True))
    first = graph.call_function(torch.neg, (x,))
    inner = graph.call_function(graphs.ENTER_AUTOCAST, ("cpu", None, False, True))
    second = graph.call_function(torch.neg, (x,))
    graph.call_function(graphs.EXIT_AUTOCAST, (inner,))
    third = graph.call_function(torch.neg, (x,))
    with pytest.raises(amp_fx.AmpFxError, match="never left"):
        regions.resolve(graph.nodes, site())
    graph.call_function(graphs.EXIT_AUTOCAST, (outer,))
    found = regions.resolve(graph.nodes, site())
    assert [str(found.sites[node].state) for node in (first, second, third)] == ["cpu float16", "off", "cpu float16"]
    assert (len(found.markers), found.final) == (4, site().state)


# plan


def test_each_kind_of_node_gets_its_kind_of_decision():
    def function(a, b):
        return a.relu(), a @ b, torch.einsum("ij,jk", a, b), torch.linalg.pinv(a)

    graph = traced(function, *matrices(2))
    code = graph.python_code("self").src
    actions = [type(each.action) for each in planned(graph).decisions.values()]
    assert actions == [type(None), CastInputs, Inline, RunOpaque]
    assert graph.python_code("self").src == code


def test_a_rule_that_sets_a_dtype_casts_nothing():
    graph = traced(lambda a: a.softmax(0), torch.randn(4, dtype=BF16))
    (node,) = graph.find_nodes(op="call_method")
    with node.meta["val"].fake_mode:
        node.meta["val"] = node.meta["val"].float()
    assert planned(graph, "cuda").decisions[node].action == SetDtype(None)


def test_a_leaf_and_an_activation_are_shared_differently():
    graph = traced(
        lambda w, x: x.exp() @ w, nn.Parameter(torch.randn(4, 4)), *matrices(1, requires_grad=True), grad=True
    )
    *_, product = planned(graph, grad=True).decisions.values()
    assert {each.position: each.sharing for each in product.action.casts} == {0: Sharing.MEMORY, 1: Sharing.WEIGHT}


def test_without_values_the_casts_decide_at_run_time():
    graph, inputs = fx.symbolic_trace(lambda a, b: torch.mm(a, b)).graph, matrices(2)
    found = plan_by_name.plan(list(graph.nodes), OWNER, site(), rulebook())
    assert [type(each.action) for each in found.decisions.values()] == [CastAtRunTime]
    rewrite.rewrite(found, OWNER, rulebook(), Form.SYMBOLIC)
    assert_same(run(graph, *inputs), eager(torch.mm)(*inputs))
    assert run(graph, *[each.double() for each in inputs]).dtype == torch.float64


def test_every_rule_has_a_meaning_and_no_other_gets_one():
    assert all(isinstance(rules.meaning_of(rule), rules.Meaning) for rule in rules.Rule)
    with pytest.raises(amp_fx.AmpFxError, match="float8"):
        rules.meaning_of("float8")


def test_an_effect_that_only_the_kernel_knows_is_an_error_in_a_graph(monkeypatch):
    class Halve:
        pass

    graph = traced(lambda a, b: torch.mm(a, b), *matrices(2, dtype=BF16))

    def apply(effect, invocation, device, cast):
        with dispatcher.without_casting():
            return invocation() / 2

    monkeypatch.setattr(rules, "effect_of", lambda *_: Halve())
    monkeypatch.setattr(eager_policy, "apply", apply)
    with pytest.raises(amp_fx.AmpFxError, match="effect Halve on aten.mm"):
        planned(graph)
    mixed = amp_fx.transform(nn.Linear(4, 4), "cpu", BF16)
    with pytest.raises(amp_fx.AmpFxError, match="effect Halve on aten.linear"):
        mixed(*matrices(1))


# rewrite


def test_a_rewritten_graph_needs_no_autocast():
    def function(a, b):
        return torch.einsum("ij,jk", a @ b, b).float().trace()

    inputs = matrices(2)
    graph = rewritten(traced(function, *inputs))
    assert "einsum" not in targets(graph)
    assert_same(run(graph, *inputs), eager(function)(*inputs))


def test_a_cast_is_shared_until_its_source_is_written_to():
    def function(a):
        before = a @ a
        a.add_(1)
        return before, a @ a

    assert targets(rewritten(traced(function, *matrices(1)))) == ["to", "matmul", "add_", "to", "matmul"]


# round_trips


def without_round_trips(function, *inputs, grad=False):
    graph = rewritten(traced(function, *inputs, grad=grad), grad=grad)
    round_trips.drop(graph, may_call_runtime=True)
    graph.lint()
    return graph


def test_without_grad_a_value_takes_the_place_of_its_round_trip():
    def function(a):
        return a.neg().float().bfloat16().sin()

    graph = without_round_trips(function, x := torch.randn(4, dtype=BF16))
    assert targets(graph) == ["neg", "sin"]
    assert_same(run(graph, x), function(x))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a: a.neg().float().bfloat16().sin(), ["neg", "view_as", "sin"]),
        (lambda a: (wide := a.neg().float()).bfloat16().sin() + wide, ["neg", "float", "reuse_cast", "sin", "add"]),
    ],
    ids=["one use", "two uses"],
)
def test_with_grad_a_round_trip_shares_memory_and_keeps_its_gradient(function, expected):
    x = torch.randn(4, dtype=BF16, requires_grad=True)
    graph = without_round_trips(function, x, grad=True)
    assert targets(graph) == expected
    assert_same(torch.autograd.grad(run(graph, x).sum(), x), torch.autograd.grad(function(x).sum(), x))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a.neg().float().bfloat16().add_(1).sin(),
        lambda a: a.neg().float().half().sin(),
        lambda a: a.neg()[::2].float().bfloat16().sin(),
    ],
    ids=["written to", "another dtype", "another layout"],
)
def test_a_round_trip_that_is_no_identity_stays(function):
    assert "float" in targets(without_round_trips(function, torch.randn(4, dtype=BF16)))


# fold


def folded(function, *inputs):
    """All inputs but the first are weights."""
    return fold.fold(rewritten(traced(function, *inputs)), range(1, len(inputs)))


def test_what_depends_on_weights_alone_is_folded():
    folding = folded(lambda x, a, b: x @ (a + b).t(), *matrices(3))
    assert (targets(folding.body), folding.kept, folding.recipe.sources) == (["to", "matmul"], [0], ((0, 1),))


def test_what_is_written_to_or_returned_is_not_folded():
    assert "add" in targets(folded(lambda x, a: (a + 1).mul_(x), *matrices(2)).body)
    assert "add" in targets(folded(lambda x, a: (x, (a + 1).t()), *matrices(2)).body)


def test_what_would_take_more_room_is_not_folded():
    folding = folded(lambda x, a: x + a.float() * 2, *matrices(1), torch.ones(4, 4, dtype=torch.int8))
    assert targets(folding.body) == ["to", "mul", "add"]


# narrow


def test_a_weight_that_is_only_cast_is_read_as_it_is_stored():
    graph = rewritten(traced(lambda x, w: x @ w, *matrices(2)))
    weight = Weight("w", torch.randn(4, 4, dtype=BF16), FP32, requires_grad=False)
    stored.read_as_stored(graph.find_nodes(op="placeholder")[1], weight, "cpu")
    assert (targets(graph), weight.needs) == (["to", "matmul"], {BF16})


def test_a_weight_that_is_also_read_in_fp32_cannot_be_narrow():
    graph = rewritten(traced(lambda x, w: x @ w + w, *matrices(2)))
    with pytest.raises(amp_fx.AmpFxError, match="freeze dropped them"):
        stored.read_as_stored(
            graph.find_nodes(op="placeholder")[1], Weight("w", torch.ones(4, 4).bfloat16(), FP32, False), "cpu"
        )


# widen


def reading_rounded(function, *inputs):
    """The last input is a weight that is stored in bfloat16."""
    graph = rewritten(traced(function, *inputs))
    stored.read_rounded(graph.find_nodes(op="placeholder")[-1], "w", BF16, Form.WHOLE_CALL)
    graph.lint()
    return graph


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x, w: torch.embedding(w, x).sin(), torch.tensor([2, 0]), ["embedding", "to", "sin"]),
        (lambda x, w: x @ w, torch.ones(4, 4, dtype=BF16), ["matmul"]),
        (lambda x, w: x + w, torch.ones(4, 4), ["to", "add"]),
    ],
    ids=["lookup", "cast back", "other call"],
)
def test_a_rounded_weight_is_widened_as_late_as_can_be(function, x, expected):
    stored = torch.randn(4, 4, dtype=BF16)
    graph = reading_rounded(function, x, stored.float())
    assert targets(graph) == expected
    assert_same(run(graph, x, stored), eager(function)(x, stored.float()))


def test_a_rounded_weight_cannot_be_written_to():
    with pytest.raises(amp_fx.AmpFxError, match="writes to 'w'"):
        reading_rounded(lambda x, w: x + w.mul_(2), *matrices(2))


# memory


def trained(function):
    """The rewritten graph of a function of a bfloat16 activation and a weight, and these."""
    inputs = torch.randn(4, 4, dtype=BF16, requires_grad=True), nn.Parameter(torch.randn(4, 4))
    return rewritten(traced(function, *inputs, grad=True), grad=True), inputs


def test_each_value_has_its_size_its_cost_and_the_calls_that_save_it():
    graph, _ = trained(lambda x, w: (x @ w).t().sin())
    found = [
        (value.node.name, value.size, value.is_cheap, value.is_shared, [saver.name for saver in value.savers])
        for value in memory.analyse(graph).values
    ]
    assert found == [
        ("x", 32, False, True, ["matmul"]),
        ("w", 64, False, True, []),
        (graph.find_nodes(op="call_function", target=operator.matmul)[0].args[1].name, 32, True, False, ["matmul"]),
        ("matmul", 32, False, False, ["sin"]),  # through its view, which is no value
        ("sin", 32, True, True, []),
    ]


def test_a_write_in_place_starts_a_new_value():
    graph, _ = trained(lambda x, w: x.neg().relu_().sum())
    before, after = [value for value in memory.analyse(graph).values if value.node.name in ("neg", "relu_")]
    assert before.is_overwritten and not before.savers
    assert after.sources == [before] and after.savers == [after.node]


# recompute


def test_cheap_values_are_made_again_from_what_is_kept_anyway():
    def function(x, w):
        return (x @ w).sin() @ x

    graph, inputs = trained(function)
    before = sum(recompute.bytes_kept(graph).values())
    recompute.mark(graph)
    remade = [marks.operator_name(node) for node in graph.nodes if Backward.RECOMPUTED in marks.in_backward(node)]
    assert remade == ["to", "sin"]
    assert (before, sum(recompute.bytes_kept(graph).values())) == (4 * 32, 2 * 32)
    actual, expected = peephole.function_of(graph)(OWNER, *inputs), eager(function)(*inputs)
    assert_same(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


@pytest.mark.parametrize(
    "function",
    [lambda x, w: (x @ x).sin(), lambda x, w: torch.rand_like(x) * x, lambda x, w: (x + 1).sin()],
    ids=["product", "random", "from an argument that eager would not keep"],
)
def test_what_is_costly_or_might_differ_is_not_made_again(function):
    graph, _ = trained(function)
    recompute.mark(graph)
    assert not any(Backward.RECOMPUTED in marks.in_backward(node) for node in graph.nodes)


# one_dtype


def test_operands_of_two_dtypes_get_the_wider():
    inputs = torch.randn(4, dtype=BF16), torch.randn(4)
    graph = traced(lambda a, b: aten.add.Tensor(a, b), *inputs, casting=False)
    one_dtype.unify_dtypes(list(graph.nodes))
    (add,) = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    assert [graphs.value_of(each).dtype for each in add.args] == [FP32, FP32]
    assert_same(run(graph, *inputs), operator.add(*inputs))


# peephole


def test_the_function_leaves_out_what_does_nothing_and_the_graph_keeps_it():
    graph, (x,) = traced(lambda a: F.dropout(a, 0.5, False).float().to(BF16), *matrices(1)), matrices(1)
    function = peephole.function_of(graph)
    assert function.__code__.co_names == ("bfloat16",) and targets(graph) == ["dropout", "float", "to"]
    assert_same(function(OWNER, x), x.bfloat16())


# checks


def test_checks_raise_and_can_be_taken_out_again():
    graph = traced(lambda a: -a, *matrices(1))
    checks.check_inputs(
        graph, {node: node.meta["val"] for node in graph.find_nodes(op="placeholder")}, checks.Strictness(True, True)
    )
    with pytest.raises(AssertionError, match="a must have size 4 in dimension 1"):
        run(graph, torch.ones(4, 5))
    assert targets(checks.without_checks(graph)) == ["neg"]


# lower


def test_lowering_gives_a_graph_with_casts_and_decisions_that_runs_without_autocast():
    inputs = matrices(2)
    lowered = lower(Traced(traced(lambda a, b: a @ b, *inputs), OWNER, site()), rulebook(), Target(Form.WHOLE_CALL))
    assert targets(lowered.graph) == ["to", "to", "matmul"]
    assert [decision.rule for decision in map(marks.decision_of, lowered.graph.nodes) if decision] == [rules.Rule.LOWER]
    assert lowered.changes_anything and not lowered.writes_to_inputs and not lowered.opaque_nodes()
    assert_same(lowered.function(*inputs), eager(operator.matmul)(*inputs))
