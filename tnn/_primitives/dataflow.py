"""A whole network's step, as nodes."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from tnn._primitives.node import Builder, Node
from tnn._primitives.time import Shift, Tap
from tnn._primitives.types import Key


@dataclass
class Dataflow:
    """Arguments never form a cycle: a shift names what it reads, and `taps` resolves the name."""

    builder: Builder
    outputs: dict[Key, Node] = field(default_factory=dict)
    taps: dict[Tap, Node] = field(default_factory=dict)
    ports: dict[str, Node] = field(default_factory=dict)
    updates: list[Node] = field(default_factory=list)  # Of running statistics.

    def sources(self, node: Node) -> Sequence[Node]:
        return node.args or ((self.taps[node.primitive.tap],) if isinstance(node.primitive, Shift) else ())

    def edges(self, nodes: Iterable[Node]) -> list[tuple[Node, Node, int]]:
        """Each of the nodes' reads, as (source, reader, offset)."""
        return [(source, node, offset_of(node)) for node in nodes for source in self.sources(node)]

    def ancestors(self, roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
        """The roots and all that they read, at any step, with arguments first. It looks no further than `known`."""
        seen = set(roots)
        stack = list(seen)
        while stack:
            if (node := stack.pop()) not in known:
                for source in self.sources(node):
                    if source not in seen:
                        seen.add(source)
                        stack.append(source)
        return in_order(seen)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("number"))


def offset_of(node: Node) -> int:
    """How many steps back the node reads its sources."""
    return node.primitive.offset if isinstance(node.primitive, Shift) else 0
