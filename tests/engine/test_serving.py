"""Carried state row by row, and resizing."""

import numpy as np
import pytest
from compare import assert_close
from tables import END, LIVE, exact, in_chunks, random_feed, table

import tnn

# State in a loop, in a delayed float and in a delayed index.
CONFIG = table(
    {"x": 3, "ids": "index"},
    {"embed": {"type": "Embedding", "vocab": 5, "dim": 3}, "sum": {"type": "Add"}, "lstm": {"type": "LSTM", "dim": 4}},
    *[("<input>.ids", "embed", 2), ("<input>.x", "sum[1]", 3), ("embed", "sum[2]"), ("sum", "lstm")],
    ("lstm", "<output>.y"),
)


@pytest.fixture(params=["numpy", "native", "opencl"])
def net(request):
    return tnn.Network(CONFIG, 3, 4, backend=request.param)


@pytest.fixture
def data():
    """Three streams of eight steps, and their outputs when nothing interrupts them."""
    whole = exact(CONFIG, 3, 8)
    feed = random_feed(whole, np.random.default_rng(0), 8, 3)
    return feed, whole.propagate(feed)["y"]


def part(feed, start, stop, rows=slice(None)):
    return {key: array[start:stop, rows] for key, array in feed.items()}


def test_idle_rows_stay_untouched(net, data):
    feed, y = data
    for start, stop, rows in (0, 4, [2, 0]), (0, 2, [1]), (4, 5, [0, 2]), (2, 5, [1]), (5, 8, [1, 2, 0]):
        assert_close(net.propagate(part(feed, start, stop, rows), rows=rows)["y"], y[start:stop, rows])


def test_a_stream_can_be_parked_moved_and_forked(net, data):
    feed, y = data
    net.propagate(part(feed, 0, 4))
    parked = net.get_state(rows=[0])
    net.reset(rows=[0])
    assert_close(net.propagate(part(feed, 0, 4, [1]), rows=[0])["y"], y[:4, [1]])
    net.set_state(parked, rows=[1])
    net.set_state(net.get_state(rows=[2]), rows=[0])
    assert_close(net.propagate(part(feed, 4, 8, [2, 0, 2]))["y"], y[4:, [2, 0, 2]])


def test_reset_forgets_only_the_chosen_rows(net, data):
    feed, y = data
    net.propagate(part(feed, 0, 4))
    net.reset(rows=[1])
    assert_close(net.propagate(part(feed, 4, 8, [0, 2]), rows=[0, 2])["y"], y[4:, [0, 2]])
    assert_close(net.propagate(part(feed, 0, 4, [1]), rows=[1])["y"], y[:4, [1]])
    net.reset()
    assert_close(net.propagate(part(feed, 0, 4))["y"], y[:4])


def test_state_moves_to_another_backend_schedule_and_chunk_size(net, data):
    feed, y = data
    net.propagate(part(feed, 0, 2), train=True)
    other = exact(CONFIG, 3, 1, schedule="dfs")
    other.set_state(net.get_state())
    assert_close(in_chunks(other, part(feed, 2, 8))["y"], y[2:])


def test_state_remembers_that_a_sequence_ended(data):
    feed, y = data
    first, second = exact(CONFIG, 3), exact(CONFIG, 3)
    first.propagate(part(feed, 0, 1), np.full((1, 3), LIVE | END))
    second.set_state(first.get_state())
    assert_close(second.propagate(feed)["y"], y, 1e-12)


def test_resize_keeps_the_state_of_the_rows_that_remain(net, data):
    feed, y = data
    net.propagate(part(feed, 0, 3))
    net.resize(2, 1)
    assert_close(net.propagate(part(feed, 3, 4, [0, 1]))["y"], y[3:4, :2])
    net.resize(3, 4)
    feed = {key: np.concatenate([array[4:, :2], array[:4, 2:]], 1) for key, array in feed.items()}
    assert_close(net.propagate(feed)["y"], np.concatenate([y[4:, :2], y[:4, 2:]], 1))


def test_resize_keeps_parameters_and_optimiser_state(net, data):
    steady = exact(CONFIG, 3, 4)
    for model in steady, net:
        optimizer = tnn.Adam(model, lr=0.01)
        for start in 0, 4:
            model.propagate(part(data[0], start, start + 4), train=True)
            model.backpropagate({"y": 1})
            optimizer.step()
            net.resize(chunk_size=6 if model is net else 4)
    assert_close(net.params, steady.params)


def test_bad_rows_and_states_are_refused_before_anything_changes(data):
    net = exact(CONFIG, 3, 4)
    net.propagate(part(data[0], 0, 4))
    state = net.get_state()
    zeros = {key: 0 * array for key, array in state.items()}
    for call in [
        lambda: net.reset(rows=[0, 3]),
        lambda: net.get_state(rows=[0.5]),
        lambda: net.propagate(part(data[0], 0, 4, [0, 0]), rows=[1, 1]),
        lambda: net.set_state(zeros, rows=[0]),
        lambda: net.set_state(dict(list(zeros.items())[:-1])),
        lambda: net.set_state(zeros | {"stranger": np.zeros((1, 3, 1))}),
        lambda: net.resize(batch_size=0),
        lambda: net.resize(chunk_size=10**12),
    ]:
        with pytest.raises(tnn.TNNError):
            call()
        assert_close(net.get_state(), state, 0)
    assert_close(net.propagate(part(data[0], 4, 8))["y"], data[1][4:], 1e-12)
