"""Lua configs: what they become, what they cannot do, and how they fail."""

import codecs
import copy

import numpy as np
import pytest

from tnn import ConfigError, load_config


@pytest.fixture
def load(tmp_path):
    def load(source, **vars):
        path = tmp_path / "mine.lua"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return load_config(path, **vars)

    return load


@pytest.mark.filterwarnings("error")
def test_a_misspelt_variable_is_warned_of_and_a_spare_one_is_not(load):
    source = "return {dim = vars.hidden or 3}"
    assert load(source, vocab=5) == {"dim": 3}
    with pytest.warns(UserWarning, match='never reads "hiden". Did you mean "hidden"'):
        load(source, hiden=5)


def test_tables_become_lists_and_dicts(load, tmp_path):
    table = load("""
        local shared = {dim = 4 / 2}
        return {list = {1, "é", true}, empty = {}, mixed = {"a", "b", 1, fallback = "h0.y"}, a = shared, b = shared,
                child = setmetatable({bias = false}, {__index = {bias = true, dim = 3}})}
    """)
    assert table == {
        "list": [1, "é", True],
        "empty": {},
        "mixed": ["a", "b", 1, {"fallback": "h0.y"}],
        "a": {"dim": 2},
        "b": {"dim": 2},
        "child": {"bias": False, "dim": 3},
    }
    assert type(table["a"]["dim"]) is float
    assert table["a"] is not table["b"]
    assert copy.deepcopy(table).origin == str(tmp_path / "mine.lua")


def test_vars_arrive_as_plain_data_and_reads_are_recorded(load):
    table = load(
        "vars.depth = vars.depth or 2; return {n = vars.n, last = vars.dims[#vars.dims], p = vars.path.x[1]}",
        n=np.int64(3),
        dims=(4, 5),
        path={"x": ["é"]},
        unused=1,
    )
    assert table == {"n": 3, "last": 5, "p": "é"}
    assert table.vars_read == {"depth", "n", "dims", "path"}
    assert table.vars_unset == {"depth"}
    assert load("return {train = vars}", lr=0.5, off=False) == {"train": {"lr": 0.5, "off": False}}


@pytest.mark.parametrize("value", [print, object(), 2**70, [{"a": {1, 2}}]])
def test_python_objects_never_reach_lua(load, value):
    with pytest.raises(ConfigError, match=r"vars\.x"):
        load("return {}", x=value)


def test_shipped_names_and_missing_files(tmp_path, monkeypatch):
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped" / "small.lua").write_text("return {shipped = true}")
    monkeypatch.setattr("tnn._config.lua.CONFIGS", tmp_path / "shipped")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()  # such as the output folder of a run
    assert load_config("small") == {"shipped": True}
    (tmp_path / "small.lua").write_text("return {shipped = false}")
    assert load_config("small.lua") == {"shipped": False}
    for path, message in [("smal", 'Did you mean "small"'), ("shipped", "cannot read"), (3, "not 3"), ("\0", "cannot")]:
        with pytest.raises(ConfigError, match=message):
            load_config(path)


TEXT = '-- café\nreturn {\n  name = "é", long = [[a\nb]],\n}\n'


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        b"#!/usr/bin/lua\n-- caf\xe9\n" + TEXT.encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "utf-16-be", "latin-1 comment"],
)
def test_how_the_file_was_saved_changes_nothing(load, saved):
    assert load(saved) == {"name": "é", "long": "a\nb"}


def test_order_and_random_numbers_repeat(load):
    source = """
        local t, by_pairs, by_next = {}, {}, {}
        for letter in ("qwertyuiop"):gmatch(".") do t[letter] = true end
        for key in pairs(t) do table.insert(by_pairs, key) end
        for key in next, t do table.insert(by_next, key) end
        return {t = t, by_pairs = by_pairs, by_next = by_next, draw = math.random(1 << 40)}
    """
    table = load(source)
    assert list(table["t"]) == table["by_pairs"] == table["by_next"] == sorted("qwertyuiop")
    assert load(source) == table


