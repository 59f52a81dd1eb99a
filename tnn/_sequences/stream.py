"""Feeding a network as data arrives."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tnn._engine import BaseNetwork, Bookmark, Follower, model_of, take_noise
from tnn._errors import TNNError, quoted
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


class _Position(NamedTuple):
    """How far a stream has come. It is replaced whole, so that a refused or interrupted push changes nothing."""

    noise_counter: int  # at the sequences' start
    follower: Follower | None = None  # None at that start, and in a copy
    start: Bookmark | None = None  # from before the held steps, unless the follower stands there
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
        self._borders_matter = borders_matter(net)
        self._period = 0 if net.lookahead or self._borders_matter else net.period  # After which all outputs are final.
        self._position = _Position(take_noise(net))

    def push(self, feed: Given) -> Arrays:
        """Take `(steps, batch, width)` arrays, and return the outputs that are now final, which may be none.

        With a `batch_size` of 1 the batch axis may be left out, and then the outputs have none either.
        """
        old = self._position
        self._check_rows()
        if old.follower and not (old.steps or old.start) and (final := self._straight_through(old, feed)) is not None:
            return final
        arrays, has_batch_axis = checked_feed(self._net, feed)
        if old.held and arrays.keys() != old.held.arrays.keys():
            raise TNNError(
                f"The feed holds {quoted(list(arrays))}, but earlier ones held {quoted(list(old.held.arrays))}. "
                "Push the same inputs each time."
            )
        position = old._replace(held=_Held(arrays, old.held), steps=old.steps + steps_of(arrays))
        outputs, self._position = self._advance(position, self._final_steps(position.steps))
        self._has_batch_axis = has_batch_axis
        return self._shaped(outputs)

    def flush(self) -> Arrays:
        """End the sequences and return the rest of their outputs. The next push starts new ones."""
        self._check_rows()
        outputs, _ = self._advance(self._position, self._position.steps)
        self._position = _Position(take_noise(self._net))
        return self._shaped(outputs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on by itself."""
        position = self._position
        start = position.start or (position.follower.bookmark() if position.follower else None)
        return vars(self) | {"_position": position._replace(follower=None, start=start)}

    def _straight_through(self, position: _Position, feed: Given) -> Arrays | None:
        """With nothing held and nothing to wait for, a push of whole periods is one chunk. None if this is not."""
        assert position.follower and position.held
        if not self._period or type(feed) is not dict or feed.keys() != position.held.arrays.keys():
            return None
        for array in feed.values():
            if type(array) is not np.ndarray or not array.ndim or len(array) % self._period:
                return None
        try:
            if self._has_batch_axis:
                return position.follower.push(feed)
            outputs = position.follower.push({key: array[:, None] for key, array in feed.items()})
        except TNNError:  # Nothing has changed. It may only be too long, or else has the stream's own words coming.
            return None
        return {key: array[:, 0] for key, array in outputs.items()}

    def _check_rows(self) -> None:
        if self._net.batch_size != self._rows:
            raise TNNError(
                f"The stream has {self._rows} rows, but its network was resized to {self._net.batch_size}. "
                "Resize it back, or make a new stream."
            )

    def _final_steps(self, held: int) -> int:
        net = self._net
        seen_far_enough = 0 if model_of(net).needs_whole_sequences else max(0, held - net.lookahead)
        return seen_far_enough - seen_far_enough % net.chunk_size if self._borders_matter else seen_far_enough

    def _advance(self, position: _Position, final: int) -> tuple[list[Arrays], _Position]:
        """Compute the first `final` held steps' outputs, and let go of the steps that are done with."""
        if final <= position.returned or not position.held:
            return [], position
        net, model, held, outputs = self._net, model_of(self._net), position.held.joined(), []
        chunk = model.whole_periods(chunk_size_for(net, position.steps))
        follower = position.follower or Follower(net, self._keys, position.noise_counter)
        if position.start:
            follower.go_to(position.start)
        start, done = position.start or follower.bookmark(), 0
        self._position = self._position._replace(start=start)
        # A last part that stops off the period leaves a state of no use, so the next push runs it again.
        stops = {*range(chunk, final, chunk), final, final if self._borders_matter else final - final % net.period}
        for first, stop in pairwise(sorted({0, *stops})):
            if first and stop % net.period:
                start = follower.bookmark()
            feed = {key: array[first : model.whole_periods(stop) + net.lookahead] for key, array in held.items()}
            new = max(0, position.returned - first), stop - first
            emitted = follower.propagate(feed, stop - first, chunk)
            outputs.append({key: y[slice(*(model.output_steps(key, n) for n in new))] for key, y in emitted.items()})
            done = first if stop % net.period else stop
        rest = _Held({key: array[done:].copy() for key, array in held.items()}, None)
        behind = start if done < final else None
        return outputs, _Position(position.noise_counter, follower, behind, rest, position.steps - done, final - done)

    def _shaped(self, outputs: list[Arrays]) -> Arrays:
        net, joined = self._net, {}
        for key in self._keys:
            pieces = [piece[key] for piece in outputs] or [blank(net, net.outputs[key], (0, self._rows))]
            array = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            joined[key] = array if self._has_batch_axis else array[:, 0]
        return joined
