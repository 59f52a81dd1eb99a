"""Times each candidate tile on a device, checks its answers, and remembers the fastest."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tnn._codegen.tiles import GpuTiles, Tiles, with_each_step_tile
from tnn._engine import BaseNetwork, frame_of, model_of
from tnn._errors import DeviceError
from tnn._flags import Flag
from tnn._plan.commands import Loop
from tnn._runtimes.compiled import CompiledRuntime
from tnn._runtimes.selection import open_runtime

_REPEATS = 15
_CORES_FOR_NARROW_TILES = 64


class _Workload(NamedTuple):
    """One layer with one weight. No size is a multiple of a tile."""

    rows: int
    steps: int
    depth: int
    width: int
    is_loop: bool  # Whether the layer also reads its own output from the step before.

    @property
    def table(self) -> dict[str, Any]:
        layers = {"layer": {"type": "Affine", "dim": self.width, "bias": False}}
        wires: list[Any] = [["<input>", "layer"], ["layer", "<output>.y"]]
        if self.is_loop:
            layers["sum"] = {"type": "Add"}
            wires = [["<input>", "sum[1]"], ["layer", "sum[2]", 1], ["sum", "layer"], wires[1]]
        return {"inputs": {"x": self.depth}, "layers": layers, "connections": wires}


_TALL, _STEPS = _Workload(1, 701, 331, 1303, is_loop=False), _Workload(21, 24, 403, 403, is_loop=True)


@dataclass
class Trial:
    tiles: Tiles
    gflops: float | None  # None if the tiles do not fit the device, or give wrong answers on it.
    of_a_step: bool = False
    chosen: bool = False

    def __str__(self) -> str:
        if self.of_a_step and isinstance(self.tiles, GpuTiles):
            return f"a step's {self.tiles.step_m} x {self.tiles.step_n}"
        return str(self.tiles)


def tune(backend: str, device: int | None) -> list[Trial]:
    """First for tall products and then, on a GPU, for a step's few rows."""
    runtime = open_runtime(backend, device)
    assert isinstance(runtime, CompiledRuntime)
    trials = [Trial(tiles, _measure(backend, device, tiles, _TALL)) for tiles in runtime.candidates]
    best = _choose(trials)
    of_steps = [Trial(own, _measure(backend, device, own, _STEPS), True) for own in with_each_step_tile(best)]
    if not runtime.remember(_choose(of_steps) if of_steps else best):
        raise DeviceError("The cache folder cannot be written. Set TNN_CACHE_DIR to one that can, and tune again.")
    return trials + of_steps


def _choose(trials: list[Trial]) -> Tiles:
    best = max(trials, key=lambda trial: trial.gflops or 0)
    if best.gflops is None:
        raise DeviceError("No tile size gives the right answers on this device. Update its driver, or choose another.")
    best.chosen = True
    return best.tiles


def _measure(backend: str, device: int | None, tiles: Tiles, work: _Workload) -> float | None:
    """A forward and a backward pass, which have all three kinds of product."""
    net = BaseNetwork(work.table, work.rows, work.steps, backend=backend, device=device, disable=["loop_kernels"])
    runtime, random, sites = model_of(net).runtime, np.random.default_rng(0), (work.steps, work.rows)
    assert isinstance(runtime, CompiledRuntime)
    runtime.tiles, runtime.cores = [tiles], max(runtime.cores, _CORES_FOR_NARROW_TILES * work.is_loop)
    shapes = (*sites, work.depth), (work.width, work.depth), (*sites, work.width)
    x, weight, seed = (random.standard_normal(shape, np.float32) for shape in shapes)
    net.params["layer.weight"] = weight
    try:  # Each step starts a sequence. A loop then does all its work, and gives plain products.
        y = net.propagate({"x": x}, np.full(sites, Flag.HAS_INPUT | Flag.SEQ_START), train=True)["y"]
        gradients = net.backpropagate({"y": seed}, wrt_inputs=True) or {}
    except DeviceError:
        return None
    pairs = (
        (y, x @ weight.T),
        (gradients["x"], seed @ weight),
        (net.grads["layer.weight"], np.tensordot(seed, x, ((0, 1), (0, 1)))),
    )
    if not all(np.abs(found - expected).max() < 1e-4 * np.abs(expected).max() for found, expected in pairs):
        return None
    frame, times = frame_of(net), []
    timed = [own for own in (*frame.plan.forward, *frame.plan.backward) if isinstance(own, Loop) == work.is_loop]
    for _ in range(_REPEATS):
        start = time.perf_counter()
        for command in timed:
            frame.run_alone(command)
        runtime.wait()
        times.append(time.perf_counter() - start)
    # The fastest run is the one that NumPy's idle threads disturbed least.
    return (4 if work.is_loop else 6) * work.steps * work.rows * work.depth * work.width / min(times) / 1e9
