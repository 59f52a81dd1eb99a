"""Cutting a scan into parts: equal runs of every node's columns that never meet, as heads and channels do not."""

import math
from collections.abc import Mapping

from tnn._primitives.axes import Reduce, ReduceSum, Spread, reduce_sum
from tnn._primitives.node import Axis, Node, Work
from tnn._primitives.pattern import Dim, Pattern
from tnn._primitives.reductions import RowSum

SMALLEST_PART = 1024  # floats of the widest node: with fewer, a step of a part is mostly overhead


def most_parts(members: set[Node], replays: set[Node], readers: Mapping[Node, list[Node]]) -> int:
    """A sum across parts is no obstacle if the loop does not read it."""
    together = members | replays
    widest = max(node.width for node in together)
    last_sums = {node for node in members if _summing(node) and members.isdisjoint(readers[node])}

    def allows(parts: int) -> bool:
        return all(
            stays_in_parts(node, together, parts) or (node in last_sums and _has_partial_sums(node, parts))
            for node in together
        )

    common = math.gcd(*(node.width for node in together - last_sums))
    return next((n for n in range(widest // SMALLEST_PART, 1, -1) if common % n == 0 and allows(n)), 1)


def stays_in_parts(node: Node, together: set[Node], parts: int) -> bool:
    primitive = node.primitive
    if parts == 1 or node.width % parts:
        return parts == 1
    if isinstance(primitive, Spread):
        return node.args[0] not in together or primitive.pattern.keeps_parts(parts, node.args[0].width)
    if isinstance(primitive, Reduce):
        return primitive.pattern.reached == node.width and primitive.pattern.keeps_parts(parts, node.width)
    return Axis.COLUMNS not in primitive.crosses and primitive.work is not Work.STAGE


def _summing(node: Node) -> Pattern | None:
    if isinstance(node.primitive, ReduceSum):
        return node.primitive.pattern
    return Pattern.of([Dim(node.args[0].width, 0)]) if isinstance(node.primitive, RowSum) else None


def _has_partial_sums(node: Node, parts: int) -> bool:
    """Whether the parts lie along a summed axis, and a result for each is still small."""
    pattern = _summing(node)
    if not (pattern and pattern.dims and pattern.reached == node.width):
        return False
    return not pattern.dims[0].stride and pattern.dims[0].size % parts == 0 and 8 * parts * node.width <= pattern.width


def in_two_steps(node: Node, terms: Node, parts: int) -> Node:
    """A sum across parts, as one for each part and then the sum of those."""
    pattern, width = _summing(node), node.width
    assert pattern
    first, *rest = pattern.dims
    each = reduce_sum(
        terms, Pattern.of([Dim(parts, width), Dim(first.size // parts, 0), *rest], pattern.start), parts * width
    )
    return reduce_sum(each, Pattern.of([Dim(parts, 0), Dim(width, 1)]), width)
