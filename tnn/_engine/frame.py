"""A frame is one call: its feed, what it keeps for a backward pass, and the state that it started from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tnn._backends.interface import Buffer
from tnn._engine.clocks import Draws
from tnn._engine.feeds import Feed, by_row
from tnn._engine.model import Model
from tnn._engine.program import Memory, Program, Runnable
from tnn._engine.repeat import Repeat, view_of
from tnn._engine.slow_builds import COMPILING
from tnn._engine.state import ChosenRows, State, within_sequence
from tnn._errors import TNNError
from tnn._plan import GradientRequest, Request
from tnn._plan.commands import Command, Plan
from tnn._plan.stores import CONTEXTS, FEED, GRADIENTS, PARAMETERS, SEEDS, STATE, STATE_SEEDS, View, feed_at
from tnn._primitives.axes import Window
from tnn._primitives.node import Node
from tnn._primitives.time import Carried, PortCopy, SeedKey, Shift
from tnn._primitives.types import INDEX, PER_SEQUENCE, Key, columns


class Gradients(NamedTuple):
    """Those that were asked for, besides the parameters'."""

    inputs: dict[Key, np.ndarray]
    state: dict[str, np.ndarray]  # Of the state that the frame started from, shaped as `State.get` gives it.
    contexts: dict[str, np.ndarray]  # (rows, width)


