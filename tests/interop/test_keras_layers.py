"""Keras's Dense, Embedding, cells and activations, against its own outputs."""

import sys

import numpy as np
import pytest
import torch
from compare import assert_close
from converting import X, assert_refused, cell, chain, output
from own_types import forget_own_types  # noqa: F401

import tnn
from tnn.interop import from_keras

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")

IDS = np.arange(18).reshape(6, 3) % 9


def randomised(layer, x=X):
    keras_output(layer, x)
    rng = np.random.default_rng(1)
    layer.set_weights([(0.4 * rng.normal(size=weight.shape)).astype(weight.dtype) for weight in layer.get_weights()])
    return layer


def keras_output(layer, x=X):
    return layer(x.swapaxes(0, 1)).detach().float().numpy().swapaxes(0, 1)


def given(layer, as_list):
    return layer.get_weights() if as_list else layer


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, [cell("Affine")]),
        ({"use_bias": False}, [cell("Affine", transpose=True)]),
        ({"activation": "relu"}, [cell("Affine"), {"type": "ReLU"}]),
        ({"activation": "softmax"}, [cell("Affine"), {"type": "Identity"}, {"type": "Softmax"}]),
    ],
)
def test_dense(keras, theirs, ours, as_list):
    layer, net = randomised(keras.Dense(7, **theirs)), chain(*ours)
    from_keras(net, given(layer, as_list), "a")
    assert_close(output(net), keras_output(layer))


def test_a_square_dense_in_time_distributed(keras):
    layer, net = randomised(keras.TimeDistributed(keras.Dense(5))), chain({"type": "Affine", "dim": 5})
    from_keras(net, layer, "a")
    assert_close(output(net), keras_output(layer))


def test_the_activation_of_a_dense_is_never_dropped(keras):
    for after in [], [{"type": "Tanh"}]:
        net = chain(cell("Affine"), *after)
        assert_refused("applies relu.*ReLU", from_keras, net, randomised(keras.Dense(7, activation="relu")), "a")
    assert_refused("gelu", from_keras, net, randomised(keras.Dense(7, activation="gelu")), "a")


@pytest.mark.parametrize("name", ["Identity", "ReLU"])
def test_a_users_type_with_a_built_in_name_does_not_pass_for_the_activation(keras, name):
    tnn.layer(name)(lambda step, x: -x)
    net = chain(cell("Affine"), {"type": "Identity"}, {"type": "ReLU"})
    assert_refused("applies relu", from_keras, net, randomised(keras.Dense(7, activation="relu")), "a")


@pytest.mark.parametrize("as_list", [False, True])
def test_embedding(keras, as_list):
    layer, net = randomised(keras.Embedding(9, 7), IDS), chain(cell("Embedding", vocab=9), x="index")
    from_keras(net, given(layer, as_list), "a")
    assert_close(output(net, IDS), keras_output(layer, IDS))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_an_embedding_that_masks_is_refused_and_its_remedy_gives_the_outputs_of_keras(keras):
    embed, gru = randomised(keras.Embedding(9, 5, mask_zero=True), IDS), randomised(keras.GRU(7, return_sequences=True))
    expected = keras_output(lambda ids: gru(embed(ids)), IDS)
    net = chain({"type": "Embedding", "vocab": 9, "dim": 5}, cell("GRU"), x="index")
    assert_refused("mask_zero.*get_weights", from_keras, net, embed, "a")
    from_keras(net, embed.get_weights(), "a")
    from_keras(net, gru, "b")
    assert np.abs(output(net, IDS) - expected).max() > 0.1
    for row, found in enumerate(net.run([{"x": ids[ids != 0]} for ids in IDS.T])):
        assert_close(found["y"], expected[IDS[:, row] != 0, row])


def test_low_rank_updates_are_added_in(keras):
    for layer, net, x in [
        (keras.Dense(7, lora_rank=2), chain(cell("Affine")), X),
        (keras.Embedding(9, 7, lora_rank=2), chain(cell("Embedding", vocab=9), x="index"), IDS),
    ]:
        from_keras(net, randomised(layer, x), "a")
        assert_close(output(net, x), keras_output(layer, x))


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("LSTMCell", {}, cell("LSTM")),
        ("GRUCell", {"reset_after": False, "use_bias": False}, cell("GRU", reset_after=False)),
        ("SimpleRNNCell", {"activation": "relu"}, cell("RNN", activation="relu")),
    ],
)
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("bare", [False, True])
def test_rnn_of_a_cell(keras, name, theirs, ours, backwards, bare):
    layer = randomised(keras.RNN(getattr(keras, name)(7, **theirs), return_sequences=True, go_backwards=backwards))
    net = chain(ours | {"reverse": backwards})
    from_keras(net, layer.cell if bare else layer, "a")
    assert_close(output(net), keras_output(layer)[:: -1 if backwards else 1])


