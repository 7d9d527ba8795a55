"""What happens when a version of torch lacks an internal, or Dynamo fails of itself."""

import warnings

import pytest
import torch
from oracle import assert_same, autocast_hits, eager, mlp, run_python, transform
from torch._dynamo.output_graph import OutputGraph

import amp_fx
from amp_fx.capture.dynamo import capturer
from amp_fx.compat import patching


def test_this_torch_has_all_that_is_patched():
    assert capturer.missing_internals() == []


def test_each_patch_says_why_and_is_undone():
    def targets():
        return [vars(owner).get(name) for owner, name in filter(None, (found.place for found in patching.DECLARED))]

    before, x = targets(), torch.randn(2, 8)
    amp_fx.to_graph(transform(mlp(), x, policy="cuda"))
    assert targets() == before and all(found.substitute.__doc__ for found in patching.DECLARED)
    assert len({found.target for found in patching.DECLARED}) == len(patching.DECLARED)


def test_a_backend_can_set_autocast_up_after_a_capture_for_it():
    code = """
        import torch, amp_fx
        from torch._subclasses.fake_tensor import FakeTensorMode
        with FakeTensorMode():
            x = torch.empty(4, 4, device="xla")
            print(amp_fx.transform(lambda x: (x @ x).exp(), "xla")(x).dtype)
        torch.library.Library("_", "IMPL").fallback(torch.library.fallthrough_kernel, "AutocastXLA")
    """
    assert run_python(code) == "torch.bfloat16\n"


@pytest.mark.parametrize(
    "removal",
    [
        "del torch._dynamo.variables.ctx_manager.AutocastModeVariable.enter, Base.enter",
        "del torch._dynamo.config._config['allow_rnn']",
        "del torch._dynamo.types.ConvertFrameReturn",
    ],
    ids=["patch", "setting", "import"],
)
def test_a_missing_internal_warns_once_and_gives_right_results(removal):
    code = f"""
        import warnings, torch, torch._dynamo, amp_fx
        from torch._dynamo.variables.ctx_manager import ContextWrappingVariable as Base
        {removal}
        model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            results = [amp_fx.transform(model, "cpu", example_inputs=x)(x) for _ in range(2)]
        with torch.autocast("cpu"):
            assert all(torch.equal(each, model(x)) for each in results)
        print(sum(torch.__version__ in str(each.message) for each in said))
    """
    assert run_python(code) == "1\n"


def failing(*args, **kwargs):
    raise KeyError("inside Dynamo")


def test_an_internal_error_is_no_break_and_does_not_last(monkeypatch):
    model, x = mlp(), torch.randn(2, 8)
    mixed = transform(model, examples=False)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        patch.setattr(OutputGraph, "compile_subgraph", failing)
        for _ in range(3):
            assert_same(mixed(x), eager(model)(x))
        with pytest.raises(amp_fx.AmpFxError, match="internal error of Dynamo"):
            transform(model, x, fullgraph=True)
    (message,) = [str(each.message) for each in said if "amp_fx" in str(each.message)]
    assert "internal error" in message and torch.__version__ in message
    for _ in range(4):
        assert_same(mixed(x), eager(model)(x))
    assert autocast_hits(lambda: mixed(x)) == 0 and "internal" not in str(amp_fx.explain(mixed))
