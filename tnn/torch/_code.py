"""What a cell's Python code names. A trace shows only the values that it found there."""

import dis
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tnn.torch._refusals import Location

_FIXED = sys.stdlib_module_names | {"numpy", "tnn", "torch"}
_INSTALLED = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))


def is_users(code: FunctionType | ModuleType) -> bool:
    """An installed package's globals are its own business, such as caches."""
    names = vars(code) if isinstance(code, ModuleType) else code.__globals__
    return not (_is_fixed(names.get("__name__")) or str(names.get("__file__")).startswith(_INSTALLED))


def _is_fixed(module: str | None) -> bool:
    return str(module).partition(".")[0] in _FIXED


@lru_cache(maxsize=256)
def open_classes(kind: type) -> list[type]:
    """It and its bases, but for Python's, PyTorch's and the like."""
    return [base for base in kind.__mro__ if not _is_fixed(base.__module__)]


def members(kind: type) -> Iterator[tuple[str, Any]]:
    """Its attributes and methods, but for those that play no part in a call."""
    for base in open_classes(kind):
        for name, member in vars(base).items():
            if name in ("__call__", "__getattr__", "__getitem__") or not name.startswith(("__", "_abc_")):
                yield name, getattr(member, "fget", member)


@lru_cache(maxsize=1024)
def words(code: CodeType) -> frozenset[str]:
    """All that may be an attribute's name."""
    return frozenset(word for own in _codes(code) for word in (*own.co_names, *own.co_consts) if isinstance(word, str))


def named_outside(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults, its closure, and the globals that it names."""
    yield from ((function.__name__, own) for own in (function.__defaults__, function.__kwdefaults__) if own)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            yield name, cell.cell_contents
    if is_users(function):
        yield from ((name, function.__globals__.get(name)) for name in _globals_named(function.__code__))


@lru_cache(maxsize=1024)
def _globals_named(code: CodeType) -> list[str]:
    instructions = (each for own in _codes(code) for each in dis.get_instructions(own))
    return sorted({each.argval for each in instructions if each.opname == "LOAD_GLOBAL"})


def assignment(functions: Iterable[FunctionType], name: str) -> Location | None:
    """A line that assigns the attribute or, failing that, one that names it."""
    mentions = [
        (function.__name__ != "forward", not each.opname.startswith("STORE"), Location(code.co_filename, line))
        for function in functions
        for code in _codes(function.__code__)
        for each in dis.get_instructions(code)
        if each.argval == name and each.positions and (line := each.positions.lineno)
    ]
    return min(mentions)[2] if mentions else None


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
