"""The functions of an export that take ticks: one frame, and a block of frames with the products hoisted."""

from typing import NamedTuple

from tnn._codegen.operands import block
from tnn._codegen.plain.constants import Constants
from tnn._codegen.plain.memory import Memory
from tnn._codegen.plain.stages import Addresses, at_its_ticks, over_the_block, when_due
from tnn._plan.commands import Product
from tnn._plan.stores import View
from tnn._plan.ticks import TickPlan


class Port(NamedTuple):
    name: str  # As the user wrote it.
    view: View
    is_index: bool
    limits: tuple[int, int] | None = None  # The least that an input may be, and one more than the most.

    @property
    def type(self) -> str:
        return "int32_t" if self.is_index else "float"


class Ticks:
    """The body of a function of `state`, `ports`, `work`, `frames` and, for a block, `count`."""

    def __init__(
        self, plan: TickPlan, inputs: list[Port], outputs: list[Port], memory: Memory, constants: Constants, most: int
    ) -> None:
        addresses = self.addresses = Addresses(memory, constants)
        parts: list[list[str]] = []
        for number, stages in enumerate(plan.phases):
            if number % 2 and most > 1:
                parts.append(
                    [line for own in stages if isinstance(own, Product) for line in over_the_block(own, addresses)]
                )
                continue
            lines = self._taking(inputs) if not number else []
            lines += [line for stage in stages for line in at_its_ticks(stage, addresses)]
            lines += self._giving(plan, outputs) if number == len(plan.phases) - 1 else []
            parts.append(
                block("for (int i = 0, n = first; i < count; i++, n++)", lines) if most > 1 and lines else lines
            )
        opening, count = ("const int first = state->now;", "count") if most > 1 else ("const int n = state->now;", "1")
        self.lines = [opening, *(line for part in parts for line in part), f"state->now += {count};"]
        self.work = memory.work + addresses.most_terms

    def _taking(self, inputs: list[Port]) -> list[str]:
        lines = []
        for number, port in enumerate(inputs):
            given, width = f"ports->in{number}", port.view.width
            if port.view.store not in self.addresses.memory:
                continue
            if port.limits:
                least, end = port.limits
                each = [f"state->failed |= {given}[j] < {least} || {given}[j] >= {end};"]
                each.append(f"({self.addresses.row(port.view)})[j] = (float){given}[j];")
                lines += block(f"for (int j = 0; j < {width}; j++)", each)
            else:
                lines.append(f"copy_floats({given}, {self.addresses.row(port.view)}, {width});")
            lines.append(f"{given} += {width};")
        return when_due(0, 1, lines) if lines else []

    def _giving(self, plan: TickPlan, outputs: list[Port]) -> list[str]:
        lines, fastest = [], min(outputs, key=lambda port: port.view.store.rate)
        for number, port in enumerate(outputs):
            to, row, width = f"ports->out{number}", self.addresses.row(port.view), port.view.width
            if port.is_index:
                own = [f"for (int j = 0; j < {width}; j++) {to}[j] = to_index(({row})[j], &state->failed);"]
            else:
                own = [f"copy_floats({row}, {to}, {width});"]
            own += [f"{to} += {width};", *["ports->written++;"] * (port is fastest)]
            lines += when_due(plan.latency, port.view.store.rate, own)
        for view in (plan.outputs[key] for key in plan.faults.outputs):
            lines += when_due(
                plan.latency, view.store.rate, [f"state->failed |= *({self.addresses.row(view)}) != 0.0f;"]
            )
        return lines
