"""Interprets a plan's commands with NumPy. Sums over steps and rows are taken in float64."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from tnn._plan import commands
from tnn._plan.commands import Block, Command, Fusion, Plan, require_complete, unrolled
from tnn._plan.layout import Control, Extent
from tnn._plan.stores import STATE, Place, segment_of, segments
from tnn._primitives.node import Axis, Node
from tnn._primitives.parameters import Parts
from tnn._primitives.reductions import SegmentSum
from tnn._runtimes.host import view_of
from tnn._runtimes.interface import Buffers, Executable, Replay
from tnn._runtimes.numpy import feed, forms, runs
from tnn._runtimes.numpy.chunk import ChunkMemory
from tnn._runtimes.numpy.forms import FORMS

_TERMS_AT_ONCE = 4096  # Of a weight's gradient, which is summed in the network's own precision that far.


class Host(Protocol):
    """What the executable uses of the runtime."""

    dtype: np.dtype
    launches: int
    evaluate: Callable[[Node, forms.Place, list[np.ndarray]], Any]
    largest: runs.Largest


class NumpyExecutable(Executable):
    def __init__(self, host: Host, plan: Plan) -> None:
        self._host = host
        self._layout = plan.layout

    def prepare(
        self, commands: Sequence[Command], rows: int, extent: Extent, reads: Sequence[Place], writes: Sequence[Place]
    ) -> Replay:
        @np.errstate(all="ignore")
        def replay(buffers: Buffers, arrays: list[np.ndarray], version: int) -> None:
            for place, array in zip(reads, arrays, strict=False):
                view_of(buffers[place.space][place.origin :], place, array)[...] = array
            chunks = {rate: ChunkMemory(self._layout, buffers, rate) for rate in self._layout.feeds}
            for command in commands:
                for stage, span in unrolled(command, extent):
                    self._host.launches += 1
                    STAGES[type(stage)](self, stage, chunks[stage.rate], span)
            for place, array in zip(writes, arrays[len(reads) :], strict=True):
                array[...] = view_of(buffers[place.space][place.origin :], place, array)

        return replay

    def _evaluate(self, fusion: Fusion, chunk: ChunkMemory, span: range) -> dict[Node, np.ndarray]:
        def gather(argument: Node) -> np.ndarray:
            return chunk.read(fusion.gathered[argument], span)

        results = {node: chunk.read(view, span) for node, view in fusion.loads.items()}
        for node in fusion.computed():
            args = [] if Axis.TIME in node.primitive.crosses else [*map(gather, node.gathered)]
            args += [results[argument] for argument in node.inline]
            place = forms.Place(
                chunk, span, fusion.gathered[node.args[0]] if node.gathered else fusion.operands.get(node)
            )
            result = np.asarray(self._host.evaluate(node, place, args), self._host.dtype)
            shape = len(span), chunk.rows, node.width
            results[node] = result if result.shape == shape else np.broadcast_to(result, shape)
        return results

    def _fusions(self, stage: commands.Fusions, chunk: ChunkMemory, span: range) -> None:
        chunk, span = (chunk.one_row(), range(1)) if stage.once else (chunk, span)
        for fusion in stage.fusions:
            results = self._evaluate(fusion, chunk, span)
            for node, view in fusion.writes:
                if isinstance(node.primitive, SegmentSum):
                    total = chunk.sites(view, segment_of(span.start))
                    is_first = commands.opens_segment(span.start, chunk.steps, node.primitive.direction)
                    total[:] = results[node] if is_first else total + results[node]
                elif view.store.rolls and view.store.left:  # A row that has stopped keeps its state.
                    np.copyto(chunk.sites(view, span), results[node], where=span.start < chunk.stops[:, None])
                else:
                    chunk.sites(view, span)[:] = results[node]

    def _column_sums(self, stage: commands.ColumnSums, chunk: ChunkMemory, span: range) -> None:
        chunk, span = (chunk.one_row(), range(1)) if stage.once else (chunk, span)
        for fusion in stage.fusions:
            results = self._evaluate(fusion, chunk, range(segments(chunk.steps)) if stage.of_segments else span)
            for node, view in fusion.writes:
                chunk.flat(view.store)[view.column :][: view.width] += results[node].sum((0, 1), np.float64)

    def _step_sums(self, stage: commands.StepSums, chunk: ChunkMemory, span: range) -> None:
        for fusion in stage.fusions:
            results = self._evaluate(fusion, chunk, range(segments(chunk.steps)) if stage.of_segments else span)
            for node, view in fusion.writes:
                chunk.sites(view, range(1))[:] = results[node].sum(0, np.float64)

    def _checkpoint(self, stage: commands.Checkpoint, chunk: ChunkMemory, span: range) -> None:
        before = span.start - stage.state.shift
        state, saved = (
            chunk.sites(stage.state, range(before, before + 1)),
            chunk.sites(stage.saved, segment_of(span.start)),
        )
        np.copyto(*((saved, state) if stage.saves else (state, saved)))

    def _product(self, stage: commands.Product, chunk: ChunkMemory, span: range) -> None:
        blocks = [_rows_of(block, chunk) for block in stage.blocks]
        weight = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        weights = weight.reshape(stage.parts.groups, -1, weight.shape[1])
        y = _by_group(chunk.read(stage.x, span), stage.parts) @ (
            weights if stage.transposed else weights.swapaxes(1, 2)
        )
        by_site = y.reshape(stage.parts.groups, len(span), chunk.rows, -1).transpose(1, 2, 0, 3)
        chunk.sites(stage.y, span)[:] = by_site.reshape(len(span), chunk.rows, -1)

    def _sum_rows(self, stage: commands.SumRows, chunk: ChunkMemory, span: range) -> None:
        counted = chunk.emitted(span) if stage.only_emitted else chunk.found(0, span)
        terms = np.where(counted, chunk.read(stage.x, span), 0)
        chunk.sites(stage.y, span)[:] = terms.sum((0, 1) if stage.over_steps else 1, np.float64, keepdims=True)

    def _outer_products(self, stage: commands.OuterProducts, chunk: ChunkMemory, span: range) -> None:
        lefts, rights = (_by_group(chunk.read(view, span), stage.parts) for view in (stage.left, stage.right))
        gradient = np.concatenate(list(map(partial(_outer_sum, stage.gradient_is_left), lefts, rights)))
        for block, overwrites in zip(stage.blocks, stage.overwrites, strict=True):
            if overwrites and not chunk.control[Control.ACCUMULATE]:
                _rows_of(block, chunk)[:] = 0
            _rows_of(block, chunk)[:] += gradient[: block.rows]
            gradient = gradient[block.rows :]

    def _scatter(self, stage: commands.Scatter, chunk: ChunkMemory, span: range) -> None:
        ids = chunk.read(stage.ids, span)[:, :, 0]
        valid = (ids >= 0) & (ids < stage.target.rows)
        seen, positions = np.unique(ids[valid].astype(int), return_inverse=True)
        sums = np.zeros((len(seen), stage.target.width))
        np.add.at(sums, positions, chunk.read(stage.gradient, span)[valid].astype(np.float64))
        chunk.parameter(stage.target)[seen] += sums
        if stage.seen:
            chunk.parameter(stage.seen)[0, seen] = 1

    def _drop_weights(self, stage: commands.DropWeights, chunk: ChunkMemory, span: range) -> None:
        mask = chunk.draw(stage.mask, 0, np.arange(stage.source.rows)[:, None], stage.source.width)
        target = chunk.parameter(stage.target)
        target[:] = mask.astype(target.dtype) * chunk.parameter(stage.source) + (target if stage.adds else 0)

    def _clear(self, stage: commands.Clear, chunk: ChunkMemory, span: range) -> None:
        if stage.always or not chunk.control[Control.ACCUMULATE]:
            for store in filter(None, itertools.chain(*stage.stores)):
                chunk.parameter(store)[:] = 0

    def _carry(self, stage: commands.Carry, chunk: ChunkMemory, span: range) -> None:
        halves = chunk.buffers[STATE].reshape(-1, self._layout.state.half_size)
        ends = chunk.ends() * stage.saves
        for end, (store, state) in itertools.product(map(int, np.unique(ends)), stage.pairs):
            margin, rows = chunk.sites(store.view(), range(end - state.steps, end)).swapaxes(0, 1), ends == end
            carried = chunk.halves[rows] ^ stage.saves, slice(state.offset, state.offset + state.size)
            if stage.saves:
                halves[carried] = margin[rows].reshape(-1, state.size)
            else:
                margin[:] = halves[carried].reshape(margin.shape)

    def _assign(self, stage: commands.Assign, chunk: ChunkMemory, span: range) -> None:
        chunk.parameter(stage.target)[:] = chunk.read(stage.source, span)[0, 0]


def _rows_of(block: Block, chunk: ChunkMemory) -> np.ndarray:
    return chunk.flat(block.store)[block.start :][: block.size].reshape(block.rows, block.width)


def _by_group(array: np.ndarray, parts: Parts) -> np.ndarray:
    """(groups, sites and repeats, columns)"""
    width = array.shape[-1] // parts.number
    return array.reshape(-1, *parts, width).swapaxes(0, 1).reshape(parts.groups, -1, width)


def _outer_sum(gradient_is_left: bool, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    reached = ((left if gradient_is_left else right) != 0).any(-1)
    left, right = left[reached], right[reached]
    total = left[:_TERMS_AT_ONCE].T @ right[:_TERMS_AT_ONCE]
    for start in range(_TERMS_AT_ONCE, len(left), _TERMS_AT_ONCE):
        terms = slice(start, start + _TERMS_AT_ONCE)
        total = np.add(total, left[terms].T @ right[terms], dtype=np.float64)
    return total


STAGES: dict[type, Callable[..., None]] = {
    commands.Ages: lambda executable, stage, chunk, span: feed.complete(chunk, stage.rate),
    commands.Fusions: NumpyExecutable._fusions,
    commands.ColumnSums: NumpyExecutable._column_sums,
    commands.StepSums: NumpyExecutable._step_sums,
    commands.Product: NumpyExecutable._product,
    commands.SumRows: NumpyExecutable._sum_rows,
    commands.Retime: lambda executable, stage, chunk, span: runs.retime(stage, chunk, executable._host.largest),
    commands.Align: lambda executable, stage, chunk, span: runs.align(stage, chunk),
    commands.OuterProducts: NumpyExecutable._outer_products,
    commands.Scatter: NumpyExecutable._scatter,
    commands.DropWeights: NumpyExecutable._drop_weights,
    commands.Clear: NumpyExecutable._clear,
    commands.Carry: NumpyExecutable._carry,
    commands.Checkpoint: NumpyExecutable._checkpoint,
    commands.Assign: NumpyExecutable._assign,
}
require_complete("The NumPy runtime", FORMS, STAGES)
