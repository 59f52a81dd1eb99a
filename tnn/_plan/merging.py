"""Merges the products that share an input, so that gates wired one by one cost what a cell's do."""

from collections import defaultdict
from collections.abc import Hashable

import networkx as nx

from tnn._primitives.program import Program
from tnn._primitives.value import Builder, Matrix, Value


def merge_products(program: Program, roots: list[Value]) -> Program:
    live = program.ancestors(roots)
    groups = _sibling_products(program, live)
    if not groups:
        return program
    builder = Builder(push_slices=program.builder.push_slices)
    new: dict[Value, Value] = {}
    for value in program.builder.values:
        if value in new:
            continue
        builder.owner = value.owner
        args = [new[argument] for argument in value.args]
        if siblings := groups.get(value):
            matrix = Matrix(tuple(sibling.attr.weights[0] for sibling in siblings))
            merged, start = builder.make("product", args, matrix.width, matrix), 0
            for sibling in siblings:
                new[sibling] = builder.slice(merged, start, sibling.width)
                start += sibling.width
        elif value.op == "slice":
            new[value] = builder.slice(args[0], value.attr, value.width)
        else:
            new[value] = builder.make(value.op, args, value.width, value.attr)
    return Program(
        builder,
        {key: new[value] for key, value in program.outputs.items()},
        {name: new[value] for name, value in program.taps.items()},
        {name: new[value] for name, value in program.ports.items()},
        [new[value] for value in program.updates],
    )


def _sibling_products(program: Program, live: list[Value]) -> dict[Value, list[Value]]:
    products = [value for value in live if value.op == "product" and not value.attr.transposed]
    if len({product.args[0] for product in products}) == len(products):
        return {}
    graph = nx.DiGraph((source, value) for value in live for source in program.sources(value))
    loop_of = {value: number for number, loop in enumerate(nx.strongly_connected_components(graph)) for value in loop}
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    # Sorted by name, the input's and the state's gates line up, and then they share one gradient.
    for product in sorted(products, key=lambda value: value.attr.weights[0].parameter.name):
        x, (weight,) = product.args[0], product.attr.weights
        groups[x, loop_of[x] == loop_of[product], weight.parameter.learned, weight.mask is None].append(product)
    # One launch must not write a tied weight's gradient twice.
    distinct = [list({p.attr.weights[0].parameter: p for p in group}.values()) for group in groups.values()]
    return {product: group for group in distinct if len(group) > 1 for product in group}
