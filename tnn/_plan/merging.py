"""Merges the products that share an input, so that gates wired one by one cost what a cell's do."""

from collections import defaultdict
from collections.abc import Hashable

from tnn._graph.cycles import find_groups
from tnn._plan.stores import ALIGNMENT
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Builder, Node
from tnn._primitives.parameters import Band, MatMul, Matrix
from tnn._primitives.slicing import Slice, slice_of

Siblings = dict[Node, Band]


def merge_products(dataflow: Dataflow, roots: list[Node]) -> Dataflow:
    siblings_of = _sibling_products(dataflow, dataflow.ancestors(roots))
    if not siblings_of:
        return dataflow
    builder = Builder(push_slices=dataflow.builder.push_slices)
    new: dict[Node, Node] = {}
    for node in dataflow.builder.nodes:
        if node in new:
            continue
        builder.stand_at(node)
        args = [new[argument] for argument in node.args]
        if siblings := siblings_of.get(node):
            merged, start = builder.make(MatMul(Matrix(tuple(siblings.values()))), *args), 0
            for sibling in siblings:
                new[sibling] = slice_of(merged, start, sibling.width)
                start += sibling.width
        elif isinstance(node.primitive, Slice):
            new[node] = slice_of(args[0], node.primitive.start, node.width)
        else:
            new[node] = builder.make(node.primitive, *args)
    return dataflow.mapped(builder, new.__getitem__)


def _sibling_products(dataflow: Dataflow, live: list[Node]) -> dict[Node, Siblings]:
    bands = {
        node: node.primitive.matrix.bands[0]
        for node in live
        if isinstance(node.primitive, MatMul) and node.primitive.matrix == Matrix(node.primitive.matrix.bands)
    }
    if len({product.args[0] for product in bands}) == len(bands):
        return {}
    groups = find_groups(live, dataflow.edges(live))
    group_of = {node: group for group in groups for node in group.members}
    found: dict[Hashable, dict[str, Node]] = defaultdict(dict)
    # Sorted by name, the input's and the state's gates line up, and then they share one gradient.
    # Odd sizes go last, where they push no other off a cache line.
    for product, band in sorted(bands.items(), key=lambda item: (item[1].rows % ALIGNMENT > 0, item[1].parameter.name)):
        (x,), parameter = product.args, band.parameter
        # One product of each parameter: a launch must not write a tied weight's gradient twice.
        found[x, group_of[x] is group_of[product], parameter.learned, band.mask is None][parameter.name] = product
    sets = [{product: bands[product] for product in alike.values()} for alike in found.values()]
    return {product: siblings for siblings in sets if len(siblings) > 1 for product in siblings}
