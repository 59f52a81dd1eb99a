"""A plan for one frame at a time, in which nothing is computed twice.

The whole network is one loop over *ticks*, one for each frame that is fed. A stage with the lag d and the rate r runs
its step t at the tick t * r + d. So what looks ahead simply runs late.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tnn._config.connections import OUTPUT
from tnn._errors import TNNError, quoted
from tnn._graph.cycles import find_groups, relax
from tnn._plan import allocation
from tnn._plan.commands import Command, Retime, Stage
from tnn._plan.fused import schedule_fused, schedule_round
from tnn._plan.layout import Capacity, Layout
from tnn._plan.merging import merge_products
from tnn._plan.recompute import StoreOrRecompute
from tnn._plan.staging import Stager
from tnn._plan.stores import View
from tnn._plan.tasks import Need, Task, find_tasks
from tnn._primitives.checks import Faults, add_faults
from tnn._primitives.dataflow import Dataflow, ends
from tnn._primitives.parameters import MatMul, Times
from tnn._primitives.time import Input
from tnn._primitives.types import PER_SEQUENCE, Key


@dataclass
class TickPlan:
    once: list[Command]  # They fill the loop-invariant stores,
    invariants: dict[str, int]  # which lie in spaces of these sizes.
    phases: list[list[Stage]]  # Each can run for many ticks before the next. Odd ones have products outside all loops.
    inputs: list[Key]
    outputs: dict[Key, View]
    faults: Faults
    latency: int  # The lag at which all outputs are there.
    stager: Stager
    keeps_subnormals: bool


def plan_ticks(dataflow: Dataflow, outputs: Sequence[Key], layout: Layout) -> TickPlan:
    faults = add_faults(dataflow, [dataflow.outputs[key] for key in outputs], OUTPUT)
    keys = *outputs, *faults.outputs
    dataflow = merge_products(dataflow, [dataflow.outputs[key] for key in keys])
    roots = [dataflow.outputs[key] for key in keys]
    live = dataflow.ancestors(roots)
    for node in (node for node in live if node.type.rate == PER_SEQUENCE and node.args):
        raise TNNError(
            f"The layer {quoted(node.owner)} gives one value for each sequence, so it cannot stream. "
            "Export outputs that do without it."
        )
    tasks = find_tasks(dataflow, live, roots)
    stager, moving = Stager(dataflow, tasks, layout, Capacity(1, 1)), [task for task in tasks if not task.is_invariant]
    once = schedule_fused([task for task in tasks if task.is_invariant], stager)
    lags, phases = _timed(moving)

    def is_of_this_tick(task: Task, need: Need, own: set[Task]) -> bool:
        return need.task in own and lags[need.task] - need.offsets[0] * need.task.rate == lags[task]

    stages = []
    for phase in phases:
        own = set(phase)
        needs = {task: [need for need in task.needs if is_of_this_tick(task, need, own)] for task in phase}
        stages.append(schedule_round(needs, stager, lags))
    StoreOrRecompute(dataflow, stager.in_memory, (), recomputes=True).settle(stager.drafts)
    stager.finish()
    views = {key: stager.view(node) for key, node in zip(keys, roots, strict=True)}
    written = [(view.store, stage.lag) for phase in stages for stage in phase for view in stage.writes()]
    latency = max((lag for store, lag in written if any(view.store is store for view in views.values())), default=0)
    invariants = allocation.all_at_once([store for store in stager.stores if store.invariant])
    inputs = [node.primitive.key for node in live if isinstance(node.primitive, Input)]
    keeps_subnormals = any(node.primitive.is_subnormal for node in live)
    spaces = allocation.allocate(invariants, "constants", 2**62)
    return TickPlan(once, spaces, stages, inputs, views, faults, latency, stager, keeps_subnormals)


def rate_of(stage: Stage) -> int:
    """Of the steps that it writes."""
    return stage.y.store.rate if isinstance(stage, Retime) else stage.rate


def _timed(tasks: list[Task]) -> tuple[dict[Task, int], list[list[Task]]]:
    """The least lag of each, and the tasks by phase."""
    lags = dict.fromkeys(tasks, 0)
    needed = [(need, task) for task in tasks for need in task.needs if need.task in lags]
    edges = [(need.task, task, offset * need.task.rate) for need, task in needed for offset in ends(need.offsets)]
    for number in relax(lags, edges)[:1]:
        raise TNNError(
            f"The layer {quoted(edges[number][1].node.owner)} is in a loop that runs backwards, so it needs whole "
            "sequences and cannot stream. Export outputs that do without it, or export to ONNX."
        )
    phase_of: dict[Task, int] = {}
    phases: dict[int, list[Task]] = defaultdict(list)
    for group in find_groups(tasks, edges):
        primitive = group.members[0].node.primitive
        is_plain_product = isinstance(primitive, MatMul | Times) and primitive.parts.number == 1
        is_hoisted = is_plain_product and not group.members[0].into and not group.is_loop
        earlier = [phase_of[need.task] for task in group.members for need in task.needs if need.task in phase_of]
        number = max((own + own % 2 for own in earlier), default=0) + is_hoisted
        phase_of |= dict.fromkeys(group.members, number)
        phases[number] += group.members
    return lags, [phases[number] for number in range(max(phases, default=0) // 2 * 2 + 3)]
