"""The table of PyTorch's operators. Where one has a kink, its rule passes the gradient that PyTorch's does."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch

from tnn import ops
from tnn._primitives.value import Value

aten = torch.ops.aten


class Kind(Enum):
    VIEW = auto()  # It shows some of its first argument's elements.
    MOVE = auto()  # It joins or reorders elements.
    POINTWISE = auto()  # Its rule gets flat values, and the other arguments as they are.
    ALONG = auto()  # Its rule gets a value, the axes that it works along, and its other arguments by name.
    PRODUCT = auto()
    OWN = auto()  # `Lowering` has a method of its name.


class Operator(NamedTuple):
    kind: Kind
    rule: Callable[..., Any] | None = None


class Lacking(Exception):
    """An operator's option that we have no rule for."""


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Lacking("rounding_mode")
    return x / y


def _power(x: Any, y: Any) -> Value:
    if not isinstance(y, Value) and abs(y) == 0.5:
        return ops.sqrt(x) if y > 0 else 1 / ops.sqrt(x)
    return x**y


def _maximum(x: Value, y: Value) -> Value:
    return ops.where(x == y, 0.5 * x + 0.5 * y, ops.maximum(x, y))


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    y = scaled(ops.softplus(scaled(x, beta)), 1 / beta)
    return y if threshold >= 20 else ops.where(x * beta > threshold, x, y)  # Above 20 they agree in float32.


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return ops.gelu(x)
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return scaled(ops.where(x > 0, x, scaled(ops.expm1(scaled(x, input_scale)), alpha)), scale)


def _hard_sigmoid(x: Value) -> Value:
    return ops.minimum(6.0, ops.relu(x + 3)) / 6


def _variance(x: Value, axes: list[int], correction: float | None = None) -> Value:
    centred = x - ops.mean(x, axes, True)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return ops.sum(centred * centred, axes, True) / max(count, 0)


def _deviation(x: Value, axes: list[int], correction: float | None = None) -> Value:
    return _root(_variance(x, axes, correction), 2)


def _norm(x: Value, axes: list[int], ord: float = 2) -> Value:
    if math.isinf(ord):
        return (ops.max if ord > 0 else ops.min)(ops.abs(x), axes, True)
    if ord < 1:
        raise Lacking(f"ord={ord}")
    total = ops.sum(x * x if ord == 2 else ops.abs(x) ** ord, axes, True)
    return total if ord == 1 else _root(total, ord)


def _root(x: Value, degree: float) -> Value:
    """With no slope at 0, where it would be infinite."""
    return ops.where(x == 0, 0.0, _power(x, 1 / degree))


def _first_largest(x: Value, axes: list[int]) -> tuple[Value, Value]:
    """Its number and its place. Unlike with `amax`, the first of several gets the whole gradient."""
    (axis,) = axes
    largest = ops.stop_gradient(ops.max(x, axis, True))
    places = np.arange(x.shape[axis]).reshape([-1 if other == axis else 1 for other in range(len(x.shape))])
    place = ops.min(ops.where((x == largest) + (x != x), places, math.inf), axis, True)
    return ops.sum(ops.where(place == places, x, 0.0), axis, True), place


def _first_smallest(x: Value, axes: list[int]) -> tuple[Value, Value]:
    largest, place = _first_largest(-x, axes)
    return -largest, place


_VIEWS = """
    alias clone diagonal expand lift_fresh_copy permute select slice split_with_sizes squeeze unfold unsqueeze
    view _unsafe_view
"""
_MOVES = "cat flip gather index index_select repeat select_scatter slice_scatter"

_POINTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
    "mul": lambda x, y: x * y,
    "div": _divide,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "sign": lambda x: (x > 0) - (x < 0),
    "maximum": _maximum,
    "minimum": lambda x, y: -_maximum(-x, -y),
    "clamp": _clamp,
    "where": ops.where,
    "detach": ops.stop_gradient,
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "sinh": lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2,
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: [-ops.softplus(-x)],
    "gelu": _gelu,
    "elu": _elu,
    "leaky_relu": lambda x, negative_slope=0.01: ops.where(x > 0, x, x * negative_slope),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: ops.minimum(max_val, ops.maximum(min_val, x)),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: x * _hard_sigmoid(x),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "eq": lambda x, y: x == y,
    "ne": lambda x, y: x != y,
    "isnan": lambda x: x != x,
    "isinf": lambda x: ops.abs(x) == math.inf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: (x != 0) * (y != 0),
    "logical_or": lambda x, y: ops.maximum(x != 0, y != 0),
    "logical_xor": lambda x, y: (x != 0) != (y != 0),
}
_POINTWISE |= {f"bitwise_{name}": _POINTWISE[f"logical_{name}"] for name in ("not", "and", "or", "xor")}
_SAME_NAME = "abs cos erf exp expm1 log log1p relu sigmoid silu sin sqrt tanh"
_POINTWISE |= {name: getattr(ops, name) for name in _SAME_NAME.split()}

_ALONG: dict[str, Callable[..., Any]] = {
    "sum": lambda x, axes: ops.sum(x, axes, True),
    "mean": lambda x, axes: ops.mean(x, axes, True),
    "amax": lambda x, axes: ops.max(x, axes, True),
    "amin": lambda x, axes: ops.min(x, axes, True),
    "any": lambda x, axes: ops.max(x != 0, axes, True),
    "logsumexp": lambda x, axes: ops.logsumexp(x, axes, True),
    "max": _first_largest,
    "min": _first_smallest,
    "argmax": lambda x, axes: _first_largest(x, axes)[1],
    "argmin": lambda x, axes: _first_smallest(x, axes)[1],
    "var": _variance,
    "std": _deviation,
    "var_mean": lambda x, axes, correction=None: (_variance(x, axes, correction), ops.mean(x, axes, True)),
    "linalg_vector_norm": _norm,
    "cumsum": lambda x, axes: ops.cumsum(x, *axes),
    "_softmax": lambda x, axes, half_to_float: ops.softmax(x, axes),
    "_log_softmax": lambda x, axes, half_to_float: ops.log_softmax(x, axes),
}

_OWN = "constant_pad_nd copy embedding full index_put rand randn _to_copy"

_BY_NAME = {
    **dict.fromkeys(_VIEWS.split(), Operator(Kind.VIEW)),
    **dict.fromkeys(_MOVES.split(), Operator(Kind.MOVE)),
    **{name: Operator(Kind.POINTWISE, rule) for name, rule in _POINTWISE.items()},
    **{name: Operator(Kind.ALONG, rule) for name, rule in _ALONG.items()},
    **dict.fromkeys(["mm", "bmm", "addmm"], Operator(Kind.PRODUCT)),
    **dict.fromkeys(_OWN.split(), Operator(Kind.OWN)),
}
# Overloads that mean something else than their namesakes.
_LEFT_OUT = {aten.view.dtype, aten.max.other, aten.min.other, aten.rand.generator, aten.randn.generator}

OPERATORS: dict[Any, Operator] = {
    overload: operator
    for name, operator in _BY_NAME.items()
    for overload in (getattr(getattr(aten, name), kind) for kind in getattr(aten, name).overloads())
    if overload not in _LEFT_OUT and not overload._schema.is_mutable
}
