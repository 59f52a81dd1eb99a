"""Completes a feed from its flags, as kernels/feed.cl does."""

import numpy as np

from tnn._flags import Flag
from tnn._plan.layout import INPUTS, Control
from tnn._plan.stores import feed_at
from tnn._primitives.time import LABELLED
from tnn._runtimes.numpy.chunk import ChunkMemory


def ages_of(
    first_ages: np.ndarray, flags: np.ndarray, stops: np.ndarray, emitted: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each site's, as (steps, rows), and those that the rows' next chunk starts with."""
    position, bits = np.arange(len(flags))[:, None], flags.astype(np.int8)
    present = (bits & Flag.HAS_INPUT.value != 0) & (position < stops)
    starts, closes = bits & Flag.SEQ_START.value != 0, (bits & Flag.SEQ_END.value != 0) | ~present
    starts[1:] |= closes[:-1]
    ages = np.where(present, position - np.maximum.accumulate(np.where(starts, position, -first_ages)), -1)
    following = np.concatenate([first_ages[None], np.where(closes, 0, ages + 1)])
    return ages, following[np.minimum(stops, emitted), np.arange(len(first_ages))]


def complete(chunk: ChunkMemory, rate: int) -> None:
    layout, sites = chunk.layout, _sites(chunk, rate)
    if rate > 1:
        full = chunk.at(1)
        chunk.ages[:] = full.ages[::rate] // rate
        if LABELLED in layout.feed.columns:
            sites[:] = _sites(full, 1)[::rate, :, layout.feed.columns[LABELLED]]
        return
    ages, next_ages = ages_of(chunk.marks[0], chunk.flags, chunk.stops, chunk.control[Control.EMITTED])
    chunk.ages[:, :, 0] = ages
    chunk.next_marks[:] = np.minimum(next_ages, layout.state.oldest + next_ages % layout.period), chunk.halves ^ 1
    if LABELLED in layout.feed.columns:
        labelled = chunk.flags.astype(np.int8) & Flag.HAS_LABEL.value != 0
        sites[:, :, layout.feed.columns[LABELLED].start] = labelled * chunk.control[Control.HAS_LABELS]
    sites[ages < 0] = layout.feed.blank()


def _sites(chunk: ChunkMemory, rate: int) -> np.ndarray:
    own = chunk.layout.feeds[rate]
    return chunk.buffers[feed_at(rate)][INPUTS : own.ages(chunk.rows, chunk.steps)].reshape(
        *chunk.flags.shape, own.pitch
    )
