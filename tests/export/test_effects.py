"""A plain graph or a file does all that the model does, for each call that it takes."""

import dataclasses
import io
import itertools
import random
import types

import numpy
import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import BF16, FP16, Model, assert_same, conversions, eager, mlp, transform
from test_export import load
from torch import fx, nn

import amp_fx

REFUSALS = (AssertionError, RuntimeError, torch.jit.Error)
FORMS = ["graph", "saved graph", "pt2", "python", pytest.param("torchscript", marks=pytest.mark.jit)]
TINY = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS, MASK = torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])


def layer(forward, **parts):
    model = Model(None, fc=nn.Linear(8, 8), **parts)
    model.__class__ = type("Layer", (Model,), {"forward": forward})
    return model.eval()


def shipped(mixed, form, folder, **options):
    if not form.endswith("graph"):
        return load(amp_fx.export(mixed, folder / ("m.pt2" if form == "pt2" else "m"), format=form, **options), form)
    graph, file = amp_fx.to_graph(mixed, **options), io.BytesIO()
    if form == "graph":
        return graph
    torch.save(graph, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def graph_of(model, *args, **kwargs):
    return amp_fx.to_graph(transform(model, *args, kwargs=kwargs, capture=False))


# Arguments


@pytest.mark.parametrize("form", [form for form in FORMS if form != "pt2"] + ["mixed.graph"])
def test_positional_arguments_mean_what_they_mean_to_the_model(form, tmp_path):
    def forward(self, x, mask=None, shift=None, scale=None, *, twice=False):
        return (self.fc(x) * (1 if mask is None else mask) + shift) * scale * (2 if twice else 1)

    model, (x, shift, scale) = layer(forward), torch.randn(3, 2, 8)
    mixed = transform(model, kwargs={"twice": True, "scale": scale, "x": x, "shift": shift})
    graph = fx.GraphModule(mixed, mixed.graph) if form == "mixed.graph" else shipped(mixed, form, tmp_path)
    expected = eager(model)(x, None, shift, scale, twice=True)
    assert_same(graph(x, None, shift, scale, twice=True), expected)
    assert_same(graph(scale=scale, shift=shift, x=x, twice=True), expected)
    with pytest.raises(REFUSALS, match="mask must be left out|null optional|holds for.*mask: None"):
        graph(x, shift, scale, twice=True)
    with pytest.raises(REFUSALS, match="twice must be True|holds for.*twice: True"):
        graph(x, None, shift, scale)


def test_an_edit_takes_its_keywords_in_any_order():
    model, (x, y) = layer(lambda self, x, gap=None, y=None: self.fc(x).relu() - y), torch.randn(2, 2, 8)
    mixed = transform(model, kwargs={"y": y, "x": x})
    mixed.graph.find_nodes(op="call_method", target="relu")[0].target = "tanh"
    mixed.recompile()
    expected = eager(lambda: model.fc(x).tanh() - y)()
    assert_same([mixed(y=y, x=x), mixed(x=x, y=y)], [expected, expected])


@pytest.mark.parametrize("form", ["graph", "saved graph", "python"])
def test_the_order_of_keys_is_checked_only_where_it_matters(form, tmp_path):
    a, b = torch.randn(2, 2, 8)
    joined = layer(lambda self, d: self.fc(torch.cat(list(d.values()))))
    graph = shipped(transform(joined, {"a": a, "b": b}), form, tmp_path)
    assert_same(graph({"a": b, "b": a}), eager(joined)({"a": b, "b": a}))
    with pytest.raises(AssertionError, match="keys in the order"):
        graph({"b": b, "a": a})
    with pytest.raises(amp_fx.AmpFxError, match="order of a dictionary"):
        shipped(transform(joined, {"a": a, "b": b}), "pt2", tmp_path)
    each = layer(lambda self, d: {key: self.fc(value) for key, value in d.items()})
    assert_same(shipped(transform(each, {"a": a, "b": b}), form, tmp_path)({"b": b, "a": a})["a"], eager(each.fc)(a))


@pytest.mark.parametrize("form", ["graph", "saved graph", "python", "pt2"])
@pytest.mark.parametrize(("example", "other"), [(1, 1.0), (1.0, 1), (True, 1), (0.0, -0.0)])
def test_an_equal_number_of_another_kind_is_refused(form, example, other, tmp_path):
    model, x = layer(lambda self, x, k: (self.fc(x), x.bool() * k)), torch.randn(2, 8)
    graph = shipped(transform(model, x, example, capture=False), form, tmp_path)
    assert_same(graph(x, example), eager(model)(x, example))
    with pytest.raises(AssertionError, match=r"k must be|Guard failed: str"):
        graph(x, other)


# A model's forward, its example, and a call of the same sizes for which it takes another path.
LOOKALIKES = {
    "one tensor": (lambda self, a, b: self.fc(a) + b * (1 if a is b else 2), lambda a, b: (a, b), lambda a, b: (a, a)),
    "strides": (lambda self, a: self.fc(a) * (1 if a.is_contiguous() else 2), lambda a, b: (a,), lambda a, b: (a.T,)),
    "a tuple": (lambda self, p: self.fc(p[isinstance(p, list)]), lambda a, b: ([a, b],), lambda a, b: ((a, b),)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_call_that_only_python_can_tell_from_the_example_is_refused(name, form, tmp_path):
    (forward, usual, other), (a, b) = LOOKALIKES[name], torch.randn(2, 8, 8)
    mixed = transform(model := layer(forward), *usual(a, b), capture=False)
    if (name, form) == ("a tuple", "torchscript"):
        with pytest.raises(amp_fx.AmpFxError, match="tells a list from a tuple"):
            shipped(mixed, form, tmp_path)
        return
    graph = shipped(mixed, form, tmp_path)
    assert_same(graph(*usual(b, a)), eager(model)(*usual(b, a)))
    with pytest.raises((*REFUSALS, ValueError), match=r"one tensor|laid out|be a list|Guard failed|tree spec"):
        graph(*other(a, b))


@pytest.mark.parametrize("form", ["graph", "pt2"])
def test_such_calls_are_taken_where_the_model_takes_one_path(form, tmp_path):
    model, (a, b) = layer(lambda self, p: self.fc(p[0].contiguous().view(-1).view(-1, 8)) + p[1]), torch.randn(2, 8, 8)
    graph = shipped(transform(model, [a, b], capture=False), form, tmp_path)
    for pair in ([a, a], [a.T, b], *[(a, b)] * (form == "graph")):
        assert_same(graph(pair), eager(model)(pair))


def test_a_graph_that_makes_a_tensor_contiguous_serves_every_mode():
    def forward(self, x):
        asked = self.training, torch.is_grad_enabled()
        return self.fc(x.contiguous()) * len(asked)

    model, x = layer(forward), torch.randn(8, 8)
    graph = amp_fx.to_graph(transform(model, x, capture=False))
    with torch.no_grad():
        assert_same(graph.train(not model.training)(x.T), eager(model)(x.T))


@pytest.mark.parametrize("form", ["graph", "pt2"])
def test_keywords_come_in_any_order_unless_that_matters(form, tmp_path):
    model, (a, b) = layer(lambda self, **given: self.fc(torch.cat([given["a"], given["b"]]))), torch.randn(2, 8, 8)
    graph = shipped(transform(model, kwargs={"a": a, "b": b}, capture=False), form, tmp_path)
    assert_same(graph(b=b, a=a), eager(model)(b=b, a=a))
    joined = layer(lambda self, **given: self.fc(torch.cat([*given.values()])))
    with pytest.raises(amp_fx.AmpFxError, match="order of its keyword arguments"):
        shipped(transform(joined, kwargs={"a": a, "b": b}, capture=False), form, tmp_path)


@pytest.mark.parametrize("form", ["graph", "pt2"])
@pytest.mark.parametrize(
    "is_usual", [lambda b, t: b * t > 1, lambda b, t: b + t > 3, lambda b, t: b > 0, lambda b, t: t - 1]
)
def test_small_sizes_are_right_or_refused(is_usual, form, tmp_path):
    model = layer(lambda self, x: (self.fc(x), x.new_full((), 1 if is_usual(*x.shape[:2]) else 2)))
    graph = shipped(transform(model, torch.randn(3, 4, 8), capture=False), form, tmp_path)
    for sizes in itertools.product(range(4), range(1, 4)):
        x = torch.randn(*sizes, 8)
        if not is_usual(*sizes):
            with pytest.raises(REFUSALS):
                graph(x)
        elif sizes[0]:
            assert_same(graph(x), eager(model)(x))


@pytest.mark.parametrize("form", FORMS)
def test_a_condition_on_sizes_that_is_no_range_is_checked(form, tmp_path):
    model = layer(lambda self, x: self.fc(F.pad(x, (0, 0, 0, 2)) if x.size(0) % 4 else x))
    mixed = transform(model, torch.randn(8, 8), dtype=FP16, capture=False)
    graph = shipped(mixed, form, tmp_path)
    assert_same(graph(x := torch.randn(12, 8)), eager(model, FP16)(x))
    with pytest.raises(REFUSALS, match="satisfy|Guard failed"):
        graph(torch.randn(6, 8))
    with pytest.warns(UserWarning, match=r"Mod\(x.size\(0\), 4\)"):
        amp_fx.export(mixed, tmp_path / "m.onnx")


# Modes


@pytest.mark.parametrize("inner", [nn.RReLU(), nn.MultiheadAttention(8, 2, 0.5)])
def test_a_mode_that_only_pytorchs_own_layers_ask_for_is_checked(inner):
    model = layer(lambda self, x: self.inner(*[self.fc(x)] * (1 if isinstance(inner, nn.RReLU) else 3)), inner=inner)
    with pytest.raises(AssertionError, match="made in eval mode"):
        graph_of(model, x := torch.randn(2, 8)).train()(x)


@pytest.mark.parametrize("form", FORMS)
def test_an_autocast_that_would_change_it_is_refused(form, tmp_path):
    model, x = mlp().eval(), torch.randn(3, 8)
    policy = amp_fx.Policy.load("cpu").override("fp32", modules="2")
    (tmp_path / "plain").mkdir()
    plain = shipped(transform(model, x), form, tmp_path / "plain")
    assert_same(eager(plain)(x), eager(model)(x))
    mended = shipped(transform(model, x, policy=policy), form, tmp_path)
    for graph, dtype in ((plain, FP16), (mended, BF16)):
        with pytest.raises(REFUSALS, match="autocast would change|dtype mismatch"):
            eager(graph, dtype)(x)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "pt2"])
@pytest.mark.parametrize("training", [False, True])
def test_the_other_mode_is_refused_only_where_it_matters(training, form, tmp_path):
    x = torch.randn(2, 8)
    clamped = layer(lambda self, x: self.fc(x) if self.training else self.fc(x).clamp(-99, 99)).train(training)
    graph = shipped(transform(clamped, x, capture=False), form, tmp_path)
    assert_same(graph(x), eager(clamped)(x))
    with pytest.raises(REFUSALS, match="was made in"):
        graph.train(not training)(x)
    idle = layer(lambda self, x: F.dropout(self.fc(x), 0.0, self.training)).train(training)
    assert_same(shipped(transform(idle, x, capture=False), form, tmp_path).train(not training)(x), eager(idle)(x))


@pytest.mark.parametrize("form", ["graph", "saved graph"])
@pytest.mark.parametrize(
    "asks",
    [
        lambda x, h: torch.is_grad_enabled(),
        lambda x, h: h.requires_grad,
        lambda x, h: x.requires_grad,
        lambda x, h: h.grad_fn is None,
    ],
)
@pytest.mark.parametrize("flag", [False, True])
def test_gradient_modes_are_right_or_refused(flag, asks, form, tmp_path):
    model, x = layer(lambda self, x: (h := self.fc(x)) * (2 if asks(x, h) else 1)), torch.randn(2, 8)
    mixed = transform(model, x.clone().requires_grad_(flag), capture=False)
    graph = shipped(mixed, form, tmp_path)
    for grad, given in itertools.product((True, False), repeat=2):
        with torch.set_grad_enabled(grad):
            try:
                assert_same(graph(x.clone().requires_grad_(given)), eager(model)(x.clone().requires_grad_(given)))
            except AssertionError as error:
                assert "grad off" in str(error) or "requires_grad=" in str(error)
                assert (grad, given) != (True, flag)
    with pytest.raises(amp_fx.AmpFxError, match="Export it frozen"):
        shipped(mixed, "pt2", tmp_path)


def test_a_look_at_the_grad_mode_that_changes_nothing_is_no_check():
    model, x = (
        layer(lambda self, x: x if torch.is_grad_enabled() and self.skips else self.fc(x), skips=False),
        torch.randn(2, 8),
    )
    graph = graph_of(model, x)
    with torch.no_grad():
        assert_same(graph(x), eager(model)(x))


def test_a_file_gives_no_gradient_that_would_be_wrong(tmp_path):
    class Reversal(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, h: h * 1), staticmethod(lambda ctx, gradient: -gradient)

    model, x = layer(lambda self, x: Reversal.apply(self.fc(x))), torch.randn(2, 8)
    assert not shipped(transform(model, x), "pt2", tmp_path)(x).requires_grad


# Side effects


def setting(name, value):
    return lambda self, x, h: setattr(self, name, value(self, x, h))


LOG = []
REFUSED = {
    "state": (setting("state", lambda m, x, h: m.state + h.mean()), "model.state"),
    "state alone": (setting("state", lambda m, x, h: m.state + 1), "each call changes model.state"),
    "stash": (setting("last", lambda m, x, h: h), "model.last"),
    "stash in an object": (setting("last", lambda m, x, h: types.SimpleNamespace(h=[h])), "model.last"),
    "number": (setting("last", lambda m, x, h: h.sum().item()), "model.last"),
    "counter": (setting("calls", lambda m, x, h: m.calls + 1), "each call changes model.calls"),
    "counter of the class": (lambda m, x, h: setattr(type(m), "seen", getattr(m, "seen", 0) + 1), "Layer.seen"),
    "log": (lambda m, x, h: m.log.append(len(m.log)), "model.log"),
    "global log": (lambda m, x, h: LOG.append(1), "LOG"),
    "iterator": (lambda m, x, h: next(m.steps), "model.steps"),
    "first draw": (setting("noise", lambda m, x, h: getattr(m, "noise", torch.randn(8))), "call the model once"),
    "first call": (lambda m, x, h: (h.add_(m.calls), setattr(m, "calls", 1)), "call the model once"),
    "random": (lambda m, x, h: h.mul_(random.random()), "random generator"),
    "rare random": (lambda m, x, h: random.choice(range(999)) or h.zero_(), "random generator"),
    "NumPy": (lambda m, x, h: h.mul_(numpy.random.rand()), "random generator"),
    "own generator": (lambda m, x, h: h.mul_(m.generator.random()), "model.generator"),
    "new generator": (lambda m, x, h: h.add_(numpy.random.default_rng().random() * 1e9), "differ for the example"),
    "largest size": (
        lambda m, x, h: (setattr(m, "most", max(getattr(m, "most", 0), x.size(0))), h.add_(m.most)),
        "model.most",
    ),
    "seed": (lambda m, x, h: torch.manual_seed(1), "set no seed"),
    "data": (lambda m, x, h: setattr(m.fc.bias, "data", m.fc.bias.data * 2), "assigns to `.data`"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_side_effect_is_an_error_that_names_it(name):
    effect, named = REFUSED[name]
    own = {"calls": 0, "log": [], "steps": itertools.count(), "generator": numpy.random.default_rng(0)}
    model = layer(lambda self, x: (h := self.fc(x), effect(self, x, h))[0], **own)
    model.state = torch.zeros(())
    with pytest.raises(amp_fx.AmpFxError, match=named):
        graph_of(model, torch.randn(4, 8))
    assert not (LOG or model.log or model.calls or model.state or hasattr(model, "seen"))


def test_a_write_to_an_argument_is_an_error_unless_it_is_returned():
    x = torch.randn(2, 8)
    with pytest.raises(amp_fx.AmpFxError, match="its argument history"):
        graph_of(layer(lambda self, x, history: (history.append(x), self.fc(x))[1]), x, [x])
    model = layer(lambda self, features: (features.update(h=self.fc(features["x"])), features)[1])
    assert_same(graph_of(model, {"x": x})({"x": x}), eager(model)({"x": x}))


@pytest.mark.parametrize("form", ["graph", "pt2"])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["root", "inner"])
def test_a_buffer_that_is_assigned_to_is_carried_along(wrap, form, tmp_path):
    def forward(self, x):
        self.total = self.total + self.fc(x).mean(0).detach()
        return self.total * 2

    def run(make):
        torch.manual_seed(0)
        call = make(wrap(layer(forward, total=torch.zeros(8))).eval(), x := torch.randn(2, 8))
        return [call(x) for _ in range(3)]

    assert_same(run(lambda model, x: shipped(transform(model, x), form, tmp_path)), run(lambda model, x: eager(model)))


def test_a_plain_tensor_that_is_written_to_starts_where_it_was():
    model, x = layer(lambda self, x: self.fc(x) * self.steps.add_(1)), torch.randn(2, 8)
    model.steps = torch.zeros(())
    graph = graph_of(model, x)
    assert model.steps == 0
    assert_same([graph(x), graph(x)], [eager(model.fc)(x) * count for count in (1, 2)])


def filled_at_first(self, x):
    if self.table is None or len(self.table) < len(x):
        self.table, self.is_built = torch.arange(x.size(0)).type_as(x).cos()[:, None], True
    self.batch_size = x.size(0)
    return self.fc(x) * self.table[: x.size(0)]


def in_a_buffer_of_none():
    model = layer(filled_at_first)
    model.register_buffer("table", None, persistent=False)
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("form", ["graph", "pt2"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: layer(filled_at_first, table=None),
        lambda: nn.Sequential(layer(filled_at_first, table=None)).eval(),
        in_a_buffer_of_none,
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8))).eval(),
        lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8))).eval(),
    ],
)
def test_a_cache_of_the_models_own_is_no_side_effect(build, form, tmp_path):
    model = build()
    graph = shipped(transform(model, torch.randn(3, 8), capture=False), form, tmp_path)
    assert all(getattr(module, "table", None) is None for module in model.modules())
    for count in (3, 5):
        assert_same(graph(x := torch.randn(count, 8)), eager(model)(x))


