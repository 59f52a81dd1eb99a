"""The depth-first schedule, which defines what a network means: one layer at one step at a time."""

from collections import defaultdict
from collections.abc import Iterator

from tnn._plan.commands import AtStep, Command
from tnn._plan.fused import schedule_fused, schedule_step
from tnn._plan.staging import Stager
from tnn._plan.tasks import Task
from tnn._primitives.node import Axis, Node, Work

Visit = tuple[str, int | None]  # A layer and a step; None for a layer that sums over the whole chunk.


def visit_order(forward: list[Task], stepwise: set[Node], steps: int) -> list[Visit]:
    """Every layer at every step, each after its sources."""
    sources: dict[str, dict[tuple[str, int], None]] = defaultdict(dict)
    summing = set()
    for task in forward:
        if task.home in stepwise:
            layer = task.home.owner
            sources[layer] |= {(need.task.home.owner, need.offset): None for need in task.needs}
            sources[layer].pop((layer, 0), None)
            if task.work is Work.STAGE and Axis.TIME in task.node.primitive.crosses:
                summing.add(layer)

    def visits(layer: str, wanted: range) -> Iterator[Visit]:
        yield from [(layer, None)] if layer in summing else ((layer, step) for step in wanted if 0 <= step < steps)

    def before(layer: str, step: int | None) -> Iterator[Visit]:
        for source, offset in sources[layer]:
            yield from visits(source, range(steps) if step is None else range(step - offset, step - offset + 1))

    order: list[Visit] = []
    seen: set[Visit] = set()
    starts = (
        visit for step in range(steps) for layer in list(sources) for visit in visits(layer, range(step, step + 1))
    )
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


def schedule_dfs(tasks: list[Task], stepwise: set[Node], order: list[Visit], stager: Stager) -> list[Command]:
    """Parameter gradients and running statistics, which no port waits for, come last and take the whole chunk."""
    by_layer: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        if task.home in stepwise:
            by_layer[task.home.owner].append(task)
    stages = {layer: schedule_step(own, stager) for layer, own in by_layer.items()}
    rest = schedule_fused([task for task in tasks if task.home not in stepwise], stager)
    return [*(AtStep(layer, step, stages[layer]) for layer, step in order if layer in stages), *rest]
