"""The order in which to show layers."""

from tnn._graph.cycles import find_groups
from tnn._graph.wiring import Wiring


def reading_order(wiring: Wiring) -> list[str]:
    """Each layer after all that feed it, at any offset, with the layers of a loop together."""
    edges = [(edge.source.layer, edge.target.layer, edge.offset) for edge in wiring.edges()]
    inner = [edge for edge in edges if edge[0] in wiring.layers and edge[1] in wiring.layers]
    return [name for group in find_groups(list(wiring.layers), inner) for name in group.members]
