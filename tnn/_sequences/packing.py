"""Laying sequences end to end in a network's rows, and cutting the rows into feeds."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._engine.checks import whole_number
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._primitives.types import LARGEST_SIZE
from tnn._sequences.arrays import Arrays, Given, blank, checked_sequences, steps_of


class Piece(NamedTuple):
    """The part of one sequence that lies in one feed."""

    sequence: int
    row: int
    at: int  # its first step in the feed
    start: int  # the same step in the sequence
    steps: int


class Chunk(NamedTuple):
    feed: Arrays
    flags: np.ndarray
    pieces: list[Piece]


def batches(
    net: BaseNetwork, sequences: Iterable[Given], *, shuffle: bool = False, seed: int = 0, extend: int = 0
) -> Iterator[tuple[Arrays, np.ndarray]]:
    """Pack sequences into the `(feed, flags)` pairs of one epoch, to be given to `net.propagate` in order.

    A sequence is a dict of `(steps, width)` arrays, or `(steps,)` for an index. With `shuffle`, their order is
    drawn from `seed`. `extend` adds that many unlabelled steps of zeros to each, so that labels which reach
    their loss through a delay are not lost at the end.

        for feed, flags in tnn.batches(net, sequences, shuffle=True, seed=epoch):
            net.propagate(feed, flags, train=True)
    """
    if not isinstance(shuffle, bool | np.bool_):
        raise TNNError(f"shuffle is True or False, not {quoted(shuffle)}. Give the order's seed as seed=.")
    seed, extend = whole_number("seed", seed, 0, 2**64), whole_number("extend", extend, 0, LARGEST_SIZE)
    checked = checked_sequences(net, sequences)
    for index, sequence in enumerate(checked):
        if model_of(net).needs_whole_sequences and (steps := extended_length(sequence, extend)) > net.chunk_size:
            longest = max(extended_length(other, extend) for other in checked)
            raise TNNError(
                f"sequences[{index}] takes {steps} steps and a chunk holds {net.chunk_size}, but a network with a "
                f"backward loop must see each sequence whole. Make it with chunk_size={longest}, or with "
                "lookahead=R to let it see only R steps beyond each chunk."
            )
    order = np.random.default_rng(seed).permutation(len(checked)).tolist() if shuffle else range(len(checked))
    return ((chunk.feed, chunk.flags) for chunk in pack(net, checked, order, extend))


def extended_length(sequence: Arrays, extend: int) -> int:
    return steps_of(sequence) + extend if steps_of(sequence) else 0


def pack(net: BaseNetwork, sequences: list[Arrays], order: Iterable[int], extend: int) -> Iterator[Chunk]:
    """Successive feeds, each overlapping the next by the network's look-ahead."""
    sizes = net.batch_size, net.chunk_size
    lengths = {index: extended_length(sequences[index], extend) for index in order}
    for pieces in _lay_out(net, lengths):
        if (net.batch_size, net.chunk_size) != sizes:
            raise TNNError("The network was resized while its batches were being read. Call tnn.batches again.")
        steps = max(piece.at + piece.steps for piece in pieces)
        feed = {key: blank(net, key, (steps, net.batch_size)) for key in sequences[0]}
        flags = np.zeros((steps, net.batch_size), np.int32)
        for index, row, at, start, count in pieces:
            given = max(0, min(count, steps_of(sequences[index]) - start))
            for key, array in sequences[index].items():
                feed[key][at : at + given, row] = array[start : start + given]
            flags[at : at + count, row] = Flag.HAS_INPUT
            flags[at : at + given, row] |= Flag.HAS_LABEL
            if start == 0:
                flags[at, row] |= Flag.SEQ_START
            if start + count == lengths[index]:
                flags[at + count - 1, row] |= Flag.SEQ_END
        yield Chunk(feed, flags, pieces)


def _lay_out(net: BaseNetwork, lengths: dict[int, int]) -> list[list[Piece]]:
    """Each sequence goes to the row that ends soonest. Returns the pieces of each feed."""
    size, reach = net.chunk_size, net.chunk_size + net.lookahead
    ends = [(0, row) for row in range(net.batch_size)]
    feeds: defaultdict[int, list[Piece]] = defaultdict(list)
    for index, length in lengths.items():
        if not length:
            continue
        begin, row = ends[0]
        # Where chunk borders change the outputs, a sequence meets them at the steps where it would alone.
        if borders_matter(net) and begin % size + length > size:
            begin += -begin % size
        end = begin + length
        heapq.heapreplace(ends, (end, row))
        for number in range(max(0, (begin - reach) // size + 1), (end - 1) // size + 1):
            first, stop = max(begin, number * size), min(end, number * size + reach)
            feeds[number].append(Piece(index, row, first - number * size, first - begin, stop - first))
    return [feeds[number] for number in range(len(feeds))]


def chunk_size_for(net: BaseNetwork, longest: int) -> int:
    """The network's own, or more if it needs sequences whole and the longest would not fit."""
    model = model_of(net)
    if not model.needs_whole_sequences:
        return net.chunk_size
    # Noise is drawn by a step's place in its row, which must then not depend on the network's chunk_size.
    return max(1 if model.draws_noise else net.chunk_size, longest)


def borders_matter(net: BaseNetwork) -> bool:
    """Whether a step's outputs may depend on where in a chunk it lies."""
    wiring = model_of(net).wiring
    return wiring.has_backward_loop or net.lookahead < wiring.lookahead
