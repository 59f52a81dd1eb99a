"""Writes a whole network's step in primitives."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import ConfigError
from tnn._graph.wiring import Connection, Layer, Port, Wiring
from tnn._primitives.arithmetic import Constant, Greater, Maximum, Multiply, Where, Widen, at_every_step, compute
from tnn._primitives.checks import refuse_where
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Builder, Node
from tnn._primitives.parameters import Parameter
from tnn._primitives.rates import at_rate
from tnn._primitives.slicing import concat_of, slice_of
from tnn._primitives.time import COUNTED, LABELLED, Found, Input, PortCopy, Shift, labelled_tap
from tnn._primitives.types import INDEX, PER_SEQUENCE, columns, port_type
from tnn._primitives.value import value_of
from tnn.layers._step import Declaration

_NO_CTC_LABELS = (
    "a label is the blank, or comes after a -1, as it does behind a delay. "
    "Give CTC its labels from the sequence's first step on, and -1 after them."
)


def lower(wiring: Wiring, training: bool, builder: Builder | None = None, counted: bool = False) -> Dataflow:
    """Outputs hold anything at padding steps: whoever hands them out puts the zeros there.

    `counted` adds the output COUNTED.
    """
    lowering = _Lowering(wiring, training, builder or Builder())
    lowering.run()
    if counted:
        lowering.add_counted()
    return lowering.dataflow


class _Lowering:
    def __init__(self, wiring: Wiring, training: bool, builder: Builder) -> None:
        self.wiring = wiring
        self.training = training
        self.builder = builder
        self.dataflow = Dataflow(builder)
        self.tapped = {edge.source for edge in wiring.edges() if edge.offset}
        self.junctions = wiring.junctions_before_losses()
        self.counts: list[Node] = []  # For each loss, where it counts.

    def run(self) -> None:
        self.builder.owner = INPUT
        for key, width in self.wiring.inputs.items():
            self._publish(Port(INPUT, key), self.builder.make(Input(port_type(width), key)))
        self.labelled: dict[int, Node] = {}
        for rate in sorted({1, *self.wiring.rates.values()}):
            self.builder.rate = rate
            self.labelled[rate] = self.builder.make(Input(port_type(1), LABELLED))
            self._tap(labelled_tap(rate), self.labelled[rate])
        for layer in self.wiring.layers.values():
            self.builder.owner, self.builder.rate = layer.name, layer.rate
            self._lower_layer(layer)
        self.builder.owner = OUTPUT
        for key, rate in self.wiring.output_rates.items():
            self.builder.rate = rate
            self.dataflow.outputs[key] = at_every_step(self._read(self.wiring.connections[Port(OUTPUT, key)], [rate]))

    def add_counted(self) -> None:
        """Where any loss behind the output counts. If none has its rate, everywhere."""
        loss = self.dataflow.outputs["loss"]
        self.builder.owner, self.builder.rate = OUTPUT, loss.type.rate or 1
        behind = set(self.dataflow.ancestors([loss]))
        counts = [node for node in self.counts if node in behind and node.type.rate == loss.type.rate]
        self.dataflow.outputs[COUNTED] = reduce(partial(compute, Maximum()), counts or [self._found(0)])

    def _lower_layer(self, layer: Layer) -> None:
        def declare(declaration: Declaration) -> Parameter:
            if declaration.name not in layer.parameters:
                raise ConfigError(f"it uses the parameter {declaration.name} only outside training. Use it in both.")
            return layer.parameters[declaration.name]

        feeding = self.wiring.feeding(layer)
        inputs = [self._read(connection, self._rates_of_read(layer, connection)) for connection in feeding]
        outputs, updates, _, own_reads = layer.apply(self.builder, inputs, self.training, declare)
        self.dataflow.taps.update(own_reads.taps.items())
        self.dataflow.updates += updates
        for key, node in zip(layer.outputs, outputs, strict=True):
            width = self.wiring.widths[Port(layer.name, key)]
            if node.width != columns(width) or (width == INDEX and not node.type.is_index):
                raise ConfigError(f"{layer} has another width outside training. Give it one width.")
            if layer.type.loss:
                is_ctc = layer.is_a("CTC")
                self.counts.append(self.labelled[PER_SEQUENCE] if is_ctc else self._counts(feeding, inputs[-1]))
                node = compute(Where(), self.counts[-1], node, 0.0)
                if is_ctc and (feeding[-1].offset or feeding[-1].source.layer != INPUT):  # A feed is checked before.
                    refuse_where(value_of(node) < 0, _NO_CTC_LABELS, value_of(node))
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

    @contextmanager
    def _at_rate_of(self, port: Port) -> Iterator[None]:
        """Work at another rate has an owner of its own, since `dfs` takes that over the whole chunk."""
        builder = self.builder
        before = builder.owner, builder.rate
        if self.wiring.rate(port) != builder.rate:
            builder.owner, builder.rate = f"{builder.owner} from {port}", self.wiring.rate(port)
        yield
        builder.owner, builder.rate = before

    def _port(self, port: Port) -> Node:
        rate = self.builder.rate
        with self._at_rate_of(port):
            return at_rate(self.dataflow.ports[str(port)], rate)

    def _rates_of_read(self, layer: Layer, connection: Connection) -> list[int]:
        """Those that an input goes through. An Upsample's may be faster than it seems, if it depends on no input."""
        if layer.is_a("CTC") and connection.target.key == "labels":
            return []
        return [layer.rate * layer.options["every"], layer.rate] if layer.is_a("Upsample") else [layer.rate]

    def _read(self, connection: Connection, rates: list[int]) -> Node:
        if not (connection.offset or self.wiring.rates):
            return self.dataflow.ports[str(connection.source)]
        with self._at_rate_of(connection.source):
            node = self._shifted(connection) if connection.offset else self._port(connection.source)
            return reduce(at_rate, rates, node)

    def _shifted(self, connection: Connection) -> Node:
        width = self.wiring.widths[connection.source]
        shifted = self.builder.make(Shift(port_type(width), str(connection.source), connection.offset))
        if connection.fallback:
            otherwise = self._port(connection.fallback)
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
            rate = self.builder.rate
            if tap := self.junctions.get(port):
                both = self.builder.make(Shift(port_type(2), tap, offset)) if offset else self.dataflow.taps[tap]
                return at_rate(slice_of(both, int(labelled), 1), rate)
            if labelled and offset:
                return self.builder.make(Shift(port_type(1), labelled_tap(rate), offset))
            return self.labelled[rate] if labelled else self._found(offset)

        if not connection.offset:
            return at(connection.source, 0)
        rate = self.builder.rate
        with self._at_rate_of(connection.source):
            found = at(connection.source, connection.offset)
            if connection.fallback:
                found = compute(Where(), self._found(connection.offset), found, at(connection.fallback, 0))
            return at_rate(found, rate)
