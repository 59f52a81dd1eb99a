"""Layers that move columns about."""

import math
from typing import Literal

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives import shapes
from tnn._primitives.arithmetic import widen
from tnn._primitives.axes import reduce_sum, spread
from tnn._primitives.pattern import Pattern, row_major
from tnn._primitives.value import Value, node_of, value_of
from tnn.layers._options import Size
from tnn.layers._registry import layer
from tnn.layers._step import Step

_LARGEST_TENSOR = 1_000_000
_MOST_AXES = 16


@layer("Repeat")
def repeat(step: Step, x: Value) -> Value:
    if x.width != 1:
        raise ConfigError(f"it widens a width of 1, but gets {x.width}. To repeat a vector, wire it into a Concat.")
    return value_of(widen(node_of(x), step.dim))


@layer("Concat")
def concat(step: Step, *xs: Value) -> Value:
    return ops.concat(*xs)


@layer("Split", outputs=lambda options: len(options["dims"]), widths=lambda options: options["dims"])
def split(step: Step, x: Value, *, dims: list[Size]) -> list[Value]:
    return ops.split(x, dims)


@layer("Transpose", same_width=True)
def transpose(step: Step, x: Value, *, shape: list[Size]) -> Value:
    _check_shape(x, shape)
    return value_of(spread(node_of(x), Pattern.strided(shape[::-1], row_major(shape)[::-1])))


@layer("Mean")
def mean(
    step: Step, x: Value, *, shape: list[Size] | None = None, axis: Size | Literal["batch"] | None = None
) -> Value:
    shape = shape or [x.width]
    _check_shape(x, shape)
    if not isinstance(axis, int):
        return ops.batch_mean(x) if axis else ops.mean(x)
    if axis > len(shape):
        raise ConfigError(f"its axis is {axis}, but its shape has {len(shape)}. Axes count from 1.")
    length, (_, pattern) = shape[axis - 1], shapes.reduced(tuple(shape), axis - 1, keepdims=True)
    return value_of(reduce_sum(node_of(x), pattern, x.width // length)) / length


def _check_shape(x: Value, shape: list[int]) -> None:
    if len(shape) > _MOST_AXES or x.width > _LARGEST_TENSOR:
        raise ConfigError(f"a shape has at most {_MOST_AXES} axes and {_LARGEST_TENSOR:,} elements. Use a smaller one.")
    if math.prod(shape) != x.width:
        raise ConfigError(f"its shape {shape} does not hold the {x.width} columns that it gets. Make them agree.")
