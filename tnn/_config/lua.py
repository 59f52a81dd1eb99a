"""Reading a network's table from a Lua file."""

import difflib
import importlib.util
import marshal
import os
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tnn._config import lua_worker
from tnn._config.modules import modules_for, what_can_be_required
from tnn._encodings import marked_encoding
from tnn._errors import ConfigError, printable, quoted, suggest
from tnn._resources import CONFIGS

MAX_FILE_BYTES = 16 << 20
_MAX_WAIT_SECONDS = 60  # for systems where the worker cannot time itself
_WITHHELD = re.compile(
    "io|os|package|require|module|dofile|load|loadfile|loadstring|debug|coroutine|collectgarbage|warn|python"
)
_LUA_SPELLING = {"true": "true", "yes": "true", "false": "false", "no": "false", "none": "nil", "null": "nil"}


class Table(dict[str, Any]):
    """A config's table, which remembers where it came from."""

    origin: str = "config"
    """The path or shipped name as it was typed."""
    vars_read: frozenset[str] = frozenset()
    """The names that the file looked up in `vars`, whether they were given or not."""
    vars_unset: frozenset[str] = frozenset()
    """Those of `vars_read` that were not given."""


def load_config(path: str | os.PathLike[str], /, **vars: object) -> Table:
    """Run a Lua file, or a shipped config given by name, and return its table as a dict.

    The file sees the keyword arguments as `vars.NAME`. It can `require` the shipped modules, such as
    "tnn.language_model", and has no access to files, processes or Python.

        config = tnn.load_config("lstm_lm", vocab=65, hidden=128)
    """
    table = run_config(path, vars)
    for name in sorted(vars.keys() - table.vars_read):
        for meant in difflib.get_close_matches(name, table.vars_unset, n=1, cutoff=0.8):
            message = f"{printable(table.origin)} never reads {quoted(name)}. Did you mean {quoted(meant)}?"
            warnings.warn(message, stacklevel=2)
    return table


def run_config(path: str | os.PathLike[str], vars: Mapping[str, object]) -> Table:
    """`load_config`, with no word about variables that the file never reads."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"A config is the path of a .lua file or the name of a shipped one, not {quoted(path)}.")
    origin = os.fsdecode(path)
    source = _read(origin)
    given = {name.encode(errors="replace"): _to_lua(value, f"vars.{name}", 0) for name, value in vars.items()}
    answer = _run(origin, source, given)
    for line in answer.get("printed", ()):
        print(printable(line), file=sys.stderr)

    vars_read = frozenset(answer.get("vars_read", ()))
    vars_unset = frozenset(name for name in vars_read if vars.get(name) is None)
    if problem := _misspelling(source, answer.get("undefined", []), vars) or answer.get("error"):
        raise ConfigError(_explain(origin, source, problem, vars_unset))
    if not isinstance(answer["value"], dict):
        found = "nothing" if answer["value"] is None else quoted(answer["value"])
        raise ConfigError(
            f"{printable(origin)}: the file returns {found}. "
            "It must end with: return {inputs = ..., layers = ..., connections = ...}"
        )
    table = Table(answer["value"])
    table.origin, table.vars_read, table.vars_unset = origin, vars_read, vars_unset
    return table


def is_shipped(config: object) -> bool:
    """Whether it is a name that `load_config` takes for one of TNN's own."""
    return isinstance(config, str | os.PathLike) and _shipped_file(os.fsdecode(config)) is not None


def how_to_give(vars_unset: frozenset[str]) -> str:
    """The advice for an error that a missing variable may have caused."""
    names = printable(", ".join(f"vars.{name}" for name in sorted(vars_unset)[:20]))
    return f"Read but not given: {names}. Use --set NAME=VALUE, or load_config(path, NAME=VALUE)."


def _shipped() -> dict[str, Path]:
    return {file.stem: file for file in sorted(CONFIGS.glob("*.lua"))}


def _shipped_file(name: str) -> Path | None:
    """A file of the user's comes first."""
    return None if os.path.isfile(name) else _shipped().get(name.removesuffix(".lua"))


