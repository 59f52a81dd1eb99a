"""Times each candidate tile on a device, checks its answers, and remembers the fastest."""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyopencl as cl

from tnn._backends.opencl import tiles as tile_sizes
from tnn._backends.opencl.backend import OpenCLBackend
from tnn._errors import DeviceError
from tnn._graph import wire
from tnn._plan import GradientRequest, Planner, PlannerOptions, Request
from tnn._plan.layout import Capacity, Control, Extent, Layout
from tnn._plan.stores import FEED, GRADIENTS, PARAMETERS, SEEDS

# One Affine layer's forward and backward pass has all three kinds of product. No size is a multiple of a tile.
_ROWS, _DEPTH, _WIDTH = 701, 331, 1303
_REPEATS = 15
_TABLE = {
    "inputs": {"x": _DEPTH},
    "layers": {"layer": {"type": "Affine", "dim": _WIDTH, "bias": False}},
    "connections": [["<input>", "layer"], ["layer", "<output>.y"]],
}


@dataclass
class Trial:
    tiles: tile_sizes.Tiles
    gflops: float | None  # None if the tiles do not fit the device, or give wrong answers on it.
    chosen: bool = False


def tune(device: cl.Device) -> list[Trial]:
    trials = [Trial(tiles, _measure(device, tiles)) for tiles in tile_sizes.candidates(device)]
    best = max(trials, key=lambda trial: trial.gflops or 0)
    if best.gflops is None:
        raise DeviceError("No tile size gives the right answers on this device. Update its driver, or choose another.")
    if not tile_sizes.remember(device, best.tiles):
        raise DeviceError("The cache folder cannot be written. Set TNN_CACHE_DIR to one that can, and tune again.")
    best.chosen = True
    return trials


def _measure(device: cl.Device, tiles: tile_sizes.Tiles) -> float | None:
    if not tiles.fits(device):
        return None
    backend, wiring = OpenCLBackend(device, [tiles]), wire(_TABLE)
    layout, capacity = Layout(wiring, wiring.lookahead), Capacity(rows=1, steps=_ROWS)
    planner = Planner(
        wiring, layout, PlannerOptions(), Request(True, ("y",), ("y",)), capacity, backend.largest_buffer // 4
    )
    plan, parameters = planner.plan(GradientRequest(("y",), wrt_inputs=True)), layout.parameters
    sizes = {FEED: layout.feed.size(*capacity), PARAMETERS: parameters.size, GRADIENTS: parameters.size} | plan.spaces
    buffers = {space: backend.allocate(size) for space, size in sizes.items()}
    random = np.random.default_rng(0)
    x, weight, seed = (
        random.standard_normal(shape, np.float32) for shape in [(_ROWS, _DEPTH), (_WIDTH, _DEPTH), (_ROWS, _WIDTH)]
    )
    control = np.zeros(len(Control), np.int32)
    control[[Control.STEPS, Control.ROWS]] = _ROWS, 1
    backend.write(buffers[FEED], 0, control)
    backend.write(buffers[FEED], layout.feed.views["x"].origin, x)
    backend.write(buffers[PARAMETERS], 0, weight)
    backend.write(buffers[SEEDS], 0, seed)
    run = partial(
        backend.load(plan, list(plan.phases)).run,
        buffers=buffers,
        rows=1,
        extent=Extent(_ROWS),
        version=0,
    )
    try:
        run(tuple(plan.forward))
    except DeviceError:
        return None

    for commands, store, expected in [
        (plan.forward, plan.outputs["y"].store, x @ weight.T),
        (plan.backward, plan.input_gradients["x"].store, seed @ weight),
        (plan.backward, parameters.gradients["layer.weight"], seed.T @ x),
    ]:
        run(tuple(commands))
        found = backend.read([(buffers[store.space], store.offset, store.size)])[0].reshape(-1, store.pitch)
        if not np.abs(found[:, : store.width] - expected).max() < 1e-4 * np.abs(expected).max():
            return None
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        run((*plan.forward, *plan.backward))
        backend.wait()
        times.append(time.perf_counter() - start)
    # The fastest run is the one that NumPy's idle threads disturbed least.
    return 6 * _ROWS * _DEPTH * _WIDTH / min(times) / 1e9
