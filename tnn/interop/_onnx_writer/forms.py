"""The ONNX form of each primitive.

The same forms serve the whole sequence, (steps, batch, width), and a loop's body, (batch, width). The tensor of a node
that is the same for all steps and rows has only the last axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._primitives import arithmetic, functions, parameters, reductions, slicing, time
from tnn._primitives.node import Node, require_forms
from tnn.interop._onnx_writer.cells import WholeCell, write_cell
from tnn.interop._onnx_writer.graph import FLOAT, INT64, Graph
from tnn.interop._onnx_writer.timeline import Timeline


@dataclass
class Scope:
    """Where a node is written."""

    graph: Graph
    timeline: Timeline
    column_shape: str  # (steps, batch, 1), or (batch, 1) in a loop
    has_input: Callable[[], str]

    def write(self, node: Node, *sources: str) -> str:
        """Add what computes the node from its sources' tensors."""
        form = FORMS[type(node.primitive)]
        return self.graph.op(form, *sources) if isinstance(form, str) else form(self, node, node.primitive, *sources)

    def full(self, node: Node, tensor: str) -> str:
        """The node's tensor with all its axes."""
        return tensor if node.type.rate else self.graph.op("Expand", tensor, self.column_shape)


def _comparison(op_type: str) -> Callable[..., str]:
    return lambda scope, node, primitive, *args: scope.graph.op("Cast", scope.graph.op(op_type, *args), to=FLOAT)


def _same(scope: Scope, node: Node, primitive: Any, x: str) -> str:
    return x


def _only_in_training(scope: Scope, node: Node, *_: Any) -> NoReturn:
    raise TNNError(
        f"The layer {quoted(node.owner)} uses the primitive {quoted(node.primitive.name)} outside training, and that "
        "has no ONNX form. Export outputs that do not depend on this layer."
    )


def _step_sum(scope: Scope, node: Node, primitive: Any, x: str) -> str:
    graph = scope.graph
    total = graph.op("ReduceSum", graph.where(scope.has_input(), x), graph.ints([-2]))
    return graph.op("Expand", total, scope.column_shape)


def _slice(scope: Scope, node: Node, primitive: slicing.Slice, x: str) -> str:
    return scope.graph.slice(x, primitive.start, primitive.start + node.width, axis=-1)


def _concat(scope: Scope, node: Node, primitive: Any, *parts: str) -> str:
    return scope.graph.op("Concat", *(map(scope.full, node.args, parts) if node.type.rate else parts), axis=-1)


def _regroup(scope: Scope, node: Node, primitive: slicing.Regroup, x: str) -> str:
    graph = scope.graph
    groups = graph.op("Gather", x, graph.ints(primitive.table), axis=-1)
    return graph.op("ReduceSum", groups, graph.ints([-1]), keepdims=0)


def _rows(graph: Graph, parameter: parameters.Parameter, start: int, rows: int) -> str:
    """A tied parameter is stored once. Runtimes fold its slices and transposes as they load the model."""
    whole = graph.constants.parameter(parameter.name)
    return whole if rows == parameter.shape[0] else graph.slice(whole, start, start + rows)


def _vector(scope: Scope, node: Node, primitive: parameters.Vector) -> str:
    return _rows(scope.graph, primitive.parameter, primitive.start, node.width)


def _mat_mul(scope: Scope, node: Node, primitive: parameters.MatMul, x: str) -> str:
    graph, (band,) = scope.graph, primitive.matrix.bands  # Only the fused schedule stacks bands.
    rows = _rows(graph, band.parameter, band.first_row, band.rows)
    return graph.op("MatMul", x, rows if primitive.matrix.transposed else graph.op("Transpose", rows, perm=[1, 0]))


def _gather(scope: Scope, node: Node, primitive: parameters.Gather, index: str) -> str:
    graph = scope.graph
    ids = graph.op("Cast", graph.op("Relu", graph.op("Squeeze", index, graph.ints([-1]))), to=INT64)
    rows = graph.op("Gather", graph.constants.parameter(primitive.parameter.name), ids)
    return graph.op("Where", graph.op("Less", index, graph.floats(0)), graph.floats(0), rows)


def _one_hot(scope: Scope, node: Node, primitive: Any, index: str) -> str:
    return _comparison("Equal")(scope, node, primitive, index, scope.graph.floats(np.arange(node.width)))


def _input(scope: Scope, node: Node, primitive: time.Input) -> str:
    timeline = scope.timeline
    if primitive.key == time.LABELLED:
        return timeline.has(Flag.HAS_LABEL)
    return timeline.blank_padding(timeline.fed[primitive.key])


def _shift(scope: Scope, node: Node, primitive: time.Shift, tapped: str) -> str:
    """Outside loops: `Scan` has its own way."""
    whole = scope.graph.op("Expand", tapped, scope.column_shape)
    return scope.timeline.shift(str(primitive.tap), whole, node.width, primitive.offset)


# An operator that takes the same arguments, or a function from (scope, node, primitive, *sources) to a tensor.
FORMS: dict[type, str | Callable[..., str]] = {
    arithmetic.Constant: lambda scope, node, primitive: scope.graph.floats([primitive.number] * node.width),
    arithmetic.Add: "Add",
    arithmetic.Subtract: "Sub",
    arithmetic.Negate: "Neg",
    arithmetic.Multiply: "Mul",
    arithmetic.Chain: _only_in_training,
    arithmetic.Divide: "Div",
    arithmetic.Greater: _comparison("Greater"),
    arithmetic.AtLeast: _comparison("GreaterOrEqual"),
    arithmetic.Equal: _comparison("Equal"),
    arithmetic.Where: lambda scope, node, primitive, *args: scope.graph.where(*args),
    arithmetic.Maximum: "Max",
    arithmetic.Widen: lambda scope, node, primitive, x: scope.graph.op("Expand", x, scope.graph.ints([node.width])),
    arithmetic.StopGradient: _same,
    functions.Exp: "Exp",
    functions.Log: "Log",
    functions.Sqrt: "Sqrt",
    functions.Abs: "Abs",
    functions.Sin: "Sin",
    functions.Cos: "Cos",
    functions.Sigmoid: "Sigmoid",
    functions.Tanh: "Tanh",
    functions.Softplus: "Softplus",
    reductions.RowSum: lambda scope, node, primitive, x: scope.graph.op("ReduceSum", x, scope.graph.ints([-1])),
    reductions.RowMax: lambda scope, node, primitive, x: scope.graph.op("ReduceMax", x, axes=[-1]),
    reductions.StepSum: _step_sum,
    reductions.ChunkSum: _only_in_training,
    slicing.Slice: _slice,
    slicing.Concat: _concat,
    slicing.Regroup: _regroup,
    parameters.Vector: _vector,
    parameters.MatMul: _mat_mul,
    parameters.Gather: _gather,
    parameters.OneHot: _one_hot,
    parameters.DrawMask: _only_in_training,
    parameters.VectorGradient: _only_in_training,
    parameters.MatrixGradient: _only_in_training,
    parameters.EmbeddingGradient: _only_in_training,
    parameters.NewStatistic: _only_in_training,
    time.Input: _input,
    time.Seed: _only_in_training,
    time.Shift: _shift,
    time.Found: lambda scope, node, primitive: scope.timeline.found(primitive.offset),
    time.Emitted: _only_in_training,
    time.PortCopy: _same,
    WholeCell: lambda scope, node, cell, x: write_cell(scope.timeline, cell, scope.full(node.args[0], x)),
}
require_forms("The ONNX export", FORMS, lambda primitive: True)
