"""The processor's arithmetic peak, and the share of it that a training step reaches."""

import time

from benchmarks.workloads import BLOCKS, LAYERS

SUMS, TURNS = 12, 2_000_000  # Enough sums to fill the pipelines, and few enough for the registers.
_MULTIPLY_ADDS = f"""{{
    vec sums[{SUMS}];
    const vec factor = load(x), term = load(x + V);
    _Pragma("unroll") for (int i = 0; i < {SUMS}; i++) sums[i] = load(x + i);
    for (long turn = 0; turn < turns; turn++)
        _Pragma("unroll") for (int i = 0; i < {SUMS}; i++) sums[i] = sums[i] * factor + term;
    _Pragma("unroll") for (int i = 1; i < {SUMS}; i++) sums[0] += sums[i];
    store(x + 64 * (WORK_GROUP + 1), sums[0]);
}}"""


def peak(repeats=50):
    """Operations a second on all cores, from multiply-adds in registers: the best of several runs."""
    # Not at the top: each engine's process imports this module, and chooses its own TNN or none.
    from tnn._codegen.calls import Call, Grid, Launch
    from tnn._codegen.kernels import LONG, WRITTEN, Kernel
    from tnn._codegen.translation import Schedule
    from tnn._runtimes.native.runtime import NativeRuntime

    runtime, times = NativeRuntime(), []
    call = Call(Kernel((("x", WRITTEN), ("turns", LONG)), body=_MULTIPLY_ADDS), {"x": "x", "turns": TURNS}, None)
    linker, buffers = runtime.linker(runtime.tiles[0], {}), {"x": runtime.allocate(64 * (runtime.cores + 1))}
    linker.add([call])
    run = linker.record(Schedule([], [Launch(call, range(0), Grid(runtime.cores))], 0.0), False, [], [])
    for _ in range(repeats):
        start = time.perf_counter()
        run(buffers, [])
        times.append(time.perf_counter() - start)
    return 2 * SUMS * TURNS * runtime.tiles[0].v * runtime.cores / min(times)


def operations(work):
    """In a training step's products: one forward and two backward for each weight and site."""
    weights = LAYERS * sum(BLOCKS[work.cell]) * work.width**2 + work.vocab * work.width
    return 6 * weights * work.rows * work.steps
