"""Scans: the loops of large states, whose history never goes to main memory.

A state is *large* if a step works it out from far fewer numbers, as in `S = keep * S + outer(k, v)`. So are the wide
nodes that follow from it. All that reads them joins their loop, so that their stores need only the last steps. The
forward pass saves a checkpoint for each segment of steps, and the backward pass replays one segment at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tnn._graph.cycles import find_groups
from tnn._plan.parts import in_two_steps, most_parts, stays_in_parts
from tnn._plan.stores import SEGMENT
from tnn._primitives.arithmetic import compute
from tnn._primitives.axes import Reduce, ReduceMax, ReduceSum, Spread
from tnn._primitives.backward import Backward
from tnn._primitives.dataflow import Dataflow, in_order
from tnn._primitives.matmul import as_a_sum, weights_in
from tnn._primitives.node import Axis, Node, Work
from tnn._primitives.reductions import RowMax, SegmentSum
from tnn._primitives.time import GradientOf, Shift
from tnn._primitives.types import Key

SMALLEST_STATE = 256  # floats


@dataclass(eq=False)
class Scan:
    direction: int
    large: set[Node]
    members: set[Node] = field(default_factory=set)  # The large nodes, their readers, and all that lies between those.
    parts: int = 1  # Each member is this many equal runs of columns, and a run depends on no other.
    replays: set[Node] = field(default_factory=set)  # In a backward pass: the large nodes of the forward one.

    def tasks(self, dataflow: Dataflow) -> list[Node]:
        """The nodes that it must store. What is small and reads a large node is one, since nothing else can do that."""
        large = self.large | self.replays
        readers = [node for node in self.members - large if not large.isdisjoint(dataflow.sources(node))]
        return [*readers, *(node for node in self.replays if node.primitive.is_dear)]

    def rings(self, dataflow: Dataflow, lookahead: int = 0) -> dict[Node, int]:
        """How many steps each large node keeps. The next chunk starts from the step before the look-ahead."""
        states = _states_read(dataflow, self.members)
        own = {node: 2 + lookahead * (self.direction > 0) if node in states else 1 for node in self.large}
        return own | dict.fromkeys(self.replays, SEGMENT + 1)

    def states_to_save(self, dataflow: Dataflow, needed: Iterable[Node]) -> list[Node]:
        """Those that a backward pass must replay, if it reads `needed`."""
        stack, replayed = list(needed), set()
        while stack:
            if (node := stack.pop()) in self.large and node not in replayed:
                replayed.add(node)
                stack += dataflow.sources(node)
        return in_order(_states_read(dataflow, replayed))


class _Graph(NamedTuple):
    dataflow: Dataflow
    nodes: list[Node]
    readers: dict[Node, list[Node]]
    pinned: set[Node]  # These need all their steps.
    fuses_products: bool = False  # Whether a small product that reads a large node will become a sum.

    @staticmethod
    def of(dataflow: Dataflow, nodes: list[Node], pinned: set[Node]) -> _Graph:
        readers = defaultdict(list)
        for node in nodes:
            for source in dataflow.sources(node):
                readers[source].append(node)
        return _Graph(dataflow, nodes, readers, pinned)

    def large_from(self, starts: Iterable[Node], width: int, direction: int) -> set[Node]:
        """The wide nodes that follow from these, as far as nothing needs them at other steps or all at once."""
        large: set[Node] = set()
        stack = list(starts)
        while stack:
            node = stack.pop()
            is_wide = 4 * node.width > width or node.primitive.work is Work.VIEW
            if node not in large and is_wide and self._can_roll(node, direction):
                large.add(node)
                stack += self.readers[node]
        return large

    def large_round(self, shift: Node) -> set[Node]:
        """The same from a read of the last step, if they lead round to what it reads."""
        assert isinstance(shift.primitive, Shift)
        large = self.large_from([shift], shift.width, shift.primitive.offset)
        return large if self.dataflow.taps[shift.primitive.tap] in large else set()

    def _can_roll(self, node: Node, direction: int) -> bool:
        if node in self.pinned or node.primitive.work is Work.STAGE:
            return False
        if Axis.TIME in node.primitive.crosses and node.primitive.work is not Work.SHIFT:
            return False
        for reader in self.readers[node]:
            primitive = reader.primitive
            if self.fuses_products and _is_small_product(reader):
                continue
            if primitive.work is Work.STAGE or (reader.gathered and Axis.TIME in primitive.crosses):
                return False
            if primitive.work is Work.SHIFT and primitive.offsets[0] != direction:
                return False
            if primitive.work is Work.VIEW and not self._can_roll(reader, direction):
                return False
        return True


def with_forward_scans(
    dataflow: Dataflow, outputs: Sequence[Key], carried: Mapping[str, int]
) -> tuple[Dataflow, list[Scan]]:
    """The scans behind these outputs, in a dataflow that has their partial sums. `carried` has each tap's steps."""
    scans: list[Scan] = []
    while any(node.type.expanded and isinstance(node.primitive, Spread) for node in dataflow.builder.nodes):
        pinned, taps = {dataflow.outputs[key] for key in outputs}, {dataflow.taps[n]: k for n, k in carried.items()}
        graph = _Graph.of(dataflow, dataflow.ancestors([*pinned, *taps, *dataflow.updates]), pinned)
        scans = _forward_scans(graph._replace(fuses_products=True), taps)
        if not (new := _with_fused_products(scans, graph.nodes) or _with_partial_sums(scans, graph.nodes)):
            break
        dataflow = dataflow.mapped(dataflow.builder, new)
    return dataflow, scans


