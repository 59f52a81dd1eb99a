"""`tnn.Value`: what a layer's author holds in place of a node, so that every operator can mean arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral, Number, Real
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from tnn._errors import ConfigError, quoted
from tnn._primitives import shapes
from tnn._primitives.arithmetic import (
    Add,
    AtLeast,
    Constant,
    Divide,
    Equal,
    Floor,
    Fmod,
    Greater,
    Maximum,
    Multiply,
    Negate,
    Power,
    Subtract,
    Table,
    Where,
    compute,
)
from tnn._primitives.axes import spread
from tnn._primitives.matmul import matmul
from tnn._primitives.node import Builder, Node, Primitive
from tnn._primitives.pattern import Pattern
from tnn._primitives.types import Shape
from tnn._primitives.whole import LIMBS, ROUNDED, SMALL, Exact, Operation, limbs_of

FLOAT, WHOLE, BOOL = map(np.dtype, (np.float32, np.int64, np.bool_))
ANY_WHOLE = 2**63  # The size of a whole number that nothing is known of.
_MULTIPLIED_OUT = 8  # Whole powers up to this one.


class Value:
    """One step's array, in a layer's definition. It has NumPy's arithmetic, comparisons, indexing and `@`."""

    __slots__ = ("_dtype", "_limbs", "_most", "_node", "_shape")
    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's arrays and scalars must defer to the operators below.

    def __init__(
        self, node: Node, shape: Shape, dtype: np.dtype = FLOAT, most: int = 0, limbs: tuple[Node, ...] = ()
    ) -> None:
        """`most` bounds the size of whole numbers. Large ones have `limbs`, and then `node` is the nearest float."""
        self._node, self._shape, self._dtype, self._most, self._limbs = node, shape, dtype, most, limbs

    @property
    def dtype(self) -> np.dtype:
        """float32, int64 or bool."""
        return self._dtype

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
        return shaped(self, shapes.reshaped(self.shape, shape[0] if len(shape) == 1 else shape))

    def astype(self, dtype: Any) -> Value:
        """As float32, int64 or bool. A float loses its fraction."""
        if (wanted := dtype_of(dtype)) == self._dtype:
            return self
        if wanted == BOOL:
            return self != 0
        if self._dtype == FLOAT:
            return exactly(Operation.KEEP, self, 0, ANY_WHOLE)
        return Value(self._node, self._shape, wanted, self._most * (wanted == WHOLE))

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
        return arithmetic(Operation.ADD, self, other)

    def __radd__(self, other: Operand) -> Value:
        return arithmetic(Operation.ADD, other, self)

    def __sub__(self, other: Operand) -> Value:
        return arithmetic(Operation.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return arithmetic(Operation.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Value:
        return arithmetic(Operation.MULTIPLY, self, other)

    def __rmul__(self, other: Operand) -> Value:
        return arithmetic(Operation.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply(Divide(), self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply(Divide(), other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return _divided(self, other)[0]

    def __rfloordiv__(self, other: Operand) -> Value:
        return _divided(other, self)[0]

    def __mod__(self, other: Operand) -> Value:
        return _divided(self, other)[1]

    def __rmod__(self, other: Operand) -> Value:
        return _divided(other, self)[1]

    def __pow__(self, other: Operand) -> Value:
        if isinstance(other, Real) and 1 <= abs(other) <= _MULTIPLIED_OUT and other % 1 == 0:
            power = base = self if isinstance(other, Integral) else self.astype(FLOAT)
            for _ in range(abs(int(float(other))) - 1):
                power *= base
            return power if float(other) > 0 else 1 / power
        if isinstance(other, Real) and float(other) < 0:
            return apply(Power(), self, other)
        return arithmetic(Operation.POWER, self, other)

    def __rpow__(self, other: Operand) -> Value:
        return arithmetic(Operation.POWER, other, self)

    def __and__(self, other: Operand) -> Value:
        return arithmetic(Operation.BITWISE_AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return arithmetic(Operation.BITWISE_OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return arithmetic(Operation.BITWISE_XOR, self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return self == 0 if self._dtype == BOOL else -1 - self if self._dtype == WHOLE else self ^ -1

    def __matmul__(self, other: Value | np.ndarray) -> Value:
        return _matmul(self, other)

    def __rmatmul__(self, other: np.ndarray) -> Value:
        return _matmul(other, self)

    def __neg__(self) -> Value:
        if self._limbs:
            return 0 - self
        return Value(compute(Negate(), self._node), self._shape, FLOAT if self._dtype == FLOAT else WHOLE, self._most)

    def __gt__(self, other: Any) -> Value:
        return arithmetic(Operation.GREATER, self, other)

    def __lt__(self, other: Any) -> Value:
        return arithmetic(Operation.GREATER, other, self)

    def __ge__(self, other: Any) -> Value:
        return arithmetic(Operation.GREATER_EQUAL, self, other)

    def __le__(self, other: Any) -> Value:
        return arithmetic(Operation.GREATER_EQUAL, other, self)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return self._equality(other, negated=False)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return self._equality(other, negated=True)

    def __getitem__(self, index: Any) -> Value:
        return self._seen_as(*shapes.indexed(self.shape, index))

    def _seen_as(self, shape: Shape, pattern: Pattern) -> Value:
        return moved(lambda node: spread(node, pattern), shape, self)

    def _equality(self, other: Any, negated: bool) -> Value:
        if not isinstance(other, Value | Number | np.bool_ | np.ndarray):
            return NotImplemented  # Python then answers, as for `x == None`.
        equal = arithmetic(Operation.EQUAL, self, cast(Operand, other))
        return as_bool(1 - equal) if negated else equal


Operand = Value | float | np.ndarray


def _matmul(left: Value | np.ndarray, right: Value | np.ndarray) -> Value:
    if not all(isinstance(side, Value | np.ndarray) and side.shape for side in (left, right)):
        raise ConfigError(f"@ takes values and arrays, but got {_kinds(left, right)}. For a number, use *.")
    left, right = as_values("@", left, right)
    product, shape = matmul(left._node, left.shape, right._node, right.shape)
    if FLOAT in (left.dtype, right.dtype):
        return Value(product, shape)
    if (most := left._most * right._most * left.shape[-1]) <= SMALL:
        return Value(product, shape, WHOLE, most)
    left, right = (left if len(left.shape) > 1 else left[None]), (right if len(right.shape) > 1 else right[:, None])
    terms = (left[..., k : k + 1] * right[..., k : k + 1, :] for k in range(left.shape[-1]))
    return shaped(sum(terms, next(terms)), shape)


def value_of(node: Node, shape: Shape | None = None) -> Value:
    """An index is a whole number, and any other node a float."""
    bound = node.type.bound
    return Value(node, shape or (node.width,), *(() if bound is None else (WHOLE, max(bound, 1))))


def shaped(value: Value, shape: Shape) -> Value:
    return Value(value._node, shape, value._dtype, value._most, value._limbs)


def as_bool(value: Value) -> Value:
    """One that is known to hold only 0 and 1."""
    return Value(value._node, value._shape, BOOL, 1)


def as_whole(value: Value, most: int) -> Value:
    """One that is known to hold only small whole numbers, up to this size."""
    return Value(value._node, value._shape, WHOLE, most)


def most_of(value: Value) -> int:
    """A bound on the size of its whole numbers."""
    return value._most


def is_large(value: Value) -> bool:
    """Whether it holds whole numbers that a float may not."""
    return bool(value._limbs)


def from_limbs(limbs: Sequence[Node], shape: Shape, most: int = ANY_WHOLE) -> Value:
    return Value(compute(Exact(Operation.KEEP, ROUNDED), *limbs, *[0.0] * LIMBS), shape, WHOLE, most, tuple(limbs))


def limbs_in(value: Value) -> tuple[Node, ...]:
    if value._limbs:
        return value._limbs
    return value._node, *[value._node.builder.make(Constant(0.0, value.width))] * (LIMBS - 1)


def dtype_of(dtype: Any) -> np.dtype:
    try:
        return {"f": FLOAT, "i": WHOLE, "b": BOOL}[np.dtype(dtype).kind]
    except (KeyError, TypeError):
        raise ConfigError(
            f'a value cannot have the dtype {quoted(dtype)}. Give "float32", "int64" or "bool".'
        ) from None


def promoted(*values: Value) -> np.dtype:
    dtypes = {value._dtype for value in values}
    return FLOAT if FLOAT in dtypes else WHOLE if WHOLE in dtypes else BOOL


def moved(move: Callable[..., Node], shape: Shape, *values: Value) -> Value:
    """Apply to values of any dtype a function of nodes that only moves elements, or puts zeros."""
    if (dtype := promoted(*values)) == FLOAT:
        return Value(move(*[value._node for value in values]), shape)
    if (most := max(value._most for value in values)) <= SMALL:
        return Value(move(*[value._node for value in values]), shape, dtype, most)
    return from_limbs([move(*limbs) for limbs in zip(*map(limbs_in, values), strict=True)], shape, most)


def node_of(value: Value) -> Node:
    if not isinstance(value, Value):
        raise ConfigError(f"it gives a {type(value).__name__} where one of the layer's values belongs.")
    return value._node


def constant_of(builder: Builder, numbers: float | np.ndarray) -> Value:
    if type(numbers) is float or (type(numbers) is int and abs(numbers) >= ANY_WHOLE and numbers != -ANY_WHOLE):
        return value_of(builder.make(Constant(float(numbers))))
    if type(numbers) is int and abs(numbers) <= SMALL:
        return Value(builder.make(Constant(float(numbers))), (1,), WHOLE, abs(numbers))

    def node(array: np.ndarray) -> Node:
        flat = array.astype(np.float64).ravel()
        return builder.make(Table(flat.tobytes()) if flat.size > 1 else Constant(flat.item()))

    array = np.asarray(numbers)
    shape = shapes.as_shape("a constant array", array.shape)
    if array.dtype.kind not in "biu":
        return Value(node(array), shape)
    if (most := max(-int(array.min()), int(array.max()))) <= SMALL:
        return Value(node(array), shape, BOOL if array.dtype == BOOL else WHOLE, most)
    return Value(node(array), shape, WHOLE, most, tuple(map(node, limbs_of(array.astype(np.int64)))))


def as_values(name: str, *operands: Operand) -> list[Value]:
    """Values as they are, and the numbers and arrays beside them as constants."""
    given = [operand for operand in operands if isinstance(operand, Value)]
    if len(given) == len(operands):
        return given
    if not given or not all(isinstance(operand, Value) or _is_numeric(operand) for operand in operands):
        raise ConfigError(f"{name} takes a layer's values, and numbers beside them, but got {_kinds(*operands)}.")
    builder = given[0]._node.builder
    return [operand if isinstance(operand, Value) else constant_of(builder, operand) for operand in operands]


def broadcast(name: str, *operands: Operand) -> tuple[list[Value], Shape]:
    """A value of one column stays as it is, since pointwise primitives take that for all."""
    values = as_values(name, *operands)
    shape = shapes.broadcast(name, [value._shape for value in values])
    return [value if value.width == 1 else broadcast_to(value, shape) for value in values], shape


def broadcast_to(value: Value, shape: Shape) -> Value:
    if value._shape == shape:
        return value
    return value._seen_as(shape, Pattern.strided(shape, shapes.strides_within(value._shape, shape)))


def apply(primitive: Primitive, *operands: Operand) -> Value:
    """Apply a pointwise primitive, in floats, to values, numbers and arrays, which broadcast."""
    values, shape = broadcast(primitive.name, *operands)
    return value_of(compute(primitive, *[value._node for value in values]), shape)


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    (condition, *sides), shape = broadcast("where", condition, yes, no)
    return moved(lambda *nodes: compute(Where(), condition._node, *nodes), shape, *sides)


def exactly(operation: Operation, first: Operand, second: Operand, most: int) -> Value:
    """In int64. `most` bounds the result."""
    (first, second), shape = broadcast(operation.name.lower(), first, second)
    args = *limbs_in(first), *limbs_in(second)
    limbs = tuple(compute(Exact(operation, limb), *args) for limb in range(LIMBS) if most > SMALL)
    return Value(compute(Exact(operation, ROUNDED), *args), shape, WHOLE, min(most, ANY_WHOLE), limbs)


def _bits(first: int, second: int) -> int:
    return 1 << max(first, second).bit_length()


def _power(base: int, exponent: int) -> int:
    return max(base, 1) ** min(exponent, 64)


_COMPARISONS = {Operation.GREATER: Greater(), Operation.GREATER_EQUAL: AtLeast(), Operation.EQUAL: Equal()}
_IN_FLOATS = {Operation.ADD: Add(), Operation.SUBTRACT: Subtract(), Operation.MULTIPLY: Multiply(), **_COMPARISONS}
_IN_FLOATS[Operation.MAXIMUM] = Maximum()
_ON_BOOLS = {Operation.BITWISE_AND: Multiply(), Operation.BITWISE_OR: Maximum()}
_ON_BOOLS |= {Operation.MULTIPLY: Multiply(), Operation.MAXIMUM: Maximum()}
# From the sizes of its operands, that of an operation's result.
_MOST: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: int.__add__,
    Operation.SUBTRACT: int.__add__,
    Operation.MULTIPLY: int.__mul__,
    Operation.FLOOR_DIVIDE: lambda dividend, divisor: dividend,
    Operation.REMAINDER: lambda dividend, divisor: divisor,
    Operation.POWER: _power,
    Operation.MAXIMUM: max,
    Operation.BITWISE_AND: _bits,
    Operation.BITWISE_OR: _bits,
    Operation.BITWISE_XOR: _bits,
    Operation.LEFT_SHIFT: lambda number, bits: number << min(bits, 64),
    Operation.RIGHT_SHIFT: lambda number, bits: number,
    **dict.fromkeys(_COMPARISONS, lambda first, second: 1),
}


def arithmetic(operation: Operation, first: Operand, second: Operand) -> Value:
    """With NumPy's promotion, except that bools add up as 0 and 1."""
    primitive = _IN_FLOATS.get(operation)
    first, second = as_values(primitive.name if primitive else operation.name.lower(), first, second)
    if (dtype := promoted(first, second)) == FLOAT:
        if not (primitive := Power() if operation is Operation.POWER else primitive):
            raise ConfigError(f"{operation.name.lower()} takes bools or whole numbers. Compare first, or use astype.")
        result = apply(primitive, first, second)
    elif dtype == BOOL and operation in _ON_BOOLS:
        return as_bool(apply(_ON_BOOLS[operation], first, second))
    elif dtype == BOOL and operation is Operation.BITWISE_XOR:
        return first != second
    elif max(most := _MOST[operation](first._most, second._most), first._most, second._most) <= SMALL and primitive:
        result = as_whole(apply(primitive, first, second), most)
    else:
        result = exactly(operation, first, second, most)
    return as_bool(result) if operation in _COMPARISONS else result


def _divided(dividend: Operand, divisor: Operand) -> tuple[Value, Value]:
    """The quotient, rounded down, and the remainder."""
    a, b = as_values("a division", dividend, divisor)
    if promoted(a, b) != FLOAT:
        return arithmetic(Operation.FLOOR_DIVIDE, a, b), arithmetic(Operation.REMAINDER, a, b)
    left = apply(Fmod(), a, b)
    is_too_high = (left != 0) & ((left < 0) != (b < 0))
    quotient = (a - left) / b - is_too_high  # Whole but for rounding, which floor(a / b) would take the wrong way.
    below = apply(Floor(), quotient)
    return select(b == 0, apply(Floor(), a / b), below + (quotient - below > 0.5)), select(is_too_high, left + b, left)


def _is_numeric(operand: object) -> bool:
    return operand.dtype.kind in "biuf" if isinstance(operand, np.ndarray) else isinstance(operand, Real | np.bool_)


def _kinds(*operands: object) -> str:
    return ", ".join("Value" if isinstance(operand, Value) else type(operand).__name__ for operand in operands)
