"""Writes a whole network's step in primitives."""

from functools import partial, reduce

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import ConfigError
from tnn._graph.wiring import Connection, Layer, Port, Wiring
from tnn._primitives.arithmetic import Constant, Greater, Multiply, Where, Widen, at_every_step, compute
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Builder, Node
from tnn._primitives.parameters import Parameter
from tnn._primitives.slicing import concat_of, slice_of
from tnn._primitives.time import LABELLED, Found, Input, PortCopy, Shift
from tnn._primitives.types import INDEX, columns, port_type
from tnn.layers._step import Declaration


def lower(wiring: Wiring, training: bool, builder: Builder | None = None) -> Dataflow:
    """Outputs hold anything at padding steps: whoever hands them out puts the zeros there."""
    return _Lowering(wiring, training, builder or Builder()).run()


class _Lowering:
    def __init__(self, wiring: Wiring, training: bool, builder: Builder) -> None:
        self.wiring = wiring
        self.training = training
        self.builder = builder
        self.dataflow = Dataflow(builder)
        self.tapped = {edge.source for edge in wiring.edges() if edge.offset}
        self.junctions = wiring.junctions_before_losses()

    def run(self) -> Dataflow:
        self.builder.owner = INPUT
        for key, width in self.wiring.inputs.items():
            self._publish(Port(INPUT, key), self.builder.make(Input(port_type(width), key)))
        self.labelled = self.builder.make(Input(port_type(1), LABELLED))
        self._tap(LABELLED, self.labelled)
        for layer in self.wiring.layers.values():
            self.builder.owner = layer.name
            self._lower_layer(layer)
        self.builder.owner = OUTPUT
        for key in self.wiring.outputs:
            self.dataflow.outputs[key] = at_every_step(self._read(self.wiring.connections[Port(OUTPUT, key)]))
        return self.dataflow

    def _lower_layer(self, layer: Layer) -> None:
        def declare(declaration: Declaration) -> Parameter:
            if declaration.name not in layer.parameters:
                raise ConfigError(f"it uses the parameter {declaration.name} only outside training. Use it in both.")
            return layer.parameters[declaration.name]

        feeding = self.wiring.feeding(layer)
        inputs = [self._read(connection) for connection in feeding]
        outputs, updates, _, own_reads = layer.apply(self.builder, inputs, self.training, declare)
        self.dataflow.taps.update(own_reads.taps.items())
        self.dataflow.updates += updates
        for key, node in zip(layer.outputs, outputs, strict=True):
            width = self.wiring.widths[Port(layer.name, key)]
            if node.width != columns(width) or (width == INDEX and not node.type.is_index):
                raise ConfigError(f"{layer} has another width outside training. Give it one width.")
            if layer.type.loss:
                node = compute(Where(), self._counts(feeding, inputs[-1]), node, 0.0)
            elif node.type.is_index and width != INDEX:
                node = compute(Widen(1), node)
            self._publish(Port(layer.name, key), node)
        if layer.junction and (port := Port(layer.name, "y")) in self.junctions:
            self._tap(self.junctions[port], concat_of([self._finds(feeding[0], False), self._finds(feeding[0], True)]))

    def _publish(self, port: Port, node: Node) -> None:
        if port in self.tapped:
            node = self._tap(str(port), node)
        elif not self.builder.share:
            node = compute(PortCopy(str(port)), node)
        self.dataflow.ports[str(port)] = node

    def _tap(self, name: str, node: Node) -> Node:
        """Let other steps read it, from a store with margins."""
        tapped = self.dataflow.taps[name] = compute(PortCopy(name), node)
        return tapped

    def _found(self, offset: int) -> Node:
        return self.builder.make(Found(offset))

    def _read(self, connection: Connection) -> Node:
        if not connection.offset:
            return self.dataflow.ports[str(connection.source)]
        width = self.wiring.widths[connection.source]
        shifted = self.builder.make(Shift(port_type(width), str(connection.source), connection.offset))
        if connection.fallback:
            otherwise = self.dataflow.ports[str(connection.fallback)]
        elif width == INDEX:
            otherwise = self.builder.make(Constant(-1.0, is_index=True))
        else:
            return shifted
        return compute(Where(), self._found(connection.offset), shifted, otherwise)

    def _counts(self, feeding: list[Connection], label: Node) -> Node:
        """1 where a loss counts: all its reads find something, and its label is one."""
        last = feeding[-1]
        uncertain = [c for c in feeding if c.offset or c.source in self.junctions]
        conditions = [self._finds(last, True), *(self._finds(c, False) for c in uncertain if c is not last)]
        if label.type.is_index:
            conditions.append(compute(Greater(), label, -1.0))
        return reduce(partial(self.builder.make, Multiply()), conditions)

    def _finds(self, connection: Connection, labelled: bool) -> Node:
        """1 where a read finds something, from a labelled step if so asked. A junction passes on what it found."""

        def at(port: Port, offset: int) -> Node:
            if tap := self.junctions.get(port):
                both = self.builder.make(Shift(port_type(2), tap, offset)) if offset else self.dataflow.taps[tap]
                return slice_of(both, int(labelled), 1)
            if labelled:
                return self.builder.make(Shift(port_type(1), LABELLED, offset)) if offset else self.labelled
            return self._found(offset)

        first = at(connection.source, connection.offset)
        if connection.offset and connection.fallback:
            return compute(Where(), self._found(connection.offset), first, at(connection.fallback, 0))
        return first
