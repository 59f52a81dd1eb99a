"""NumPy's rules for shapes, axes and indexing, as patterns."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tnn._errors import ConfigError, quoted
from tnn._primitives.pattern import Dim, Pattern, row_major
from tnn._primitives.types import Shape, size

MOST_AXES = 4

Axes = int | Sequence[int] | None


def checked(shape: Iterable[int]) -> Shape:
    """A result with no axes has one column."""
    shape = tuple(shape) or (1,)
    if len(shape) > MOST_AXES:
        raise ConfigError(f"a value has at most {MOST_AXES} axes, but this has shape {shape}. Join some with reshape.")
    return shape


def as_shape(what: str, shape: Any) -> Shape:
    """One length, or several."""
    lengths = tuple(size(f"a length in the shape of {what}", length) for length in _several(shape))
    if min(lengths, default=1) < 1:
        raise ConfigError(f"{what} has shape {lengths}. Give lengths of 1 or more.")
    return checked(lengths)


def broadcast(name: str, shapes: Sequence[Shape]) -> Shape:
    if len(distinct := set(shapes) - {(1,)}) < 2:
        return distinct.pop() if distinct else (1,)
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        if all(len(shape) == 1 for shape in shapes):
            widths = " and ".join(str(shape[0]) for shape in shapes)
            raise ConfigError(f"{name} got widths {widths}. Make them equal: {listed} do not broadcast.") from None
        raise ConfigError(
            f"{name} got the shapes {listed}, which do not broadcast. Counted from the last, each axis needs one "
            "length, or 1. Add an axis with None, as in x[:, None]."
        ) from None


def strides_within(shape: Shape, whole: Shape) -> list[int]:
    """An array's strides when it is broadcast to `whole`."""
    own = [stride * (length > 1) for length, stride in zip(shape, row_major(shape), strict=True)]
    return [0] * (len(whole) - len(shape)) + own


def axis_number(axis: Any, shape: Shape, extra: int = 0) -> int:
    """`extra` counts the axes that are about to be added."""
    count = len(shape) + extra
    if isinstance(axis, bool) or not isinstance(axis, Integral) or not -count <= int(axis) < count:
        raise ConfigError(
            f"the axis {quoted(axis)} does not suit the shape {shape}. Give one from {-count} to {count - 1}: "
            "there is no axis for rows or time."
        )
    return int(axis) % count


def axis_numbers(axes: Any, shape: Shape) -> list[int]:
    numbers = list(range(len(shape))) if axes is None else [axis_number(axis, shape) for axis in _several(axes)]
    if len(set(numbers)) < len(numbers):
        raise ConfigError(f"the axes {quoted(axes)} of the shape {shape} name one axis twice. Name each once.")
    return numbers


def reshaped(shape: Shape, wanted: Any) -> Shape:
    lengths = tuple(size("a length given to reshape", length) for length in _several(wanted))
    width, known = math.prod(shape), math.prod(length for length in lengths if length != -1)
    filled = tuple(width // max(known, 1) if length == -1 else length for length in lengths)
    if lengths.count(-1) > 1 or min(filled, default=1) < 1 or math.prod(filled) != width:
        raise ConfigError(
            f"a value of shape {shape} cannot be reshaped to {lengths}. The lengths must multiply to {width}; "
            "one of them may be -1."
        )
    return checked(filled)


def transposed(shape: Shape, axes: Any) -> tuple[Shape, Pattern]:
    order = axis_numbers(axes, shape)[:: -1 if axes is None else 1]
    if len(order) != len(shape):
        raise ConfigError(f"transpose got the axes {quoted(axes)} for the shape {shape}. List each of its axes once.")
    strides, result = row_major(shape), tuple(shape[axis] for axis in order)
    return result, Pattern.strided(result, [strides[axis] for axis in order])


def reduced(shape: Shape, axes: Axes, keepdims: bool) -> tuple[Shape, Pattern]:
    numbers = axis_numbers(axes, shape)
    kept = tuple(1 if axis in numbers else length for axis, length in enumerate(shape))
    result = kept if keepdims else checked(length for axis, length in enumerate(shape) if axis not in numbers)
    return result, Pattern.strided(shape, strides_within(kept, shape))


def indexed(shape: Shape, index: Any) -> tuple[Shape, Pattern]:
    items = list(index) if isinstance(index, tuple) else [index]
    used, gaps = sum(item is not None and item is not ... for item in items), sum(item is ... for item in items)
    if used > len(shape) or gaps > 1:
        raise ConfigError(
            f"the index {quoted(index)} has too many parts for the shape {shape}. Give one for each axis."
        )
    gap = next((position for position, item in enumerate(items) if item is ...), len(items))
    items[gap : gap + 1] = [slice(None)] * (len(shape) - used)
    axes, dims, start = zip(shape, row_major(shape), strict=True), [], 0
    for item in items:
        if item is None:
            dims.append(Dim(1, 0))
            continue
        length, stride = next(axes)
        chosen = places(item, length, shape)
        start += chosen.start * stride
        dims += [Dim(len(chosen), chosen.step * stride)] * isinstance(item, slice)
    return checked(dim.size for dim in dims), Pattern.of(dims, start)


def places(item: Any, length: int, shape: Shape) -> range:
    """Those that one part of an index names, along an axis of this length."""
    if isinstance(item, Integral) and not isinstance(item, bool):
        if not -length <= int(item) < length:
            raise ConfigError(f"the index {item} is outside an axis of {length} in the shape {shape}. Count from 0.")
        return range(length)[int(item) :][:1]
    is_slice = isinstance(item, slice) and all(
        isinstance(part, Integral | None) for part in (item.start, item.stop, item.step)
    )
    if not is_slice or item.step == 0:
        raise ConfigError(
            f"a value of shape {shape} takes whole numbers, slices such as x[2:5], None and ..., not {quoted(item)}. "
            "For a list of places, use tnn.ops.take."
        )
    if not (chosen := range(length)[item]):
        raise ConfigError(f"the slice [{item.start}:{item.stop}] of {length} columns is empty. The shape is {shape}.")
    return chosen


def _several(items: Any) -> Iterable[Any]:
    return items if isinstance(items, Iterable) and not isinstance(items, str) else [items]
