"""Copies and pickles of networks, optimisers and streams go on as the originals do, and apart from them."""

import copy
import pickle

import numpy as np
import pytest
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import exact, one_layer, random_feed, running_sum, table

import tnn
from tnn import lm

LAYERS = {
    "embed": {"type": "Embedding", "vocab": 5, "dim": 3},
    "cell": {"type": "GRU", "dim": 4, "dropout": 0.3},
    "norm": {"type": "BatchNorm"},
}
CONFIG = table(
    {"ids": "index"}, LAYERS, ("<input>", "embed"), ("embed", "cell"), ("cell", "norm"), ("norm", "<output>.y")
)
WAYS = pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))], ids=["copy", "pickle"]
)


def train(net, optimizer, seed):
    rng = np.random.default_rng(seed)
    outputs = net.propagate(random_feed(net, rng, 3, net.batch_size), train=True)
    net.backpropagate({"y": rng.normal(size=outputs["y"].shape)}, accumulate=True)
    optimizer.step()
    return {"y": outputs["y"], "params": dict(net.params), "statistics": dict(net.statistics), "state": net.get_state()}


@WAYS
@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
@pytest.mark.parametrize(
    "make", [lambda net: tnn.Adam(net, 0.1, betas=(0.5, 0.6)), lambda net: tnn.SGD(net, 0.1)], ids=["Adam", "SGD"]
)
def test_a_twin_trains_on_as_the_original_does(twin_of, backend, make):
    net = tnn.Network(CONFIG, 2, 3, seed=4, backend=backend)
    net.resize(3)
    net.first_row, net.optimizer = 5, make(net)
    train(net, net.optimizer, 0)
    twin = twin_of(net)
    assert (type(twin), repr(twin), twin.optimizer.steps) == (tnn.Network, repr(net), 1)
    assert twin.optimizer.grad_norm == net.optimizer.grad_norm > 0
    with pytest.raises(tnn.TNNError, match="Call propagate first"):
        twin.backpropagate({"y": 1})
    ahead = [train(twin, twin.optimizer, seed) for seed in (1, 2)]
    for seed, found in zip((1, 2), ahead, strict=True):
        assert_close(found, train(net, net.optimizer, seed), 0)
    assert twin.optimizer.grad_norm == net.optimizer.grad_norm


@WAYS
def test_a_twin_of_the_parameters_is_a_dict_that_stays_as_it_was(twin_of):
    net = exact(CONFIG)
    before, twin = dict(net.params), twin_of(net.params)
    net.params["norm.bias"] = 7
    assert type(twin) is dict
    assert_close(twin, before, 0)


@WAYS
def test_a_twin_of_a_stream_holds_what_was_pushed(twin_of):
    stream = exact(running_sum(-1)).stream()
    for _ in range(2000):
        stream.push({"x": [[1]]})
    twin = twin_of(stream)
    stream.push({"x": [[5]]})
    assert (twin.flush()["y"][0].item(), stream.flush()["y"][0].item()) == (2000, 2005)


@WAYS
def test_a_twin_of_a_language_model_keeps_its_vocabulary(twin_of, tmp_path):
    vocabulary = lm.Vocabulary(["<unk>", "<eos>", "a"], "word")
    model = lm.LanguageModel(exact(tnn.load_config("lstm_lm", vocab=3, hidden=2)), vocabulary)
    twin_of(model).network.save(tmp_path / "twin.safetensors")
    assert lm.load(tmp_path / "twin.safetensors").score(["a a"]) == model.score(["a a"])


def test_a_copy_keeps_its_layer_types_and_a_pickle_needs_them_as_they_were():
    tnn.layer("Mine")(lambda step, x: x * step.vector("gain", 1, 2))
    net = exact(one_layer({"type": "Mine"}))
    pickled = pickle.dumps(net)
    tnn.layer("Mine")(lambda step, x: x)
    assert copy.deepcopy(net).propagate({"x": [[[3]]]})["y"] == 6
    with pytest.raises(tnn.TNNError, match=r"layer\.gain.*Register each layer type"):
        pickle.loads(pickled)
