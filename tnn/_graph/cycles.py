"""The one analysis of loops in time. It serves layers, the planner's tasks and the ONNX export's nodes alike.

An edge (source, target, offset) says that the target at step t reads the source at step t - offset.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import networkx as nx

Item = TypeVar("Item", bound=Hashable)


@dataclass(eq=False)
class Group(Generic[Item]):
    """The members of a loop with the edges among them, or one item that is in no loop."""

    members: list[Item]
    edges: list[tuple[Item, Item, int]]

    @property
    def is_loop(self) -> bool:
        return bool(self.edges)

    def timing(self) -> tuple[int, dict[Item, int]]:
        """The loop's direction, 1 or -1, and by how many steps each member trails.

        In a loop a -(-1)-> b -(+2)-> a, b looks one step ahead, so it trails by one: round i runs a at step i and b
        at step i - 1. Every read is then of this round or an earlier one.
        """
        direction = -1 if blocking_cycle(self.edges, 1) else 1
        lags = dict.fromkeys(self.members, 0)
        relax(lags, [(source, target, direction * offset) for source, target, offset in self.edges])
        return direction, lags


def find_groups(items: Sequence[Item], edges: Sequence[tuple[Item, Item, int]]) -> list[Group[Item]]:
    """Every item in one group, each group after those that it reads, and otherwise in the items' order."""
    position = {item: number for number, item in enumerate(items)}
    graph = _graph(len(items), ((position[source], position[target]) for source, target, _ in edges))
    groups: dict[int, Group[Item]] = {}  # By the position of the first member.
    first_of: dict[Item, int] = {}
    for numbers in map(sorted, nx.strongly_connected_components(graph)):
        groups[numbers[0]] = Group([items[number] for number in numbers], [])
        first_of |= dict.fromkeys(groups[numbers[0]].members, numbers[0])
    between = []
    for edge in edges:
        source, target = first_of[edge[0]], first_of[edge[1]]
        if source == target:
            groups[target].edges.append(edge)
        else:
            between.append((source, target))
    return [groups[first] for first in in_flow_order(sorted(groups), between)]


def in_flow_order(items: Sequence[Item], pairs: Iterable[tuple[Item, Item]]) -> list[Item]:
    """Each item after its sources, and otherwise in the order given. The (source, target) pairs form no cycle."""
    position = {item: number for number, item in enumerate(items)}
    numbered = [(position[source], position[target]) for source, target in pairs]
    if all(source < target for source, target in numbered):
        return list(items)
    return [items[number] for number in nx.lexicographical_topological_sort(_graph(len(items), numbered))]


def _graph(size: int, pairs: Iterable[tuple[int, int]]) -> "nx.DiGraph[int]":
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(size))
    graph.add_edges_from(pairs)
    return graph


def relax(lags: dict[Item, int], edges: Sequence[tuple[Item, Item, int]]) -> list[int]:
    """Raise lags until lag[target] >= lag[source] - offset on every edge.

    An item that runs `lag` steps late then never reads a step that is not computed yet. That is impossible if
    some cycle's offsets sum to less than zero: then the numbers of its edges are returned, in order.
    """
    raised_by: dict[Item, int] = {}
    numbered, passes = list(enumerate(edges)), 0
    while True:
        if (passes := passes + 1) == 3:
            # Taken along the flow, a long chain settles in one pass, and not in one pass for each link.
            finished = nx.dfs_postorder_nodes(nx.DiGraph(edge[:2] for edge in edges))
            rank = {node: -number for number, node in enumerate(finished)}
            numbered.sort(key=lambda item: rank[item[1][0]])
        raised = []
        for number, (source, target, offset) in numbered:
            if lags[source] - offset > lags[target]:
                lags[target], raised_by[target] = lags[source] - offset, number
                raised.append(target)
        if not raised:
            return []
        if cycle := _cycle(raised, raised_by, edges):
            return cycle


def _cycle(starts: Iterable[Item], raised_by: dict[Item, int], edges: Sequence[tuple[Item, Item, int]]) -> list[int]:
    seen: set[Item] = set()
    for node in starts:
        path: dict[Item, int] = {}
        while node in raised_by and node not in seen:
            seen.add(node)
            path[node] = raised_by[node]
            node = edges[path[node]][0]
        if node in path:
            return list(path.values())[list(path).index(node) :][::-1]
    return []


def blocking_cycle(edges: Sequence[tuple[Item, Item, int]], direction: int) -> list[int]:
    """A cycle that stops a loop running in this direction, because its offsets sum to zero or the other way."""
    # Scaled like this, a cycle comes out negative exactly when its own sum is not positive.
    scaled = [(source, target, direction * offset * (len(edges) + 1) - 1) for source, target, offset in edges]
    return relax(dict.fromkeys((source for source, _, _ in edges), 0), scaled)
