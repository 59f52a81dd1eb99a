"""A table that is wrong is refused, with the culprit as the user wrote it and the remedy."""

import copy

import pytest
from tables import one_layer, table

import tnn
from tnn._engine.memory import show_bytes
from tnn._graph.reading import DEEPEST_NESTING, MOST_LAYERS

GOOD = table(
    {"x": 3, "label": "index"},
    {"lstm": {"type": "LSTM", "dim": 4}, "out": {"type": "Affine", "dim": 5}, "ce": {"type": "SoftmaxCE"}},
    ["<input>.x", "lstm.x"],
    ["lstm.h", "out.x"],
    ["out.y", "ce.logits"],
    ["<input>.label", "ce.label"],
    ["ce.loss", "<output>.loss"],
)


def changed(*more, second=None, inputs=None, **layers):
    """GOOD with more connections, another second connection, or layers added or updated."""
    config = copy.deepcopy(GOOD)
    config["connections"] += more
    config["connections"][1] = config["connections"][1] if second is None else second
    config["inputs"] |= inputs or {}
    for name, entry in layers.items():
        config["layers"][name] = config["layers"].get(name, {}) | entry if isinstance(entry, dict) else entry
    return config


def nested(depth):
    config = one_layer({"type": "Tanh"})
    for _ in range(depth):
        config = one_layer({"type": "Graph", **config})
    return config


