"""The OpenCL form of each primitive that a sweep computes, and the source of a sweep.

Source holds widths and pitches, but no names, positions or numbers of rows: those come at run time, from the table `at`
and the feed. So equal layers share a kernel, and nothing that a user wrote reaches the compiler.

A sweep's source may use the step `t`, the row `b`, and `site`, which is t * rows + b.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tnn._backends.interface import hash_name
from tnn._plan.commands import Sweep
from tnn._plan.stores import View
from tnn._primitives import arithmetic, functions, parameters, reductions, slicing, time
from tnn._primitives.node import Node


def literal(number: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if np.isfinite(single):
        return f"{float(single):.9e}f"
    return "NAN" if np.isnan(single) else "-INFINITY" if single < 0 else "INFINITY"


@dataclass
class Operands:
    """The buffers and run-time numbers that one kernel's source refers to."""

    spaces: list[str] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    _positions: dict[Hashable, int] = field(default_factory=dict)

    def numbers(self, key: Hashable, *numbers: int) -> int:
        if key not in self._positions:
            self._positions[key] = len(self.table)
            self.table += numbers
        return self._positions[key]

    def pointer(self, key: Hashable, space: str, origin: int) -> str:
        if space not in self.spaces:
            self.spaces.append(space)
        return f"space{self.spaces.index(space)} + at[{self.numbers(key, origin)}]"

    def start(self, view: View) -> str:
        """The address of the view's first element."""
        return f"{self.pointer(view.store, view.store.space, view.origin - view.column)} + {view.column}"

    def row(self, view: View) -> str:
        """Its address for this site."""
        site = "(long)b" if view.store.transient else f"(site - {view.shift}L * rows)" if view.shift else "site"
        return f"{self.start(view)} + {site} * {view.store.pitch}"


class Reduction(NamedTuple):
    """A row's last vector overlaps the one before, and `fresh` marks the lanes that do not."""

    start: str
    step: str
    finish: str


class SweepSource:
    """`setup` runs once a row. `body` runs for each vector of columns, given `start`, its first column."""

    def __init__(self, sweep: Sweep, operands: Operands, v: int) -> None:
        self.sweep = sweep
        self.operands = operands
        self.count = min(sweep.width, v)
        self.names = {node: f"v{number}" for number, node in enumerate(sweep.nodes)}
        self.setup: list[str] = []
        self.body = [f"const int j = min(start, {sweep.width - self.count});"]
        self.finish: list[str] = []
        for node in sweep.nodes:
            form = SweepSource._loaded if node in sweep.loads else FORMS[type(node.primitive)]
            if isinstance(form, Reduction):
                self._reduce(node, form)
            else:
                expression = (
                    form.format(*self._args(node)) if isinstance(form, str) else form(self, node, node.primitive)
                )
                (self.setup if node.width == 1 else self.body).append(f"const vec {self.names[node]} = {expression};")

    def along_row(self, first: str = "0", last: str | None = None) -> list[str]:
        """The whole sweep of one site, or of some of its columns."""
        setup, body, finish = list(self.setup), list(self.body), list(self.finish)
        for number, (node, view) in enumerate(self.sweep.writes):
            setup.append(f"__global float *const to{number} = {self.operands.row(view)};")
            if node.width == 1:
                finish.append(f"if (LANE == 0) *to{number} = first_lane({self.names[node]});")
            else:
                body.append(f"store_part(to{number} + j, {self.names[node]}, {self.count});")
        if self.sweep.width == 1:
            return setup + finish
        loop = f"for (int start = {first} + LANE * V; start < {last or self.sweep.width}; start += LANES * V)"
        return [*setup, '_Pragma("unroll 1")', *block(loop, body), *finish]

    def _args(self, node: Node) -> list[str]:
        return [self.names[argument] for argument in node.args]

    def _reduce(self, node: Node, form: Reduction) -> None:
        name = self.names[node]
        if not self.finish:
            self.body.append(f"const ivec fresh = (j + LANE_NUMBERS >= start) & (LANE_NUMBERS < {self.count});")
        self.setup.append(f"vec {name} = {form.start};")
        self.body.append(f"{name} = {form.step.format(name, *self._args(node))};")
        self.finish.append(f"{name} = {form.finish}({name}, shared);")

    def _load(self, node: Node, address: str, condition: str | None = None) -> str:
        """From an address that holds for the whole row; zeros unless the condition, which may guard it, holds."""
        name = self.names[node]
        self.setup += [f"const bool {name}_found = {condition};"] if condition else []
        self.setup.append(f"__global const float *const {name}_from = {address};")
        loaded = f"(vec)*{name}_from" if node.width == 1 else f"load_part({name}_from + j, {self.count})"
        return f"{name}_found ? {loaded} : (vec)0.0f" if condition else loaded

    def _loaded(self, node: Node, primitive: object) -> str:
        view = self.sweep.loads[node]
        found = f"finds(chunk, site, {view.shift}, {int(view.crosses_chunks)})" if view.shift else None
        return self._load(node, self.operands.row(view), found)

    def _vector(self, node: Node, primitive: parameters.Vector) -> str:
        return self._load(node, self.operands.start(self.sweep.operands[node].part(primitive.start, node.width)))

    def _gather(self, node: Node, primitive: parameters.Gather) -> str:
        index = f"first_lane({self._args(node)[0]})"
        row = f"({self.names[node]}_found ? (long){index} : 0) * {node.width}"
        address = f"{self.operands.start(self.sweep.operands[node])} + {row}"
        return self._load(node, address, f"is_index({index}, {primitive.limit})")

    def _one_hot(self, node: Node, primitive: parameters.OneHot) -> str:
        return f"to_vec({_columns(node)}) == {self._args(node)[0]} ? (vec)1.0f : (vec)0.0f"

    def _regroup(self, node: Node, primitive: slicing.Regroup) -> str:
        terms, position = len(primitive.table[0]), self.operands.numbers(node, *np.ravel(primitive.table).tolist())
        table = f"at + {position}" + (f" + j * {terms}" if node.width > 1 else "")
        source, count = self.operands.row(self.sweep.operands[node]), min(node.width, self.count)
        loaded = f"load_regrouped({source}, {table}, {terms}, {count})"
        return f"first_lane({loaded})" if node.width == 1 else loaded

    def _draw_mask(self, node: Node, primitive: parameters.DrawMask) -> str:
        mask, name = primitive.mask, self.names[node]
        key = self.operands.numbers(mask, hash_name(mask.name))
        row = f"(int)first_lane({self._args(node)[0]})" if node.args else "global_row(chunk, b)"
        self.setup.append(f"const uint {name}_bits = row_bits(chunk, at[{key}], {'0' if mask.locked else 't'}, {row});")
        return f"draw_mask({name}_bits, {_columns(node)}, {mask.threshold}u, {literal(mask.gain)})"


