"""A frame is one call: its feed, what it keeps for a backward pass, and the state that it started from."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tnn._engine.checks import viewable
from tnn._engine.feed import Feed, control_place
from tnn._engine.model import Model
from tnn._engine.program import Pass, Program
from tnn._engine.state import State, within_sequence
from tnn._errors import TNNError, quoted
from tnn._plan import GradientRequest, Request
from tnn._plan.commands import Command, Plan
from tnn._plan.stores import CONTEXTS, STATE_SEEDS, Place, View, feed_at
from tnn._primitives.axes import Window
from tnn._primitives.node import Node
from tnn._primitives.time import Carried, PortCopy, SeedKey, Shift
from tnn._primitives.types import INDEX, PER_SEQUENCE, Key, columns
from tnn._runtimes.host import view_of
from tnn._runtimes.interface import Replay


class Fault(TNNError):
    """A check has failed, and neither the state nor the running statistics have moved on."""

    def __init__(self, message: str, problem: str = "", step: int = 0, row: int = 0) -> None:
        super().__init__(message)
        self.problem, self.step, self.row = problem, step, row


class Gradients(NamedTuple):
    """Those that were asked for, besides the parameters'."""

    inputs: dict[Key, np.ndarray]
    state: dict[str, np.ndarray]  # Of the state that the frame started from, shaped as `State.get` gives it.
    contexts: dict[str, np.ndarray]  # (rows, width)


class Views(NamedTuple):
    """More of the caller's arrays for a pass to read and to write, such as weights and state."""

    reads: tuple[Place, ...] = ()
    writes: tuple[Place, ...] = ()
    read: Sequence[np.ndarray] = ()
    written: Sequence[np.ndarray] = ()


class _Result(NamedTuple):
    key: Key
    shape: tuple[int, ...]
    dtype: np.dtype
    rate: int


NO_VIEWS = Views()
_INDEX = np.dtype(np.int64)


