"""Both kernel families, in a simulator that reports data races and stray accesses. Run with `make oclgrind`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SMALL_DEVICE = ["--max-wgsize", "64", "--local-mem-size", "16384"]


def simulate(folder, family, mode, *limits):
    """The workout's result, and what Oclgrind reported."""
    log = folder / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--max-errors", "5", "--log", log, *limits]
    environment = os.environ | {"TNN_KERNELS": family, "TNN_DEVICE": "Oclgrind", "TNN_CACHE_DIR": str(folder)}
    result = subprocess.run(
        [*command, sys.executable, Path(__file__).with_name("workout.py"), mode],
        env=environment,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    return result, log.read_text()


@pytest.mark.parametrize("mode", ["whole", "stepped"])
@pytest.mark.parametrize(("family", "limits", "lanes"), [("cpu", [], 1), ("gpu", [], 128), ("gpu", SMALL_DEVICE, 64)])
def test_clean(tmp_path, family, limits, lanes, mode):
    result, report = simulate(tmp_path, family, mode, *limits)
    assert report == ""
    assert result.stdout == f"agrees, with {lanes} lanes\n", result.stderr


@pytest.mark.parametrize(("family", "fault"), [("gpu", "race"), ("cpu", "overlap")])
def test_a_planted_race_is_reported(tmp_path, family, fault):
    """One drops a barrier; the other lets two teams write the same rows."""
    assert "data race" in simulate(tmp_path, family, fault, *SMALL_DEVICE)[1]
