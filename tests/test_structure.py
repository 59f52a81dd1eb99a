"""Imports run one way."""

import ast
from pathlib import Path

import networkx as nx

PACKAGE = Path(__file__).parents[1] / "tnn"
# A part may import those on earlier lines.
ORDER = """
_errors _resources _flags _log
_config _primitives _text_table
ops
layers
_graph
_plan
_backends
_engine
_model_file _sequences _made_up
_optimizers _mpi
_network
_load
lm _explain _check
interop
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


def test_modules_form_no_cycle():
    assert list(nx.simple_cycles(nx.DiGraph(imports()))) == []
