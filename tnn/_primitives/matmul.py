"""What `a @ b` becomes: the tuned product if one side is a loop-invariant matrix, and else a sum that can be fused."""

import math
from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from tnn._errors import ConfigError
from tnn._primitives import shapes
from tnn._primitives.arithmetic import Multiply, at_every_step, compute
from tnn._primitives.axes import Spread, reduce_sum, spread
from tnn._primitives.node import Node
from tnn._primitives.parameters import Band, MatMul, Matrix, Parts, Times, Vector
from tnn._primitives.pattern import Pattern, row_major
from tnn._primitives.slicing import concat_of
from tnn._primitives.types import LARGEST_SIZE, Shape

_LEFT, _RIGHT, _RESULT = range(3)


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # In the left side, the right side and the result.


def matmul(left: Node, left_shape: Shape, right: Node, right_shape: Shape, tuned: bool = True) -> tuple[Node, Shape]:
    *left_batch, rows, depth = left_shape if len(left_shape) > 1 else (1, *left_shape)
    *right_batch, other_depth, columns = right_shape if len(right_shape) > 1 else (*right_shape, 1)
    pairs = zip(left_batch[::-1], right_batch[::-1], strict=False)
    if depth != other_depth or any(1 != first != second != 1 for first, second in pairs):
        raise ConfigError(
            f"@ got the shapes {left_shape} and {right_shape}. The last axis of the first must equal the last but one "
            "of the second, or its only one, and the axes before the last two must broadcast."
        )
    batch = np.broadcast_shapes(left_batch, right_batch)
    whole = (*batch, rows, depth, columns)
    sides = (*left_batch, rows, depth, 1), (*right_batch, 1, depth, columns), (*batch, rows, 1, columns)
    axes = list(map(_Axis, whole, zip(*(shapes.strides_within(side, whole) for side in sides), strict=True)))
    shape = shapes.checked([*batch, *[rows] * (len(left_shape) > 1), *[columns] * (len(right_shape) > 1)])

    nodes = left, right
    for side in (_RIGHT, _LEFT) * tuned:
        if nodes[side].type.rate is None and any(axis.strides[side] and not axis.strides[1 - side] for axis in axes):
            return _tuned(nodes, side, axes), shape
    return _summed(nodes, axes, math.prod(shape)), shape


def weights_in(product: Node) -> int | None:
    """How many there are, if `as_a_sum` can take the node."""
    primitive = product.primitive
    if isinstance(primitive, MatMul) and not any(band.mask for band in primitive.matrix.bands):
        count = sum(band.rows * band.width for band in primitive.matrix.bands)
    elif isinstance(primitive, Times):
        count = product.args[1].width
    else:
        return None
    return count if count * primitive.parts.repeats <= LARGEST_SIZE else None


def as_a_sum(product: Node, x: Node, weights: Node | None = None) -> Node:
    """The same as a tuned product, for fusions to compute."""
    primitive = product.primitive
    if isinstance(primitive, MatMul):
        bands, transposed, parts = primitive.matrix
        weights = concat_of([x.builder.make(Vector(b.parameter, b.start, b.rows * b.width)) for b in bands])
    else:
        assert isinstance(primitive, Times) and weights
        transposed, parts = primitive.transposed, primitive.parts
    depth, width = x.width // parts.number, product.width // parts.number
    strides = (depth * width, width, 1) if transposed else (depth * width, 1, depth)
    shape = parts.groups, depth, width
    return matmul(x, (*parts, depth), spread(weights, Pattern.strided(shape, strides)), shape, tuned=False)[0]


def _pattern(axes: Sequence[_Axis], side: int) -> Pattern:
    return Pattern.strided([axis.size for axis in axes], [axis.strides[side] for axis in axes])


def _tuned(nodes: tuple[Node, Node], w: int, axes: list[_Axis]) -> Node:
    """The axes that both sides have are its groups, and those that only x has are its repeats."""
    x, depth = 1 - w, axes[-2]
    kept = [axis for axis in axes if axis.strides[_RESULT]]
    groups = [axis for axis in kept if axis.strides[x] and axis.strides[w]]
    repeats, columns = ([axis for axis in kept if not axis.strides[side]] for side in (w, x))
    parts = Parts(_count(groups), _count(repeats))
    source = at_every_step(spread(nodes[x], _pattern([*groups, *repeats, depth], x)))

    # W may lie either way round. Take the way that needs no copy, if there is one.
    ways = {False: [*groups, *columns, depth], True: [*groups, depth, *columns]}
    as_laid = {transposed: spread(nodes[w], _pattern(order, w)) for transposed, order in ways.items()}
    transposed = isinstance(as_laid[False].primitive, Spread)
    weights, width = as_laid[transposed], _count(columns) if transposed else depth.size
    if isinstance(vector := weights.primitive, Vector):
        band = Band(vector.parameter, vector.start, weights.width // width, width)
        y = compute(MatMul(Matrix((band,), transposed, parts)), source)
    else:
        y = compute(Times(width, transposed, parts), source, weights)
    order = [*groups, *repeats, *columns]
    strides = dict(zip(order, row_major([axis.size for axis in order]), strict=True))
    return spread(y, Pattern.strided([axis.size for axis in kept], [strides[axis] for axis in kept]))


def _summed(nodes: tuple[Node, Node], axes: list[_Axis], width: int) -> Node:
    """The terms are taken in the order that the wider side lies in memory, so `S.T @ q` costs what `q @ S` does."""
    wider = _LEFT if nodes[_LEFT].width > nodes[_RIGHT].width else _RIGHT

    def in_memory(order: list[_Axis], side: int) -> Pattern:
        pattern = _pattern(order, side)
        inner = None if side == _RESULT else nodes[side].primitive
        return (isinstance(inner, Spread) and pattern.through(inner.pattern)) or pattern

    def cost(order: list[_Axis]) -> tuple[bool, int]:
        patterns = [in_memory(order, side) for side in (_LEFT, _RIGHT, _RESULT)]
        return not patterns[wider].is_slice, sum(dim.stride not in (0, 1) for p in patterns for dim in p.dims[-1:])

    order = min(([*axes[:-3], *last] for last in permutations(axes[-3:])), key=cost)
    terms = compute(Multiply(), *(spread(node, _pattern(order, side)) for side, node in enumerate(nodes)))
    return reduce_sum(terms, _pattern(order, _RESULT), width)


def _count(axes: Sequence[_Axis]) -> int:
    return math.prod(axis.size for axis in axes)
