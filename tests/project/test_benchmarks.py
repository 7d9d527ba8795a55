import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def rows_of(*arguments, folder, missing=()):
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({missing!r}))")
    command = [sys.executable, SCRIPT, *arguments, "--device", "cpu", "--seconds", "1200", "--logs", folder]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(folder)})
    assert done.returncode == 0 and " 0 failed" in done.stdout, done.stdout
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()[4:-2]]


def test_the_gpu_checks_skip_what_a_missing_library_rules_out(tmp_path):
    rows = rows_of("operators", "cuda_graph", folder=tmp_path, missing=("expecttest", "diffusers", "tomli_w"))
    assert ["operators", "all", "skipped", "needs expecttest"] in rows
    assert [row[2] for row in rows if row[0] == "cuda_graph"] == ["ok"] * 3
    assert "make_graphed_callables" in (tmp_path / "cuda_graph-1.log").read_text()


@pytest.mark.slow
def test_all_gpu_checks_run_on_the_cpu(tmp_path):
    assert len({row[0] for row in rows_of(folder=tmp_path) if row[2] == "ok"}) == 9
