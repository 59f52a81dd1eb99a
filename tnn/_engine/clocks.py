"""What a feed says of its steps, at each of a network's rates. Each rate's kernels see it as a feed of their own."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tnn._plan.layout import INPUTS, Control, FeedLayout
from tnn._primitives.time import LABELLED, SPAN
from tnn._primitives.types import Key

Columns = dict[Key, np.ndarray | int]  # What each site holds. They may be the caller's own arrays.

_CONTROL = len(Control)


class Draws(NamedTuple):
    """Which masks and noise to draw."""

    counter: int
    first_row: int
    seed_hash: int

    def at(self, rate: int) -> "Draws":
        return Draws(-(-self.counter // rate), self.first_row, self.seed_hash)


@dataclass
class Clock:
    ages: np.ndarray  # (steps, rows): the steps since the sequence began, or -1 for padding.
    emitted: int
    stops: np.ndarray  # For each row, the step from which it is all padding.
    columns: Columns
    draws: Draws
    padding: np.ndarray | None  # (steps, rows), or None if there is none

    @property
    def steps(self) -> int:
        return len(self.ages)

    @property
    def ends(self) -> np.ndarray:
        """For each row, the step that its next state lies before."""
        return np.minimum(self.stops, self.emitted)

    def slower(self, rate: int) -> "Clock":
        """A step has the flags of the first that it stands for."""
        labelled, draws = self.columns.get(LABELLED, 0), self.draws.at(rate)
        columns: Columns = {LABELLED: labelled if isinstance(labelled, int) else labelled[::rate]}
        padding = None if self.padding is None else self.padding[::rate]
        return Clock(
            self.ages[::rate] // rate, -(-self.emitted // rate), -(-self.stops // rate), columns, draws, padding
        )

    def of_sequences(self, spans: np.ndarray, period: int) -> "Clock":
        """Step n is each row's nth sequence. `spans` has their rows, first steps and lengths, in the order of those."""
        row, first, length = spans
        place = places_of(row)
        shape = place.max(initial=0) + 1, self.ages.shape[1]
        ages, labelled, own = np.full(shape, -1), np.zeros(shape), np.zeros((*shape, 2))
        own[:, :, 0] = -(-self.steps // period) * period
        ages[place, row], own[place, row] = 0, spans[1:].T
        labelled[place, row] = np.broadcast_to(self.columns.get(LABELLED, 0), self.ages.shape)[first + length - 1, row]
        return Clock(ages, shape[0], np.full(shape[1], shape[0]), {LABELLED: labelled, SPAN: own}, self.draws, None)

    def control(self, layout: FeedLayout, dtype: np.dtype, accumulate: bool = False) -> np.ndarray:
        block, (counter, first_row, seed_hash) = np.zeros(_CONTROL, dtype), self.draws
        numbers = counter & 0xFFFFFFFF, first_row, seed_hash, accumulate, self.ages.shape[1], layout.pitch
        block.view(np.uint32)[:_CONTROL] = self.steps, self.emitted, *numbers
        return block

    def lay_out(self, layout: FeedLayout, halves: np.ndarray, block: np.ndarray) -> None:
        steps, rows = self.ages.shape
        ages_start, halves_start = layout.ages(rows, steps), layout.halves(rows, steps)
        block[:_CONTROL] = self.control(layout, block.dtype)
        block[ages_start:halves_start] = self.ages.ravel()
        block[halves_start:].view(np.int32)[: 2 * rows] = np.concatenate([halves, self.stops])
        sites = block[INPUTS:ages_start].reshape(steps, rows, layout.pitch)
        for key, place in layout.columns.items():
            values = self.columns.get(key, 0)
            is_real = not isinstance(values, int) and values.ndim == 3
            sites[:, :, place if is_real or key not in self.columns else place.start] = values
            if is_real and self.padding is not None:
                sites[:, :, place][self.padding] = 0


def places_of(rows: np.ndarray) -> np.ndarray:
    """From the sorted rows of some sequences, each one's number within its row."""
    return np.arange(len(rows)) - np.searchsorted(rows, rows)
