"""`apply` and `remove`, and a transformed module where a framework expects the model."""

import copy
import inspect
import io
import types

import peft
import pytest
import torch
import transformers as hf
from oracle import BF16, FP16, FP32, Model, assert_same, autocast, autocast_hits, eager, mlp, observed, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_models import SMALL

import amp_fx

X, IDS = torch.randn(2, 8, generator=torch.Generator().manual_seed(0)), torch.arange(3, 19).view(2, 8)
CPU = amp_fx.Policy.load("cpu")


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, **SMALL | {"num_hidden_layers": 1}))


@pytest.fixture(params=[None, True], ids=["no graph", "graphs"])
def capture(request):
    return request.param


@pytest.fixture
def pair(capture):
    """Gives the model, applied, and a plain copy."""

    def applied(model, **options):
        plain, kind, options = copy.deepcopy(model), type(model), dict(keep_io_types=False, capture=capture) | options
        assert amp_fx.apply(model, "cpu", **options) is model and type(model) is kind
        return model, plain

    return applied


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def pickled(value):
    return torch.load(io.BytesIO(saved(value)), weights_only=False)


def test_an_applied_model_trains_like_eager(examples, capture, pair):
    model, plain = pair(mlp(), example_inputs=X if examples else None)
    assert_same(observed(model, model, (X,)), observed(plain, eager(plain), (X,)))
    assert autocast_hits(lambda: eager(plain)(X)) == 2 and autocast_hits(lambda: model(X)) == (0 if capture else 2)


def test_submodules_and_methods_are_covered(capture, pair):
    model, plain = pair(llama().eval())
    uses = [
        lambda m: m.lm_head(m.model(IDS)[0]),
        lambda m: m.forward(IDS).logits,
        lambda m: m.generate(IDS, max_new_tokens=2, output_logits=True, return_dict_in_generate=True).logits,
    ]
    for use in uses:
        assert_same(use(model), eager(use)(plain))
        assert (autocast_hits(lambda: use(model)) == 0) == bool(capture)  # noqa: B023
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)


def test_hooks_run_once_and_under_the_policy(pair):
    model, plain = pair(mlp(), policy=CPU.override("fp32", modules="2"))
    for each in (model, plain):
        each[0].register_forward_pre_hook(lambda _, args: args[0] @ torch.eye(8) + 1)
        each.register_forward_hook(lambda _, args, output: output @ torch.eye(4) + 1)
    assert_same(model[0](X), eager(plain[0])(X))
    assert_same(model(X), amp_fx.transform(plain, "cpu", policy=CPU.override("fp32", modules="2"))(X))
    assert model[2](torch.ones(2, 16).bfloat16()).dtype == FP32


def test_it_can_follow_the_scripts_autocast(pair):
    model, plain = pair(mlp(), enabled=None, policy=CPU.override("fp32", modules="2"))
    assert_same(model(X), plain(X))
    with autocast(FP16):
        assert (model[0](X).dtype, model(X).dtype) == (FP16, FP32)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize(
    "build", [mlp, lambda: torch.fx.symbolic_trace(mlp()), lambda: nn.Sequential(torch.fx.symbolic_trace(mlp()))]
)
def test_a_copy_is_applied_on_its_own_weights(build, duplicate, pair):
    model, plain = pair(build(), dtype=FP16)
    model(X)
    twin = duplicate(model)
    nn.init.zeros_(next(model.parameters()))
    assert_same(twin(X), eager(plain, FP16)(X))
    assert_same(amp_fx.remove(twin)(X), plain(X))


def test_a_parametrized_model_can_be_copied(pair):
    model, plain = pair(nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)))
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.bias)
    assert_same(twin(X), eager(plain)(X))


def test_checkpoints_and_parts_have_no_trace(tmp_path, pair):
    model, _ = pair(llama())
    model(IDS)
    model.save_pretrained(tmp_path)
    assert b"amp_fx" not in b"".join(
        [saved(model.state_dict()), saved(model.lm_head), *map(type(tmp_path).read_bytes, tmp_path.iterdir())]
    )


def test_modules_that_come_later_are_covered(pair):
    model, plain = pair(mlp(), policy=CPU.override("fp32", modules=nn.Linear).override("lower", modules="0"))
    model(X)
    old, model[2] = model[2], nn.Sequential(nn.Linear(16, 4))
    assert model[2][0](torch.ones(2, 16).bfloat16()).dtype == model(X).dtype == FP32
    model.insert(3, nn.PReLU())  # past the hook that tells of a new module
    assert model(X).dtype == model[3](X).dtype == BF16
    assert vars(old).keys() == vars(plain[2]).keys()


def test_peft_after_apply(pair):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)

    model, plain = map(with_lora, pair(llama()))
    given = dict(input_ids=IDS, labels=IDS, use_cache=False)
    assert_same(observed(model, model, (), given), observed(plain, eager(plain), (), given))
    assert_same(model.merge_and_unload().state_dict(), plain.merge_and_unload().state_dict())


