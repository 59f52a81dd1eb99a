"""Turns a plan's commands into kernel launches, as data."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tnn._codegen import library, runs
from tnn._codegen.calls import TEMPORARY, Call, Grid, Launch, ceil_div, jobs, operand, parameter_jobs, stepping_operand
from tnn._codegen.costs import L2_FLOATS, L3_FLOATS, on_a_feed, weights_in, weights_of
from tnn._codegen.families import Family
from tnn._codegen.fusion_source import FORMS
from tnn._codegen.generator import Generator
from tnn._codegen.products import Products
from tnn._codegen.steps import followers, step_call
from tnn._codegen.tiles import GpuTiles
from tnn._codegen.wavefront import Work, wavefront
from tnn._plan import commands
from tnn._plan.commands import AtStep, Command, Loop, Plan, Stage, require_complete
from tnn._plan.layout import Extent
from tnn._plan.stores import FEED, STATE, Learned, feed_at
from tnn._primitives.parameters import hash_name
from tnn._primitives.time import LABELLED

_SHORTEST_WAVEFRONT = 32  # steps


class Schedule(NamedTuple):
    """Some commands' launches, for a feed of one size."""

    packing: list[Launch]  # Of the parameters. They come first, if those have changed.
    launches: list[Launch]
    nanoseconds: float  # Roughly, on one core.
    is_serial: bool = False  # Whether it is too small to be worth a second thread.


class _StepCalls(NamedTuple):
    """One stage's, at one step of its loop. A stage that shares the launch of a product before it has none."""

    calls: list[Call]
    narrow: Call | None = None  # In their place, while they would leave some of the device idle.
    only_first: bool = False  # At later steps, the product of the step before takes it along.

    def on(self, rows: int, cores: int) -> list[Call]:
        return [self.narrow] if self.narrow and self.calls[0].grid(rows, 1).work_groups < cores else self.calls


class _LoopCalls(NamedTuple):
    whole: Call | None  # One kernel for all steps, if the rows never meet.
    stepped: list[_StepCalls]


