"""Windows as plain shifts, which the rest of the export knows how to carry and to put in a loop."""

from tnn._primitives.axes import Window, spread
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Builder, Node
from tnn._primitives.pattern import Dim, Pattern
from tnn._primitives.slicing import concat_of
from tnn._primitives.time import PortCopy, Shift
from tnn._primitives.types import Type


def without_windows(dataflow: Dataflow) -> Dataflow:
    builder = Builder()
    new: dict[Node, Node] = {}
    for node in dataflow.builder.nodes:
        builder.stand_at(node)
        primitive, args = node.primitive, [new[argument] for argument in node.args]
        new[node] = _from_shifts(primitive, *args) if isinstance(primitive, Window) else builder.make(primitive, *args)
    return dataflow.mapped(builder, new.__getitem__)


def _from_shifts(window: Window, tapped: Node) -> Node:
    assert isinstance(tapped.primitive, PortCopy)
    pattern, offsets, width = window.pattern, window.offsets, tapped.width
    steps = [tapped.builder.make(Shift(Type(width), tapped.primitive.port, k)) if k else tapped for k in offsets]
    dims = [Dim(dim.size, dim.stride + dim.back // offsets.step * width) for dim in pattern.dims]
    return spread(concat_of(steps), Pattern.of(dims, pattern.start + offsets.index(pattern.offset) * width))
