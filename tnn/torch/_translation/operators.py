"""The table of the operators that are lowered as they are. PyTorch's others are decomposed into these."""

import math
import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from tnn import ops
from tnn._primitives.arithmetic import Fmod
from tnn._primitives.checks import refuse_where
from tnn._primitives.value import BOOL, FLOAT, Value, apply, arithmetic, as_values, as_whole, promoted
from tnn._primitives.whole import Operation
from tnn.ops._indexing import picked, ranked
from tnn.torch._refusals import Lacking
from tnn.torch._translation.expressions import RESHAPES
from tnn.torch._translation.kinks import is_above, limited, slopes

_NAMES = {"self": "x", "other": "y"}


class Kind(Enum):
    """A rule takes its arguments by their names in PyTorch's schema, with `x` for `self` and `y` for `other`."""

    RESHAPE = auto()  # Its result has the same elements in the same order.
    POINTWISE = auto()  # Its rule gets flat values.
    REDUCE = auto()  # Its rule gets a value and `axes`, and keeps those with a length of 1.
    ALONG = auto()  # The same, but the result has those axes in full.
    OWN = auto()  # `Lowering` has a method of its name. So has `Sizes`, unless it only draws or broadcasts.


class Operator(NamedTuple):
    kind: Kind
    rule: Any = None  # It gives a value, or one for each of the operator's results.
    neutral: float | None = None  # What padding must hold, so as to make no difference.


def renamed(args: dict[str, Any]) -> dict[str, Any]:
    """As a rule takes them."""
    return {_NAMES.get(name, name): value for name, value in args.items()}


def wants_as_it_is(name: str, argument: str, number: float) -> bool:
    """Whether a rule must know a number. The others get a value that can change from call to call."""
    if (name, argument) == ("pow", "exponent"):
        return abs(number) == 0.5 or (abs(number) <= 8 and number % 1 == 0)
    return (
        (name, argument) == ("softplus", "threshold")
        or OPERATORS[name].kind in (Kind.REDUCE, Kind.ALONG)
        or name == "addmm"
    )


def scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Value) and factor == 1 else x * factor


