"""The pointwise primitives behind a value's operators, and those that choose between values."""

import math

import numpy as np

from tnn._errors import ConfigError
from tnn._primitives.node import Axis, Node, NoDerivative, Primitive
from tnn._primitives.slicing import slice_of
from tnn._primitives.types import Shape, Type

_DEEPEST_SLICED_SUM = 4


class Constant(NoDerivative):
    number: float
    width: int = 1
    is_index: bool = False

    crosses = Axis.NONE

    def shape(self, *args: Type) -> Shape:
        return (self.width,)

    def bound(self, *args: Type) -> int | None:
        return int(self.number) + 1 if self.is_index else None

    def sliced(self, y: Node, start: int, width: int) -> Node:
        return y.builder.make(Constant(self.number, width))

    @property
    def always_finite(self) -> bool:
        return math.isfinite(self.number)


class Pointwise(Primitive, listed=False):
    """Its arguments broadcast as NumPy's do. A derivative has the result's shape, and is summed down afterwards."""

    crosses = Axis.NONE

    def shape(self, *args: Type) -> Shape:
        shapes = {arg.shape for arg in args} - {(1,)}
        if len(shapes) < 2:
            return shapes.pop() if shapes else (1,)
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            widths = " and ".join(str(arg.width) for arg in args)
            raise ConfigError(f"{self.name} got widths {widths}. Make them equal.") from None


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
        return chain(gradient, y.args[1 - position])


class Chain(Multiply):
    """gradient * slope, but 0 wherever the gradient is, so that a step nobody uses cannot spread a NaN."""


class Divide(Pointwise):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return chain(gradient, compute(self, compute(Negate(), y) if position else 1.0, y.args[1]))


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

    def shape(self, *args: Type) -> Shape:
        return (self.width,)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return gradient


class StopGradient(Pointwise, NoDerivative):
    pass


def compute(primitive: Primitive, *operands: Node | float) -> Node:
    """Apply a primitive to nodes, and to numbers beside them."""
    builder = next(operand.builder for operand in operands if isinstance(operand, Node))
    return builder.make(primitive, *[x if isinstance(x, Node) else builder.make(Constant(float(x))) for x in operands])


def chain(gradient: Node, slope: Node) -> Node:
    return compute(Multiply() if slope.primitive.always_finite else Chain(), gradient, slope)


def widen(node: Node, width: int) -> Node:
    return node if node.width == width else compute(Widen(width), node)


def _only(gradient: Node, condition: Node, holds: bool) -> Node:
    return compute(Where(), condition, gradient, 0.0) if holds else compute(Where(), condition, 0.0, gradient)


def _is_short_sum(node: Node, depth: int) -> bool:
    if not isinstance(node.primitive, Add):
        return True
    return depth > 0 and all(_is_short_sum(term, depth - 1) for term in node.args)
