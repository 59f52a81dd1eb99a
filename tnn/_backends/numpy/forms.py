"""The NumPy form of each primitive that a sweep computes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tnn._backends.numpy.chunk import ChunkMemory
from tnn._plan.layout import Control
from tnn._plan.stores import View
from tnn._primitives import arithmetic, functions, parameters, reductions, slicing, time
from tnn._primitives.node import Node


class Place(NamedTuple):
    """Where a node is computed."""

    chunk: ChunkMemory
    span: range
    operand: View | None

    @property
    def parameter(self) -> np.ndarray:
        assert self.operand
        return self.chunk.parameter(self.operand.store)


# (primitive, place, *arguments) -> anything that broadcasts to (steps, rows, width)
Form = Callable[..., Any]


def evaluate(node: Node, place: Place, args: list[np.ndarray]) -> Any:
    return FORMS[type(node.primitive)](node.primitive, place, *args)


def _plain(function: Callable[..., Any]) -> Form:
    return lambda primitive, place, *args: function(*args)


def _regroup(primitive: slicing.Regroup, place: Place) -> np.ndarray:
    assert place.operand
    return place.chunk.read(place.operand, place.span)[:, :, np.array(primitive.table)].sum(-1)


def _gather(primitive: parameters.Gather, place: Place, ids: np.ndarray) -> np.ndarray:
    valid = (ids >= 0) & (ids < primitive.limit)
    return np.where(valid, place.parameter[np.where(valid, ids, 0).astype(int)[:, :, 0]], 0)


def _draw_mask(primitive: parameters.DrawMask, place: Place, ids: np.ndarray | None = None) -> np.ndarray:
    chunk = place.chunk
    rows = chunk.control[Control.FIRST_ROW] + chunk.halves[:, None] // 2 if ids is None else ids.astype(int)
    return chunk.draw(primitive.mask, np.array(place.span)[:, None, None], rows, primitive.width)


FORMS: dict[type, Form] = {
    arithmetic.Constant: lambda primitive, place: primitive.number,
    arithmetic.Add: _plain(np.add),
    arithmetic.Subtract: _plain(np.subtract),
    arithmetic.Negate: _plain(np.negative),
    arithmetic.Multiply: _plain(np.multiply),
    arithmetic.Chain: _plain(lambda gradient, slope: np.where(gradient != 0, gradient * slope, 0)),
    arithmetic.Divide: _plain(np.divide),
    arithmetic.Greater: _plain(np.greater),
    arithmetic.AtLeast: _plain(np.greater_equal),
    arithmetic.Equal: _plain(np.equal),
    arithmetic.Where: _plain(lambda condition, yes, no: np.where(condition != 0, yes, no)),
    arithmetic.Maximum: _plain(np.maximum),
    arithmetic.Widen: _plain(np.asarray),
    arithmetic.StopGradient: _plain(np.asarray),
    functions.Exp: _plain(np.exp),
    functions.Log: _plain(np.log),
    functions.Sqrt: _plain(np.sqrt),
    functions.Abs: _plain(np.abs),
    functions.Sin: _plain(np.sin),
    functions.Cos: _plain(np.cos),
    functions.Sigmoid: _plain(lambda x: 1 / (1 + np.exp(-x))),
    functions.Tanh: _plain(np.tanh),
    functions.Softplus: _plain(lambda x: np.logaddexp(x, 0)),
    reductions.RowSum: _plain(lambda x: x.sum(-1, keepdims=True)),
    reductions.RowMax: _plain(lambda x: x.max(-1, keepdims=True)),
    slicing.Regroup: _regroup,
    parameters.Vector: lambda primitive, place: place.parameter[0, primitive.start :][: primitive.width],
    parameters.Gather: _gather,
    parameters.OneHot: lambda primitive, place, ids: ids == np.arange(primitive.width),
    parameters.DrawMask: _draw_mask,
    time.Found: lambda primitive, place: place.chunk.found(primitive.offset, place.span),
    time.Emitted: lambda primitive, place: place.chunk.emitted(place.span),
    time.PortCopy: _plain(np.asarray),
}
