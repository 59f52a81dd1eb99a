"""Gives each of a plan's stores its place in memory."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict

from tnn._plan.commands import Loop, Plan, stages_of
from tnn._plan.stores import Space, Store, aligned


def shrink_transients(plan: Plan) -> None:
    """A store that is written and read within one round of a loop needs only one step."""
    users: dict[Store, set[tuple[Loop, int] | None]] = defaultdict(set)
    for view in (*plan.outputs.values(), *plan.input_gradients.values()):
        users[view.store].add(None)
    for command in (*plan.forward, *plan.commit, *plan.backward):
        for stage in stages_of(command):
            for view, offset in (*stage.reads(), *((view, 0) for view in stage.writes())):
                users[view.store].add((command, stage.lag) if isinstance(command, Loop) and not offset else None)
    for store in plan.stores:
        if len(users[store]) == 1 and None not in users[store]:
            store.steps, store.transient = 1, True


def allocate(plan: Plan, largest_buffer: int, share: bool) -> None:
    """With `share`, a store takes the smallest place that an earlier one has finished with."""
    lifetimes = _lifetimes(plan) if share else dict.fromkeys(plan.stores, (0, 0))
    spaces = [Space("work0")]
    free: list[tuple[int, str, int]] = []  # size, space, offset
    in_use: list[tuple[int, int, str, int]] = []  # last command, then the same
    for store in sorted(plan.stores, key=lambda store: (lifetimes[store][0], -store.size)):
        (first, last), size = lifetimes[store], aligned(store.size)
        while in_use and in_use[0][0] < first:
            insort(free, heapq.heappop(in_use)[1:])
        if (fit := bisect_left(free, (size, "", 0))) < len(free):
            room, store.space, store.offset = free.pop(fit)
            if room > size:
                insort(free, (room - size, store.space, store.offset + size))
        else:
            if spaces[-1].size and spaces[-1].size + size > largest_buffer:
                spaces.append(Space(f"work{len(spaces)}"))
            spaces[-1].add(store)
        heapq.heappush(in_use, (last, size, store.space, store.offset))
    plan.spaces |= {space.name: space.size for space in spaces}


def _lifetimes(plan: Plan) -> dict[Store, tuple[int, int]]:
    commands = [*plan.forward, *plan.commit, *plan.backward]
    turn = len(commands) - len(plan.backward)
    lifetimes: dict[Store, tuple[int, int]] = {}

    def use(store: Store, time: int) -> None:
        first, last = lifetimes.get(store, (time, time))
        # What the forward pass leaves for the backward pass must survive it: it may run twice.
        lifetimes[store] = first, len(commands) if first < turn <= time else max(last, time)

    for time, command in enumerate(commands):
        for stage in stages_of(command):
            for view in (*stage.writes(), *(view for view, _ in stage.reads())):
                use(view.store, time)
    for view in plan.outputs.values():
        use(view.store, turn - 1)
    for view in plan.input_gradients.values():
        use(view.store, len(commands))
    return lifetimes
