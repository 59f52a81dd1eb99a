"""Sums and maxima: along a row, over a step's rows, and over a chunk."""

from tnn._primitives.arithmetic import Where, chain, compute, widen
from tnn._primitives.node import Axis, Node, Primitive, Work
from tnn._primitives.time import Emitted, Found
from tnn._primitives.types import Shape, Type
from tnn._primitives.value import apply, node_of, value_of


class RowReduction(Primitive, listed=False):
    crosses, work = Axis.COLUMNS, Work.REDUCTION

    def shape(self, *args: Type) -> Shape:
        return (1,)


class RowSum(RowReduction):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return widen(gradient, y.args[0].width)


class RowMax(RowReduction):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        winners = 1 - (value_of(y) > value_of(y.args[0]))
        return chain(gradient, node_of(winners / apply(RowSum(), winners)))


class BatchSum(Primitive, listed=False):
    """Gives every row a sum over the rows with input."""

    work = Work.STAGE

    def shape(self, *args: Type) -> Shape:
        return args[0].shape

    def rate(self, *args: Type) -> int:
        return args[0].rate or 1  # Even a constant's sum depends on the flags.


class StepSum(BatchSum):
    """Of the same step."""

    crosses = Axis.ROWS

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return compute(Where(), y.builder.make(Found(0)), compute(self, gradient), 0.0)


class ChunkSum(BatchSum):
    """Of the emitted steps or, `with_margin`, of all that were fed."""

    with_margin: bool = False

    crosses = Axis.ROWS | Axis.TIME

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        # Margin steps read the sum too, so their gradients count, even where they are no part of it.
        summed = y.builder.make(Found(0) if self.with_margin else Emitted())
        return compute(Where(), summed, compute(ChunkSum(with_margin=True), gradient), 0.0)
