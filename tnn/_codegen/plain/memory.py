"""Where an export's stores lie. One that a later tick reads is a ring in the state, and others share a work area."""

from collections import defaultdict
from typing import NamedTuple

from tnn._plan import allocation
from tnn._plan.commands import Retime
from tnn._plan.stores import Store, View
from tnn._plan.ticks import TickPlan, rate_of


class Use(NamedTuple):
    phase: int
    position: int  # Among all stages.
    lag: int
    shift: int = 0


class Memory:
    """For a function that takes up to `block` ticks at a time, each phase in its turn. `fed` are the inputs' stores."""

    def __init__(self, plan: TickPlan, fed: list[Store], block: int) -> None:
        writes: dict[Store, list[Use]] = defaultdict(list, {store: [Use(0, 0, 0)] for store in fed})
        reads: dict[Store, list[Use]] = defaultdict(list)
        stages = [(phase, stage) for phase, own in enumerate(plan.phases) for stage in own]
        for position, (phase, stage) in enumerate(stages, 1):
            for view in stage.writes():
                writes[view.store].append(Use(phase, position, stage.lag))
            for view in stage.reads():  # A faster reader takes each step several times.
                again = max(view.store.rate - rate_of(stage), 0) * isinstance(stage, Retime)
                reads[view.store].append(Use(phase, position, stage.lag + again, view.shift))
        for view in plan.outputs.values():
            reads[view.store].append(Use(len(plan.phases) - 1, len(stages) + 1, plan.latency))

        self.rings: dict[Store, int] = {}  # Their steps: a power of two.
        self.reach = 0  # The most ticks from a step's frame to its last read.
        self._spanning: set[Store] = set()  # Those in the work area that have a row for each tick.
        places: dict[Store, Store] = {}
        lifetimes: allocation.Lifetimes = {}
        for store, written in writes.items():
            uses = [*written, *reads[store]]
            first, last = min(use.lag for use in written), max(use.lag + use.shift * store.rate for use in uses)
            self.reach = max(self.reach, last)
            phases = {use.phase for use in uses} if block > 1 else {0}
            if last > first or any(use.shift for use in uses):
                steps = (last - first + (block - 1) * (len(phases) > 1)) // store.rate + 1
                self.rings[store] = 1 << (steps - 1).bit_length()
                continue
            positions = [use.position for use in uses]
            if len(phases) > 1:
                self._spanning.add(store)
                positions += [number for number, (phase, _) in enumerate(stages, 1) if phase in phases]
                positions += [0] * (0 in phases) + [len(stages) + 1] * (len(plan.phases) - 1 in phases)
            places[store] = Store(store.name, store.width, steps=block if store in self._spanning else 1)
            lifetimes[places[store]] = min(positions), max(positions)
        self.work = sum(allocation.allocate(lifetimes, "work", 2**62).values())  # floats
        self._offsets = {store: place.offset for store, place in places.items()}
        self.state = 0  # floats
        self.ring_offsets: dict[Store, int] = {}
        self.use_rings(self.rings)

    def use_rings(self, rings: dict[Store, int]) -> None:
        """Those of a larger block, so that both functions can work on one state."""
        self.rings, self.state = rings, 0
        for store, steps in rings.items():
            self.ring_offsets[store], self.state = self.state, self.state + steps * store.width

    def __contains__(self, store: Store) -> bool:
        return store in self.rings or store in self._offsets

    def row(self, view: View, shift: object = 0) -> str:
        """Its address at the step t - shift, which is due at the tick i of the block."""
        store = view.store
        if store in self.rings:
            step = f"(unsigned)(t{f' - {shift}' * bool(shift)}) % {self.rings[store]}"
            return f"state->past + {self.ring_offsets[store] + view.column} + {step} * {store.width}"
        return f"work + {self._offsets[store] + view.column}" + f" + i * {store.width}" * (store in self._spanning)

    def pitch(self, view: View) -> int:
        """From one of its steps to the next, within a ring's end or a block's."""
        return view.store.width * (1 if view.store in self.rings else view.store.rate)
