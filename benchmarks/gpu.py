"""All that only a GPU can show, as one table: python benchmarks/gpu.py.

It needs no network, and no install of amp_fx. Each check runs in a process of its own, so a failure, a crash or a
library that is missing costs only that check's rows. With `--device cpu`, the checks run at toy sizes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROW = "row: "  # starts a line by which a check reports

SHARED = ["attention", "rnn", "checkpointing", "static_cache", "cuda_graph"]
SHARDED = ["architectures", "operators"]
TIMED = ["speed"]  # these have the device to themselves


def run_check(name: str, device: str, shard: int, shards: int, deadline: float) -> list[list[str]]:
    """The rows that a check has printed by the time that it ends, or is stopped."""
    command = [sys.executable, str(ROOT / "benchmarks" / "gpu_checks.py"), name, device, str(shard), str(shards)]
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests", os.environ.get("PYTHONPATH", ""))))
    environment = os.environ | {"PYTHONPATH": paths, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(command, capture_output=True, env=environment, timeout=max(deadline - time.time(), 1))
        output, problem = (
            done.stdout,
            done.returncode and (done.stderr.decode().strip().splitlines() or ["crashed"])[-1],
        )
    except subprocess.TimeoutExpired as stopped:
        output, problem = stopped.stdout or b"", "stopped at the time limit"
    rows = [json.loads(line.removeprefix(ROW)) for line in output.decode().splitlines() if line.startswith(ROW)]
    return rows + ([[name, f"part {shard + 1} of {shards}", "FAILED", problem[:150]]] if problem else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SHARED + SHARDED + TIMED)}; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--seconds", type=int, default=460, help="the limit for the whole run")
    options = parser.parse_args()
    if unknown := set(options.names) - {*SHARED, *SHARDED, *TIMED}:
        parser.error(f"no such check: {', '.join(unknown)}")
    start, workers = time.time(), min(os.cpu_count() or 1, 16)
    shards = max(workers // 3, 1)
    stages = [
        (
            [(name, shard, shards) for name in SHARDED for shard in range(shards)] + [(name, 0, 1) for name in SHARED],
            0.5,
        ),
        ([(name, 0, 1) for name in TIMED], 1.0),
    ]
    rows = []
    for jobs, share in stages:
        jobs, deadline = [job for job in jobs if job[0] in (options.names or job)], start + share * options.seconds
        with ThreadPoolExecutor(workers) as pool:
            found = [pool.submit(run_check, name, options.device, *part, deadline) for name, *part in jobs]
            rows += [row for each in found for row in each.result()]
    for row in [["Check", "Case", "Result", "Detail"], ["---"] * 4, *rows]:
        print("|", " | ".join(row), "|")
    failed = sum(row[2] == "FAILED" for row in rows)
    print(f"\n{len(rows)} rows, {failed} failed, in {time.time() - start:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
