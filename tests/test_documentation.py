"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from own_types import forget_own_types  # noqa: F401

import tnn
from tnn._cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(*languages):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, *languages)], ids=lambda p: p.name)


@pages_with("python")
def test_python_examples_run_in_order(page, tmp_path):
    run_examples(page, tmp_path)


def run_examples(page, tmp_path):
    for lua in blocks(page, "lua"):
        if named := re.match(r"-- (\w+\.lua)", lua):
            (tmp_path / named[1]).write_text(lua)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pages_with("lua")
def test_lua_examples_are_networks(page, tmp_path):
    for python in blocks(page, "python"):
        if plugin := re.match(r"# (\w+\.py)\n", python):
            (tmp_path / plugin[1]).write_text(python)
            runpy.run_path(str(tmp_path / plugin[1]))
    for lua in blocks(page, "lua"):
        (tmp_path / "example.lua").write_text(lua)
        assert tnn.Network(tnn.load_config(tmp_path / "example.lua", vocab=11), backend="numpy").outputs


@pages_with("sh", "bash", "console")
def test_commands_parse(page):
    lines = "\n".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ")
    for command in re.findall(r"^(?:\$ )?(?:mpiexec .*? )?(?:\.venv/bin/)?tnn ([^|<>\n]*)", lines, re.MULTILINE):
        assert "run" in build_parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], file


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
