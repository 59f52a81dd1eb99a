"""A convolution as one product: each place's taps side by side, with the channels last, times the weights."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tnn import ops
from tnn._primitives.arithmetic import compute
from tnn._primitives.axes import Take
from tnn._primitives.value import Value, node_of, value_of
from tnn.torch._translation.places import Places


def convolved(
    places: Places,
    x: np.ndarray,
    weight: np.ndarray,
    runs: list[slice],
    shape: Sequence[int],
    transposed: bool,
    groups: int,
    **geometry: Sequence[int],
) -> Value:
    """As (batch, places, channels). Each of the `runs` of input channels gets a product of its own."""
    if transposed:
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = by_group.reshape(-1, *by_group.shape[2:])
    taps = _taps(x.shape[2:], weight.shape[2:], shape[2:], transposed, **geometry)
    table = tuple((place,) * (place >= 0) for place in taps.ravel().tolist())
    batch, (count, size), terms = len(x), taps.shape, []
    for run in runs:
        own, kernel = np.moveaxis(x[:, run], 1, -1), np.moveaxis(weight[:, run], 1, -1)
        channels = own.shape[-1]
        columns = value_of(compute(Take(table, math.prod(x.shape[2:]), channels), node_of(places.value(own))))
        if groups == 1:
            terms.append(columns.reshape(batch * count, -1) @ places.weights(kernel.reshape(len(kernel), -1).T))
        elif groups == channels == len(kernel):  # Each channel has a filter of its own.
            terms.append(
                ops.sum(columns.reshape(-1, size, channels) * places.value(kernel.reshape(channels, size).T), 1)
            )
        else:
            apart = (
                columns.reshape(-1, size, groups, channels // groups)
                .transpose(2, 0, 1, 3)
                .reshape(groups, batch * count, -1)
            )
            terms.append(
                (apart @ places.value(kernel.reshape(groups, len(kernel) // groups, -1).swapaxes(1, 2))).transpose(
                    1, 0, 2
                )
            )
    return reduce(operator.add, terms).reshape(batch, count, -1)


def _taps(
    image: Sequence[int], kernel: Sequence[int], result: Sequence[int], transposed: bool, **geometry: Sequence[int]
) -> np.ndarray:
    """(places of the result, taps): the place of the image that each reads, or -1."""
    stride, padding, dilation = (
        np.resize(geometry[name], len(image))[:, None, None] for name in ("stride", "padding", "dilation")
    )
    at, tap = np.indices(result).reshape(len(image), -1, 1), np.indices(kernel).reshape(len(image), 1, -1)
    read, is_between = at * stride + tap * dilation - padding, np.array(0)
    if transposed:
        read, is_between = np.divmod(at + padding - tap * dilation, stride)
    is_within = ((read >= 0) & (read < np.array(image)[:, None, None]) & (is_between == 0)).all(0)
    return np.where(is_within, np.ravel_multi_index(tuple(read), tuple(image), "clip"), -1)
