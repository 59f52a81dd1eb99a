"""A pytest plugin for running a release's tests, in a folder of the release's name, on this checkout."""

import tomllib
from pathlib import Path

import pytest

import tnn
from tnn._engine import model_of

HERE = Path(__file__).parent
assert Path(tnn.__file__).parents[1] == HERE.parents[1], f"{tnn.__file__} is not this checkout's"

# Release 1.0's tests of the ONNX export ask this, to know which cases to skip.
tnn.Network._needs_whole_sequences = property(lambda net: model_of(net).needs_whole_sequences)


def pytest_make_parametrize_id(val):
    return "bytes" if isinstance(val, bytes) else None  # Gzip's hold the time, on which the workers would disagree.


def pytest_collection_modifyitems(config, items):
    groups = tomllib.loads((HERE / "releases.toml").read_text())[config.rootpath.name]["left_out"]
    starts = tuple(f"tests/{start}" for group in groups for start in group["tests"])
    if unused := [start for start in starts if not any(item.nodeid.startswith(start) for item in items)]:
        raise pytest.UsageError(f"releases.toml leaves out tests that do not exist: {unused}")
    items[:] = [item for item in items if not item.nodeid.startswith(starts)]
