"""Layers that move columns about."""

import math
from typing import Literal

import numpy as np

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.arithmetic import widen
from tnn._primitives.slicing import Regroup
from tnn._primitives.value import Value, apply, node_of, value_of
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
    return apply(Regroup.by(_columns(x, shape).T.reshape(-1, 1)), x)


@layer("Mean")
def mean(
    step: Step, x: Value, *, shape: list[Size] | None = None, axis: Size | Literal["batch"] | None = None
) -> Value:
    columns = _columns(x, shape or [x.width])
    if not isinstance(axis, int):
        return ops.batch_mean(x) if axis else ops.mean(x)
    if axis > columns.ndim:
        raise ConfigError(f"its axis is {axis}, but its shape has {columns.ndim}. Axes count from 1.")
    length = columns.shape[axis - 1]
    return apply(Regroup.by(np.moveaxis(columns, axis - 1, -1).reshape(-1, length)), x) / length


def _columns(x: Value, shape: list[int]) -> np.ndarray:
    if len(shape) > _MOST_AXES or x.width > _LARGEST_TENSOR:
        raise ConfigError(f"a shape has at most {_MOST_AXES} axes and {_LARGEST_TENSOR:,} elements. Use a smaller one.")
    if math.prod(shape) != x.width:
        raise ConfigError(f"its shape {shape} does not hold the {x.width} columns that it gets. Make them agree.")
    return np.arange(x.width).reshape(shape)