ADD, TANH = {"type": "Add"}, {"type": "Tanh"}
# name: (the table, what the message must hold)
CASES = {
    "unknown layer": (changed(second=["lsmt.h", "out.x"]), 'connection 2, {"lsmt.h", "out.x"},', 'mean "lstm"?'),
    "unknown type": (changed(lstm={"type": "LTSM"}), 'layer "lstm"', '"LTSM"', 'mean "LSTM"?'),
    "type in lower case": (changed(lstm={"type": "lstm"}), 'mean "LSTM"?'),
    "no type": (changed(extra={"dim": 3}), 'layer "extra" has no type'),
    "unknown port": (changed(second=["lstm.hh", "out.x"]), 'output port "hh"', 'mean "h"?'),
    "unknown input": (changed(second=["<input>.lable", "out.x"]), '"lable"', 'mean "label"?'),
    "input without brackets": (changed(second=["input.x", "out.x"]), 'mean "<input>"?'),
    "unknown option": (changed(lstm={"peepholes": True}), 'layer "lstm" (LSTM)', 'mean "peephole"?'),
    "unknown part": ({**GOOD, "conections": []}, '"conections"', 'mean "connections"?'),
    "port 0": (changed(second=["lstm[0]", "out.x"]), '{"lstm[0]", "out.x"}', "count from 1", '"lstm[1]"'),
    "port past the last": (changed(second=["lstm[3]", "out.x"]), "output port 3", '"h", "c"'),
    "ends swapped": (changed(second=["out.x", "lstm.h"]), '{"out.x", "lstm.h"}', "swapped"),
    "no source": (changed(extra=TANH), '"extra.x" has no source', "Add a connection"),
    "gap in the ports": (changed(["lstm", "sum[1]"], ["lstm", "sum[3]"], sum=ADD), '"sum[2]" has no source'),
    "two sources": (changed(["lstm.c", "out.x"]), "connection 6", "second source, after connection 2", "Add or Concat"),
    "widths disagree": (
        changed(["lstm", "sum[1]"], ["out", "sum[2]"], sum=ADD),
        '{"out", "sum[2]"}, brings width 5',
        '{"lstm", "sum[1]"}, brings width 4',
        "Make them agree",
    ),
    "state of another width": (changed(["out", "lstm.h_prev", 1]), "brings width 5", '"h_prev" takes width 4'),
    "fallback of another width": (
        changed(["lstm.h", "lstm.h_prev", 1, {"fallback": "<input>.x"}]),
        "fallback has width 3",
    ),
    "dim that cannot hold": (changed(["lstm", "t"], t={**TANH, "dim": 9}), 'layer "t" (Tanh) has dim = 9', "width 4"),
    "open width": (changed(["t", "t", 1], t=TANH), 'width of layer "t" (Tanh) open', "dim ="),
    "index for numbers": (changed(second=["<input>.label", "out.x"]), "brings an index", "Embedding"),
    "numbers for an index": (changed(inputs={"label": 1}), 'port "label" takes an index'),
    "loop with no delay": (
        changed(["lstm.h", "lstm.h_prev"]),
        'connection 6, {"lstm.h", "lstm.h_prev"}, closes a loop with no delay',
        "lstm.h -> lstm.h_prev  (offsets sum to 0)",
        '{"lstm.h", "lstm.h_prev", 1}',
    ),
    "offsets that cancel": (changed(["lstm.h", "t", 2], ["t", "lstm.h_prev", -2], t=TANH), "offsets sum to 0"),
    "loops of both signs": (changed(["lstm.h", "lstm.h_prev", -1]), "opposite directions", "sum to 1", "sum to -1"),
    "fractional offset": (changed(second=["lstm.h", "out.x", 1.5]), "connection 2", "offset 1.5", "whole number"),
    "offset as text": (changed(second=["lstm.h", "out.x", "1"]), 'offset "1"', "whole number"),
    "offset as a boolean": (changed(second=["lstm.h", "out.x", True]), "whole number"),
    "offset by name": (changed(second=["lstm.h", "out.x", {"offset": 1}]), "third item"),
    "offset of 1e12": (changed(second=["lstm.h", "out.x", 10**12]), '{"lstm.h", "out.x", 1000000000000}', "memory"),
    "offset of -1e12": (changed(second=["lstm.h", "out.x", -1e12]), "connection 2", "memory"),
    "half a connection": (changed(second=["lstm.h"]), "connection 2", "is not a connection"),
    "inside a nested graph": (changed(second=["a.b.c", "out.x"]), "only its own level"),
    "dot in a name": (changed(**{"a.b": TANH}), '"a.b"', "Rename"),
    "layer that is no table": (changed(extra="Tanh"), 'layer "extra"', '{type = "Tanh"}'),
    "no dim": (changed(out={"dim": None}), 'layer "out" (Affine)', "needs the option dim"),
    "dim of 0": (changed(out={"dim": 0}), "dim = 0", "whole number from 1"),
    "dim of 1e12": (changed(out={"dim": 10**12}), 'layer "out"', "10,000,000"),
    "rate of 1": (changed(lstm={"drop_connect": 1}), "drop_connect = 1", "not including, 1"),
    "boolean as text": (changed(lstm={"peephole": "false"}), "true or false"),
    "nan": (changed(lstm={"forget_bias": float("nan")}), "layers.lstm.forget_bias is nan", "finite"),
    "input of no width": (changed(inputs={"x": 0}), 'input "x"', "whole number from 1"),
    "misspelt index": (changed(inputs={"label": "indx"}), 'input "label"', '"index"'),
    "unknown init": (changed(out={"init": "xavier"}), '"xavier"', '"orthogonal"'),
    "unknown init that would be unused": (changed(ce={"init": "xavier"}), 'layer "ce"', '"xavier"'),
    "tie to nothing": (changed(out={"params": {"weight": "lstm.weight"}}), '"lstm.weight"', "Did you mean"),
    "tie of another shape": (changed(out={"params": {"weight": "lstm.weight_hh"}}), "(5, 4)", "(16, 4)"),
    "tie to itself": (changed(out={"params": {"weight": "out.weight"}}), "in a circle"),
    "python object": (changed(out={"init": print}), "layers.out.init", "only numbers, strings"),
    "train that is no table": ({**GOOD, "train": 3}, "train is 3"),
    "no table": ([1, 2], "A config is a dict"),
    "nested too deep": (nested(DEEPEST_NESTING + 1), f"more than {DEEPEST_NESTING} deep"),
    "long name": (changed(**{"n" * 1001: TANH}), "1,000 characters"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_message_names_the_culprit_and_the_remedy(name):
    config, *parts = CASES[name]
    with pytest.raises(tnn.ConfigError) as caught:
        tnn.Network(config, backend="numpy")
    assert [part for part in parts if part not in str(caught.value)] == [], str(caught.value)


def test_the_table_that_the_cases_start_from_is_good_and_is_left_alone():
    config = copy.deepcopy(GOOD)
    assert tnn.Network(config, backend="numpy").outputs == {"loss": 1} and config == GOOD
    assert tnn.Network(nested(DEEPEST_NESTING), backend="numpy").outputs == {"y": 1}


@pytest.mark.parametrize(
    ("config", "sizes", "culprit"),
    [
        (changed(second=["lstm.h", "out.x", 10**7]), (10**6, 1), 'connection 2, {"lstm.h", "out.x", 10000000}'),
        (changed(second=["lstm.h", "out.x", -(10**7)]), (10**6, 1), 'connection 2, {"lstm.h", "out.x", -10000000}'),
        (changed(lstm={"dim": 10**6}), (1, 1), '"lstm.weight_hh"'),
        (GOOD, (10**7, 10**7), "batch_size (10,000,000)"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(config, sizes, culprit):
    with pytest.raises(tnn.TNNError, match="does not fit in memory") as caught:
        tnn.Network(config, *sizes, backend="numpy")
    assert culprit in str(caught.value)


def test_a_size_just_below_a_unit_has_no_exponent():
    assert list(map(show_bytes, [999, 999_499, 999_500, 999.9e9])) == ["999 B", "999 KB", "1 MB", "1.0 TB"]


def test_a_long_loop_is_cut_short_in_the_message():
    layers = {f"n{number}": TANH for number in range(500)}
    with pytest.raises(tnn.ConfigError, match=r"n0\.y -> n1\.x .* \(470 more\) .*offsets sum to 0"):
        tnn.Network(table({}, layers, *((f"n{n}", f"n{(n + 1) % 500}") for n in range(500))), backend="numpy")


def test_a_lua_files_name_leads_the_message_and_unset_variables_are_mentioned(tmp_path):
    path = tmp_path / "mine.lua"
    path.write_text('return {layers = {p = {type = "Parameter", dim = vars.width}}, connections = {}}')
    with pytest.raises(tnn.ConfigError, match=r"(?s)mine\.lua: layer \"p\".*needs the option dim.*vars\.width"):
        tnn.Network(path, backend="numpy")


def test_the_limits_on_size(monkeypatch):
    with pytest.raises(tnn.ConfigError, match=f"more than {MOST_LAYERS:,} layers"):
        tnn.Network(table({}, {f"n{number}": TANH for number in range(MOST_LAYERS + 1)}), backend="numpy")
    monkeypatch.setattr("tnn._config.plain.MOST_ITEMS", 10_000)
    with pytest.raises(tnn.ConfigError, match="more than 10,000 entries"):
        tnn.Network({**GOOD, "train": {"notes": [[[0] * 1000] * 1000] * 1000}}, backend="numpy")
    circular = copy.deepcopy(GOOD)
    circular["layers"]["again"] = circular
    with pytest.raises(tnn.ConfigError, match="contain itself"):
        tnn.Network(circular, backend="numpy")