class Frame:
    """Any number can be alive at once. One's memory is free again when it is dropped."""

    program: Program
    _last: Runnable
    _memory: Memory
    _accumulates: bool | None  # What the feed on the device says.

    def __init__(self, model: Model, program: Program, feed: Feed, state: State) -> None:
        self.model = model
        self.feed = feed
        self._state = state
        self._weights: tuple[int, int] | None = self._weights_now(program.request.train)
        self._is_complete = True
        self._repeat: Repeat | None = None
        self._start(program)

    def forward(self) -> dict[Key, np.ndarray]:
        """Run the chunk, once, and move the state on. Returns the outputs."""
        feed = self.feed
        self._count_chunk()
        self._run(self._last, self._last.commands)
        self._state.move_on(feed.chosen, feed.next_ages, feed.halves)
        self._repeat = Repeat.of(self.model, self._last, feed, self._buffers())
        outputs = self._last.plan.outputs
        found = dict(zip(outputs, self.read(outputs.values(), feed.emitted), strict=True))
        for key, view in outputs.items():
            if is_index := key in self.model.index_outputs:
                found[key] = found[key][:, :, 0].astype(np.int64)
                if (padding := feed.clocks[view.store.rate].padding) is not None:
                    found[key][padding[: len(found[key])]] = -1
            if feed.whole and view.store.rate == PER_SEQUENCE:
                found[key] = feed.whole.on_time_axis(found[key], feed.emitted, -1 if is_index else 0)
        return found

    def again(self, given: Any, flags: Any, chosen: ChosenRows, draws: Draws | None) -> dict[Key, np.ndarray] | None:
        """Run the next chunk in this frame, if its feed is just like the last. Otherwise do nothing."""
        feed, state, repeat = self.feed, self._state, self._repeat
        if not repeat or (halves := repeat.halves_if_alike(given, flags, state, chosen)) is None:
            return None
        self._weights = self._repeat = None  # In case of an interrupt.
        self._last, feed.chosen, feed.halves = repeat.forward, chosen, halves
        if draws:
            for rate, clock in feed.clocks.items():
                clock.draws = draws.at(rate)
            self._write_control(accumulate=False)
        self._count_chunk()
        results = repeat.run(given, halves)
        state.move_on(chosen, feed.next_ages, halves)
        self._weights, self._repeat = self._weights_now(self.program.request.train), repeat
        return results

    def backward(
        self,
        seeds: Mapping[SeedKey, np.ndarray],
        *,
        accumulate: bool = False,
        wrt_inputs: bool = False,
        wrt_state: bool = False,
        wrt_contexts: bool = False,
    ) -> Gradients:
        """Put the parameters' gradients in the model. A seed is for an output, or for a port of the state left."""
        if self._weights != self._weights_now(self.program.request.train):
            self.model.backend.wait()  # If the device is out of reach, as after a fork, that is the thing to say.
            raise TNNError(
                "The weights have changed since this chunk was propagated, so its gradient would be that of neither "
                "the old nor the new ones. Call backpropagate before optimizer.step(), or propagate again."
            )
        outputs = [key for key in seeds if not isinstance(key, Carried)]
        self.feed.require_whole_sequences(self.model, set(outputs) - set(self.program.request.outputs))
        self._prepare_for(outputs, through_state=wrt_state or len(outputs) < len(seeds))
        self.model.programs.note_use(self.program)
        through_state = self.program.request.through_state  # Its gradient costs too little to have a plan without.
        self._last = self.program.backward(GradientRequest(tuple(seeds), wrt_inputs, through_state, wrt_contexts))
        self._write_seeds(seeds)
        if accumulate != self._accumulates:
            self._write_control(accumulate)
        if self._repeat and not self._repeat.uses(self.program.scratch):
            self._repeat = None  # It would keep the old scratch alive.
        self._run(self._last, self._last.commands)
        return Gradients(
            self._input_gradients() if wrt_inputs else {},
            self._state_gradients(seeds) if wrt_state else {},
            self._context_gradients() if wrt_contexts else {},
        )

    @property
    def plan(self) -> Plan:
        """Of the last pass."""
        return self._last.plan

    def run_alone(self, command: Command) -> None:
        """Run one command of the plan again, to time it."""
        self._run(self._last if command in self.plan.backward else self.program.forward(), (command,))

    def read(self, views: Iterable[View], steps: int) -> list[np.ndarray]:
        """What they hold for the first steps fed, as (their own steps, rows, width), with zeros at padding.

        Scratch lasts only until the next pass.
        """
        feed, buffers, extent = self.feed, self._buffers(), self.feed.extent._replace(steps=steps)
        counted = [(view, extent.at(view.store.rate)) for view in views]
        parts = [
            (buffers[view.store.space], view.origin, (count * feed.rows - 1) * view.store.pitch + view.width)
            for view, count in counted
        ]
        arrays = []
        for (view, count), flat in zip(counted, self.model.backend.peek(parts), strict=True):
            array = view_of(flat, view, count, feed.rows)
            arrays.append(np.ascontiguousarray(array) if flat.flags.owndata else array.copy())
            if (padding := feed.clocks[view.store.rate].padding) is not None:
                arrays[-1][padding[:count]] = 0
        return arrays

    def _start(self, program: Program, fed: np.ndarray | None = None) -> None:
        """`fed` is the inputs' block, if that has been laid out before."""
        feed, backend, forward = self.feed, self.model.backend, program.forward()
        memory = program.memory_for(self)
        for rate, clock in feed.clocks.items():
            layout = self.model.layout.feeds[rate]
            with backend.filling(memory[feed_at(rate)], layout.size(feed.rows, clock.steps)) as block:
                if rate == 1 and fed is not None:
                    block[:] = fed
                else:
                    clock.lay_out(layout, feed.halves, block)
        if feed.contexts is not None:
            backend.write(memory[CONTEXTS], 0, feed.contexts)
        self.program, self._last, self._memory = program, forward, memory
        self._accumulates = False if fed is None else None

    def _prepare_for(self, outputs: list[Key], through_state: bool) -> None:
        """If the forward pass did not keep what these gradients need, run it again with a program that does."""
        old = self.program.request
        if set(outputs) <= set(old.seedable) and old.through_state >= through_state and self._is_complete:
            return
        if self._state.chunks != self._chunk:
            raise TNNError("This chunk must be run again for these gradients, but its state has moved on since.")
        seedable = self.model.output_keys([*old.seedable, *outputs])
        request = Request(old.train, (), seedable, old.through_state or through_state)
        program = self.model.programs.load(request, self.feed.sizes)
        size = self.model.layout.feed.size(self.feed.rows, self.feed.steps)
        (fed,) = self.model.backend.read([(self._memory[FEED], 0, size)])  # The caller may have changed its arrays.
        self._is_complete, self._repeat = False, None  # The first in case of an interrupt.
        self._start(program, fed)
        self._run(self._last, tuple(self.plan.forward))
        self._is_complete = True

    def _weights_now(self, train: bool) -> tuple[int, int]:
        """Training reads the running statistics only to move them on."""
        parameters, statistics = self.model.weights.versions
        return parameters, 0 if train else statistics

    def _buffers(self) -> dict[str, Buffer]:
        weights = self.model.weights
        shared = {PARAMETERS: weights.values, GRADIENTS: weights.gradients, STATE: self._state.buffer}
        return shared | self._memory | self.program.scratch

    def _run(self, loaded: Runnable, commands: tuple[Command, ...]) -> None:
        feed, backend = self.feed, self.model.backend
        arguments = commands, self._buffers(), feed.rows, feed.extent, self.model.weights.version.number
        if feed.rows in loaded.compiled_for or backend.name == "numpy":
            loaded.executable.run(*arguments)
            return
        with self.program.clock.watching(COMPILING):
            loaded.executable.run(*arguments)
            backend.wait()  # A driver may compile a kernel only as it starts it.
        loaded.compiled_for.add(feed.rows)

    def _count_chunk(self) -> None:
        if self.program.request.train and self.model.weights.statistics:
            self.model.weights.statistics_version.advance()
        self._chunk = self._state.chunks = self._state.chunks + 1

    def _write_control(self, accumulate: bool) -> None:
        self._accumulates = None  # In case of an interrupt.
        for rate, clock in self.feed.clocks.items():
            control = clock.control(self.model.layout.feeds[rate], self.model.backend.dtype, accumulate)
            self.model.backend.write(self._memory[feed_at(rate)], 0, control)
        self._accumulates = accumulate

    def _write_seeds(self, seeds: Mapping[SeedKey, np.ndarray]) -> None:
        feed, layout, backend = self.feed, self.plan.seeds, self.model.backend
        assert layout
        stores = self.model.layout.state.stores
        of_state = {
            key.tap: within_sequence(seed, feed.next_ages, stores[key.tap].rate).swapaxes(0, 1)
            for key, seed in seeds.items()
            if isinstance(key, Carried)
        }
        with backend.filling(self.program.scratch[SEEDS], feed.steps * feed.rows * layout.pitch) as flat:
            block = flat.reshape(feed.steps, feed.rows, layout.pitch)
            for key, place in layout.columns.items():
                rate, seed = self.model.rate_of(key), seeds[key]
                clock, own = feed.clocks[rate], block[: feed.clocks[rate].steps, :, place]
                if feed.whole and rate == PER_SEQUENCE:
                    seed = feed.whole.from_time_axis(seed, clock.steps)
                own[: clock.emitted], own[clock.emitted :] = seed, 0
                if clock.padding is not None:
                    own[clock.padding] = 0
        if of_state:
            block = by_row(self.model.layout.state.seeds, of_state, feed.rows, backend.dtype)
            backend.write(self.program.scratch[STATE_SEEDS], 0, block)

    def _input_gradients(self) -> dict[Key, np.ndarray]:
        feed, reached, model = self.feed, self.plan.input_gradients, self.model
        found = dict(zip(reached, self.read(reached.values(), feed.steps), strict=True))
        return {
            key: found[key] if key in found else np.zeros((feed.steps, feed.rows, columns(width)), model.backend.dtype)
            for key, width in model.wiring.inputs.items()
            if width != INDEX
        }

    def _context_gradients(self) -> dict[str, np.ndarray]:
        model, found = self.model, self.plan.context_gradients
        gradients = {
            key: np.zeros((self.feed.rows, n), model.backend.dtype) for key, n in model.wiring.contexts.items()
        }
        for (context, _), part in zip(found, self.read((view for _, view in found), 1), strict=True):
            gradients[context.key][:, context.start : context.start + context.width] += part[0]
        return gradients

    def _state_gradients(self, seeds: Mapping[SeedKey, np.ndarray]) -> dict[str, np.ndarray]:
        """A delay of k reads the state in the chunk's first k steps. A short chunk also hands some of it on."""
        feed, layout, dtype = self.feed, self.model.layout.state, self.model.backend.dtype
        stores = {port: layout.stores[port] for port in layout.ports}
        gradients = {port: np.zeros((store.steps, feed.rows, store.width), dtype) for port, store in stores.items()}
        for read, view in self.plan.delay_gradients:
            if (tap := _tap_of(read)) not in gradients:
                continue
            rate = stores[tap].rate
            (early,) = self.read([view], min(feed.steps, read.primitive.offsets[-1] * rate))
            for offset, places, columns_read in _reads_by_offset(read):
                count = min(offset, len(early))
                found = np.where(feed.clocks[rate].ages[:count, :, None] >= offset, early[:count, :, places], 0)
                if columns_read is None:
                    gradients[tap][-offset:][:count] += found
                else:
                    np.add.at(gradients[tap][-offset:][:count].T, columns_read, found.T)
        for key, seed in seeds.items():
            if isinstance(key, Carried):
                rate = stores[key.tap].rate
                ends = feed.clocks[rate].ends
                for row in np.flatnonzero(ends < len(seed)):
                    end, own = ends[row], within_sequence(seed[:, [row]], feed.next_ages[[row]], rate)
                    gradients[key.tap][end:, row] += own[: len(seed) - end, 0]
        return gradients


def _tap_of(read: Node) -> Any:
    if isinstance(read.primitive, Shift):
        return read.primitive.tap
    tapped = read.args[0].primitive
    assert isinstance(tapped, PortCopy)
    return tapped.port


def _reads_by_offset(read: Node) -> Iterator[tuple[int, slice | np.ndarray, np.ndarray | None]]:
    """Each number of steps back, the places that show that step, and the tap's columns unless those are all."""
    if isinstance(read.primitive, Shift):
        yield read.primitive.offset, slice(None), None
        return
    assert isinstance(read.primitive, Window)
    columns_read, offsets = read.primitive.pattern.table()
    for offset in map(int, np.unique(offsets[offsets > 0])):
        yield offset, offsets == offset, columns_read[offsets == offset]
