"""What is paid before the first step: start-up, planning and memory. Each is found in a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parents[1]
PLANNING = [(schedule, *size) for schedule in ("fused", "dfs") for size in ((200, 20), (2000, 20), (200, 200))]

_FIRST_STEP = """
import sys, time
start = time.perf_counter()
import tnn
config = tnn.load_config("lstm_lm", vocab=65, hidden=int(sys.argv[1]))
net = tnn.Network(config, batch_size=50, chunk_size=50)
optimizer = tnn.SGD(net, lr=0.1, clip_norm=5.0)
net.propagate({"tokens": [[1] * 50] * 50, "targets": [[2] * 50] * 50}, train=True, outputs=["loss"])
net.backpropagate({"loss": 1 / 50})
optimizer.step()
optimizer.grad_norm
print(time.perf_counter() - start)
"""
_OWN_CELL = """
import sys, time
start = time.perf_counter()
sys.path.insert(0, "examples")
import numpy as np, tnn, cells
net = tnn.Network(cells.TABLES[sys.argv[1]], batch_size=8, chunk_size=64)
optimizer = tnn.SGD(net, lr=0.1, clip_norm=5.0)
net.propagate({"x": np.ones((64, 8, net.inputs["x"]))}, train=True)
net.backpropagate({"y": 1 / 8}, wrt_inputs=True)
optimizer.step()
optimizer.grad_norm
print(time.perf_counter() - start)
"""
OWN_CELLS = ["RWKV-7", "S4D", "ON-LSTM", "sLSTM", "LTC", "ConvLSTM", "VRNN"]
_FUSED_CELL = """
import sys, time, torch, torch._dynamo
start = time.perf_counter()
import tnn.torch
from benchmarks import torch_cells
cell = getattr(torch_cells, sys.argv[1])(128, 128)
xs = torch.randn(64, 16, 128, requires_grad=True)
tnn.torch.fuse(cell)(xs, cell.first_state(16))[0].sum().backward()
print(time.perf_counter() - start)
"""
FUSED_CELLS = ["GRU", "NormalisedLSTM", "MemoryGRU", "Mamba", "GatedDeltaRule"]
# A chain of Affine and Tanh layers, with every tenth an LSTM.
_PLAN = """
import gc, sys, time
import tnn
plan_for = getattr(tnn._engine, "plan_for", None) or tnn.Network._plan_for  # The second is release 1.0's.
schedule, layers, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
kinds = ["LSTM" if number % 10 == 9 else ("Affine", "Tanh")[number % 2] for number in range(layers)]
names = [f"layer{number}" for number in range(layers)]
config = {
    "inputs": {"x": 8},
    "layers": {name: {"type": kind, "dim": 8} for name, kind in zip(names, kinds)},
    "connections": list(zip(["<input>.x", *names], [*names, "<output>.y"])),
}
tnn.Network({"inputs": {}, "layers": {}, "connections": []}, backend="numpy")  # What loads on first use is no planning.
gc.collect()  # Nor is the collection that the imports have made due.
start = time.perf_counter()
plan_for(tnn.Network(config, 1, steps, backend="numpy", schedule=schedule), train=True)
print(time.perf_counter() - start)
"""
_MAMBA_MEMORY = """
import sys, tnn
from tnn._engine import plan_for
from tnn._plan import GradientRequest
width, rows, steps, train = map(int, sys.argv[1:])
connections = [("<input>.x", "block"), ("block", "<output>.y")]
config = {"inputs": {"x": width}, "layers": {"block": {"type": "Mamba"}}, "connections": connections}
gradients = GradientRequest(("y",), wrt_inputs=True) if train else None
plan = plan_for(tnn.Network(config, rows, steps, backend="numpy"), bool(train), gradients=gradients)
parameters = plan.layout.parameters
shared = plan.layout.feed.size(rows, steps) + parameters.size + parameters.gradients_size
print(4 * (sum(plan.spaces.values()) + shared))
"""


def _number_from(script, source, *arguments, **variables):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return float(subprocess.check_output(command, cwd=source, env=os.environ | variables))


def start_up(rounds, source=HERE):
    """Seconds from `import tnn` to the end of the first training step, for the TNN in the folder `source`."""
    with tempfile.TemporaryDirectory() as cache:

        def first_step(width):
            return _number_from(_FIRST_STEP, source, width, TNN_CACHE_DIR=cache)

        return {
            "an empty cache": first_step(96),
            "a new network": first_step(128),
            "a network seen before": statistics.median(first_step(128) for _ in range(rounds)),
        }


def own_cells():
    """The same for each cell of examples/cells.py, as a new network on a machine that has run TNN before."""
    with tempfile.TemporaryDirectory() as cache:
        _number_from(_FIRST_STEP, HERE, 96, TNN_CACHE_DIR=cache)
        return {name: _number_from(_OWN_CELL, HERE, name, TNN_CACHE_DIR=cache) for name in OWN_CELLS}


def fused_cells():
    """To the end of a fused cell's first backward pass, less PyTorch's import."""
    with tempfile.TemporaryDirectory() as cache:
        _number_from(_FIRST_STEP, HERE, 96, TNN_CACHE_DIR=cache)
        return {
            f"fused {name}, {case}": _number_from(_FUSED_CELL, HERE, name, TNN_CACHE_DIR=cache)
            for name in FUSED_CELLS
            for case in ("new", "seen before")
        }


def planning(schedule, layers, steps, source=HERE):
    """Seconds from a table to its training plan."""
    return _number_from(_PLAN, source, schedule, layers, steps)


def planned_bytes(work, train):
    """All that a Mamba block takes on the device: its plan's stores, its feed, its parameters and their gradients."""
    return _number_from(_MAMBA_MEMORY, HERE, work.width, work.rows, work.steps, int(train))
