"""The sequences that lie whole in a feed, for the outputs that have one value for each."""

from typing import NamedTuple

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._graph.wiring import Layer
from tnn._primitives.types import Key


class WholeSequences(NamedTuple):
    spans: np.ndarray  # Their rows, first steps and lengths, sorted by those.
    counted: np.ndarray  # For each, whether its last step has a label.
    problem: str | None  # What is wrong with the first emitted sequence that is not among them.

    @staticmethod
    def of(ages: np.ndarray, ends: np.ndarray, labelled: np.ndarray, emitted: int) -> "WholeSequences":
        """`ends` marks the steps that have SEQ_END."""
        ages, ends = ages[:emitted], ends[:emitted]
        is_last = ages >= 0
        is_last[:-1] &= ages[1:] <= 0
        row, last = np.nonzero(is_last.T)
        length = ages[last, row] + 1
        has_begun, has_ended, problem = length <= last + 1, ends[last, row], None
        for bad in np.flatnonzero(~(has_begun & has_ended))[:1]:
            fault = f"has no SEQ_END at step {last[bad]}" if has_begun[bad] else "began in an earlier feed"
            problem = f"a sequence in row {row[bad]} {fault}"
        counted, are_whole = labelled[last, row], has_begun & has_ended
        return WholeSequences(np.stack([row, last + 1 - length, length])[:, are_whole], counted[are_whole], problem)

    @property
    def most_in_a_row(self) -> int:
        return int(places_of(self.spans[0]).max(initial=0)) + 1

    def ages(self, rows: int) -> np.ndarray:
        """At their own rate, whose step n is each row's nth sequence: 0, or -1 where there is none."""
        ages = np.full((self.most_in_a_row, rows), -1)
        ages[places_of(self.spans[0]), self.spans[0]] = 0
        return ages

    def at_their_rate(self, rows: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those ages, each one's first step and length, and whether it counts. Where there is none, it is at `end`."""
        ages, places = self.ages(rows), (places_of(self.spans[0]), self.spans[0])
        spans, counted = np.zeros((*ages.shape, 2)), np.zeros(ages.shape)
        spans[:, :, 0] = end
        spans[places], counted[places] = self.spans[1:].T, self.counted
        return ages, spans, counted

    def require(self, key: Key, chunk: int) -> None:
        if self.problem:
            raise TNNError(
                f"The output {quoted(key)} has one value for each sequence, but {self.problem}. Put each sequence "
                f"within one chunk (of {chunk} steps) and end it with SEQ_END, as tnn.batches does, or ask for other "
                "outputs."
            )

    def on_time_axis(self, values: np.ndarray, steps: int, elsewhere: int) -> np.ndarray:
        """From (sequences, rows, width) to (steps, rows, width), with each at its last step."""
        (row, first, length), shown = self.spans, np.full((steps, *values.shape[1:]), elsewhere, values.dtype)
        shown[first + length - 1, row] = values[places_of(row), row]
        return shown

    def from_time_axis(self, shown: np.ndarray, sequences: int) -> np.ndarray:
        (row, first, length), values = self.spans, np.zeros((sequences, *shown.shape[1:]), shown.dtype)
        values[places_of(row), row] = shown[first + length - 1, row]
        return values

    def counted_sites(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps and rows of the sequences that count, end to end."""
        row, first, length = self.spans[:, self.counted]
        return np.arange(length.sum()) - np.repeat(np.cumsum(length) - length - first, length), np.repeat(row, length)

    def check_labels(self, key: Key, ids: np.ndarray, readers: list[Layer]) -> None:
        """For CTC layers. `ids` is (steps, rows)."""
        row, first, length = self.spans[:, self.counted]
        if not len(row):
            return
        for layer in readers:
            if found := label_problem(ids[self.counted_sites()], np.cumsum(length) - length, length, layer):
                number, problem = found
                raise TNNError(f"The input {quoted(key)}, from step {first[number]} of row {row[number]}, {problem}")


def places_of(rows: np.ndarray) -> np.ndarray:
    """From the sorted rows of some sequences, each one's number within its row."""
    return np.arange(len(rows)) - np.searchsorted(rows, rows)


def label_problem(ids: np.ndarray, starts: np.ndarray, steps: np.ndarray, layer: Layer) -> tuple[int, str] | None:
    """The first sequence whose labels a CTC layer cannot take, and why. Their ids lie end to end, from `starts`."""
    blank, is_label, before = layer.options["blank"], ids >= 0, np.empty_like(ids)
    before[1:], before[starts] = ids[:-1], -2
    if (is_wrong := (ids == blank) | (is_label & (before == -1))).any():
        place = is_wrong.argmax()
        number = int(np.searchsorted(starts, place, "right")) - 1
        if ids[place] == blank:
            return number, f"holds {blank}, the blank of {layer}. Number the labels otherwise, or name another blank."
        return number, "has a label after a -1. Put a sequence's labels first, and -1 after them."
    if layer.options["zero_infinity"]:
        return None
    needed, frames = np.add.reduceat(is_label * (1 + (ids == before)), starts), -(-steps // layer.rate)
    if (are_too_many := needed > frames).any():
        number = int(are_too_many.argmax())
        return number, (
            f"needs {needed[number]} frames for its labels and the blanks between equal ones, but {layer} gets "
            f"{frames[number]}. Leave the sequence out, subsample less, or set zero_infinity = true."
        )
    return None
