"""Writes a whole network's step in primitives."""

from functools import reduce

from tnn import ops
from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import ConfigError
from tnn._graph.wiring import INDEX, Connection, Layer, Port, Wiring, columns
from tnn._primitives.program import LABELLED, Program
from tnn._primitives.value import Builder, Parameter, Shift, Value
from tnn.layers._step import Declaration


def lower(wiring: Wiring, training: bool, builder: Builder | None = None) -> Program:
    """Outputs hold anything at padding steps: whoever hands them out puts the zeros there."""
    return _Lowering(wiring, training, builder or Builder()).run()


class _Lowering:
    def __init__(self, wiring: Wiring, training: bool, builder: Builder) -> None:
        self.wiring = wiring
        self.training = training
        self.builder = builder
        self.program = Program(builder)
        self.tapped = {edge.source for edge in wiring.edges() if edge.offset}
        self.junctions = wiring.junctions_before_losses()
        self.findings: dict[Port, Value] = {}

    def run(self) -> Program:
        self.builder.owner = INPUT
        for key, width in self.wiring.inputs.items():
            self._publish(Port(INPUT, key), self.builder.make("input", (), columns(width), key))
        self.labelled = self.builder.make("input", (), 1, LABELLED)
        self.program.taps[LABELLED] = self.builder.make("copy", (self.labelled,), 1, LABELLED)
        for layer in self.wiring.layers.values():
            self.builder.owner = layer.name
            self._lower_layer(layer)
        self.builder.owner = OUTPUT
        for key in self.wiring.outputs:
            self.program.outputs[key] = self._read(self.wiring.connections[Port(OUTPUT, key)])
        return self.program

    def _lower_layer(self, layer: Layer) -> None:
        def declare(declaration: Declaration) -> Parameter:
            if declaration.name not in layer.parameters:
                raise ConfigError(f"it uses the parameter {declaration.name} only outside training. Use it in both.")
            return layer.parameters[declaration.name]

        feeding = self.wiring.feeding(layer)
        inputs = [self._read(connection) for connection in feeding]
        outputs, step = layer.apply(self.builder, inputs, self.training, declare)
        self.program.updates += step._updates
        for key, value in zip(layer.outputs, outputs, strict=True):
            if value.width != columns(self.wiring.widths[Port(layer.name, key)]):
                raise ConfigError(f"{layer} has another width outside training. Give it one width.")
            if layer.type.loss:
                value = ops.where(self._counts(feeding, inputs[-1]), value, 0.0)
            self._publish(Port(layer.name, key), value)
        if layer.junction and (port := Port(layer.name, "y")) in self.junctions:
            finding = ops.concat(self._finds(feeding[0], False), self._finds(feeding[0], True))
            self.findings[port] = self.builder.make("copy", (finding,), 2, self.junctions[port])
            self.program.taps[self.junctions[port]] = self.findings[port]

    def _publish(self, port: Port, value: Value) -> None:
        """A named copy gives a port a store of its own, with its margins."""
        if port in self.tapped or not self.builder.share:
            value = self.builder.make("copy", (value,), value.width, str(port))
        if port in self.tapped:
            self.program.taps[str(port)] = value
        self.program.ports[str(port)] = value

    def _found(self, offset: int) -> Value:
        return self.builder.make("found", (), 1, offset)

    def _read(self, connection: Connection) -> Value:
        if not connection.offset:
            return self.program.ports[str(connection.source)]
        width = self.wiring.widths[connection.source]
        shifted = self.builder.make("shift", (), columns(width), Shift(str(connection.source), connection.offset))
        if connection.fallback:
            return ops.where(self._found(connection.offset), shifted, self.program.ports[str(connection.fallback)])
        return ops.where(self._found(connection.offset), shifted, -1.0) if width == INDEX else shifted

    def _counts(self, feeding: list[Connection], label: Value) -> Value:
        """1 where a loss counts: all its reads find something, and its label is one."""
        last = feeding[-1]
        uncertain = [c for c in feeding if c.offset or c.source in self.junctions]
        conditions = [self._finds(last, True), *(self._finds(c, False) for c in uncertain if c is not last)]
        if self.wiring.widths[last.source] == INDEX:
            conditions.append(label > -1)
        return reduce(Value.__mul__, conditions)

    def _finds(self, connection: Connection, labelled: bool) -> Value:
        """1 where a read finds something, from a labelled step if so asked. A junction passes on what it found."""

        def at(port: Port, offset: int) -> Value:
            if port in self.junctions:
                shift = Shift(self.junctions[port], offset)
                both = self.builder.make("shift", (), 2, shift) if offset else self.findings[port]
                return ops.split(both, 2)[labelled]
            if labelled:
                return self.builder.make("shift", (), 1, Shift(LABELLED, offset)) if offset else self.labelled
            return self._found(offset)

        first = at(connection.source, connection.offset)
        if connection.offset and connection.fallback:
            return ops.where(self._found(connection.offset), first, at(connection.fallback, 0))
        return first
