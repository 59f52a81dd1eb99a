"""How a message names an option: as a command's flag, or as a keyword where there is no command."""

from collections.abc import Callable

from tnn._errors import quoted

Spelling = Callable[..., str]


def flag(name: str, value: object = None) -> str:
    return "--" + name.replace("_", "-") + ("" if value is None or value is True else f" {value}")


def keyword(name: str, value: object = None) -> str:
    return name + ("" if value is None else f"={quoted(value)}")
