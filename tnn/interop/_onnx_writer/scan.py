"""A loop among the primitives, as one Scan.

Each node gets a lag, so that iteration i computes its step i - lag and every read is of this iteration or an
earlier one, whatever the signs of the offsets. What a node computes outside the steps fed is never selected.
"""

from collections.abc import Collection, Mapping

from tnn._graph.cycles import Group, in_flow_order
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Node
from tnn._primitives.time import Shift
from tnn.interop._onnx_writer.forms import Scope
from tnn.interop._onnx_writer.graph import END, FLOAT, Graph
from tnn.interop._onnx_writer.timeline import Timeline


class Scan:
    def __init__(self, dataflow: Dataflow, loop: Group[Node], known: Mapping[Node, str], timeline: Timeline) -> None:
        """`known` holds all that the loop reads from outside."""
        self.dataflow = dataflow
        self.known = known
        self.timeline = timeline
        self.outer = timeline.graph
        self.body = Graph(self.outer.constants)
        self.direction, self.lags = loop.timing()
        self.extra_iterations = max(self.lags.values())

        at_once = []
        self.depths: dict[Node, int] = {}  # How many iterations back a node is read.
        for source, reader, _ in loop.edges:
            if age := self._age(source, reader):
                self.depths[source] = max(age, self.depths.get(source, 0))
            else:
                at_once.append((source, reader))
        self.order = in_flow_order(loop.members, at_once)
        self.histories = {
            node: self.body.add_input(self.body.fresh_name(), FLOAT, [depth, "batch", node.width])
            for node, depth in self.depths.items()
        }
        self.scanned: dict[tuple[str, int], str] = {}  # (outer tensor, lag) -> its step in the body
        self.current: dict[Node, str] = {}

    def write(self, wanted: Collection[Node]) -> dict[Node, str]:
        """Add the Scan to the main graph, and return the wanted members for all steps."""
        outer, body = self.outer, self.body
        column_shape = outer.slice(self.timeline.column_shape, 1, END)
        for node in self.order:
            self.current[node] = self._step(node, column_shape)
        initial = []
        for node, depth in self.depths.items():
            zeros = outer.op("Expand", outer.floats(0), outer.ints([depth, 1, node.width]))
            initial.append(outer.op("Expand", zeros, column_shape))
            history = body.op("Unsqueeze", self.current[node], body.ints([0]))
            if depth > 1:
                history = body.op("Concat", body.slice(self.histories[node], 1, END), history, axis=0)
            body.add_output(history, body.fresh_name(), FLOAT, [depth, "batch", node.width])
        results = [node for node in self.order if node in wanted]
        for node in results:
            body.add_output(self.current[node], body.fresh_name(), FLOAT, ["batch", node.width])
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
        for node, tensor in zip(results, stacked[len(initial) :], strict=True):
            before, after = self._margins(self.lags[node])
            tensors[node] = outer.slice(tensor, before, -after or END) if before or after else tensor
        return tensors

    def _age(self, source: Node, reader: Node) -> int:
        """How many iterations before the reader's its source was computed."""
        return self.direction * reader.primitive.offsets[0] + self.lags[reader] - self.lags[source]

    def _margins(self, lag: int) -> tuple[int, int]:
        """The idle iterations that lie before the first step and after the last."""
        rest = self.extra_iterations - lag
        return (lag, rest) if self.direction > 0 else (rest, lag)

    def _scan_over(self, tensor: str, width: int, reader: Node) -> str:
        key = tensor, self.lags[reader]
        if key not in self.scanned:
            self.scanned[key] = self.body.add_input(self.body.fresh_name(), FLOAT, ["batch", width])
        return self.scanned[key]

    def _read(self, source: Node, reader: Node) -> str:
        if source not in self.lags:
            return self._scan_over(self.known[source], source.width, reader) if source.type.rate else self.known[source]
        if age := self._age(source, reader):
            return self.body.op("Gather", self.histories[source], self.body.ints(self.depths[source] - age))
        return self.current[source]

    def _step(self, node: Node, column_shape: str) -> str:
        if isinstance(node.primitive, Shift):
            return self._shift(node, node.primitive)
        timeline = self.timeline
        scope = Scope(self.body, timeline, column_shape, lambda: self._scan_over(timeline.found(0), 1, node), True)
        return scope.write(node, *(self._read(arg, node) for arg in node.args))

    def _shift(self, node: Node, shift: Shift) -> str:
        timeline, carried = self.timeline, None
        if timeline.streaming and shift.offset > 0:
            zeros = self.outer.op("Expand", self.outer.floats([0] * node.width), timeline.column_shape)
            carried = self._scan_over(timeline.shift(str(shift.tap), zeros, node.width, shift.offset), node.width, node)
        inside = self._scan_over(timeline.found_in_feed(shift.offset), 1, node)
        return self.body.where(inside, self._read(self.dataflow.taps[shift.tap], node), carried)
