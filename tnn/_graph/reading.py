"""Reads a table's layers and connections, looking up every name, and lays nested graphs flat."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from tnn._config.connections import INPUT, OUTPUT, End, check_name, parse_connection, show
from tnn._errors import ConfigError, quoted, suggest
from tnn._graph.layer_options import Inherited, option, read_layer, refuse_unknown
from tnn._graph.type_choice import PinnedTable
from tnn._graph.wiring import Connection, Layer, Port, Wiring
from tnn._primitives.types import INDEX, Key, Width
from tnn.layers._options import Size
from tnn.layers._registry import BUILT_IN

MOST_LAYERS = 20_000
DEEPEST_NESTING = 20

_PARTS = ["inputs", "layers", "connections"]
_INHERITED = ["init", "frozen", "lr_scale", "weight_decay"]


@dataclass
class _Side:
    """The input or the output ports of something that a connection can name."""

    ports: dict[Key, Port] = field(default_factory=dict)
    ordered: bool = True
    grows_as: str | None = None  # A layer that has whichever ports are wired.


_Sides = tuple[_Side, _Side]  # inputs, outputs


def read_table(table: dict[str, Any], pins: PinnedTable | None) -> Wiring:
    refuse_unknown(table, [*_PARTS, "train"], "the table")
    if table.get("train") not in (None, []) and not isinstance(table["train"], dict):
        raise ConfigError(f"train is {quoted(table['train'])}. It must be a table of settings, such as {{lr = 0.01}}.")
    wiring = Wiring()
    _Level(wiring, "", {}, pins).read(table)
    wired = Counter(target.layer for target in wiring.connections)
    for layer in wiring.layers.values():
        if layer.type.inputs is None:
            layer.inputs = tuple(range(1, max(wired[layer.name], 1) + 1))
        _complete_inputs(wiring, layer)
    return wiring


class _Level:
    """The top table, or one nested in it."""

    def __init__(self, wiring: Wiring, prefix: str, inherited: dict[str, Inherited], pins: PinnedTable | None) -> None:
        self.pins = pins
        self.wiring = wiring
        self.prefix = prefix
        self.inherited = inherited
        self.within = f" of {quoted(prefix[:-1])}" if prefix else ""
        self.names: dict[str, _Sides] = {}

    def read(self, table: dict[str, Any]) -> _Sides:
        """Returns the ports as the enclosing table sees them."""
        widths = self._read_inputs(table.get("inputs"))
        if self.prefix:
            junctions = {key: self._junction(Port(INPUT, key), width) for key, width in widths.items()}
            fed = {key: Port(name, "y") for key, name in junctions.items()}
        else:
            junctions, fed, self.wiring.inputs = {}, {key: Port(INPUT, key) for key in widths}, widths
        outputs = _Side(ordered=False, grows_as=OUTPUT)
        self.names = {INPUT: (_Side(), _Side(fed, ordered=False)), OUTPUT: (outputs, _Side())}
        layers = self._part(table, "layers", dict, 'names to layers, such as {cell = {type = "LSTM", dim = 128}}')
        for name in sorted(layers):
            self.names[name] = self._read_layer(name, layers[name])
        connections = self._part(table, "connections", list, 'connections, such as {{"<input>.x", "cell.x"}}')
        for number, entry in enumerate(connections, 1):
            self._connect(entry, f"connection {number}{self.within}, {show(entry)},")
        return (
            _Side({key: Port(name, "x") for key, name in junctions.items()}, ordered=False),
            _Side({key: Port(port.layer, "y") for key, port in outputs.ports.items()}, ordered=False),
        )

    def _part(self, table: dict[str, Any], key: str, kind: type, holding: str) -> Any:
        part = table.get(key)
        if part in ({}, []):  # Lua has one empty table for both.
            return kind()
        if not isinstance(part, kind):
            found = "missing" if part is None else quoted(part)
            raise ConfigError(f"{key}{self.within} is {found}. It must be a table of {holding}.")
        return part

    def _read_inputs(self, inputs: Any) -> dict[Key, Width]:
        if not isinstance(inputs, dict | list | None):
            raise ConfigError(f'inputs{self.within} is {quoted(inputs)}. Write, say, {{x = 40, tokens = "index"}}.')
        widths: dict[Key, Width] = {}
        for key, width in inputs.items() if isinstance(inputs, dict) else enumerate(inputs or [], 1):
            check_name(str(key), "input")
            owner = f'the input {quoted(key)}{self.within}, which is not "index",'
            widths[key] = INDEX if width == INDEX else option({"width": width or 0}, "width", Size, None, owner)
        return widths

    def _read_layer(self, name: str, entry: Any) -> _Sides:
        check_name(name, "layer")
        name = self.prefix + name
        if not isinstance(entry, dict):
            raise ConfigError(f'layer {quoted(name)} is {quoted(entry)}. Write a table, such as {{type = "Tanh"}}.')
        if entry.get("type") == "Graph":
            return self._read_nested(name, entry)
        layer = self._add(read_layer(name, entry, self.inherited, self.pins))
        return (
            _Side({key: Port(name, key) for key in layer.inputs}, grows_as=name if layer.type.inputs is None else None),
            _Side({key: Port(name, key) for key in layer.outputs}),
        )

    def _read_nested(self, name: str, entry: dict[str, Any]) -> _Sides:
        owner = f"layer {quoted(name)} (Graph)"
        refuse_unknown(entry, ["type", "dim", *_PARTS, *_INHERITED], owner)
        if name.count(".") >= DEEPEST_NESTING:
            raise ConfigError(f"{owner} is nested more than {DEEPEST_NESTING} deep. Lay some levels flat.")
        inherited = self.inherited | {key: Inherited(entry[key], name) for key in _INHERITED if key in entry}
        inputs, outputs = _Level(self.wiring, name + ".", inherited, self.pins).read(entry)
        for port in outputs.ports.values():
            self.wiring.layers[port.layer].dim = option(entry, "dim", Size, None, owner)
        return inputs, outputs

    def _add(self, layer: Layer) -> Layer:
        if len(self.wiring.layers) >= MOST_LAYERS:
            raise ConfigError(f"there are more than {MOST_LAYERS:,} layers. Describe a smaller network.")
        self.wiring.layers[layer.name] = layer
        return layer

    def _junction(self, port: Port, width: Width | None) -> str:
        name = f"{self.prefix}{port}"
        return self._add(Layer(name, BUILT_IN["Identity"], {}, ("x",), ("y",), junction=True, declared=width)).name

    def _connect(self, entry: Any, written: str) -> None:
        try:
            ends = parse_connection(entry)
            source, target = self._port(ends.source, is_output=True), self._port(ends.target, is_output=False)
            fallback = self._port(ends.fallback, is_output=True) if ends.fallback else None
        except ConfigError as error:
            raise ConfigError(f"{written} {error}") from None
        if earlier := self.wiring.connections.get(target):
            raise ConfigError(
                f"{written} gives {quoted(entry[1])} a second source, after {earlier.written[:-1]}. "
                "An input has one source: remove one, or join them with an Add or Concat layer."
            )
        self.wiring.connections[target] = Connection(source, target, ends.offset, fallback, written)

    def _port(self, end: End, is_output: bool) -> Port:
        if end.layer not in self.names:
            raise ConfigError(f"names the unknown layer {quoted(end.layer)}. {suggest(end.layer, self.names)}")
        side, key = self.names[end.layer][is_output], 1 if end.port is None else end.port
        if key not in side.ports and side.grows_as and (side.grows_as == OUTPUT or isinstance(key, int)):
            port = Port(side.grows_as, key)
            side.ports[key] = Port(self._junction(port, None), "x") if self.prefix and port.layer == OUTPUT else port
        if key in side.ports:
            return side.ports[key]
        named = [port for port in side.ports if isinstance(port, str)]
        if isinstance(key, int) and key <= len(named):
            if side.ordered or len(side.ports) == 1:
                return list(side.ports.values())[key - 1]
            raise ConfigError(
                f"names a port of {quoted(end.layer)} by position, but its ports have no order. "
                f"Wire it by name, such as {quoted(f'{end.layer}.{named[0]}')}."
            )
        if key in self.names[end.layer][not is_output].ports and isinstance(key, str):
            hint = "A connection goes from an output to an input: are its ends swapped?"
        elif side.grows_as:
            hint = f"Its inputs are numbered: {quoted(end.layer + '[1]')}, {quoted(end.layer + '[2]')} and so on."
        else:
            hint = suggest(key, side.ports)
        what = "output" if is_output else "input"
        raise ConfigError(f"names the {what} port {quoted(key)}, which {quoted(end.layer)} does not have. {hint}")


def _complete_inputs(wiring: Wiring, layer: Layer) -> None:
    """Loop a cell's unwired `*_prev` ports back; any other input must have been wired."""
    for key in layer.inputs:
        target = Port(layer.name, key)
        if target in wiring.connections:
            continue
        if key not in layer.type.loops:
            shown = quoted(layer.name.replace(f".{INPUT}", "") if layer.junction else str(target))
            raise ConfigError(f'the input {shown} has no source. Add a connection such as {{"some.port", {shown}}}.')
        source, offset = Port(layer.name, layer.type.loops[key]), -1 if layer.reverse else 1
        written = f"the cell's own loop, {show([str(source), str(target), offset])},"
        wiring.connections[target] = Connection(source, target, offset, None, written)


def remove_junctions(wiring: Wiring) -> bool:
    """Join the connections on either side of a nested Graph's port, where one will do. Say if there were any ports."""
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
