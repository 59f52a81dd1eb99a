"""Saving and loading: what comes back, and that version 1 files keep opening."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from compare import assert_close
from safetensors import safe_open

import tnn
from tnn._model_file import Extras, read, save
from tnn.layers._registry import TYPES

VERSION_1 = Path(__file__).parents[1] / "data" / "model_v1.safetensors"
CONFIG = {
    "inputs": {"tokens": "index", "targets": "index"},
    "layers": {
        "embed": {"type": "Embedding", "vocab": 6, "dim": 4},
        "norm": {"type": "BatchNorm"},
        "lstm": {"type": "LSTM", "dim": 4},
        "drop": {"type": "Dropout", "rate": 0.25},
        "gru/é": {"type": "GRU", "dim": 4},
        "out": {"type": "Affine", "dim": 6, "params": {"weight": "embed.weight"}},
        "ce": {"type": "SoftmaxCE"},
    },
    "connections": [
        ("<input>.tokens", "embed"),
        ("embed", "norm"),
        ("norm", "lstm"),
        ("lstm", "drop"),
        ("drop", "gru/é"),
        ("gru/é.state", "gru/é.h_prev", 2),
        ("gru/é", "out"),
        ("out", "ce.logits"),
        ("<input>.targets", "ce.label"),
        ("ce", "<output>.loss"),
        ("out", "<output>.logits"),
    ],
}
TOKENS = np.array([[0, 1, 2], [3, 5, 4], [2, 2, 1], [4, 0, 3]])
FEED = {"tokens": TOKENS[:-1], "targets": TOKENS[1:]}


def train(net, optimizer, steps):
    for _ in range(steps):
        loss = net.propagate(FEED, train=True)["loss"]
        net.backpropagate({"loss": 1 / 3})
        optimizer.step()
    return loss


def trained(**options):
    net = tnn.Network(CONFIG, batch_size=3, chunk_size=3, seed=5, **{"backend": "numpy"} | options)
    optimizer = tnn.Adam(net, 0.05)
    train(net, optimizer, 4)
    return net, optimizer


@pytest.mark.parametrize(("backend", "dtype"), [("numpy", "float32"), ("numpy", "float64"), ("native", "float32")])
def test_training_goes_on_bit_for_bit(backend, dtype, tmp_path):
    net, optimizer = trained(backend=backend, dtype=dtype)
    net.save(tmp_path / "model", optimizer)
    loaded = tnn.load(tmp_path / "model", backend=backend)
    resumed = tnn.Adam(loaded, 0.05)
    resumed.load(tmp_path / "model")
    assert_close(train(loaded, resumed, 3), train(net, optimizer, 3), 0)
    assert_close(loaded.params, net.params, 0)
    assert_close(loaded.statistics, net.statistics, 0)


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ({}, {"chunk_size": 8}),
        ({}, {"schedule": "dfs"}),
        ({}, {"dtype": "float64"}),
        ({"dtype": "float64", "schedule": "dfs"}, {"backend": "native"}),
    ],
)
def test_carried_state_survives_other_settings(saved, options, tmp_path):
    net, _ = trained(**saved)
    net.save(tmp_path / "model")
    loaded = tnn.load(tmp_path / "model", **{"backend": "numpy"} | options)
    assert_close(loaded.propagate(FEED), net.propagate(FEED), 1e-5)


def test_another_batch_size_starts_afresh(tmp_path):
    net, _ = trained()
    net.save(tmp_path / "model")
    net.reset()
    outputs = tnn.load(tmp_path / "model", batch_size=1, backend="numpy").propagate(
        {key: array[:, :1] for key, array in FEED.items()}
    )
    assert_close(outputs["logits"], net.propagate(FEED)["logits"][:, :1], 1e-5)


def test_a_network_that_never_ran_with_numbered_ports_and_a_lookahead(tmp_path):
    layers, connections = {"rnn": {"type": "RNN", "dim": 3, "reverse": True}}, [("<input>[1]", "rnn")]
    config = {"inputs": [2], "layers": layers, "connections": [*connections, ("rnn", "<output>[1]")]}
    net = tnn.Network(config, chunk_size=2, lookahead=3, seed=9, backend="numpy")
    net.save(tmp_path / "model")
    loaded = tnn.load(tmp_path / "model", backend="numpy")
    assert (loaded.lookahead, loaded.seed, loaded.chunk_size) == (3, 9, 2)
    assert_close(loaded.propagate({1: np.ones((5, 1, 2))}), net.propagate({1: np.ones((5, 1, 2))}), 0)


def test_loading_and_saving_again_gives_the_same_bytes(tmp_path):
    extras = Extras({"vocabulary": {"tokens": ["\n", "é", "\ud800"]}, "best": np.inf}, {"order": np.arange(3)})
    save(trained()[0], tmp_path / "first", extras=extras)
    tnn.load(tmp_path / "first", backend="numpy").save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert read(tmp_path / "second").extras.metadata == extras.metadata


def test_a_layer_type_of_the_user_must_be_registered_as_it_was(tmp_path):
    def register(parameter):
        tnn.layer("SavedGain")(lambda step, x: x * step.vector(parameter, x.width, 2.0))

    register("gain")
    connections = [("<input>.x", "mine"), ("mine", "<output>.y")]
    config = {"inputs": {"x": 2}, "layers": {"mine": {"type": "SavedGain"}}, "connections": connections}
    tnn.Network(config, backend="numpy").save(tmp_path / "model")
    assert tnn.load(tmp_path / "model", backend="numpy").params["mine.gain"].tolist() == [2, 2]
    register("scale")
    with pytest.raises(tnn.TNNError, match=r'"mine.gain" is not used.*as it was'):
        tnn.load(tmp_path / "model", backend="numpy")
    del TYPES["SavedGain"]
    with pytest.raises(tnn.TNNError, match=r'(?s)"SavedGain".*register'):
        tnn.load(tmp_path / "model", backend="numpy")


def test_version_1_opens_with_the_values_it_had():
    """The file is `trained()` with a vocabulary, as the first release wrote it. Never rewrite it or these numbers."""
    net = tnn.load(VERSION_1, backend="numpy")
    assert (net.batch_size, net.chunk_size, net.seed, net.train_steps) == (3, 3, 5, 12)
    assert_close(net.propagate(FEED)["loss"][:, 0, 0], [1.21382, 1.71327, 1.40781], 2e-5)

    # The second step's loss depends on the moments, the step count, the rate and the masks.
    net = tnn.load(VERSION_1, backend="numpy")
    optimizer = tnn.Adam(net)
    optimizer.load(VERSION_1)
    assert (optimizer.lr, optimizer.steps) == (0.05, 4)
    assert_close(train(net, optimizer, 2)[:, 0, 0], [1.14866, 1.6385, 1.42353], 2e-5)
    assert_close(net.statistics["norm.running_var"], [0.705114, 0.596553, 0.643255, 0.749442], 2e-5)

    model = tnn.lm.load(VERSION_1, backend="numpy")
    assert model.vocabulary.tokens == ("<unk>", "<eos>", "the", "cat", "sat", "café")
    assert model.score(["the cat sat"])[0].log_probability == pytest.approx(-7.21086, rel=2e-5)


def test_the_checksum_is_as_documented():
    with safe_open(VERSION_1, "numpy") as file:
        text, names = file.metadata()["tnn"], file.keys()
        data = text.encode() + b"\0"
        for name in sorted(set(names) - {"checksum"}):
            tensor = file.get_tensor(name)
            shape = ",".join(str(size) for size in tensor.shape)
            data += "\0".join([name, str(tensor.dtype), shape, ""]).encode() + tensor.tobytes()
        assert file.get_tensor("checksum").tobytes() == hashlib.sha256(data).digest()
    assert json.loads(text)["version"] == 1