def _truncated(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _divisor(x: Any, y: Any) -> tuple[Value, Value]:
    x, y = as_values("a division", x, y)
    if promoted(x, y) != FLOAT:
        refuse_where(y == 0, "a whole number is divided by 0.")
    return x, y


def _fmod(x: Any, y: Any) -> Value:
    x, y = _divisor(x, y)
    left = x % y
    return apply(Fmod(), x, y) if left.dtype == FLOAT else ops.where((left != 0) & ((x < 0) != (y < 0)), left - y, left)


def _divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    if not rounding_mode:
        return x / y
    x, y = _divisor(x, y)
    if rounding_mode == "floor":
        return x // y
    return _truncated(x / y) if promoted(x, y) == FLOAT else (x - _fmod(x, y)) // y


def _power(x: Any, exponent: Any) -> Value:
    if not isinstance(exponent, Value) and abs(exponent) == 0.5:
        return ops.sqrt(x) if exponent > 0 else 1 / ops.sqrt(x)
    return x**exponent


def _clamp(x: Value, min: Any = None, max: Any = None, are_tensors: bool = False) -> Value:
    name = "clamp" if min is not None and max is not None else "clamp_max" if min is None else "clamp_min"
    given = [(limit, is_raised) for limit, is_raised in ((min, True), (max, False)) if limit is not None]
    return limited(name, x, [limit for limit, _ in given], [is_raised for _, is_raised in given], are_tensors)


def _softplus(x: Value, beta: Any = 1, threshold: float = 20) -> Value:
    y = scaled(ops.softplus(scaled(x, beta)), 1 / beta)
    return y if threshold >= 20 else ops.where(x * beta > threshold, x, y)  # Above 20 they agree in float32.


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return ops.gelu(x)
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _elu(x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    return scaled(ops.where(is_above("elu", x, 0, 2), x, scaled(ops.expm1(scaled(x, input_scale)), alpha)), scale)


def _hard(name: str, x: Value, low: Any, middle: Value, high: Any) -> Value:
    return ops.where(x != x, x, ops.where(is_above(name, x, 3), high, ops.where(is_above(name, x, -3), middle, low)))


def _sign(x: Value) -> Value:
    """0 for NaN, and with a gradient of zeros."""
    return ops.where(x > math.inf, x, (x > 0) - (x < 0)) if x.dtype == FLOAT else ops.sign(x)


def _angle(x: Value, y: Value) -> Value:
    """atan2, from the quotient that is not the larger."""
    is_steep, turn = ops.abs(x) > ops.abs(y), ops.where(x < 0, -math.pi, math.pi)
    flat = ops.where(y == 0, 0.0, ops.arctan(x / y)) + ops.where(y < 0, turn, 0.0)
    return ops.where(is_steep, turn / 2 - ops.arctan(y / x), flat)


def _area(x: Value) -> Value:
    """asinh, from 0 up."""
    return ops.where(x > 1e9, ops.log(x) + math.log(2), ops.log1p(x + x * x / (1 + ops.sqrt(1 + x * x))))


def _lerp(x: Value, end: Value, weight: Any) -> Value:
    return ops.where(
        ops.abs(as_values("lerp", x, weight)[1]) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight)
    )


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


def _first(extreme: Callable[..., Value], x: Value, axes: list[int]) -> tuple[Value, Value]:
    """Its number and its place. Unlike with `amax`, the first of several gets the whole gradient."""
    best = ops.stop_gradient(extreme(x, axes, True))
    sizes = [x.shape[axis] for axis in axes]
    places = np.arange(math.prod(sizes)).reshape(sizes + [1] * (len(x.shape) - len(axes)))
    places = np.moveaxis(places, range(len(axes)), axes)
    is_best = (x == best) | (x != x) if x.dtype == FLOAT else x == best
    place = as_whole(ops.min(ops.where(is_best, places, places.size - 1), axes, True), places.size)
    return ops.sum(ops.where(place == places, x, 0.0), axes, True) if x.dtype == FLOAT else best, place


def _ranked(x: Value, axes: list[int], count: int | None, descending: bool) -> tuple[Value, Value]:
    places = ranked(x, count, axes[0], descending)
    return picked(x, places, axes[0]), places


def _either(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda x, y: function(*(own.astype(BOOL) for own in as_values("logic", x, y)))


def _on(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, y: function(x, y)


def _shift(operation: Operation) -> Callable[..., Value]:
    return lambda x, y: arithmetic(operation, x, y)


_POINTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - scaled(x, alpha),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + scaled(tensor1, value) * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, value=1: x + scaled(tensor1, value) / tensor2,
    "lerp": _lerp,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": lambda x, y: operator.mod(*_divisor(x, y)),
    "fmod": _fmod,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "sign": _sign,
    "sgn": _sign,
    "trunc": _truncated,
    "round": lambda x, decimals=0: ops.round(x * 10.0**decimals) / 10.0**decimals if decimals else ops.round(x),
    "maximum": lambda x, y: limited("maximum", x, [y], [True], True),
    "minimum": lambda x, y: limited("minimum", x, [y], [False], True),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": _clamp,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _hardtanh(x, min_val, max_val),
    "where": lambda condition, x, y: ops.where(condition, x, y),
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "threshold": lambda x, threshold, value: ops.where(x <= threshold, value, x),
    "detach": ops.stop_gradient,
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "sinh": lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2,
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "atan": ops.arctan,
    "atan2": _angle,
    "asin": lambda x: 2 * ops.arctan(x / (1 + ops.sqrt((1 - x) * (1 + x)))),
    "acos": lambda x: _angle(ops.sqrt((1 - x) * (1 + x)), x),
    "asinh": lambda x: ops.where(x < 0, -_area(-x), _area(x)),
    "hypot": lambda x, y: ops.sqrt(x * x + y * y),
    "atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) / 2,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: -ops.softplus(-x),
    "logaddexp": lambda x, y: ops.where(
        (x == y) & (ops.abs(x) == math.inf), x, ops.where(x > y, x + ops.softplus(y - x), y + ops.softplus(x - y))
    ),
    "gelu": _gelu,
    "elu": _elu,
    "leaky_relu": lambda x, negative_slope=0.01: ops.where(is_above("leaky_relu", x, 0), x, x * negative_slope),
    "hardsigmoid": lambda x: _hard("hardsigmoid", x, 0.0, (x + 3) / 6, 1.0),
    "hardswish": lambda x: _hard("hardswish", x, 0.0, x * (x + 3) / 6, x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: ops.abs(x) == math.inf,
    "logical_not": lambda x: x == 0,
    "bitwise_not": lambda x: ~x,
    **{name: _on(getattr(operator, name)) for name in ("mul", "gt", "ge", "lt", "le", "eq", "ne")},
    **{f"bitwise_{name}": _on(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _either(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    **dict.fromkeys(["__lshift__", "bitwise_left_shift"], _shift(Operation.LEFT_SHIFT)),
    **dict.fromkeys(["__rshift__", "bitwise_right_shift"], _shift(Operation.RIGHT_SHIFT)),
}
_SAME_NAME = "abs ceil cos erf exp expm1 floor log log1p relu sigmoid silu sin sqrt tanh"
_POINTWISE |= {name: getattr(ops, name) for name in _SAME_NAME.split()}


def _hardtanh(x: Value, low: Any, high: Any) -> Value:
    at_low, at_high = (bool(slopes("hardtanh", (end, -1, 1), 1)[0]) for end in (-1, 1))
    low, high = as_values("hardtanh", x, low, high)[1:]
    x = ops.maximum(x, low) if at_low else ops.maximum(low, x)
    return ops.minimum(x, high) if at_high else ops.minimum(high, x)


def _keeping(reduction: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, axes: reduction(x, axes, True)


_REDUCE: dict[str, tuple[Callable[..., Any], float | None]] = {
    "sum": (_keeping(ops.sum), 0),
    "prod": (_keeping(ops.prod), 1),
    "amax": (_keeping(ops.max), -math.inf),
    "amin": (_keeping(ops.min), math.inf),
    "any": (_keeping(ops.any), 0),
    "all": (_keeping(ops.all), 1),
    "logsumexp": (_keeping(ops.logsumexp), -math.inf),
    "max": (lambda x, axes: _first(ops.max, x, axes), -math.inf),
    "min": (lambda x, axes: _first(ops.min, x, axes), math.inf),
    "argmax": (lambda x, axes: _first(ops.max, x, axes)[1], None),
    "argmin": (lambda x, axes: _first(ops.min, x, axes)[1], None),
    "var": (_variance, None),
    "std": (_deviation, None),
    "var_mean": (lambda x, axes, **more: (_variance(x, axes, **more), ops.mean(x, axes, True)), None),
    "std_mean": (lambda x, axes, **more: (_deviation(x, axes, **more), ops.mean(x, axes, True)), None),
    "linalg_vector_norm": (_norm, None),
}
_ALONG: dict[str, tuple[Callable[..., Any], float | None]] = {
    "cumsum": (lambda x, axes: ops.cumsum(x, *axes), 0),
    "cumprod": (lambda x, axes: ops.cumprod(x, *axes), 1),
    "_softmax": (lambda x, axes, **_: ops.softmax(x, axes), -math.inf),
    "_log_softmax": (lambda x, axes, **_: ops.log_softmax(x, axes), -math.inf),
    "sort": (lambda x, axes, descending=False, **_: _ranked(x, axes, None, descending), None),
    "topk": (lambda x, axes, k, largest=True, **_: _ranked(x, axes, k, largest), None),
}
_OWN = """
    addmm bmm cat check convolution diagonal embedding expand flip gather gradient_of linalg_cholesky_ex
    _linalg_slogdet _linalg_solve_ex linalg_solve_triangular mm own_gradient permute rand randn scatter scatter_add
    slice _to_copy unfold written
"""

OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(RESHAPES, Operator(Kind.RESHAPE)),
    **{name: Operator(Kind.POINTWISE, rule) for name, rule in _POINTWISE.items()},
    **{name: Operator(Kind.REDUCE, *rule) for name, rule in _REDUCE.items()},
    **{name: Operator(Kind.ALONG, *rule) for name, rule in _ALONG.items()},
    **dict.fromkeys(_OWN.split(), Operator(Kind.OWN)),
}


def axes_of(name: str, args: dict[str, Any], count: int) -> list[int]:
    """Those that an operator of the kinds REDUCE and ALONG works on."""
    dims = args.get("dim", -1 if name in ("sort", "topk") else None)
    return sorted(dim % count for dim in ([dims] if isinstance(dims, int) else dims or range(count)) if count)
