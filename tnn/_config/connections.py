"""The syntax of a connection."""

import re
from dataclasses import dataclass
from typing import Any

from tnn._errors import ConfigError, quoted, suggest

INPUT, OUTPUT = "<input>", "<output>"
LARGEST_OFFSET = 10_000_000
LONGEST_NAME = 1_000

_NAME = r"[^.\[\]<>]+"
_END = re.compile(rf"({_NAME}|{INPUT}|{OUTPUT})(?:\.({_NAME})|\[(-?[0-9]{{1,18}})\])?")


@dataclass(frozen=True)
class End:
    layer: str
    port: str | int | None


@dataclass(frozen=True)
class WrittenConnection:
    """A connection as written: its names are not looked up yet."""

    source: End
    target: End
    offset: int
    fallback: End | None


def check_name(name: str, what: str) -> None:
    if not re.fullmatch(_NAME, name):
        raise ConfigError(f"the {what} {quoted(name)} has an empty name, or one that holds one of .[]<>. Rename it.")
    if len(name) > LONGEST_NAME:
        raise ConfigError(f"the {what} {quoted(name)} has a name of over {LONGEST_NAME:,} characters. Shorten it.")


def show(entry: Any) -> str:
    """A connection in Lua's notation, for messages."""
    if not isinstance(entry, list):
        return quoted(entry)
    parts = [
        ", ".join(f"{quoted(key)[1:-1]} = {quoted(value)}" for key, value in item.items())
        if isinstance(item, dict)
        else quoted(item)
        for item in entry[:6]
    ]
    return "{" + ", ".join(parts) + "}"


def parse_connection(entry: Any) -> WrittenConnection:
    options: dict[str, Any] = {}
    if isinstance(entry, list) and entry and isinstance(entry[-1], dict):
        *entry, options = entry
    if not isinstance(entry, list) or len(entry) not in (2, 3):
        raise ConfigError('is not a connection. Write {"from.port", "to.port"}, with an offset third if there is one.')
    for option in options.keys() - {"fallback"}:
        hint = "The offset is the third item." if option == "offset" else suggest(option, ["fallback"])
        raise ConfigError(f"has the unknown option {quoted(option)}. {hint}")
    offset = entry[2] if len(entry) == 3 else 0
    if isinstance(offset, float) and offset.is_integer():
        offset = int(offset)
    if not isinstance(offset, int) or isinstance(offset, bool):
        raise ConfigError(f"has the offset {quoted(offset)}. An offset is a whole number of steps, such as 1 or -2.")
    if abs(offset) > LARGEST_OFFSET:
        raise ConfigError(f"has an offset whose margin cannot fit in memory. Keep it within {LARGEST_OFFSET:,} steps.")
    fallback = options.get("fallback")
    return WrittenConnection(
        _parse_end(entry[0]), _parse_end(entry[1]), offset, None if fallback is None else _parse_end(fallback)
    )


def _parse_end(text: Any) -> End:
    match = _END.fullmatch(text) if isinstance(text, str) else None
    if not match:
        nested = " A connection sees only its own level of a nested Graph." if str(text).count(".") > 1 else ""
        raise ConfigError(f'has {quoted(text)} for a port. Write "layer", "layer.port" or "layer[1]".{nested}')
    layer, name, number = match.groups()
    if number is not None and int(number) < 1:
        raise ConfigError(f"names port {number}, but ports count from 1. The first is {quoted(layer + '[1]')}.")
    return End(layer, name if number is None else int(number))
