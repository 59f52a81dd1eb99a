"""Bellman-Ford over time offsets, for layers and for primitives alike."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import networkx as nx

Node = TypeVar("Node", bound=Hashable)


def relax(lags: dict[Node, int], edges: Sequence[tuple[Node, Node, int]]) -> list[int]:
    """Raise lags until lag[target] >= lag[source] - offset on every edge.

    A node that runs `lag` steps late then never reads a step that is not computed yet. That is impossible if
    some cycle's offsets sum to less than zero: then the numbers of its edges are returned, in order.
    """
    raised_by: dict[Node, int] = {}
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


def _cycle(starts: Iterable[Node], raised_by: dict[Node, int], edges: Sequence[tuple[Node, Node, int]]) -> list[int]:
    seen: set[Node] = set()
    for node in starts:
        path: dict[Node, int] = {}
        while node in raised_by and node not in seen:
            seen.add(node)
            path[node] = raised_by[node]
            node = edges[path[node]][0]
        if node in path:
            return list(path.values())[list(path).index(node) :][::-1]
    return []


def blocking_cycle(edges: Sequence[tuple[Node, Node, int]], direction: int) -> list[int]:
    """A cycle that stops a loop running in this direction, because its offsets sum to zero or the other way."""
    # Scaled like this, a cycle comes out negative exactly when its own sum is not positive.
    scaled = [(source, target, direction * offset * (len(edges) + 1) - 1) for source, target, offset in edges]
    return relax(dict.fromkeys((source for source, _, _ in edges), 0), scaled)
