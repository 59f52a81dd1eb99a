"""Primitives that cut a row into runs of columns, and join those."""

from collections.abc import Sequence

from tnn._primitives.node import Axis, Node, Piece, Primitive, Work
from tnn._primitives.types import Type


class Slice(Primitive):
    start: int
    width: int

    crosses, work = Axis.COLUMNS, Work.VIEW

    def columns(self, *args: Type) -> int:
        return self.width

    def derivative(self, gradient: Node, y: Node, position: int) -> Piece:
        return Piece(self.start, gradient)

    def sliced(self, y: Node, start: int, width: int) -> Node:
        return slice_of(y.args[0], self.start + start, width)


class Concat(Primitive):
    crosses, work = Axis.COLUMNS, Work.PIECES

    def columns(self, *args: Type) -> int:
        return sum(part.width for part in args)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return slice_of(gradient, sum(part.width for part in y.args[:position]), y.args[position].width)

    def sliced(self, y: Node, start: int, width: int) -> Node | None:
        for part in y.args if y.builder.push_slices else ():
            if 0 <= start <= part.width - width:
                return slice_of(part, start, width)
            start -= part.width
        return None


def slice_of(node: Node, start: int, width: int) -> Node:
    if width == node.width:
        return node
    return node.primitive.sliced(node, start, width) or node.builder.make(Slice(start, width), node)


def concat_of(parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else parts[0].builder.make(Concat(), *parts)
