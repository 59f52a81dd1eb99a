"""Copies of a model sum their gradients as MPI's ranks do. Threads stand in for the ranks."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from compare import assert_close
from tables import exact, table

import tnn
from tnn._engine import model_of

LAYERS = {name: {"type": "Embedding", "vocab": vocab, "dim": 3} for name, vocab in [("a", 500), ("b", 4), ("c", 300)]}
LAYERS |= {"sum": {"type": "Add"}, "out": {"type": "Affine", "dim": 2}}
CONFIG = table(
    dict.fromkeys("abc", "index"),
    LAYERS,
    *[wire for n, name in enumerate("abc", 1) for wire in [(f"<input>.{name}", name), (name, f"sum[{n}]")]],
    *[("sum", "out"), ("out", "<output>.y")],
)


def sum_gradients(nets):
    """Returns how many floats each has sent."""
    barrier, shown = Barrier(len(nets), timeout=60), {}

    def run(net):
        sent = []

        def all_reduce(array):
            shown[net] = array.copy()
            barrier.wait()
            array[...] = np.sum(list(shown.values()), 0)
            barrier.wait()
            sent.append(array.size)

        model_of(net).weights.sum_gradients(all_reduce)
        return sum(sent)

    with ThreadPoolExecutor(len(nets)) as threads:
        return max(threads.map(run, nets))


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_only_the_rows_seen_are_sent_and_all_are_updated(backend):
    nets, whole, rng = (
        [tnn.Network(CONFIG, 1, 4, backend=backend) for _ in "12"],
        exact(CONFIG, 2, 4),
        np.random.default_rng(0),
    )
    optimizers = [tnn.SGD(net, 0.1, clip_norm=1.0) for net in (*nets, whole)]
    for step in range(4):
        for accumulate in False, True:
            feed = {name: rng.integers(LAYERS[name]["vocab"], size=(4, 2)) for name in "abc"}
            for net, rows in zip((*nets, whole), ([0], [1], [0, 1]), strict=True):
                net.propagate({name: ids[:, rows] for name, ids in feed.items()}, train=True)
                net.backpropagate({"y": 1}, accumulate=accumulate)
        if step == 2:
            for net in nets[1], whole:
                net.grads["a.weight"] += 1
        assert (sum_gradients(nets) > 2000) == (step == 2)
        for optimizer in optimizers:
            optimizer.step()
        for net in nets:
            assert_close(net.grads, whole.grads)
            assert_close(net.params, whole.params)
