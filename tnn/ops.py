"""The functions that a layer's step is written with, beside `+ - * /`, comparisons and slices.

Each takes and returns `tnn.Value`s. A number, or a value of width 1, stands for every column.
"""

import math
from collections.abc import Iterable, Sequence

from tnn._errors import ConfigError
from tnn._primitives import arithmetic, functions, parameters, reductions, slicing
from tnn._primitives.types import size
from tnn._primitives.value import Operand, Value, apply, node_of, value_of

__all__ = [
    "abs",
    "batch_mean",
    "concat",
    "cos",
    "exp",
    "log",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "minimum",
    "normalize",
    "one_hot",
    "relu",
    "sigmoid",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "stop_gradient",
    "sum",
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
    return apply(functions.Log(), x)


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


def sum(x: Value) -> Value:
    """The sum of the columns, of width 1."""
    return x if x.width == 1 else apply(reductions.RowSum(), x)


def mean(x: Value) -> Value:
    """The mean of the columns, of width 1."""
    return sum(x) / x.width


def max(x: Value) -> Value:
    """The largest column, of width 1. Ties share the gradient."""
    return x if x.width == 1 else apply(reductions.RowMax(), x)


def logsumexp(x: Value) -> Value:
    """log(sum(exp(x))), of width 1, without overflow. If every column is -inf, so is it, with no gradient."""
    largest = stop_gradient(max(x))
    shift = where(abs(largest) < math.inf, largest, 0.0)
    return where(largest == -math.inf, largest, shift + log(sum(exp(x - shift))))


def softmax(x: Value) -> Value:
    """exp(x) / sum(exp(x)), without overflow."""
    weights = exp(x - stop_gradient(max(x)))
    return weights * (1 / sum(weights))


def normalize(x: Value, eps: float = 1e-5) -> Value:
    """`x` with mean 0 and variance 1 over its columns: layer norm without the gain and bias."""
    centred = x - mean(x)
    return centred * (1 / sqrt(mean(centred * centred) + eps))


def batch_mean(x: Value) -> Value:
    """For every row, the mean of this step's rows that have input."""
    one = value_of(node_of(x).builder.make(arithmetic.Constant(1.0)))
    return apply(reductions.StepSum(), x) / maximum(apply(reductions.StepSum(), one), 1.0)


def one_hot(ids: Value, width: int) -> Value:
    """1 in the column that an index port names; all zeros for -1."""
    if ids.width != 1:
        raise ConfigError(f"one_hot takes an index port, but got a value of width {ids.width}.")
    return apply(parameters.OneHot(size("one_hot's width", width)), ids)


def concat(*parts: Value) -> Value:
    """The parts side by side."""
    return value_of(slicing.concat_of([node_of(part) for part in parts]))


def split(x: Value, parts: int | Sequence[int]) -> list[Value]:
    """Cut `x` into a number of equal parts, or into parts of the given widths."""
    if isinstance(parts, Iterable):
        widths = [size("a part's width", width) for width in parts]
    else:
        count = size("the number of parts", parts)
        widths = [x.width // count for _ in range(count)]
    pieces, start = [], 0
    for width in widths:
        if 0 < width <= x.width - start:
            pieces.append(x[start : start + width])
        start += width
    if start != x.width or len(pieces) != len(widths):
        raise ConfigError(f"a width of {x.width} cannot be split into {parts}. The parts must add up to it.")
    return pieces