# Ordinary models


@dataclasses.dataclass(slots=True)
class Features:
    x: torch.Tensor
    kind: str = "text"


@pytest.mark.parametrize("form", [*FORMS[:-1], "onnx"])
@pytest.mark.parametrize("container", [hf.BatchEncoding, dict, lambda parts: Features(**parts)])
def test_containers_and_strings_among_the_arguments_and_results(container, form, tmp_path):
    def forward(self, features, names):
        x, kind = (features.x, features.kind) if isinstance(features, Features) else (features["x"], features["kind"])
        return Features(self.fc(x) * len(kind + names[0]), kind)

    model, parts = layer(forward), {"x": torch.randn(2, 8), "kind": 'a "b'}
    mixed = transform(model, container(parts), ["c"], dtype=FP16, capture=False)
    if form == "onnx":
        assert [given.name for given in onnx.load(amp_fx.export(mixed, tmp_path / "m.onnx")).graph.input] == [
            "features_x"
        ]
    else:
        graph = shipped(mixed, form, tmp_path)
        expected = eager(model, FP16)(container(parts), ["c"])
        assert_same(graph(parts, ["c"]), Features(expected.x, None) if form == "pt2" else expected)
        with pytest.raises(REFUSALS):
            graph(parts | {"kind": "other"}, ["c"])


