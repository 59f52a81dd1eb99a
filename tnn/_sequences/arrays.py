"""Checking what callers hand in as sequences."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._engine.checks import numbers
from tnn._errors import TNNError, quoted, suggest
from tnn._primitives.types import Key

Given = Mapping[Any, Any]
Arrays = dict[Key, np.ndarray]


def steps_of(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def blank(net: BaseNetwork, key: Key, shape: tuple[int, int]) -> np.ndarray:
    """What an input reads as where there is nothing."""
    width = net.inputs[key]
    return np.zeros((*shape, width), net.dtype) if isinstance(width, int) else np.full(shape, -1, np.int64)


def checked_sequences(net: BaseNetwork, sequences: Iterable[Given]) -> list[Arrays]:
    if isinstance(sequences, Mapping) or not isinstance(sequences, Iterable):
        raise TNNError("The sequences must be a list of dicts of arrays. For a single sequence, write [sequence].")
    checked = [_checked(net, sequence, f"sequences[{index}]", ()) for index, sequence in enumerate(sequences)]
    for index, sequence in enumerate(checked):
        if sequence.keys() != checked[0].keys():
            raise TNNError(
                f"sequences[{index}] holds {quoted(list(sequence))}, but sequences[0] holds "
                f"{quoted(list(checked[0]))}. Give every sequence the same inputs."
            )
    return checked


def checked_feed(net: BaseNetwork, feed: Given) -> tuple[Arrays, bool]:
    """A copy of a feed with a batch axis, and whether it came with one. A network of one row needs none."""
    key, first = next(iter(_as_arrays(net, feed, "The feed").items()))
    has_batch_axis = net.batch_size > 1 or first.ndim > 1 + len(_step_shape(net, key))
    arrays = _checked(net, feed, "The feed", (net.batch_size,) if has_batch_axis else ())
    return {key: np.array(array if has_batch_axis else array[:, None]) for key, array in arrays.items()}, has_batch_axis


def _step_shape(net: BaseNetwork, key: Key) -> tuple[int, ...]:
    width = net.inputs[key]
    return (width,) if isinstance(width, int) else ()


def _as_arrays(net: BaseNetwork, given: Given, what: str) -> Arrays:
    if not isinstance(given, Mapping) or not given:
        raise TNNError(f"{what} must be a dict with an array for each of the inputs {quoted(list(net.inputs))}.")
    arrays = {}
    for key, value in given.items():
        if key not in net.inputs:
            raise TNNError(f"{what} holds {quoted(key)}, which is not an input. {suggest(key, net.inputs)}")
        arrays[key] = numbers(f"{what}: {quoted(key)}", value)
    return arrays


def _checked(net: BaseNetwork, given: Given, what: str, rows: tuple[int, ...]) -> Arrays:
    arrays = _as_arrays(net, given, what)
    for key, array in arrays.items():
        shape = (*rows, *_step_shape(net, key))
        if array.shape == (0,):
            arrays[key] = array = array.reshape(0, *shape)
        if array.ndim == 0 or array.shape[1:] != shape:
            wanted = f"(steps, {', '.join(map(str, shape))})" if shape else "(steps,)"
            raise TNNError(f"{what}: {quoted(key)} has the shape {array.shape}. Give it the shape {wanted}.")
        if net.inputs[key] == "index":
            _check_indices(net, key, array, what)
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{quoted(key)} has {len(array)}" for key, array in arrays.items())
        raise TNNError(f"{what} must have as many steps of each input, but {lengths}.")
    return arrays


def _check_indices(net: BaseNetwork, key: Key, array: np.ndarray, what: str) -> None:
    """The engine checks too, but could name only a step of the packed feed, and only once it gets there."""
    limit, reader = model_of(net).needs.limits[key].labelled
    bad = (array < -1) | (array >= limit) | (array != np.floor(array))
    if bad.any():
        raise TNNError(
            f"{what}: {quoted(key)} is {array[bad][0]} at step {np.argwhere(bad)[0, 0]}, but {reader} takes "
            f"whole numbers from 0 to {limit - 1}, or -1 for none. Mend the data, or raise that size."
        )