def with_backward_scans(backward: Backward, known: set[Node], forward: list[Scan]) -> tuple[Backward, list[Scan]]:
    """The same for a backward pass. `known` holds the forward pass's nodes."""
    while True:
        nodes = [node for node in backward.dataflow.ancestors(backward.roots, known) if node not in known]
        graph = _Graph.of(backward.dataflow, nodes, {*backward.leaving, *backward.inputs.values()})
        scans = _backward_scans(graph, forward)
        if not (new := _with_partial_sums(scans, nodes)):
            return backward, scans
        backward = backward.mapped(new)


def _forward_scans(graph: _Graph, carried: Mapping[Node, int]) -> list[Scan]:
    dataflow, pinned, scans = graph.dataflow, graph.pinned, []
    for shift in graph.nodes:
        direction = shift.primitive.offsets[0]
        if shift.primitive.work is Work.SHIFT and abs(direction) == 1 and shift.width >= SMALLEST_STATE:
            own = graph._replace(pinned=pinned | {tap for tap, steps in carried.items() if steps != direction})
            if large := own.large_round(shift):
                large |= own.large_from(_wide_ingredients(dataflow, shift), shift.width, direction)
                if _is_worth_replaying(dataflow, shift, large):
                    scans.append(Scan(direction, large))
    return _joined(graph, scans)


def _backward_scans(graph: _Graph, forward: list[Scan]) -> list[Scan]:
    """Each mirrors one of the forward pass, so it too can be one loop."""
    scans = []
    mirrored = {
        node.primitive.tap.shift: node
        for node in graph.nodes
        if isinstance(node.primitive, Shift) and isinstance(node.primitive.tap, GradientOf)
    }
    for scan in forward:
        shifts = [node for node in scan.large if node.primitive.work is Work.SHIFT]
        readers = [reader for node in scan.large for reader in graph.readers[node]]
        large = graph.large_from(readers, min(shift.width for shift in shifts), -scan.direction)
        for shift in (mirrored[shift] for shift in shifts if shift in mirrored):
            if own := graph.large_round(shift):
                ingredients = set(_wide_ingredients(graph.dataflow, shift)).intersection(graph.nodes)
                large |= own | graph.large_from(ingredients, shift.width, -scan.direction)
        if large or readers:
            scans.append(Scan(-scan.direction, large, set(readers), replays=scan.large))
    joined = _joined(graph, scans)
    assert len(joined) == len(scans), "A backward scan cannot be one loop."
    return joined


def _is_small_product(node: Node) -> bool:
    """Its result is far smaller than its x, and a segment's sum of its weights' gradient than that segment's x."""
    weights = weights_in(node)
    return weights is not None and 4 * node.width <= node.args[0].width and weights <= 4 * node.args[0].width


def _with_fused_products(scans: list[Scan], nodes: list[Node]) -> Callable[[Node], Node] | None:
    """A tuned product needs all the steps of its x. So one that reads a large node becomes a sum, within the scan."""
    large = set().union(*(scan.large for scan in scans))
    return _rewritten(
        nodes, lambda node, args: as_a_sum(node, *args) if _is_small_product(node) and node.args[0] in large else None
    )