class Frame:
    """Any number can be alive at once. One's memory is free again when it is dropped."""

    next_marks: np.ndarray  # Those that the forward pass left.

    def __init__(self, model: Model, program: Program, feed: Feed, state: State) -> None:
        self.model, self.program, self.feed, self._state = model, program, feed, state
        self._last, self._memory = program.forward(), program.memory_for(self)
        self._weights = self._weights_now()
        self._is_complete = True

    def forward(self, more: Views = NO_VIEWS) -> dict[Key, np.ndarray]:
        """Run the chunk, once, and move the state on. Returns the outputs."""
        model, feed, state, own = self.model, self.feed, self._state, self._last
        size = feed.rows, feed.steps, feed.emitted, feed.whole and feed.whole.most_in_a_row, more.reads, more.writes
        if (known := own.replays.get(size)) is None:
            known = own.replays[size] = self._prepare_forward(more)
        replay, results = known
        marks = self.next_marks = np.empty((2, feed.rows), _INDEX)
        arrays, outputs = feed.arrays(model.layout), {}
        arrays += *more.read, marks
        for key, shape, dtype, _ in results:
            outputs[key] = array = np.empty(shape, dtype)
            arrays.append(array)
        arrays += more.written
        statistics = None  # What a failed check puts back: an index out of range, say, would leave NaN in them.
        if self.program.request.train and model.weights.statistics:
            statistics = dict(model.weights.statistics) if own.plan.faults.outputs else None
            model.weights.statistics_version.advance()
        self._chunk = state.chunks = state.chunks + 1
        self._run(replay, arrays)
        if own.plan.faults.outputs:
            self._raise_faults(outputs, results, statistics)
            results = [result for result in results if result.key in outputs]
        state.move_on(feed.chosen, marks)
        if feed.padding is not None or feed.whole:
            for key, _, dtype, rate in results:
                blank = -1 if dtype is _INDEX else 0
                self._blank_padding(outputs[key], rate, blank)
                if feed.whole and rate == PER_SEQUENCE:
                    outputs[key] = feed.whole.on_time_axis(outputs[key], feed.emitted, blank)
        return outputs

    def backward(
        self,
        seeds: Mapping[SeedKey, np.ndarray],
        *,
        accumulate: bool = False,
        wrt_inputs: bool = False,
        wrt_state: bool = False,
        wrt_contexts: bool = False,
        more: Views = NO_VIEWS,
    ) -> Gradients:
        """Put the parameters' gradients in the model. A seed is for an output, or for a port of the state left."""
        if self._weights != self._weights_now():
            self.model.runtime.wait()  # If the device is out of reach, as after a fork, that is the thing to say.
            raise TNNError(
                "The weights have changed since this chunk was propagated, so its gradient would be that of neither "
                "the old nor the new ones. Call backpropagate before optimizer.step(), or propagate again."
            )
        outputs = [key for key in seeds if not isinstance(key, Carried)]
        self.feed.require_whole_sequences(self.model, set(outputs) - set(self.program.request.outputs))
        self._prepare_for(outputs, through_state=wrt_state or len(outputs) < len(seeds))
        self.model.programs.note_use(self.program)
        through_state = self.program.request.through_state  # Its gradient costs too little to have a plan without.
        gradients = GradientRequest(tuple(seeds), wrt_inputs, through_state, wrt_contexts)
        feed, feeds, own = self.feed, self.model.layout.feeds, self.program.backward(gradients)
        self._last, key = own, (feed.rows, feed.extent, more.reads, more.writes)
        if (known := own.replays.get(key)) is None:
            places, results = self._results(own.plan.input_gradients, feed.steps)
            reads = [*map(control_place, feeds), *map(self._place_of_seed, seeds), *more.reads]
            replay = own.prepare(own.commands, feed.rows, feed.extent, reads, [*places, *more.writes])
            known = own.replays[key] = replay, results
        replay, results = known
        read = [feed.control(rate, layout.pitch, accumulate) for rate, layout in feeds.items()]
        read += (self._seed(key, seed) for key, seed in seeds.items())
        inputs = {key: np.empty(shape, dtype) for key, shape, dtype, _ in results}
        self._run(replay, [*read, *more.read, *inputs.values(), *more.written])
        return Gradients(
            self._with_all_inputs(inputs) if wrt_inputs else {},
            self._state_gradients(seeds) if wrt_state else {},
            self._context_gradients() if wrt_contexts else {},
        )

    @property
    def plan(self) -> Plan:
        """Of the last pass."""
        return self._last.plan

    def run_alone(self, *commands: Command) -> None:
        """Run some commands of one of the plan's passes again, to time them."""
        goes_back = any(command in self.plan.backward for command in commands)
        self._run_just(self._last if goes_back else self.program.forward(), commands)

    def read(self, views: Iterable[View], steps: int) -> list[np.ndarray]:
        """What they hold for the first steps fed, as (their own steps, rows, width), with zeros at padding.

        Scratch lasts only until the next pass.
        """
        buffers = self.program.buffers(self._memory, self._state.buffer, self.model.weights)
        places, results = self._results(dict(enumerate(views)), steps)
        flats = self.model.runtime.read([(buffers[p.space], p.origin, p.end - p.origin) for p in places])
        arrays = [np.empty(result.shape, result.dtype) for result in results]
        for place, flat, array, result in zip(places, flats, arrays, results, strict=True):
            array[...] = view_of(flat, place, array)
            self._blank_padding(array, result.rate, 0)
        return arrays

    def _prepare_forward(self, more: Views) -> tuple[Replay, list[_Result]]:
        model, feed, own = self.model, self.feed, self._last
        places, results = self._results(own.plan.outputs, feed.emitted, model.index_outputs)
        reads, writes = [*feed.places(model), *more.reads], [feed.next_marks_place(model.layout), *places, *more.writes]
        return own.prepare(own.commands, feed.rows, feed.extent, reads, writes), results

    def _raise_faults(
        self, outputs: dict[Key, np.ndarray], results: list[_Result], statistics: dict[str, np.ndarray] | None
    ) -> None:
        """It takes the outputs that tell of them away."""
        faults = self.plan.faults
        for rate, numbers in [(each.rate, outputs.pop(each.key)) for each in results if each.key in faults.outputs]:
            if numbers.any():
                self.model.weights.statistics.update(statistics or {})
                step, row, _ = np.argwhere(numbers)[0].tolist()
                layer, problem = faults.problems[int(numbers[step, row, 0]) - 1]
                where = f"In sequence {step}" if rate == PER_SEQUENCE else f"At step {step * rate}"
                raise Fault(f"{where} of row {row}, in the layer {quoted(layer)}, {problem}", problem, step, row)

    def _run(self, replay: Replay, arrays: list[np.ndarray]) -> None:
        weights = self.model.weights
        replay(self.program.buffers(self._memory, self._state.buffer, weights), arrays, weights.version.number)

    def _run_just(self, own: Pass, commands: tuple[Command, ...]) -> None:
        """On the feed that is there."""
        if (replay := own.replays.get(key := (commands, self.feed.rows, self.feed.extent))) is None:
            replay = own.prepare(*key, (), ())
            own.replays[key] = replay
        self._run(replay, [])

    def _results(
        self, views: Mapping[Key, View], steps: int, indices: Collection[Key] = ()
    ) -> tuple[list[Place], list[_Result]]:
        extent, places, results = self.feed.extent._replace(steps=steps), [], []
        for key, view in views.items():
            places.append(place := Place.of(view, extent.at(view.store.rate), self.feed.rows))
            shape, dtype = (place.shape[:2], _INDEX) if key in indices else (place.shape, self.model.runtime.dtype)
            results.append(_Result(key, shape, dtype, view.store.rate))
        return places, results

    def _blank_padding(self, array: np.ndarray, rate: int, blank: int) -> None:
        if (padding := self.feed.padding_at(rate)) is not None:
            array[padding[: len(array)]] = blank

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
        forward, memory = program.forward(), program.memory_for(self)
        runtime, layout = self.model.runtime, self.model.layout
        rows, extent = self.feed.rows, self.feed.extent
        sizes = {feed_at(rate): feed.size(rows, extent.at(rate)) for rate, feed in layout.feeds.items()}
        sizes |= {CONTEXTS: rows * layout.contexts.pitch} if CONTEXTS in memory else {}
        for space, size in sizes.items():  # The caller may have changed its arrays.
            runtime.write(memory[space], 0, *runtime.read([(self._memory[space], 0, size)]))
        self._is_complete = False  # In case of an interrupt.
        self.program, self._last, self._memory = program, forward, memory
        self._run_just(forward, tuple(self.plan.forward))
        self._is_complete = True

    def _weights_now(self) -> tuple[int, int]:
        """Training reads the running statistics only to move them on."""
        weights = self.model.weights
        return weights.version.number, 0 if self.program.request.train else weights.statistics_version.number

    def _place_of_seed(self, key: SeedKey) -> Place:
        feed, state = self.feed, self.model.layout.state
        if isinstance(key, Carried):
            store, origin = state.stores[key.tap], state.seeds.views[key.tap].origin
            return Place(STATE_SEEDS, origin, (store.steps, feed.rows, store.width), (store.width, state.seeds.pitch))
        assert self.plan.seeds
        return Place.of(self.plan.seeds.views[key], feed.extent.at(self.model.rate_of(key)), feed.rows)

    def _seed(self, key: SeedKey, seed: np.ndarray) -> np.ndarray:
        """With zeros for padding and for the look-ahead."""
        feed, seed = self.feed, viewable("A gradient", seed)
        if isinstance(key, Carried):
            return within_sequence(seed, self.next_marks[0], self.model.layout.state.stores[key.tap].rate)
        steps = feed.extent.at(rate := self.model.rate_of(key))
        if feed.whole and rate == PER_SEQUENCE:
            return feed.whole.from_time_axis(seed, steps)
        if feed.padding is None and len(seed) == steps:
            return seed
        whole = np.empty((steps, *seed.shape[1:]), self.model.runtime.dtype)
        whole[: len(seed)], whole[len(seed) :] = seed, 0
        self._blank_padding(whole, rate, 0)
        return whole

    def _with_all_inputs(self, found: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        feed, model = self.feed, self.model
        for gradient in found.values():
            self._blank_padding(gradient, 1, 0)
        return {
            key: found[key] if key in found else np.zeros((feed.steps, feed.rows, columns(width)), model.runtime.dtype)
            for key, width in model.wiring.inputs.items()
            if width != INDEX
        }

    def _context_gradients(self) -> dict[str, np.ndarray]:
        model, found = self.model, self.plan.context_gradients
        gradients = {
            key: np.zeros((self.feed.rows, n), model.runtime.dtype) for key, n in model.wiring.contexts.items()
        }
        for (context, _), part in zip(found, self.read((view for _, view in found), 1), strict=True):
            gradients[context.key][:, context.start : context.start + context.width] += part[0]
        return gradients

    def _state_gradients(self, seeds: Mapping[SeedKey, np.ndarray]) -> dict[str, np.ndarray]:
        """A delay of k reads the state in the chunk's first k steps. A short chunk also hands some of it on."""
        feed, layout, dtype = self.feed, self.model.layout.state, self.model.runtime.dtype
        stores = {port: layout.stores[port] for port in layout.ports}
        gradients = {port: np.zeros((store.steps, feed.rows, store.width), dtype) for port, store in stores.items()}
        ages = cache(feed.ages)
        for read, view in self.plan.delay_gradients:
            if (tap := _tap_of(read)) not in gradients:
                continue
            rate = stores[tap].rate
            (early,) = self.read([view], min(feed.steps, read.primitive.offsets[-1] * rate))
            for offset, places, columns_read in _reads_by_offset(read):
                count = min(offset, len(early))
                found = np.where(ages(rate)[:count, :, None] >= offset, early[:count, :, places], 0)
                if columns_read is None:
                    gradients[tap][-offset:][:count] += found
                else:
                    np.add.at(gradients[tap][-offset:][:count].T, columns_read, found.T)
        for key, seed in seeds.items():
            if isinstance(key, Carried):
                rate = stores[key.tap].rate
                ends = feed.ends(rate)
                for row in np.flatnonzero(ends < len(seed)):
                    end, own = ends[row], within_sequence(seed[:, [row]], self.next_marks[0, [row]], rate)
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
