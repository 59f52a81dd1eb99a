"""Programs: plans with their kernels, made once for each request and capacity."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

from tnn._engine.memory import Sizes, memory_problem
from tnn._engine.slow_builds import COMPILING, PLANNING, BuildClock
from tnn._engine.weights import Weights
from tnn._errors import TNNError
from tnn._graph.wiring import Wiring
from tnn._plan import GradientRequest, Planner, PlannerOptions, Request
from tnn._plan.commands import Command, Plan
from tnn._plan.layout import Capacity, Extent, Layout
from tnn._plan.stores import GRADIENTS, PARAMETERS, STATE, Place, feed_at
from tnn._runtimes.interface import Buffer, Buffers, Executable, Replay, Runtime

Memory = dict[str, Buffer]  # By space.

_LOADED_AT_ONCE = 4
_WORTH_GIVING_BACK = 16 << 20  # floats
_STEPS_KEPT, _STEPS_FOR_A_REPLAY = 20_000, 20  # A replay's size may grow with its steps.


class Pass:
    """Some of a plan's commands, with a replay for each size of feed that they have run on lately."""

    def __init__(self, plan: Plan, executable: Executable, commands: Sequence[Command], clock: BuildClock) -> None:
        self.plan, self.commands = plan, commands
        self.replays: dict[Hashable, Any] = {}  # With whatever else a frame keeps for such calls.
        self._executable, self._clock = executable, clock
        self._steps_kept = 0

    def prepare(
        self, commands: Sequence[Command], rows: int, extent: Extent, reads: Sequence[Place], writes: Sequence[Place]
    ) -> Replay:
        """For the caller to keep in `replays`."""
        self._steps_kept += extent.steps + _STEPS_FOR_A_REPLAY
        if self._steps_kept > _STEPS_KEPT:
            self.replays, self._steps_kept = {}, 0
        with self._clock.watching(COMPILING) if self._executable.compiles else nullcontext():
            return self._executable.prepare(commands, rows, extent, reads, writes)


class Program:
    """It holds nothing of any one call, so any number of frames can use it."""

    def __init__(
        self,
        request: Request,
        planner: Planner,
        runtime: Runtime,
        disabled: frozenset[str],
        check: Callable[[Plan], None],
        clock: BuildClock,
    ) -> None:
        self.request = request
        self.planner = planner
        self.clock = clock
        plan = planner.plan()
        self.capacity = plan.capacity
        self.floats = sum((plan.scratch | plan.kept).values()) + plan.layout.feed.size(*self.capacity)
        self.scratch: Memory = {}
        self._runtime, self._disabled, self._check = runtime, disabled, check
        self._scratch_sizes: dict[str, int] = {}
        self._passes: dict[GradientRequest | None, Pass] = {}
        self._spare: tuple[Memory, weakref.ref[object]] | None = None  # The last frame's memory, and that frame.
        self._last_buffers: tuple[Memory, Buffer, Buffers] | None = None

    def plan(self, gradients: GradientRequest | None) -> Plan:
        with self.clock.watching(PLANNING):
            return self.planner.plan(gradients)

    def forward(self) -> Pass:
        if None not in self._passes:
            plan = self.planner.plan()
            self._make_room(plan)
            executable = self._runtime.load(plan, list(plan.phases), self._disabled)
            if self.planner.likeliest:
                self._passes[self.planner.likeliest] = Pass(plan, executable, plan.backward, self.clock)
            self._passes[None] = Pass(plan, executable, [*plan.intake, *plan.forward, *plan.commit], self.clock)
        return self._passes[None]

    def backward(self, gradients: GradientRequest) -> Pass:
        self.forward()
        if gradients not in self._passes:
            plan = self.plan(gradients)
            self._make_room(plan)
            executable = self._runtime.load(plan, ["backward"], self._disabled)
            self._passes[gradients] = Pass(plan, executable, plan.backward, self.clock)
        return self._passes[gradients]

    def memory_for(self, frame: object) -> Memory:
        """The feed and what a backward pass will need. A frame takes over the last one's, if that has been dropped."""
        if self._spare and self._spare[1]() is None:
            memory = self._spare[0]
        else:
            plan = self.forward().plan
            rows, feeds = self.capacity.rows, plan.layout.feeds.items()
            sizes = plan.kept | {feed_at(rate): feed.size(rows, plan.extent.at(rate)) for rate, feed in feeds}
            memory = {space: self._runtime.allocate(size, zeroed=False) for space, size in sizes.items()}
        self._spare = memory, weakref.ref(frame)
        return memory

    def buffers(self, memory: Memory, state: Buffer, weights: Weights) -> Buffers:
        """All spaces. It is the same mapping as long as they are the same, so that a runtime need not look into it."""
        last = self._last_buffers
        if not last or last[0] is not memory or last[1] is not state:
            shared = {PARAMETERS: weights.values, GRADIENTS: weights.gradients, STATE: state}
            last = self._last_buffers = memory, state, shared | memory | self.scratch
        return last[2]

    def unload(self) -> None:
        """Give the device's memory back. The plans stay, and frames keep their own."""
        self._passes, self._spare, self._last_buffers = {}, None, None
        self._scratch_sizes, self.scratch = {}, {}

    def _make_room(self, plan: Plan) -> None:
        self._check(plan)
        for space, size in plan.scratch.items():
            if size > self._scratch_sizes.get(space, -1):
                self._last_buffers = None
                self.scratch[space] = self._runtime.allocate(size, zeroed=False)
                self._scratch_sizes[space] = size


