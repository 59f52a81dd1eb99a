"""Time every row of the suites on this checkout and on an earlier commit, in turns. It takes about ten minutes."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict

from benchmarks import overheads
from benchmarks.__main__ import heading, row
from benchmarks.blocks import BLOCKS
from benchmarks.race import check_agreement, race
from benchmarks.workloads import CELLS, INFERENCE, SWEEP, TRAINING

LENGTH = {f"char x {times}": TRAINING["char"]._replace(steps=times * TRAINING["char"].steps) for times in (5, 10)}
ROWS = {name: ("train", "tnn", work) for name, work in (TRAINING | SWEEP | LENGTH).items()}
ROWS |= {name: ("infer", "tnn", work) for name, work in INFERENCE.items()}
ROWS |= {f"block {name}": ("train", "tnn_blocks", work) for name, work in BLOCKS.items()}
ROWS |= {f"fused {name}": ("train", "tnn_in_torch", work) for name, work in CELLS.items()}


def measurements(sources, names, rounds):
    """Each row's name, with each source's seconds in each round, and its peak bytes if those were taken."""
    for name in (name for name in ROWS if name in names):
        task, engine, work = ROWS[name]
        results = race(task, {source: (engine, work, source) for source in sources}, rounds=rounds, seconds=0.1)
        if name != "block delta":  # Release 1.1 did not scale its query.
            check_agreement(name, results)
        seconds = [list(map(statistics.median, results[source].turns)) for source in sources]
        yield name, seconds, [results[source].peak_bytes for source in sources]
    times = defaultdict(lambda: defaultdict(list))
    for source in sources * max(rounds // 8, 1) if "startup" in names else ():
        for case, seconds in overheads.start_up(5, source).items():
            times[case][source].append(seconds)
    for case in overheads.PLANNING if "planning" in names else ():
        for source in sources * max(rounds // 3, 1):
            times["planning {} {} x {}".format(*case)][source].append(overheads.planning(*case, source))
    for case, own in times.items():
        yield case, [own[source] for source in sources], []


def main():
    known = [*ROWS, "startup", "planning"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against_release", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=known, default=known, metavar="ROW", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=40, help="turns that each takes (default 40)")
    parser.add_argument("--most", type=float, default=1.05, help="fail if a ratio is above this (default 1.05)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", args.commit], cwd=overheads.HERE)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        sources = [earlier, str(overheads.HERE)]
        for source in sources:  # So that neither has to compile its Python while it is timed.
            subprocess.run([sys.executable, "-m", "compileall", "-q", "tnn"], cwd=source, check=True)
        heading(f"Against {args.commit}", "Row", "Then ms", "Now ms", "Now / then", "Peak MB, then and now")
        slower = []
        for name, (then, now), peaks in measurements(sources, args.only, args.rounds):
            # The machine's speed drifts, so each turn is compared with the one beside it.
            ratio = statistics.median(new / old for old, new in zip(then, now, strict=True))
            milliseconds = (f"{statistics.median(seconds) * 1e3:.3f}" for seconds in (then, now))
            row(name, *milliseconds, f"{ratio:.2f}", ", ".join(f"{peak / 1e6:.0f}" for peak in peaks))
            slower += [name] if not ratio <= args.most else []
    if slower:
        sys.exit(f"Slower than allowed: {', '.join(slower)}")


if __name__ == "__main__":
    main()
