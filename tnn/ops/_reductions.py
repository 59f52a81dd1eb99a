"""Sums, products and extremes along axes, and what is built on them."""

import math
import operator
from collections.abc import Callable

import numpy as np

from tnn._primitives import arithmetic, axes, reductions, shapes
from tnn._primitives.arithmetic import compute
from tnn._primitives.node import Node
from tnn._primitives.pattern import Dim, Pattern, row_major
from tnn._primitives.shapes import Axes
from tnn._primitives.value import (
    BOOL,
    FLOAT,
    Value,
    apply,
    as_bool,
    as_whole,
    constant_of,
    is_large,
    most_of,
    node_of,
    shaped,
    value_of,
)
from tnn._primitives.whole import SMALL
from tnn.ops._elementwise import abs, exp, log, maximum, minimum, sqrt, stop_gradient, where
from tnn.ops._joining import concat, run_along

Pairing = Callable[[Value, Value], Value]


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The sum along an axis, or several, or all."""
    total = _reduced(axes.reduce_sum, x, axis, keepdims)
    if x.dtype == FLOAT:
        return total
    most = most_of(x) * (x.width // total.width)
    return as_whole(total, most) if most <= SMALL else _in_pairs(operator.add, x, axis, keepdims)


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The mean along an axis, or several, or all."""
    total = _reduced(axes.reduce_sum, x, axis, keepdims)
    return total / (x.width // total.width)


def prod(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The product along an axis, or several, or all."""
    node_of(x)
    return _in_pairs(operator.mul, x + 0 if x.dtype == BOOL else x, axis, keepdims)


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The largest along an axis, or several, or all. Ties share the gradient."""
    largest = _reduced(axes.reduce_max, x, axis, keepdims)
    if is_large(x):
        return _in_pairs(maximum, x, axis, keepdims)
    return largest if x.dtype == FLOAT else as_bool(largest) if x.dtype == BOOL else as_whole(largest, most_of(x))


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The smallest along an axis, or several, or all. Ties share the gradient."""
    node_of(x)
    return _in_pairs(minimum, x, axis, keepdims) if is_large(x) else (-max(-x, axis, keepdims)).astype(x.dtype)


def any(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Whether any is not 0, along an axis, or several, or all."""
    node_of(x)
    return max(x.astype(BOOL), axis, keepdims)


def all(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Whether none is 0, along an axis, or several, or all."""
    node_of(x)
    return ~max(x == 0, axis, keepdims)


def argmax(x: Value, axis: int | None = None, keepdims: bool = False) -> Value:
    """The first place of the largest, along an axis or among all; -1 if any is NaN, or all are -inf.

    A single result is an index, which can be embedded, or returned for other layers to take as one.
    """
    node = node_of(x)
    if axis is None:
        count, places = x.width, x.shape
    else:
        axis = shapes.axis_number(axis, x.shape)
        count, places = x.shape[axis], (x.shape[axis], *[1] * (len(x.shape) - axis - 1))
    if x.width > 1 and x.dtype == FLOAT:
        # A spread reads from a store. Worked out a second time, x might round otherwise and never equal its maximum.
        x = value_of(compute(axes.Spread(Pattern.of([Dim(x.width, 1)])), node), x.shape)
    from_end = np.arange(count, 0, -1).reshape(places)
    ranks = where((x == max(x, axis, True)) & (x > -math.inf), from_end, 0.0)
    first = max(where(x == x, ranks, count + 1.0), axis, keepdims)
    found = where(first, count - first, -1.0)
    return apply(arithmetic.AsIndex(count), found) if found.width == 1 else as_whole(found, count)


def argmin(x: Value, axis: int | None = None, keepdims: bool = False) -> Value:
    """The same for the smallest; -1 if any is NaN, or all are inf."""
    node_of(x)
    return argmax(~x if is_large(x) else -x, axis, keepdims)


def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """log(sum(exp(x))), without overflow. If every term is -inf, so is it, with no gradient."""
    largest = stop_gradient(max(x, axis, True))
    shift = where(abs(largest) < math.inf, largest, 0.0)
    total = where(largest == -math.inf, largest, shift + log(sum(exp(x - shift), axis, True)))
    return total.reshape(shapes.reduced(x.shape, axis, keepdims)[0])


def softmax(x: Value, axis: Axes = -1) -> Value:
    """exp(x) / sum(exp(x)), without overflow."""
    weights = exp(x - stop_gradient(max(x, axis, True)))
    return weights * (1 / sum(weights, axis, True))


def log_softmax(x: Value, axis: Axes = -1) -> Value:
    """log(softmax(x)), without overflow or underflow."""
    shifted = x - stop_gradient(max(x, axis, True))
    return shifted - log(sum(exp(shifted), axis, True))


def normalize(x: Value, eps: float = 1e-5, axis: Axes = -1) -> Value:
    """`x` with mean 0 and variance 1 along an axis: layer norm without the gain and bias."""
    centred = x - mean(x, axis, True)
    return centred * (1 / sqrt(mean(centred * centred, axis, True) + eps))


def cumsum(x: Value, axis: int = -1) -> Value:
    """The running sum along an axis."""
    node, axis = node_of(x), shapes.axis_number(axis, x.shape)
    length = x.shape[axis]
    if length == 1 or most_of(x) * length > SMALL:
        return _running(operator.add, x, axis)
    sums = value_of(compute(axes.RunningSum(length, row_major(x.shape)[axis]), node), x.shape)
    return sums if x.dtype == FLOAT else as_whole(sums, most_of(x) * length)


def cumprod(x: Value, axis: int = -1) -> Value:
    """The running product along an axis."""
    node_of(x)
    return _running(operator.mul, x, shapes.axis_number(axis, x.shape))


def batch_mean(x: Value) -> Value:
    """For every row, the mean of this step's rows that have input."""
    one = constant_of(node_of(x).builder, 1.0)
    total, count = (value_of(reductions.StepSum().of(node_of(term)), term.shape) for term in (x, one))
    return total / maximum(count, 1.0)


def _reduced(reduction: Callable[[Node, Pattern, int], Node], x: Value, axis: Axes, keepdims: bool) -> Value:
    node = node_of(x)
    shape, pattern = shapes.reduced(x.shape, axis, keepdims)
    return value_of(reduction(node, pattern, math.prod(shape)), shape)


def _in_pairs(pairing: Pairing, x: Value, axis: Axes, keepdims: bool) -> Value:
    """A reduction by halves, from arithmetic that is exact and has its gradient even at 0."""
    shape = shapes.reduced(x.shape, axis, keepdims)[0]
    for number in shapes.axis_numbers(axis, x.shape):
        while (length := x.shape[number]) > 1:
            half = length // 2
            paired = pairing(run_along(x, number, 0, half), run_along(x, number, half, 2 * half))
            x = concat(paired, run_along(x, number, length - 1, length), axis=number) if length % 2 else paired
    return shaped(x, shape)


def _running(pairing: Pairing, x: Value, axis: int) -> Value:
    """Each round takes in twice as many places as the one before."""
    x, length, reach = x + 0 if x.dtype == BOOL else x, x.shape[axis], 1
    while reach < length:
        paired = pairing(run_along(x, axis, 0, length - reach), run_along(x, axis, reach, length))
        x, reach = concat(run_along(x, axis, 0, reach), paired, axis=axis), 2 * reach
    return x
