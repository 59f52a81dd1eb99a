"""Every primitive's derivative, against finite differences in float64, element by element."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import LIVE, START, exact, randomise, table

import tnn
from tnn import ops
from tnn._primitives.arithmetic import ChainRule
from tnn._primitives.node import PRIMITIVES, NoDerivative
from tnn._primitives.parameters import ReadsParameters
from tnn.ops._indexing import put_sum

WIDTH, ROWS, STEPS = 4, 3, 3
FLAGS = np.array([[LIVE, LIVE, LIVE], [LIVE, LIVE | START, LIVE], [LIVE, LIVE, 0]])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def in_torch(function, x):
    return function(torch.from_numpy(x)).numpy()


def along_row(function):
    return lambda a, b: function(a, axis=-1, keepdims=True)


# name: (the step, the same in NumPy or None). `a` has either sign, and `b` is positive.
STEPS_IN_OPS = {
    "add": (lambda s, a, b, i: 1 + a + b, lambda a, b: 1 + a + b),
    "subtract": (lambda s, a, b, i: 2 - (a - b), lambda a, b: 2 - (a - b)),
    "negate": (lambda s, a, b, i: -a, lambda a, b: -a),
    "multiply": (lambda s, a, b, i: np.float32(3) * a * b * a, lambda a, b: 3 * a * b * a),
    "divide": (lambda s, a, b, i: a / b + 1 / b, lambda a, b: a / b + 1 / b),
    "one_column_for_all": (lambda s, a, b, i: a[:1] * b - a[1:2], lambda a, b: a[..., :1] * b - a[..., 1:2]),
    "exp": (lambda s, a, b, i: ops.exp(a), lambda a, b: np.exp(a)),
    "log": (lambda s, a, b, i: ops.log(b), lambda a, b: np.log(b)),
    "sqrt": (lambda s, a, b, i: ops.sqrt(b), lambda a, b: np.sqrt(b)),
    "sin": (lambda s, a, b, i: ops.sin(a), lambda a, b: np.sin(a)),
    "cos": (lambda s, a, b, i: ops.cos(a), lambda a, b: np.cos(a)),
    "abs": (lambda s, a, b, i: ops.abs(a), lambda a, b: np.abs(a)),
    "sigmoid": (lambda s, a, b, i: ops.sigmoid(a), lambda a, b: (1 + np.tanh(a / 2)) / 2),
    "tanh": (lambda s, a, b, i: ops.tanh(a), lambda a, b: np.tanh(a)),
    "softplus": (lambda s, a, b, i: ops.softplus(a), lambda a, b: np.log1p(np.exp(a))),
    "relu": (lambda s, a, b, i: ops.relu(a), lambda a, b: a.clip(0)),
    "maximum": (lambda s, a, b, i: ops.maximum(a, b), np.maximum),
    "minimum": (lambda s, a, b, i: ops.minimum(a, b), np.minimum),
    "where": (lambda s, a, b, i: ops.where(a < 0, b, ops.sqrt(a)), lambda a, b: np.where(a < 0, b, abs(a) ** 0.5)),
    "sum": (lambda s, a, b, i: ops.sum(a), along_row(np.sum)),
    "mean": (lambda s, a, b, i: ops.mean(a), along_row(np.mean)),
    "max": (lambda s, a, b, i: ops.max(a), along_row(np.max)),
    "argmax": (
        lambda s, a, b, i: ops.one_hot(ops.argmax(a), WIDTH) * b,
        lambda a, b: (a == along_row(np.max)(a, b)) * b,
    ),
    "logsumexp": (lambda s, a, b, i: ops.logsumexp(a), along_row(np.logaddexp.reduce)),
    "softmax": (lambda s, a, b, i: ops.softmax(a), lambda a, b: softmax(a)),
    "normalize": (
        lambda s, a, b, i: ops.normalize(a, 0.1),
        lambda a, b: (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 0.1),
    ),
    "overlapping_slices": (
        lambda s, a, b, i: ops.concat(a[:3], *ops.split(b, [1, 3])[::-1], a[1:3]),
        lambda a, b: np.concatenate([a[..., :3], b[..., 1:], b[..., :1], a[..., 1:3]], -1),
    ),
    "unread_part_of_a_concat": (lambda s, a, b, i: ops.concat(a, b, 2 * b)[6:10] * a, None),
    "broadcast_of_part_of_a_broadcast": (
        lambda s, a, b, i: ops.sum(ops.stack(a @ np.tri(4), (b[:, None] * a) @ a) * b[:2, None], 0),
        None,
    ),
    "expm1": (lambda s, a, b, i: ops.expm1(a), lambda a, b: np.exp(a) - 1),
    "log1p": (lambda s, a, b, i: ops.log1p(b), lambda a, b: np.log(1 + b)),
    "erf": (lambda s, a, b, i: ops.erf(a), lambda a, b: in_torch(torch.erf, a)),
    "gelu": (lambda s, a, b, i: ops.gelu(a), lambda a, b: in_torch(torch.nn.functional.gelu, a)),
    "silu": (lambda s, a, b, i: ops.silu(a), lambda a, b: in_torch(torch.nn.functional.silu, a)),
    "power": (lambda s, a, b, i: b**a + a**3 + b**-2 + 2**a + a**0, lambda a, b: b**a + a**3 + b**-2 + 2**a + 1),
    "log_softmax": (lambda s, a, b, i: ops.log_softmax(a), lambda a, b: np.log(softmax(a))),
    "min_along_an_axis": (
        lambda s, a, b, i: ops.min(a.reshape(2, 2), 0),
        lambda a, b: np.minimum(a[..., :2], a[..., 2:]),
    ),
    "cumsum": (lambda s, a, b, i: ops.cumsum(a), lambda a, b: a.cumsum(-1)),
    "take": (lambda s, a, b, i: ops.take(a, [3, 0, 0, -1, 0]), lambda a, b: a[..., [3, 0, 0, 3, 0]]),
    "arctan": (lambda s, a, b, i: ops.arctan(3 * a), lambda a, b: np.arctan(3 * a)),
    "rounding": (
        lambda s, a, b, i: (
            a
            * (ops.floor(a) + ops.stop_gradient(ops.ceil(b)) * ops.round(3 * a) + ops.sign(a) + ops.astype(3 * a, int))
        ),
        lambda a, b: a * (np.floor(a) + np.ceil(b) * np.round(3 * a) + np.sign(a) + np.trunc(3 * a)),
    ),
    "remainder": (lambda s, a, b, i: 3 * a % b + a // -b, lambda a, b: 3 * a % b + a // -b),
    "any_and_all": (
        lambda s, a, b, i: a * ops.any(a > 1) + b * ops.all(a > -1),
        lambda a, b: a * (a > 1).any(-1, keepdims=True) + b * (a > -1).all(-1, keepdims=True),
    ),
    "products": (
        lambda s, a, b, i: ops.prod(ops.relu(a + 1)[:3]) + ops.cumprod(ops.relu(a + 1)),
        lambda a, b: (a + 1).clip(0)[..., :3].prod(-1, keepdims=True) + (a + 1).clip(0).cumprod(-1),
    ),
    "sorting": (
        lambda s, a, b, i: ops.concat(ops.sort(a), ops.topk(b, 2)[0], ops.take_along_axis(b, ops.argsort(a))),
        lambda a, b: np.concatenate([np.sort(a), -np.sort(-b)[..., :2], np.take_along_axis(b, a.argsort(), -1)], -1),
    ),
    "computed_take": (
        lambda s, a, b, i: ops.take(a, ops.argmin(b) - 4),
        lambda a, b: np.take_along_axis(a, b.argmin(-1, keepdims=True), -1),
    ),
    "take_from_a_table": (lambda s, a, b, i: ops.take(s.parameter("w", (4, 3)), ops.argsort(a)[:3] // 2, 0), None),
    "put": (lambda s, a, b, i: ops.put_along_axis(a, ops.argsort(a)[:3] // 2, b[:3]), None),
    "put_sum": (lambda s, a, b, i: put_sum(a, ops.argsort(b) // 2, 0, 3), None),
    "solve": (lambda s, a, b, i: ops.solve(a.reshape(2, 2) + 4 * np.eye(2)[::-1], b.reshape(2, 2)), None),
    "inv_and_logdet": (lambda s, a, b, i: ops.inv(m := a.reshape(2, 2) + 5 * np.eye(2)) * ops.logdet(m), None),
    "cholesky": (lambda s, a, b, i: ops.cholesky(a[:3, None] * b[:3] + 20 * np.eye(3)), None),
    "triangular": (
        lambda s, a, b, i: ops.solve_triangular(b.reshape(2, 2), ops.solve_triangular(b.reshape(2, 2), a[:2], True)),
        None,
    ),
    "stack": (lambda s, a, b, i: ops.stack(a, b, axis=1), lambda a, b: np.stack([a, b], -1).reshape(STEPS, ROWS, -1)),
    "computed_weights": (lambda s, a, b, i: a @ ops.exp(s.parameter("w", (WIDTH, 3))), None),
    "invariant_beside_a_shift": (lambda s, a, b, i: s.linear(s.vector("v", 2), "w", WIDTH) * s.delay(a, 1), None),
    "window": (lambda s, a, b, i: s.window(a, 3) * b, None),
    "batch_mean": (lambda s, a, b, i: ops.batch_mean(a) * b, None),
    "one_hot": (lambda s, a, b, i: ops.one_hot(i, WIDTH) * a, None),
    "linear": (lambda s, a, b, i: s.linear(a, "w", 3) * s.linear(b, "w", 3), None),
    "transposed": (lambda s, a, b, i: s.linear(a, "w", 3, transpose=True), None),
    "drop_connect": (lambda s, a, b, i: s.linear(a, "w", 3, drop_connect=0.4), None),
    "vector": (lambda s, a, b, i: a * s.vector("v", WIDTH) + s.vector("v", WIDTH)[1:2], None),
    "embed": (lambda s, a, b, i: s.embed(i, "table", WIDTH, 2, word_dropout=0.3), None),
    "dropout": (lambda s, a, b, i: s.dropout(a, 0.4) + s.dropout(b, 0.4, locked=True), None),
}
# Primitives that only built-in layers and connections reach: (the layer, its input's offset).
BUILT_IN = {
    "mean_along_an_axis": ({"type": "Mean", "shape": [2, 2], "axis": 1}, 0),
    "pool_over_the_chunk": ({"type": "BatchNorm", "over": "chunk"}, -1),
    "widen": (
        {
            "type": "Graph",
            **table(
                {"x": WIDTH},
                {"mean": {"type": "Mean"}, "wide": {"type": "Repeat", "dim": 3}},
                ("<input>", "mean"),
                ("mean", "wide"),
                ("wide", "<output>.y"),
            ),
        },
        0,
    ),
    "delay": ({"type": "Square"}, 1),
    "look_ahead": ({"type": "Square"}, -1),
}
# And those that change the rate, on whole sequences: each layer feeds the next.
RETIMING = {
    "down_and_up": [{"type": "Subsample", "every": 3}, {"type": "Square"}, {"type": "Upsample", "every": 3}],
    **{f"pool_{mode}": [{"type": "Pool", "mode": mode}] for mode in ("last", "mean", "max")},
    "ctc": [{"type": "CTC"}],
}
CASES = [*STEPS_IN_OPS, *BUILT_IN, *RETIMING]
INPUTS = {"a": WIDTH, "b": WIDTH, "i": "index"}


def network(name, **options):
    if name in RETIMING:
        layers = {f"layer{number}": spec for number, spec in enumerate(RETIMING[name])}
        wires = [*pairwise(["<input>.a", *layers, "<output>.y"]), *[("<input>.i", "layer0.labels")] * (name == "ctc")]
        return exact(table(INPUTS, layers, *wires), ROWS, STEPS, **options)
    if name in BUILT_IN:
        spec, offset = BUILT_IN[name]
        wires = [("<input>.a", "it", offset)]
    else:
        tnn.layer("It", indices=["i"])(STEPS_IN_OPS[name][0])
        spec, wires = {"type": "It"}, [(f"<input>.{key}", f"it.{key}") for key in INPUTS]
    # With a look-ahead, the last step lies in the right margin.
    chunk = STEPS - (name in BUILT_IN and BUILT_IN[name][1] < 0)
    return exact(table(INPUTS, {"it": spec}, *wires, ("it", "<output>.y")), ROWS, chunk, **options)


def make_feed(rng, name=None):
    shape = STEPS, ROWS, WIDTH
    if name == "ctc":
        return make_feed(rng) | {"i": np.array([[1, 2, -1], [1, 3, -1], [-1, -1, -1]])}
    return {"a": rng.normal(size=shape), "b": rng.uniform(0.3, 2, shape), "i": rng.integers(-1, WIDTH, shape[:2])}


def differences(function, array, step=1e-6):
    slopes = np.zeros(array.shape)
    for position in np.ndindex(array.shape):
        change = np.zeros(array.shape)
        change[position] = step
        slopes[position] = (function(array + change) - function(array - change)) / (2 * step)
    return slopes


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences_and_repeat(name):
    rng = np.random.default_rng(0)
    net, feed, flags = network(name), make_feed(rng, name), None if name in RETIMING else FLAGS
    randomise(net, rng)
    params = dict(net.params)
    weights = rng.normal(size=net.propagate(feed, flags)["y"].shape)

    def objective(key, array):
        net.params.update(params | ({key: array} if key in params else {}))
        net.reset()
        net.train_steps = 0
        return (weights * net.propagate(feed | ({key: array} if key in feed else {}), flags, train=True)["y"]).sum()

    arrays = {"a": feed["a"], "b": feed["b"], **params}
    expected = {key: differences(lambda x, key=key: objective(key, x), array) for key, array in arrays.items()}
    assert any(slopes.any() for slopes in expected.values())
    objective(None, None)
    first, second = (net.backpropagate({"y": weights}, wrt_inputs=True) | dict(net.grads) for _ in range(2))
    assert_close(first, expected, 1e-7)
    assert_close(second, first, 0)


@pytest.mark.parametrize("name", [name for name, (_, in_numpy) in STEPS_IN_OPS.items() if in_numpy])
def test_values_match_numpy(name):
    feed = make_feed(np.random.default_rng(0))
    assert_close(network(name).propagate(feed)["y"], STEPS_IN_OPS[name][1](feed["a"], feed["b"]), 1e-12)


def test_every_derivative_and_public_op_is_exercised(monkeypatch):
    """So a new primitive needs a case above, unless it says that it has no derivative."""
    used, wanted = set(), set()

    def note(owner, name):
        function = getattr(owner, name)
        wanted.add((owner, name))
        monkeypatch.setattr(owner, name, lambda *a, **k: used.add((owner, name)) or function(*a, **k), raising=False)

    for primitive in PRIMITIVES:
        if not issubclass(primitive, NoDerivative | ChainRule):  # Only a backward pass has chains.
            note(primitive, "derivative")
        if issubclass(primitive, ReadsParameters):
            note(primitive, "parameter_gradient")
    for name in ops.__all__:
        note(ops, name)
    for name in CASES:
        net = network(name)
        net.propagate(make_feed(np.random.default_rng(0), name), train=True)
        net.backpropagate({"y": 1}, wrt_inputs=True)
    assert used == wanted


def test_stop_gradient_passes_the_value_and_no_gradient():
    tnn.layer("It")(lambda step, x: x * ops.stop_gradient(x))
    net = exact(table({"x": 2}, {"it": {"type": "It"}}, ("<input>.x", "it"), ("it", "<output>.y")))
    x = np.array([[[2.0, -3.0]]])
    assert_close(net.propagate({"x": x})["y"], x * x, 0)
    assert_close(net.backpropagate({"y": 1}, wrt_inputs=True)["x"], x, 0)
