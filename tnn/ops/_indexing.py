"""Picking, putting and sorting by indices, which may be computed."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tnn._errors import ConfigError, quoted
from tnn._primitives import axes, indexing, parameters, shapes
from tnn._primitives.arithmetic import AsIndex, compute
from tnn._primitives.checks import refuse_where
from tnn._primitives.node import Node
from tnn._primitives.pattern import row_major
from tnn._primitives.types import Shape, size
from tnn._primitives.value import (
    FLOAT,
    WHOLE,
    Operand,
    Value,
    apply,
    as_values,
    as_whole,
    broadcast_to,
    exactly,
    is_large,
    limbs_in,
    most_of,
    moved,
    node_of,
    shaped,
    value_of,
)
from tnn._primitives.whole import Operation
from tnn.ops._elementwise import where
from tnn.ops._joining import concat, run_along

MOST_LOOKUPS = 16


def take(x: Value, indices: Value | ArrayLike, axis: int = -1) -> Value:
    """The places along an axis that the indices name. They may repeat, and negative ones count from the end."""
    node_of(x)
    axis = shapes.axis_number(axis, x.shape)
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], row_major(x.shape)[axis]
    if isinstance(indices, Value):
        shape = shapes.checked((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
        if outer == 1 and indices.width <= MOST_LOOKUPS and (rows := _rows_of_a_table(x, indices, length, inner)):
            return shaped(concat(*rows), shape)
        return shaped(take_along_axis(x.reshape(outer, length, inner), indices.reshape(1, -1, 1), 1), shape)
    places = np.asarray(indices)
    if places.dtype.kind not in "iu" or not places.size or places.min() < -length or places.max() >= length:
        raise ConfigError(
            f"take got the indices {quoted(indices)} for axis {axis} of the shape {x.shape}. "
            f"Give whole numbers from {-length} to {length - 1}."
        )
    shape = shapes.checked((*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]))
    table = tuple((place % length,) for place in places.ravel().tolist())
    return moved(lambda node: compute(axes.Take(table, length, inner), node), shape, x)


def take_along_axis(x: Value, indices: Value | np.ndarray, axis: int = -1) -> Value:
    """For each line along an axis, the places that its own indices name. The other axes broadcast."""
    x, indices, axis = _lined_up("take_along_axis", x, indices, axis)
    places, is_outside = _places("take_along_axis", indices, x.shape[axis])
    taken = picked(x, places, axis)
    refuse_where(is_outside, _outside(x.shape[axis]), value_of(limbs_in(taken)[0]))
    return taken


def put_along_axis(x: Value, indices: Value | np.ndarray, values: Operand, axis: int = -1) -> Value:
    """A new value: `x`, with `values` at the places that the indices name. Of several for one place, the last stays."""
    x, indices, axis = _lined_up("put_along_axis", x, indices, axis)
    values = as_values("put_along_axis", x, values)[1].astype(x.dtype)
    if shapes.broadcast("put_along_axis", [indices.shape, values.shape]) != indices.shape:
        raise ConfigError(f"put_along_axis got values of shape {values.shape} for indices of shape {indices.shape}.")
    places, is_outside = _places("put_along_axis", indices, x.shape[axis])
    last = as_whole(_along(indexing.LastPut, x.shape, places.shape, axis, x.shape, node_of(places)), places.width)
    refuse_where(is_outside, _outside(x.shape[axis]), last)
    return where(last < 0, x, values if values.width == 1 else picked(broadcast_to(values, places.shape), last, axis))


def argsort(x: Value, axis: int = -1) -> Value:
    """The places along an axis, from that of the smallest on. NaN comes last, and ties keep their order."""
    return ranked(x, None, axis, descending=False)


def sort(x: Value, axis: int = -1) -> Value:
    """`x` in that order."""
    return picked(x, argsort(x, axis), shapes.axis_number(axis, x.shape))


def topk(x: Value, k: int, axis: int = -1) -> tuple[Value, Value]:
    """The k largest along an axis, from the largest on, and their places. NaN counts as the largest."""
    places = ranked(x, size("topk's k", k), axis, descending=True)
    return picked(x, places, shapes.axis_number(axis, x.shape)), places


def one_hot(ids: Value, width: int) -> Value:
    """1 in the column that an index names; all zeros for -1."""
    return looked_up("one_hot", parameters.OneHot(size("one_hot's width", width)), ids)


def looked_up(name: str, lookup: parameters.Lookup, ids: Value) -> Value:
    """An index port is checked as it is fed, and any other whole number as the call ends."""
    if node_of(ids).width != 1:
        raise ConfigError(f"{name} takes an index port, but got a value of width {ids.width}.")
    if node_of(ids).type.is_index or ids.dtype != WHOLE:
        return value_of(compute(lookup, node_of(ids)))
    found, number = unchecked(lookup, ids), ids.astype(FLOAT)
    problem = f"{name} got an index outside -1 to {lookup.limit - 1}. Mend the data, or raise that size."
    refuse_where((number < -1) | (number >= lookup.limit), problem, found)
    return found


def ranked(x: Value, count: int | None, axis: int, descending: bool) -> Value:
    node, axis = node_of(x), shapes.axis_number(axis, x.shape)
    length = x.shape[axis]
    if not 1 <= (count := length if count is None else count) <= length:
        raise ConfigError(f"topk got k = {count} for an axis of {length}. Give a number from 1 to {length}.")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if not is_large(x):
        return as_whole(_along(indexing.ArgSort, x.shape, shape, axis, shape, node, descending=descending), length)
    order = None  # Sorts that keep the order of ties, from the lowest limb on.
    for limb in limbs_in(exactly(Operation.KEEP, x, 0, most_of(x))):
        digits = value_of(limb, x.shape)
        own = ranked(digits if order is None else picked(digits, order, axis), None, axis, descending)
        order = own if order is None else picked(order, own, axis)
    assert order is not None
    return run_along(order, axis, 0, count)


def picked(x: Value, places: Value, axis: int) -> Value:
    """With places from 0 up, which are not checked, and the other axes alike."""

    def pick(node: Node) -> Node:
        return node_of(_along(indexing.Pick, x.shape, places.shape, axis, places.shape, node, node_of(places)))

    return moved(pick, places.shape, x)


def put_sum(terms: Value, places: Value, axis: int, length: int) -> Value:
    """The same the other way round, for floats: at each place, the sum of the terms that name it."""
    shape = (*places.shape[:axis], length, *places.shape[axis + 1 :])
    return _along(indexing.PutSum, shape, places.shape, axis, shape, node_of(terms), node_of(places))


def _along(kind: type, whole: Shape, indices: Shape, axis: int, result: Shape, *args: Node, **more: bool) -> Value:
    sizes = math.prod(whole[:axis]), whole[axis], indices[axis], row_major(whole)[axis]
    return value_of(compute(kind(*sizes, **more), *args), result)


def _lined_up(name: str, x: Value, indices: Value | np.ndarray, axis: int) -> tuple[Value, Value, int]:
    node_of(x)
    axis, indices = shapes.axis_number(axis, x.shape), as_values(name, x, indices)[1]
    if len(indices.shape) != len(x.shape):
        raise ConfigError(f"{name} got indices of shape {indices.shape} for {x.shape}. Give them as many axes.")
    others = shapes.broadcast(name, [(*own.shape[:axis], 1, *own.shape[axis + 1 :]) for own in (x, indices)])
    x, indices = (broadcast_to(own, (*others[:axis], own.shape[axis], *others[axis + 1 :])) for own in (x, indices))
    return x, indices, axis


def _places(name: str, indices: Value, length: int) -> tuple[Value, Value]:
    """Counted from the start, and where they are out of range."""
    if indices.dtype != WHOLE:
        raise ConfigError(f'{name} got indices of {indices.dtype}. Give whole numbers, as astype("int64") does.')
    number = indices.astype(FLOAT)
    return where(number < 0, number + length, number), (number < -length) | (number >= length)


def _outside(length: int) -> str:
    return f"an index is outside {-length} to {length - 1}. Mend the data, or keep the index in range."


def unchecked(lookup: parameters.Lookup, ids: Value) -> Value:
    return value_of(compute(lookup, node_of(apply(AsIndex(lookup.limit), ids))))


def _rows_of_a_table(x: Value, indices: Value, length: int, inner: int) -> list[Value]:
    """A parameter's rows are looked up as an embedding's are, so that its gradient costs only those rows."""
    vector = node_of(x).primitive
    if (
        not isinstance(vector, parameters.Vector)
        or vector.parameter.shape != (length, inner)
        or x.width != length * inner
    ):
        return []
    places, is_outside = _places("take", indices.reshape(-1), length)
    rows = [unchecked(parameters.Gather(vector.parameter), places[number]) for number in range(indices.width)]
    for number, row in enumerate(rows):
        refuse_where(is_outside[number], _outside(length), row)
    return rows
