"""Feeding a network as data arrives."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tnn._engine import BaseNetwork, beside, model_of, take_noise
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._primitives.types import Key
from tnn._sequences.arrays import Arrays, Given, blank, checked_feed, steps_of
from tnn._sequences.packing import borders_matter, chunk_size_for


class _Held(NamedTuple):
    """The pushes that are not done with, newest first. Adding one copies none of the others."""

    arrays: Arrays
    earlier: "_Held | None"

    def joined(self) -> Arrays:
        pushes, held = [self.arrays], self.earlier
        while held:
            pushes.append(held.arrays)
            held = held.earlier
        return {key: np.concatenate([arrays[key] for arrays in reversed(pushes)]) for key in self.arrays}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (self.joined(), None)  # Copying link by link would recurse too deep.


@dataclass(frozen=True)
class _Position:
    """How far a stream has come. It is replaced whole, so that a refused push changes nothing."""

    noise_counter: int  # at the first held step
    state: dict[str, np.ndarray] | None = None  # the network's state before the held steps; None at the start
    held: _Held | None = None
    steps: int = 0  # how many are held
    returned: int = 0  # held steps whose outputs the caller already has


class Stream:
    """One sequence in each row, fed in pieces of any length. Made by `net.stream()`.

    A stream keeps its own state: it starts afresh, and other calls on the network do not disturb it.

        stream = net.stream()
        for frames in source:
            use(stream.push({"x": frames}))
        use(stream.flush())
    """

    def __init__(self, net: BaseNetwork, *, outputs: Iterable[Key] | None = None) -> None:
        self._net = net
        self._keys = model_of(net).output_keys(outputs)
        if pooled := [key for key in self._keys if key in model_of(net).per_sequence]:
            others = [key for key in net.outputs if key not in model_of(net).per_sequence]
            remedy = f"Use net.run, or stream with outputs={quoted(others)}." if others else "Use net.run."
            raise TNNError(
                f"The output {quoted(pooled[0])} has one value for each sequence, so cannot stream. {remedy}"
            )
        self._rows = net.batch_size
        self._has_batch_axis = True
        self._position = _Position(take_noise(net))

    def push(self, feed: Given) -> Arrays:
        """Take `(steps, batch, width)` arrays, and return the outputs that are now final, which may be none.

        With a `batch_size` of 1 the batch axis may be left out, and then the outputs have none either.
        """
        self._check_rows()
        arrays, has_batch_axis = checked_feed(self._net, feed)
        old = self._position
        if old.held and arrays.keys() != old.held.arrays.keys():
            raise TNNError(
                f"The feed holds {quoted(list(arrays))}, but earlier ones held {quoted(list(old.held.arrays))}. "
                "Push the same inputs each time."
            )
        position = replace(old, held=_Held(arrays, old.held), steps=old.steps + steps_of(arrays))
        outputs, self._position = self._advance(position, self._final_steps(position.steps))
        self._has_batch_axis = has_batch_axis
        return self._shaped(outputs)

    def flush(self) -> Arrays:
        """End the sequences and return the rest of their outputs. The next push starts new ones."""
        self._check_rows()
        outputs, _ = self._advance(self._position, self._position.steps)
        self._position = _Position(take_noise(self._net))
        return self._shaped(outputs)

    def _check_rows(self) -> None:
        if self._net.batch_size != self._rows:
            raise TNNError(
                f"The stream has {self._rows} rows, but its network was resized to {self._net.batch_size}. "
                "Resize it back, or make a new stream."
            )

    def _final_steps(self, held: int) -> int:
        net = self._net
        seen_far_enough = 0 if model_of(net).needs_whole_sequences else max(0, held - net.lookahead)
        return seen_far_enough - seen_far_enough % net.chunk_size if borders_matter(net) else seen_far_enough

    def _advance(self, position: _Position, final: int) -> tuple[list[Arrays], _Position]:
        """Compute the first `final` held steps' outputs, and let go of the steps that are done with."""
        if final <= position.returned or not position.held:
            return [], position
        net, state, outputs = self._net, position.state, []
        held = position.held.joined()
        flags = np.full((position.steps, self._rows), Flag.HAS_INPUT | Flag.HAS_LABEL, np.int32)
        done, counter, steps_at = 0, position.noise_counter, model_of(net).output_steps
        net = beside(net, self._rows, chunk_size_for(net, position.steps), counter)
        if state is None:
            flags[0] |= Flag.SEQ_START
        else:
            net.set_state(state)
        for start in range(0, final, net.chunk_size):
            window = slice(start, start + net.chunk_size + net.lookahead)
            feed = {key: array[window] for key, array in held.items()}
            new = max(0, position.returned - start), final - start
            emitted = net.propagate(feed, flags[window], outputs=self._keys)
            outputs.append({key: array[slice(*(steps_at(key, end) for end in new))] for key, array in emitted.items()})
            # A short feed may emit steps that have not seen their look-ahead, or stop off the period.
            # Its state is then of no use, and the next push runs that chunk again.
            if (stop := min(start + net.chunk_size, position.steps)) <= final and stop % net.period == 0:
                state, counter, done = net.get_state(), net.noise_counter, stop
        rest = {key: array[done:].copy() for key, array in held.items()}
        return outputs, _Position(counter, state, _Held(rest, None), position.steps - done, final - done)

    def _shaped(self, outputs: list[Arrays]) -> Arrays:
        net, joined = self._net, {}
        for key in self._keys:
            nothing = blank(net, net.outputs[key], (0, self._rows))
            array = np.concatenate([nothing, *(piece[key] for piece in outputs)])
            joined[key] = array if self._has_batch_axis else array[:, 0]
        return joined
