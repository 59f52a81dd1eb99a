"""What Python and NumPy make of a value in a layer's definition."""

import operator

import numpy as np
import onnxruntime
import pytest
import torch
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import exact, one_layer, table

import tnn
from tnn import ops

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def network(define, width=4, **options):
    tnn.layer("It")(define)
    return tnn.Network(one_layer({"type": "It"}, width), 1, 3, **{"backend": "numpy"} | options)


def outputs_on(backend, define, x, folder):
    net = network(define, x.shape[-1], backend=backend.replace("onnx", "numpy"))
    if backend != "onnx":
        return net.propagate({"x": x})["y"]
    tnn.export_onnx(net, folder / "it.onnx")
    return onnxruntime.InferenceSession(folder / "it.onnx").run(None, {"x": x})[0]


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl", "onnx"])
def test_all_six_comparisons_are_numpys(backend, tmp_path):
    numbers = np.array([0, -0.0, 1, -1, np.inf, np.nan], np.float32)
    x = np.concatenate([numbers.repeat(6), np.tile(numbers, 6)]).reshape(1, 1, 72)

    def compare_all(a, b):
        return [compare(*sides) for compare in COMPARISONS for sides in [(a, b), (a, 1), (np.float32(0), b)]]

    found = outputs_on(backend, lambda step, x: ops.concat(*compare_all(x[:36], x[36:])), x, tmp_path)
    assert_close(found, np.concatenate(compare_all(x[..., :36], x[..., 36:]), -1), 0)


@pytest.mark.parametrize("backend", ["native", "opencl", "onnx"])
def test_sin_and_cos_hold_for_small_and_large_angles(backend, tmp_path):
    x = np.float32(np.geomspace(1e-6, 1e6, 37) * (-1) ** np.arange(37)).reshape(1, 1, -1)
    found = outputs_on(backend, lambda step, x: ops.concat(ops.sin(x), ops.cos(x)), x, tmp_path)
    np.testing.assert_allclose(
        found, np.concatenate([f(np.float64(x)) for f in (np.sin, np.cos)], -1), 1e-6, equal_nan=False
    )


def test_a_huge_angle_does_not_spoil_its_neighbours(kernels, tmp_path):
    x = np.float32([[[1e-6, 0.001, 2, odd] * 4] for odd in (2**23, -1e30, np.nan)])
    found = outputs_on(kernels, lambda step, x: ops.concat(ops.sin(x), ops.cos(x)), x, tmp_path)
    with np.errstate(invalid="ignore"):
        exact = np.concatenate([function(np.float64(x)) for function in (np.sin, np.cos)], -1)
    assert (np.isnan(found) == np.isnan(exact)).all()
    np.testing.assert_allclose(found[~np.isnan(exact)], exact[~np.isnan(exact)], 1e-6, equal_nan=False)


def test_a_comparison_passes_no_gradient_and_raises_no_alarm():
    net = network(lambda step, x: x * (x == ops.max(x)) + (x != 0) + (x >= x))
    assert net.propagate({"x": [[[0, 1, 3, 2]]]}, train=True)["y"].ravel().tolist() == [1, 2, 5, 2]
    assert net.backpropagate({"y": 1}, wrt_inputs=True)["x"].ravel().tolist() == [0, 0, 1, 0]
    assert tnn.check(net, backend="numpy").ok


def test_values_are_hashable_and_unequal_to_what_is_no_number():
    answers = []

    def define(step, x):
        answers.append((x == None, x != "x", x == [1], {x: True}[x], len({x, x[:3], x}) == 2))  # noqa: E711
        return x

    network(define)
    assert answers == [(False, True, False, True, True)]


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda step, x: x if x == 0 else -x, "tnn.ops.where"),
        (lambda step, x: x if x == x + 1 else -x, "tnn.ops.where"),
        (lambda step, x: x if x in [-x] else -x, "`is`"),
        (lambda step, x: x if x <= x else -x, "tnn.ops.where"),
        (lambda step, x: max(x, 0), "tnn.ops.where"),
        (lambda step, x: x * (x == np.ones(4, complex)), "Value, ndarray"),
        (lambda step, x: x * (np.ones(4, complex) != x), "Value, ndarray"),
        (lambda step, x: x * (x == 1j), "Value, complex"),
        (lambda step, x: x == x[:3], "widths 4 and 3"),
        (lambda step, x: sum(x), "tnn.ops.sum"),
        (lambda step, x: x * (3 in x), "raised TypeError|looped over"),
        (lambda step, x: ops.concat(x, 1), "gives a int"),
        *[
            (lambda step, x, *, call=call: call(x), "NumPy's functions")
            for call in (np.sum, np.mean, np.max, np.flip, np.sort, np.ones_like, np.cumsum)
        ],
        (lambda step, x: np.dot(x, x), "NumPy's functions"),
        (lambda step, x: np.where(x > 0, x, 0), "NumPy's functions"),
        (lambda step, x: np.concatenate([x, x]), "NumPy's functions"),
        (lambda step, x: step.linear(x, "w", x.width / 2), r"2\.0\. Give a whole number"),
        (lambda step, x: step.vector("v", 4, np.ones(3)), "Give one number, or 4 of them"),
        (lambda step, x: step.vector("v", 4, np.nan), "Give one number, or 4 of them"),
    ],
)
def test_nothing_else_is_done_quietly(define, message):
    with pytest.raises(tnn.ConfigError, match=message):
        network(define)


