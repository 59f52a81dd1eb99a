"""The memory and the cores that this process has."""

import math
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._plan.stores import Place

MOST_THREADS = 1024
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

share_of_cores: int | None = None  # This rank's, where the ranks of an MPI job share a host.


def memory_size() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 40


def view_of(flat: np.ndarray, place: Place, array: np.ndarray) -> np.ndarray:
    """The place, shaped like the array that goes with it, in memory that begins at its origin."""
    flat = flat.view(np.int32) if place.is_whole else flat
    strides = [flat.itemsize * stride for stride in (*place.strides, 1)]
    return np.ndarray(place.shape[: array.ndim or 3], flat.dtype, flat, 0, strides[: array.ndim or 3])


def own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return min([len(own_cores()), *_quotas()])


def default_threads(otherwise: int | None = None) -> int:
    """TNN_THREADS, or else `otherwise`, or else the cores that this process may use."""
    if not (chosen := os.environ.get("TNN_THREADS", "").strip()):
        return min(otherwise or share_of_cores or usable_cores(), MOST_THREADS)
    if not (chosen.isdecimal() and 1 <= int(chosen) <= MOST_THREADS):
        raise TNNError(f"TNN_THREADS is {quoted(chosen)}. Set it to a number from 1 to {MOST_THREADS:,}, or unset it.")
    return int(chosen)


def _quotas() -> list[int]:
    """In cores, of this process's control groups and of those above them. Only Linux has any."""
    quotas = []
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if "cpu" in controllers.split(",") else ["cpu.max"]
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # No limit is spelled "max", or -1.
                    words = " ".join((CGROUPS / controllers / group / file).read_text() for file in files).split()
                    quota, period = map(int, words)
                    quotas += [math.ceil(quota / period)] * (quota > 0)
    return quotas