EXPERTS = {
    "Mixtral": {},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "XLNet": None,
}


@pytest.mark.parametrize("name", ["Mixtral", pytest.param("Qwen3Moe", marks=pytest.mark.slow), "XLNet"])
def test_mixtures_of_experts_and_xlnet(name):
    sizes = TINY | {"num_key_value_heads": 2, "use_cache": False} | (EXPERTS[name] or {})
    sizes = {"vocab_size": 50, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16} if name == "XLNet" else sizes
    model = getattr(hf, f"{name}Model")(getattr(hf, f"{name}Config")(**sizes)).eval()
    graph, ids = graph_of(model, IDS, MASK), torch.randint(3, 50, (3, 5))
    mask = torch.ones_like(ids).tril(2)
    assert conversions(lambda: eager(model)(ids, mask))
    assert_same(graph(ids, mask)["last_hidden_state"], eager(model)(ids, mask).last_hidden_state)


@torch.library.custom_op("amp_fx_effects::doubled", mutates_args=())
def doubled(x: torch.Tensor, by_product: bool) -> torch.Tensor:
    return (x @ (2 * torch.eye(8, dtype=x.dtype))).to(x.dtype) if by_product else x * 2


doubled.register_fake(lambda x, by_product: torch.empty_like(x))


def test_a_call_that_tracing_cannot_see_into_is_kept_if_nothing_is_cast_there():
    def inverse(x):
        window = torch.hann_window(8)
        return torch.istft(torch.stft(x.float(), 8, 2, window=window, return_complex=True), 8, 2, window=window)

    x = torch.randn(2, 8)
    for hidden in (
        lambda x: doubled(x, False),
        lambda x: doubled(x.bfloat16(), True),
        torch.no_grad()(lambda x: doubled(x, False)),
        inverse,
    ):
        model = layer(lambda self, x: self.fc(hidden(x)))  # noqa: B023
        assert_same(graph_of(model, x)(x), eager(model)(x))
    with pytest.raises(amp_fx.AmpFxError, match="doubled is opaque"):
        graph_of(layer(lambda self, x: self.fc(doubled(x, True))), torch.zeros(2, 8))


