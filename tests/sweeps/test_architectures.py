"""The sweep of architectures, held against the table in docs/models.md and the counts in the README."""

import re
from pathlib import Path

import pytest
import torch
from architectures import ARCHITECTURES, judge

ROOT = Path(__file__).parents[2]
QUICK = {"ALBERT", "Mixtral", "Mamba", "wav2vec 2.0", "YOLOS", "ConvNeXt (timm)"}
TABLE = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
EXPLICIT = {name: cell == "yes" for name, cell in re.findall(r"^\| (.+?) \| .+? \| yes \| (.+?) \|$", TABLE, re.M)}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES]
)
def test_architecture_trains_like_eager(name):
    report = judge(name)
    assert report.casts > 0
    if f"torch {torch.__version__.partition('+')[0]}" not in TABLE:  # Dynamo breaks elsewhere
        pytest.skip("it trains like eager, but the table of explicit casts is for another torch")
    assert all(row.rule != "opaque" for row in report) == EXPLICIT[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_trains_like_eager_with_recompute(name):
    assert any(row.recomputed for row in judge(name, recompute=True))


def test_the_readme_counts_the_table():
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    assert list(EXPLICIT) == list(ARCHITECTURES)
    assert f"[{len(EXPLICIT)} tested architectures]" in readme
    assert f"In {sum(EXPLICIT.values())}, every cast is a node" in readme
