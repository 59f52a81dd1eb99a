"""Running whole sequences without disturbing the network."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from tnn._engine import Engine
from tnn._engine.checks import whole_number
from tnn._primitives.program import Key
from tnn._primitives.value import LARGEST_SIZE
from tnn._sequences.arrays import Arrays, Given, checked_sequences, output_keys
from tnn._sequences.packing import extended_length, pack


def run(
    net: Engine, sequences: Iterable[Given], *, outputs: Iterable[Key] | None = None, extend: int = 0
) -> list[Arrays]:
    """Each sequence's outputs, as `(steps + extend, width)` arrays, in the order given."""
    keys, extend = output_keys(net, outputs), whole_number("extend", extend, 0, LARGEST_SIZE)
    checked = checked_sequences(net, sequences)
    lengths = [extended_length(sequence, extend) for sequence in checked]
    results = [{key: np.zeros((length, net.outputs[key]), net.dtype) for key in keys} for length in lengths]
    longest_first = sorted(range(len(checked)), key=lambda index: -lengths[index])  # leaves the least padding
    with borrowed(net, max(lengths, default=0)):
        for feed, flags, pieces in pack(net, checked, longest_first, extend):
            for key, array in net.propagate(feed, flags, outputs=keys).items():
                for index, row, at, start, steps in pieces:
                    emitted = array[at : at + steps, row]
                    results[index][key][start : start + len(emitted)] = emitted
    return results


@contextmanager
def borrowed(net: Engine, longest: int) -> Iterator[None]:
    """Lend a network, with room for `longest` steps if it needs sequences whole, and put it back as it was."""
    state, chunk_size = net.get_state(), net.chunk_size
    try:
        if net._needs_whole_sequences and longest > chunk_size:
            net.resize(chunk_size=longest)
        yield
    finally:
        net.resize(chunk_size=chunk_size)
        net.set_state(state)
        net._runner.last = None  # Or backpropagate would work on the borrower's chunk.