@pytest.mark.filterwarnings("error:The file holds only")
@pytest.mark.parametrize("form", ["graph", "pt2", "onnx"])
def test_a_decoder_with_a_mask_takes_a_short_prompt(form, tmp_path):
    config = hf.OPTConfig(ffn_dim=16, word_embed_proj_dim=16, **TINY)
    mixed = amp_fx.transform(hf.OPTForCausalLM(config).eval(), "cpu", FP16, capture=False)
    with torch.no_grad():
        name, cache = list(mixed(IDS).items())[1]
    example = {"input_ids": IDS, "attention_mask": torch.ones(2, 6).long(), name: cache}
    if form == "onnx":
        inputs = onnx.load(amp_fx.export(amp_fx.freeze(mixed), tmp_path / "m.onnx", example_kwargs=example)).graph.input
        assert {given.type.tensor_type.shape.dim[0].dim_param for given in inputs} == {"batch_size"}
        return
    graph = shipped(amp_fx.freeze(mixed), form, tmp_path, example_kwargs=example)
    empty = tuple((held.keys[:, :, :0], held.values[:, :, :0]) for held in cache.layers)
    for length in (1, 3):
        given = {"input_ids": IDS[:, :length], "attention_mask": MASK[:, :length]}
        assert graph(**given, **{name: empty})["logits"].shape == (2, length, 50)


