"""Plain built-in cells as ONNX's own LSTM, GRU and RNN nodes, for which runtimes have fast kernels."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnn._graph.wiring import Layer, Port, Wiring
from tnn._primitives.arithmetic import compute
from tnn._primitives.node import Axis, NoDerivative
from tnn._primitives.types import Type
from tnn._primitives.value import Value, node_of, value_of
from tnn.interop._foreign import GATES, ONNX_ACTIVATIONS, ONNX_GATES, ONNX_PEEPHOLES, reorder_gates
from tnn.interop._onnx_writer.graph import END
from tnn.interop._onnx_writer.timeline import Timeline
from tnn.layers._step import Step

_ACTIVATION_OPTIONS = {
    "RNN": ["activation"],
    "GRU": ["recurrent_activation", "activation"],
    "LSTM": ["recurrent_activation", "activation", "activation"],
}


@dataclass(eq=False)
class Cell:
    layer: Layer
    backwards: bool
    carried: list[str]  # The ports that its loop reads: h, and then c for an LSTM.


class WholeCell(NoDerivative, listed=False):
    """Stands for a cell with its loop."""

    cell: Cell
    dim: int

    crosses = Axis.COLUMNS | Axis.TIME

    def columns(self, *args: Type) -> int:
        return self.dim

    def rate(self, *args: Type) -> int:
        return args[0].rate or 1


def with_whole_cells(wiring: Wiring) -> Wiring:
    """A copy in which each plain cell has no loop, and lowers to one `WholeCell`."""
    layers, connections = dict(wiring.layers), dict(wiring.connections)
    readers = Counter(edge.source for edge in wiring.edges())
    for (name, *others), direction in wiring.loops:
        layer = layers[name]
        if others or not _is_plain(wiring, layer, direction) or readers[Port(name, "c")] > 1:
            continue
        carried = [str(connections.pop(Port(name, port)).source) for port in layer.inputs[1:]]
        layers[name] = _stand_in(Cell(layer, direction < 0, carried))
    return replace(wiring, layers=layers, connections=connections)


def _is_plain(wiring: Wiring, layer: Layer, direction: int) -> bool:
    options = layer.options
    if not layer.is_a(*GATES) or options.get("projection") or options.get("layer_norm"):
        return False
    # These are the activations that ONNX requires of every runtime.
    if {options.get("activation"), options.get("recurrent_activation")} - {None, "tanh", "sigmoid", "relu"}:
        return False
    fed, *loops = wiring.feeding(layer)
    # Outside training, a GRU's h is its state.
    usual = {"h_prev": ("h", "state"), "c_prev": ("c",)}
    return fed.source.layer != layer.name and all(
        (loop.source.layer, loop.offset, loop.fallback) == (layer.name, direction, None)
        and loop.source.key in usual[str(loop.target.key)]
        for loop in loops
    )


def _stand_in(cell: Cell) -> Layer:
    def define(step: Step, x: Value, **_: Any) -> list[Value]:
        # An LSTM's second port is wrong here, but nothing reads it.
        return [value_of(compute(WholeCell(cell, step.dim), node_of(x)))] * len(cell.layer.outputs)

    return replace(cell.layer, type=replace(cell.layer.type, define=define), inputs=cell.layer.inputs[:1])


def write_cell(timeline: Timeline, whole: WholeCell, x: str) -> str:
    """Add the node, and return h for all steps."""
    graph, cell, dim = timeline.graph, whole.cell, whole.dim
    layer, kind = cell.layer, cell.layer.type.name
    params = {name: graph.constants.weights[parameter.name] for name, parameter in layer.parameters.items()}
    stored = {
        role: graph.constants.store(f"params.{layer.name}.{role}", array[None].astype(np.float32))
        for role, array in _in_onnx_layout(kind, params).items()
    }
    attributes: dict[str, Any] = {"hidden_size": dim, "direction": "reverse" if cell.backwards else "forward"}
    attributes["activations"] = [ONNX_ACTIVATIONS[layer.options[option]] for option in _ACTIVATION_OPTIONS[kind]]
    if kind == "GRU":
        attributes["linear_before_reset"] = int(layer.options["reset_after"])
    carries = timeline.streaming and not cell.backwards
    initial = [graph.slice(timeline.past(port, dim), -1, END) if carries else "" for port in cell.carried]
    inputs = [stored["W"], stored["R"], stored["B"], "", *initial, *([stored["P"]] if "P" in stored else [])]

    results = graph.op_with_results(1 + len(initial), kind, x, *inputs, name=layer.name, **attributes)
    h = graph.op("Squeeze", results[0], graph.ints([1]))
    if carries:
        timeline.carry(cell.carried[0], h)
    if carries and kind == "LSTM":
        if timeline.emit:  # The node shows c only after its last step, so a second one stops at the last emitted.
            results = graph.op_with_results(3, kind, timeline.emitted(x), *inputs, **attributes)
        timeline.next_states[cell.carried[1]] = results[2]
    return h


def _in_onnx_layout(kind: str, params: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def reordered(array: np.ndarray) -> np.ndarray:
        return reorder_gates(array, GATES[kind], ONNX_GATES[kind])

    zeros = np.zeros(len(params["weight_hh"]))
    biases = params.get("bias", params.get("bias_ih", zeros)), params.get("bias_hh", zeros)
    arrays = {"W": reordered(params["weight_ih"]), "R": reordered(params["weight_hh"])}
    arrays["B"] = np.concatenate([reordered(bias) for bias in biases])
    if ONNX_PEEPHOLES[0] in params:
        arrays["P"] = np.concatenate([params[name] for name in ONNX_PEEPHOLES])
    return arrays
