"""Turns groups of tasks into stages, giving each value that needs one a store."""

from collections import defaultdict
from dataclasses import replace

from tnn._plan.commands import (
    Assign,
    Block,
    EmbeddingGradient,
    MatrixGradient,
    Pool,
    Product,
    Rows,
    Stage,
    Sweep,
    VectorGradients,
)
from tnn._plan.layout import ChunkLayout, ParameterLayout
from tnn._plan.stores import ALIGNMENT, SEEDS, Space, Store, View, aligned
from tnn._plan.tasks import REDUCTIONS, VIEWS, Task
from tnn._primitives.program import Key, Program
from tnn._primitives.value import Mask, Matrix, Value

# Where a sweep runs: its loop and lag. Outside loops, None.
Position = tuple[object, int] | None

_MOST_RECOMPUTED = 8  # operations


class Stager:
    """Stages must be asked for in the order that they run, because later ones reuse what earlier ones worked out."""

    def __init__(self, program: Program, tasks: list[Task], parameters: ParameterLayout, layout: ChunkLayout) -> None:
        self.program = program
        self.parameters = parameters
        self.layout = layout
        self.stores: list[Store] = []
        self.seed_space = Space(SEEDS)
        self.seeds: dict[Key, Store] = {}
        self.dropped: dict[tuple[str, Mask], Store] = {}
        self.dropped_gradients: dict[tuple[str, Mask], Store] = {}
        self._anchors = {task.value for task in tasks if not task.into}
        self._views: dict[Value, View] = {}
        self._evaluated: dict[Value, tuple[Sweep, Position]] = {}
        self._names = {value: name for name, value in program.ports.items()}

    def view(self, value: Value) -> View:
        """Where a value is stored. The store is made when it is first asked for."""
        if value.op == "slice":
            return self.view(value.args[0]).part(value.attr, value.width)
        if value.op == "input":
            return self.layout.inputs[value.attr].view()
        if value not in self._views:
            self._views[value] = self._new_store(value).view()
        return self._views[value]

    def _new_store(self, value: Value) -> Store:
        rows, steps = self.layout.rows, self.layout.steps
        if value.op == "seed":
            self.seeds[value.attr] = self.seed_space.add(Store(f"seed {value.attr}", value.width, rows, steps))
            return self.seeds[value.attr]
        port = value.attr if value.op == "copy" else None
        state = self.layout.state.get(port.removeprefix("d ") if port else "")
        # A product writes whole vectors.
        pitch = aligned(value.width) if value.width > ALIGNMENT // 2 or value.op == "product" else value.width
        pitch += ALIGNMENT * (pitch % 256 == 0)  # Rows a multiple of 1 KB apart fight over a few cache sets.
        name = port or self._names.get(value) or f"{value.owner}:{value.op}{value.number}"
        self.stores.append(Store(name, value.width, rows, steps, state.steps if state else 0, pitch))
        return self.stores[-1]

    def rows(self, tasks: list[Task], position: Position = None) -> Rows:
        """One stage for pointwise tasks and row reductions, given in an order that they can run in."""
        level: dict[Task, int] = {}
        groups: dict[tuple[int, int], list[Task]] = defaultdict(list)
        for task in tasks:
            level[task] = max(
                (
                    level[need.task] + (not need.in_register or need.task.sweep_width != task.sweep_width)
                    for need in task.needs
                    if need.task in level and not need.offset
                ),
                default=0,
            )
            if task.op != "concat":
                groups[level[task], task.sweep_width].append(task)
        return Rows([self._sweep(groups[key], position) for key in sorted(groups)], lag=position[1] if position else 0)

    def vector_gradients(self, tasks: list[Task]) -> list[Stage]:
        """Usually one stage. Work-items share a span's columns out, so unlike spans that overlap must take turns."""
        stages: list[dict[int, list[Task]]] = []
        taken: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for task in tasks:
            name, start = task.value.attr.parameter.name, task.value.attr.start
            stop = start + task.value.width
            if not stages or any(a < stop and start < b and (a, b) != (start, stop) for a, b in taken[name]):
                stages.append(defaultdict(list))
                taken.clear()
            taken[name].append((start, stop))
            stages[-1][task.value.width].append(task)
        return [VectorGradients([self._sweep(group, None) for group in stage.values()]) for stage in stages]

    def single(self, task: Task, lag: int = 0) -> Stage:
        value = task.value
        first, *rest = map(self.view, value.args)
        if value.op == "product":
            blocks = self._blocks(value.attr, self.parameters.values, self.dropped)
            return Product(first, value.attr, blocks, self.view(value), lag=lag)
        if value.op == "pool":
            return Pool(first, value.attr, self.view(value), lag=lag)
        if value.op == "matrix_gradient":
            left, right = (rest[0], first) if value.attr.transposed else (first, rest[0])
            blocks = self._blocks(value.attr, self.parameters.gradients, self.dropped_gradients)
            return MatrixGradient(left, right, first, blocks)
        name = value.attr.name
        if value.op == "embedding_gradient":
            return EmbeddingGradient(first, rest[0], self.parameters.gradients[name], self.parameters.seen.get(name))
        return Assign(first, self.parameters.values[name])

    def _blocks(
        self, matrix: Matrix, stores: dict[str, Store], dropped: dict[tuple[str, Mask], Store]
    ) -> tuple[Block, ...]:
        blocks = []
        for weight in matrix.weights:
            store = stores[weight.parameter.name]
            if weight.mask:
                key = weight.parameter.name, weight.mask
                if key not in dropped:
                    dropped[key] = replace(store, name=f"{store.name} (dropped)", space="")
                    self.stores.append(dropped[key])
                store = dropped[key]
            blocks.append(Block(store, weight.first_row, weight.rows))
        return tuple(blocks)

    def _sweep(self, tasks: list[Task], position: Position) -> Sweep:
        sweep = Sweep(tasks[0].sweep_width)
        own = {task.value for task in tasks if not task.into}
        done: set[Value] = set()

        def evaluate(value: Value) -> None:
            if value in done:
                return
            done.add(value)
            if value not in own and self._is_loaded(value, position):
                sweep.loads[value] = self.view(value)
                sweep.stored.add(value)
            elif value.op in ("shift", "regroup"):
                sweep.loads[value] = self.view(self.program.sources(value)[0])
            else:
                for argument in value.args:
                    evaluate(argument)
                if value.op == "vector":
                    span = value.attr
                    sweep.tables[value] = View(self.parameters.values[span.parameter.name], span.start, value.width)
                elif value.op == "gather":
                    sweep.tables[value] = self.parameters.values[value.attr.name].view()
            sweep.values.append(value)

        for task in tasks:
            if task.op == "vector_gradient":
                value, span = task.value.args[0], task.value.attr
                target = View(self.parameters.gradients[span.parameter.name], span.start, value.width)
            else:
                value = task.value
                target = self.view(task.home).part(task.into[1] if task.into else 0, value.width)
            evaluate(value)
            sweep.writes.append((value, target))
        if tasks[0].is_sweep:
            for value in sweep.values:
                if value not in sweep.stored and value not in self._anchors:
                    self._evaluated.setdefault(value, (sweep, position))
        return sweep

    def _is_loaded(self, value: Value, position: Position) -> bool:
        """Whether to load a value. One that is dear to work out again is stored by the sweep that first had it."""
        if value.op in VIEWS or value in self._anchors:
            return True
        if value not in self._evaluated or value.width == 1:
            return False
        sweep, written_at = self._evaluated[value]
        if position and written_at and position[0] is written_at[0] and position != written_at:
            return False  # At another lag of the same loop, that step may not be written yet.
        if value in self._views:
            return True
        if pieces := [view for written, view in sweep.writes if written is value]:
            self._views[value] = pieces[0]
        elif self._is_cheap(value):
            return False
        else:
            sweep.writes.append((value, self.view(value)))
        return True

    def _is_cheap(self, value: Value) -> bool:
        """Whether it is a few operations on one stored row: then a store of its own would only add traffic."""
        stack, seen, traffic, operations = [value], {value}, 0, 0
        while stack:
            top = stack.pop()
            if top.width == 1 or top.op in REDUCTIONS:
                continue
            if top.op in (*VIEWS, "shift") or top in self._anchors or top in self._views:
                traffic += 2 if top.op == "slice" else 1  # A slice would keep its whole store alive.
                continue
            operations += 1
            stack += [argument for argument in top.args if argument not in seen]
            seen.update(top.args)
        return traffic <= 1 and operations <= _MOST_RECOMPUTED
