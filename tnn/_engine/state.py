"""What crosses from one chunk to the next."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tnn._backends.interface import Backend
from tnn._engine.checks import numbers
from tnn._errors import TNNError, quoted
from tnn._plan.layout import ChunkLayout

AGE = "<age>"


class CarriedState:
    """The last steps of each delayed port, and how many of them belong to the sequence that each row is in."""

    def __init__(self, layout: ChunkLayout, backend: Backend) -> None:
        self.layout = layout
        self.backend = backend
        # A chunk reads one half and writes the other, so it can be recomputed for a backward pass.
        self.buffer = backend.allocate(2 * layout.state_half)
        self.half = 0
        self.ages = np.zeros(layout.rows, np.int64)
        self.longest = max((store.steps for store in layout.state.values()), default=0)

    def move_on(self, ages: np.ndarray, rows: list[int] | slice) -> None:
        self.half ^= 1
        self.ages[rows] = np.minimum(ages, self.longest)

    def get(self, rows: list[int] | slice) -> dict[str, np.ndarray]:
        ages = self.ages[rows][None, :, None]
        state = {AGE: ages.astype(self.backend.dtype)}
        for name, history in self._read()[1].items():
            steps_back = np.arange(len(history), 0, -1)[:, None, None]
            state[name] = np.where(steps_back <= ages, history[:, rows], 0)
        return state

    def set(self, state: Any, rows: list[int] | slice) -> None:
        count = len(self.ages[rows])
        shapes = {AGE: (1, count, 1)} | {name: (s.steps, count, s.width) for name, s in self.layout.state.items()}
        if not isinstance(state, Mapping) or set(state) != set(shapes):
            found = list(state) if isinstance(state, Mapping) else state
            raise TNNError(
                f"The state holds {quoted(found)}, but this network's holds {quoted(list(shapes))}. "
                "Give what get_state returned for a network of the same config."
            )
        arrays = {name: numbers(f"The state {quoted(name)}", state[name]) for name in shapes}
        for name, array in arrays.items():
            if array.shape != shapes[name]:
                raise TNNError(
                    f"The state {quoted(name)} has shape {array.shape}, not {shapes[name]}. "
                    "Axis 1 holds the rows: name as many in rows=, or resize the network."
                )
        ages = arrays[AGE].reshape(-1)
        if not ((ages >= 0) & (ages <= self.longest) & (ages == np.floor(ages))).all():
            raise TNNError(f"The state {quoted(AGE)} counts steps, from 0 to {self.longest}. Leave it as it was.")
        flat, histories = self._read()
        for name, history in histories.items():
            history[:, rows] = arrays[name]
        self.backend.write(self.buffer, self.half * self.layout.state_half, flat)
        self.ages[rows] = ages

    def _read(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        (flat,) = self.backend.read([(self.buffer, self.half * self.layout.state_half, self.layout.state_half)])
        return flat, {
            name: flat[s.offset : s.offset + s.size].reshape(s.shape) for name, s in self.layout.state.items()
        }
