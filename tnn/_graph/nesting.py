"""Joins the connections on either side of a nested Graph's port into one."""

from dataclasses import replace

from tnn._graph.wiring import Connection, Port, Wiring


def remove_junctions(wiring: Wiring) -> bool:
    """Remove the junctions that one connection can replace, and say whether there were any."""
    junctions = {Port(name, "y"): Port(name, "x") for name, layer in wiring.layers.items() if layer.junction}

    def shorten(connection: Connection) -> Connection:
        passed = set()  # Junctions alone can form a loop.
        while connection.source in junctions and connection.source not in passed:
            passed.add(connection.source)
            before = wiring.connections[junctions[connection.source]]
            # A detour through a step outside the sequence finds nothing, even if it would lead back in.
            if before.offset * connection.offset < 0:
                break
            if before.offset and connection.offset and (before.fallback or connection.fallback):
                break
            fallback = connection.fallback if connection.offset else before.fallback
            offset = before.offset + connection.offset
            connection = replace(connection, source=before.source, offset=offset, fallback=fallback)
        while connection.fallback in junctions and not wiring.connections[junctions[connection.fallback]].offset:
            connection = replace(connection, fallback=wiring.connections[junctions[connection.fallback]].source)
        return connection

    wiring.connections = {target: shorten(connection) for target, connection in wiring.connections.items()}
    for port in junctions.keys() - {edge.source for edge in wiring.edges()}:
        del wiring.layers[port.layer], wiring.connections[junctions[port]], wiring.widths[port]
    return bool(junctions)
