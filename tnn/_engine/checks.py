"""Checks on the arguments that users pass."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from tnn._errors import TNNError, quoted, suggest
from tnn._runtimes.host import MOST_THREADS
from tnn._runtimes.interface import VIEW_TYPES

ALL = slice(None)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise TNNError(f"{name} is {quoted(value)}. Give a whole number from {least:,} to {most:,}.")
    return int(value)


def threads(value: Any) -> int | None:
    return None if value is None else whole_number("threads", value, 1, MOST_THREADS)


def number(name: str, value: Any, least: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_within(value, least, below):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise TNNError(f"{name} is {quoted(value)}. Give a finite number that is at least {least:g}{limit}.")
    return float(value)


def _is_within(value: Real, least: float, below: float) -> bool:
    try:
        return least <= float(value) < below
    except OverflowError:
        return False


def choice(name: str, value: Any, known: Iterable[Any]) -> Any:
    known = list(known)
    if not isinstance(value, (str, Integral)) or value not in known:
        raise TNNError(f"There is no {name} {quoted(value)}. {suggest(value, known)}")
    return value


def numbers(what: str, value: Any) -> np.ndarray:
    """Any array of real numbers: lists, other dtypes and strided views too."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TNNError(f"{what} is not a rectangular array of numbers: {quoted(error)}. Pad it to one.") from error
    if array.dtype.kind not in "biuf":
        raise TNNError(f"{what} holds {array.dtype} values. Give an array of real numbers.")
    return array


def viewable(what: str, value: Any) -> np.ndarray:
    """The same, of a type that a runtime can read as it lies."""
    array = numbers(what, value)
    if array.dtype in VIEW_TYPES:
        return array
    return array.astype(np.int64 if array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64) else np.float64)


def shaped(what: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """An array of exactly this shape, or one number for every element."""
    array = numbers(what, value)
    if array.shape not in (shape, ()):
        raise TNNError(f"{what} has shape {array.shape}. Give it shape {shape}.")
    return np.broadcast_to(array, shape)


def listed(items: Any) -> list[Any]:
    """Several things, or one."""
    if type(items) is np.ndarray and items.ndim == 1:
        return items.tolist()
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def chosen_rows(rows: Any, batch_size: int) -> list[int] | slice:
    if rows is None:
        return ALL
    only = rows[0] if type(rows) is list and len(rows) == 1 else rows
    if type(only) is int and 0 <= only < batch_size:
        return slice(only, only + 1)
    chosen = listed(rows)
    if not all(type(row) is int and 0 <= row < batch_size for row in chosen):
        chosen = [whole_number("A row", row, 0, batch_size - 1) for row in chosen]
    if not chosen or len(set(chosen)) < len(chosen):
        raise TNNError(f"rows is {quoted(chosen)}. List one row or more, each once.")
    return chosen
