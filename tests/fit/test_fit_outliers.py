"""A sequence that is far longer than the others costs about its own frames."""

import numpy as np
import pytest
from compare import assert_close
from fit_tools import GRU, QUIET, last, logged, network

import tnn

NETWORKS = {
    "pooled": network("SoftmaxCE", {"type": "Subsample", "every": 2}, GRU, {"type": "Pool", "mode": "mean"}),
    "backward": network("SoftmaxCE", GRU | {"reverse": True}),
}
RECIPE = QUIET | {
    "batch_size": 16,
    "chunk_size": 10,
    "optimizer": "sgd",
    "lr": 0.1,
    "clip_norm": 0,
    "backend": "native",
}


def data(*lengths):
    rng = np.random.default_rng(0)
    return [{"x": rng.normal(size=(length, 4)), "y": np.full(length, rng.integers(4))} for length in lengths]


def labelled(name, sequences):
    return [own | {"y": int(own["y"][0])} for own in sequences] if name == "pooled" else sequences


@pytest.mark.parametrize("name", NETWORKS)
def test_feeds_are_mostly_frames(name, monkeypatch):
    sizes, base = [], tnn.Network.__mro__[1]
    propagate = base.propagate
    monkeypatch.setattr(
        base, "propagate", lambda net, *own, **more: sizes.append(own[1].size) or propagate(net, *own, **more)
    )
    sequences = labelled(name, data(*[5] * 150, 3001, *[9] * 50))
    net = tnn.fit(NETWORKS[name], sequences, "run", valid=sequences, epochs=1, **RECIPE)
    assert 3001 < max(sizes) <= 2 * 3002 and net.chunk_size == 10
    sizes.clear()
    net.run(sequences)
    assert max(sizes) <= 3 * 3002


@pytest.mark.parametrize("name", NETWORKS)
def test_a_batch_in_fewer_rows_takes_the_same_step(name):
    sequences = labelled(name, data(*[5, 8, 3] * 6, 201))
    trained = tnn.fit(NETWORKS[name], sequences, "run", valid=sequences, max_steps=1, **RECIPE)
    net = tnn.Network(NETWORKS[name], len(sequences), 202, backend="numpy")
    ((feed, flags),) = tnn.batches(net, sequences, whole=True)
    count = len(sequences) if name == "pooled" else np.count_nonzero(flags)
    net.propagate(feed, flags, train=True)
    net.backpropagate({"loss": 1 / count})
    tnn.SGD(net, 0.1).step()
    assert_close(trained.params, net.params)
    assert_close(logged("valid_loss"), [net.propagate(feed, flags)["loss"].sum() / count])


def test_such_a_run_resumes_bit_for_bit():
    config = network("SoftmaxCE", GRU, {"type": "Dropout"}, {"type": "Pool", "mode": "max"})
    sequences = labelled("pooled", data(*[4] * 300, 100))
    for out, steps in [("whole", 12), *(("run", steps) for steps in range(1, 13))]:
        tnn.fit(config, sequences, out, max_steps=steps, resume=out == "run" and steps > 1, **RECIPE)
    assert last() == last("whole")
