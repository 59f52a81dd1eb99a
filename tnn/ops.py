"""The functions that a layer's step is written with, beside `+ - * / < >` and slices.

Each takes and returns `tnn.Value`s. A number, or a value of width 1, stands for every column.
"""

from collections.abc import Sequence

from tnn._errors import ConfigError
from tnn._primitives.value import Operand, Value, pointwise

__all__ = [
    "abs",
    "batch_mean",
    "concat",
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
    return pointwise("sigmoid", x)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    return pointwise("tanh", x)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), without overflow."""
    return pointwise("softplus", x)


def relu(x: Value) -> Value:
    """max(0, x), with slope 0 at 0."""
    return maximum(0.0, x)


def exp(x: Value) -> Value:
    """e to the power x."""
    return pointwise("exp", x)


def log(x: Value) -> Value:
    """The natural logarithm."""
    return pointwise("log", x)


def sqrt(x: Value) -> Value:
    """The square root."""
    return pointwise("sqrt", x)


def abs(x: Value) -> Value:
    """The absolute value, with slope 0 at 0."""
    return pointwise("abs", x)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger in each column, or NaN if either is. On a tie `a` gets the gradient."""
    return pointwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller in each column, or NaN if either is. On a tie `a` gets the gradient."""
    return -maximum(-a, -b)


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """`yes` where the condition is not 0, else `no`. A NaN on the side not chosen does no harm."""
    return pointwise("where", condition, yes, no)


def stop_gradient(x: Value) -> Value:
    """`x`, with no gradient passing back."""
    return pointwise("stop", x)


def sum(x: Value) -> Value:
    """The sum of the columns, of width 1."""
    return x if x.width == 1 else x.builder.make("row_sum", (x,), 1)


def mean(x: Value) -> Value:
    """The mean of the columns, of width 1."""
    return sum(x) / x.width


def max(x: Value) -> Value:
    """The largest column, of width 1. Ties share the gradient."""
    return x if x.width == 1 else x.builder.make("row_max", (x,), 1)


def logsumexp(x: Value) -> Value:
    """log(sum(exp(x))), of width 1, without overflow."""
    largest = stop_gradient(max(x))
    return largest + log(sum(exp(x - largest)))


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
    builder = x.builder
    count = builder.make("pool", (builder.constant(1),), 1, "step")
    return builder.make("pool", (x,), x.width, "step") / maximum(count, 1.0)


def one_hot(ids: Value, width: int) -> Value:
    """1 in the column that an index port names; all zeros for -1."""
    if ids.width != 1:
        raise ConfigError(f"one_hot takes an index port, but got a value of width {ids.width}.")
    return ids.builder.make("one_hot", (ids,), width)


def concat(*parts: Value) -> Value:
    """The parts side by side."""
    return parts[0].builder.concat(parts)


def split(x: Value, parts: int | Sequence[int]) -> list[Value]:
    """Cut `x` into a number of equal parts, or into parts of the given widths."""
    widths = [x.width // parts] * parts if isinstance(parts, int) else parts
    pieces, start = [], 0
    for width in widths:
        if 0 < width <= x.width - start:
            pieces.append(x[start : start + width])
        start += width
    if start != x.width or len(pieces) != len(widths):
        raise ConfigError(f"a width of {x.width} cannot be split into {parts}. The parts must add up to it.")
    return pieces
