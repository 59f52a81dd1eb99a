"""The built-in cells against PyTorch and onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from compare import assert_close
from tables import exact, one_layer, ragged_flags, randomise, table
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tnn

WIDTH, DIM, ROWS = 19, 37, 5
LENGTHS = [4, 9, 1, 7, 9]


def peers_of(module, layer, suffix="l0"):
    """For each of a layer's parameters, the module's. Where TNN has one bias, the module's second is zeroed."""
    peers = {name: getattr(module, f"{name}_{suffix}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")}
    if not isinstance(module, torch.nn.GRU):
        peers.pop("bias_hh").data.zero_()
        peers["bias"] = peers.pop("bias_ih")
    if module.proj_size:
        peers["weight_hr"] = getattr(module, f"weight_hr_{suffix}")
    return {f"{layer}.{name}": parameter for name, parameter in peers.items()}


def load(net, peers):
    for name, parameter in peers.items():
        net.params[name] = parameter.detach().numpy()


def compare_chunk(net, peers, x, y, flags=None):
    seed = torch.randn_like(y)
    x_grad, *grads = torch.autograd.grad(y, [x, *peers.values()], seed)
    assert_close(net.propagate({"x": x.detach().numpy()}, flags, train=True)["y"], y.detach().numpy())
    assert_close(net.backpropagate({"y": seed.numpy()}, wrt_inputs=True), {"x": x_grad.numpy()})
    assert_close(net.grads, {name: grad.numpy() for name, grad in zip(peers, grads, strict=True)})


def compare_packed(net, module, peers):
    load(net, peers)
    x = torch.randn(max(LENGTHS), ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
    y, _ = pad_packed_sequence(module(pack_padded_sequence(x, LENGTHS, enforce_sorted=False))[0])
    compare_chunk(net, peers, x, y, ragged_flags(LENGTHS))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("schedule", ["fused", "dfs"])
@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_lstm_over_three_chunks_with_carried_state(backend, schedule):
    module = torch.nn.LSTM(WIDTH, DIM).double()
    net = tnn.Network(one_layer({"type": "LSTM", "dim": DIM}, WIDTH), ROWS, 7, backend=backend, schedule=schedule)
    load(net, peers := peers_of(module, "layer"))
    state = None
    for steps in 7, 7, 4:
        x = torch.randn(steps, ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
        y, state = module(x, state)
        compare_chunk(net, peers, x, y)
        state = tuple(part.detach() for part in state)


@pytest.mark.parametrize(
    ("spec", "options", "backend"),
    [
        ({"type": "GRU"}, {}, "numpy"),
        ({"type": "GRU"}, {}, "native"),
        ({"type": "RNN"}, {}, "numpy"),
        ({"type": "RNN", "activation": "relu"}, {"nonlinearity": "relu"}, "numpy"),
        ({"type": "LSTM", "projection": 11}, {"proj_size": 11}, "numpy"),
    ],
)
def test_cell_on_packed_sequences(spec, options, backend):
    module = getattr(torch.nn, spec["type"])(WIDTH, DIM, **options).double()
    net = tnn.Network(one_layer(spec | {"dim": DIM}, WIDTH), ROWS, 12, backend=backend)
    compare_packed(net, module, peers_of(module, "layer"))


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_bidirectional_lstm_on_packed_sequences(backend):
    module = torch.nn.LSTM(WIDTH, DIM, bidirectional=True).double()
    cell = {"type": "LSTM", "dim": DIM}
    config = table(
        {"x": WIDTH},
        {"forth": cell, "back": cell | {"reverse": True}, "both": {"type": "Concat"}},
        *[("<input>.x", "forth"), ("<input>.x", "back"), ("forth", "both[1]"), ("back", "both[2]")],
        ("both", "<output>.y"),
    )
    peers = peers_of(module, "forth") | peers_of(module, "back", "l0_reverse")
    compare_packed(tnn.Network(config, ROWS, 12, backend=backend), module, peers)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("reset_after", [False, True])
def test_ragged_gru_against_onnxruntime(reset_after, reverse):
    rng = np.random.default_rng(0)
    spec = {"type": "GRU", "dim": DIM, "reset_after": reset_after, "reverse": reverse}
    randomise(net := exact(one_layer(spec, WIDTH), ROWS, 9), rng)

    def in_onnx_order(*names):
        gates = [np.split(net.params[f"layer.{name}"], 3)[gate] for name in names for gate in (1, 0, 2)]
        return np.concatenate(gates)[None].astype(np.float32)

    feed = {
        "x": rng.normal(size=(9, ROWS, WIDTH)).astype(np.float32),
        "w": in_onnx_order("weight_ih"),
        "r": in_onnx_order("weight_hh"),
        "b": in_onnx_order("bias_ih", "bias_hh"),
        "lengths": np.array(LENGTHS, np.int32),
    }
    make, direction = onnx.helper, "reverse" if reverse else "forward"
    node = make.make_node(
        "GRU", list(feed), ["y"], hidden_size=DIM, direction=direction, linear_before_reset=int(reset_after)
    )
    inputs = [make.make_tensor_value_info(k, make.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()]
    graph = make.make_graph([node], "gru", inputs, [make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)])
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert_close(net.propagate({"x": feed["x"]}, ragged_flags(LENGTHS))["y"], expected[:, 0])
