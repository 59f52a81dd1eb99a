"""The layers and connections of a network, with nested graphs laid flat."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import ConfigError, printable, quoted
from tnn._graph.initializers import Initializer
from tnn._primitives.checks import refuse_where
from tnn._primitives.node import Axis, Builder, Node
from tnn._primitives.parameters import Parameter
from tnn._primitives.types import INDEX, PER_SEQUENCE, Key, Width, columns
from tnn._primitives.value import FLOAT, WHOLE, Value, is_large, node_of, value_of
from tnn.layers._own_reads import OwnRead, OwnReads
from tnn.layers._registry import LayerType
from tnn.layers._step import Declaration, Step

if TYPE_CHECKING:
    import networkx as nx

_ROUNDED_AT_A_PORT = (
    'a whole number goes to a port, whose float32 cannot hold it. Return it in parts, or round it: astype("float32").'
)


class Port(NamedTuple):
    layer: str
    key: Key

    def __str__(self) -> str:
        return f"{self.layer}[{self.key}]" if isinstance(self.key, int) else f"{self.layer}.{self.key}"


@dataclass(frozen=True)
class Connection:
    source: Port
    target: Port
    offset: int
    fallback: Port | None
    written: str  # Where and how the user wrote it, for messages.


class Edge(NamedTuple):
    """One of a connection's reads: of its source, or of its fallback at offset 0."""

    source: Port
    target: Port
    offset: int
    connection: Connection

    @property
    def is_fallback(self) -> bool:
        return (self.source, self.offset) != (self.connection.source, self.connection.offset)


@dataclass
class Layer:
    name: str
    type: LayerType
    options: dict[str, Any]
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    dim: int | None = None
    reverse: bool | None = None  # None if the option is not given.
    ties: dict[str, str] = field(default_factory=dict)
    init: Any = None
    frozen: bool | dict[str, bool] = False  # For all its parameters, or by name.
    lr_scale: float | dict[str, float] = 1.0
    weight_decay: bool | dict[str, bool] | None = None  # None leaves it to the definition.
    given_by: dict[str, str] = field(default_factory=dict)  # For those of the four that it inherits, the Graph.
    # An Identity that stands for a port of a nested Graph, and the width that the Graph declares for it.
    junction: bool = False
    declared: Width | None = None
    rate: int = 1  # That its definition runs at, and so reads its inputs at.
    crosses: Axis = Axis.NONE  # What the primitives behind its outputs cross, in training.
    pools_the_chunk: bool = False  # One of them sums over steps.
    passes_on: dict[Key, list[Key]] = field(default_factory=dict)  # For each index output, the inputs that it can be.
    own_reads: list[OwnRead] | None = None  # Its state, delays and windows, once it has been traced.
    declarations: dict[str, Declaration] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"the port {quoted(self.name)}" if self.junction else f"layer {quoted(self.name)} ({self.type.name})"

    def is_a(self, *types: str) -> bool:
        """One of these built-in types."""
        return self.type.name in types and self.type.built_in

    def apply(
        self, builder: Builder, inputs: Sequence[Node], training: bool, declare: Callable[[Declaration], Parameter]
    ) -> "Applied":
        """Run the layer's definition."""
        own_reads = OwnReads(builder, bool(self.reverse), self.own_reads)
        step = Step(builder, self.dim, training, declare, own_reads)
        try:
            result = self.type.define(step, *map(value_of, inputs), **self.options)
            returned = result if isinstance(result, list | tuple) else [result]
            outputs = [node_of(value) for value in returned if isinstance(value, Value)]
            for value in (value for value in returned if isinstance(value, Value) and is_large(value)):
                refuse_where(value.astype(FLOAT).astype(WHOLE) != value, _ROUNDED_AT_A_PORT, value)
            own_reads.finish()
        except ConfigError as error:
            raise ConfigError(f"{self}: {error}{self.where(error)}") from error.__cause__
        except Exception as error:
            problem = f"its definition raised {quoted(error)}. Mend the definition."
            raise ConfigError(f"{self}: {problem}{self.where(error)}") from error
        if not len(returned) == len(outputs) == len(self.outputs) or any(x.builder is not builder for x in outputs):
            ports = ", ".join(map(quoted, self.outputs))
            raise ConfigError(f"{self}: its definition must return one value of this step for each output: {ports}.")
        return Applied(outputs, step._updates, step._used_dim, own_reads)

    def where(self, error: Exception | None = None) -> str:
        """A sentence on the line of a user's definition that raised this, or else on its first line."""
        code = getattr(inspect.unwrap(self.type.define), "__code__", None)
        if self.type.built_in or code is None:
            return ""
        frames = traceback.walk_tb(error.__traceback__) if error else ()
        lines = [line for frame, line in frames if frame.f_code.co_filename == code.co_filename]
        return f" See {printable(code.co_filename)}, line {lines[-1] if lines else code.co_firstlineno}."


class Applied(NamedTuple):
    outputs: list[Node]
    updates: list[Node]  # Of running statistics.
    used_dim: bool
    own_reads: OwnReads


@dataclass(frozen=True)
class Owned:
    """A parameter, with what its own layer says of it."""

    parameter: Parameter
    declaration: Declaration
    initializer: Initializer
    lr_scale: float
    weight_decay: bool


