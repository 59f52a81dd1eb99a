"""The two promises, held against each release. They need a clone that has the history."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compare import assert_close
from test_documentation import blocks, run_examples

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = {"1.0": "e4099d6", "1.1": "e2d2d7f"}
LAST = pytest.mark.parametrize("release", [max(RELEASES)], indirect=True)


@pytest.fixture
def release(request, tmp_path):
    """A folder with all the release's files."""
    commit, folder = RELEASES[request.param], tmp_path / request.param
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"This clone lacks {commit}. Run: git fetch --unshallow"
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def python(source, folder, *arguments):
    """Run Python in a folder, with the TNN in `source`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [source, HERE]))}
    subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, env=environment, check=True)


@LAST
def test_its_names_and_flags_are_all_there(release):
    then, now = ((folder / "tests/data/public_surface.txt").read_text().splitlines() for folder in (release, ROOT))
    optional = r"(, (\*|\w+=.+))*"  # A function may have gained arguments that have defaults.
    parts = (re.fullmatch(r"(.*?)((?:, \*\*\w+)?\))", line) for line in then if line not in now)
    patterns = {own[0]: re.escape(own[1]) + optional + re.escape(own[2]) for own in parts if own}
    kept = {line for line, pattern in patterns.items() if any(re.fullmatch(pattern, new) for new in now)}
    options = next(set(line.split()) for line in now if line.startswith("layer options "))
    kept |= {line for line in then if set(line.split()) <= options}
    assert len(then) > 300 and sorted(set(then) - set(now) - kept) == []


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_the_models_and_half_done_runs_that_it_saved_go_on_to_the_same_numbers(release, tmp_path):
    (tmp_path / "saved").mkdir()
    python(release, tmp_path / "saved", HERE / "saved_work.py", "start", "numpy", release, release.name)

    def results(source, backend):
        folder = shutil.copytree(tmp_path / "saved", tmp_path / f"{source.name} on {backend}")
        python(source, folder, HERE / "saved_work.py", "go_on", backend, source, release.name)
        return dict(np.load(folder / "results.npz"))

    expected = results(release, "numpy")
    assert len(expected) > 30
    assert_close(results(ROOT, "numpy"), expected, 1e-5)
    assert_close(results(ROOT, "native"), expected, 1e-4)


@LAST
def test_the_examples_of_its_manual_run_on_this_code(release, tmp_path):
    pages = [page for page in (release / "README.md", *(release / "docs").glob("*.md")) if blocks(page, "python")]
    assert len(pages) > 10
    for page in pages:
        (tmp_path / page.stem).mkdir()
        run_examples(page, tmp_path / page.stem)
