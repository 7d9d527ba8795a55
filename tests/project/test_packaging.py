"""Installs from a wheel and from a git URL, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import sys, amp_fx.cli
assert amp_fx.__file__.startswith(sys.argv[1])
for name in sys.argv[2:]:
    assert "lower" in str(amp_fx.Policy.load(name))
sys.exit(amp_fx.cli.main(["demo"]))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_is_whole(origin, tmp_path):
    pip, site = (sys.executable, "-m", "pip"), tmp_path / "site"
    if origin == "wheel":
        source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    package = next(tmp_path.glob("*-py3-none-any.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, package)
    assert {each.name for each in site.iterdir() if each.suffix != ".dist-info"} == {"amp_fx", "bin"}
    assert (site / "amp_fx" / "py.typed").exists()
    tables = [each.stem for each in (ROOT / "policies").glob("*.toml")]
    printed = run(sys.executable, "-c", USE, site, *tables, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert len(tables) == 8 and printed.count("bit-equal to eager autocast") == 2
