"""Runs the passes that make a plan."""

from collections.abc import Collection
from dataclasses import dataclass

from tnn._graph.lowering import lower
from tnn._graph.wiring import Wiring
from tnn._plan.allocation import allocate, shrink_transients
from tnn._plan.commands import (
    Assign,
    Carry,
    Clear,
    Command,
    DropWeights,
    EmbeddingGradient,
    MatrixGradient,
    Plan,
    Stage,
)
from tnn._plan.dfs import schedule_dfs, visit_order
from tnn._plan.fused import schedule_fused
from tnn._plan.layout import ChunkLayout, ParameterLayout
from tnn._plan.merging import merge_products
from tnn._plan.staging import Stager
from tnn._plan.stores import SEEDS, Store
from tnn._plan.tasks import find_tasks
from tnn._primitives.backward import Backward, differentiate
from tnn._primitives.program import Key, Program
from tnn._primitives.value import Builder, Value

PASSES = {
    "push_slices": "add a cell's gates up where they are used",
    "merge_products": "one product for the weights that share an input",
    "fuse_pointwise": "keep chains of arithmetic in registers",
    "shrink_stores": "one step of memory for what a loop uses at once",
    "share_stores": "one place for stores whose lifetimes do not overlap",
    "loop_kernels": "one OpenCL launch for a whole loop",
}


@dataclass(frozen=True)
class Request:
    """What a plan must compute. Without seeds it has no backward pass, and keeps nothing for one."""

    train: bool
    outputs: tuple[Key, ...]
    seeds: tuple[Key, ...] | None = None
    wrt_inputs: bool = False


@dataclass(frozen=True)
class Planner:
    wiring: Wiring
    parameters: ParameterLayout
    layout: ChunkLayout
    schedule: str
    disabled: Collection[str]
    largest_buffer: int  # floats

    def runs(self, name: str) -> bool:
        return self.schedule == "fused" and name not in self.disabled

    def plan(self, request: Request) -> Plan:
        builder = Builder(share=self.schedule == "fused", push_slices=self.runs("push_slices"))
        program = lower(self.wiring, request.train, builder)
        if self.runs("merge_products"):
            program = merge_products(program, self._forward_roots(program, request))
        forward = set(program.ancestors(self._forward_roots(program, request)))
        backward = Backward()
        if request.seeds is not None:
            floats = [key for key, width in self.wiring.inputs.items() if isinstance(width, int) and request.wrt_inputs]
            backward = differentiate(program, request.seeds, floats)

        ports = self._ports(program, request, backward)
        live = program.ancestors([*ports, *program.updates, *backward.parameters])
        tasks = find_tasks(program, live, self._stored(live, ports))
        stager = Stager(program, tasks, self.parameters, self.layout)
        forward_tasks = [task for task in tasks if task.home in forward]
        backward_tasks = [task for task in tasks if task.home not in forward]
        if self.schedule == "fused":
            commands = schedule_fused(forward_tasks, stager), schedule_fused(backward_tasks, stager)
        else:
            stepwise = set(program.ancestors(ports))
            order = visit_order(forward_tasks, stepwise, self.layout.steps)
            commands = (
                schedule_dfs(forward_tasks, stepwise, order, stager),
                schedule_dfs(backward_tasks, stepwise, order[::-1], stager),
            )

        plan = Plan(self.layout, stores=stager.stores, seeds=stager.seeds)
        self._add_forward(plan, commands[0], stager)
        if request.seeds is not None:
            self._add_backward(plan, commands[1], stager)
        plan.outputs = {key: stager.view(program.outputs[key]) for key in request.outputs}
        plan.input_gradients = {key: stager.view(value) for key, value in backward.inputs.items()}
        plan.spaces[SEEDS] = stager.seed_space.size
        if self.runs("shrink_stores"):
            shrink_transients(plan)
        allocate(plan, self.largest_buffer, share=self.runs("share_stores"))
        return plan

    def _ports(self, program: Program, request: Request, backward: Backward) -> list[Value]:
        """The values that are read from outside the plan, or that `dfs` promises a store."""
        ports = [program.outputs[key] for key in request.outputs] + [program.taps[name] for name in self.layout.state]
        if self.schedule == "dfs":
            ports += [*program.ports.values(), *program.outputs.values(), *backward.ports.values()]
        return ports + list(backward.inputs.values())

    def _forward_roots(self, program: Program, request: Request) -> list[Value]:
        seeded = [program.outputs[key] for key in request.seeds or ()]
        return [*self._ports(program, request, Backward()), *seeded, *program.updates]

    def _stored(self, live: list[Value], ports: list[Value]) -> list[Value]:
        if self.schedule == "dfs":
            return ports + [argument for value in live for argument in value.args if argument.owner != value.owner]
        return ports if self.runs("fuse_pointwise") else ports + [value for value in live if value.args]

    def _add_forward(self, plan: Plan, commands: list[Command], stager: Stager) -> None:
        pairs = [(stager.view(stager.program.taps[name]).store, state) for name, state in self.layout.state.items()]
        if pairs:
            plan.forward.append(Carry(pairs, keeps=False))
            plan.commit.append(Carry(pairs, keeps=True))
        for (name, mask), store in stager.dropped.items():
            plan.forward.append(DropWeights(self.parameters.values[name], mask, store, adds=False))
        for command in commands:
            (plan.commit if isinstance(command, Assign) else plan.forward).append(command)

    def _add_backward(self, plan: Plan, commands: list[Command], stager: Stager) -> None:
        # An embedding tied to a product goes after it, so that the product can overwrite the gradient.
        commands = sorted(commands, key=lambda command: isinstance(command, EmbeddingGradient))
        for (name, mask), store in stager.dropped_gradients.items():
            commands.append(DropWeights(store, mask, self.parameters.gradients[name], adds=True))
        touched: set[Store] = set(stager.dropped_gradients.values())
        overwritten: set[Store] = set()
        for command in commands:
            if isinstance(command, MatrixGradient):
                for block in command.blocks:
                    command.overwrites.append(block.store not in touched and block.rows == block.store.rows)
                    overwritten.update([block.store] * command.overwrites[-1])
            if isinstance(command, Stage):
                touched.update(view.store for view in command.writes())
        gradients, seen = self.parameters.gradients, self.parameters.seen
        cleared = [(gradients[name], seen.get(name)) for name in self.parameters.learned]
        clears = [
            Clear([pair for pair in cleared if pair[0] not in overwritten]),
            Clear([(store, None) for store in stager.dropped_gradients.values()], always=True),
        ]
        plan.backward = [*(clear for clear in clears if clear.stores), *commands]
