"""Checks a feed, and lays it out as the one block that a chunk uploads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._engine.checks import choice, numbers
from tnn._engine.memory import Sizes
from tnn._engine.model import Model
from tnn._engine.needs import IndexLimits, InputNeeds
from tnn._engine.state import ChosenRows, State
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._plan.layout import INPUTS, ByRowLayout, Control, FeedLayout
from tnn._primitives.time import LABELLED
from tnn._primitives.types import Key

Arrays = dict[Key, np.ndarray]


@dataclass
class Feed:
    control: np.ndarray
    columns: dict[Key, np.ndarray | int]  # What each site holds. They may be the caller's own arrays.
    keys: list[Key]
    sizes: Sizes  # Of the network that it is for.
    rows: int
    steps: int
    emitted: int
    chosen: ChosenRows  # Which of the state's rows it is for,
    halves: np.ndarray  # and where they start from.
    ages: np.ndarray  # (steps, rows)
    next_ages: np.ndarray
    padding: np.ndarray | None  # (steps, rows), or None if there is none
    stops: np.ndarray  # For each row, the step from which it is all padding.
    contexts: np.ndarray | None  # A block of their own.

    @property
    def ends(self) -> np.ndarray:
        """For each row, the step that its next state lies before."""
        return np.minimum(self.stops, self.emitted)

    def lay_out(self, layout: FeedLayout, block: np.ndarray) -> None:
        rows, steps = self.rows, self.steps
        ages_start, halves_start = layout.ages(rows, steps), layout.halves(rows, steps)
        block.view(np.uint32)[: len(Control)] = self.control
        block[ages_start:halves_start] = self.ages.ravel()
        block[halves_start:].view(np.int32)[: 2 * rows] = np.concatenate([self.halves, self.stops])
        sites = block[INPUTS:ages_start].reshape(steps, rows, layout.pitch)
        for key, place in layout.columns.items():
            values = self.columns.get(key, 0)
            is_real = np.ndim(values) == 3
            sites[:, :, place if is_real or key not in self.columns else place.start] = values
            if is_real and self.padding is not None:
                sites[:, :, place][self.padding] = 0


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
    counter: int = 0,
    first_row: int = 0,
    seed_hash: int | None = None,
    *,
    lengths: np.ndarray | None = None,
    contexts: Mapping[str, np.ndarray] | None = None,
) -> Feed:
    """`counter`, `first_row` and `seed_hash` say which masks and noise to draw. By default the seed is the model's.

    `lengths` stands in place of flags: each row stops after that many steps, and carries the state that it had there.
    """
    needs, layout = model.needs, model.layout.feed
    flags = None if flags is None else numbers("flags", flags)
    first_ages, halves = state.marks(chosen)
    rows = len(halves)
    steps = _count_steps(arrays, flags, rows, needs, sizes)
    emitted = min(steps, sizes.chunk)

    position = np.arange(steps)[:, None]
    stops = np.full(rows, steps) if lengths is None else lengths
    if flags is None:
        ages, labelled, padding = first_ages + position, None, None
        next_ages = first_ages + np.minimum(stops, emitted)
        if lengths is not None and lengths.min() < steps:
            labelled, padding = position < lengths, position >= lengths
            ages[padding] = -1
    else:
        present, labelled, starts, closes = _read_flags(flags)
        closes |= ~present
        starts[1:] |= closes[:-1]
        ages = position - np.maximum.accumulate(np.where(starts, position, -first_ages))
        ages[~present] = -1
        padding = None if present.all() else ~present
        next_ages = np.where(closes[emitted - 1], 0, ages[emitted - 1] + 1)

    seed_hash = model.seed_hash if seed_hash is None else seed_hash
    control = np.array([steps, emitted, counter & 0xFFFFFFFF, first_row, seed_hash, 0, rows, layout.pitch], np.uint32)
    columns: dict[Key, np.ndarray | int] = dict(arrays)
    if LABELLED in layout.columns and needs.has_labels(arrays):
        columns[LABELLED] = 1 if labelled is None else labelled
    for key, limits in needs.limits.items():
        columns[key] = _indices(key, arrays[key], padding, labelled, limits) if key in arrays else -1
    own = by_row(model.layout.contexts, contexts, rows, model.backend.dtype) if contexts else None
    keys = list(arrays)
    return Feed(
        control, columns, keys, sizes, rows, steps, emitted, chosen, halves, ages, next_ages, padding, stops, own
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
    known = np.isin(flags, np.arange(16))
    if flags.dtype.kind == "b" or not known.all():
        raise TNNError(
            f"flags holds {quoted(flags.flat[known.argmin()].item())}. "
            "Give ints that combine tnn.Flag's bits, such as Flag.HAS_INPUT | Flag.HAS_LABEL, and 0 for padding."
        )
    bits = flags.astype(np.int8)
    present, labelled, starts, ends = ((bits & int(flag)) != 0 for flag in Flag)
    return present, labelled & present, starts, ends


def _indices(
    key: Key, ids: np.ndarray, padding: np.ndarray | None, labelled: np.ndarray | None, limits: IndexLimits
) -> np.ndarray:
    """The ids, with -1 wherever they are ignored and may hold anything."""
    always, as_label = limits
    if padding is None and ids.dtype.kind in "iu" and ids.min() >= -1 and ids.max() < as_label.size:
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