def _rewritten(nodes: list[Node], rule: Callable[[Node, list[Node]], Node | None]) -> Callable[[Node], Node] | None:
    """From each of `nodes` to its stand-in, or None if the rule changes none."""
    new: dict[Node, Node] = {}
    for node in nodes:
        node.builder.stand_at(node)
        args = [new.get(argument, argument) for argument in node.args]
        if changed := rule(node, args):
            new[node] = changed
        elif args != list(node.args):
            new[node] = node.builder.make(node.primitive, *args)
    return (lambda node: new.get(node, node)) if new else None


def _with_partial_sums(scans: list[Scan], nodes: list[Node]) -> Callable[[Node], Node] | None:
    """The sums that a scan cannot finish are taken in two steps: those across its parts, and over steps and rows."""
    scan_of = {node: scan for scan in scans for node in scan.members}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if (scan := scan_of.get(node)) and node.primitive.work is Work.COLUMN_SUMS:
            return compute(node.primitive, compute(SegmentSum(scan.direction), *args))
        if scan and not stays_in_parts(node, scan.members, scan.parts):
            return in_two_steps(node, args[0], scan.parts)
        return None

    return _rewritten(nodes, rule)


def _states_read(dataflow: Dataflow, nodes: Iterable[Node]) -> set[Node]:
    return {dataflow.taps[node.primitive.tap] for node in nodes if isinstance(node.primitive, Shift)}


def _wide_ingredients(dataflow: Dataflow, shift: Node) -> list[Node]:
    """What a state is made of that is wide, and follows from little: a sum of outer products, or a matrix of decays."""
    stack, seen, found = list(dataflow.sources(shift)), set(), []
    while stack:
        if (node := stack.pop()) not in seen and node.width >= shift.width and node.type.rate:
            seen.add(node)
            if (isinstance(node.primitive, Reduce) or node.primitive.is_dear) and node.args[0].type.expanded:
                found.append(node)
            stack += node.inline if node.primitive.work is Work.POINTWISE else ()
    return found


def _is_worth_replaying(dataflow: Dataflow, shift: Node, large: set[Node]) -> bool:
    """A replay needs the rest of what the state is made of, for every step. That must be far less than the state."""
    stack, seen, needed = list(dataflow.sources(shift)), set(), 0
    while stack:
        if (node := stack.pop()) in seen or not node.type.rate:
            continue
        seen.add(node)
        if isinstance(node.primitive, Spread) and node not in large:
            needed += node.primitive.pattern.reached
        elif node in large or node.type.expanded or _is_free(node, shift.width):
            stack += dataflow.read_by(node)
        else:
            needed += node.width
    return 2 * needed <= shift.width


def _is_free(node: Node, width: int) -> bool:
    """Wide arithmetic costs only what it reads, and a mask or noise nothing. Ports and embeddings are read."""
    primitive = node.primitive
    return node.width == width and primitive.work is Work.POINTWISE and not (node.gathered or primitive.is_lasting)


def _needs_every_bit(graph: _Graph, large: set[Node]) -> bool:
    """A maximum's gradient looks for the term that equals it, and a replay may add a wide sum up in another order."""
    has_maximum = any(
        isinstance(reader.primitive, ReduceMax | RowMax) for node in large for reader in graph.readers[node]
    )
    return has_maximum and any(isinstance(node.primitive, ReduceSum) for node in large)


def _joined(graph: _Graph, scans: list[Scan]) -> list[Scan]:
    """Give each its members. Those that share any become one, and one that cannot be a single loop is left out."""
    if not scans:
        return []
    inside = set(graph.nodes)
    edges: list[tuple[Node | Scan, Node | Scan, int]] = [e for e in graph.dataflow.edges(graph.nodes) if e[0] in inside]
    for scan in scans:
        for node in scan.members.union(scan.large, *(graph.readers[node] for node in scan.large)):
            edges += [(node, scan, 0), (scan, node, 0)]
    joined = []
    for group in find_groups([*graph.nodes, *scans], edges):
        own = [member for member in group.members if isinstance(member, Scan)]
        if not own:
            continue
        members, direction = {member for member in group.members if isinstance(member, Node)}, own[0].direction
        pools = any(node.primitive.work is Work.STAGE and Axis.TIME in node.primitive.crosses for node in members)
        large, replays = (set().union(*sets) for sets in zip(*((s.large, s.replays) for s in own), strict=True))
        is_one_loop = not pools and all(direction * offset >= 0 for _, _, offset in group.edges)
        if is_one_loop and not _needs_every_bit(graph, large):
            joined.append(Scan(direction, large, members, most_parts(members, replays, graph.readers), replays))
    return joined
