"""The ONNX forms of whole-number arithmetic, and of the primitives that take computed indices."""

from typing import Any, NoReturn, Protocol

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._primitives import indexing, whole
from tnn._primitives.node import Node
from tnn._primitives.whole import Operation
from tnn.interop._onnx_writer.graph import FLOAT, INT64, Graph


class Scope(Protocol):
    graph: Graph

    def full(self, node: Node, tensor: str) -> str: ...

    def shaped(self, node: Node, tensor: str, *shape: int) -> str: ...


_OPERATORS = {Operation.ADD: "Add", Operation.SUBTRACT: "Sub", Operation.MULTIPLY: "Mul"}
_COMPARISONS = {Operation.GREATER: "Greater", Operation.GREATER_EQUAL: "GreaterOrEqual", Operation.EQUAL: "Equal"}


def lacking(scope: Scope, node: Node, primitive: Any, *_: str) -> NoReturn:
    name = (
        f"{primitive.operation.name.lower()} of whole numbers"
        if isinstance(primitive, whole.Exact)
        else "linear algebra"
    )
    raise TNNError(
        f"The layer {quoted(node.owner)} uses {name}, which ONNX lacks at this opset. Export outputs that do not "
        "depend on this layer."
    )


def exact(scope: Scope, node: Node, primitive: whole.Exact, *limbs: str) -> str:
    graph, operation = scope.graph, primitive.operation
    a, b = _joined(graph, *limbs[: whole.LIMBS]), _joined(graph, *limbs[whole.LIMBS :])
    if operation in _COMPARISONS:
        a = graph.op("Cast", graph.op(_COMPARISONS[operation], a, b), to=INT64)
    elif operation in _OPERATORS:
        a = graph.op(_OPERATORS[operation], a, b)
    elif operation is Operation.MAXIMUM:
        a = graph.op("Where", graph.op("Greater", a, b), a, b)
    elif operation in (Operation.FLOOR_DIVIDE, Operation.REMAINDER):
        is_zero = graph.op("Equal", b, graph.ints(0))
        both = _divided(graph, a, graph.op("Where", is_zero, graph.ints(1), b))
        a = graph.op("Where", is_zero, graph.ints(0), both[operation is Operation.REMAINDER])
    elif operation is not Operation.KEEP:
        lacking(scope, node, primitive)
    if primitive.limb != whole.ROUNDED:
        a = _divided(graph, a, graph.ints(1 << whole.LIMB_BITS * primitive.limb))[0]
        a = a if primitive.limb == whole.LIMBS - 1 else graph.op("Mod", a, graph.ints(1 << whole.LIMB_BITS))
    return graph.op("Cast", a, to=FLOAT)


def _joined(graph: Graph, *limbs: str) -> str:
    total = graph.op("Cast", limbs[-1], to=INT64)
    for limb in limbs[-2::-1]:
        total = graph.op(
            "Add", graph.op("Mul", total, graph.ints(1 << whole.LIMB_BITS)), graph.op("Cast", limb, to=INT64)
        )
    return total


def _divided(graph: Graph, a: str, b: str) -> tuple[str, str]:
    remainder = graph.op("Mod", a, b)
    return graph.op("Div", graph.op("Sub", a, remainder), b), remainder


def _lines(scope: Scope, node: Node, position: int, tensor: str) -> str:
    """An argument with all the result's leading axes, and then (lines, anything, inner)."""
    primitive, argument = node.primitive, node.args[position]
    assert isinstance(primitive, indexing.AlongLines)
    shape = primitive.lines, argument.width // primitive.lines // primitive.inner, primitive.inner
    return scope.shaped(node, scope.full(argument, tensor) if node.type.rate else tensor, *shape)


def _places(graph: Graph, primitive: indexing.AlongLines, indices: str) -> tuple[str, str]:
    """Whether each is in range, and the same as int64 with 0 for those that are not."""
    bounds = (
        graph.op("GreaterOrEqual", indices, graph.floats(0)),
        graph.op("Less", indices, graph.floats(primitive.length)),
    )
    is_within = graph.op("And", *bounds)
    return is_within, graph.op("Cast", graph.op("Where", is_within, indices, graph.floats(0)), to=INT64)


def pick(scope: Scope, node: Node, primitive: indexing.Pick, x: str, indices: str) -> str:
    graph = scope.graph
    is_within, places = _places(graph, primitive, _lines(scope, node, 1, indices))
    found = graph.op("GatherElements", _lines(scope, node, 0, x), places, axis=-2)
    return scope.shaped(node, graph.op("Where", is_within, found, graph.floats(np.nan)), node.width)


def put(scope: Scope, node: Node, primitive: indexing.AlongLines, *args: str) -> str:
    """Every index is compared with every place, since runtimes may scatter in any order."""
    graph, places = scope.graph, np.arange(primitive.length)[:, None]
    *terms, indices = (
        graph.op("Unsqueeze", _lines(scope, node, position, tensor), graph.ints([-2]))
        for position, tensor in enumerate(args)
    )
    is_named = graph.op("Equal", indices, graph.floats(places))
    if terms:
        found = graph.op("ReduceSum", graph.op("Where", is_named, *terms, graph.floats(0)), graph.ints([-3]))
    else:
        positions = graph.floats(np.arange(primitive.count)[:, None, None])
        found = graph.op("ReduceMax", graph.op("Where", is_named, positions, graph.floats(-1)), axes=[-3])
    return scope.shaped(node, found, node.width)


def arg_sort(scope: Scope, node: Node, primitive: indexing.ArgSort, x: str) -> str:
    graph, lines = scope.graph, _lines(scope, node, 0, x)
    keys = graph.op("Where", graph.op("IsNaN", lines), graph.floats(np.inf), lines)
    places = graph.op_with_results(
        2, "TopK", keys, graph.ints([primitive.count]), axis=-2, largest=int(primitive.descending)
    )
    return scope.shaped(node, graph.op("Cast", places[1], to=FLOAT), node.width)
