"""Both kernel families, in a simulator that reports data races and stray accesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SMALL_DEVICE = ["--max-wgsize", "64", "--local-mem-size", "16384"]


def simulate(folder, family, mode, network, *limits):
    """The workout's result, and what Oclgrind reported."""
    log = folder / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--max-errors", "5", "--log", log, *limits]
    environment = os.environ | {"TNN_KERNELS": family, "TNN_DEVICE": "Oclgrind", "TNN_CACHE_DIR": str(folder)}
    result = subprocess.run(
        [*command, sys.executable, Path(__file__).with_name("workout.py"), mode, network],
        env=environment,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    return result, log.read_text()


@pytest.mark.parametrize("network", ["vectors", "indices", "axes", "rates", "scans", "contexts"])
@pytest.mark.parametrize("mode", ["whole", "stepped"])
@pytest.mark.parametrize(("family", "limits", "threads"), [("cpu", [], 1), ("gpu", [], 128), ("gpu", SMALL_DEVICE, 64)])
def test_clean(tmp_path, family, limits, threads, mode, network):
    result, report = simulate(tmp_path, family, mode, network, *limits)
    assert report == ""
    assert result.stdout == f"agrees, with {threads} threads\n", result.stderr


@pytest.mark.parametrize("network", ["vectors", "scans", "contexts"])
@pytest.mark.parametrize("mode", ["wide", "far weights"])
def test_the_gpus_other_ways_are_clean(tmp_path, mode, network):
    """Steps on wide tiles, with the chunk in ranges; and loops whose weights are not held in local memory."""
    test_clean(tmp_path, "gpu", SMALL_DEVICE, 64, mode, network)


@pytest.mark.parametrize(
    ("family", "fault", "network"),
    [("gpu", "race", "vectors"), ("cpu", "overlap", "vectors"), ("cpu", "one part", "scans")],
)
def test_a_planted_race_is_reported(tmp_path, family, fault, network):
    """One drops a barrier; the others let two work-groups write the same rows, or the same part of a scan."""
    assert "data race" in simulate(tmp_path, family, fault, network, *SMALL_DEVICE)[1]
