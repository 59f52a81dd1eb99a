"""`step.noise`: its distribution, and which numbers each kind of call draws."""

import copy
import math
import pickle

import numpy as np
import pytest
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import exact, in_chunks, one_layer

import tnn


@pytest.fixture(autouse=True)
def noisy_type(forget_own_types):  # noqa: F811
    @tnn.layer("Noisy")
    def noisy(step, x, *, kind: str = "normal", ahead: int = 0, sums: bool = False):
        y = step.delay(x, -ahead) + step.noise("a", x.width, kind)
        if sums:
            y += step.state("sum", x.width)
            step.update("sum", y)
        return y


def noisy(width=3, **options):
    return one_layer({"type": "Noisy", **options}, width)


def zeros(*shape):
    return {"x": np.zeros((*shape, 3))}


def streamed(stream, feed, cuts):
    pieces = [stream.push({"x": piece})["y"] for piece in np.split(feed["x"], cuts)]
    return np.concatenate([*pieces, stream.flush()["y"]])


def all_differ(*arrays):
    """No step's numbers come up again, even shifted."""
    steps = np.concatenate([np.reshape(array, (-1, 3)) for array in arrays])
    return len(np.unique(steps, axis=0)) == len(steps)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("kind", ["normal", "uniform"])
def test_the_numbers_have_their_distribution_and_are_uncorrelated(kind, train):
    net = exact(noisy(37, kind=kind), 40, 50)
    draws = []
    for _ in range(2):
        draws.append(net.propagate({"x": np.zeros((50, 40, 37))}, train=train)["y"])
        net.stream()  # The second draw is from another series.
    y = np.stack(draws)
    shares = 0.5 + 0.5 * np.vectorize(math.erf)(y / math.sqrt(2)) if kind == "normal" else y
    assert 0 < shares.min() < 1e-4 and 1 - 1e-4 < shares.max() < 1
    distance = np.abs(np.sort(shares, None) - (np.arange(y.size) + 0.5) / y.size).max()
    assert distance < 1.95 / math.sqrt(y.size)  # Kolmogorov and Smirnov's bound for one chance in 1,000.
    for axis, length in enumerate(y.shape):
        a, b = (np.take(y, np.arange(length - 1) + shift, axis).ravel() for shift in (0, 1))
        for power in 1, 2:
            assert abs(np.corrcoef(a**power, b**power)[0, 1]) < 4 / math.sqrt(a.size)


def test_runtimes_and_schedules_draw_the_same():
    tnn.layer("Both")(lambda step, x: tnn.ops.concat(x + step.noise("a", 37), step.noise("b", (3, 7), "uniform")[1]))
    config, feed, results = one_layer({"type": "Both"}), {"x": np.zeros((9, 5, 1))}, []
    for options in {"dtype": "float64"}, {"schedule": "dfs"}, {"backend": "native"}:
        net = tnn.Network(config, 5, 9, seed=3, **{"backend": "numpy"} | options)
        net.first_row, net.noise_counter = 7, 2**32 - 4
        outputs = [net.propagate(feed)["y"], streamed(net.stream(), feed, []), net.propagate(feed)["y"]]
        results.append(np.stack([*outputs, net.propagate(feed, train=True)["y"]]))
    for result in results[1:]:
        assert_close(result, results[0], 1e-5)


def calls(net):
    stream, other = net.stream(), net.stream()
    return [
        net.propagate(zeros(4, 2))["y"],
        stream.push(zeros(9, 2))["y"],
        *(out["y"] for out in net.run([zeros(9), zeros(3), zeros(5)])),
        other.push(zeros(9, 2))["y"],
        net.propagate(zeros(4, 2))["y"],
        net.propagate(zeros(4, 2))["y"],
        *(out["y"] for out in net.run([zeros(9)])),
        streamed(stream, zeros(5, 2), [2]),
        streamed(stream, zeros(5, 2), [2]),
    ]


def test_every_call_draws_afresh_and_the_seed_repeats_them_all():
    net = exact(noisy(), 2, 4)
    first = calls(net)
    assert all_differ(*first, *calls(exact(noisy(), 2, 4, seed=1)), net.propagate(zeros(4, 2), train=True)["y"])
    net.noise_counter = 0
    for again in calls(net), calls(exact(noisy(), 2, 7)):
        assert_close(dict(enumerate(again)), dict(enumerate(first)), 0)


