"""What an iterator is going to give, without moving it on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_OF_SEQUENCES = {type(own) for each in ([0], (0,), range(1), np.zeros(1)) for own in (iter(each), reversed(each))}


class Column(NamedTuple):
    sequence: Any
    places: range


class Ahead(NamedTuple):
    columns: Any  # A column or, for `zip` and `enumerate`, a list of columns and of such lists.
    steps: int


def ahead_of(items: Iterator[Any]) -> Ahead | None:
    """None unless it goes through sequences, by `zip`, `enumerate` and `reversed`."""
    leaves: dict[int, Column] = {}
    if (columns := _columns_of(items, leaves)) is None or not leaves:
        return None
    return Ahead(columns, min(len(column.places) for column in leaves.values()))


def first_of(columns: Any) -> list[Any]:
    """The leaves of the next item."""
    if isinstance(columns, Column):
        return [columns.sequence[columns.places[0]]]
    return [leaf for own in columns for leaf in first_of(own)]


def _columns_of(items: Any, leaves: dict[int, Column]) -> Any:
    parts: Any = items.__reduce__  # What pickle would be told.
    if type(items) is zip:
        columns = [_columns_of(own, leaves) for own in parts()[1]]
    elif type(items) is enumerate:
        inner, start = parts()[1]
        columns = [Column(range(start, start + 2**62), range(2**62)), _columns_of(inner, leaves)]
    elif type(items) in _OF_SEQUENCES and id(items) not in leaves:
        way, (sequence,), *place = parts()
        if not isinstance(sequence, list | tuple | range | np.ndarray):
            return None
        start = (place and place[0]) or 0  # From Python 3.12 a range gives what is left of it, and None.
        leaves[id(items)] = Column(
            sequence, range(start, len(sequence)) if way is iter else range(start, -1, -1)[: len(sequence)]
        )
        return leaves[id(items)]
    else:
        return None
    return None if any(own is None for own in columns) else columns
