"""A lasting front beside a network, for a stream."""

from typing import Any, NamedTuple

import numpy as np

from tnn._engine.checks import ALL
from tnn._engine.memory import Sizes
from tnn._engine.network import BaseNetwork, beside
from tnn._engine.state import StateSnapshot
from tnn._primitives.types import Key


class Bookmark(NamedTuple):
    state: StateSnapshot
    noise_counter: int


class Follower:
    """It has a state of its own and fixed outputs, and takes its sizes and first row from the network at each call."""

    def __init__(self, net: BaseNetwork, outputs: tuple[Key, ...], noise_counter: int) -> None:
        self._net, self._outputs = net, outputs
        self._front = beside(net, net.batch_size, net.chunk_size, noise_counter)

    def push(self, feed: Any) -> dict[Key, np.ndarray]:
        """Emit all the steps of a feed that is no longer than the network's chunk."""
        front, net = self._front, self._net
        front._sizes, front._first_row, net._frame = net._sizes, net._first_row, None
        return front._propagate(feed, None, False, self._outputs, ALL, net._sizes)

    def propagate(self, feed: dict[Key, np.ndarray], steps: int, chunk_size: int) -> dict[Key, np.ndarray]:
        """Emit so many steps, with the plan for that chunk size. Any others that are fed are their look-ahead."""
        front, net = self._front, self._net
        rows, _, lookahead = net._sizes
        front._sizes, front._first_row, net._frame = Sizes(rows, chunk_size, lookahead), net._first_row, None
        sizes = Sizes(rows, net._model.whole_periods(steps), lookahead)
        return front._propagate(feed, None, False, self._outputs, ALL, sizes)

    def bookmark(self) -> Bookmark:
        return Bookmark(self._front._carried.snapshot(), self._front._noise_counter)

    def go_to(self, bookmark: Bookmark) -> None:
        self._front._carried.put_back(bookmark.state)
        self._front._noise_counter = bookmark.noise_counter
