"""Reverse-mode differentiation: extends a dataflow with the nodes of its backward pass."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise

from tnn._primitives.arithmetic import Add, Constant, compute
from tnn._primitives.dataflow import Dataflow, in_order
from tnn._primitives.node import Node, Piece
from tnn._primitives.parameters import ReadsParameters
from tnn._primitives.reductions import RowSum
from tnn._primitives.slicing import concat_of, slice_of
from tnn._primitives.time import LABELLED, Carried, GradientOf, Input, PortCopy, Seed, SeedKey, Shift
from tnn._primitives.types import Key, Type


@dataclass
class Backward:
    dataflow: Dataflow  # The forward one, with the taps of the gradients too.
    parameters: list[Node] = field(default_factory=list)
    inputs: dict[Key, Node] = field(default_factory=dict)
    delays: list[tuple[Shift, Node]] = field(default_factory=list)  # The reads of the carried state.
    ports: dict[str, Node] = field(default_factory=dict)  # Only where ports have stores of their own.


def differentiate(forward: Dataflow, seeds: Iterable[SeedKey], state: bool) -> Backward:
    """Gradients of what is seeded, for the learned parameters, the real inputs and perhaps the carried state."""
    builder, backward = forward.builder, Backward(replace(forward, taps=dict(forward.taps)))
    seeded = {key: forward.taps[key.tap] if isinstance(key, Carried) else forward.outputs[key] for key in seeds}
    active = _active_nodes(forward, seeded.values(), state)
    pieces: dict[Node, list[Piece]] = defaultdict(list)
    for key, node in seeded.items():
        builder.owner = node.owner
        pieces[node].append(Piece(0, builder.make(Seed(Type(node.type.shape), key))))
    for node in active:
        if isinstance(node.primitive, Shift):
            source = forward.taps[node.primitive.tap]
            builder.owner = source.owner
            pieces[source].append(Piece(0, node.primitive.mirrored(node)))

    for node in reversed(active):
        builder.owner, primitive = node.owner, node.primitive
        gradient = _join(pieces.pop(node), node.width)
        if isinstance(primitive, PortCopy) and not builder.share:
            gradient = backward.ports[primitive.port] = builder.make(PortCopy(primitive.port, True), gradient)
        elif isinstance(primitive, Input):
            backward.inputs[primitive.key] = gradient
        elif isinstance(primitive, Shift):
            backward.dataflow.taps[GradientOf(node)] = gradient
            if state and primitive.offset > 0:
                backward.delays.append((primitive, gradient))
        elif isinstance(primitive, ReadsParameters) and _learns(primitive):
            backward.parameters.append(builder.make(primitive.parameter_gradient(), gradient, *node.args))
        for position in primitive.differentiable(node):
            if (argument := node.args[position]) in active:
                pieces[argument].append(_piece(primitive.derivative(gradient, node, position), argument))
    return backward


def _piece(passed: Node | Piece, argument: Node) -> Piece:
    if isinstance(passed, Piece):
        return passed
    return Piece(0, passed if passed.width == argument.width else compute(RowSum(), passed))


def _join(pieces: list[Piece], width: int) -> Node:
    """Add up pieces that may overlap and may leave gaps."""
    if len(pieces) == 1 and pieces[0].gradient.width == width:
        return pieces[0].gradient
    builder = pieces[0].gradient.builder
    edges = sorted({0, width}.union(*((start, start + piece.width) for start, piece in pieces)))
    position = {edge: index for index, edge in enumerate(edges)}
    terms: list[list[Node]] = [[] for _ in edges[1:]]
    for start, piece in pieces:
        for index in range(position[start], position[start + piece.width]):
            terms[index].append(slice_of(piece, edges[index] - start, edges[index + 1] - edges[index]))
    return concat_of(
        [
            reduce(partial(builder.make, Add()), found) if found else builder.make(Constant(0.0, stop - start))
            for found, (start, stop) in zip(terms, pairwise(edges), strict=True)
        ]
    )


def _learns(primitive: ReadsParameters) -> bool:
    return any(parameter.learned for parameter in primitive.parameters)


def _active_nodes(dataflow: Dataflow, seeded: Iterable[Node], state: bool) -> dict[Node, None]:
    """The nodes on a differentiable path from something whose gradient is wanted to something seeded, in order."""

    def is_wanted(node: Node) -> bool:
        primitive = node.primitive
        if isinstance(primitive, Input):
            return not node.type.is_index and primitive.key != LABELLED
        if isinstance(primitive, Shift):
            return state and primitive.offset > 0
        return isinstance(primitive, ReadsParameters) and _learns(primitive)

    readers: dict[Node, list[Node]] = {node: [] for node in seeded}
    stack = list(readers)
    while stack:
        node = stack.pop()
        passing = [node.args[position] for position in node.primitive.differentiable(node)]
        for source in passing if node.args else dataflow.sources(node):
            if source not in readers:
                stack.append(source)
            readers.setdefault(source, []).append(node)
    stack = list(filter(is_wanted, readers))
    active = set(stack)
    while stack:
        fresh = set(readers[stack.pop()]) - active
        active |= fresh
        stack += fresh
    return dict.fromkeys(in_order(active))
