"""Layer types that users register."""

import json
import sys
from typing import Literal

import numpy as np
import pytest
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import LIVE, exact, one_layer, randomise, table

import tnn
from tnn import ops
from tnn._cli import build_parser, main
from tnn._engine import frame_of
from tnn._plan.commands import stages_of

PLUGIN = """
import tnn
from tnn import ops

@tnn.layer("Leaky", outputs=["h"])
def leaky(step, x, h_prev, *, keep: float = 0.5):
    return keep * h_prev + ops.tanh(step.linear(x, "weight", step.dim))
"""
LUA = """return {
  inputs = {tokens = "index", targets = "index"},
  layers = {
    embed = {type = "Embedding", vocab = vars.vocab, dim = 3}, cell = {type = "Leaky", dim = 3, keep = 0.25},
    out = {type = "Affine", dim = vars.vocab}, ce = {type = "SoftmaxCE"},
  },
  connections = {
    {"<input>.tokens", "embed"}, {"embed", "cell"}, {"cell", "out"}, {"out", "ce.logits"},
    {"<input>.targets", "ce.label"}, {"ce", "<output>.loss"}, {"out", "<output>.logits"},
  },
}"""


def my_lstm(step, x, h_prev, c_prev):
    size = 4 * step.dim
    gates = step.linear(x, "weight_ih", size) + step.vector("bias", size) + step.linear(h_prev, "weight_hh", size)
    i, f, g, o = ops.split(gates, 4)
    c = ops.sigmoid(f) * c_prev + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


@pytest.mark.parametrize(("backend", "reverse"), [("numpy", False), ("numpy", True), ("native", False)])
def test_a_written_lstm_equals_the_built_in_one_and_is_fused_like_it(backend, reverse):
    tnn.layer("MyLSTM", outputs=["h", "c"])(my_lstm)

    def run(kind):
        net = tnn.Network(one_layer({"type": kind, "dim": 5, "reverse": reverse}, 3), 2, 6, backend=backend)
        rng = np.random.default_rng(0)
        randomise(net, rng)
        outputs = net.propagate({"x": rng.normal(size=(6, 2, 3))}, train=True)
        net.backpropagate({"y": 1})
        plan = frame_of(net).plan
        stages = [[type(stage) for stage in stages_of(command)] for command in (*plan.forward, *plan.backward)]
        return outputs | dict(net.grads), (net.launches, stages)

    (mine, my_cost), (built_in, its_cost) = run("MyLSTM"), run("LSTM")
    assert_close(mine, built_in, 1e-6)
    assert my_cost == its_cost


def test_a_loss_of_ones_own_counts_only_where_its_label_does():
    tnn.layer("L1", loss=True)(lambda step, x, target: ops.sum(ops.abs(x - target)))
    wires = ("<input>.x", "l1.x"), ("<input>.target", "l1.target", 1), ("l1.loss", "<output>.loss")
    net = exact(table({"x": 1, "target": 1}, {"l1": {"type": "L1"}}, *wires))
    x, target = (np.reshape(values, (4, 1, 1)) for values in ([1.0, 2, 3, 4], [10, np.nan, 1, 0]))
    flags = [[LIVE], [tnn.Flag.HAS_INPUT], [LIVE], [LIVE]]
    assert net.propagate({"x": x, "target": target}, flags, train=True)["loss"].ravel().tolist() == [0, 8, 0, 3]
    assert net.backpropagate({"loss": 1}, wrt_inputs=True)["x"].ravel().tolist() == [0, -1, 0, 1]


def test_options_ports_and_training_mode_reach_the_definition():
    @tnn.layer("Fan", outputs=lambda options: len(options["gains"]))
    def fan(step, *xs, gains: list[float], mode: Literal["sum", "first"] = "sum"):
        total = sum(xs) if mode == "sum" else xs[0]
        return [gain * total + step.training for gain in gains]

    wires = ("<input>.x", "fan[1]"), ("<input>.x", "fan[2]"), ("fan[2]", "<output>.y")
    net = exact(table({"x": 1}, {"fan": {"type": "Fan", "gains": [1, 10]}}, *wires))
    assert [net.propagate({"x": [[[3]]]}, train=train)["y"].item() for train in (False, True)] == [60, 61]
    with pytest.raises(tnn.ConfigError, match=r'mode = "last"\. Give it "sum" or "first"'):
        exact(table({"x": 1}, {"fan": {"type": "Fan", "gains": [1, 2], "mode": "last"}}, *wires))


def test_registering_again_replaces_a_type_for_later_networks():
    nets = []
    for gain in 2, 3:
        tnn.layer("Gain")(eval(f"lambda step, x: {gain} * x", {}))  # A function with no module.
        nets.append(exact(one_layer({"type": "Gain"})))
    assert [net.propagate({"x": [[[1]]]})["y"].item() for net in nets] == [2, 3]


