"""The cache of built kernels, and folders that misbehave. A process loads a kernel once, so most start a new one."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from new_process import python

import tnn
from tnn._runtimes import cache
from tnn._runtimes.native import building, targets

USE = """
import math, tnn
wires = [("<input>.x", "t"), ("t", "<output>.y")]
config = {"inputs": {"x": 1}, "layers": {"t": {"type": "Tanh"}}, "connections": wires}
try:
    y = tnn.Network(config, backend="native").propagate({"x": [[[1.0]]]})["y"].item()
    print("right" if abs(y - math.tanh(1)) < 1e-6 else y)
except tnn.DeviceError as error:
    print(error)
"""
NO_COMPILER = "from tnn._runtimes.native import building; building._build = None\n"
UNIT = building.Unit('__attribute__((visibility("default"))) int answer(void) { return 42; }', "c", ("answer",), False)


def assert_right(result):
    assert (result.returncode, result.stdout) == (0, "right\n"), result.stderr


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TNN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    return tmp_path / "cache"


def test_a_first_compile_shows_progress_and_needs_no_tool_of_the_systems(tmp_path):
    first, second = python(USE, PATH="/nonexistent"), python(NO_COMPILER + USE)
    assert_right(first), assert_right(second)
    assert re.fullmatch(r"TNN is compiling kernels for .*\n(  [123] of 3, after [\d.]+ s\n){3}", first.stderr)
    assert second.stderr == ""
    assert not list((tmp_path / "tmp").iterdir())


def test_a_cache_that_is_shared_and_then_damaged(cache_dir):
    with ThreadPoolExecutor() as pool:
        for result in pool.map(python, [USE] * 3):
            assert_right(result)
    assert_right(python(NO_COMPILER + USE))
    entries = list(cache_dir.glob("kernels/*"))
    assert len(entries) == 3
    for entry, damage in zip(
        entries, [lambda data: b"", lambda data: data[:-900] + bytes(500) + data[-400:]], strict=False
    ):
        entry.write_bytes(damage(entry.read_bytes()))
    entries[2].write_bytes(entries[1].read_bytes())
    assert_right(python(USE))
    assert_right(python(NO_COMPILER + USE))


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder under a file
    assert_right(python(USE, TNN_CACHE_DIR=tmp_path / "file" / "cache"))


@pytest.mark.parametrize("room", [100, 30_000])
def test_a_full_disk_is_named_and_leaves_nothing_that_does_harm_later(room):
    """The first stops the source being written, and the second only the larger sources."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))\n"
    result = python(limit + USE)
    assert re.search(r"has room.*TMPDIR(?s:.*)File too large", result.stdout), result.stderr
    assert_right(python(USE))


def test_a_folder_that_is_mounted_noexec_gives_way_to_the_other(tmp_path, monkeypatch):
    def load(path, real=building.ctypes.PyDLL):
        if any(path.startswith(str(folder)) for folder in forbidden):
            raise OSError(f"{path}: failed to map segment from shared object")
        return real(path)

    [library] = building.libraries(targets.this_machine(), [UNIT])
    monkeypatch.setattr(building.ctypes, "PyDLL", load)
    for forbidden in [tmp_path / "tmp"], [tmp_path / "cache"]:  # noqa: B007
        assert building.load(library).answer() == 42
    forbidden = [tmp_path]
    with pytest.raises(tnn.DeviceError, match=r"(?s)not mounted noexec: point TMPDIR.*failed to map"):
        building.load(library)


def test_the_key_holds_the_source_the_compiler_its_flags_and_the_processors_features(cache_dir, monkeypatch):
    target, counts = targets.this_machine(), []

    def build(target=target, unit=UNIT):
        building.libraries(target, [unit])
        counts.append(len(list(cache_dir.glob("kernels/*"))))

    build(), build()
    build(unit=UNIT._replace(source=UNIT.source.replace("42", "43")))
    sibling = replace(target)  # The same flags, on a machine that shares the home folder.
    vars(sibling)["features"] = target.features[:-1]
    build(sibling)
    monkeypatch.setattr(building, "_FLAGS", building._FLAGS + " -g")
    build()
    monkeypatch.setattr(building, "compiler", lambda: "a later one")
    build()
    assert counts == [1, 1, 2, 3, 4, 5]


def test_a_missing_compiler_is_named():
    hiding = "import sys; sys.modules['ziglang'] = None\n"
    assert "pip install ziglang" in python(hiding + USE).stdout


def test_a_machine_that_is_not_served_is_told_what_to_do():
    posing = "import platform; platform.machine = lambda: 'riscv64'\n"
    assert re.search('not riscv64 under linux.*backend="opencl"', python(posing + USE).stdout)


def test_an_entry_is_read_whole_or_not_at_all(cache_dir):
    parts = {"a/b": b"first", "c": b"second"}
    assert cache.write_entry("section", "key", parts)
    [entry] = cache_dir.glob("section/*")
    good = entry.read_bytes()
    assert cache.read_entry("section", "key") == parts
    for position in range(len(good)):
        for damaged in (good[:position], good[:position] + bytes([good[position] ^ 0x41]) + good[position + 1 :]):
            entry.write_bytes(damaged)
            assert cache.read_entry("section", "key") in ({}, parts)


def test_the_entries_used_longest_ago_go_first(cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 25_000)
    for key in "abc":
        cache.write_entry("section", key, {"data": bytes(10_000)})
    for entry in cache_dir.glob("section/*"):
        os.utime(entry, (0, 0))
    for key in "ac":
        cache.read_entry("section", key)
    cache.trim("section")
    assert [bool(cache.read_entry("section", key)) for key in "abc"] == [True, False, True]
