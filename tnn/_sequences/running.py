"""Running whole sequences without disturbing the network."""

from collections.abc import Iterable

import numpy as np

from tnn._engine import BaseNetwork, beside
from tnn._engine.checks import whole_number
from tnn._primitives.program import Key
from tnn._primitives.value import LARGEST_SIZE
from tnn._sequences.arrays import Arrays, Given, checked_sequences, output_keys
from tnn._sequences.packing import chunk_size_for, extended_length, pack


def run(
    net: BaseNetwork, sequences: Iterable[Given], *, outputs: Iterable[Key] | None = None, extend: int = 0
) -> list[Arrays]:
    """Each sequence's outputs, as `(steps + extend, width)` arrays, in the order given."""
    keys, extend = output_keys(net, outputs), whole_number("extend", extend, 0, LARGEST_SIZE)
    checked = checked_sequences(net, sequences)
    lengths = [extended_length(sequence, extend) for sequence in checked]
    results = [{key: np.zeros((length, net.outputs[key]), net.dtype) for key in keys} for length in lengths]
    longest_first = sorted(range(len(checked)), key=lambda index: -lengths[index])  # leaves the least padding
    net = beside(net, net.batch_size, chunk_size_for(net, max(lengths, default=0)))
    for feed, flags, pieces in pack(net, checked, longest_first, extend):
        for key, array in net.propagate(feed, flags, outputs=keys).items():
            for index, row, at, start, steps in pieces:
                emitted = array[at : at + steps, row]
                results[index][key][start : start + len(emitted)] = emitted
    return results