def test_onnx_axes_have_one_name_only_if_they_are_equal(tmp_path):
    def axes(model, **example):
        path = amp_fx.export(transform(model, kwargs=example, dtype=FP16, capture=False), tmp_path / "m.onnx")
        return [[dim.dim_param for dim in given.type.tensor_type.shape.dim] for given in onnx.load(path).graph.input]

    bert = hf.BertModel(hf.BertConfig(**TINY)).eval()
    assert axes(bert, input_ids=IDS, attention_mask=MASK) == [["batch_size", "sequence_length"]] * 2
    scores = layer(lambda self, queries, keys: self.fc(queries) @ keys.T)
    assert axes(scores, queries=torch.randn(3, 8), keys=torch.randn(3, 8)) == [
        ["batch_size", ""],
        ["keys_batch_size", ""],
    ]


@pytest.mark.parametrize("form", [*FORMS, "onnx", "to_folder"])
@pytest.mark.parametrize("name", ['a" if not print("ran") else "a', "a\nprint('ran')\\"])
def test_a_name_is_never_code(name, form, tmp_path, capfd):
    model = nn.Sequential()
    model.add_module(
        name,
        layer(
            lambda self, x: self.heads[name](x) * self.scales[name],
            heads=nn.ModuleDict({name: nn.Linear(8, 8)}),
            scales=nn.ParameterDict({name: torch.ones(8)}),
        ),
    )
    mixed, x = transform(model.eval(), torch.randn(2, 8), dtype=FP16), torch.randn(2, 8)
    if form == "onnx":
        amp_fx.export(mixed, tmp_path / "m.onnx")
    elif form == "to_folder":
        with pytest.raises(amp_fx.AmpFxError, match="name"):
            mixed.to_folder(tmp_path)
    else:
        assert_same(shipped(mixed, form, tmp_path)(x), eager(model, FP16)(x))
    assert "ran" not in capfd.readouterr().out
