"""A place in a tensor or a list that moves with the step, such as `x[:, t]`, `outs[-1]` or the end of `outs`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnn.torch._nested import snapshot, tensors_in
from tnn.torch._probe.watching import MISSING


@dataclass(eq=False)
class Piece:
    """Steps count from the probed one."""

    sequence: Any
    places: np.ndarray  # One for each step.
    axis: int = 0
    length: int | None = None  # Of a range, which keeps the axis.
    before: Any = MISSING  # As it was handed to the step.
    after: Any = MISSING  # As the step left it, if it wrote there.

    @property
    def is_slice(self) -> bool:
        """Or else an item of a list."""
        return isinstance(self.sequence, Tensor)

    def has(self, step: int) -> bool:
        return self.is_slice or self.places[step] < len(self.sequence)

    def at(self, step: int) -> Any:
        place = int(self.places[step])
        if not self.is_slice:
            return snapshot(self.sequence[place])
        if self.length is None:
            return self.sequence.select(self.axis, place)
        return self.sequence.narrow(self.axis, place, self.length)

    def earlier(self) -> Any:
        """What the step before has put into the list, if any."""
        place = 2 * self.places[0] - self.places[1 % len(self.places)]
        return self.sequence[place] if 0 <= place < len(self.sequence) and place != self.places[0] else None

    def covered(self, steps: slice) -> np.ndarray:
        return self.places[steps, None] + np.arange(self.length or 1)

    def gathered(self, steps: slice, leaf: int) -> Tensor:
        """With the steps on a new first axis. `leaf` chooses among an item's tensors."""
        if not self.is_slice:
            items = [self.sequence[place] for place in self.places[steps]]
            return torch.stack(items if isinstance(items[0], Tensor) else [tensors_in(item)[leaf] for item in items])
        index, is_reversed = self._index(steps)
        found = self.sequence.movedim(self.axis, 0)[index]
        found = found.flip(0) if is_reversed else found
        return found if self.length is None else found.unflatten(0, (-1, self.length)).movedim(1, self.axis + 1)

    def scatter(self, steps: slice, values: Tensor) -> None:
        index, is_reversed = self._index(steps)
        values = values if self.length is None else values.movedim(self.axis + 1, 1).flatten(0, 1)
        self.sequence.movedim(self.axis, 0)[index] = values.flip(0) if is_reversed else values

    def fill(self, steps: slice, items: list[Any]) -> None:
        places = self.places[steps].tolist()
        self.sequence.extend([None] * (max(places) + 1 - len(self.sequence)))
        for place, item in zip(places, items, strict=True):
            self.sequence[place] = item

    def _index(self, steps: slice) -> tuple[slice | Tensor, bool]:
        places = self.covered(steps).ravel()
        stride = int(places[-1] - places[0]) // max(len(places) - 1, 1)
        if stride and (np.diff(places) == stride).all():
            return slice(int(places.min()), int(places.max()) + 1, abs(stride)), stride < 0
        return torch.from_numpy(places), False
