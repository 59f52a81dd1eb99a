"""`tnn.load(weights=...)`: the rounding against PyTorch's, and the kernels against float64 on the rounded weights."""

import pickle

import every_kernel
import numpy as np
import pytest
from compare import assert_close
from tables import one_layer, random_feed, randomise

import tnn

SMALL = pytest.mark.parametrize("weights", ["bfloat16", "int8"])


@pytest.fixture
def saved(tmp_path):
    def save(config):
        net = tnn.Network(config, backend="numpy")
        randomise(net, np.random.default_rng(0), 0.15)
        net.save(tmp_path / "model.safetensors")
        return net, tmp_path / "model.safetensors"

    return save


@SMALL
def test_only_matrices_are_rounded_and_as_pytorch_does(weights, saved):
    import torch

    net, path = saved(tnn.load_config("lstm_lm", vocab=30, hidden=11))
    for name, found in tnn.load(path, weights=weights, backend="numpy").params.items():
        expected = whole = torch.tensor(net.params[name])
        if whole.ndim == 2 and weights == "bfloat16":
            expected = whole.bfloat16().float()
        elif whole.ndim == 2:
            zeros = torch.zeros(len(whole), dtype=torch.int32)
            expected = torch.fake_quantize_per_channel_affine(whole, whole.abs().amax(1) / 127, zeros, 0, -127, 127)
        assert_close(found, expected.numpy(), 1e-7, name=name)


CONFIGS = {
    "vectors": every_kernel.VECTORS,
    "parts": one_layer({"type": "Axes"}, 5),
    "scan": one_layer({"type": "Mamba", "state": 4}, 7),
    "wide": one_layer({"type": "LSTM", "dim": 131}, 70),
}


@SMALL
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.each_processor
def test_kernels_compute_with_the_rounded_weights(name, weights, kernels, saved):
    _, path = saved(CONFIGS[name])
    for rows, steps in (1, 1), (7, 5):
        net = tnn.load(path, weights=weights, backend=kernels, batch_size=rows, chunk_size=5)
        exact = tnn.load(path, backend="numpy", dtype="float64", batch_size=rows, chunk_size=5)
        exact.params.update(net.params)
        feed = random_feed(net, np.random.default_rng(1), steps, rows)
        assert_close(net.propagate(feed), exact.propagate(feed))


def test_such_a_network_only_infers(saved, tmp_path):
    _, path = saved(one_layer({"type": "GRU", "dim": 3}))
    loaded, feed = tnn.load(path, weights="int8", backend="numpy"), {"x": np.ones((2, 1, 1))}
    copy = pickle.loads(pickle.dumps(loaded))
    assert_close(copy.propagate(feed), loaded.propagate(feed), 0)
    for net in loaded, copy:
        for action in (
            lambda net: net.propagate(feed, train=True),
            lambda net: net.backpropagate({"y": 1.0}),
            lambda net: net.save(tmp_path / "again.safetensors"),
            lambda net: net.params.update(net.params),
            lambda net: tnn.SGD(net, 0.1).step(),
        ):
            with pytest.raises(tnn.TNNError, match=r"8 bits only infers.*without weights="):
                action(net)
    assert not (tmp_path / "again.safetensors").exists()
    with pytest.raises(tnn.TNNError, match=r"weights.*bfloat16"):
        tnn.load(path, weights="float16")
