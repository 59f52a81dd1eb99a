"""Sums over two million steps and rows keep float32's precision, whichever of the two there are many of."""

import numpy as np
import pytest
from compare import assert_close
from tables import table

import tnn

SITES = 2**21
LAYERS = {
    "embed": {"type": "Embedding", "vocab": 2, "dim": 2},
    "affine": {"type": "Affine", "dim": 2},
    "norm": {"type": "BatchNorm", "over": "chunk"},
    "mean": {"type": "Mean", "axis": "batch"},
}
CONFIG = table(
    {"x": 2, "ids": "index"},
    LAYERS,
    *[("<input>.ids" if name == "embed" else "<input>.x", name) for name in LAYERS],
    *[(name, f"<output>.{name}") for name in LAYERS],
)


@pytest.mark.parametrize("rows", [1, 2048, SITES])
@pytest.mark.parametrize("kernels", ["numpy", "native", "opencl-cpu", "opencl-gpu"], indirect=True)
def test_pools_and_gradients(kernels, rows):
    x = (np.random.default_rng(0).normal(size=(SITES // rows, rows, 2)) + 100).astype(np.float32)
    net = tnn.Network(CONFIG, rows, SITES // rows, backend=kernels)
    outputs = net.propagate({"x": x, "ids": np.ones(x.shape[:2], int)}, train=True)
    net.backpropagate({"embed": 0.1, "affine": 0.1})

    x = x.astype(np.float64)
    assert_close(outputs["norm"], (x - x.mean((0, 1))) / x.std((0, 1)), 1e-5)
    assert_close(outputs["mean"], np.broadcast_to(x.mean(1, keepdims=True), x.shape), 1e-6)
    assert_close(net.grads["affine.bias"], [0.1 * SITES] * 2, 1e-5)
    assert_close(net.grads["embed.weight"], [[0, 0], [0.1 * SITES] * 2], 1e-6)
    assert_close(net.grads["affine.weight"], [0.1 * x.sum((0, 1))] * 2, 1e-4)


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_an_infinite_term_gives_an_infinite_sum_and_no_nan(backend):
    net, seed = tnn.Network(CONFIG, 2, 40, backend=backend), np.ones((40, 2, 2))
    seed[3, 1, 0] = np.inf
    net.propagate({"x": np.ones((40, 2, 2)), "ids": np.ones((40, 2), int)}, train=True)
    net.backpropagate({"embed": seed, "affine": seed})
    assert net.grads["affine.bias"].tolist() == net.grads["embed.weight"][1].tolist() == [np.inf, 80]