def _read(origin: str) -> bytes:
    """The file's text in UTF-8. Stray bytes are left for the worker to judge: in a comment they do no harm."""
    shown = printable(origin)
    try:
        with open(_shipped_file(origin) or origin, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        advice = suggest(Path(origin).stem, _shipped())
        raise ConfigError(f"{shown}: there is no such file, and no shipped config of that name. {advice}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"{shown}: cannot read this config ({reason}). Give the path of a .lua file.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{shown}: a config may be {MAX_FILE_BYTES >> 20} MiB at most. Is this the right file?")
    try:
        raw = raw.decode(marked_encoding(raw) or "utf-8", "surrogateescape").encode(errors="surrogateescape")
    except UnicodeError as error:
        raise ConfigError(f"{shown}: {error}. Save the file as UTF-8.") from None
    if b"\0" in raw or raw.startswith(b"\x1b"):
        raise ConfigError(f"{shown}: this is not Lua source text. Give a .lua file saved as UTF-8.")
    return b"--" + raw if raw.startswith(b"#!") else raw


def _to_lua(value: object, name: str, depth: int) -> object:
    """A variable as plain data, so that no Python object ever reaches Lua."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if depth > lua_worker.MAX_DEPTH:
        raise ConfigError(f"{printable(name[:80])} contains itself or is nested too deep. Pass plain data.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise ConfigError(f"{printable(name)} does not fit in Lua's 64-bit integers. Pass a smaller number.")
        return int(value)
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value).encode(errors="surrogatepass")
    if isinstance(value, list | tuple | range):
        return [_to_lua(item, f"{name}[{position}]", depth + 1) for position, item in enumerate(value, 1)]
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {_to_lua(key, name, depth): _to_lua(item, f"{name}.{key}", depth + 1) for key, item in value.items()}
    raise ConfigError(
        f"{printable(name)} is a {type(value).__name__}. Pass numbers, strings, booleans, or lists and dicts of them."
    )


def _run(origin: str, source: bytes, given: dict[bytes, Any]) -> dict[str, Any]:
    lupa = importlib.util.find_spec("lupa")
    if lupa is None or lupa.origin is None:
        raise ConfigError(f"{printable(origin)}: reading Lua needs the package lupa. Run: pip install lupa")
    request = marshal.dumps((str(Path(lupa.origin).parents[1]), source, given, modules_for(source)))
    command = [sys.executable, "-I", "-S", lua_worker.__file__]
    too_slow = {"error": f"still running after {lua_worker.MAX_SECONDS} s. Look for an endless loop or a slow pattern."}
    try:
        worker = subprocess.run(command, input=request, capture_output=True, timeout=_MAX_WAIT_SECONDS)
    except subprocess.TimeoutExpired:
        return too_slow
    except OSError as error:
        return {"error": f"cannot start Python to run Lua ({error}). Pass the table as a dict instead."}
    if sys.platform != "win32" and worker.returncode == -signal.SIGPROF:
        return too_slow
    if worker.returncode or not worker.stdout:
        last_words = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"error": f"Lua stopped with status {worker.returncode} ({last_words}). Simplify the file."}
    return marshal.loads(worker.stdout)


def _misspelling(source: bytes, undefined: list[tuple[int, str]], vars: Mapping[str, object]) -> str | None:
    """Lua reads an unknown name as nil, so `reverse = True` would quietly mean nothing. Testing a name is allowed."""
    lines = source.splitlines()
    for number, name in undefined[:100]:
        line = lines[number - 1].decode(errors="replace") if 0 < number <= len(lines) else ""
        word = rf"\b{re.escape(name)}\b"
        tested = rf"{word}\s*(or\b|and\b|then\b|[=~]=)|(\bnot\s|\btype\(|[=~]=)\s*{word}"
        if _WITHHELD.fullmatch(name) or not re.search(word, line) or re.search(tested, line):
            continue
        if name in vars:
            advice = f"Write vars.{name}."
        elif name.lower() in _LUA_SPELLING:
            advice = f"Lua spells it {_LUA_SPELLING[name.lower()]}."
        else:
            advice = "Check its spelling, define it with `local`, or put it in quotes if it is text."
        return f"config:{number}: the name {quoted(name)} is not defined. {advice}"
    return None


def _explain(origin: str, source: bytes, problem: str, vars_unset: frozenset[str]) -> str:
    """A message of the form file:line: problem, with the line itself and what may have caused it."""
    if problem.endswith("not enough memory"):
        problem += f": a config may use {lua_worker.MAX_MEMORY >> 20} MiB. Look for a table or string that only grows."
    number, lines = 0, source.splitlines()
    if located := re.match(r"config:(\d{1,9}): (.*)", problem, re.DOTALL):
        number, problem = int(located[1]), located[2]
    if problem == "attempt to call a nil value (global 'require')":
        problem = "require cannot load this."
    message = [f"{origin}:{number}: {problem[:500]}" if number else f"{origin}: {problem[:500]}"]
    if 0 < number <= len(lines):
        line = lines[number - 1].decode(errors="replace").expandtabs(2).strip()
        message.append(f"  {line[:200]}")
        if re.search(r"near '<\\\d+>'", problem):
            message.append("Outside strings and comments Lua takes only ASCII: retype this line's quotes and spaces.")
    if problem.startswith("require cannot load ") or "global 'require'" in problem:
        message.append(what_can_be_required())
    elif withheld := re.search(rf"global '({_WITHHELD.pattern})'", problem):
        message.append(f"A config has no {withheld[1]}: it cannot reach outside itself. Pass values in through vars.")
    elif vars_unset and "nil" in problem:
        message.append(how_to_give(vars_unset))
    return "\n".join(map(printable, message))
