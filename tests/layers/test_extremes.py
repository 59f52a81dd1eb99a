"""Every layer and loss, on inputs and biases far outside the usual range. float64 says what the values should be."""

import itertools

import numpy as np
import pytest
from compare import assert_close
from tables import one_layer, table

import tnn

STEPS, ROWS, WIDTH = 6, 8, 4
BACKENDS = ["numpy", "native"]
PLAIN = """Sigmoid Tanh ReLU SELU Softplus SiLU GELU Square Abs Softmax LogSoftmax Scale Bias LayerNorm RMSNorm
    BatchNorm Dropout Mean Mamba"""
LAYERS = {kind: {"type": kind} for kind in PLAIN.split()}
LAYERS |= {kind: {"type": kind, "dim": WIDTH} for kind in ("Affine", "RNN", "LSTM", "GRU", "MinGRU")}
LAYERS |= {kind: {"type": kind, "dim": WIDTH, "heads": 2} for kind in ("mLSTM", "DeltaNet")}
LAYERS |= {f"Pool {mode}": {"type": "Pool", "mode": mode} for mode in ("mean", "max")}
LAYERS |= {
    "LSTM with all options": {"type": "LSTM", "dim": WIDTH, "peephole": True, "layer_norm": True, "projection": 3},
    "Attention": {"type": "Attention", "dim": WIDTH, "heads": 2, "window": 3},
    "Conv": {"type": "Conv", "dim": WIDTH, "kernel": 2},
}


def inputs(scale):
    """Rows of zeros, of equal numbers of either sign, and of mixed ones."""
    x = np.random.default_rng(0).normal(size=(STEPS, ROWS, WIDTH))
    x[:, :3] = np.array([0, 1, -1])[:, None]
    return (scale * x).astype(np.float32)


def results(net, feed):
    net.reset()
    outputs = net.propagate(feed, train=True)
    gradients = net.backpropagate(dict.fromkeys(outputs, 1.0), wrt_inputs=True)
    return outputs | {f"gradient of {name}": array for name, array in (gradients | dict(net.grads)).items()}


def not_finite(net, feed):
    return [name for name, array in results(net, feed).items() if not np.isfinite(array).all()]


def gates_pushed_far(net):
    """Each bias in turn, and each rate of decay, is where its exponential leaves the range of float32."""
    for name in [name for name in net.params if "bias" in name]:
        usual = net.params[name]
        for value in -1e4, -110, 110, 1e4:
            net.params[name] = np.full(usual.shape, value)
            yield name, value
        net.params[name] = usual


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients_stay_finite(name, backend):
    net = tnn.Network(one_layer(LAYERS[name], WIDTH), ROWS, STEPS, backend=backend)
    for own in net.params:  # Gates that start at zero would not feel the input.
        net.params[own] = net.params[own] + np.random.default_rng(1).normal(0, 0.3, net.params[own].shape)
    for scale in 1e-40, 1e-20, 100, 1e4:
        assert not_finite(net, {"x": inputs(scale)}) == [], scale
    for pushed in gates_pushed_far(net):
        assert not_finite(net, {"x": inputs(1)}) == [], pushed


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["slstm", "peephole_lstm", "wired_gru", "wired_lstm"])
def test_a_shipped_cell_stays_finite(name, backend):
    net = tnn.Network(tnn.load_config(name, vocab=5, hidden=WIDTH, layers=1), ROWS, STEPS, backend=backend)
    tokens = np.random.default_rng(0).integers(5, size=(STEPS, ROWS))
    for pushed in gates_pushed_far(net):
        assert not_finite(net, {"tokens": tokens, "targets": tokens}) == [], pushed


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["Sigmoid", "Tanh", "ReLU", "Softplus", "SiLU", "GELU", "Softmax", "LogSoftmax"])
def test_an_activation_is_right_up_to_the_largest_floats(kind, backend):
    config = one_layer({"type": kind}, WIDTH)
    net, wide = (tnn.Network(config, ROWS, STEPS, **own) for own in ({"backend": backend}, {"dtype": "float64"}))
    for scale in 30, 1e4, 1e20, 1e37:
        assert_close(results(net, {"x": inputs(scale)}), results(wide, {"x": inputs(scale)}), 1e-5, floor=1)


def loss_of(layer, label):
    wires = ("<input>.x", "loss[1]"), ("<input>.label", "loss[2]"), ("loss", "<output>.loss")
    return table({"x": WIDTH, "label": label}, {"loss": layer}, *wires)


LOSSES = {
    "SoftmaxCE": loss_of({"type": "SoftmaxCE"}, "index"),
    "smoothed": loss_of({"type": "SoftmaxCE", "label_smoothing": 0.1, "weights": [0, 1, 2, 3]}, "index"),
    "SigmoidCE": loss_of({"type": "SigmoidCE"}, WIDTH),
    "MSE": loss_of({"type": "MSE"}, WIDTH),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_right_and_never_below_zero(name, backend):
    config = LOSSES[name]
    net, wide = (tnn.Network(config, ROWS, STEPS, **own) for own in ({"backend": backend}, {"dtype": "float64"}))
    for scale, sign in itertools.product([1e-40, 5, 10, 20, 100, 1e4, 1e15], [1, -1]):
        x = inputs(scale)
        feed = {"x": x, "label": (sign * x).argmax(2) if net.inputs["label"] == "index" else sign * x > 0}
        found, expected = results(net, feed), results(wide, feed)
        assert found["loss"].min() >= 0
        assert_close(found, expected, 1e-5, floor=1)


def test_ctc_is_never_below_zero_when_nearly_every_path_is_right(kernels):
    for backend in kernels, "numpy":
        net = tnn.Network(loss_of({"type": "CTC"}, "index"), 256, STEPS, backend=backend)
        x, labels = np.random.default_rng(0).normal(size=(STEPS, 256, WIDTH)), np.full((STEPS, 256), -1)
        x[:, :, 2:] -= 40
        x[0, :, 0] += 25
        x[2:, :, 1] += 25
        labels[0] = 1
        loss = net.propagate({"x": x, "label": labels})["loss"]
        assert loss.min() >= 0 and loss.max() < 1e-5 and not np.signbit(loss).any()
        for scale in 100, 1e4:
            assert not_finite(net, {"x": scale * x[::-1], "label": labels}) == []
