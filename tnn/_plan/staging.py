"""Turns groups of tasks into stages, giving each node that needs one a store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from tnn._plan import commands
from tnn._plan.commands import (
    Assign,
    Block,
    ColumnSums,
    Fusion,
    Fusions,
    OuterProducts,
    Product,
    Scatter,
    Stage,
    SumRows,
)
from tnn._plan.layout import Capacity, Layout
from tnn._plan.recompute import Draft, InLoop
from tnn._plan.stores import ALIGNMENT, Store, View, aligned, segments
from tnn._plan.tasks import Task
from tnn._primitives import parameters, rates, reductions
from tnn._primitives.by_row import ByRow, Context, StepTotal
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Node, Work, require_forms
from tnn._primitives.parameters import Mask, Matrix
from tnn._primitives.slicing import Slice
from tnn._primitives.time import Input, PortCopy, Seed, Shift
from tnn._primitives.types import PER_SEQUENCE, Key

Dropped = dict[tuple[str, Mask], Store]  # Weights after drop-connect, or their gradients.


class Stager:
    """For one direction. Its fusions stay drafts until `finish`, since what they load depends on all the others."""

    def __init__(self, dataflow: Dataflow, tasks: Iterable[Task], layout: Layout, capacity: Capacity) -> None:
        self.layout = layout
        self.stores: list[Store] = []
        self.drafts: list[Draft] = []
        self.dropped: Dropped = {}
        self.dropped_gradients: Dropped = {}
        self.sums: list[Store] = []  # The loop-invariant stores that gradients are added to.
        self.rings: dict[Node, int] = {}  # The nodes that keep only their last steps, and how many.
        self.saved: dict[Node, View] = {}  # The states that have checkpoints.
        self.in_memory = {task.node for task in tasks if not task.into}
        self._dataflow = dataflow
        self._capacity = capacity
        self._views: dict[Node, View] = {}
        self._seeds: Mapping[Key, View] = {}
        self._is_backward = False
        self._ports = {node: name for name, node in dataflow.ports.items()}

    def start_from(self, kept: Mapping[Node, View], forward: "Stager", seeds: Mapping[Key, View]) -> None:
        """Take over what a backward pass finds in memory."""
        self.in_memory.update(kept)
        self._views |= kept
        self.dropped |= forward.dropped
        self.saved |= forward.saved
        self._seeds, self._is_backward = seeds, True

    def keep_checkpoints(self, state: Node) -> None:
        store = self._new_store(state, f"checkpoints of {self._name(state)}", segments(self._steps(state)))
        self.saved[state] = store.view()

    def view(self, node: Node) -> View:
        """Where a node lies. Its store is made when it is first asked for."""
        if (view := self._views.get(node)) is not None:
            return view
        match node.primitive:
            case Slice(start, width):
                return self.view(node.args[0]).part(start, width)
            case Input(key=key):
                return self.layout.feeds[node.type.rate or 1].views[key]
            case Seed(key=key):
                return self._seeds[key]
            case Shift() as shift if node not in self.in_memory:
                return self._shifted(shift)
            case Context() as context if node not in self.in_memory:
                return self._by_row(context)
            case parameters.Vector(parameter, start, width) if node not in self.in_memory:
                whole = self.layout.parameters.values[parameter.name]
                return View(replace(whole, width=whole.size, rows=1, pitch=0, invariant=True), start, width)
        view = self._views[node] = self._store_for(node).view()
        return view

    def fusions(self, tasks: list[Task], in_loop: InLoop | None = None) -> Fusions:
        """One stage for pointwise tasks and row reductions, given in an order that they can run in."""
        level: dict[Task, int] = {}
        groups: dict[tuple[int, int, int], list[Task]] = defaultdict(list)
        for task in tasks:
            level[task] = max(
                (
                    level[need.task] + (not need.in_register or need.task.fusion_width != task.fusion_width)
                    for need in task.needs
                    if need.task in level and 0 in need.offsets
                ),
                default=0,
            )
            if task.work is not Work.PIECES:
                alone = task.node.number if task.work is Work.ROUTINE else -1
                groups[level[task], task.fusion_width, alone].append(task)
        lag = in_loop.lag if in_loop else 0
        stage = Fusions([], any(task.is_invariant for task in tasks), lag=lag, rate=tasks[0].rate)
        for (_, width, _), group in sorted(groups.items()):
            writes = [(task.node, self._target(task)) for task in group]
            stage.fusions.append(Fusion(width, writes))
            self.drafts.append(Draft(stage.fusions[-1], {task.node for task in group if not task.into}, in_loop))
        return stage

    def column_sums(self, tasks: list[Task]) -> list[Stage]:
        """A stage for each kind of term: loop-invariant, or one for each segment or each site, at each rate."""
        kinds: dict[tuple[int | None, bool], list[Node]] = defaultdict(list)
        by_row: list[Stage] = []
        for node in (task.node for task in tasks):
            (term,) = node.args
            of_segments = isinstance(term.primitive, reductions.SegmentSum)
            if isinstance(node.primitive, StepTotal):
                self.drafts.append(Draft(Fusion(node.width, [(node, self.view(node))]), {node}, can_store=False))
                by_row.append(commands.StepSums([self.drafts[-1].fusion], of_segments=of_segments))
            else:
                kinds[term.type.rate, of_segments].append(node)
        return by_row + [
            ColumnSums(fusions, rate is None, of_segments, rate=rate or 1)
            for (rate, of_segments), nodes in kinds.items()
            for fusions in self._in_turns(nodes)
        ]

    def checkpoints(self, tasks: list[Task], direction: int) -> list[Stage]:
        """For a scan in this direction. A backward pass replays the other way."""
        states = [task.node for task in tasks if task.node in self.saved and not task.into]
        shift, saves = (-direction, False) if self._is_backward else (direction, True)
        pairs = [(self.view(node)._replace(shift=shift), self.saved[node]) for node in states]
        return [commands.Checkpoint(ring, saved, saves, rate=ring.store.rate) for ring, saved in pairs]

    def single(self, task: Task, lag: int = 0) -> Stage:
        """The stage of a primitive that has one to itself."""
        node = task.node
        stage = _STAGES[type(node.primitive)](self, node.primitive, node, *map(self.view, node.args))
        rates_met = {each.type.rate or 1 for each in (node, *node.args)}
        stage.lag, stage.rate = lag, PER_SEQUENCE if PER_SEQUENCE in rates_met else max(rates_met)
        return stage

    def finish(self) -> None:
        """Give the fusions the views for what `StoreOrRecompute` chose."""
        for draft in self.drafts:
            fusion = draft.fusion
            for node in draft.also_stores:
                if pieces := [view for written, view in fusion.writes if written is node and _holds_all(view.store)]:
                    self._views[node] = pieces[0]
                else:
                    fusion.writes.append((node, self.view(node)))
            for node in fusion.nodes:
                if node in draft.loaded:
                    fusion.loads[node] = self.view(node)
                elif isinstance(node.primitive, Shift):
                    fusion.loads[node] = self._shifted(node.primitive)
                elif node.gathered:
                    fusion.gathered |= {argument: self.view(argument) for argument in node.gathered}
                elif isinstance(node.primitive, ByRow):
                    fusion.operands[node] = self._by_row(node.primitive)
                elif isinstance(node.primitive, parameters.ReadsParameters):
                    (parameter,) = node.primitive.parameters
                    fusion.operands[node] = self.layout.parameters.values[parameter.name].view()

    def _shifted(self, shift: Shift) -> View:
        tapped = self.view(self._dataflow.taps[shift.tap])
        return tapped._replace(shift=shift.offset, crosses_chunks=shift.crosses_chunks)

    def _by_row(self, given: ByRow) -> View:
        if isinstance(given, Context):
            return self.layout.contexts.views[given.key].part(given.start, given.width)
        return self.layout.state.seeds.views[given.key]

    def _target(self, task: Task) -> View:
        home = self.view(task.home)
        return home.part(task.into[1], task.node.width) if task.into else home

    def _in_turns(self, sums: list[Node]) -> list[list[Fusion]]:
        """Usually one turn. Work-items share a span's columns out, so unlike spans that overlap must take turns."""
        turns: list[dict[int, Fusion]] = []
        taken: dict[Store, list[tuple[int, int]]] = defaultdict(list)
        for node in sums:
            if isinstance(node.primitive, parameters.VectorGradient):
                store = self.layout.parameters.gradients[node.primitive.parameter.name]
                target = View(store, node.primitive.start, node.width)
            else:
                target = self.view(node)
                self.sums.append(target.store)
            start, stop = span = target.column, target.column + node.width
            if not turns or any(a < stop and start < b and (a, b) != span for a, b in taken[target.store]):
                turns.append({})
                taken.clear()
            taken[target.store].append(span)
            turns[-1].setdefault(node.width, Fusion(node.width)).writes.append((node.args[0], target))
        self.drafts += [Draft(fusion, set(), can_store=False) for turn in turns for fusion in turn.values()]
        return [list(turn.values()) for turn in turns]

    def _name(self, node: Node) -> str:
        if isinstance(node.primitive, PortCopy):
            return "d " * node.primitive.of_gradient + node.primitive.port
        return self._ports.get(node) or repr(node)

    def _steps(self, node: Node) -> int:
        return self.layout.extent(self._capacity.steps).at(node.type.rate or 1)

    def _store_for(self, node: Node) -> Store:
        store = self._new_store(node, self._name(node), self._steps(node))
        if isinstance(node.primitive, PortCopy) and (state := self.layout.state.stores.get(node.primitive.port)):
            store.left = state.steps
        if node.type.rate is None:
            store.rows, store.steps, store.pitch, store.invariant = 1, 1, store.width, True
        elif isinstance(node.primitive, reductions.SegmentSum):
            store.steps = segments(store.steps)
        elif isinstance(node.primitive, StepTotal):
            store.steps, store.transient = 1, True
        elif ring := self.rings.get(node):
            store.steps, store.rolls, store.transient = ring - store.left, ring > 1, ring == 1
        return store

    def _new_store(self, node: Node, name: str, steps: int) -> Store:
        pitch = aligned(node.width) if node.width > ALIGNMENT // 2 else node.width
        if isinstance(product := node.primitive, parameters.MatMul | parameters.Times):
            # It writes whole vectors, from the start of each of its parts.
            part = node.width // product.parts.number
            pitch = aligned(node.width - part + aligned(part))
        pitch += ALIGNMENT * (pitch % 256 == 0)  # Rows a multiple of 1 KB apart fight over a few cache sets.
        rows, rate = self._capacity.rows, node.type.rate or 1
        self.stores.append(Store(name, node.width, rows, steps, pitch=pitch, owner=node.owner, rate=rate))
        return self.stores[-1]

    def _blocks(self, matrix: Matrix, stores: dict[str, Store], dropped: Dropped) -> tuple[Block, ...]:
        blocks = []
        for band in matrix.bands:
            store = stores[band.parameter.name]
            if band.mask:
                key = band.parameter.name, band.mask
                if key not in dropped:
                    dropped[key] = replace(store, name=f"{store.name} (dropped)", space="")
                    self.stores.append(dropped[key])
                store = dropped[key]
            blocks.append(Block(store, band.start, band.rows, band.width))
        return tuple(blocks)

    def _product(self, primitive: parameters.MatMul, node: Node, x: View) -> Stage:
        blocks = self._blocks(primitive.matrix, self.layout.parameters.values, self.dropped)
        return Product(x, blocks, primitive.matrix.transposed, primitive.matrix.parts, self.view(node))

    def _times(self, primitive: parameters.Times, node: Node, x: View, weights: View) -> Stage:
        return Product(x, (_block(weights, primitive.width),), primitive.transposed, primitive.parts, self.view(node))

    def _times_gradient(self, primitive: parameters.TimesGradient, node: Node, gradient: View, x: View) -> Stage:
        product, total = primitive.product, self.view(node)
        self.sums.append(total.store)
        return OuterProducts(gradient, x, not product.transposed, (_block(total, product.width),), product.parts)

    def _step_sum(self, primitive: reductions.StepSum, node: Node, x: View) -> Stage:
        return SumRows(x, self.view(node))

    def _chunk_sum(self, primitive: reductions.ChunkSum, node: Node, x: View) -> Stage:
        return SumRows(x, self.view(node), over_steps=True, only_emitted=not primitive.with_margin)

    def _pool(self, primitive: rates.Pooled, node: Node, x: View) -> Stage:
        return commands.Retime(x, self.view(node), x.store.rate, primitive.mode, pools=True)

    def _unpool(self, primitive: rates.Unpooled, node: Node, x: View) -> Stage:
        return commands.Retime(x, self.view(node), primitive.to, primitive.mode, pools=False)

    def _ctc(self, primitive: rates.CtcLoss, node: Node, x: View, labels: View, seed: View | None = None) -> Stage:
        return commands.Align(x, self.view(node), x.store.rate, labels, primitive, seed)

    def _ctc_gradient(self, primitive: rates.CtcGradient, node: Node, *views: View) -> Stage:
        return self._ctc(primitive.loss, node, *views)

    def _outer_products(self, primitive: parameters.MatrixGradient, node: Node, gradient: View, x: View) -> Stage:
        blocks = self._blocks(primitive.matrix, self.layout.parameters.gradients, self.dropped_gradients)
        return OuterProducts(gradient, x, not primitive.matrix.transposed, blocks, primitive.matrix.parts)

    def _scatter(self, primitive: parameters.EmbeddingGradient, node: Node, gradient: View, ids: View) -> Stage:
        name, layout = primitive.parameter.name, self.layout.parameters
        return Scatter(gradient, ids, layout.gradients[name], layout.seen.get(name))

    def _assign(self, primitive: parameters.NewStatistic, node: Node, x: View) -> Stage:
        return Assign(x, self.layout.parameters.values[primitive.parameter.name])


def _block(view: View, width: int) -> Block:
    return Block(view.store, view.column, view.width // width, width)


def _holds_all(store: Store) -> bool:
    return not (store.rolls or store.transient)


_STAGES: dict[type[Any], Callable[..., Stage]] = {
    parameters.MatMul: Stager._product,
    parameters.Times: Stager._times,
    parameters.TimesGradient: Stager._times_gradient,
    reductions.StepSum: Stager._step_sum,
    reductions.ChunkSum: Stager._chunk_sum,
    rates.Pooled: Stager._pool,
    rates.Unpooled: Stager._unpool,
    rates.CtcLoss: Stager._ctc,
    rates.CtcGradient: Stager._ctc_gradient,
    parameters.MatrixGradient: Stager._outer_products,
    parameters.EmbeddingGradient: Stager._scatter,
    parameters.NewStatistic: Stager._assign,
}
require_forms("The planner", _STAGES, lambda primitive: primitive.work is Work.STAGE)
