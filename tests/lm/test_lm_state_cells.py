"""The language models on cells with a state of their own, and the leaks that such layers make possible."""

import numpy as np
import pytest
from compare import assert_close
from lm_tools import SMALL, table, untrained
from tables import exact, random_feed, randomise

import tnn
from tnn import lm

SHIPPED = pytest.mark.parametrize("name", ["mamba_lm", "mlstm_lm", "deltanet_lm"])


@SHIPPED
def test_it_learns_and_its_score_does_not_depend_on_the_chunk(name):
    options = SMALL | {"vars": {"hidden": 8, "layers": 1, "dropout": 0.1, "tied": True}}
    model = lm.train(name, "train.txt", "run", unit="word", max_steps=40, lr=0.02, **options)
    losses = [model.evaluate("valid.txt", chunk_size=steps).loss for steps in (3, 50)]
    assert losses[0] < 0.75 * np.log(len(model.vocabulary))
    assert_close(losses[0], losses[1], 1e-5)


@SHIPPED
def test_a_token_changes_the_logits_from_its_own_step_on(name):
    rng = np.random.default_rng(0)
    randomise(net := exact(tnn.load_config(name, vocab=5, hidden=4), 2, 14), rng)
    tokens = np.repeat(rng.integers(5, size=(14, 1)), 2, axis=1)
    tokens[3, 1] = (tokens[3, 0] + 1) % 5
    logits = net.propagate({"tokens": tokens, "targets": tokens})["logits"]
    # Two convolutions reach only six steps on, so the last steps hear of it through the cells' state.
    assert list(np.abs(logits[:, 0] - logits[:, 1]).max(axis=1) > 1e-12) == [False] * 3 + [True] * 11


def test_mamba_lm_is_mambapys_model_between_an_embedding_and_an_output_layer():
    rng = np.random.default_rng(0)
    randomise(net := exact(tnn.load_config("mamba_lm", vocab=7, hidden=6), 2, 5), rng)
    p, feed = dict(net.params), random_feed(net, rng, 5, 2)
    block = {
        "inputs": {"x": 6},
        "layers": {"mamba": {"type": "Mamba"}},
        "connections": [("<input>.x", "mamba"), ("mamba", "<output>.y")],
    }

    def norm(x, weight):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5) * weight

    x = p["embed.weight"][feed["tokens"]]
    for level in "block1", "block2":
        mamba = exact(block, 2, 5)
        for key in mamba.params:
            mamba.params[key] = p[f"{level}.{key}"]
        x = x + mamba.propagate({"x": norm(x, p[f"{level}.norm.weight"])})["y"]
    assert_close(net.propagate(feed)["logits"], norm(x, p["norm.weight"]) @ p["out.weight"].T + p["out.bias"], 1e-9)


CONV = {"type": "Conv", "dim": 6, "kernel": 3}
CAUSAL = [
    CONV,
    {"type": "Mamba"},
    {"type": "mLSTM", "dim": 6, "heads": 2},
    {"type": "DeltaNet", "dim": 6, "heads": 2},
    {"type": "MinGRU", "dim": 6},
    {"type": "Attention", "dim": 6, "heads": 2, "window": 3},
]


@pytest.mark.parametrize("batching", ["stream", "sentences"])
@pytest.mark.parametrize("cell", CAUSAL, ids=lambda cell: cell["type"])
def test_a_layer_is_accepted_until_it_is_reversed(words, cell, batching):
    assert np.isfinite(untrained(words, table(len(words), {"cell": cell}), batching).evaluate("valid.txt").loss)
    with pytest.raises(tnn.ConfigError, match=r"(?s)can see later tokens.*cell\.x"):
        untrained(words, table(len(words), {"cell": cell | {"reverse": True}}), batching)


@pytest.mark.parametrize("options", [{"ahead": 1}, {"ahead": 2, "groups": 6}, {"ahead": 1, "dilation": 2}])
def test_a_convolution_that_looks_ahead_is_refused(words, options):
    with pytest.raises(tnn.ConfigError, match=r"(?s)can see later tokens.*cell\.x"):
        untrained(words, table(len(words), {"cell": CONV | options}))


@pytest.mark.parametrize(("layer", "change"), [("conv", {"ahead": 1}), ("cell", {"reverse": True})])
def test_a_leak_deep_in_a_block_is_refused_before_training(layer, change, words):
    config = tnn.load_config("deltanet_lm", vocab=len(words), hidden=4)
    config["layers"]["block2"]["layers"]["mix"]["layers"][layer] |= change
    with pytest.raises(tnn.ConfigError, match=rf"(?s)can see later tokens.*block2\.mix\.{layer}\.x"):
        lm.train(config, "train.txt", "run", unit="word", max_steps=1, **SMALL | {"vars": {}})


def test_a_delay_makes_up_for_a_look_ahead_of_its_own_length(words):
    def delayed(steps):
        layers = {"cell": CONV | {"ahead": 1, "dilation": 2}}
        return untrained(words, table(len(words), layers, [("embed", "cell", steps), ("cell", "out")]))

    assert np.isfinite(delayed(2).evaluate("valid.txt").loss)
    with pytest.raises(tnn.ConfigError, match="can see later tokens"):
        delayed(1)


@pytest.mark.parametrize("cell", CAUSAL[1:5], ids=lambda cell: cell["type"])
def test_no_delay_makes_up_for_a_reversed_state(words, cell):
    config = table(len(words), {"cell": cell | {"reverse": True}}, [("embed", "cell", 20), ("cell", "out")])
    with pytest.raises(tnn.ConfigError, match="can see later tokens"):
        untrained(words, config)
