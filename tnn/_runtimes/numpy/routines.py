"""The NumPy forms of the primitives that take computed indices, and of those that factorise and solve."""

import math

import numpy as np

from tnn._primitives import factors, indexing


def _lines(primitive: indexing.AlongLines, x: np.ndarray, length: int) -> np.ndarray:
    """(steps, rows, lines, length, inner)"""
    shape = primitive.lines, length, primitive.inner
    return np.broadcast_to(x, (*x.shape[:2], math.prod(shape))).reshape(*x.shape[:2], *shape)


def _places(primitive: indexing.AlongLines, indices: np.ndarray) -> np.ndarray:
    """With one past the end for those that are out of range."""
    indices = _lines(primitive, indices, primitive.count)
    return np.where((indices >= 0) & (indices < primitive.length), indices, primitive.length).astype(int)


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:2], -1)


def pick(primitive: indexing.Pick, place: object, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    lines = _lines(primitive, x, primitive.length)
    padded = np.concatenate([lines, np.full_like(lines[:, :, :, :1], np.nan)], 3)
    return _flat(np.take_along_axis(padded, _places(primitive, indices), 3))


def _put(primitive: indexing.AlongLines, how: np.ufunc, start: int, terms: np.ndarray, at: np.ndarray) -> np.ndarray:
    places = _places(primitive, at)
    total = np.full((*places.shape[:3], primitive.length + 1, primitive.inner), start, at.dtype)
    others = np.indices(places.shape)
    how.at(total, (*others[:3], places, others[4]), terms)
    return _flat(total[:, :, :, :-1])


def put_sum(primitive: indexing.PutSum, place: object, terms: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return _put(primitive, np.add, 0, _lines(primitive, terms, primitive.count), indices)


def last_put(primitive: indexing.LastPut, place: object, indices: np.ndarray) -> np.ndarray:
    return _put(primitive, np.maximum, -1, np.arange(primitive.count)[:, None], indices)


def arg_sort(primitive: indexing.ArgSort, place: object, x: np.ndarray) -> np.ndarray:
    lines = _lines(primitive, x, primitive.length)
    keys = (-lines, ~np.isnan(lines)) if primitive.descending else (lines,)
    return _flat(np.lexsort(keys, 3)[:, :, :, : primitive.count])


def _matrices(x: np.ndarray, height: int, width: int) -> np.ndarray:
    """A copy, with steps, rows and matrices on one axis."""
    return x.reshape(-1, height, width).copy()


def cholesky(primitive: factors.Cholesky, place: object, x: np.ndarray) -> np.ndarray:
    a = _matrices(x, primitive.size, primitive.size)
    for k in range(primitive.size):
        a[:, k:, k] -= (a[:, k:, :k] * a[:, k, None, :k]).sum(2)
        a[:, k:, k] /= np.sqrt(np.where(a[:, k, k] > 0, a[:, k, k], np.nan))[:, None]
    return np.tril(a).reshape(x.shape)


def _swap(a: np.ndarray, row: int, others: np.ndarray) -> None:
    each = np.arange(len(a))
    a[each, row], a[each, others] = a[each, others], a[each, row]


def factor_lu(primitive: factors.FactorLu, place: object, x: np.ndarray) -> np.ndarray:
    a = _matrices(x, primitive.size, primitive.size)
    pivots = np.empty_like(a[:, :1])
    for k in range(primitive.size):
        pivots[:, 0, k] = others = k + abs(a[:, k:, k]).argmax(1)
        _swap(a, k, others)
        a[:, k + 1 :, k] /= np.where(a[:, k, k] == 0, 1, a[:, k, k])[:, None]
        a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, k, None, k + 1 :]
    return np.concatenate([a, pivots], 1).reshape(*x.shape[:2], -1)


def _substitute(a: np.ndarray, x: np.ndarray, lower: bool, unit: bool = False) -> None:
    for k in range(x.shape[1])[:: 1 if lower else -1]:
        known = slice(0, k) if lower else slice(k + 1, None)
        x[:, k] -= (a[:, k, known, None] * x[:, known]).sum(1)
        x[:, k] /= 1 if unit else a[:, k, k, None]


def solve_triangular(primitive: factors.SolveTriangular, place: object, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, x = _matrices(a, primitive.size, primitive.size), _matrices(b, primitive.size, primitive.width)
    _substitute(a.swapaxes(1, 2) if primitive.transposed else a, x, primitive.lower != primitive.transposed)
    return x.reshape(b.shape)


def solve_lu(primitive: factors.SolveLu, place: object, lu: np.ndarray, b: np.ndarray) -> np.ndarray:
    size, transposed = primitive.size, primitive.transposed
    lu, x = _matrices(lu, size + 1, size), _matrices(b, size, primitive.width)
    a, pivots = lu[:, :size].swapaxes(1, 2) if transposed else lu[:, :size], lu[:, size].astype(int)
    for k in () if transposed else range(size):
        _swap(x, k, pivots[:, k])
    _substitute(a, x, lower=True, unit=not transposed)
    _substitute(a, x, lower=False, unit=transposed)
    for k in reversed(range(size)) if transposed else ():
        _swap(x, k, pivots[:, k])
    return x.reshape(b.shape)
