"""A call's arguments are checked against its kernel, and a launch can cover any range of steps."""

import numpy as np
import pytest
from reference import case_for, check_case
from tables import exact, table

import tnn
from tnn._codegen import library
from tnn._codegen.calls import Call
from tnn._codegen.families import Family

ASSIGN = {"from": "a", "from_origin": 0, "to": "b", "to_origin": 0, "width": 1}
# A loop with lags, a backward loop, a product that reads ahead, and a sum over each step's rows.
LAYERS = {
    "sum": {"type": "Add"},
    "a": {"type": "Affine", "dim": 5},
    "b": {"type": "Affine", "dim": 5},
    "back": {"type": "RNN", "dim": 3, "reverse": True},
    "mean": {"type": "Mean", "axis": "batch"},
    "out": {"type": "Affine", "dim": 2},
}
WIRES = [("<input>.x", "sum[1]"), ("sum", "a"), ("a", "b", -1), ("b", "sum[2]", 2), ("sum", "back"), ("back", "mean")]
CONFIG = table({"x": 5}, LAYERS, *WIRES, ("mean", "out", -2), ("out", "<output>.y"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({name: value for name, value in ASSIGN.items() if name != "width"}, r"disagree about \['width'\]"),
        (ASSIGN | {"pitch": 1}, r"disagree about \['pitch'\]"),
        (ASSIGN | {"width": 1.5}, "takes long width"),
        (ASSIGN | {"width": "b"}, "takes long width"),
        (ASSIGN | {"to": 0}, r"takes __global float \*to"),
        (ASSIGN | {"to": np.zeros(1)}, r"takes __global float \*to"),
    ],
)
def test_arguments_that_do_not_fit_the_kernel_are_refused(args, message):
    assert Call(library.ASSIGN, ASSIGN, None)
    with pytest.raises(TypeError, match=message):
        Call(library.ASSIGN, args, None)


def test_a_chunk_can_go_in_ranges_of_steps(kernels, monkeypatch):
    case, counts = case_for(CONFIG, 3, 7, steady=True), []
    for longest in 100, 3:
        monkeypatch.setattr(Family, "longest_launch", longest)
        net = tnn.Network(CONFIG, **case.options, backend=kernels)
        check_case(net, case, 1e-4)
        counts.append(net.launches)
    assert counts[1] > 1.5 * counts[0]


def test_a_product_that_reads_another_sequences_nan_gives_zeros(kernels):
    config = table(
        {"x": 2}, {"a": {"type": "Affine", "dim": 3, "bias": False}}, ("<input>", "a", 1), ("a", "<output>.y")
    )
    x, flags = np.array([[[np.nan, np.inf]], [[1, 2]], [[3, 4]]]), [[1], [1 | tnn.Flag.SEQ_START], [1]]
    for net in tnn.Network(config, 1, 3, backend=kernels), exact(config, 1, 3):
        net.params["a.weight"] = 1
        assert net.propagate({"x": x}, flags, train=True)["y"][:, 0, 0].tolist() == [0, 0, 3]
        net.backpropagate({"y": 1})
        assert net.grads["a.weight"].tolist() == [[1, 2]] * 3
