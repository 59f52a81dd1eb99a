"""The rule for loops, the order of layers and the default look-ahead."""

from collections import defaultdict

from tnn._config.connections import INPUT, OUTPUT, show
from tnn._errors import ConfigError, printable
from tnn._graph.cycles import blocking_cycle, find_groups, in_flow_order, relax
from tnn._graph.wiring import Edge, Wiring

_MOST_HOPS = 30  # In a message.


def check_loops(wiring: Wiring) -> None:
    edges = list(wiring.edges())
    undelayed = {(edge.source.layer, edge.target.layer): edge for edge in edges if edge.offset == 0}
    names = [INPUT, *wiring.layers, OUTPUT]
    rank = {name: number for number, name in enumerate(in_flow_order(sorted(names), undelayed))}
    if len(rank) < len(names):
        import networkx as nx

        cycle = nx.find_cycle(nx.DiGraph(list(undelayed)), names)
        raise _no_delay([undelayed[pair[0], pair[1]] for pair in cycle], wiring)
    wiring.layers = {name: wiring.layers[name] for name in rank if name in wiring.layers}

    groups = find_groups(list(rank), _between_layers(edges))
    group_of = {name: group for group in groups for name in group.members}
    arriving = defaultdict(list)
    for edge in sorted(edges, key=lambda edge: rank[edge.source.layer]):
        arriving[group_of[edge.target.layer]].append(edge)
    wiring.loops, ahead = [], dict.fromkeys(rank, 0)
    for group in groups:
        if inner := [edge for edge in arriving[group] if group_of[edge.source.layer] is group]:
            wiring.loops.append((group.members, _direction(inner, wiring)))
        relax(ahead, _between_layers(arriving[group]))
    wiring.lookahead = 0 if wiring.has_backward_loop else max(ahead.values())


def refuse_sums_over_time(wiring: Wiring) -> None:
    for layer in (wiring.layers[name] for members, _ in wiring.loops for name in members):
        if layer.pools_the_chunk:
            raise ConfigError(f'{layer} is in a loop, where later steps are not known yet. Remove over = "chunk".')


def _between_layers(edges: list[Edge]) -> list[tuple[str, str, int]]:
    return [(edge.source.layer, edge.target.layer, edge.offset) for edge in edges]


def _direction(edges: list[Edge], wiring: Wiring) -> int:
    blocking = []
    for direction in 1, -1:
        cycle = [edges[number] for number in blocking_cycle(_between_layers(edges), direction)]
        if not cycle:
            return direction
        blocking.append(cycle)
    for cycle in blocking:
        if sum(edge.offset for edge in cycle) == 0:
            raise _no_delay(cycle, wiring)
    raise ConfigError(
        f"two loops feed each other but run in opposite directions of time:\n{_trace(blocking[1])}\n"
        f"{_trace(blocking[0])}\nGive both one sign, or let only one of them feed the other."
    )


def hops(path: list[Edge]) -> str:
    """A line of a message."""
    shown = [f"{edge.source} -{f'({edge.offset:+})-' if edge.offset else ''}> {edge.target}" for edge in path]
    if len(shown) > _MOST_HOPS:
        shown[_MOST_HOPS // 2 : -_MOST_HOPS // 2] = [f"({len(shown) - _MOST_HOPS:,} more)"]
    return f"  {printable(' -> '.join(shown))}"


def _trace(cycle: list[Edge]) -> str:
    return f"{hops(cycle)}  (offsets sum to {sum(edge.offset for edge in cycle)})"


def _no_delay(cycle: list[Edge], wiring: Wiring) -> ConfigError:
    position = {target: number for number, target in enumerate(wiring.connections)}
    last = max(cycle, key=lambda edge: position[edge.target])
    likely = next((edge for edge in cycle if str(edge.target.key).endswith("_prev")), last)
    if likely.source != likely.connection.source:
        remedy = "A fallback is read at the reader's own step: take it from outside the loop."
    else:
        example = show([str(likely.source), str(likely.target), likely.offset + 1])
        remedy = f"Give one of these connections a delay, such as {example}."
    return ConfigError(f"{last.connection.written} closes a loop with no delay:\n{_trace(cycle)}\n{remedy}")
