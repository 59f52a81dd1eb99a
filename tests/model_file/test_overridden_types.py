"""A user's type that has the name of a built-in one: each network keeps the type that it was made with."""

import copy
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from compare import assert_close
from from_outside import main
from own_types import forget_own_types  # noqa: F401
from safetensors import safe_open
from tables import exact, one_layer, table

import tnn
from tnn import lm
from tnn._model_file.writing import encode
from tnn.layers._registry import BUILT_IN, TYPES

# Release 1.0 wrote it, for GELU with `register()` below: tnn.Network(GELU, backend="numpy").save(path).
FROM_1_0 = Path(__file__).parents[1] / "data" / "own_gelu_v1.safetensors"
GELU = one_layer({"type": "GELU"}, width=2)
FEED = {"x": np.array([[[1.0, -1.0]]])}
OURS, THEIRS = [[[0.8413447, -0.1586553]]], [[[3, -3]]]
PLUGIN = 'import tnn\ntnn.layer("MinGRU")(lambda step, x: step.linear(x, "mine", step.dim))\n'


def register(name="GELU"):
    tnn.layer(name)(lambda step, x: 3 * x)


def forget(name="GELU"):
    """As in a new process."""
    TYPES[name] = BUILT_IN[name]


def gives(net, expected):
    assert_close(net.propagate(FEED)["y"], expected, 1e-6)


def parts(path):
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return json.loads(file.metadata()["tnn"]), {name: file.get_tensor(name) for name in names if name != "checksum"}


def test_a_users_type_wins_over_any_built_in_one():
    for name in BUILT_IN:
        register(name)
        gives(exact(one_layer({"type": "Graph", **one_layer({"type": name}, width=2)}, width=2)), THEIRS)
    with pytest.raises(tnn.TNNError, match="nested table"):
        register("Graph")


def test_a_file_of_release_1_0_means_the_types_that_it_had():
    path = FROM_1_0.with_name("model_v1.safetensors")
    expected = dict(tnn.load(path, backend="numpy").params)
    for name in BUILT_IN:
        register(name)
    assert_close(tnn.load(path, backend="numpy").params, expected, 0)


def test_a_type_that_is_built_in_tomorrow_needs_no_list(tmp_path):
    def define(step, x):
        return 2 * x

    define.__module__, config = "tnn.layers._tomorrow", one_layer({"type": "Tomorrow"}, width=2)
    register("Tomorrow")
    exact(config).save(tmp_path / "own")
    del TYPES["Tomorrow"]
    try:
        tnn.layer("Tomorrow")(define)
        exact(config).save(tmp_path / "built in")
        with pytest.raises(tnn.ConfigError, match="user's own"):
            tnn.load(tmp_path / "own")
        register("Tomorrow")
        gives(tnn.load(tmp_path / "own"), THEIRS)
        gives(tnn.load(tmp_path / "built in"), 2 * FEED["x"])
    finally:
        del BUILT_IN["Tomorrow"]
    with pytest.raises(tnn.ConfigError, match=r'"Tomorrow".*Upgrade TNN'):
        tnn.load(tmp_path / "built in")


def test_a_network_keeps_the_built_in_type_however_it_is_rebuilt(tmp_path):
    net = exact(GELU)
    net.save(tmp_path / "first")
    pickled = pickle.dumps(net)
    assert type(net.config) is dict
    register()
    gives(exact(GELU), THEIRS)
    loaded = tnn.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    again = pickle.loads(pickle.dumps(loaded))
    for each in net, loaded, again, pickle.loads(pickled), copy.deepcopy(net), exact(copy.deepcopy(net.config)):
        gives(each, OURS)
    assert json.loads(json.dumps(loaded.config)) == parts(tmp_path / "first")[0]["config"]


