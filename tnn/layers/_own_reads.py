"""A layer's reads of other steps: its state, its delays and its windows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tnn._errors import ConfigError, quoted, suggest
from tnn._primitives.arithmetic import Constant, Where, compute
from tnn._primitives.axes import Window
from tnn._primitives.node import SAME_STEP, Builder, Node
from tnn._primitives.pattern import Dim, Pattern
from tnn._primitives.time import Found, PortCopy, Shift
from tnn._primitives.types import Shape, Type


class OwnRead(NamedTuple):
    tap: str  # "layer:name" for a state, and else "layer:#number"
    shape: Shape
    offsets: range

    @property
    def is_state(self) -> bool:
        return self.tap.rpartition(":")[2].isidentifier()


class OwnReads:
    """For one run of a definition. `traced` is what the first run read, which settles what is carried."""

    def __init__(self, builder: Builder, reverse: bool, traced: Sequence[OwnRead] | None) -> None:
        self.direction = -1 if reverse else 1
        self.reads: list[OwnRead] = []
        self.taps: dict[str, Node] = {}
        self._builder = builder
        self._traced = traced
        self._first_taps: dict[Node, str] = {}
        self._states: dict[str, Shape] = {}

    def state(self, name: str, shape: Shape, limbs: int) -> Node:
        if self._states.setdefault(name, shape) != shape:
            raise ConfigError(f"it reads the state {name} as {self._states[name]} and as {shape}. Give it one shape.")
        return self._shift(self._named(name), shape if limbs == 1 else (limbs, *shape), None, self.direction)

    def update(self, name: str, node: Node, shape: Shape) -> None:
        if name not in self._states:
            hint = suggest(name, self._states) if self._states else "Read it first, with step.state."
            raise ConfigError(f"it updates the unknown state {quoted(name)} with shape {shape}. {hint}")
        both = f"the state {name}, of shape {self._states[name]},"
        if (tap := self._named(name)) in self.taps:
            raise ConfigError(f"it updates {both} twice, now with shape {shape}. Update it once, with its last value.")
        if shape != self._states[name]:
            raise ConfigError(f"it updates {both} with a value of shape {shape}. Make them equal.")
        self.taps[tap] = compute(PortCopy(tap), node)

    def delay(self, node: Node, shape: Shape, steps: int) -> Node:
        if not (offset := steps * self.direction):
            self.reads.append(OwnRead(self._named("#0"), shape, SAME_STEP))  # The layer takes `reverse` all the same.
            return node
        shifted = self._shift(self._tap(node), shape, node.type.bound, offset)
        if not node.type.is_index:
            return shifted
        return compute(Where(), self.found(offset), shifted, self._builder.make(Constant(-1.0, is_index=True)))

    def window(self, node: Node, shape: Shape, count: int, dilation: int, ahead: int) -> Node:
        if count == 1:
            return self.delay(node, shape, 0)
        tap, pace = self._tap(node), dilation * self.direction
        pattern = Pattern.of([Dim(count, 0, -pace), Dim(node.width, 1)], 0, (count - 1 - ahead) * pace)
        self.reads.append(OwnRead(tap, shape, pattern.offsets))
        return compute(Window(pattern), self.taps[tap])

    def found(self, offset: int) -> Node:
        return self._builder.make(Found(offset))

    def finish(self) -> None:
        for name, shape in self._states.items():
            if self._named(name) not in self.taps:
                raise ConfigError(f"its state {name}, of shape {shape}, is never updated. Call step.update for it.")
        if self._traced is not None and self.reads != list(self._traced):
            raise _differs()

    def _named(self, name: str) -> str:
        return f"{self._builder.owner}:{name}"

    def _shift(self, tap: str, shape: Shape, bound: int | None, offset: int) -> Node:
        self.reads.append(OwnRead(tap, shape, range(offset, offset + 1)))
        return self._builder.make(Shift(Type(math.prod(shape), bound), tap, offset))

    def _tap(self, node: Node) -> str:
        """Reads of one node share a store. Outside training more nodes can be one, as when dropout does nothing."""
        if self._traced is None:
            tap = self._first_taps.setdefault(node, self._named(f"#{len(self.reads) + 1}"))
        elif len(self.reads) < len(self._traced):
            tap = self._traced[len(self.reads)].tap
        else:
            raise _differs()
        if self.taps.setdefault(tap, compute(PortCopy(tap), node)).args[0] is not node:
            raise _differs()
        return tap


def _differs() -> ConfigError:
    return ConfigError("it reads other steps differently outside training. Use the same state, delays and windows.")
