"""Programs: plans with their kernels, made once for each request and capacity."""

import weakref
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from tnn._backends.interface import Backend, Buffer, Executable
from tnn._engine.memory import Sizes, memory_problem
from tnn._engine.slow_builds import PLANNING, BuildClock
from tnn._errors import TNNError
from tnn._graph.wiring import Wiring
from tnn._plan import GradientRequest, Planner, PlannerOptions, Request
from tnn._plan.commands import Command, Plan
from tnn._plan.layout import Capacity, Layout
from tnn._plan.stores import feed_at

Memory = dict[str, Buffer]  # By space.

_LOADED_AT_ONCE = 4
_WORTH_GIVING_BACK = 16 << 20  # floats


class Runnable(NamedTuple):
    """Some of a plan's commands, ready to run."""

    plan: Plan
    executable: Executable
    commands: tuple[Command, ...]
    compiled_for: set[int]  # The numbers of rows that it has run on. Another may need other kernels.


class Program:
    """It holds nothing of any one call, so any number of frames can use it."""

    def __init__(
        self,
        request: Request,
        planner: Planner,
        backend: Backend,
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
        self._backend, self._disabled, self._check = backend, disabled, check
        self._scratch_sizes: dict[str, int] = {}
        self._runnables: dict[GradientRequest | None, Runnable] = {}
        self._spare: tuple[Memory, weakref.ref[object]] | None = None  # The last frame's memory, and that frame.

    def plan(self, gradients: GradientRequest | None) -> Plan:
        with self.clock.watching(PLANNING):
            return self.planner.plan(gradients)

    def forward(self) -> Runnable:
        if None not in self._runnables:
            plan = self.planner.plan()
            self._make_room(plan)
            executable = self._backend.load(plan, list(plan.phases), self._disabled)
            if self.planner.likeliest:
                self._runnables[self.planner.likeliest] = Runnable(plan, executable, tuple(plan.backward), set())
            self._runnables[None] = Runnable(plan, executable, (*plan.forward, *plan.commit), set())
        return self._runnables[None]

    def backward(self, gradients: GradientRequest) -> Runnable:
        self.forward()
        if gradients not in self._runnables:
            plan = self.plan(gradients)
            self._make_room(plan)
            executable = self._backend.load(plan, ["backward"], self._disabled)
            self._runnables[gradients] = Runnable(plan, executable, tuple(plan.backward), set())
        return self._runnables[gradients]

    def memory_for(self, frame: object) -> Memory:
        """The feed and what a backward pass will need. A frame takes over the last one's, if that has been dropped."""
        if self._spare and self._spare[1]() is None:
            memory = self._spare[0]
        else:
            plan = self.forward().plan
            rows, feeds = self.capacity.rows, plan.layout.feeds.items()
            sizes = plan.kept | {feed_at(rate): feed.size(rows, plan.extent.at(rate)) for rate, feed in feeds}
            memory = {space: self._backend.allocate(size, zeroed=False) for space, size in sizes.items()}
        self._spare = memory, weakref.ref(frame)
        return memory

    def unload(self) -> None:
        """Give the device's memory back. The plans stay, and frames keep their own."""
        self._runnables, self._spare = {}, None
        self._scratch_sizes, self.scratch = {}, {}

    def _make_room(self, plan: Plan) -> None:
        self._check(plan)
        for space, size in plan.scratch.items():
            if size > self._scratch_sizes.get(space, -1):
                self.scratch[space] = self._backend.allocate(size, zeroed=False)
                self._scratch_sizes[space] = size


class Programs:
    """One model's. All are kept, but only those used last hold memory on the device."""

    def __init__(self, wiring: Wiring, layout: Layout, backend: Backend, options: PlannerOptions, usual: Sizes) -> None:
        self._wiring, self._layout, self._backend, self._options = wiring, layout, backend, options
        self._usual = usual.capacity
        self._by_last_use: list[Program] = []

    def find(self, request: Request, sizes: Sizes) -> Program:
        """A program with room for these sizes. Results do not depend on how much room there is to spare."""
        for program in reversed(self._by_last_use):
            fits = program.request == request and program.capacity.holds(sizes.capacity)
            if fits and not self._is_wasteful(program, sizes):
                return program
        rounded = Capacity(*map(_rounded_up, sizes.capacity, self._usual))
        program = self._new(request, sizes, rounded)
        if rounded != sizes.capacity and memory_problem(
            self._wiring, self._layout, sizes, self._backend, program.planner.plan()
        ):
            program = self._new(request, sizes, sizes.capacity)
        for outgrown in self._by_last_use:
            if outgrown.request == request and program.capacity.holds(outgrown.capacity):
                outgrown.unload()
        self._by_last_use.insert(0, program)
        return program

    def load(self, request: Request, sizes: Sizes) -> Program:
        """The same, with its scratch on the device."""
        program = self.find(request, sizes)
        for other in self._by_last_use:
            if other.scratch and self._is_wasteful(other, sizes):
                other.unload()
        self.note_use(program)
        program.forward()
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
        wiring, layout, backend, options = self._wiring, self._layout, self._backend, self._options

        def check(plan: Plan) -> None:
            if problem := memory_problem(wiring, layout, sizes, backend, plan):
                raise TNNError(problem)

        clock, most_floats = BuildClock(), backend.largest_buffer // backend.dtype.itemsize
        with clock.watching(PLANNING):
            planner = Planner(
                wiring, layout, options, request, capacity, most_floats, backend.has_idle_cores(capacity.rows)
            )
            return Program(request, planner, backend, options.disabled, check, clock)


def _rounded_up(count: int, usual: int) -> int:
    """To the usual number, doubled or halved some times, so that sizes which keep changing need few capacities."""
    while usual < count:
        usual *= 2
    while usual > 1 and (usual + 1) // 2 >= count:
        usual = (usual + 1) // 2
    return usual
