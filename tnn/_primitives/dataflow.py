"""A whole network's step, as nodes."""

from collections.abc import Callable, Container, Iterable, Sequence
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

    def in_memory(self, node: Node) -> Sequence[Node]:
        """Those of its sources that it reads from their stores."""
        return node.gathered if node.args else self.sources(node)

    def read_by(self, node: Node) -> Sequence[Node]:
        return *node.inline, *self.in_memory(node)

    def gradient_sources(self, node: Node) -> Sequence[Node]:
        """Those of its sources that its gradient goes back to."""
        if not node.args:
            return self.sources(node)
        return [node.args[position] for position in node.primitive.differentiable(node)]

    def edges(self, nodes: Iterable[Node]) -> list[tuple[Node, Node, int]]:
        """Each of the nodes' reads, as (source, reader, offset). A window has one for each of its ends."""
        return [
            (source, node, offset)
            for node in nodes
            for source in self.sources(node)
            for offset in ends(node.primitive.offsets)
        ]

    def ancestors(self, roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
        """The roots and all that they read, at any step, with arguments first.

        A backward pass looks no further than what is `known`, and leaves out what only a derivative would read.
        """
        seen = set(roots)
        stack = list(seen)
        while stack:
            if (node := stack.pop()) not in known:
                for source in self.read_by(node) if known else self.sources(node):
                    if source not in seen:
                        seen.add(source)
                        stack.append(source)
        return in_order(seen)

    def mapped(self, builder: Builder, new: Callable[[Node], Node]) -> "Dataflow":
        """The same names, for other nodes."""
        return Dataflow(
            builder,
            {key: new(node) for key, node in self.outputs.items()},
            {name: new(node) for name, node in self.taps.items()},
            {name: new(node) for name, node in self.ports.items()},
            [new(node) for node in self.updates],
        )


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("number"))


def ends(offsets: range) -> Sequence[int]:
    return offsets if len(offsets) == 1 else (offsets[0], offsets[-1])
