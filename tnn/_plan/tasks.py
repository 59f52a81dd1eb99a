"""Chooses the nodes that must have a store. Each is a task; all other arithmetic happens in its readers' registers."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tnn._primitives.axes import Spread
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import SAME_STEP, Node, Work

_ALWAYS_TASKS = (Work.REDUCTION, Work.ROUTINE, Work.PIECES, Work.COLUMN_SUMS, Work.STAGE)
_ENDS_IN_REGISTERS = (Work.POINTWISE, Work.SHIFT)
# Bounds on one task's expression, which keep planning linear and recursion shallow.
_DEEPEST = 48
_MOST_NEEDS = 64


class Need(NamedTuple):
    task: Task
    offsets: range  # How many steps back.
    in_register: bool  # It can be had with no trip through memory, if both tasks are in one fusion.


@dataclass(eq=False)
class Task:
    node: Node
    into: tuple[Node, int] | None = None  # A piece of a concat, and its first column there.
    needs: list[Need] = field(default_factory=list)

    @property
    def work(self) -> Work:
        return Work.POINTWISE if self.into else self.node.primitive.work

    @property
    def home(self) -> Node:
        """The node whose store it writes."""
        return self.into[0] if self.into else self.node

    @property
    def is_invariant(self) -> bool:
        return self.home.type.rate is None

    @property
    def rate(self) -> int:
        return self.home.type.rate or 1

    @property
    def is_fusion(self) -> bool:
        """Whether it can join a stage of fusions."""
        return self.work not in (Work.STAGE, Work.COLUMN_SUMS)

    @property
    def fusion_width(self) -> int:
        return self.node.args[0].width if self.work is Work.REDUCTION else self.node.width


def find_tasks(dataflow: Dataflow, live: list[Node], stored: Iterable[Node], given: Container[Node] = ()) -> list[Task]:
    """The tasks for `live`, in its order. `stored` must be in memory besides, and what is `given` is there already."""
    tasks = {node: Task(node) for node in _anchors(dataflow, live, stored, given)}

    def through_memory(node: Node, offsets: range = SAME_STEP) -> dict[Need, None]:
        if node in tasks:
            return {Need(tasks[node], offsets, False): None}
        if node in given or not (sources := dataflow.sources(node)):
            return {}
        return through_memory(sources[0], node.primitive.offsets if offsets == SAME_STEP else offsets)

    ordered: list[Task] = []
    needs_of: dict[Node, dict[Need, None]] = {}  # What a reader of the node needs. Dicts keep plans repeatable.
    depth: dict[Node, int] = {}
    for node in live:
        primitive, needs = node.primitive, dict[Need, None]()
        if node in given or primitive.work is Work.VIEW:
            needs_of[node], depth[node] = through_memory(node), 0
            continue
        if primitive.work is Work.PIECES:
            column = 0
            for part in node.args:
                ordered.append(Task(part, (node, column), list(needs_of[part])))
                needs[Need(ordered[-1], SAME_STEP, False)] = None
                column += part.width
        else:
            for source in dataflow.in_memory(node):
                needs |= through_memory(source, primitive.offsets)
            for argument in node.inline:
                needs |= needs_of[argument]
        depth[node] = 1 + max((depth[argument] for argument in (*node.inline, *node.gathered)), default=0)
        if node not in tasks and (depth[node] > _DEEPEST or len(needs) > _MOST_NEEDS):
            tasks[node] = Task(node)
        if task := tasks.get(node):
            task.needs, depth[node] = list(needs), 0
            ordered.append(task)
            needs = {Need(task, SAME_STEP, primitive.work in _ENDS_IN_REGISTERS): None}
        needs_of[node] = needs
    return ordered


def _anchors(dataflow: Dataflow, live: list[Node], stored: Iterable[Node], given: Container[Node]) -> list[Node]:
    anchors = set(stored)
    for node in live:
        if node not in given:
            if node.primitive.work in _ALWAYS_TASKS:
                anchors.add(node)
            anchors.update(source for source in dataflow.in_memory(node) if not _reads_in_place(node, source))
            for argument in *node.inline, *node.gathered:
                if not argument.type.rate and (node.type.rate or node.primitive.work is Work.COLUMN_SUMS):
                    anchors.update([argument] * _is_worth_hoisting(argument))
    return [node for node in live if node in anchors and node not in given and node.primitive.work is not Work.VIEW]


def _is_worth_hoisting(node: Node) -> bool:
    """What is loop-invariant is worked out once a chunk, unless it only shows what is in memory already."""
    if not node.args or node.width == 1:
        return False
    if isinstance(node.primitive, Spread):
        return not node.type.expanded and node.primitive.pattern.dims[-1].stride != 1
    return not node.type.expanded


def _reads_in_place(reader: Node, source: Node) -> bool:
    """Parameters and contexts lie in memory already. Products also take x from another step as it lies."""
    if source.primitive.lies_in_memory:
        is_weights = reader.primitive.takes_shifted and not source.type.rate
        return is_weights or reader.primitive.work in (Work.POINTWISE, Work.ROUTINE)
    return reader.primitive.takes_shifted and source.primitive.work is Work.SHIFT and source.primitive.crosses_chunks