def _columns(node: Node) -> str:
    return "(ivec)0" if node.width == 1 else "j + LANE_NUMBERS"


# An expression of the arguments, a reduction, or a function from (source, node, primitive) to an expression.
FORMS: dict[type, str | Reduction | Callable[..., str]] = {
    arithmetic.Constant: lambda source, node, primitive: literal(primitive.number),
    arithmetic.Add: "{0} + {1}",
    arithmetic.Subtract: "{0} - {1}",
    arithmetic.Negate: "-{0}",
    arithmetic.Multiply: "{0} * {1}",
    arithmetic.Chain: "{0} != 0.0f ? {0} * {1} : (vec)0.0f",
    arithmetic.Divide: "{0} / {1}",
    arithmetic.Greater: "{0} > {1} ? (vec)1.0f : (vec)0.0f",
    arithmetic.AtLeast: "{0} >= {1} ? (vec)1.0f : (vec)0.0f",
    arithmetic.Equal: "{0} == {1} ? (vec)1.0f : (vec)0.0f",
    arithmetic.Where: "{0} != 0.0f ? {1} : {2}",
    arithmetic.Maximum: "larger({0}, {1})",
    arithmetic.Widen: "{0}",
    arithmetic.StopGradient: "{0}",
    functions.Exp: "fast_exp({0})",
    functions.Log: "fast_log({0})",
    functions.Sqrt: "sqrt({0})",
    functions.Abs: "fabs({0})",
    functions.Sin: "BY_SIZE(sin, {0})",
    functions.Cos: "BY_SIZE(cos, {0})",
    functions.Sigmoid: "fast_sigmoid({0})",
    functions.Tanh: "fast_tanh({0})",
    functions.Softplus: "fast_softplus({0})",
    reductions.RowSum: Reduction("0.0f", "{0} + (fresh ? {1} : (vec)0.0f)", "team_sum"),
    reductions.RowMax: Reduction("-INFINITY", "larger({0}, fresh ? {1} : {0})", "team_max"),
    slicing.Regroup: SweepSource._regroup,
    parameters.Vector: SweepSource._vector,
    parameters.Gather: SweepSource._gather,
    parameters.OneHot: SweepSource._one_hot,
    parameters.DrawMask: SweepSource._draw_mask,
    time.Found: lambda source, node, primitive: f"(float)finds(chunk, site, {primitive.offset}, true)",
    time.Emitted: "(float)is_emitted(chunk, site)",
    time.PortCopy: "{0}",
}


def block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"    {line}" for line in lines), "}"]
