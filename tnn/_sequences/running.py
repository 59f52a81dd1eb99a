"""Running whole sequences without disturbing the network."""

from collections.abc import Iterable

import numpy as np

from tnn._engine import BaseNetwork, beside, model_of, take_noise
from tnn._engine.checks import whole_number
from tnn._errors import TNNError, quoted
from tnn._primitives.node import Axis
from tnn._primitives.types import LARGEST_SIZE, Key
from tnn._sequences.arrays import Arrays, Given, blank, checked_sequences
from tnn._sequences.packing import chunk_size_for, extended_length, pack, refuse_extending


def run(
    net: BaseNetwork, sequences: Iterable[Given], *, outputs: Iterable[Key] | None = None, extend: int = 0
) -> list[Arrays]:
    """Each sequence's outputs in the order given: (the port's steps, width), or (width,) for one a sequence."""
    model, extend = model_of(net), whole_number("extend", extend, 0, LARGEST_SIZE)
    keys, checked = model.output_keys(outputs), checked_sequences(net, sequences)
    pooled = [key for key in keys if key in model.per_sequence]
    refuse_extending(pooled, extend)
    lengths = [extended_length(sequence, extend) for sequence in checked]
    if pooled and 0 in lengths:
        raise TNNError(
            f"sequences[{lengths.index(0)}] has no steps to give the output {quoted(pooled[0])}. Leave it out."
        )

    def empty(key: Key, length: int) -> np.ndarray:
        steps = () if key in pooled else (model.output_steps(key, length),)
        return blank(net, model.wiring.width_of_output(key), steps)

    results = [{key: empty(key, length) for key in keys} for length in lengths]
    longest_first = sorted(range(len(checked)), key=lambda index: -lengths[index])  # leaves the least padding
    longest = max(lengths, default=0)
    chunk = max(chunk_size_for(net, longest), longest if pooled else 0)
    net = beside(net, _rows_for(net, lengths), chunk, take_noise(net))
    for feed, flags, pieces in pack(net, checked, longest_first, extend, bool(pooled)):
        for key, array in net.propagate(feed, flags, outputs=keys).items():
            rate = model.rate_of(key)
            for index, row, at, start, steps in (piece for piece in pieces if piece.at < net.chunk_size):
                if key in pooled:
                    results[index][key][...] = array[at + steps - 1, row]
                else:
                    emitted = array[at // rate : model.output_steps(key, at + steps), row]
                    results[index][key][start // rate :][: len(emitted)] = emitted
    return results


def _rows_for(net: BaseNetwork, lengths: list[int]) -> int:
    """No more than there is work for: beside one long sequence, the short ones can share a few rows."""
    rows = min(net.batch_size, sum(map(bool, lengths)))
    rows_meet = any(Axis.ROWS in layer.crosses for layer in model_of(net).wiring.layers.values())
    if rows and not rows_meet:
        rows = min(rows, -(-2 * sum(lengths) // max(lengths)))  # Packing fills a row at least half.
    return max(rows, 1)