def test_a_network_with_the_users_type_is_refused_until_that_is_registered(tmp_path):
    register()
    net = exact(GELU)
    net.save(tmp_path / "model")
    pickled = pickle.dumps(net)
    assert "built_in_types" not in parts(FROM_1_0)[0]
    for rebuild in (
        lambda: tnn.load(tmp_path / "model"),
        lambda: tnn.load(FROM_1_0, backend="numpy"),
        lambda: pickle.loads(pickled),
    ):
        forget()
        with pytest.raises(tnn.ConfigError, match=r'"layer" has the type "GELU".*user\'s own.*tnn.layer.*--plugin'):
            rebuild()
        gives(copy.deepcopy(net), THEIRS)
        register()
        gives(rebuild(), THEIRS)


def test_a_file_lists_the_built_in_types_of_nested_graphs_and_no_others(tmp_path):
    register("SiLU")
    layers = {"inner": {"type": "Graph", **GELU}, "own": {"type": "SiLU"}}
    exact(table({"x": 2}, layers, ("<input>", "inner"), ("inner", "own"), ("own", "<output>.y"))).save(tmp_path / "m")
    description, tensors = parts(tmp_path / "m")
    assert (description["version"], description["built_in_types"]) == (2, ["GELU"])
    register()
    gives(tnn.load(tmp_path / "m"), 3 * np.array(OURS))
    for key, wrong in ("built_in_types", "GELU"), ("built_in_types", [[]]), ("noise_counter", -1):
        (tmp_path / "m").write_bytes(encode(description | {key: wrong}, tensors))
        with pytest.raises(tnn.TNNError, match=f"damaged: its {key}"):
            tnn.load(tmp_path / "m")


def test_check_tests_the_type_that_the_network_has():
    net = exact(one_layer({"type": "MinGRU", "dim": 2}, width=2))
    tnn.layer("MinGRU")(lambda step, x: x / 0)
    report = tnn.check(net, backend="numpy", chunk_size=3)
    assert report.ok, report


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("tnn._training.metrics.plot_curves", lambda records, path: None)
    Path("text.txt").write_text("abcab\n" * 20)
    Path("mine.py").write_text(PLUGIN)
    vocab = len(lm.Vocabulary.from_file("text.txt", "char"))
    layers = {
        "embed": {"type": "Embedding", "vocab": vocab, "dim": 3},
        "cell": {"type": "MinGRU", "dim": vocab},
        "ce": {"type": "SoftmaxCE"},
    }
    wires = ("<input>.tokens", "embed"), ("embed", "cell"), ("cell", "ce.logits"), ("<input>.targets", "ce.label")
    ends = ("ce", "<output>.loss"), ("cell", "<output>.logits")
    made = table({"tokens": "index", "targets": "index"}, layers, *wires, *ends)
    options = {"backend": "numpy", "progress": False, "batch_size": 2, "chunk_size": 4, "unit": "char"}
    return lambda out, steps, config=made, **more: lm.train(config, "text.txt", out, max_steps=steps, **options, **more)


def test_runs_and_commands_go_on_with_the_built_in_type(train, capsys):
    expected = train("whole", 4)
    train("halves", 2)
    assert (
        main(["eval", "whole/last.safetensors", "text.txt", "--json", "--backend", "numpy", "--plugin", "mine.py"]) == 0
    )
    assert not TYPES["MinGRU"].built_in
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(expected.evaluate("text.txt").perplexity)
    assert_close(train("halves", 4, resume=True).network.params, expected.network.params, 0)
    for number, start in enumerate([expected, "whole/last.safetensors"]):
        assert set(train(f"further{number}", 1, start).network.params) == set(expected.network.params)
    assert "cell.mine" in train("new", 1).network.params


def test_runs_and_commands_ask_for_the_users_type(train, capsys):
    exec(PLUGIN)
    train("run", 2)
    forget("MinGRU")
    for rebuild in lambda: train("run", 4, resume=True), lambda: lm.load("run/last.safetensors"):
        with pytest.raises(tnn.ConfigError, match="user's own"):
            rebuild()
    sample = ["sample", "run/last.safetensors", "--backend", "numpy"]
    assert main(sample) == 2 and "--plugin" in capsys.readouterr().err
    assert main([*sample, "--plugin", "mine.py"]) == 0
