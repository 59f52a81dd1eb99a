"""The NumPy form of each primitive that a fusion computes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tnn._plan.layout import Control
from tnn._plan.stores import View
from tnn._primitives import arithmetic, axes, by_row, factors, functions, indexing, parameters, reductions, time, whole
from tnn._primitives.node import Node
from tnn._runtimes.numpy import routines
from tnn._runtimes.numpy.chunk import ChunkMemory


class Place(NamedTuple):
    """Where a node is computed."""

    chunk: ChunkMemory
    span: range
    operand: View | None

    @property
    def parameter(self) -> np.ndarray:
        assert self.operand
        return self.chunk.parameter(self.operand.store)

    def read(self, **changes: Any) -> np.ndarray:
        assert self.operand
        return self.chunk.read(self.operand._replace(**changes), self.span)

    def steps_and_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """As random numbers are keyed."""
        chunk = self.chunk
        return np.array(self.span)[:, None, None], chunk.control[Control.FIRST_ROW] + chunk.halves[:, None] // 2


# (primitive, place, *arguments) -> anything that broadcasts to (steps, rows, width)
Form = Callable[..., Any]


def evaluate(node: Node, place: Place, args: list[np.ndarray]) -> Any:
    return FORMS[type(node.primitive)](node.primitive, place, *args)


def _plain(function: Callable[..., Any]) -> Form:
    return lambda primitive, place, *args: function(*args)


def _exact(primitive: whole.Exact, place: Place, *limbs: np.ndarray) -> np.ndarray:
    numbers = [np.where(abs(limb) < 2.0**63, limb, -(2.0**63)).astype(np.int64) for limb in limbs]
    a, b = whole.joined(*numbers[: whole.LIMBS]), whole.joined(*numbers[whole.LIMBS :])
    if primitive.operation is whole.Operation.POWER:  # NumPy would refuse a negative one.
        a = np.where(b >= 0, a ** np.maximum(b, 0), (abs(a) == 1) * a ** (b & 1))
    elif primitive.operation is not whole.Operation.KEEP:
        a = getattr(np, primitive.operation.name.lower())(a, b).astype(np.int64)
    return (*whole.limbs_of(a), a)[primitive.limb]


def _spread(primitive: axes.Spread, place: Place, x: np.ndarray) -> np.ndarray:
    return x[:, :, primitive.pattern.table()[0]]


def _window(primitive: axes.Window, place: Place) -> np.ndarray:
    columns, offsets = primitive.pattern.table()
    shown = np.empty((len(place.span), place.chunk.rows, len(columns)))
    for offset in map(int, np.unique(offsets)):
        at_offset = place.read(shift=offset, crosses_chunks=primitive.crosses_chunks)
        found = place.chunk.found(offset, place.span, primitive.crosses_chunks)
        shown[:, :, offsets == offset] = np.where(found, at_offset[:, :, columns[offsets == offset]], 0)
    return shown


def _reduce(function: Callable[..., np.ndarray]) -> Form:
    def form(primitive: axes.Reduce, place: Place, x: np.ndarray) -> np.ndarray:
        dims, sites = primitive.pattern.dims, x.shape[:2]
        reduced = tuple(number + 2 for number, dim in enumerate(dims) if not dim.stride)
        columns = primitive.pattern.reached_columns()
        y = np.zeros((*sites, primitive.width), x.dtype)
        y[:, :, columns] = function(x.reshape(*sites, *(dim.size for dim in dims)), reduced).reshape(*sites, -1)
        return y

    return form


def _running_sum(primitive: axes.RunningSum, place: Place, x: np.ndarray) -> np.ndarray:
    along = slice(None), slice(None, None, -1 if primitive.backwards else 1)
    return x.reshape(-1, primitive.length, primitive.inner)[along].cumsum(1)[along].reshape(x.shape)


def _take(primitive: axes.Take, place: Place, x: np.ndarray) -> np.ndarray:
    x, (targets, sources) = x.reshape(-1, primitive.length, primitive.inner), primitive.pairs()
    y = np.zeros((len(x), len(primitive.table), primitive.inner), x.dtype)
    np.add.at(y.swapaxes(0, 1), targets, x.swapaxes(0, 1)[sources])
    return y.reshape(len(place.span), place.chunk.rows, -1)


def _gather(primitive: parameters.Gather, place: Place, ids: np.ndarray) -> np.ndarray:
    valid = (ids >= 0) & (ids < primitive.limit)
    return np.where(valid, place.parameter[np.where(valid, ids, 0).astype(int)[:, :, 0]], 0)


def _draw_mask(primitive: parameters.DrawMask, place: Place, ids: np.ndarray | None = None) -> np.ndarray:
    steps, rows = place.steps_and_rows()
    return place.chunk.draw(primitive.mask, steps, rows if ids is None else ids.astype(int), primitive.width)


def _noise(primitive: parameters.Noise, place: Place) -> np.ndarray:
    bits = place.chunk.random_bits(primitive.key, *place.steps_and_rows(), 2 * primitive.width)
    first, second = (((bits[:, :, start::2] >> 9) + 0.5) / 2**23 for start in (0, 1))
    return np.sqrt(-2 * np.log(first)) * np.cos(2 * np.pi * second) if primitive.normal else first


def _state_seed(primitive: by_row.StateSeed, place: Place) -> np.ndarray:
    given = place.read()[0].reshape(-1, primitive.steps, primitive.width)
    which = np.array(place.span)[:, None] - place.chunk.ends() + primitive.steps
    is_carried = (which >= 0) & (which < primitive.steps)
    return np.where(is_carried[:, :, None], given[np.arange(len(given)), which * is_carried], 0)


FORMS: dict[type, Form] = {
    arithmetic.Constant: lambda primitive, place: primitive.number,
    arithmetic.Table: lambda primitive, place: primitive.numbers,
    arithmetic.Add: _plain(np.add),
    arithmetic.Subtract: _plain(np.subtract),
    arithmetic.Negate: _plain(np.negative),
    arithmetic.Multiply: _plain(np.multiply),
    arithmetic.ChainRule: _plain(lambda gradient, slope: np.where(gradient != 0, gradient * slope, 0)),
    arithmetic.Divide: _plain(np.divide),
    arithmetic.Power: _plain(np.power),
    arithmetic.Log: _plain(np.log),
    arithmetic.Floor: _plain(np.floor),
    arithmetic.Fmod: _plain(np.fmod),
    arithmetic.Greater: _plain(np.greater),
    arithmetic.AtLeast: _plain(np.greater_equal),
    arithmetic.Equal: _plain(np.equal),
    arithmetic.Where: _plain(lambda condition, yes, no: np.where(condition != 0, yes, no)),
    arithmetic.Maximum: _plain(np.maximum),
    arithmetic.Widen: _plain(np.asarray),
    arithmetic.Copy: _plain(np.asarray),
    arithmetic.AsIndex: _plain(np.asarray),
    arithmetic.StopGradient: _plain(np.asarray),
    arithmetic.OwnGradient: _plain(np.asarray),
    whole.Exact: _exact,
    functions.Exp: _plain(np.exp),
    functions.Expm1: _plain(np.expm1),
    functions.Log1p: _plain(np.log1p),
    functions.Erf: _plain(np.frompyfunc(math.erf, 1, 1)),
    functions.Sqrt: _plain(np.sqrt),
    functions.Abs: _plain(np.abs),
    functions.Sin: _plain(np.sin),
    functions.Cos: _plain(np.cos),
    functions.Arctan: _plain(np.arctan),
    functions.Sigmoid: _plain(lambda x: 1 / (1 + np.exp(-x))),
    functions.Tanh: _plain(np.tanh),
    functions.Softplus: _plain(lambda x: np.logaddexp(x, 0)),
    reductions.RowSum: _plain(lambda x: x.sum(-1, keepdims=True)),
    reductions.RowMax: _plain(lambda x: x.max(-1, keepdims=True)),
    reductions.SegmentSum: _plain(np.asarray),  # Its write does the adding.
    axes.Spread: _spread,
    axes.Window: _window,
    axes.ReduceSum: _reduce(np.sum),
    axes.ReduceMax: _reduce(np.max),
    axes.RunningSum: _running_sum,
    axes.Take: _take,
    indexing.Pick: routines.pick,
    indexing.PutSum: routines.put_sum,
    indexing.LastPut: routines.last_put,
    indexing.ArgSort: routines.arg_sort,
    factors.Cholesky: routines.cholesky,
    factors.FactorLu: routines.factor_lu,
    factors.SolveLu: routines.solve_lu,
    factors.SolveTriangular: routines.solve_triangular,
    by_row.Context: lambda primitive, place: place.read(),
    by_row.StateSeed: _state_seed,
    by_row.StepTotal: _plain(np.asarray),  # Its stage does the adding.
    parameters.Vector: lambda primitive, place: place.parameter.ravel()[primitive.start :][: primitive.width],
    parameters.Gather: _gather,
    parameters.OneHot: lambda primitive, place, ids: ids == np.arange(primitive.width),
    parameters.DrawMask: _draw_mask,
    parameters.Noise: _noise,
    time.Found: lambda primitive, place: place.chunk.found(primitive.offset, place.span),
    time.Emitted: lambda primitive, place: place.chunk.emitted(place.span),
    time.PortCopy: _plain(np.asarray),
}
