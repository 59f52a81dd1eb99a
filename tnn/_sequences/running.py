"""Running whole sequences without disturbing the network."""

from collections.abc import Iterable

import numpy as np

from tnn._engine import BaseNetwork, beside, model_of, take_noise
from tnn._engine.checks import whole_number
from tnn._primitives.node import Axis
from tnn._primitives.types import LARGEST_SIZE, Key
from tnn._sequences.arrays import Arrays, Given, checked_sequences
from tnn._sequences.packing import chunk_size_for, extended_length, pack


def run(
    net: BaseNetwork, sequences: Iterable[Given], *, outputs: Iterable[Key] | None = None, extend: int = 0
) -> list[Arrays]:
    """Each sequence's outputs, as `(steps + extend, width)` arrays, in the order given."""
    keys, extend = model_of(net).output_keys(outputs), whole_number("extend", extend, 0, LARGEST_SIZE)
    checked = checked_sequences(net, sequences)
    lengths = [extended_length(sequence, extend) for sequence in checked]
    results = [{key: np.zeros((length, net.outputs[key]), net.dtype) for key in keys} for length in lengths]
    longest_first = sorted(range(len(checked)), key=lambda index: -lengths[index])  # leaves the least padding
    net = beside(net, _rows_for(net, lengths), chunk_size_for(net, max(lengths, default=0)), take_noise(net))
    for feed, flags, pieces in pack(net, checked, longest_first, extend):
        for key, array in net.propagate(feed, flags, outputs=keys).items():
            for index, row, at, start, steps in pieces:
                emitted = array[at : at + steps, row]
                results[index][key][start : start + len(emitted)] = emitted
    return results


def _rows_for(net: BaseNetwork, lengths: list[int]) -> int:
    """No more than there is work for: beside one long sequence, the short ones can share a few rows."""
    rows = min(net.batch_size, sum(map(bool, lengths)))
    rows_meet = any(Axis.ROWS in layer.crosses for layer in model_of(net).wiring.layers.values())
    if rows and not rows_meet:
        rows = min(rows, -(-2 * sum(lengths) // max(lengths)))  # Packing fills a row at least half.
    return max(rows, 1)
