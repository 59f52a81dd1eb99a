"""Solving with small matrices, which lie along a value's last two axes. Any axes before those broadcast."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tnn._errors import ConfigError
from tnn._primitives import factors, shapes
from tnn._primitives.arithmetic import OwnGradient, chain_rule, compute
from tnn._primitives.axes import spread
from tnn._primitives.checks import refuse_where
from tnn._primitives.node import Node
from tnn._primitives.pattern import Pattern
from tnn._primitives.value import Value, as_values, broadcast_to, constant_of, node_of, shaped, value_of
from tnn.ops._elementwise import abs, log, where
from tnn.ops._reductions import any, sum

_SINGULAR = "{} got a singular matrix. Add a small multiple of the identity to it."


def solve(a: Value | np.ndarray, b: Value | np.ndarray) -> Value:
    """The x for which `a @ x` is `b`. A `b` with one axis is a vector."""
    a, b, shape = _system("solve", a, b)
    lu = _factorised(a)
    solver = factors.SolveLu(b.shape[0], b.shape[1], b.shape[2], False)
    refuse_where(_diagonal(lu) == 0, _SINGULAR.format("solve or inv"), lu)
    return shaped(_solved(solver, a, lu, b), shape)


def inv(a: Value) -> Value:
    """The inverse."""
    return solve(a, np.eye(_size("inv", a)))


def solve_triangular(a: Value | np.ndarray, b: Value | np.ndarray, lower: bool = False) -> Value:
    """The same as `solve`, for the upper triangle of `a` or its lower one. The rest of `a` is not read."""
    a, b, shape = _system("solve_triangular", a, b)
    x = solved_by_triangle(a, b, bool(lower))
    refuse_where(_diagonal(a) == 0, _SINGULAR.format("solve_triangular"), value_of(node_of(x).args[0]))
    return shaped(x, shape)


def cholesky(a: Value) -> Value:
    """The lower triangle L for which `L @ L.T` is `a`. It reads just the lower triangle of `a`."""
    size = _size("cholesky", a)
    matrices = a.width // size**2
    factor = value_of(compute(factors.Cholesky(matrices, size), node_of(a)), (matrices, size, size))
    last = factor[:, -1, -1]
    problem = "cholesky got a matrix that is not positive definite. Add a small multiple of the identity to it."
    refuse_where(last != last, problem, factor)
    return shaped(_with_gradient(partial(_cholesky_gradient, size), factor, [a]), a.shape)


def logdet(a: Value) -> Value:
    """The logarithm of the determinant: NaN if that is negative, and -inf if it is 0."""
    sign, logarithm = sign_and_logdet(a)
    return where(sign < 0, math.nan, logarithm)


def sign_and_logdet(a: Value) -> tuple[Value, Value]:
    """The sign of the determinant, and the logarithm of its size."""
    size = _size("logdet", a)
    lu, shape = _factorised(a.reshape(-1, size, size)), shapes.checked(a.shape[:-2])
    diagonal = _diagonal(lu)
    flips = sum((diagonal < 0) + (lu[:, size] != np.arange(size)), 1)
    sign = where(any(diagonal == 0, 1), 0.0, 1.0 - 2.0 * (flips % 2))
    logarithm = _with_gradient(partial(_logdet_gradient, size), sum(log(abs(diagonal)), 1), [a], lu)
    return shaped(sign, shape), shaped(logarithm, shape)


def solved_by_triangle(a: Value, b: Value, lower: bool) -> Value:
    """For (matrices, size, size) and (matrices, size, width), with no check."""
    return _solved(factors.SolveTriangular(b.shape[0], b.shape[1], b.shape[2], False, lower), a, a, b)


def _size(name: str, a: Value) -> int:
    node_of(a)
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2] or a.shape[-1] > factors.LARGEST_MATRIX:
        most = factors.LARGEST_MATRIX
        raise ConfigError(f"{name} got the shape {a.shape}. Give it square matrices of up to {most} x {most}.")
    return a.shape[-1]


def _system(name: str, a: Value | np.ndarray, b: Value | np.ndarray) -> tuple[Value, Value, tuple[int, ...]]:
    """Both sides with three axes, and the shape of the solution."""
    a, given = as_values(name, a, b)
    size, b = _size(name, a), given if len(given.shape) > 1 else given[:, None]
    if b.shape[-2] != size:
        raise ConfigError(f"{name} got the shapes {a.shape} and {given.shape}. Give the second {size} rows.")
    batch = shapes.broadcast(name, [(*own.shape[:-2], 1, 1) for own in (a, b)])[:-2]
    a, b = (broadcast_to(own, (*batch, *own.shape[-2:])).reshape(-1, *own.shape[-2:]) for own in (a, b))
    return a, b, (*batch, *given.shape[-2:])


def _factorised(a: Value) -> Value:
    matrices, size, _ = a.shape
    return value_of(compute(factors.FactorLu(matrices, size), node_of(a)), (matrices, size + 1, size))


def _diagonal(a: Value) -> Value:
    matrices, height, size = a.shape
    return value_of(spread(node_of(a), Pattern.strided((matrices, size), (height * size, size + 1))), (matrices, size))


def _with_gradient(rule: Callable[[Node, Node, int], Node], value: Value, inputs: list[Value], *kept: Value) -> Value:
    return value_of(compute(OwnGradient(rule, len(inputs)), *map(node_of, (value, *inputs, *kept))), value.shape)


def _solved(solver: factors.Solver, a: Value, factor: Value, b: Value) -> Value:
    x = value_of(compute(solver, node_of(factor), node_of(b)), b.shape)
    return _with_gradient(partial(_solution_gradient, solver), x, [a, b], factor)


def _solution_gradient(solver: factors.Solver, gradient: Node, y: Node, number: int) -> Node:
    x, _, _, factor = y.args
    shape = solver.matrices, solver.size, solver.width
    of_b = _if_used(gradient, value_of(compute(replace(solver, transposed=True), factor, gradient), shape))
    if number:
        return node_of(of_b)
    of_a = -(of_b @ value_of(x, shape).transpose(0, 2, 1))
    if isinstance(solver, factors.SolveTriangular):
        lower = np.tri(solver.size, dtype=bool)
        of_a = where(constant_of(y.builder, lower if solver.lower else lower.T), of_a, 0.0)
    return node_of(_if_used(gradient, of_a))


def _cholesky_gradient(size: int, gradient: Node, y: Node, number: int) -> Node:
    """After Murray 2016: inverse(L.T) @ (the lower half of L.T @ gradient) @ inverse(L), folded onto what was read."""
    factor, given = (value_of(node).reshape(-1, size, size) for node in (y.args[0], gradient))
    lower = np.tri(size) - 0.5 * np.eye(size)
    solver = factors.SolveTriangular(factor.shape[0], size, size, True, True)
    x = factor.transpose(0, 2, 1) @ given * lower
    for _ in range(2):
        x = value_of(compute(solver, node_of(factor), node_of(x)), x.shape).transpose(0, 2, 1)
    return node_of(_if_used(gradient, (x + x.transpose(0, 2, 1)) * lower))


def _logdet_gradient(size: int, gradient: Node, y: Node, number: int) -> Node:
    shape = y.width, size, size
    identity = node_of(broadcast_to(constant_of(y.builder, np.eye(size)), shape))
    inverse = compute(factors.SolveLu(y.width, size, size, True), y.args[2], identity)
    return chain_rule(node_of(broadcast_to(value_of(gradient).reshape(-1, 1, 1), shape)), inverse)


def _if_used(gradient: Node, passed: Value) -> Value:
    """A gradient of 0 stays 0, even where the matrix is singular, as at padding."""
    return where(any(value_of(gradient).reshape(passed.shape[0], 1, -1), 2, True), passed, 0.0)