class Programs:
    """One model's. All are kept, but only those used last hold memory on the device."""

    def __init__(self, wiring: Wiring, layout: Layout, runtime: Runtime, options: PlannerOptions, usual: Sizes) -> None:
        self._wiring, self._layout, self._runtime, self._options = wiring, layout, runtime, options
        self._usual = usual.capacity
        self._by_last_use: list[Program] = []
        self._last_loaded: tuple[Request, Sizes, Program] | None = None

    def find(self, request: Request, sizes: Sizes) -> Program:
        """A program with room for these sizes. Results do not depend on how much room there is to spare."""
        for program in reversed(self._by_last_use):
            fits = program.request == request and program.capacity.holds(sizes.capacity)
            if fits and not self._is_wasteful(program, sizes):
                return program
        rounded = Capacity(*map(_rounded_up, sizes.capacity, self._usual))
        program = self._new(request, sizes, rounded)
        if rounded != sizes.capacity and memory_problem(
            self._wiring, self._layout, sizes, self._runtime, program.planner.plan()
        ):
            program = self._new(request, sizes, sizes.capacity)
        for outgrown in self._by_last_use:
            if outgrown.request == request and program.capacity.holds(outgrown.capacity):
                outgrown.unload()
        self._by_last_use.insert(0, program)
        self._last_loaded = None
        return program

    def load(self, request: Request, sizes: Sizes) -> Program:
        """The same, with its scratch on the device."""
        last = self._last_loaded
        if last and last[0] == request and last[1] == sizes and last[2] is self._by_last_use[-1]:
            return last[2]
        program = self.find(request, sizes)
        for other in self._by_last_use:
            if other.scratch and self._is_wasteful(other, sizes):
                other.unload()
        self.note_use(program)
        program.forward()
        self._last_loaded = request, sizes, program
        return program

    def note_use(self, program: Program) -> None:
        if self._by_last_use[-1] is not program:
            self._by_last_use = [*(other for other in self._by_last_use if other is not program), program]
            for other in self._by_last_use[:-_LOADED_AT_ONCE]:
                other.unload()

    def unload(self) -> None:
        for program in self._by_last_use:
            program.unload()

    def _is_wasteful(self, program: Program, sizes: Sizes) -> bool:
        """One huge call must not hold its memory for good. Rounding alone gives less than four times the room."""
        return program.floats > _WORTH_GIVING_BACK and prod(program.capacity) > 4 * max(
            prod(sizes.capacity), prod(self._usual)
        )

    def _new(self, request: Request, sizes: Sizes, capacity: Capacity) -> Program:
        wiring, layout, runtime, options = self._wiring, self._layout, self._runtime, self._options

        def check(plan: Plan) -> None:
            if problem := memory_problem(wiring, layout, sizes, runtime, plan):
                raise TNNError(problem)

        clock, most_floats = BuildClock(), runtime.largest_buffer // runtime.dtype.itemsize
        with clock.watching(PLANNING):
            planner = Planner(
                wiring, layout, options, request, capacity, most_floats, runtime.has_idle_cores(capacity.rows)
            )
            return Program(request, planner, runtime, options.disabled, check, clock)


def _rounded_up(count: int, usual: int) -> int:
    """To the usual number, doubled or halved some times, so that sizes which keep changing need few capacities."""
    while usual < count:
        usual *= 2
    while usual > 1 and (usual + 1) // 2 >= count:
        usual = (usual + 1) // 2
    return usual
