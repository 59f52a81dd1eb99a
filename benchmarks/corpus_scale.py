"""`tnn train` on a large corpus: time and memory to the first step, and memory over a long run. For Linux.

python -m benchmarks.corpus_scale
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.made_up_text import write_text


def watch(text, out, *flags):
    """Run `tnn train`. For each step seen in its metrics: the seconds since launch, and present and peak megabytes."""
    command = [sys.executable, "-m", "tnn", "train", "lstm_lm", "--train", text, "--out", out, *flags]
    seen, started = {}, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stderr=log)
        while process.poll() is None:
            # There may be no whole line yet, or the process may just have ended.
            with suppress(OSError, IndexError, TypeError):
                step = json.loads((out / "metrics.jsonl").read_text().split("\n")[-2])["step"]
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes = [int(re.search(rf"{key}:\s*(\d+)", status)[1]) * 1024 / 1e6 for key in ("VmRSS", "VmHWM")]
                seen.setdefault(step, (time.perf_counter() - started, *sizes))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="default: made-up text of 500,000 distinct words")
    parser.add_argument("--megabytes", type=float, default=100, help="of made-up text")
    parser.add_argument("--steps", type=int, default=10_000, help="of the long run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        text = args.text or Path(scratch, "text.txt")
        if not args.text:
            write_text(text, args.megabytes, 500_000)
        print(f"{text.stat().st_size / 1e6:.0f} MB of text\n\n| Unit | First step after | Peak memory |\n|---|---|---|")
        for unit in ("char", "word"):
            flags = ["--unit", unit, "--max-vocab", 10_000, "--max-steps", 20, "--log-every", 1]
            seen = watch(text, Path(scratch, unit), *flags)
            print(f"| {unit} | {seen[min(seen)][0]:.1f} s | {seen[max(seen)][2]:.0f} MB |", flush=True)

        valid = Path(scratch, "valid.txt")
        write_text(valid, 0.001, 500)
        flags = ["--max-steps", args.steps, "--batch-size", 16, "--chunk-size", 32, "--valid", valid]
        flags += ["--valid-every", max(args.steps // 20, 1), "--checkpoint-seconds", 5]
        seen = watch(text, Path(scratch, "long"), *flags)
        print("\n| Step | Resident memory |\n|---|---|")
        steps = sorted(step for step in seen if step < args.steps)  # At the last, the process is already closing.
        for step in sorted({steps[(len(steps) - 1) * tenth // 10] for tenth in range(1, 11)}):
            print(f"| {step:,} | {seen[step][1]:.1f} MB |")


if __name__ == "__main__":
    main()
