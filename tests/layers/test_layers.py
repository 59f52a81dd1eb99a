"""Every layer type and option against the naive reference. Many stand side by side, to save compiling."""

import functools

import numpy as np
import pytest
from compare import assert_close
from reference import case_for, check_case
from reference.layers import UNARY
from tables import column, exact, one_layer, table

import tnn

WIDTH = 18
X, Z, IDS = "<input>.x", "<input>.z", "<input>.ids"


def side_by_side(**layers):
    """Each layer is (type, options, sources...), and its first output is one of the network's."""
    specs, connections = {}, []
    for name, (kind, options, *sources) in layers.items():
        specs[name] = {"type": kind, **options}
        connections += [(source, f"{name}[{port}]") for port, source in enumerate(sources, 1)]
        connections.append((name, f"<output>.{name}"))
    inputs = {"x": WIDTH, "z": WIDTH, "target": WIDTH, "ids": "index", "label": "index"}
    used = {key: width for key, width in inputs.items() if f"<input>.{key}" in dict(connections)}
    return table(used, specs, *connections)


TABLES = {
    "pointwise": side_by_side(
        **{kind: (kind, {}, "Softplus" if kind in ("Sqrt", "Log", "Reciprocal") else X) for kind in UNARY},
        **{kind: (kind, {}, X, Z, "Tanh") for kind in ("Add", "Multiply", "Maximum")},
        combiner=("Combiner", {"weights": [0.5, -2, 1]}, X, Z, "Tanh"),
        subtract=("Subtract", {}, X, Z),
        divide=("Divide", {}, Z, "Softplus"),
        constant=("Constant", {"dim": 3, "value": -1.5}),
        dropout=("Dropout", {"rate": 0}, X),
    ),
    "weights and shapes": side_by_side(
        embed=("Embedding", {"vocab": 7, "dim": WIDTH}, IDS),
        affine=("Affine", {"dim": 21}, X),
        tied=("Affine", {"dim": 7, "bias": False, "params": {"weight": "embed.weight"}}, X),
        transposed=("Affine", {"dim": WIDTH, "transpose": True, "params": {"weight": "affine.weight"}}, "affine"),
        scale=("Scale", {}, X),
        bias=("Bias", {}, X),
        parameter=("Parameter", {"dim": 5}),
        concat=("Concat", {}, "parameter", X, "tied"),
        split=("Split", {"dims": [1, 17, 12]}, "concat"),
        rest=("Concat", {}, "split[3]", "split[2]"),
        repeat=("Repeat", {"dim": 19}, "split[1]"),
        transpose=("Transpose", {"shape": [3, 6]}, X),
        transpose3=("Transpose", {"shape": [2, 3, 3]}, Z),
        mean=("Mean", {}, X),
        mean1=("Mean", {"shape": [3, 6], "axis": 1}, X),
        mean2=("Mean", {"shape": [2, 3, 3], "axis": 2}, Z),
    ),
    "norms and losses": side_by_side(
        layer_norm=("LayerNorm", {}, X),
        per_step=("BatchNorm", {"eps": 0.1}, X),
        pooled=("BatchNorm", {"over": "chunk"}, Z),
        batch_mean=("Mean", {"axis": "batch"}, X),
        softmax_ce=("SoftmaxCE", {}, X, "<input>.label"),
        mse=("MSE", {}, X, "<input>.target"),
        sigmoid_ce=("SigmoidCE", {}, Z, "<input>.target"),
    ),
    "RNN and LSTM": side_by_side(
        rnn=("RNN", {"dim": 5, "activation": "relu", "reverse": True}, X),
        peephole=("LSTM", {"dim": 17, "peephole": True, "reverse": True}, X),
        everything=("LSTM", {"dim": 9, "peephole": True, "projection": 4, "layer_norm": True}, Z),
        c=("Identity", {}, "everything.c"),
        hard=("LSTM", {"dim": 5, "activation": "relu", "recurrent_activation": "hard_sigmoid"}, X),
    ),
    "GRU": side_by_side(
        reset_before=("GRU", {"dim": 17, "reset_after": False, "reverse": True}, X),
        one_bias=("GRU", {"dim": 5, "integrate_bias": True, "activation": "selu"}, X),
        no_bias=("GRU", {"dim": 3, "bias": False, "recurrent_activation": "tanh", "activation": "softplus"}, Z),
        fed_state=("GRU", {"dim": WIDTH}, X, Z),
        state=("Identity", {}, "one_bias.state"),
    ),
}


