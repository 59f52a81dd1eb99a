"""`tnn explain`: its text, pictures and profile. Names are data in all of them, and in generated source."""

import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from compare import assert_close
from from_outside import main
from tables import exact, one_layer, table

import tnn
from tnn._codegen.sources import Module
from tnn._engine import model_of
from tnn._errors import printable
from tnn._explain import pictures
from tnn._explain.profile import profile
from tnn._explain.text import describe
from tnn._resources import CONFIGS

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
HOSTILE = [
    'a" color=red; n0 -- n1; "',
    "*/ } #error \\\n",
    "\x1b(0\x07\r\x9b2J\u202e",
    "\\N\\G &lt; &#65; |{x}",
    "%s {0} $(x) `y` '\ud800 é",
]


def explain(capsys, *arguments):
    assert main(["explain", *arguments]) == 0
    return capsys.readouterr()


def named(*names):
    """A loop and a look-ahead, with a name for the input, three layers and the output."""
    x, cell, drop, top, y = names
    layers = {cell: {"type": "RNN", "dim": 3}, drop: {"type": "Scale"}, top: {"type": "Affine", "dim": 2}}
    return table({x: 2}, layers, (f"<input>.{x}", cell), (cell, drop), (drop, top, -1), (top, f"<output>.{y}"))


def test_the_text_gives_widths_parameters_time_memory_and_schedule(capsys):
    text = explain(capsys, "tdnn_lstm", "--set", "hidden=10", "--set", "features=4", "--batch-size", "3").out
    count = (20 * 10 + 10) + (30 * 10 + 10) + (2 * 40 * 10 + 40) + (10 * 10 + 10)
    words = " ".join(text.split())
    for part in [
        f"9 layers, {count:,} parameters, 3 rows",
        "tdnn2.splice Concat 10, 10, 10 -> 30 tdnn1.relu.y(t-3), tdnn1.relu.y, tdnn1.relu.y(t+3)",
        "lstm.weight_hh 40 x 10 400",
        "loop forward in time through lstm",
        "left margins <input>.features 2, lstm.c 1, lstm.h 1, tdnn1.relu.y 3",
        "look-ahead 5 steps",
    ]:
        assert part in words
    assert re.search(r"training +[\d.]+ [KM]B", text)
    assert "\n    product 10 -> 40: lstm.weight_ih" in text and "\n    | product 10 -> 40: lstm.weight_hh" in text


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.lua")), ids=lambda path: path.stem)
def test_every_shipped_config_reads_in_100_columns(path, capsys):
    assert max(map(len, explain(capsys, path.stem).out.splitlines())) <= 100


def test_a_saved_model_is_explained_and_checked_as_its_config_is(tmp_path, capsys):
    tnn.Network(tnn.load_config("gru_lm", vocab=7, hidden=8), 3, 5, backend="numpy").save(
        path := tmp_path / "m.safetensors"
    )
    assert main(["explain", "gru_lm", "--set=vocab=7", "--set=hidden=8", "--batch-size=3", "--chunk-size=5"]) == 0
    expected = capsys.readouterr().out
    assert main(["explain", str(path)]) == 0
    found = capsys.readouterr().out
    assert found.partition("\n\n")[2] == expected.partition("\n\n")[2] != ""
    assert main(["check", str(path), "--backend=numpy"]) == 0
    assert main(["check", str(path), "--set=hidden=9"]) == 2
    assert "a saved model has none" in capsys.readouterr().err


def test_ties_the_plan_and_inference(capsys):
    text = explain(capsys, "lstm_lm", "--set", "tied=true", "--plan", "--inference").out
    assert "(vocab=50)" in text and "also out.weight" in text
    assert re.search(r"lstm1\.h +51 x 32 x 128 +1 +work0", text) and "@ [lstm1.weight_hh].T" in text
    assert "backward" not in text and max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    ("backend", "schedule"), [("numpy", "fused"), ("numpy", "dfs"), ("native", "fused"), ("opencl", "fused")]
)
def test_the_profile_accounts_for_every_launch_and_product(backend, schedule):
    net = tnn.Network(one_layer({"type": "LSTM", "dim": 5}, 3), 2, 6, backend=backend, schedule=schedule)
    params = dict(net.params)
    result = profile(net, repeats=2)
    assert sum(timing.launches for timing in result.commands) == result.whole.launches > 0
    # weight_ih: forward and its gradient. weight_hh: those, and the state's gradient.
    assert result.whole.operations == 2 * (2 * 6) * 20 * (2 * 3 + 3 * 5)
    assert [timing.phase for timing in result.commands][-1] == "update" and "GFLOP/s" in str(result)
    assert_close(dict(net.params), params, 0)


