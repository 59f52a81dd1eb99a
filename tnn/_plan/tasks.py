"""Chooses the values that get a store. Each is a task; all other arithmetic happens in its readers' registers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tnn._primitives.program import Program
from tnn._primitives.value import Value

VIEWS = ("input", "seed", "slice")  # In memory already.
REDUCTIONS = ("row_sum", "row_max")
STAGES = ("product", "pool", "matrix_gradient", "embedding_gradient", "assign")  # Read and write whole stores.

_ALWAYS_TASKS = {*REDUCTIONS, *STAGES, "concat", "regroup", "vector_gradient"}
_READS_MEMORY = {*STAGES, "slice", "regroup"}
# Bounds on one task's expression, which keep planning linear and recursion shallow.
_DEEPEST = 48
_MOST_NEEDS = 64


class Need(NamedTuple):
    task: Task
    offset: int
    in_register: bool  # It can be had with no trip through memory, if both tasks are in one sweep.


@dataclass(eq=False)
class Task:
    value: Value
    into: tuple[Value, int] | None = None  # A piece of a concat, and its first column there.
    needs: list[Need] = field(default_factory=list)

    @property
    def op(self) -> str:
        return "piece" if self.into else self.value.op

    @property
    def home(self) -> Value:
        """The value whose store it writes."""
        return self.into[0] if self.into else self.value

    @property
    def is_sweep(self) -> bool:
        return self.op not in STAGES and self.op != "vector_gradient"

    @property
    def sweep_width(self) -> int:
        return self.value.args[0].width if self.op in REDUCTIONS else self.value.width


def find_tasks(program: Program, live: list[Value], stored: Iterable[Value]) -> list[Task]:
    """The tasks for `live`, in its order. `stored` is what must be in memory besides."""
    anchors = set(stored)
    for value in live:
        if value.op in _ALWAYS_TASKS:
            anchors.add(value)
        if value.op in _READS_MEMORY or value.op == "shift":
            anchors.update(program.sources(value))
    tasks = {value: Task(value) for value in live if value in anchors and value.op not in VIEWS}

    def through_memory(value: Value, offset: int = 0) -> dict[Need, None]:
        value = value.args[0] if value.op == "slice" else value
        return {} if value.op in VIEWS else {Need(tasks[value], offset, False): None}

    ordered: list[Task] = []
    needs_of: dict[Value, dict[Need, None]] = {}  # What a reader of the value needs. Dicts keep plans repeatable.
    depth: dict[Value, int] = {}
    for value in live:
        needs: dict[Need, None] = {}
        if value.op == "shift":
            needs = through_memory(program.taps[value.attr.tap], value.attr.offset)
        elif value.op == "concat":
            column = 0
            for part in value.args:
                ordered.append(Task(part, (value, column), list(needs_of[part])))
                needs[Need(ordered[-1], 0, False)] = None
                column += part.width
        else:
            for argument in value.args:
                needs |= through_memory(argument) if value.op in _READS_MEMORY else needs_of[argument]
        depth[value] = 1 + max((depth[argument] for argument in value.args), default=0)
        if value.op not in VIEWS and (depth[value] > _DEEPEST or len(needs) > _MOST_NEEDS):
            tasks.setdefault(value, Task(value))
        if task := tasks.get(value):
            task.needs = list(needs)
            ordered.append(task)
            needs = {Need(task, 0, value.op not in (*REDUCTIONS, *STAGES, "concat")): None}
        if task or value.op in VIEWS:
            depth[value] = 0
        needs_of[value] = needs
    return ordered
