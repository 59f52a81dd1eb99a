"""Primitives for what each row is given once for all its steps, and for its gradient."""

from tnn._primitives.node import Axis, Node, NoDerivative, Work
from tnn._primitives.types import Type


class ByRow(NoDerivative, listed=False):
    """A fusion reads it from a store that has one step. Any other reader gets a copy at every step."""

    key: str
    width: int

    crosses = Axis.NONE

    def columns(self, *args: Type) -> int:
        return self.width

    def rate(self, *args: Type) -> int:
        return 1


class Context(ByRow):
    """Some columns of a vector that stands at every step of its row, as an encoder's outputs do for a decoder."""

    start: int = 0

    lies_in_memory = True

    def is_expanded(self, *args: Type) -> bool:
        return self.width > 1

    def sliced(self, y: Node, start: int, width: int) -> Node:
        return y.builder.make(Context(self.key, width, self.start + start))


class StateSeed(ByRow):
    """The gradient that was given for the steps of a tap that a row carries on, and 0 at all earlier steps."""

    steps: int


class StepTotal(NoDerivative):
    """The sum of a gradient over each row's steps, which is the gradient of a context."""

    crosses, work = Axis.TIME, Work.COLUMN_SUMS

    def columns(self, *args: Type) -> int:
        return args[0].width