@pytest.mark.parametrize(
    "combine",
    [
        lambda parts: np.mean(parts, axis=0),
        lambda parts: np.prod(parts, axis=0),
        lambda parts: np.dot([0.25, 0.75], parts),
        lambda parts: np.roll(parts, 1, axis=0)[0],
    ],
)
def test_numpy_refuses_a_list_of_values(combine):
    with pytest.raises(tnn.ConfigError, match="NumPy's functions do not work"):
        network(lambda step, x: combine(ops.split(x, 2)))


def test_a_value_kept_from_another_run_of_the_definition_is_refused():
    first = []
    with pytest.raises(tnn.ConfigError, match="earlier run"):
        network(lambda step, x: (first.append(x), x + first[0])[1]).propagate({"x": np.ones((1, 1, 4))})


def test_numpy_integers_serve_as_widths():
    def run(whole):
        @tnn.layer("It", indices=["ids"], outputs=["h", "rest"], widths=lambda options: (whole(2), whole(3)))
        def define(step, ids, h_prev):
            total = step.embed(ids, "e", whole(3), whole(2)) + step.linear(h_prev, "w", whole(2))
            both = ops.concat(*ops.split(total + step.vector("v", whole(2), 1), whole(2)), ops.one_hot(ids, whole(3)))
            return ops.split(both + step.constant(1, whole(5)), [whole(2), whole(3)])

        net = exact(table({"ids": "index"}, {"it": {"type": "It"}}, ("<input>", "it"), ("it.h", "<output>.y")))
        assert type(net.outputs["y"]) is int
        return net.propagate({"ids": [[0], [2]]})

    assert_close(run(np.int64), run(int), 0)


@pytest.mark.parametrize("init", [None, {"type": "uniform", "scale": 0.1}])
@pytest.mark.parametrize("kind", [np.array, list])
def test_a_vector_can_start_at_a_number_for_each_column(kind, init):
    tnn.layer("It")(lambda step, x: step.linear(x, "w", 3) + step.vector("v", 3, kind([0.0, 0.5, -2.0])))
    assert exact(one_layer({"type": "It", "init": init})).params["layer.v"].tolist() == [0, 0.5, -2]


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl", "onnx"])
def test_logsumexp_of_infinities_is_pytorchs(backend, tmp_path):
    x = np.array([[[-np.inf] * 3], [[-np.inf, 1, 2]], [[np.inf, 0, -np.inf]]], np.float32)
    found = outputs_on(backend, lambda step, x: ops.logsumexp(x), x, tmp_path)
    np.testing.assert_allclose(found, torch.tensor(x).logsumexp(-1, True), 1e-6, equal_nan=False)


def test_logsumexp_of_nothing_but_minus_infinity_has_no_gradient():
    net = network(lambda step, x: ops.logsumexp(x), 2)
    net.propagate({"x": [[[-np.inf, -np.inf]], [[-np.inf, 1]]]}, train=True)
    assert_close(net.backpropagate({"y": 1}, wrt_inputs=True)["x"], [[[0, 0]], [[0, 1]]], 1e-6)


def test_a_layer_of_ones_own_passes_an_index_on_as_identity_does():
    tnn.layer("Swap", outputs=["first", "second"])(lambda step, a, b: (b, a))
    tnn.layer("Number", indices=["ids"])(lambda step, ids: ids)
    layers = {"swap": {"type": "Swap"}, "embed": {"type": "Embedding", "vocab": 3, "dim": 1}, "n": {"type": "Number"}}
    wires = ("<input>.a", "swap.a"), ("<input>.b", "swap.b"), ("swap.first", "embed"), ("swap.second", "n")
    net = exact(table({"a": "index", "b": "index"}, layers, *wires, ("embed", "<output>.y"), ("n", "<output>.n")))
    outputs = net.propagate({"a": [[7]], "b": [[2]]})
    assert (outputs["y"].item(), outputs["n"].item()) == (net.params["embed.weight"][2, 0], 7)
    with pytest.raises(tnn.TNNError, match='"b" holds 7'):
        net.propagate({"a": [[2]], "b": [[7]]})
