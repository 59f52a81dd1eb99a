"""The OpenCL C form of each primitive that a fusion computes, and the statements that compute a fusion's nodes."""

from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from tnn._codegen.operands import Operands, literal
from tnn._plan.commands import Fusion
from tnn._primitives import arithmetic, axes, by_row, factors, functions, indexing, parameters, reductions, time, whole
from tnn._primitives.node import Node
from tnn._primitives.parameters import hash_name
from tnn._primitives.pattern import Pattern, row_major


class Reduction(NamedTuple):
    """A run's last vector overlaps the one before, and `fresh` marks the lanes that do not."""

    start: str
    step: str
    finish: str  # What joins a work-group's threads.
    scalar: str  # The step, for floats.


class FusionSource:
    """A row's columns are a nest of loops, with these `sizes` and the counters i0, i1 and so on.

    The last loop takes a vector at a time, from `start`, and `j` is that vector's first column in the row. Each node is
    computed in the outermost loop that it can be: `levels[0]` runs once a row, and `levels[-1]` for each vector.
    A reduction stands for its terms here. Whoever writes it adds them up.
    """

    def __init__(self, fusion: Fusion, operands: Operands, v: int, sizes: Iterable[int] = ()) -> None:
        self.fusion, self.operands, self.v = fusion, operands, v
        self.sizes = list(sizes) or [fusion.width]
        self.units = row_major(self.sizes)
        run, last = self.sizes[-1], f"i{len(self.sizes) - 1}"
        self.count = min(run, v)
        self.names = {node: f"v{number}" for number, node in enumerate(fusion.nodes)}
        self.levels: list[list[str]] = [[] for _ in range(len(self.sizes) + 1)]
        self.setup, self.body = self.levels[0], self.levels[-1]
        first = f"min(start, {run - self.count})" if run % self.count else "start"
        self.body += f"const int {last} = {first};", f"const int j = {self.sum_of(self.units)};"
        self._level: dict[Node, int] = {}
        for node in fusion.nodes:
            form = FusionSource._loaded if node in fusion.loads else FORMS[type(node.primitive)]
            if isinstance(form, Reduction):
                self.names[node] = self._args(node)[0]
                continue
            if isinstance(form, str):
                self._level[node] = max((self._level[argument] for argument in node.inline), default=0)
                expression = form.format(*self._args(node))
            else:
                self._level[node] = 0 if node.width == 1 or form is _constant else len(self.sizes)
                expression = form(self, node, node.primitive)
            self.levels[self._level[node]].append(f"const vec {self.names[node]} = {expression};")

    def sum_of(self, factors: Iterable[int]) -> str:
        """The counters, each times its factor."""
        return " + ".join(f"i{number} * {factor}" for number, factor in enumerate(factors) if factor) or "0"

    def factors(self, pattern: Pattern, field: str = "stride") -> list[int] | None:
        """How far each counter moves a pattern, if each loop lies within one of its dims."""
        found = []
        for size, unit in zip(self.sizes, self.units, strict=True):
            own, dim = next(((own, dim) for own, dim in pattern.placed() if own <= unit), (1, None))
            if dim and (unit % own or own * dim.size % (unit * size)):
                return None
            found.append(unit // own * getattr(dim, field, 0))
        return found

    def _args(self, node: Node) -> list[str]:
        return [self.names[argument] for argument in node.inline]

    def _exact(self, node: Node, primitive: whole.Exact) -> str:
        used = 1 if node.width == 1 else self.count
        found = f"exact(EXACT_{primitive.operation.name}, {primitive.limb}, {used}, {', '.join(self._args(node))})"
        return f"first_lane({found})" if node.width == 1 else found

    def _pick(self, node: Node, primitive: indexing.Pick) -> str:
        given = f"{self.operands.row(self.fusion.gathered[node.args[0]])}, {self._args(node)[0]}"
        sizes = f"{primitive.length}, {primitive.count}, {primitive.inner}"
        return (
            f"first_lane(pick({given}, 0, 1, {sizes}))"
            if node.width == 1
            else f"pick({given}, j, {self.count}, {sizes})"
        )

    def _spread(self, node: Node, primitive: axes.Spread) -> str:
        pattern, name, view = primitive.pattern, self.names[node], self.fusion.gathered[node.args[0]]
        self.setup.append(f"__global const float *const {name}_from = {self.operands.row(view)} + {pattern.start};")

        def read(column: str, back: str, load: str, zero: str) -> str:
            if not isinstance(primitive, axes.Window):
                return load.format(f"{name}_from + {column}")
            back = f"({pattern.offset} + {back})"
            loaded = load.format(f"{self.operands.earlier(view, pattern.start, f'{name}_from', back)} + {column}")
            guard = self.operands.guard(back, primitive.offsets[0], primitive.crosses_chunks)
            return f"{guard} ? {loaded} : {zero}" if guard else loaded

        size, stride, back = pattern.dims[-1] if pattern.dims else (self.sizes[-1], 0, 0)
        if self.count > 1 and (back or stride not in (0, 1) or not self._holds_vectors(size)):
            each = read(_digits(pattern, "stride", "j + i"), _digits(pattern, "back", "j + i"), "*({})", "0.0f")
            self.body.append(f"lanes {name}_lanes = {{(vec)0.0f}};")
            self.body.append(f"for (int i = 0; i < {self.count}; i++) {name}_lanes.lane[i] = {each};")
            return f"{name}_lanes.all"
        load = f"load_part({{}}, {self.count})" if stride == 1 else "(vec)*({})"
        strides, backs = self.factors(pattern), self.factors(pattern, "back")
        if strides is None or backs is None:
            return read(_digits(pattern, "stride", "j"), _digits(pattern, "back", "j"), load, "(vec)0.0f")
        moving = (number + 1 for number, moves in enumerate(zip(strides, backs, strict=True)) if any(moves))
        self._level[node] = max(moving, default=0)
        return read(self.sum_of(strides), self.sum_of(backs), load, "(vec)0.0f")

    def _holds_vectors(self, size: int) -> bool:
        """Whether no vector crosses from one run of this many columns into the next."""
        return size % self.sizes[-1] == 0 or size % self.v == self.sizes[-1] % self.v == 0

    def _take(self, node: Node, primitive: axes.Take) -> str:
        starts = np.cumsum([len(primitive.table) + 1, *map(len, primitive.table)])
        table = self.operands.whole_numbers(node, [*starts.tolist(), *primitive.pairs()[1].tolist()])
        source = self.operands.row(self.fusion.gathered[node.args[0]])
        arguments = f"{source}, {table}, {len(primitive.table)}, {primitive.length}, {primitive.inner}"
        if node.width == 1:
            return f"first_lane(take({arguments}, 0, 1))"
        return f"{'take' if self._holds_vectors(primitive.inner) else 'take_each'}({arguments}, j, {self.count})"

    def _table(self, node: Node, primitive: arithmetic.Table) -> str:
        with np.errstate(over="ignore"):
            return self._load(node, self.operands.floats(node, np.array(primitive.numbers, np.float32)))

    def _load(self, node: Node, address: str, condition: str | None = None) -> str:
        """From an address that holds for the whole row; zeros unless the condition, which may guard it, holds."""
        name = self.names[node]
        self.setup += [f"const bool {name}_found = {condition};"] if condition else []
        self.setup.append(f"__global const float *const {name}_from = {address};")
        loaded = f"(vec)*{name}_from" if node.width == 1 else f"load_part({name}_from + j, {self.count})"
        return f"{name}_found ? {loaded} : (vec)0.0f" if condition else loaded

    def _loaded(self, node: Node, primitive: object) -> str:
        view = self.fusion.loads[node]
        found = self.operands.guard(view.shift, view.shift, view.crosses_chunks) if view.shift else None
        return self._load(node, self.operands.row(view), found)

    def _vector(self, node: Node, primitive: parameters.Vector) -> str:
        return self._load(node, self.operands.start(self.fusion.operands[node].part(primitive.start, node.width)))

    def _context(self, node: Node, primitive: by_row.Context) -> str:
        return self._load(node, self.operands.row(self.fusion.operands[node]))

    def _state_seed(self, node: Node, primitive: by_row.StateSeed) -> str:
        which = f"(t - row_end(chunk, b) + {primitive.steps})"
        address = f"{self.operands.row(self.fusion.operands[node])} + (long){which} * {node.width}"
        return self._load(node, address, f"(uint){which} < {primitive.steps}")

    def _gather(self, node: Node, primitive: parameters.Gather) -> str:
        index, found = f"first_lane({self._args(node)[0]})", f"{self.names[node]}_found"
        self.setup.append(f"const bool {found} = is_index({index}, {primitive.limit});")
        return f"{found} ? {self.looked_up(node, f'({found} ? (long){index} : 0)')} : (vec)0.0f"

    def looked_up(self, node: Node, row: str) -> str:
        return self._load(node, f"{self.operands.start(self.fusion.operands[node])} + {row} * {node.width}")

    def _one_hot(self, node: Node, primitive: parameters.OneHot) -> str:
        return f"to_vec({_columns(node)}) == {self._args(node)[0]} ? (vec)1.0f : (vec)0.0f"

    def _draw_mask(self, node: Node, primitive: parameters.DrawMask) -> str:
        mask = primitive.mask
        bits = self._row_bits(node, mask.name, mask.locked)
        return f"draw_mask({bits}, {_columns(node)}, {mask.threshold}u, {literal(mask.gain)})"

    def _noise(self, node: Node, primitive: parameters.Noise) -> str:
        bits = self._row_bits(node, primitive.key, locked=False)
        return f"draw_{'normal' if primitive.normal else 'uniform'}({bits}, 2 * ({_columns(node)}))"

    def _row_bits(self, node: Node, name: str, locked: bool) -> str:
        row, bits = f"(int)first_lane({self._args(node)[0]})" if node.args else None, f"{self.names[node]}_bits"
        self.setup.append(f"const uint {bits} = {self.operands.row_bits(hash_name(name), locked, row)};")
        return bits


def routine_call(fusion: Fusion, operands: Operands) -> str:
    ((node, target),) = fusion.writes
    rows = map(operands.row, [target, *(fusion.gathered[argument] for argument in node.args)])
    return f"{FORMS[type(node.primitive)]}({', '.join([*rows, *(str(int(n)) for n in astuple(node.primitive))])});"


def _constant(source: FusionSource, node: Node, primitive: arithmetic.Constant) -> str:
    return literal(primitive.number)


def _columns(node: Node) -> str:
    return "(ivec)0" if node.width == 1 else "j + LANE_NUMBERS"


def _digits(pattern: Pattern, field: str, column: str) -> str:
    """How far a pattern has moved at a column."""
    moving = [(unit, dim.size, getattr(dim, field)) for unit, dim in pattern.placed() if getattr(dim, field)]
    return " + ".join(f"(int)((uint)({column}) / {unit} % {size}) * {pace}" for unit, size, pace in moving) or "0"


_SUM = Reduction("0.0f", "{0} + (fresh ? {1} : (vec)0.0f)", "work_group_sum", "{0} + {1}")
_MAX = Reduction("-INFINITY", "larger({0}, fresh ? {1} : {0})", "work_group_max", "larger1({0}, {1})")

# An expression of the arguments, a routine's name, a reduction, or a function of (source, node, primitive).
FORMS: dict[type, str | Reduction | Callable[..., str]] = {
    arithmetic.Constant: _constant,
    arithmetic.Table: FusionSource._table,
    arithmetic.Add: "{0} + {1}",
    arithmetic.Subtract: "{0} - {1}",
    arithmetic.Negate: "-{0}",
    arithmetic.Multiply: "{0} * {1}",
    arithmetic.ChainRule: "{0} != 0.0f ? {0} * {1} : {0}",
    arithmetic.Divide: "{0} / {1}",
    arithmetic.Power: "pow({0}, {1})",
    arithmetic.Log: "fast_log({0})",
    arithmetic.Floor: "round_down({0})",
    arithmetic.Fmod: "float_remainder({0}, {1})",
    arithmetic.Greater: "{0} > {1} ? (vec)1.0f : (vec)0.0f",
    arithmetic.AtLeast: "{0} >= {1} ? (vec)1.0f : (vec)0.0f",
    arithmetic.Equal: "{0} == {1} ? (vec)1.0f : (vec)0.0f",
    arithmetic.Where: "{0} != 0.0f ? {1} : {2}",
    arithmetic.Maximum: "larger({0}, {1})",
    arithmetic.Widen: "{0}",
    arithmetic.Copy: "{0}",
    arithmetic.AsIndex: "{0}",
    arithmetic.StopGradient: "{0}",
    arithmetic.OwnGradient: "{0}",
    whole.Exact: FusionSource._exact,
    functions.Exp: "fast_exp({0})",
    functions.Expm1: "fast_expm1({0})",
    functions.Log1p: "fast_log1p({0})",
    functions.Erf: "fast_erf({0})",
    functions.Sqrt: "sqrt({0})",
    functions.Abs: "fabs({0})",
    functions.Sin: "SIN({0})",
    functions.Cos: "COS({0})",
    functions.Arctan: "fast_atan({0})",
    functions.Sigmoid: "fast_sigmoid({0})",
    functions.Tanh: "fast_tanh({0})",
    functions.Softplus: "fast_softplus({0})",
    reductions.RowSum: _SUM,
    reductions.RowMax: _MAX,
    reductions.SegmentSum: _SUM,
    axes.ReduceSum: _SUM,
    axes.ReduceMax: _MAX,
    axes.RunningSum: _SUM,
    axes.Spread: FusionSource._spread,
    axes.Window: FusionSource._spread,
    axes.Take: FusionSource._take,
    indexing.Pick: FusionSource._pick,
    indexing.PutSum: "put_sum",
    indexing.LastPut: "last_put",
    indexing.ArgSort: "arg_sort",
    factors.Cholesky: "cholesky",
    factors.FactorLu: "factor_lu",
    factors.SolveLu: "solve_lu",
    factors.SolveTriangular: "solve_triangular",
    by_row.Context: FusionSource._context,
    by_row.StateSeed: FusionSource._state_seed,
    by_row.StepTotal: _SUM,
    parameters.Vector: FusionSource._vector,
    parameters.Gather: FusionSource._gather,
    parameters.OneHot: FusionSource._one_hot,
    parameters.DrawMask: FusionSource._draw_mask,
    parameters.Noise: FusionSource._noise,
    time.Found: lambda source, node, primitive: f"(float){source.operands.finds(primitive.offset)}",
    time.Emitted: lambda source, node, primitive: f"(float){source.operands.is_emitted()}",
    time.PortCopy: "{0}",
}
