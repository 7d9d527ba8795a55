"""Whatever tracing reads or inlines may change between two calls, and the second must follow it."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import logging
import math
import os
import random
import sys
import threading
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from oracle import BF16, Model, assert_same, autocast_hits, conversions, eager
from torch import Tensor, nn

import amp_fx

SCALE = 2
LOCAL, LOG = threading.local(), logging.getLogger("stale_graphs")
TABLE, COUNTS, ITEMS, MEMBERS = {}, collections.Counter(), [], set()
HELPERS = types.ModuleType("helpers")
HELPERS.twice = lambda h: h * 2


def twice(h, factor=2, *, shift=0):
    return h * factor + shift


def thrice(h, factor=2, *, shift=0):
    return h * 3


def method(self, h):
    return h * 3


@functools.cache
def cached_scale(name):
    return SCALE


@functools.lru_cache(maxsize=2)
def cached_table(size):
    return torch.arange(size) * SCALE


@functools.cache
def cached_options():
    return types.SimpleNamespace(scale=SCALE)


def or_else(read):
    try:
        return read()
    except (KeyError, IndexError, AttributeError, NameError):
        return 2


class Mode(enum.Enum):
    SOFT = 1

    def of(self, h):
        return h * 2


class Base:
    factor = 2

    def scale(self, h):
        return h * 2

    def inherited(self, h):
        return h * 2


class Helper(Base):
    static, bound = staticmethod(twice), classmethod(lambda cls, h: h * 2)
    ratio = property(lambda self: 2)

    @functools.cache  # noqa: B019
    def table(self, size):
        return torch.ones(size) * SCALE

    def __call__(self, h):
        return h * 2

    def __getitem__(self, key):
        return 2

    def scale(self, h):
        return super().scale(h)


@dataclasses.dataclass
class Pair:
    h: Tensor

    def __post_init__(self):
        self.h = self.h * 2


class Block(nn.Module):
    factor = 2

    def forward(self, h):
        return self.inner(h) * self.factor

    def inner(self, h):
        return h * 2


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def patched(owner, name, value):
    return lambda m: mock.patch.object(owner, name, value, create=True)


def own(path, value):
    owner, _, name = path.rpartition(".")
    return lambda m: mock.patch.object(getattr(m, owner) if owner else m, name, value, create=True)


@contextlib.contextmanager
def assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def called(change, undo):
    change()
    try:
        yield
    finally:
        undo()


@contextlib.contextmanager
def refilled(cached):
    with called(cached.cache_clear, cached.cache_clear), mock.patch.object(THIS, "SCALE", SCALE + 1):
        yield


THIS = sys.modules[__name__]
# What the model does with `h`, and a block in which that gives something else.
CHANGES = {
    "tensor property": (lambda m, h: h.T, lambda m: mock.patch.object(Tensor, "T", property(Tensor.neg))),
    "tensor method": (lambda m, h: m.act(h), own("act", Tensor.sigmoid)),
    "slot of a tensor": (lambda m, h: m.join(h, h), own("join", Tensor.__mul__)),
    "torch function": (lambda m, h: m.function(h), own("function", torch.sigmoid)),
    "aten operator": (lambda m, h: m.op(h), own("op", torch.ops.aten.sigmoid.default)),
    "math function": (lambda m, h: h * m.root(9), own("root", math.log)),
    "builtin": (lambda m, h: h * m.pick(2, 3), own("pick", min)),
    "method of str": (lambda m, h: h * len(m.trim(" a  ")), own("trim", str.rstrip)),
    "method of a string": (lambda m, h: h * len(m.spell("ab")), own("spell", "---".join)),
    "attribute descriptor": (lambda m, h: h * m.part.__get__(2 + 3j), own("part", complex.imag)),
    "partial": (lambda m, h: m.partial(h), own("partial", functools.partial(Tensor.mul, other=2))),
    "layer's forward": (lambda m, h: m.gelu(h), patched(nn.GELU, "forward", method)),
    "layer's own method": (lambda m, h: m.conv(h[:, None]), patched(nn.Conv1d, "_conv_forward", lambda s, h, *_: h)),
    "container's iterator": (lambda m, h: m.chain(h), patched(nn.Sequential, "__iter__", lambda self: iter(()))),
    "layer's call": (lambda m, h: m.gelu(h), patched(nn.GELU, "__call__", method)),
    "forward on a layer": (lambda m, h: m.gelu(h), own("gelu.forward", twice)),
    "class of a layer": (lambda m, h: m.gelu(h), lambda m: assigned(m.gelu, "__class__", nn.Tanh)),
    "functional in a layer": (lambda m, h: m.gelu(h), patched(F, "gelu", lambda h, approximate: h * 3)),
    "functional": (lambda m, h: F.silu(h), patched(F, "silu", twice)),
    "functional in another": (lambda m, h: m.attention(h, h, h)[0], patched(F, "softmax", lambda h, dim: h)),
    "function of torch": (lambda m, h: torch.cos(h), patched(torch, "cos", twice)),
    "method of Tensor": (lambda m, h: h.cosh(), patched(Tensor, "cosh", lambda h: h @ h.mT)),
    "module's forward": (lambda m, h: m.block(h), patched(Block, "forward", method)),
    "module's method": (lambda m, h: m.block(h), patched(Block, "inner", method)),
    "module's class constant": (lambda m, h: m.block(h), patched(Block, "factor", 3)),
    "method on a module": (lambda m, h: m.block(h), own("block.inner", thrice)),
    "constant on a module": (lambda m, h: m.block(h), own("block.factor", 3)),
    "code of a method": (lambda m, h: m.block(h), lambda m: assigned(Block.inner, "__code__", method.__code__)),
    "code of forward": (lambda m, h: m.block(h), lambda m: assigned(Block.forward, "__code__", method.__code__)),
    "method": (lambda m, h: m.helper.scale(h), patched(Helper, "scale", method)),
    "method of super": (lambda m, h: m.helper.scale(h), patched(Base, "scale", method)),
    "new override": (lambda m, h: m.helper.inherited(h), patched(Helper, "inherited", method)),
    "new class constant": (lambda m, h: h * m.helper.factor, patched(Helper, "factor", 3)),
    "method on an object": (lambda m, h: m.helper.inherited(h), own("helper.inherited", thrice)),
    "constant on an object": (lambda m, h: h * m.helper.factor, own("helper.factor", 3)),
    "static method": (lambda m, h: m.helper.static(h), patched(Helper, "static", staticmethod(thrice))),
    "class method": (lambda m, h: Helper.bound(h), patched(Helper, "bound", classmethod(method))),
    "property": (lambda m, h: h * m.helper.ratio, patched(Helper, "ratio", property(lambda self: 3))),
    "call": (lambda m, h: m.helper(h), patched(Helper, "__call__", method)),
    "item": (lambda m, h: h * m.helper[0], patched(Helper, "__getitem__", lambda self, key: 3)),
    "new attribute": (lambda m, h: h * getattr(m.helper, "later", 2), patched(Base, "later", 3)),
    "new object": (lambda m, h: Helper().inherited(h), patched(Base, "inherited", method)),
    "constant of a new object": (lambda m, h: h * Helper().factor, patched(Base, "factor", 3)),
    "dataclass": (lambda m, h: Pair(h).h, patched(Pair, "__post_init__", lambda self: None)),
    "enum": (lambda m, h: Mode.SOFT.of(h), patched(Mode, "of", method)),
    "autograd function": (lambda m, h: Doubling.apply(h), patched(Doubling, "forward", staticmethod(method))),
    "global": (lambda m, h: h * SCALE, patched(THIS, "SCALE", 5)),
    "global function": (lambda m, h: twice(h), patched(THIS, "twice", thrice)),
    "function of a module": (lambda m, h: HELPERS.twice(h), patched(HELPERS, "twice", thrice)),
    "new name in a module": (lambda m, h: h * getattr(HELPERS, "later", 2), patched(HELPERS, "later", 3)),
    "shadowed builtin": (lambda m, h: h * round(2.2), patched(THIS, "round", math.ceil)),
    "code": (lambda m, h: twice(h), lambda m: assigned(twice, "__code__", thrice.__code__)),
    "defaults": (lambda m, h: twice(h), lambda m: assigned(twice, "__defaults__", (4,))),
    "keyword defaults": (lambda m, h: twice(h), lambda m: assigned(twice, "__kwdefaults__", {"shift": 1})),
    "new attribute of a function": (lambda m, h: h * getattr(twice, "later", 2), patched(twice, "later", 3)),
    "thread's own": (lambda m, h: h * getattr(LOCAL, "scale", 2), patched(LOCAL, "scale", 3)),
    "getenv": (lambda m, h: h * int(os.getenv("AMP_A", "2")), lambda m: mock.patch.dict(os.environ, AMP_A="3")),
    "environ.get": (
        lambda m, h: h * len(os.environ.get("AMP_B", "")),
        lambda m: mock.patch.dict(os.environ, AMP_B="3"),
    ),
    "in environ": (lambda m, h: h * ("AMP_C" in os.environ), lambda m: mock.patch.dict(os.environ, AMP_C="")),
    "environ": (lambda m, h: h * len(os.environ["PATH"]), lambda m: mock.patch.dict(os.environ, PATH="/")),
    "missing key": (lambda m, h: h * or_else(lambda: TABLE["a"]), lambda m: mock.patch.dict(TABLE, a=3)),
    "missing key of a subclass": (lambda m, h: h * COUNTS["a"], lambda m: mock.patch.dict(COUNTS, a=3)),
    "missing item": (
        lambda m, h: h * or_else(lambda: ITEMS[0]),
        lambda m: called(lambda: ITEMS.append(3), ITEMS.clear),
    ),
    "missing attribute": (lambda m, h: h * or_else(lambda: m.later), own("later", 3)),
    "missing attribute of an object": (lambda m, h: h * or_else(lambda: m.helper.later), own("helper.later", 3)),
    "missing attribute of a tensor": (
        lambda m, h: h * getattr(m.fc.weight, "later", 2),
        lambda m: mock.patch.object(m.fc.weight, "later", 3, create=True),
    ),
    "attribute of a tensor": (lambda m, h: h * m.fc.bias.factor, lambda m: assigned(m.fc.bias, "factor", 3)),
    "missing global": (lambda m, h: h * or_else(lambda: LATER), patched(THIS, "LATER", 3)),  # noqa: F821
    "member of a set": (lambda m, h: h * ("a" in MEMBERS), lambda m: called(lambda: MEMBERS.add("a"), MEMBERS.clear)),
    "other cached function": (lambda m, h: h * m.cached("a"), own("cached", functools.cache(len))),
    "cached method": (lambda m, h: h * m.helper.table(8), lambda m: refilled(Helper.table)),
    "cached object": (lambda m, h: h * cached_options().scale, lambda m: refilled(cached_options)),
    "loaded modules": (
        lambda m, h: h * ("amp_d" in sys.modules),
        lambda m: mock.patch.dict(sys.modules, amp_d=HELPERS),
    ),
    "cached number": (lambda m, h: h * cached_scale("a"), lambda m: refilled(cached_scale)),
    "cached tensor": (lambda m, h: h * cached_table(8), lambda m: refilled(cached_table)),
    "log level": (
        lambda m, h: h * LOG.isEnabledFor(logging.DEBUG),
        lambda m: called(lambda: LOG.setLevel(logging.DEBUG), lambda: LOG.setLevel(logging.NOTSET)),
    ),
    "process group": (
        lambda m, h: h * torch.distributed.is_initialized(),
        lambda m: called(
            lambda: torch.distributed.init_process_group(
                "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
            ),
            torch.distributed.destroy_process_group,
        ),
    ),
    "anomaly mode": (
        lambda m, h: h * torch.is_anomaly_enabled(),
        lambda m: called(lambda: torch.set_anomaly_enabled(True, False), lambda: torch.set_anomaly_enabled(False)),
    ),
    "cudnn's tf32": (
        lambda m, h: h * torch.backends.cudnn.allow_tf32,
        lambda m: called(lambda: torch._C._set_cudnn_allow_tf32(False), lambda: torch._C._set_cudnn_allow_tf32(True)),
    ),
    "reduced sums": (
        lambda m, h: h * torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        lambda m: assigned(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    ),
}


def model_for(*names):
    def body(m, x):
        h = m.fc(x)
        return [use(m, h) for use in uses]

    uses = [CHANGES[name][0] for name in names]
    layers = {"fc": nn.Linear(8, 8), "gelu": nn.GELU(), "conv": nn.Conv1d(1, 1, 1), "block": Block()}
    layers |= {"chain": nn.Sequential(nn.Tanh()), "attention": nn.MultiheadAttention(8, 2)}
    layers["fc"].bias.factor = 2
    values = {
        "cached": cached_scale,
        "act": Tensor.tanh,
        "join": Tensor.__add__,
        "function": torch.tanh,
        "op": torch.ops.aten.tanh.default,
    }
    values |= {"root": math.sqrt, "pick": max, "trim": str.strip, "spell": "-".join, "part": complex.real}
    return Model(body, **layers, **values, partial=functools.partial(Tensor.add, other=2), helper=Helper())


def assert_follows(mixed, model, x):
    actual, expected = mixed(x), eager(model)(x)
    assert_same(actual, expected)
    return expected


@pytest.mark.parametrize("name", CHANGES)
def test_a_call_follows_a_change_and_its_end(name):
    model, x = model_for(name), torch.randn(2, 8)
    early, late = (amp_fx.transform(model, "cpu", BF16) for _ in range(2))
    before = assert_follows(early, model, x)
    with CHANGES[name][1](model):
        during = assert_follows(early, model, x)
        assert_follows(late, model, x)
    assert not torch.equal(before[0], during[0])
    assert_follows(early, model, x)
    assert_follows(late, model, x)


@pytest.mark.parametrize("name", ["layer's forward", "getenv", "cached tensor", "cached method"])
def test_what_is_guarded_stays_in_one_graph(name, caplog):
    model, x = model_for(name), torch.randn(2, 8)
    mixed = amp_fx.transform(model, "cpu", BF16, example_inputs=x)
    with caplog.at_level(logging.INFO, "amp_fx"), mock.patch.object(THIS, "unrelated", twice, create=True):
        assert autocast_hits(lambda: mixed(x)) == 0 < conversions(lambda: eager(model)(x))
    assert not [record for record in caplog.records if record.name == "amp_fx"]


class ChangesBetweenCalls(RuleBasedStateMachine):
    """Changes begin and end in any order, under a module with one graph and one with a break."""

    @initialize(
        names=st.lists(st.sampled_from(sorted(set(CHANGES) - {"process group"})), min_size=3, max_size=3, unique=True)
    )
    def build(self, names):
        self.names, self.model, self.x = names, model_for(*names), torch.randn(2, 8)
        self.broken = Model(lambda m, x: m.inner(x if x.sum() > 0 else -x), inner=self.model)
        self.mixed = {model: amp_fx.transform(model, "cpu", BF16) for model in (self.model, self.broken)}

    def __init__(self):
        super().__init__()
        self.open = {}

    @rule(place=st.integers(0, 2))
    def begin(self, place):
        if place not in self.open:
            self.open[place] = block = CHANGES[self.names[place]][1](self.model)
            block.__enter__()

    @precondition(lambda self: self.open)
    @rule()
    def end(self):
        self.open.popitem()[1].__exit__(None, None, None)

    @rule(has_break=st.booleans(), grad=st.booleans())
    def call(self, has_break, grad):
        model = self.broken if has_break else self.model
        with torch.set_grad_enabled(grad):
            assert_follows(self.mixed[model], model, self.x)

    @invariant()
    def the_whole_graph_follows(self):
        assert_follows(self.mixed[self.model], self.model, self.x)

    def teardown(self):
        while self.open:
            self.end()


def test_changes_in_any_order():
    limits = settings(
        max_examples=12, stateful_step_count=10, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(seed(0)(ChangesBetweenCalls), settings=limits)


def test_a_class_can_be_registered_with_an_abstract_one():
    kind = abc.ABCMeta("Kind", (), {})
    model, x = Model(lambda m, x: m.fc(x) * (2 if isinstance(m.fc, kind) else 1), fc=nn.Linear(8, 8)), torch.randn(2, 8)
    before = assert_follows(mixed := amp_fx.transform(model, "cpu", BF16), model, x)
    kind.register(nn.Linear)
    assert not torch.equal(assert_follows(mixed, model, x), before)


def test_layers_with_other_tensor_methods_share_no_graph():
    class Checked(nn.Sequential):
        def forward(self, x):
            for layer in self:
                if (x := layer(x)).isnan().any():
                    raise ValueError
            return x

    acts = (Tensor.relu, Tensor.tanh, Tensor.sigmoid)
    model = Checked(*(Model(lambda m, x: m.act(m.fc(x)), fc=nn.Linear(8, 8), act=act) for act in acts))
    assert_follows(amp_fx.transform(model, "cpu", BF16), model, torch.randn(2, 8))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_cached_draw_is_made_once_and_in_its_turn(is_warm):
    def run(wrap):
        projection = functools.cache(lambda size: torch.randn(size, size))
        torch.manual_seed(0)
        model, x = Model(lambda m, x: m.fc(F.dropout(x) @ projection(8)), fc=nn.Linear(8, 8)), torch.randn(2, 8)
        if is_warm:
            projection(8)
        call = wrap(model)
        return [call(x), call(x), projection(8), torch.rand(1)]

    assert_same(run(lambda model: amp_fx.transform(model, "cpu", BF16)), run(eager))


def test_a_cached_function_sees_what_was_written_before_it():
    options = {"scale": 1}
    scale = functools.cache(lambda: options["scale"])
    model, x = (
        Model(lambda m, x: (options.update(scale=5), m.fc(x) * scale())[1], fc=nn.Linear(8, 8)),
        torch.randn(2, 8),
    )
    assert_same(amp_fx.transform(model, "cpu", BF16)(x), eager(model.fc)(x) * 5)


def test_one_whole_graph_can_hold_a_cached_function_of_a_size():
    ramp = functools.cache(lambda size: torch.arange(size)[:, None])
    model = Model(lambda m, x: m.fc(x) * ramp(x.size(0)), fc=nn.Linear(8, 8))
    mixed = amp_fx.transform(model, "cpu", BF16, fullgraph=True)
    for count in (2, 3, 4):
        assert_follows(mixed, model, torch.randn(count, 8))


def test_pythons_draws_are_those_of_eager():
    model, x = (
        Model(lambda m, x: m.fc(x) * random.random() + random.randint(0, 9), fc=nn.Linear(8, 8)),
        torch.randn(2, 8),
    )

    def run(call):
        random.seed(0)
        return [call(x), call(x), random.random()]

    assert_same(run(amp_fx.transform(model, "cpu", BF16, example_inputs=x)), run(eager(model)))


def test_an_autocast_rule_that_is_registered_later_holds():
    model, x = Model(lambda m, x: m.fc(x).erfc(), fc=nn.Linear(8, 8)), torch.randn(2, 8)
    mixed = amp_fx.transform(model, "cpu", BF16, example_inputs=x)

    def in_float32(h):
        with torch.autocast("cpu", enabled=False):
            return h.float().erfc()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("erfc", in_float32, "AutocastCPU")
        assert assert_follows(mixed, model, x).dtype == torch.float32
    assert assert_follows(mixed, model, x).dtype == BF16


def test_autocasts_cache_can_be_cleared_under_any_name():
    clear = torch.clear_autocast_cache

    @torch.compiler.disable
    def double(layer):
        layer.weight.data.mul_(2)
        clear()

    def run(wrap):
        torch.manual_seed(0)
        return wrap(Model(lambda m, x: [m.fc(x), double(m.fc), m.fc(x)], fc=nn.Linear(8, 8)))(torch.randn(2, 8))

    assert_same(run(lambda model: amp_fx.transform(model, "cpu", BF16)), run(eager))


@pytest.mark.parametrize("capture", [True, False])
def test_an_override_selects_a_module_that_is_added_later(capture):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(8, 8)), torch.randn(2, 8)
    policy = amp_fx.Policy.load("cpu").override("fp32", modules=nn.Conv1d)
    mixed = amp_fx.transform(model, "cpu", BF16, policy=policy, capture=capture)
    assert mixed(x).dtype == BF16
    model.append(nn.Conv1d(2, 2, 1))
    assert mixed(x).dtype == torch.float32


def test_an_edit_made_without_inputs_does_not_outlive_what_it_read():
    model, x = Model(lambda m, x: m.fc(x).relu() * m.factor, fc=nn.Linear(8, 8), factor=2), torch.randn(2, 8)
    mixed = amp_fx.transform(model, "cpu", BF16)
    mixed.graph.find_nodes(op="call_method", target="relu")[0].target = "tanh"
    mixed.recompile()
    edited = mixed(x)
    model.note = "no graph reads this"
    assert_same(mixed(x), edited)
    model.factor = 3
    with pytest.raises(amp_fx.AmpFxError, match="does not hold for this call"):
        mixed(x)


@pytest.mark.parametrize("place", ["class", "global", "dictionary", "object", "ctx"])
def test_a_custom_backward_reads_state_when_it_runs(place, monkeypatch):
    table, held = {"scale": 2}, types.SimpleNamespace(scale=2)
    read = {
        "class": lambda ctx: Reversal.scale,
        "global": lambda ctx: SCALE,
        "dictionary": lambda ctx: table["scale"],
        "object": lambda ctx: ctx.held.scale,
        "ctx": lambda ctx: ctx.scale * math.pi,
    }[place]

    class Reversal(torch.autograd.Function):
        scale = 2

        @staticmethod
        def forward(ctx, x):
            ctx.held, ctx.scale = held, held.scale
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -read(ctx)

    def gradient(call):
        Reversal.scale = table["scale"] = held.scale = 2
        with monkeypatch.context() as patched:
            result = call(torch.ones(2, 8))
            Reversal.scale = table["scale"] = held.scale = 3
            patched.setitem(globals(), "SCALE", 3)
            return torch.autograd.grad(result.sum(), model.fc.weight)

    model = Model(lambda m, x: Reversal.apply(m.fc(x)), fc=nn.Linear(8, 8))
    mixed = amp_fx.transform(model, "cpu")
    assert_same(gradient(mixed), gradient(eager(model)))
    assert any(row.rule == "opaque" for row in amp_fx.explain(mixed)) == (place != "ctx")