@functools.cache
def case(name, steady=False):
    return case_for(TABLES[name], batch_size=5, chunk_size=6, seed=1, steady=steady)


@pytest.mark.parametrize("schedule", ["fused", "dfs"])
@pytest.mark.parametrize("name", TABLES)
def test_layers_on_numpy(name, schedule):
    check_case(exact(TABLES[name], **case(name).options, schedule=schedule), case(name), 1e-9)


@pytest.mark.parametrize("name", TABLES)
def test_layers_on_kernels(name, kernels):
    steady = case(name, steady=True)
    check_case(tnn.Network(TABLES[name], **steady.options, backend=kernels), steady, 1e-4)


@pytest.mark.parametrize("kernels", ["numpy", "native", "opencl-cpu", "opencl-gpu"], indirect=True)
def test_huge_inputs_give_the_limits(kernels):
    config = side_by_side(
        **{kind: (kind, {}, X) for kind in ("Sigmoid", "Tanh", "Softplus", "SELU", "Softmax")},
        softmax_ce=("SoftmaxCE", {}, X, "<input>.label"),
        sigmoid_ce=("SigmoidCE", {}, X, "<input>.target"),
        mse=("MSE", {}, X, "<input>.target"),
    )
    x = np.resize([1e4, -1e4], (1, 1, WIDTH))
    high, half = x > 0, WIDTH // 2
    net = tnn.Network(config, 1, 1, backend=kernels)
    out = net.propagate({"x": x, "target": ~high * 1.0, "label": [[1]]}, train=True)
    selu_scale, selu_floor = 1.0507009873554805, -1.7580993408473766
    expected = {
        "Sigmoid": (high, 0 * x),
        "Tanh": (np.sign(x), 0 * x),
        "Softplus": (x * high, high),
        "SELU": (np.where(high, selu_scale * x, selu_floor), selu_scale * high),
        "Softmax": (high / half, 0 * x),
        "softmax_ce": ([[[2e4 + np.log(half)]]], high / half - np.eye(WIDTH)[1]),
        "sigmoid_ce": ([[[1e4]]], np.sign(x) / WIDTH),
        "mse": ([[[np.mean((x - ~high) ** 2)]]], 2 * (x - ~high) / WIDTH),
    }
    for key, (value, gradient) in expected.items():
        assert_close(out[key], value, 1e-5, name=key)
        seeds = dict.fromkeys(expected, 0) | {key: 1}
        assert_close(net.backpropagate(seeds, wrt_inputs=True)["x"], gradient, 1e-5, floor=0.1, name=key)


@pytest.mark.parametrize("kind", ["ReLU", "Abs"])
def test_slope_at_the_kink_is_zero(kind):
    net = exact(one_layer({"type": kind}))
    net.propagate({"x": column(0, 2)})
    assert net.backpropagate({"y": 1}, wrt_inputs=True)["x"].ravel().tolist() == [0, 1]


def test_the_earlier_input_of_a_maximum_wins_a_tie():
    wires = (X, "max[1]"), (Z, "max[2]"), ("max", "<output>.y")
    net = exact(table({"x": 1, "z": 1}, {"max": {"type": "Maximum"}}, *wires))
    net.propagate({"x": column(1, 1), "z": column(1, 2)})
    assert_close(net.backpropagate({"y": 1}, wrt_inputs=True), {"x": column(1, 0), "z": column(0, 1)}, 0)
