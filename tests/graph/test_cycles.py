"""The analysis of loops against networkx's."""

import random

import networkx as nx
import pytest

from tnn._graph.cycles import find_groups, in_flow_order


@pytest.mark.parametrize("seed", range(100))
def test_groups_and_their_order(seed):
    choices = random.Random(seed)
    items = list(range(choices.randint(1, 30)))
    pairs = [(choices.choice(items), choices.choice(items)) for _ in range(choices.randint(0, 2 * len(items)))]
    graph = nx.DiGraph(pairs)
    graph.add_nodes_from(items)
    loops = nx.condensation(graph)
    members = {number: sorted(own) for number, own in loops.nodes("members")}
    order = nx.lexicographical_topological_sort(loops, lambda number: members[number][0])
    assert [group.members for group in find_groups(items, [(*pair, 1) for pair in pairs])] == [
        members[n] for n in order
    ]
    assert (len(in_flow_order(items, pairs)) == len(items)) == nx.is_directed_acyclic_graph(graph)