def test_a_second_adapter_is_initialised_as_without_amp_fx(pair):
    def with_adapters(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
        (model := peft.get_peft_model(model, config)).add_adapter("second", copy.deepcopy(config))
        return model.state_dict()

    assert_same(*map(with_adapters, pair(llama())))


def test_applying_again_replaces_the_settings_and_remove_restores_all():
    model = mlp()
    model[0].forward = own = lambda x: nn.Linear.forward(model[0], x)
    before = [dict(vars(each)) for each in model.modules()]
    assert amp_fx.apply(model, "cpu", keep_io_types=False)(X).dtype == BF16
    assert amp_fx.apply(model, "cpu", FP16, keep_io_types=False)(X).dtype == model[0](X).dtype == FP16
    with pytest.raises(ValueError, match="fails on example_inputs"):
        amp_fx.apply(model, "cpu", example_inputs=torch.ones(2, 3), capture=True)
    assert model(X).dtype == FP16
    with pytest.raises(ValueError, match="part of an applied Sequential"):
        amp_fx.remove(model[0])
    assert amp_fx.remove(model)(X).dtype == FP32
    assert [vars(each) for each in model.modules()] == before and model[0].forward is own
    with pytest.raises(ValueError, match="never given to amp_fx.apply"):
        amp_fx.remove(model)


def test_a_part_can_have_settings_of_its_own():
    model = amp_fx.apply(nn.Sequential(nn.Linear(8, 8), mlp()), "cpu", keep_io_types=False)
    amp_fx.apply(model[1], "cpu", FP16, keep_io_types=False)
    assert (model[0](X).dtype, model(X).dtype) == (BF16, FP16)
    assert amp_fx.remove(model[1])(X).dtype == BF16
    amp_fx.apply(model[1], "cpu", FP16)
    assert amp_fx.apply(model, "cpu", keep_io_types=False)(X).dtype == BF16


@pytest.mark.parametrize("given", [lambda x: x, amp_fx.transform(mlp(), "cpu")])
def test_apply_takes_only_a_plain_module(given):
    with pytest.raises(ValueError, match="use transform|original model"):
        amp_fx.apply(given)


def test_a_framework_can_wrap_forward_and_unwrap_it(capture, pair):
    model, plain = pair(mlp())
    original, calls = model.forward, []
    model.forward = types.MethodType(lambda self, x: calls.append(1) or original.__func__(self, x).float(), model)
    assert_same(model(X), eager(plain)(X).float())
    assert calls == [1] and (autocast_hits(lambda: model(X)) == 0) == bool(capture)
    model.forward = types.MethodType(original, model).__func__
    assert vars(amp_fx.remove(model)).keys() == vars(plain).keys()


@pytest.mark.parametrize("how", ["module", "in place", "forward"])
@pytest.mark.parametrize("build", [mlp, lambda: Model(lambda m, x: m.net(x), net=mlp())])
def test_torch_compile_gets_the_explicit_graph(build, how, pair):
    (model, plain), seen = pair(build()), []
    options = dict(backend=lambda graph, _: seen.append(graph.code) or graph)
    if how == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "in place":
        model.compile(**options)
    compiled = torch.compile(model, **options) if how == "module" else model
    assert_same(compiled(X), eager(plain)(X))
    assert len(seen) == 1 and "bfloat16" in seen[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_graph_break(reentrant, pair):
    def body(m, x):
        with torch.autocast("cpu", enabled=False):
            x = checkpoint(m.first, x * 1, use_reentrant=reentrant)
        return checkpoint(m.net, x, use_reentrant=reentrant)

    first = Model(lambda m, x: m.fc(x) if x.sum() > 0 else m.fc(-x), fc=nn.Linear(8, 8))
    (model, plain), x = pair(Model(body, first=first, net=mlp())), X.clone().requires_grad_()
    assert_same(observed(model, model, (x,)), observed(plain, eager(plain), (x,)))


def test_the_other_verbs_take_an_applied_model(tmp_path, pair):
    model, plain = pair(mlp().eval(), example_inputs=X)
    expected, frozen = eager(plain)(X), amp_fx.freeze(model)
    file = torch.export.load(amp_fx.export(model, tmp_path / "model.pt2")).module()
    assert_same(
        [each(X) for each in (frozen, amp_fx.to_graph(model), file, amp_fx.transform(model, "cpu"))], [expected] * 4
    )
    found = amp_fx.compare(model, model, [X])
    assert found.bit_equal and found.error == amp_fx.compare(plain, model, [X]).error > 0
    assert amp_fx.explain(model).casts == 5 and frozen[0].weight.dtype == BF16


@pytest.mark.parametrize("strict", [False, True])
def test_the_exporter_of_transformers(strict, pair):
    config = hf.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=dict(batch_size=1, max_cache_len=8)
    )
    model = llama().eval()
    model.generation_config = config
    model, plain = pair(model, policy=CPU.override("fp32", modules="lm_head"))
    given = dict(input_ids=IDS[:1, :1], cache_position=torch.tensor([0]))
    exported = hf.convert_and_export_with_cache(model, *given.values(), strict=strict)
    logits = tensors(exported.module()(**given))[0]
    assert logits.dtype == FP32 and not torch.equal(logits, plain(IDS[:1, :1]).logits)
    assert_same(logits, model(IDS[:1, :1]).logits)


def test_data_parallel_is_refused():
    with pytest.raises(amp_fx.AmpFxError, match="DistributedDataParallel"):
        amp_fx.apply(mlp(), "cpu")._replicate_for_data_parallel()


def test_a_transformed_module_answers_with_the_models_class():
    mixed = amp_fx.transform(llama(), "cpu")
    assert isinstance(mixed, torch.fx.GraphModule) and isinstance(mixed, hf.PreTrainedModel)
    assert type(mixed).__name__ == mixed._get_name() == "LlamaForCausalLM" and mixed.__class__ is hf.LlamaForCausalLM


@pytest.mark.parametrize("build", [mlp, lambda: Model(lambda m, x: m.net(x), net=mlp())])
def test_forward_can_be_rebound(build):
    model = build()
    plain = copy.deepcopy(model)
    model.forward = mixed = amp_fx.transform(model.forward, "cpu")
    assert_same([model(X), mixed(X), copy.deepcopy(model)(X)], [eager(plain)(X)] * 3)
    assert list(model.state_dict()) == list(plain.state_dict()) and amp_fx.explain(mixed).casts
    assert autocast_hits(lambda: model(X)) == 0
