"""Checks a feed, and lays it out as the one block that a chunk uploads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._engine.checks import choice, numbers
from tnn._engine.needs import InputNeeds
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._plan.layout import ChunkLayout
from tnn._plan.stores import Store
from tnn._primitives.program import LABELLED, Key


@dataclass
class Feed:
    block: np.ndarray
    keys: list[Key]
    steps: int
    emitted: int
    rows: list[int] | slice
    padding: np.ndarray | None  # (steps, rows fed), or None if there is none
    next_ages: np.ndarray


def region(block: np.ndarray, store: Store) -> np.ndarray:
    return block[store.offset : store.offset + store.size].reshape(store.shape)


def prepare(
    given: Any,
    flags: Any,
    rows: list[int] | slice,
    ages: np.ndarray,
    required: list[Key],
    needs: InputNeeds,
    layout: ChunkLayout,
    dtype: np.dtype,
) -> Feed:
    """`ages` holds, for each row fed, how many steps of its sequence came before."""
    widths = needs.wiring.inputs
    if not isinstance(given, Mapping):
        raise TNNError(f"The feed is a {type(given).__name__}. Give a dict with the keys {quoted(list(widths))}.")
    arrays = {choice("input", key, widths): numbers(f"The input {quoted(key)}", given[key]) for key in given}
    for key in required:
        if key not in arrays:
            raise TNNError(f"The feed lacks the input {quoted(key)}. Add it, or ask only for outputs that do without.")
    flags = None if flags is None else numbers("flags", flags)
    steps = _count_steps(arrays, flags, len(ages), needs, layout)
    emitted = min(steps, layout.chunk)

    block = np.zeros(layout.feed_size, dtype)
    position = np.arange(steps)[:, None]
    if flags is None:
        age, labelled, padding = ages + position, None, None
        next_ages = ages + emitted
    else:
        present, labelled, starts, ends = _read_flags(flags)
        ends |= ~present
        starts[1:] |= ends[:-1]
        age = position - np.maximum.accumulate(np.where(starts, position, -ages))
        age[~present] = -1
        padding = None if present.all() else ~present
        next_ages = np.where(ends[emitted - 1], 0, age[emitted - 1] + 1)
    if not isinstance(rows, slice):
        region(block, layout.age)[:] = -1
    region(block, layout.age)[:steps, rows, 0] = age
    region(block, layout.advance)[0, rows, 0] = emitted
    if all(key in arrays for key in needs.delayed_labels):
        region(block, layout.inputs[LABELLED])[:steps, rows, 0] = 1 if labelled is None else labelled
    for key, array in arrays.items():
        if key in needs.limits:
            array = _indices(key, array, padding, labelled, needs)[:, :, None]
        elif padding is not None:
            array = np.where(padding[:, :, None], 0, array)
        region(block, layout.inputs[key])[:steps, rows] = array
    for key in needs.limits.keys() - arrays.keys():
        region(block, layout.inputs[key])[:] = -1
    return Feed(block, list(arrays), steps, emitted, rows, padding, next_ages)


def _count_steps(
    arrays: dict[Key, np.ndarray], flags: np.ndarray | None, rows: int, needs: InputNeeds, layout: ChunkLayout
) -> int:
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
    if steps is not None and not 1 <= steps <= layout.steps:
        raise TNNError(
            f"The feed has {steps} steps, but this network takes 1 to {layout.steps} (chunk_size {layout.chunk} + "
            f"lookahead {layout.lookahead}). Feed it in chunks, or let net.run or tnn.batches do that."
        )
    return steps or layout.chunk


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
    key: Key, ids: np.ndarray, padding: np.ndarray | None, labelled: np.ndarray | None, needs: InputNeeds
) -> np.ndarray:
    """The ids, with -1 wherever they are ignored and may hold anything."""
    always, as_label = needs.limits[key]
    if padding is None and ids.dtype.kind in "iu" and ids.min() >= -1 and ids.max() < as_label[0]:
        return ids
    ids = ids.astype(np.float64)
    if padding is not None:
        ids[padding] = -1
    if labelled is not None and key in needs.only_labels:
        ids[~labelled] = -1
    for (limit, reader), counted in (always, True), (as_label, True if labelled is None else labelled):
        wrong = counted & ~((ids >= -1) & (ids < limit) & (ids == np.floor(ids)))
        if wrong.any():
            step, row = np.argwhere(wrong)[0]
            if key in needs.only_labels:
                limit, reader = as_label
            raise TNNError(
                f"The input {quoted(key)} holds {ids[step, row]:.15g} at step {step}, row {row}, but {reader} takes "
                f"whole numbers from 0 to {limit - 1}, or -1 for none. Mend the data, or raise that size."
            )
    return ids
