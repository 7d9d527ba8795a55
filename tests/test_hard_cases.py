import pytest
import torch
from hard_cases import CASES
from oracle import BF16, FP16, check
from toy_models import MODELS

UNDER_AUTOCAST = {"vmap_of_grad_through_norm", "autograd_grad_inside_forward"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_hard_case_trains_like_eager(case, examples):
    model, args = case()
    check(model, *args, examples=examples, explicit=case.__name__ not in UNDER_AUTOCAST)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", MODELS, ids=lambda build: build.__name__)
def test_architecture_trains_like_eager(build, dtype):
    if build.__name__ == "t5" and torch.__version__ < "2.12":
        pytest.xfail(
            "Dynamo breaks this graph, and then changes one gradient even with no backend; as it does under torch.compile"
        )
    model, inputs = build()
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
    check(model, *args, kwargs=kwargs, dtype=dtype)
