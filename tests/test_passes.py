"""Each pass alone, on small graphs that are made by hand."""

import dataclasses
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
from amp_fx.passes import checks, fold, marks, narrow, one_dtype, peephole, plan, plan_by_name, regions, rewrite
from amp_fx.passes.decisions import CastAtRunTime, CastInputs, Inline, RunOpaque, SetDtype, Sharing
from amp_fx.passes.lower import Traced, lower
from amp_fx.passes.regions import Site
from amp_fx.passes.sharing import Form
from amp_fx.policy import rules
from amp_fx.policy.rulebook import Rulebook
from amp_fx.runtime import eager as eager_policy
from amp_fx.runtime.weights import Weight

aten = torch.ops.aten
OWNER = nn.Module()


def site(grad=False):
    return Site(State.current().enter("cpu", BF16), grad)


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


def rewritten(graph, grad=False, form=Form.ALONE):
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
    narrow.read_as_stored(graph.find_nodes(op="placeholder")[1], weight)
    assert (targets(graph), weight.needs) == (["to", "matmul"], {BF16})


def test_a_weight_that_is_also_read_in_fp32_cannot_be_narrow():
    graph = rewritten(traced(lambda x, w: x @ w + w, *matrices(2)))
    with pytest.raises(amp_fx.AmpFxError, match="freeze dropped them"):
        narrow.read_as_stored(
            graph.find_nodes(op="placeholder")[1], Weight("w", torch.ones(4, 4).bfloat16(), FP32, False)
        )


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
    checks.check_inputs(graph, {node: node.meta["val"] for node in graph.find_nodes(op="placeholder")})
    with pytest.raises(AssertionError, match="a must have size 4 in dimension 1"):
        run(graph, torch.ones(4, 5))
    assert targets(checks.without_checks(graph)) == ["neg"]


# lower


def test_lowering_gives_an_immutable_value_whose_nodes_have_decisions():
    inputs = matrices(2)
    lowered = lower(Traced(traced(lambda a, b: a @ b, *inputs), OWNER, site()), rulebook(), Form.ALONE)
    assert [each.rule for each in map(marks.decision_of, lowered.graph.nodes) if each] == [rules.Rule.LOWER]
    assert_same(lowered.function(*inputs), eager(operator.matmul)(*inputs))
    with pytest.raises(dataclasses.FrozenInstanceError):
        lowered.graph = fx.Graph()
