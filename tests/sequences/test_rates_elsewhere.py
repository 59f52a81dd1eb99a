"""Copies and files keep a network's rates, and what cannot take several refuses them."""

import copy
import pickle

import numpy as np
import pytest
import torch
from compare import assert_close
from rate_tables import chain, classifier, every, pool, pyramid, recogniser
from tables import exact, in_chunks, randomise

import tnn
from tnn import interop, lm
from tnn._made_up import made_up_feed


def through_a_file(net, path):
    net.save(path)
    twin = tnn.load(path, batch_size=net.batch_size, chunk_size=net.chunk_size, backend="numpy")
    twin.set_state(net.get_state())
    return twin


TWINS = {
    "copy": lambda thing, path: copy.deepcopy(thing),
    "pickle": lambda thing, path: pickle.loads(pickle.dumps(thing)),
    "file": through_a_file,
}


@pytest.mark.parametrize("way", TWINS)
def test_a_twin_goes_on_from_the_state_at_every_rate(way, tmp_path):
    rng, net = np.random.default_rng(0), tnn.Network(pyramid(), 2, 6, backend="numpy")
    randomise(net, rng)
    x = rng.normal(size=(29, 2, 3))
    whole = in_chunks(net, {"x": x})
    net.reset()
    first = net.propagate({"x": x[: 6 + net.lookahead]})
    twin = TWINS[way](net, tmp_path / "model")
    rest = in_chunks(twin, {"x": x[6:]})
    assert_close({key: np.concatenate([first[key], rest[key]]) for key in first}, whole, 0)
    with pytest.raises(tnn.TNNError, match="part of the way through the network's period of 6"):
        TWINS[way](twin, tmp_path / "model").propagate({"x": x[:6]})


@pytest.mark.parametrize("way", ["copy", "pickle"])
def test_a_twin_of_a_stream_goes_on_from_within_a_period(way):
    rng, net = np.random.default_rng(0), exact(pyramid())
    randomise(net, rng)
    x, stream = rng.normal(size=(29, 3)), net.stream()
    first = stream.push({"x": x[:16]})
    twin = TWINS[way](stream, None)
    pieces = first, twin.push({"x": x[16:]}), twin.flush()
    assert_close(
        {key: np.concatenate([piece[key] for piece in pieces]) for key in first}, net.run([{"x": x}])[0], 1e-12
    )


@pytest.mark.parametrize("way", TWINS)
@pytest.mark.parametrize("config", [classifier("mean"), recogniser(blank=2)])
def test_a_twin_gives_the_same_for_each_sequence(config, way, tmp_path):
    net = tnn.Network(config, 2, 7, seed=3, backend="numpy")
    feed = made_up_feed(net, 7, np.random.default_rng(0))
    expected = net.propagate(feed)
    assert_close(TWINS[way](net, tmp_path / "model").propagate(feed), expected, 0)


@pytest.mark.parametrize(
    "layers",
    [{"odd": every("Subsample", 2), "up": every("Upsample", 2)}, {"odd": pool("mean")}],
    ids=["slow", "pooled"],
)
def test_a_language_model_runs_once_for_each_token(layers):
    config = chain(embed={"type": "Embedding", "vocab": 3, "dim": 3}, **layers, ce={"type": "SoftmaxCE"})
    config["inputs"] = {"tokens": "index", "targets": "index"}
    config["connections"][0], config["connections"][-1] = ("<input>.tokens", "embed"), ("ce", "<output>.loss")
    config["connections"] += [("<input>.targets", "ce.label"), (list(layers)[-1], "<output>.logits")]
    with pytest.raises(tnn.ConfigError, match=r'not a language model: layer "odd" .* once for each token'):
        lm.LanguageModel(exact(config), lm.Vocabulary(["<unk>", "<eos>", "a"], "word"))


def test_one_foreign_module_cannot_stand_for_two_rates():
    cell = {"type": "GRU", "dim": 3}
    net, stack = exact(chain(l0=cell, down=every("Subsample", 2), l1=cell)), torch.nn.GRU(3, 3, 2)
    weights = [np.zeros((3, 9)), np.zeros((3, 9)), np.zeros((2, 9))] * 2
    for call in (
        lambda: interop.to_torch(net, into=stack),
        lambda: interop.from_torch(net, stack, ["l0", "l1"]),
        lambda: interop.from_keras(net, weights, ["l0", "l1"]),
    ):
        with pytest.raises(tnn.TNNError, match='"l0" and "l1" run at different rates'):
            call()
    apart, x = torch.nn.ModuleList([torch.nn.GRU(3, 3), torch.nn.GRU(3, 3)]), torch.randn(7, 1, 3)
    interop.to_torch(net, {"0": "l0", "1": "l1"}, into=apart)
    assert_close(net.propagate({"x": x.numpy()})["y"], apart[1](apart[0](x)[0][::2])[0].detach().numpy())
