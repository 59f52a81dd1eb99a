"""A list of launches is made once for each size of feed, and serves calls that differ in all else."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
from compare import assert_close
from tables import LIVE, START, exact, random_feed, table

import tnn
from tnn._engine.program import Pass

LAYERS = {"embed": {"type": "Embedding", "vocab": 5, "dim": 3}, "sum": {"type": "Add"}}
LAYERS |= {"lstm": {"type": "LSTM", "dim": 4}, "best": {"type": "Argmax"}}
CONFIG = table(
    {"x": 3, "ids": "index"},
    LAYERS,
    *[("<input>.ids", "embed"), ("<input>.x", "sum[1]", 3), ("embed", "sum[2]"), ("sum", "lstm"), ("lstm.h", "best")],
    *[("lstm.h", "<output>.y"), ("best", "<output>.best")],
)


def chain(**layers):
    return table({"x": 3}, layers, *pairwise(["<input>.x", *layers, "<output>.y"]))


SLOWER = chain(sub={"type": "Subsample", "every": 2}, gru={"type": "GRU", "dim": 4})
AHEAD = chain(conv={"type": "Conv", "dim": 3, "kernel": 3, "ahead": 1}, gru={"type": "GRU", "dim": 4})


@pytest.fixture
def made(monkeypatch):
    noted, real = [], Pass.prepare
    monkeypatch.setattr(Pass, "prepare", lambda own, *given: noted.append((own, repr(given))) or real(own, *given))
    return noted


@pytest.fixture(params=["numpy", "native", "opencl"])
def backend(request):
    return request.param


def test_a_server_gives_what_numpy_does_for_any_mix_of_calls(backend, made):
    net, plain, rng = tnn.Network(CONFIG, 3, 2, backend=backend), exact(CONFIG, 3, 2), np.random.default_rng(0)
    steps, count, flags, outputs, kept = 1, 1, None, None, []
    for _ in range(600):
        match rng.integers(70):
            case 0:
                steps, flags = rng.integers(1, 3), None
            case 1:
                count, flags = rng.integers(1, 4), None
            case 2:
                flags = rng.choice([0, LIVE, LIVE, LIVE, LIVE | START], (steps, count))
            case 3:
                outputs = [None, ["y"], ["best"]][rng.integers(3)]
            case 4:
                net.params["lstm.bias"] = plain.params["lstm.bias"] = rng.normal(size=16)
            case 5:
                net.reset(rows=[1]), plain.reset(rows=[1])
            case 6:
                net.set_state(net.get_state([0]), [2]), plain.set_state(plain.get_state([0]), [2])
            case 7 if flags is not None:
                flags[0, 0] ^= START  # In place.
            case 8 if kept:
                found, wanted = (each.backpropagate({"y": 1}, wrt_inputs=True) for each in (net, plain))
                assert_close(found | dict(net.grads), wanted | dict(plain.grads), floor=0.1)
        rows, feed = rng.permutation(3)[:count].tolist(), random_feed(net, rng, steps, count)
        found = net.propagate(feed, flags, outputs=outputs, rows=rows)
        kept.append((found, plain.propagate(feed, flags, outputs=outputs, rows=rows)))
    for found, wanted in kept:  # Only now, since a later call must not write over an earlier result.
        assert_close(found, wanted, floor=0.1)
        assert [array.dtype.kind for array in found.values()] == [array.dtype.kind for array in wanted.values()]
    assert len(set(made)) == len(made) < 200


@pytest.mark.parametrize("train", [False, True])
def test_masks_noise_and_statistics_move_on(train, backend, made):
    config = chain(
        drop={"type": "Dropout", "rate": 0.4},
        norm={"type": "BatchNorm"},
        sub={"type": "Subsample", "every": 2},
        gru={"type": "GRU", "dim": 4, "drop_connect": 0.3},
        slow={"type": "Dropout", "rate": 0.4},
    )
    config["layers"]["pick"] = {"type": "Sample"}
    config["connections"] += [("slow", "pick"), ("pick", "<output>.picked")]
    net, plain, rng = tnn.Network(config, 3, 4, backend=backend), exact(config, 3, 4), np.random.default_rng(0)
    optimizers = [tnn.SGD(each, 0.1) for each in (net, plain)]
    for step in range(9):
        x, results = rng.normal(size=(4, 3, 3)), []
        for each, optimizer, given in zip((net, plain), optimizers, (x, x.tolist()), strict=True):
            each.first_row = step // 4
            results.append(each.propagate({"x": given}, train=train) | dict(each.statistics))
            if train:
                each.backpropagate({"y": 1}, accumulate=step % 3 == 1)
                optimizer.step()
        assert_close(results[0] | dict(net.params), results[1] | dict(plain.params), floor=0.1)
    assert len(made) == 2 * (1 + train)
    assert (net.train_steps, net.noise_counter) == (plain.train_steps, plain.noise_counter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.array([[5]])}, "holds 5 at step 0"),
        ({"ids": np.array([[0.5]])}, "holds 0.5 at step 0"),
        ({"x": np.zeros((1, 1, 1))}, "has shape"),
        ({"x": np.zeros((1, 1, 3), complex)}, "complex128 values"),
        ({"z": np.zeros((1, 1, 3))}, "no input"),
    ],
)
def test_a_bad_feed_is_refused_and_changes_nothing(change, message):
    net, twin = exact(CONFIG), exact(CONFIG)
    feed = random_feed(net, np.random.default_rng(0), 1, 1)
    for _ in range(6):
        net.propagate(feed), twin.propagate(feed)
    with pytest.raises(tnn.TNNError, match=message):
        net.propagate(feed | change)
    assert_close(*(each.backpropagate({"y": 1}, wrt_inputs=True) for each in (net, twin)), 0)
    assert_close(net.propagate(feed), twin.propagate(feed), 0)


@pytest.mark.parametrize(("config", "steps"), [(CONFIG, 1), (SLOWER, 2), (AHEAD, 1)])
def test_a_streams_pushes_share_their_lists(config, steps, backend, made):
    net = tnn.Network(config, 1, 8, backend=backend)
    feed, stream = random_feed(net, np.random.default_rng(0), 40), net.stream()
    pieces = [stream.push({key: x[at : at + steps] for key, x in feed.items()}) for at in range(0, 40, steps)]
    pieces.append(stream.flush())
    assert_close(
        {key: np.concatenate([own[key] for own in pieces]) for key in net.outputs}, exact(config).run([feed])[0]
    )
    assert len(made) < 6


@pytest.mark.parametrize("config", [CONFIG, SLOWER, AHEAD])
@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))])
def test_a_copy_of_a_stream_goes_on_by_itself(config, fork):
    net = exact(config)
    stream, feed = net.stream(), random_feed(net, np.random.default_rng(0), 1)
    for _ in range(7):
        stream.push(feed)
    twin = fork(stream)
    assert_close(*({n: each.push(feed)["y"] for n in range(5)} for each in (stream, twin)), 0)
