"""A table read into layers and wires, with its widths, its loops' directions and its look-ahead."""

import re
from typing import NamedTuple

import networkx as nx

from . import layers

INPUT, OUTPUT = "<input>", "<output>"


class Wire(NamedTuple):
    source: tuple
    offset: int = 0
    fallback: tuple | None = None


def _keyed(inputs):
    return dict(inputs) if isinstance(inputs, dict) else dict(enumerate(inputs, 1))


class Wiring:
    """`wires` maps each input port to what it reads. A port is (layer, position from 0), or (border, key).

    The ports on a nested graph's border are both read and readers: they appear in `wires`, and as sources.
    """

    def __init__(self, config):
        self.inputs = _keyed(config["inputs"])
        self.layers, self.wires, self.ties = {}, {}, {}
        self._read(config, "")
        self.outputs = [key for name, key in self.wires if name == OUTPUT]
        self.arity = {name: sum(reader == name for reader, _ in self.wires) for name in self.layers}

    def _read(self, table, prefix):
        for connection in table["connections"]:
            source, target, *rest = connection
            fallback = rest.pop()["fallback"] if rest and isinstance(rest[-1], dict) else None
            self.wires[self._port(table, prefix, target, reader=True)] = Wire(
                self._port(table, prefix, source), sum(rest), fallback and self._port(table, prefix, fallback)
            )
        for short, spec in table["layers"].items():
            name = prefix + short
            if spec["type"] == "Graph":
                self._read(spec, name + ".")
                continue
            self.layers[name] = spec
            self.ties |= {f"{name}.{own}": prefix + other for own, other in spec.get("params", {}).items()}
            for port, source in layers.IMPLICIT_LOOPS.get(spec["type"], {}).items():
                self.wires.setdefault((name, port), Wire((name, source), -1 if spec.get("reverse") else 1))

    @staticmethod
    def _port(table, prefix, text, reader=False):
        name, port, number = re.fullmatch(r"([^.\[]+)(?:\.(.+)|\[(\d+)\])?", text).groups()
        key = port or int(number or 1)
        if name in (INPUT, OUTPUT):
            return prefix + name, key
        kind = table["layers"][name]["type"]
        if kind == "Graph":
            return f"{prefix}{name}.{INPUT if reader else OUTPUT}", key
        ports = layers.input_ports(kind) if reader else layers.output_ports(kind)
        return prefix + name, ports.index(port) if port else key - 1

    def widths(self):
        """The width of every port that can be read."""
        known = {(INPUT, key): width for key, width in self.inputs.items()}
        for _ in range(len(self.wires) + 1):
            for port, wire in self.wires.items():
                if port[0] not in self.layers and wire.source in known:
                    known[port] = known[wire.source]
            for name, spec in self.layers.items():
                read = [known.get(self.wires[name, port].source) for port in range(self.arity[name])]
                known |= {(name, port): width for port, width in enumerate(layers.output_widths(spec, read) or [])}
        return known

    def _edges(self):
        def node(port):
            return port[0] if port[0] in self.layers else port

        for port, wire in self.wires.items():
            yield node(wire.source), node(port), wire.offset
            if wire.fallback:
                yield node(wire.fallback), node(port), 0

    def loops(self):
        """For each loop, its members and the signs of all its cycles' sums, found by listing the cycles."""
        graph = nx.MultiDiGraph()
        graph.add_weighted_edges_from(self._edges())
        for members in nx.strongly_connected_components(graph):
            signs = set()
            for cycle in nx.simple_cycles(nx.DiGraph(graph.subgraph(members))):
                hops = zip(cycle, cycle[1:] + cycle[:1], strict=True)
                choices = [[edge["weight"] for edge in graph[a][b].values()] for a, b in hops]
                signs |= {(total > 0) - (total < 0) for total in (sum(map(min, choices)), sum(map(max, choices)))}
            if signs:
                yield members, signs

    def is_legal(self):
        return all(
            signs in ({1}, {-1}) and not any(self.layers.get(name, {}).get("over") == "chunk" for name in members)
            for members, signs in self.loops()
        )

    def has_backward_loop(self):
        return any(signs == {-1} for _, signs in self.loops())

    def lookahead(self):
        if self.has_backward_loop():
            return 0
        edges, reach = list(self._edges()), {}
        for _ in edges:
            for source, target, offset in edges:
                reach[target] = max(reach.get(target, 0), reach.get(source, 0) - offset)
        return max(reach.values(), default=0)
