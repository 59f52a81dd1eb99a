"""The ONNX form of each primitive that works within one step.

The same rules serve the whole sequence, (steps, batch, width), and a loop's body, (batch, width).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._primitives.value import Matrix, Value
from tnn.interop._onnx_writer.graph import FLOAT, INT64, Graph

_POINTWISE = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negate": "Neg",
    "maximum": "Max",
    **{op: op.capitalize() for op in ("exp", "log", "sqrt", "abs", "sigmoid", "tanh", "softplus")},
}


class Tensor(NamedTuple):
    """A value in ONNX. One that is the same for all steps and rows has only the last axis."""

    name: str
    varies: bool = True


@dataclass
class Scope:
    """Where a primitive is written."""

    graph: Graph
    column_shape: str  # (steps, batch, 1), or (batch, 1) in a loop
    has_input: Callable[[], str]

    def full(self, tensor: Tensor) -> str:
        """The tensor with all its axes."""
        return tensor.name if tensor.varies else self.graph.op("Expand", tensor.name, self.column_shape)


def write(scope: Scope, value: Value, args: Sequence[Tensor]) -> Tensor:
    """Add the nodes that compute `value` from its arguments."""
    graph, varies = scope.graph, any(arg.varies for arg in args)
    if value.op == "pool" and value.attr == "step":
        total = graph.op("ReduceSum", graph.where(scope.has_input(), args[0].name), graph.ints([-2]))
        return Tensor(graph.op("Expand", total, scope.column_shape))
    names = [scope.full(arg) if varies and value.op == "concat" else arg.name for arg in args]
    return Tensor(_write_by_row(graph, value, *names), varies)


def _write_by_row(graph: Graph, value: Value, *args: str) -> str:
    match value.op:
        case op if op in _POINTWISE:
            return graph.op(_POINTWISE[op], *args)
        case "greater":
            return graph.op("Cast", graph.op("Greater", *args), to=FLOAT)
        case "where":
            return graph.where(*args)
        case "copy" | "stop":
            widens = value.width != value.args[0].width
            return graph.op("Expand", args[0], graph.ints([value.width])) if widens else args[0]
        case "constant":
            return graph.floats([value.attr] * value.width)
        case "vector":
            parameter, start = value.attr.parameter, value.attr.start
            return _rows(graph, parameter.name, start, value.width, parameter.shape[0])
        case "product":
            return graph.op("MatMul", args[0], _matrix(graph, value.attr))
        case "gather":
            ids = graph.op("Cast", graph.op("Relu", graph.op("Squeeze", args[0], graph.ints([-1]))), to=INT64)
            rows = graph.op("Gather", graph.constants.parameter(value.attr.name), ids)
            return graph.op("Where", graph.op("Less", args[0], graph.floats(0)), graph.floats(0), rows)
        case "one_hot":
            return graph.op("Cast", graph.op("Equal", args[0], graph.floats(np.arange(value.width))), to=FLOAT)
        case "row_sum":
            return graph.op("ReduceSum", args[0], graph.ints([-1]))
        case "row_max":
            return graph.op("ReduceMax", args[0], axes=[-1])
        case "slice":
            return graph.slice(args[0], value.attr, value.attr + value.width, axis=-1)
        case "concat":
            return graph.op("Concat", *args, axis=-1)
        case "regroup":
            groups = graph.op("Gather", args[0], graph.ints(value.attr), axis=-1)
            return graph.op("ReduceSum", groups, graph.ints([-1]), keepdims=0)
    raise TNNError(
        f"The layer {quoted(value.owner)} uses the primitive {quoted(value.op)} outside training, and that has no "
        "ONNX form. Export outputs that do not depend on this layer."
    )


def _rows(graph: Graph, parameter: str, start: int, rows: int, of: int) -> str:
    whole = graph.constants.parameter(parameter)
    return whole if rows == of else graph.slice(whole, start, start + rows)


def _matrix(graph: Graph, matrix: Matrix) -> str:
    """A tied parameter is stored once. Runtimes fold its slices and transposes as they load the model."""
    (weight,) = matrix.weights  # Only the fused schedule stacks weights.
    rows = _rows(graph, weight.parameter.name, weight.first_row, weight.rows, weight.parameter.shape[0])
    return rows if matrix.transposed else graph.op("Transpose", rows, perm=[1, 0])
