"""The C statements of a frame plan's stages, for the tick `n`, its number `i` in the block, and the step `t`."""

import re
from collections.abc import Hashable, Iterable

import numpy as np

from tnn._codegen.fusion_source import Reduction, routine_call
from tnn._codegen.operands import Operands, block
from tnn._codegen.plain.constants import Constants
from tnn._codegen.plain.memory import Memory
from tnn._codegen.row_source import RowSource, in_nests
from tnn._plan.commands import Fusions, Product, Retime, Stage, SumRows
from tnn._plan.stores import View
from tnn._plan.ticks import rate_of
from tnn._primitives.node import Node
from tnn._primitives.parameters import Gather

_CACHED_BYTES = 24 << 10  # More weights than these do not stay in a first-level cache.


class Addresses(Operands):
    """They are constants, but for the place in a ring. That starts as zeros, so only a read ahead needs a guard."""

    def __init__(self, memory: Memory, constants: Constants) -> None:
        super().__init__()
        self.memory, self.constants = memory, constants
        self.rate = 1  # Of the stage that is being written.
        self.terms = self.most_terms = 0  # Floats after the work area, for the terms of a fusion's sums.

    def start(self, view: View) -> str:
        return f"{self.constants.of_store(view.store)} + {view.column}"

    def row(self, view: View) -> str:
        return self.memory.row(view, view.shift) if view.store in self.memory else self.start(view)

    def earlier(self, view: View, start: int, name: str, back: str) -> str:
        return self.memory.row(view.part(start, 1), back)

    def finds(self, shift: object, crosses_chunks: bool = True) -> str:
        return f"(t >= {shift} && (t - {shift}) * {self.rate} < frames)"

    def guard(self, shift: object, least: int, crosses_chunks: bool) -> str | None:
        return self.finds(shift) if least < 0 else None

    def is_emitted(self) -> str:
        return "1"

    def whole_numbers(self, key: Hashable, numbers: list[int]) -> str:
        return self.constants.array(key, np.array(numbers, np.int32))

    def floats(self, key: Hashable, numbers: np.ndarray) -> str:
        return self.constants.array(key, numbers)

    def row_bits(self, name: int, locked: bool, row: str | None) -> str:
        step = f"(state->drawn + {self.rate - 1}u) / {self.rate}u + (uint32_t)t"
        return f"mixed_bits({name}u, state->seed, {step}, {row or 0})"


class _Row(RowSource):
    """A sum's innermost terms go to memory first, so that the loop has no order to keep."""

    operands: Addresses

    def loop_hint(self, is_short: bool) -> str:
        return "INDEPENDENT"

    def outer_hint(self) -> str:
        return ""

    def sum_along(self, node: Node, form: Reduction, to: str, level: int) -> str:
        own, count = self.operands, self.sizes[-1]
        self.setup.append(f"float *const {to}_terms = work + {own.memory.work + own.terms};")
        own.terms += count
        own.most_terms, term = max(own.most_terms, own.terms), self.names[node]
        if level < len(self.sizes) - 1:
            self.levels[level].append(f"fill({to}_terms, {count}, {form.start});")
            term = self.with_term(node, f"{to}_terms[start]")
        self.body.append(f"{to}_terms[start] = {term};")
        return f"{form.finish}({to}_terms, {count})"

    def sums_by_vectors(self, node: Node, kept: list[int]) -> bool:
        return False

    def looked_up(self, node: Node, row: str) -> str:
        assert isinstance(node.primitive, Gather)
        numbers, scales, bits = self.operands.constants.table(self.fusion.operands[node].store, node.width)
        name = self.names[node]
        self.setup.append(f"const int {name}_row = {row};")
        element = f"{numbers}[{name}_row * {node.width}{' + j' * (node.width > 1)}]"
        return {32: element, 16: f"as_vec((uint32_t){element} << 16)", 8: f"{element} * {scales}[{name}_row]"}[bits]


