"""One derivative rule for each primitive, itself written in primitives."""

from collections.abc import Callable

import numpy as np

from tnn._primitives.value import Matrix, Operand, Value, pointwise, widen


def chain(gradient: Value, slope: Operand) -> Value:
    """gradient * slope, but 0 wherever the gradient is, so that a step nobody uses cannot spread a NaN."""
    if isinstance(slope, Value) and slope.op in ("constant", "mask"):
        return gradient * slope
    return pointwise("chain", gradient, slope)


def _where(condition: Value, yes: Operand, no: Operand) -> Value:
    return pointwise("where", condition, yes, no)


def _choose(condition: Value, gradient: Value, chosen: bool) -> Value:
    return _where(condition, gradient, 0.0) if chosen else _where(condition, 0.0, gradient)


def _pool(g: Value, y: Value, _: int) -> Value:
    if y.attr == "step":
        return _where(y.builder.make("found", (), 1, 0), y.builder.make("pool", (g,), g.width, "step"), 0.0)
    # Margin steps read the pooled value too, so their gradients count, although they are not pooled.
    return _where(y.builder.make("emitted", (), 1), y.builder.make("pool", (g,), g.width, "window"), 0.0)


def _row_max(g: Value, y: Value, _: int) -> Value:
    winners = 1 - (y > y.args[0])
    return chain(g, winners / y.builder.make("row_sum", (winners,), 1))


def _regroup(g: Value, y: Value, _: int) -> Value:
    table, width = np.array(y.attr), y.args[0].width
    readers = np.argsort(table, axis=None, kind="stable").reshape(width, -1) // table.shape[1]
    return y.builder.make("regroup", (g,), width, tuple(map(tuple, readers.tolist())))


def _concat(g: Value, y: Value, position: int) -> Value:
    return y.builder.slice(g, sum(part.width for part in y.args[:position]), y.args[position].width)


def _product(g: Value, y: Value, _: int) -> Value:
    return y.builder.make("product", (g,), y.args[0].width, Matrix(y.attr.weights, not y.attr.transposed))


# (gradient of y, y, position of an argument) -> that argument's gradient.
# Slices, shifts and parameters route gradients without arithmetic: see `backward`.
RULES: dict[str, Callable[[Value, Value, int], Value]] = {
    "copy": lambda g, y, i: g,
    "add": lambda g, y, i: g,
    "subtract": lambda g, y, i: -g if i else g,
    "negate": lambda g, y, i: -g,
    "multiply": lambda g, y, i: chain(g, y.args[1 - i]),
    "divide": lambda g, y, i: chain(g, -y / y.args[1] if i else 1 / y.args[1]),
    "exp": lambda g, y, i: chain(g, y),
    "log": lambda g, y, i: chain(g, 1 / y.args[0]),
    "sqrt": lambda g, y, i: chain(g, 0.5 / y),
    "abs": lambda g, y, i: chain(g, (y.args[0] > 0) - (y.args[0] < 0)),
    "sigmoid": lambda g, y, i: chain(g, y * (1 - y)),
    "tanh": lambda g, y, i: chain(g, 1 - y * y),
    "softplus": lambda g, y, i: chain(g, pointwise("sigmoid", y.args[0])),
    "maximum": lambda g, y, i: _choose(y.args[1] > y.args[0], g, i == 1),
    "where": lambda g, y, i: _choose(y.args[0], g, i == 1),
    "row_sum": lambda g, y, i: widen(g, y.args[0].width),
    "row_max": _row_max,
    "pool": _pool,
    "regroup": _regroup,
    "concat": _concat,
    "product": _product,
}


def differentiable_positions(value: Value) -> range:
    """The arguments through which a gradient passes."""
    if value.op not in RULES and value.op != "slice":
        return range(0)
    return range(value.op == "where", len(value.args))
