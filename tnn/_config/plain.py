"""Copies a table into plain data: what JSON can hold, so that a model file can store it."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tnn._config.lua import how_to_give, load_config
from tnn._errors import ConfigError, printable, quoted

Config = Mapping[str, Any] | str | os.PathLike[str]

DEEPEST = 100
MOST_ITEMS = 2_000_000


class Origin(NamedTuple):
    """Where a table came from, for messages."""

    name: str = "config"
    vars_unset: frozenset[str] = frozenset()

    def explain(self, problem: str) -> str:
        message = f"{self.name}: {problem}"
        if self.vars_unset and "needs the option" in problem:
            message += "\n" + how_to_give(self.vars_unset)
        return message


def plain_table(config: Config) -> tuple[dict[str, Any], Origin]:
    """A private copy of the table, and where it came from."""
    if isinstance(config, str | os.PathLike):
        config = load_config(config)
    origin = printable(getattr(config, "origin", "config"))
    if not isinstance(config, Mapping):
        raise ConfigError(f"A config is a dict with inputs, layers and connections, or a path; got {quoted(config)}.")
    items = 0

    def copy(value: Any, path: tuple[object, ...]) -> Any:
        nonlocal items
        items += 1
        if len(path) > DEEPEST:
            raise ConfigError(f"{origin}: tables nest more than {DEEPEST} deep. Does one contain itself?")
        if items > MOST_ITEMS:
            raise ConfigError(f"{origin}: the table has more than {MOST_ITEMS:,} entries. Describe a smaller network.")
        if type(value) in (str, bool):  # Most entries, so they skip the slower tests.
            return value
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return [copy(item, (*path, number)) for number, item in enumerate(value, 1)]
        if isinstance(value, Mapping):
            if all(isinstance(key, str) for key in value):
                return {key: copy(item, (*path, key)) for key, item in value.items()}
            if set(value) == set(range(1, len(value) + 1)):
                return copy([value[number] for number in sorted(value)], path)
            problem = f"has the key {quoted(next(key for key in value if not isinstance(key, str)))}. Keys are strings"
        elif isinstance(value, int) and value.bit_length() > 1000:
            problem = "is a number with hundreds of digits. Use a smaller one"
        elif isinstance(value, float) and not math.isfinite(value):
            problem = f"is {value}. Give a finite number"
        elif value is None or isinstance(value, str | int | float):
            return value
        else:
            problem = f"is a {type(value).__name__}. A config holds only numbers, strings, booleans, lists and dicts"
        raise ConfigError(f"{origin}: {printable('.'.join(map(str, path))[:300]) or 'the table'} {problem}.")

    return copy(config, ()), Origin(origin, getattr(config, "vars_unset", frozenset()))
