"""The fused schedule: what is outside a loop runs once a chunk, and a loop's body is as few stages as can be."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tnn._graph.cycles import Group, find_groups, in_flow_order
from tnn._plan.commands import Command, Loop, ScanLoop, Stage
from tnn._plan.recompute import InLoop
from tnn._plan.scans import Scan
from tnn._plan.staging import Stager
from tnn._plan.tasks import Need, Task
from tnn._primitives.dataflow import ends
from tnn._primitives.node import SAME_STEP, Work

_Unit = Task | Group[Task]  # A group here is a whole loop.


def schedule_fused(tasks: list[Task], stager: Stager, scans: Sequence[Scan] = ()) -> list[Command]:
    inside = set(tasks)
    needed = [(need, task) for task in tasks for need in task.needs if need.task in inside]
    edges = [(need.task, task, offset) for need, task in needed for offset in ends(need.offsets)]
    scan_of: dict[Task, Scan] = {}
    for scan in scans:
        own = [task for task in tasks if task.home in scan.members or task.home in scan.replays]
        scan_of |= dict.fromkeys(own, scan)
        edges += [(own[number - 1], task, scan.direction) for number, task in enumerate(own)]  # They are one loop.
    unit_of: dict[Task, _Unit] = {
        task: group if group.is_loop else task for group in find_groups(tasks, edges) for task in group.members
    }
    needs: dict[_Unit, list[tuple[_Unit, int]]] = {unit: [] for unit in unit_of.values()}
    for source, task, offset in edges:
        if unit_of[source] is not unit_of[task]:
            needs[unit_of[task]].append((unit_of[source], offset))

    commands: list[Command] = []
    for fusions, others in _rounds(needs):
        commands += _fusions(stager, [task for task in fusions if task.is_invariant])
        commands += _fusions(stager, [task for task in fusions if not task.is_invariant])
        sums = []
        for unit in others:
            if isinstance(unit, Group):
                found = scan_of.get(unit.members[0])
                commands.append(_scan(found, unit.members, stager) if found else _loop(unit, stager))
            elif unit.work is Work.COLUMN_SUMS:
                sums.append(unit)
            else:
                commands.append(stager.single(unit))
        commands += stager.column_sums(sums)
    return commands


def schedule_step(tasks: list[Task], stager: Stager, can_store: bool = True) -> list[Stage]:
    """The stages for tasks at one step, when all that they read from other steps is there already.

    Without `can_store` they store only their tasks, for when later stages cannot count on their having run.
    """
    inside, first_draft = set(tasks), len(stager.drafts)
    needs = {task: [need for need in task.needs if need.task in inside and 0 in need.offsets] for task in tasks}
    stages = schedule_round(needs, stager, dict.fromkeys(tasks, 0))
    for draft in stager.drafts[first_draft:]:
        draft.can_store = can_store
    return stages


def _loop(group: Group[Task], stager: Stager) -> Loop:
    direction, lags = group.timing()

    def in_same_round(task: Task, need: Need) -> bool:
        return need.task in lags and direction * (lags[need.task] - lags[task]) in need.offsets

    needs = {task: [need for need in task.needs if in_same_round(task, need)] for task in group.members}
    return Loop(direction, schedule_round(needs, stager, lags))


def _scan(scan: Scan, tasks: list[Task], stager: Stager) -> ScanLoop:
    again = [task for task in tasks if task.home in scan.replays]
    checkpoints = stager.checkpoints(tasks, scan.direction)
    replay = schedule_step(again, stager, can_store=False)
    body = schedule_step([task for task in tasks if task.home not in scan.replays], stager)
    return ScanLoop(scan.direction, [*checkpoints, *replay, *body], checkpoints, replay, body, scan.parts)


def schedule_round(needs: dict[Task, list[Need]], stager: Stager, lags: dict[Task, int]) -> list[Stage]:
    """The stages for one round of a loop. `needs` has what each task needs of that very round."""
    order = in_flow_order(list(needs), ((need.task, task) for task, own in needs.items() for need in own))
    stages: list[Stage] = []
    apart: dict[_Unit, list[tuple[_Unit, int]]]
    apart = {task: [(need.task, need.offsets != SAME_STEP) for need in needs[task]] for task in order}
    for fusions, others in _rounds(apart):
        for lag in sorted({lags[task] for task in fusions}):
            stages += _fusions(stager, [task for task in fusions if lags[task] == lag], InLoop(lags, lag))
        stages += [stager.single(task, lags[task]) for task in others if isinstance(task, Task)]
    return stages


def _fusions(stager: Stager, tasks: list[Task], in_loop: InLoop | None = None) -> list[Stage]:
    """One for each rate. Only other stages lead from one rate to another, so these cannot need each other."""
    by_rate = ([task for task in tasks if task.rate == rate] for rate in sorted({task.rate for task in tasks}))
    return [stage for own in by_rate if (stage := stager.fusions(own, in_loop)).fusions]


def _rounds(needs: dict[_Unit, list[tuple[_Unit, int]]]) -> Iterator[tuple[list[Task], Sequence[_Unit]]]:
    """Each unit, given after those that it needs, in the first round that it can run in.

    A round is one stage of fusions, and then other stages that do not need each other. For tanh(exp(x) @ A) @ B + 1:

        round 0: fusions exp;  then @ A
        round 1: fusions tanh; then @ B
        round 2: fusions + 1

    So a unit waits a round for anything but a fusion. A fusion also waits for a fusion that it reads at another step,
    since a stage takes its steps in any order.
    """
    round_of: dict[_Unit, int] = {}
    fusions: dict[int, list[Task]] = defaultdict(list)
    others: dict[int, list[_Unit]] = defaultdict(list)
    for unit, sources in needs.items():
        number = 0
        for source, offset in sources:
            waits = not _is_fusion(source) or (_is_fusion(unit) and offset != 0)
            number = max(number, round_of[source] + waits)
        round_of[unit] = number
        if isinstance(unit, Task) and unit.is_fusion:
            fusions[number].append(unit)
        else:
            others[number].append(unit)
    return ((fusions[number], others[number]) for number in sorted({*round_of.values()}))


def _is_fusion(unit: _Unit) -> bool:
    return isinstance(unit, Task) and unit.is_fusion
