"""The pool under clang's sanitizers, and the guard pages that the tests of kernels rely on."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from new_process import python

from tnn._resources import KERNELS

pytestmark = pytest.mark.slow


def workout(folder, sanitizer, right="", wrong=""):
    source = (KERNELS / "native/pool.c").read_text()
    assert right in source
    (folder / "all.c").write_text(source.replace(right, wrong) + Path(__file__).with_name("pool_workout.c").read_text())
    flags = ["-O1", "-g", "-w", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    subprocess.run(["clang-19", *flags, folder / "all.c", "-o", folder / "workout"], check=True)
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([folder / "workout"], env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_pool_is_clean(tmp_path, sanitizer):
    result = workout(tmp_path, sanitizer)
    assert (result.returncode, result.stdout, result.stderr) == (0, "All sums are right.\n", "")


def test_a_planted_race_is_reported(tmp_path):
    result = workout(tmp_path, "thread", "->done, 1, __ATOMIC_SEQ_CST", "->done, 1, __ATOMIC_RELAXED")
    assert "data race" in result.stderr


@pytest.mark.parametrize("place", [-1, 16])
def test_a_planted_stray_write_meets_a_guard_page(place):
    script = f"""
import guard_pages, own_kernels
own_kernels.NativeRuntime.allocate = staticmethod(guard_pages.guarded)
stray = own_kernels.Kernel(own_kernels.WAITING.signature, body="{{ marks[awaited] = 1.0f; }}")
for place in 0, 15, {place}, {place}, {place}:
    print(place, flush=True)
    own_kernels.recorded(1, [(0, 1, place)], kernel=stray)[2]()
"""
    result = python(script, PYTHONPATH=os.pathsep.join([str(Path(__file__).parents[1] / "native"), *sys.path]))
    assert (result.returncode, result.stdout.split()[-1]) == (-signal.SIGSEGV, str(place)), result.stderr
