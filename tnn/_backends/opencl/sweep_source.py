"""The OpenCL form of each pointwise primitive, and the source of a sweep.

Source holds widths and pitches, but no names and no positions: those come at run time, from the table `at`.
So equal layers share a kernel, and nothing that a user wrote reaches the compiler.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from tnn._backends.interface import hash_name
from tnn._plan.commands import Sweep
from tnn._plan.stores import View
from tnn._primitives.value import Value

ARITHMETIC = {
    "copy": "{0}",
    "stop": "{0}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negate": "-{0}",
    "exp": "fast_exp({0})",
    "log": "fast_log({0})",
    "sqrt": "sqrt({0})",
    "abs": "fabs({0})",
    "tanh": "fast_tanh({0})",
    "sigmoid": "fast_sigmoid({0})",
    "softplus": "fast_softplus({0})",
    "maximum": "larger({0}, {1})",
    "greater": "{0} > {1} ? (vec)1.0f : (vec)0.0f",
    "where": "{0} != 0.0f ? {1} : {2}",
    "chain": "{0} != 0.0f ? {0} * {1} : (vec)0.0f",
}
# Start, step and finish. A row's last vector overlaps the one before, and `fresh` marks the lanes that do not.
REDUCTIONS = {
    "row_sum": ("0.0f", "{0} + (fresh ? {1} : (vec)0.0f)", "team_sum"),
    "row_max": ("-INFINITY", "larger({0}, fresh ? {1} : {0})", "team_max"),
}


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
    _slots: dict[Hashable, int] = field(default_factory=dict)

    def numbers(self, key: Hashable, *numbers: int) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.table)
            self.table += numbers
        return self._slots[key]

    def pointer(self, key: Hashable, space: str, origin: int) -> str:
        if space not in self.spaces:
            self.spaces.append(space)
        return f"space{self.spaces.index(space)} + at[{self.numbers(key, origin)}]"

    def start(self, view: View) -> str:
        """The address of the view's first element."""
        return f"{self.pointer(view.store, view.store.space, view.origin - view.column)} + {view.column}"

    def row(self, view: View, offset: int = 0) -> str:
        """Its address at step t - offset, row b."""
        step = f"(t - {offset})" if offset else "t"
        row = "(long)b" if view.store.transient else f"((long){step} * rows + b)"
        return f"{self.start(view)} + {row} * {view.store.pitch}"


class SweepSource:
    """`setup` runs once a row. `body` runs for each vector of columns, given `start`, its first column."""

    def __init__(self, sweep: Sweep, operands: Operands, v: int) -> None:
        self.sweep = sweep
        self.operands = operands
        self.count = min(sweep.width, v)
        self.names = {value: f"v{number}" for number, value in enumerate(sweep.values)}
        self.setup: list[str] = []
        self.body = [f"const int j = min(start, {sweep.width - self.count});"]
        self.finish: list[str] = []
        for value in sweep.values:
            if value.op in REDUCTIONS and value not in sweep.stored:
                self._reduce(value)
            else:
                line = f"const vec {self.names[value]} = {self._expression(value)};"
                (self.setup if value.width == 1 else self.body).append(line)

    def along_row(self, first: str = "0", last: str | None = None) -> list[str]:
        """The whole sweep of row b at step t, or of some of its columns."""
        setup, body, finish = list(self.setup), list(self.body), list(self.finish)
        for number, (value, view) in enumerate(self.sweep.writes):
            setup.append(f"__global float *const to{number} = {self.operands.row(view)};")
            if value.width == 1:
                finish.append(f"if (LANE == 0) *to{number} = first_lane({self.names[value]});")
            else:
                body.append(f"store_part(to{number} + j, {self.names[value]}, {self.count});")
        if self.sweep.width == 1:
            return setup + finish
        loop = f"for (int start = {first} + LANE * V; start < {last or self.sweep.width}; start += LANES * V)"
        return [*setup, '_Pragma("unroll 1")', *block(loop, body), *finish]

    def _reduce(self, value: Value) -> None:
        name, (start, step, finish) = self.names[value], REDUCTIONS[value.op]
        if not self.finish:
            self.body.append(f"const ivec fresh = (j + LANE_NUMBERS >= start) & (LANE_NUMBERS < {self.count});")
        self.setup.append(f"vec {name} = {start};")
        self.body.append(f"{name} = {step.format(name, self.names[value.args[0]])};")
        self.finish.append(f"{name} = {finish}({name}, shared);")

    def _expression(self, value: Value) -> str:
        sweep, operands, name = self.sweep, self.operands, self.names[value]
        column = "0" if value.width == 1 else "j"
        if value in sweep.stored:
            return self._load(value, operands.row(sweep.loads[value]))
        args = [self.names[argument] for argument in value.args if argument in self.names]
        match value.op:
            case "constant":
                return literal(value.attr)
            case "vector":
                return self._load(value, operands.start(sweep.tables[value]))
            case "found":
                return f"(float)finds(chunk, t, b, {value.attr}, true)"
            case "emitted":
                return "(float)is_emitted(chunk, t, b)"
            case "shift":
                offset, crosses = value.attr.offset, int(value.attr.crosses_chunks)
                self.setup.append(f"const bool {name}_found = finds(chunk, t, b, {offset}, {crosses});")
                return f"{name}_found ? {self._load(value, operands.row(sweep.loads[value], offset))} : (vec)0.0f"
            case "gather":
                self.setup.append(f"const bool {name}_found = is_index(first_lane({args[0]}), {value.attr.shape[0]});")
                row = f"({name}_found ? (long)first_lane({args[0]}) : 0) * {value.width}"
                loaded = self._load(value, f"{operands.start(sweep.tables[value])} + {row}")
                return f"{name}_found ? {loaded} : (vec)0.0f"
            case "one_hot":
                columns = "(vec)0.0f" if value.width == 1 else "to_vec(j + LANE_NUMBERS)"
                return f"{columns} == {args[0]} ? (vec)1.0f : (vec)0.0f"
            case "regroup":
                terms, slot = len(value.attr[0]), operands.numbers(value, *np.ravel(value.attr).tolist())
                table, count = f"at + {slot} + {column} * {terms}", min(value.width, self.count)
                loaded = f"load_regrouped({operands.row(sweep.loads[value])}, {table}, {terms}, {count})"
                return f"first_lane({loaded})" if value.width == 1 else loaded
            case "mask":
                mask = value.attr
                key = operands.numbers(mask, hash_name(mask.name))
                row = f"(int)first_lane({args[0]})" if args else "chunk[FIRST_ROW] + b"
                self.setup.append(
                    f"const uint {name}_bits = row_bits(chunk, at[{key}], {'0' if mask.locked else 't'}, {row});"
                )
                columns = "(ivec)0" if value.width == 1 else "j + LANE_NUMBERS"
                return f"draw_mask({name}_bits, {columns}, {mask.threshold}u, {literal(mask.gain)})"
        return ARITHMETIC[value.op].format(*args)

    def _load(self, value: Value, address: str) -> str:
        pointer = f"{self.names[value]}_from"
        self.setup.append(f"__global const float *const {pointer} = {address};")
        return f"(vec)*{pointer}" if value.width == 1 else f"load_part({pointer} + j, {self.count})"


def block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"    {line}" for line in lines), "}"]
