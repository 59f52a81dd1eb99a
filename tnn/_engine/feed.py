"""A checked feed, as the arrays that a pass reads and the places that they go to."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tnn._engine.memory import Sizes
from tnn._engine.model import Model
from tnn._engine.state import ChosenRows
from tnn._engine.whole_sequences import WholeSequences
from tnn._plan.layout import Control, Extent, Layout, OfRow
from tnn._plan.stores import FEED, Place, feed_at
from tnn._primitives.time import LABELLED, SPAN
from tnn._primitives.types import PER_SEQUENCE, Key
from tnn._runtimes.numpy.feed import ages_of


class Draws(NamedTuple):
    """Which masks and noise to draw."""

    counter: int
    first_row: int
    noise_key: int


@dataclass(slots=True)
class Feed:
    """An array with no axes stands for every site, or every row."""

    keys: tuple[Key, ...]  # Of the inputs that were given.
    inputs: list[np.ndarray]  # All of the network's, then its contexts. They may be the caller's own arrays.
    sizes: Sizes  # Of the network that it is for.
    rows: int
    steps: int
    emitted: int
    chosen: ChosenRows  # Which of the state's rows it is for,
    marks: np.ndarray  # and their ages and halves.
    flags: np.ndarray
    stops: np.ndarray  # For each row, the step from which it is all padding.
    padding: np.ndarray | None  # (steps, rows), or None if there is none
    has_labels: bool
    draws: Draws
    whole: WholeSequences | None = None  # If the network has ports with one value for each.

    @property
    def extent(self) -> Extent:
        return Extent(self.steps, self.whole.most_in_a_row if self.whole else 1)

    def ages(self, rate: int = 1) -> np.ndarray:
        """(steps, rows): the steps since the sequence began, or -1 for padding. A pass works them out for itself."""
        if self.whole and rate == PER_SEQUENCE:
            return self.whole.ages(self.rows)
        flags = np.broadcast_to(self.flags, (self.steps, self.rows))
        return ages_of(self.marks[0], flags, self.stops, self.emitted)[0][::rate] // rate

    def padding_at(self, rate: int) -> np.ndarray | None:
        return None if self.padding is None or rate == PER_SEQUENCE else self.padding[::rate]

    def ends(self, rate: int) -> np.ndarray:
        """For each row, the step that its next state lies before."""
        return np.broadcast_to(-(-np.minimum(self.stops, self.emitted) // rate), self.rows)

    def places(self, model: Model) -> list[Place]:
        layout, rows, steps = model.layout, self.rows, self.steps
        places = [Place.of(layout.feed.views[key], steps, rows) for key in model.wiring.inputs]
        places += [Place.of(layout.contexts.views[key], 1, rows) for key in model.wiring.contexts]
        places.append(Place.dense(FEED, layout.feed.flags(rows, steps), steps, rows))
        for rate in 1, *layout.other_rates:
            own, space, count = layout.feeds[rate], feed_at(rate), self.extent.at(rate)
            places.append(control_place(rate))
            places.append(Place.dense(space, own.of_rows(rows, count, OfRow.AGE), 2, rows, is_whole=True))
            places.append(Place.dense(space, own.of_rows(rows, count, OfRow.STOP), rows, is_whole=True))
            if rate == PER_SEQUENCE:
                places += [
                    Place.dense(space, own.ages(rows, count), count, rows),
                    Place.of(own.views[SPAN], count, rows),
                ]
                places += [Place.of(own.views[LABELLED], count, rows)] if LABELLED in own.views else []
        return places

    def arrays(self, layout: Layout) -> list[np.ndarray]:
        """For those places."""
        arrays = [*self.inputs, self.flags, self.control(1, layout.feed.pitch, False), self.marks, self.stops]
        for rate in layout.other_rates:
            own = layout.feeds[rate]
            arrays += self.control(rate, own.pitch, False), self.marks
            if self.whole and rate == PER_SEQUENCE:
                end = -(-self.steps // layout.period) * layout.period
                ages, spans, labelled = self.whole.at_their_rate(self.rows, end)
                arrays += [np.array(len(ages)), ages, spans] + [labelled * self.has_labels] * (LABELLED in own.views)
            else:
                arrays.append(np.asarray(-(-self.stops // rate)))
        return arrays

    def control(self, rate: int, pitch: int, accumulate: bool) -> np.ndarray:
        steps, emitted, (counter, first_row, noise_key) = self.steps, self.emitted, self.draws
        if rate == PER_SEQUENCE:
            steps = emitted = self.extent.sequences
        elif rate > 1:
            steps, emitted, counter = -(-steps // rate), -(-emitted // rate), -(-counter // rate)
        rows, has_labels = self.rows, self.has_labels
        return constant((steps, emitted, counter % 2**32, first_row, noise_key, accumulate, rows, pitch, has_labels))

    def next_marks_place(self, layout: Layout) -> Place:
        origin = layout.feed.of_rows(self.rows, self.steps, OfRow.NEXT_AGE)
        return Place.dense(FEED, origin, 2, self.rows, is_whole=True)

    def require_whole_sequences(self, model: Model, outputs: Iterable[Key]) -> None:
        """If these outputs need them."""
        if self.whole and (pooled := [key for key in outputs if key in model.per_sequence]):
            self.whole.require(pooled[0], self.sizes.chunk)
            for key, ids in zip(model.wiring.inputs, self.inputs, strict=False):
                if key in model.needs.ctc_layers and key in self.keys:
                    self.whole.check_labels(key, ids.astype(np.int64), model.needs.ctc_layers[key])


@lru_cache(maxsize=1024)
def constant(numbers: int | tuple[int, ...]) -> np.ndarray:
    """Making a small array takes a tenth as long as a whole small call."""
    return np.array(numbers, np.int64)


def control_place(rate: int) -> Place:
    return Place.dense(feed_at(rate), 0, len(Control), is_whole=True)
