"""A graph's expressions, as nodes. The result of each is a table of places."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import count, groupby
from typing import Any

import numpy as np
import torch

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.arithmetic import OwnGradient, compute
from tnn._primitives.checks import refuse_where
from tnn._primitives.node import Builder, Node
from tnn._primitives.parameters import Noise
from tnn._primitives.shapes import MOST_AXES
from tnn._primitives.time import Seed
from tnn._primitives.types import Type
from tnn._primitives.value import (
    BOOL,
    FLOAT,
    WHOLE,
    Value,
    as_whole,
    broadcast_to,
    constant_of,
    most_of,
    node_of,
    shaped,
    value_of,
)
from tnn.ops._indexing import picked, put_sum
from tnn.ops._linear_algebra import sign_and_logdet, solved_by_triangle
from tnn.torch._refusals import Lacking, Obstacle
from tnn.torch._translation.convolution import convolved
from tnn.torch._translation.expressions import Expression, in_order, with_inputs
from tnn.torch._translation.operators import OPERATORS, Kind, axes_of, renamed, scaled
from tnn.torch._translation.places import Places, Source
from tnn.torch._translation.replaying import Replayed

_MOST_SPLITS = 4
OWN_CHECK = "a check of the cell's own fails"


class Lowering:
    """`leaf` makes the source of an input, a given or a number. `table_for` gives an embedding's, if it is a weight."""

    def __init__(
        self,
        builder: Builder,
        leaf: Callable[[Expression], tuple[Source, Sequence[int]]],
        table_for: Callable[[Expression], Callable[[Value], Value] | None],
    ) -> None:
        self.places, self.obstacles = Places(), list[Obstacle]()
        self.tables: dict[Expression, np.ndarray] = {}
        self._builder, self._leaf, self._table_for = builder, leaf, table_for
        self._states: dict[Expression, frozenset[Expression]] = {}
        self._functions: dict[int, Value] = {}
        self._draws = count()  # Named by their order alone, they are the same with gradients on and off.

    def run(self, order: list[Expression], states: Sequence[Expression]) -> None:
        looked_up = {each.source for each in order if each.name == "embedding" and self._table_for(each)}
        read = {own for each in order for own in each.inputs[each.name == "embedding" and each.source in looked_up :]}
        for self._each in order:
            each = self._each
            self._states[each] = frozenset([each] if each in states else ()).union(*map(self._states.get, each.inputs))  # type: ignore[arg-type]
            if each in looked_up - read:  # It may be larger than a node can be.
                continue
            try:
                self.tables[each] = self._lowered(each)
            except (Lacking, ConfigError) as error:
                problem = (
                    "TNN has no operator for {} with " if isinstance(error, Lacking) else "{} is beyond TNN's sizes: "
                )
                self.obstacles.append(
                    each.refused(problem + str(error).replace("{", "(").replace("}", ")").rstrip("."))
                )
                self.tables[each] = np.broadcast_to(self._new(constant_of(self._builder, 0), ()), each.shape)

    def table(self, each: Expression) -> np.ndarray:
        if each not in self.tables:
            self._each = each
            self.tables[each] = self._lowered(each)
        return self.tables[each]

    def value(self, each: Expression) -> Value:
        return self.places.value(self.tables[each])

    def _lowered(self, each: Expression) -> np.ndarray:
        if each.name in ("input", "given", "number"):
            source, order = self._leaf(each)
            source.states = self._states.get(each, frozenset())
            return _laid_out(self.places.add(source), each.shape, order)
        if each.name == "constant":
            return self._new(constant_of(self._builder, each.args["value"]), ())
        if each.name == "seed":
            return self._new(value_of(self._builder.make(Seed(Type(math.prod(each.shape)), len(self.tables)))))
        if each.name != "cat" and 0 not in each.shape and any(0 in own.shape for own in each.inputs):
            raise Lacking("an empty tensor")
        if 0 in each.shape:
            return np.broadcast_to(self._new(constant_of(self._builder, 0), ()), each.shape)
        kind, rule, _ = OPERATORS[each.name]
        if kind is Kind.RESHAPE:
            return self.tables[each.source].reshape(each.shape)
        if kind is Kind.POINTWISE:
            return self._pointwise(rule, each.args)
        if kind is Kind.OWN:
            return getattr(self, "_" + each.name.strip("_"))(**renamed(each.args))
        return self._along(each, rule)

    def _new(self, value: Value, shape: Sequence[int] | None = None, order: Sequence[int] | None = None) -> np.ndarray:
        """The present expression's, from a value whose axes lie in this order. One element may stand for all."""
        each = self._each
        value, shape = _as(value, each.dtype).reshape(-1), each.shape if shape is None else shape
        elements = self.places.add(Source(lambda: value, value.width, self._states.get(each, frozenset())))
        return _laid_out(np.broadcast_to(elements, math.prod(shape)), shape, order or range(len(shape)))

    def _pointwise(self, rule: Callable[..., Any], args: dict[str, Any]) -> np.ndarray:
        each = self._each
        operands = [own for own in args.values() if isinstance(own, Expression)]
        tables = {own: np.broadcast_to(self.tables[own], each.shape) for own in operands}
        order = self.places.order(list(tables.values()))

        def flat(own: Expression) -> Any:
            if own.name == "constant" and any(other.name != "constant" for other in operands):
                return own.args["value"]
            elements = tables[own]
            is_one = not any(elements.strides) or elements.min() == elements.max()
            return self.places.value(elements.flat[:1] if is_one else elements.transpose(order)).reshape(-1)

        named = renamed(with_inputs(args, flat))
        if each.name.startswith("clamp"):
            named["are_tensors"] = all(own.name not in ("number", "constant") for own in operands)
        return self._new(rule(**named), order=order)

    def _along(self, each: Expression, rule: Callable[..., Any]) -> np.ndarray:
        options = with_inputs(each.args, lambda own: own.args.get("value"))
        elements = np.atleast_1d(self.tables[each.source])
        axes, order = axes_of(each.name, options, elements.ndim), self.places.order([elements])
        if "dim" not in options and each.name in ("max", "min"):  # Ties then share the gradient.
            rule = OPERATORS["a" + each.name].rule
        elif len(axes) > 1 and each.name.startswith("arg"):
            order = sorted(order)
        if len(list(groupby(order, axes.__contains__))) > MOST_AXES:
            order.sort(key=axes.__contains__)
        runs = [(is_worked, list(run)) for is_worked, run in groupby(order, axes.__contains__)]
        x = self.places.value(
            elements.transpose(order).reshape([math.prod(elements.shape[axis] for axis in run) for _, run in runs])
        )
        x = _as(x, options["dtype"]) if options.get("dtype") else x
        options = {name: own for name, own in options.items() if name not in ("self", "dim", "keepdim", "dtype")}
        result = rule(x, [number for number, (is_worked, _) in enumerate(runs) if is_worked], **options)
        result, shape = result[each.part] if isinstance(result, tuple) else result, list(elements.shape)
        for axis in axes:
            shape[axis] = (each.shape or (1,))[axis] if OPERATORS[each.name].kind is Kind.ALONG else 1
        return self._new(result, shape, order).reshape(each.shape)

    def _to_copy(self, x: Expression, **_: Any) -> np.ndarray:
        shape = self._each.shape
        if x.dtype == self._each.dtype:
            return np.broadcast_to(self.tables[x].reshape(x.shape[max(len(x.shape) - len(shape), 0) :]), shape)
        order = self.places.order([self.tables[x]])
        return np.broadcast_to(self._new(self.places.value(self.tables[x].transpose(order)), x.shape, order), shape)

    _expand = _to_copy

    def _permute(self, x: Expression, dims: Sequence[int]) -> np.ndarray:
        return self.tables[x].transpose(dims)

    def _slice(self, x: Expression, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> np.ndarray:
        return self.tables[x][(*[slice(None)] * (dim % len(x.shape)), slice(start, end, step))]

    def _flip(self, x: Expression, dims: Sequence[int]) -> np.ndarray:
        return np.flip(self.tables[x], tuple(dims))

    def _diagonal(self, x: Expression, offset: int = 0, dim1: int = 0, dim2: int = 1) -> np.ndarray:
        return np.diagonal(self.tables[x], offset, dim1, dim2)

    def _unfold(self, x: Expression, dimension: int, size: int, step: int) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(self.tables[x], size, dimension)
        return windows[(*[slice(None)] * (dimension % len(x.shape)), slice(None, None, step))]

    def _cat(self, tensors: Sequence[Expression], dim: int = 0) -> np.ndarray:
        parts = [own for own in tensors if 0 not in own.shape]
        return np.concatenate(
            [
                self.tables[own] if own.dtype == self._each.dtype else self._new(self.value(own), own.shape)
                for own in parts
            ],
            dim,
        )

    def _written(self, x: Expression, view: Expression, new: Expression) -> np.ndarray:
        """The view is taken again, of a table that numbers the places of `x`."""
        whole, own = self._each, self.tables
        self.tables = own | {x: np.arange(own[x].size).reshape(x.shape)}
        for self._each in in_order([view], known=[x]):
            self.tables[self._each] = self._lowered(self._each)
        places, self.tables, self._each = self.tables[view], own, whole
        result = np.array(own[x]).ravel()
        result[places] = own[new]
        return result.reshape(x.shape)

    def _addmm(self, x: Expression, mat1: Expression, mat2: Expression, **factors: Expression) -> np.ndarray:
        beta, alpha = (factors[name].args["value"] if name in factors else 1 for name in ("beta", "alpha"))
        terms = [scaled(term, alpha) for term in self._terms(mat1, mat2)]
        if beta:
            terms.insert(1, scaled(self.places.value(np.broadcast_to(self.tables[x], self._each.shape)), beta))
        return self._new(reduce(operator.add, terms))

    def _mm(self, x: Expression, mat2: Expression) -> np.ndarray:
        return self._new(reduce(operator.add, self._terms(x, mat2)))

    _bmm = _mm

    def _terms(self, left: Expression, right: Expression) -> list[Value]:
        """One for each run of the depth that depends on other states. Apart, the input's term leaves the loop."""
        a, b = self.tables[left], self.tables[right]
        are_weights = [self._is_weight(a), self._is_weight(b)]
        first, second = (self.places.weights if is_weight else self.places.value for is_weight in are_weights)
        depth = (a if are_weights[1] else b.swapaxes(-1, -2)).reshape(-1, a.shape[-1])[0]
        runs = self._runs(depth) if any(are_weights) else [slice(None)]
        return [first(a[..., run]) @ second(b[..., run, :]) for run in runs]

    def _is_weight(self, elements: np.ndarray) -> bool:
        source = self.places.only_source(elements)
        return bool(source and source.part)

    def _runs(self, depth: np.ndarray) -> list[slice]:
        runs, start = [], 0
        for _, own in groupby(self.places.owners(depth), lambda owner: self.places.sources[owner].states):
            runs.append(slice(start, start := start + len(list(own))))
        return runs if len(runs) <= _MOST_SPLITS else [slice(None)]

    def _convolution(
        self, input: Expression, weight: Expression, bias: Expression | None, **options: Any
    ) -> np.ndarray:
        x, shape = self.tables[input], self._each.shape
        runs = self._runs(x[0].reshape(x.shape[1], -1)[:, 0]) if options["groups"] == 1 else [slice(None)]
        y = convolved(self.places, x, self.tables[weight], runs, shape, **options)
        y = y if bias is None else y + self.value(bias)
        return self._new(y, order=[0, *range(2, len(shape)), 1])

    def _rand(self, generator: Any = None, **_: Any) -> np.ndarray:
        if generator:
            raise Lacking("a generator of its own. Seed with torch.manual_seed")
        noise = Noise(f"draw {next(self._draws)}", math.prod(self._each.shape), self._each.name == "randn")
        return self._new(value_of(self._builder.make(noise)))

    _randn = _rand

    def _check(self, x: Expression, expected: bool) -> np.ndarray:
        location = self._each.location
        refuse_where(self.value(x).astype(BOOL) != expected, OWN_CHECK + (f":\n  {location}" if location else "."))
        return self.tables[x]

    def _places_in(self, index: Expression, length: int) -> Value:
        places = self.value(index).astype(FLOAT)
        where = f"\n  {self._each.location}" if self._each.location else ""
        refuse_where((places < 0) | (places >= length), f"an index is outside 0 to {length - 1}. Mend the data.{where}")
        return places

    def _embedding(self, weight: Expression, indices: Expression, padding_idx: int = -1, **options: bool) -> np.ndarray:
        for name in filter(options.get, options):
            raise Lacking(name)
        (length, width), look_up = weight.shape, self._table_for(self._each)
        ids = self._places_in(indices, length).reshape(-1, 1)
        if look_up:
            rows = ops.concat(*(look_up(ids[number]) for number in range(ids.width))).reshape(-1, width)
        else:
            rows = picked(self.value(weight), broadcast_to(ids, (ids.width, width)), 0)
        return self._new(rows if padding_idx < 0 else ops.where(ids == padding_idx, ops.stop_gradient(rows), rows))

    def _within(self, table: np.ndarray, index: Expression, dim: int | None = None) -> np.ndarray:
        """An index may be smaller than the tensor."""
        return table[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]

    def _gather(self, x: Expression, dim: int, index: Expression, **_: Any) -> np.ndarray:
        lines = self.places.value(self._within(self.tables[x], index, dim := dim % len(x.shape)))
        return self._new(_along_one_axis(picked, dim, lines, self._places_in(index, x.shape[dim])))

    def _scatter(
        self, x: Expression, dim: int, index: Expression, reduce: str | None = None, **given: Expression
    ) -> np.ndarray:
        if reduce not in (None, "add"):
            raise Lacking(f"reduce={reduce}")
        dim, (source,) = dim % len(x.shape), given.values()
        table = np.array(self.tables[x])
        part, length = self._within(table, index, dim), x.shape[dim]
        old, places = self.places.value(part), self._places_in(index, length)
        given_terms = self.tables[source] if source.shape else np.broadcast_to(self.tables[source], index.shape)
        terms = _as(self.places.value(self._within(given_terms, index)), x.dtype)
        if reduce or self._each.name == "scatter_add":
            new = old + _along_one_axis(partial(_sum_at, length), dim, terms, places)
        else:
            new = _along_one_axis(_put_at, dim, old, places, terms)
            if source.learns and index.shape[dim] > 1:  # PyTorch gives a term a gradient even if it is overwritten.
                kept = _along_one_axis(_put_at, dim, old, places, ops.stop_gradient(terms))
                new = _with_gradient_of(new, kept + _along_one_axis(partial(_sum_at, length), dim, terms, places))
        part[...] = self._new(new, part.shape)
        return table

    _scatter_add = _scatter

    def _gradient_of(self, x: Expression, y: Expression) -> np.ndarray:
        return self._new(_with_gradient_of(self.value(x), self.value(y)))

    def _own_gradient(self, **args: tuple[Expression, ...]) -> np.ndarray:
        values, seeds, inputs, gradients = (
            [node_of(self.value(own)) for own in args[name]] for name in ("values", "seeds", "inputs", "gradients")
        )
        if (key := id(args["values"])) not in self._functions:
            rule, kept = Replayed.of(seeds, gradients)
            joined = node_of(ops.concat(*map(value_of, values)))
            self._functions[key] = value_of(compute(OwnGradient(rule, len(inputs)), joined, *inputs, *kept))
        start = sum(value.width for value in values[: self._each.part])
        return self._new(self._functions[key][start : start + values[self._each.part].width])

    def _matrices(
        self, each: Expression, batch: Sequence[int], transposed: bool = False, is_vector: bool = False
    ) -> Value:
        table = self.tables[each][..., None] if is_vector else self.tables[each]
        table = np.broadcast_to(table, (*batch, *table.shape[-2:])).reshape(-1, *table.shape[-2:])
        return self.places.value(table.swapaxes(1, 2) if transposed else table)

    def _result(self, value: Value, info: int) -> np.ndarray:
        """A matrix that cannot be factorised raises, so the operator's `info` is always 0."""
        if self._each.part not in (0, info):
            raise Lacking("its factors")
        return self._new(constant_of(self._builder, 0) if self._each.part else value)

    def _linalg_solve_ex(
        self, A: Expression, B: Expression, left: bool = True, is_vector: bool = False, **_: Any
    ) -> Any:
        if self._each.part:  # Only the check that it can be factorised is wanted.
            return self._result(ops.inv(self._matrices(A, A.shape[:-2], not left)), 3)
        batch = np.broadcast_shapes(A.shape[:-2], B.shape[: -1 if is_vector else -2])
        x = ops.solve(self._matrices(A, batch, not left), self._matrices(B, batch, not (left or is_vector), is_vector))
        return self._result(x if left else x.transpose(0, 2, 1), 3)

    def _linalg_solve_triangular(
        self, x: Expression, B: Expression, upper: bool, left: bool = True, unitriangular: bool = False, **_: Any
    ) -> np.ndarray:
        a, b = (self._matrices(own, self._each.shape[:-2], not left) for own in (x, B))
        a = ops.where(constant_of(self._builder, np.eye(x.shape[-1])), 1.0, a) if unitriangular else a
        found = solved_by_triangle(a, b, upper != left)
        return self._new(found if left else found.transpose(0, 2, 1))

    def _linalg_cholesky_ex(self, x: Expression, upper: bool = False, **_: Any) -> np.ndarray:
        a = self._matrices(x, x.shape[:-2], upper)
        factor = ops.cholesky(_with_gradient_of(a, 0.5 * (a + a.transpose(0, 2, 1))))  # PyTorch's is symmetric.
        return self._result(factor.transpose(0, 2, 1) if upper else factor, 1)

    def _linalg_slogdet(self, A: Expression) -> np.ndarray:
        if self._each.part > 1:
            raise Lacking("its factors")
        return self._new(sign_and_logdet(self._matrices(A, A.shape[:-2]))[self._each.part])


def _as(value: Value, dtype: torch.dtype) -> Value:
    """Whole numbers of fewer bits wrap round."""
    value = value.astype(FLOAT if dtype.is_floating_point else BOOL if dtype is torch.bool else WHOLE)
    if value.dtype != WHOLE or dtype is torch.int64:
        return value
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return value if most_of(value) <= (most if least else 0) else (value - least) % (most - least + 1) + least


def _with_gradient_of(value: Value, other: Value) -> Value:
    return value_of(compute(OwnGradient(_passed_on, 1), node_of(value), node_of(other)), value.shape)


def _passed_on(gradient: Node, y: Node, number: int) -> Node:
    return gradient


def _along_one_axis(function: Callable[..., Value], axis: int, *values: Value) -> Value:
    """A value has at most four axes, but a tensor any number."""
    first = values[0].shape
    lines = [
        shaped(own, (math.prod(own.shape[:axis]), own.shape[axis], math.prod(own.shape[axis + 1 :]))) for own in values
    ]
    found = function(*lines, 1)
    return shaped(found, (*first[:axis], found.shape[1], *first[axis + 1 :]))


def _put_at(old: Value, places: Value, terms: Value, axis: int) -> Value:
    if places.shape[axis] == 1:
        return ops.where(places == np.arange(old.shape[axis])[:, None], terms, old)
    return ops.put_along_axis(old, as_whole(places, old.shape[axis]), terms, axis)


def _sum_at(length: int, terms: Value, places: Value, axis: int) -> Value:
    if terms.dtype == FLOAT:
        return put_sum(terms, places, axis, length)
    return ops.sum(ops.where(places[:, :, None] == np.arange(length)[:, None], terms[:, :, None], 0), axis)


def _laid_out(elements: np.ndarray, shape: Sequence[int], order: Sequence[int]) -> np.ndarray:
    return elements.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).astype(int))
