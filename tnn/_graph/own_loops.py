"""The rules of time again, for a network whose layers read other steps themselves.

Such a read may lie on one path through a layer and not on another, so this looks at the nodes.
"""

from tnn._errors import ConfigError
from tnn._graph.cycles import Group, blocking_cycle, find_groups, relax
from tnn._graph.lowering import lower
from tnn._graph.wiring import Wiring
from tnn._primitives.node import Builder, Node
from tnn._primitives.time import PortCopy


def check_own_reads(wiring: Wiring) -> None:
    """Add the layers' own loops to the wiring's, and what they read ahead to its look-ahead."""
    dataflow = lower(wiring, True, Builder(share=False))
    nodes = dataflow.builder.nodes
    edges = dataflow.edges(nodes)
    loops: dict[tuple[tuple[str, ...], int], None] = {}
    for group in find_groups(nodes, edges):
        if group.is_loop:
            owners = {node.owner for node in group.members}
            loops[tuple(name for name in wiring.layers if name in owners), _direction(group, wiring)] = None
    wiring.loops = [(list(members), direction) for members, direction in loops]
    ahead = dict.fromkeys(nodes, 0)
    if not wiring.has_backward_loop:
        relax(ahead, [(source, reader, offset * (source.type.rate or 1)) for source, reader, offset in edges])
    wiring.lookahead = max(ahead.values())


def _direction(loop: Group[Node], wiring: Wiring) -> int:
    cycles = []
    for direction in 1, -1:
        if not (numbers := blocking_cycle(loop.edges, direction)):
            return direction
        cycles.append([loop.edges[number] for number in numbers])
    own = {read.tap: read.shape for read in wiring.own_reads()}
    sides, culprit = [], loop.members[0].owner
    for cycle in cycles:
        taps = [(node.primitive.port, node) for node, _, k in cycle if k and isinstance(node.primitive, PortCopy)]
        culprit = next((node.owner for tap, node in taps if tap in own), culprit)
        listed = ", ".join(f"{tap} {own.get(tap, (node.width,))}" for tap, node in taps)
        sides.append(f"  {listed}  (offsets sum to {sum(offset for _, _, offset in cycle)})")
    layer, traces = wiring.layers[culprit], "\n".join(dict.fromkeys(sides))
    if any(sum(offset for _, _, offset in cycle) == 0 for cycle in cycles):
        problem, remedy = "a loop whose delays and reads ahead cancel out", "Lengthen one of the loop's delays."
    else:
        problem, remedy = "loops that run in opposite directions of time", "Change its `reverse`, or the offsets' sign."
    raise ConfigError(f"{layer} reads other steps within {problem}, through\n{traces}\n{remedy}{layer.where()}")
