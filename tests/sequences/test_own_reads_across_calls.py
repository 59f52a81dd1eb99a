"""Layers' own state, delays and windows, through every way of cutting, parking and resuming a sequence."""

import copy

import numpy as np
import pytest
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import LIVE, START, column, exact, flag_column, in_chunks, one_layer, randomise, table

import tnn
from tnn import ops
from tnn._engine import model_of

LAYERS = {
    "own": {"type": "Own"},
    "own ahead": {"type": "Own", "k": -2},
    "Mamba": {"type": "Mamba", "state": 32},
    "DeltaNet": {"type": "DeltaNet", "dim": 24, "heads": 2},
    "mLSTM": {"type": "mLSTM", "dim": 6, "heads": 2},
    "Conv": {"type": "Conv", "dim": 3, "kernel": 3, "dilation": 2},
    "Conv ahead": {"type": "Conv", "dim": 3, "kernel": 4, "ahead": 2},
    "Conv reversed": {"type": "Conv", "dim": 3, "kernel": 3, "reverse": True},
    "Attention": {"type": "Attention", "dim": 4, "heads": 2, "window": 5},
}
BACKWARDS = {"own": {"type": "Own", "reverse": True}, "Mamba": LAYERS["Mamba"] | {"reverse": True}}
each_layer = pytest.mark.parametrize("spec", LAYERS.values(), ids=LAYERS)


@pytest.fixture(autouse=True)
def own_type(forget_own_types):  # noqa: F811
    @tnn.layer("Own")
    def own(step, x, *, k: int = 3):
        h = 0.5 * step.state("h", x.width, initial=1) + step.delay(x, k) + ops.sum(step.window(x * x, 3), axis=0)
        step.update("h", h)
        return h

    tnn.layer("Delay")(lambda step, x, *, k=1: step.delay(x, k))


def network(spec, rows=1, chunk=4, **options):
    net = tnn.Network(one_layer(spec, 4), rows, chunk, **{"backend": "numpy", "dtype": "float64"} | options)
    randomise(net, np.random.default_rng(0))
    return net


def data(*shape):
    return np.random.default_rng(shape).normal(size=(*shape, 4))


def whole(spec, x):
    """In one chunk, with nothing carried. The user's layer is worked out by hand."""
    if spec["type"] != "Own":
        return network(spec, x.shape[1], len(x), schedule="dfs").propagate({"x": x})["y"]
    order, k = slice(None, None, -1 if spec.get("reverse") else 1), spec.get("k", 3)
    x, hs = x[order], [1]
    for t in range(len(x)):
        hs.append(0.5 * hs[-1] + (x[t - k] if 0 <= t - k < len(x) else 0) + (x[max(t - 2, 0) : t + 1] ** 2).sum(0))
    return np.array(hs[1:])[order]


def feed_at(net, x, start):
    return {"x": x[start : start + net.chunk_size + net.lookahead]}


def check_serving(spec, tolerance, **options):
    x, net = data(14, 3), network(spec, 3, **options)
    expected = whole(spec, x)
    assert_close(net.propagate(feed_at(net, x, 0))["y"], expected[:4], tolerance)
    parked = net.get_state(rows=[2, 0])
    assert_close(net.propagate(feed_at(net, x[:, 1:2], 4), rows=[1])["y"], expected[4:8, 1:2], tolerance)
    net.reset(rows=[0])
    assert_close(net.propagate(feed_at(net, x[:, 2:], 0), rows=[0])["y"], expected[:4, 2:], tolerance)
    net.set_state(parked, rows=[0, 2])
    assert_close(net.propagate(feed_at(net, x[:, ::2], 4), rows=[2, 0])["y"], expected[4:8, ::2], tolerance)
    net.resize(4, 1)
    rest = np.concatenate([x[8:, ::-1], x[:6, :1]], axis=1)
    found = in_chunks(net, {"x": rest})["y"]
    assert_close(found[:, :3], expected[8:, ::-1], tolerance)
    assert_close(found[:, 3:], whole(spec, x[:6, :1]), tolerance)


@each_layer
@pytest.mark.parametrize("schedule", ["fused", "dfs"])
def test_rows_are_parked_moved_reset_and_resized(spec, schedule):
    check_serving(spec, 1e-10, schedule=schedule)


