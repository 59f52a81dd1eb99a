"""A chunk's memory as NumPy arrays, and what its feed says of each step and row."""

import copy
import math
from collections.abc import Mapping

import numpy as np

from tnn._plan.layout import Control, Layout, OfRow
from tnn._plan.stores import Store, View, feed_at
from tnn._primitives.parameters import Mask, hash_name


class ChunkMemory:
    """Arrays are (steps, rows, columns), for a span of steps at one rate."""

    def __init__(self, layout: Layout, buffers: Mapping[str, np.ndarray], rate: int) -> None:
        feed, own = buffers[feed_at(rate)], layout.feeds[rate]
        self.layout, self.buffers, self.control = layout, buffers, feed.view(np.int32)
        self.rows, self.steps = rows, steps = int(self.control[Control.ROWS]), int(self.control[Control.STEPS])
        self.ages = feed[own.ages(rows, steps) :][: steps * rows].reshape(steps, rows, 1)
        self.flags = feed[own.flags(rows, steps) :][: steps * rows].reshape(steps, rows)
        self.marks, self.stops, self.next_marks = (
            feed[own.of_rows(rows, steps, first) :].view(np.int32)[: math.prod(shape)].reshape(shape)
            for first, shape in ((OfRow.AGE, (2, rows)), (OfRow.STOP, (rows,)), (OfRow.NEXT_AGE, (2, rows)))
        )
        self.halves = self.marks[1]

    def at(self, rate: int) -> "ChunkMemory":
        return ChunkMemory(self.layout, self.buffers, rate)

    def sites(self, view: View, span: range) -> np.ndarray:
        """The memory itself, whatever the view's shift. Steps below 0 are the left margin."""
        store = view.store
        buffer, pitch = self.buffers[store.space], 0 if store.invariant else store.pitch
        size, step = buffer.itemsize, self.rows * pitch
        shape, start = (len(span), self.rows, view.width), view.origin + store.slot(span.start) * step
        return np.ndarray(
            shape, buffer.dtype, buffer, size * start, (0 if store.transient else size * step, size * pitch, size)
        )

    def read(self, view: View, span: range) -> np.ndarray:
        if not view.shift:
            return self.sites(view, span)
        if view.store.rolls:  # It is read one step at a time.
            shifted = self.sites(view, range(span.start - view.shift, span.stop - view.shift))
        else:
            whole = self.sites(view, range(-view.store.left, self.steps))
            shifted = whole[np.clip(np.array(span) - view.shift + view.store.left, 0, len(whole) - 1)]
        return np.where(self.found(view.shift, span, view.crosses_chunks), shifted, 0)

    def one_row(self) -> "ChunkMemory":
        """For what is loop-invariant."""
        single = copy.copy(self)
        single.rows, single.ages, single.halves = 1, self.ages[:, :1], self.halves[:1]
        return single

    def parameter(self, store: Store) -> np.ndarray:
        """Anything that is shaped like one, as (rows, columns)."""
        return self.flat(store).reshape(store.rows, store.width)

    def flat(self, store: Store) -> np.ndarray:
        return self.buffers[store.space][store.offset : store.offset + store.size]

    def found(self, offset: int, span: range, crosses_chunks: bool = True) -> np.ndarray:
        steps = np.arange(span.start, span.stop)
        later = steps - min(offset, 0)
        inside = (later < self.steps) & (crosses_chunks | (steps >= offset))
        return inside[:, None, None] & (self.ages[np.minimum(later, self.steps - 1)] >= abs(offset))

    def emitted(self, span: range) -> np.ndarray:
        return self.found(0, span) & (np.array(span) < self.control[Control.EMITTED])[:, None, None]

    def ends(self) -> np.ndarray:
        """For each row, the step that its carried state lies before."""
        return np.minimum(self.stops, self.control[Control.EMITTED])

    def draw(self, mask: Mask, steps: np.ndarray | int, rows: np.ndarray, width: int) -> np.ndarray:
        bits = self.random_bits(mask.name, 0 if mask.locked else steps, rows, width)
        return (bits >> 8 >= mask.threshold) * mask.gain

    def random_bits(self, name: str, steps: np.ndarray | int, rows: np.ndarray, width: int) -> np.ndarray:
        """kernels/random.cl must draw the same."""
        bits = np.array([hash_name(name)], np.uint32)
        for part in self.control[Control.NOISE_KEY], int(self.control[Control.COUNTER]) + steps, rows, np.arange(width):
            bits = bits + np.asarray(part).astype(np.uint32) * np.uint32(0x9E3779B9)
            bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
            bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
            bits ^= bits >> 16
        return bits
