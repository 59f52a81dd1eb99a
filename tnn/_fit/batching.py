"""A data set's epochs: which pieces each feed holds, and the feeds themselves."""

import numpy as np

from tnn._engine import BaseNetwork, beside, model_of
from tnn._fit.by_length import Pieces, WholeBatches, in_fewest_rows, steps_in
from tnn._fit.data_set import DataSet
from tnn._fit.settings import FitSettings
from tnn._sequences.arrays import Arrays, blank
from tnn._sequences.packing import Piece, filled, lay_out

_OUTSIZED = 8  # times the median length


class Batches:
    """They are laid out for the rows of all ranks. Only the sequences of the last feed are held."""

    def __init__(self, data: DataSet, net: BaseNetwork, settings: FitSettings) -> None:
        self.data, self._settings = data, settings
        self._lengths = np.where(data.lengths > 0, data.lengths + settings.extend, 0)
        self._net = beside(net, settings.batch_size, settings.chunk_size)
        self.chunk_size = self.tallest = self._net.chunk_size
        """What a network needs for the usual feeds, and the most steps of any. A taller one has fewer rows."""
        self._whole: WholeBatches | None = None
        if model_of(net).wants_whole_sequences:
            self._whole = WholeBatches(self._lengths, settings.batch_size, self.chunk_size, net.period)
            lengths = self._lengths[self._lengths > 0]
            usual = lengths[lengths <= _OUTSIZED * np.median(lengths)].max()
            self.chunk_size = max(self.chunk_size, model_of(net).whole_periods(int(usual)))
            self.tallest = max(self.chunk_size, int(lengths.max()))
        self._held: dict[int, Arrays] = {}

    def lay_out(self, epoch: int) -> list[Pieces]:
        self._held = {}  # Each epoch reads anew, since the data may be augmented.
        # RandomState's output is fixed for all versions of NumPy, so a run can resume after an upgrade.
        random = np.random.RandomState([self._settings.seed, epoch])
        order = random.permutation(np.flatnonzero(self._lengths))
        if self._whole is None:
            lengths = dict(zip(order.tolist(), self._lengths[order].tolist(), strict=True))
            return [np.array(pieces) for pieces in lay_out(self._net, lengths, whole=False)]
        period, batches = self._net.period, self._whole.lay_out(order)
        batches = [in_fewest_rows(pieces, period) if self._is_tall(pieces) else pieces for pieces in batches]
        return [batches[number] for number in random.permutation(len(batches))]

    def padding(self, feeds: list[Pieces]) -> float:
        """Its share of the sites that these feeds emit."""
        sites = (min(steps_in(pieces), self.tallest) * self._rows_of(pieces) for pieces in feeds)
        return 1 - self._lengths.sum() / sum(sites)

    def fill(self, net: BaseNetwork, pieces: Pieces) -> tuple[Arrays, np.ndarray]:
        """The rows that `net` has of this feed. All ranks feed as many steps, since masks are drawn by their count."""
        rows = Piece(*pieces.T).row - net.first_row
        own = pieces[(rows >= 0) & (rows < net.batch_size)] - Piece(0, net.first_row, 0, 0, 0)
        numbers = own[:, 0].tolist()
        self._held = {number: self._held[number] for number in numbers if number in self._held}
        self._held |= {number: self.data.read(number) for number in numbers if number not in self._held}
        shape = steps_in(pieces), min(max(self._rows_of(pieces) - net.first_row, 1), net.batch_size)
        feed, flags = {key: blank(net, net.inputs[key], shape) for key in self.data.keys}, np.zeros(shape, np.int32)
        if numbers:
            chunk = filled(net, list(map(Piece._make, own.tolist())), self._held, self._settings.extend, shape[1])
            if len(chunk.flags) == len(flags):
                return chunk.feed, chunk.flags
            flags[: len(chunk.flags)] = chunk.flags
            for key, array in chunk.feed.items():
                feed[key][: len(array)] = array
        return feed, flags

    def _is_tall(self, pieces: Pieces) -> bool:
        return self._whole is not None and steps_in(pieces) > self.chunk_size

    def _rows_of(self, pieces: Pieces) -> int:
        return int(np.max(Piece(*pieces.T).row)) + 1 if self._is_tall(pieces) else self._settings.batch_size
