"""A tensor of one row, as a table that says for each of its places which element of which value stands there.

So an operator that only moves elements about is applied to the tables. Nothing is copied until arithmetic needs a
value, and the table then becomes a view if it can.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tnn import ops
from tnn._primitives.axes import spread
from tnn._primitives.pattern import Dim, Pattern
from tnn._primitives.value import Value, moved, node_of, shaped

_MOST_RUNS = 8  # That a reordered value is joined from. With more, a table of indices is cheaper.


@dataclass(eq=False)
class Source:
    """A flat value, which is made only if it is used."""

    make: Callable[[], Value]
    width: int
    states: Hashable = frozenset()  # Those that it depends on within a step.
    part: Callable[[slice, slice, int], Value] | None = None  # Of a weight: some rows and columns, with rows this long.
    start: int = 0  # The number of its first element.

    @cached_property
    def value(self) -> Value:
        return self.make()


class Places:
    """The sources that one lowering's tables refer to."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._size = 0

    def add(self, source: Source) -> np.ndarray:
        """Its elements' numbers."""
        source.start, self._size = self._size, self._size + source.width
        self.sources.append(source)
        return np.arange(source.start, self._size)

    def owners(self, elements: np.ndarray) -> np.ndarray:
        return np.searchsorted([source.start for source in self.sources], elements, "right") - 1

    def only_source(self, elements: np.ndarray) -> Source | None:
        first, last = self.owners(np.array([elements.min(), elements.max()]))
        return self.sources[first] if first == last else None

    def order(self, operands: Sequence[np.ndarray]) -> list[int]:
        """Their axes, outermost first, as the first that is neither a broadcast nor a weight has them in memory."""
        axes = list(range(operands[0].ndim))
        long = [axis for axis in axes if operands[0].shape[axis] > 1]
        for elements in operands if len(long) > 1 else ():
            corner = elements.flat[0]
            ends = np.array([elements[tuple(-(other == axis) for other in axes)] for axis in long])
            first, *others = self.owners(np.array([corner, *ends]))
            if (ends != corner).all() and not self.sources[first].part:
                strides = np.abs(ends - corner) / [elements.shape[axis] - 1 for axis in long]
                ranks = {
                    axis: (owner == first, -stride) for axis, owner, stride in zip(long, others, strides, strict=True)
                }
                kind = node_of(self.sources[first].value).type
                if set(others) != {first} or (kind.rate and not kind.expanded):
                    return [*(axis for axis in axes if axis not in long), *sorted(long, key=ranks.__getitem__)]
        return axes

    def value(self, elements: np.ndarray) -> Value:
        """With this shape, whatever its number of axes."""
        return shaped(self._flat(elements), elements.shape or (1,))

    def weights(self, elements: np.ndarray) -> Value:
        """The same for a product's matrix. Some of a weight's columns become a weight of their own, to need no copy."""
        source = self.only_source(elements)
        pattern = _pattern_of(elements.ravel() - source.start) if source and source.part else None
        if source and source.part and pattern and len(pattern.dims) == 2:
            (width, one, _), (height, pitch, _) = sorted(pattern.dims, key=lambda dim: dim.stride)
            top, left = divmod(pattern.start, max(pitch, 1))
            if one == 1 and width < pitch and left + width <= pitch and source.width % pitch == 0:
                part = source.part(slice(top, top + height), slice(left, left + width), pitch).reshape(height, width)
                return shaped(part if pattern.dims[1].stride == 1 else part.T, elements.shape)
        return self.value(elements)

    def _flat(self, elements: np.ndarray) -> Value:
        if source := self.only_source(elements):
            return _picked(source.value, elements.ravel() - source.start)
        owners = self.owners(elements)
        places = np.arange(elements.size).reshape(elements.shape)
        axis, *others = [axis for axis in range(elements.ndim) if np.diff(owners, axis=axis).any()]
        changes = np.flatnonzero(np.diff(np.moveaxis(owners, axis, 0).reshape(elements.shape[axis], -1), axis=0).any(1))
        if others or len(changes) >= _MOST_RUNS:  # One part for each source, however they are mixed.
            parts = [places[owners == owner] for owner in np.unique(owners)]
        else:
            parts = np.split(np.moveaxis(places, axis, 0), changes + 1)
        joined = ops.concat(*(self._flat(elements.ravel()[part]) for part in parts))
        return _picked(joined, np.argsort(np.concatenate([part.ravel() for part in parts])))


def _picked(value: Value, columns: np.ndarray) -> Value:
    if pattern := _pattern_of(columns):
        return moved(lambda node: spread(node, pattern), (pattern.width,), value)
    edges = [0, *(np.flatnonzero(np.diff(columns) != 1) + 1), len(columns)]
    if len(edges) - 1 <= _MOST_RUNS:
        return ops.concat(*(_picked(value, columns[start:stop]) for start, stop in pairwise(edges)))
    inner = math.gcd(value.width, *edges, *columns[edges[:-1]])
    return ops.take(value.reshape(-1, inner), columns[::inner] // inner, axis=0).reshape(-1)


def _pattern_of(columns: np.ndarray) -> Pattern | None:
    dims: list[Dim] = []
    while len(columns) > 1:
        stride = int(columns[1] - columns[0])
        size = int((np.diff(columns) != stride).argmax() or len(columns) - 1) + 1
        if len(columns) % size or (np.diff(columns.reshape(-1, size)) != stride).any():
            return None
        dims.insert(0, Dim(size, stride))
        columns = columns[::size]
    span = 0
    for size, stride, _ in sorted((dim for dim in dims if dim.stride), key=lambda dim: abs(dim.stride)):
        if abs(stride) <= span:  # A pattern's places may not overlap.
            return None
        span += (size - 1) * abs(stride)
    return Pattern.of(dims, int(columns[0]))
