import warnings

import pytest
import torch
from oracle import BF16, FP16, FP32, dtypes, dtypes_on, fake_like, mlp, run_python
from torch._subclasses.fake_tensor import FakeTensorMode

import amp_fx


def settings(mixed):
    found = mixed._amp_fx.settings
    return found.device, found.dtype


def sample(x):
    h = x @ x
    return h, h.exp(), h.sum(), torch.nn.functional.layer_norm(h, (2,)), h.norm(), torch.cat([h, h]).cumsum(0)


def test_the_device_is_inferred(monkeypatch):
    assert settings(amp_fx.transform(mlp())) == ("cpu", BF16)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert settings(amp_fx.transform(sample, example_inputs=fake_like(torch.empty(2, 2), "cuda"))) == ("cuda", FP16)
    asked = []
    for found, expected in [(torch.device("xpu"), "xpu"), (None, "cpu")]:
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda found=found, **how: asked.append(how) or found
        )
        assert settings(amp_fx.transform(sample))[0] == expected
    assert asked == [{"check_available": True}] * 2


def test_the_dtype_is_the_devices_default():
    assert settings(amp_fx.transform(sample, torch.device("cuda:1"))) == ("cuda", FP16)


@pytest.mark.parametrize("table", ["cuda", "xpu", "mps"])
def test_a_devices_table_agrees_with_its_kernels(table):
    x = torch.randn(2, 2)
    expected = dtypes_on(table, FP16, sample, x)
    assert FP16 in expected and FP32 in expected
    assert dtypes(amp_fx.transform(sample, "cpu", FP16, policy=table)(x)) == expected


@pytest.mark.parametrize("device", ["mtia", "maia", "xla"])
def test_other_devices_take_their_own_table(device):
    with warnings.catch_warnings(action="error"):
        mixed = amp_fx.transform(lambda x: (x @ x).relu(), device, BF16)
    assert {row.reason for row in amp_fx.explain(mixed)} == {f"{device} table"}


@pytest.mark.parametrize("device", ["ipu", "hpu"])
def test_a_backend_without_rules_takes_the_users_policy_or_else_cudas(device):
    with pytest.warns(UserWarning, match="CUDA's table"):
        assert f"torch.float16, '{device}'" in amp_fx.transform(mlp(), device, FP16).code
    with warnings.catch_warnings(action="error"):
        assert {row.reason for row in amp_fx.explain(amp_fx.transform(mlp(), device, FP16, policy="xla"))} == {
            "xla table"
        }


def test_a_custom_backend(tmp_path):
    (policy := tmp_path / "npu.toml").write_text('format = 1\n[rules]\nlower = ["mm"]\nfp32 = ["sin"]\n')
    script = """
        import sys, types, warnings, pytest, torch, amp_fx
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

        _setup_privateuseone_for_python_backend("npu")
        with pytest.raises(ValueError, match="get_amp_supported_dtype"):
            amp_fx.transform(torch.mm, "npu")
        torch.npu.get_amp_supported_dtype = lambda: [torch.float16]
        with pytest.raises(ValueError, match="cannot be used on npu. Use torch.float16"):
            amp_fx.transform(torch.mm, "npu", torch.bfloat16)

        def sample(x):
            h = x.mm(x)
            return h, h.exp(), h.sin()

        def dtypes(**options):
            with FakeTensorMode(allow_non_fake_inputs=True):
                x = torch.empty(2, 2, device="npu")
                mixed = amp_fx.transform(sample, "npu", example_inputs=x, fullgraph=True, **options)
                return [each.dtype.itemsize for each in mixed(x)]

        with pytest.warns(UserWarning, match="CUDA's table"):
            assert dtypes() == [2, 4, 2]
        assert dtypes(policy=sys.argv[1]) == [2, 2, 4]

        def lowered(a, b):
            with torch.autocast("npu", enabled=False):
                return torch.mm(a.half(), b.half())

        library = torch.library.Library("aten", "IMPL")
        library.impl("mm", lowered, "AutocastPrivateUse1")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*CUDA's table")
            assert dtypes() == [2, 2, 2]
        print("done")
    """
    assert run_python(script, policy).strip() == "done"


def test_a_device_without_autocast():
    with pytest.raises(ValueError, match="'meta' has no autocast"):
        amp_fx.transform(sample, "meta")
    with pytest.raises(ValueError, match="'meta' has no autocast"):
        amp_fx.autocast("meta")
    x = torch.randn(2, 2)
    with warnings.catch_warnings(action="error"), amp_fx.autocast("meta", enabled=False):
        assert set(dtypes(amp_fx.transform(sample, "meta", enabled=False)(x))) == {FP32}


def test_a_dtype_that_the_device_cannot_use(monkeypatch, examples):
    with pytest.raises(ValueError, match="torch.float64 cannot be used on cpu. Use torch.float16 or torch.bfloat16"):
        amp_fx.transform(sample, "cpu", torch.float64)

    def region(x):
        with torch.autocast("cpu", torch.float64):
            return x @ x

    x = torch.randn(2, 2)
    with pytest.warns(UserWarning, match="not supported"):
        assert amp_fx.transform(region, "cpu", example_inputs=x if examples else None)(x).dtype == FP32
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: False)
    with pytest.raises(ValueError, match="cannot be used on cuda. Use torch.float16"):
        amp_fx.transform(sample, "cuda", BF16)
    with warnings.catch_warnings(action="error"):
        assert settings(amp_fx.transform(sample, "cuda", BF16, enabled=False)) == ("cuda", BF16)


def test_disabled_with_float32_is_quiet():
    x = torch.randn(2, 2)
    with warnings.catch_warnings(action="error"), amp_fx.autocast("cpu", FP32, enabled=False):
        assert amp_fx.transform(torch.mm, "cpu", FP32, enabled=False, example_inputs=(x, x))(x, x).dtype == FP32


def test_autocast_in_eager_code():
    x, region = torch.randn(2, 2), amp_fx.autocast("cpu", FP16)
    with region, region:
        assert (x @ x).dtype == FP16
    assert amp_fx.autocast()(torch.mm)(x, x).dtype == BF16
    with pytest.raises(ValueError, match="'gpu' is not a device name"):
        amp_fx.autocast("gpu")
