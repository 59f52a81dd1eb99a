"""Laying sequences end to end in a network's rows, and cutting the rows into feeds."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._engine.checks import whole_number
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._primitives.types import LARGEST_SIZE, Key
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
    net: BaseNetwork,
    sequences: Iterable[Given],
    *,
    shuffle: bool = False,
    seed: int = 0,
    extend: int = 0,
    whole: bool | None = None,
) -> Iterator[tuple[Arrays, np.ndarray]]:
    """Pack sequences into the `(feed, flags)` pairs of one epoch, to be given to `net.propagate` in order.

    A sequence is a dict of `(steps, width)` arrays, or `(steps,)` for an index. With `shuffle`, their order is
    drawn from `seed`. `extend` adds that many unlabelled steps of zeros to each, so that labels which reach
    their loss through a delay are not lost at the end. With `whole` no sequence is cut, which is the default for
    a network that has an output with one value for each.

        for feed, flags in tnn.batches(net, sequences, shuffle=True, seed=epoch):
            net.propagate(feed, flags, train=True)
    """
    if not isinstance(shuffle, bool | np.bool_):
        raise TNNError(f"shuffle is True or False, not {quoted(shuffle)}. Give the order's seed as seed=.")
    seed, extend = whole_number("seed", seed, 0, 2**64), whole_number("extend", extend, 0, LARGEST_SIZE)
    if not isinstance(whole, bool | np.bool_ | None):
        raise TNNError(f"whole is True, False or None, not {quoted(whole)}.")
    model, checked = model_of(net), checked_sequences(net, sequences)
    whole = bool(model.per_sequence) if whole is None else bool(whole)
    refuse_extending(model.per_sequence if whole else [], extend)
    for index, sequence in enumerate(checked):
        if (whole or model.needs_whole_sequences) and (steps := extended_length(sequence, extend)) > net.chunk_size:
            longest = max(extended_length(other, extend) for other in checked)
            problem = f"sequences[{index}] takes {steps} steps and a chunk holds {net.chunk_size}, but"
            if whole:
                raise TNNError(f"{problem} sequences are kept whole. Make the network with chunk_size={longest}.")
            raise TNNError(
                f"{problem} a network with a backward loop must see each sequence whole. Make it with "
                f"chunk_size={longest}, or with lookahead=R to let it see only R steps beyond each chunk."
            )
    order = np.random.default_rng(seed).permutation(len(checked)).tolist() if shuffle else range(len(checked))
    return ((chunk.feed, chunk.flags) for chunk in pack(net, checked, order, extend, whole))


def refuse_extending(per_sequence: Iterable[Key], extend: int) -> None:
    for key in per_sequence if extend else ():
        raise TNNError(
            f"The output {quoted(key)} has one value for each sequence, which extend would change. "
            "Leave extend out, or ask for other outputs."
        )


def extended_length(sequence: Arrays, extend: int) -> int:
    return steps_of(sequence) + extend if steps_of(sequence) else 0


def pack(net: BaseNetwork, sequences: list[Arrays], order: Iterable[int], extend: int, whole: bool) -> Iterator[Chunk]:
    """Successive feeds, each overlapping the next by the network's look-ahead."""
    sizes = net.batch_size, net.chunk_size
    for pieces in lay_out(net, {index: extended_length(sequences[index], extend) for index in order}, whole):
        if (net.batch_size, net.chunk_size) != sizes:
            raise TNNError("The network was resized while its batches were being read. Call tnn.batches again.")
        yield filled(net, pieces, sequences, extend, net.batch_size)


def filled(
    net: BaseNetwork, pieces: list[Piece], sequences: Mapping[int, Arrays] | Sequence[Arrays], extend: int, rows: int
) -> Chunk:
    shape = max(piece.at + piece.steps for piece in pieces), rows
    feed = {key: blank(net, net.inputs[key], shape) for key in sequences[pieces[0].sequence]}
    flags = np.zeros(shape, np.int32)
    has_input, has_label, starts, ends = map(int, Flag)  # Arithmetic on the flags themselves is slow.
    for index, row, at, start, count in pieces:
        length = steps_of(sequences[index])
        given = max(0, min(count, length - start))
        for key, array in sequences[index].items():
            feed[key][at : at + given, row] = array[start : start + given]
        flags[at : at + given, row], flags[at + given : at + count, row] = has_input | has_label, has_input
        if start == 0:
            flags[at, row] |= starts
        if start + count == length + extend:
            flags[at + count - 1, row] |= ends
    return Chunk(feed, flags, pieces)


def lay_out(net: BaseNetwork, lengths: dict[int, int], whole: bool) -> list[list[Piece]]:
    """Each sequence goes to the row that ends soonest. Returns the pieces of each feed."""
    size, reach = net.chunk_size, net.chunk_size + net.lookahead
    model, keeps_together = model_of(net), whole or borders_matter(net)
    ends = [(0, row) for row in range(net.batch_size)]
    feeds: defaultdict[int, list[Piece]] = defaultdict(list)
    for index, length in lengths.items():
        if not length:
            continue
        begin, row = ends[0]
        # Where chunk borders change the outputs, a sequence meets them at the steps where it would alone.
        if keeps_together and begin % size + length > size:
            begin += -begin % size
        end = begin + length
        heapq.heapreplace(ends, (model.whole_periods(end), row))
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
