"""A data set's epochs: which pieces each feed holds, and the feeds themselves."""

import numpy as np

from tnn._engine import BaseNetwork, beside, model_of
from tnn._fit.by_length import Pieces, WholeBatches, steps_in
from tnn._fit.data_set import DataSet
from tnn._fit.settings import FitSettings
from tnn._sequences.arrays import Arrays, blank
from tnn._sequences.packing import Piece, filled, lay_out


class Batches:
    """They are laid out for the rows of all ranks. Only the sequences of the last feed are held."""

    def __init__(self, data: DataSet, net: BaseNetwork, settings: FitSettings) -> None:
        self.data, self._settings = data, settings
        self._lengths = np.where(data.lengths > 0, data.lengths + settings.extend, 0)
        self._net = beside(net, settings.batch_size, settings.chunk_size)
        self.chunk_size = self._net.chunk_size
        """What a network needs, to take every feed."""
        self._whole: WholeBatches | None = None
        if model_of(net).wants_whole_sequences:
            self._whole = WholeBatches(self._lengths, settings.batch_size, self.chunk_size, net.period)
            self.chunk_size = max(self.chunk_size, int(self._lengths.max()))
        self._held: dict[int, Arrays] = {}

    def lay_out(self, epoch: int) -> list[Pieces]:
        self._held = {}  # Each epoch reads anew, since the data may be augmented.
        # RandomState's output is fixed for all versions of NumPy, so a run can resume after an upgrade.
        random = np.random.RandomState([self._settings.seed, epoch])
        order = random.permutation(np.flatnonzero(self._lengths))
        if self._whole is None:
            lengths = dict(zip(order.tolist(), self._lengths[order].tolist(), strict=True))
            return [np.array(pieces) for pieces in lay_out(self._net, lengths, whole=False)]
        batches = self._whole.lay_out(order)
        return [batches[number] for number in random.permutation(len(batches))]

    def padding(self, feeds: list[Pieces]) -> float:
        """Its share of the sites that these feeds emit."""
        steps = sum(min(steps_in(pieces), self.chunk_size) for pieces in feeds)
        return 1 - self._lengths.sum() / (steps * self._settings.batch_size)

    def fill(self, net: BaseNetwork, pieces: Pieces) -> tuple[Arrays, np.ndarray]:
        """The rows that `net` has of this feed. All ranks feed as many steps, since masks are drawn by their count."""
        rows = Piece(*pieces.T).row - net.first_row
        own = pieces[(rows >= 0) & (rows < net.batch_size)] - Piece(0, net.first_row, 0, 0, 0)
        numbers = own[:, 0].tolist()
        self._held = {number: self._held[number] for number in numbers if number in self._held}
        self._held |= {number: self.data.read(number) for number in numbers if number not in self._held}
        shape = steps_in(pieces), net.batch_size
        feed, flags = {key: blank(net, net.inputs[key], shape) for key in self.data.keys}, np.zeros(shape, np.int32)
        if numbers:
            chunk = filled(net, list(map(Piece._make, own.tolist())), self._held, self._settings.extend)
            if len(chunk.flags) == len(flags):
                return chunk.feed, chunk.flags
            flags[: len(chunk.flags)] = chunk.flags
            for key, array in chunk.feed.items():
                feed[key][: len(array)] = array
        return feed, flags
