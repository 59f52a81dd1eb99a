"""What `require` loads, what the modules build, and how both refuse."""

import re

import numpy as np
import pytest
from compare import assert_close
from tables import exact, random_feed, randomise

import tnn
from tnn._config.lua import run_config
from tnn._resources import LUA_MODULES

MODULES = ["chain", "graph", "language_model", "residual"]
LISTED = re.escape(", ".join(f'"tnn.{name}"' for name in MODULES) + ".") + "$"
HEAD = "".join(f'local {name} = require("tnn.{name}") ' for name in MODULES) + '\nlocal tanh = {type = "Tanh"}\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(source, **vars):
        (tmp_path / "mine.lua").write_text(source)
        return tnn.load_config("mine.lua", **vars)

    return load


def around(layer):
    return f"""{HEAD} return {{inputs = {{x = 3}}, layers = {{it = {layer}}},
        connections = {{{{"<input>.x", "it.x"}}, {{"it.y", "<output>.y"}}}}}}"""


@pytest.mark.parametrize("head", ["\n\n", HEAD], ids=["alone", "beside a module"])
@pytest.mark.parametrize("name", ['"os"', '"../x"', '"a.b"', '"chain"', '"tnn.chian"', '"tnn._series"', "", "{}"])
def test_require_loads_nothing_else(load, tmp_path, head, name):
    for path in "a/b.lua", "chain.lua", "tnn/chian.lua":
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text("return {}")
    with pytest.raises(tnn.ConfigError, match=rf"(?s)^mine\.lua:3: require cannot load .*{LISTED}"):
        load(f"{head}local found = require({name})\nreturn {{}}")


def test_a_module_is_loaded_once_whatever_lies_beside_the_config(load, tmp_path):
    (tmp_path / "tnn").mkdir()
    (tmp_path / "tnn/chain.lua").write_text("return 1")
    table = load(HEAD + "return {same = chain == require 'tnn.chain', kind = type(require[[tnn.chain]])}")
    assert table == {"same": True, "kind": "function"}


def test_a_module_is_no_shipped_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sorted(path.stem for path in LUA_MODULES.glob("[!_]*.lua")) == MODULES
    for name in "residual", "tnn/residual", "tnn.residual":
        with pytest.raises(tnn.ConfigError, match="no shipped config of that name") as refusal:
            run_config(name, {})
        assert '"residual"' not in str(refusal.value)


@pytest.mark.parametrize(
    "own",
    [
        "function require(name) return #name end",
        "require = require or function(name) return #name end",
        "if not require then require = string.len end",
        HEAD + "require = string.len",
    ],
)
def test_a_config_may_define_its_own_require(load, own):
    assert load(own + "\nreturn {n = require('four')}") == {"n": 4}


def test_a_configs_globals_do_not_reach_the_modules(load):
    clobbered = load(around("chain{width = 3, {t = tanh}}").replace(" return", "type, pairs, table = 1, 2, 3 return"))
    assert clobbered == load(around("chain{width = 3, {t = tanh}}"))


def test_chains_and_residuals_nest_and_leave_out_false_and_nil(load):
    inner = 'chain{width = 3, {up = {type = "Affine", dim = 5}}, false, nil, {a = tanh}}'
    config = load(around(f'residual{{width = 3, {{z = {inner}}}, {{down = {{type = "Affine", dim = 3}}}}}}'))
    rng = np.random.default_rng(0)
    randomise(net := exact(config), rng)
    p, feed = dict(net.params), random_feed(net, rng, 4, 1)
    hidden = np.tanh(feed["x"] @ p["it.z.up.weight"].T + p["it.z.up.bias"])
    assert_close(net.propagate(feed)["y"], feed["x"] + hidden @ p["it.down.weight"].T + p["it.down.bias"], 1e-9)


def test_a_graphs_sources_take_offsets_and_fallbacks(load):
    built = """(function()
        local cell, add = graph{inputs = {x = 3}, outputs = {y = "total"}}
        add("start", {type = "Constant", dim = 3, value = 10})
        add("total", {type = "Add"}, "<input>.x", {"total", 1, fallback = "start"})
        return cell
    end)()"""
    net = exact(load(around(built)))
    feed = random_feed(net, np.random.default_rng(0), 4, 1)
    assert_close(net.propagate(feed)["y"], 10 + np.cumsum(feed["x"], axis=0), 1e-9)


