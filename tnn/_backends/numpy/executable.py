"""Interprets a plan's commands with NumPy."""

from collections.abc import Sequence
from functools import singledispatchmethod

import numpy as np

from tnn._backends.interface import Backend, Executable
from tnn._backends.numpy.primitives import ARITHMETIC, draw_mask
from tnn._plan import commands as plan_commands
from tnn._plan.commands import Block, Command, Plan, Stage, Sweep, unrolled
from tnn._plan.layout import Control
from tnn._plan.stores import FEED, Store, View
from tnn._primitives.value import Mask, Value


class NumpyExecutable(Executable):
    def __init__(self, backend: Backend, plan: Plan, buffers: dict[str, np.ndarray]) -> None:
        self.backend = backend
        self.layout = plan.layout
        self.buffers = buffers
        self.control = buffers[FEED].view(np.int32)
        self.age = self._array(plan.layout.age)

    @np.errstate(all="ignore")
    def run(self, commands: Sequence[Command], steps: int) -> None:
        self.steps = steps
        for command in commands:
            for stage, span in unrolled(command, steps):
                self.backend.launches += 1
                self._run(stage, span)

    def _array(self, store: Store, shift: int = 0) -> np.ndarray:
        flat = self.buffers[store.space][shift + store.offset : shift + store.offset + store.size]
        return flat.reshape(-1, store.rows, store.pitch)[:, :, : store.width]

    def _at(self, view: View, span: range) -> np.ndarray:
        left = view.store.left
        steps = slice(None) if view.store.transient else slice(left + span.start, left + span.stop)
        return self._array(view.store)[steps, :, view.column : view.column + view.width]

    def _block(self, block: Block) -> np.ndarray:
        return self._array(block.store)[0, block.first_row : block.first_row + block.rows]

    def _found(self, offset: int, span: range, crosses_chunks: bool = True) -> np.ndarray:
        steps = np.arange(span.start, span.stop)
        later = steps - min(offset, 0)
        inside = (later < self.steps) & (crosses_chunks | (steps >= offset))
        return inside[:, None, None] & (self.age[np.minimum(later, self.steps - 1)] >= abs(offset))

    def _emitted(self, span: range) -> np.ndarray:
        return self._found(0, span) & (np.array(span) < self.control[Control.EMITTED])[:, None, None]

    def _mask(self, mask: Mask, steps: np.ndarray | int, rows: np.ndarray, width: int) -> np.ndarray:
        step = int(self.control[Control.COUNTER]) + (0 if mask.locked else steps)
        return draw_mask(mask, self.control[Control.SEED], step, rows, np.arange(width))

    def _evaluate(self, sweep: Sweep, span: range) -> dict[Value, np.ndarray]:
        results: dict[Value, np.ndarray] = {}
        for value in sweep.values:
            if value in sweep.stored:
                results[value] = self._at(sweep.loads[value], span)
                continue
            args = [results[argument] for argument in value.args if argument in results]
            result = ARITHMETIC[value.op](*args) if value.op in ARITHMETIC else self._source(value, args, sweep, span)
            result = np.asarray(result, self.backend.dtype)
            shape = len(span), self.layout.rows, value.width
            results[value] = result if result.shape == shape else np.broadcast_to(result, shape)
        return results

    def _source(self, value: Value, args: list[np.ndarray], sweep: Sweep, span: range) -> np.ndarray:
        """The primitives that read something besides their arguments."""
        match value.op:
            case "constant":
                return value.attr
            case "vector":
                return self._at(sweep.tables[value], range(1))
            case "found":
                return self._found(value.attr, span)
            case "emitted":
                return self._emitted(span)
            case "shift":
                view, offset = sweep.loads[value], value.attr.offset
                steps = np.clip(np.array(span) - offset + view.store.left, 0, view.store.shape[0] - 1)
                shifted = self._array(view.store)[steps, :, view.column : view.column + view.width]
                return np.where(self._found(offset, span, value.attr.crosses_chunks), shifted, 0)
            case "regroup":
                return self._at(sweep.loads[value], span)[:, :, np.array(value.attr)].sum(-1)
            case "one_hot":
                return args[0] == np.arange(value.width)
            case "gather":
                table = self._array(sweep.tables[value].store)[0]
                valid = (args[0] >= 0) & (args[0] < len(table))
                return np.where(valid, table[np.where(valid, args[0], 0).astype(int)[:, :, 0]], 0)
            case "mask":
                rows = self.control[Control.FIRST_ROW] + np.arange(self.layout.rows)[:, None]
                steps = np.array(span)[:, None, None]
                return self._mask(value.attr, steps, args[0].astype(int) if args else rows, value.width)
        raise NotImplementedError(value.op)

    @singledispatchmethod
    def _run(self, stage: Stage, span: range) -> None:
        raise NotImplementedError(type(stage).__name__)

    @_run.register
    def _rows(self, stage: plan_commands.Rows, span: range) -> None:
        for sweep in stage.sweeps:
            results = self._evaluate(sweep, span)
            for value, view in sweep.writes:
                self._at(view, span)[:] = results[value]

    @_run.register
    def _vector_gradients(self, stage: plan_commands.VectorGradients, span: range) -> None:
        for sweep in stage.sweeps:
            results = self._evaluate(sweep, span)
            for value, view in sweep.writes:
                self._at(view, range(1))[:] += results[value].sum((0, 1))

    @_run.register
    def _product(self, stage: plan_commands.Product, span: range) -> None:
        blocks = [self._block(block) for block in stage.blocks]
        weight = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        y = self._at(stage.x, span).reshape(-1, stage.x.width) @ (weight if stage.matrix.transposed else weight.T)
        self._at(stage.y, span)[:] = y.reshape(len(span), -1, stage.y.width)

    @_run.register
    def _pool(self, stage: plan_commands.Pool, span: range) -> None:
        counted = self._emitted(span) if stage.over == "chunk" else self._found(0, span)
        terms = np.where(counted, self._at(stage.x, span), 0)
        self._at(stage.y, span)[:] = terms.sum(1 if stage.over == "step" else (0, 1), keepdims=True)

    @_run.register
    def _matrix_gradient(self, stage: plan_commands.MatrixGradient, span: range) -> None:
        reached = (self._at(stage.gradient, span) != 0).any(-1)
        gradient = self._at(stage.left, span)[reached].T @ self._at(stage.right, span)[reached]
        for block, overwrites in zip(stage.blocks, stage.overwrites, strict=True):
            if overwrites and not self.control[Control.ACCUMULATE]:
                self._block(block)[:] = 0
            self._block(block)[:] += gradient[: block.rows]
            gradient = gradient[block.rows :]

    @_run.register
    def _embedding_gradient(self, stage: plan_commands.EmbeddingGradient, span: range) -> None:
        ids = self._at(stage.ids, span)[:, :, 0]
        valid = (ids >= 0) & (ids < stage.target.rows)
        np.add.at(self._array(stage.target)[0], ids[valid].astype(int), self._at(stage.gradient, span)[valid])

    @_run.register
    def _drop_weights(self, stage: plan_commands.DropWeights, span: range) -> None:
        mask = self._mask(stage.mask, 0, np.arange(stage.source.rows)[:, None], stage.source.width)
        target = self._array(stage.target)
        target[:] = mask.astype(target.dtype) * self._array(stage.source) + (target if stage.adds else 0)

    @_run.register
    def _clear(self, stage: plan_commands.Clear, span: range) -> None:
        if stage.always or not self.control[Control.ACCUMULATE]:
            for store, _ in stage.stores:
                self._array(store)[:] = 0

    @_run.register
    def _carry(self, stage: plan_commands.Carry, span: range) -> None:
        half = int(self.control[Control.STATE_HALF]) ^ stage.keeps
        advance = self._array(self.layout.advance)[0, :, 0].astype(int)
        for store, state in stage.pairs:
            carried = self._array(state, half * self.layout.state_half)
            if stage.keeps:
                carried[:] = self._array(store)[np.arange(store.left)[:, None] + advance, np.arange(store.rows)]
            else:
                self._array(store)[: store.left] = carried

    @_run.register
    def _assign(self, stage: plan_commands.Assign, span: range) -> None:
        self._array(stage.target)[:] = self._at(stage.source, span)[0, 0]
