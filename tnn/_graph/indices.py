"""Where an index comes from: the network's inputs, or layers that compute one."""

from tnn._config.connections import INPUT
from tnn._errors import ConfigError, quoted
from tnn._graph.wiring import Port, Wiring
from tnn._primitives.arithmetic import AsIndex
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Node
from tnn._primitives.time import Input
from tnn._primitives.types import Key


def origins(index: Node, dataflow: Dataflow) -> tuple[list[Key], list[int]]:
    """Within one layer: the inputs whose numbers an index can take, and the bounds of those that the layer computes."""
    keys, bounds, stack, seen = [], [], [index], set()
    while stack:
        if (node := stack.pop()) in seen or not node.type.is_index:
            continue
        seen.add(node)
        if isinstance(node.primitive, Input):
            keys.append(node.primitive.key)
        elif isinstance(node.primitive, AsIndex):
            bounds.append(node.primitive.below)
            stack += node.args
        else:
            stack += dataflow.gradient_sources(node)  # The numbers pass that way too, and not through a condition.
    return keys, bounds


def sources(wiring: Wiring, target: Port) -> list[Port]:
    """The ports whose indices reach an input port, straight or passed on by layers."""
    found: dict[Port, None] = {}
    stack = [target]
    while stack:
        connection = wiring.connections[stack.pop()]
        for port in filter(None, (connection.source, connection.fallback)):
            if port not in found and port.layer != INPUT:
                stack += [Port(port.layer, key) for key in wiring.layers[port.layer].passes_on[port.key]]
            found[port] = None
    return list(found)


def check_bounds(wiring: Wiring) -> None:
    """A fed index is checked as it is fed. One that is computed must fit whatever it turns out to be."""
    for target, limit in wiring.index_limits.items():
        for port in sources(wiring, target):
            if (bound := wiring.index_bounds.get(port, 0)) > limit:
                raise ConfigError(
                    f"{wiring.connections[target].written} brings an index from {wiring.layers[port.layer]}, which "
                    f"chooses among {bound:,} columns, but the port {quoted(target.key)} of "
                    f"{wiring.layers[target.layer]} takes only {limit:,}. Raise that size, or choose among fewer."
                )
