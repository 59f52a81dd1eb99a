"""Times each candidate tile on a device, checks its answers, and remembers the fastest."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tnn._backends.opencl import tiles as tile_sizes
from tnn._backends.opencl.backend import OpenCLBackend
from tnn._errors import DeviceError
from tnn._graph import wire
from tnn._plan import GradientRequest, Planner, PlannerOptions, Request
from tnn._plan.commands import Loop
from tnn._plan.layout import Capacity, Control, Extent, Layout
from tnn._plan.stores import FEED, GRADIENTS, PARAMETERS, SEEDS, STATE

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
    tiles: tile_sizes.Tiles
    gflops: float | None  # None if the tiles do not fit the device, or give wrong answers on it.
    of_a_step: bool = False
    chosen: bool = False

    def __str__(self) -> str:
        if self.of_a_step and isinstance(self.tiles, tile_sizes.GpuTiles):
            return f"a step's {self.tiles.step_m} x {self.tiles.step_n}"
        return str(self.tiles)


def tune(device: cl.Device) -> list[Trial]:
    """First for tall products and then, on a GPU, for a step's few rows."""
    trials = [Trial(tiles, _measure(device, tiles, _TALL)) for tiles in tile_sizes.candidates(device)]
    best = _choose(trials)
    of_steps = [Trial(own, _measure(device, own, _STEPS), True) for own in tile_sizes.with_each_step_tile(best)]
    if not tile_sizes.remember(device, _choose(of_steps) if of_steps else best):
        raise DeviceError("The cache folder cannot be written. Set TNN_CACHE_DIR to one that can, and tune again.")
    return trials + of_steps


def _choose(trials: list[Trial]) -> tile_sizes.Tiles:
    best = max(trials, key=lambda trial: trial.gflops or 0)
    if best.gflops is None:
        raise DeviceError("No tile size gives the right answers on this device. Update its driver, or choose another.")
    best.chosen = True
    return best.tiles


def _measure(device: cl.Device, tiles: tile_sizes.Tiles, work: _Workload) -> float | None:
    """A forward and a backward pass, which have all three kinds of product."""
    if not tiles.fits(device):
        return None
    backend, wiring = OpenCLBackend(device, [tiles]), wire(work.table)
    backend.cores = max(backend.cores, _CORES_FOR_NARROW_TILES * work.is_loop)
    layout, capacity, sites = Layout(wiring, wiring.lookahead), Capacity(work.rows, work.steps), work.rows * work.steps
    planner = Planner(
        wiring, layout, PlannerOptions(), Request(True, ("y",), ("y",)), capacity, backend.largest_buffer // 4
    )
    plan, parameters = planner.plan(GradientRequest(("y",), wrt_inputs=True)), layout.parameters
    sizes = {FEED: layout.feed.size(*capacity), PARAMETERS: parameters.size, GRADIENTS: parameters.size} | plan.spaces
    buffers = {space: backend.allocate(size) for space, size in sizes.items()}
    random, shapes = np.random.default_rng(0), [(sites, work.depth), (work.width, work.depth), (sites, work.width)]
    x, weight, seed = (random.standard_normal(shape, np.float32) for shape in shapes)
    # The ages stay 0, so each step starts a sequence. A loop then does all its work, and gives plain products.
    control = np.zeros(len(Control), np.int32)
    control[[Control.STEPS, Control.ROWS, Control.FEED_PITCH]] = work.steps, work.rows, work.depth
    backend.write(buffers[FEED], 0, control)
    backend.write(buffers[FEED], layout.feed.views["x"].origin, x)
    backend.write(buffers[PARAMETERS], 0, weight)
    backend.write(buffers[SEEDS], 0, seed)
    buffers[STATE] = backend.allocate(2 * work.rows * layout.state.half_size)
    executable = backend.load(plan, list(plan.phases), ["loop_kernels"])
    run = partial(executable.run, buffers=buffers, rows=work.rows, extent=Extent(work.steps), version=0)

    for commands, view, expected in [
        (plan.forward, plan.outputs["y"], x @ weight.T),
        (plan.backward, plan.input_gradients["x"], seed @ weight),
        (plan.backward, parameters.gradients["layer.weight"].view(), seed.T @ x),
    ]:
        try:
            run(tuple(commands))
        except DeviceError:
            return None
        (found,) = backend.read([(buffers[view.store.space], view.origin, len(expected) * view.store.pitch)])
        error = np.abs(found.reshape(len(expected), -1)[:, : view.width] - expected).max()
        if not error < 1e-4 * np.abs(expected).max():
            return None
    timed = tuple(own for own in (*plan.forward, *plan.backward) if isinstance(own, Loop) == work.is_loop)
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        run(timed)
        backend.wait()
        times.append(time.perf_counter() - start)
    # The fastest run is the one that NumPy's idle threads disturbed least.
    return (4 if work.is_loop else 6) * sites * work.depth * work.width / min(times) / 1e9
