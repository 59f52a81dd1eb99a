"""The shipped configs compute what their comments say, and wired cells cost no more than built-in ones."""

import hashlib
import json

import numpy as np
import pytest
from compare import assert_close
from reference import case_for, check_case
from tables import exact, random_feed, randomise, table

import tnn

NAMES = ["wired_lstm", "wired_gru", "peephole_lstm", "slstm", "two_delays", "bidirectional_tagger", "tdnn_lstm"]
BUILT_IN = {
    "wired_lstm": {"type": "LSTM"},
    "wired_gru": {"type": "GRU"},
    "peephole_lstm": {"type": "LSTM", "peephole": True},
}
SMALL = {"vocab": 7, "hidden": 19, "layers": 1}


def with_built_in_cell(config, spec):
    cell = table({"x": 19}, {"cell": spec | {"dim": 19}}, ("<input>.x", "cell"), ("cell", "<output>.h"))
    return {**config, "layers": {**config["layers"], "cell1": cell | {"type": "Graph"}}}


def as_built_in(wired, gates):
    """A wired cell's parameters or gradients under the built-in cell's names."""
    arrays = {name: wired[name] for name in wired if not name.startswith("cell1.")}
    parts = {"weight_ih": "x_{}.weight", "weight_hh": "h_{}.weight"}
    parts |= {"bias_ih": "x_{}.bias", "bias_hh": "h_{}.bias"} if gates == "rzn" else {"bias": "x_{}.bias"}
    for name, pattern in parts.items():
        arrays[f"cell1.cell.{name}"] = np.concatenate([wired["cell1." + pattern.format(gate)] for gate in gates])
    if "cell1.c_i.weight" in wired:
        arrays |= {f"cell1.cell.peephole_{gate}": wired[f"cell1.c_{gate}.weight"] for gate in "ifo"}
    return arrays


def training_launches(net, feed):
    before = net.launches
    outputs = net.propagate(feed, train=True)
    net.backpropagate({"loss": 1})
    return outputs, net.launches - before


@pytest.mark.parametrize("name", NAMES)
def test_a_config_loads_with_no_variables_and_matches_the_reference(name):
    assert "loss" in tnn.Network(tnn.load_config(name), backend="numpy").outputs
    config = tnn.load_config(name, vocab=7, hidden=5, layers=2, features=3)
    case = case_for(config, batch_size=2, chunk_size=5, calls=2)
    check_case(exact(config, 2, 5), case, 1e-9)


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "numpy") for name in BUILT_IN), ("wired_lstm", "native"), ("wired_gru", "native")]
)
def test_a_wired_cell_equals_the_built_in_one_and_takes_no_more_launches(name, backend):
    rng, gates = np.random.default_rng(0), "rzn" if name == "wired_gru" else "ifgo"
    config = tnn.load_config(name, **SMALL)
    wired = tnn.Network(config, 3, 6, backend=backend)
    built_in = tnn.Network(with_built_in_cell(config, BUILT_IN[name]), 3, 6, backend=backend)
    randomise(wired, rng)
    for key, value in as_built_in(wired.params, gates).items():
        built_in.params[key] = value
    for _ in range(2):
        feed = random_feed(wired, rng, 6, 3)
        (outputs, launches), (expected, allowed) = training_launches(wired, feed), training_launches(built_in, feed)
        assert_close(outputs, expected)
        assert_close(as_built_in(wired.grads, gates), built_in.grads)
        assert 0 < launches <= allowed


def test_fused_launches_on_kernels_do_not_grow_with_the_chunk():
    def launches(steps, **options):
        net = tnn.Network(tnn.load_config("wired_lstm", **SMALL), 3, steps, **options)
        return training_launches(net, random_feed(net, np.random.default_rng(0), steps, 3))[1]

    assert launches(6, backend="native") == launches(60, backend="native")
    assert launches(6, backend="numpy", schedule="dfs") < launches(12, backend="numpy", schedule="dfs")


def test_the_slstms_stabiliser_cancels_and_keeps_it_finite():
    rng = np.random.default_rng(0)
    randomise(net := exact(tnn.load_config("slstm", **SMALL)), rng)
    p, feed = dict(net.params), random_feed(net, rng, 8, 1)
    h, c, n, logits = np.zeros(19), 0, 0, []
    for x in p["embed.weight"][feed["tokens"][:, 0]]:
        i, f, g, o = (
            p[f"cell1.x_{k}.weight"] @ x + p[f"cell1.x_{k}.bias"] + p[f"cell1.h_{k}.weight"] @ h for k in "ifgo"
        )
        c, n = np.exp(f) * c + np.exp(i) * np.tanh(g), np.exp(f) * n + np.exp(i)
        h = c / n / (1 + np.exp(-o))
        logits.append([p["out.weight"] @ h + p["out.bias"]])
    assert_close(net.propagate(feed)["logits"], logits, 1e-9)
    net.params["cell1.x_i.bias"] = np.full(19, 1e4)
    assert np.isfinite(net.propagate(feed)["logits"]).all()


# Taken from the files of release 1.0. A change in a Lua module would stop the runs of users' own configs from resuming.
DIGESTS = {
    "bidirectional_tagger": "46da06d03026",
    "gru_lm": "7df8c3753d67",
    "lstm_lm": "b62dc65dbad3",
    "peephole_lstm": "ffe6fb91e1d6",
    "ptb_small": "41617e288aee",
    "tdnn_lstm": "d85483afdd22",
    "two_delays": "ce8e2b16cf50",
    "wired_gru": "a0c675e5eff2",
    "wired_lstm": "20e2c874450d",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_a_config_gives_the_very_table_that_a_half_done_run_holds(name):
    config = tnn.load_config(name, vocab=7, hidden=5, layers=3, dropout=0.25, tied=True)
    assert hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12] == DIGESTS[name]
