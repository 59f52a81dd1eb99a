"""Which axes of a step's tensors are the rows, and which are a context's length.

A record has plain numbers, and 32 rows look like 32 columns. So each operator ties together the axes that it carries
through, and marks those that it works along. What is tied to the rows of x is rows; if that is marked, rows meet.
Then the rows become 1, and a length becomes the next capacity, with masks where the padding would count.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tnn.torch._refusals import Obstacle
from tnn.torch._translation.expressions import Expression, in_order
from tnn.torch._translation.graph import Graph
from tnn.torch._translation.operators import OPERATORS, Kind, axes_of, renamed

_SHORTEST = 16
_APART = "Keep the rows apart in the cell, and do that before or after the loop."


@dataclass(eq=False)
class Axis:
    size: int
    parts: tuple[Axis, ...] = ()  # What it is made of, outermost first; or the one that it is tied to.

    def factors(self) -> list[Axis]:
        while len(self.parts) == 1 and self.parts[0].parts:
            self.parts = self.parts[0].parts
        return [factor for part in self.parts for factor in part.factors()] if self.parts else [self] * (self.size != 1)


def factors_of(axes: Iterable[Axis]) -> list[Axis]:
    return [factor for axis in axes for factor in axis.factors()]


class Mark(NamedTuple):
    """An expression works along an axis. If it only sums or the like, `neutral` in some operands can pad that."""

    axis: Axis
    expression: Expression
    operands: tuple[tuple[str, int], ...] = ()  # Each one's name, and where it has the axis.
    neutral: float = 0


class Sizes:
    """Making it ties the axes, and adds to the graph's obstacles. `resize` then makes the shapes those of one row."""

    def __init__(self, graph: Graph, rows: int, is_guessed: bool, pads: bool) -> None:
        self.axes: dict[Expression, list[Axis]] = {}
        self.capacities: dict[Axis, int] = {}
        self._graph = graph
        self._each: Expression | None = None
        self._worked: list[Mark] = []
        self._summed: list[Mark] = []
        inputs = [each for each in (*graph.xs, *(old for old, _ in graph.state)) if each]
        for each in dict.fromkeys([*inputs, *graph.order, *(new for _, new in graph.state)]):
            self.axes[each] = [Axis(size) for size in each.shape]
        for self._each in graph.order:
            self._tie(self._each)
        for old, new in graph.state:
            self._alike(*[self.axes[each] for each in (new, old) if each and each.shape == new.shape])
        self.rows = self._find_rows(rows, is_guessed)
        self._refuse_meeting_rows()
        if pads and not graph.obstacles:
            self._find_lengths()

    def has_rows(self, each: Expression) -> bool:
        return self.rows in factors_of(self.axes[each])

    def shape_in_kernels(self, each: Expression) -> tuple[int, ...]:
        sizes = self.capacities | {self.rows: 1}
        return tuple(math.prod(sizes.get(own, own.size) for own in axis.factors()) for axis in self.axes[each])

    def resize(self) -> None:
        valid = {
            axis: Expression("given", {"constant": torch.arange(size) < axis.size}, (size,), torch.bool)
            for axis, size in self.capacities.items()
        }
        for each in self.axes:
            each.shape = self.shape_in_kernels(each)
        for axis, each, operands, neutral in self._summed:
            if mask := valid.get((*axis.factors(), axis)[0]):
                for name, place in operands:
                    own = each.args[name]
                    lined_up = mask.following(
                        "view", {"self": mask}, shape=mask.shape + (1,) * (len(own.shape) - 1 - place)
                    )
                    fill = Expression("constant", {"value": neutral}, (), own.dtype)
                    each.args = each.args | {
                        name: own.following("where", {"condition": lined_up, "self": own, "other": fill})
                    }
        self.axes |= {mask: [Axis(mask.shape[0])] for mask in valid.values()}

    def _find_rows(self, rows: int, is_guessed: bool) -> Axis:
        """Axis 0 of x has them. So has that of a result or a context, if it fits and nothing speaks against it.

        With a guess, x is like the rest, and they may be on axis 1.
        """
        graph, found = self._graph, Axis(rows)
        self._each = None
        for x in () if is_guessed else filter(None, graph.xs):
            self._same([self.axes[x][0]], [found])
        likely = filter(None, [*(new for _, new in graph.state), *graph.ys, *graph.contexts, *graph.xs])
        fitting = [own for each in likely for own in self.axes.get(each, [])[: 1 + is_guessed] if own.size == rows]
        if is_guessed and not any(self._may_be(axis, found) for axis in fitting):  # A check may sum over them.
            self._same(fitting[:1], [found])
        for axis in fitting:
            if self._may_be(axis, found):
                self._same([axis], [found])
        if len(factors := set(found.factors())) > 1:
            cuts = (
                each for each in graph.order if any(factors > set(own.factors()) > set() for own in self.axes[each])
            )
            blamed = next((each for each in cuts if each.location), graph.order[-1])
            graph.obstacles.append(blamed.refused("TNN takes each row on its own, but {} groups them", _APART))
        return next(iter(factors), found)

    def _may_be(self, axis: Axis, rows: Axis) -> bool:
        """Not if it is worked along, or if a tensor would then have the rows twice."""
        own, both = set(axis.factors()), {*axis.factors(), *rows.factors()}
        marked = factors_of(mark.axis for mark in (*self._worked, *self._summed))
        most = max(len(own), len(rows.factors()))
        counts = (sum(factor in both for factor in factors_of(axes)) for axes in self.axes.values())
        return own.isdisjoint([*marked, *rows.factors()]) and max(counts) <= most

    def _refuse_meeting_rows(self) -> None:
        graph, allowed = self._graph, set(self._graph.within_rows)
        for output in (each for each in graph.order if each.name == "own_gradient"):
            pairs = list(zip(output.args["inputs"], output.args["gradients"], strict=True))
            shared = [gradient for own, gradient in pairs if not self.has_rows(own) and graph.is_linear(gradient)]
            others = in_order([*output.args["values"], *(gradient for _, gradient in pairs if gradient not in shared)])
            allowed |= {each for each in in_order(shared) if each.name in ("sum", "mm", "bmm")}.difference(others)
            if self.rows.size > 1 and not self.has_rows(output) and len(shared) < len(pairs):
                problem = "TNN cannot give rows that share a tensor one backward that is not linear"
                graph.obstacles.append(Obstacle(problem, "Expand that tensor to the rows.", output.location))
        worked = [*self._worked, *(mark for mark in self._summed if mark.expression not in allowed)]
        meeting = [mark.expression for mark in worked if self.rows in mark.axis.factors()]
        doubled = {each for each in graph.order if factors_of(self.axes[each]).count(self.rows) > 1}
        meeting += [
            each
            for each in graph.order
            if each in doubled and each.location and doubled.isdisjoint(own for own in each.inputs if own.location)
        ]
        graph.obstacles += [
            each.refused("TNN takes each row on its own, but {} mixes rows, or picks some", _APART) for each in meeting
        ]
        if doubled and not meeting:
            graph.obstacles.append(
                Obstacle("TNN takes each row on its own, but a tensor has the rows on two axes", _APART)
            )
        for each in graph.order:
            if each.name in ("rand", "randn") and self.rows.size > 1 and not self.has_rows(each):
                remedy = "Draw them before the loop, or give them an axis for the rows."
                graph.obstacles.append(each.refused("TNN's rows cannot share the random numbers of {}", remedy))

    def _find_lengths(self) -> None:
        """An axis is one if it is summed over, a context has it, and no weight does."""
        graph = self._graph
        fixed = {
            self.rows,
            *factors_of(mark.axis for mark in self._worked),
            *factors_of(axis for x in graph.xs if x for axis in self.axes[x]),
        }
        fixed.update(factor for axis, *_ in self._summed if len(axis.factors()) > 1 for factor in axis.factors())
        of_contexts = set()
        for each in (each for each in graph.order if each.name in ("given", "own_gradient")):
            if each.name == "given" and (self.has_rows(each) or (self.rows.size == 1 and each in graph.from_contexts)):
                of_contexts.update(factors_of(self.axes[each]))
            elif each.learns or len(factors_of(self.axes[each])) > 1:
                fixed.update(factors_of(self.axes[each]))
        for axis in of_contexts.intersection(factors_of(axis for axis, *_ in self._summed)) - fixed:
            power = max(1 << (axis.size - 1).bit_length(), _SHORTEST)
            self.capacities[axis] = power * 3 // 4 if power > 4 * _SHORTEST and 4 * axis.size <= 3 * power else power

    def _same(self, first: Sequence[Axis], second: Sequence[Axis]) -> None:
        """Two ways to count through the same elements."""
        left, right = factors_of(first)[::-1], factors_of(second)[::-1]
        while left and right:
            if left[-1].parts or right[-1].parts:  # It has just been tied or cut.
                left, right = factors_of(left[::-1])[::-1], factors_of(right[::-1])[::-1]
            one, other = sorted([left[-1], right[-1]], key=lambda axis: -axis.size)
            if one is other:
                del left[-1], right[-1]
            elif other.size and one.size % other.size == 0:
                one.parts = (other, Axis(one.size // other.size))[: 1 + (one.size > other.size)]
            else:  # As from (6, 4) to (4, 6).
                sizes = [self._work(left.pop()), self._work(right.pop())]
                while sizes[0] != sizes[1] and (side := (left, right)[sizes[1] < sizes[0]]):
                    sizes[sizes[1] < sizes[0]] *= self._work(side.pop())

    def _work(self, *axes: Axis) -> int:
        self._worked += [Mark(axis, self._each) for axis in axes if self._each]
        return math.prod(axis.size for axis in axes)

    def _sum(self, axis: Axis, *operands: tuple[str, int], neutral: float = 0) -> None:
        assert self._each
        self._summed.append(Mark(axis, self._each, operands, neutral))

    def _alike(self, result: Sequence[Axis], *operands: Sequence[Axis]) -> None:
        """They broadcast to it."""
        for operand in operands:
            for own, other in zip(operand[::-1], result[::-1], strict=False):
                if own.size == other.size:
                    self._same([own], [other])
                elif own.size != 1:
                    self._work(own, other)

    def _but(self, result: Sequence[Axis], operand: Sequence[Axis], *dims: int) -> None:
        """Alike, but for the axes that are worked along."""
        worked = {dim % len(operand) for dim in dims if operand}
        self._work(*(axes[dim] for axes in (result, operand) for dim in worked))
        self._alike(*([axis for dim, axis in enumerate(axes) if dim not in worked] for axes in (result, operand)))

    def _tie(self, each: Expression) -> None:
        result, operands = self.axes[each], [self.axes[own] for own in each.inputs]
        kind, _, neutral = OPERATORS.get(each.name, (None, None, None))
        if kind is Kind.RESHAPE or (each.name == "slice" and each.shape == each.source.shape):
            each.name, each.args = "view", {"self": each.source}
            self._same(operands[0], result)
        elif kind is Kind.POINTWISE or each.name in ("_to_copy", "expand", "gradient_of"):
            self._alike(result, *operands)
        elif kind in (Kind.REDUCE, Kind.ALONG):
            source, dims = operands[0], axes_of(each.name, each.args, len(operands[0]))
            can_pad = neutral is not None and (
                math.isfinite(neutral) or each.source.dtype.is_floating_point or each in self._graph.within_rows
            )
            for dim in dims:
                if can_pad:
                    self._sum(source[dim], ("self", dim), neutral=neutral or 0)
                else:
                    self._work(source[dim])
            kept = [axis for dim, axis in enumerate(source) if dim not in dims or kind is Kind.ALONG]
            self._alike(result, kept) if kind is Kind.ALONG else self._same(kept, result)
        elif each.name == "unknown":
            self._alike(
                result, *(own for own, other in zip(operands, each.inputs, strict=True) if other.shape == each.shape)
            )
        elif operands:
            named = {name: self.axes[own] if isinstance(own, Expression) else own for name, own in each.args.items()}
            getattr(self, "_" + each.name.strip("_"))(result, **renamed(named))

    def _check(self, result: list[Axis], **_: Any) -> None:
        pass

    def _permute(self, result: list[Axis], x: list[Axis], dims: Sequence[int]) -> None:
        self._alike(result, [x[dim] for dim in dims])

    def _slice(self, result: list[Axis], x: list[Axis], dim: int = 0, **_: Any) -> None:
        self._but(result, x, dim)

    def _flip(self, result: list[Axis], x: list[Axis], dims: Sequence[int]) -> None:
        self._but(result, x, *dims)

    def _cat(self, result: list[Axis], tensors: Sequence[Expression], dim: int = 0) -> None:
        for own in (own for own in tensors if 0 not in own.shape):
            self._but(result, self.axes[own], dim)

    def _unfold(self, result: list[Axis], x: list[Axis], dimension: int, **_: Any) -> None:
        self._work(result[-1])
        self._but(result[:-1], x, dimension)

    def _diagonal(self, result: list[Axis], x: list[Axis], offset: int = 0, dim1: int = 0, dim2: int = 1) -> None:
        self._work(result[-1], x[dim1], x[dim2])
        self._alike(result[:-1], [axis for axis in x if axis not in (x[dim1], x[dim2])])

    def _written(self, result: list[Axis], x: list[Axis], view: list[Axis], new: list[Axis]) -> None:
        self._alike(result, x)
        self._alike(view, new)

    def _mm(self, result: list[Axis], x: list[Axis], mat2: list[Axis], name: str = "self") -> None:
        self._alike(result[:-1], x[:-1])
        self._alike([*result[:-2], x[-1], result[-1]], mat2)
        self._sum(x[-1], (name, len(x) - 1), ("mat2", len(x) - 2))

    _bmm = _mm

    def _addmm(self, result: list[Axis], x: list[Axis], mat1: list[Axis], mat2: list[Axis], **_: Any) -> None:
        self._mm(result, mat1, mat2, "mat1")
        self._alike(result, x)

    def _convolution(
        self, result: list[Axis], input: list[Axis], weight: list[Axis], bias: Any, **options: Any
    ) -> None:
        self._work(*weight, *(bias or ()))
        if len(input) == 3 and input[2].size == result[2].size and options["stride"] == (1,):
            self._but(result, input, 1)
            self._sum(input[2], ("input", 2))
        else:
            self._but(result, input, *range(1, len(input)))

    def _embedding(self, result: list[Axis], weight: list[Axis], indices: list[Axis], **_: Any) -> None:
        self._work(weight[0])
        self._alike(result, [*indices, weight[1]])

    def _gather(self, result: list[Axis], x: list[Axis], dim: int, index: list[Axis], **_: Any) -> None:
        self._alike(result, index)
        self._work(x[dim])
        self._alike(*([axis for axis in axes if axis is not axes[dim]] for axes in (index, x)))

    def _scatter(self, result: list[Axis], x: list[Axis], dim: int, index: list[Axis], src: Any = (), **_: Any) -> None:
        self._alike(result, x)
        self._alike(index, src)
        self._but(x, index, dim)
        self._work(*(own for own, other in zip(x, index, strict=True) if own.size != other.size))

    _scatter_add = _scatter

    def _own_gradient(self, result: list[Axis], **args: Sequence[Expression]) -> None:
        assert self._each
        self._alike(result, self.axes[args["values"][self._each.part]])
        for pair in zip(args["values"] + args["inputs"], args["seeds"] + args["gradients"], strict=True):  # type: ignore[operator]
            self._alike(*map(self.axes.__getitem__, pair))

    def _linalg_slogdet(self, result: list[Axis], **args: Any) -> None:
        matrix = args["A" if "A" in args else "x"]
        self._work(*matrix[-2:], *result[len(matrix) - 2 :])
        self._alike(result[: len(matrix) - 2], matrix[:-2])

    _linalg_cholesky_ex = _linalg_slogdet

    def _linalg_solve_ex(self, result: list[Axis], B: list[Axis], left: bool = True, **args: Any) -> None:
        assert self._each
        if self._each.part:
            return self._linalg_slogdet(result, **args)
        a, is_vector = args["A" if "A" in args else "x"], _solves_for_a_vector(self._each)
        self._work(*a[-2:])
        self._but(result, [*[Axis(1)] * (len(result) - len(B)), *B], -1 if is_vector or not left else -2)
        self._alike(result[: -1 if is_vector else -2], a[:-2])

    _linalg_solve_triangular = _linalg_solve_ex


def _solves_for_a_vector(each: Expression) -> bool:
    """PyTorch tells by the real shapes, so this notes the answer before those change."""
    a, b = each.inputs
    if "is_vector" not in each.args:
        each.args = each.args | {
            "is_vector": each.name == "_linalg_solve_ex" and (len(b.shape) == 1 or b.shape == a.shape[:-1])
        }
    return each.args["is_vector"]