@pytest.mark.parametrize("name", ["own ahead", "Mamba"])
def test_rows_are_parked_moved_reset_and_resized_on_kernels(name):
    check_serving(LAYERS[name], 1e-4, backend="native", dtype="float32")


def test_the_state_names_each_read_and_holds_nothing_of_an_earlier_sequence():
    net = network(LAYERS["own"], 2)
    x, flags = data(4, 2), np.full((4, 2), int(LIVE))
    flags[3, 1] |= START
    net.propagate({"x": x}, flags)
    state = net.get_state()
    shapes = {"<age>": (1, 2, 1), "layer:h": (1, 2, 4), "layer:#2": (3, 2, 4), "layer:#3": (2, 2, 4)}
    assert {name: array.shape for name, array in state.items()} == shapes
    assert_close(state["layer:#2"], x[1:] * np.array([[1, 0], [1, 0], [1, 1]])[:, :, None], 0)


@each_layer
def test_a_file_and_a_copy_go_on_in_the_middle_of_a_sequence(spec, tmp_path):
    x, net = data(11, 2), network(spec, 2, 3)
    net.propagate(feed_at(net, x, 0), train=True)
    net.save(tmp_path / "model")
    for twin in copy.deepcopy(net), tnn.load(tmp_path / "model", chunk_size=2):
        assert_close(in_chunks(twin, {"x": x[3:]})["y"], whole(spec, x)[3:], 1e-10)


@each_layer
def test_a_stream_returns_each_step_as_soon_as_it_is_final(spec):
    x, net = data(12, 2), network(spec, 2)
    stream = net.stream()
    assert net.lookahead == 2 * bool(spec.get("ahead") or spec.get("k") or spec.get("reverse"))
    for cuts in [1, 2, 3, 4, 5], [7]:
        pieces = [stream.push({"x": piece})["y"] for piece in np.split(x, cuts)]
        assert np.cumsum(list(map(len, pieces))).tolist() == [max(0, n - net.lookahead) for n in [*cuts, 12]]
        assert_close(np.concatenate([*pieces, stream.flush()["y"]]), whole(spec, x), 1e-10)


@pytest.mark.parametrize("spec", BACKWARDS.values(), ids=BACKWARDS)
def test_a_reversed_cell_needs_whole_sequences_unless_it_is_given_a_look_ahead(spec):
    x, net = data(10, 1), network(spec)
    stream = net.stream()
    assert not any(stream.push({"x": piece})["y"].size for piece in np.split(x, 2))
    assert_close(stream.flush()["y"], whole(spec, x), 1e-10)
    with pytest.raises(tnn.TNNError, match="backward loop"):
        tnn.batches(net, [{"x": x[:, 0]}])
    stream = network(spec, lookahead=3).stream()
    assert_close(stream.push({"x": x})["y"], whole(spec, x[:7])[:4], 1e-10)
    assert_close(stream.flush()["y"], whole(spec, x)[4:], 1e-10)


@pytest.mark.parametrize("spec", [*LAYERS.values(), *BACKWARDS.values()])
def test_run_gives_each_sequence_what_it_gives_alone(spec):
    xs = [data(length, 1) for length in (9, 1, 4, 2, 6, 3)]
    for x, found in zip(xs, network(spec, 2).run([{"x": x[:, 0]} for x in xs]), strict=True):
        assert_close(found["y"], whole(spec, x)[:, 0], 1e-10)


@each_layer
def test_batches_give_the_outputs_and_in_one_chunk_the_gradients_of_each_sequence_alone(spec):
    xs, alone = [data(length, 1) for length in (9, 1, 4, 2, 6)], network(spec, 1, 9)
    total = 0
    for number, x in enumerate(xs):
        alone.reset()
        total += (y := alone.propagate({"x": x}, train=True)["y"]).sum((0, 1))
        alone.backpropagate({"y": y}, accumulate=number > 0)
    for chunk in 3, 30:
        net, found = network(spec, 2, chunk), 0
        for feed, flags in tnn.batches(net, [{"x": x[:, 0]} for x in xs], shuffle=True):
            found += (y := net.propagate(feed, flags, train=True)["y"]).sum((0, 1))
            net.backpropagate({"y": y})
        assert_close(found, total, 1e-10)
    assert_close(net.grads, alone.grads, 1e-9, floor=1e-3)


