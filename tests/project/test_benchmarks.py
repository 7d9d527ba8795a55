import subprocess
import sys
from pathlib import Path


def test_the_gpu_checks_run_on_the_cpu():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    done = subprocess.run(
        [sys.executable, script, "--device", "cpu", "--seconds", "1200"], capture_output=True, text=True
    )
    assert done.returncode == 0 and " 0 failed" in done.stdout, done.stdout
    checks = {line.split("|")[1].strip() for line in done.stdout.splitlines()[2:] if "| ok |" in line}
    assert len(checks) == 8