def at_its_ticks(stage: Stage, addresses: Addresses) -> list[str]:
    addresses.rate = rate_of(stage)
    if isinstance(stage, Fusions):
        lines = []
        for fusion in stage.fusions:
            addresses.terms = 0
            own = [routine_call(fusion, addresses)] if fusion.routine else in_nests(fusion, addresses, 1, 1, [], _Row)
            lines += _without_unused(own)
    elif isinstance(stage, Product):
        lines = _product(stage, addresses)
    else:
        assert isinstance(stage, Retime | SumRows)  # With one row, a sum over the rows is a copy.
        source = re.sub(r"\bt\b", f"t * {addresses.rate} / {stage.x.store.rate}", addresses.row(stage.x))
        lines = [f"copy_floats({source}, {addresses.row(stage.y)}, {stage.y.width});"]
    return when_due(stage.lag, addresses.rate, lines)


def when_due(lag: int, rate: int, lines: list[str]) -> list[str]:
    tick = f"(n - {lag})" if lag else "n"
    conditions = [*[f"n >= {lag}"] * bool(lag), *[f"{tick} % {rate} == 0"] * (rate > 1), f"{tick} < frames"]
    step = f"const int t = {tick}{f' / {rate}' * (rate > 1)};"
    return block(f"if ({' && '.join(conditions)})", _without_unused([step, *lines]))


def over_the_block(product: Product, addresses: Addresses) -> list[str]:
    """For all its steps that are due in the block, in runs that no ring ends within."""
    memory, rate, lag, (x, y) = addresses.memory, product.rate, product.lag, (product.x, product.y)
    ends = [f"({own} - {lag} + {rate - 1}) / {rate}" for own in (f"(first > {lag} ? first : {lag})", "first + count")]
    lines = [f"const int i = t * {rate} + {lag} - first;", "rows = end - t;"]
    for view in (view for view in (x, y) if view.store in memory.rings):
        steps = memory.rings[view.store]
        lines.append(f"rows = smaller(rows, {steps} - (int)((unsigned)(t - {view.shift}) % {steps}));")
    lines += _multiplying(product, addresses, "rows", memory.pitch(x) * (x.store in memory), memory.pitch(y), 0)
    return block(f"for (int t = {ends[0]}, end = {ends[1]}, rows; t < end; t += rows)", _without_unused(lines))


def _product(product: Product, addresses: Addresses) -> list[str]:
    groups, repeats = product.parts
    lines = [
        line
        for group in range(groups)
        for line in _multiplying(product, addresses, repeats, product.depth, product.width, group)
    ]
    if product.x.shift >= 0:
        return lines
    clearing = f"fill({addresses.row(product.y)}, {product.y.width}, 0.0f);"
    return [*block(f"if {addresses.finds(product.x.shift)}", lines), *block("else", [clearing])]


def _multiplying(product: Product, own: Addresses, rows: object, x_pitch: int, y_pitch: int, group: int) -> list[str]:
    (numbers, scales, bits), depth, width = own.constants.weights(product)[group], product.depth, product.width
    first = group * product.parts.repeats
    x, y = own.row(product.x.part(first * depth, depth)), own.row(product.y.part(first * width, width))
    if not bits:
        return [f"multiply_narrow({rows}, {depth}, {width}, {x}, {x_pitch}, {numbers}, {y}, {y_pitch});"]
    backwards = "t & 1" if depth * width * bits // 8 > _CACHED_BYTES else "false"
    return [
        f"multiply({rows}, {bits}, {depth}, {width}, {x}, {x_pitch},",
        f"         {numbers}, {scales or 0}, {y}, {y_pitch}, {backwards});",
    ]


def _without_unused(lines: Iterable[str]) -> list[str]:
    """Constants that nothing reads would draw a warning."""
    kept: list[str] = []
    scopes: list[set[str]] = [set()]  # The words that follow, in each block that is open.
    for line in reversed([line for line in lines if line.strip()]):
        if declared := re.fullmatch(r"\s*(?:__global )?(?:const \w+ |(?:const )?float \*const )(\w+) = (.*);", line):
            if declared[1] not in scopes[-1]:
                continue
            scopes[-1].discard(declared[1])
        if line.strip() == "}":
            scopes.append(set())
        elif line.endswith("{"):
            inner = scopes.pop()
            scopes[-1] |= inner
        scopes[-1].update(re.findall(r"\w+", declared[2] if declared else line))
        kept.append(line)
    return kept[::-1]
