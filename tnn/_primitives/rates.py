"""Primitives that go from one rate to another. Each step of the slower one stands for a *run* of the faster one's."""

from typing import Literal

from tnn._primitives.arithmetic import Divide, Equal, Where, at_every_step, compute
from tnn._primitives.node import Axis, Node, NoDerivative, Primitive, Work
from tnn._primitives.types import PER_SEQUENCE, Type

Mode = Literal["first", "last", "sum", "max"]


class Retiming(Primitive, listed=False):
    mode: Mode
    to: int  # The result's rate.

    crosses, work = Axis.TIME, Work.STAGE

    def columns(self, *args: Type) -> int:
        return args[0].width

    def bound(self, *args: Type) -> int | None:
        return args[0].bound

    def rate(self, *args: Type) -> int:
        return self.to


class Pooled(Retiming):
    """Each run's first step, last step, sum or maximum."""

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        (x,) = y.args
        assert x.type.rate
        if self.mode != "max":
            return compute(Unpooled(self.mode, x.type.rate), gradient)
        winners = compute(Equal(), x, compute(Unpooled("sum", x.type.rate), y))
        share = compute(Divide(), gradient, compute(Pooled("sum", self.to), winners))
        is_used = compute(Unpooled("sum", x.type.rate), compute(Where(), gradient, share, 0.0))
        return compute(Where(), winners, is_used, 0.0)


class Unpooled(Retiming):
    """Its transpose: the argument at a run's first step, its last or, for "sum", all. Elsewhere 0."""

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        assert y.args[0].type.rate
        return compute(Pooled(self.mode, y.args[0].type.rate), gradient)


class CtcLoss(Primitive):
    """From log probabilities and a sequence's labels, minus the log of the probability of all their alignments.

    It is -1 if a label is the blank, or follows a -1.
    """

    blank: int
    zero_infinity: bool

    crosses, work = Axis.TIME | Axis.COLUMNS, Work.STAGE

    def columns(self, *args: Type) -> int:
        return 1

    def rate(self, *args: Type) -> int:
        return PER_SEQUENCE

    def differentiable(self, y: Node) -> range:
        return range(1)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return compute(CtcGradient(self), *y.args, gradient)


class CtcGradient(NoDerivative):
    """From the same and the loss's gradient, that of the log probabilities."""

    loss: CtcLoss

    crosses, work = CtcLoss.crosses, Work.STAGE

    def columns(self, *args: Type) -> int:
        return args[0].width

    def rate(self, *args: Type) -> int | None:
        return args[0].rate


def at_rate(node: Node, rate: int) -> Node:
    """A slower reader sees a run's first step, a sequence its last, and a faster reader each step several times."""
    own = node.type.rate
    if own is None or own == rate:
        return node
    if rate == PER_SEQUENCE:
        return compute(Pooled("last", rate), node)
    return compute(Pooled("first", rate) if 0 < own < rate else Unpooled("sum", rate), node)


def over_sequence(node: Node, mode: Mode) -> Node:
    return compute(Pooled(mode, PER_SEQUENCE), at_every_step(node))
