"""Primitives that take and give computed indices, along the middle axis of (lines, length, inner).

A place is from 0 to `length` - 1. One that is not picks NaN and puts nothing, so it never touches stray memory.
"""

from tnn._primitives.arithmetic import compute
from tnn._primitives.node import Axis, Node, NoDerivative, Primitive, Read, Work
from tnn._primitives.types import Type


class AlongLines(Primitive, listed=False):
    lines: int
    length: int
    count: int  # Of indices in a line.
    inner: int

    crosses = Axis.COLUMNS

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.lines, self.length, self.count, self.inner


class Pick(AlongLines):
    """From a value and indices, what stands at each of those."""

    reads = Read.GATHERED, Read.INLINE

    def columns(self, *args: Type) -> int:
        return self.lines * self.count * self.inner

    def differentiable(self, y: Node) -> range:
        return range(1)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return compute(PutSum(*self.sizes), gradient, y.args[1])


class PutSum(AlongLines):
    """From terms and indices, at each place the sum of the terms whose index names it."""

    work = Work.ROUTINE

    def columns(self, *args: Type) -> int:
        return self.lines * self.length * self.inner

    def differentiable(self, y: Node) -> range:
        return range(1)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return compute(Pick(*self.sizes), gradient, y.args[1])


class LastPut(NoDerivative, AlongLines):
    """From indices, at each place the position of the last that names it, or -1."""

    work = Work.ROUTINE

    def columns(self, *args: Type) -> int:
        return self.lines * self.length * self.inner


class ArgSort(NoDerivative, AlongLines):
    """The places of the `count` smallest or largest, in order. NaN is the largest, and ties keep their order."""

    descending: bool

    work = Work.ROUTINE

    def columns(self, *args: Type) -> int:
        return self.lines * self.count * self.inner
