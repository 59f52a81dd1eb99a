"""Finds every port's width, by running each layer's definition on its own."""

from collections import defaultdict, deque
from collections.abc import Sequence
from numbers import Integral

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import ConfigError, quoted
from tnn._graph.indices import origins
from tnn._graph.wiring import Applied, Connection, Layer, Port, Wiring
from tnn._primitives.by_row import Context
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Axis, Builder, Node
from tnn._primitives.parameters import Lookup, Parameter
from tnn._primitives.time import Input
from tnn._primitives.types import INDEX, Key, Width, port_type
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
            promised = list(kind.widths({**layer.options, "dim": layer.dim}))
        except Exception as error:
            if layer.dim is None:
                return []
            raise ConfigError(f"{layer}: its `widths` function raised {quoted(error)}. Mend it.") from error
        valid = all(isinstance(width, Integral) or width == INDEX for width in promised)
        return [INDEX if width == INDEX else int(width) for width in promised] if valid else []
    width = layer.declared or layer.dim or (1 if kind.loss else known[0] if known and kind.same_width else None)
    return [width] * len(layer.outputs) if width else []


def _run(layer: Layer, widths: Sequence[Width]) -> tuple[list[Node], Applied]:
    """The definition on its own: its inputs, and what it makes of them."""

    def declare(declaration: Declaration) -> Parameter:
        if layer.declarations.setdefault(declaration.name, declaration).shape != declaration.shape:
            raise ConfigError(f"it uses the parameter {declaration.name} with two shapes. Give each its own name.")
        return Parameter(declaration.name, declaration.shape)

    builder = Builder()
    builder.owner = layer.name
    inputs = [builder.make(Input(port_type(width), key)) for key, width in zip(layer.inputs, widths, strict=True)]
    return inputs, layer.apply(builder, inputs, True, declare)


def _trace(wiring: Wiring, layer: Layer) -> list[Width]:
    feeding = wiring.feeding(layer)
    widths = [_arriving(wiring, connection) or 0 for connection in feeding]
    _check_inputs(layer, feeding, widths)
    inputs, (outputs, _, used_dim, own_reads) = _run(layer, widths)
    layer.own_reads = own_reads.reads
    if layer.reverse is not None and not (layer.type.loops or layer.own_reads):
        raise ConfigError(f'{layer} has the unknown option "reverse", since it reads no other step. Remove it.')
    builder = outputs[0].builder if outputs else Builder()
    dataflow = Dataflow(builder, taps=dict(own_reads.taps.items()))
    for node in dataflow.ancestors(outputs):
        layer.crosses |= node.primitive.crosses
        layer.pools_the_chunk |= (Axis.ROWS | Axis.TIME) in node.primitive.crosses
    for node in builder.nodes:
        if isinstance(node.primitive, Context):
            wiring.contexts.setdefault(node.primitive.key, node.width)  # The whole comes before its slices.
        elif isinstance(node.primitive, Lookup):
            _note_lookup(wiring, layer, node.primitive, *origins(node.args[0], dataflow))
    if layer.dim and not used_dim and outputs[0].width != layer.dim:
        sources = "".join(f" It is fed by {connection.written[:-1]}." for connection in feeding[:1])
        raise ConfigError(
            f"{layer} has dim = {layer.dim}, but its output has width {outputs[0].width}.{sources} "
            "Change or remove dim; an Affine layer changes a width."
        )
    # A port that is listed in `indices` comes out as its number. An index that is computed or only passed on stays one.
    unlisted = {node for key, node in zip(layer.inputs, inputs, strict=True) if key not in layer.type.indices}
    ports = dict(zip(layer.outputs, outputs, strict=True))
    for key, node in ports.items():
        keys, bounds = origins(node, dataflow)
        if (bounds and not layer.type.loss) or (node.type.is_index and node in unlisted):
            layer.passes_on[key], wiring.index_bounds[Port(layer.name, key)] = keys, max(bounds, default=0)
    return [INDEX if key in layer.passes_on else node.width for key, node in ports.items()]


def _note_lookup(wiring: Wiring, layer: Layer, lookup: Lookup, keys: list[Key], bounds: list[int]) -> None:
    try:
        lookup.require_within(max(bounds, default=0))
    except ConfigError as error:
        raise ConfigError(f"{layer}: {error}{layer.where()}") from None
    for port in (Port(layer.name, key) for key in keys):
        wiring.index_limits[port] = min(lookup.limit, wiring.index_limits.get(port, lookup.limit))


def _only_passes_on(layer: Layer, widths: Sequence[Width], position: int) -> bool:
    """Whether the definition returns this input, and applies no primitive to it."""
    try:
        inputs, applied = _run(layer, widths)
    except ConfigError:
        return False
    given = inputs[position]
    return given in applied.outputs and not any(given in node.args for node in given.builder.nodes)


def _check_inputs(layer: Layer, feeding: list[Connection], widths: list[Width]) -> None:
    promised = dict(zip(layer.outputs, _promise(layer, []), strict=False))
    for position, (key, connection, width) in enumerate(zip(layer.inputs, feeding, widths, strict=True)):
        brings = f"{connection.written} brings {_say(width)} to {layer}"
        if key in layer.type.indices:
            if width != INDEX:
                raise ConfigError(
                    f'{brings}, whose port {quoted(key)} takes an index. Wire an "index" input or an Argmax to it.'
                )
        elif width == INDEX and not _only_passes_on(layer, widths, position):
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
