"""Laying a text out in rows, and cutting chunks from them."""

from dataclasses import dataclass

import numpy as np

from tnn._flags import Flag


@dataclass
class Chunk:
    feed: dict[str, np.ndarray]
    flags: np.ndarray
    pieces: np.ndarray
    """For each step and row, the number of the piece that it belongs to, or -1 for padding."""
    places: np.ndarray
    """For each step and row, how many tokens of the text come before its target, the start token aside."""


class PackedText:
    """Independent pieces of a text, packed end to end into rows of about equal length. Every token is a target once.

    `text` starts with the start token. Piece i predicts `text[bounds[i] + 1 : bounds[i + 1] + 1]`, each token from the
    one before it, so a piece's first input is the last token of the piece before.
    """

    def __init__(self, text: np.ndarray, bounds: np.ndarray, rows: int, order: np.ndarray | None = None) -> None:
        self.rows = rows
        self.pieces = len(bounds) - 1
        self.tokens = len(text) - 1
        self._text, self._bounds = text, bounds
        self._order = np.arange(self.pieces) if order is None else order
        # Where each piece and each row begins, if all the rows were put end to end.
        self._piece_edges = np.concatenate([[0], np.cumsum(np.diff(bounds)[self._order])])
        self._row_edges = self._piece_edges[np.searchsorted(self._piece_edges, even_bounds(text, rows))]
        self.length = int(np.diff(self._row_edges).max())

    def chunk(self, start: int, steps: int, rows: slice = slice(None)) -> Chunk:
        """Up to `steps` steps from `start`. Rows that have ended are padded."""
        places = self._row_edges[:-1][rows] + np.arange(start, min(start + steps, self.length))[:, None]
        live = places < self._row_edges[1:][rows]
        places = np.where(live, places, 0)
        slots = np.searchsorted(self._piece_edges, places, side="right") - 1
        pieces, depths = self._order[slots], places - self._piece_edges[slots]
        sources = self._bounds[pieces] + depths
        flags = int(Flag.HAS_INPUT | Flag.HAS_LABEL) + int(Flag.SEQ_START) * (depths == 0)
        return Chunk(
            {"tokens": self._text[sources].astype(np.int32), "targets": self._text[sources + 1].astype(np.int32)},
            np.where(live, flags, 0).astype(np.int32),
            np.where(live, pieces, -1),
            sources,
        )


def even_bounds(text: np.ndarray, pieces: int) -> np.ndarray:
    """Bounds that cut a continuous text into pieces whose lengths differ by one at most."""
    return np.arange(pieces + 1, dtype=np.int64) * (len(text) - 1) // pieces


def line_bounds(text: np.ndarray) -> np.ndarray:
    """Bounds that make each line a piece. The start token is also the token that ends a line."""
    return np.append(np.flatnonzero(text[:-1] == text[0]), len(text) - 1)


def training_rows(text: np.ndarray, batching: str, rows: int, seed: int, epoch: int) -> PackedText:
    """One epoch's rows: the stream cut evenly, or the lines in an order that depends on seed and epoch alone."""
    if batching == "stream":
        return PackedText(text, even_bounds(text, rows), rows)
    bounds = line_bounds(text)
    # RandomState's output is fixed for all versions of NumPy, so a run can resume after an upgrade.
    return PackedText(text, bounds, rows, np.random.RandomState([seed, epoch]).permutation(len(bounds) - 1))
