"""The one analysis of loops in time. It serves layers, the planner's tasks and the ONNX export's nodes alike.

An edge (source, target, offset) says that the target at step t reads the source at step t - offset.
It does without networkx, whose import takes a quarter of the time to a first training step.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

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
    pairs = [(position[source], position[target]) for source, target, _ in edges]
    readers, sources = _neighbours(pairs), _neighbours((target, source) for source, target in pairs)
    finished, seen = _postorder(range(len(items)), readers, set()), set[int]()
    groups: dict[int, Group[Item]] = {}  # By the position of the first member.
    first_of: dict[Item, int] = {}
    for last in (last for last in reversed(finished) if last not in seen):  # Kosaraju's algorithm.
        numbers = sorted(_postorder([last], sources, seen))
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
    """Each item after its sources, and otherwise in the order given. Those in or after a cycle are left out."""
    position = {item: number for number, item in enumerate(items)}
    numbered = [(position[source], position[target]) for source, target in pairs]
    if all(source < target for source, target in numbered):
        return list(items)
    readers, unmet, ordered = _neighbours(numbered), Counter(target for _, target in numbered), []
    ready = [number for number in range(len(items)) if not unmet[number]]
    while ready:
        ordered.append(items[number := heapq.heappop(ready)])
        for reader in readers[number]:
            unmet[reader] -= 1
            if not unmet[reader]:
                heapq.heappush(ready, reader)
    return ordered


def _neighbours(pairs: Iterable[tuple[Item, Item]]) -> Mapping[Item, list[Item]]:
    neighbours = defaultdict(list)
    for one, other in pairs:
        neighbours[one].append(other)
    return neighbours


def _postorder(starts: Iterable[Item], neighbours: Mapping[Item, list[Item]], seen: set[Item]) -> list[Item]:
    """Depth first: all that can be reached and is not `seen` yet, each after what it leads to."""
    finished, path, untried = [], list[Item](), [iter(starts)]
    while untried:
        for item in untried[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                untried.append(iter(neighbours[item]))
                break
        else:
            untried.pop()
            finished += [path.pop()] if path else []
    return finished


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
            starts = (item for edge in edges for item in edge[:2])
            finished = _postorder(starts, _neighbours(edge[:2] for edge in edges), set())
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
