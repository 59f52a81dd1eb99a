"""A loop among the primitives, as one Scan.

Each value gets a lag, so that iteration i computes its step i - lag and every read is of this iteration or an
earlier one, whatever the signs of the offsets. What a value computes outside the steps fed is never selected.
"""

from collections.abc import Collection, Mapping, Sequence

import networkx as nx

from tnn._graph.lags import blocking_cycle, relax
from tnn._primitives.program import Program
from tnn._primitives.value import Value
from tnn.interop._onnx_writer import rules
from tnn.interop._onnx_writer.graph import END, FLOAT, Graph
from tnn.interop._onnx_writer.rules import Scope, Tensor
from tnn.interop._onnx_writer.timeline import Timeline


class Scan:
    def __init__(
        self, program: Program, members: Sequence[Value], known: Mapping[Value, Tensor], timeline: Timeline
    ) -> None:
        """`known` holds all that the loop reads from outside."""
        self.program = program
        self.known = known
        self.timeline = timeline
        self.outer = timeline.graph
        self.body = Graph(self.outer.constants)
        self.lags = dict.fromkeys(members, 0)
        edges = [(source, x, _offset(x)) for x in members for source in program.sources(x) if source in self.lags]
        self.direction = -1 if blocking_cycle(edges, 1) else 1
        relax(self.lags, [(source, x, self.direction * offset) for source, x, offset in edges])
        self.extra_iterations = max(self.lags.values())

        at_once: nx.DiGraph[Value] = nx.DiGraph()
        at_once.add_nodes_from(members)
        self.depths: dict[Value, int] = {}  # How many iterations back a value is read.
        for source, reader, _ in edges:
            if age := self._age(source, reader):
                self.depths[source] = max(age, self.depths.get(source, 0))
            else:
                at_once.add_edge(source, reader)
        self.order = list(nx.topological_sort(at_once))
        self.histories = {
            value: self.body.add_input(self.body.fresh_name(), FLOAT, [depth, "batch", value.width])
            for value, depth in self.depths.items()
        }
        self.scanned: dict[tuple[str, int], str] = {}  # (outer tensor, lag) -> its step in the body
        self.current: dict[Value, str] = {}

    def write(self, wanted: Collection[Value]) -> dict[Value, Tensor]:
        """Add the Scan to the main graph, and return the wanted members for all steps."""
        outer, body = self.outer, self.body
        column_shape = outer.slice(self.timeline.column_shape, 1, END)
        for value in self.order:
            self.current[value] = self._shift(value) if value.op == "shift" else self._step(value, column_shape)
        initial = []
        for value, depth in self.depths.items():
            zeros = outer.op("Expand", outer.floats(0), outer.ints([depth, 1, value.width]))
            initial.append(outer.op("Expand", zeros, column_shape))
            history = body.op("Unsqueeze", self.current[value], body.ints([0]))
            if depth > 1:
                history = body.op("Concat", body.slice(self.histories[value], 1, END), history, axis=0)
            body.add_output(history, body.fresh_name(), FLOAT, [depth, "batch", value.width])
        results = [value for value in self.order if value in wanted]
        for value in results:
            body.add_output(self.current[value], body.fresh_name(), FLOAT, ["batch", value.width])
        backwards = int(self.direction < 0)
        stacked = outer.op_with_results(
            len(initial) + len(results),
            "Scan",
            *initial,
            *(outer.pad_steps(tensor, *self._margins(lag)) for tensor, lag in self.scanned),
            body=body.finish_body(),
            num_scan_inputs=len(self.scanned),
            scan_input_directions=[backwards] * len(self.scanned),
            scan_output_directions=[backwards] * len(results),
        )
        tensors = {}
        for value, tensor in zip(results, stacked[len(initial) :], strict=True):
            before, after = self._margins(self.lags[value])
            tensors[value] = Tensor(outer.slice(tensor, before, -after or END) if before or after else tensor)
        return tensors

    def _age(self, source: Value, reader: Value) -> int:
        """How many iterations before the reader's its source was computed."""
        return self.direction * _offset(reader) + self.lags[reader] - self.lags[source]

    def _margins(self, lag: int) -> tuple[int, int]:
        """The idle iterations that lie before the first step and after the last."""
        rest = self.extra_iterations - lag
        return (lag, rest) if self.direction > 0 else (rest, lag)

    def _scan_over(self, tensor: str, width: int, reader: Value) -> str:
        key = tensor, self.lags[reader]
        if key not in self.scanned:
            self.scanned[key] = self.body.add_input(self.body.fresh_name(), FLOAT, ["batch", width])
        return self.scanned[key]

    def _read(self, source: Value, reader: Value) -> Tensor:
        if source not in self.lags:
            tensor = self.known[source]
            return Tensor(self._scan_over(tensor.name, source.width, reader)) if tensor.varies else tensor
        if age := self._age(source, reader):
            return Tensor(self.body.op("Gather", self.histories[source], self.body.ints(self.depths[source] - age)))
        return Tensor(self.current[source])

    def _step(self, value: Value, column_shape: str) -> str:
        scope = Scope(self.body, column_shape, lambda: self._scan_over(self.timeline.found(0), 1, value))
        return rules.write(scope, value, [self._read(arg, value) for arg in value.args]).name

    def _shift(self, value: Value) -> str:
        timeline, port, offset = self.timeline, value.attr.tap, value.attr.offset
        carried = None
        if timeline.streaming and offset > 0:
            zeros = self.outer.op("Expand", self.outer.floats([0] * value.width), timeline.column_shape)
            carried = self._scan_over(timeline.shift(port, zeros, value.width, offset), value.width, value)
        inside = self._scan_over(timeline.found_in_feed(offset), 1, value)
        return self.body.where(inside, self._read(self.program.taps[port], value).name, carried)


def _offset(value: Value) -> int:
    return value.attr.offset if value.op == "shift" else 0
