"""Checks what a call is given, and makes a `Feed` of it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tnn._engine.checks import ALL, numbers, viewable
from tnn._engine.feed import Draws, Feed, constant
from tnn._engine.memory import Sizes
from tnn._engine.model import Model
from tnn._engine.needs import IndexLimits
from tnn._engine.state import ChosenRows, State
from tnn._engine.whole_sequences import WholeSequences
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._primitives.types import PER_SEQUENCE, Key
from tnn._runtimes.interface import VIEW_TYPES

NO_DRAWS = Draws(0, 0, 0)

_HAS_INPUT, _HAS_LABEL, _SEQ_START, _SEQ_END = map(int, Flag)
_LIVE, _NO_FLOATS, _NO_INDEX = np.array(_HAS_INPUT | _HAS_LABEL), np.array(0), np.array(-1)
_FEW = 32  # Python is faster than NumPy for these.


def prepare(
    model: Model,
    given: Mapping[Key, Any],
    flags: Any,
    sizes: Sizes,
    state: State,
    chosen: ChosenRows = ALL,
    draws: Draws = NO_DRAWS,
    outputs: Collection[Key] = (),
    *,
    lengths: np.ndarray | None = None,
    contexts: Mapping[str, np.ndarray] | None = None,
    goes_on: bool = False,
) -> Feed:
    """`lengths` stands in place of flags: each row stops after that many steps, and carries its state from there.

    With no flags, each row is one sequence if any of the `outputs` has one value for each. With `goes_on` it
    still takes the state before it, and leaves its own.
    """
    needs, marks = model.needs, state.marks(chosen)
    rows, steps, inputs, unchecked = marks.shape[1], None, [], []
    for key, shape, limit in needs.inputs:
        if key not in given:
            inputs.append(_NO_INDEX if limit else _NO_FLOATS)
            continue
        array = given[key]
        if type(array) is not np.ndarray or array.dtype not in VIEW_TYPES:
            array = viewable(f"The input {quoted(key)}", array)
        if array.shape[1:] != (rows, *shape) or (steps is not None and steps != len(array)):
            raise _wrong_shape(f"The input {quoted(key)}", array, steps, rows, shape)
        steps = len(array)
        if limit and not are_plain_ids(array, limit):
            unchecked.append(len(inputs))
        inputs.append(array)
    if flags is not None:
        flags = _checked_flags(flags, steps, rows)
        steps = len(flags)
    steps = sizes.chunk if steps is None else steps
    if not 1 <= steps <= sizes.chunk + sizes.lookahead:
        raise TNNError(
            f"The feed has {steps} steps, but this network takes 1 to {sizes.capacity.steps} (chunk_size "
            f"{sizes.chunk} + lookahead {sizes.lookahead}). Feed it in chunks, or let net.run or tnn.batches do that."
        )
    if contexts:
        inputs += (viewable("A context", contexts[key]).reshape(1, rows, -1) for key in model.wiring.contexts)

    stops, padding, ends = constant(steps) if lengths is None else lengths.astype(np.int64), None, None
    if flags is None and model.per_sequence and any(key in model.per_sequence for key in outputs):
        ends = np.arange(steps)[:, None] == np.broadcast_to(stops, rows) - 1
        flags = None if goes_on else _LIVE | ends * _SEQ_END | (np.arange(steps)[:, None] == 0) * _SEQ_START
    everywhere = _HAS_INPUT | _HAS_LABEL if flags is None else int(np.bitwise_and.reduce(flags, None))
    if not everywhere & _HAS_INPUT:
        padding = flags & _HAS_INPUT == 0
    elif lengths is not None and lengths.min() < steps:
        padding = np.arange(steps)[:, None] >= lengths
    flags, emitted, has_labels = _LIVE if flags is None else flags, min(steps, sizes.chunk), needs.has_labels(given)
    feed = Feed(
        tuple(given), inputs, sizes, rows, steps, emitted, chosen, marks, flags, stops, padding, has_labels, draws
    )

    if model.period > 1 and (flags.ndim or any(age % model.period for age in marks[0].tolist())):
        _check_period(feed.ages(), model.period)
    if PER_SEQUENCE in model.layout.feeds:
        sites = np.broadcast_to(flags, (steps, rows))
        ends = sites & _SEQ_END != 0 if ends is None else ends
        feed.whole = WholeSequences.of(feed.ages(), ends, sites & _HAS_LABEL != 0, emitted)
    if not everywhere & _HAS_LABEL:  # An id that is only a label must not count, wherever it is delayed to.
        unchecked += (n for n, key in needs.only_labels.items() if key in given and n not in unchecked)
    for number in unchecked:
        key, labelled = needs.inputs[number].key, np.broadcast_to(flags, (steps, rows)) & _HAS_LABEL != 0
        if feed.whole and key in needs.ctc_layers:  # These labels are the sequence's, whichever steps they lie at.
            labelled[feed.whole.counted_sites()] = True
        inputs[number] = _indices(key, inputs[number], padding, labelled, needs.limits[key])
    if feed.whole:
        feed.require_whole_sequences(model, outputs)
    return feed


def _wrong_shape(what: str, array: np.ndarray, steps: int | None, rows: int, shape: tuple[int, ...]) -> TNNError:
    meaning = "(steps, batch, width)" if shape else "(steps, batch)"
    wanted = ", ".join(map(str, ("steps" if steps is None else steps, rows, *shape)))
    return TNNError(f"{what} has shape {array.shape}. Give it {meaning} = ({wanted}).")


def _checked_flags(given: Any, steps: int | None, rows: int) -> np.ndarray:
    """A copy, since a backward pass may need them after the caller has changed its own."""
    flags = numbers("flags", given)
    if flags.shape[1:] != (rows,) or steps not in (None, len(flags)):
        raise _wrong_shape("flags", flags, steps, rows, ())
    if flags.dtype.kind not in "iu" or not 0 <= np.bitwise_or.reduce(flags, None) < 16:
        known = (flags >= 0) & (flags < 16) & (flags == np.floor(flags) if flags.dtype.kind == "f" else True)
        if flags.size and (flags.dtype.kind == "b" or not known.all()):
            raise TNNError(
                f"flags holds {quoted(flags.flat[known.argmin()].item())}. "
                "Give ints that combine tnn.Flag's bits, such as Flag.HAS_INPUT | Flag.HAS_LABEL, and 0 for padding."
            )
    return flags.astype(np.int32)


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


def are_plain_ids(ids: np.ndarray, limit: int) -> bool:
    if ids.dtype.kind not in "iu":
        return False
    if ids.size > _FEW:
        return ids.min() >= -1 and ids.max() < limit
    listed = ids.ravel().tolist()
    return not listed or (min(listed) >= -1 and max(listed) < limit)


def _indices(
    key: Key, ids: np.ndarray, padding: np.ndarray | None, labelled: np.ndarray, limits: IndexLimits
) -> np.ndarray:
    """The ids, with -1 wherever they are ignored and may hold anything."""
    always, as_label = limits
    ids = ids.astype(np.float64)
    if padding is not None:
        ids[padding] = -1
    if limits.is_only_a_label:
        ids[~labelled] = -1
    for (limit, reader), counted in (always, True), (as_label, labelled):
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
