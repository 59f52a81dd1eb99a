"""`tnn.Value`: what a layer's author holds in place of a node, so that every operator can mean arithmetic."""

from __future__ import annotations

import warnings
from numbers import Number, Real
from typing import Any, NoReturn

import numpy as np

from tnn._errors import ConfigError
from tnn._primitives.arithmetic import Add, AtLeast, Divide, Equal, Greater, Multiply, Negate, Subtract, compute
from tnn._primitives.node import Node, Primitive
from tnn._primitives.slicing import slice_of


class Value:
    """One step's vector, in a layer's definition. It has a `width`, arithmetic, comparisons and `[start:stop]`."""

    __slots__ = ("_made",)
    __array_ufunc__ = None  # NumPy scalars must defer to the operators below.

    def __init__(self, node: Node) -> None:
        self._made = node

    @property
    def _node(self) -> Node:
        return self._made

    @property
    def width(self) -> int:
        """The number of columns."""
        return self._node.width

    @property
    def shape(self) -> tuple[int, ...]:
        """`(width,)`: there is no axis for rows or time."""
        return self._node.type.shape

    def __repr__(self) -> str:
        return f"<tnn.Value of width {self.width}>"

    def __hash__(self) -> int:
        return hash(self._node)

    def __bool__(self) -> bool:
        raise ConfigError("a value is not known while a layer is defined, so `if` cannot test it. Use tnn.ops.where.")

    def __iter__(self) -> NoReturn:
        raise ConfigError("a value's columns cannot be looped over. Use tnn.ops.sum, tnn.ops.max or tnn.ops.split.")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        """For a list of values, as in `np.sum([a, b], axis=0)`."""
        warnings.warn(
            "NumPy takes a layer's value for one element, and does not see its columns. Use Python's operators, "
            "`sum([a, b])` or tnn.ops.",
            stacklevel=2,
        )
        element = np.empty((), object)
        element[()] = self
        return element

    def __array_function__(self, *_: Any) -> NoReturn:
        raise ConfigError("NumPy's functions do not work on a layer's values. Use those in tnn.ops.")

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

    def __neg__(self) -> Value:
        return apply(Negate(), self)

    def __gt__(self, other: Operand) -> Value:
        return apply(Greater(), self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply(Greater(), other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply(AtLeast(), self, other)

    def __le__(self, other: Operand) -> Value:
        return apply(AtLeast(), other, self)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return self._equality(other, negated=False)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return self._equality(other, negated=True)

    def __getitem__(self, columns: slice) -> Value:
        if not isinstance(columns, slice) or columns.step not in (None, 1):
            raise ConfigError(f"a value takes a plain slice such as x[2:5], not {columns!r}.")
        start, stop, _ = columns.indices(self.width)
        if stop <= start:
            raise ConfigError(f"the slice [{columns.start}:{columns.stop}] of {self.width} columns is empty.")
        return value_of(slice_of(self._node, start, stop - start))

    def _equality(self, other: Any, negated: bool) -> Value:
        if isinstance(other, Value):
            return _EqualityOfValues(self, other, negated)
        if isinstance(other, Number | np.bool_ | np.ndarray):
            return _equal(self, other, negated)
        return NotImplemented  # Python then answers, as for `x == None`.


class _EqualityOfValues(Value):
    """`a == b`. Its node is made on first use, since `a in [b]` asks only for its truth, and widths may then differ."""

    __slots__ = ("_negated", "_sides")

    def __init__(self, left: Value, right: Value, negated: bool) -> None:
        self._sides, self._negated = (left, right), negated

    @property
    def _node(self) -> Node:
        return _equal(*self._sides, self._negated)._node

    def __bool__(self) -> bool:
        warnings.warn(
            "The truth of `a == b` tells whether two values are the same value, not whether their numbers are equal. "
            "Write `a is b` for that, or use tnn.ops.where(a == b, ...).",
            stacklevel=2,
        )
        left, right = self._sides
        return (left._node is right._node) != self._negated


Operand = Value | float


def _equal(left: Value, right: Any, negated: bool) -> Value:
    equal = apply(Equal(), left, right)
    return 1 - equal if negated else equal


def value_of(node: Node) -> Value:
    """A node has one value, so that `is` tells whether two are the same."""
    value: Value = Value(node) if node.value is None else node.value
    node.value = value
    return value


def node_of(value: Value) -> Node:
    if not isinstance(value, Value):
        raise ConfigError(f"it gives a {type(value).__name__} where one of the layer's values belongs.")
    return value._node


def apply(primitive: Primitive, *operands: Operand) -> Value:
    """Apply a primitive to values, and to numbers beside them."""
    nodes = [operand._node if isinstance(operand, Value) else operand for operand in operands]
    others = [node for node in nodes if not isinstance(node, Node)]
    if others and (len(others) == len(nodes) or not all(isinstance(other, Real | np.bool_) for other in others)):
        given = ", ".join("Value" if isinstance(node, Node) else type(node).__name__ for node in nodes)
        raise ConfigError(f"{primitive.name} takes a layer's values, and numbers beside them, but got {given}.")
    return value_of(compute(primitive, *nodes))