def test_training_and_inference_leave_each_others_draws_alone():
    mixed, trained, served = (exact(noisy(), 2, 4) for _ in range(3))
    for _ in range(2):
        assert_close(mixed.propagate(zeros(4, 2), train=True), trained.propagate(zeros(4, 2), train=True), 0)
        assert_close(calls(mixed)[0], calls(served)[0], 0)


@pytest.mark.parametrize("start", [0, 2**32 - 5])
def test_chunks_and_pushes_can_be_cut_anywhere(start):
    def network(chunk):
        net = exact(noisy(ahead=2, sums=True), 2, chunk)
        net.noise_counter = start
        return net

    feed = {"x": np.random.default_rng(0).normal(size=(13, 2, 3))}
    expected = network(13).propagate(feed)["y"]
    for chunk in 1, 4, 20:
        assert_close(in_chunks(network(chunk), feed)["y"], expected, 1e-12)
        for cuts in [], range(1, 13), [3, 3, 4, 11]:
            assert_close(streamed(network(chunk).stream(), feed, list(cuts)), expected, 1e-12)


@pytest.mark.parametrize("reverse", [False, True])
def test_run_does_not_depend_on_the_chunk_size(reverse):
    sequences = [zeros(length) for length in (5, 2, 7, 4, 3, 6)]
    nets = [exact(noisy(sums=True, reverse=reverse), 2, chunk) for chunk in (1, 8, 9, 50)]
    first, *others = (np.concatenate([out["y"] for out in net.run(sequences)]) for net in nets)
    for other in others:
        assert_close(other, first, 1e-12)


def test_other_calls_do_not_disturb_a_stream():
    net = exact(noisy(ahead=1), 2, 4)
    expected, stream, pieces = streamed(copy.deepcopy(net).stream(), zeros(6, 2), []), net.stream(), []
    for _ in range(6):
        pieces.append(stream.push(zeros(1, 2))["y"])
        net.propagate(zeros(3, 2))
        net.run([zeros(2)])
        stream = pickle.loads(pickle.dumps(stream)) if len(pieces) == 4 else stream
    assert_close(np.concatenate([*pieces, stream.flush()["y"]]), expected, 0)


def test_copies_and_files_go_on_with_the_same_noise(tmp_path):
    net = exact(noisy(), 2, 4)
    calls(net)
    net.save(tmp_path / "model")
    twins = copy.deepcopy(net), pickle.loads(pickle.dumps(net)), tnn.load(tmp_path / "model")
    expected = dict(enumerate(calls(net)))
    for twin in twins:
        assert_close(dict(enumerate(calls(twin))), expected, 0)


def test_a_share_of_the_rows_draws_by_global_row():
    whole, share = exact(noisy(), 5, 4), exact(noisy(), 2, 4)
    share.first_row = 3
    for call in (
        lambda net, rows: net.propagate(zeros(4, rows))["y"],
        lambda net, rows: net.propagate(zeros(4, rows), train=True)["y"],
        lambda net, rows: streamed(net.stream(), zeros(6, rows), [1]),
        lambda net, rows: np.stack([out["y"] for out in net.run([zeros(6)] * rows)], axis=1),
    ):
        assert_close(call(share, 2), call(whole, 5)[:, 3:], 0)
    assert_close(share.propagate(zeros(4, 1), rows=[1])["y"], whole.propagate(zeros(4, 5))["y"][:, 4:], 0)


def test_a_chunk_that_runs_again_for_its_gradient_draws_the_same():
    tnn.layer("Scaled")(lambda step, x: x * step.noise("a", 3))
    net = exact(one_layer({"type": "Scaled"}, 3), 2, 4)
    net.run([zeros(2)])
    y = net.propagate({"x": np.ones((4, 2, 3))})["y"]
    assert_close(net.backpropagate({"y": 1}, wrt_inputs=True)["x"], y, 0)


def test_the_counter_stands_still_without_noise_and_takes_only_counts():
    net = exact(one_layer({"type": "Dropout", "rate": 0.5}, 3), 2, 4)
    calls(net)
    assert net.noise_counter == 0
    for wrong in -1, 0.5, 2**63:
        with pytest.raises(tnn.TNNError, match="noise_counter is"):
            net.noise_counter = wrong
