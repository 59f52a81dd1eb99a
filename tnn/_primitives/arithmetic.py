"""The pointwise primitives behind a value's operators, and those that choose between values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tnn._errors import ConfigError
from tnn._primitives.node import Axis, Node, NoDerivative, Primitive, Read
from tnn._primitives.slicing import slice_of
from tnn._primitives.types import Type

_DEEPEST_SLICED_SUM = 4


class Constant(NoDerivative):
    number: float
    width: int = 1
    is_index: bool = False

    crosses = Axis.NONE

    def columns(self, *args: Type) -> int:
        return self.width

    def bound(self, *args: Type) -> int | None:
        return int(self.number) + 1 if self.is_index else None

    def sliced(self, y: Node, start: int, width: int) -> Node:
        return y.builder.make(Constant(self.number, width))

    @property
    def always_finite(self) -> bool:
        return math.isfinite(self.number)

    @property
    def is_subnormal(self) -> bool:
        return is_subnormal(self.number)


class Table(NoDerivative):
    """A constant with a number for each column."""

    data: bytes  # float64

    crosses = Axis.NONE

    @property
    def numbers(self) -> np.ndarray:
        return np.frombuffer(self.data)

    def columns(self, *args: Type) -> int:
        return len(self.numbers)

    def sliced(self, y: Node, start: int, width: int) -> Node:
        return y.builder.make(Table(self.numbers[start : start + width].tobytes()))

    @property
    def is_subnormal(self) -> bool:
        return bool(is_subnormal(self.numbers).any())


class Pointwise(Primitive, listed=False):
    """An argument of one column stands for all. A derivative has the result's width, and is summed down afterwards."""

    crosses = Axis.NONE

    def columns(self, *args: Type) -> int:
        if len({arg.width for arg in args} - {1}) > 1:
            widths = " and ".join(str(arg.width) for arg in args)
            raise ConfigError(f"{self.name} got widths {widths}. Make them equal.")
        return max(arg.width for arg in args)

    def is_expanded(self, *args: Type) -> bool:
        """A loop-invariant one is not, since it is best worked out once and stored."""
        wide = [arg for arg in args if arg.width > 1 and (arg.rate or arg.expanded)]
        return bool(wide) and all(arg.expanded for arg in wide) and any(arg.rate for arg in args)


class Add(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return gradient

    def sliced(self, y: Node, start: int, width: int) -> Node | None:
        """Slice a short sum's terms, so that a cell's gates are added up where they are used, with no store."""
        if not (y.builder.push_slices and _is_short_sum(y, _DEEPEST_SLICED_SUM)):
            return None
        return compute(self, *(term if term.width == 1 else slice_of(term, start, width) for term in y.args))


class Subtract(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return compute(Negate(), gradient) if position else gradient


class Negate(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return compute(self, gradient)


class Multiply(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return chain_rule(gradient, y.args[1 - position])


class ChainRule(Multiply):
    """gradient * slope, but 0 wherever the gradient is, so that a step nobody uses cannot spread a NaN."""


class Divide(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return chain_rule(gradient, compute(self, compute(Negate(), y) if position else 1.0, y.args[1]))


class Power(Pointwise):
    is_dear = True

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        """As in PyTorch, x ** 0 has no slope in x, and 0 ** p none in p."""
        base, exponent = y.args
        if position:
            return chain_rule(gradient, compute(Where(), base, compute(Multiply(), y, compute(Log(), base)), 0.0))
        lower = compute(self, base, compute(Subtract(), exponent, 1.0))
        return chain_rule(gradient, compute(Where(), exponent, compute(Multiply(), exponent, lower), 0.0))


class Log(Pointwise):
    is_dear = True

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return chain_rule(gradient, compute(Divide(), 1.0, y.args[0]))


class Floor(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        """Zeros, which an optimiser takes otherwise than no gradient."""
        return compute(Where(), 0.0, gradient, 0.0)


class Fmod(Pointwise):
    """What is left of a division that rounds towards 0."""

    is_dear = True

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        if not position:
            return gradient
        quotient = compute(Divide(), compute(Subtract(), y, y.args[0]), y.args[1])
        return chain_rule(gradient, compute(Floor(), compute(Add(), quotient, 0.5)))


class Comparison(Pointwise, NoDerivative, listed=False):
    """1 or 0; and 0 if either side is NaN."""


class Greater(Comparison):
    pass


class AtLeast(Comparison):
    pass


class Equal(Comparison):
    pass


class Where(Pointwise):
    """The second argument where the first is not 0, else the third."""

    def bound(self, *args: Type) -> int | None:
        yes, no = args[1].bound, args[2].bound
        return None if yes is None or no is None else max(yes, no)

    def differentiable(self, y: Node) -> range:
        return range(1, 3)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return _only(gradient, y.args[0], position == 1)


class Maximum(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return _only(gradient, compute(Greater(), y.args[1], y.args[0]), position == 1)


class Widen(Pointwise):
    """One column, as a real number in each of `width`."""

    width: int

    def columns(self, *args: Type) -> int:
        return self.width

    def is_expanded(self, *args: Type) -> bool:
        return self.width > 1

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return gradient


class Copy(Pointwise):
    """Its argument at every step and row, even if that is loop-invariant."""

    def bound(self, *args: Type) -> int | None:
        return args[0].bound

    def rate(self, *args: Type) -> int:
        return args[0].rate or 1

    def is_expanded(self, *args: Type) -> bool:
        return False

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return gradient


class AsIndex(NoDerivative, Copy):
    """An index that a layer computes: from whole numbers that are -1 or `below` this, or by choosing among indices."""

    below: int = 0

    def bound(self, *args: Type) -> int | None:
        return self.below or args[0].bound


class StopGradient(Pointwise, NoDerivative):
    pass


class OwnGradient(Primitive):
    """Its first argument, which gets no gradient. The next `inputs` get what the rule gives; it may read any others."""

    rule: Callable[[Node, Node, int], Node]  # From the gradient, the result and the number of an input.
    inputs: int

    crosses, reads = Axis.NONE, (Read.INLINE, Read.FOR_GRADIENT)

    def columns(self, *args: Type) -> int:
        return args[0].width

    def differentiable(self, y: Node) -> range:
        return range(1, 1 + self.inputs)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return self.rule(gradient, y, position - 1)


def compute(primitive: Primitive, *operands: Node | float) -> Node:
    """Apply a primitive to nodes, and to numbers beside them."""
    builder = next(operand.builder for operand in operands if isinstance(operand, Node))
    return builder.make(primitive, *[x if isinstance(x, Node) else builder.make(Constant(float(x))) for x in operands])


def is_subnormal(numbers: Any) -> Any:
    return (abs(numbers) > 2**-150) & (abs(numbers) < 2**-126)


def chain_rule(gradient: Node, slope: Node) -> Node:
    return compute(Multiply() if slope.primitive.always_finite else ChainRule(), gradient, slope)


def widen(node: Node, width: int) -> Node:
    return node if node.width == width else compute(Widen(width), node)


def at_every_step(node: Node) -> Node:
    """The node, for a reader that needs it in memory for each step and row."""
    return node if node.type.rate else compute(Copy(), node)


def _only(gradient: Node, condition: Node, holds: bool) -> Node:
    return compute(Where(), condition, gradient, 0.0) if holds else compute(Where(), condition, 0.0, gradient)


def _is_short_sum(node: Node, depth: int) -> bool:
    if not isinstance(node.primitive, Add):
        return True
    return depth > 0 and all(_is_short_sum(term, depth - 1) for term in node.args)