def test_stacked_cells(keras):
    layer = randomised(keras.RNN([keras.LSTMCell(7), keras.GRUCell(7)], return_sequences=True))
    net = chain(cell("LSTM"), cell("GRU"))
    from_keras(net, layer, ["a", "b"])
    assert_close(output(net), keras_output(layer))


@pytest.mark.parametrize("as_list", [False, True])
def test_bfloat16(keras, as_list):
    layer = randomised(keras.LSTM(7, dtype="bfloat16", recurrent_initializer="zeros"))
    exact = randomised(keras.LSTM(7, return_sequences=True))
    assert layer.get_weights()[0].dtype.name == "bfloat16"
    exact.set_weights([weight.astype(np.float32) for weight in layer.get_weights()])
    net = chain(cell("LSTM"))
    from_keras(net, given(layer, as_list), "a")
    assert_close(output(net), keras_output(exact))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"activation": "relu"}),
        ("LSTM", {"recurrent_activation": "hard_sigmoid"}),
        ("LSTM", {"activation": "hard_sigmoid", "recurrent_activation": "tanh"}),
        ("GRU", {"recurrent_activation": "hard_sigmoid"}),
    ],
)
def test_activations(keras, name, options):
    layer = randomised(getattr(keras, name)(7, return_sequences=True, **options))
    for source, version in (layer, None), (layer.get_weights(), 3):
        net = chain(cell(name, **options))
        from_keras(net, source, "a", keras_version=version)
        assert_close(output(net), keras_output(layer))
    assert_refused("Set .*activation", from_keras, chain(cell(name)), layer, "a")
    assert_refused("Set .*activation", from_keras, net, randomised(getattr(keras, name)(7)), "a")


def hard_sigmoid(x):
    """As Keras 2 defines it."""
    return torch.clamp(0.2 * x + 0.5, 0, 1)


@pytest.mark.parametrize(
    ("name", "ours", "option"),
    [
        ("LSTM", "LSTM", "recurrent_activation"),
        ("GRU", "GRU", "recurrent_activation"),
        ("GRU", "GRU", "activation"),
        ("SimpleRNN", "RNN", "activation"),
    ],
)
def test_the_hard_sigmoid_of_keras_2(keras, name, ours, option, monkeypatch):
    defined, named = (
        randomised(getattr(keras, name)(7, return_sequences=True, **{option: function}))
        for function in (hard_sigmoid, "hard_sigmoid")
    )
    nets = [chain(cell(ours, **{option: "hard_sigmoid"})) for _ in range(2)]
    assert_refused("keras_version=2 or 3", from_keras, nets[0], defined.get_weights(), "a")
    assert_refused("cannot represent", from_keras, nets[0], defined, "a")  # A namesake is not Keras's own.
    from_keras(nets[0], defined.get_weights(), "a", keras_version=2)
    with monkeypatch.context() as patched:
        patched.setattr(sys.modules["keras"], "__version__", "2.15.0")
        from_keras(nets[1], named, "a")
    for net in nets:
        assert_close(output(net), keras_output(defined))


def test_refusals(keras):
    class Zoneout(keras.LSTMCell):
        def call(self, inputs, states, training=False):
            return super().call(inputs, states, training)

    quantised, lstm = randomised(keras.Dense(7)), randomised(keras.LSTM(7))
    quantised.quantize("int8")
    for source, layer, options, message in [
        (quantised, cell("Affine"), {}, "quantised"),
        (keras.Dense(7), cell("Affine"), {}, "no weights yet"),
        (lstm.get_weights(), cell("Affine"), {}, "3 array"),
        (randomised(keras.Embedding(5, 7), IDS % 5), cell("Affine"), {}, "type Embedding"),
        (randomised(keras.Conv1D(7, 1)), cell("Affine"), {}, "Conv1D .* does not convert"),
        (keras.ConvLSTM1D(7, 1), cell("LSTM"), {}, "ConvLSTM"),
        (randomised(keras.RNN(Zoneout(7))), cell("LSTM"), {}, "Zoneout with a call"),
        (randomised(keras.RNN(keras.LSTMCell(7), go_backwards=True)), cell("LSTM"), {}, "reverse"),
        (randomised(keras.LSTM(7, activation="elu")), cell("LSTM"), {}, "elu"),
        ("model.keras", cell("LSTM"), {}, "Open a saved model"),
        (lstm, cell("LSTM"), {"keras_version": 2}, "Leave keras_version out"),
        (lstm.get_weights(), cell("LSTM"), {"keras_version": "2"}, "2 or 3"),
        (lstm.get_weights(), cell("LSTM", activation="hard_sigmoid"), {"keras_version": 2}, "slope 0.2"),
    ]:
        assert_refused(message, from_keras, chain(layer), source, "a", **options)