class Translation:
    """The calls of some of a plan's phases. Nothing in them depends on how many rows and steps are fed."""

    def __init__(self, plan: Plan, phases: Sequence[str], family: Family, disabled: Collection[str] = ()) -> None:
        self.family = family
        self.products = Products(family, weights_keep_changing=plan.seeds is not None, small=plan.small)
        self._plan = plan
        self._loop_kernels = "loop_kernels" not in disabled
        self._may_be_serial = "chain" not in disabled
        self._may_overlap = "wavefront" not in disabled
        self._generator = Generator(self.products)
        self._of_stage: dict[Stage, list[Call]] = {}
        self._of_loop: dict[Loop, _LoopCalls] = {}
        by_phase = ([command for command in plan.phases[phase] if isinstance(command, Loop)] for phase in phases)
        self._loops_beside = {loop: len(loops) for loops in by_phase for loop in loops}  # Itself included.
        self._before: dict[Command, list[Call]] = {}
        self._packed_once: dict[Command, tuple[Call, Call]] = {}
        for command in (command for phase in phases for command in plan.phases[phase]):
            self._translate(command)
            # Dropped and computed weights are new in every chunk, and another chunk's may be packed meanwhile.
            if packing := self.products.take_dropped_packing():
                self._before[command] = packing
        self.packing = self.products.take_parameter_packing()

    @property
    def temporaries(self) -> int:
        """Floats."""
        return max([self.family.product_temporaries, *(c.temporaries for own in self._of_stage.values() for c in own)])

    def calls(self, rows: int, extent: Extent) -> list[Call]:
        """All that a feed of this size can need."""
        in_loops = {stage for loop in self._of_loop for stage in loop.stages}
        groups = [own for stage, own in self._of_stage.items() if stage not in in_loops]
        for loop, own in self._of_loop.items():
            whole = self._one_kernel(loop, rows, extent)
            groups += [[whole]] if whole else [each.on(rows, self.family.cores) for each in own.stepped]
        others = *self._before.values(), *self._packed_once.values(), self.packing
        return [call for group in (*groups, *others) for call in group]

    def schedule(self, own: Sequence[Command], rows: int, extent: Extent) -> Schedule:
        time = sum(on_a_feed(command, rows, extent, self.family.tiles.v) for command in own)
        is_serial = self._may_be_serial and self.family.is_for_one_core(time)
        launches = None if is_serial else self._as_wavefront(own, rows, extent)
        launches = launches or [launch for command in own for launch in self.launches(command, rows, extent)]
        packing = [Launch(call, range(0), call.grid(rows, 0)) for call in self.packing]
        return Schedule(packing, launches, time, is_serial)

    def launches(self, command: Command, rows: int, extent: Extent) -> list[Launch]:
        grids: dict[tuple[Call, int], Grid] = {}  # A loop's steps all have the same.
        return [
            Launch(call, span, grids.get(key := (call, len(span))) or grids.setdefault(key, call.grid(rows, len(span))))
            for call, span in self._spans(command, rows, extent)
        ]

    def _spans(self, command: Command, rows: int, extent: Extent) -> Iterator[tuple[Call, range]]:
        """A command's calls in order, each with the steps that it covers or, for a whole loop, the rounds."""
        yield from ((call, range(extent.steps)) for call in self._before.get(command, ()))
        if not isinstance(command, Loop):
            for stage, span in commands.unrolled(command, extent):
                yield from self._divided(stage, self._of_stage[stage], rows, span)
        elif whole := self._one_kernel(command, rows, extent):
            yield from self._divided(command, [whole], rows, range(command.rounds(extent.at(command.rate))))
        else:
            steps, stepped = extent.at(command.rate), self._of_loop[command].stepped
            calls, first = [own.on(rows, self.family.cores) for own in stepped], range(steps)[:: command.direction][:1]
            for number, step in command.schedule(steps):
                if step in first or not stepped[number].only_first:
                    yield from ((call, range(step, step + 1)) for call in calls[number])

    def _as_wavefront(self, own: Sequence[Command], rows: int, extent: Extent) -> list[Launch] | None:
        """Launches that may run side by side, if the rows leave cores idle and every loop is one kernel."""
        if not (self._may_overlap and len(own) > 1 and self.family.has_idle_cores(rows)):
            return None
        works = []
        for command in own:
            if isinstance(command, AtStep) or (
                isinstance(command, Loop) and not self._one_kernel(command, rows, extent)
            ):
                return None
            steps, launches = extent.at(command.rate), self.launches(command, rows, extent)
            time = on_a_feed(command, 1 if isinstance(command, Loop) else rows, extent, self.family.tiles.v)
            works.append(Work(command, steps, time, launches, command in self._before, self._packed_once.get(command)))
        return wavefront(works, min(self.family.cores // rows, len(works)), rows, self.family.cores)

    def _divided(self, command: Command, calls: list[Call], rows: int, span: range) -> Iterator[tuple[Call, range]]:
        can_be = all(call.divisible or call.adds_up for call in calls)
        longest = self.family.span_of_a_launch(command, rows) if can_be else len(span)
        return ((call, span[start : start + longest]) for start in range(0, len(span), longest) for call in calls)

    def _one_kernel(self, loop: Loop, rows: int, extent: Extent) -> Call | None:
        family, loops = self.family, self._loops_beside[loop]
        overlaps = self._may_overlap and family.has_idle_cores(rows) and extent.at(loop.rate) >= _SHORTEST_WAVEFRONT
        fills_cores = overlaps and loops * rows >= family.cores and weights_in(loop) <= L3_FLOATS
        return self._of_loop[loop].whole if fills_cores or family.prefers_one_kernel(loop, rows) else None

    def _translate(self, command: Command) -> None:
        if isinstance(command, Loop):
            # No barrier spans work-groups, so a loop whose rows meet needs launches at every step.
            rows_meet = any(isinstance(stage, commands.SumRows) for stage in command.stages)
            # Only a launch of its own takes small weights, which pays once they do not stay in the cache.
            is_small = any(
                self.products.bits_of(own) < 32 for own in command.stages if isinstance(own, commands.Product)
            )
            is_whole = self._loop_kernels and not rows_meet and not (is_small and weights_in(command) > L2_FLOATS)
            whole = self._placed(self._generator.loop(command), command.rate) if is_whole else None
            self._of_loop[command] = _LoopCalls(whole, self._stepped(command))
        else:
            for stage in commands.stages_of(command):
                self._stage(stage, once_a_chunk=not isinstance(command, AtStep) or command.step is None)

    def _stepped(self, loop: Loop) -> list[_StepCalls]:
        tiles, found = self.family.tiles, dict[Stage, _StepCalls]()
        for stage in (stage for stage in loop.stages if stage not in found):
            if isinstance(tiles, GpuTiles) and isinstance(stage, commands.Product) and stage.parts.number == 1:
                after = followers(loop, stage)
                wide, narrow = (
                    self._placed(step_call(self.products, tiles, stage, after, is_narrow), stage.rate)
                    for is_narrow in (False, True)
                )
                found[stage] = _StepCalls([wide], narrow)
                for own, ahead in after:
                    found[own] = found[own]._replace(only_first=True) if ahead else _StepCalls([])
            else:
                found[stage] = _StepCalls(self._stage(stage, once_a_chunk=False))
        return [found[stage] for stage in loop.stages]

    def _stage(self, stage: Stage, once_a_chunk: bool) -> list[Call]:
        if stage not in self._of_stage:
            calls = STAGES[type(stage)](self, stage, once_a_chunk)
            self._of_stage[stage] = [self._placed(call, stage.rate) for call in calls]
        return self._of_stage[stage]

    def _placed(self, call: Call, rate: int) -> Call:
        """A kernel knows the chunk only from the feed that it is handed."""
        if "chunk" in call.args:
            call.args["chunk"] = feed_at(rate)
        if self._plan.keeps_subnormals and call.kernel.body:
            call.kernel = replace(call.kernel, keeps_subnormals=True)
        return call

    def _ages(self, stage: commands.Ages, once_a_chunk: bool) -> list[Call]:
        family, layout = self.family, self._plan.layout
        labelled = layout.feed.columns[LABELLED].start if LABELLED in layout.feed.columns else -1
        args = {"feed": feed_at(stage.rate), "labelled": labelled}

        def grid(rows: int, steps: int) -> Grid:
            return family.work_groups(ceil_div(rows * steps, family.tiles.threads), rows * steps)

        if stage.rate > 1:
            return [Call(library.SLOWER_AGES, args | {"fine": FEED, "every": stage.rate}, grid)]
        args |= {"blank": layout.feed.blank(), "oldest": layout.state.oldest, "period": layout.period}
        return [Call(library.AGES, args, grid)]

    def _fusions(self, stage: commands.Fusions | commands.Checkpoint, once_a_chunk: bool) -> list[Call]:
        return [self._generator.fusions(stage)]

    def _column_sums(self, stage: commands.ColumnSums, once_a_chunk: bool) -> list[Call]:
        return [self._generator.column_sums(stage)]

    def _step_sums(self, stage: commands.StepSums, once_a_chunk: bool) -> list[Call]:
        return [self._generator.step_sums(stage)]

    def _product(self, stage: commands.Product, once_a_chunk: bool) -> list[Call]:
        call = self.products.multiply(stage, once_a_chunk)
        if call.uses_temporaries and self.family.has_idle_cores(1) and weights_of(stage) <= L3_FLOATS:
            packing, block = self.products.packed_once(stage)
            self._packed_once[stage] = packing, self._placed(block, stage.rate)
        return [call]

    def _outer_products(self, stage: commands.OuterProducts, once_a_chunk: bool) -> list[Call]:
        return self.products.gradient(stage)

    def _sum_rows(self, stage: commands.SumRows, once_a_chunk: bool) -> list[Call]:
        family, width = self.family, stage.x.width
        args = {"chunk": FEED, "width": width, "over_steps": stage.over_steps, "only_emitted": stage.only_emitted}
        args |= stepping_operand("x", stage.x) | stepping_operand("y", stage.y)

        def grid(rows: int, steps: int) -> Grid:
            across = ceil_div(width, family.tiles.threads * family.tiles.v)
            return family.work_groups(across * (1 if stage.over_steps else steps), rows * steps * width)

        return [Call(library.SUM_ROWS, args, grid, divisible=not stage.over_steps)]

    def _retime(self, stage: commands.Retime, once_a_chunk: bool) -> list[Call]:
        return [runs.retime(stage, self.family, self._plan)]

    def _align(self, stage: commands.Align, once_a_chunk: bool) -> list[Call]:
        return [runs.align(stage, self.family, self._plan)]

    def _scatter(self, stage: commands.Scatter, once_a_chunk: bool) -> list[Call]:
        family, target, capacity = self.family, stage.target, self._plan.capacity
        args = {"chunk": FEED, "gradients": target.space, "origin": target.offset, "links": TEMPORARY}
        args |= {"vocab": target.rows, "width": target.width, "seen": stage.seen.offset if stage.seen else -1}
        args |= operand("source", stage.gradient) | operand("ids", stage.ids)

        def grid(rows: int, steps: int) -> Grid:
            return family.work_groups(min(target.rows, 256), rows * steps * target.width)

        return [
            Call(library.SCATTER, args, grid, adds_up=True, temporaries=target.rows + capacity.rows * capacity.steps)
        ]

    def _drop_weights(self, stage: commands.DropWeights, once_a_chunk: bool) -> list[Call]:
        source, target, mask = stage.source, stage.target, stage.mask
        args = {"chunk": FEED, "rows": source.rows, "width": source.width, "adds": stage.adds}
        args |= {"source": source.space, "source_origin": source.offset}
        args |= {"target": target.space, "target_origin": target.offset}
        args |= {"name": hash_name(mask.name), "threshold": mask.threshold, "gain": mask.gain}
        grid = self.family.work_groups(source.rows, source.size)
        return [Call(library.DROP_WEIGHTS, args, lambda rows, steps: grid)]

    def _clear(self, stage: commands.Clear, once_a_chunk: bool) -> list[Call]:
        by_space = defaultdict(list)
        for store, seen in stage.stores:
            by_space[store.space].append(Learned(store, seen))
        size = sum(store.size for store, _ in stage.stores)
        args, grid = {"chunk": FEED, "always": stage.always}, self.family.work_groups(size, size)
        return [
            Call(library.CLEAR, args | {"gradients": space} | parameter_jobs(own), lambda rows, steps: grid)
            for space, own in by_space.items()
        ]

    def _carry(self, stage: commands.Carry, once_a_chunk: bool) -> list[Call]:
        family, layout, by_space = self.family, self._plan.layout.state, defaultdict(list)
        for store, state in stage.pairs:
            job = [store.view().origin, store.pitch, store.width, state.steps, state.offset, store.left + store.steps]
            by_space[store.space].append(job)
        args = {"chunk": FEED, "state": STATE, "half_size": layout.half_size, "saves": stage.saves}

        def grid(rows: int, steps: int) -> Grid:
            return family.work_groups(layout.longest * rows, layout.half_size * rows)

        return [Call(library.CARRY, args | {"stores": space} | jobs(own), grid) for space, own in by_space.items()]

    def _assign(self, stage: commands.Assign, once_a_chunk: bool) -> list[Call]:
        source, target = stage.source, stage.target
        args = {"from": source.store.space, "from_origin": source.origin, "width": target.width}
        return [
            Call(library.ASSIGN, args | {"to": target.space, "to_origin": target.offset}, lambda rows, steps: Grid(1))
        ]


STAGES: dict[type, Callable[..., list[Call]]] = {
    commands.Ages: Translation._ages,
    commands.Fusions: Translation._fusions,
    commands.Checkpoint: Translation._fusions,
    commands.ColumnSums: Translation._column_sums,
    commands.StepSums: Translation._step_sums,
    commands.Product: Translation._product,
    commands.SumRows: Translation._sum_rows,
    commands.Retime: Translation._retime,
    commands.Align: Translation._align,
    commands.OuterProducts: Translation._outer_products,
    commands.Scatter: Translation._scatter,
    commands.DropWeights: Translation._drop_weights,
    commands.Clear: Translation._clear,
    commands.Carry: Translation._carry,
    commands.Assign: Translation._assign,
}
require_complete("The code generator", FORMS, STAGES)
