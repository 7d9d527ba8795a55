"""The comparisons that every other test relies on must themselves be able to fail."""

import dataclasses
import types

import pytest
import torch
from oracle import assert_same

from amp_fx.support import trees

ONE, NAN = torch.ones(2), torch.tensor([float("nan"), 1.0])


@dataclasses.dataclass
class Box:
    value: object


DIFFERENT_BITS = {
    "values": (ONE, ONE * 2),
    "dtypes": (ONE, ONE.double()),
    "shapes": (ONE, ONE[None]),
    "signs of zero": (ONE * 0, ONE * -0.0),
    "signs of an imaginary zero": (torch.complex(ONE, ONE * 0), torch.complex(ONE, ONE * -0.0)),
    "NaN on one side": (NAN, ONE),
    "in a dataclass": (Box(ONE), Box(ONE * 2)),
    "in a namespace": (types.SimpleNamespace(a=ONE), types.SimpleNamespace(a=ONE * 2)),
    "keys": ({"a": ONE}, {"b": ONE}),
    "lengths": ([ONE], [ONE, ONE]),
}
NOT_THE_SAME = DIFFERENT_BITS | {
    "plain values": ([ONE, 1], [ONE, 2]),
    "a missing tensor": ([ONE, None], [None, ONE]),
    "no tensor at all": (Box(1), Box(1)),
    "two failures": (Exception(), Exception()),
}


@pytest.mark.parametrize("name", NOT_THE_SAME)
def test_assert_same_refuses(name):
    for pair in (NOT_THE_SAME[name], NOT_THE_SAME[name][::-1]):
        with pytest.raises(AssertionError):
            assert_same(*pair)


@pytest.mark.parametrize("name", DIFFERENT_BITS)
def test_same_bits_refuses(name):
    assert not trees.same_bits(*map(trees.named, DIFFERENT_BITS[name]))


def test_both_accept_equal_bits():
    first, second = ([Box(NAN.clone()), ONE * -0.0, ONE.bool(), ONE.long(), None] for _ in range(2))
    assert_same(first, second)
    assert trees.same_bits(trees.named(first), trees.named(second))
