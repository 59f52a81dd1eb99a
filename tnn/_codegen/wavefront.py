"""With fewer rows than cores, a loop leaves some idle. So commands run side by side, as far as their memory allows.

Loops, and the work that feeds or follows them, go in blocks of steps: a layer starts on one block while the layer below
does the next. A launch waits for other launches, and never a work-group for another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from tnn._codegen.calls import Call, Grid, Launch
from tnn._codegen.costs import FLOAT_FROM_FURTHER, FLOAT_PACKED, LAUNCH, weights_of
from tnn._codegen.hazards import Access, Accesses, accesses, collide
from tnn._plan.commands import Command, Loop, Product, ScanLoop, stages_of

_WORTH_DIVIDING = 20_000  # nanoseconds
_MOST_BLOCKS = 16
_EACH_BLOCK = 8_000  # What one more costs, in launches and in weights fetched from further away.
_MOST_COMMANDS, _MOST_PARTS = 100, 400  # Each part is compared with every other.


class Work(NamedTuple):
    """A command, on one feed."""

    command: Command
    steps: int
    time: float  # On one core.
    launches: list[Launch]
    packs: bool  # Its first launches pack its weights.
    packed_once: tuple[Call, Call] | None  # For a product whose own call would pack them again in each block.

    @property
    def weights(self) -> int:
        stages = stages_of(self.command)
        return sum(weights_of(stage) for stage in stages if isinstance(stage, Product))

    def is_divisible(self, spare: float) -> bool:
        """Each block may have to fetch a product's weights again, and has that much time for it."""
        call, *others = (launch.call for launch in self.launches)
        if others or not call.divisible or (call.uses_temporaries and not self.packed_once):
            return False
        is_heavy = isinstance(self.command, Product) and self.weights * FLOAT_FROM_FURTHER > spare
        return not is_heavy and not isinstance(self.command, ScanLoop)


@dataclass(eq=False)
class _Part:
    work: Work
    launches: list[Launch]
    accesses: Accesses
    time: float
    after: list["_Part"] = field(default_factory=list)
    is_wide: bool = False  # It takes all the queues.
    queue: int = 0
    remaining: float = 0.0  # The longest way from its start to the end of all.

    @cached_property
    def uses_temporaries(self) -> bool:
        return any(launch.call.uses_temporaries for launch in self.launches)


