"""Reverse-mode differentiation: extends a dataflow with the nodes of its backward pass."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise

from tnn._primitives.arithmetic import Add, Constant, at_every_step, compute
from tnn._primitives.axes import ReduceSum, Window, spread
from tnn._primitives.by_row import Context, StateSeed, StepTotal
from tnn._primitives.dataflow import Dataflow, in_order
from tnn._primitives.node import Node, Piece
from tnn._primitives.parameters import ReadsParameters, Vector
from tnn._primitives.pattern import Dim, Pattern
from tnn._primitives.reductions import RowSum, Total
from tnn._primitives.slicing import concat_of
from tnn._primitives.time import LABELLED, Carried, GradientOf, Input, PortCopy, Seed, SeedKey, Shift
from tnn._primitives.types import Key, Type


@dataclass
class Backward:
    dataflow: Dataflow  # The forward one, with the taps of the gradients too.
    parameters: list[Node] = field(default_factory=list)
    inputs: dict[Key, Node] = field(default_factory=dict)
    delays: list[tuple[Node, Node]] = field(default_factory=list)  # The reads of the carried state, and gradients.
    contexts: list[tuple[Context, Node]] = field(default_factory=list)  # One may have several, which add up.
    ports: dict[str, Node] = field(default_factory=dict)  # Only where ports have stores of their own.
    leaving: set[Node] = field(default_factory=set)  # The gradients that a region hands to nodes outside it.

    @property
    def results(self) -> list[Node]:
        """The nodes that are read from outside the pass, or that `dfs` promises a store."""
        return [*self.ports.values(), *self.inputs.values(), *(node for _, node in (*self.delays, *self.contexts))]

    @property
    def roots(self) -> list[Node]:
        return [*self.results, *self.parameters]

    def mapped(self, new: Callable[[Node], Node]) -> "Backward":
        return Backward(
            self.dataflow.mapped(self.dataflow.builder, new),
            [new(node) for node in self.parameters],
            {key: new(node) for key, node in self.inputs.items()},
            [(read, new(node)) for read, node in self.delays],
            [(context, new(node)) for context, node in self.contexts],
            {name: new(node) for name, node in self.ports.items()},
            {new(node) for node in self.leaving},
        )


def differentiate(
    forward: Dataflow,
    seeds: Iterable[SeedKey],
    carried: Mapping[str, int],
    regions: Mapping[Node, Hashable],
) -> Backward:
    """Gradients of what is seeded, for the learned parameters, the real inputs and the contexts.

    `carried` has the steps of each tap of the carried state, if that gets its gradient too.

    Where `regions` of nodes share a broadcast or a parameter, each takes its gradient back on its own. Their sum is
    then of small results, and no region has to store a wide gradient for another.
    """
    builder, backward = forward.builder, Backward(replace(forward, taps=dict(forward.taps)))
    seeded = {key: forward.taps[key.tap] if isinstance(key, Carried) else forward.outputs[key] for key in seeds}
    active = _active_nodes(forward, seeded.values(), bool(carried))
    # For each node, by region and by rate.
    pieces: dict[Node, dict[tuple[Hashable, int | None], list[Piece]]] = defaultdict(lambda: defaultdict(list))

    def send(piece: Piece, node: Node, region: Hashable = None) -> None:
        # The zeros for some unread columns have no rate, and must still join the node's other pieces.
        gradient = at_every_step(piece.gradient) if node.type.rate else piece.gradient
        if gradient.type.rate and not node.type.rate and not isinstance(node.primitive, Vector):
            gradient, region = compute(Total(), gradient), None
        elif node in regions or not (node.type.expanded or isinstance(node.primitive, Vector)):
            if region not in (None, regions.get(node)):
                backward.leaving.add(gradient)
            region = regions.get(node)
        pieces[node][region, gradient.type.rate].append(Piece(piece.start, gradient))

    for key, node in seeded.items():
        builder.stand_at(node)
        seed = (
            StateSeed(key.tap, node.width, carried[key.tap])
            if isinstance(key, Carried)
            else Seed(Type(node.width), key)
        )
        send(Piece(0, builder.make(seed)), node)
    for node in active:
        if isinstance(node.primitive, Shift):
            source = forward.taps[node.primitive.tap]
            builder.stand_at(source)
            send(Piece(0, node.primitive.mirrored(node)), source)

    for node in reversed(active):
        builder.stand_at(node)
        primitive = node.primitive
        for (region, _), own in pieces.pop(node).items():
            gradient = _join(own, node.width)
            if isinstance(primitive, PortCopy) and not builder.share:
                gradient = backward.ports[primitive.port] = builder.make(PortCopy(primitive.port, True), gradient)
            elif isinstance(primitive, Input):
                backward.inputs[primitive.key] = gradient
            elif isinstance(primitive, Context):
                backward.contexts.append((primitive, compute(StepTotal(), gradient)))
            elif isinstance(primitive, Shift):
                backward.dataflow.taps[GradientOf(node)] = gradient
            elif isinstance(primitive, ReadsParameters) and _learns(primitive):
                backward.parameters.append(builder.make(primitive.parameter_gradient(), gradient, *node.args))
            if carried and _reads_state(node):
                backward.delays.append((node, gradient))
            for position in primitive.differentiable(node):
                if (argument := node.args[position]) in active:
                    send(_piece(primitive.derivative(gradient, node, position), argument), argument, region)
    return backward


def _reads_state(node: Node) -> bool:
    return isinstance(node.primitive, Shift | Window) and node.primitive.offsets[-1] > 0


def _piece(passed: Node | Piece, argument: Node) -> Piece:
    if isinstance(passed, Piece):
        return passed
    return Piece(0, passed if passed.width == argument.width else compute(RowSum(), passed))


def _join(pieces: list[Piece], width: int) -> Node:
    """Add up pieces that may overlap and may leave gaps."""
    if len(pieces) == 1 and pieces[0].gradient.width == width:
        return pieces[0].gradient
    if interleaved := _interleaved([piece.gradient for piece in pieces], width):
        return interleaved
    builder = pieces[0].gradient.builder
    edges = sorted({0, width}.union(*((start, start + piece.width) for start, piece in pieces)))
    position = {edge: index for index, edge in enumerate(edges)}
    terms: list[list[Node]] = [[] for _ in edges[1:]]
    for start, piece in pieces:
        for index in range(position[start], position[start + piece.width]):
            run = Pattern.of([Dim(edges[index + 1] - edges[index], 1)], edges[index] - start)
            terms[index].append(spread(piece, run))
    return concat_of(
        [
            reduce(partial(builder.make, Add()), found) if found else builder.make(Constant(0.0, stop - start))
            for found, (start, stop) in zip(terms, pairwise(edges), strict=True)
        ]
    )


def _interleaved(gradients: list[Node], width: int) -> Node | None:
    """Those of equal cuts of an inner axis, such as gates, are joined and read in order, with no zeros to add up."""
    placed = {
        g.primitive.pattern: g.args[0] for g in gradients if isinstance(g.primitive, ReduceSum) and g.width == width
    }
    run = min((pattern.dims[-1].size for pattern in placed if pattern.dims), default=width)
    count, lines = len(gradients), width // (run * len(gradients))
    cuts = [Pattern.of([Dim(lines, count * run), Dim(run, 1)], number * run) for number in range(count)]
    if lines * count * run != width or placed.keys() != set(cuts):
        return None
    return spread(concat_of([placed[cut] for cut in cuts]), Pattern.strided((lines, count, run), (run, lines * run, 1)))


def _learns(primitive: ReadsParameters) -> bool:
    return any(parameter.learned for parameter in primitive.parameters)


def _active_nodes(dataflow: Dataflow, seeded: Iterable[Node], state: bool) -> dict[Node, None]:
    """The nodes on a differentiable path from something whose gradient is wanted to something seeded, in order."""

    def is_wanted(node: Node) -> bool:
        primitive = node.primitive
        if isinstance(primitive, Input):
            return not node.type.is_index and primitive.key != LABELLED
        if isinstance(primitive, ReadsParameters):
            return _learns(primitive)
        return isinstance(primitive, Context) or (state and _reads_state(node))

    readers: dict[Node, list[Node]] = {node: [] for node in seeded}
    stack = list(readers)
    while stack:
        node = stack.pop()
        for source in dataflow.gradient_sources(node):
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
