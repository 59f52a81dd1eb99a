"""Dtypes, computed indices and linear algebra in a layer's definition, against NumPy on every runtime and in ONNX."""

import numpy as np
import pytest
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import LIVE, one_layer, table

import tnn
from tnn import ops

STEPS, ROWS, WIDTH = 3, 2, 18


class InNumpy:
    """`ops` where its names or defaults are not NumPy's."""

    def __getattr__(self, name):
        return getattr(np, name)

    def concat(self, *parts):
        return np.concatenate(parts, -1)

    def argsort(self, x, axis=-1):
        return np.argsort(x, axis, kind="stable")

    def topk(self, x, k, axis=-1):
        places = np.take(np.argsort(-x, axis, kind="stable"), range(k), axis)
        return np.take_along_axis(x, places, axis), places

    def put_along_axis(self, x, indices, values, axis):
        np.put_along_axis(x := x.copy(), indices, values, axis)
        return x


def large(x):
    """Whole numbers of up to 62 bits, of both signs."""
    return (x * 64).astype(np.int64) * (2**53 + 12345) + np.arange(WIDTH) % 3


def digits(o, n):
    """All 64 bits, in pieces that a port can hold."""
    n = n.reshape(-1)
    return o.concat(n % 2**20, n // 2**20 % 2**24, n // 2**44)


def small(x):
    return (x * 3).astype(np.int64)


EXACT = {
    "arithmetic": lambda o, x: digits(o, (large(x) - large(x[::-1]) // 7) * 3 + -large(x) % -1_000_000_007 + 2**40),
    "wrapping": lambda o, x: digits(o, large(x) * large(x) + small(x) ** 7),
    "comparisons": lambda o, x: o.concat(large(x) + 1 > large(x), large(x) == large(x) + small(x), large(x) <= 2**53),
    "choices": lambda o, x: digits(
        o, o.where(x > 0, o.minimum(large(x), 2**58 + 1), o.abs(large(x)) + o.sign(large(x)))
    ),
    "sums": lambda o, x: digits(o, o.cumsum(large(x).reshape(2, 9), 1) + o.sum(large(x).reshape(2, 9), 0)),
    "extremes": lambda o, x: digits(o, o.max(large(x).reshape(3, 6), 1) - o.min(large(x).reshape(6, 3), 0)),
    "places_of_extremes": lambda o, x: o.argmax(large(x).reshape(3, 6), 1) * 9 + o.argmin(large(x).reshape(6, 3), 0),
    "products": lambda o, x: digits(o, o.cumprod(small(x) * 2 + 1) + o.prod(small(x) * 2 + 1)),
    "matmul": lambda o, x: digits(o, large(x).reshape(6, 3) @ small(x).reshape(3, 6) + small(x) @ small(x)),
    "sorting_large": lambda o, x: digits(o, o.sort(large(x // 2)) + o.argsort(large(x // 2))),
    "small_division": lambda o, x: o.concat(small(x) // 2, small(x) % -3, 7 // (small(x) * 2 + 1)),
    "logic": lambda o, x: o.concat((x > 0) & (x < 1), (x > 1) | ~(x > -1), (x > 0) ^ (x > 1)),
    "any_and_all": lambda o, x: o.concat(o.any(small(x).reshape(9, 2), 1), o.all(small(x).reshape(2, 9), 0)),
    "rounding": lambda o, x: o.concat(o.floor(x), o.ceil(x), o.round(x), o.sign(x), o.round(x * 2.0**22 + 0.5)),
    "float_division": lambda o, x: o.concat(x % 0.375, x // 0.375, x * 2.0**40 % -3.0, x // -0.25),
    "sorting": lambda o, x: o.concat(o.sort(x.reshape(6, 3), 0).reshape(-1), o.argsort(x), *o.topk(x, 5)),
    "topk_inside": lambda o, x: o.topk(x.reshape(2, 3, 3), 2, 1)[1],
    "take": lambda o, x: o.take(x.reshape(2, 3, 3), small(x[:4]).reshape(2, 2) % 6 - 3, 1),
    "take_along": lambda o, x: o.take_along_axis(x.reshape(1, 6, 3), small(x[:4]).reshape(2, 2, 1) % 6, 1),
    "take_large": lambda o, x: digits(o, o.take_along_axis(large(x), small(x) % WIDTH, 0)),
    "put": lambda o, x: o.put_along_axis(x.reshape(3, 6), small(x[:12]).reshape(3, 4) % 6, x[6:].reshape(3, 4), 1),
    "put_a_number": lambda o, x: digits(o, o.put_along_axis(large(x), small(x[:3]) % WIDTH, 2**50 + 1, 0)),
    "bits": lambda o, x: digits(o, (large(x) & large(x[::-1])) ^ (~large(x) | 2**40) + 3 ** (small(x) % 40)),
}
NOT_IN_ONNX = {"bits"}


def network(step, width=WIDTH, **options):
    tnn.layer("It")(step)
    return tnn.Network(one_layer({"type": "It"}, width), ROWS, STEPS, **{"backend": "numpy"} | options)


def eighths():
    """With ties, and halves to round."""
    return (np.random.default_rng(0).normal(size=(STEPS, ROWS, WIDTH)) * 8).round().astype(np.float32) / 8


def all_of(names):
    def together(o, x):
        return o.concat(*(EXACT[name](o, x).reshape(-1).astype(np.float32) for name in names))

    expected = np.apply_along_axis(lambda x: together(InNumpy(), x), 2, eighths())
    return (lambda step, x: together(ops, x)), expected


@pytest.mark.parametrize("name", EXACT)
def test_on_numpy(name):
    step, expected = all_of([name])
    assert_close(network(step).propagate({"x": eighths()})["y"], expected, 0)


@pytest.mark.each_processor
def test_on_kernels(kernels):
    step, expected = all_of(EXACT)
    assert_close(network(step, backend=kernels).propagate({"x": eighths()})["y"], expected, 0)


@pytest.mark.parametrize("name", EXACT)
def test_in_onnx(name, tmp_path):
    import onnxruntime  # Not at the top, where the emulated ARM64 would meet it.

    step, expected = all_of([name])
    if name in NOT_IN_ONNX:
        with pytest.raises(tnn.TNNError, match="of whole numbers, which ONNX lacks"):
            tnn.export_onnx(network(step), tmp_path / "it.onnx")
        return
    tnn.export_onnx(network(step), tmp_path / "it.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "it.onnx").run(None, {"x": eighths()})[0], expected, 0)


def test_promotion():
    def step(step, x):
        ids, flags = x.astype("int64"), x > 0
        found = [
            ids + 1,
            ids + 1.0,
            ids / 2,
            ids // 2,
            ids * flags,
            flags * flags,
            flags + flags,
            ops.sum(flags),
            x * ids,
        ]
        found += [ops.mean(ids), ops.max(flags), ops.argmax(x), ops.where(flags, 1, 0), ops.concat(flags, ids), ids**2]
        assert "".join(value.dtype.kind for value in found) == "iffiibiiffbiiii"
        return x

    network(step)


def hashing(step, x):
    key = step.state("key", 2, np.array([2**60 + 1, 7]), "int64") * 6364136223846793005 + x[:2].astype("int64")
    seen = step.state("seen", 1, dtype=bool) | (x[0] > 1)
    step.update("key", key)
    step.update("seen", seen)
    return ops.concat(digits(ops, key + step.delay(key, 2) + step.window(key, 2)[0]), seen)


def test_whole_numbers_stay_exact_in_state_and_across_chunks(kernels):
    xs = np.concatenate([eighths(), eighths()[::-1] * 3])
    net, keys = network(hashing, backend=kernels), [np.zeros((ROWS, 2), np.int64)] * 2
    found = np.concatenate([net.propagate({"x": half})["y"] for half in np.split(xs, 2)])
    for step, x in enumerate(xs):
        keys.append((keys[-1] if step else np.array([2**60 + 1, 7])) * 6364136223846793005 + x[:, :2].astype(np.int64))
        assert_close(found[step, :, :-1], np.stack([digits(InNumpy(), row) for row in sum(keys[-3:])]), 0)
    assert_close(found[..., -1], np.maximum.accumulate(xs[..., 0] > 1), 0)


def algebra(size):
    def step(o, x):
        a, b = x[: 2 * size * size].reshape(2, size, size), x[-3 * size :].reshape(size, 3)
        regular, positive = a + 2 * size**0.5 * np.eye(size)[::-1], a @ a.transpose(0, 2, 1) + np.eye(size)
        factor = o.cholesky(positive)
        found = o.solve(regular, b), o.solve(regular, b[:, 0]), o.inv(regular), factor, o.logdet(positive)
        found += o.solve_triangular(factor, b, True), o.solve_triangular(positive, b)
        return o.concat(*(each.reshape(-1) for each in found))

    return step


class NumpysAlgebra(InNumpy):
    cholesky, inv = staticmethod(np.linalg.cholesky), staticmethod(np.linalg.inv)

    def solve(self, a, b):
        return np.stack([np.linalg.solve(each, b) for each in a])

    def logdet(self, a):
        return np.linalg.slogdet(a)[1]

    def solve_triangular(self, a, b, lower=False):
        return self.solve(np.tril(a) if lower else np.triu(a), b)


@pytest.mark.parametrize("size", [1, 5, 32])
def test_linear_algebra(size, kernels):
    rng, step, width = np.random.default_rng(0), algebra(size), 2 * size * size + 3 * size
    xs = rng.uniform(-0.5, 0.5, (STEPS, ROWS, width))
    nets = [network(lambda s, x: step(ops, x), width, **own) for own in ({"dtype": "float64"}, {"backend": kernels})]
    for net in nets:
        found = net.propagate({"x": xs}, train=True)["y"]
        assert_close(found, np.apply_along_axis(lambda x: step(NumpysAlgebra(), x), 2, xs))
    seeds = {"y": rng.normal(size=found.shape)}
    assert_close(*(net.backpropagate(seeds, wrt_inputs=True) for net in nets))


def addressing(step, x):
    """Gradients through computed indices, in a loop."""
    memory = step.state("memory", (6, 3))
    values, places = ops.topk(x + step.vector("bias", WIDTH) + memory.reshape(-1), 4)
    rows = ops.take(step.parameter("table", (WIDTH, 3)), places, 0) * values[:, None]
    step.update("memory", ops.put_along_axis(0.9 * memory, (places % 6)[:, None], rows, 0))
    return ops.take_along_axis(memory, ops.argsort(x.reshape(6, 3), 0) // 2, 0) * ops.arctan(ops.cumprod(x[:3]))


@pytest.mark.parametrize("schedule", ["fused", "dfs"])
def test_gradients_through_indices(schedule, kernels):
    xs, found = np.random.default_rng(0).normal(size=(STEPS, ROWS, WIDTH)), []
    for net in network(addressing, backend=kernels, schedule=schedule), network(addressing, dtype="float64"):
        outputs = net.propagate({"x": xs}, train=True)
        found.append(outputs | net.backpropagate({"y": xs}, wrt_inputs=True) | dict(net.grads))
    assert_close(*found)


def test_check_passes_such_a_layer():
    assert tnn.check(network(addressing)).ok


FAULTS = {
    "an index is outside -18 to 17": lambda s, x: ops.take(x, x[:1].astype(int) * 10**12),
    "an index is outside -3 to 2": lambda s, x: ops.take(s.parameter("w", (3, 2)), x[:2].astype(int) * -4, 0),
    "an index is outside -2 to 1": lambda s, x: ops.put_along_axis(x[:2], x[:1].astype(int) * 2, 1.0),
    "embed got an index outside -1 to 4": lambda s, x: s.embed(x[:1].astype(int) * 5, "table", 5, 2),
    "solve or inv got a singular matrix": lambda s, x: ops.inv(np.eye(2) + x[0] * np.eye(2)[::-1]),
    "solve_triangular got a singular": lambda s, x: ops.solve_triangular(np.eye(2) - x[0], x[:2]),
    "cholesky got a matrix that is not positive": lambda s, x: ops.cholesky(np.eye(3) - x[0]),
    "a whole number goes to a port": lambda s, x: x.astype(int) * 2**24 + 1,
}


@pytest.mark.parametrize("problem", FAULTS)
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_fault_names_its_step_and_row_unless_that_is_padding(problem, backend):
    net, xs = network(FAULTS[problem], backend=backend), np.zeros((STEPS, ROWS, WIDTH))
    xs[2, 1] = 1
    with pytest.raises(tnn.TNNError, match=f'At step 2 of row 1, in the layer "layer", {problem}'):
        net.propagate({"x": xs}, train=True)
    assert list(net.propagate({"x": xs}, np.where(xs[..., 0], 0, LIVE), train=True)) == ["y"]
    assert np.isfinite(net.backpropagate({"y": 1.0}, wrt_inputs=True)["x"]).all()


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_fault_leaves_the_running_statistics(backend):
    @tnn.layer("It")
    def it(step, x):
        return ops.take(x[:2], x[2:].astype("int64"))

    layers = {"it": {"type": "It"}, "norm": {"type": "BatchNorm"}}
    config = table({"x": 3}, layers, ("<input>.x", "it"), ("it", "norm"), ("norm", "<output>.y"))
    net, good = tnn.Network(config, 2, 1, backend=backend), {"x": [[[1, 9, 0], [9, 5, 1]]]}
    net.propagate(good, train=True)
    with pytest.raises(tnn.TNNError, match="an index is outside"):
        net.propagate({"x": [[[1, 9, 0], [9, 5, 2]]]}, train=True)
    net.propagate(good, train=True)
    # Two moves of a tenth, from 0 and 1 towards the mean and the variance of 1 and 5.
    assert_close(net.statistics, {"norm.running_mean": [0.19 * 3], "norm.running_var": [0.81 + 0.19 * 8]}, 1e-6)


def test_a_fault_leaves_the_state_and_only_concerns_what_is_asked_for():
    @tnn.layer("It", outputs=["total", "inverse"])
    def it(step, x):
        step.update("total", total := step.state("total", 1) + x)
        return total, ops.inv(x[:, None])

    wires = ("<input>.x", "it"), ("it.total", "<output>.total"), ("it.inverse", "<output>.inverse")
    net, xs = tnn.Network(table({"x": 1}, {"it": {"type": "It"}}, *wires), backend="numpy"), np.array([[[1.0]], [[0]]])
    with pytest.raises(tnn.TNNError, match="singular"):
        net.propagate({"x": xs})
    assert net.propagate({"x": xs}, outputs=["total"])["total"].ravel().tolist() == [1, 1]


def test_categorical_draws_follow_the_softmax():
    chances = np.array([[0.1, 0.2, 0.7], [0.5, 0.5, 0.0]])
    tnn.layer("It")(lambda step, x: step.categorical("draw", ops.log(x.reshape(2, 3))))
    net = tnn.Network(one_layer({"type": "It"}, 6), 100, 200, backend="numpy")
    drawn = net.propagate({"x": np.broadcast_to(chances.ravel(), (200, 100, 6))})["y"]
    assert_close((drawn[..., None] == np.arange(3)).mean((0, 1)), chances, 0.02)


@pytest.mark.each_processor
def test_a_subnormal_constant_keeps_its_value(kernels):
    def step(o, x):
        return o.concat(o.log((x > 0) + np.float32(1e-45) * np.ones(WIDTH, np.float32)), (x * 0 + 1e-40) ** 0.1)

    found = network(lambda s, x: step(ops, x), backend=kernels).propagate({"x": eighths()})["y"]
    expected = np.apply_along_axis(lambda x: step(InNumpy(), x), 2, eighths())
    assert_close(found[..., :WIDTH], expected[..., :WIDTH], 1e-6)
    assert_close(found[..., WIDTH:], expected[..., WIDTH:], 1e-5)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, x: ops.take(x, x), "indices of float32. Give whole numbers"),
        (lambda s, x: ops.take_along_axis(x.reshape(2, 9), ops.argsort(x)), "as many axes"),
        (lambda s, x: ops.topk(x, 19)[0], "from 1 to 18"),
        (lambda s, x: ops.inv(x.reshape(2, 9)), "square matrices of up to 32 x 32"),
        (lambda s, x: ops.solve(x.reshape(2, 3, 3), x[:2]), "Give the second 3 rows"),
        (lambda s, x: x & x, "takes bools or whole numbers"),
        (lambda s, x: x.astype("complex64"), 'Give "float32", "int64" or "bool"'),
        (lambda s, x: (s.state("n", 18, dtype=int), s.update("n", x)), "int64 state n with float32"),
    ],
)
def test_mistakes(step, message):
    with pytest.raises(tnn.ConfigError, match=message):
        network(step)
