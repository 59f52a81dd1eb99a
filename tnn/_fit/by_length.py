"""Batching whole sequences so that little is padding, and no more by length than that takes.

Sequences come in a random order, and are sorted only within a *pool* of some batches' worth. A small pool gives each
batch a fair sample of the data. A large one gives it sequences of one length, which a row with room for few needs.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tnn._sequences.packing import Piece

_POOLS = (1, 4, 16, 64)  # in batches
_TOLERATED_PADDING = 0.05

Pieces = np.ndarray  # (pieces, 5): one feed's, with the fields of `Piece` as columns.


def steps_in(pieces: Pieces) -> int:
    columns = Piece(*pieces.T)
    return int(np.max(columns.at + columns.steps))


def in_fewest_rows(pieces: Pieces, period: int) -> Pieces:
    """The same whole sequences in a feed that is no taller. Each row is filled before the next is begun."""
    height, placed, row, at = steps_in(pieces), [], 0, 0
    for piece in sorted(map(Piece._make, pieces.tolist()), key=lambda piece: -piece.steps):
        if at + piece.steps > height:
            row, at = row + 1, 0
        placed.append(piece._replace(row=row, at=at))
        at += -(-piece.steps // period) * period
    return np.array(placed) if row < np.max(Piece(*pieces.T).row) else pieces


@dataclass
class WholeBatches:
    """A batch has `chunk` steps at most, or those of its longest sequence. Sequences start on multiples of `period`."""

    lengths: np.ndarray
    rows: int
    chunk: int
    period: int

    def __post_init__(self) -> None:
        self._rounded = -(-self.lengths // self.period) * self.period
        self._shares = np.minimum(self._rounded, self.chunk) / (self.rows * self.chunk)  # Of a batch, roughly.
        order = np.random.RandomState(0).permutation(np.flatnonzero(self.lengths))
        trial = order[np.cumsum(self._shares[order]) <= 2 * _POOLS[-1]]
        self._pool = next(
            (pool for pool in _POOLS[:-1] if self._padding(trial, pool) <= _TOLERATED_PADDING), _POOLS[-1]
        )

    def lay_out(self, order: np.ndarray) -> list[Pieces]:
        """Within a pool, the batches of the longest sequences come first."""
        return list(self._batches(order, self._pool))

    def _padding(self, order: np.ndarray, pool: int) -> float:
        batches = list(self._batches(order, pool))
        return 1 - self._rounded[order].sum() / (self.rows * sum(map(steps_in, batches)))

    def _batches(self, order: np.ndarray, pool: int) -> Iterator[Pieces]:
        waiting = np.zeros(0, np.int64)
        for arrivals in np.split(order, np.flatnonzero(np.diff(np.cumsum(self._shares[order]) // pool)) + 1):
            waiting = np.concatenate([waiting, arrivals])
            waiting = waiting[np.argsort(self._rounded[waiting], kind="stable")]
            numbers, sizes, left = waiting.tolist(), self._rounded[waiting].tolist(), self._shares[waiting].sum()
            while left >= 1:  # The rest waits for more, so that only the last batch of all is short.
                yield (pieces := self._take_batch(numbers, sizes))
                left -= self._shares[pieces[:, 0]].sum()
            waiting = np.array(numbers, np.int64)
        while numbers:
            yield self._take_batch(numbers, sizes)

    def _take_batch(self, numbers: list[int], sizes: list[int]) -> Pieces:
        """The emptiest row takes the longest sequence that fits, until none does. The lists are sorted by size."""
        height, ends, taken = max(self.chunk, sizes[-1]), [(0, row) for row in range(self.rows)], []
        while fitting := bisect_right(sizes, height - ends[0][0]):
            at, row = ends[0]
            heapq.heapreplace(ends, (at + sizes.pop(fitting - 1), row))
            taken.append((numbers.pop(fitting - 1), row, at, 0))
        placed = np.array(taken)
        return np.column_stack([placed, self.lengths[placed[:, 0]]])
