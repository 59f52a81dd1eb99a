"""Functions of each element."""

import math
from typing import Any

from tnn._primitives import arithmetic, functions
from tnn._primitives.value import FLOAT, Operand, Value, apply, as_values, select
from tnn._primitives.value import arithmetic as operate
from tnn._primitives.whole import Operation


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
    return maximum(0, x)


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


def arctan(x: Value) -> Value:
    """The angle whose tangent is x, in radians."""
    return apply(functions.Arctan(), x)


def abs(x: Value) -> Value:
    """The absolute value, with slope 0 at 0."""
    return apply(functions.Abs(), x) if _is_float(x) else maximum(x, -x)


def sign(x: Value) -> Value:
    """-1, 0 or 1; NaN for NaN."""
    whole = (x > 0) - (x < 0)
    return where(x == x, whole, x) if _is_float(x) else whole


def floor(x: Value) -> Value:
    """Rounded down."""
    return apply(arithmetic.Floor(), x) if _is_float(x) else x


def ceil(x: Value) -> Value:
    """Rounded up."""
    return -floor(-x) if _is_float(x) else x


def round(x: Value) -> Value:
    """Rounded to the nearest whole number, and a half to the even one."""
    if not _is_float(x):
        return x
    below = floor(x)
    middle, is_odd = below + 0.5, floor(0.5 * below) != 0.5 * below
    return where((x != below) & ((x > middle) | ((x == middle) & is_odd)), below + 1, below)


def astype(x: Value, dtype: Any) -> Value:
    """`x` as "float32", "int64" or "bool". A float loses its fraction."""
    return as_values("astype", x)[0].astype(dtype)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger in each column, or NaN if either is. On a tie `a` gets the gradient."""
    return operate(Operation.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller in each column, or NaN if either is. On a tie `a` gets the gradient."""
    a, b = as_values("minimum", a, b)
    return -maximum(-a, -b) if _is_float(a) or _is_float(b) else where(a > b, b, a)


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """`yes` where the condition is not 0, else `no`. A NaN on the side not chosen does no harm."""
    return select(condition, yes, no)


def stop_gradient(x: Value) -> Value:
    """`x`, with no gradient passing back."""
    return apply(arithmetic.StopGradient(), x) if _is_float(x) else x


def _is_float(x: Value) -> bool:
    return as_values("this function", x)[0].dtype == FLOAT
