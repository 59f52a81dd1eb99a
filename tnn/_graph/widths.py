"""Finds every port's width, by running each layer's definition once."""

from collections import defaultdict, deque

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import ConfigError, quoted
from tnn._graph.wiring import INDEX, Connection, Layer, Port, Width, Wiring, columns
from tnn._primitives.value import Builder, Parameter
from tnn.layers._step import Declaration


def infer_widths(wiring: Wiring) -> None:
    widths = wiring.widths = {Port(INPUT, key): width for key, width in wiring.inputs.items()}
    readers: dict[Port, list[Layer]] = defaultdict(list)
    for edge in wiring.edges():
        if edge.target.layer != OUTPUT:
            readers[edge.source].append(wiring.layers[edge.target.layer])
    # In a loop a layer must promise its widths before all its inputs are known. Tracing later holds it to them.
    pending, waiting = dict(wiring.layers), deque(wiring.layers.values())
    while waiting:
        layer = waiting.popleft()
        if layer.name not in pending:
            continue
        known = [_arriving(wiring, connection) for connection in wiring.feeding(layer)]
        if None in known:
            found = _promise(layer, [width for width in known if width is not None])
        else:
            found = _trace(wiring, pending.pop(layer.name))
        for key, width in zip(layer.outputs, found, strict=False):
            port = Port(layer.name, key)
            if port not in widths:
                waiting.extend(readers[port])
            if widths.setdefault(port, width) != width and layer.name not in pending:
                raise ConfigError(
                    f"{layer} gives {_say(width)} at its port {quoted(key)}, but its loop needs {_say(widths[port])}. "
                    "Make the widths round the loop agree (a type whose outputs are not dim wide declares `widths`)."
                )
    if pending:
        looping = {name for members, _ in wiring.loops for name in members}
        stuck = [layer for layer in pending.values() if Port(layer.name, layer.outputs[0]) not in widths]
        layer = min(stuck, key=lambda layer: (layer.junction, layer.name not in looping, layer.type.same_width))
        raise ConfigError(f"a loop leaves the width of {layer} open. Give it the option dim, such as dim = 128.")
    for connection in wiring.connections.values():
        _check_connection(wiring, connection)


def _say(width: Width) -> str:
    return "an index" if width == INDEX else f"width {width}"


def _arriving(wiring: Wiring, connection: Connection) -> Width | None:
    fallback = wiring.widths.get(connection.fallback) if connection.fallback else None
    return wiring.widths.get(connection.source, fallback)


def _promise(layer: Layer, known: list[Width]) -> list[Width]:
    kind = layer.type
    if kind.widths:
        try:
            promised: list[Width] = list(kind.widths({**layer.options, "dim": layer.dim}))
        except Exception as error:
            if layer.dim is None:
                return []
            raise ConfigError(f"{layer}: its `widths` function raised {quoted(error)}. Mend it.") from error
        return promised if all(isinstance(width, int) for width in promised) else []
    width = layer.declared or layer.dim or (1 if kind.loss else known[0] if known and kind.same_width else None)
    return [width] * len(layer.outputs) if width else []


def _trace(wiring: Wiring, layer: Layer) -> list[Width]:
    feeding = wiring.feeding(layer)
    widths = [_arriving(wiring, connection) or 0 for connection in feeding]
    _check_inputs(layer, feeding, widths)

    def declare(declaration: Declaration) -> Parameter:
        if layer.declarations.setdefault(declaration.name, declaration).shape != declaration.shape:
            raise ConfigError(f"it uses the parameter {declaration.name} with two shapes. Give each its own name.")
        return Parameter(declaration.name, declaration.shape)

    builder = Builder()
    inputs = [builder.make("input", (), columns(width), key) for key, width in zip(layer.inputs, widths, strict=True)]
    outputs, step = layer.apply(builder, inputs, True, declare)
    for value in builder.values:
        if value.op in ("gather", "one_hot"):
            if value.args[0].op != "input" or value.args[0].attr not in layer.type.indices:
                raise ConfigError(f"{layer} looks up something that is not an index port. List the port in `indices`.")
            port = Port(layer.name, value.args[0].attr)
            limit = value.attr.shape[0] if value.op == "gather" else value.width
            wiring.index_limits[port] = min(limit, wiring.index_limits.get(port, limit))
    if layer.dim and not step._used_dim and outputs[0].width != layer.dim:
        sources = "".join(f" It is fed by {connection.written[:-1]}." for connection in feeding[:1])
        raise ConfigError(
            f"{layer} has dim = {layer.dim}, but its output has width {outputs[0].width}.{sources} "
            "Change or remove dim; an Affine layer changes a width."
        )
    return widths if layer.type.name == "Identity" else [output.width for output in outputs]


def _check_inputs(layer: Layer, feeding: list[Connection], widths: list[Width]) -> None:
    promised = dict(zip(layer.outputs, _promise(layer, []), strict=False))
    for key, connection, width in zip(layer.inputs, feeding, widths, strict=True):
        brings = f"{connection.written} brings {_say(width)} to {layer}"
        takes_index = key in layer.type.indices
        if layer.type.name != "Identity" and takes_index != (width == INDEX):
            if takes_index:
                raise ConfigError(f'{brings}, whose port {quoted(key)} takes an index. Wire an "index" input to it.')
            raise ConfigError(f"{brings}, whose port {quoted(key)} takes numbers. Put an Embedding layer between.")
        wanted, why = layer.declared, "its Graph declares"
        if layer.type.same_width and not layer.junction:
            wanted, why = widths[0], f"{feeding[0].written} brings"
        elif key in layer.type.loops:
            wanted, why = promised.get(layer.type.loops[key]), f"its port {quoted(key)} takes"
        if wanted not in (None, width):
            raise ConfigError(
                f"{brings}, but {why} {_say(wanted or 0)}. "
                "Make them agree: change a dim, or add an Affine layer (or a Repeat, to widen a width of 1)."
            )


def _check_connection(wiring: Wiring, connection: Connection) -> None:
    width = wiring.widths[connection.source]
    if connection.fallback and wiring.widths[connection.fallback] != width:
        raise ConfigError(
            f"{connection.written} reads {_say(width)}, but its fallback has "
            f"{_say(wiring.widths[connection.fallback])}. Make them agree."
        )
    if connection.target.layer == OUTPUT and width == INDEX:
        raise ConfigError(f"{connection.written} makes an index an output. Outputs are numbers: embed it first.")
