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
from tnn._primitives import (
    arithmetic,
    axes,
    by_row,
    factors,
    functions,
    indexing,
    parameters,
    rates,
    reductions,
    slicing,
    time,
    whole,
)
from tnn._primitives.node import Node, require_forms
from tnn.interop._onnx_writer import indices
from tnn.interop._onnx_writer.cells import WholeCell, write_cell
from tnn.interop._onnx_writer.graph import FLOAT, INT64, Graph
from tnn.interop._onnx_writer.rates import pooled, repeated
from tnn.interop._onnx_writer.timeline import Timeline


@dataclass
class Scope:
    """Where a node is written."""

    graph: Graph
    timeline: Timeline
    column_shape: str  # (steps, batch, 1), or (batch, 1) in a loop
    has_input: Callable[[], str]
    in_loop: bool = False

    def write(self, node: Node, *sources: str) -> str:
        """Add what computes the node from its sources' tensors."""
        form = FORMS[type(node.primitive)]
        return self.graph.op(form, *sources) if isinstance(form, str) else form(self, node, node.primitive, *sources)

    def full(self, node: Node, tensor: str) -> str:
        """The node's tensor with all its axes."""
        return tensor if node.type.rate else self.graph.op("Expand", tensor, self.column_shape)

    def shaped(self, node: Node, tensor: str, *shape: int) -> str:
        """The node's tensor, or one with the same steps and rows, with these axes after those."""
        leading = [0] * (0 if node.type.rate is None else 1 if self.in_loop else 2)
        return self.graph.op("Reshape", tensor, self.graph.ints([*leading, *shape]))


def _comparison(op_type: str) -> Callable[..., str]:
    return lambda scope, node, primitive, *args: scope.graph.op("Cast", scope.graph.op(op_type, *args), to=FLOAT)


def _same(scope: Scope, node: Node, primitive: Any, x: str) -> str:
    return x


def _copy(scope: Scope, node: Node, primitive: Any, x: str) -> str:
    return scope.full(node.args[0], x)


def _expm1(scope: Scope, node: Node, primitive: Any, x: str) -> str:
    """tanh(x / 2) * (exp(x) + 1), which has no cancellation near 0."""
    graph = scope.graph
    half = graph.op("Tanh", graph.op("Mul", x, graph.floats(0.5)))
    return graph.op("Mul", half, graph.op("Add", graph.op("Exp", x), graph.floats(1)))


def _log1p(scope: Scope, node: Node, primitive: Any, x: str) -> str:
    """The quotient undoes the rounding of 1 + x."""
    graph = scope.graph
    total = graph.op("Add", x, graph.floats(1))
    mended = graph.op("Mul", graph.op("Log", total), graph.op("Div", x, graph.op("Sub", total, graph.floats(1))))
    is_itself = graph.op("Or", graph.op("Equal", total, graph.floats(1)), graph.op("Equal", x, graph.floats(np.inf)))
    return graph.op("Where", is_itself, x, mended)


def _noise(scope: Scope, node: Node, primitive: Any) -> NoReturn:
    raise TNNError(
        f"The layer {quoted(node.owner)} draws noise, with step.noise, and ONNX cannot draw the same. Feed the noise "
        "as an input, or export outputs that do not depend on this layer."
    )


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


def _spread(scope: Scope, node: Node, primitive: axes.Spread, x: str) -> str:
    graph, pattern = scope.graph, primitive.pattern
    reached = graph.op("Gather", x, graph.ints(pattern.reached_columns()), axis=-1)
    if pattern.reached == pattern.width:
        return reached
    narrow = scope.shaped(node, reached, *(dim.size if dim.stride else 1 for dim in pattern.dims))
    return scope.shaped(node, graph.op("Expand", narrow, graph.ints([dim.size for dim in pattern.dims])), node.width)