def test_a_language_model_with_every_part(load):
    config = load(f"""{HEAD} return language_model{{
        vocab = 7, dim = 4, layers = 2, name = "lstm", cell = {{type = "LSTM", dim = 4}}, ports = {{"x", "c"}},
        norm = {{type = "LayerNorm"}}, dropout = 0.25, tied = true, embed = {{frozen = true}}, out = {{bias = false}},
        train = {{lr = 0.5}}}}""")
    assert [" ".join(connection) for connection in config["connections"][1:7]] == [
        "embed.y drop_embed",
        "drop_embed lstm1.x",
        "lstm1.c drop_lstm1",
        "drop_lstm1 lstm2.x",
        "lstm2.c drop_lstm2",
        "drop_lstm2 norm",
    ]
    assert config["layers"]["embed"] == {"type": "Embedding", "vocab": 7, "dim": 4, "frozen": True}
    assert config["layers"]["drop_lstm2"] == {"type": "Dropout", "rate": 0.25} and config["train"] == {"lr": 0.5}
    net = tnn.Network(config, backend="numpy")
    assert net.outputs == {"loss": 1, "logits": 7}
    assert {name.split(".")[0] for name in net.params} == {"embed", "lstm1", "lstm2", "norm"}


ADD = "local _, add = graph{inputs = {x = 3}, outputs = {}} "
REFUSALS = [
    ("return chain(3)", "argument of chain must be one table of options, not 3"),
    ("return chain{{a = tanh}}", "width of chain must be its input's width, not nil"),
    ("return chain{width = 3}", "chain has no layers"),
    ("return chain{width = 3, a = tanh}", 'chain has no option "a". It takes width, and layers in order'),
    ("return chain{width = 3, tanh}", "item 1 of chain must be one layer under its name"),
    ("return chain{width = 3, {a = tanh}, {b = tanh, c = tanh}}", "item 2 of chain must be one layer"),
    ("return chain{width = 3, {a = tanh}, {a = tanh}}", 'two layers named "a"'),
    ("return chain{width = 3, {a = {dim = 3}}}", 'type of "a" in chain must be a name'),
    ("return residual{width = 3, {sum = tanh}}", 'adds a layer named "sum" itself'),
    ("return graph{inputs = {x = 3}}", "outputs of graph must be a table of ports"),
    ("return graph{inputs = {x = 3}, outputs = {'h'}}", "key of an output of graph must be its name"),
    (ADD + "add('a', tanh) add('a', tanh)", 'already has a layer named "a"'),
    (ADD + "add('a', tanh, '<input>.x', nil)", 'source 2 of "a" must be a port'),
    (ADD + "add(tanh)", "first argument of add must be the layer's name"),
    ("return language_model{\ncell = tanh,\nlayer = 2}", 'no option "layer". It takes vocab, dim, cell, layers'),
    ("return language_model{tanh}", "no option without a name"),
    ("return language_model{cell = 'GRU'}", 'cell must be a layer, such as .*, not "GRU"'),
    ("return language_model{cell = tanh, layers = 1.5}", "layers must be a whole number of cells, not 1.5"),
    ("return language_model{cell = tanh, tied = 'no'}", 'tied must be true or false, not "no"'),
    ("return language_model{cell = tanh, ports = 'h'}", "ports must be the names"),
]


@pytest.mark.parametrize(("line", "message"), REFUSALS)
def test_a_mistake_is_reported_at_the_configs_line(load, line, message):
    with pytest.raises(tnn.ConfigError, match=message) as refusal:
        load(HEAD + line)
    assert str(refusal.value).startswith("mine.lua:3: ")


def test_a_modules_work_counts_towards_the_limits(load):
    with pytest.raises(tnn.ConfigError, match="may use 128 MiB"):
        load(HEAD + "return language_model{cell = tanh, layers = 1000, name = ('x'):rep(1 << 20)}")


def test_a_wrong_width_is_told_in_the_configs_own_names(load):
    with pytest.raises(tnn.ConfigError, match=r'of "it", \{"wide", "sum\[2\]"\}'):
        tnn.Network(load(around('residual{width = 3, {wide = {type = "Affine", dim = 5}}}')), backend="numpy")
