"""The order in which to show layers."""

import networkx as nx

from tnn._graph.wiring import Wiring


def reading_order(wiring: Wiring) -> list[str]:
    """Each layer after all that feed it, at any offset, with the layers of a loop together."""
    rank = {name: number for number, name in enumerate(wiring.layers)}
    groups = nx.condensation(nx.DiGraph(wiring.graph().subgraph(rank)))
    members = {group: sorted(groups.nodes[group]["members"], key=rank.__getitem__) for group in groups}
    order = nx.lexicographical_topological_sort(groups, key=lambda group: rank[members[group][0]])
    return [name for group in order for name in members[group]]