@pytest.mark.parametrize(("k", "is_needed"), [(1, True), (-1, False)])
def test_an_input_behind_an_own_read_of_the_past_is_needed_for_any_output(k, is_needed):
    layers = {"copy": {"type": "Identity"}, "tanh": {"type": "Tanh"}, "own": {"type": "Delay", "k": k}}
    wires = ("<input>.x", "copy"), ("copy", "<output>.y"), ("<input>.z", "tanh"), ("tanh", "own"), ("own", "<output>.w")
    net = exact(table({"x": 1, "z": 1}, layers, *wires))
    assert net.run([{"x": np.ones((2, 1))}], outputs=["y"])[0]["y"].tolist() == [[1], [1]]
    if is_needed:
        with pytest.raises(tnn.TNNError, match='lacks the input "z"'):
            net.propagate({"x": column(1)}, outputs=["y"])
    else:
        assert net.propagate({"x": column(1)}, outputs=["y"])["y"].item() == 1


def test_a_loss_with_a_state_of_its_own_lets_its_label_be_left_out():
    @tnn.layer("Smoothed", loss=True)
    def smoothed(step, x, target):
        step.update("total", total := step.state("total", 1) + ops.abs(x - target))
        return total

    wires = (
        ("<input>.x", "loss.x"),
        ("<input>.t", "loss.target"),
        ("loss", "<output>.loss"),
        ("<input>.x", "<output>.y"),
    )
    net = exact(table({"x": 1, "t": 1}, {"loss": {"type": "Smoothed"}}, *wires))
    assert net.propagate({"x": column(1, 2), "t": column(0, 0)})["loss"].ravel().tolist() == [1, 3]
    assert net.propagate({"x": column(5)}, outputs=["y"])["y"].item() == 5


@pytest.mark.parametrize(("k", "expected"), [(1, [100, 81, 100, 49]), (-1, [64, 100, 36, 100])])
def test_a_loss_counts_where_an_own_read_finds_nothing_but_not_where_a_connection_does(k, expected):
    feed, flags = {"x": column(1, 2, 3, 4), "t": column(10, 10, 10, 10)}, flag_column(LIVE, LIVE, LIVE | START, LIVE)
    for own, offset, wanted in (k, 0, expected), (0, k, [loss % 100 for loss in expected]):
        wires = ("<input>.x", "own"), ("own", "mse[1]", offset), ("<input>.t", "mse[2]"), ("mse", "<output>.loss")
        net = exact(table({"x": 1, "t": 1}, {"own": {"type": "Delay", "k": own}, "mse": {"type": "MSE"}}, *wires), 1, 1)
        assert in_chunks(net, feed, flags)["loss"].ravel().tolist() == wanted


@pytest.mark.parametrize(
    ("spec", "sizes", "cause"),
    [
        ({"type": "DeltaNet", "dim": 3000, "heads": 1}, (10**6, 1), r"state memory has shape \(1, 3000, 3000\)"),
        ({"type": "Conv", "dim": 1, "kernel": 3, "dilation": 10**6}, (10**6, 1), "window .* 2,000,000 steps back"),
        ({"type": "Delay", "k": 10**7}, (10**6, 1), "delay .* 10,000,000 steps back"),
        ({"type": "Delay", "k": -(10**7)}, (10**6, 1), "delay .* 10,000,000 steps ahead"),
    ],
)
def test_an_own_read_that_cannot_fit_is_named(spec, sizes, cause):
    named = rf'does not fit in memory.* layer "layer" \({spec["type"]}\), whose {cause}'
    with pytest.raises(tnn.TNNError, match=named):
        tnn.Network(one_layer(spec), *sizes, backend="numpy")


def test_a_state_that_fits_only_outside_training_is_named():
    net, feed = network({"type": "DeltaNet", "dim": 100, "heads": 1}, 1, 256), {"x": data(256, 1)}
    model_of(net).runtime.largest_buffer = 1_000_000
    net.propagate(feed)
    with pytest.raises(tnn.TNNError, match=r"does not fit in memory.*state memory has shape \(1, 100, 100\)"):
        net.propagate(feed, train=True)