def _reduce(scope: Scope, node: Node, primitive: axes.Reduce, x: str) -> str:
    graph, pattern = scope.graph, primitive.pattern
    if reduced := [number - len(pattern.dims) for number, dim in enumerate(pattern.dims) if not dim.stride]:
        x = scope.shaped(node, x, *(dim.size for dim in pattern.dims))
        is_sum = isinstance(primitive, axes.ReduceSum)
        x = graph.op("ReduceSum", x, graph.ints(reduced)) if is_sum else graph.op("ReduceMax", x, axes=reduced)
        x = scope.shaped(node, x, pattern.reached)
    sources = np.full(node.width, -1)
    sources[pattern.reached_columns()] = np.arange(pattern.reached)
    if np.array_equal(sources, np.arange(node.width)):
        return x
    return graph.where(graph.floats(sources >= 0), graph.op("Gather", x, graph.ints(sources), axis=-1))


def _running_sum(scope: Scope, node: Node, primitive: axes.RunningSum, x: str) -> str:
    lines = scope.shaped(node, x, node.width // primitive.length // primitive.inner, primitive.length, primitive.inner)
    sums = scope.graph.op("CumSum", lines, scope.graph.ints(-2), reverse=int(primitive.backwards))
    return scope.shaped(node, sums, node.width)


def _take(scope: Scope, node: Node, primitive: axes.Take, x: str) -> str:
    """Only a gradient has several terms in a place."""
    lines = scope.shaped(
        node, x, node.width // len(primitive.table) // primitive.inner, primitive.length, primitive.inner
    )
    return scope.shaped(
        node, scope.graph.op("Gather", lines, scope.graph.ints(primitive.pairs()[1]), axis=-2), node.width
    )


def _run_of(graph: Graph, parameter: parameters.Parameter, start: int, size: int) -> str:
    """A tied parameter is stored once. Runtimes fold its slices and transposes as they load the model."""
    whole = graph.op("Reshape", graph.constants.parameter(parameter.name), graph.ints([-1]))
    return whole if size == parameter.size else graph.slice(whole, start, start + size)


def _vector(scope: Scope, node: Node, primitive: parameters.Vector) -> str:
    return _run_of(scope.graph, primitive.parameter, primitive.start, node.width)


def _mat_mul(scope: Scope, node: Node, primitive: parameters.MatMul, x: str) -> str:
    (band,), transposed, parts = primitive.matrix  # Only the fused schedule stacks bands.
    weights = _run_of(scope.graph, band.parameter, band.start, band.rows * band.width)
    return _times(scope, node, parameters.Times(band.width, transposed, parts), x, weights)


def _times(scope: Scope, node: Node, primitive: parameters.Times, x: str, weights: str) -> str:
    graph, parts = scope.graph, primitive.parts
    groups = [parts.groups] * (parts.groups > 1)
    weights = graph.op("Reshape", weights, graph.ints([*groups, -1, primitive.width]))
    if not primitive.transposed:
        weights = graph.op("Transpose", weights, perm=[0, 2, 1] if groups else [1, 0])
    if parts.number == 1:
        return graph.op("MatMul", x, weights)
    by_part = scope.shaped(node, x, *parts, node.args[0].width // parts.number)
    return scope.shaped(node, graph.op("MatMul", by_part, weights), node.width)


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


def _pooled(scope: Scope, node: Node, primitive: rates.Pooled, x: str) -> str:
    return pooled(x, node.width, primitive.mode, scope.timeline.at(node.args[0].type.rate), primitive.to)


def _ctc(scope: Scope, node: Node, *_: Any) -> NoReturn:
    raise TNNError(
        f"The layer {quoted(node.owner)} is a CTC loss, which ONNX lacks. Export only outputs that do without it, "
        "such as its logits."
    )


# An operator that takes the same arguments, or a function from (scope, node, primitive, *sources) to a tensor.
FORMS: dict[type, str | Callable[..., str]] = {
    arithmetic.Constant: lambda scope, node, primitive: scope.graph.floats([primitive.number] * node.width),
    arithmetic.Table: lambda scope, node, primitive: scope.graph.floats(primitive.numbers),
    arithmetic.Add: "Add",
    arithmetic.Subtract: "Sub",
    arithmetic.Negate: "Neg",
    arithmetic.Multiply: "Mul",
    arithmetic.ChainRule: _only_in_training,
    arithmetic.Divide: "Div",
    arithmetic.Power: "Pow",
    arithmetic.Log: "Log",
    arithmetic.Floor: "Floor",
    arithmetic.Fmod: lambda scope, node, primitive, *args: scope.graph.op("Mod", *args, fmod=1),
    arithmetic.Greater: _comparison("Greater"),
    arithmetic.AtLeast: _comparison("GreaterOrEqual"),
    arithmetic.Equal: _comparison("Equal"),
    arithmetic.Where: lambda scope, node, primitive, *args: scope.graph.where(*args),
    arithmetic.Maximum: "Max",
    arithmetic.Widen: lambda scope, node, primitive, x: scope.graph.op("Expand", x, scope.graph.ints([node.width])),
    arithmetic.Copy: _copy,
    arithmetic.AsIndex: _copy,
    arithmetic.StopGradient: _same,
    arithmetic.OwnGradient: lambda scope, node, primitive, x, *_: scope.full(node.args[0], x) if node.type.rate else x,
    whole.Exact: indices.exact,
    functions.Exp: "Exp",
    functions.Expm1: _expm1,
    functions.Log1p: _log1p,
    functions.Erf: "Erf",
    functions.Sqrt: "Sqrt",
    functions.Abs: "Abs",
    functions.Sin: "Sin",
    functions.Cos: "Cos",
    functions.Arctan: "Atan",
    functions.Sigmoid: "Sigmoid",
    functions.Tanh: "Tanh",
    functions.Softplus: "Softplus",
    reductions.RowSum: lambda scope, node, primitive, x: scope.graph.op("ReduceSum", x, scope.graph.ints([-1])),
    reductions.RowMax: lambda scope, node, primitive, x: scope.graph.op("ReduceMax", x, axes=[-1]),
    reductions.StepSum: _step_sum,
    reductions.ChunkSum: _only_in_training,
    reductions.Total: _only_in_training,
    reductions.SegmentSum: _only_in_training,
    slicing.Slice: _slice,
    slicing.Concat: _concat,
    axes.Spread: _spread,
    axes.Window: _only_in_training,  # `without_windows` has replaced the others.
    axes.ReduceSum: _reduce,
    axes.ReduceMax: _reduce,
    axes.RunningSum: _running_sum,
    axes.Take: _take,
    indexing.Pick: indices.pick,
    indexing.PutSum: indices.put,
    indexing.LastPut: indices.put,
    indexing.ArgSort: indices.arg_sort,
    factors.Cholesky: indices.lacking,
    factors.FactorLu: indices.lacking,
    factors.SolveLu: indices.lacking,
    factors.SolveTriangular: indices.lacking,
    by_row.Context: _only_in_training,  # No network has one: only a fused PyTorch cell does.
    by_row.StateSeed: _only_in_training,
    by_row.StepTotal: _only_in_training,
    parameters.Vector: _vector,
    parameters.MatMul: _mat_mul,
    parameters.Times: _times,
    parameters.TimesGradient: _only_in_training,
    parameters.Noise: _noise,
    parameters.Gather: _gather,
    parameters.OneHot: _one_hot,
    parameters.DrawMask: _only_in_training,
    parameters.VectorGradient: _only_in_training,
    parameters.MatrixGradient: _only_in_training,
    parameters.EmbeddingGradient: _only_in_training,
    parameters.NewStatistic: _only_in_training,
    rates.Pooled: _pooled,
    rates.Unpooled: lambda scope, node, primitive, x: repeated(x, node.width, node.args[0].type.rate, scope.timeline),
    rates.CtcLoss: _ctc,
    rates.CtcGradient: _only_in_training,
    time.Input: _input,
    time.Seed: _only_in_training,
    time.Shift: _shift,
    time.Found: lambda scope, node, primitive: scope.timeline.found(primitive.offset),
    time.Emitted: _only_in_training,
    time.PortCopy: _copy,
    WholeCell: lambda scope, node, cell, x: write_cell(scope.timeline, cell, scope.full(node.args[0], x)),
}
require_forms("The ONNX export", FORMS, lambda primitive: True)
