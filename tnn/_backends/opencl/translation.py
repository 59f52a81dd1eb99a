"""Turns each of a plan's commands into kernel launches, as data."""

from collections import defaultdict
from dataclasses import dataclass
from functools import singledispatchmethod

import numpy as np

from tnn._backends.interface import hash_name
from tnn._backends.opencl.calls import STEP, Call, ceil_div, jobs, operand, parameter_jobs, stepping_operand
from tnn._backends.opencl.generator import Generator
from tnn._backends.opencl.products import Products
from tnn._backends.opencl.sharing import Sharing
from tnn._plan import commands
from tnn._plan.commands import AtStep, Command, Loop, Plan, Stage
from tnn._plan.stores import FEED, STATE


@dataclass
class Stepped:
    """A loop that is launched stage by stage, step by step."""

    calls: list[list[Call]]  # For each stage. One that is fused into the stage before has none.


class Translation:
    def __init__(self, plan: Plan, sharing: Sharing, loop_kernels: bool) -> None:
        self.layout = plan.layout
        self.sharing = sharing
        self.loop_kernels = loop_kernels
        self.products = Products(sharing, weights_keep_changing=bool(plan.backward))
        self.generator = Generator(self.products, plan.layout.rows)
        self.calls: list[Call] = []
        self._of_stage: dict[Stage, list[Call]] = {}
        self.commands = {command: self._command(command) for phase in plan.phases.values() for command in phase}
        self.packing = self.products.packing()
        self.calls += self.packing.values()

    def _command(self, command: Command) -> list[Call] | Stepped:
        if isinstance(command, Loop):
            return self._loop(command)
        if isinstance(command, AtStep):
            steps = self.layout.steps if command.step is None else 1
            return [call for stage in command.stages for call in self._stage(stage, steps)]
        return self._stage(command, self.layout.steps)

    def _loop(self, loop: Loop) -> list[Call] | Stepped:
        if self.loop_kernels and (teams := self.sharing.loop_teams(loop, self.layout.rows)):
            self.calls.append(self.generator.loop(loop, teams))
            return self.calls[-1:]
        calls: list[list[Call]] = []
        while len(calls) < len(loop.stages):
            stage, *later = loop.stages[len(calls) :]
            if later and (fused := self.generator.product_then_rows(stage, later[0])):
                self.calls.append(fused)
                calls += [[fused], []]
            else:
                calls.append(self._stage(stage, 1))
        return Stepped(calls)

    def _stage(self, stage: Stage, steps: int) -> list[Call]:
        if stage not in self._of_stage:
            self._of_stage[stage] = self._translate(stage, steps)
            self.calls += self._of_stage[stage]
        return self._of_stage[stage]

    @singledispatchmethod
    def _translate(self, stage: Stage, steps: int) -> list[Call]:
        raise NotImplementedError(type(stage).__name__)

    @_translate.register
    def _rows(self, stage: commands.Rows, steps: int) -> list[Call]:
        return [self.generator.rows(stage, steps)]

    @_translate.register
    def _vector_gradients(self, stage: commands.VectorGradients, steps: int) -> list[Call]:
        return [self.generator.vector_gradients(stage, steps)]

    @_translate.register
    def _product(self, stage: commands.Product, steps: int) -> list[Call]:
        return [self.products.multiply(stage, steps)]

    @_translate.register
    def _matrix_gradient(self, stage: commands.MatrixGradient, steps: int) -> list[Call]:
        return self.products.gradient(stage, steps)

    @_translate.register
    def _pool(self, stage: commands.Pool, steps: int) -> list[Call]:
        width, tiles, over_steps = stage.x.width, self.sharing.tiles, stage.over != "step"
        items = ceil_div(width, tiles.lanes * tiles.v) * (1 if over_steps else steps)
        operands = [*stepping_operand(stage.x), *stepping_operand(stage.y)]
        args = [FEED, STEP, *operands, width, int(over_steps), int(stage.over == "chunk")]
        return [Call("pool", args, self.sharing.teams(items, steps * self.layout.rows * width))]

    @_translate.register
    def _embedding_gradient(self, stage: commands.EmbeddingGradient, steps: int) -> list[Call]:
        target, seen = stage.target, stage.seen.offset if stage.seen else -1
        args = [FEED, *operand(stage.gradient), *operand(stage.ids), target.space, target.offset, target.rows]
        teams = self.sharing.teams(min(target.rows, 256), steps * self.layout.rows * target.width)
        return [Call("scatter", [*args, target.width, seen], teams)]

    @_translate.register
    def _drop_weights(self, stage: commands.DropWeights, steps: int) -> list[Call]:
        source, target, mask = stage.source, stage.target, stage.mask
        args = [FEED, source.space, source.offset, target.space, target.offset, source.rows, source.width]
        masking = [hash_name(mask.name), mask.threshold, np.float32(mask.gain), int(stage.adds)]
        return [Call("drop_weights", args + masking, self.sharing.teams(source.rows, source.size))]

    @_translate.register
    def _clear(self, stage: commands.Clear, steps: int) -> list[Call]:
        by_space = defaultdict(list)
        for store, seen in stage.stores:
            by_space[store.space].append((store, seen, 1.0))
        teams = self.sharing.teams(*[sum(store.size for store, _ in stage.stores)] * 2)
        return [
            Call("clear", [FEED, space, int(stage.always), *parameter_jobs(own)], teams)
            for space, own in by_space.items()
        ]

    @_translate.register
    def _carry(self, stage: commands.Carry, steps: int) -> list[Call]:
        by_space = defaultdict(list)
        for store, state in stage.pairs:
            by_space[store.space].append([store.offset, store.pitch, store.width, state.steps, state.offset])
        args = [STATE, self.layout.state_half, self.layout.advance.offset, int(stage.keeps)]
        teams = self.sharing.teams(max(state.steps * state.rows for _, state in stage.pairs), self.layout.state_half)
        return [Call("carry", [FEED, space, *args, *jobs(own)], teams) for space, own in by_space.items()]

    @_translate.register
    def _assign(self, stage: commands.Assign, steps: int) -> list[Call]:
        source, target = stage.source, stage.target
        return [Call("assign", [source.store.space, source.origin, target.space, target.offset, target.width], 1)]
