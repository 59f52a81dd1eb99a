"""The fused schedule: what is outside a loop runs once a chunk, and a loop's body is as few stages as can be."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import networkx as nx

from tnn._graph.lags import blocking_cycle, relax
from tnn._plan.commands import Command, Loop, Stage
from tnn._plan.staging import Stager
from tnn._plan.tasks import Need, Task


@dataclass(eq=False)
class _Cycle:
    tasks: list[Task]
    is_sweep = False


_Unit = Task | _Cycle


def schedule_fused(tasks: list[Task], stager: Stager) -> list[Command]:
    order = {task: number for number, task in enumerate(tasks)}
    graph: nx.DiGraph[Task] = nx.DiGraph()
    graph.add_nodes_from(tasks)
    graph.add_edges_from((need.task, task) for task in tasks for need in task.needs if need.task in order)
    unit_of: dict[Task, _Unit] = {}
    for component in nx.strongly_connected_components(graph):
        first, *others = members = sorted(component, key=order.__getitem__)
        unit_of |= dict.fromkeys(members, _Cycle(members) if others or graph.has_edge(first, first) else first)
    needs: dict[_Unit, list[tuple[_Unit, int]]] = {unit_of[task]: [] for task in tasks}
    for task in tasks:
        outside = (need for need in task.needs if need.task in order and unit_of[need.task] is not unit_of[task])
        needs[unit_of[task]] += [(unit_of[need.task], need.offset) for need in outside]

    commands: list[Command] = []
    for units in _rounds(needs):
        if units[0].is_sweep:
            commands += _rows(stager, units)
            continue
        vectors = [unit for unit in units if isinstance(unit, Task) and unit.op == "vector_gradient"]
        for unit in units:
            if isinstance(unit, _Cycle):
                commands.append(_loop(unit.tasks, stager))
            elif unit.op != "vector_gradient":
                commands.append(stager.single(unit))
        commands += stager.vector_gradients(vectors)
    return commands


def schedule_step(tasks: list[Task], stager: Stager) -> list[Stage]:
    """The stages for tasks at one step, when all that they read from other steps is there already."""
    inside = set(tasks)
    return _body(
        {task: [need for need in task.needs if need.task in inside and not need.offset] for task in tasks}, stager
    )


def _loop(tasks: list[Task], stager: Stager) -> Loop:
    lags = dict.fromkeys(tasks, 0)
    edges = [(need.task, task, need.offset) for task in tasks for need in task.needs if need.task in lags]
    direction = -1 if blocking_cycle(edges, 1) else 1
    relax(lags, [(source, target, direction * offset) for source, target, offset in edges])
    same_round = {
        task: [
            need for need in task.needs if need.task in lags and direction * need.offset + lags[task] == lags[need.task]
        ]
        for task in tasks
    }
    return Loop(direction, _body(same_round, stager, lags))


def _body(needs: dict[Task, list[Need]], stager: Stager, lags: dict[Task, int] | None = None) -> list[Stage]:
    stages: list[Stage] = []
    for units in _rounds({task: [(need.task, need.offset) for need in own] for task, own in needs.items()}):
        tasks = [unit for unit in units if isinstance(unit, Task)]
        if not tasks[0].is_sweep:
            stages += [stager.single(task, lags[task] if lags else 0) for task in tasks]
        elif lags:
            for lag in sorted({lags[task] for task in tasks}):
                stages += _rows(stager, [task for task in tasks if lags[task] == lag], (lags, lag))
        else:
            stages += _rows(stager, tasks)
    return stages


def _rows(stager: Stager, units: Iterable[_Unit], position: tuple[object, int] | None = None) -> list[Stage]:
    stage = stager.rows([unit for unit in units if isinstance(unit, Task)], position)
    return [stage] if stage.sweeps else []


def _rounds(needs: dict[_Unit, list[tuple[_Unit, int]]]) -> list[list[_Unit]]:
    """Each unit as early as it can run. Even rounds hold the sweeps that can share a stage; odd rounds, the rest."""
    order = {unit: number for number, unit in enumerate(needs)}
    graph: nx.DiGraph[_Unit] = nx.DiGraph()
    graph.add_nodes_from(needs)
    graph.add_edges_from((source, unit) for unit, sources in needs.items() for source, _ in sources)
    round_of: dict[_Unit, int] = {}
    rounds: dict[int, list[_Unit]] = defaultdict(list)
    for unit in nx.lexicographical_topological_sort(graph, key=order.__getitem__):
        joins = unit.is_sweep
        earliest = max((round_of[source] + (bool(offset) or not joins) for source, offset in needs[unit]), default=0)
        round_of[unit] = earliest + (earliest % 2 == joins)
        rounds[round_of[unit]].append(unit)
    return [rounds[number] for number in sorted(rounds)]
