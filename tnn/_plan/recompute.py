"""Store or recompute: what becomes of a node that is no task, but that more than one fusion needs.

It is worked out again if that takes a few operations on one stored row, as a softmax's exponentials do. Otherwise the
first fusion to have it also stores it, as with an LSTM's gates, each of which would need the rows of two products.
What is expanded, such as an outer product, or large, such as a scan's state, is never stored for this.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tnn._plan.commands import Fusion
from tnn._primitives.axes import Spread
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Node, Work

_MOST_OPERATIONS = 8


class InLoop(NamedTuple):
    loop: object
    lag: int


@dataclass(eq=False)
class Draft:
    """A fusion that is scheduled, and knows only what it writes."""

    fusion: Fusion
    tasks: set[Node]  # The nodes that get their stores from it.
    in_loop: InLoop | None = None
    can_store: bool = True  # Whether it may store more than its tasks. Column sums cannot.
    loaded: set[Node] = field(default_factory=set)
    also_stores: list[Node] = field(default_factory=list)


class StoreOrRecompute:
    """The pass, for one direction. `in_memory` holds the tasks' nodes, and what an earlier pass left."""

    def __init__(self, dataflow: Dataflow, in_memory: Iterable[Node], large: Container[Node], recomputes: bool) -> None:
        self.stored: dict[Node, None] = {}
        self.recomputed: dict[Node, None] = {}
        self._dataflow = dataflow
        self._in_memory = set(in_memory)
        self._large = large
        self._recomputes = recomputes
        self._first_had_by: dict[Node, Draft] = {}

    def settle(self, drafts: Iterable[Draft]) -> None:
        """List each fusion's nodes, and which of them it loads. The drafts come in the order that they run."""
        for draft in drafts:
            nodes: dict[Node, None] = {}
            for node, _ in draft.fusion.writes:
                self._visit(node, draft, nodes)
            draft.fusion.nodes = list(nodes)
            for node in nodes if draft.can_store else ():
                if node not in draft.loaded:
                    self._first_had_by.setdefault(node, draft)

    def keep_for(self, needed: Iterable[Node]) -> set[Node]:
        """The nodes to keep in memory, so that a later pass can have these."""
        kept, seen = set(), set()
        for root in needed:
            stack = [root]
            while stack:
                if (node := stack.pop()) in seen:
                    continue
                seen.add(node)
                if node.primitive.work is not Work.VIEW and node not in self._large and self._is_loaded(node, None):
                    kept.add(node)
                else:
                    stack += self._dataflow.read_by(node)
        return kept

    def _visit(self, node: Node, draft: Draft, nodes: dict[Node, None]) -> None:
        if node in nodes:
            return
        if node not in draft.tasks and self._is_loaded(node, draft.in_loop):
            draft.loaded.add(node)
        else:
            for argument in node.inline:
                self._visit(argument, draft, nodes)
        nodes[node] = None

    def _is_loaded(self, node: Node, in_loop: InLoop | None) -> bool:
        if node in self._in_memory or node.primitive.work is Work.VIEW:
            return True
        first = self._first_had_by.get(node)
        if first is None or node.width == 1 or not node.args or not node.type.rate:
            return False
        if node.type.expanded or node in self._large or isinstance(node.primitive, Spread):
            self.recomputed[node] = None
            return False
        if in_loop and first.in_loop and in_loop.loop is first.in_loop.loop and in_loop.lag != first.in_loop.lag:
            return False  # At another lag of the same loop, that step may not be written yet.
        if node not in self.stored:
            is_written_anyway = any(written is node for written, _ in first.fusion.writes)
            if not is_written_anyway and self._recomputes and self._is_cheap(node):
                self.recomputed[node] = None
                return False
            self.stored[node] = None
            first.also_stores.append(node)
        return True

    def _is_cheap(self, node: Node) -> bool:
        stack, seen, traffic, operations = [node], {node}, 0, 0
        while stack:
            top = stack.pop()
            if top.width == 1:
                continue
            if top.type.expanded or not top.type.rate:
                operations += 1
                continue
            if top.primitive.work in (Work.VIEW, Work.SHIFT) or top in self._in_memory or top in self.stored:
                is_slice = top.primitive.work is Work.VIEW and top.args
                traffic += 2 if is_slice else 1  # A slice would keep its whole store alive.
                continue
            operations += 1
            fresh = [argument for argument in self._dataflow.read_by(top) if argument not in seen]
            stack += fresh
            seen.update(fresh)
        return traffic <= 1 and operations <= _MOST_OPERATIONS
