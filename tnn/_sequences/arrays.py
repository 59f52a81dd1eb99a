"""Checking what callers hand in as sequences."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._engine.checks import numbers
from tnn._engine.feeding import are_plain_ids
from tnn._engine.whole_sequences import label_problem
from tnn._errors import TNNError, quoted, suggest
from tnn._primitives.types import Key, Width
from tnn._runtimes.interface import VIEW_TYPES

Given = Mapping[Any, Any]
Arrays = dict[Key, np.ndarray]


def steps_of(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def blank(net: BaseNetwork, width: Width, shape: tuple[int, ...]) -> np.ndarray:
    """What a port reads as where there is nothing."""
    return np.zeros((*shape, width), net.dtype) if isinstance(width, int) else np.full(shape, -1, np.int64)


def checked_sequences(net: BaseNetwork, sequences: Iterable[Given]) -> list[Arrays]:
    if isinstance(sequences, Mapping) or not isinstance(sequences, Iterable):
        raise TNNError("The sequences must be a list of dicts of arrays. For a single sequence, write [sequence].")
    checked = [checked_sequence(net, sequence, f"sequences[{index}]") for index, sequence in enumerate(sequences)]
    for index, sequence in enumerate(checked):
        if sequence.keys() != checked[0].keys():
            raise TNNError(
                f"sequences[{index}] holds {quoted(list(sequence))}, but sequences[0] holds "
                f"{quoted(list(checked[0]))}. Give every sequence the same inputs."
            )
    return checked


def checked_sequence(net: BaseNetwork, given: Given, what: str) -> Arrays:
    """With the same steps in every array: what has no time axis stands at each, and CTC's labels are padded."""
    arrays, ctc_layers = _as_arrays(net, given, what), model_of(net).needs.ctc_layers
    apart = {key for key, array in arrays.items() if array.shape == _step_shape(net, key) or key in ctc_layers}
    if len(apart) == len(arrays):
        apart = set()  # Something must say how long it is.
    timed = _checked(net, {key: array for key, array in arrays.items() if key not in apart}, what, ())
    steps = steps_of(timed)
    for key in filter(apart.__contains__, arrays):
        if key in ctc_layers:
            timed[key] = _labels(net, key, _checked(net, {key: arrays[key]}, what, ())[key], steps, what)
        else:
            timed[key] = _checked(net, {key: arrays[key][None]}, what, ())[key].repeat(steps, 0)
    return timed


def _labels(net: BaseNetwork, key: Key, labels: np.ndarray, steps: int, what: str) -> np.ndarray:
    ids = np.full(max(steps, len(labels), 1), -1, np.int64)
    ids[: len(labels)] = labels
    for layer in model_of(net).needs.ctc_layers[key]:
        if found := label_problem(ids, np.zeros(1, int), np.array([steps]), layer):
            raise TNNError(f"{what}: {quoted(key)} {found[1]}")
    if len(ids) > steps and ids[steps] >= 0:
        # No feed has room for them. Equal labels at every step are too many as well, and give the same loss of 0.
        if steps == 1:
            raise TNNError(f"{what} has one step, where only one of its {quoted(key)} can be fed. Leave it out.")
        ids[:] = ids[0]
    return ids[:steps]


def checked_feed(net: BaseNetwork, feed: Given) -> tuple[Arrays, bool]:
    """A copy of a feed with a batch axis, and whether it came with one. A network of one row needs none."""
    arrays = _as_arrays(net, feed, "The feed")
    key, first = next(iter(arrays.items()))
    has_batch_axis = net.batch_size > 1 or first.ndim > 1 + len(_step_shape(net, key))
    arrays = _checked(net, arrays, "The feed", (net.batch_size,) if has_batch_axis else ())
    return {key: np.array(array if has_batch_axis else array[:, None]) for key, array in arrays.items()}, has_batch_axis


def _step_shape(net: BaseNetwork, key: Key) -> tuple[int, ...]:
    width = model_of(net).wiring.inputs[key]
    return (width,) if isinstance(width, int) else ()


def _as_arrays(net: BaseNetwork, given: Given, what: str) -> Arrays:
    if not isinstance(given, Mapping) or not given:
        raise TNNError(f"{what} must be a dict with an array for each of the inputs {quoted(list(net.inputs))}.")
    arrays = {}
    for key, value in given.items():
        if key not in model_of(net).wiring.inputs:
            raise TNNError(f"{what} holds {quoted(key)}, which is not an input. {suggest(key, net.inputs)}")
        is_plain = type(value) is np.ndarray and value.dtype in VIEW_TYPES
        arrays[key] = value if is_plain else numbers(f"{what}: {quoted(key)}", value)
    return arrays


def _checked(net: BaseNetwork, arrays: Arrays, what: str, rows: tuple[int, ...]) -> Arrays:
    for key, array in arrays.items():
        shape = (*rows, *_step_shape(net, key))
        if array.shape == (0,):
            arrays[key] = array = array.reshape(0, *shape)
        if array.ndim == 0 or array.shape[1:] != shape:
            wanted = f"(steps, {', '.join(map(str, shape))})" if shape else "(steps,)"
            raise TNNError(f"{what}: {quoted(key)} has the shape {array.shape}. Give it the shape {wanted}.")
        if model_of(net).wiring.inputs[key] == "index":
            _check_indices(net, key, array, what)
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{quoted(key)} has {len(array)}" for key, array in arrays.items())
        raise TNNError(f"{what} must have as many steps of each input, but {lengths}.")
    return arrays


def _check_indices(net: BaseNetwork, key: Key, array: np.ndarray, what: str) -> None:
    """The engine checks too, but could name only a step of the packed feed, and only once it gets there."""
    limit, reader = model_of(net).needs.limits[key].labelled
    if not array.size or are_plain_ids(array, limit):
        return
    bad = (array < -1) | (array >= limit) | (array != np.floor(array))
    if bad.any():
        raise TNNError(
            f"{what}: {quoted(key)} is {array[bad][0]} at step {np.argwhere(bad)[0, 0]}, but {reader} takes "
            f"whole numbers from 0 to {limit - 1}, or -1 for none. Mend the data, or raise that size."
        )
