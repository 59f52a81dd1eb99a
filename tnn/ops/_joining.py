"""Joining values along an axis, and cutting them up."""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np

from tnn._errors import ConfigError
from tnn._primitives import axes, shapes, slicing
from tnn._primitives.arithmetic import Add, compute
from tnn._primitives.node import Node
from tnn._primitives.pattern import Pattern, row_major
from tnn._primitives.types import size
from tnn._primitives.value import Value, as_values, moved, node_of


def concat(*parts: Value | np.ndarray, axis: int = -1) -> Value:
    """The parts, joined along an axis."""
    values = _parts("concat", parts)
    first = values[0].shape
    axis = shapes.axis_number(axis, first)
    for other in (value.shape for value in values):
        if (len(other), other[:axis], other[axis + 1 :]) != (len(first), first[:axis], first[axis + 1 :]):
            raise ConfigError(f"concat got the shapes {first} and {other}. They may differ only in axis {axis}.")
    shape = (*first[:axis], sum(value.shape[axis] for value in values), *first[axis + 1 :])
    if len(values) == 1 or math.prod(first[:axis]) == 1:
        return moved(lambda *nodes: slicing.concat_of(nodes), shape, *values)

    def interleaved(*nodes: Node) -> Node:
        """Each part is put in its places among zeros."""
        placed, start, strides = [], 0, row_major(shape)
        for node, value in zip(nodes, values, strict=True):
            placed.append(axes.reduce_sum(node, Pattern.strided(value.shape, strides, start), math.prod(shape)))
            start += value.shape[axis] * strides[axis]
        return reduce(partial(compute, Add()), placed)

    return moved(interleaved, shape, *values)


def stack(*parts: Value | np.ndarray, axis: int = 0) -> Value:
    """Parts of one shape, joined along a new axis."""
    values = _parts("stack", parts)
    first = values[0].shape
    for other in (value.shape for value in values if value.shape != first):
        raise ConfigError(f"stack got the shapes {first} and {other}. Give it parts of one shape.")
    order = list(range(1, len(first) + 1))
    order.insert(shapes.axis_number(axis, first, extra=1), 0)
    return concat(*(value[None] for value in values), axis=0).transpose(order)


def split(x: Value, parts: int | Sequence[int], axis: int = -1) -> list[Value]:
    """Cut `x` along an axis into a number of equal parts, or into parts of the given lengths."""
    axis = shapes.axis_number(axis, x.shape)
    length = x.shape[axis]
    if isinstance(parts, Iterable):
        widths = [size("a part's width", width) for width in parts]
    else:
        count = size("the number of parts", parts)
        widths = [length // count for _ in range(count)]
    pieces, start = [], 0
    for width in widths:
        if 0 < width <= length - start:
            pieces.append(run_along(x, axis, start, start + width))
        start += width
    if start != length or len(pieces) != len(widths):
        what = f"a width of {length}" if len(x.shape) == 1 else f"axis {axis} of the shape {x.shape}"
        raise ConfigError(f"{what} cannot be split into {parts}. The parts must add up to it.")
    return pieces


def run_along(x: Value, axis: int, start: int, stop: int) -> Value:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def _parts(name: str, parts: Sequence[Value | np.ndarray]) -> list[Value]:
    if not parts or any(isinstance(part, list | tuple) for part in parts):
        raise ConfigError(f"{name} takes its parts one by one, as in {name}(a, b) or {name}(*parts).")
    for part in parts:
        if not isinstance(part, np.ndarray):
            node_of(part)
    return as_values(name, *parts)
