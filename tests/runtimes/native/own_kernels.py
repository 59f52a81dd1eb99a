"""Kernels written by hand, which stay where they are until a test lets them go on. So nothing needs timing."""

import time

from tnn._codegen.calls import Call, Grid, Launch
from tnn._codegen.kernels import LONG, WRITTEN, Kernel
from tnn._codegen.translation import Schedule
from tnn._runtimes.native.runtime import NativeRuntime

# Each work-group says that it is there, and waits for the float at `awaited`, or for all the work-groups.
WAITING = Kernel(
    (("marks", WRITTEN), ("awaited", LONG)),
    body="""{
    volatile __global float *const own = marks;
    own[FIRST_STEP + WORK_GROUP] = 1.0f;
    for (int i = 0; i < WORK_GROUPS; i++) while (own[awaited < 0 ? FIRST_STEP + i : awaited] == 0.0f) {}
}""",
)
GO_ON = 15  # The place of a float that no work-group sets.


def recorded(threads, launches, nanoseconds=0.0, kernel=WAITING):
    """A runtime, its marks, and what runs launches of (first mark, work-groups, awaited)."""
    runtime = NativeRuntime(threads)
    linker, marks = runtime.linker(runtime.tiles[0], {}), runtime.allocate(16)
    own = [
        Launch(Call(kernel, {"marks": "marks", "awaited": awaited}, None), range(first, first), Grid(work_groups))
        for first, work_groups, awaited in launches
    ]
    linker.add([launch.call for launch in own])
    recording = linker.record(Schedule([], own, nanoseconds), False, [], [])
    return runtime, marks, lambda: recording({"marks": marks}, [])


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never came"
        time.sleep(0.005)
