"""Runs the code in the manual, the docstrings and the notebooks."""

import doctest
import re
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

import amp_fx

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def marks_of(path):
    text = path.read_text("utf-8")
    is_slow = path.suffix == ".ipynb" and "Trainer(" in text
    return [pytest.mark.pretrained] * ('from_pretrained("' in text.replace("\\", "") or is_slow) + [
        pytest.mark.slow
    ] * is_slow


@pytest.mark.parametrize("page", [pytest.param(page, id=page.name, marks=marks_of(page)) for page in PAGES])
def test_page(page, tmp_path):
    """A page's Python blocks run in order, as one script."""
    exec(compile("\n".join(blocks(page, "python")), str(tmp_path / page.name), "exec"), {"__name__": "__main__"})
    for text in blocks(page, "toml"):
        (tmp_path / "shown.toml").write_text(text)
        amp_fx.Policy.load(tmp_path / "shown.toml")
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", amp_fx.__all__)
def test_each_public_name_has_an_example_that_holds(name):
    scope = {"amp_fx": amp_fx, "torch": torch}
    example = doctest.DocTestParser().get_doctest(getattr(amp_fx, name).__doc__, scope, name, None, None)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed
    assert f"`{name}" in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=marks_of(path)) for path in sorted((ROOT / "notebooks").glob("*.ipynb"))],
)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells), "store it with its outputs"
    nbclient.execute(notebook, cwd=tmp_path)
    assert any(cell.get("outputs") for cell in notebook.cells)
