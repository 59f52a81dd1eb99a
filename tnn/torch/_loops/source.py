"""From a function's code to its syntax tree and back. A tree counts only if it compiles to the code that is running."""

from __future__ import annotations
import __future__

import ast
import copy
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda
SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef


class Source(NamedTuple):
    code: CodeType
    tree: Definition
    owner: str  # The class that it stands in, which private names are mangled with.
    imported: tuple[str, ...]  # Python compiles a call of a module's function in a way of its own.

    @staticmethod
    def of(code: CodeType, scope: dict[str, Any]) -> Source | None:
        definitions, imported = _parsed("".join(linecache.getlines(code.co_filename, scope)))
        for tree, owner in definitions.get((code.co_name, code.co_firstlineno), ()):
            for names in imported, ():  # A notebook compiles each statement on its own.
                source = Source(code, copy.deepcopy(tree), owner, names)
                if _essence(source.compiled(source.tree)) == _essence(code):
                    return source
        return None

    def compiled(self, tree: Definition) -> CodeType:
        """With the same free variables. Nothing runs, so decorators and defaults do not matter."""
        code, imports = self.code, "".join(f"import {name}\n" for name in self.imported)
        free = ", ".join(name for name in code.co_freevars if name != "__class__")
        module: Any = ast.parse(f"{imports}def outer({free}):\n class ____{self.owner}: pass")
        module.body[-1].body[0].body = [ast.Expr(tree) if isinstance(tree, ast.Lambda) else tree]
        flags = code.co_flags & __future__.annotations.compiler_flag
        with warnings.catch_warnings(action="ignore"):
            whole = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
        return next(own for own in codes_within(whole) if own.co_qualname.endswith(f"____{self.owner}.{code.co_name}"))


@lru_cache(64)
def _parsed(text: str) -> tuple[dict[tuple[str, int], list[tuple[Definition, str]]], tuple[str, ...]]:
    """A file's functions by name and first line, each with its class, and the names that the file imports."""
    definitions: dict[tuple[str, int], list[tuple[Definition, str]]] = {}
    imported = set()
    try:
        with warnings.catch_warnings(action="ignore"):
            waiting: list[tuple[ast.AST, str, bool]] = [(ast.parse(text), "", True)]
    except SyntaxError:
        return {}, ()
    while waiting:
        node, owner, is_global = waiting.pop()
        if isinstance(node, Definition):
            line = min(own.lineno for own in (node, *getattr(node, "decorator_list", ())))
            definitions.setdefault((getattr(node, "name", "<lambda>"), line), []).append((node, owner))
        elif isinstance(node, ast.alias) and is_global and node.name != "*":
            imported.add(node.asname or node.name.partition(".")[0])
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        is_global &= type(node) not in SCOPES
        waiting += [(child, owner, is_global) for child in ast.iter_child_nodes(node)]
    return definitions, tuple(imported)


def codes_within(code: CodeType) -> Iterator[CodeType]:
    for own in reversed(code.co_consts):  # A function's own code follows that of its defaults.
        if isinstance(own, CodeType):
            yield own
            yield from codes_within(own)


def _essence(code: CodeType) -> object:
    plain = (own.rpartition("<locals>.")[2] if type(own) is str else own for own in code.co_consts)  # A class's name.
    constants = [_essence(own) if isinstance(own, CodeType) else (type(own), own) for own in plain]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars, constants
