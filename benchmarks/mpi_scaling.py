"""Two ranks of one core against one rank of one core, at 20 rows a rank, on the word workload (ptb_small's sizes).

Two unconnected runs side by side show what the machine itself gives.

python -m benchmarks.mpi_scaling
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tnn
from benchmarks.made_up_text import write_text
from benchmarks.workloads import TRAINING

WORK = TRAINING["word"]
LOG_EVERY = 10
ONE_CORE = dict.fromkeys(("TNN_THREADS", "OMP_NUM_THREADS"), "1")


def speeds(folder, ranks, steps, core=0):
    """Tokens a second over each stretch of steps but the first, which compiles."""
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None:
        sys.exit("There is no mpiexec: pip install mpi4py mpich")
    cores, run = ",".join(map(str, sorted(os.sched_getaffinity(0))[core : core + ranks])), folder / f"run{core}"
    command = [mpiexec, "-bind-to", f"user:{cores}", "-n", ranks, sys.executable, "-m", "tnn", "train", "ptb_small"]
    command += ["--train", folder / "text.txt", "--out", run, "--overwrite", "--backend", "native"]
    command += ["--batch-size", ranks * WORK.rows, "--max-steps", LOG_EVERY + steps, "--log-every", LOG_EVERY]
    result = subprocess.run(list(map(str, command)), env=os.environ | ONE_CORE, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return [json.loads(line)["tokens_per_second"] for line in (run / "metrics.jsonl").read_text().splitlines()[1:]]


def side_by_side(folder, steps):
    with ThreadPoolExecutor() as threads:
        return list(map(sum, zip(*threads.map(lambda core: speeds(folder, 1, steps, core), (0, 1)), strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=60, help="timed in each round")
    args = parser.parse_args()
    found = {"One rank": [], "Two ranks": [], "Two unconnected runs": []}
    with tempfile.TemporaryDirectory() as scratch:
        write_text((folder := Path(scratch)) / "text.txt", 2, WORK.vocab - 2)
        for _ in range(args.rounds):
            found["One rank"] += speeds(folder, 1, args.steps)
            found["Two ranks"] += speeds(folder, 2, args.steps)
            found["Two unconnected runs"] += side_by_side(folder, args.steps)
        params = tnn.load(folder / "run0/last.safetensors", backend="numpy").params
    alone = statistics.median(found["One rank"])
    print("| Run | Tokens a second | Speed-up |\n|---|---|---|")
    for label, values in found.items():
        print(f"| {label} | {statistics.median(values):,.0f} | {statistics.median(values) / alone:.2f} |")

    compute, size = WORK.rows * WORK.steps / alone, sum(array.nbytes for array in params.values())
    print(f"\nAn estimate, from {1000 * compute:.0f} ms of compute and {size / 1e6:.1f} MB of gradient:\n")
    print("| Link | All-reduce | Efficiency at 20 rows a rank | Rows a rank at half efficiency |\n|---|---|---|---|")
    for gigabits in (10, 100):
        exchange = 2 * size * 8 / (gigabits * 1e9)  # a ring sends the gradient about twice, whatever its length
        efficiency, break_even = compute / (compute + exchange), WORK.rows * exchange / compute
        print(f"| {gigabits} Gbit/s | {1000 * exchange:.0f} ms | {efficiency:.0%} | {break_even:.1f} |")


if __name__ == "__main__":
    main()
