"""Checks a feed, and lays it out for each rate."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tnn._engine.checks import choice, numbers
from tnn._engine.clocks import Clock, Columns, Draws
from tnn._engine.memory import Sizes
from tnn._engine.model import Model
from tnn._engine.needs import IndexLimits, InputNeeds
from tnn._engine.state import ChosenRows, State
from tnn._engine.whole import WholeSequences
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._plan.layout import ByRowLayout, Extent
from tnn._primitives.time import LABELLED
from tnn._primitives.types import PER_SEQUENCE, Key

Arrays = dict[Key, np.ndarray]

_FEW = 32  # Python is faster than NumPy for these.


@dataclass
class Feed:
    clocks: dict[int, Clock]  # By rate.
    keys: list[Key]
    sizes: Sizes  # Of the network that it is for.
    rows: int
    steps: int
    emitted: int
    chosen: ChosenRows  # Which of the state's rows it is for,
    halves: np.ndarray  # and where they start from.
    first_ages: np.ndarray
    next_ages: np.ndarray
    flags: np.ndarray | None  # As given.
    contexts: np.ndarray | None  # A block of their own.
    whole: WholeSequences | None  # If the network has ports with one value for each.

    @property
    def extent(self) -> Extent:
        return Extent(self.steps, self.clocks[PER_SEQUENCE].steps if self.whole else 1)

    def require_whole_sequences(self, model: Model, outputs: Iterable[Key]) -> None:
        """If these outputs need them."""
        if self.whole and (pooled := [key for key in outputs if key in model.per_sequence]):
            self.whole.require(pooled[0], self.sizes.chunk)
            for key, readers in model.needs.ctc_layers.items():
                if isinstance(ids := self.clocks[1].columns[key], np.ndarray):
                    self.whole.check_labels(key, ids.astype(np.int64), readers)


def input_arrays(given: Any, needs: InputNeeds) -> Arrays:
    widths = needs.wiring.inputs
    if not isinstance(given, Mapping):
        raise TNNError(f"The feed is a {type(given).__name__}. Give a dict with the keys {quoted(list(widths))}.")
    return {choice("input", key, widths): numbers(f"The input {quoted(key)}", given[key]) for key in given}


def prepare(
    model: Model,
    arrays: Arrays,
    flags: Any,
    sizes: Sizes,
    state: State,
    chosen: ChosenRows = slice(None),
    draws: Draws | None = None,
    *,
    outputs: Collection[Key] = (),
    lengths: np.ndarray | None = None,
    contexts: Mapping[str, np.ndarray] | None = None,
    goes_on: bool = False,
) -> Feed:
    """`lengths` stands in place of flags: each row stops after that many steps, and carries its state from there.

    With no flags, each row is one sequence if any of the `outputs` has one value for each. With `goes_on` it
    still takes the state before it, and leaves its own.
    """
    needs, layout = model.needs, model.layout
    flags = given_flags = None if flags is None else np.array(numbers("flags", flags))
    first_ages, halves = state.marks(chosen)
    rows = len(halves)
    steps = _count_steps(arrays, flags, rows, needs, sizes)
    emitted, stops = min(steps, sizes.chunk), np.full(rows, steps) if lengths is None else lengths
    rows_are_sequences = flags is None and any(key in model.per_sequence for key in outputs)
    if rows_are_sequences and not goes_on:
        flags = _one_sequence_a_row(steps, stops)
    if flags is None:
        ages, labelled, padding, ends, next_ages = _without_flags(first_ages, steps, emitted, lengths)
    else:
        ages, labelled, padding, ends, next_ages = _by_flags(first_ages, flags, emitted)
    if model.period > 1:
        _check_period(ages, model.period)
    whole = None
    if PER_SEQUENCE in layout.feeds:
        ends = (np.arange(steps)[:, None] == stops - 1) & rows_are_sequences if ends is None else ends
        whole = WholeSequences.of(ages, ends, labelled, emitted)

    columns: Columns = dict(arrays)
    if LABELLED in layout.feed.columns and needs.has_labels(arrays):
        columns[LABELLED] = 1 if labelled is None else labelled
    for key, limits in needs.limits.items():
        is_read = labelled
        if whole and labelled is not None and key in needs.ctc_layers:
            is_read = labelled.copy()  # These labels are the sequence's, whichever steps they lie at.
            is_read[whole.counted_sites()] = True
        columns[key] = _indices(key, arrays[key], padding, is_read, limits) if key in arrays else -1
    clocks = {1: Clock(ages, emitted, stops, columns, draws or Draws(0, 0, model.seed_hash), padding)}
    clocks |= {rate: clocks[1].slower(rate) for rate in layout.feeds if rate > 1}
    if whole:
        clocks[PER_SEQUENCE] = clocks[1].of_sequences(whole.spans, model.period)
    own = by_row(layout.contexts, contexts, rows, model.backend.dtype) if contexts else None
    feed = Feed(
        clocks,
        list(arrays),
        sizes,
        rows,
        steps,
        emitted,
        chosen,
        halves,
        first_ages,
        state.capped(next_ages),
        given_flags,
        own,
        whole,
    )
    feed.require_whole_sequences(model, outputs)
    return feed


class _Sites(NamedTuple):
    """The first four are (steps, rows)."""

    ages: np.ndarray
    labelled: np.ndarray | None  # None if all are.
    padding: np.ndarray | None  # None if none is,
    ends: np.ndarray | None  # or has SEQ_END.
    next_ages: np.ndarray


def _without_flags(first_ages: np.ndarray, steps: int, emitted: int, lengths: np.ndarray | None) -> _Sites:
    position = np.arange(steps)[:, None]
    if lengths is None or lengths.min() == steps:
        return _Sites(first_ages + position, None, None, None, first_ages + emitted)
    present = position < lengths
    next_ages = first_ages + np.minimum(lengths, emitted)
    return _Sites(np.where(present, first_ages + position, -1), present, ~present, None, next_ages)


def _by_flags(first_ages: np.ndarray, flags: np.ndarray, emitted: int) -> _Sites:
    position, (present, labelled, starts, ends) = np.arange(len(flags))[:, None], _read_flags(flags)
    closes = ends | ~present
    starts[1:] |= closes[:-1]
    ages = position - np.maximum.accumulate(np.where(starts, position, -first_ages))
    ages[~present] = -1
    next_ages = np.where(closes[emitted - 1], 0, ages[emitted - 1] + 1)
    return _Sites(ages, labelled, None if present.all() else ~present, ends, next_ages)


def _one_sequence_a_row(steps: int, lengths: np.ndarray) -> np.ndarray:
    position = np.arange(steps)[:, None]
    marks = (position == 0) * int(Flag.SEQ_START) | (position == lengths - 1) * int(Flag.SEQ_END)
    return np.where(position < lengths, marks | int(Flag.HAS_INPUT | Flag.HAS_LABEL), 0)


def _check_period(ages: np.ndarray, period: int) -> None:
    for step, row in np.argwhere((ages >= 0) & ((ages - np.arange(len(ages))[:, None]) % period > 0))[:1]:
        if ages[step, row]:
            raise TNNError(
                f"Row {row} goes on from a feed that stopped part of the way through the network's period of {period} "
                "steps. Feed multiples of that until a sequence's last feed, start a new sequence, or use net.stream()."
            )
        raise TNNError(
            f"A sequence starts at step {step} of row {row}, but the network's period is {period}. "
            "Put padding before it, up to a multiple of that, as tnn.batches does."
        )


def by_row(layout: ByRowLayout, arrays: Mapping[str, np.ndarray], rows: int, dtype: np.dtype) -> np.ndarray:
    """One block to upload, from arrays with the rows on axis 0."""
    block = np.zeros((rows, layout.pitch), dtype)
    for key, array in arrays.items():
        block[:, layout.columns[key]] = array.reshape(rows, -1)
    return block


def _count_steps(arrays: Arrays, flags: np.ndarray | None, rows: int, needs: InputNeeds, sizes: Sizes) -> int:
    parts = [
        (key, array, (rows,) if key in needs.limits else (rows, needs.wiring.inputs[key]))
        for key, array in arrays.items()
    ]
    steps = None
    for key, array, rest in [*parts, *([(None, flags, (rows,))] if flags is not None else [])]:
        if array.shape[1:] != rest or steps not in (None, len(array)):
            what = "flags" if key is None else f"The input {quoted(key)}"
            meaning = "(steps, batch)" if len(rest) == 1 else "(steps, batch, width)"
            wanted = ", ".join(map(str, ("steps" if steps is None else steps, *rest)))
            raise TNNError(f"{what} has shape {array.shape}. Give it {meaning} = ({wanted}).")
        steps = len(array)
    if steps is not None and not 1 <= steps <= sizes.capacity.steps:
        raise TNNError(
            f"The feed has {steps} steps, but this network takes 1 to {sizes.capacity.steps} (chunk_size "
            f"{sizes.chunk} + lookahead {sizes.lookahead}). Feed it in chunks, or let net.run or tnn.batches do that."
        )
    return steps or sizes.chunk


def _read_flags(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    known = (flags >= 0) & (flags < 16) & (flags == np.floor(flags) if flags.dtype.kind == "f" else True)
    if flags.dtype.kind == "b" or not known.all():
        raise TNNError(
            f"flags holds {quoted(flags.flat[known.argmin()].item())}. "
            "Give ints that combine tnn.Flag's bits, such as Flag.HAS_INPUT | Flag.HAS_LABEL, and 0 for padding."
        )
    bits = flags.astype(np.int8)
    present, labelled, starts, ends = ((bits & int(flag)) != 0 for flag in Flag)
    return present, labelled & present, starts, ends


def are_plain_ids(ids: np.ndarray, limit: int) -> bool:
    if ids.dtype.kind not in "iu":
        return False
    if ids.size > _FEW:
        return ids.min() >= -1 and ids.max() < limit
    listed = ids.ravel().tolist()
    return min(listed) >= -1 and max(listed) < limit


def _indices(
    key: Key, ids: np.ndarray, padding: np.ndarray | None, labelled: np.ndarray | None, limits: IndexLimits
) -> np.ndarray:
    """The ids, with -1 wherever they are ignored and may hold anything."""
    always, as_label = limits
    if padding is None and are_plain_ids(ids, as_label.size):
        return ids
    ids = ids.astype(np.float64)
    if padding is not None:
        ids[padding] = -1
    if labelled is not None and limits.is_only_a_label:
        ids[~labelled] = -1
    for (limit, reader), counted in (always, True), (as_label, True if labelled is None else labelled):
        wrong = counted & ~((ids >= -1) & (ids < limit) & (ids == np.floor(ids)))
        if wrong.any():
            step, row = np.argwhere(wrong)[0]
            if limits.is_only_a_label:
                limit, reader = as_label
            raise TNNError(
                f"The input {quoted(key)} holds {ids[step, row]:.15g} at step {step}, row {row}, but {reader} takes "
                f"whole numbers from 0 to {limit - 1}, or -1 for none. Mend the data, or raise that size."
            )
    return ids