class Margin(NamedTuple):
    """The last steps of a tap, which the next chunk starts from."""

    steps: int
    width: int
    rate: int


@dataclass
class Wiring:
    inputs: dict[Key, Width] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)  # After `check_loops`, offset-0 sources come first.
    connections: dict[Port, Connection] = field(default_factory=dict)  # By target.
    widths: dict[Port, Width] = field(default_factory=dict)  # Of output ports.
    index_limits: dict[Port, int] = field(default_factory=dict)  # Of input ports that take an index.
    index_bounds: dict[Port, int] = field(default_factory=dict)  # Of what an output port's own layer computes.
    parameters: dict[str, Owned] = field(default_factory=dict)
    loops: list[tuple[list[str], int]] = field(default_factory=list)  # Layers, and 1 for forward or -1 for backward.
    lookahead: int = 0
    contexts: dict[str, int] = field(default_factory=dict)  # The widths of what each row is given once.
    rates: dict[str, int] = field(default_factory=dict)  # Of each layer's outputs. Empty if all are 1.
    slow_outputs: dict[Key, int] = field(default_factory=dict)  # Their rates, which a fallback can decide.

    def rate(self, port: Port) -> int:
        return self.rates.get(port.layer, 1)

    @property
    def period(self) -> int:
        return math.lcm(*{rate for rate in self.rates.values() if rate != PER_SEQUENCE})

    @property
    def output_rates(self) -> dict[Key, int]:
        return {key: self.slow_outputs.get(key, 1) for key in self.outputs}

    @property
    def outputs(self) -> dict[Key, int]:
        wired = [connection for target, connection in self.connections.items() if target.layer == OUTPUT]
        return {connection.target.key: columns(self.widths[connection.source]) for connection in wired}

    @property
    def index_outputs(self) -> list[Key]:
        return [key for key in self.outputs if self.width_of_output(key) == INDEX]

    @property
    def losses(self) -> list[Key]:
        """The outputs that come straight from a loss."""
        sources = {key: self.layers.get(self.connections[Port(OUTPUT, key)].source.layer) for key in self.outputs}
        return [key for key, layer in sources.items() if layer and layer.type.loss]

    @property
    def has_backward_loop(self) -> bool:
        return any(direction < 0 for _, direction in self.loops)

    @property
    def parameter_count(self) -> int:
        """How many numbers `net.params` holds."""
        return sum(own.parameter.size for own in self.parameters.values() if own.declaration.role != "statistic")

    @property
    def built_in_types(self) -> list[str]:
        """The names of those that the table uses."""
        return sorted({layer.type.name for layer in self.layers.values() if layer.type.built_in and not layer.junction})

    def width_of_output(self, key: Key) -> Width:
        return self.widths[self.connections[Port(OUTPUT, key)].source]

    def feeding(self, layer: Layer) -> list[Connection]:
        return [self.connections[Port(layer.name, key)] for key in layer.inputs]

    def edges(self) -> Iterator[Edge]:
        for connection in self.connections.values():
            yield Edge(connection.source, connection.target, connection.offset, connection)
            if connection.fallback:
                yield Edge(connection.fallback, connection.target, 0, connection)

    def longest_delays(self) -> dict[Port, Connection]:
        """For each port that is read at a later step, the connection that sets its left margin."""
        delays = sorted((c for c in self.connections.values() if c.offset > 0), key=lambda c: c.offset)
        return {connection.source: connection for connection in delays}

    def own_reads(self) -> list[OwnRead]:
        return [read for layer in self.layers.values() for read in layer.own_reads or ()]

    def carried(self) -> dict[str, Margin]:
        """For each port and each layer's own tap that is read at a later step."""
        delays = self.longest_delays().items()
        margins = {str(port): Margin(c.offset, columns(self.widths[port]), self.rate(port)) for port, c in delays}
        for layer in self.layers.values():
            for read in sorted(layer.own_reads or (), key=lambda read: read.offsets[-1]):
                if read.offsets[-1] > 0:
                    margins[read.tap] = Margin(read.offsets[-1], math.prod(read.shape), layer.rate)
        return dict(sorted(margins.items()))

    def junctions_before_losses(self) -> dict[Port, str]:
        """The junctions that losses read through, each with the name of the tap that tells what it found."""
        found: dict[Port, str] = {}
        stack = [layer for layer in self.layers.values() if layer.type.loss]
        while stack:
            for connection in self.feeding(stack.pop()):
                for port in filter(None, (connection.source, connection.fallback)):
                    if port not in found and port.layer in self.layers and self.layers[port.layer].junction:
                        found[port] = f"<found> {port}"
                        stack.append(self.layers[port.layer])
        return found

    def graph(self) -> "nx.MultiDiGraph[str]":
        import networkx as nx

        graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        graph.add_node(INPUT, type=INPUT, widths=dict(self.inputs))
        for name, layer in self.layers.items():
            widths = {key: self.widths[Port(name, key)] for key in layer.outputs}
            graph.add_node(name, type=layer.type.name, widths=widths)
        graph.add_node(OUTPUT, type=OUTPUT, widths=self.outputs)
        for edge in self.edges():
            ports = {"source_port": edge.source.key, "target_port": edge.target.key}
            data = {**ports, "offset": edge.offset, "fallback": edge.is_fallback}
            graph.add_edges_from([(edge.source.layer, edge.target.layer, data)])
        return graph