def wavefront(works: Sequence[Work], queues: int, rows: int, cores: int) -> list[Launch] | None:
    """`queues` is how many loops the cores can run at once. None if the loops are too short to gain."""
    longest = max((work.time for work in works if isinstance(work.command, Loop)), default=0)
    if longest <= _WORTH_DIVIDING or len(works) > _MOST_COMMANDS:
        return None
    blocks = min(round(math.sqrt(longest / _EACH_BLOCK)), _MOST_BLOCKS, _MOST_PARTS // len(works))
    parts: list[_Part] = []
    for work, direction in zip(works, _directions(works, longest / blocks), strict=True):
        parts += _blocks(work, blocks, direction, rows) if direction else [_whole(work)]
    for number, part in enumerate(parts):
        part.after = [
            other for other in parts[:number] if other.work is part.work or collide(other.accesses, part.accesses)
        ]
    for part in reversed(parts):
        part.remaining += part.time
        for other in part.after:
            other.remaining = max(other.remaining, part.remaining)
    return _in_launches(_in_queues(parts, queues), cores // queues)


def _in_queues(parts: list[_Part], count: int) -> list[_Part]:
    """Rehearses the pass, to give each part a queue and to put the urgent ones first.

    A command's blocks keep to one queue, where its weights are in the cache, unless that loses more than fetching them.
    Each part also waits for the last one that used the temporaries.
    """
    loads, home = [0.0] * count, {}
    narrow = {id(part.work): part.work for part in parts if not part.is_wide}
    for work in sorted(narrow.values(), key=lambda work: -work.time):
        queue = home[id(work)] = loads.index(min(loads))
        loads[queue] += work.time
    ends: dict[_Part, float] = {}
    free, with_temporaries = [0.0] * count, list[_Part]()

    def start(part: _Part) -> tuple[float, int]:
        ready = max((ends[other] for other in part.after + with_temporaries * part.uses_temporaries), default=0.0)
        if part.is_wide:
            return max(ready, *free), 0
        own, soonest = home[id(part.work)], free.index(min(free))
        moving = part.work.weights * FLOAT_FROM_FURTHER + LAUNCH
        return min((max(ready, free[own]), own), (max(ready, free[soonest]) + moving, soonest))

    unmet = {part: len(part.after) for part in parts}
    before = {part: [other for other in parts if part in other.after] for part in parts}
    ready = [part for part in parts if not part.after]
    while ready:
        ready.remove(part := min(ready, key=lambda part: (start(part)[0], -part.remaining)))
        time, part.queue = start(part)
        ends[part] = time + part.time / (count if part.is_wide else 1)
        for queue in range(count) if part.is_wide else [part.queue]:
            free[queue] = ends[part]
        if part.uses_temporaries:
            part.after, with_temporaries = part.after + with_temporaries, [part]
        for other in before[part]:
            unmet[other] -= 1
            ready += [other] * (not unmet[other])
    return list(ends)


def _whole(work: Work) -> _Part:
    touched = None if work.packs else accesses(work.command, work.steps)
    is_wide = not isinstance(work.command, Loop) and any(launch.grid.work_groups > 1 for launch in work.launches)
    return _Part(work, work.launches, touched, work.time, is_wide=is_wide)


def _blocks(work: Work, count: int, direction: int, rows: int) -> list[_Part]:
    """In the order that they run. The last of a loop's takes the rounds in which its lags catch up."""
    ((call, whole, *_),), steps = work.launches, work.steps
    packing, call = work.packed_once or (None, call)
    spans = [range(*ends) for ends in pairwise([*(steps * n // count for n in range(count)), len(whole)])]
    if direction < 0 and not isinstance(work.command, Loop):
        spans = [range(steps - span.stop, steps - span.start) for span in spans]
    launches = (Launch(call, span, call.grid(rows, len(span))) for span in spans if span)
    parts = [_Part(work, [own], accesses(work.command, steps, own.span), work.time / count) for own in launches]
    if packing:  # It reads the weights alone.
        assert isinstance(work.command, Product)
        weights = [Access(block.store, False, -math.inf, math.inf) for block in work.command.blocks]
        parts.insert(0, _Part(work, [Launch(packing, range(0), Grid(1))], weights, work.weights * FLOAT_PACKED))
    return parts


def _directions(works: Sequence[Work], block_time: float) -> list[int]:
    """Which way each goes through its blocks, or 0 if it stays whole."""
    wholes, before = [accesses(work.command, work.steps) for work in works], list[set[int]]()
    for number, own in enumerate(wholes):
        direct = (n for n in range(number) if own and wholes[n] and collide(wholes[n], own))
        before.append({earlier for n in direct for earlier in (n, *before[n])})
    after = [{n for n, own in enumerate(before) if number in own} for number in range(len(works))]
    long = {n for n, work in enumerate(works) if work.time >= _WORTH_DIVIDING}
    divisible = {n for n, work in enumerate(works) if work.is_divisible(block_time)}
    heavy = long & divisible
    directions = []
    for n in range(len(works)):
        related = (works[other].command for other in (n, *before[n], *after[n]))
        ways = {command.direction for command in related if isinstance(command, Loop)}
        gains = n in heavy or (n in divisible and heavy & before[n] and heavy & after[n])
        directions.append(ways.pop() if gains and len(ways) == 1 else 0)
    return directions


def _in_launches(parts: list[_Part], threads_a_queue: int) -> list[Launch]:
    """Each waits only for those that none of the others has waited for."""
    ordered: list[Launch] = []
    last: dict[_Part, int] = {}
    behind: dict[_Part, set[_Part]] = {}
    for part in parts:
        further = {earlier for other in part.after for earlier in behind[other]}
        behind[part] = further.union(part.after)
        after = tuple(sorted({last[other] for other in part.after if other not in further}))
        for launch in part.launches:
            back = tuple(len(ordered) - place for place in after)
            grid = launch.grid if part.is_wide else launch.grid.within(threads_a_queue)
            ordered.append(launch._replace(grid=grid, after=back, home=part.queue * threads_a_queue))
            after = (len(ordered) - 1,)
        last[part] = len(ordered) - 1
    return ordered
