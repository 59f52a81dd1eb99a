"""With fewer rows than cores, a loop leaves some idle. So commands run side by side, as far as their memory allows.

Loops, and the work that feeds or follows them, go in blocks of steps: a layer starts on one block while the layer below
does the next. A launch waits for other launches, and never a team for another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from tnn._codegen.calls import Launch
from tnn._codegen.costs import FLOAT_PACKED, LAUNCH, weights_of
from tnn._codegen.hazards import Accesses, accesses, collide
from tnn._plan.commands import Command, Loop, Product, ScanLoop

_WORTH_DIVIDING = 7 * LAUNCH
_MOST_BLOCKS = 8
_MOST_COMMANDS = 100  # Each part is compared with every other.


class Work(NamedTuple):
    """A command, on one feed."""

    command: Command
    steps: int
    time: float  # On one core.
    launches: list[Launch]
    packs: bool  # Its first launches pack its weights.

    def is_divisible(self, spare: float) -> bool:
        """Each block fetches a product's weights again, and has that much time for it."""
        fetching = weights_of(self.command) * FLOAT_PACKED if isinstance(self.command, Product) else 0
        is_one_call = len(self.launches) == 1 and self.launches[0].call.divisible
        return is_one_call and fetching <= spare and not isinstance(self.command, ScanLoop)


@dataclass(eq=False)
class _Part:
    work: Work
    launches: list[Launch]
    accesses: Accesses
    time: float
    after: list["_Part"] = field(default_factory=list)
    lane: int = 0
    remaining: float = 0.0  # The longest way from its start to the end of all.

    @cached_property
    def uses_temporaries(self) -> bool:
        return any(launch.call.uses_temporaries for launch in self.launches)


def wavefront(works: Sequence[Work], lanes: int, rows: int, cores: int) -> list[Launch] | None:
    """`lanes` is how many loops the cores can run at once. None if the loops are too short to gain."""
    longest = max((work.time for work in works if isinstance(work.command, Loop)), default=0)
    if longest <= _WORTH_DIVIDING or len(works) > _MOST_COMMANDS:
        return None
    blocks = min(round(math.sqrt(longest / (2 * LAUNCH))), _MOST_BLOCKS)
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
    return _in_launches(_in_lanes(parts, lanes), cores // lanes)


def _in_lanes(parts: list[_Part], count: int) -> list[_Part]:
    """Rehearses the pass, to give each part a lane and to put the urgent ones first.

    Each part then also waits for the one before it in its lane, and for the last one that used the temporaries.
    """
    ends: dict[_Part | None, float] = {None: 0.0}
    lanes: list[_Part | None] = [None] * count
    with_temporaries: _Part | None = None
    while ready := [part for part in parts if part not in ends and all(other in ends for other in part.after)]:
        lane = min(range(count), key=lambda lane: ends[lanes[lane]])
        waits = {
            part: [*part.after, lanes[lane], with_temporaries if part.uses_temporaries else None] for part in ready
        }
        starts = {part: max(map(ends.__getitem__, own)) for part, own in waits.items()}
        part = lanes[lane] = min(ready, key=lambda part: (starts[part], -part.remaining))
        part.lane = lane
        part.after, ends[part] = list(filter(None, waits[part])), starts[part] + part.time
        with_temporaries = part if part.uses_temporaries else with_temporaries
    return list(filter(None, ends))


def _whole(work: Work) -> _Part:
    return _Part(work, work.launches, None if work.packs else accesses(work.command, work.steps), work.time)


def _blocks(work: Work, count: int, direction: int, rows: int) -> list[_Part]:
    """In the order that they run. The last of a loop's takes the rounds in which its lags catch up."""
    ((call, whole, *_),), steps = work.launches, work.steps
    spans = [range(*ends) for ends in pairwise([*(steps * n // count for n in range(count)), len(whole)])]
    repacked = weights_of(work.command) if isinstance(work.command, Product) and call.uses_temporaries else 0
    time = work.time / count + repacked * FLOAT_PACKED
    if direction < 0 and not isinstance(work.command, Loop):
        spans = [range(steps - span.stop, steps - span.start) for span in spans]
    launches = (Launch(call, span, call.grid(rows, len(span))) for span in spans if span)
    return [_Part(work, [launch], accesses(work.command, steps, launch.span), time) for launch in launches]


def _directions(works: Sequence[Work], block_time: float) -> list[int]:
    """Which way each goes through its blocks, or 0 if it stays whole."""
    wholes, before = [accesses(work.command, work.steps) for work in works], list[set[int]]()
    for number, own in enumerate(wholes):
        direct = (n for n in range(number) if own and wholes[n] and collide(wholes[n], own))
        before.append({earlier for n in direct for earlier in (n, *before[n])})
    after = [{n for n, own in enumerate(before) if number in own} for number in range(len(works))]
    loops = {n for n, work in enumerate(works) if isinstance(work.command, Loop)}
    long = {n for n, work in enumerate(works) if work.time >= _WORTH_DIVIDING}
    divisible = {n for n, work in enumerate(works) if work.is_divisible(block_time)}
    heavy = long & divisible
    directions = []
    for n in range(len(works)):
        related = (works[other].command for other in (n, *before[n], *after[n]))
        ways = {command.direction for command in related if isinstance(command, Loop)}
        gains = n in heavy or (n in divisible and heavy & before[n] and heavy & after[n])
        if not loops & {n, *after[n]} and long - {n, *before[n], *after[n]}:
            gains = False  # No loop waits for it, and other work can fill the cores meanwhile.
        directions.append(ways.pop() if gains and len(ways) == 1 else 0)
    return directions


def _in_launches(parts: list[_Part], threads_a_lane: int) -> list[Launch]:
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
            ordered.append(launch._replace(after=back, home=part.lane * threads_a_lane))
            after = (len(ordered) - 1,)
        last[part] = len(ordered) - 1
    return ordered
