"""Primitives that read the feed or other steps."""

from typing import NamedTuple

from tnn._primitives.arithmetic import Copy
from tnn._primitives.node import Axis, Node, NoDerivative, Work
from tnn._primitives.types import Key, Type

# An input that the flags supply, and the tap through which a loss reads it at another step.
LABELLED = "<labelled>"
SPAN = "<span>"  # An input with each sequence's first step and length.
COUNTED = "<counted>"  # An output that is 1 where the output "loss" counts.


def labelled_tap(rate: int) -> str:
    return LABELLED if rate == 1 else f"{LABELLED} at rate {rate}"


class GradientOf(NamedTuple):
    shift: Node


class Carried(NamedTuple):
    """The part of a tapped port that the next chunk starts from."""

    tap: str


Tap = str | GradientOf  # What a shift reads: a port by its name, or in the backward pass another shift's gradient.
SeedKey = Key | Carried


class Source(NoDerivative, listed=False):
    """It has no arguments, and states its own type."""

    type: Type

    crosses = Axis.NONE

    def columns(self, *args: Type) -> int:
        return self.type.width

    def bound(self, *args: Type) -> int | None:
        return self.type.bound

    def rate(self, *args: Type) -> int | None:
        return self.type.rate


class Input(Source):
    key: Key

    work = Work.VIEW


class Seed(Source):
    """A gradient that was given to `backpropagate`."""

    key: Key

    work = Work.VIEW


class Shift(Source):
    """A tapped node at step t - offset, or 0 where that finds nothing."""

    tap: Tap
    offset: int

    crosses, work = Axis.TIME, Work.SHIFT

    @property
    def offsets(self) -> range:
        return range(self.offset, self.offset + 1)

    @property
    def crosses_chunks(self) -> bool:
        """Values do; gradients do not."""
        return not isinstance(self.tap, GradientOf)

    def mirrored(self, y: Node) -> Node:
        """What the tapped node's gradient gets from `y`. In a loop it is needed first, so it too goes by a tap."""
        return y.builder.make(Shift(Type(self.type.width), GradientOf(y), -self.offset))


class Condition(NoDerivative, listed=False):
    """1 or 0 for each step and row, from the flags."""

    crosses = Axis.NONE

    def columns(self, *args: Type) -> int:
        return 1

    def rate(self, *args: Type) -> int:
        return 1


class Found(Condition):
    """A read with this offset stays in its sequence. With offset 0: the step has input."""

    offset: int


class Emitted(Condition):
    """The step has input, and is not in the right margin."""


class PortCopy(Copy):
    """Its argument in a store of its own, with the port's name and margin."""

    port: str
    of_gradient: bool = False

    is_lasting = True
