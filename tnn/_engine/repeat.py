"""A stream's calls are nearly all alike: only the inputs and the rows' halves differ from the last call's.

So the last frame runs again with those written over, and nothing else is checked, chosen or laid out anew.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tnn._backends.interface import Buffer
from tnn._engine.feeds import Feed, are_plain_ids
from tnn._engine.model import Model
from tnn._engine.program import Runnable
from tnn._engine.state import ChosenRows, State
from tnn._plan.stores import FEED, View, feed_at
from tnn._primitives.types import Key


class _Places(NamedTuple):
    """Arrays that are the device's own memory."""

    inputs: list[tuple[Key, np.ndarray, int | None]]  # With the limit on an index.
    halves: list[np.ndarray]  # In each rate's feed.
    outputs: list[tuple[Key, np.ndarray, bool]]  # With whether it is an index.


class Repeat:
    def __init__(self, model: Model, forward: Runnable, feed: Feed, buffers: Mapping[str, Buffer]) -> None:
        self.forward = forward
        self._model, self._feed, self._buffers, self._extent = model, feed, buffers, feed.extent
        self._first_ages, self._flags = feed.first_ages.tobytes(), _exactly(feed.flags)

    @staticmethod
    def of(model: Model, forward: Runnable, feed: Feed, buffers: Mapping[str, Buffer]) -> "Repeat | None":
        is_plain = not feed.whole and feed.clocks[1].padding is None
        shares_memory = model.backend.on_host(buffers[FEED]) is not None
        return Repeat(model, forward, feed, buffers) if is_plain and shares_memory else None

    def uses(self, buffers: Mapping[str, Buffer]) -> bool:
        return all(self._buffers.get(space, buffer) is buffer for space, buffer in buffers.items())

    def halves_if_alike(self, given: Any, flags: Any, state: State, chosen: ChosenRows) -> np.ndarray | None:
        """Where these rows start from, if this call differs in nothing else. Nothing is changed."""
        if type(given) is not dict or len(given) != len(self._feed.keys) or _exactly(flags) != self._flags:
            return None
        if (marks := state.marks(chosen))[0].tobytes() != self._first_ages:
            return None
        for key, place, limit in self._places.inputs:
            array = given.get(key)
            if type(array) is not np.ndarray or array.shape != place.shape or array.dtype.kind not in "fiub":
                return None
            if limit and not are_plain_ids(array, limit):
                return None
        return marks[1]

    def run(self, given: Mapping[Key, np.ndarray], halves: np.ndarray) -> dict[Key, np.ndarray]:
        model, forward, places = self._model, self.forward, self._places
        model.backend.wait()
        for key, place, _ in places.inputs:
            place[...] = given[key]
        for place in places.halves:
            place[...] = halves
        forward.executable.run(forward.commands, self._buffers, len(halves), self._extent, model.weights.version.number)
        model.backend.wait()
        return {key: place.astype(np.int64) if is_index else place.copy() for key, place, is_index in places.outputs}

    @cached_property
    def _places(self) -> _Places:
        model, feed, places = self._model, self._feed, _Places([], [], [])
        for key in feed.keys:
            limits, sites = model.needs.limits.get(key), self._sites(model.layout.feed.views[key], feed.steps)
            places.inputs.append((key, sites[:, :, 0], limits.labelled.size) if limits else (key, sites, None))
        for rate, clock in feed.clocks.items():
            start = model.layout.feeds[rate].halves(feed.rows, clock.steps)
            places.halves.append(self._memory(feed_at(rate), start).view(np.int32)[: feed.rows])
        for key, view in self.forward.plan.outputs.items():
            sites, is_index = self._sites(view, model.output_steps(key, feed.emitted)), key in model.index_outputs
            places.outputs.append((key, sites[:, :, 0] if is_index else sites, is_index))
        return places

    def _sites(self, view: View, steps: int) -> np.ndarray:
        return view_of(self._memory(view.store.space, view.origin), view, steps, self._feed.rows)

    def _memory(self, space: str, start: int) -> np.ndarray:
        array = self._model.backend.on_host(self._buffers[space])
        assert array is not None
        return array[start:]


def view_of(flat: np.ndarray, view: View, steps: int, rows: int) -> np.ndarray:
    """(steps, rows, width), in memory that begins at the view's origin."""
    pitch = flat.itemsize * view.store.pitch
    return np.ndarray((steps, rows, view.width), flat.dtype, flat, 0, (rows * pitch, pitch, flat.itemsize))


def _exactly(flags: Any) -> object:
    """Something that is equal only for equal flags."""
    if type(flags) is np.ndarray:
        return flags.shape, flags.dtype, flags.tobytes()
    return None if flags is None else object()
