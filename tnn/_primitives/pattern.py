"""Patterns: how the columns of a wide node line up with those of another.

Nodes are flat, and only a layer's `Value` has axes. Broadcasting, transposing, slicing and windows all come down to a
pattern, and so do their gradients and sums along an axis. For `x[:, None] * y[None, :]`, with 2 and 3 columns:

    column of the product   0 1 2 3 4 5
    column of x             0 0 0 1 1 1      Dim(2, stride 1), Dim(3, stride 0)
    column of y             0 1 2 0 1 2      Dim(2, stride 0), Dim(3, stride 1)
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Dim(NamedTuple):
    """One step along it moves `stride` columns in the other node, and `back` steps further into the past."""

    size: int
    stride: int
    back: int = 0


class Pattern(NamedTuple):
    """Outermost first. Two places share a column only through a stride of 0."""

    dims: tuple[Dim, ...]
    start: int = 0
    offset: int = 0  # How many steps back the first place lies.

    @staticmethod
    def of(dims: Iterable[Dim], start: int = 0, offset: int = 0) -> Pattern:
        """With the fewest dims, so that equal patterns compare equal."""
        joined: list[Dim] = []
        for dim in (dim for dim in dims if dim.size > 1):
            if joined and joined[-1][1:] == (dim.size * dim.stride, dim.size * dim.back):
                dim = dim._replace(size=joined.pop().size * dim.size)
            joined.append(dim)
        return Pattern(tuple(joined), start, offset)

    @staticmethod
    def strided(sizes: Iterable[int], strides: Iterable[int], start: int = 0) -> Pattern:
        return Pattern.of(map(Dim, sizes, strides), start)

    @property
    def width(self) -> int:
        return math.prod(dim.size for dim in self.dims)

    @property
    def reached(self) -> int:
        """How many of the other node's columns it touches."""
        return math.prod(dim.size for dim in self.dims if dim.stride)

    @property
    def crosses_time(self) -> bool:
        return bool(self.offset) or any(dim.back for dim in self.dims)

    @property
    def is_slice(self) -> bool:
        return not self.crosses_time and all(dim.stride == 1 for dim in self.dims)

    @property
    def offsets(self) -> range:
        """The steps back that it reads, and perhaps some between them."""
        ends = [(dim.size - 1) * dim.back for dim in self.dims]
        least, most = (self.offset + sum(pick(end, 0) for end in ends) for pick in (min, max))
        return range(least, most + 1, math.gcd(*(dim.back for dim in self.dims)) or 1)

    def placed(self) -> Iterator[tuple[int, Dim]]:
        """Each dim, with the distance between its places in the wide node."""
        return zip(row_major([dim.size for dim in self.dims]), self.dims, strict=True)

    def column(self, place: int) -> int:
        return self.start + sum(place // unit % dim.size * dim.stride for unit, dim in self.placed())

    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """For each place, its column and how many steps back it lies."""
        found = np.array([[self.start], [self.offset]])
        for size, *moves in self.dims:
            found = (found[:, :, None] + np.outer(moves, np.arange(size))[:, None]).reshape(2, -1)
        return found[0], found[1]

    def reached_columns(self) -> np.ndarray:
        """Each column that it touches, once, in the order that it does."""
        return self._replace(dims=tuple(dim for dim in self.dims if dim.stride)).table()[0]

    def in_one_step(self) -> Pattern:
        return Pattern.of((Dim(dim.size, dim.stride) for dim in self.dims), self.start)

    def mirrored(self) -> Pattern:
        """Every place as it is, but at the step that read this one."""
        return Pattern.of((Dim(dim.size, unit, -dim.back) for unit, dim in self.placed()), 0, -self.offset)

    def through(self, inner: Pattern) -> Pattern | None:
        """One pattern for reading by this what was read by `inner`, if there is one."""
        placed = list(inner.placed())
        digits = [self.start // unit % dim.size for unit, dim in placed]
        start = inner.column(self.start)
        offset = self.offset + inner.offset + sum(n * dim.back for n, dim in zip(digits, inner.dims, strict=True))
        lowest, highest, dims, waiting = list(digits), list(digits), [], list(self.dims)
        while waiting:
            size, stride, back = waiting.pop()
            if not stride:
                dims.append(Dim(size, 0, back))
                continue
            number = next(number for number, (unit, _) in enumerate(placed) if unit <= abs(stride))
            unit, dim = placed[number]
            if stride % unit:
                return None
            pace = stride // unit
            if (size - 1) * abs(pace) >= dim.size:  # It runs on into the next dim out.
                turn = dim.size // abs(pace)
                if dim.size % pace or size % turn:
                    return None
                waiting.append(Dim(size // turn, stride * turn, back * turn))
                size = turn
            (highest if pace > 0 else lowest)[number] += (size - 1) * pace
            if lowest[number] < 0 or highest[number] >= dim.size:
                return None
            dims.append(Dim(size, pace * dim.stride, back + pace * dim.back))
        return Pattern.of(reversed(dims), start, offset)

    def keeps_parts(self, parts: int, other_width: int) -> bool:
        """With both nodes cut into this many equal runs of columns, whether each run lines up with its own."""
        if not self.dims or self.dims[0].size % parts or other_width % parts:
            return False
        (size, stride, _), *rest = self.dims
        ends = [(size // parts - 1) * stride, *((dim.size - 1) * dim.stride for dim in rest)]
        least, most = (self.start + sum(pick(end, 0) for end in ends) for pick in (min, max))
        return size // parts * stride == other_width // parts and 0 <= least <= most < other_width // parts


def row_major(shape: Sequence[int]) -> list[int]:
    """The strides of an array that lies in order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
