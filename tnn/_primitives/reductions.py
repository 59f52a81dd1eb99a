"""Sums and maxima: along a row, over a step's rows, and over a chunk."""

from tnn._primitives.arithmetic import Divide, Greater, Subtract, Where, at_every_step, chain_rule, compute, widen
from tnn._primitives.node import Axis, Node, NoDerivative, Primitive, Work
from tnn._primitives.time import Emitted, Found
from tnn._primitives.types import Type


class RowReduction(Primitive, listed=False):
    crosses, work = Axis.COLUMNS, Work.REDUCTION

    def columns(self, *args: Type) -> int:
        return 1


class RowSum(RowReduction):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return widen(gradient, y.args[0].width)


class RowMax(RowReduction):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        winners = compute(Subtract(), 1.0, compute(Greater(), y, y.args[0]))
        return chain_rule(gradient, compute(Divide(), winners, compute(RowSum(), winners)))


class BatchSum(Primitive, listed=False):
    """Gives every row a sum over the rows with input."""

    work = Work.STAGE

    def of(self, node: Node) -> Node:
        return compute(self, at_every_step(node))

    def columns(self, *args: Type) -> int:
        return args[0].width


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


class Total(NoDerivative):
    """The sum of a gradient over all steps and rows, which is the gradient of something loop-invariant."""

    crosses, work = Axis.ROWS | Axis.TIME, Work.COLUMN_SUMS

    def columns(self, *args: Type) -> int:
        return args[0].width

    def rate(self, *args: Type) -> None:
        return None


class SegmentSum(NoDerivative):
    """The first part of such a sum, taken inside a scan: its store has a step for each segment."""

    direction: int

    crosses, work = Axis.TIME, Work.REDUCTION

    def columns(self, *args: Type) -> int:
        return args[0].width
