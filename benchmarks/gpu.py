"""All that only a GPU can show, as one table: python benchmarks/gpu.py.

It needs no network, and no install of amp_fx. Each check runs in a process of its own, so a crash costs only that
check's rows, and a library that is missing only the rows that need it. Rows are printed as they come, and each
process's whole output goes to the log folder. With `--device cpu`, the checks run at toy sizes.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
ROW = "row: "  # starts a line by which a check reports

SHARED = ["attention", "cuda_graph", "tests", "rnn", "checkpointing", "static_cache", "from_the_cpu"]
SHARDED = ["architectures", "operators"]
TIMED = ["float8", "speed"]  # these have the device to themselves


class Job(NamedTuple):
    """One process: a check, or a part of a long one."""

    name: str
    shard: int = 0
    shards: int = 1


def show(row: list[str]) -> None:
    print(f"| {' | '.join(row)} |\n", end="", flush=True)


def run_check(job: Job, device: str, deadline: float, logs: Path) -> list[str]:
    """Print the rows of a check, until it ends or is stopped. Returns their results."""
    command = [sys.executable, str(ROOT / "benchmarks" / "gpu_checks.py"), job.name, device, *map(str, job[1:])]
    paths = os.pathsep.join(filter(None, map(str, (ROOT, ROOT / "tests", os.environ.get("PYTHONPATH", "")))))
    environment = os.environ | {"PYTHONPATH": paths, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "HF_HUB_OFFLINE": "1"}
    results, path = [], logs / f"{job.name}-{job.shard + 1}.log"
    with (
        path.open("a", encoding="utf-8") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment, text=True) as process,
    ):
        (timer := threading.Timer(max(deadline - time.time(), 1), process.kill)).start()
        for line in process.stdout:
            print(line, end="", file=log, flush=True)
            if line.startswith(ROW):
                show(row := json.loads(line.removeprefix(ROW)))
                results.append(row[2])
        process.wait()
        timer.cancel()
    if process.returncode:
        problem = "stopped at the time limit" if time.time() >= deadline else f"ended with status {process.returncode}"
        show([job.name, f"part {job.shard + 1} of {job.shards}", "FAILED", f"{problem}; see {path.name}"])
        results.append("FAILED")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SHARED + SHARDED + TIMED)}; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--seconds", type=int, default=460, help="the limit for the whole run")
    parser.add_argument("--logs", type=Path, help="the folder for whole tracebacks; by default a new temporary one")
    options = parser.parse_args()
    if unknown := set(options.names) - {*SHARED, *SHARDED, *TIMED}:
        parser.error(f"no such check: {', '.join(unknown)}")
    (logs := options.logs or Path(tempfile.mkdtemp(prefix="amp_fx-gpu-"))).mkdir(parents=True, exist_ok=True)
    start, workers = time.time(), min(os.cpu_count() or 1, 16)
    shards = max(workers // 4, 1)
    checks = [*map(Job, SHARED), *(Job(name, shard, shards) for name in SHARDED for shard in range(shards))]
    print(f"Logs: {logs}\n")
    show(["Check", "Case", "Result", "Detail"])
    show(["---"] * 4)
    results: collections.Counter[str] = collections.Counter()
    for jobs, share in ((checks, 0.5), ([*map(Job, TIMED)], 1.0)):
        wanted, deadline = [job for job in jobs if job.name in (options.names or job)], start + share * options.seconds
        with ThreadPoolExecutor(workers) as pool:
            for running in [pool.submit(run_check, job, options.device, deadline, logs) for job in wanted]:
                results.update(running.result())
    counts = f"{results.total()} rows, {results['FAILED']} failed, {results['skipped']} skipped"
    print(f"\n{counts}, in {time.time() - start:.0f} s")
    return int(results["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
