"""What crosses from one chunk to the next."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tnn._engine.checks import ALL, viewable
from tnn._errors import TNNError, quoted
from tnn._plan.layout import StateLayout
from tnn._plan.stores import STATE, Place
from tnn._runtimes.interface import Runtime

AGE = "<age>"

ChosenRows = list[int] | slice


class StateSnapshot(NamedTuple):
    """All of a state as it lies in memory."""

    memory: np.ndarray
    marks: np.ndarray


class State:
    """For some rows, the last steps of each delayed port, and how many of them belong to the row's sequence."""

    def __init__(self, layout: StateLayout, runtime: Runtime, rows: int) -> None:
        self.layout, self.rows = layout, rows
        self.buffer = runtime.allocate(2 * rows * layout.half_size)
        self.chunks = 0  # How many have been started from it.
        self._runtime = runtime
        # Each row's age and half. The array is replaced and never changed, so frames can share it, and an interrupt
        # cannot part the two.
        self._marks = np.stack([np.zeros(rows, np.int64), 2 * np.arange(rows)])

    def marks(self, rows: ChosenRows) -> np.ndarray:
        """These rows' ages and halves."""
        return self._marks if rows is ALL else self._marks[:, rows]

    def move_on(self, rows: ChosenRows, marks: np.ndarray) -> None:
        """To these, which the caller leaves unchanged from now on."""
        if rows is not ALL:
            marks, own = self._marks.copy(), marks
            marks[:, rows] = own
        self._marks = marks

    def restart(self, state: Any) -> list[np.ndarray]:
        """Start all rows from their first halves. Returns a given state's arrays, for a pass to read into those."""
        arrays = self._checked(state, self.rows) if state else {}
        ages = arrays.pop(AGE).reshape(-1) if arrays else np.zeros(self.rows)
        self._marks = np.array([ages, 2 * np.arange(self.rows)], np.int64)
        return list(arrays.values())

    def places(self, half: int) -> list[Place]:
        """Of each port, in every row's first half or in its second."""
        rows, size = self.rows, self.layout.half_size
        return [
            Place(STATE, half * size + store.offset, (store.steps, rows, store.width), (store.width, 2 * size))
            for store in self.layout.stores.values()
        ]

    def reset(self, rows: ChosenRows) -> None:
        self.move_on(rows, self.marks(rows) * [[0], [1]])

    def snapshot(self) -> StateSnapshot:
        size = self.rows * 2 * self.layout.half_size
        return StateSnapshot(self._runtime.read([(self.buffer, 0, size)])[0], self._marks)

    def put_back(self, snapshot: StateSnapshot) -> None:
        self._runtime.write(self.buffer, 0, snapshot.memory)
        self._marks = snapshot.marks

    def get(self, rows: ChosenRows) -> dict[str, np.ndarray]:
        ages, halves = self.marks(rows)
        chosen = self._read(halves)[halves - halves.min()]
        stores = self.layout.stores.values()
        by_row = (
            chosen[:, store.offset : store.offset + store.size].reshape(-1, store.steps, store.width)
            for store in stores
        )
        return self.shown(ages, [np.ascontiguousarray(history.swapaxes(0, 1)) for history in by_row])

    def shown(self, ages: np.ndarray, histories: list[np.ndarray]) -> dict[str, np.ndarray]:
        """As `get` gives it, from what lies in each port's place."""
        state = {AGE: ages[None, :, None].astype(self._runtime.dtype)}
        for (name, store), history in zip(self.layout.stores.items(), histories, strict=True):
            state[name] = within_sequence(history, ages, store.rate)
        return state

    def set(self, state: Any, rows: ChosenRows) -> None:
        halves = self.marks(rows)[1]
        arrays = self._checked(state, len(halves))
        span = self._read(halves)
        for name, store in self.layout.stores.items():
            by_row = arrays[name].swapaxes(0, 1).reshape(len(halves), -1)
            span[halves - halves.min(), store.offset : store.offset + store.size] = by_row
        self._runtime.write(self.buffer, int(halves.min()) * self.layout.half_size, span)
        self.move_on(rows, np.array([arrays[AGE].reshape(-1), halves], np.int64))

    def _read(self, halves: np.ndarray) -> np.ndarray:
        """All halves from the first of these to the last."""
        first, count, size = int(halves.min()), int(np.ptp(halves)) + 1, self.layout.half_size
        return self._runtime.read([(self.buffer, first * size, count * size)])[0].reshape(count, size)

    def _checked(self, state: Any, rows: int) -> dict[str, np.ndarray]:
        shapes = {AGE: (1, rows, 1)} | {name: (s.steps, rows, s.width) for name, s in self.layout.stores.items()}
        if not isinstance(state, Mapping) or set(state) != set(shapes):
            found = list(state) if isinstance(state, Mapping) else state
            raise TNNError(
                f"The state holds {quoted(found)}, but this network's holds {quoted(list(shapes))}. "
                "Give what get_state returned for a network of the same config."
            )
        arrays = {name: viewable(f"The state {quoted(name)}", state[name]) for name in shapes}
        for name, array in arrays.items():
            if array.shape != shapes[name]:
                raise TNNError(
                    f"The state {quoted(name)} has shape {array.shape}, not {shapes[name]}. "
                    "Axis 1 holds the rows: name as many in rows=, or resize the network."
                )
        ages, longest = arrays[AGE], self.layout.oldest + self.layout.period - 1
        if not ((ages >= 0) & (ages <= longest) & (ages == np.floor(ages))).all():
            raise TNNError(f"The state {quoted(AGE)} counts steps, from 0 to {longest}. Leave it as it was.")
        return arrays


def within_sequence(history: np.ndarray, ages: np.ndarray, rate: int) -> np.ndarray:
    """A port's last steps, (steps, rows, width), with zeros for those before each row's sequence began."""
    if -(-ages.min() // rate) >= len(history):
        return history
    steps_back = np.arange(len(history), 0, -1)[:, None, None]
    return np.ascontiguousarray(np.where(steps_back <= -(-ages[None, :, None] // rate), history, 0))
