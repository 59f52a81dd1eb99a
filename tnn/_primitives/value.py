"""A value is one primitive applied to other values: a vector for each step and row.

| op | args | attr | result |
|---|---|---|---|
| input, seed | | key | what was fed to `propagate`, or to `backpropagate` |
| constant | | number | that number in every column |
| vector | | Span | part of a parameter, the same at every step |
| found | | offset | 1 where a read with this offset stays in its sequence (offset 0: the step has input) |
| emitted | | | 1 where the step has input and is not in the right margin |
| shift | | Shift | a tapped value at step t - offset, or 0 where that finds nothing |
| mask | (ids) | Mask | 0 or 1 / (1 - rate), at random |
| gather | ids | Parameter | that row of the parameter, or zeros for -1 |
| one_hot | ids | | 1 in that column |
| product | x | Matrix | x times the matrix |
| row_sum, row_max | x | | one column |
| pool | x | "step", "chunk" or "window" | the sum over the rows with input: of this step, of the emitted, of all fed |
| slice | x | first column | |
| concat | parts | | |
| regroup | x | table | column j is the sum of the columns table[j] |
| copy, stop | x | port name or None | x, widened if it has one column; `stop` passes no gradient |

The other ops are pointwise arithmetic, listed with their rules in `derivatives`. An argument of one column
stands for every column. Indices are held as floats, which is exact below 2 ** 24.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tnn._errors import ConfigError

LARGEST_SIZE = 10_000_000


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    learned: bool = True

    @property
    def size(self) -> int:
        return self.shape[0] * (self.shape[1] if len(self.shape) > 1 else 1)


@dataclass(frozen=True)
class Span:
    parameter: Parameter
    start: int = 0


@dataclass(frozen=True)
class Shift:
    tap: str
    offset: int
    crosses_chunks: bool = True  # Values do; gradients do not.


@dataclass(frozen=True)
class Mask:
    name: str
    rate: float
    locked: bool = False

    @property
    def threshold(self) -> int:
        """An element is kept when its 24 random bits reach this."""
        return round(self.rate * 2**24)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)


@dataclass(frozen=True)
class Weight:
    """Some rows of a parameter, usually all, perhaps after drop-connect."""

    parameter: Parameter
    first_row: int
    rows: int
    mask: Mask | None = None


@dataclass(frozen=True)
class Matrix:
    """Weights stacked by rows into W. A product is x @ W.T, or x @ W when transposed."""

    weights: tuple[Weight, ...]
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(weight.rows for weight in self.weights), self.weights[0].parameter.shape[1]

    @property
    def depth(self) -> int:
        return self.shape[0 if self.transposed else 1]

    @property
    def width(self) -> int:
        return self.shape[1 if self.transposed else 0]

    def __str__(self) -> str:
        names = "; ".join(weight.parameter.name + " (dropped)" * bool(weight.mask) for weight in self.weights)
        return f"[{names}]" + ("" if self.transposed else ".T")


class Value:
    """One step's vector, in a layer's definition. It has a `width`, arithmetic, `<`, `>` and `[start:stop]`."""

    __slots__ = ("args", "attr", "builder", "number", "op", "owner", "width")
    __array_ufunc__ = None  # NumPy scalars must defer to the operators below.

    def __init__(self, builder: Builder, op: str, args: tuple[Value, ...], width: int, attr: Any) -> None:
        self.builder = builder
        self.op = op
        self.args = args
        self.width = width
        self.attr = attr
        self.owner = builder.owner
        self.number = len(builder.values)  # Arguments always have lower numbers.

    def __repr__(self) -> str:
        return f"%{self.number}"

    def __bool__(self) -> bool:
        raise ConfigError("a value is not known while a layer is defined, so `if` cannot test it. Use tnn.ops.where.")

    def __add__(self, other: Operand) -> Value:
        return pointwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return pointwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return pointwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return pointwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return pointwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return pointwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return pointwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return pointwise("divide", other, self)

    def __neg__(self) -> Value:
        return pointwise("negate", self)

    def __gt__(self, other: Operand) -> Value:
        return pointwise("greater", self, other)

    def __lt__(self, other: Operand) -> Value:
        return pointwise("greater", other, self)

    def __getitem__(self, columns: slice) -> Value:
        if not isinstance(columns, slice) or columns.step not in (None, 1):
            raise ConfigError(f"a value takes a plain slice such as x[2:5], not {columns!r}.")
        start, stop, _ = columns.indices(self.width)
        if stop <= start:
            raise ConfigError(f"the slice [{columns.start}:{columns.stop}] of {self.width} columns is empty.")
        return self.builder.slice(self, start, stop - start)


Operand = Value | float


class Builder:
    """Makes values, and makes each only once. Without `share`, layers never reuse each other's."""

    def __init__(self, *, share: bool = True, push_slices: bool = False) -> None:
        self.share = share
        self.push_slices = push_slices
        self.owner = ""
        self.values: list[Value] = []
        self._known: dict[Hashable, Value] = {}

    def make(self, op: str, args: Sequence[Value], width: int, attr: Hashable = None) -> Value:
        key = (op, tuple(args), width, attr, self.share or self.owner)
        value = self._known.get(key)
        if value is None:
            if not 1 <= width <= LARGEST_SIZE:
                raise ConfigError(f"a width of {width:,} is outside 1 to {LARGEST_SIZE:,}. Change the sizes.")
            value = self._known[key] = Value(self, op, key[1], width, attr)
            self.values.append(value)
        return value

    def constant(self, number: float, width: int = 1) -> Value:
        return self.make("constant", (), width, float(number))

    def concat(self, parts: Sequence[Value]) -> Value:
        return parts[0] if len(parts) == 1 else self.make("concat", parts, sum(part.width for part in parts))

    def slice(self, value: Value, start: int, width: int) -> Value:
        if width == value.width:
            return value
        if value.op == "slice":
            return self.slice(value.args[0], value.attr + start, width)
        if value.op == "vector":
            return self.make("vector", (), width, Span(value.attr.parameter, value.attr.start + start))
        if value.op == "constant":
            return self.constant(value.attr, width)
        if self.push_slices and (pushed := self._push_slice(value, start, width)) is not None:
            return pushed
        return self.make("slice", (value,), width, start)

    def _push_slice(self, value: Value, start: int, width: int) -> Value | None:
        """Slice a short sum's terms, so that a cell's gates are added up where they are used, with no store."""
        if value.op == "concat":
            for part in value.args:
                if 0 <= start <= part.width - width:
                    return self.slice(part, start, width)
                start -= part.width
        elif value.op == "add" and _is_short_sum(value, 4):
            return self.make("add", [x if x.width == 1 else self.slice(x, start, width) for x in value.args], width)
        return None


def _is_short_sum(value: Value, depth: int) -> bool:
    return value.op != "add" or (depth > 0 and all(_is_short_sum(term, depth - 1) for term in value.args))


def pointwise(op: str, *operands: Operand) -> Value:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not values or not all(isinstance(operand, Value | Real) for operand in operands):
        given = ", ".join(type(operand).__name__ for operand in operands)
        raise ConfigError(f"{op} takes a layer's values, and numbers beside them, but got {given}.")
    width = max(value.width for value in values)
    if any(value.width not in (1, width) for value in values):
        widths = " and ".join(str(value.width) for value in values)
        raise ConfigError(f"{op} got widths {widths}. Make them equal.")
    builder = values[0].builder
    return builder.make(op, [x if isinstance(x, Value) else builder.constant(x) for x in operands], width)


def widen(value: Value, width: int) -> Value:
    return value if value.width == width else value.builder.make("copy", (value,), width)
