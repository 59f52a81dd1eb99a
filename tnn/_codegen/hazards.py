"""What a command touches in memory over some of its steps, and so which others it must not run beside."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from tnn._plan.commands import Ages, Assign, Command, DropWeights, Fusions, Loop, Stage
from tnn._plan.stores import Store, View


class Access(NamedTuple):
    store: Store
    writes: bool
    first: float  # step
    stop: float

    def collides_with(self, other: "Access") -> bool:
        mine, theirs = self.store, other.store
        if not (self.writes or other.writes) or mine.space != theirs.space:
            return False
        if mine is theirs:
            return self.first < other.stop and other.first < self.stop
        return mine.offset < theirs.offset + theirs.size and theirs.offset < mine.offset + mine.size


Accesses = list[Access] | None  # None if it may touch anything.


def accesses(command: Command, steps: int, span: range | None = None) -> Accesses:
    """In these steps or, for a loop, rounds. By default in all, and in the margins."""
    if isinstance(command, Ages | Assign | DropWeights) or not isinstance(command, Stage | Loop):
        return None
    hulls: dict[tuple[Store, bool], tuple[float, float]] = {}
    for stage in command.stages if isinstance(command, Loop) else [command]:
        first, stop = (-inf, inf) if span is None else (span.start - stage.lag, span.stop - stage.lag)
        if isinstance(command, Loop) and command.direction < 0:
            first, stop = steps - stop, steps - first
        for view, writes in _views(stage):
            store = view.store
            has_steps = not (store.transient or store.invariant or store.rolls) and store.rate == stage.rate
            low, high = (first - view.shift, stop - view.shift) if has_steps and store.steps > 1 else (-inf, inf)
            before = hulls.get((store, writes), (low, high))
            hulls[store, writes] = min(before[0], low), max(before[1], high)
    return [Access(*key, *hull) for key, hull in hulls.items()]


def collide(one: Accesses, other: Accesses) -> bool:
    return one is None or other is None or any(mine.collides_with(theirs) for mine in one for theirs in other)


def _views(stage: Stage) -> Iterator[tuple[View, bool]]:
    yield from ((view, False) for view in stage.reads())
    yield from ((view, True) for view in stage.writes())
    if isinstance(stage, Fusions):
        yield from ((view, False) for fusion in stage.fusions for view in fusion.operands.values())
