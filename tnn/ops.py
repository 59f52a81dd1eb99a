"""The functions that a layer's step is written with, beside a value's own operators.

Each takes and returns `tnn.Value`s. Shapes, axes and broadcasting follow NumPy, with no axis for rows or time.
"""

import builtins
import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from tnn._errors import ConfigError, quoted
from tnn._primitives import arithmetic, axes, functions, parameters, reductions, shapes, slicing
from tnn._primitives.arithmetic import compute
from tnn._primitives.node import Node
from tnn._primitives.pattern import Dim, Pattern, row_major
from tnn._primitives.shapes import Axes
from tnn._primitives.types import size
from tnn._primitives.value import Operand, Value, apply, as_values, constant_of, node_of, value_of

__all__ = [
    "abs",
    "argmax",
    "batch_mean",
    "concat",
    "cos",
    "cumsum",
    "erf",
    "exp",
    "expm1",
    "gelu",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "normalize",
    "one_hot",
    "relu",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "stop_gradient",
    "sum",
    "take",
    "tanh",
    "where",
]


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    return apply(functions.Sigmoid(), x)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    return apply(functions.Tanh(), x)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), without overflow."""
    return apply(functions.Softplus(), x)


def relu(x: Value) -> Value:
    """max(0, x), with slope 0 at 0."""
    return maximum(0.0, x)


def exp(x: Value) -> Value:
    """e to the power x."""
    return apply(functions.Exp(), x)


def log(x: Value) -> Value:
    """The natural logarithm."""
    return apply(arithmetic.Log(), x)


def expm1(x: Value) -> Value:
    """exp(x) - 1, accurate near 0."""
    return apply(functions.Expm1(), x)


def log1p(x: Value) -> Value:
    """log(1 + x), accurate near 0."""
    return apply(functions.Log1p(), x)


def erf(x: Value) -> Value:
    """The error function."""
    return apply(functions.Erf(), x)


def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    return sigmoid(x) * x


def gelu(x: Value) -> Value:
    """x times the normal distribution function of x: the exact form, not the one with tanh."""
    return (0.5 + 0.5 * erf(x * math.sqrt(0.5))) * x


def sqrt(x: Value) -> Value:
    """The square root."""
    return apply(functions.Sqrt(), x)


def sin(x: Value) -> Value:
    """The sine, of radians."""
    return apply(functions.Sin(), x)


def cos(x: Value) -> Value:
    """The cosine, of radians."""
    return apply(functions.Cos(), x)


def abs(x: Value) -> Value:
    """The absolute value, with slope 0 at 0."""
    return apply(functions.Abs(), x)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger in each column, or NaN if either is. On a tie `a` gets the gradient."""
    return apply(arithmetic.Maximum(), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller in each column, or NaN if either is. On a tie `a` gets the gradient."""
    return -maximum(-a, -b)


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """`yes` where the condition is not 0, else `no`. A NaN on the side not chosen does no harm."""
    return apply(arithmetic.Where(), condition, yes, no)


def stop_gradient(x: Value) -> Value:
    """`x`, with no gradient passing back."""
    return apply(arithmetic.StopGradient(), x)


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The sum along an axis, or several, or all."""
    return _reduced(axes.reduce_sum, x, axis, keepdims)


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The mean along an axis, or several, or all."""
    total = sum(x, axis, keepdims)
    return total / (x.width // total.width)


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The largest along an axis, or several, or all. Ties share the gradient."""
    return _reduced(axes.reduce_max, x, axis, keepdims)


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The smallest along an axis, or several, or all. Ties share the gradient."""
    return -max(-x, axis, keepdims)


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
    if x.width > 1:
        # A spread reads from a store. Worked out a second time, x might round otherwise and never equal its maximum.
        x = value_of(compute(axes.Spread(Pattern.of([Dim(x.width, 1)])), node), x.shape)
    from_end = np.arange(count, 0, -1).reshape(places)
    ranks = where((x == max(x, axis, True)) * (x > -math.inf), from_end, 0.0)
    first = max(where(x == x, ranks, count + 1.0), axis, keepdims)
    found = where(first, count - first, -1.0)
    return apply(arithmetic.AsIndex(count), found) if found.width == 1 else found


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
    if x.shape[axis] == 1:
        return x
    return value_of(compute(axes.RunningSum(x.shape[axis], row_major(x.shape)[axis]), node), x.shape)


def take(x: Value, indices: ArrayLike, axis: int = -1) -> Value:
    """The places along an axis that a constant array of indices names. They may repeat."""
    node, axis = node_of(x), shapes.axis_number(axis, x.shape)
    places, length = np.asarray(None if isinstance(indices, Value) else indices), x.shape[axis]
    if places.dtype.kind not in "iu" or not places.size or places.min() < -length or places.max() >= length:
        raise ConfigError(
            f"take got the indices {quoted(indices)} for axis {axis} of the shape {x.shape}. "
            f"Give constant whole numbers from {-length} to {length - 1}."
        )
    shape = shapes.checked((*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]))
    table = tuple((place % length,) for place in places.ravel().tolist())
    return value_of(compute(axes.Take(table, length, row_major(x.shape)[axis]), node), shape)


def batch_mean(x: Value) -> Value:
    """For every row, the mean of this step's rows that have input."""
    one = constant_of(node_of(x).builder, 1.0)
    total, count = (value_of(reductions.StepSum().of(node_of(term)), term.shape) for term in (x, one))
    return total / maximum(count, 1.0)


def one_hot(ids: Value, width: int) -> Value:
    """1 in the column that an index port names; all zeros for -1."""
    if ids.width != 1:
        raise ConfigError(f"one_hot takes an index port, but got a value of width {ids.width}.")
    return value_of(compute(parameters.OneHot(size("one_hot's width", width)), node_of(ids)))


def concat(*parts: Value | np.ndarray, axis: int = -1) -> Value:
    """The parts, joined along an axis."""
    values = _parts("concat", parts)
    first = values[0].shape
    axis = shapes.axis_number(axis, first)
    for other in (value.shape for value in values):
        if (len(other), other[:axis], other[axis + 1 :]) != (len(first), first[:axis], first[axis + 1 :]):
            raise ConfigError(f"concat got the shapes {first} and {other}. They may differ only in axis {axis}.")
    shape = (*first[:axis], builtins.sum(value.shape[axis] for value in values), *first[axis + 1 :])
    if len(values) == 1 or math.prod(first[:axis]) == 1:
        return value_of(slicing.concat_of([node_of(value) for value in values]), shape)
    # The parts interleave, so each is put in its places among zeros.
    placed, start, strides = [], 0, row_major(shape)
    for value in values:
        placed.append(axes.reduce_sum(node_of(value), Pattern.strided(value.shape, strides, start), math.prod(shape)))
        start += value.shape[axis] * strides[axis]
    return reduce(Value.__add__, (value_of(node, shape) for node in placed))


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
            run = slice(start, start + width)
            pieces.append(x[(*[slice(None)] * axis, run) if axis else run])
        start += width
    if start != length or len(pieces) != len(widths):
        what = f"a width of {length}" if len(x.shape) == 1 else f"axis {axis} of the shape {x.shape}"
        raise ConfigError(f"{what} cannot be split into {parts}. The parts must add up to it.")
    return pieces


def _reduced(reduction: Callable[[Node, Pattern, int], Node], x: Value, axis: Axes, keepdims: bool) -> Value:
    node = node_of(x)
    shape, pattern = shapes.reduced(x.shape, axis, keepdims)
    return value_of(reduction(node, pattern, math.prod(shape)), shape)


def _parts(name: str, parts: Sequence[Value | np.ndarray]) -> list[Value]:
    if not parts or any(isinstance(part, list | tuple) for part in parts):
        raise ConfigError(f"{name} takes its parts one by one, as in {name}(a, b) or {name}(*parts).")
    for part in parts:
        if not isinstance(part, np.ndarray):
            node_of(part)
    return as_values(name, *parts)
