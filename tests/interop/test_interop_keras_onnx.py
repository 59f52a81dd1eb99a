"""Weights from Keras and ONNX, against Keras's and onnxruntime's own outputs."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from compare import assert_close
from onnx import helper, numpy_helper

import tnn
from tnn.interop import config_from_torch, from_keras, from_onnx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")

X = np.random.default_rng(0).normal(size=(6, 3, 5)).astype(np.float32)


def side_by_side(*cells):
    layers = {f"cell{n}": {"dim": 7} | cell for n, cell in enumerate(cells)}
    connections = [link for name in layers for link in [("<input>.x", name), (name, f"<output>.{name}")]]
    config = {"inputs": {"x": 5}, "layers": layers, "connections": connections}
    return tnn.Network(config, batch_size=3, chunk_size=6, backend="numpy"), list(layers)


def outputs(net, names):
    results = net.propagate({"x": X})
    return np.concatenate([results[name] for name in names], axis=2)


def randomised(layer):
    layer.build((3, 6, 5))
    rng = np.random.default_rng(1)
    layer.set_weights([rng.normal(size=weight.shape) * 0.4 for weight in layer.get_weights()])
    return layer


def keras_outputs(layer):
    return layer(X.swapaxes(0, 1)).detach().numpy().swapaxes(0, 1)


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("LSTM", {}, {"type": "LSTM"}),
        ("LSTM", {"use_bias": False}, {"type": "LSTM"}),
        ("LSTM", {"go_backwards": True}, {"type": "LSTM", "reverse": True}),
        ("GRU", {}, {"type": "GRU"}),
        ("GRU", {"reset_after": False}, {"type": "GRU", "reset_after": False}),
        ("GRU", {"reset_after": False}, {"type": "GRU", "reset_after": False, "integrate_bias": True}),
        ("GRU", {"use_bias": False}, {"type": "GRU", "bias": False}),
        ("GRU", {"activation": "selu"}, {"type": "GRU", "activation": "selu"}),
        ("SimpleRNN", {"activation": None}, {"type": "RNN", "activation": "identity"}),
    ],
)
@pytest.mark.parametrize("as_list", [False, True])
def test_from_keras(keras, name, theirs, ours, as_list):
    layer = randomised(getattr(keras, name)(7, return_sequences=True, **theirs))
    net, names = side_by_side(ours)
    from_keras(net, layer.get_weights() if as_list else layer, "cell0")
    assert_close(outputs(net, names), keras_outputs(layer)[:: -1 if layer.go_backwards else 1])


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("as_list", [False, True])
def test_keras_bidirectional(keras, name, as_list):
    layer = randomised(keras.Bidirectional(getattr(keras, name)(7, return_sequences=True)))
    source = layer.get_weights() if as_list else layer
    net, names = side_by_side({"type": name}, {"type": name, "reverse": True})
    from_keras(net, source, names)
    assert_close(outputs(net, names), keras_outputs(layer))
    with pytest.raises(tnn.TNNError, match="reverse"):
        from_keras(net, source, names[::-1])


def test_keras_refusals(keras):
    net, _ = side_by_side({"type": "GRU"}, {"type": "LSTM"})
    for source, name, message in [
        (randomised(keras.GRU(7, reset_after=False)).get_weights(), "cell0", "reset_after"),
        (randomised(keras.GRU(7, reset_after=False, use_bias=False)), "cell0", "reset_after"),
        (randomised(keras.GRU(7, recurrent_activation="hard_sigmoid")), "cell0", "hard_sigmoid"),
        (randomised(keras.LSTM(7, activation="relu")), "cell1", "relu"),
        (randomised(keras.LSTM(7)).get_weights(), "cell0", "type LSTM"),
        (randomised(keras.Dense(7)), "cell0", "Dense"),
        (keras.GRU(7), "cell0", "no weights yet"),
        ([np.ones((5, 21))], "cell0", "get_weights"),
        ([np.ones((5, 21)), np.ones((7, 21)), np.ones(20)], "cell0", "bias"),
    ]:
        with pytest.raises(tnn.TNNError, match=message):
            from_keras(net, source, name)


def onnx_model(kind, stored="WRB", **attributes):
    rng = np.random.default_rng(2)
    sides, rows = 1 + (attributes.get("direction") == "bidirectional"), 7 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    shapes = {"W": (rows, 5), "R": (rows, 7), "B": (2 * rows,), "L": (), "H": (3, 7), "C": (3, 7), "P": (21,)}
    inputs = ",".join(role if role in stored else "" for role in shapes).rstrip(",").split(",")
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *inputs], ["y"], name="node", hidden_size=7, **attributes)],
        "cell",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, X.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (6, sides, 3, 7))],
        [numpy_helper.from_array(0.4 * rng.standard_normal((sides, *shapes[role]), "f"), role) for role in stored],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


@pytest.mark.parametrize(
    ("theirs", "cells"),
    [
        ({}, [{"type": "LSTM"}]),
        ({"stored": "WR", "direction": "reverse"}, [{"type": "LSTM", "reverse": True}]),
        (
            {"stored": "WRBP", "direction": "bidirectional"},
            [{"type": "LSTM", "peephole": True}, {"type": "LSTM", "peephole": True, "reverse": True}],
        ),
        ({"linear_before_reset": 1}, [{"type": "GRU"}]),
        ({}, [{"type": "GRU", "reset_after": False}]),
        ({"activations": ["Sigmoid", "Relu"]}, [{"type": "GRU", "reset_after": False, "activation": "relu"}]),
        (
            {"direction": "bidirectional", "activations": ["Relu", "Tanh"]},
            [{"type": "RNN", "activation": "relu"}, {"type": "RNN", "reverse": True}],
        ),
    ],
)
def test_from_onnx(theirs, cells):
    model = onnx_model(cells[0]["type"], **theirs)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    net, names = side_by_side(*cells)
    from_onnx(net, model, {"node": names})
    assert_close(outputs(net, names), expected.swapaxes(1, 2).reshape(6, 3, -1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reduced", [True, False])
def test_a_model_that_torch_exported(reduced, tmp_path):
    module, path = torch.nn.GRU(5, 7, 2, bidirectional=True), tmp_path / "gru.onnx"
    torch.onnx.export(module, (torch.tensor(X),), path, dynamo=False, do_constant_folding=reduced)
    net = tnn.Network(config_from_torch(module), batch_size=3, chunk_size=6, backend="numpy")
    from_onnx(net, path, ["l0", "l0_reverse", "l1", "l1_reverse"])
    assert_close(outputs(net, ["y"]), module(torch.tensor(X))[0].detach().numpy())


def test_onnx_refusals(tmp_path):
    net, _ = side_by_side({"type": "GRU"}, {"type": "LSTM"})
    unstored = onnx_model("LSTM")
    del unstored.graph.initializer[0]
    (tmp_path / "text.onnx").write_text("not a model")
    for source, layers, message in [
        (onnx_model("GRU"), "cell0", "reset_after"),
        (onnx_model("GRU", activations=["HardSigmoid", "Tanh"]), "cell0", "hardsigmoid"),
        (onnx_model("LSTM", activations=["Sigmoid", "Relu", "Tanh"]), "cell1", "activations"),
        (onnx_model("LSTM", clip=1.0), "cell1", "clip"),
        (onnx_model("LSTM", input_forget=1), "cell1", "input_forget"),
        (onnx_model("LSTM", "WRBP"), "cell1", "peephole"),
        (onnx_model("LSTM", "WRBH"), "cell1", "initial_h"),
        (onnx_model("LSTM", direction="reverse"), "cell1", "reverse"),
        (onnx_model("LSTM"), {"nod": "cell1"}, 'Did you mean "node"'),
        (onnx_model("LSTM", direction=[1]), "cell1", "not valid"),
        (unstored, "cell1", "not stored"),
        (onnx.ModelProto(), "cell1", "no LSTM, GRU or RNN"),
        (tmp_path / "text.onnx", "cell1", "Cannot read"),
    ]:
        with pytest.raises(tnn.TNNError, match=message):
            from_onnx(net, source, layers)
