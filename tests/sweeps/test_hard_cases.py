import pytest
from hard_cases import CASES, UNDER_AUTOCAST
from oracle import BF16, FP16, check
from toy_models import MODELS


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_hard_case_trains_like_eager(case, examples):
    model, args = case()
    check(model, *args, examples=examples, explicit=case.__name__ not in UNDER_AUTOCAST)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", MODELS, ids=lambda build: build.__name__)
def test_architecture_trains_like_eager(build, dtype):
    model, inputs = build()
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
    check(model, *args, kwargs=kwargs, dtype=dtype)