def test_the_whole_of_what_a_config_can_see(load):
    seen = load("""
        local names = {}
        for name in pairs(_G) do names[#names + 1] = name end
        return {names = table.concat(names, " "), dump = ("").dump, io = io, python = python}
    """)
    assert seen == {
        "names": "_G _VERSION assert error getmetatable ipairs math next pairs pcall print rawequal rawget rawlen "
        "rawset select setmetatable string table tonumber tostring type utf8 vars xpcall"
    }


def test_print_goes_to_standard_error_and_cannot_drive_the_terminal(load, capfd):
    load(r'print("\27[2J", 1) return {}')
    assert capfd.readouterr() == ("", "\\x1b[2J  1\n")


def test_an_unknown_name_may_be_tested(load):
    assert load("width = width or 3\nif not verbose then return {dim = width} end") == {"dim": 3}


REFUSALS = {
    "syntax": ("\r\n\r\nreturn {a = = 1}", r"mine\.lua:3: unexpected symbol.*\n  return \{a = = 1\}"),
    "missing var": ("\nreturn {dim = 4 * vars.hidden}", r"(?s)mine\.lua:2: .*not given: vars\.hidden"),
    "error value": ("\nerror({})", r"mine\.lua:2: table"),
    "pairs of nil": ("\nfor _ in pairs(nil) do end", r"mine\.lua:2: bad argument"),
    "python spelling": ("return {\nreverse = True}", r"mine\.lua:2: .*Lua spells it true"),
    "typo": ("local delay = 1\nreturn {c = {'a', 'b', dealy}}", r'mine\.lua:2: the name "dealy" is not defined'),
    "curly quotes": ("return {a = \u201cx\u201d}", "retype this line's quotes"),
    "files": ("io.open('x', 'w')", r"(?s)mine\.lua:1: .*A config has no io"),
    "processes": ("os.execute('true')", "A config has no os"),
    "modules": ("require('os')", "A config has no require"),
    "bytecode": (b"\x1bLuaT", "not Lua source text"),
    "unmarked utf-16": (TEXT.encode("utf-16-le"), "saved as UTF-8"),
    "cut utf-16": (TEXT.encode("utf-16")[:-1], "utf-16.*Save the file as UTF-8"),
    "latin-1 string": (TEXT.encode("latin-1"), "name is not UTF-8"),
    "huge file": (b" " * ((16 << 20) + 1), "16 MiB at most"),
    "no return": ("local t = {}", "returns nothing"),
    "a list": ("return {1, 2}", r"returns \[1, 2\]"),
    "hole": ("return {c = {{'a', nil, 1}}}", r"c\[1\]\[2\] is nil"),
    "position 0": ("return {c = {[0] = 1}}", r"c has the key \[0\]"),
    "function": ("return {a = {b = print}}", r"a\.b is a function"),
    "computed fields": ("return setmetatable({}, {__index = print})", "cannot be listed"),
    "cycle": ("local t = {} t.me = t return t", "me is a table that contains itself"),
    "deep": ("local t = {} for i = 1, 100000 do t = {t} end return {t = t}", "more than 200 deep"),
    "deep by sharing": ("local t = {{}} for i = 2, 5000 do t[i] = {t[i - 1]} end return {t = t}", "200 deep"),
    "doubling": ("local t = {} for i = 1, 60 do t = {t, t} end return {t = t}", "expands to more than"),
    "shared string": ("local s, t = ('x'):rep(1e7), {} for i = 1, 1e5 do t[i] = s end return {t = t}", "expands to"),
    "endless": ("\nwhile true do end", r"mine\.lua:2: still running after .* instructions"),
    "endless pcall": ("while true do pcall(function() while true do end end) end", "still running"),
    "recursion": ("local function f() return 1 + f() end f()", "stack overflow|not enough memory"),
    "huge string": ("return {s = ('x'):rep(1 << 30)}", "may use 128 MiB"),
    "growing table": ("local t = {} while true do t[#t + 1] = {} end", "may use 128 MiB"),
    "slow pattern": ("(('a'):rep(60)):find(('a*'):rep(30) .. 'b')", "still running after 5 s"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(load, case):
    source, message = REFUSALS[case]
    with pytest.raises(ConfigError, match=message):
        load(source)
