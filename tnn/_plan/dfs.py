"""The depth-first schedule, which defines what a network means: one layer at one step at a time."""

from collections import defaultdict
from collections.abc import Iterator

from tnn._plan.commands import AtStep, Command
from tnn._plan.fused import schedule_fused, schedule_step
from tnn._plan.staging import Stager
from tnn._plan.tasks import Task
from tnn._primitives.node import Axis, Node, Work

Unit = str | Node  # What is visited: a layer or, if layers read other steps themselves, each node that has a store.
Visit = tuple[Unit, int | None]  # And its step; None for one that sums over the whole chunk.


class DepthFirst:
    """For one direction. `stepwise` holds what the ports, or their gradients, wait for."""

    def __init__(self, tasks: list[Task], stepwise: set[Node], by_node: bool) -> None:
        self._by_node = by_node
        self._first = [task for task in tasks if task.home in stepwise and task.is_invariant]
        self._last = [task for task in tasks if task.home not in stepwise]
        self._units: dict[Unit, list[Task]] = defaultdict(list)
        for task in tasks:
            if task.home in stepwise and not task.is_invariant:
                self._units[self._unit(task)].append(task)

    def order(self, steps: int) -> list[Visit]:
        """Every unit at every step, each after its sources."""
        sources: dict[Unit, dict[tuple[Unit, int], None]] = {}
        summing = set()
        for unit, tasks in self._units.items():
            needs = [need for task in tasks for need in task.needs if not need.task.is_invariant]
            sources[unit] = {(self._unit(need.task), offset): None for need in needs for offset in need.offsets}
            sources[unit].pop((unit, 0), None)
            if any(task.work is Work.STAGE and Axis.TIME in task.node.primitive.crosses for task in tasks):
                summing.add(unit)

        def visits(unit: Unit, wanted: range) -> Iterator[Visit]:
            yield from [(unit, None)] if unit in summing else ((unit, step) for step in wanted if 0 <= step < steps)

        def before(unit: Unit, step: int | None) -> Iterator[Visit]:
            for source, offset in sources.get(unit, ()):
                yield from visits(source, range(steps) if step is None else range(step - offset, step - offset + 1))

        order: list[Visit] = []
        seen: set[Visit] = set()
        starts = (visit for step in range(steps) for unit in sources for visit in visits(unit, range(step, step + 1)))
        stack: list[tuple[Visit | None, Iterator[Visit]]] = [(None, starts)]
        while stack:
            visit, waiting = stack[-1]
            source = next((source for source in waiting if source not in seen), None)
            if source:
                seen.add(source)
                stack.append((source, before(*source)))
            else:
                stack.pop()
                order += [visit] if visit else []
        return order

    def schedule(self, order: list[Visit], stager: Stager) -> list[Command]:
        """Invariants come first. Parameter gradients and running statistics come last, over the whole chunk."""
        first = schedule_fused(self._first, stager)
        stages = {unit: schedule_step(tasks, stager, not self._by_node) for unit, tasks in self._units.items()}
        owners = {unit: tasks[0].home.owner for unit, tasks in self._units.items()}
        visits = [AtStep(owners[unit], step, stages[unit]) for unit, step in order if unit in stages]
        return [*first, *visits, *schedule_fused(self._last, stager)]

    def _unit(self, task: Task) -> Unit:
        return task.home if self._by_node else task.home.owner
