"""What is paid before the first step: start-up and planning."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

_FIRST_STEP = """
import sys, time
start = time.perf_counter()
import tnn
config = tnn.load_config("lstm_lm", vocab=65, hidden=int(sys.argv[1]))
net = tnn.Network(config, batch_size=50, chunk_size=50, backend="opencl")
optimizer = tnn.SGD(net, lr=0.1, clip_norm=5.0)
net.propagate({"tokens": [[1] * 50] * 50, "targets": [[2] * 50] * 50}, train=True, outputs=["loss"])
net.backpropagate({"loss": 1 / 50})
optimizer.step()
optimizer.grad_norm
print(time.perf_counter() - start)
"""


def start_up(rounds):
    """Seconds from `import tnn` to the end of the first training step."""
    with tempfile.TemporaryDirectory() as cache:

        def first_step(width):
            command = [sys.executable, "-c", _FIRST_STEP, str(width)]
            return float(subprocess.check_output(command, env=os.environ | {"TNN_CACHE_DIR": cache}))

        return {
            "empty cache: the device is tried too": first_step(96),
            "a new network": first_step(128),
            "a network seen before": statistics.median(first_step(128) for _ in range(rounds)),
        }


def planning(layers, steps, schedule, rounds):
    """Seconds from a table to its training plan: a chain of Affine and Tanh layers, with every tenth an LSTM."""
    import tnn
    from tnn._engine import plan_for

    kinds = ["LSTM" if number % 10 == 9 else ("Affine", "Tanh")[number % 2] for number in range(layers)]
    names = [f"layer{number}" for number in range(layers)]
    config = {
        "inputs": {"x": 8},
        "layers": {name: {"type": kind, "dim": 8} for name, kind in zip(names, kinds, strict=True)},
        "connections": list(zip(["<input>.x", *names], [*names, "<output>.y"], strict=True)),
    }
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        plan_for(tnn.Network(config, 1, steps, backend="numpy", schedule=schedule), train=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
