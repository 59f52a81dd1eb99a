"""The stages that go between two rates."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tnn._plan.commands import Align, Retime
from tnn._plan.stores import View
from tnn._primitives.time import SPAN
from tnn._primitives.types import PER_SEQUENCE
from tnn._runtimes.numpy.chunk import ChunkMemory

Largest = Callable[[tuple[Any, ...], np.ndarray], np.ndarray]  # From a run's place and steps, their maximum.

_SHOWN = {"first": slice(1), "last": slice(-1, None), "sum": slice(None), "max": slice(None)}


def retime(stage: Retime, chunk: ChunkMemory, largest: Largest) -> None:
    x, y, shown = _whole(stage.x, chunk), _whole(stage.y, chunk), _SHOWN[stage.mode]
    y[:] = 0
    for step, row, run in _runs(chunk, stage.rate, stage.fine):
        if not stage.pools:
            y[run, row][shown] = x[step, row]
        else:
            terms = x[run, row][shown]
            y[step, row] = largest((stage, step, row), terms) if stage.mode == "max" else terms.sum(0, np.float64)


def align(stage: Align, chunk: ChunkMemory) -> None:
    x, ids, y = (_whole(view, chunk) for view in (stage.x, stage.labels, stage.y))
    runs = zip(*(_runs(chunk, PER_SEQUENCE, rate) for rate in (stage.fine, stage.labels.store.rate)), strict=True)
    y[:] = 0
    for (step, row, run), (_, _, fed) in runs:
        given = ids[fed, row, 0]
        if stage.seed is None and ((given == stage.loss.blank).any() or ((given[1:] >= 0) & (given[:-1] < 0)).any()):
            y[step, row] = -1
            continue
        labels = given[np.logical_and.accumulate((given >= 0) & (given < stage.x.width))]
        classes = np.full(2 * len(labels) + 1, stage.loss.blank)
        classes[1::2] = labels
        scores = x[run, row][:, classes].astype(np.float64)
        before = _reaching(scores, classes) + scores
        loss = -np.logaddexp.reduce(before[-1, -2:])
        if stage.loss.zero_infinity and loss == np.inf:
            continue
        if stage.seed is None:
            y[step, row] = np.maximum(loss, 0)  # Rounding can take the paths' total just past 1.
        elif seed := _whole(stage.seed, chunk)[step, row, 0]:
            shares = np.exp(before + _reaching(scores[::-1, ::-1], classes[::-1])[::-1, ::-1] + loss)
            by_class = np.zeros((stage.x.width, len(scores)))
            np.add.at(by_class, classes, shares.T)
            y[run, row] = -seed * by_class.T


def _reaching(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each frame and state, the log probability of the paths that lead to it, without its own score."""
    reaching, skips = np.full(scores.shape, -np.inf), classes[2:] != classes[:-2]
    reaching[0, :2] = 0
    for frame in range(1, len(scores)):
        last = reaching[frame - 1] + scores[frame - 1]
        row = reaching[frame]
        row[0], row[1:] = last[0], np.logaddexp(last[1:], last[:-1])
        row[2:] = np.logaddexp(row[2:], np.where(skips, last[:-2], -np.inf))
    return reaching


def _whole(view: View, chunk: ChunkMemory) -> np.ndarray:
    own = chunk.at(view.store.rate)
    return own.sites(view, range(own.steps))


def _runs(chunk: ChunkMemory, rate: int, fine: int) -> Iterator[tuple[int, int | slice, slice]]:
    """Each step and row at the slower rate, with its steps at the faster."""
    if rate != PER_SEQUENCE:
        every = rate // fine
        yield from ((step, slice(None), slice(step * every, (step + 1) * every)) for step in range(chunk.steps))
        return
    spans = _whole(chunk.layout.feeds[PER_SEQUENCE].views[SPAN], chunk).astype(int)
    for step, row in np.argwhere(spans[:, :, 1]):
        first, length = spans[step, row]
        yield step, row, slice(first // fine, -(-(first + length) // fine))
