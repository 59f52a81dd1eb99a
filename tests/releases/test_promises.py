"""The two promises, held against each release. Run with `make releases`, in a clone that has the history."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from compare import assert_close

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = tomllib.loads((HERE / "releases.toml").read_text())


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    """A folder with all the release's files."""
    commit, folder = RELEASES[request.param]["commit"], tmp_path / request.param
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"This clone lacks {commit}. Run: git fetch --unshallow"
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def python(source, folder, *arguments):
    """Run Python in a folder, with the TNN in `source`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [source, HERE]))}
    subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, env=environment, check=True)


def test_its_names_and_flags_are_all_there(release):
    then, now = ((folder / "tests/data/public_surface.txt").read_text().splitlines() for folder in (release, ROOT))
    optional = r"(, (\*|\w+=.+))*"  # A function may have gained arguments that have defaults.
    patterns = {line: re.escape(line[:-1]) + optional + r"\)" for line in then if line not in now and line[-1] == ")"}
    kept = {line for line, pattern in patterns.items() if any(re.fullmatch(pattern, new) for new in now)}
    assert len(then) > 300 and sorted(set(then) - set(now) - kept) == []


@pytest.mark.parametrize(("backend", "tolerance"), [("numpy", 1e-5), ("opencl", 1e-4)])
def test_a_model_and_a_half_done_run_that_it_saved_go_on_to_the_same_numbers(release, tmp_path, backend, tolerance):
    then, now = tmp_path / "then", tmp_path / "now"
    then.mkdir()
    python(release, then, HERE / "saved_work.py", "start", backend, release)
    shutil.copytree(then, now)
    for source, folder in (release, then), (ROOT, now):
        python(source, folder, HERE / "saved_work.py", "go_on", backend, source)
    expected, found = (dict(np.load(folder / "results.npz")) for folder in (then, now))
    assert len(expected) > 30
    assert_close(found, expected, tolerance)


def test_its_manual_and_its_public_tests_run_on_this_code(release):
    for folder in "tnn", "kernels":
        shutil.rmtree(release / folder)
    # A file's public tests can still run when a private name that it imports has gone.
    for path in (release / "tests").rglob("*.py"):
        source = path.read_text()
        for old, new in RELEASES[release.name].get("moved", {}).items():
            source = source.replace(old, new)
        guard = 'with __import__("contextlib").suppress(ImportError): '
        path.write_text(re.sub(r"^(?=from tnn[\w.]*\._)", guard, source, flags=re.MULTILINE))
    python(
        ROOT, release, "-m", "pytest", "-q", "-p", "earlier_tests", "-n", "auto", "--maxprocesses", "8", "--tb=short"
    )
