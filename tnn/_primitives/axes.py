"""Primitives that work along axes: reading by a pattern, reducing by one, running sums and picking by a table."""

from __future__ import annotations

import numpy as np

from tnn._primitives.arithmetic import Constant, Divide, Greater, Pointwise, Subtract, Widen, chain_rule, compute, widen
from tnn._primitives.node import Axis, Node, Piece, Primitive, Read, Work
from tnn._primitives.pattern import Dim, Pattern
from tnn._primitives.reductions import RowMax, RowSum
from tnn._primitives.slicing import Slice, slice_of
from tnn._primitives.types import Type


class Spread(Primitive):
    """Each place shows the argument's column that the pattern names. A fusion reads that from the argument's store."""

    pattern: Pattern

    crosses, reads = Axis.COLUMNS, (Read.GATHERED,)

    def columns(self, *args: Type) -> int:
        return self.pattern.width

    def is_expanded(self, *args: Type) -> bool:
        return self.pattern.reached < self.pattern.width or args[0].expanded

    def sliced(self, y: Node, start: int, width: int) -> Node | None:
        return _composed(y, Pattern.of([Dim(width, 1)], start), True)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node | Piece:
        return _returned(gradient, self.pattern, y.args[0].width)


class Window(Spread):
    """The same over several steps, with zeros where a read finds nothing."""

    crosses_chunks: bool = True

    crosses = Axis.COLUMNS | Axis.TIME

    @property
    def offsets(self) -> range:
        return self.pattern.offsets

    def derivative(self, gradient: Node, y: Node, position: int) -> Node | Piece:
        """Each step collects from the places that showed it. A gradient is 0 where all that it is made of is."""
        from_readers = spread(gradient, self.pattern.mirrored(), crosses_chunks=False)
        return _returned(from_readers, self.pattern.in_one_step(), y.args[0].width)


class Reduce(Primitive, listed=False):
    """Each place of the argument goes to the column that the pattern names. Columns that none names are 0."""

    pattern: Pattern
    width: int

    crosses, work = Axis.COLUMNS, Work.REDUCTION

    def columns(self, *args: Type) -> int:
        return self.width


class ReduceSum(Reduce):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return spread(gradient, self.pattern)


class ReduceMax(Reduce):
    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        winners = compute(Subtract(), 1.0, compute(Greater(), spread(y, self.pattern), y.args[0]))
        share = compute(Divide(), 1.0, reduce_sum(winners, self.pattern, self.width))
        return chain_rule(spread(chain_rule(gradient, share), self.pattern), winners)


class RunningSum(Primitive):
    """Along the middle axis of (anything, length, inner)."""

    length: int
    inner: int
    backwards: bool = False

    crosses, work = Axis.COLUMNS, Work.REDUCTION

    def columns(self, *args: Type) -> int:
        return args[0].width

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return y.builder.make(RunningSum(self.length, self.inner, not self.backwards), gradient)


class Take(Primitive):
    """Along the middle axis of (anything, length, inner), place i is the sum of the argument's places `table[i]`."""

    table: tuple[tuple[int, ...], ...]
    length: int
    inner: int

    crosses, reads = Axis.COLUMNS, (Read.GATHERED,)

    def columns(self, *args: Type) -> int:
        return args[0].width // self.length * len(self.table)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each term, in order, the place that it goes to and the place that it comes from."""
        targets = np.repeat(np.arange(len(self.table)), list(map(len, self.table)))
        return targets, np.array([source for sources in self.table for source in sources], int)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        readers: list[list[int]] = [[] for _ in range(self.length)]
        for target, source in zip(*self.pairs(), strict=True):
            readers[source].append(int(target))
        return y.builder.make(Take(tuple(map(tuple, readers)), len(self.table), self.inner), gradient)


def spread(node: Node, pattern: Pattern, crosses_chunks: bool = True) -> Node:
    """Read a node by a pattern. Of an expanded one it reads what that is made of, so that it needs no store."""
    if pattern.is_slice and pattern.width == node.width:
        return node
    found: dict[tuple[Node, Pattern], Node] = {}

    def visit(node: Node, pattern: Pattern) -> Node:
        pattern = pattern if node.type.rate else pattern.in_one_step()
        if pattern.is_slice and (pattern.width == node.width or not (node.type.expanded and node.args)):
            return slice_of(node, pattern.start, pattern.width)
        if isinstance(node.primitive, Constant):
            return node.builder.make(Constant(node.primitive.number, pattern.width))
        if node.width == 1 and not pattern.crosses_time:
            return widen(node, pattern.width)
        if isinstance(node.primitive, Slice):
            return visit(node.args[0], pattern._replace(start=pattern.start + node.primitive.start))
        if node.type.expanded and isinstance(node.primitive, Widen):
            return widen(operand(node.args[0], pattern), pattern.width)
        if node.type.expanded and isinstance(node.primitive, Pointwise):
            return node.builder.make(node.primitive, *[operand(argument, pattern) for argument in node.args])
        if isinstance(node.primitive, Spread) and (composed := _composed(node, pattern, crosses_chunks)):
            return composed
        return _read(node, pattern, crosses_chunks)

    def operand(node: Node, pattern: Pattern) -> Node:
        if node.width == 1:
            if not (node.type.rate and pattern.crosses_time):
                return node
            return _read(node, Pattern.of((dim._replace(stride=0) for dim in pattern.dims), 0, pattern.offset), False)
        if (node, pattern) not in found:
            found[node, pattern] = visit(node, pattern)
        return found[node, pattern]

    return visit(node, pattern)


def reduce_sum(node: Node, pattern: Pattern, width: int) -> Node:
    return _reduce(ReduceSum(pattern, width), RowSum(), node)


def reduce_max(node: Node, pattern: Pattern, width: int) -> Node:
    return _reduce(ReduceMax(pattern, width), RowMax(), node)


def _reduce(reduction: Reduce, whole_row: Primitive, node: Node) -> Node:
    if reduction.pattern.is_slice and reduction.width == node.width:
        return node
    return node.builder.make(whole_row if reduction.width == 1 else reduction, node)


def _returned(gradient: Node, pattern: Pattern, width: int) -> Node | Piece:
    """A gradient, reduced onto just the span of columns that was read."""
    ends = [(dim.size - 1) * dim.stride for dim in pattern.dims]
    first, span = pattern.start + sum(min(end, 0) for end in ends), sum(map(abs, ends)) + 1
    if span > pattern.reached:  # With gaps, the pieces of several readers would cut each other up.
        return reduce_sum(gradient, pattern, width)
    return Piece(first, reduce_sum(gradient, pattern._replace(start=pattern.start - first), span))


def _read(node: Node, pattern: Pattern, crosses_chunks: bool) -> Node:
    return node.builder.make(Window(pattern, crosses_chunks) if pattern.crosses_time else Spread(pattern), node)


def _composed(node: Node, pattern: Pattern, crosses_chunks: bool) -> Node | None:
    """A read of a spread, as one read of its argument."""
    inner = node.primitive
    assert isinstance(inner, Spread)
    both = pattern.through(inner.pattern)
    # Each of two reads in time must find something on its own. That is sure only if they cancel out.
    if both is None or (pattern.crosses_time and isinstance(inner, Window) and both.crosses_time):
        return None
    if both.crosses_time:
        return _read(node.args[0], both, inner.crosses_chunks if isinstance(inner, Window) else crosses_chunks)
    return spread(node.args[0], both)
