"""Imports run one way, and private parts stay private."""

import ast
import re
from pathlib import Path

import networkx as nx

import tnn

PACKAGE = Path(__file__).parents[1] / "tnn"
# A part may import those on earlier lines.
ORDER = """
_errors _resources _flags _log _encodings
_config _primitives _text_table
ops
layers
_graph
_plan
_codegen
_runtimes
_engine
_model_file _sequences _made_up _search
_optimizers _mpi
_network
_load
_training
lm _fit _explain _check
decode interop
torch
_cli
__init__ __main__
"""
LEVEL = {part: level for level, line in enumerate(ORDER.strip().splitlines()) for part in line.split()}
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports():
    for importer, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                    stems = name, name.rpartition(".")[0]
                    options = [option for stem in stems for option in (stem, f"{stem}.__init__") if option in MODULES]
                    yield from ((importer, option) for option in options[:1])


def test_parts_import_only_those_below_them():
    parts = {(importer.split(".")[1], imported.split(".")[1]) for importer, imported in imports()}
    assert ("_plan", "_graph") in parts
    assert [(a, b) for a, b in sorted(parts) if a != b and LEVEL[a] <= LEVEL[b]] == []


def test_no_runtime_knows_another_and_only_their_table_names_them():
    own = {name: name.split(".")[2] for name in MODULES if re.match(r"tnn\._runtimes\.(native|opencl|numpy)\.", name)}
    strangers = {
        (a, own[b]) for a, b in imports() if b in own and a.startswith("tnn._runtimes") and own.get(a) != own[b]
    }
    assert {importer for importer, _ in strangers} == {"tnn._runtimes.selection"}


def test_modules_form_no_cycle():
    assert list(nx.simple_cycles(nx.DiGraph(imports()))) == []


def private_names(thing):
    names = {*vars(thing), *(name for base in type(thing).__mro__ for name in vars(base))}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def touched(source, names):
    """The lines that name one of these attributes on anything but `self`, or spell it out for getattr."""
    for node in ast.walk(ast.parse(source)):
        is_foreign = isinstance(node, ast.Attribute) and node.attr in names and getattr(node.value, "id", "") != "self"
        if is_foreign or (isinstance(node, ast.Constant) and node.value in names):
            yield node.lineno


def test_only_the_engine_touches_what_is_private_to_a_network_or_to_ranks():
    with tnn.data_parallel() as ranks:
        of_ranks = private_names(ranks)
    of_network = private_names(tnn.Network("bidirectional_tagger", backend="numpy"))
    assert list(touched("net._model\nself._model\ngetattr(ranks, '_world')", of_network | of_ranks)) == [1, 3]
    for path in (
        path for folder in ("tnn", "benchmarks", "examples") for path in (PACKAGE.parent / folder).rglob("*.py")
    ):
        names = (set() if path.parent.name == "_engine" else of_network) | (set() if path.stem == "_mpi" else of_ranks)
        assert not list(touched(path.read_text(), names)), path
    # The one subclass of the engine's network could reach them through `self`.
    assert not re.search(rf"\.({'|'.join(of_network)})\b", (PACKAGE / "_network.py").read_text())
