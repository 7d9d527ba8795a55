import copy
import pickle

import pytest
import torch
from oracle import Model, assert_same, eager, mlp, transform
from torch import nn

import amp_fx


def edited(mixed):
    (gelu,) = (node for node in mixed.graph.nodes if "gelu" in str(node.target))
    gelu.target, gelu.kwargs = torch.tanh, {}
    mixed.recompile()
    return mixed


def with_tanh(model):
    return eager(nn.Sequential(model[0], nn.Tanh(), model[2]))


def test_an_edited_graph_runs_trains_and_is_copied(examples):
    model, x = mlp(), torch.randn(3, 8)
    mixed = edited(transform(model, x, examples=examples))
    assert "tanh" in mixed.code
    for module in (mixed, copy.deepcopy(mixed), pickle.loads(pickle.dumps(mixed))):
        assert_same(module(x), with_tanh(model)(x))
    assert_same(mixed(other := torch.randn(5, 8)), with_tanh(model)(other))
    assert_same(*(torch.autograd.grad(call(x).sum(), model[0].weight) for call in (mixed, with_tanh(model))))


def test_an_edit_may_change_what_is_returned():
    model, x = mlp(), torch.randn(3, 8)
    mixed = transform(model, x)
    output = mixed.graph.output_node()
    output.args = ({"hidden": output.args[0].args[0]},)
    mixed.recompile()
    assert_same(mixed(x)["hidden"], eager(model[:2])(x))


def test_an_edited_graph_raises_and_does_not_fall_back(examples):
    model = Model(lambda m, x: m.net(torch.dropout(x, 0.5, m.training)), net=mlp())
    mixed = edited(transform(model, x := torch.randn(3, 8), examples=examples))
    mixed(x)
    with pytest.raises(amp_fx.AmpFxError, match="was edited"):
        mixed.eval()(x)


def test_a_graph_that_was_taken_before_the_first_call_can_still_be_edited():
    model, x = mlp(), torch.randn(3, 8)
    mixed = amp_fx.transform(model, "cpu")
    (gelu,) = (node for node in mixed.graph.nodes if "gelu" in str(node.target))
    mixed(x)
    gelu.target, gelu.kwargs = torch.tanh, {}
    mixed.recompile()
    assert_same(mixed(x), with_tanh(model)(x))


def test_recompiling_without_an_edit_changes_nothing():
    model, x = mlp(), torch.randn(3, 8)
    mixed = transform(model, x)
    mixed.recompile()
    assert_same(mixed(x.half()), eager(model)(x.half()))


def test_editing_one_piece_of_a_broken_graph_raises_at_the_call():
    model = Model(lambda m, x: m.net(x) if x.sum() > -1e9 else x, net=mlp())
    mixed = edited(transform(model, x := torch.randn(3, 8)))
    with pytest.raises(amp_fx.AmpFxError, match="was edited"):
        mixed(x)


def test_a_frozen_graph_can_be_edited(examples):
    model, x = mlp().eval(), torch.randn(3, 8)
    assert_same(edited(amp_fx.freeze(transform(model, x, examples=examples)))(x), with_tanh(model)(x))


def test_an_edit_does_not_hold_for_a_branch_that_a_traced_library_would_skip():
    def body(m, x):
        return m.net(x) * 100 if m.boost and not torch.compiler.is_compiling() else m.net(x)

    model = Model(body, net=mlp(), boost=False)
    mixed = edited(transform(model, x := torch.randn(3, 8)))
    assert_same(mixed(x), with_tanh(model.net)(x))
    model.boost = True
    with pytest.raises(amp_fx.AmpFxError, match="was edited"):
        mixed(x)
