"""`tnn.Value`: what a layer's author holds in place of a node, so that every operator can mean arithmetic."""

from __future__ import annotations

from numbers import Number, Real
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from tnn._errors import ConfigError
from tnn._primitives import shapes
from tnn._primitives.arithmetic import (
    Add,
    AtLeast,
    Constant,
    Divide,
    Equal,
    Greater,
    Multiply,
    Negate,
    Power,
    Subtract,
    Table,
    compute,
)
from tnn._primitives.axes import spread
from tnn._primitives.matmul import matmul
from tnn._primitives.node import Builder, Node, Primitive
from tnn._primitives.pattern import Pattern
from tnn._primitives.types import Shape

_MULTIPLIED_OUT = 8  # Whole powers up to this one.


class Value:
    """One step's array, in a layer's definition. It has NumPy's arithmetic, comparisons, indexing and `@`."""

    __slots__ = ("_node", "_shape")
    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's arrays and scalars must defer to the operators below.

    def __init__(self, node: Node, shape: Shape) -> None:
        self._node, self._shape = node, shape

    @property
    def width(self) -> int:
        """The number of elements."""
        return self._node.width

    @property
    def shape(self) -> tuple[int, ...]:
        """One to four axes, none of them for rows or time."""
        return self._shape

    @property
    def T(self) -> Value:
        """With its axes reversed."""
        return self.transpose()

    def reshape(self, *shape: Any) -> Value:
        """The same elements, in row-major order. One length may be -1."""
        return value_of(self._node, shapes.reshaped(self.shape, shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: Any) -> Value:
        """With its axes in this order, or reversed."""
        return self._seen_as(*shapes.transposed(self.shape, axes[0] if len(axes) == 1 else axes or None))

    def __repr__(self) -> str:
        return f"<tnn.Value of {f'width {self.width}' if len(self.shape) == 1 else f'shape {self.shape}'}>"

    def __bool__(self) -> bool:
        raise ConfigError(
            "a value is not known while a layer is defined, so `if` cannot test it. "
            "Use tnn.ops.where, or `is` for whether two are the same object."
        )

    def __iter__(self) -> NoReturn:
        raise ConfigError("a value's columns cannot be looped over. Use tnn.ops.sum, tnn.ops.max or tnn.ops.split.")

    def __array_function__(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("NumPy's functions do not work on a layer's values. Use `sum([a, b])`, or those in tnn.ops.")

    if not TYPE_CHECKING:  # Which would take a value for an array.
        __array__ = __array_function__

    def __add__(self, other: Operand) -> Value:
        return apply(Add(), self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply(Add(), other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply(Subtract(), self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply(Subtract(), other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply(Multiply(), self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply(Multiply(), other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply(Divide(), self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply(Divide(), other, self)

    def __pow__(self, other: Operand) -> Value:
        if isinstance(other, Real) and 1 <= abs(other) <= _MULTIPLIED_OUT and other % 1 == 0:
            power = self
            for _ in range(abs(int(float(other))) - 1):
                power *= self
            return power if float(other) > 0 else 1 / power
        return apply(Power(), self, other)

    def __rpow__(self, other: Operand) -> Value:
        return apply(Power(), other, self)

    def __matmul__(self, other: Value | np.ndarray) -> Value:
        return _matmul(self, other)

    def __rmatmul__(self, other: np.ndarray) -> Value:
        return _matmul(other, self)

    def __neg__(self) -> Value:
        return apply(Negate(), self)

    def __gt__(self, other: Any) -> Value:
        return apply(Greater(), self, other)

    def __lt__(self, other: Any) -> Value:
        return apply(Greater(), other, self)

    def __ge__(self, other: Any) -> Value:
        return apply(AtLeast(), self, other)

    def __le__(self, other: Any) -> Value:
        return apply(AtLeast(), other, self)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return self._equality(other, negated=False)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return self._equality(other, negated=True)

    def __getitem__(self, index: Any) -> Value:
        return self._seen_as(*shapes.indexed(self.shape, index))

    def _seen_as(self, shape: Shape, pattern: Pattern) -> Value:
        return value_of(spread(self._node, pattern), shape)

    def _equality(self, other: Any, negated: bool) -> Value:
        if not isinstance(other, Value | Number | np.bool_ | np.ndarray):
            return NotImplemented  # Python then answers, as for `x == None`.
        equal = apply(Equal(), self, cast(Operand, other))
        return 1 - equal if negated else equal


Operand = Value | float | np.ndarray


def _matmul(left: Value | np.ndarray, right: Value | np.ndarray) -> Value:
    if not all(isinstance(side, Value | np.ndarray) and side.shape for side in (left, right)):
        raise ConfigError(f"@ takes values and arrays, but got {_kinds(left, right)}. For a number, use *.")
    left, right = as_values("@", left, right)
    return value_of(*matmul(left._node, left.shape, right._node, right.shape))


def value_of(node: Node, shape: Shape | None = None) -> Value:
    return Value(node, shape or (node.width,))


def node_of(value: Value) -> Node:
    if not isinstance(value, Value):
        raise ConfigError(f"it gives a {type(value).__name__} where one of the layer's values belongs.")
    return value._node


def constant_of(builder: Builder, numbers: float | np.ndarray) -> Value:
    if not isinstance(numbers, np.ndarray):
        return value_of(builder.make(Constant(float(numbers))))
    shape, flat = shapes.as_shape("a constant array", numbers.shape), numbers.astype(np.float64).ravel()
    return value_of(builder.make(Table(flat.tobytes()) if flat.size > 1 else Constant(flat.item())), shape)


def as_values(name: str, *operands: Operand) -> list[Value]:
    """Values as they are, and the numbers and arrays beside them as constants."""
    given = [operand for operand in operands if isinstance(operand, Value)]
    if len(given) == len(operands):
        return given
    if not given or not all(isinstance(operand, Value) or _is_numeric(operand) for operand in operands):
        raise ConfigError(f"{name} takes a layer's values, and numbers beside them, but got {_kinds(*operands)}.")
    builder = given[0]._node.builder
    return [operand if isinstance(operand, Value) else constant_of(builder, operand) for operand in operands]


def broadcast_to(value: Value, shape: Shape) -> Node:
    """A value of one column stays as it is, since pointwise primitives take that for all."""
    if value.width == 1 or value.shape == shape:
        return value._node
    return spread(value._node, Pattern.strided(shape, shapes.strides_within(value.shape, shape)))


def apply(primitive: Primitive, *operands: Operand) -> Value:
    """Apply a pointwise primitive to values, numbers and arrays, which broadcast."""
    values = as_values(primitive.name, *operands)
    shape = shapes.broadcast(primitive.name, [value.shape for value in values])
    return value_of(compute(primitive, *[broadcast_to(value, shape) for value in values]), shape)


def _is_numeric(operand: object) -> bool:
    return operand.dtype.kind in "biuf" if isinstance(operand, np.ndarray) else isinstance(operand, Real | np.bool_)


def _kinds(*operands: object) -> str:
    return ", ".join("Value" if isinstance(operand, Value) else type(operand).__name__ for operand in operands)
