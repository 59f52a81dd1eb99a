"""Proves that every read in a plan follows its write.

The plan is run on a shadow of its memory. Each float there holds a tag, of the store and step last written to it,
so a read also fails if another store, or another step of a one-step store, has taken the place.
"""

from collections.abc import Iterator

import numpy as np

from tnn._plan import commands
from tnn._plan.commands import Command, Plan, Stage, unrolled
from tnn._plan.stores import GRADIENTS, Store, View, segment_of, segments
from tnn._primitives.reductions import SegmentSum

_STEP_BITS = 32
_LONGEST_COMMAND = 120


class _Fault(Exception):
    pass


def misordered_read(plan: Plan) -> str | None:
    """The first fault, for a full feed or for a feed of one step."""
    try:
        for steps in sorted({plan.capacity.steps, 1}, reverse=True):
            _Shadow(plan, steps).run()
    except _Fault as fault:
        return str(fault)
    return None


class _Shadow:
    def __init__(self, plan: Plan, steps: int) -> None:
        self.plan = plan
        self.extent = plan.layout.extent(steps)
        self.steps = steps  # At the rate of the stage that is running.
        self.memory = {name: np.zeros(size, np.int64) for name, size in plan.spaces.items()}
        self.numbers = {store: number for number, store in enumerate(plan.stores, 1)}
        drops = [stage for stage in (*plan.forward, *plan.backward) if isinstance(stage, commands.DropWeights)]
        self.invariant = {store for drop in drops for store in (drop.source, drop.target)}
        self.invariant.update(store for store in plan.stores if store.invariant)
        self.sums: dict[Store, str] = {}  # The gradients that a backward pass has "begun", "added to" or "used".
        self.place: object = ""

    def run(self) -> None:
        self._phase("forward", self.plan.forward)
        self._phase("commit", self.plan.commit)
        for key, view in self.plan.outputs.items():
            self.place = f"the output {key}"
            self._read(view, self._all(view))
        for name in "backward", "a second backward pass":
            self.sums.clear()
            for space in self.plan.scratch:  # Another frame may have used it meanwhile.
                self.memory[space][:] = 0
            self._phase(name, self.plan.backward)
            for key, view in self.plan.input_gradients.items():
                self.place = f"the gradient of the input {key}"
                self._read(view, self._all(view))

    def _all(self, view: View) -> range:
        return range(self.extent.at(view.store.rate))

    def _phase(self, name: str, phase: list[Command]) -> None:
        for number, command in enumerate(phase, 1):
            try:
                for stage, span in unrolled(command, self.extent):
                    self.place, self.steps = stage, self.extent.at(stage.rate)
                    self._stage(stage, span)
            except _Fault as fault:
                raise _Fault(f"in {name}, command {number}: {fault}") from None

    def _stage(self, stage: Stage, span: range) -> None:
        reads = self._reads(stage, span)
        if isinstance(stage, commands.Checkpoint):
            for view, steps in reads:
                self._read(view, steps)
            self._write(*self._copied(stage, span)[stage.saves])
        elif isinstance(stage, commands.OverRuns):
            for view, steps in reads:
                self._read(view, steps)
            self._write(stage.y, self._all(stage.y))
        elif type(stage) is commands.Fusions:
            # Steps may run in any order, so another step's value must be there before the stage starts.
            for fusion in stage.fusions:
                for view, steps in self._steps_read(fusion.reads(), span):
                    self._read(view, steps if steps != span else range(0))
            for fusion in stage.fusions:
                for view, steps in self._steps_read(fusion.reads(), span):
                    self._read(view, steps)
                for node, view in fusion.writes:
                    self._write(view, segment_of(span.start) if isinstance(node.primitive, SegmentSum) else span)
        else:
            for view, steps in reads:
                self._read(view, steps)
            self._note_sums(stage)
            for view in stage.writes():
                self._write(view, range(-view.store.left, 0) if isinstance(stage, commands.Carry) else span)
        for view, steps in reads:  # A stage must not write over what it is still reading.
            self._read(view, steps)

    def _reads(self, stage: Stage, span: range) -> list[tuple[View, range]]:
        match stage:
            case commands.Carry():
                return [(view, self._carried(view.store)) for view in stage.reads()]
            case commands.OverRuns():
                return [(view, self._all(view)) for view in stage.reads()]
            case commands.Checkpoint():
                return [self._copied(stage, span)[not stage.saves]]
            case commands.ColumnSums() if stage.of_segments:
                span = range(segments(self.steps))
            case commands.SumRows() if stage.over_steps:
                span = range(self.steps)
        return list(self._steps_read(stage.reads(), span))

    def _carried(self, store: Store) -> range:
        """The steps that the next chunk may start from."""
        first = self.steps - self.plan.layout.lookahead // store.rate - store.left if store.rolls else -store.left
        return range(max(first, -store.left), self.steps)

    def _copied(self, stage: commands.Checkpoint, span: range) -> list[tuple[View, range]]:
        """The state's step, unless that lies outside the chunk and its margin, and the checkpoint's."""
        before = span.start - stage.state.shift
        is_there = -stage.state.store.left <= before < self.steps
        return [(stage.state, range(before, before + is_there)), (stage.saved, segment_of(span.start))]

    def _steps_read(self, views: list[View], span: range) -> Iterator[tuple[View, range]]:
        for view in views:
            first = span.start - view.shift
            yield view, range(first if view.crosses_chunks else max(first, 0), min(span.stop - view.shift, self.steps))

    def _note_sums(self, stage: Stage) -> None:
        """A gradient is cleared or overwritten, then added to, and only then read."""
        for number, store in enumerate(view.store for view in stage.writes()):
            overwrites = isinstance(stage, commands.OuterProducts) and stage.overwrites[number]
            state = self.sums.get(store)
            if isinstance(stage, commands.Clear) or overwrites:
                if state not in (None, "begun"):
                    self._fail(f"wipes out what was added to {store.name}")
                self.sums[store] = "added to" if overwrites else "begun"
            elif store.space == GRADIENTS or isinstance(stage, commands.OuterProducts | commands.ColumnSums):
                if state in (None, "used"):
                    self._fail(f"adds to {store.name} {'after it was read' if state else 'before it is cleared'}")
                self.sums[store] = "added to"
        if isinstance(stage, commands.DropWeights) and stage.adds:
            self.sums[stage.source] = "used"

    def _cells(self, view: View, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """The view's shadow at these steps, and the tags that belong there."""
        store = view.store
        steps = range(1) if store in self.invariant else steps
        flat = self.memory[store.space][store.offset : store.offset + store.size]
        first, count = store.left + store.slot(steps.start), 1 if store.transient else len(steps)
        if len(flat) < store.size or first < 0 or first + count > store.shape[0] or count < len(steps):
            self._fail(f"uses steps {steps[0]} to {steps[-1]} of {store.name}, which has no room for them")
        cells = flat.reshape(-1, store.rows, store.pitch)[first : first + count, :, view.column :][:, :, : view.width]
        return cells, (self.numbers[store] << _STEP_BITS) + store.left + np.array(steps)[:, None, None]

    def _write(self, view: View, steps: range) -> None:
        for run in _runs(view.store, steps) if view.store in self.numbers else ():
            cells, tags = self._cells(view, run)
            cells[:] = tags

    def _read(self, view: View, steps: range) -> None:
        # The feed, seeds, state and parameters are always there.
        for run in _runs(view.store, steps) if view.store in self.numbers else ():
            self._read_run(view, run)

    def _read_run(self, view: View, steps: range) -> None:
        cells, tags = self._cells(view, steps)
        if (wrong := cells != tags).any():
            where = tuple(np.argwhere(wrong)[0])
            number, step = divmod(int(cells[where]), 1 << _STEP_BITS)
            if not number:
                problem = "before it is written"
            elif (other := self.plan.stores[number - 1]) is view.store:
                problem = f"but its place holds step {step - other.left}"
            else:
                problem = f"but its place holds {other.name}"
            self._fail(f"reads {view} at step {steps[where[0]]} {problem}")

    def _fail(self, problem: str) -> None:
        place = str(self.place)
        raise _Fault(f"`{place if len(place) <= _LONGEST_COMMAND else place[:_LONGEST_COMMAND] + '...'}` {problem}")


def _runs(store: Store, steps: range) -> list[range]:
    """The steps, in runs that lie one after another in the store."""
    return [range(step, step + 1) for step in steps] if store.rolls else [steps] * bool(steps)
