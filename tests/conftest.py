import logging

import pytest
import torch

from amp_fx.compat import dispatcher

torch.set_num_threads(1)
# pytest gives a handler to each logger that does not propagate, and Dynamo would then write out all that it traces.
logging.getLogger("torch.__trace").propagate = True


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long sweeps")
    parser.addoption("--programs", type=int, default=40, help="how many random programs to check")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cuda" in [mark.name for mark in item.iter_markers()] and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("jit") and not hasattr(torch.jit, "script"):
            item.add_marker(pytest.mark.skip(reason="this PyTorch has no TorchScript"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(autouse=True)
def seeded_and_clean():
    torch.manual_seed(0)
    keys = dispatcher.thread_keys()
    yield
    assert dispatcher.thread_keys() == keys
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert torch.backends.mha.get_fastpath_enabled()
    assert not torch.compiler.is_compiling() and "custom" not in torch.fx.traceback.get_current_meta()


@pytest.fixture(params=[True, False], ids=["examples", "no examples"])
def examples(request):
    return request.param