def test_a_plugin_serves_every_command_from_lua(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    for name, text in ("cells.py", PLUGIN), ("mine.lua", LUA), ("text.txt", "abcab\n" * 40):
        (tmp_path / name).write_text(text)
    assert main(["explain", "mine.lua"]) == 2
    assert 'unknown type "Leaky"' in (message := capsys.readouterr().err) and "--plugin" in message
    own = ["--plugin", "cells.py", "--backend", "numpy"]
    sizes = ["--batch-size", "2", "--chunk-size", "4"]
    assert main(["check", "mine.lua", *own, *sizes]) == 0
    assert main(["train", "mine.lua", "--train", "text.txt", "--out", "run", "--max-steps", "2", *own, *sizes]) == 0
    capsys.readouterr()
    del tnn.layers._registry.TYPES["Leaky"]
    assert main(["eval", "run/last.safetensors", "text.txt", "--json", "--backend", "numpy"]) == 2
    assert main(["eval", "run/last.safetensors", "text.txt", "--json", *own]) == 0
    assert json.loads(capsys.readouterr().out)["perplexity"] > 1


@pytest.mark.parametrize("command", ["train", "eval", "sample", "score", "explain", "check", "export"])
def test_each_command_with_a_config_or_model_takes_plugins(command, capsys):
    with pytest.raises(SystemExit):
        build_parser([command]).parse_args([command, "--help"])
    assert "--plugin FILE_OR_MODULE" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("plugin", "source", "message"),
    [
        ("missing.py", "", "missing.py is not a .py file"),
        ("no_such_module", "", "not an installed module"),
        ("bad.py", "x = 1\n1 / 0", "bad.py failed at line 2 with ZeroDivisionError"),
        ("bad.py", "def (", "SyntaxError"),
        ("bad.py", "import no_such_module", "failed at line 1 with ModuleNotFoundError"),
    ],
)
def test_a_bad_plugin_is_one_message(plugin, source, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "bad.py").write_text(source)
    assert main(["explain", "lstm_lm", "--plugin", plugin]) == 2
    assert message in capsys.readouterr().err


MISTAKES = {
    "Use tnn.ops.where": lambda step, x: x if x > 0 else -x,
    "must return one value": lambda step, x: None,
    "one value of this step for each output": lambda step, x: (x, x),
    "add got widths 4 and 2": lambda step, x: x + x[:2],
    "tnn.ops.take": lambda step, x: x[[0, 1]],
    "is empty": lambda step, x: x[4:],
    "cannot be split into 3": lambda step, x: ops.split(x, 3)[0],
    "needs the option dim": lambda step, x: step.linear(x, "w", step.dim),
    "with two shapes": lambda step, x: step.linear(step.linear(x, "w", 2), "w", 2),
    "Use letters, digits": lambda step, x: step.vector("a.b", 4),
    "raised TypeError": lambda step, x: np.tanh(x),
    "raised NameError": lambda step, x: undefined,  # noqa: F821
    "but got Value, ndarray": lambda step, x: x * np.ones(4, complex),
    "not an index port": lambda step, x: ops.one_hot(x[:1], 3),
    "outside 0 to 1": lambda step, x: step.dropout(x, 1.5),
    "only outside training": lambda step, x: x if step.training else x * step.vector("v", 4),
    "another width outside training": lambda step, x: x if step.training else x[:1],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_definition_names_the_layer(message):
    tnn.layer("Mine")(MISTAKES[message])
    with pytest.raises(tnn.ConfigError, match=r'layer "layer" \(Mine\)') as caught:
        exact(one_layer({"type": "Mine"}, 4)).propagate({"x": np.ones((1, 1, 4))})
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: tnn.layer(my_lstm), "needs the name"),
        (lambda: tnn.layer("Graph")(my_lstm), "nested table"),
        (lambda: tnn.layer("Mine", indices=["ids"])(my_lstm), 'no port "ids"'),
        (lambda: tnn.layer("Mine", loops={"h_prev": "state"})(my_lstm), 'no port "state"'),
        (lambda: tnn.layer("Mine")(lambda step, x, rate=0.5: x), "after a bare"),
        (lambda: tnn.layer("Mine")(lambda step, x, *, dim: x), "step.dim"),
        (lambda: tnn.layer("Mine", loss=True)(lambda step: step.constant(1)), "label port"),
        (lambda: tnn.layer("Mine", outputs=["y", "y"])(lambda step, x: (x, x)), "distinct"),
        (lambda: tnn.layer("Mine", outputs=["a.b"])(lambda step, x: x), "letters, digits"),
        (lambda: tnn.layer("Mine")(lambda: 0), "first argument"),
        (lambda: tnn.layer("Mine")(3), "function"),
    ],
)
def test_a_bad_registration_is_refused(register, message):
    with pytest.raises(tnn.TNNError, match=message):
        register()
