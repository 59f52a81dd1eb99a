"""Gives each of a plan's stores its place in memory."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Sequence

from tnn._plan.commands import Command, Loop, stages_of
from tnn._plan.stores import Space, Store, aligned

Lifetimes = dict[Store, tuple[int, int]]  # The first and the last command that use each store.


def shrink_transients(stores: Sequence[Store], commands: Sequence[Command], read_later: Collection[Store]) -> None:
    """A store that is written and read within one round of a loop needs only one step."""
    users: dict[Store, set[tuple[Loop, int] | None]] = defaultdict(set)
    for command in commands:
        for stage in stages_of(command):
            for view in (*stage.reads(), *stage.writes()):
                users[view.store].add((command, stage.lag) if isinstance(command, Loop) and not view.shift else None)
    for store in stores:
        if len(users[store]) == 1 and None not in users[store] and store not in read_later and not store.rolls:
            store.steps, store.transient = 1, True


def lifetimes(stores: Sequence[Store], commands: Sequence[Command], read_later: Collection[Store]) -> Lifetimes:
    found: Lifetimes = {}
    for time, command in enumerate(commands):
        for stage in stages_of(command):
            for view in (*stage.writes(), *stage.reads()):
                found[view.store] = found.get(view.store, (time,))[0], time
    return {store: (found[store][0], len(commands) if store in read_later else found[store][1]) for store in stores}


def all_at_once(stores: Sequence[Store]) -> Lifetimes:
    return dict.fromkeys(stores, (0, 0))


def allocate(stores: Lifetimes, prefix: str, largest_buffer: int) -> dict[str, int]:
    """A store takes the smallest place that an earlier one has finished with. Returns the spaces' sizes."""
    spaces: list[Space] = []
    free: list[tuple[int, str, int]] = []  # size, space, offset
    in_use: list[tuple[int, int, str, int]] = []  # last command, then the same
    for store in sorted(stores, key=lambda store: (stores[store][0], -store.size)):
        (first, last), size = stores[store], aligned(store.size)
        while in_use and in_use[0][0] < first:
            insort(free, heapq.heappop(in_use)[1:])
        if (fit := bisect_left(free, (size, "", 0))) < len(free):
            room, store.space, store.offset = free.pop(fit)
            if room > size:
                insort(free, (room - size, store.space, store.offset + size))
        else:
            if not spaces or spaces[-1].size + size > largest_buffer:
                spaces.append(Space(f"{prefix}{len(spaces)}"))
            spaces[-1].add(store)
        heapq.heappush(in_use, (last, size, store.space, store.offset))
    return {space.name: space.size for space in spaces}