def test_the_command_profiles(capsys):
    sizes = "--set", "hidden=4", "--batch-size", "2", "--chunk-size", "2"
    text = explain(capsys, "lstm_lm", *sizes, "--profile", "--inference", "--backend", "numpy").out
    assert re.search(r"forward +[\d.]+ +[\d.]+% +1 +[\d.]+ +product 4 -> 16: lstm1.weight_ih", text)


@needs_dot
def test_the_pictures_are_written_and_unroll_each_offset(tmp_path, capsys):
    explain(capsys, "two_delays", "--pictures", str(tmp_path / "new"))
    assert [(tmp_path / "new" / name).read_bytes()[:4] for name in ("graph.png", "unrolled.png")] == [b"\x89PNG"] * 2
    source = pictures.unrolled_source(model_of(exact(named("x", "cell", "drop", "top", "y"))).wiring)
    layout = json.loads(pictures.run_dot(source, "-Tjson0", "-Kneato", "-n2"))
    nodes = [(node["label"], int(node["name"][-1])) for node in layout["objects"]]
    arrows = {(*nodes[edge["tail"]], *nodes[edge["head"]]) for edge in layout["edges"]}
    offsets = [("x", "cell", 0), ("cell", "cell", 1), ("cell", "drop", 0), ("drop", "top", -1), ("top", "y", 0)]
    assert arrows == {(a, t, b, t + k) for a, b, k in offsets for t in range(3) if 0 <= t + k < 3}


def test_without_graphviz_the_rest_is_done_and_it_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    printed = explain(capsys, "lstm_lm", "--pictures", str(tmp_path / "new"))
    assert "Schedule" in printed.out and "Install Graphviz" in printed.err and not (tmp_path / "new").exists()


@needs_dot
def test_names_appear_in_pictures_as_text_and_change_nothing_else():
    def drawn(names, source, *options):
        svg = ElementTree.fromstring(pictures.run_dot(source(model_of(exact(named(*names))).wiring), "-Tsvg", *options))
        return [element.tag for element in svg.iter()], {e.text for e in svg.iter() if e.tag.endswith("text")}

    for how in [pictures.graph_source], [pictures.unrolled_source, "-Kneato", "-n2"]:
        (elements, texts), (plain_elements, _) = drawn(HOSTILE, *how), drawn("abcde", *how)
        assert sorted(elements) == sorted(plain_elements)
        assert {printable(name) for name in HOSTILE} <= texts


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    net = exact(named(*HOSTILE), 2, 2)
    texts = [describe(net, "config"), str(profile(net, repeats=1)), str(tnn.check(net, chunk_size=3, backend="numpy"))]
    path = tmp_path / "odd.lua"
    path.write_text(
        r'n = "a\27(0\nb" return {layers = {[n] = {type = "Parameter", dim = 1}}, connections = {{n, "<output>"}}}'
    )
    texts.append(explain(capsys, str(path), "--plan").out)
    assert texts[-1].count("a\\x1b(0") == texts[-1].count("a\\x1b(0\\nb") > 3
    for text in texts:
        assert "\\x1b" in text and all(line.isprintable() for line in text.split("\n"))


def test_names_never_reach_generated_source(monkeypatch):
    sources, build = [], Module.source
    monkeypatch.setattr(Module, "source", lambda *given: sources.append(build(*given)) or sources[-1])

    def run(backend):
        config = named(*HOSTILE)
        config["layers"][HOSTILE[2]] = {"type": "Dropout"}  # Its mask depends on its name.
        net = tnn.Network(config, 2, 3, backend=backend)
        outputs = net.propagate({HOSTILE[0]: np.ones((4, 2, 2))}, train=True)
        return outputs | net.backpropagate({HOSTILE[-1]: 1}, wrt_inputs=True) | dict(net.grads)

    assert_close(run("native"), run("numpy"))
    assert sources and all(source.isascii() for source in sources)
    assert not [part for source in sources for part in ("color=red", "#error", "&lt;", "$(x)") if part in source]
